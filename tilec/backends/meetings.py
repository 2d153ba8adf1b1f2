"""Finds the releases that lane 0 can reach while another lane still waits for the same stage.

That lane would miss its phase if the stage were filled again. Lanes meet at a wgmma, its wait or a barrier, but a loop
without trips or a branch not taken may leave none of them between the wait and the release.
"""

from __future__ import annotations

from tilec.ir.buffer import Buffer
from tilec.ir.scheduled import ChannelOp, Hold, Wait
from tilec.ir.stmt import Barrier, Block, For, Forever, Gemm, If, Jump, Stmt

# Of each channel, `stage` or `previous`: the lanes have waited for that stage and may not have met since.
_Unmet = frozenset[Buffer]


def unmet_releases(body: Block) -> set[Stmt]:
    found: set[Stmt] = set()

    def flow(block: Block, unmet: _Unmet, at_jumps: set[Buffer]) -> _Unmet:
        for stmt in block:
            match stmt:
                case ChannelOp(kind="wait") | Hold():
                    unmet |= {stmt.channel.stage}
                case ChannelOp(kind="advance", channel=channel):
                    left = {channel.previous} if channel.stage in unmet else set()
                    unmet = unmet - {channel.stage, channel.previous} | left
                case ChannelOp(kind="release") if stmt.channel.previous in unmet:
                    found.add(stmt)
                case Gemm(queue="gemm") | Wait(on="gemm") | Barrier():
                    unmet = frozenset()
                case Jump():
                    at_jumps |= unmet
                case If():
                    unmet = flow(stmt.then, unmet, at_jumps) | flow(stmt.otherwise, unmet, at_jumps)
                case For() | Forever():
                    unmet = repeat(stmt, unmet)
                case _:
                    unmet = unmet.union(*(flow(inner, unmet, at_jumps) for inner in stmt.blocks))
        return unmet

    def repeat(loop: For | Forever, before: _Unmet) -> _Unmet:
        at_jumps: set[Buffer] = set()
        while not (after := flow(loop.body, before, at_jumps) | at_jumps) <= before:
            before |= after
        return after if isinstance(loop, Forever) or loop.extent.lo > 0 else before

    flow(body, frozenset(), set())
    return found
