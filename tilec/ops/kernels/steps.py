"""The steps of a recorded function, and how precisely each must be computed."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

_LINEAR = ("return", "add", "sub", "neg", "where", "cast", "detach")
_SMOOTH = (*_LINEAR, "mul", "exp", "exp2", "tanh", "sigmoid", "erf", "silu", "gelu", "gelu_tanh")


class Step(NamedTuple):
    name: str  # torch's, for a function
    dtype: str  # of the result
    operands: tuple[int, ...]  # the numbers of earlier steps
    detail: Any = None  # a constant's value, an argument's position, or the slot of the tensor that a load reads

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


@functools.lru_cache(maxsize=1024)
def steps_of(text: str) -> tuple[Step, ...]:
    steps = []
    for name, dtype, *words in map(str.split, text.split(";")):
        numbers: list[Any] = [int(word) if word.lstrip("-").isdigit() else float(word) for word in words]
        detail = numbers.pop(0) if name in ("argument", "constant", "load") else None
        steps.append(Step(name, dtype, tuple(numbers), detail))
    return tuple(steps)


def constants_of(step: Step, steps: Sequence[Step]) -> list[Any]:
    """For each operand, its value if it is a constant, and otherwise None."""
    return [steps[n].detail if steps[n].name == "constant" else None for n in step.operands]


def smooth_steps(steps: Sequence[Step]) -> dict[int, float]:
    """The steps whose last bits may differ from torch's, each with a bound on how much that moves the result.

    They reach the result through smooth float32 functions alone. Any other step may decide a comparison, a rounding, a
    tie or the phase of a sine, and so is exact.
    """
    gains = {len(steps) - 1: 1.0}
    exact: set[int] = set()
    smooth = {}
    for number, step in reversed(list(enumerate(steps))):
        if number not in gains and number not in exact:  # nothing uses it
            continue
        if _tests_finiteness(step, steps):
            continue
        slope = None if number in exact else _slope(step, constants_of(step, steps))
        if slope is None:
            exact.update(step.operands)
            continue
        smooth[number] = gains[number]
        for operand in step.operands:
            gains[operand] = gains.get(operand, 0) + gains[number] * slope
    return smooth


def _tests_finiteness(step: Step, steps: Sequence[Step]) -> bool:
    """`abs(x) < inf`, which last bits do not decide. An x that has no other use is still exact."""
    return step.name == "lt" and steps[step.operands[0]].name == "abs" and constants_of(step, steps)[1] == math.inf


def _slope(step: Step, constants: Sequence[Any]) -> float | None:
    """A bound on the step's derivative, or None if it is not smooth."""
    if step.dtype != "float32":
        return None
    if step.name == "div" and constants[1] is not None and 1e-30 < abs(constants[1]) < 1e30:
        return float(1 / abs(constants[1]))
    if step.name == "pow" and constants[0] == 2:
        return math.inf
    if step.name == "mul":
        return next((abs(constant) for constant in constants if constant is not None), math.inf)
    return 1.0 if step.name in _LINEAR else math.inf if step.name in _SMOOTH else None


def depends_on(steps: Sequence[Step], argument: int) -> bool:
    """Whether the result may change with that argument. An index into a broadcast dimension is multiplied by 0."""
    changing: set[int] = set()
    for number, step in enumerate(steps):
        is_zero = step.name == "mul" and not step.is_float and 0 in constants_of(step, steps)
        if (step.name, step.detail) == ("argument", argument) or not (is_zero or changing.isdisjoint(step.operands)):
            changing.add(number)
    return len(steps) - 1 in changing
