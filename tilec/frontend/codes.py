"""The arithmetic between a coded type's codes, held in uint8, and the numbers that they stand for."""

from __future__ import annotations

import itertools
import math

from tilec import dtypes as t
from tilec.dtypes import Coded
from tilec.frontend.diagnostics import error
from tilec.ir.expr import ZERO, Expr, cast, const, eq, le, lt, op, reinterpret, select

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_NAN = 255


def half_of(byte: Expr, position: Expr) -> Expr:
    """The 4-bit code at a position along a row, from the byte that holds it."""
    return cast(op("and", op("shr", cast(byte, t.int32), cast(position % 2, t.int32) * 4), 15), t.uint8)


def decode(code: Expr, dtype: Coded) -> Expr:
    bits = cast(code, t.int32)
    if dtype is t.float4_e2m1fn:
        # At the bottom of a float16's exponent, the code has the right subnormal too, only 2**14 times too small.
        half = op("or", op("and", bits, 7) * 512, op("and", bits, 8) * 4096)
        return cast(reinterpret(cast(half, t.uint16), t.float16), t.float32) * const(2.0**14, t.float32)
    if dtype is t.float8_e8m0fnu:
        power = reinterpret(select(eq(bits, 0), 1 << 22, bits * (1 << 23)), t.float32)
        return select(eq(bits, _E8M0_NAN), const(math.nan, t.float32), power)
    return cast(op("xor", bits, 8) - 8 if dtype is t.int4 else bits, dtype.read_as)


def encode(value: Expr, dtype: Coded) -> Expr:
    """`value` is mentioned several times, and so had best be a variable."""
    if dtype.lanes > 1:
        if value.dtype is not t.uint8:
            raise error(
                f"an element of {dtype} is two numbers, and cannot be made of `{value!r}`, which is {value.dtype}",
                "Store the pair's bits as a uint8, or store each number through a T.view of float4_e2m1fn.",
            )
        return value
    if dtype.is_integer:
        if value.dtype.is_float:
            value = op("min", op("max", cast(value, t.int32), int(dtype.lowest)), int(dtype.highest))
        return cast(op("and", cast(value, t.int32), 15), t.uint8)
    wide = value if value.dtype is t.float64 else cast(value, t.float32)
    return cast(_nearest_e2m1(wide) if dtype is t.float4_e2m1fn else _e8m0_above(wide), t.uint8)


def _nearest_e2m1(value: Expr) -> Expr:
    """Counts the midpoints that the magnitude has passed. A tie goes to the even code, and NaN to 6."""
    size = op("abs", value)
    stays = (
        (lt if code % 2 else le)(size, const((low + high) / 2, value.dtype))
        for code, (low, high) in enumerate(itertools.pairwise(_E2M1))
    )
    magnitude = 7 - sum((cast(test, t.int32) for test in stays), start=ZERO)
    is_negative = op("and", lt(reinterpret(cast(value, t.float32), t.int32), 0), eq(value, value))
    return magnitude + cast(is_negative, t.int32) * 8


def _e8m0_above(value: Expr) -> Expr:
    """Rounds the magnitude up, as a scale must if what it divides is not to overflow."""
    bits = op("and", reinterpret(cast(op("abs", value), t.float32, "ru"), t.int32), 0x7FFFFFFF)
    infinity = 0xFF << 23
    exponent = op("min", op("shr", op("min", bits, infinity) + ((1 << 23) - 1), 23), _E8M0_NAN - 1)
    return select(lt(infinity, bits), _E8M0_NAN, select(le(bits, 1 << 22), 0, exponent))
