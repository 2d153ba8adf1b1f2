"""Joins a maximum or minimum across lanes only when some lane's own part passes the test that guards its use.

The joined value is one of the lanes' parts. So if none of them passes, neither does it, and nothing reads it.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

from tilec.analysis.slicing import backward_slice, escapes
from tilec.analysis.uniformity import Taint
from tilec.dtypes import int32, uint32
from tilec.inference.warp_reductions import butterfly, lane_masks
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import FALSE, TRUE, Const, Expr, Var, const, eq, is_op, negate, op
from tilec.ir.stmt import (
    LOOPS,
    Block,
    Collective,
    If,
    Let,
    Parallel,
    Reduce,
    Stmt,
    Store,
    read,
    replace_statements,
    store,
    substitute,
    touched,
    transform,
    walk,
    written,
)


class _Guarded(NamedTuple):
    feeds: Block  # loops that pass the result on
    user: Parallel
    lets: Block  # the user's first statements, which the test needs
    test: Expr
    without: Block  # the user's body where the test fails


def skip_joins(body: Block, context: Context) -> Block:
    changed: dict[Stmt, list[Stmt]] = {}
    for reduce, parents, threads in context.walk(body):
        if not isinstance(reduce, Reduce) or reduce.kind not in ("max", "min", "absmax"):
            continue
        source = context.fragment_layout(reduce.src.buffer, threads.size)
        masks = lane_masks(source, reduce.dim, threads) if source else []
        if not masks or not parents or not isinstance(parents[-1], LOOPS):
            continue
        use = _guarded_use(reduce, parents[-1].body, context)
        obstacle = _obstacle(reduce, use, body, context) if use else "no test comes between this result and its uses"
        benefit = "lanes join this result only if the part of one passes the test that follows"
        if context.decide("skip_joins", reduce.loc, benefit, obstacle):
            assert use is not None
            changed[reduce] = [replace(reduce, across_lanes=False)]
            changed[use.user] = _behind_a_vote(reduce, use, masks, context)
    return replace_statements(body, changed)


def _guarded_use(reduce: Reduce, block: Block, context: Context) -> _Guarded | None:
    """Follows the result through the loops in its layout that come next, to one that needs it only if a test holds."""
    parts, layout, feeds = {reduce.dst.buffer}, context.fragments.get(reduce.dst.buffer), list[Stmt]()
    for loop in block[block.index(reduce) + 1 :]:
        is_alike = isinstance(loop, Parallel) and loop.layout == layout and _is_elementwise(loop, context)
        if not is_alike or not isinstance(loop, Parallel):
            if _is_unrelated(loop, parts, feeds):
                continue
            return None
        lets = tuple(itertools.takewhile(lambda stmt: isinstance(stmt, Let), loop.body))
        for at, stmt in enumerate(loop.body[: len(lets) + 1]):
            for test, outcome in itertools.product(_tests_in(stmt), (FALSE, TRUE)):
                without = _given(loop.body, at, test, outcome)
                if parts & read([loop]) and parts.isdisjoint(touched(without)):
                    return _Guarded(tuple(feeds), loop, lets[:at], test if outcome == FALSE else negate(test), without)
        if _is_unrelated(loop, parts, feeds):
            continue
        feeds.append(loop)
        # They will run twice, and must set all of what they write each time.
        if not all(isinstance(stmt, Let | Store) for stmt in loop.body) or written([loop]) & (parts | read(feeds)):
            return None
        parts |= written([loop])
    return None


def _is_unrelated(stmt: Stmt, parts: set[Buffer], feeds: list[Stmt]) -> bool:
    """Whether it may stay between the reduction and its test, though the loops that lead there run again."""
    return parts.isdisjoint(touched([stmt])) and written([stmt]).isdisjoint(touched(feeds)) and not escapes((stmt,))


def _is_elementwise(loop: Parallel, context: Context) -> bool:
    statements = list(walk(loop.body))
    elements = [element for stmt in statements for element in stmt.elements()]
    is_plain = all(isinstance(stmt, Let | Store | If) for stmt in statements)
    is_own = all(x.args == loop.vars and context.fragments.get(x.buffer) == loop.layout for x in elements)
    return is_plain and is_own and loop.layout is not None and not loop.layout.overhangs


def _tests_in(stmt: Stmt) -> list[Expr]:
    selects = (node.args[0] for expr in stmt.expressions() for node in expr.walk() if is_op(node, "select"))
    named = [stmt.value] if isinstance(stmt, Let) and stmt.value.dtype == "bool" else []
    return [stmt.condition] if isinstance(stmt, If) else [*named, *selects]


def _given(body: Block, at: int, test: Expr, outcome: Expr) -> Block:
    """What is left of the body once a test in its statement `at` is known."""
    known = body[at].map_operands(lambda expr: expr.replaced(test, outcome))
    named = {known.var: known.value} if isinstance(known, Let) and isinstance(known.value, Const) else {}
    folded = substitute((*body[:at], known, *body[at + 1 :]), named)
    return backward_slice(folded, lambda stmt: isinstance(stmt, Store))


def _obstacle(reduce: Reduce, use: _Guarded, body: Block, context: Context) -> str | None:
    taint = Taint(body, [context.kernel.thread], lambda buffer: False)
    if taint.in_value(use.test) or any(map(taint.in_operands, walk(use.feeds))):
        return "the test differs from thread to thread"
    own = {reduce, *use.feeds, use.user}
    for part in (reduce.dst.buffer, *sorted(written(use.feeds), key=lambda buffer: buffer.name)):
        if _may_be_read(part, body, own):
            return f"`{part.name}` is also read where no test guards it"
    return None


def _may_be_read(part: Buffer, block: Block, own: set[Stmt]) -> bool:
    """Whether a statement that is not among `own` can read what those have left in `part`."""
    is_fresh = False
    for stmt in block:
        is_fresh &= own.isdisjoint(walk([stmt]))
        if is_fresh or stmt in own:
            continue
        if isinstance(stmt, Parallel) and stmt.shape == part.extents:
            sets = (n for n, s in enumerate(stmt.body) if isinstance(s, Store) and s.place == part[stmt.vars])
            first = next(sets, None)
            is_fresh, is_read = first is not None, part in read(stmt.body if first is None else stmt.body[: first + 1])
        else:
            is_fresh = isinstance(stmt, Reduce) and stmt.dst.buffer is part
            is_read = part in read([stmt.map_blocks(lambda _: ())])
            is_read |= any(_may_be_read(part, inner, own) for inner in stmt.blocks)
        if is_read:
            return True
    return False


def _behind_a_vote(reduce: Reduce, use: _Guarded, masks: list[int], context: Context) -> list[Stmt]:
    user, loc, result = use.user, reduce.loc, context.registers_of(reduce.dst.buffer)
    passes = Buffer.new("passes", user.shape, int32, "fragment", loc)
    context.fragments[passes] = context.fragments[reduce.dst.buffer]
    flags, is_needed = context.registers_of(passes), Var("is_needed", int32)
    any_passes = functools.reduce(functools.partial(op, "or"), (op("ne", flags[r,], 0) for r in range(flags.size)))
    join = [step for r in range(result.size) for step in butterfly(result[r,], masks, reduce)]
    steps = (
        replace(user, body=(*use.lets, store(passes[user.vars], use.test, loc))),
        Collective("any", (const(-1, uint32), any_passes), is_needed, loc=loc),
        If(eq(is_needed, 0), (replace(user, body=use.without),), (*join, *use.feeds, user), loc=loc),
    )
    return list(transform(steps, lambda stmt: [replace(stmt)]))  # a statement may stand in one place only
