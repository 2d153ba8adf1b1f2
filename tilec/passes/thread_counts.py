"""Runs a program on other threads than it asks for: twice as many, so that each holds half as much of every fragment;
or one warpgroup, so that two of those can take alternate tiles.

Legal if nothing in the program can tell how many threads there are: it shares out all its work by tile operations.

>>> from tests.passes import program_of
>>> (kernel,) = program_of("T.copy(A[0, 0], p); T.copy(p, B[0, 0])").program.kernels
>>> kernel.threads, with_more_threads(kernel).threads
(128, 256)
>>> (kernel,) = program_of("I[tx] = 1").program.kernels
>>> with_more_threads(kernel).threads
128
"""

from __future__ import annotations

from dataclasses import replace

from tilec.hardware.targets import WARPGROUP
from tilec.ir.buffer import PRIVATE_SCOPES
from tilec.ir.explicit import joins_parts
from tilec.ir.expr import Var
from tilec.ir.program import Kernel
from tilec.ir.stmt import (
    LOOPS,
    TILE_OPS,
    Atomic,
    Barrier,
    Draw,
    If,
    Jump,
    Let,
    Parallel,
    Stmt,
    Store,
    walk_paths,
)
from tilec.layout.fragment import FragmentLayout


def may_have_more_threads(kernel: Kernel) -> bool:
    """Beyond two warpgroups, each thread's share of the SM's registers shrinks as fast as its fragments do."""
    return kernel.threads <= WARPGROUP and _may_change_threads(kernel)


def team_obstacle(kernel: Kernel) -> str | None:
    """Why one warpgroup could not run the program, beside a second that has another tile."""
    if kernel.min_blocks_per_sm or kernel.role_registers:
        return "the program divides the SM's registers itself"
    if kernel.threads != WARPGROUP and not (kernel.threads == 2 * WARPGROUP and _may_change_threads(kernel)):
        return f"a tile must be the work of one warpgroup; use threads={WARPGROUP}"
    return None


def _may_change_threads(kernel: Kernel) -> bool:
    if kernel.min_blocks_per_sm or kernel.role_registers or kernel.mbarriers:
        return False
    if any(isinstance(layout, FragmentLayout) for layout, _ in kernel.layouts.values()):
        return False
    return ignores_threads(kernel)


def ignores_threads(kernel: Kernel) -> bool:
    """Whether it shares out all its work by tile operations."""
    return all(
        _ignores_threads(stmt, any(isinstance(parent, Parallel) for parent in parents))
        and not any(kernel.thread in expr.variables for expr in stmt.expressions())
        for stmt, parents in walk_paths(kernel.body)
    )


def with_more_threads(kernel: Kernel) -> Kernel:
    return with_threads(kernel, 2 * kernel.threads) if may_have_more_threads(kernel) else kernel


def with_threads(kernel: Kernel, threads: int) -> Kernel:
    if threads == kernel.threads:
        return kernel
    return replace(kernel, threads=threads, thread=Var.counter(kernel.thread.name, threads))


def _ignores_threads(stmt: Stmt, is_shared_out: bool) -> bool:
    """Outside a parallel loop every thread runs a statement. Inside, a thread's own arrays see only its iterations."""
    match stmt:
        case Store():
            scope = stmt.place.buffer.scope
            return scope != "local" if is_shared_out else scope in PRIVATE_SCOPES
        case Atomic():
            return is_shared_out
        case Barrier():
            return stmt.number is None
        case Parallel() if stmt.layout is not None:
            return False
        case Draw():
            return False
    return joins_parts(stmt) or (isinstance(stmt, (Let, If, Jump, *LOOPS, *TILE_OPS)) and not stmt.by_hand)
