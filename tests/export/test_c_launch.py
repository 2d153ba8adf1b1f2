"""The C launch function, from real C++ programs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilec
from tests.conftest import card_runs
from tests.export.programs import gemm_kernel, mixed_kernel
from tests.schedule.test_im2col import STRIDED, convolution
from tilec.toolchain import tools

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wno-overlength-strings", "-Werror"]
STREAM, A, B, C = 0x77, 0x100000, 0x200000, 0x300000
# Launches what `caller.cc` does, through tilec's own launcher. Outputs are placed where the caller has them.
PYTHON_CALLER = """
import json, sys, tilec
from tilec.runtime import frameworks, memory
from tilec.runtime.arrays import Array, row_major

allocate, frameworks.Driver.stream = memory.allocate, lambda *_: {stream}
for folder, args in json.loads(sys.argv[1]):
    outputs = [{output}]
    memory.allocate = lambda *how: Array(outputs.pop(), (), (), "", 0, None) if outputs else allocate(*how)
    tensor = lambda address, shape, dtype: Array(address, tuple(shape), row_major(shape), dtype, 0, None)
    tilec.load(folder)(*(tensor(*arg) if isinstance(arg, list) else arg for arg in args))
"""


def succeed(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    gemm_kernel().export(folder / "gemm", c="gemm_launch")
    mixed_kernel().export(folder / "mixed", c=True)
    return folder


def sources(exports):
    return [f"-I{exports}/gemm", f"-I{exports}/mixed", *exports.glob("*/*_launch.cu")]


@pytest.fixture(scope="module")
def call(exports):
    """Runs `caller.cc`, or another command, against the stub driver. Gives its status and the lines that it printed."""
    include = tools.find("nvcc").resolve().parents[1] / "include"
    succeed("g++", "-shared", "-fPIC", f"-I{include}", HERE / "stub_driver.cc", "-o", exports / "libcuda.so.1")
    succeed(
        "g++", "-std=c++11", *STRICT, "-xc++", HERE / "caller.cc", *sources(exports), "-o", exports / "caller", "-ldl"
    )

    def call(*words, sizes="", card=90, command=(exports / "caller",)):
        stub = {"LD_LIBRARY_PATH": str(exports), "STUB_SIZES": sizes, "STUB_CARD": str(card)}
        done = subprocess.run([*command, *map(str, words)], env=os.environ | stub, capture_output=True, text=True)
        return done.returncode, (done.stdout + done.stderr * bool(done.returncode)).splitlines()

    return call


def parameter_sizes(ptx_file):
    """For each kernel in turn, and then a zero."""
    sizes = []
    for declared in re.findall(r"\.entry \w+\((.*?)\)", ptx_file.read_text(), re.DOTALL):
        sizes += [
            int(bits) // 8 * int(n or 1) for bits, n in re.findall(r"\.[bsuf](\d+) [^,\[]*(?:\[(\d+)\])?", declared)
        ]
        sizes += [0]
    return " ".join(map(str, sizes))


def test_c_launches_exactly_what_python_does(call, exports):
    def gemm(variant, a, rows):
        return "gemm", variant, (a, B, C, rows), [[a, [rows, 128], "float16"], [B, [64, 128], "float16"]]

    x, total = [A, [160], "float32"], [B, [160], "float32"]
    cases = [
        gemm("aligned", A, 1000),
        gemm("general", A + 2, 70),
        ("mixed", "aligned", (A, 0.1, -7, B, C, 80), [x, None, 0.1, -7, total]),
    ]
    from_c, all_sizes = [], []
    for name, variant, words, _ in cases:
        all_sizes.append(parameter_sizes(exports / name / f"{variant}.ptx"))
        status, lines = call(name, STREAM, *words, sizes=all_sizes[-1])
        assert status == 0, lines
        from_c += lines
    script = PYTHON_CALLER.format(stream=STREAM, output=C)
    calls = json.dumps([(str(exports / name), args) for name, _, _, args in cases])
    status, from_python = call(calls, sizes=" ".join(all_sizes), command=(sys.executable, "-c", script))
    assert status == 0, from_python
    assert from_c == [*from_python, "free"]
    assert sum(line.startswith("launch") for line in from_c) == 4


def test_c_encodes_an_im2col_map_as_python_does(call, tmp_path):
    tilec.compile(convolution(*STRIDED), out_idx=-1, target="sm_90a").export(tmp_path, c="convolve")
    main = f"int main() {{ return convolve((void*){A}, (void*){B}, (void*){C}, (CUstream_st*){STREAM}); }}"
    (tmp_path / "main.cc").write_text(f'#include "convolve.h"\n{main}\n')
    succeed("g++", "-xc++", tmp_path / "main.cc", tmp_path / "convolve.cu", "-o", tmp_path / "main", "-ldl")
    sizes = parameter_sizes(tmp_path / "aligned.ptx")
    status, from_c = call(sizes=sizes, command=(tmp_path / "main",))
    assert status == 0 and "im2col from -1 -1 to -4 -3" in from_c, from_c
    calls = json.dumps([(str(tmp_path), [[A, STRIDED[:4], "float16"], [B, [288, 32], "float16"]])])
    script = PYTHON_CALLER.format(stream=STREAM, output=C)
    assert call(calls, sizes=sizes, command=(sys.executable, "-c", script)) == (0, from_c)


@pytest.mark.parametrize(("rows", "is_large"), [(511, False), (512, True)])
def test_only_the_map_of_a_tensor_of_128_kib_is_marked_as_large(call, exports, rows, is_large):
    _, lines = call("gemm", STREAM, A, B, C, rows, sizes=parameter_sizes(exports / "gemm" / "aligned.ptx"))
    maps = [int.from_bytes(bytes.fromhex(word), "little") for word in lines[-1].split() if len(word) == 256]
    marks = {bits & 0xFFFFFFFF: bool(bits >> 85 & 1) for bits in maps}
    assert (marks[A], marks[B]) == (is_large, False)


@pytest.mark.parametrize(
    ("words", "card", "status", "complaint"),
    [
        (("gemm", 0, 0, B, C, 8), 90, 1, "gemm_kernel: `A` is null"),
        (("gemm", 0, A + 1, B, C, 8), 90, 1, "`A` lies at 0x100001, which is not aligned"),
        (("gemm", 0, A, B, A + 2032, 8), 90, 1, "`A` and `C` share memory"),
        (("mixed", 0, A, 1, 1, A + 4, C, 8), 90, 1, "`X` and `Total` share memory"),
        (("gemm", 0, 1 << 41, B, 1 << 42, 2**31 - 1), 90, 1, "the grid would have"),
        (("gemm", 0, A, B, C, -1), 90, 1, "`rows` is -1, outside 0 to 2147483647"),
        (("mixed", 0, A, 1, 13, B, C, 8), 90, 1, "shift is unlucky"),
        (("gemm", 0, A, B, C, 8), 100, 2, "built for sm_90a, and this GPU is sm_100"),
    ],
)
def test_a_bad_call_launches_nothing_and_says_why(call, words, card, status, complaint):
    returned, lines = call(*words, card=card)
    lines = [line for line in lines if not line.startswith("set ")]  # as the kernel is loaded
    assert (returned, len(lines)) == (status, 1) and complaint in lines[0], lines


def test_an_empty_grid_is_no_error_and_no_launch(call):
    status, lines = call("gemm", 0, 0, B, 0, 0)
    assert status == 0 and not any(line.startswith("launch") for line in lines)


def test_the_header_is_c(exports):
    succeed("gcc", "-std=c99", *STRICT, "-fsyntax-only", "-xc", *exports.glob("*/*.h"))


@pytest.mark.parametrize("name", ["int", "two words", "9lives", "../up", ""])
def test_a_name_that_c_cannot_have_is_refused(name, tmp_path):
    with pytest.raises(tilec.ArgumentError, match="cannot name a C function"):
        mixed_kernel().export(tmp_path / "out", c=name)


@pytest.fixture(scope="module")
def gpu_program(exports):
    nvcc = tools.find("nvcc")
    libraries = f"-L{nvcc.resolve().parents[1] / 'lib'}"  # where the wheels keep the CUDA runtime
    succeed(nvcc, "--threads=0", libraries, HERE / "on_gpu.cu", *sources(exports), "-o", exports / "on_gpu")
    return exports / "on_gpu"


@pytest.mark.slow
def test_nvcc_builds_and_links_a_caller(gpu_program):
    assert {"gemm_launch", "mixed_launch_error"} <= set(succeed("nm", gpu_program).split())


@pytest.mark.gpu
def test_a_cuda_program_gets_the_right_values_with_no_python(gpu_program):
    if not card_runs(gemm_kernel().target):
        pytest.skip("needs a Hopper GPU")
    assert succeed(gpu_program, timeout=20).endswith("all right\n")
