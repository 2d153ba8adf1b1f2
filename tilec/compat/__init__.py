"""The small modules that TileLang programs import, registered under their names so that they do not shape the tree."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from tilec.compat.refusals import Refused, RefusedAttributeError, refusal

_PACKAGE = "tilec"
_SWIZZLES = dict.fromkeys(("get_swizzle_layout", "make_mma_swizzle_layout"), "layout")
_MMA = {
    **_SWIZZLES,
    **dict.fromkeys(("TensorCoreIntrinEmitter", "get_mma_micro_size", "mma_store_index_map"), "intrinsics"),
}
_EMITTERS = {kind: f"{kind.upper() * (kind != 'mma')}TensorCoreIntrinEmitter" for kind in ("mma", "wgmma", "tcgen05")}

# For each module, its names and the module in which each lives, with its name there if that differs.
_OFFERED: dict[str, dict[str, str]] = {
    "carver.arch.driver": dict.fromkeys(("get_num_sms", "get_device_name"), "compat.queries"),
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
    "engine.callback": {"register_cuda_postproc_callback": "compat.hooks"},
    "engine.param": {"KernelParam": "runtime.kernel"},
    "jit": {"jit": "runtime.jit", **dict.fromkeys(("compile", "par_compile", "JITKernel"), "runtime.api")},
    "jit.kernel": {"JITKernel": "runtime.kernel"},
    "language.fp8": dict.fromkeys(("determine_fp8_type", "determine_torch_fp8_type"), "compat.queries"),
    "tileop.base": {"GemmWarpPolicy": "language"},
    "transform": {"PassConfigKey": "runtime.configs", "simplify_prim_func": "compat.hooks"},
    "transform.pass_config": {"PassConfigKey": "runtime.configs"},
    "utils": {"TensorSupplyType": "profiler", "torch_assert_close": "runtime.compare"},
    "utils.language": {"to_buffer_region": "intrinsics.operands"},
    "utils.tensor": {
        **dict.fromkeys(("TensorSupplyType", "get_tensor_supply"), "runtime.supply"),
        "torch_assert_close": "runtime.compare",
    },
}
_OTHER_HARDWARE = "tilec compiles for NVIDIA GPUs only."
_INTERNALS = "tilec has no TVM inside. To see what it decides, use kernel.remarks and kernel.get_kernel_source()."
# Any other name in these modules can be imported, and is refused when it is used.
_REFUSED = {
    **dict.fromkeys(("rocm", "metal", "cpu", "webgpu"), _OTHER_HARDWARE),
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
    "cache": "Use tilec.disable_cache() and TILEC_CACHE_DIR.",
    **dict.fromkeys(("carver", "carver.arch", "carver.template", "carver.roller"), "Give tilec.autotune a list."),
    **dict.fromkeys(("tools", "quantize"), "tilec has none of TileLang's tools."),
}
_REAL = ("intrinsics", "language", "layout")


class _Module(ModuleType):
    def __getattr__(self, name: str) -> object:
        path = self.__name__.removeprefix(f"{_PACKAGE}.")
        if home := _OFFERED.get(path, {}).get(name):
            module, _, alias = home.partition(":")
            return getattr(importlib.import_module(f"{_PACKAGE}.{module}"), alias or name)
        if child := sys.modules.get(f"{self.__name__}.{name}"):
            return child
        if path == "tvm" and not name.startswith("_"):
            raise refusal(f"tvm.{name}", _INTERNALS, RefusedAttributeError)
        if path in _REFUSED and not name.startswith("_"):
            return Refused(f"{self.__name__}.{name}", _REFUSED[path])
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def register_modules() -> None:
    """A module that `sys.modules` already holds is not bound in its parent, so `tilec.jit` stays the decorator."""
    for path in (*_OFFERED, *_REFUSED, "tvm"):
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
