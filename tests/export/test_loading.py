import dataclasses
import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.conftest import card_runs
from tests.export.programs import gemm_inputs, gemm_kernel, misaligned, mixed_kernel, mixed_result, product
from tests.runtime.programs import integers
from tests.test_tensor_map_updates import RAGGED, automatic, check_groups
from tilec.ir.launch import Launch, TensorMapSpec
from tilec.runtime import driver, variants
from tilec.runtime.export.folder import checksum

HERE = Path(__file__).parent
VERSION_1 = HERE / "version_1"  # never written again: it stands for the exports that users hold
X, TOTAL = integers(150), integers(150, seed=1)
assert_equal = np.testing.assert_array_equal


@pytest.fixture
def through_export(tmp_path, monkeypatch):
    def load(kernel):
        kernel.export(tmp_path / "export")
        monkeypatch.setenv("TILEC_NVCC", "no such program")
        monkeypatch.setattr(variants, "_compile_program", None)
        return tilec.load(tmp_path / "export")

    return load


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


def check_version_1(path):
    """Out = a * (A @ B.T), and Calls += 1. The product passes through scratch memory, and A has `k + 8` columns."""
    kernel, calls = tilec.load(path), np.zeros(2, "int32")
    a, b = integers(70, 72, dtype="float16"), integers(16, 72, dtype="float16")
    assert_equal(kernel(a, b, 2.0, calls), 2 * product(a, b), strict=True)
    assert_equal(calls, [1, 1])
    return kernel, calls


def test_version_1_still_runs():
    kernel, calls = check_version_1(VERSION_1)
    a, b = integers(3, 13, dtype="float16"), integers(16, 13, dtype="float16")
    with warnings.catch_warnings(action="ignore"):
        assert_equal(kernel(a, b, -1.0, calls), -product(a, b))
    with pytest.raises(tilec.ArgumentError, match="a must not be zero"):
        kernel(a, b, 0.0, calls)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_a_loaded_gemm_takes_any_size_and_alignment(target, through_export):
    with warnings.catch_warnings(action="error"):  # the slow variant concerns nobody until it runs
        kernel = through_export(gemm_kernel(target))
    a, b = gemm_inputs(200)
    assert_equal(kernel(a, b), product(a, b), strict=True)
    assert [bytes(each) for each in kernel.tensor_maps(a, b)] == [
        bytes(x) for x in gemm_kernel(target).tensor_maps(a, b)
    ]
    assert (kernel.params, kernel.get_ptx()) == (gemm_kernel(target).params, gemm_kernel(target).get_ptx())
    with pytest.warns(tilec.PerformanceWarning, match="tma"):
        assert_equal(kernel(misaligned(a[:9]), b), product(a[:9], b))
    assert kernel(a[:0], b).shape == (0, 64)


def test_several_kernels_share_scratch_memory(through_export):
    kernel, total = through_export(mixed_kernel()), misaligned(TOTAL)
    assert_equal(kernel(X, None, 0.1, -7, total), mixed_result(X, 0.1, -7))
    assert_equal(total, TOTAL + X)


def test_kernels_that_rewrite_their_tensor_maps(through_export):
    check_groups(through_export(automatic()), RAGGED[:2], simulate=True)


@pytest.mark.parametrize(
    "args",
    [
        (X, None, 1.0, 1),
        (X[1:], None, 1.0, 1, TOTAL[1:]),
        (X, None, 1.0, 1, TOTAL[2:]),
        (X.astype("float16"), None, 1.0, 1, TOTAL),
        (X, None, 1.0, 1, None),
        (X, None, 1.0, 13, TOTAL),
        (X, None, 1.0, 1 << 15, TOTAL),
        (X, None, 1.0, 1, np.broadcast_to(TOTAL, 150)),
    ],
)
def test_a_bad_call_gets_the_same_words(args, through_export):
    complaints = []
    for kernel in (mixed_kernel(), through_export(mixed_kernel())):
        with pytest.raises(tilec.ArgumentError) as raised:
            kernel(*args)
        complaints.append((raised.value.message, raised.value.notes))
    assert complaints[0] == complaints[1]


def test_a_program_that_asks_for_tma_keeps_only_that_demand(through_export):
    @T.prim_func
    def by_tma(A: T.Tensor((8, 64), "float32"), B: T.Tensor((8, 64), "float32")):
        with T.Kernel(1, threads=32):
            tile, full = T.alloc_shared((8, 64), "float32"), T.alloc_barrier(32)
            T.tma_copy(A, tile, barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            for i, j in T.Parallel(8, 64):
                B[i, j] = tile[i, j]

    with pytest.warns(tilec.TilecWarning, match="refuses calls with `A` not aligned"):
        kernel = through_export(tilec.compile(by_tma, target="sm_90a"))
    a, b = integers(8, 64), misaligned(np.zeros((8, 64), "float32"))
    kernel(a, b)
    assert_equal(b, a)
    with pytest.raises(tilec.ArgumentError, match="needs `A` to be aligned to 16 bytes"):
        kernel(misaligned(a), b)


def test_the_format_knows_every_field_of_a_launch():
    """A new one must enter the manifest, the loader and the C launcher, in a form that no older reader misreads."""
    assert [len(dataclasses.fields(kind)) for kind in (Launch, TensorMapSpec)] == [14, 8]


def edit(file, change):
    file.write_bytes(change(file.read_bytes()))


def test_text_may_be_saved_as_windows_and_formatters_do(folder):
    edit(folder / "manifest.json", lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode())
    for file in (file for file in folder.iterdir() if file.suffix != ".cubin"):
        edit(file, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    check_version_1(folder)


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        (
            "aligned.cubin",
            lambda data: data.replace(b"\n", b"\r\n"),
            r"(?s)aligned.cubin does not match.*gitattributes",
        ),
        ("general.cubin", lambda data: data[:-1], "general.cubin does not match"),
        ("general.ptx", lambda data: data.replace(b"add.", b"sub.", 1), "general.ptx does not match"),
        ("aligned.ptx", None, "aligned.ptx cannot be read"),
        ("manifest.json", None, "has no manifest.json"),
        ("manifest.json", lambda data: data[:900], "manifest.json is not JSON"),
        ("manifest.json", lambda data: data.decode().encode("utf-16"), "manifest.json is not UTF-8"),
        ("manifest.json", lambda data: b"[]", "is no export"),
        ("manifest.json", lambda data: data.replace(b'"threads": 32', b'"threads": 64'), "a value in it was changed"),
        ("manifest.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), r"(?s)version 2.*Upgrade"),
    ],
)
def test_damage_is_refused_with_its_reason(folder, name, change, complaint):
    edit(folder / name, change) if change else (folder / name).unlink()
    with pytest.raises(tilec.ExportError, match=complaint):
        tilec.load(folder)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"target": "sm_990a"}, "sm_990a, a GPU that this tilec does not know"),
        ({"files": {"../aligned.ptx": ""}}, "lies outside"),
        ({"requires": [{"condition": ["print", 1], "message": ""}]}, "does not follow the format"),
        ({"variants": []}, "does not follow the format"),
    ],
)
def test_a_manifest_with_a_fresh_checksum_is_still_only_data(folder, changes, complaint):
    manifest = json.loads((folder / "manifest.json").read_text()) | changes
    (folder / "manifest.json").write_text(json.dumps(manifest | {"checksum": checksum(manifest)}))
    with pytest.raises(tilec.ExportError, match=complaint):
        tilec.load(folder)


def contents(path):
    return {file: file.is_file() and file.read_bytes() for file in path.rglob("*")}


def test_an_export_replaces_an_export_whole(folder):
    mixed_kernel().export(folder, c=True)
    mixed_kernel().export(folder)
    assert tilec.load(folder).params == mixed_kernel().params
    assert os.listdir(folder.parent) == ["copy"] and not list(folder.glob("*.h"))


def test_nothing_else_is_ever_replaced(folder, tmp_path, monkeypatch):
    (folder / "notes.txt").write_text("mine")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    before = contents(tmp_path)
    complaints = {
        folder: "holds notes.txt", tmp_path: "is not empty", folder / "notes.txt": "is a file",
        ".": "working directory", folder / "notes.txt" / "below": "could not be written",
    }  # fmt: skip
    for path, complaint in complaints.items():
        with pytest.raises(tilec.ExportError, match=complaint):
            mixed_kernel().export(path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("owner", "name"), [(os, "fsync"), (Path, "rename")])
def test_a_failed_write_leaves_the_old_export(folder, owner, name, monkeypatch):
    before, real, outcomes = contents(folder.parent), getattr(owner, name), iter([True, False])

    def fail_second(*args):
        if not next(outcomes, True):
            raise OSError("No space left on device")
        return real(*args)

    monkeypatch.setattr(owner, name, fail_second)
    with pytest.raises(tilec.ExportError, match="No space left"):
        mixed_kernel().export(folder)
    assert contents(folder.parent) == before


@pytest.mark.slow
@pytest.mark.skipif(driver.is_available(), reason="a real driver is loaded")
def test_the_gpu_paths_against_a_fake_driver():
    pytest.importorskip("jax")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", HERE / "on_fake_gpu.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
def test_version_1_runs_on_the_gpu(run):
    kernel, calls = tilec.load(VERSION_1), np.zeros(2, "int32")
    if not card_runs(kernel.target):
        pytest.skip("needs a Hopper GPU")
    for rows, columns in ((20000, 72), (70, 13)):
        a, b = integers(rows, columns, dtype="float16"), integers(16, columns, dtype="float16")
        assert_equal(run(kernel, a, b, 2.0, calls), 2 * product(a, b))
    assert_equal(calls, [2, 2])
