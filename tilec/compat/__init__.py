"""The small modules that TileLang programs import, registered under their names so that they do not shape the tree."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from tilec.compat.refusals import Refused, RefusedAttributeError, refusal

_PACKAGE = "tilec"
_SWIZZLES = dict.fromkeys(("get_swizzle_layout", "make_mma_swizzle_layout"), "layout")
_MMA = {
    **_SWIZZLES,
    **dict.fromkeys(("TensorCoreIntrinEmitter", "get_mma_micro_size", "mma_store_index_map"), "intrinsics"),
}
_EMITTERS = {kind: f"{kind.upper() * (kind != 'mma')}TensorCoreIntrinEmitter" for kind in ("mma", "wgmma", "tcgen05")}
_TARGET_TESTS = ("target_is_cuda", "target_is_hip", "target_is_metal", "target_is_ampere", "target_is_hopper")
_TARGETS = dict.fromkeys(("determine_target", "check_cuda_availability", *_TARGET_TESTS), "compat.queries")
_SPARSITY = dict.fromkeys(("GROUP_CONFIG", "get_e_factor"), "compat.queries")

# For each module, its names and the module in which each lives, with its name there if that differs.
_OFFERED: dict[str, dict[str, str]] = {
    **dict.fromkeys(("backend.target", "utils.target", "cuda.target"), _TARGETS),
    "autotuner.capture": {"set_autotune_inputs": "autotuner"},
    "autotuner.param": {"AutotuneResult": "autotuner"},
    "carver.arch.driver": dict.fromkeys(
        ("get_num_sms", "get_device_name", "get_max_dynamic_shared_size_bytes"), "compat.queries"
    ),
    "contrib.nvcc": dict.fromkeys(
        ("get_target_compute_version", "parse_compute_version", "get_cuda_version"), "compat.queries"
    ),
    "cuda.intrinsics": _MMA,
    "cuda.language.intrinsics": {**_MMA, **dict.fromkeys(_EMITTERS.values(), "intrinsics")},
    **{
        f"{package}.{kind}_macro_generator": {"TensorCoreIntrinEmitter": f"intrinsics:{emitter}"}
        for package in ("intrinsics", "cuda.intrinsics.macro")
        for kind, emitter in _EMITTERS.items()
    },
    "cuda.intrinsics.layout.mma_layout": _SWIZZLES,
    "cuda.intrinsics.layout.utils": _MMA,
    "cuda.intrinsics.sparse_layout": {**_SPARSITY, "get_e_replicate_factor": "compat.queries"},
    "engine.callback": {"register_cuda_postproc_callback": "compat.hooks"},
    "engine.param": {"KernelParam": "runtime.kernel"},
    "jit": {"jit": "runtime.jit", **dict.fromkeys(("compile", "par_compile", "JITKernel"), "runtime.api")},
    **{name: {"BaseKernelAdapter": "compat.adapter"} for name in ("jit.adapter", "jit.adapter.base")},
    "jit.kernel": {"JITKernel": "runtime.kernel"},
    "language.fp8": dict.fromkeys(("determine_fp8_type", "determine_torch_fp8_type"), "compat.queries"),
    "language.dtypes": {"_TORCH_DTYPE_TO_STR": "compat.adapter:TORCH_TYPE_NAMES"},
    "profiler.bench": {"do_bench": "profiler"},
    "runtime.timing": {"do_bench": "profiler"},
    "rocm.target": dict.fromkeys(("check_hip_availability", "target_is_hip"), "compat.queries"),
    "tileop.base": {"GemmWarpPolicy": "language"},
    "transform": {"PassConfigKey": "runtime.configs", "simplify_prim_func": "compat.hooks"},
    "transform.simplify": {"apply_simplify": "compat.hooks:simplify_prim_func", "simplify_prim_func": "compat.hooks"},
    "transform.pass_config": {"PassConfigKey": "runtime.configs"},
    "tvm.target": {"Target": "compat.queries:TargetName"},
    "utils": {"TensorSupplyType": "profiler", "torch_assert_close": "compat.tensors", **_TARGETS},
    "utils.device": {"get_current_device": "compat.adapter", "get_available_cpu_count": "compat.queries"},
    "utils.language": {"to_buffer_region": "intrinsics.operands"},
    "utils.tensor": {
        "TensorSupplyType": "profiler",
        **dict.fromkeys(("get_tensor_supply", "torch_assert_close"), "compat.tensors"),
        "map_torch_type": "compat.adapter",
    },
}
# TileLang spreads these over modules, any of which a library may import a name from.
_LANGUAGE_PARTS = (
    "allocate", "annotations", "atomic", "builtin", "common", "copy_op", "customize", "dtypes", "eager",
    "fastmath", "fill_op", "gemm_op", "kernel", "logical", "loop", "math_intrinsics", "proxy", "random", "reduce_op",
    "scan_op", "symbolics", "tile_schedule", "tir", "tir.ir", "tir.op", "warpgroup",
)  # fmt: skip
_PARTS_OF = {
    **{f"language.{part}": "language" for part in _LANGUAGE_PARTS},
    **dict.fromkeys(("cuda.language", "tvm.script.tir", "tvm.script.tirx"), "language"),
    "layout.layout": "layout",
}
# These have TVM's scalar helpers.
_TVM = (
    "tvm.ir",
    "tvm.runtime",
    "tvm.te",
    *(f"tvm.{tir}{part}" for tir in ("tir", "tirx") for part in ("", ".expr", ".op")),
)
_TVM_INTERNALS = ("arith", "contrib", "script", "target", "testing", "transform", "tir.transform", "tirx.transform")
_OTHER_HARDWARE = "tilec compiles for NVIDIA GPUs only."
_INTERNALS = "tilec has no TVM inside. To see what it decides, use kernel.remarks and kernel.get_kernel_source()."
# Any other name in these modules can be imported, and is refused when it is used.
_REFUSED = {
    **dict.fromkeys(("rocm", "rocm.target", "metal", "cpu", "webgpu"), _OTHER_HARDWARE),
    **dict.fromkeys(("engine", "transform", "instrumentation", "jit.adapter", "_ffi_api", "layout.cute"), _INTERNALS),
    **dict.fromkeys(
        (
            "cuda.intrinsics",
            "cuda.intrinsics.macro.mma_macro_generator",
            "intrinsics.mma_macro_generator",
            "utils.language",
        ),
        "tilec.intrinsics has the emitters for mma.sync, wgmma and tcgen05.",
    ),
    **dict.fromkeys(("backend", "engine.lower", "engine.phase", "jit.adapter.base"), _INTERNALS),
    **dict.fromkeys((*_TVM, *(f"tvm.{name}" for name in _TVM_INTERNALS)), _INTERNALS),
    **dict.fromkeys(("tvm.tir.stmt_functor", "tvm.tirx.stmt_functor"), _INTERNALS),
    "env": "tilec's settings are environment variables, such as TILEC_CACHE_DIR.",
    "cache": "Use tilec.disable_cache() and TILEC_CACHE_DIR.",
    **dict.fromkeys(
        ("carver", "carver.arch", "carver.template", "carver.roller", "carver.roller.rasterization"),
        "Give tilec.autotune a list.",
    ),
    **dict.fromkeys(("tools", "quantize", "utils.sparse"), "tilec has none of TileLang's tools."),
}
_REAL = ("autotuner", "intrinsics", "language", "layout", "profiler", "runtime")


class _Module(ModuleType):
    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        """TileLang has functions that are named as their modules are, such as `engine.lower`."""
        raise refusal(self.__name__, _INTERNALS)

    def __getattr__(self, name: str) -> object:
        path = self.__name__.removeprefix(f"{_PACKAGE}.")
        if home := _OFFERED.get(path, {}).get(name):
            module, _, alias = home.partition(":")
            return getattr(importlib.import_module(f"{_PACKAGE}.{module}"), alias or name)
        if child := sys.modules.get(f"{self.__name__}.{name}"):
            return child
        if path in _PARTS_OF and not (name.startswith("__") and name.endswith("__") and name != "__all__"):
            return getattr(importlib.import_module(f"{_PACKAGE}.{_PARTS_OF[path]}"), name)
        is_from_tvm = (path in _TVM and not name.startswith("_")) or (path == "tvm" and name in ("DataType", "const"))
        if is_from_tvm and (helper := importlib.import_module(f"{_PACKAGE}.compat.tvm").lookup(name)):
            return helper
        if path == "tvm" and not name.startswith("_"):
            raise refusal(f"tvm.{name}", _INTERNALS, RefusedAttributeError)
        if path in _REFUSED and not name.startswith("_"):
            return Refused(f"{self.__name__}.{name}", _REFUSED[path])
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def register_modules() -> None:
    """A module that `sys.modules` already holds is not bound in its parent, so `tilec.jit` stays the decorator."""
    for path in (*_OFFERED, *_PARTS_OF, *_REFUSED):
        while path and path not in _REAL:
            name = f"{_PACKAGE}.{path}"
            if name not in sys.modules:
                module = sys.modules[name] = _Module(name)
                module.__spec__, module.__path__ = ModuleSpec(name, None, is_package=True), []
            path = path.rpartition(".")[0]


def top_level(name: str) -> object:
    """The attribute `name` of the package."""
    if name == "lower":
        return Refused(f"{_PACKAGE}.lower", _INTERNALS)
    if name in _REAL:
        return importlib.import_module(f"{_PACKAGE}.{name}")
    if isinstance(module := sys.modules.get(f"{_PACKAGE}.{name}"), _Module):
        return module
    raise AttributeError(f"module {_PACKAGE!r} has no attribute {name!r}")
