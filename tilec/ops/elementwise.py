"""The torch functions that a formula may hold, each in terms of recorded steps. They take torch's own parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilec.errors import ArgumentError
from tilec.ops.terms import NARROW_FLOATS, NUMBER, OPERATORS, Recorder, Term, promoted, standing_of

_REAL_FUNCTIONS = (
    "exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "tan", "atan", "tanh",
    "sigmoid", "erf",
)  # fmt: skip
_OF_REALS = (*_REAL_FUNCTIONS, "div", "silu", "gelu", "gelu_tanh")
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_TESTS = ("lt", "le", "eq", "ne", "isinf")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift")
_DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
_ON_BOOLS = {
    "add": "bitwise_or", "maximum": "bitwise_or", "fmax": "bitwise_or", "clamp_min": "bitwise_or",
    "mul": "bitwise_and", "minimum": "bitwise_and", "fmin": "bitwise_and", "clamp_max": "bitwise_and",
    **{name: name for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "eq", "ne")},
}  # fmt: skip
# Beside a 16-bit float, these keep a Python number in float32. The others round it first.
_KEEP_NUMBERS = ("add", "sub", "mul", "div", "pow", "floor_divide", "trunc_divide")
# From torch 2.14 on, tied tensors share a gradient evenly, and a bound that is a number passes none. In 2.14 alone,
# fmax and fmin also pass it to a NaN. Each rule has a step of its own, so no kernel is reused under another rule.
_AT_TIES: dict[str, str] = {}
_AT_NUMBERS: dict[str, str] = {}
if torch.__version__ >= "2.14.0.dev0":
    _AT_NUMBERS = {name: f"open_{name}" for name in ("clamp", "clamp_min", "clamp_max")}
    _AT_TIES = {"clamp": "even_clamp", "clamp_min": "maximum", "clamp_max": "minimum"}
    _AT_TIES |= {x: f"even_{x}" if torch.__version__ >= "2.15.0.dev0" else f"blind_{x}" for x in ("fmax", "fmin")}


def _compute(name: str, recorder: Recorder, *values: Any) -> Term:
    """One step on operands of their common type. As in torch, 16-bit floats compute in float32 and round the result."""
    operands = [recorder.operand(value) for value in values]
    dtype = promoted(operands)
    if name in _OF_REALS and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if dtype == torch.bool and name in _ON_BOOLS:
        name = _ON_BOOLS[name]
    elif dtype == torch.bool:
        dtype = torch.int64
    elif dtype.is_floating_point and name in _AT_TIES:
        has_numbers = name in _AT_NUMBERS and standing_of(operands[1]) == standing_of(operands[-1]) == NUMBER
        name = _AT_NUMBERS[name] if has_numbers else _AT_TIES[name]
    _require_defined(name, dtype, operands[-1])
    if dtype not in NARROW_FLOATS:
        return recorder.step(name, torch.bool if name in _TESTS else dtype, [recorder.cast(x, dtype) for x in operands])
    rounded = [x if name in _KEEP_NUMBERS and standing_of(x) == NUMBER else recorder.cast(x, dtype) for x in operands]
    result = _compute(name, recorder, *[recorder.cast(operand, torch.float32) for operand in rounded])
    return result if name in _TESTS else recorder.cast(result, dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in NARROW_FLOATS else dtype


def _require_defined(name: str, dtype: torch.dtype, last: Any) -> None:
    if dtype.is_floating_point:
        if name.startswith("bitwise_"):
            raise ArgumentError(f"`{name}` needs integers or bools, not {dtype}")
    elif not isinstance(last, Term):
        if name in _DIVISIONS and last == 0:
            raise ArgumentError(f"`{name}` divides an integer by zero")
        if name == "pow" and last < 0:
            raise ArgumentError("an integer cannot be raised to a negative power", None, "Convert it with .float().")


def _unary(name: str, recorder: Recorder, input: Any) -> Term:
    return _compute(name, recorder, input)


def _binary(name: str, recorder: Recorder, input: Any, other: Any) -> Term:
    return _compute(name, recorder, input, other)


def _swapped(name: str, recorder: Recorder, input: Any, other: Any) -> Term:
    return _compute(name, recorder, other, input)


def _reflected(name: str, recorder: Recorder, input: Any, other: Any) -> Any:
    return recorder.call(name, (other, input), {})


def _augmented(name: str, recorder: Recorder, input: Any, other: Any) -> Any:
    """An index stays as it is, since the other functions of a call get the same one."""
    result = recorder.call(name, (input, other), {})
    return result if isinstance(input, Term) and input.is_index else recorder.overwrite(input, result)


def _sum(name: str, recorder: Recorder, input: Any, other: Any, *, alpha: Any = 1) -> Term:
    if isinstance(alpha, int) and alpha == 1:
        return _compute(name, recorder, input, other)
    operands = [recorder.operand(input), recorder.operand(other)]
    dtype = promoted(operands)
    if isinstance(alpha, float) and not dtype.is_floating_point:
        raise ArgumentError(f"the `alpha` of `{name}` cannot be a float when the operands are {dtype}")
    a, b = [recorder.cast(recorder.cast(operand, dtype), _wide(dtype)) for operand in operands]
    return recorder.cast(_compute(name, recorder, a, _compute("mul", recorder, b, alpha)), dtype)


def _rsub(recorder: Recorder, input: Any, other: Any, *, alpha: Any = 1) -> Term:
    return _sum("sub", recorder, other, input, alpha=alpha)


def _div(recorder: Recorder, input: Any, other: Any, *, rounding_mode: str | None = None) -> Term:
    if rounding_mode not in (None, "floor", "trunc"):
        raise ArgumentError(f'rounding_mode is None, "floor" or "trunc", not {rounding_mode!r}')
    return _compute("div" if rounding_mode is None else f"{rounding_mode}_divide", recorder, input, other)


def _reflected_div(recorder: Recorder, input: Any, other: Any) -> Term:
    """torch computes `2 / x` as a product, which rounds twice."""
    return _compute("mul", recorder, _compute("reciprocal", recorder, input), other)


def _pow(recorder: Recorder, input: Any, exponent: Any) -> Term:
    return _compute("pow", recorder, input, exponent)


def _square(recorder: Recorder, input: Any) -> Term:
    return _compute("pow", recorder, input, 2)


def _rounding(name: str, recorder: Recorder, input: Term) -> Term:
    return _compute(name, recorder, input) if input.dtype.is_floating_point else _clone(recorder, input)


def _signed(name: str, recorder: Recorder, input: Term) -> Term:
    return _clone(recorder, input) if input.dtype == torch.bool else _compute(name, recorder, input)


def _extreme(name: str, recorder: Recorder, input: Any, other: Any) -> Term:
    if not isinstance(other, (Term, torch.Tensor)):
        problem = f"`{name}` with a number reduces along that dimension, which cannot run inside a kernel"
        raise ArgumentError(problem, None, "Use torch.clamp.")
    return _compute(f"{name}imum", recorder, input, other)


def _clamp(recorder: Recorder, input: Any, min: Any = None, max: Any = None) -> Term:
    if min is None and max is None:
        raise ArgumentError("`clamp` needs `min` or `max`")
    if max is None:
        return _clamp_min(recorder, input, min)
    return _clamp_max(recorder, input, max) if min is None else _compute("clamp", recorder, input, min, max)


def _clamp_min(recorder: Recorder, input: Any, min: Any) -> Term:
    return _compute("clamp_min", recorder, input, min)


def _clamp_max(recorder: Recorder, input: Any, max: Any) -> Term:
    return _compute("clamp_max", recorder, input, max)


def _logical(name: str, recorder: Recorder, input: Any, other: Any) -> Term:
    return _compute(name, recorder, recorder.cast(input, torch.bool), recorder.cast(other, torch.bool))


def _logical_not(recorder: Recorder, input: Any) -> Term:
    return _compute("bitwise_not", recorder, recorder.cast(input, torch.bool))


def _isnan(recorder: Recorder, input: Term) -> Term:
    return _compute("ne", recorder, input, input)


def _isinf(recorder: Recorder, input: Term) -> Term:
    return _compute("isinf", recorder, input) if input.dtype.is_floating_point else _isnan(recorder, input)


def _isfinite(recorder: Recorder, input: Term) -> Term:
    return _logical_not(recorder, _compute("bitwise_or", recorder, _isnan(recorder, input), _isinf(recorder, input)))


def _where(recorder: Recorder, condition: Any, input: Any, other: Any) -> Term:
    sides = [recorder.operand(input), recorder.operand(other)]
    dtype = promoted(sides)
    terms = [recorder.cast(condition, torch.bool), *[recorder.cast(side, dtype) for side in sides]]
    return recorder.step("where", dtype, terms)


def _where_method(recorder: Recorder, input: Any, condition: Any, other: Any) -> Term:
    return _where(recorder, condition, input, other)


def _masked_fill(recorder: Recorder, input: Any, mask: Any, value: Any) -> Term:
    input = recorder.term(input)
    return _where(recorder, mask, recorder.cast(value, input.dtype), input)


def _activation(name: str, recorder: Recorder, input: Term, inplace: bool = False) -> Term:
    result = _compute(name, recorder, input)
    return recorder.overwrite(input, result) if inplace else result


def _leaky_relu(recorder: Recorder, input: Term, negative_slope: Any = 0.01, inplace: bool = False) -> Term:
    is_positive = _compute("lt", recorder, 0, input)
    result = _where(recorder, is_positive, input, _compute("mul", recorder, input, negative_slope))
    return recorder.overwrite(input, result) if inplace else result


def _gelu(recorder: Recorder, input: Any, approximate: str = "none") -> Term:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate is "none" or "tanh", not {approximate!r}')
    return _compute("gelu" if approximate == "none" else "gelu_tanh", recorder, input)


def _clone(recorder: Recorder, input: Term) -> Term:
    return Term(recorder, input.number, input.dtype, input.standing)


def _detach(recorder: Recorder, input: Term) -> Term:
    return recorder.step("detach", input.dtype, [input])


def _as(dtype: torch.dtype, recorder: Recorder, input: Any) -> Term:
    return recorder.cast(input, dtype)


def _to(
    recorder: Recorder, input: Any, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False
) -> Term:
    """Devices mean nothing here."""
    for target in targets:
        if isinstance(target, (torch.dtype, Term, torch.Tensor)):
            dtype = target if isinstance(target, torch.dtype) else target.dtype
        elif target is not None and not isinstance(target, (torch.device, str)):
            raise ArgumentError(f"inside a kernel, `to` takes a dtype, a device or a tensor, not {target!r}")
    return recorder.term(input) if dtype is None else recorder.cast(input, dtype)


def _type(recorder: Recorder, input: Any, dtype: Any) -> Term:
    return recorder.cast(input, dtype)


def _type_as(recorder: Recorder, input: Any, other: Any) -> Term:
    return recorder.cast(input, other.dtype)


def _new_full(
    recorder: Recorder, input: Term, size: Sequence[int], fill_value: Any, dtype: Any = None, device: Any = None
) -> Term:
    if not isinstance(size, (tuple, list)) or len(size) > 0:
        raise ArgumentError("a new tensor inside a kernel must have the size ()")
    return _clone(recorder, recorder.cast(fill_value, input.dtype if dtype is None else dtype))


def _new_filled(value: int, recorder: Recorder, input: Term, size: Sequence[int], **keywords: Any) -> Term:
    return _new_full(recorder, input, size, value, **keywords)


def _full_like(recorder: Recorder, input: Term, fill_value: Any, **keywords: Any) -> Term:
    result = _new_full(recorder, input, (), fill_value, **keywords)
    result.standing = input.standing
    return result


def _filled_like(value: int, recorder: Recorder, input: Term, **keywords: Any) -> Term:
    return _full_like(recorder, input, value, **keywords)


def _clamp_ignoring_nan(recorder: Recorder, x: Any, min_val: Any, max_val: Any) -> Term:
    return _compute("fmin", recorder, _compute("fmax", recorder, x, min_val), max_val)


def _each(function: Callable[..., Any], names: Sequence[str]) -> dict[str, Callable[..., Any]]:
    return {name: functools.partial(function, name) for name in names}


# Each takes the recorder first. Those that begin with "T." are tilec.language's, where it differs from torch.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_each(_unary, (*_REAL_FUNCTIONS, "neg", "bitwise_not")),
    **_each(_binary, ("mul", "floor_divide", "remainder", "fmod", "maximum", "minimum", "fmax", "fmin", *_BITWISE)),
    **_each(_binary, ("lt", "le", "eq", "ne")),
    **_each(_sum, ("add", "sub")),
    **_each(_rounding, _ROUNDINGS),
    **_each(_signed, ("abs", "sign")),
    **_each(_extreme, ("max", "min")),
    **_each(_activation, ("relu", "silu")),
    **{f"logical_{name}": functools.partial(_logical, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{name: functools.partial(_as, getattr(torch, name)) for name in ("bool", "short", "int", "long")},
    **{name: functools.partial(_as, getattr(torch, name)) for name in ("half", "bfloat16", "float", "double")},
    "char": functools.partial(_as, torch.int8), "byte": functools.partial(_as, torch.uint8),
    "gt": functools.partial(_swapped, "lt"), "ge": functools.partial(_swapped, "le"),
    "rsub": _rsub, "div": _div, "pow": _pow, "square": _square, "logical_not": _logical_not,
    "clamp": _clamp, "clamp_min": _clamp_min, "clamp_max": _clamp_max,
    "isnan": _isnan, "isinf": _isinf, "isfinite": _isfinite,
    "where": _where, "Tensor.where": _where_method, "masked_fill": _masked_fill,
    "leaky_relu": _leaky_relu, "gelu": _gelu,
    "clone": _clone, "detach": _detach, "to": _to, "type": _type, "type_as": _type_as,
    "new_zeros": functools.partial(_new_filled, 0), "new_ones": functools.partial(_new_filled, 1),
    "zeros_like": functools.partial(_filled_like, 0), "ones_like": functools.partial(_filled_like, 1),
    "new_full": _new_full, "full_like": _full_like, "__getitem__": Recorder.index,
    "T.clamp": _clamp_ignoring_nan, "T.truncdiv": functools.partial(_binary, "trunc_divide"),
}  # fmt: skip
_SYNONYMS = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg", "absolute": "abs",
    "positive": "clone",
    "clip": "clamp", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne",
    "__truediv__": "div", "__floordiv__": "floor_divide", "__mod__": "remainder", "__pos__": "clone",
    "__invert__": "bitwise_not", "__lshift__": "bitwise_left_shift", "__rshift__": "bitwise_right_shift",
    **{f"__{name}__": f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{f"__{name}__": name for name in ("add", "sub", "mul", "pow", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")},
    "T.max": "fmax", "T.min": "fmin", "T.floordiv": "floor_divide", "T.floormod": "remainder", "T.truncmod": "fmod",
    "T.And": "logical_and", "T.Or": "logical_or", "T.Not": "logical_not", "T.Select": "where",
    "T.if_then_else": "where", "T.shift_left": "bitwise_left_shift", "T.shift_right": "bitwise_right_shift",
}  # fmt: skip
FUNCTIONS |= {name: FUNCTIONS[meaning] for name, meaning in _SYNONYMS.items()}
FUNCTIONS |= {f"__r{name}__": functools.partial(_reflected, f"__{name}__") for name in OPERATORS}
FUNCTIONS |= {f"__i{name}__": functools.partial(_augmented, f"__{name}__") for name in OPERATORS}
FUNCTIONS |= dict.fromkeys(("__rtruediv__", "__rdiv__"), _reflected_div)
