"""Element types as the language spells them, and the type of a mixed operation."""

from __future__ import annotations

import re
from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.frontend.diagnostics import error

# Types that programs may name, but that this version cannot store or compute with.
UNSUPPORTED = re.compile(r"u?int[12]|float[46]_\w+|float8_e\dm\d\w*|(bool|u?int\d+|b?float\d+)x\d+")


class PointerType:
    """`T.ptr`: a raw address, as a parameter's annotation or as the element type of a table."""

    def __call__(self, dtype: Any = None) -> PointerType:
        return self

    def __repr__(self) -> str:
        return "T.ptr"


def as_element_type(spec: Any) -> DType:
    """The type of a buffer's elements, which may be one that only memory holds."""
    return dtypes.lookup_coded(spec) or as_dtype(spec)


def as_dtype(spec: Any) -> DType:
    if coded := dtypes.lookup_coded(spec):
        raise error(
            f"only tensors and tiles hold {coded}",
            f"Their elements are read as {coded.read_as}; use that type here.",
        )
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, PointerType) or (isinstance(spec, str) and spec == "handle"):
        return dtypes.int64
    if found := dtypes.lookup(spec):
        return found
    names = ", ".join(dict.fromkeys([*dtypes.BY_NAME.values(), *dtypes.CODED.values()]))
    if re.fullmatch(r"\w+x\d+", name := str(spec).removeprefix("torch.")) and dtypes.lookup(name.rpartition("x")[0]):
        raise error(f"the vector type {name} is not supported here", "Declare its lanes, and take a T.view of them.")
    if UNSUPPORTED.fullmatch(name):
        raise error(f"the type {name} is not supported in this version", f"The element types are {names}.")
    raise error(f"{spec!r} is not an element type", f"The element types are {names}.")


class _Lookup(type):
    def __call__(cls, spec: Any) -> Any:
        return as_element_type(spec)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, DType)


class dtype(metaclass=_Lookup):
    """`T.dtype(x)` is the element type meant by a name, a torch or numpy dtype, or Python's int, float or bool."""


def promote(a: DType, b: DType) -> DType:
    """The type in which values of these two types are combined.

    >>> promote(dtypes.int64, dtypes.float16), promote(dtypes.float16, dtypes.bfloat16)
    ('float16', 'float32')
    """
    a, b = a.storage, b.storage
    if a is b:
        return a
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if dtypes.bool_ in (a, b):
        return b if a is dtypes.bool_ else a
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    return dtypes.float32 if a.is_float else dtypes.unsigned(a.bits)
