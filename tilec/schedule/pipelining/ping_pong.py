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
from tilec.hardware.targets import WARPGROUP
from tilec.ir.context import Context
from tilec.ir.expr import TRUE
from tilec.ir.scheduled import PingPongBarrier, Wait
from tilec.ir.stmt import Barrier, Block, For, Gemm, Stmt, replace_statements, walk

FEWEST_FOR_TURNS = 3  # two warpgroups fall out of step by themselves


def take_turns(body: Block, context: Context) -> Block:
    """Warpgroups issue their GEMMs one after another, so that each one's elementwise work runs under the others'."""
    groups = context.kernel.threads // WARPGROUP
    changed: dict[Stmt, list[Stmt]] = {}
    for loop, _, threads in context.walk(body):
        issues = (
            [n for n, s in enumerate(loop.body) if isinstance(s, Gemm) and s.queue] if isinstance(loop, For) else []
        )
        if not isinstance(loop, For) or not issues or groups < 2 or threads != context.block:
            continue
        if len(issues) > 1 and loop.is_scheduled:
            turns = [(issues[0], issues[-1] + 1)]
        elif _is_promoted(loop, issues):
            firsts, ends = ([n for n in issues if n + side not in issues] for side in (-1, 1))
            turns = [(first, last + 1) for first, last in zip(firsts, ends, strict=True)]
        else:
            continue
        held = tuple(stmt for first, end in turns for stmt in loop.body[first:end])
        waits = escapes(held) or any(isinstance(stmt, Barrier | Wait) for stmt in walk(held))
        obstacle = "a warpgroup would wait for something while it has the turn" if waits else None
        doubt = f"{groups} warpgroups overlap well enough without" if groups < FEWEST_FOR_TURNS else None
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


def _is_promoted(loop: For, issues: list[int]) -> bool:
    """Whether each GEMM starts afresh, so that the threads must take over its result within the iteration."""
    return all(isinstance(gemm := loop.body[at], Gemm) and gemm.clear == TRUE for at in issues)
