"""Where each element of a tile lies in tensor memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilec.layout.fragment import Table

LANES = 128
QUARTER = 32  # the lanes that one warp reaches
CELL = 4  # bytes of one lane in one column


@dataclass(frozen=True)
class TmemLayout:
    """Maps an element to its lane and its slot, which counts elements along the lane.

    Unless the user's `formula` says otherwise, the tile is cut into atoms of `rows` rows, which lie side by side.
    An atom of 64 rows takes the first half of each warp's lanes. Neighbours in a row are `spacing` slots apart.

    >>> TmemLayout((128, 24), itemsize=4, rows=64).place((81, 5))
    (33, 29)
    """

    shape: tuple[int, ...]
    itemsize: int
    rows: int = LANES
    spacing: int = 1
    formula: Callable[[Sequence[Any]], tuple[Any, Any]] | None = None  # on the compiler's expressions
    values: tuple[Table, Table] | None = field(default=None, compare=False, repr=False)  # the formula's

    def place(self, indices: Sequence[Any]) -> tuple[Any, Any]:
        """For ints, arrays or expressions."""
        if self.formula is not None:
            return self.formula(indices)
        *outer, row, column = indices
        atoms, band = -(-self.shape[-2] // self.rows), self.rows * QUARTER // LANES
        atom = row // self.rows + sum(at * math.prod(self.shape[d + 1 : -2]) * atoms for d, at in enumerate(outer))
        per_cell = max(1, CELL // self.itemsize)
        width = -(-self.shape[-1] * self.spacing // per_cell) * per_cell
        lane = row % self.rows if band == QUARTER else row % self.rows // band * QUARTER + row % band
        return lane, atom * width + column * self.spacing

    @cached_property
    def tables(self) -> tuple[Table, Table]:
        """The lane and the slot of every element."""
        lanes, slots = self.values or self.place(tuple(np.indices(self.shape)))
        return np.broadcast_to(lanes, self.shape), np.broadcast_to(slots, self.shape)

    @property
    def columns(self) -> int:
        return -(-(int(self.tables[1].max()) + 1) * self.itemsize // CELL)

    def __str__(self) -> str:
        if self.formula is not None:
            return "the user's function"
        return f"a lane for each row, in atoms of {self.rows} rows" + ", one value to a cell" * (self.spacing > 1)
