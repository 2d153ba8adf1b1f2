"""Scalar functions and conversions on numpy values. None of this is shared with the compiler's constant folding."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tilec.dtypes import DType, float32, float64

Value = Any  # a numpy scalar that all lanes share, or an array with an entry for each lane
Function = Callable[..., Value]

_TESTS: dict[str, Function] = {
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite,
}  # fmt: skip
_BASIC: dict[str, Function] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs,
    "min": np.fmin, "max": np.fmax,
}  # fmt: skip
# Computed in float64 and rounded once. The "fast_" forms mean the same, since their error is not specified.
_REAL: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "trunc", "fmod", "copysign")},
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2, "pow": np.power,
    "exp10": lambda x: np.power(10.0, x), "rsqrt": lambda x: 1 / np.sqrt(x), "rcp": lambda x: 1 / x,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "erf": np.vectorize(math.erf, otypes=[float]),
    "nearbyint": np.rint, "round_away": lambda x: np.trunc(x) + np.copysign(np.abs(x - np.trunc(x)) >= 0.5, x),
    "floordiv": lambda a, b: np.floor(a / b), "floormod": np.mod, "truncmod": np.fmod,
    "truncdiv": lambda a, b: np.trunc(a / b), "fma": lambda a, b, c: a * b + c,
}  # fmt: skip


def apply(name: str, args: Sequence[Value], dtype: DType, mode: str = "") -> Value:
    """A function of `ir.expr.ARITY` on operands of type `dtype`."""
    if dtype.is_float and dtype.bits < 32:
        args = [arg.astype(np.float32) for arg in args]  # wide enough that rounding twice changes nothing
    if name in _TESTS:
        return _TESTS[name](*args)
    if dtype.kind == "bool":
        return ~args[0] if name == "not" else _INTEGER[name](*(arg.astype(np.int32) for arg in args)) != 0
    if dtype.is_integer and name in _INTEGER:
        return _INTEGER[name](*args).astype(args[0].dtype, copy=False)
    if name in _BASIC:
        return convert(_BASIC[name](*args), dtype)
    plain = name.removeprefix("fast_").removeprefix("ieee_")
    result = (_BASIC.get(plain) or _REAL[plain])(*(arg.astype(np.float64) for arg in args))
    if name.startswith("ieee_"):
        result = np.vectorize(lambda *xs: _correctly_rounded(plain, xs[0], xs[1:], dtype, mode), [float])(result, *args)
    return convert(np.asarray(result)[()], dtype)


def convert(value: Value, dtype: DType, mode: str = "") -> Value:
    """By value. Floats round once, by `mode`, and fp8 saturates. To integers, floats truncate and saturate."""
    target = dtype.as_numpy()
    if value.dtype == target:
        return value
    from_float = value.dtype.kind not in "biu" or value.dtype.name.startswith("float")
    if from_float and value.dtype.itemsize < 4:
        value = value.astype(np.float32)
    if dtype.kind == "bool":
        return value != 0
    if dtype.is_integer:
        if from_float:
            value = np.clip(np.nan_to_num(value.astype(np.longdouble)), dtype.lowest, dtype.highest)
        return value.astype(target)
    if mode not in ("", "rn") or (value.dtype != np.float32 and dtype.bits < 32):
        value = _round(value.astype(np.longdouble), dtype, mode)
    if dtype.bits == 8:
        value = np.clip(value, -dtype.highest, dtype.highest)
    return value.astype(target)


def _smallest_exponent(dtype: DType) -> int:
    return 2 - (1 << dtype.bits - dtype.mantissa - 2)


def _round(value: Value, dtype: DType, mode: str) -> Value:
    """The float64 values nearest `value`, or next to it in the direction of `mode`, that `dtype` can hold."""
    unit = np.maximum(np.frexp(value)[1] - 1, _smallest_exponent(dtype)) - dtype.mantissa
    to_whole = {"rz": np.trunc, "ru": np.ceil, "rd": np.floor}.get(mode, np.rint)
    rounded = np.ldexp(to_whole(np.ldexp(value, -unit)), unit)
    top, bottom = (dtype.highest if mode in modes else np.inf for modes in (("rz", "rd"), ("rz", "ru")))
    return np.where(np.isinf(value), value, np.clip(rounded, -bottom, top)).astype(np.float64)[()]


def _root(x: Fraction) -> Fraction:
    """The square root, or a number so close to it that it rounds alike."""
    scale = 1 << 1200
    root = math.isqrt(x.numerator * scale * scale // x.denominator)
    return Fraction(2 * root + (Fraction(root, scale) ** 2 != x), 2 * scale)


_EXACT: dict[str, Callable[..., Fraction]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c, "rcp": lambda x: 1 / x, "sqrt": _root, "rsqrt": lambda x: _root(1 / x),
}  # fmt: skip


def _correctly_rounded(name: str, estimate: float, args: Sequence[float], dtype: DType, mode: str) -> float:
    pole = name in ("div", "rcp", "rsqrt") and args[-1] == 0
    if pole or math.isnan(estimate) or not all(map(math.isfinite, args)):
        return estimate
    exact = _EXACT[name](*(Fraction(float(arg)) for arg in args))
    if exact == 0:
        cancelled = name in ("add", "sub", "fma") and any(args)
        return -0.0 if cancelled and mode == "rd" else estimate
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, _smallest_exponent(dtype)) - dtype.mantissa)
    directions: dict[str, Function] = {"rz": math.trunc, "ru": math.ceil, "rd": math.floor}
    size = abs(directions.get(mode, round)(exact / unit) * unit)
    if size > dtype.highest:
        size = dtype.highest if mode in ("rz", "rd" if exact > 0 else "ru") else math.inf
    return float(size) if exact > 0 else -float(size)


def _unsigned(x: Value) -> Value:
    return x.astype(f"u{x.dtype.itemsize}")


def _leading_zeros(x: Value) -> Value:
    smeared, width = _unsigned(x), 8 * x.dtype.itemsize
    for step in range(width.bit_length() - 1):
        smeared = smeared | smeared >> (1 << step)
    return width - np.bitwise_count(smeared)


def _nth_set_bit(mask: int, base: int, offset: int) -> int:
    """As PTX's fns: `offset` is signed, whatever type carries it."""
    mask, base, offset = int(mask), int(base), (int(offset) + 2**31) % 2**32 - 2**31
    positions = [base] if offset == 0 else range(base, 32) if offset > 0 else range(base, -1, -1)
    found = [position for position in positions if position >= 0 and mask >> position & 1]
    nth = max(abs(offset), 1)
    return found[nth - 1] if nth <= len(found) else -1


def _dot_of_bytes(a: Value, b: Value, c: Value) -> Value:
    byte = f"{a.dtype.kind}1"
    return c + sum((a >> at).astype(byte).astype(a.dtype) * (b >> at).astype(byte) for at in (0, 8, 16, 24))


_INTEGER: dict[str, Function] = {
    **{name: function for name, function in _BASIC.items() if name != "div"},
    "floordiv": np.floor_divide, "floormod": np.mod, "truncmod": np.fmod,
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "shl": np.left_shift, "shr": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "popcount": lambda x: np.bitwise_count(_unsigned(x)), "clz": _leading_zeros,
    "ffs": lambda x: np.bitwise_count(_unsigned(x ^ (x - 1))) * (x != 0),
    "fns": lambda *args: np.vectorize(_nth_set_bit, [np.int64])(*args)[()], "dp4a": _dot_of_bytes,
}  # fmt: skip


def matrix_product(a: Value, b: Value, initial: Value, dtype: DType) -> Value:
    """initial + a @ b, summed in float64, which is exact for integers, and rounded once."""
    a, b = ((x.view(np.uint32) & ~np.uint32(0x1FFF)).view(np.float32) if x.dtype == np.float32 else x for x in (a, b))
    total = convert(initial, float64) + convert(a, float64) @ convert(b, float64)
    return convert(total if dtype.is_float else total.astype(np.int64), dtype)


def combiner(kind: str, nan_propagate: bool = False) -> np.ufunc:
    """What joins two values in a reduction, a scan or an atomic."""
    functions: dict[str, np.ufunc] = {
        "sum": np.add, "add": np.add, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
        "max": np.maximum if nan_propagate else np.fmax, "min": np.minimum if nan_propagate else np.fmin,
    }  # fmt: skip
    return functions[kind.removeprefix("abs").removeprefix("bit")]


def is_nan(value: Value) -> Value:
    return np.isnan(convert(value, float32))
