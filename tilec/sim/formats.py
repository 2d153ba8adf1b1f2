"""Floating-point formats and their rounding.

Narrow results are computed in float64 and rounded once. Where float64 is not exact it is rounded to odd, which keeps
the second rounding right.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilec.sim.lanes import UNSIGNED, Array

TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}


@dataclass(frozen=True)
class Format:
    bits: int
    fraction: int
    min_exponent: int
    largest: float
    has_infinity: bool = True

    @cached_property
    def table(self) -> Array:
        """The value of every code of a format of up to 16 bits."""
        code = np.arange(1 << self.bits - 1)
        exponent, fraction = code >> self.fraction, code & (1 << self.fraction) - 1
        significand = fraction + ((exponent > 0) << self.fraction)
        values = np.ldexp(significand.astype(float), np.maximum(exponent, 1) - 1 + self.min_exponent - self.fraction)
        beyond = np.flatnonzero(values > self.largest)
        values[beyond] = np.nan
        if self.has_infinity:
            values[beyond[0]] = np.inf
        return np.concatenate([values, -values])

    def decode(self, codes: Array) -> Array:
        """Codes as float64."""
        if self.bits <= 16:
            return self.table.take(codes)
        if self is TF32:
            codes = codes & np.uint32(0xFFFFE000)
        return codes.view(f"f{self.bits // 8}").astype(np.float64, copy=False)

    def from_byte(self, padded: Array) -> Array:
        """The codes of a narrow format that the tensor cores take one to a byte, with the sign in bit 5."""
        return (padded & 0x3F) >> 6 - self.bits

    def round(self, x: Array, mode: str = "rn", finite: bool = False) -> Array:
        """The float64 values `x`, rounded to values of this format."""
        step = np.maximum(np.frexp(x)[1] - 1, self.min_exponent) - self.fraction
        y: Array = np.ldexp(TO_INTEGER[mode](np.ldexp(x, -step)), step)
        beyond = np.abs(y) > self.largest
        if beyond.any():
            inward = {"rz": True, "rm": x > 0, "rp": x < 0}.get(mode, False) & np.isfinite(x)
            y = np.where(beyond, np.copysign(np.where(inward | finite, self.largest, np.inf), x), y)
        return y

    def encode(self, x: Array, mode: str = "rn", finite: bool = False) -> Array:
        """The codes of the float64 values `x`. Every NaN becomes the hardware's: all ones but the sign."""
        if self is F64:
            return x.view(np.uint64)
        if mode != "rn" or finite or self not in (F32, F16):
            x = self.round(x, mode, finite)
        codes: Array
        if self is F16:
            codes = x.astype(np.float16).view(np.uint16)
        elif self.bits >= 16:
            codes = (x.astype(np.float32).view(np.uint32) >> 32 - self.bits).astype(UNSIGNED[self.bits], copy=False)
        else:
            magnitudes = np.searchsorted(self.table[: 1 << self.bits - 1], np.abs(x))
            codes = (magnitudes | np.signbit(x) << self.bits - 1).astype(np.uint8)
        codes[x != x] = 0x7FFFE000 if self is TF32 else (1 << self.bits - 1) - 1
        return codes

    def flush(self, x: Array) -> Array:
        """Subnormal values become zeros of the same sign."""
        return x * (np.abs(x) >= 2.0**self.min_exponent)


F64 = Format(64, 52, -1022, float(np.finfo(np.float64).max))
F32 = Format(32, 23, -126, (2 - 2**-23) * 2.0**127)
TF32 = Format(32, 10, -126, (2 - 2**-10) * 2.0**127)
BF16 = Format(16, 7, -126, (2 - 2**-7) * 2.0**127)
F16 = Format(16, 10, -14, 65504.0)
FORMATS = {
    "f64": F64,
    "f32": F32,
    "tf32": TF32,
    "bf16": BF16,
    "f16": F16,
    "e5m2": Format(8, 2, -14, 57344.0),
    "e4m3": Format(8, 3, -6, 448.0, has_infinity=False),
    "e3m2": Format(6, 2, -2, 28.0, has_infinity=False),
    "e2m3": Format(6, 3, 0, 7.5, has_infinity=False),
    "e2m1": Format(4, 1, 0, 6.0, has_infinity=False),
}
POWERS_OF_TWO = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)  # the value of each code of ue8m0


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The nearest float64 to a + b, and what it lacks."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def round_to_odd(nearest: Array, error: Array) -> Array:
    inexact_and_even = (np.abs(error) > 0) & (nearest.view(np.uint64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


def round_directed(nearest: Array, error: Array, mode: str) -> Array:
    """A float64 result in another rounding mode, from the nearest one and the sign of what that lacks."""
    if mode == "rn":
        return nearest
    moves = {"rp": error > 0, "rm": error < 0, "rz": np.sign(error) * np.sign(nearest) < 0}[mode]
    return np.where(moves, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


def smaller(a: Array, b: Array) -> Array:
    """The hardware's minimum: it ignores a NaN, and -0 is below +0."""
    return np.where(np.signbit(a) & (a == b), a, np.where(a == b, b, np.fmin(a, b)))


def larger(a: Array, b: Array) -> Array:
    # Only zeros can be equal yet differ, and their sum has the sign that the maximum needs.
    result: Array = np.fmax(a, b)
    if np.count_nonzero(result) == result.size:
        return result
    return np.where((a == 0) & (b == 0), a + b, result)
