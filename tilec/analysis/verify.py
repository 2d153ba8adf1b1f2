"""Checks a kernel as a pass has left it. A failure is a fault in that pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from tilec.analysis.dataflow import ForwardFlow, Place
from tilec.errors import Loc
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.ir.scheduled import Channel, ChannelOp
from tilec.ir.stmt import Block, Jump, Stmt, walk
from tilec.ir.verify import MalformedIR, verify_block

# The steps with which a role takes a stage. The others of its side move on from that.
_TAKING = ("acquire", "reserve", "wait")
# Of each channel, whether the role may hold a stage, and whether it may not.
_Holds = frozenset[tuple[Channel, bool]]


def verify_roles(roles: Mapping[str, Block], variables: Iterable[Var], tensors: Iterable[Buffer], loc: Loc) -> None:
    """Each role is well formed with these names in scope, holds no statement twice, and balances its channels."""
    known_variables, known_tensors = frozenset(variables), frozenset(tensors)
    for body in roles.values():
        verify_block(body, known_variables, known_tensors, loc)
        for stmt, places in Counter(walk(body)).items():
            if places > 1:
                raise MalformedIR(f"a {type(stmt).__name__} stands in {places} places", stmt.loc)
        _check_channels(body, loc)


def _check_channels(body: Block, loc: Loc) -> None:
    # A channel of tensor memory has both of its sides in one role, until the issuer is split off.
    channels = {stmt.channel for stmt in walk(body) if isinstance(stmt, ChannelOp) and not stmt.channel.is_accumulator}
    for kinds in (("acquire", "reserve", "commit", "publish"), ("wait", "advance")):
        _, at_end = _Stages(kinds).block(body, frozenset((channel, False) for channel in channels))
        for channel, is_held in at_end:
            if is_held:
                raise MalformedIR(f"a role may end while it holds a stage of `{channel.name}`", loc)


class _Stages(ForwardFlow[_Holds]):
    """Follows one side of the channels."""

    def __init__(self, kinds: tuple[str, ...]) -> None:
        super().__init__()
        self._kinds = kinds

    def join(self, a: _Holds, b: _Holds) -> _Holds:
        return a | b

    def statement(self, stmt: Stmt, state: _Holds, place: Place) -> tuple[Block, _Holds]:
        if isinstance(stmt, Jump):
            self.jump(state)
            return (stmt,), frozenset()
        if not isinstance(stmt, ChannelOp) or stmt.kind not in self._kinds or stmt.channel.is_accumulator:
            return self.enter(stmt, state, place)
        takes = stmt.kind in _TAKING
        if (stmt.channel, takes) in state:
            problem = "holds the last one" if takes else "holds none"
            raise MalformedIR(f"`{stmt.kind}` of a stage of `{stmt.channel.name}` where the role {problem}", stmt.loc)
        return (stmt,), frozenset((channel, takes if channel is stmt.channel else held) for channel, held in state)
