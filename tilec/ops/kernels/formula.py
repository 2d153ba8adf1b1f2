"""Replays a recorded function, and its derivatives, on a kernel's scalars."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tilec.language as T

CONSTANTS: dict[str, Callable[[str], Any]] = {"bool": "True".__eq__, "integer": int, "real": float}


def _is_float(x: Any) -> bool:
    return isinstance(x, float) or (not isinstance(x, int) and x.dtype.is_float)


def _real(x: Any) -> Any:
    return T.float32(x)


def _number(x: Any) -> Any:
    return T.int32(x) if isinstance(x, bool) or getattr(x, "dtype", None) == "bool" else x


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*map(_number, args))


def _of_reals(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*map(_real, args))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _arithmetic(getattr(operator, name)) for name in ("add", "sub", "mul", "neg", "abs", "pow")},
    **{name: _arithmetic(getattr(operator, name)) for name in ("lshift", "rshift")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "xor")},
    **{name: _of_reals(getattr(T, name)) for name in ("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt")},
    **{name: _of_reals(getattr(T, name)) for name in ("tanh", "sigmoid", "erf", "sin", "cos")},
    "floor": T.floor, "ceil": T.ceil, "max": _arithmetic(T.max), "min": _arithmetic(T.min),
    "and": operator.and_, "or": operator.or_, "not": operator.invert, "where": T.Select,
    "float": _real, "int": lambda x: T.int32(x) if _is_float(x) else _number(x), "div": _of_reals(operator.truediv),
    "floordiv": lambda a, b: T.floor(_real(a) / b) if _is_float(a) or _is_float(b) else _number(a) // b,
    "mod": lambda a, b: a - T.floor(_real(a) / b) * b if _is_float(a) or _is_float(b) else _number(a) % b,
}  # fmt: skip
# What each operand receives of a gradient g, given the result y and the operands.
_GRADIENTS: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "mod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * T.floor(_real(a) / b)),
    "pow": (lambda g, y, a, b: g * b * T.pow(a, b - 1), lambda g, y, a, b: g * y * T.log(_real(a))),
    "max": (lambda g, y, a, b: T.Select(a > b, g, 0.0), lambda g, y, a, b: T.Select(a > b, 0.0, g)),
    "min": (lambda g, y, a, b: T.Select(a < b, g, 0.0), lambda g, y, a, b: T.Select(a < b, 0.0, g)),
    "where": (None, lambda g, y, c, a, b: T.Select(c, g, 0.0), lambda g, y, c, a, b: T.Select(c, 0.0, g)),
    "float": (lambda g, y, x: g,),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: T.Select(x > 0, g, T.Select(x < 0, -g, 0.0)),),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * math.log(2),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * math.log(2)),),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "sqrt": (lambda g, y, x: g / (2 * y),),
    "rsqrt": (lambda g, y, x: -0.5 * g * y / x,),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sigmoid": (lambda g, y, x: g * y * (1 - y),),
    "erf": (lambda g, y, x: g * T.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "sin": (lambda g, y, x: g * T.cos(x),),
    "cos": (lambda g, y, x: -g * T.sin(x),),
}


def steps_of(text: str) -> Iterator[tuple[str, list[Any]]]:
    """Each step's name and operands."""
    for name, *words in map(str.split, text.split(";")):
        yield name, [*map(CONSTANTS.get(name, int), words)]


def captured_types(descriptions: Sequence[tuple[str, int]], prefix: str = "captured") -> tuple[Any, ...]:
    """Parameters for tensors of these element types and ranks, with any shapes and strides."""

    def sizes(name: str, rank: int) -> list[Any]:
        return [T.dynamic(f"{name}_{dim}") for dim in range(rank)]

    return tuple(
        T.StridedTensor(sizes(f"{prefix}_{n}_size", rank), sizes(f"{prefix}_{n}_stride", rank), dtype)
        for n, (dtype, rank) in enumerate(descriptions)
    )


@dataclass(frozen=True)
class Formula:
    """`Formula(text, tensors)(value, i, j)` computes inside a kernel what the recorded function would."""

    text: str
    tensors: Sequence[Any]
    functions: Mapping[str, Callable[..., Any]] | None = None  # in place of the usual ones

    def __call__(self, *args: Any) -> Any:
        return self._values(args)[-1]

    def _indices(self, slot: int, values: Sequence[Any]) -> tuple[Any, ...]:
        """A negative index counts from the end."""
        sides = zip(map(_number, values), self.tensors[slot].shape, strict=True)
        return tuple(T.Select(index < 0, index + extent, index) for index, extent in sides)

    def _values(self, args: Sequence[Any]) -> list[Any]:
        values: list[Any] = []
        functions = {**_FUNCTIONS, **(self.functions or {}), "return": lambda x: x}
        for name, operands in steps_of(self.text):
            if name in CONSTANTS or name == "argument":
                value = args[operands[0]] if name == "argument" else operands[0]
            elif name == "load":
                value = self.tensors[operands[0]][self._indices(operands[0], [values[n] for n in operands[1:]])]
                value = (
                    _real(value)
                    if _is_float(value)
                    else value.astype("int32")
                    if value.dtype.bits < 32 and value.dtype != "bool"
                    else value
                )
            else:
                value = functions[name](*(values[n] for n in operands))
            values.append(value)
        return values

    def backward(self, gradient: Any, args: Sequence[Any], sums: Mapping[int, Any]) -> Any:
        """The gradient of the first argument. Those of the tensors in `sums` are added to them atomically."""
        steps, values = list(steps_of(self.text)), self._values(args)
        gradients: dict[int, Any] = {steps[-1][1][0]: gradient}
        for number, (name, operands) in reversed(list(enumerate(steps))):
            if number not in gradients or name in CONSTANTS or not _is_float(values[number]):
                continue
            if name == "load" and operands[0] in sums:
                indices = self._indices(operands[0], [values[n] for n in operands[1:]])
                T.atomic_add(sums[operands[0]][indices], gradients[number])
            for operand, share in zip(operands, _GRADIENTS.get(name, ()), strict=False):
                if share and steps[operand][0] not in CONSTANTS:
                    part = share(gradients[number], values[number], *(values[n] for n in operands))
                    gradients[operand] = gradients[operand] + part if operand in gradients else part
        return gradients.get(0, 0.0)
