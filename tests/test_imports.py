"""The package's rooms import one way, and importing it is light."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import tilec

PACKAGE = Path(tilec.__file__).parent
# A room may import only from the rooms before it.
ROOMS = [
    "callbacks", "errors", "math", "options", "dtypes", "markup", "layout", "hardware", "ir", "analysis", "interpreter",
    "frontend", "language", "plan", "cost", "passes", "selection", "inference", "schedule", "backends", "intrinsics",
    "compiler", "ranking", "toolchain", "sim", "explain", "runtime", "measuring", "autotuner", "comparing", "ops",
    "compat", "profiler", "testing", "cli", "__init__", "__main__",
]  # fmt: skip
HEAVY = ("torch", "sympy", "cuda", "ml_dtypes", "tqdm", "pytest", "tilec.sim")


def imported_rooms(node):
    """Imports that only the type checker sees do not count."""
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        return
    names = []
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    yield from (name.split(".")[1] for name in names if name.startswith("tilec."))
    for child in ast.iter_child_nodes(node):
        yield from imported_rooms(child)


def test_rooms_import_one_way():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        room = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        allowed = ["errors", "math", "sim"] if room == "sim" else ROOMS[: ROOMS.index(room) + 1]
        others = set(imported_rooms(ast.parse(path.read_text())))
        wrong += [f"{path.relative_to(PACKAGE)} imports {other}" for other in others if other not in allowed]
    assert wrong == []


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, tilec, tilec.language, tilec.testing;"
        "tilec.compile, tilec.jit, tilec.layout, tilec.profiler, tilec.math, tilec.autotuner;"
        f"print([name for name in {HEAVY} if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_every_public_name_exists():
    assert [name for name in tilec.__all__ if not hasattr(tilec, name)] == []


def test_tilelang_module_paths_lead_to_the_same_objects():
    import tilec.jit
    from tilec.carver.arch import driver
    from tilec.contrib import nvcc
    from tilec.cuda.intrinsics import get_swizzle_layout
    from tilec.jit import JITKernel
    from tilec.language.fp8 import determine_fp8_type
    from tilec.tileop.base import GemmWarpPolicy
    from tilec.transform import PassConfigKey
    from tilec.utils.tensor import TensorSupplyType, torch_assert_close

    import tilec.language as T

    assert callable(tilec.jit)
    assert (JITKernel, PassConfigKey, TensorSupplyType) == (
        tilec.JITKernel,
        tilec.PassConfigKey,
        tilec.TensorSupplyType,
    )
    assert (GemmWarpPolicy, determine_fp8_type("e5m2")) == (T.GemmWarpPolicy, T.float8_e5m2)
    assert torch_assert_close is tilec.testing.torch_assert_close
    assert get_swizzle_layout is tilec.layout.get_swizzle_layout
    assert driver.get_num_sms() > 0
    assert nvcc.get_cuda_version() >= (12, 8)
    assert nvcc.parse_compute_version(nvcc.get_target_compute_version()) >= (8, 0)


def test_what_libraries_ask_as_they_load():
    from tilec.backend.target import determine_target
    from tilec.contrib import nvcc
    from tilec.cuda.intrinsics.sparse_layout import get_e_factor
    from tilec.jit.adapter.base import BaseKernelAdapter
    from tilec.language.dtypes import bfloat16
    from tilec.language.tir.op import exp2
    from tilec.utils.target import target_is_hopper

    import tilec.language as T

    target = determine_target("cuda -arch=sm_90", return_object=True)
    assert (target.kind.name, target.arch, nvcc.get_target_compute_version(target)) == ("cuda", "sm_90a", "9.0")
    assert target_is_hopper(target) and not target_is_hopper(determine_target("sm_80"))
    assert (bfloat16, exp2, get_e_factor(bfloat16, T.int16)) == (T.bfloat16, T.exp2, 16)
    assert BaseKernelAdapter.get_current_device_functor()().type in ("cpu", "cuda")


def test_no_stand_in_hides_a_real_module():
    stand_ins = [name for name, module in list(sys.modules.items()) if type(module).__module__ == "tilec.compat"]
    paths = [PACKAGE.parent / name.replace(".", "/") for name in stand_ins]
    assert paths and [path for path in paths if path.is_dir() or path.with_suffix(".py").exists()] == []


def test_the_profiler_times_with_a_do_bench_that_the_user_has_put_in_place(monkeypatch):
    assert importlib.import_module("tilec.runtime.timing").do_bench is tilec.profiler.do_bench
    monkeypatch.setattr(tilec.profiler, "do_bench", lambda fn, *_, **__: fn())
    assert tilec.Profiler(abs).do_bench(input_tensors=[-3]) == 3


def test_what_is_out_of_scope_imports_and_is_refused_on_use():
    from tilec.quantize import interleave_weight

    from tilec import tvm

    uses = {
        "tvm.relax": lambda: tvm.relax,
        "tilec.tvm.tir.transform.Simplify": lambda: tvm.tir.transform.Simplify(),
        "tilec.tvm.arith.Analyzer": lambda: tvm.arith.Analyzer(),
        "tilec.tvm.tirx.IndexMap.from_func": lambda: tvm.tirx.IndexMap.from_func(None),
        "tilec.engine.lower": lambda: tilec.engine.lower(None),
        "tilec.lower": lambda: tilec.lower(None),
        "tilec.transform.Simplify": lambda: tilec.transform.Simplify(),
        "tilec.quantize.interleave_weight": lambda: interleave_weight(None),
    }
    for name, use in uses.items():
        with pytest.raises(tilec.ProgramError, match=f"^{name} is not supported") as raised:
            use()
        assert raised.value.loc.line == use.__code__.co_firstlineno
    assert not hasattr(tvm, "anything")  # pickle probes every module
