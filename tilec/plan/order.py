"""Rasterisation: the orders in which tile numbers can run through a grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilec.ir.expr import Expr, as_int, eq, lt, op, select

Namer = Callable[[str, Expr], Expr]  # binds a value to a name


@dataclass(frozen=True)
class RowMajor:
    def indices(self, number: Expr, grid: Sequence[Expr], named: Namer) -> list[Expr]:
        return [number % grid[0], number // grid[0] % grid[1], number // (grid[0] * grid[1])]


@dataclass(frozen=True)
class Panels:
    """Walks down a panel of `height` tiles first, then across it, and back across the next."""

    height: int
    across: int

    def indices(self, number: Expr, grid: Sequence[Expr], named: Namer) -> list[Expr]:
        width, height = grid[self.across], grid[1 - self.across]
        in_plane = number if as_int(grid[2]) == 1 else named("in_plane", number % (width * height))
        panel = named("panel", in_plane // (width * self.height))
        within = named("within", in_plane % (width * self.height))
        rows = named("rows", op("max", op("min", height - panel * self.height, self.height), 1))
        column, row = within // rows, within % rows
        if as_int(height) is None:  # only the last panel is short, so both divisors are the same for every tile
            short = op("max", height % self.height, 1)
            column = named("column", select(eq(rows, self.height), within // self.height, within // short))
            row = named("in_column", select(eq(rows, self.height), within % self.height, within % short))
        along, down = select(eq(panel % 2, 0), column, width - 1 - column), panel * self.height + row
        layer = number * 0 if as_int(grid[2]) == 1 else number // (width * height)
        return [*((along, down) if self.across == 0 else (down, along)), layer]


@dataclass(frozen=True)
class LongestFirst:
    """Walks `axis` from its long end, for one section of the other indices at a time, whose operands fit in L2."""

    axis: int
    backwards: bool
    section: Expr

    def indices(self, number: Expr, grid: Sequence[Expr], named: Namer) -> list[Expr]:
        length, (first, second) = grid[self.axis], (axis for axis in range(3) if axis != self.axis)
        size, known = as_int(self.section), grid[first].multiple * grid[second].multiple
        if size is not None and known % size == 0:
            position = number // size % length
            other = named("other", number // (length * size) * size + number % size)
        else:  # what is left over goes first, so that the launch ends with many short tiles
            section = named("section", self.section)
            spare = named("spare", grid[first] * grid[second] % section)
            is_spare, few = lt(number, spare * length), op("max", spare, 1)
            later = named("later", op("max", number - spare * length, 0))
            row = named("row", later // section)
            position = named("position", select(is_spare, number // few, row % length))
            other = named("other", select(is_spare, number % few, spare + row // length * section + later % section))
        indices = [other % grid[first], other // grid[first]]
        indices.insert(self.axis, length - 1 - position if self.backwards else position)
        return indices


Order = RowMajor | Panels | LongestFirst
