"""Replaces every tile operation by the statements of one thread, and wraps the roles into one kernel body."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeVar

from tilec.backends import clusters, explicit, library, map_updates, mma, roles, sync, tcgen05, wgmma
from tilec.backends.addresses import guard_global_accesses
from tilec.backends.atomics import lower_atomic
from tilec.backends.bounds import drop_known_tests
from tilec.backends.calls import Comment, pointer, run
from tilec.backends.divisions import divide_once, round_up_safely
from tilec.backends.lane_reads import reread_lane
from tilec.backends.loops import lower_parallel
from tilec.backends.meetings import unmet_releases
from tilec.backends.pairs import pair_up
from tilec.backends.preloads import free_registers, preloaded
from tilec.backends.private_arrays import choose_registers, unroll_for_registers
from tilec.backends.reductions import lower_reduce
from tilec.backends.scans import lower_scan
from tilec.backends.semaphores import lower_relay, lower_semaphore
from tilec.backends.state import Emitter, Preheader, Site, lower_instruction
from tilec.backends.tcgen05 import memory as tensor_memory
from tilec.backends.tma import issue_boxes, lower_prefetch, lower_tensor_copy
from tilec.backends.vectors import lower_vectorised
from tilec.dtypes import bool_
from tilec.errors import Loc
from tilec.hardware.targets import WARP, WARPGROUP
from tilec.ir.buffer import flatten
from tilec.ir.context import Context, Threads
from tilec.ir.explicit import Semaphore
from tilec.ir.expr import Expr, Load, Var, all_of, eq, is_op, le, lt, op, select
from tilec.ir.launch import COUNTER_SLOT, TensorMapSpec
from tilec.ir.scheduled import (
    ChannelOp,
    Commit,
    Conversion,
    DrawTile,
    Gather,
    Hold,
    Instruction,
    KeepAlive,
    PingPongBarrier,
    PrefetchBox,
    ProxyFence,
    Relay,
    SelfOrdered,
    TensorCopy,
    Wait,
    has_gathers,
    has_wide_producer,
)
from tilec.ir.stmt import (
    LOOPS,
    Atomic,
    Barrier,
    Block,
    Collective,
    For,
    Forever,
    Gemm,
    If,
    Let,
    OnThreads,
    Parallel,
    Reduce,
    Scan,
    Stmt,
    Store,
    accesses,
    guarded,
    substitute,
    transform,
    walk,
    written,
)
from tilec.ir.tmem import ByIssuer, cta_group
from tilec.math import cdiv
from tilec.passes.gathers import name_loads
from tilec.plan import Plan
from tilec.schedule.roles import split_spare_warps
from tilec.selection.row_gathers import ROWS, WARPS, four_rows

EMITTERS: dict[str, Emitter] = {"mma": mma.emit, "wgmma": wgmma.emit, "tcgen05": tcgen05.emit}
_S = TypeVar("_S", bound=Stmt)


@dataclass(frozen=True)
class Lowered:
    body: Block
    tensor_maps: dict[TensorMapSpec, Var]


def lower(schedule: Plan, context: Context) -> Lowered:
    kernel, loc = context.kernel, context.kernel.loc
    warp, lane = Var.counter("warp", cdiv(kernel.threads, WARP)), Var.counter("lane", WARP)
    site = Site(context, context.block, warp, lane, team=schedule.work.team)
    lowering = _Lowering(schedule, context)

    def site_of(role: Block, registers: int | None) -> Site:
        return replace(site, free_registers=free_registers(role, registers, schedule, context))

    producer = lowering.producer(schedule.producer, site_of(schedule.producer, schedule.registers.producer))
    own_site = site_of(schedule.consumer, schedule.registers.consumer)
    body = lowering.for_part(schedule.consumer, warp // (WARPGROUP // WARP), own_site)
    issuer_number = library.UNIFORM(library.THREAD_INDEX() // WARP - (kernel.threads // WARP + 1))
    issuer = lowering.for_part(schedule.issuer, issuer_number, site)
    body = reread_lane(body, lane, schedule.work, context)
    producer, body, issuer = (_for_one_thread(role, schedule, context) for role in (producer, body, issuer))

    thread: Expr = library.THREAD_INDEX()
    feeds_descriptors = bool(producer or context.columns) or any(s.queue == "gemm" for s in walk(schedule.consumer))
    # Under a test that may differ between lanes, ptxas gives each shuffle a second, slow copy.
    ranges = [stmt for stmt in walk(schedule.consumer) if isinstance(stmt, OnThreads)]
    is_uniform = feeds_descriptors or any(isinstance(stmt, Reduce | Scan) for stmt in walk(ranges))
    number = library.UNIFORM(thread // WARP) if is_uniform else thread // WARP
    if site.team is None:
        block_warp = warp
        places = [Let(kernel.thread, thread, loc=loc), Let(warp, number, loc=loc)]
    else:
        block_warp, warps = Var.counter("block_warp", schedule.threads // WARP), kernel.threads // WARP
        places = [
            Let(kernel.thread, thread % kernel.threads, loc=loc),
            Let(block_warp, number, loc=loc),
            Let(warp, block_warp % warps, loc=loc),
            Let(site.team, block_warp // warps % context.teams, loc=loc),
        ]
    head: list[Stmt] = [
        *places,
        Let(lane, thread % WARP, loc=loc),
        *(Let(var, library.BLOCK_INDEX(template=axis), loc=loc) for axis, var in enumerate(schedule.work.indices)),
        Let(schedule.work.blocks, clusters.GRID_SIZE(), loc=loc),
        *(() if schedule.is_paired else tensor_memory.prologue(schedule.storage, cta_group(kernel.body), site)),
        *explicit.prologue(schedule.consumer, site),
        *map_updates.prologue(schedule.producer + schedule.consumer, site),
    ]
    body = roles.joined(schedule, replace(site, threads=context.consumers, warp=block_warp), body, producer, issuer)
    return Lowered((*_for_one_thread(tuple(head), schedule, context), *body), site.tensor_maps)


def _for_one_thread(role: Block, schedule: Plan, context: Context) -> Block:
    """Spells out the atomics and the bounds tests, and then saves what it can of the integer arithmetic."""
    role = transform(name_loads(role, context), lambda stmt: _lower_thread_op(stmt, context))
    role = drop_known_tests(guard_global_accesses(role, context), context)
    return divide_once(round_up_safely(role, schedule.work, context), context)


def in_registers(lowered: Lowered, context: Context) -> Lowered:
    """The last steps. They hide floats in calls, and so follow the fusing of products."""
    return replace(lowered, body=choose_registers(pair_up(lowered.body, context), context))


class _Lowering:
    def __init__(self, schedule: Plan, context: Context) -> None:
        has_source = any("bar" in text for text in context.kernel.prelude)
        self.barriers = sync.BarrierNumbers(schedule, has_source)
        self.read_by_lanes = {access.buffer for access in accesses(schedule.consumer) if not access.async_proxy}
        by_tma = written(stmt for stmt in walk(schedule.producer) if isinstance(stmt, Gather) and stmt.nbytes)
        self.stored = written(stmt for stmt in walk(schedule.producer) if isinstance(stmt, Store)) - by_tma
        self.loader_warp = Var.counter("loader_warp", WARPGROUP // WARP)
        self.unmet = unmet_releases(schedule.consumer)
        self.read_by_engines = {x.buffer for x in accesses(schedule.consumer + schedule.issuer) if x.async_proxy}

    def producer(self, block: Block, site: Site) -> Block:
        if not has_wide_producer(block):
            return self.block(block, site)
        warp, loc = self.loader_warp, site.context.kernel.loc
        number = Let(warp, library.UNIFORM(library.THREAD_INDEX() // WARP % (WARPGROUP // WARP)), loc=loc)
        if has_gathers(block):
            own = replace(site, threads=Threads(site.context.consumers.end, WARPGROUP), warp=warp)
            return number, *self.block(block, own)
        loads, others = (self.block(part, site) for part in split_spare_warps(block))
        return number, If(eq(warp, 0), guarded(library.ELECT(dtype=bool_), loads, loc), others, loc=loc)

    def for_part(self, block: Block, number: Expr, site: Site) -> Block:
        """For a role whose warps may divide the rows in tensor memory among them."""
        if site.context.issuers == 1:
            return self.block(block, site)
        part = Var.counter("part", site.context.issuers)
        return Let(part, number, loc=site.context.kernel.loc), *self.block(block, replace(site, part=part))

    def gather(self, gather: Gather, site: Site) -> Block:
        """An element that cp.async cannot copy is stored by its thread, which then sees it land before it arrives."""
        if gather.nbytes:
            return self.gather4(gather, site)
        lowered = lower_parallel(gather, site)
        if any(isinstance(stmt, Store) and stmt.place.buffer.scope == "shared" for stmt in walk(lowered)):
            return *lowered, run(library.BLOCK_FENCE(), gather.loc)
        return lowered

    def gather4(self, gather: Gather, site: Site) -> Block:
        """A warp's lanes issue one after another, so the groups of rows are spread evenly over the warps."""
        lanes, channel, loc = gather.shape[0] // (ROWS * WARPS), gather.channel, gather.loc
        rows = four_rows(gather, site.warp * lanes + site.lane % lanes, site.context)
        assert not isinstance(rows, str) and channel is not None
        names = [Let(Var.like("row", number), number, loc=loc) for number in rows.numbers]
        issue = issue_boxes(rows.first, site, channel.full[channel.stage[()],], rows=[name.var for name in names])
        return *self.block(tuple(names), site), *guarded(lt(site.lane, lanes), issue, loc)

    def block(self, block: Block, site: Site) -> Block:
        result: list[Stmt] = []
        waits = 0  # where the steps of channels start that end `result`
        for stmt in block:
            loads: list[Stmt] = []
            lowered = self.statement(stmt, replace(site, before_waits=loads) if isinstance(stmt, Gather) else site)
            result[waits:waits] = loads
            if site.context.journal:
                site.context.journal.lowered[stmt] = lowered
            is_announced = isinstance(stmt, Parallel | Gemm | Reduce | Scan | TensorCopy) or (
                isinstance(stmt, For) and stmt.stages
            )
            result += [Comment(_note(stmt), loc=stmt.loc), *lowered] if is_announced and lowered else lowered
            waits = waits if isinstance(stmt, ChannelOp) else len(result)
        return tuple(result)

    def statement(self, stmt: Stmt, site: Site) -> Block:
        loc = stmt.loc
        match stmt:
            case Gather():
                return self.gather(stmt, site)
            case Parallel():
                commits = stmt.asynchronous and not any(isinstance(parent, SelfOrdered) for parent in site.parents)
                return *lower_parallel(stmt, site), *([run(library.CP_ASYNC_COMMIT(), loc)] if commits else [])
            case Gemm(plan=plan) if plan is not None:
                return EMITTERS[plan.emitter](_on_registers(stmt, site.context), site)
            case Reduce():
                return lower_reduce(stmt, site)
            case Scan():
                return lower_scan(stmt, site)
            case PrefetchBox():
                return sync.by_one_loader(lower_prefetch(_on_registers(stmt, site.context), site), site)
            case TensorCopy():
                return sync.by_one_loader(lower_tensor_copy(_on_registers(stmt, site.context), site), site)
            case ChannelOp(kind="wait") if stmt.channel.gathers and self.read_by_engines & set(stmt.channel.tiles):
                # cp.async writes as threads do, and its own thread cannot fence what has yet to land.
                return *sync.lower_channel_op(stmt, site), run(library.PROXY_FENCE(), loc)
            case ChannelOp():
                tiles = set(stmt.channel.tiles)
                if stmt.channel.is_relayed:  # a warp's lanes must all have made their accesses
                    return sync.lower_channel_op(stmt, site, has_lane_readers=True, by_tma=False)
                has_lane_readers = bool(tiles & self.read_by_lanes)
                by_tma = bool(tiles - self.stored) if stmt.channel.gathers else not tiles & self.stored
                return sync.lower_channel_op(stmt, site, has_lane_readers, by_tma, stmt in self.unmet)
            case Wait():
                return sync.lower_wait(stmt, site)
            case Hold():
                return sync.lower_hold(stmt, site)
            case KeepAlive():
                return (sync.lower_keep_alive(stmt, site),)
            case PingPongBarrier():
                return sync.lower_turn(stmt, site)
            case DrawTile():
                return (Let(stmt.result, clusters.DRAW_TILE(COUNTER_SLOT, stmt.count), loc=loc),)
            case Commit():
                return (run(library.CP_ASYNC_COMMIT(), loc),)
            case ProxyFence():
                return (run(library.PROXY_FENCE(), loc),)
            case Barrier():
                return (self.barriers.lower(stmt, site.threads),)
            case Semaphore():
                return lower_semaphore(_on_registers(stmt, site.context), site)
            case Instruction():
                return lower_instruction(_on_registers(stmt, site.context), site, self.block)
            case ByIssuer():
                work = (*self.block(stmt.body, site.inside(stmt)), run(library.SYNC_WARP(), loc))
                return guarded(eq(site.warp, 0), work, loc)
            case Conversion():
                return sync.lower_conversion(stmt, op("max", self.loader_warp - 1, 0), site, self.block)
            case Relay():
                return lower_relay(stmt, eq(self.loader_warp, 1), site)
            case SelfOrdered():
                return self.block(stmt.body, site.inside(stmt))
            case OnThreads():
                return self.on_threads(stmt, site)
        inside = site.inside(stmt)
        own = [Preheader(stmt, site.context)] if isinstance(stmt, LOOPS) and _may_lose_loads(stmt) else []
        inside = replace(inside, preheaders=(*site.preheaders, *own))
        first, lowered = preloaded(_on_registers(stmt, site.context), site)
        lowered = lowered.map_blocks(lambda inner: self.block(inner, inside))
        loads = [*first, *(load for preheader in own for load in preheader.statements)]
        if isinstance(lowered, For) and lowered.kind == "vectorized":
            return *loads, *lower_vectorised(lowered, site)
        if isinstance(lowered, For) and lowered.kind == "serial" and any(isinstance(s, Gemm) for s in walk([stmt])):
            lowered = replace(lowered, unroll_factor=1)
        return *loads, lowered

    def on_threads(self, stmt: OnThreads, site: Site) -> Block:
        threads, loc = Threads(stmt.first, stmt.count), stmt.loc
        if not (threads.are_whole() and site.threads.are_whole()):
            thread, warp = site.context.kernel.thread, site.context.kernel.thread // WARP - threads.first // WARP
            inside = all_of([le(threads.first, thread), lt(thread, threads.end)])
        else:
            warp = site.warp - (threads.first - site.threads.first) // WARP
            inside = all_of([le(0, warp), lt(warp, threads.size // WARP)])
        own = Var.counter("own_warp", cdiv(threads.size, WARP))
        body = self.block(stmt.body, replace(site.inside(stmt), threads=threads, warp=own, preheaders=()))
        return guarded(inside, [Let(own, warp, loc=loc), *_knowing_their_range(body, threads, site, loc)], loc)


def _knowing_their_range(body: Block, threads: Threads, site: Site, loc: Loc) -> Block:
    """A role's bounds tests can only be dropped if the thread's number is known to lie within the role."""
    thread = site.context.kernel.thread
    if not any(thread in expr.variables for stmt in walk(body) for expr in stmt.expressions()):
        return body
    within = Var("role_thread", thread.dtype, threads.first, threads.end - 1)
    return Let(within, thread, loc=loc), *substitute(body, {thread: within})


def _may_lose_loads(loop: For | Forever) -> bool:
    return isinstance(loop, Forever) or loop.extent.hi > 1


def _note(stmt: Stmt) -> str:
    if isinstance(stmt, Gemm) and stmt.plan and stmt.plan.emitter != "tcgen05":
        return f"{stmt.plan.warps_m} x {stmt.plan.warps_n} warps"
    return ""


def _on_registers(stmt: _S, context: Context) -> _S:
    """Outside a parallel loop, every thread holds all of a fragment, in row-major order."""

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer.scope == "fragment":
            return context.registers_of(expr.buffer)[flatten(expr.args, expr.buffer.extents),]
        if is_op(expr, "cancelled_block") and isinstance(answer := expr.args[0], Load):
            return clusters.CANCELLED_BLOCK(pointer(answer))
        return _from_first_lane(expr.args[0], context) if is_op(expr, "warp_uniform") else expr

    return stmt.map_operands(lambda expr: expr.rewrite(rule))


def _from_first_lane(value: Expr, context: Context) -> Expr:
    """Only lane 0 loads. It also frees the slot, and racecheck does not credit its arrival to the other lanes."""
    is_first = eq(context.kernel.thread % WARP, 0)
    return library.UNIFORM(select(is_first, value, 0) if isinstance(value, Load) else value)


def _lower_thread_op(stmt: Stmt, context: Context) -> Block:
    if isinstance(stmt, Atomic):
        return lower_atomic(stmt, context.target)
    if isinstance(stmt, Collective):
        return (sync.lower_collective(stmt),)
    return (unroll_for_registers(stmt) if isinstance(stmt, For) else stmt,)
