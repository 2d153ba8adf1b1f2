"""Lowers a copy between fragments of different layouts to shuffles."""

from __future__ import annotations

import numpy as np

from tilec.backends.calls import Helper
from tilec.backends.state import Site
from tilec.dtypes import int32, uint32
from tilec.hardware.targets import WARP
from tilec.inference.conversions import exchange_of
from tilec.inference.shuffles import KEEP, TAKE, Pick, Shuffle
from tilec.inference.uses import table_lookup
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Var, as_expr, const, eq, select
from tilec.ir.stmt import Block, Collective, Parallel, Stmt, Store

BYTE_PERM = Helper("__byte_perm")


def as_words(registers: Buffer, per_word: int) -> Buffer:
    """A view of a thread's registers in which `per_word` elements are one."""
    if per_word == 1:
        return registers
    return Buffer(registers.name, (as_expr(registers.size // per_word),), uint32, "local", base=registers.root)


def lower_as_shuffles(loop: Parallel, site: Site) -> Block | None:
    if (found := exchange_of(loop, site.threads, site.context)) is None:
        return None
    src, dst, exchange = found
    source, target = (as_words(site.context.registers_of(fragment), exchange.per_word) for fragment in (src, dst))

    def by_lane(table: tuple[int, ...]) -> Expr:
        return table_lookup(np.array(table), site.lane)

    def picked(so_far: Expr | None, pick: Pick) -> Expr:
        result = fetched[pick.shuffle]
        if set(pick.selectors) == {TAKE}:
            return result
        if so_far is not None and set(pick.selectors) == {KEEP, TAKE}:
            return select(eq(by_lane(tuple(int(x == TAKE) for x in pick.selectors)), 1), result, so_far)
        return BYTE_PERM(result if so_far is None else so_far, result, by_lane(pick.selectors), dtype=uint32)

    fetched: dict[Shuffle, Expr] = {}
    steps: list[Stmt] = []
    for word, picks in enumerate(exchange.words):
        value = None
        for pick in picks:
            if pick.shuffle not in fetched:
                fetched[pick.shuffle] = moved = Var("moved", source.dtype)
                own = source[pick.shuffle.word,]
                operands = const(-1, uint32), own, by_lane(pick.shuffle.lanes), const(WARP, int32)
                steps.append(Collective("shfl_idx", operands, moved, loc=loop.loc))
            value = picked(value, pick)
        assert value is not None
        steps.append(Store(target[word,], value, loc=loop.loc))
    return tuple(steps)
