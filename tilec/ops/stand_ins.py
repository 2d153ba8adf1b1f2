"""Under torch.compile, a user's function gets tensors that stand in for the terms.

torch.compile compares a symbolic number with a tensor, and with no other object: it takes `term == number` for False.

It shows a mode every operation on a tensor but Python's `abs`. So a stand-in is complex, and has its number in its
shape: a real tensor of that shape is its absolute value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilec.errors import ArgumentError
from tilec.ops.terms import Row, Term, first_term, name_of

_EMPTY_DIMENSIONS = (0, 0, 0, 0, 0, 0)
# The methods as which `+=` and its kin arrive.
_AUGMENTED = {
    "add_": "__iadd__", "sub_": "__isub__", "mul_": "__imul__", "div_": "__itruediv__", "__idiv__": "__itruediv__",
    "floor_divide_": "__ifloordiv__", "remainder_": "__imod__", "pow_": "__ipow__",
}  # fmt: skip


class _StandIn(torch.Tensor):
    """It has no elements, and the compiled graph drops it."""

    term: Term
    maker: _Mode

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The mode comes first, and leaves only attributes such as `dtype`."""
        return getattr(args[0].term, function.__self__.__name__)

    def _record_call(self, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        mode = self.maker
        return mode.stand_in(self.term._record_call(name, mode.terms(args), mode.terms(keywords)))


class _RowStandIn:
    def __init__(self, row: Row, mode: _Mode) -> None:
        self._row = row
        self._mode = mode

    def __getitem__(self, index: Any) -> Any:
        return self._mode.stand_in(self._row[self._mode.terms(index)])

    __iter__ = None


class _Mode(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self._made: list[tuple[Term, int]] = []  # each stand-in's term, and the step that it was at the time

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        given = self.terms(args)
        keywords = self.terms(kwargs or {})
        term = first_term([*given, *keywords.values()])
        if term is None:
            return function(*args, **keywords)
        if name == "__get__":
            return getattr(term, function.__self__.__name__)
        return self.stand_in(term.recorder.call(name if keywords else _AUGMENTED.get(name, name), given, keywords))

    def stand_in(self, value: Term | Row) -> Any:
        if isinstance(value, Row):
            return _RowStandIn(value, self)
        tensor = torch.zeros((*_EMPTY_DIMENSIONS, len(self._made)), dtype=torch.complex64).as_subclass(_StandIn)
        tensor.term = value
        tensor.maker = self
        self._made.append((value, value.number))
        return tensor

    def terms(self, value: Any) -> Any:
        """`value`, with the term in the place of each stand-in."""
        if isinstance(value, (tuple, list)):
            return tuple([self.terms(item) for item in value])
        if isinstance(value, dict):
            return {key: self.terms(item) for key, item in value.items()}
        if isinstance(value, _StandIn):
            return value.term
        if isinstance(value, torch.Tensor) and _is_absolute_value(value):
            term, number = self._made[value.shape[-1]]
            if term.number != number:
                raise ArgumentError("torch.compile cannot follow `abs` of a value that is changed in place")
            return term.recorder.call("abs", (term,), {})
        return value


def _is_absolute_value(tensor: torch.Tensor) -> bool:
    return bool(tensor.ndim == len(_EMPTY_DIMENSIONS) + 1 and tensor.dtype == torch.float32 and tensor.shape[0] == 0)


def call(function: Callable[..., Any], terms: Sequence[Term]) -> Any:
    mode = _Mode()
    arguments = [mode.stand_in(term) for term in terms]
    with mode:
        result = function(*arguments)
    return mode.terms(result)
