"""Where the tcgen05 instructions find things in tensor memory, as lanes and columns from the address that they get."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilec.sim.lanes import WARP, Array
from tilec.sim.tmem import STRIP, TMEM_LANES


class MoveShape(NamedTuple):
    """A shape of tcgen05.ld and st. `cell(thread, register)` is a lane and a column."""

    lanes: int
    registers: int  # for each repeat
    cell: Callable[[Array, Array], tuple[Array, Array]]


MOVE_SHAPES = {
    "32x32b": MoveShape(32, 1, lambda t, r: (t, r)),
    "16x32bx2": MoveShape(16, 1, lambda t, r: (t & 15, r)),
    "16x64b": MoveShape(16, 1, lambda t, r: (t >> 2 | (t & 1) << 3, t >> 1 & 1 | r << 1)),
    "16x128b": MoveShape(16, 2, lambda t, r: (t >> 2 | (r & 1) << 3, t & 3 | r >> 1 << 2)),
    "16x256b": MoveShape(16, 4, lambda t, r: (t >> 2 | (r & 2) << 2, r & 1 | (t & 3) << 1 | r >> 2 << 3)),
}


class CopyShape(NamedTuple):
    """A shape of tcgen05.cp. `row(lane)` is the row in shared memory that a lane receives."""

    rows: int
    chunks: int  # of 16 bytes, in each row
    row: Callable[[Array], Array]


COPY_SHAPES = {
    "128x256b": CopyShape(128, 2, lambda lane: lane),
    "128x128b": CopyShape(128, 1, lambda lane: lane),
    "64x128b.warpx2::02_13": CopyShape(64, 1, lambda lane: lane & 63),
    "64x128b.warpx2::01_23": CopyShape(64, 1, lambda lane: lane & 31 | lane >> 6 << 5),
    "32x128b.warpx4": CopyShape(32, 1, lambda lane: lane & 31),
}


def register_cells(shape: str, registers: int, packed: bool, second_half: int) -> tuple[Array, Array]:
    """The lane and the column of each register (first axis) of each thread. If `packed`, of its low half.

    `second_half` is the operand of 16x32bx2: how many columns further on threads 16 to 31 are.
    """
    register, thread = np.mgrid[:registers, :WARP]
    lanes, columns = MOVE_SHAPES[shape].cell(thread, register)
    return lanes, (columns << packed) + second_half * (thread >> 4)


def row_lanes(rows: int, folded: bool) -> Array:
    """The lanes of one block's `rows` of D and of A.

    With fewer than 128 rows, a `folded` MMA cuts N into parts that lie in the same columns, and each part reads its
    own copy of A. The first axis counts those parts.
    """
    if folded or rows == TMEM_LANES:
        return np.arange(TMEM_LANES).reshape(-1, rows)
    row = np.arange(rows)[None]
    return row // STRIP * WARP + row % STRIP


def scale_cells(rows: int) -> tuple[Array, Array]:
    """The lane and the column of the scales of each row of A or column of B, in the first of their four copies."""
    row = np.arange(rows)
    return row % WARP, row // WARP
