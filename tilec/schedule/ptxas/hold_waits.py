"""Keeps a wait for a wgmma behind the elementwise work that is meant to hide it. Seen with ptxas 13.0."""

from __future__ import annotations

import itertools

from tilec.ir.context import Context
from tilec.ir.scheduled import ChannelOp, Hold, Wait
from tilec.ir.stmt import Block, Collective, For, Gemm, If, Parallel, Stmt, replace_statements, touched, walk
from tilec.schedule.skipping.unit_scaling import skips_scaling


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
            is_hidden_enough = skips_scaling(loop) and (votes or not any(isinstance(s, If) for s in between))
            doubt = "a loop that mostly skips its scaling runs better with the wait early" if is_hidden_enough else None
            if context.decide("hold_waits", advance.loc, benefit, doubt=doubt):
                largest = max(results, key=lambda fragment: fragment.size)
                changed[advance] = [Hold(advance.channel, largest, loc=advance.loc), advance]
    return replace_statements(body, changed)
