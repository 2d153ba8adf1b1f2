"""Element types and constants in CUDA C++. The narrow floats are plain structs of their bits."""

from __future__ import annotations

import functools
import math

import numpy as np

from tilec import dtypes as t
from tilec.backends.calls import helper
from tilec.ir.expr import Const

C_TYPES: dict[t.DType, str] = {
    t.bool_: "bool", t.int8: "signed char", t.int16: "short", t.int32: "int", t.int64: "long long",
    t.uint8: "unsigned char", t.uint16: "unsigned short", t.uint32: "unsigned", t.uint64: "unsigned long long",
    t.float32: "float", t.tfloat32: "float", t.float64: "double",
    t.float16: "float16", t.bfloat16: "bfloat16", t.float8_e4m3fn: "float8_e4m3", t.float8_e5m2: "float8_e5m2",
}  # fmt: skip
NARROW_FLOATS = {
    dtype: helper(f"struct {name} {{ {C_TYPES[t.unsigned(dtype.bits)]} bits; }};")
    for dtype, name in C_TYPES.items()
    if dtype.is_float and dtype.bits < 32
}
_SUFFIXES = {t.int64: "LL", t.uint32: "u", t.uint64: "ULL"}


def literal(constant: Const) -> str:
    """Without loss. A negative number is left for the caller to parenthesise."""
    dtype, value = constant.dtype.storage, constant.value
    if dtype is t.bool_:
        return "true" if value else "false"
    if dtype in NARROW_FLOATS:
        return f"{C_TYPES[dtype]}{{{dtype.to_bits(value):#x}}}"
    if dtype.is_float:
        if math.isfinite(value):
            return f"{np.float32(value)!s}f" if dtype is t.float32 else repr(value)
        return f"{'__uint_as_float' if dtype is t.float32 else '__longlong_as_double'}({dtype.to_bits(value):#x})"
    if dtype.bits >= 32 and value == dtype.lowest != 0:  # its magnitude alone would not fit the type
        return f"({value + 1}{_SUFFIXES.get(dtype, '')} - 1)"
    if dtype.kind == "uint" and value >= 0x1000:  # most likely a mask or a selector of bytes
        return hexadecimal(int(value), dtype)
    return f"{value}{_SUFFIXES.get(dtype, '')}"


def hexadecimal(value: int, dtype: t.DType) -> str:
    """It has the type of the decimal literal, since a positive value fits that."""
    return f"{value:#x}{_SUFFIXES.get(dtype, '')}"


@functools.lru_cache(maxsize=64)  # each #line directive spells its file
def string_literal(text: str) -> str:
    plain = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(plain)}"'
