"""Values of index expressions over a sample of a kernel's blocks and of its loops' iterations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilec.ir.evaluate import evaluate, is_enumerable
from tilec.ir.expr import Expr, Var

_BLOCKS_AN_AXIS = 16
_FIRST, _MIDDLE, _LAST = 2, 4, 4  # iterations: masks and special cases sit at a loop's ends
_DEEPEST = 3  # loops further in are looked at in their middle iteration only


class Samples:
    """An array's last three axes run over the grid, and each loop adds one in front. None stands for unknown."""

    def __init__(self, sizes: Mapping[Var, int]) -> None:
        self._values: dict[Var, Any] = {var: np.int64(size) for var, size in sizes.items()}
        self._formulas: dict[Var, Expr] = {}
        self._depth = 0

    def spread(self, indices: tuple[Var, ...], grid: tuple[int, ...]) -> None:
        for axis, (var, extent) in enumerate(zip(indices, grid, strict=True)):
            count = min(extent, _BLOCKS_AN_AXIS)
            picks = np.linspace(0, extent - 1, count).round().astype(np.int64)
            self._values[var] = picks.reshape([count if dim == axis else 1 for dim in range(3)])

    def bind(self, var: Var, formula: Expr) -> None:
        """Evaluated only if a branch or a trip count asks."""
        self._values.pop(var, None)
        self._formulas[var] = formula

    def value(self, expr: Expr) -> Any:
        if not is_enumerable(expr, expr.variables):
            return None
        for var in expr.variables:
            if var not in self._values:
                self._values[var] = self.value(self._formulas[var]) if var in self._formulas else None
            if self._values[var] is None:
                return None
        return evaluate(expr, self._values)

    def origins(self, expr: Expr) -> set[Var]:
        """The variables that `expr` comes from, behind all bindings."""
        return {x for v in expr.variables for x in (self.origins(self._formulas[v]) if v in self._formulas else (v,))}

    def enter(self, var: Var, iterations: Any) -> Any:
        """Starts a loop, and returns for how many iterations each sample of `var` stands."""
        self._depth += 1
        if self._depth > _DEEPEST:
            self._values[var] = iterations // 2
            return None
        shape = (-1,) + (1,) * (2 + self._depth)
        first, last = np.arange(_FIRST).reshape(shape), iterations - 1 - np.arange(_LAST).reshape(shape)
        between = np.maximum(iterations - _FIRST - _LAST, 0)
        edges = _FIRST + between * np.arange(_MIDDLE + 1).reshape(shape) // _MIDDLE
        picks = (first + 0 * iterations, (edges[:-1] + edges[1:]) // 2, last)
        self._values[var] = np.concatenate(picks)
        return np.concatenate((first < iterations, np.diff(edges, axis=0), last >= _FIRST))

    def leave(self, amounts: Mapping[Any, Any], iterations: Any, weights: Any) -> dict[Any, Any]:
        """Adds up over the loop what one iteration amounts to."""
        rank = 3 + self._depth
        self._depth -= 1
        return {k: (x * weights).sum(axis=0) if np.ndim(x) == rank else x * iterations for k, x in amounts.items()}
