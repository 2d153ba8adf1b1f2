"""Recognises the parallel loops that only copy, however they were written."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tilec.ir.expr import TRUE, Const, Expr, Load, is_op, negate, select
from tilec.ir.stmt import Atomic, Block, If, Let, Parallel, Stmt, Store

LARGEST_INLINED = 1000  # nodes


@dataclass(frozen=True, slots=True)
class Move:
    """What each iteration of a copy does: `dst` gets `src`, or zero bits where `condition` fails."""

    dst: Load
    src: Load
    condition: Expr


def only_store(body: Block) -> Store | None:
    """A body as the one unconditional store that it amounts to."""
    *bindings, last = body or (None,)
    if not all(isinstance(stmt, Let) for stmt in bindings):
        return None
    if isinstance(last, If):
        then, otherwise = only_store(last.then), only_store(last.otherwise)
        if then and otherwise and then.place == otherwise.place:
            last = Store(then.place, select(last.condition, then.value, otherwise.value), loc=last.loc)
    if not isinstance(last, Store):
        return None
    for binding in reversed(bindings):
        assert isinstance(binding, Let)
        last = last.map_operands(partial(Expr.substitute, values={binding.var: binding.value}))
        if last.value.size > LARGEST_INLINED:
            return None
    return last


def is_plain(atomic: Atomic) -> bool:
    """Whether nothing can tell when it takes effect."""
    return atomic.result is None and not (atomic.acquires or atomic.releases)


def only_sum(body: Block) -> Store | None:
    """For a body that amounts to one plain atomic sum, the store of what it adds."""
    *bindings, last = body or (None,)
    if not isinstance(last, Atomic) or last.kind != "add" or not is_plain(last):
        return None
    return only_store((*body[: len(bindings)], Store(last.place, last.value, loc=last.loc)))


def inlined(expr: Expr, bindings: Sequence[Stmt]) -> Expr:
    """With the value of each of these `Let`s in place of its name, as far as that stays small."""
    for binding in reversed(bindings):
        if isinstance(binding, Let) and expr.size <= LARGEST_INLINED:
            expr = expr.substitute({binding.var: binding.value})
    return expr


def move_of(body: Block) -> Move | None:
    stmt = only_store(body)
    if stmt is None:
        return None
    value: Expr = stmt.value
    condition: Expr = TRUE
    if is_op(value, "select"):
        test, if_true, if_false = value.args
        if not (is_zero_bits(if_true) or is_zero_bits(if_false)):
            return None
        value, condition = (if_true, test) if is_zero_bits(if_false) else (if_false, negate(test))
    return Move(stmt.place, value, condition) if isinstance(value, Load) else None


def is_zero_bits(value: Expr) -> bool:
    return isinstance(value, Const) and value.value == 0 and math.copysign(1, value.value) > 0


def tile_load(stmt: Stmt) -> Move | None:
    """The move of a loop that copies from global to shared memory."""
    move = move_of(stmt.body) if isinstance(stmt, Parallel) else None
    return move if move and (move.src.buffer.scope, move.dst.buffer.scope) == ("global", "shared") else None
