"""Gives a second copy to the values that one stage of a loop makes and the next stage uses.

With the loop's boundary moved, stage 1 of an iteration runs beside stage 0 of the next. In the serial order of those
two, a buffer needs no copy. It gets one so that the two stages may overlap.

| Value | Its second copy |
|---|---|
| A scalar that is a formula | It is computed again |
| Any other scalar | A register carries it |
| A tile that the producer loads | The consumers hold two stages of its ring |
| A fragment that each iteration sets afresh | Stage 0 sets other registers, which are moved over at the end |
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from tilec.analysis.liveness import overwrites
from tilec.analysis.slicing import needs
from tilec.errors import Loc
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, Var
from tilec.ir.scheduled import Channel, ChannelOp, channel_of
from tilec.ir.stmt import (
    Block,
    Gemm,
    Let,
    Stmt,
    accesses,
    parallel,
    redirect,
    store,
    substitute,
    touched,
    transform,
    walk,
    written,
)


@dataclass
class Split:
    """A loop's body as two stages, each in its serial order."""

    early: list[Stmt]
    late: list[Stmt]
    held: list[Channel] = field(default_factory=list)  # those of which the consumers have two stages at once
    moves: list[Stmt] = field(default_factory=list)  # of renamed fragments


def carrier(var: Var, loc: Loc) -> Load:
    """A register that keeps a scalar for the next iteration."""
    return Buffer.new(f"last_{var.name}", (), var.dtype, "local", loc)[()]


def split_body(body: Block, late: Collection[Stmt]) -> Split | str:
    """`late` names the work of stage 1. The steps of each channel follow its readers. A string says what is wrong."""
    late, held = set(late), list[Channel]()
    for channel in dict.fromkeys(filter(None, map(channel_of, body))):
        versions = _versions(channel, body)
        for steps, users in versions:
            if late.issuperset(users):
                late.update(steps)
            elif not late.isdisjoint(users):
                if len(versions) > 1 or channel.stages < 2:
                    return (
                        f"`{channel.name}` would be read in two iterations at once; give it more stages, or two tiles"
                    )
                held.append(channel)
                late.add(steps[-1])
    split = Split([stmt for stmt in body if stmt not in late], [stmt for stmt in body if stmt in late], held)
    for channel in held:
        split.late = [_from_previous_stage(stmt, channel) for stmt in split.late]
    return _with_scalars_copied(split)


def _versions(channel: Channel, body: Block) -> list[tuple[list[Stmt], list[Stmt]]]:
    """For each time that the body fills the channel, the steps from acquire to release, and the tiles' readers."""
    versions: list[tuple[list[Stmt], list[Stmt]]] = []
    for stmt in body:
        if isinstance(stmt, ChannelOp) and stmt.channel is channel and stmt.kind == "acquire":
            versions.append(([], []))
        if channel_of(stmt) is channel:
            versions[-1][0].append(stmt)
        elif not touched([stmt]).keys().isdisjoint(channel.tiles):
            versions[-1][1].append(stmt)
    return versions


def _from_previous_stage(stmt: Stmt, channel: Channel) -> Stmt:
    """Stage 0 has advanced past the tile by then."""
    if channel.stage not in touched([stmt]):
        return stmt
    change = partial(Expr.replaced, old=channel.stage[()], new=channel.previous[()])
    return transform([stmt], lambda inner: [inner.map_operands(change)])[0]


def _with_scalars_copied(split: Split) -> Split:
    wanted = {value for stmt in walk(split.late) for value in needs(stmt)}
    bound = {var: stmt for stmt in split.early if not stmt.blocks for var in stmt.binds}
    for stmt in reversed(split.early):
        if _is_formula(stmt) and not wanted.isdisjoint(stmt.binds):
            wanted.update(needs(stmt))

    twins: dict[Var, Expr] = {}
    bindings: list[Stmt] = []
    for var, stmt in bound.items():
        if var not in wanted:
            continue
        if isinstance(stmt, Let) and _is_formula(stmt):
            value = stmt.value.substitute(twins)
        else:
            value = carrier(var, stmt.loc)
            split.early.insert(split.early.index(stmt) + 1, store(value, var, stmt.loc))
        twins[var] = twin = Var.like(var.name, var)
        bindings.append(Let(twin, value, loc=stmt.loc))
    split.late = [*bindings, *(new for stmt in split.late for new in _with_values(stmt, twins))]
    return split


def _is_formula(stmt: Stmt) -> bool:
    return isinstance(stmt, Let) and not stmt.value.reads_memory


def _with_values(stmt: Stmt, values: dict[Var, Expr]) -> Block:
    """The same statement if it uses none of them, since analyses remember statements by identity."""
    uses_one = any(value in values for inner in walk([stmt]) for value in needs(inner))
    return substitute([stmt], values) if uses_one else (stmt,)


def renameable(split: Split) -> list[Buffer]:
    """The fragments that stage 0 sets afresh for stage 1, where a wgmma on either side would hold up the other."""
    early, late = (
        [stmt for stmt in side if isinstance(stmt, Gemm) and stmt.queue] for side in (split.early, split.late)
    )
    wanted = dict.fromkeys((*(gemm.c.buffer for gemm in early), *(x for gemm in late for x in gemm.register_operands)))
    crossing = written(split.early) & touched(split.late).keys()
    return [x for x in wanted if x.scope == "fragment" and x in crossing and _is_set_afresh(x, split.early)]


def _is_set_afresh(fragment: Buffer, statements: Iterable[Stmt]) -> bool:
    users = [stmt for stmt in statements if fragment in touched([stmt])]
    has_views = any(access.buffer.base is fragment for access in accesses(users))
    return not has_views and overwrites(users[0], fragment)


def renamed(split: Split, fragments: Iterable[Buffer], context: Context) -> Split:
    early, moves = list(split.early), []
    for fragment in fragments:
        twin = replace(fragment, name=f"{fragment.name}_next")
        context.fragments[twin] = context.fragments[fragment]
        setter = next(stmt for stmt in reversed(early) if fragment in written([stmt]))
        context.note_layout(twin, setter.loc, f"as `{fragment.name}`, of which it is the next iteration's copy")
        early = [redirect([stmt], {fragment: twin})[0] if fragment in touched([stmt]) else stmt for stmt in early]
        moves.append(_move(twin, fragment, setter.loc, context))
    return replace(split, early=[*early, *moves], moves=moves)


def _move(source: Buffer, target: Buffer, loc: Loc, context: Context) -> Stmt:
    loop = parallel(target.extents, lambda at: [store(target[at], source[at], loc)], loc)
    return replace(loop, layout=context.fragments[target])
