"""Functions of scalars. Several take the names of Python's own, which this module therefore reaches by `builtins`."""

from __future__ import annotations

import builtins
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from tilec.dtypes import Coded, DType, float8_e4m3fn, float8_e8m0fnu, float32, float64, int32, uint8, uint32
from tilec.frontend.buffers import Element, Slice, as_place, write
from tilec.frontend.codes import decode, encode
from tilec.frontend.diagnostics import choice, error, named, operation
from tilec.frontend.element_types import as_dtype, as_element_type
from tilec.frontend.loops import coordinates
from tilec.frontend.scalar import Scalar, apply, binary, convert, converted, is_scalar, operand, to_expr, unify
from tilec.frontend.vector_values import Vector, lanes_of, reinterpreted, vector_type
from tilec.ir import expr as ir
from tilec.ir.exact import exact as marked_exact
from tilec.ir.expr import FOLD_INTEGER, Const, Expr, Load

__all__ = [
    "Cast", "__cos", "__exp", "__exp2", "__exp10", "__ffs", "__fns", "__log", "__log2", "__log10", "__sigmoid", "__sin",
    "__tan", "__tanh", "abs", "acos", "align_up", "asin", "atan", "atan2", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "cast", "cdiv", "ceil", "ceildiv", "clamp", "clz", "copysign", "cos", "cosh", "dp4a", "erf", "exact",
    "exp", "exp2", "exp10", "fast_rcp", "floor", "floordiv", "floormod", "fmod", "ieee_add", "ieee_fdiv", "ieee_fmaf",
    "ieee_frcp", "ieee_frsqrt", "ieee_fsqrt", "ieee_mul", "ieee_sub", "index_to_coordinates", "infinity", "isfinite",
    "isinf", "isnan", "log", "log1p", "log2", "log10", "max", "max_value", "min", "min_value", "nearbyint", "popcount",
    "pow", "reinterpret", "round", "rsqrt", "shift_left", "shift_right", "sigmoid", "sin", "sinh", "sqrt", "tan",
    "tanh", "trunc", "truncdiv", "truncmod",
]  # fmt: skip

_ROUNDINGS = {"": "", "rn": "", "rz": "rz", "rp": "ru", "rm": "rd"}
_TO_INTEGER = {"rn": "nearbyint", "rp": "ceil", "rm": "floor"}


def _are_ints(*values: Any) -> bool:
    return all(isinstance(value, numbers.Integral) for value in values)


def _floats(*values: Any) -> list[Expr]:
    args = unify(*values)
    return args if args[0].dtype.is_float else [ir.cast(operand(value), float32) for value in values]


def _unary(name: str, op: str | None = None) -> Callable[[Any], Scalar]:
    op = op or name
    doc = f"`{op.removeprefix('fast_')}(x)` of a float"
    doc += ", by the hardware's approximation even without fast math." if op.startswith("fast_") else "."
    return named(name, lambda x: Scalar(apply(op, *_floats(x))), doc)


def _binary(name: str) -> Callable[[Any, Any], Scalar]:
    return named(name, lambda x, y: Scalar(apply(name, *_floats(x, y))), f"C's `{name}(x, y)`.")


def _rounding(name: str) -> Callable[[Any], Any]:
    doc = f"C's `{name}(x)`. An integer is returned as it is."
    return named(name, lambda x: Scalar(apply(name, *_floats(x))) if to_expr(x).dtype.is_float else x, doc)


def _integer(name: str, meaning: str, op: str | None = None) -> Callable[[Any, Any], Any]:
    def function(a: Any, b: Any) -> Any:
        if _are_ints(a, b) and (b or not name.endswith(("div", "mod"))):
            return FOLD_INTEGER[op or name](int(a), int(b))
        return Scalar(binary(op or name, a, b))

    return named(name, function, f"{meaning}. Two Python ints give a Python int.")


exp, exp2, exp10, log, log2, log10, log1p = map(_unary, ("exp", "exp2", "exp10", "log", "log2", "log10", "log1p"))
sqrt, rsqrt, sigmoid, erf = map(_unary, ("sqrt", "rsqrt", "sigmoid", "erf"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, isnan, isinf, isfinite = map(_unary, ("sinh", "cosh", "tanh", "isnan", "isinf", "isfinite"))
atan2, fmod, copysign = map(_binary, ("atan2", "fmod", "copysign"))
floor, ceil, trunc, nearbyint = map(_rounding, ("floor", "ceil", "trunc", "nearbyint"))

# The hardware's approximations, whatever the kernel's fast-math setting.
__exp, __exp2, __exp10, __log, __log2, __log10, __sin, __cos, __tan, __tanh, __sigmoid = (
    _unary(f"__{name}", f"fast_{name}")
    for name in ("exp", "exp2", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "sigmoid")
)
fast_rcp = _unary("fast_rcp")

floordiv, floormod = _integer("floordiv", "`a // b`, rounded down"), _integer("floormod", "`a % b`, as in Python")
truncdiv, truncmod = _integer("truncdiv", "`a / b`, rounded toward zero"), _integer("truncmod", "`a % b`, as in C")
shift_left, shift_right = _integer("shift_left", "`a << b`", "shl"), _integer("shift_right", "`a >> b`", "shr")
bitwise_and, bitwise_or, bitwise_xor = (
    _integer(f"bitwise_{name}", f"Bitwise {name}", name) for name in ("and", "or", "xor")
)
_min, _max = _integer("min", "The lesser"), _integer("max", "The greater")


@operation
def min(a: Any, b: Any, *more: Any) -> Any:
    """The least value. A NaN is ignored."""
    return functools.reduce(_min, (b, *more), a)


@operation
def max(a: Any, b: Any, *more: Any) -> Any:
    """The greatest value. A NaN is ignored."""
    return functools.reduce(_max, (b, *more), a)


@operation
def clamp(x: Any, min_val: Any, max_val: Any) -> Any:
    """`min(max(x, min_val), max_val)`."""
    return min(max(x, min_val), max_val)


@operation
def abs(x: Any) -> Any:
    """The absolute value."""
    return builtins.abs(x if isinstance(x, numbers.Real) else Scalar(to_expr(x)))


@operation
def pow(x: Any, y: Any) -> Any:
    """`x` to the power `y`."""
    return x**y if _are_ints(x, y) and y >= 0 else Scalar(binary("pow", x, y))


@operation
def round(x: Any, rounding_mode: str = "ties-to-even") -> Any:
    """Rounds to a whole number, with "ties-to-even" or "ties-away-from-zero"."""
    away = choice("rounding_mode", rounding_mode, ("ties-to-even", "ties-away-from-zero")) != "ties-to-even"
    return Scalar(apply("round_away" if away else "nearbyint", *_floats(x))) if to_expr(x).dtype.is_float else x


@operation
def ceildiv(lhs: Any, rhs: Any) -> Any:
    """The quotient, rounded up."""
    if any(to_expr(value).dtype.is_float for value in (lhs, rhs)):
        raise error(f"T.ceildiv needs integers, not `{lhs!r}` and `{rhs!r}`")
    if _are_ints(lhs, rhs):
        return -floordiv(-lhs, rhs)
    dividend, divisor = to_expr(lhs), to_expr(rhs)
    is_index = not dividend.reads_memory and "uint" not in (dividend.dtype.kind, divisor.dtype.kind)
    if is_index and divisor.lo >= 0:  # this form keeps what is known of the range; see ir/quotients.py
        return floordiv(lhs + (rhs - 1), rhs)
    quotient = to_expr(floordiv(lhs, rhs))
    return Scalar(quotient + ir.cast(to_expr(floormod(lhs, rhs) != 0), quotient.dtype))


cdiv = ceildiv


@operation
def align_up(x: Any, y: Any) -> Any:
    """The least multiple of `y` that is not below `x`."""
    return ceildiv(x, y) * y


@operation
def bitwise_not(x: Any) -> Any:
    """`~x`."""
    return ~x


def _bits(name: str, x: Any) -> Expr:
    value = to_expr(x)
    if not value.dtype.is_integer:
        raise error(f"T.{name} needs an integer, but `{value!r}` is {value.dtype}")
    return value


@operation
def popcount(x: Any) -> Any:
    """The number of bits that are set."""
    value = _bits("popcount", x)
    return (int(x) % (1 << value.dtype.bits)).bit_count() if _are_ints(x) else Scalar(ir.op("popcount", value))


@operation
def clz(x: Any) -> Any:
    """The number of zeros above the highest set bit."""
    value = _bits("clz", x)
    if _are_ints(x):
        return value.dtype.bits - (int(x) % (1 << value.dtype.bits)).bit_length()
    return Scalar(ir.cast(ir.op("clz", value), int32))


@operation
def __ffs(x: Any) -> Any:
    """The position of the lowest set bit, counted from 1; 0 if there is none."""
    value = _bits("__ffs", x)
    return int(x & -x).bit_length() if _are_ints(x) else Scalar(ir.cast(ir.op("ffs", value), int32))


@operation
def __fns(mask: Any, base: Any, offset: Any) -> Scalar:
    """The position of the `offset`-th set bit of `mask`, from bit `base`; all ones if there is none."""
    return Scalar(ir.op("fns", *(ir.cast(_bits("__fns", value), uint32) for value in (mask, base, offset))))


@operation
def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The row-major coordinates of the element with this number."""
    first, *rest = coordinates(index, shape)
    return [first % shape[0], *rest]


def _packed(value: Any) -> Expr:
    place = as_place(value, "an operand of T.dp4a")
    if place.dtype != "int8" or not place.args:
        raise error(f"T.dp4a multiplies runs of four int8, but `{place.buffer}` holds {place.dtype}")
    *outer, last = place.args
    word: Expr = ir.const(0, uint32)
    for byte in range(4):
        bits = ir.reinterpret(Load(place.buffer, [*outer, last + byte]), as_dtype("uint8"))
        word = ir.op("or", word, ir.op("shl", ir.cast(bits, uint32), 8 * byte) if byte else ir.cast(bits, uint32))
    return ir.reinterpret(word, int32)


@operation
def dp4a(A: Any, B: Any, C: Any) -> None:
    """Adds to the int32 element `C` the dot product of four int8 values, starting at the elements `A` and `B`."""
    total = as_place(C, "the accumulator of T.dp4a")
    if total.dtype is not int32:
        raise error(f"T.dp4a accumulates in int32, but `{total.buffer}` holds {total.dtype}")
    write(total, ir.op("dp4a", _packed(A), _packed(B), total))


def _ieee(op: str, mode: str, *values: Any) -> Scalar:
    choice("rounding_mode", mode, ("rn", "rz", "ru", "rd"))
    args = _floats(*values)
    if args[0].dtype not in (float32, float64) and mode != "rn":
        raise error(f"rounding_mode={mode!r} needs float32 or float64, not {args[0].dtype}")
    return Scalar(apply(op, *args, mode=mode))


def _rounded_once(name: str, formula: str, function: Callable[..., Scalar]) -> Callable[..., Scalar]:
    return named(name, function, f'`{formula}`, rounded once by "rn", "rz", "ru" or "rd", even under fast math.')


ieee_add = _rounded_once("ieee_add", "x + y", lambda x, y, rounding_mode="rn": _ieee("ieee_add", rounding_mode, x, y))
ieee_sub = _rounded_once("ieee_sub", "x - y", lambda x, y, rounding_mode="rn": _ieee("ieee_sub", rounding_mode, x, y))
ieee_mul = _rounded_once("ieee_mul", "x * y", lambda x, y, rounding_mode="rn": _ieee("ieee_mul", rounding_mode, x, y))
ieee_fdiv = _rounded_once("ieee_fdiv", "x / y", lambda x, y, rounding_mode="rn": _ieee("ieee_div", rounding_mode, x, y))
ieee_fmaf = _rounded_once(
    "ieee_fmaf", "x * y + z", lambda x, y, z, rounding_mode="rn": _ieee("ieee_fma", rounding_mode, x, y, z)
)
ieee_frcp = _rounded_once("ieee_frcp", "1 / x", lambda x, rounding_mode="rn": _ieee("ieee_rcp", rounding_mode, x))
ieee_fsqrt = _rounded_once("ieee_fsqrt", "sqrt(x)", lambda x, rounding_mode="rn": _ieee("ieee_sqrt", rounding_mode, x))
ieee_frsqrt = named("ieee_frsqrt", lambda x: _ieee("ieee_rsqrt", "rn", x), "`1 / sqrt(x)`, rounded once to nearest.")


@operation
def exact(value: Any) -> Any:
    """`value`, with each float operation in it rounded on its own and at full precision, even under fast math."""
    return value if isinstance(value, numbers.Number) else Scalar(marked_exact(to_expr(value)))


@operation
def infinity(dtype: Any) -> Scalar:
    """Positive infinity, in a float type that has it."""
    kind = as_dtype(dtype)
    if not kind.is_float or kind is float8_e4m3fn:
        raise error(f"{kind} has no infinity", "T.max_value and T.min_value give its extremes.")
    return Scalar(Const(math.inf, kind))


@operation
def max_value(dtype: Any) -> Scalar:
    """The greatest finite value."""
    return _limit(as_element_type(dtype).highest, dtype)


@operation
def min_value(dtype: Any) -> Scalar:
    """The lowest finite value."""
    return _limit(as_element_type(dtype).lowest, dtype)


def _limit(value: float, dtype: Any) -> Scalar:
    element = as_element_type(dtype)
    return Scalar(ir.const(value, element.read_as if isinstance(element, Coded) else element))


@operation
def cast(value: Any, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Any:
    """Converts by value. By default floats round to nearest even, and to an integer towards zero.

    `round` may be "rn" (nearest), "rz" (towards zero), "rp" (up) or "rm" (down). 8-bit floats always saturate.
    """
    if vector := vector_type(dtype):
        return Vector(cast(lane, vector.element, round, sat, rbits) for lane in lanes_of(value, vector.lanes))
    target: DType = as_element_type(dtype)
    if round == "rs" or rbits is not None:
        raise error("stochastic rounding is not supported in this version")
    if isinstance(target, Coded):
        if round or not sat:
            raise error(f"a conversion to {target} has one way to round, and saturates", "Leave out `round` and `sat`.")
        return converted(value, target)
    if not sat and target.is_float and target.bits == 8:
        raise error(f"a conversion to {target} always saturates", "Leave out `sat=False`.")
    mode = _ROUNDINGS[choice("`round`", round, tuple(_ROUNDINGS))]
    if target.is_float and mode:
        return Scalar(ir.cast(operand(value), target, mode))
    if target.is_integer and round in _TO_INTEGER and to_expr(value).dtype.is_float:
        value = apply(_TO_INTEGER[round], *_floats(value))
    return Scalar(convert(value, target))


@operation
def Cast(dtype: Any, value: Any) -> Any:
    """`cast`, with the type first."""
    return cast(value, dtype)


@operation
def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width. The arguments may come in either order."""
    if (is_scalar(dtype) or isinstance(dtype, Vector | Slice)) and not is_scalar(value):
        value, dtype = dtype, value
    if (vector := vector_type(dtype)) or isinstance(value, Vector | Slice):
        return reinterpreted(value, vector or as_dtype(dtype))
    source, target = to_expr(value), as_element_type(dtype)
    if isinstance(value, Element) and value.place.dtype is float8_e8m0fnu:
        source = encode(source, float8_e8m0fnu)
    if isinstance(target, Coded) and source.dtype.bits == target.bits * target.lanes:
        return Scalar(decode(ir.reinterpret(source, uint8), target))
    if source.dtype.bits != target.bits:
        raise error(
            f"`{source!r}` is {source.dtype}, of {source.dtype.bits} bits, and cannot be read as {target}",
            f"Convert it to a type of {target.bits} bits first.",
        )
    return Scalar(ir.reinterpret(source, target))
