"""The hardware's approximate functions: the true value, and an error of the size that PTX allows.

The error is a hash of the operand, so runs repeat, but the bits are not the GPU's. Zeros, infinities and powers of two
are exact, as they are there. Values are float64, and each size leaves room for the rounding that follows.

- ex2 is off by 1.3 ulp, or 1 in f16 and bf16, and exact for integers.
- rcp, sqrt and rsqrt are off by 1 ulp. div.approx and div.full multiply by rcp; the first gives 0 above 2^126.
- lg2 is off by 2^-22, relative or absolute. A power of two below 1 gives the next float32 above, as on an H200.
- sin and cos are off by 2^-20.4 within 2 pi of zero, and by about 2^-23 of the angle beyond.
- tanh is off by 2^-11, relative, or 1 ulp in f16 and bf16. It is exact where it rounds to 1, and for subnormals.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tilec.sim.formats import F32, Format
from tilec.sim.lanes import Array

_TURNS_PER_RADIAN = float(np.float32(1 / math.tau))
_SINE_ERROR = 2**-20.4 - 2**-25  # within a turn of zero. An H200's cosine passes 2^-20.5


def _noise(x: Array) -> Array:
    """Between -1 and 1, and the same for x and -x."""
    bits = x.astype(np.float32).view(np.uint32)
    return np.asarray(((bits ^ (bits << 1) >> 17) * np.uint32(0x9E3779B2)).view(np.int32) * 2.0**-31)


def _off_by(units: float, value: Array, x: Array, form: Format = F32) -> Array:
    """`value`, moved by up to so many units in the last place."""
    fraction, exponent = np.frexp(value)
    error = _noise(x) * (units * 2.0 ** -(form.fraction + 1)) * np.trunc(fraction * (2 - 2**-52))  # 0, or the sign
    return np.asarray(np.ldexp(np.where(np.isinf(value), value, fraction + error), exponent))


def reciprocal(x: Array, form: Format = F32) -> Array:
    return _off_by(0.5, 1 / x, x)


def _log2(x: Array, form: Format) -> Array:
    """The error is absolute near 1, so the logarithm of a number next to 1 has no right digit."""
    value = np.log2(x)
    # An H200 gives the next float32 above a negative whole number.
    of_power = np.where(np.isfinite(value) & (value < 0), np.nextafter(value.astype(np.float32), 0), value)
    return np.where(value == np.rint(value), of_power, value + _noise(x) * 2**-22.5 * np.maximum(np.abs(value), 1))


def _periodic(function: Callable[[Array], Array]) -> Callable[[Array, Format], Array]:
    """The angle is cut to a float32 number of turns, so the error grows with it."""

    def approximate(x: Array, form: Format) -> Array:
        turns = F32.round(x * _TURNS_PER_RADIAN, "rz")
        value, true = function(math.tau * np.fmod(turns, 1)) + _noise(x) * 2**-22, function(x)
        value = np.where(np.abs(x) <= math.tau, np.clip(value, true - _SINE_ERROR, true + _SINE_ERROR), value)
        return np.where(x == 0, true, np.clip(value, -1, 1))

    return approximate


def _tanh(x: Array, form: Format) -> Array:
    value = np.tanh(x)
    rough = np.clip(value * (1 + _noise(x) * (2**-11 - 2**-23 if form is F32 else 2.0 ** -(form.fraction + 2))), -1, 1)
    is_exact = (np.abs(value) > 1 - 2**-25) | (np.abs(x) < 2.0**form.min_exponent)
    return np.where(is_exact, value, rough)


APPROXIMATIONS: dict[str, Callable[[Array, Format], Array]] = {
    "ex2": lambda x, form: _off_by(0.8 if form is F32 else 0.5, np.exp2(x), x, form),
    "lg2": _log2,
    "sin": _periodic(np.sin),
    "cos": _periodic(np.cos),
    "tanh": _tanh,
    "rcp": reciprocal,
    "sqrt": lambda x, form: _off_by(0.5, np.sqrt(x), x),
    "rsqrt": lambda x, form: _off_by(0.5, 1 / np.sqrt(x), x),
}
