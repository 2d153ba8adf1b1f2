"""Lowers channels, waits, barriers, and the functions of a warp."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilec import dtypes as t
from tilec.backends import clusters, library, tcgen05, wgmma
from tilec.backends.calls import Helper, helper, pointer, run
from tilec.backends.state import Site, lower_instruction, unrolled
from tilec.backends.tcgen05.memory import FENCE_AFTER, FENCE_BEFORE
from tilec.errors import Loc, ProgramError, ResourceError
from tilec.hardware.targets import NAMED_BARRIERS, WARP, WARPGROUP
from tilec.hardware.tcgen05 import PAIR
from tilec.ir.context import Context, Threads
from tilec.ir.expr import TRUE, Expr, Var, all_of, as_expr, cast, ceildiv, const, eq, op, reinterpret, select
from tilec.ir.scheduled import (
    Anchor,
    CancelLaunch,
    Channel,
    ChannelOp,
    Conversion,
    Hold,
    KeepAlive,
    PingPongBarrier,
    Step,
    Wait,
)
from tilec.ir.stmt import Barrier, Block, Collective, For, Let, Stmt, guarded, store, substitute, walk
from tilec.math import round_up
from tilec.plan import Plan

CONVERTERS = WARPGROUP // WARP - 1  # the producer's warps besides the one that loads
_COLLECTIVES = {
    "shfl_idx": "__shfl_sync", "shfl_xor": "__shfl_xor_sync", "shfl_up": "__shfl_up_sync",
    "shfl_down": "__shfl_down_sync", "any": "__any_sync", "all": "__all_sync", "ballot": "__ballot_sync",
    "match_any": "__match_any_sync", "sync_warp": "__syncwarp", "activemask": "__activemask",
    "block_count": "__syncthreads_count", "block_and": "__syncthreads_and", "block_or": "__syncthreads_or",
    **{f"redux_{name}": f"__reduce_{name}_sync" for name in ("add", "max", "min", "and", "or", "xor")},
}  # fmt: skip
_BARRIER_ARRIVE = helper("""
    DEVICE void pass_turn(int barrier, int threads) {
      asm volatile("bar.arrive %0, %1;" :: "r"(barrier), "r"(threads) : "memory");
    }
""")
_SYNC_ROLES = helper("""
    // The whole block's barrier, which its threads may reach at different lines.
    DEVICE void sync_roles(int number) { asm volatile("barrier.sync %0;" :: "r"(number) : "memory"); }
""")
_KEEP_ALIVE = helper("""
    // Stores nothing, since no grid is empty. ptxas cannot tell, and so keeps the registers until here.
    template <int WORDS> DEVICE void keep_alive(const void* words) {
      unsigned blocks;
      asm volatile("mov.u32 %0, %%nctaid.x;" : "=r"(blocks));
      if (blocks != 0) return;
      #pragma unroll
      for (int i = 0; i < WORDS; ++i)
        asm volatile("st.shared.u32 [%0], %1;" :: "r"(blocks), "r"(((const unsigned*)words)[i]));
    }
""")
_ANCHOR = helper("""
    // Changes no bit. It keeps ptxas from setting these registers while an earlier wgmma runs.
    template <int WORDS> DEVICE void anchor_registers(void* words) {
      #pragma unroll
      for (int i = 0; i < WORDS; ++i) asm volatile("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(((unsigned*)words)[i]));
    }
""")
_MATCH_ALL = helper("""
    template <class T> DEVICE unsigned match_all(unsigned mask, T value) {
      int all_agree;
      return __match_all_sync(mask, value, &all_agree);
    }
""")


def open_barriers(channel: Channel, plan: Plan, context: Context) -> Block:
    loc, readers = context.kernel.loc, context.kernel.threads // WARP // channel.parts

    def runs(role: Block, kind: Step) -> bool:
        return any(isinstance(s, ChannelOp) and s.channel is channel and s.kind == kind for s in walk(role))

    senders = PAIR if channel.is_paired else 1  # the blocks whose loads count here
    # In each block, every warp of the threads frees a stage, and so does a producer that has read it.
    warps = readers * runs(plan.consumer, "release") + _producer_frees(channel)
    issuers = context.issuers * (runs(plan.issuer, "release") + runs(plan.consumer + plan.issuer, "retire"))
    frees = warps * senders * channel.blocks + issuers * (1 if plan.is_paired else channel.blocks)
    fills = 1 if channel.is_accumulator else senders * channel.counts_bytes + WARPGROUP * channel.gathers

    def one_stage(stage: Expr) -> Block:
        counts = (CONVERTERS, frees, fills) if channel.landed else (fills, frees)
        sides = zip(channel.barriers, counts, strict=True)
        return tuple(run(library.MBARRIER_INIT(pointer(side[stage,]), arrivals), loc) for side, arrivals in sides)

    return unrolled("stage", channel.parts * channel.stages, one_stage, loc)


def _producer_frees(channel: Channel) -> bool:
    """Its own next request comes after its read anyway, but another block's does not."""
    return channel.has_answers and channel.blocks > 1


def start_position(channel: Channel, is_producer: bool, loc: Loc) -> Block:
    """A fresh barrier lets parity 1 pass, which takes the producer through its first lap."""
    return store(channel.stage[()], 0, loc), store(channel.phase[()], int(is_producer), loc)


def lower_channel_op(
    stmt: ChannelOp, site: Site, has_lane_readers: bool = False, by_tma: bool = True, is_unmet: bool = False
) -> Block:
    channel, loc = stmt.channel, stmt.loc
    stage, phase, previous = channel.stage[()], channel.phase[()], channel.previous[()]
    first = site.part * channel.stages if site.part is not None and channel.parts > 1 else 0
    full, empty = pointer(channel.full[first + stage,]), pointer(channel.empty[first + stage,])
    freed = pointer(channel.empty[first + previous,])
    if stmt.kind in ("acquire", "reserve"):
        wait = run(library.MBARRIER_WAIT(empty, phase), loc)
        counts = stmt.kind == "acquire" and channel.counts_bytes
        expect = _expect_bytes(stmt, pointer(channel.landed[stage,]) if channel.landed else full) if counts else ()
        # A thread that does not arrive for a stage must not wait for it either, or it could miss a phase.
        return (wait, *by_one_loader(expect, site)) if channel.gathers else by_one_loader((wait, *expect), site)
    if stmt.kind == "wait":
        return run(library.MBARRIER_WAIT(full, phase), loc), *(
            [run(FENCE_AFTER(), loc)] if channel.is_accumulator else []
        )
    if stmt.kind == "claim":
        return (run(library.MBARRIER_WAIT(empty, phase ^ 1), loc),)
    if stmt.kind in ("finish", "retire"):
        barrier = full if stmt.kind == "finish" else freed
        return tcgen05.by_one_lane((tcgen05.commit(barrier, channel, loc),), loc)
    if stmt.kind == "release":
        if channel.blocks > 1 or channel.is_paired:  # a pair's arrivals go to its first block alone
            arrive = run(clusters.ARRIVE_IN_EACH_BLOCK(freed, site.lane, template=channel.blocks), loc)
        else:
            arrive = run(library.MBARRIER_ARRIVE(freed, eq(site.lane, 0)), loc)
        if channel.is_accumulator:
            return run(FENCE_BEFORE(), loc), run(library.SYNC_WARP(), loc), arrive
        if stmt.is_fenced:
            return (arrive,)
        # An arrival can overtake the warp's own loads, and TMA then overwrites what they have yet to read.
        meet = run(library.SYNC_WARP(), loc)
        if has_lane_readers:
            return *([run(library.PROXY_FENCE(), loc)] if by_tma else []), meet, arrive
        # A lane could still be waiting for the phase that lane 0 then ends. They do not meet at a tcgen05.mma.
        return *([meet] if is_unmet or bool(site.context.columns) else []), arrive
    wraps = eq(stage, channel.stages - 1) if channel.stages > 1 else eq(0, 0)
    advance = store(phase, phase ^ cast(wraps, t.int32), loc), store(stage, select(wraps, 0, stage + 1), loc)
    if stmt.kind == "drain":
        step = (run(library.MBARRIER_WAIT(empty, phase), loc), *advance)
        return by_one_loader(unrolled("stage", channel.stages, lambda _: step, loc), site)
    if stmt.kind == "commit" and channel.gathers:
        return run(library.MBARRIER_ARRIVE_AFTER_COPIES(full), loc), *advance
    if stmt.kind == "commit" and channel.has_answers:
        ranks = range(channel.blocks if _producer_frees(channel) else 0)
        arrivals = (run(clusters.ARRIVE_IN_EACH_BLOCK(empty, rank, template=channel.blocks), loc) for rank in ranks)
        return run(library.PROXY_FENCE(), loc), *arrivals, *advance
    if stmt.kind == "publish":
        return run(library.MBARRIER_ARRIVE(full, True), loc), *advance
    return (store(previous, stage, loc), *advance) if stmt.kind == "advance" else advance


def lower_conversion(stmt: Conversion, own_warp: Expr, site: Site, lower: Callable[[Block, Site], Block]) -> Block:
    """The producer's phase is that of the empty barrier, a lap ahead."""
    channel, loc, warps = stmt.channel, stmt.loc, site.threads.size // WARP
    assert channel.landed is not None
    turn, warp = Var.counter("turn", turns := ceildiv(warps - own_warp, CONVERTERS)), Var.counter("for_warp", warps)
    work = lower(stmt.body, replace(site.inside(stmt), warp=warp, preheaders=()))
    work = substitute(work, {site.context.kernel.thread: warp * WARP + site.lane})
    return (
        run(library.MBARRIER_WAIT(pointer(channel.landed[channel.stage[()],]), channel.phase[()] ^ 1), loc),
        For(turn, turns, (Let(warp, turn * CONVERTERS + own_warp, loc=loc), *work), unroll_factor=1, loc=loc),
        run(library.PROXY_FENCE(), loc),
        run(library.SYNC_WARP(), loc),
        run(library.MBARRIER_ARRIVE(pointer(channel.full[channel.stage[()],]), eq(site.lane, 0)), loc),
    )


def _expect_bytes(acquire: ChannelOp, full: Expr) -> Block:
    """Of a pair, the even block expects the bytes of both, and the odd one only arrives there."""
    blocks, loc = PAIR if acquire.channel.is_paired else 1, acquire.loc
    nbytes = blocks * acquire.nbytes if acquire.spared is None else acquire.nbytes - acquire.spared
    expect = run(library.MBARRIER_EXPECT(full, nbytes), loc)
    arrive = run(clusters.ARRIVE_IN_EACH_BLOCK(full, 0, template=1), loc)
    return guarded(clusters.is_even_block() if blocks > 1 else TRUE, [expect], loc, [arrive])


@lower_instruction.register
def _cancel_launch(stmt: CancelLaunch, site: Site, _: Any) -> Block:
    """The even block asks for its cluster. The producer's phase is that of the empty barrier, a lap ahead."""
    channel, loc, stage = stmt.channel, stmt.loc, stmt.channel.stage[()]
    full, is_shared = pointer(channel.full[stage,]), channel.blocks > 1
    ask = clusters.TRY_CANCEL(pointer(channel.tiles[0][stage, 0]), full, template=str(is_shared).lower())
    wait = library.MBARRIER_WAIT(full, channel.phase[()] ^ 1)
    return *guarded(clusters.is_even_block() if is_shared else TRUE, [run(ask, loc)], loc), run(wait, loc)


def by_one_loader(block: Block, site: Site) -> Block:
    """Where the producer is a warpgroup, one thread of its first warp does what a producer of one thread would."""
    if not block or site.threads.first < site.context.kernel.threads:
        return block
    return guarded(all_of([eq(site.warp, 0), library.ELECT(dtype=t.bool_)]), block, block[0].loc)


def lower_hold(hold: Hold, site: Site) -> Block:
    pins = [wgmma.pin(hold.fragment, site.context, hold.loc)] if hold.fragment.dtype.bits == 32 else []
    return *pins, *lower_channel_op(ChannelOp("wait", hold.channel, loc=hold.loc), site)


def lower_keep_alive(stmt: KeepAlive, site: Site) -> Stmt:
    array = site.context.registers_of(stmt.array) if stmt.array.scope == "fragment" else stmt.array
    return run(
        _KEEP_ALIVE(pointer(array[(0,) * len(array.shape)]), template=array.size * array.dtype.bytes // 4), stmt.loc
    )


@lower_instruction.register
def _anchor(stmt: Anchor, site: Site, _: Any) -> Block:
    array = site.context.registers_of(stmt.fragment)
    return (run(_ANCHOR(pointer(array[0,]), template=array.size * array.dtype.bytes // 4), stmt.loc),)


def lower_turn(turn: PingPongBarrier, site: Site) -> Block:
    """Warpgroup g waits for its turn on barrier g + 1, where the one before it arrives."""
    groups, group, loc = site.threads.size // WARPGROUP, site.warp // (WARPGROUP // WARP), turn.loc
    if site.team is not None:
        groups, group = site.context.teams, site.team
    take = run(library.NAMED_BARRIER(group + 1, 2 * WARPGROUP), loc)
    hand_on = run(_BARRIER_ARRIVE(select(eq(group, groups - 1), 1, group + 2), 2 * WARPGROUP), loc)
    if turn.kind in ("take", "pass"):
        return (take if turn.kind == "take" else hand_on,)
    return (
        guarded(eq(group, groups - 1), [hand_on], loc) if turn.kind == "start" else guarded(eq(group, 0), [take], loc)
    )


def lower_wait(wait: Wait, site: Site) -> Block:
    if wait.on == "gemm":
        fragments = dict.fromkeys(access.buffer for access in wait.completed if access.buffer.scope == "fragment")
        pins = (wgmma.pin(fragment, site.context, wait.loc) for fragment in fragments)
        return run(library.WGMMA_WAIT(template=wait.pending), wait.loc), *pins
    for_stores = library.TMA_WAIT_READ if wait.reads_only else library.TMA_WAIT
    return (run((library.CP_ASYNC_WAIT if wait.on == "cp_async" else for_stores)(template=wait.pending), wait.loc),)


class BarrierNumbers:
    """Gives each range of threads a named barrier that the program does not use itself."""

    def __init__(self, plan: Plan, has_source: bool) -> None:
        body, launched = plan.consumer, plan.threads
        numbers = [stmt.number for stmt in walk(body) if isinstance(stmt, Barrier) and stmt.number is not None]
        taken = {n for n in range(NAMED_BARRIERS) for number in numbers if number.lo <= n <= number.hi < NAMED_BARRIERS}
        if any(isinstance(stmt, PingPongBarrier) for stmt in walk(body)):
            taken.update(range(1, launched // WARPGROUP + 1))
        self._free = [number for number in range(1, NAMED_BARRIERS) if number not in taken]
        # A block takes from its SM all the barriers up to its highest. But a program whose numbers cannot be seen most
        # likely counts from the bottom too.
        if has_source or any(number.hi >= NAMED_BARRIERS for number in numbers):
            self._free.reverse()
        self._numbers: dict[Threads, Expr] = {}
        self._launched, self._team = launched, plan.work.team

    def lower(self, barrier: Barrier, threads: Threads) -> Stmt:
        loc, warp_threads = barrier.loc, round_up(threads.size, WARP)
        if barrier.whole_block:
            return run(_SYNC_ROLES(barrier.number or 0), loc)
        if barrier.number is not None:
            return run(
                library.NAMED_BARRIER(barrier.number, warp_threads if barrier.count is None else barrier.count), loc
            )
        if threads.size == self._launched:
            return run(library.SYNC_BLOCK(), loc)
        if threads.first // WARP == (threads.end - 1) // WARP:
            return run(library.SYNC_WARP(const((1 << threads.size) - 1 << threads.first % WARP, t.uint32)), loc)
        if threads.first % WARP or (threads.end % WARP and threads.end != self._launched):
            raise ProgramError(
                f"{threads} need a barrier here, but are not whole warps",
                loc,
                f"Make the range start and end at multiples of {WARP}.",
            )
        if threads not in self._numbers:
            first = self._next(loc)
            self._numbers[threads] = first if self._team is None else select(eq(self._team, 0), first, self._next(loc))
        return run(library.NAMED_BARRIER(self._numbers[threads], warp_threads), loc)

    def _next(self, loc: Loc) -> Expr:
        if not self._free:
            problem = f"the kernel needs more than {NAMED_BARRIERS} barriers"
            raise ResourceError(problem, loc, "Use fewer ranges of threads.")
        return as_expr(self._free.pop(0))


def lower_collective(stmt: Collective) -> Stmt:
    function = _MATCH_ALL if stmt.name == "match_all" else Helper(_COLLECTIVES[stmt.name])
    args = list(stmt.args)
    if stmt.result is None:
        return run(function(*args), stmt.loc)
    dtype = stmt.result.dtype
    if stmt.name.startswith(("shfl", "match")) and args[1].dtype.bits < 32:  # the instructions move whole registers
        bits = t.unsigned(args[1].dtype.bits)
        args[1] = cast(reinterpret(args[1], bits), t.uint32)
        if stmt.name.startswith("shfl"):
            return Let(stmt.result, reinterpret(cast(function(*args, dtype=t.uint32), bits), dtype), loc=stmt.loc)
    value: Expr = function(*args, dtype=dtype)
    if stmt.name in ("any", "all", "block_and", "block_or"):
        value = cast(op("ne", value, 0), dtype)
    return Let(stmt.result, value, loc=stmt.loc)
