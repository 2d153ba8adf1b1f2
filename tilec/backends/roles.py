"""Joins the lowered roles into one kernel body, behind the setup of their channels."""

from __future__ import annotations

from dataclasses import replace

from tilec.backends import clusters, library, sync
from tilec.backends.calls import Comment, Helper, run
from tilec.backends.state import Site
from tilec.backends.tcgen05 import memory as tensor_memory
from tilec.dtypes import bool_
from tilec.hardware.targets import WARP
from tilec.hardware.tcgen05 import PAIR
from tilec.ir.explicit import DependentLaunch
from tilec.ir.expr import TRUE, Op, all_of, as_expr, eq
from tilec.ir.launch import RESIDENT_BLOCKS
from tilec.ir.scheduled import DrawTile, TensorCopy, channels_of, has_wide_producer
from tilec.ir.stmt import Block, For, If, Stmt, guarded, transform, walk, walk_paths
from tilec.plan import Plan


def joined(schedule: Plan, site: Site, consumer: Block, producer: Block, issuer: Block) -> Block:
    """The producer is one thread of the first added warp, or all four warps. The issuers are the next warps."""
    loc, plan, warps = site.context.kernel.loc, schedule.registers, site.threads.size // WARP
    if not (channels := channels_of(schedule.consumer + schedule.issuer)):
        return consumer

    def is_warp(test: str, number: int) -> Op:
        """Built without simplifying: `warp` claims to be a consumer's."""
        return Op(test, (site.warp, as_expr(number)), bool_)

    is_loader = all_of([is_warp("eq", warps if producer else 0), library.ELECT(dtype=bool_)])
    setup: list[Stmt] = [run(library.PREFETCH_MAP(tensor_map), loc) for tensor_map in site.tensor_maps.values()]
    setup += [stmt for channel in channels for stmt in sync.open_barriers(channel, schedule, site.context)]
    meet = [library.SYNC_BLOCK()]
    if schedule.is_paired or any(channel.blocks > 1 for channel in channels):
        meet = [clusters.CLUSTER_ARRIVE(template="true"), clusters.CLUSTER_WAIT()]
    head: Block = (
        If(is_loader, (*setup, run(library.MBARRIER_INIT_FENCE(), loc)), loc=loc),
        *(run(call, loc) for call in meet),
    )
    if schedule.is_paired:
        head += tensor_memory.prologue(schedule.storage, PAIR, site, have_met=True)

    def places_own(role: Block) -> bool:
        return any(isinstance(stmt, DependentLaunch) for stmt in walk(role))

    def started(scheduled: Block, block: Block) -> Block:
        own = (channel for channel in channels if channel in channels_of(scheduled))
        positions = (stmt for channel in own for stmt in sync.start_position(channel, block is producer, loc))
        awaits_at_start = schedule.dependent_launch and bool(producer) and not places_own(schedule.consumer + scheduled)
        if block is producer and awaits_at_start and (loop := _only_loading_loop(schedule)):
            return *positions, *_waiting_in(loop, block)
        return (
            *positions,
            *([run(library.DEPENDENT_LAUNCH(), loc)] if awaits_at_start else []),
            *block,
        )

    def role(note: str, change: Helper, registers: int | None) -> Block:
        return Comment(note, loc=loc), *([run(change(template=registers), loc)] if registers else [])

    if not producer:
        return *head, *started(schedule.consumer, consumer)
    own = (
        *role("the program's own threads", library.GROW_REGISTERS, plan.consumer),
        *started(schedule.consumer, consumer),
    )
    is_producer = TRUE if has_wide_producer(schedule.producer) else is_loader
    added = (
        *role("the producer", library.SHRINK_REGISTERS, plan.producer),
        *guarded(is_producer, started(schedule.producer, producer), loc),
    )
    if issuer:
        issues = Comment("the issuer of the MMAs", loc=loc), *started(schedule.issuer, issuer)
        count = site.context.issuers
        own_warps = [is_warp("eq", warps + 1)] if count == 1 else [is_warp("ne", warps), is_warp("le", warps + count)]
        is_issuer = all_of([*own_warps, clusters.is_even_block() if schedule.is_paired else TRUE])
        added += guarded(is_issuer, issues, loc)
    return *head, If(is_warp("lt", warps), own, added, loc=loc)


def _only_loading_loop(schedule: Plan) -> For | None:
    """The loop that holds all of the producer's accesses to global memory, if its tiles depend on run-time sizes.

    Finding those takes hundreds of cycles, which can pass before the wait for the previous kernel.
    """
    paths = dict(walk_paths(schedule.producer))
    users = [s for s in paths if isinstance(s, DrawTile) or any(a.buffer.scope == "global" for a in s.accesses())]
    if not users or not all(isinstance(s, TensorCopy) and s.map_address is None and paths[s] for s in users):
        return None
    loop, *others = {paths[user][-1] for user in users}
    is_dynamic = any(extent.variables - {RESIDENT_BLOCKS} for extent in schedule.work.grid)
    return loop if isinstance(loop, For) and not others and is_dynamic else None


def _waiting_in(loop: For, producer: Block) -> Block:
    wait = guarded(eq(loop.var, 0), [run(library.DEPENDENT_LAUNCH(), loop.loc)], loop.loc)
    return transform(
        producer, lambda s: [replace(s, body=(*wait, *s.body)) if isinstance(s, For) and s.var is loop.var else s]
    )
