"""Replays a recorded function, and its derivatives, on a kernel's scalars."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tilec.language as T
from tilec.ops.kernels import integers, reals
from tilec.ops.kernels.integers import Integer, bounded, named
from tilec.ops.kernels.steps import Step, smooth_steps, steps_of

_LARGEST_INDEX = 2**29 + 4096  # the longest size, and a tile's overhang
_LARGEST_CAP = 256  # times the quick tanh's error, this moves a weight by less than float16 shows
_OF_BOOLS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert, "isinf": T.isinf, "where": T.Select,
}  # fmt: skip


def captured_types(
    descriptions: Sequence[tuple[str, int]], prefix: str = "captured", size_type: str = "int32"
) -> tuple[Any, ...]:
    """Parameters for tensors of these element types and ranks, with any shapes and strides."""

    def sizes(name: str, rank: int) -> list[Any]:
        return [T.dynamic(f"{name}_{dim}", size_type) for dim in range(rank)]

    return tuple(
        T.StridedTensor(sizes(f"{prefix}_{n}_size", rank), sizes(f"{prefix}_{n}_stride", rank), dtype)
        for n, (dtype, rank) in enumerate(descriptions)
    )


@dataclass(frozen=True)
class Formula:
    """`Formula(text, tensors)(value, i, j)` computes inside a kernel what torch would, with fast math or without.

    An index is at most a tile past 2^29.
    """

    text: str
    tensors: Sequence[Any]
    is_score: bool = False  # softmax feels the result's absolute error, and not its relative one

    def __call__(self, *args: Any) -> Any:
        return self._values(args)[-1]

    def backward(self, gradient: Any, args: Sequence[Any], sums: Mapping[int, Any]) -> Any:
        """The gradient of the first argument. Those of the tensors in `sums` are added to them atomically."""
        steps = steps_of(self.text)
        values = self._values(args)
        smooth = smooth_steps(steps)
        learning = _learning_steps(steps, sums)
        gradients = {len(steps) - 1: T.float32(gradient)}
        for number, step in reversed(list(enumerate(steps))):
            if number not in gradients:
                continue
            operands = [values[n] for n in step.operands]
            own = bounded(T.cast(gradients[number], "float64" if step.dtype == "float64" else "float32"))
            if step.name == "load":
                T.atomic_add(sums[step.detail][self._indices(step.detail, operands)], T.float32(own))
            shares = (reals.QUICK_GRADIENTS if number in smooth else reals.GRADIENTS).get(step.name, ())
            for operand, share in zip(step.operands, shares, strict=False):
                if share and operand in learning:
                    part = share(own, values[number], *operands)
                    part = part if number in smooth else T.exact(part)
                    gradients[operand] = bounded(gradients[operand] + part) if operand in gradients else part
        return T.float32(gradients.get(0, 0.0))

    def _values(self, args: Sequence[Any]) -> list[Any]:
        """An integer is an `Integer`, and anything else a scalar."""
        steps = steps_of(self.text)
        smooth = smooth_steps(steps)
        values: list[Any] = []
        for number, step in enumerate(steps):
            value = self._value(step, [values[n] for n in step.operands], args, smooth.get(number))
            values.append(value if isinstance(value, Integer) else bounded(value))
        return values

    def _value(self, step: Step, operands: Sequence[Any], args: Sequence[Any], gain: float | None) -> Any:
        """`gain` is None for a step that must be exact."""
        dtype: Any = T.dtype(step.dtype)
        if step.name == "argument":
            return _index(args[step.detail]) if dtype.is_integer else dtype(args[step.detail])
        if step.name == "constant":
            return integers.constant(int(dtype.nearest(step.detail))) if dtype.is_integer else dtype(step.detail)
        if step.name == "load":
            element = dtype(self.tensors[step.detail][self._indices(step.detail, operands)])
            # With a name it is read once, and under no branch. A mask stays one expression, whose bounds skip tiles.
            element = element if steps_of(self.text)[-1].dtype == "bool" else named(element)
            return integers.any_of(element, dtype) if dtype.is_integer else element
        if step.name in ("return", "detach"):
            return operands[0]
        if step.name == "cast":
            return _converted(operands[0], dtype)
        if dtype.is_integer:
            return integers.FUNCTIONS[step.name](dtype, *operands)
        if not dtype.is_float:
            return T.exact(_OF_BOOLS[step.name](*map(_scalar, operands)))
        if step.name == "tanh" and gain is not None and self.is_score and gain <= _LARGEST_CAP:
            return reals.quick_tanh(*operands)
        if gain is None or step.name == "tanh":
            return T.exact(reals.FUNCTIONS[step.name](*operands))
        return reals.QUICK_FUNCTIONS[step.name](*operands)

    def _indices(self, slot: int, indices: Sequence[Integer]) -> tuple[Any, ...]:
        """A negative index counts from the end."""
        sides = zip(indices, self.tensors[slot].shape, strict=True)
        return tuple(x.value if x.lo >= 0 else T.Select(x.value < 0, x.value + extent, x.value) for x, extent in sides)


def _index(value: Any) -> Integer:
    index = T.int32(value)
    return integers.within(index, max(index.expr.lo, 0), min(index.expr.hi, _LARGEST_INDEX))


def _scalar(value: Any) -> Any:
    return value.value if isinstance(value, Integer) else value


def _converted(value: Any, dtype: Any) -> Any:
    if dtype.is_float:  # torch reaches a 16-bit float through float32
        return dtype(T.float32(_scalar(value)) if dtype.bits < 32 else _scalar(value))
    if not dtype.is_integer:
        return T.exact(_scalar(value) != 0)
    if isinstance(value, Integer):
        return integers.wrapped(value, dtype)
    return integers.truncated(value, dtype) if value.dtype.is_float else integers.within(value, 0, 1)


def _learning_steps(steps: Sequence[Step], sums: Mapping[int, Any]) -> set[int]:
    """Those through which a gradient reaches the value, or a tensor in `sums`."""
    learning: set[int] = set()
    for number, step in enumerate(steps):
        is_source = step.name == "argument" or (step.name == "load" and step.detail in sums)
        if step.is_float and (is_source or (step.name != "detach" and not learning.isdisjoint(step.operands))):
            learning.add(number)
    return learning
