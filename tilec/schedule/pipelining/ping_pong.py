"""Ping-pong: keeps the tensor cores busy during a loop's elementwise work. It changes no dependence.

>>> from tests.passes import show
>>> show("take_turns", '''
... for k in T.serial(8):
...     T.gemm(a, b, s, clear_accum=True)
...     T.copy(s, p)
... ''', threads=256, rows=128, take_turns=True, hold_operands=False)
+ PingPongBarrier('start')
  for k in range(8):
+   PingPongBarrier('take')
    wgmma s = a @ b
+   PingPongBarrier('pass')
    wait for gemm, leaving 0
    parallel p[i, j] = float16(s[i, j])
+ PingPongBarrier('end')
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.slicing import escapes
from tilec.analysis.uniformity import divergence
from tilec.cost.iterations import OperationCycles
from tilec.hardware.targets import WARPGROUP, Feature
from tilec.ir.context import Context
from tilec.ir.expr import TRUE
from tilec.ir.scheduled import PingPongBarrier, Wait, channels_of
from tilec.ir.stmt import Barrier, Block, For, Gemm, Jump, Parallel, Reduce, Stmt, replace_statements, walk

FEWEST_FOR_TURNS = 3  # two warpgroups fall out of step by themselves, if the tensor cores hold one of them up
# The GEMMs' share of a loop's work, between which turns paid on an H200.
LEAST_SHARE, MOST_SHARE_FOR_TWO = 0.2, 0.4


def take_turns(body: Block, context: Context) -> Block:
    """Warpgroups issue their GEMMs one after another, so that each one's elementwise work runs under the others'."""
    groups = context.kernel.threads // WARPGROUP
    changed: dict[Stmt, list[Stmt]] = {}
    for loop, _, threads in context.walk(body):
        if not isinstance(loop, For) or groups < 2 or threads != context.block:
            continue
        issues = [n for n, stmt in enumerate(loop.body) if isinstance(stmt, Gemm) and stmt.queue]
        if len(issues) > 1 and loop.is_scheduled:
            turns, doubt = [(issues[0], issues[-1] + 1)], _doubt(loop, groups, context)
        elif issues and _is_promoted(loop, issues):
            turns, doubt = _runs(issues), _doubt(loop, groups, context)
        elif issues := _synchronous_issues(loop, body, context):
            turns, doubt = (
                _runs(issues),
                "with mma.sync no card has shown that it pays; `tilec selftest --speed` tries it",
            )
        else:
            continue
        held = tuple(stmt for first, end in turns for stmt in loop.body[first:end])
        waits = escapes(held) or any(isinstance(stmt, Barrier | Wait) for stmt in walk(held))
        obstacle = "a warpgroup would wait for something while it has the turn" if waits else None
        if context.decide("take_turns", loop.loc, "the warpgroups take turns to issue their GEMMs", obstacle, doubt):
            steps = list(loop.body)
            for first, end in reversed(turns):
                steps[first:end] = (
                    PingPongBarrier("take", loc=loop.loc),
                    *steps[first:end],
                    PingPongBarrier("pass", loc=loop.loc),
                )
            changed[loop] = [replace(loop, body=tuple(steps))]
    loc = context.kernel.loc
    return (
        (PingPongBarrier("start", loc=loc), *replace_statements(body, changed), PingPongBarrier("end", loc=loc))
        if changed
        else body
    )


def _doubt(loop: For, groups: int, context: Context) -> str | None:
    cycles = OperationCycles(context)
    share = sum(cycles(stmt) for stmt in loop.body if isinstance(stmt, Gemm)) / max(sum(map(cycles, loop.body)), 1)
    if share < LEAST_SHARE:
        return "the GEMMs are too small a share of the loop to be worth a barrier"
    if groups < FEWEST_FOR_TURNS and not (loop.is_scheduled and share < MOST_SHARE_FOR_TWO):
        return f"{groups} warpgroups overlap well enough without"
    return None


def _runs(issues: list[int]) -> list[tuple[int, int]]:
    """A turn for each run of GEMMs that follow one another."""
    firsts, lasts = ([n for n in issues if n + side not in issues] for side in (-1, 1))
    return [(first, last + 1) for first, last in zip(firsts, lasts, strict=True)]


def _synchronous_issues(loop: For, body: Block, context: Context) -> list[int]:
    """Where mma.sync is all that a card has: the GEMMs of a loop that a producer feeds, and that has other work too.

    A kernel with a producer has no named barriers of its own. All warps must take the same number of turns.
    """
    if context.target.has(Feature.WGMMA) or context.target.has(Feature.TCGEN05) or not channels_of(loop.body):
        return []
    if not context.block.are_whole(WARPGROUP) or not any(isinstance(stmt, Parallel | Reduce) for stmt in loop.body):
        return []
    taint = divergence(body, context.kernel.thread)
    is_uniform = not any(taint.controls(stmt) for stmt in walk(body) if isinstance(stmt, Gemm | Jump))
    return [n for n, stmt in enumerate(loop.body) if isinstance(stmt, Gemm) and is_uniform]


def _is_promoted(loop: For, issues: list[int]) -> bool:
    """Whether each GEMM starts afresh, so that the threads must take over its result within the iteration."""
    return all(isinstance(gemm := loop.body[at], Gemm) and gemm.clear == TRUE for at in issues)
