"""Keeps the tensor cores busy during a loop's elementwise work. These come last, and change no dependence.

>>> from tests.passes import show
>>> show("take_turns", '''
... for k in T.serial(8):
...     T.gemm(a, b, s, clear_accum=True)
...     T.copy(s, p)
... ''', threads=256, rows=128, take_turns=True, hold_operands=False)
+ Turn('start')
  for k in range(8):
+   Turn('take')
    wgmma s = a @ b
+   Turn('pass')
    wait for gemm, leaving 0
    parallel p[i, j] = float16(s[i, j])
+ Turn('end')
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilec.hardware.targets import WARPGROUP
from tilec.ir.context import Context
from tilec.ir.expr import TRUE
from tilec.ir.scheduled import ChannelOp, Hold, Turn, Wait
from tilec.ir.slicing import escapes
from tilec.ir.stmt import Barrier, Block, Collective, For, Gemm, If, Parallel, Stmt, replace_statements, touched, walk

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
        if len(issues) > 1 and "rotate" in context.taken:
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
                steps[first:end] = Turn("take", loc=loop.loc), *steps[first:end], Turn("pass", loc=loop.loc)
            changed[loop] = [replace(loop, body=tuple(steps))]
    loc = context.kernel.loc
    return (Turn("start", loc=loc), *replace_statements(body, changed), Turn("end", loc=loc)) if changed else body


def _is_promoted(loop: For, issues: list[int]) -> bool:
    """Whether each GEMM starts afresh, so that the threads must take over its result within the trip."""
    return all(isinstance(gemm := loop.body[at], Gemm) and gemm.clear == TRUE for at in issues)


def hold_waits(body: Block, context: Context) -> Block:
    """ptxas lifts a wgmma wait to the top of its basic block, above the work that hides it. This ends the block."""
    changed: dict[Stmt, list[Stmt]] = {}
    benefit = "the wait for this GEMM stays behind the elementwise work"
    for loop in (stmt for stmt in walk(body) if isinstance(stmt, For)):
        waits = [n for n, stmt in enumerate(loop.body) if isinstance(stmt, Wait) and stmt.on == "gemm"]
        for earlier, wait in itertools.pairwise(waits):
            between, advance = loop.body[earlier + 1 : wait], loop.body[wait - 1]
            results = [
                b for stmt in between if isinstance(stmt, Parallel) for b in touched([stmt]) if b.scope == "fragment"
            ]
            is_hidden = results and not any(isinstance(stmt, Gemm) for stmt in between)
            if not is_hidden or not isinstance(advance, ChannelOp) or advance.kind != "advance":
                continue
            # After a branch such as a mask's, the wait would be lifted above all of the work. A vote's comes later.
            votes = any(isinstance(stmt, Collective) for stmt in between)
            is_hidden_enough = "skip_ones" in context.taken and (votes or not any(isinstance(s, If) for s in between))
            doubt = "a loop that mostly skips its scaling runs better with the wait early" if is_hidden_enough else None
            if context.decide("hold_waits", advance.loc, benefit, doubt=doubt):
                largest = max(results, key=lambda fragment: fragment.size)
                changed[advance] = [Hold(advance.channel, largest, loc=advance.loc), advance]
    return replace_statements(body, changed)
