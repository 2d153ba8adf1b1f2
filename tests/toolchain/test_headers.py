"""With few headers nvcc makes the same PTX as with all of them, and a source that needs more gets them."""

import re
from pathlib import Path

import pytest

from tilec.toolchain import headers, nvcc, tools

GENERATED = Path(__file__).parents[1] / "generated"
HEAD = "#define DEVICE static __device__ __forceinline__\n"
TYPES = {"float": "f", "double": ""}
INTEGERS = ("int", "unsigned", "long long", "unsigned long long")


@pytest.fixture
def commands(monkeypatch):
    """Of the builds, none of which comes from the cache."""
    ran, run = [], tools.run
    tools.fingerprint(tools.find("nvcc"))
    monkeypatch.setattr("tilec.toolchain.cache._enabled", False)
    monkeypatch.setattr(tools, "run", lambda command: ran.append(command) or run(command))
    return ran


def kernel_of(*calls):
    """`calls` are pairs of a function and its arguments' types. Each has operands and a result of its own."""
    lines = []
    for number, (name, types) in enumerate(calls):
        arguments = (f"*({each}*)(given + {3 * number + at})" for at, each in enumerate(types))
        lines.append(f"  made[{number}] = {name}({', '.join(arguments)});\n")
    return f'{HEAD}extern "C" __global__ void calls(double* given, double* made) {{\n{"".join(lines)}}}\n'


def every_declared_function():
    def declared(macro):
        return [name for name in re.findall(rf"\b{macro}\((\w+)\)", headers.few()) if name != "name"]

    floats = {**dict.fromkeys(declared("UNARY"), 1), **dict.fromkeys(declared("BINARY"), 2), "fma": 3}
    return kernel_of(
        *((name + suffix, [each] * arity) for name, arity in floats.items() for each, suffix in TYPES.items()),
        *((name, [each]) for name in declared("PREDICATE") for each in TYPES),
        *((name, [each] * 2) for name in declared("EXTREME") for each in INTEGERS),
        ("abs", ["int"]),
        ("llabs", ["long long"]),
    )


def instructions(binary):
    code = binary.ptx.partition(".section")[0]
    return [line for line in code.splitlines() if not re.match(r"\s*(\.loc\b|\.file|//|$)", line)]


@pytest.mark.parametrize(
    ("name", "arch", "flags"),
    [
        ("functions", "sm_80", ["--use_fast_math"]),
        ("functions", "sm_100a", []),
        pytest.param("functions", "sm_90a", [], marks=pytest.mark.sweep),
        *(pytest.param(path.name, path.stem.partition("_")[2], [], marks=pytest.mark.sweep)
          for path in sorted(GENERATED.glob("*.cu"))),
    ],
)  # fmt: skip
def test_few_headers_are_enough_and_change_no_instruction(name, arch, flags, commands, monkeypatch):
    source = every_declared_function() if name == "functions" else (GENERATED / name).read_text()
    with_few = nvcc.build(source, arch, flags)
    assert [headers.NO_OTHERS in command for command in commands] == [True, False]
    monkeypatch.setattr(headers, "few_may_do", lambda source: False)
    assert instructions(with_few) == instructions(nvcc.build(source, arch, flags))


def test_a_call_that_needs_another_overload_gets_it(commands):
    ptx = nvcc.build(kernel_of(("abs", ["float"]), ("sqrt", ["float"])), "sm_90a").ptx
    assert "abs.f32" in ptx and "sqrt.rn.f32" in ptx
    assert [headers.NO_OTHERS in command for command in commands] == [True, False, False]


def test_generated_code_may_do_with_few_headers_and_hand_written_code_may_not():
    source = (GENERATED / "attention_sm_90a.cu").read_text()
    assert headers.few_may_do(source)
    for text in ("__device__ float\nerfinv(Half x);", "#if defined(M_PI)\n#endif", "  # include <cmath>"):
        assert not headers.few_may_do(f"{source}\n{text}\n")
