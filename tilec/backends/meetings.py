"""Finds the releases that lane 0 can reach while another lane still waits for the same stage.

That lane would miss its phase if the stage were filled again. Lanes meet at a wgmma, its wait or a barrier, but a loop
without iterations or a branch not taken may leave none of them between the wait and the release.
"""

from __future__ import annotations

from tilec.analysis.dataflow import ForwardFlow, Place
from tilec.ir.buffer import Buffer
from tilec.ir.scheduled import ChannelOp, Hold, Wait
from tilec.ir.stmt import Barrier, Block, For, Forever, Gemm, If, Jump, Stmt

# Of each channel, `stage` or `previous`: the lanes have waited for that stage and may not have met since.
_Unmet = frozenset[Buffer]


def unmet_releases(body: Block) -> set[Stmt]:
    flow = _Meetings()
    flow.block(body, frozenset())
    return flow.found


class _Meetings(ForwardFlow[_Unmet]):
    def __init__(self) -> None:
        super().__init__()
        self.found: set[Stmt] = set()

    def join(self, a: _Unmet, b: _Unmet) -> _Unmet:
        return a | b

    def statement(self, stmt: Stmt, state: _Unmet, place: Place) -> tuple[Block, _Unmet]:
        match stmt:
            case ChannelOp(kind="wait") | Hold():
                state |= {stmt.channel.stage}
            case ChannelOp(kind="advance", channel=channel):
                left = {channel.previous} if channel.stage in state else set()
                state = state - {channel.stage, channel.previous} | left
            case ChannelOp(kind="release") if stmt.channel.previous in state:
                self.found.add(stmt)
            case Gemm(queue="gemm") | Wait(on="gemm") | Barrier():
                state = frozenset()
            case Jump():
                self.jump(state)
            case If() | For() | Forever():
                _, state = self.enter(stmt, state, place)
            case _:  # not every lane need run what is inside
                state |= self.enter(stmt, state, place)[1]
        return (stmt,), state

    def after_loop(self, loop: For | Forever, at_head: _Unmet, at_end: _Unmet) -> _Unmet:
        return at_end if isinstance(loop, Forever) or loop.extent.lo > 0 else at_head
