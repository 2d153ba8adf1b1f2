"""Turns a user's Python function, such as an epilogue or a score_mod, into text and the tensors that it reads.

The function is called with `Term`s, which note what is done to them. The text can pass through a torch custom op, and
tells two functions apart by what they compute. All this is plain Python, so torch.compile traces through it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilec.errors import ArgumentError

UNARY = (
    "neg", "abs", "not", "exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos",
    "floor", "ceil", "float", "int",
)  # fmt: skip
_COMPARISONS = ("lt", "le", "eq", "ne")
BINARY = (
    "add", "sub", "mul", "div", "floordiv", "mod", "pow", "max", "min", "and", "or", "xor", "lshift", "rshift",
    *_COMPARISONS,
)  # fmt: skip
_OF_ANY_TYPE = ("neg", "abs", "not", "floor", "ceil", "where", *BINARY)
_SYNONYMS = {
    "truediv": "div", "true_divide": "div", "floor_divide": "floordiv", "remainder": "mod", "floormod": "mod",
    "maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min", "invert": "not", "Not": "not",
    "And": "and", "Or": "or", "if_then_else": "where", "Select": "where", "long": "int", "multiply": "mul",
}  # fmt: skip


def _gelu(x: Any, approximate: str = "none") -> Any:
    cdf = x * 0.5**0.5 if approximate == "none" else 0.7978845608028654 * (x + 0.044715 * x * x * x)
    return 0.5 * x * (1.0 + (cdf.erf() if approximate == "none" else cdf.tanh()))


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


_COMPOSED: dict[str, Callable[..., Any]] = {
    "gt": lambda a, b: a.recorder.call("lt", (b, a), {}),
    "ge": lambda a, b: a.recorder.call("le", (b, a), {}),
    "relu": lambda x, inplace=False: x.maximum(0),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "gelu": _gelu,
    "clamp": _clamp,
    "masked_fill": lambda x, mask, value: x.recorder.call("where", (mask, value, x), {}),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: x.masked_fill(x <= 0, x * negative_slope),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
}


class Recorder:
    """A step is a name and its operands, which are the numbers of earlier steps."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.steps: list[str] = []
        self.tensors = tensors

    def add(self, name: str, operands: Sequence[object], dtype: torch.dtype = torch.int32) -> Term:
        self.steps.append(" ".join([name, *[f"{operand}" for operand in operands]]))
        return Term(self, len(self.steps) - 1, dtype)

    def term(self, value: Any) -> Term:
        if isinstance(value, Term):
            return value
        if isinstance(value, torch.Tensor):
            return self.load(value, ())
        if isinstance(value, (bool, int, float)):
            if torch.compiler.is_compiling():  # the number becomes part of the text, so it must stay what it is
                value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
            if isinstance(value, bool):
                return self.add("bool", [value], torch.bool)
            return self.add("integer", [value]) if isinstance(value, int) else self.add("real", [value], torch.float32)
        raise ArgumentError(f"a {type(value).__name__} cannot take part in a kernel's arithmetic")

    def load(self, tensor: torch.Tensor, indices: Sequence[Any]) -> Term:
        if len(indices) != tensor.dim():
            problem = f"a captured tensor has {tensor.dim()} dimensions, and is read with {len(indices)} indices"
            raise ArgumentError(problem, None, "Read one element at a time, as in table[i, j].")
        known = [number for number, other in enumerate(self.tensors) if other is tensor]
        if not known:
            self.tensors.append(tensor)
        slot = known[0] if known else len(self.tensors) - 1
        return self.add("load", [slot, *[self.term(index).number for index in indices]], tensor.dtype)

    def call(self, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if name.startswith("logical_"):
            args = [self.call("ne", (arg, 0), {}) for arg in args]
        name = name.strip("_").removeprefix("bitwise_").removeprefix("logical_")
        name = _SYNONYMS.get(name, name)
        if name == "getitem":
            return self.load(args[0], args[1] if isinstance(args[1], tuple) else args[1:])
        if name in _COMPOSED:
            return _COMPOSED[name](self.term(args[0]), *args[1:], **keywords)
        if keywords or len(args) != (1 if name in UNARY else 2 if name in BINARY else 3 if name == "where" else -1):
            known = ", ".join(sorted([*UNARY, *BINARY, *_COMPOSED, "where"]))
            raise ArgumentError(f"`{name}` cannot run inside a kernel in this form", None, f"These can: {known}.")
        terms = [self.term(arg) for arg in args]
        return self.add(name, [term.number for term in terms], _result_type(name, [term.dtype for term in terms]))


def _result_type(name: str, operands: Sequence[torch.dtype]) -> torch.dtype:
    if name in _COMPARISONS or (
        name in ("not", "and", "or", "xor", "where") and all(x == torch.bool for x in operands)
    ):
        return torch.bool
    is_real = name == "div" or name not in _OF_ANY_TYPE or any(x.is_floating_point for x in operands)
    return torch.float32 if is_real and name != "int" else torch.int32


def _method(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Term, *args: Any, **keywords: Any) -> Any:
        return self.recorder.call(name, (*args, self) if is_reflected else (self, *args), keywords)

    return method


class Term:
    """One value inside the kernel. It takes Python's operators, and torch's and tilec's elementwise functions."""

    device = None

    def __init__(self, recorder: Recorder, number: int, dtype: torch.dtype) -> None:
        self.recorder, self.number, self.dtype = recorder, number, dtype

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(function, args, kwargs or {})

    def _record_call(self, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return self.recorder.call(name, args, keywords)

    def __bool__(self) -> bool:
        advice = "Use torch.where(condition, a, b), and & or | between conditions."
        raise ArgumentError("this function runs inside a kernel, where Python cannot branch on a value", None, advice)

    def __float__(self) -> float:
        advice = "Use torch's function of that name, not the one in `math`."
        raise ArgumentError("this function runs inside a kernel, where a value is no Python number", None, advice)

    def to(self, dtype: torch.dtype) -> Any:
        """Floats are computed in float32, whatever is asked for."""
        if dtype == torch.bool:
            return self.recorder.call("ne", [self, 0], {})
        return self.recorder.call("float" if dtype.is_floating_point else "int", [self], {})

    def new_ones(self, size: object, dtype: torch.dtype | None = None, device: object = None) -> Any:
        return self.recorder.term(True).to(dtype or self.dtype)

    def new_zeros(self, size: object, dtype: torch.dtype | None = None, device: object = None) -> Any:
        return self.recorder.term(False).to(dtype or self.dtype)

    __hash__ = None  # type: ignore[assignment]


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Term, f"__{_name}__", _method(_name))
    setattr(Term, f"__r{_name}__", _method(_name, is_reflected=True))
for _name in ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Term, f"__{_name}__", _method(_name))
for _name in (*UNARY, *_COMPOSED, "pow", "maximum", "minimum", "clamp_min", "clamp_max", "long"):
    setattr(Term, _name, _method(_name))


def _dispatch(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    leaves = [leaf for arg in (*args, *keywords.values()) for leaf in (arg if isinstance(arg, tuple) else (arg,))]
    terms = [leaf for leaf in leaves if isinstance(leaf, Term)]
    return terms[0].recorder.call(f"{function.__name__}", args, keywords) if terms else function(*args, **keywords)


class _Indexing(torch.overrides.TorchFunctionMode):
    """torch.compile looks for terms inside a tuple of indices only under a mode."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(function, args, kwargs or {})


def record(function: Callable[..., Any] | None, values: int, indices: int, tensors: list[torch.Tensor]) -> str:
    """What `function` computes of so many floats and then integers, as text; empty for None.

    The tensors that it reads are added to `tensors`.

    >>> record(lambda x, i: 2 * x + i, 1, 1, [])
    'argument 0; argument 1; integer 2; mul 2 0; add 3 1; return 4'
    """
    if function is None:
        return ""
    recorder = Recorder(tensors)
    with _Indexing():
        types = [torch.float32] * values + [torch.int32] * indices
        result = function(*[recorder.add("argument", [number], dtype) for number, dtype in enumerate(types)])
    recorder.add("return", [recorder.term(result).number])
    return "; ".join(recorder.steps)
