"""torch's integer arithmetic on a kernel's scalars: in 32 bits where the operands' ranges prove that the same.

The language's int32 and int64 must not overflow, and torch's integers wrap. So what may overflow is computed unsigned.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilec.language as T

_LARGEST_FORMULA = 96  # nodes
# The compiler rearranges signed sums, and may add a divisor to one. So they keep to half their type's range.
_REARRANGED = (operator.add, operator.sub, operator.mul, operator.lshift)
_OVERHANGS = 2**14  # which leaves room for the sum of two indices


@T.macro
def named(formula: Any) -> Any:
    value = formula
    return value


def bounded(value: Any) -> Any:
    """A large formula gets a name, since each use would otherwise copy it."""
    return named(value) if value.expr.size > _LARGEST_FORMULA else value


class Integer(NamedTuple):
    """A scalar that lies from `lo` to `hi`. It is int32 if that holds them, and otherwise int64."""

    value: Any
    lo: int
    hi: int


def _fits(dtype: Any, *numbers: int) -> bool:
    return all(dtype.lowest <= number <= dtype.highest for number in numbers)


def within(value: Any, lo: int, hi: int) -> Integer:
    return Integer(bounded(T.cast(lo if lo == hi else value, T.int32 if _fits(T.int32, lo, hi) else T.int64)), lo, hi)


def any_of(value: Any, dtype: Any) -> Integer:
    return within(value, dtype.lowest, dtype.highest)


def constant(number: int) -> Integer:
    return within(number, number, number)


def wrapped(x: Integer, dtype: Any) -> Integer:
    if _fits(dtype, x.lo, x.hi):
        return x
    return constant(dtype.nearest(x.lo)) if x.lo == x.hi else any_of(T.cast(x.value, dtype), dtype)


def truncated(real: Any, dtype: Any) -> Integer:
    wide = T.int32 if _fits(T.int32, dtype.lowest, dtype.highest) else T.int64
    return wrapped(any_of(T.cast(real, wide), wide), dtype)


def where(condition: Any, a: Integer, b: Integer) -> Integer:
    return within(T.Select(condition, a.value, b.value), min(a.lo, b.lo), max(a.hi, b.hi))


def _computed(function: Callable[..., Any], dtype: Any, lo: int, hi: int, *operands: Integer) -> Integer:
    """`lo` and `hi` bound the result before it wraps."""
    ends = [end for operand in operands for end in (operand.lo, operand.hi)]
    if _fits(dtype, lo, hi) or _fits(T.int32, lo, hi):
        wide = T.int32 if _fits(T.int32, lo, hi, *ends) else T.int64
        is_tight = function in _REARRANGED and max(map(abs, (lo, hi, *ends))) > wide.highest // 2 + _OVERHANGS
        value = _computed_in(_unsigned(wide) if is_tight else wide, function, operands)
        return wrapped(within(T.cast(value, wide), lo, hi), dtype)
    return any_of(T.cast(_computed_in(_unsigned(dtype), function, operands), dtype), dtype)


def _unsigned(dtype: Any) -> Any:
    return T.uint64 if dtype.bits == 64 else T.uint32


def _computed_in(dtype: Any, function: Callable[..., Any], operands: Sequence[Integer]) -> Any:
    return function(*(T.cast(x.value, dtype) for x in operands))


def _monotonic(function: Callable[..., Any], dtype: Any, a: Integer, b: Integer) -> Integer:
    """For a function whose extremes lie at the ends of its operands' ranges."""
    corners = [function(x, y) for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
    return _computed(function, dtype, min(corners), max(corners), a, b)


_mul = functools.partial(_monotonic, operator.mul)
_maximum = functools.partial(_monotonic, T.max)
_minimum = functools.partial(_monotonic, T.min)


def _neg(dtype: Any, x: Integer) -> Integer:
    return _monotonic(operator.sub, dtype, constant(0), x)


def _abs(dtype: Any, x: Integer) -> Integer:
    if x.lo >= 0:
        return x
    if not _fits(dtype, -x.lo):  # the lowest value is its own negation
        return where(x.value < 0, _neg(dtype, x), x)
    return _computed(abs, dtype, 0, max(-x.lo, x.hi), x)


def _bitwise(function: Callable[..., Any], dtype: Any, a: Integer, b: Integer) -> Integer:
    mask = (1 << max(max(end, ~end).bit_length() for end in (a.lo, a.hi, b.lo, b.hi))) - 1
    if function is operator.and_ and max(a.lo, b.lo) >= 0:
        return _computed(function, dtype, 0, min(x.hi for x in (a, b) if x.lo >= 0), a, b)
    return _computed(function, dtype, 0 if min(a.lo, b.lo) >= 0 else ~mask, mask, a, b)


def _count(count: Integer, bits: int) -> tuple[Any, Integer]:
    """Whether a shift is by less than so many bits; and its count if so, and otherwise the largest."""
    if count.lo >= 0 and count.hi < bits:
        return True, count
    is_valid = (count.value >= 0) & (count.value < bits)
    return is_valid, within(T.Select(is_valid, count.value, bits - 1), 0, bits - 1)


def _left_shift(dtype: Any, x: Integer, count: Integer) -> Integer:
    is_valid, count = _count(count, dtype.bits)
    return where(is_valid, _monotonic(operator.lshift, dtype, x, count), constant(0))


def _right_shift(dtype: Any, x: Integer, count: Integer) -> Integer:
    return _monotonic(operator.rshift, dtype, x, _count(count, x.value.dtype.bits)[1])


def _divisor(b: Integer) -> Integer:
    """1 takes the place of the two divisors for which C may leave the result undefined."""
    return b if b.lo > 0 or b.hi < -1 else where((b.value == 0) | (b.value == -1), constant(1), b)


def _quotient(function: Callable[..., Any], dtype: Any, a: Integer, b: Integer) -> Integer:
    if b.lo > 0:
        return _computed(function, dtype, min(a.lo // b.lo, 0), max(a.hi // b.lo, 0), a, b)
    reach = max(-a.lo, a.hi)
    quotient = _computed(function, dtype, max(-reach, dtype.lowest), min(reach, dtype.highest), a, _divisor(b))
    return where(b.value == 0, constant(0), where(b.value == -1, _neg(dtype, a), quotient))


def _remainder(dtype: Any, a: Integer, b: Integer) -> Integer:
    return _computed(T.floormod, dtype, min(b.lo + 1, 0), max(b.hi - 1, 0), a, _divisor(b))


def _fmod(dtype: Any, a: Integer, b: Integer) -> Integer:
    reach = max(-b.lo, b.hi, 1) - 1
    return _computed(T.truncmod, dtype, min(max(a.lo, -reach), 0), max(min(a.hi, reach), 0), a, _divisor(b))


def _pow(dtype: Any, base: Integer, exponent: Integer) -> Integer:
    """By squaring. A negative exponent gives 0, but for the bases 1 and -1."""
    one = constant(1)
    if base.lo == base.hi == 2:
        return _left_shift(dtype, one, exponent)
    result = one
    square = base
    for bit in range(max(exponent.hi, 0).bit_length()):
        square = _mul(dtype, square, square) if bit else square
        if exponent.lo != exponent.hi:
            result = where((exponent.value >> bit & 1) == 1, _mul(dtype, result, square), result)
        elif exponent.lo >> bit & 1:
            result = _mul(dtype, result, square)
    if exponent.lo >= 0:
        return result
    of_unit = where((exponent.value & 1) == 1, base, one)
    return where(exponent.value < 0, where((base.value == 1) | (base.value == -1), of_unit, constant(0)), result)


# Each takes the type of its result first.
FUNCTIONS: dict[str, Callable[..., Integer]] = {
    "add": functools.partial(_monotonic, operator.add),
    "sub": functools.partial(_monotonic, operator.sub),
    "mul": _mul,
    "neg": _neg,
    "abs": _abs,
    "sign": lambda dtype, x: _minimum(dtype, _maximum(dtype, x, constant(-1)), constant(1)),
    "pow": _pow,
    "floor_divide": functools.partial(_quotient, T.floordiv),
    "trunc_divide": functools.partial(_quotient, T.truncdiv),
    "remainder": _remainder,
    "fmod": _fmod,
    **dict.fromkeys(("maximum", "fmax", "clamp_min"), _maximum),
    **dict.fromkeys(("minimum", "fmin", "clamp_max"), _minimum),
    "clamp": lambda dtype, x, lo, hi: _minimum(dtype, _maximum(dtype, x, lo), hi),
    "relu": lambda dtype, x: _maximum(dtype, x, constant(0)),
    "bitwise_and": functools.partial(_bitwise, operator.and_),
    "bitwise_or": functools.partial(_bitwise, operator.or_),
    "bitwise_xor": functools.partial(_bitwise, operator.xor),
    "bitwise_not": lambda dtype, x: _computed(operator.invert, dtype, ~x.hi, ~x.lo, x),
    "bitwise_left_shift": _left_shift,
    "bitwise_right_shift": _right_shift,
    "where": lambda dtype, condition, a, b: where(condition, a, b),
}
