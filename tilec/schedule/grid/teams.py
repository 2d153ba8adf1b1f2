"""Ping-pong over tiles: two warpgroups of a persistent block take alternate tiles, so that one's epilogue runs under
the other's GEMMs.

Each warpgroup is a *team*: it runs the whole program as a block of its own would, with its own copy of every shared
tile that is no ring. The teams share the producer, which fills the rings in the order of the tiles. So this is legal
wherever persistence is.

A wait for an mbarrier cannot tell one lap of a ring from the next but one. So a team may start waiting only when the
other has done with the previous tile's waits, and a token that they hand back and forth sees to that.

>>> from tests.passes import show
>>> show("alternate_tiles", '''
... for k in T.Pipelined(5, num_stages=2):
...     T.copy(A[bx * 64, k * 64], a)
...     T.gemm(a, a, acc, clear_accum=k == 0)
... T.copy(acc, C[bx * 64, 0])
... ''', grid=32, max_sms=4, alternate_tiles=True, defer_release=False, warp_stores=False)  # doctest: +ELLIPSIS
  producer:
    ...
  consumer:
-   for round in range((blocks + 31 - block_x) // blocks):
+   for own_round in range(((blocks + 31 - block_x) // blocks + 1 - team) // 2):
+     round = own_round * 2 + team
+     if 0 < round:
+       ahead = a_stage + 5
+       a_phase = a_phase ^ ahead // 4 % 2
+       a_stage = ahead % 4
      number = block_x + round * blocks
      bx = number
+     if 0 < round:
+       PingPongBarrier('take')
      for k in range(5):
        wait a
        wgmma acc += a @ a, from 0 if k == 0
        advance a
        wait for gemm, leaving 0
        release a
+     if round + 1 < (blocks + 31 - block_x) // blocks:
+       PingPongBarrier('pass')
      parallel C[bx * 64 + i, j] = acc[i, j]
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilec.analysis.liveness import REGISTER_BYTES
from tilec.analysis.slicing import backward_slice, escapes, without_dead_code
from tilec.analysis.uniformity import divergence
from tilec.cost.cycles import UNEVEN, duration
from tilec.cost.rates import FITTED, rates_of
from tilec.cost.workload import likely_workload
from tilec.errors import Loc, ResourceError
from tilec.hardware.registers import consumer_registers
from tilec.hardware.targets import WARPGROUP
from tilec.ir.context import TEAMS, Context
from tilec.ir.explicit import awaits_last_kernel
from tilec.ir.expr import Expr, Var, as_expr, as_int, cast, ceildiv, lt, op
from tilec.ir.scheduled import Channel, ChannelOp, PingPongBarrier, channels_of, has_gathers
from tilec.ir.stmt import (
    Block,
    For,
    Gemm,
    If,
    Let,
    Parallel,
    Reduce,
    Scan,
    Stmt,
    guarded,
    rebound,
    store,
    substitute,
    touched,
    walk,
)
from tilec.plan import Plan
from tilec.schedule.grid.rings import stages_to_add

ALTERNATING = "two warpgroups take alternate tiles, so that each one's epilogue runs under the other's GEMMs"
# Of the estimated time. The estimate is less sure where sizes are guessed, or two blocks already share each SM.
LEAST_GAIN, LEAST_UNSURE_GAIN = 0.01, 0.06
SPARE_REGISTERS = 56  # beside the accumulators, for the epilogue's own values


def require_use_for_teams(producer: Block, is_persistent: bool, context: Context) -> None:
    """A kernel is given to teams before this can be known. If it raises, the kernel is compiled again without."""
    if not producer or not is_persistent:
        reason = "the blocks are not persistent" if producer else "no producer loads the tiles"
        raise ResourceError(reason, context.kernel.loc)
    if context.tmem:
        raise ResourceError("with tcgen05, the MMAs already run a tile ahead of the epilogue", context.kernel.loc)


def teams_would_pay(plan: Plan, context: Context) -> bool:
    """Beside this plan, in which all the threads work on one tile. With tcgen05 the issuer already runs ahead."""
    options, has_gemms = context.options, any(isinstance(stmt, Gemm) for stmt in walk(plan.consumer))
    if not plan.producer or not has_gemms or plan.storage.columns or plan.work.dealing == "counter":
        return False
    if options.persistent is False or options.defer_stores or options.launch_control or options.take_turns:
        return False  # teams would undo what is forced
    rates = rates_of(context.target)
    load = likely_workload(plan, context)
    most_blocks = min(load.most_blocks, rates.sms)
    if load.tiles <= most_blocks or load.longest > UNEVEN or (load.is_guessed and not plan.work.is_persistent):
        return False
    if load.blocks_per_sm * load.warpgroups > 1 and _threads_work_beside_gemms(plan):
        return False  # the warpgroups now hide that work from each other, and teams take turns in the loop
    more = stages_to_add(channels_of(plan.consumer), context.target.shared_bytes - plan.storage.nbytes, context)
    taken = load.taken - {"defer_stores"} | {"alternate_tiles", "persistent"}
    teams = replace(
        load, taken=taken, stages=load.stages + more, warpgroups=1, blocks_per_sm=1, most_blocks=most_blocks
    )
    together, in_turn = (duration(each, rates, FITTED).cycles for each in (load, teams))
    is_sure = load.blocks_per_sm == 1 and not load.is_guessed and None not in map(as_int, context.kernel.grid)
    return in_turn < (1 - (LEAST_GAIN if is_sure else LEAST_UNSURE_GAIN)) * together


def _threads_work_beside_gemms(plan: Plan) -> bool:
    loops = (stmt for stmt in walk(plan.consumer) if isinstance(stmt, For))
    fed = (loop.body for loop in loops if any(map(_is_wait, loop.body)) and loop.stages)
    return any(isinstance(stmt, Parallel | Reduce | Scan) for body in fed for stmt in body)


def register_doubt(plan: Plan) -> str | None:
    """Whether one warpgroup could hold the fragments of this plan's GEMMs."""
    fragments = (x for x in touched(s for s in walk(plan.consumer) if isinstance(s, Gemm)) if x.scope == "fragment")
    needed = sum(x.size * x.dtype.bytes for x in fragments) // (WARPGROUP * REGISTER_BYTES) + SPARE_REGISTERS
    if needed <= (budget := consumer_registers(TEAMS * WARPGROUP, gathers=has_gathers(plan.producer))):
        return None
    return f"a warpgroup would need about {needed} registers for a whole tile, and has {budget}; use smaller tiles"


def alternate_tiles(producer: Block, consumer: Block, turn: Var, team: Var, context: Context) -> Block:
    """The consumer, whose loop over `turn` has had all of the block's tiles."""
    loads, tiles = (next(s for s in role if isinstance(s, For) and s.var is turn) for role in (producer, consumer))
    loc, own_tiles = tiles.loc, ceildiv(tiles.extent - team, TEAMS)
    contested = {stmt for stmt in walk(tiles.body) if isinstance(stmt, Gemm) or _is_wait(stmt)}
    contested -= _waits_for_own_stages(tiles.body)
    first = next(at for at, stmt in enumerate(tiles.body) if not contested.isdisjoint(walk([stmt])))
    take = guarded(lt(0, turn), [PingPongBarrier("take", loc=loc)], loc)
    has_next = lt(turn + 1, tiles.extent)
    rest = _passing_on(tiles.body[first:], contested, has_next, set(_uniform_branches(consumer, context)), loc)
    skip = guarded(lt(0, turn), rebound(substitute(_skipped(loads.body), {turn: turn - 1})), loc)
    own = Var.counter("own_round", own_tiles)
    body = Let(turn, own * TEAMS + team, loc=loc), *skip, *tiles.body[:first], *take, *rest
    return tuple(replace(tiles, var=own, extent=own_tiles, body=body) if stmt is tiles else stmt for stmt in consumer)


def _is_wait(stmt: Stmt) -> bool:
    return isinstance(stmt, ChannelOp) and stmt.kind == "wait"


def _waits_for_own_stages(tile: Block) -> set[Stmt]:
    """Where each tile takes one stage of an even ring, a team meets only the stages that it has used itself."""
    waits = [stmt for stmt in walk(tile) if isinstance(stmt, ChannelOp) and _is_wait(stmt)]
    counts = Counter(wait.channel for wait in waits)
    return {wait for wait in waits if wait in tile and counts[wait.channel] == 1 and wait.channel.stages % TEAMS == 0}


def _uniform_branches(consumer: Block, context: Context) -> list[Stmt]:
    taint = divergence(consumer, context.kernel.thread)
    return [stmt for stmt in walk(consumer) if isinstance(stmt, If) and not taint.steers(stmt)]


def _passing_on(block: Block, contested: set[Stmt], has_next: Expr, branches: set[Stmt], loc: Loc) -> Block:
    """Passes the token as soon as the last GEMM has been issued."""
    end = max((at + 1 for at, stmt in enumerate(block) if not contested.isdisjoint(walk([stmt]))), default=0)
    if end and (last := block[end - 1]) in branches:
        branch = last.map_blocks(lambda arm: _passing_on(arm, contested, has_next, branches, loc))
        return *block[: end - 1], branch, *block[end:]
    return *block[:end], *guarded(has_next, [PingPongBarrier("pass", loc=loc)], loc), *block[end:]


def _is_commit(stmt: Stmt) -> bool:
    return isinstance(stmt, ChannelOp) and stmt.kind == "commit"


def _skipped(loads: Block) -> Block:
    """Moves a team's positions past the stages that the producer fills for one tile."""

    def skipped(block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if (fills := _fills(stmt)) is None:
                result.append(stmt.map_blocks(skipped))
            else:
                result += (move for channel, count in fills for move in _advanced(channel, count, stmt.loc))
        return tuple(result)

    # The trip counts may be read from a tensor that the previous kernel writes.
    return skipped(without_dead_code(backward_slice(loads, lambda s: _is_commit(s) or awaits_last_kernel(s))))


def _fills(stmt: Stmt) -> list[tuple[Channel, Expr]] | None:
    """How many stages it fills of each channel, if it does nothing else and a formula can say."""
    if isinstance(stmt, ChannelOp):
        return [(stmt.channel, as_expr(1))]
    if not isinstance(stmt, For) or escapes(stmt.body):
        return None
    fills: list[tuple[Channel, Expr]] = []
    for inner in map(_fills, stmt.body):
        if inner is None or any(stmt.var in count.variables for _, count in inner):
            return None
        # Only the place within two laps matters, so no count can overflow.
        fills += [(channel, count * _in_two_laps(op("max", stmt.extent, 0), channel)) for channel, count in inner]
    return [(channel, _in_two_laps(count, channel)) for channel, count in fills]


def _in_two_laps(count: Expr, channel: Channel) -> Expr:
    return cast(count % (2 * channel.stages), channel.stage.dtype)


def _advanced(channel: Channel, count: Expr, loc: Loc) -> Block:
    stage, phase = channel.stage[()], channel.phase[()]
    ahead = Var("ahead", lo=0, hi=3 * channel.stages)
    return (
        Let(ahead, stage + count, loc=loc),
        store(phase, phase ^ (ahead // channel.stages % 2), loc),
        store(stage, ahead % channel.stages, loc),
    )
