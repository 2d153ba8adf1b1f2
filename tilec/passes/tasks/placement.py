"""Moves fragments, and the tile operations that use them, to one warpgroup each.

An operation on all threads reads such a fragment from a copy in shared memory. Barriers then follow from the accesses.
Legal if the program cannot tell its threads apart, and only tile operations touch those fragments.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tilec.hardware.targets import WARPGROUP, Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.stmt import TILE_OPS, Block, OnThreads, Parallel, Stmt, copy, read, redirect, touched, walk, written
from tilec.passes.thread_counts import ignores_threads

FIRST, SECOND = Threads(0, WARPGROUP), Threads(WARPGROUP, WARPGROUP)


def has_two_warpgroups(context: Context) -> bool:
    return context.kernel.threads == 2 * WARPGROUP and context.target.has(Feature.WGMMA) and context.options.wgmma


def tile_operations(block: Iterable[Stmt]) -> list[Stmt]:
    return [stmt for stmt in walk(block) if isinstance(stmt, TILE_OPS)]


def fragments_of(stmt: Stmt) -> set[Buffer]:
    return {buffer for buffer in touched([stmt]) if buffer.scope == "fragment"}


def connected(fragment: Buffer, operations: Iterable[Stmt]) -> set[Buffer]:
    """The fragments that meet this one in an operation, and so on."""
    groups, reached = list(map(fragments_of, operations)), {fragment}
    while more := set().union(*(group for group in groups if group & reached)) - reached:
        reached |= more
    return reached


def placement_obstacle(moved: set[Buffer], body: Block, context: Context) -> str | None:
    kernel = context.kernel
    if not context.options.insert_barriers or not ignores_threads(replace(kernel, body=body)):
        return "the program synchronises by hand, or gives its threads work of their own"
    if given := next((x for x in touched(body) if x in moved and x in kernel.layouts), None):
        return f"the program gives `{given.name}` a layout"
    shared_out = set(walk(tile_operations(body)))
    for stmt in walk(body):
        for access in stmt.accesses():
            if access.buffer.root in moved and (access.buffer.base or stmt not in shared_out):
                return f"line {stmt.loc.line} uses `{access.buffer.name}` through a view, or outside a parallel loop"
    return None


def placed(body: Block, homes: Mapping[Stmt, Threads]) -> Block:
    """`homes` has the operations that only one warpgroup runs."""
    owners = {x: home for stmt, home in homes.items() for x in fragments_of(stmt)}
    copies = {x: replace(x, name=f"{x.name}_handed", scope="shared") for x in owners}

    def task_of(stmt: Stmt) -> tuple[Threads | None, bool]:
        """A store to shared memory may need a barrier before it, which the work ahead of it should not wait for."""
        if stmt in homes:
            return homes[stmt], any(buffer.scope == "shared" for buffer in written([stmt]))
        return None, bool(stmt.blocks) and not isinstance(stmt, Parallel)

    def visit(block: Block) -> Iterator[Stmt]:
        for (home, is_nested), grouped in itertools.groupby(block, task_of):
            run = tuple(grouped)
            if home is not None:
                yield OnThreads(*home, run, loc=run[0].loc)
            elif is_nested:
                yield from (stmt.map_blocks(visit) for stmt in run)
            else:
                wanted = [x for x in touched(run) if x in owners and x in read(run)]
                for owner, own in itertools.groupby(wanted, owners.__getitem__):
                    stores = tuple(copy(x.whole(), copies[x].whole(), run[0].loc) for x in own)
                    yield OnThreads(*owner, stores, loc=run[0].loc)
                yield from redirect(run, copies)

    return tuple(visit(body))
