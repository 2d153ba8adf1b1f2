"""A tile-level GEMM and attention kernel compiler.

Write kernels with `tilec.language`, and build them with `tilec.compile` or `tilec.jit`.
"""

import importlib as _importlib
import typing as _typing

from tilec import callbacks as _callbacks
from tilec import compat as _compat
from tilec.errors import (
    ArgumentError,
    DeviceError,
    PerformanceError,
    PerformanceWarning,
    ProgramError,
    Remark,
    ResourceError,
    SimulationError,
    TilecError,
    TilecWarning,
    ToolchainError,
)
from tilec.math import cdiv, next_power_of_2

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "DataType",
    "DeviceError",
    "ExportError",
    "Fragment",
    "JITKernel",
    "Layout",
    "MatrixDescriptor",
    "PassConfigKey",
    "PerformanceError",
    "PerformanceWarning",
    "Profiler",
    "ProgramError",
    "Remark",
    "ResourceError",
    "SimulationError",
    "TensorMap",
    "TensorSupplyType",
    "TilecError",
    "TilecWarning",
    "ToolchainError",
    "autotune",
    "bench",
    "cdiv",
    "check",
    "compile",
    "diff",
    "disable_cache",
    "enable_cache",
    "is_cache_enabled",
    "jit",
    "load",
    "next_power_of_2",
    "par_compile",
    "profile",
    "set_log_level",
]

# Everything else is imported when it is first used, which keeps `import tilec` quick.
_MODULES = ("autotuner", "comparing", "explain", "language", "layout", "measuring", "ops", "profiler", "sim", "testing")
_HOMES = {
    "DataType": "language:dtype",
    "ExportError": "runtime.export.folder",
    "Fragment": "layout",
    "JITKernel": "runtime.kernel",
    "Layout": "layout",
    "MatrixDescriptor": "hardware.matrix_descriptors",
    "PassConfigKey": "runtime.configs",
    "Profiler": "profiler",
    "TensorMap": "runtime.tensor_map",
    "TensorSupplyType": "profiler",
    "autotune": "autotuner",
    "bench": "measuring",
    "check": "measuring",
    "compile": "runtime.api",
    "diff": "comparing",
    "disable_cache": "toolchain.cache",
    "enable_cache": "toolchain.cache",
    "is_cache_enabled": "toolchain.cache",
    "jit": "runtime.jit",
    "load": "runtime.export.loading",
    "par_compile": "runtime.api",
    "profile": "measuring",
}

if _typing.TYPE_CHECKING:
    from tilec.autotuner import autotune
    from tilec.comparing import diff
    from tilec.hardware.matrix_descriptors import MatrixDescriptor
    from tilec.language import dtype as DataType
    from tilec.layout import Fragment, Layout
    from tilec.measuring import bench, check, profile
    from tilec.profiler import Profiler, TensorSupplyType
    from tilec.runtime.api import JITKernel, PassConfigKey, compile, par_compile
    from tilec.runtime.export.folder import ExportError
    from tilec.runtime.export.loading import load
    from tilec.runtime.jit import jit
    from tilec.runtime.tensor_map import TensorMap
    from tilec.toolchain.cache import disable_cache, enable_cache, is_cache_enabled
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return _importlib.import_module(f"tilec.{name}")
        if name not in _HOMES:
            return _compat.top_level(name)
        module, _, alias = _HOMES[name].partition(":")
        globals()[name] = value = getattr(_importlib.import_module(f"tilec.{module}"), alias or name)
        return value


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "math"]


def set_log_level(level: int | str) -> None:
    """Sets the level of the "tilec" logger, such as "INFO" or `logging.ERROR`."""
    import logging

    logger = logging.getLogger("tilec")
    logger.setLevel(level.upper() if isinstance(level, str) else level)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


def _count_sms() -> int:
    from tilec.compat.queries import get_num_sms

    return get_num_sms()


def _make_profiler(kernel: "JITKernel", supply_type: "TensorSupplyType | None") -> "Profiler":
    from tilec.profiler import Profiler

    return Profiler(kernel, supply_type)


_callbacks.count_sms = _count_sms
_callbacks.make_profiler = _make_profiler
_compat.register_modules()
