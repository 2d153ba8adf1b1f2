"""Runs the tile IR in order with numpy: what a program means, before anything is decided about layout or timing."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.analysis.store_conflicts import serialise_updates
from tilec.errors import ArgumentError, SimulationError
from tilec.interpreter.arguments import bind_arguments
from tilec.interpreter.block import BlockRun
from tilec.interpreter.lanes import Fault, Lanes, evaluate
from tilec.interpreter.memory import GlobalMemory
from tilec.ir.expr import Var
from tilec.ir.program import Program
from tilec.ir.sized_tiles import run_time_extents, with_room

__all__ = ["interpret"]


def interpret(
    program: Program,
    args: Sequence[Any],
    *,
    block: Sequence[int] | int | None = None,
    trap_nan: bool = False,
    memory: Iterable[NDArray[Any]] = (),
    sizes: Mapping[Var, int] | None = None,
    has_own_barriers: bool = False,
) -> dict[str, NDArray[Any]]:
    """Runs `program` on numpy arrays and scalars, one for each parameter, and writes the arrays in place.

    With `block`, only that block of the last kernel runs, and its tiles are returned by name as it left them; local
    arrays have a leading axis for the thread. `trap_nan` stops at the first NaN stored anywhere. `memory` lists the
    arrays that the program reaches only through addresses. `sizes` that are not given are read from the arrays.
    `has_own_barriers` says that the compiler's barriers are switched off, so that `T.sync_threads()` joins the roles.
    """
    tensors = GlobalMemory(memory)
    with np.errstate(all="ignore"):
        try:
            values = bind_arguments(program, args, sizes or {}, tensors)
            grids = [[int(evaluate(extent, Lanes.one(values))) for extent in kernel.grid] for kernel in program.kernels]
            room = [int(evaluate(extent, Lanes.one(values))) for extent in run_time_extents(program)]
        except Fault as fault:
            raise SimulationError(str(fault), program.loc) from None
        for traced, grid in zip(program.kernels, grids, strict=True):
            kernel = with_room(traced, program, room)
            kernel = dataclasses.replace(kernel, body=serialise_updates(kernel.body, kernel))
            if block is not None and traced is program.kernels[-1]:
                chosen = BlockRun(kernel, _position(block, grid), values, tensors, trap_nan, has_own_barriers)
                chosen.run()
                return chosen.memory.tiles_by_name()
            for position in itertools.product(*map(range, grid[::-1])):
                BlockRun(kernel, position[::-1], values, tensors, trap_nan, has_own_barriers).run()
    return {}


def _position(block: Sequence[int] | int, grid: Sequence[int]) -> tuple[int, ...]:
    position = tuple(np.atleast_1d(block).tolist())
    position += (0,) * (3 - len(position))
    if len(position) > 3 or not all(at in range(extent) for at, extent in zip(position, grid, strict=True)):
        raise ArgumentError(f"block {position} is outside the grid, which is {tuple(grid)}")
    return position
