"""Where each element of a tile lies in tensor memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilec.layout.fragment import Table
from tilec.math import cdiv, round_up

LANES, COLUMNS = 128, 512
QUARTER = 32  # the lanes that one warp reaches
CELL = 4  # bytes of one lane in one column


@dataclass(frozen=True)
class TmemLayout:
    """Maps an element to its lane and its slot, which counts elements along the lane.

    Unless the user's `formula` says otherwise, the tile is cut into atoms of `rows` rows, which lie side by side.
    An atom of 64 rows takes the first half of each warp's lanes, unless it is `folded`: each so many columns are then
    cut into parts that lie below each other, and fill all lanes. If it is `stacked`, the second half of its columns
    takes the other half of the lanes. Neighbours in a row are `spacing` slots apart. If it has `parts`, each of its
    atoms lies in another equal share of the memory, at the same place.

    >>> TmemLayout((128, 24), itemsize=4, rows=64).place((81, 5))
    (33, 29)
    >>> TmemLayout((64, 128), itemsize=4, rows=64, folded=128).place((3, 70))
    (67, 6)
    >>> TmemLayout((64, 128), itemsize=4, rows=64, stacked=True).place((3, 70))
    (19, 6)
    >>> TmemLayout((256, 64), itemsize=4, parts=2).place((130, 5))
    (2, 261)
    """

    shape: tuple[int, ...]
    itemsize: int
    rows: int = LANES
    spacing: int = 1
    folded: int = 0
    stacked: bool = False
    parts: int = 1
    formula: Callable[[Sequence[Any]], tuple[Any, Any]] | None = None  # on the compiler's expressions
    values: tuple[Table, Table] | None = field(default=None, compare=False, repr=False)  # the formula's

    @staticmethod
    def recognise(
        values: tuple[Table, Table], itemsize: int, formula: Callable[[Sequence[Any]], tuple[Any, Any]]
    ) -> TmemLayout:
        """The layout with these lanes and slots: one of the usual ones, if any has the same."""
        shape = values[0].shape
        for rows, spacing in itertools.product((LANES, LANES // 2), (1, CELL // itemsize)):
            if np.array_equal((layout := TmemLayout(shape, itemsize, rows, spacing)).tables, values):
                return layout
        return TmemLayout(shape, itemsize, formula=formula, values=values)

    def place(self, indices: Sequence[Any]) -> tuple[Any, Any]:
        """For ints, arrays or expressions."""
        if self.formula is not None:
            return self.formula(indices)
        *outer, row, column = indices
        atoms, band = cdiv(self.shape[-2], self.rows), self.rows * QUARTER // LANES
        atom = row // self.rows + sum(at * math.prod(self.shape[d + 1 : -2]) * atoms for d, at in enumerate(outer))
        per_cell = max(1, CELL // self.itemsize)
        width = round_up(self.shape[-1] * self.spacing, per_cell)
        if self.folded:
            part = self.folded * self.rows // LANES
            along = column // self.folded * part + column % part
            lane = row % self.rows + column % self.folded // part * self.rows
            return lane, atom * (width * self.rows // LANES) + along * self.spacing
        lane = row % self.rows if band == QUARTER else row % self.rows // band * QUARTER + row % band
        if self.parts > 1:
            share = COLUMNS // self.parts * per_cell
            return lane, row // self.rows * share + (atom - row // self.rows) // atoms * width + column * self.spacing
        if self.stacked:
            half = self.shape[-1] // 2
            return lane + column // half * band, atom * (width // 2) + column % half * self.spacing
        return lane, atom * width + column * self.spacing

    @cached_property
    def tables(self) -> tuple[Table, Table]:
        """The lane and the slot of every element."""
        lanes, slots = self.values or self.place(tuple(np.indices(self.shape)))
        return np.broadcast_to(lanes, self.shape), np.broadcast_to(slots, self.shape)

    def viewed(self, shape: tuple[int, ...], itemsize: int) -> TmemLayout | None:
        """For the same bytes in row-major order. None if those of one of the view's elements do not lie together."""
        lanes, slots = (np.repeat(table.ravel(), self.itemsize).reshape(*shape, itemsize) for table in self.tables)
        places = slots * self.itemsize + np.arange(slots.size).reshape(slots.shape) % self.itemsize
        together = places[..., :1] // itemsize * itemsize + np.arange(itemsize)
        if (lanes != lanes[..., :1]).any() or (places != together).any():
            return None

        def formula(indices: Sequence[Any]) -> tuple[Any, Any]:
            byte = sum(at * math.prod(shape[dim + 1 :]) for dim, at in enumerate(indices)) * itemsize
            number = byte // self.itemsize
            lane, slot = self.place([number // math.prod(self.shape[d + 1 :]) % n for d, n in enumerate(self.shape)])
            return lane, (slot * self.itemsize + byte % self.itemsize) // itemsize

        return TmemLayout.recognise((lanes[..., 0], places[..., 0] // itemsize), itemsize, formula)

    @property
    def columns(self) -> int:
        """Of one part."""
        return cdiv((int(self.tables[1].max()) + 1) * self.itemsize, CELL) - (COLUMNS - COLUMNS // self.parts)

    def __str__(self) -> str:
        if self.formula is not None:
            return "the user's function"
        lanes = f"each {self.folded} columns folded over the lanes" if self.folded else "a lane for each row"
        lanes = "the halves of each row in two lanes" if self.stacked else lanes
        apart = f", {COLUMNS // self.parts} columns apart" if self.parts > 1 else ""
        return f"{lanes}, in atoms of {self.rows} rows{apart}" + (", one value to a cell" if self.spacing > 1 else "")
