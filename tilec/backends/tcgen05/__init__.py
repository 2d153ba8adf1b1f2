"""The tcgen05 emitter: one thread issues the instructions, and a later commit says when they are over.

Assembled and simulated, not yet run on hardware.
"""

from __future__ import annotations

from tilec import dtypes as t
from tilec.backends import library
from tilec.backends.calls import run
from tilec.backends.state import Site
from tilec.backends.tcgen05 import by_hand, instructions
from tilec.backends.tcgen05.memory import FENCE_AFTER
from tilec.backends.tcgen05.products import products
from tilec.errors import Loc
from tilec.hardware.tcgen05 import PAIR
from tilec.ir.expr import Expr
from tilec.ir.scheduled import Channel
from tilec.ir.stmt import Block, Gemm, Stmt, guarded
from tilec.ir.tmem import TmemGemm
from tilec.selection.tcgen05 import form_of


def emit(gemm: Gemm, site: Site) -> Block:
    """One whole warp runs a GEMM whose accumulator the compiler has moved to tensor memory."""
    if isinstance(gemm, TmemGemm):
        return by_hand.lower_gemm(gemm, site)
    form = form_of(gemm)
    assert form is not None
    setup, issue = products(gemm, form, site.context, site.part)
    return run(FENCE_AFTER(), gemm.loc), *setup, *by_one_lane(issue, gemm.loc)


def by_one_lane(block: Block, loc: Loc) -> Block:
    """It is the same lane each time, so its commits cover its MMAs."""
    return guarded(library.ELECT(dtype=t.bool_), block, loc)


def commit(barrier: Expr, channel: Channel, loc: Loc) -> Stmt:
    """It arrives in every block that shares the channel."""
    group, blocks = (PAIR, PAIR) if channel.is_paired else (1, channel.blocks)
    return run(instructions.commit(group, blocks > 1)(barrier, *([(1 << blocks) - 1] if blocks > 1 else [])), loc)
