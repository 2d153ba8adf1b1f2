"""Where a box of tensor memory lies, for every corner that it can have at run time."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from tilec.errors import ProgramError
from tilec.hardware.tcgen05 import ROWS
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.layout.fragment import Table
from tilec.layout.tmem import CELL, LANES, TmemLayout
from tilec.math import round_up


class Places(NamedTuple):
    """Of the box at its first possible corner. At the others it has the same lanes, and lies whole columns further."""

    lanes: Table
    slots: Table
    column_multiple: int  # divides the first element's column at every corner; 0 if that is always 0


def layout_of(tile: Buffer, context: Context) -> TmemLayout:
    """A tile that has none yet gets a lane for each row, and a view follows its tile."""
    if tile in context.tmem:
        return context.tmem[tile]
    if tile.base is None:
        rows = next((rows for rows in ROWS if tile.extents[-2] % rows == 0), LANES)
        context.note_layout(tile, tile.loc, "no GEMM asks for another layout")
        return context.tmem.setdefault(tile, TmemLayout(tile.extents, tile.dtype.bytes, rows))
    if len(tile.shape) < 2:
        raise ProgramError(f"a view of tensor memory has rows and columns, unlike `{tile.name}`", tile.loc)
    if (layout := layout_of(tile.base, context).viewed(tile.extents, tile.dtype.bytes)) is None:
        raise ProgramError(
            f"the elements of `{tile.base.name}` do not lie together in its layout, so it has no view as {tile.dtype}",
            tile.loc,
            "Allocate the tile in the wider type, and view it in the narrower.",
        )
    return context.tmem.setdefault(tile, layout)


def places_of(region: Region, layout: TmemLayout) -> Places | None:
    """None if a corner that is known only at run time may change the lanes, or the place within a cell."""
    ranges = []
    for at, extent, size in zip(region.start, region.extents, layout.shape, strict=True):
        step, (least, most) = at.multiple or 1, (int(max(at.lo, 0)), int(min(at.hi, size - extent)))
        ranges.append(range(round_up(least, step), most + 1, step))
    boxes = (
        tuple(slice(at, at + extent) for at, extent in zip(corner, region.extents, strict=True))
        for corner in itertools.product(*ranges)
    )
    tables = [(layout.tables[0][box], layout.tables[1][box]) for box in boxes]
    if not tables:
        return None
    (lanes, slots), per_cell = tables[0], CELL // layout.itemsize
    for other_lanes, other_slots in tables[1:]:
        shift = other_slots.flat[0] - slots.flat[0]
        if shift % per_cell or not np.array_equal(lanes, other_lanes) or (other_slots - slots != shift).any():
            return None
    return Places(lanes, slots, math.gcd(*(int(own.flat[0]) // per_cell for _, own in tables)))


def first_lane(region: Region, layout: TmemLayout, atom: TmemLayout, alignment: int) -> int | None:
    """Where an instruction finds `region` as atoms like this one, if each begins at such a multiple of columns."""
    if (places := places_of(region, layout)) is None:
        return None
    (rows, columns), per_cell = atom.shape, CELL // layout.itemsize
    lanes, slots = (
        table.reshape(-1, rows, region.extents[-1] // columns, columns).swapaxes(1, 2) for table in places[:2]
    )
    firsts, lane = slots[..., :1, :1], int(lanes.flat[0])
    is_aligned = places.column_multiple % alignment == 0 and not (firsts % (alignment * per_cell)).any()
    is_alike = (lanes - lane == atom.tables[0]).all() and (slots - firsts == atom.tables[1]).all()
    return lane if is_aligned and is_alike else None
