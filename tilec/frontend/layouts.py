"""Takes a user's layout as it is while the program is traced. Compiling comes later, when its function may differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from tilec.ir.expr import Var, as_expr
from tilec.layout.shared import SharedLayout
from tilec.layout.tmem import TmemLayout

Held = TypeVar("Held", bound=SharedLayout | TmemLayout)


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A layout's function, as the expression that it computes."""

    indices: tuple[Var, ...]
    result: Any  # an expression, or a tuple of them

    def __call__(self, indices: Sequence[Any]) -> Any:
        values = dict(zip(self.indices, map(as_expr, indices), strict=True))
        if isinstance(self.result, tuple):
            return tuple(as_expr(each).substitute(values) for each in self.result)
        return as_expr(self.result).substitute(values)


def pinned(layout: Held) -> Held:
    """The same layout, which calls no Python function any more."""
    if layout.formula is None or isinstance(layout.formula, Formula):
        return layout
    indices = tuple(Var.counter("index", extent) for extent in layout.shape)
    return dataclasses.replace(layout, formula=Formula(indices, layout.formula(indices)))
