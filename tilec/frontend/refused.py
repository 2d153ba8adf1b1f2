"""The names of TileLang that tilec does not offer, each with the reason and the way out."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NoReturn

from tilec.errors import ProgramError, did_you_mean
from tilec.frontend.diagnostics import error, here
from tilec.frontend.element_types import UNSUPPORTED, as_dtype
from tilec.frontend.scalar import Scalar
from tilec.ir.expr import Var

_LATER = "is not supported in this version"
_REASONS = [
    (r"mfma\w*|tvm_mfma\w*|ds_read_\w+|cooperative_tensor_\w+", "is for other hardware", "Use T.gemm and T.copy."),
    (r"decl_buffer", "belongs to TVM", "Use T.alloc_shared, T.alloc_fragment or T.alloc_local."),
    (r"launch_thread|env_thread", "belongs to TVM", "Use T.Kernel and T.get_thread_binding."),
    (r"let|Let\w*", "belongs to TVM", "Assign to a name."),
    (r"Var|var", "belongs to TVM", "Use T.dynamic for a size, T.alloc_var for a variable, or T.Ref in a macro."),
    (r"s?block_\w+|axis|tvm_\w+|call_intrin|call_\w*packed", "belongs to TVM", ""),
    (r"CUDASourceCodeKernel", "needs TileLang's headers", "Use T.import_source and T.call_extern."),
    (
        r"ptx_(mma|ldmatrix|wgmma|tcgen05)\w*|create_tma_descriptor|tma_load",
        "is a raw instruction",
        "Use the emitters of tilec.intrinsics, and T.tma_copy.",
    ),
    (r"tcgen05_gemm_sp", _LATER, "Use T.gemm_sp."),
    (r"(mma_)?gemm_blockscaled", _LATER, "Use T.gemm with `scale_A` and `scale_B`."),
    (r"\w*tcgen05_\w+|alloc_descriptor", _LATER, "Use T.tcgen05_gemm, or the emitters of tilec.intrinsics."),
    (r"tma_\w+|ptx_\w+|cp_async\w+", _LATER, "Use T.tma_copy, T.async_copy or T.copy."),
    (r"sync_global", _LATER, "Use T.sync_grid."),
    (r"clc_\w+|annotate_ws_schedule|WS\w+|ws_op", _LATER, ""),
]


class Refused:
    """Stands for a name until it is used, so that a file which only mentions the name can still be imported."""

    def __init__(self, name: str, reason: str, way_out: str) -> None:
        self._message, self._notes = f"T.{name} {reason}", [way_out] if way_out else []
        self._name = name

    def __repr__(self) -> str:
        return f"T.{self._name}"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise error(self._message, *self._notes)

    __getitem__ = __call__

    def __instancecheck__(self, instance: Any) -> bool:
        """Factories tell a dynamic size from a number by `isinstance(n, T.Var)`."""
        return isinstance(instance, Scalar) and isinstance(instance.expr, Var) if self._name == "Var" else self()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self()


class RefusedType(str):
    """The name of an element type that is refused once something is made of it."""

    def __call__(self, *args: Any) -> Any:
        return as_dtype(self)

    def __getattr__(self, name: str) -> Any:
        if name in ("bits", "bytes", "lanes", "as_torch"):
            as_dtype(self)
        raise AttributeError(name)


class UnknownName(ProgramError, AttributeError):
    """`T` has no such attribute."""


def missing(name: str, known: Collection[str]) -> Any:
    """What `T.name` gives, for a name that the language does not define."""
    if UNSUPPORTED.fullmatch(name):
        return RefusedType(name)
    for pattern, reason, way_out in _REASONS:
        if re.fullmatch(pattern, name):
            return Refused(name, reason, way_out)
    raise UnknownName(f"the language has no T.{name}", here(), did_you_mean(name, known, "T.{}".format, most=1))
