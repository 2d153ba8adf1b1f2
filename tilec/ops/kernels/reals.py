"""torch's float functions on a kernel's scalars, and their gradients as its autograd gives them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import tilec.language as T
from tilec.ops.kernels.integers import bounded

LOG2E = math.log2(math.e)
_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBE = 0.044715
# The exponents for which torch calls no pow, so that their results differ at -0.0 and at -inf.
_POWERS: dict[float, Callable[[Any], Any]] = {
    0: lambda x: x.dtype(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: T.sqrt,
    -0.5: T.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _known(x: Any) -> Any:
    """A constant's value, or None."""
    return getattr(x.expr, "value", None)


def _maximum(a: Any, b: Any) -> Any:
    """Unlike T.max, it keeps a NaN."""
    return T.Select((a < b) | (b != b), b, a)


def _minimum(a: Any, b: Any) -> Any:
    return T.Select((b < a) | (b != b), b, a)


def _sign(x: Any) -> Any:
    return T.Select(x > 0, x.dtype(1), T.Select(x < 0, x.dtype(-1), 0))


def _pow(base: Any, exponent: Any) -> Any:
    if _known(exponent) in _POWERS:
        return _POWERS[_known(exponent)](base)
    return T.exp2(exponent) if _known(base) == 2 else T.pow(base, exponent)


def _lies_across(rest: Any, divisor: Any) -> Any:
    """Whether a truncating division leaves a rest of the other sign than its divisor."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _remainder(a: Any, b: Any) -> Any:
    rest = T.fmod(a, b)
    return T.Select(_lies_across(rest, b), rest + b, rest)


def _floor_divide(a: Any, b: Any) -> Any:
    """The quotient that goes with the remainder. floor(a / b) is one more where the division rounds up to a whole."""
    rest = T.fmod(a, b)
    quotient = bounded(T.exact((a - rest) / b - T.Select(_lies_across(rest, b), a.dtype(1), 0)))
    whole = T.floor(quotient)
    nearest = T.Select(quotient - whole > 0.5, whole + 1, whole)
    return T.Select(b == 0, a / b, T.Select(quotient == 0, T.copysign(quotient, a / b), nearest))


def _gelu_angle(x: Any) -> Any:
    return x * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBE * (x * x))


def _quick_sigmoid(x: Any, scale: float = 1) -> Any:
    """Of x * scale. The hardware's exponential and reciprocal are within a few of float32's last bits."""
    return T.fast_rcp(1 + T.__exp2(x * (-scale * LOG2E)))


def quick_tanh(x: Any) -> Any:
    """Off by 2^-22, however small its result is. The hardware's own is off by 2^-11."""
    return 1 - 2 * _quick_sigmoid(x, -2)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(T, name) for name in ("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf")},
    **{name: getattr(T, name) for name in ("sin", "cos", "tan", "atan", "tanh", "sigmoid")},
    **{name: getattr(T, name) for name in ("floor", "ceil", "trunc", "round", "fmod")},
    "div": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "floor_divide": _floor_divide,
    "trunc_divide": lambda a, b: T.trunc(a / b),
    "remainder": _remainder,
    "pow": _pow,
    "sign": _sign,
    **dict.fromkeys(("maximum", "clamp_min", "open_clamp_min"), _maximum),
    **dict.fromkeys(("minimum", "clamp_max", "open_clamp_max"), _minimum),
    **dict.fromkeys(("fmax", "even_fmax", "blind_fmax"), T.max),
    **dict.fromkeys(("fmin", "even_fmin", "blind_fmin"), T.min),
    **dict.fromkeys(("clamp", "open_clamp", "even_clamp"), lambda x, lo, hi: _minimum(_maximum(x, lo), hi)),
    "relu": lambda x: _maximum(x, x.dtype(0)),
    "silu": lambda x: x / (1 + T.exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + T.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + T.tanh(_gelu_angle(x))),
    "where": T.Select,
}
# For a step whose last bits do not matter. Such a division is by a constant.
QUICK_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    "div": lambda a, b: a * (1 / _known(b)),
    "sigmoid": _quick_sigmoid,
    "silu": lambda x: x * _quick_sigmoid(x),
    "gelu_tanh": lambda x: x * _quick_sigmoid(_gelu_angle(x), 2),
}


def _of_base(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    return T.Select(exponent == 0, 0, g * (exponent * _pow(base, exponent - 1)))


def _of_exponent(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    return g * T.Select((base == 0) & (exponent >= 0), 0, y * T.log(base))


def _of_extreme(g: Any, loses: Any, ties: Any) -> Any:
    return T.Select(loses, 0, T.Select(ties, 0.5 * g, g))


def _unless_below(g: Any, y: Any, a: Any, b: Any) -> Any:
    return _of_extreme(g, a < b, a == b)


def _unless_above(g: Any, y: Any, a: Any, b: Any) -> Any:
    return _of_extreme(g, a > b, a == b)


def _of_silu(g: Any, y: Any, x: Any) -> Any:
    gate = _quick_sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


def _of_gelu(g: Any, y: Any, x: Any) -> Any:
    return g * (0.5 * (1 + T.erf(x * math.sqrt(0.5))) + x * T.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))


def _of_gelu_tanh(g: Any, y: Any, x: Any) -> Any:
    gate = _quick_sigmoid(_gelu_angle(x), 2)
    return g * (gate + x * gate * (1 - gate) * (2 * _GELU_SCALE + 6 * _GELU_SCALE * _GELU_CUBE * (x * x)))


def _whole(g: Any, *_: Any) -> Any:
    return g


def _zero(g: Any, *_: Any) -> Any:
    """It is passed on like any gradient, and an infinite slope makes it NaN."""
    return g.dtype(0)


# What each operand receives of a gradient g, given the result y and the operands.
GRADIENTS: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    **dict.fromkeys(("return", "cast"), (_whole,)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "sign"), (_zero,)),
    **dict.fromkeys(("floor_divide", "trunc_divide"), (_zero, _zero)),
    "add": (_whole, _whole),
    "sub": (_whole, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    "remainder": (_whole, lambda g, y, a, b: -g * _floor_divide(a, b)),
    "fmod": (_whole, lambda g, y, a, b: -g * T.trunc(a / b)),
    "pow": (_of_base, _of_exponent),
    **dict.fromkeys(("maximum", "blind_fmax"), (_unless_below, _unless_above)),
    **dict.fromkeys(("minimum", "blind_fmin"), (_unless_above, _unless_below)),
    "fmax": (
        lambda g, y, a, b: T.Select((a >= b) | (b != b), g, 0),
        lambda g, y, a, b: T.Select((a >= b) | (b != b), 0, g),
    ),
    "fmin": (
        lambda g, y, a, b: T.Select((a <= b) | (b != b), g, 0),
        lambda g, y, a, b: T.Select((a <= b) | (b != b), 0, g),
    ),
    "clamp_min": (lambda g, y, x, lo: T.Select(x >= lo, g, 0), lambda g, y, x, lo: T.Select(x < lo, g, 0)),
    "clamp_max": (lambda g, y, x, hi: T.Select(x <= hi, g, 0), lambda g, y, x, hi: T.Select(x > hi, g, 0)),
    "clamp": (
        lambda g, y, x, lo, hi: T.Select((x >= lo) & (x <= hi), g, 0),
        lambda g, y, x, lo, hi: T.Select((x < lo) & (lo < hi), g, 0),
        lambda g, y, x, lo, hi: T.Select((x > hi) | (hi < lo), g, 0),
    ),
    "even_fmax": (
        lambda g, y, a, b: _of_extreme(g, ~((a >= b) | (b != b)), a == b),
        lambda g, y, a, b: _of_extreme(g, (a > b) | (b != b), a == b),
    ),
    "even_fmin": (
        lambda g, y, a, b: _of_extreme(g, ~((a <= b) | (b != b)), a == b),
        lambda g, y, a, b: _of_extreme(g, (a < b) | (b != b), a == b),
    ),
    "even_clamp": (
        lambda g, y, x, lo, hi: _of_extreme(g, (x < lo) | (x > hi), ((x == lo) | (x == hi)) & (lo < hi)),
        lambda g, y, x, lo, hi: _of_extreme(g, ~((x <= lo) & (lo <= hi) & (x < hi)), x == lo),
        lambda g, y, x, lo, hi: _of_extreme(
            g, ~((x > hi) | (hi < lo) | ((x == hi) & (lo < hi))), (x == hi) & (lo < hi)
        ),
    ),
    "open_clamp_min": (lambda g, y, x, lo: T.Select(x > lo, g, 0),),
    "open_clamp_max": (lambda g, y, x, hi: T.Select(x < hi, g, 0),),
    "open_clamp": (lambda g, y, x, lo, hi: T.Select((x > lo) & (x < hi), g, 0),),
    "where": (None, lambda g, y, c, a, b: T.Select(c, g, 0), lambda g, y, c, a, b: T.Select(c, 0, g)),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: g * _sign(x),),
    "reciprocal": (lambda g, y, x: -g * (y * y),),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * math.log(2),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * math.log(2)),),
    "log10": (lambda g, y, x: g / (x * math.log(10)),),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "sqrt": (lambda g, y, x: g / (2 * y),),
    "rsqrt": (lambda g, y, x: -0.5 * g * (y * y * y),),
    "sin": (lambda g, y, x: g * T.cos(x),),
    "cos": (lambda g, y, x: -g * T.sin(x),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "atan": (lambda g, y, x: g / (1 + x * x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sigmoid": (lambda g, y, x: g * y * (1 - y),),
    "erf": (lambda g, y, x: T.exp(-x * x) * (2 / math.sqrt(math.pi)) * g,),
    "relu": (lambda g, y, x: T.Select(x <= 0, 0, g),),
    "silu": (_of_silu,),
    "gelu": (_of_gelu,),
    "gelu_tanh": (_of_gelu_tanh,),
}
QUICK_GRADIENTS = {**GRADIENTS, "div": (lambda g, y, a, b: g * (1 / _known(b)), None)}
