"""The tcgen05 emitter: one thread issues the instructions, and a later commit says when they are over.

Assembled and simulated, not yet run on hardware.
"""

from __future__ import annotations

import functools

from tilec import dtypes as t
from tilec.backends import library
from tilec.backends.calls import Helper, helper, run
from tilec.backends.descriptors import bind_descriptor
from tilec.backends.state import Site, unrolled
from tilec.backends.tcgen05.memory import FENCE_AFTER, address_of
from tilec.errors import Loc
from tilec.hardware.tcgen05 import Form
from tilec.ir.expr import Expr, const, lt, negate, op
from tilec.ir.stmt import Block, Gemm, Stmt, guarded
from tilec.selection.tcgen05 import form_of

_COMMIT = helper(
    """
    // Arrives once, when all of this thread's earlier MMAs are over.
    DEVICE void tcgen05_commit(void* barrier) {
      asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                   :: "r"(shared_address(barrier)) : "memory");
    }
    """,
    library.SHARED_ADDRESS,
)
_COMMIT_TO_BLOCKS = helper(
    """
    DEVICE void tcgen05_commit_to_blocks(void* barrier, unsigned short blocks) {
      asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
                   :: "r"(shared_address(barrier)), "h"(blocks) : "memory");
    }
    """,
    library.SHARED_ADDRESS,
)


def emit(gemm: Gemm, site: Site) -> Block:
    """Run by one whole warp."""
    context, loc, (m, n, k) = site.context, gemm.loc, gemm.mnk
    form = form_of(gemm)
    assert form is not None
    setup, b_at = bind_descriptor(gemm.b, gemm.transpose_b, 0, context, loc, "tcgen05")
    if not form.a_in_tmem:
        a_setup, a_at = bind_descriptor(gemm.a, not gemm.transpose_a, 0, context, loc, "tcgen05")
        setup = a_setup + setup

    def multiply(step: Expr, i: Expr, j: Expr) -> Block:
        row, column, depth = i * form.m, j * form.n, step * form.k
        a = address_of(gemm.a.at((row, depth)), context) if form.a_in_tmem else a_at(row, depth)
        accumulates = op("or", negate(gemm.clear), lt(0, step))
        operands = address_of(gemm.c.at((row, column)), context), a, b_at(column, depth)
        return (run(instruction(form)(*operands, const(form.descriptor, t.uint32), accumulates), loc),)

    def one_step(step: Expr) -> Block:
        def one_row(i: Expr) -> Block:
            return unrolled("n", n // form.n, lambda j: multiply(step, i, j), loc)

        return unrolled("m", m // form.m, one_row, loc)

    return run(FENCE_AFTER(), loc), *setup, *by_one_lane(unrolled("k", k // form.k, one_step, loc), loc)


def by_one_lane(block: Block, loc: Loc) -> Block:
    """It is the same lane each time, so its commits cover its MMAs."""
    return guarded(library.ELECT(dtype=t.bool_), block, loc)


def commit(barrier: Expr, blocks: int, loc: Loc) -> Stmt:
    return run(_COMMIT(barrier) if blocks == 1 else _COMMIT_TO_BLOCKS(barrier, (1 << blocks) - 1), loc)


def instruction(form: Form) -> Helper:
    return _instruction(form.kind.name, form.a_in_tmem, form.blocks)


@functools.cache
def _instruction(kind: str, a_in_tmem: bool, blocks: int) -> Helper:
    sides, a_type, a_operand, a_letter = (
        ("ts", "int", "[%1]", "r") if a_in_tmem else ("ss", "unsigned long long", "%1", "l")
    )
    name = f"tcgen05mma_{sides}_{kind}" + "_pair" * (blocks > 1)
    return helper(f"""
        DEVICE void {name}(int sum, {a_type} a, unsigned long long b, unsigned form, bool accumulates) {{
          asm volatile("{{ .reg .pred p; setp.ne.b32 p, %4, 0; "
                       "tcgen05.mma.cta_group::{blocks}.kind::{kind} [%0], {a_operand}, %2, %3, p; }}"
                       :: "r"(sum), "{a_letter}"(a), "l"(b), "r"(form), "r"((int)accumulates) : "memory");
        }}""")
