"""Shared tiles of run-time size.

Such a tile is traced as a slice of a buffer that is as large as any could be. Before a kernel is compiled or
interpreted, that buffer shrinks to the room that a call needs, so every pass sees static shapes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilec.ir.expr import Expr, as_expr, as_int, le
from tilec.ir.launch import Requirement
from tilec.ir.program import Kernel, Program
from tilec.ir.stmt import redirect
from tilec.math import round_up

USUAL_BYTES = 16 << 10  # that a kernel's tiles of run-time size share, until a call needs more
_KEPT_BITS = 4  # of a rounded extent, so that at most an eighth of the room is wasted


def run_time_extents(program: Program) -> list[Expr]:
    return list(dict.fromkeys(extent for extent, _ in _usual(program)))


def usual_room(program: Program) -> tuple[int, ...]:
    """The room for each of `run_time_extents`, where no call is known."""
    rooms = list(_usual(program))
    return tuple(min(room for other, room in rooms if other == extent) for extent in run_time_extents(program))


def _usual(program: Program) -> Iterator[tuple[Expr, int]]:
    for kernel in program.kernels:
        for tile, shape in kernel.sized_tiles.items():
            varying = [extent for extent in shape if as_int(extent) is None]
            step = math.prod(as_int(extent) or 1 for extent in shape) * tile.dtype.bytes
            each = max(USUAL_BYTES / len(kernel.sized_tiles) / step, 1) ** (1 / len(varying))
            yield from ((extent, 1 << int(each).bit_length() - 1) for extent in varying)


def rounded_up(extent: int) -> int:
    """So that calls of similar sizes share one build.

    >>> rounded_up(100), rounded_up(4097), rounded_up(0)
    (104, 4608, 1)
    """
    unit = 1 << max(extent.bit_length() - _KEPT_BITS, 0)
    return max(round_up(extent, unit), 1)


def with_room(kernel: Kernel, program: Program, room: Sequence[int] = ()) -> Kernel:
    """The kernel, with this much room for each of `run_time_extents`, or else the usual."""
    if not kernel.sized_tiles:
        return kernel
    rooms = dict(zip(run_time_extents(program), room or usual_room(program), strict=True))
    tiles = {}
    for tile, shape in kernel.sized_tiles.items():
        extents = (min(rooms.get(extent, most), most) for extent, most in zip(shape, tile.extents, strict=True))
        tiles[tile] = replace(tile, shape=tuple(as_expr(max(extent, 1)) for extent in extents))
    sized = {tiles[tile]: shape for tile, shape in kernel.sized_tiles.items()}
    return replace(kernel, body=redirect(kernel.body, tiles), sized_tiles=sized)


def room_requirements(kernel: Kernel) -> Iterator[Requirement]:
    for tile, shape in kernel.sized_tiles.items():
        for extent, room in zip(shape, tile.extents, strict=True):
            if as_int(extent) is None:
                yield le(extent, room), f"`{tile.name}` has room for {extent!r} up to {room:,} in this build", tile.loc
