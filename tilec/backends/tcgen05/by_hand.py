"""Lowers the tcgen05 instructions that a program issues itself. One thread of the first warp issues for all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tilec import dtypes as t
from tilec.backends import clusters, descriptors, library
from tilec.backends.calls import Comment, pointer, run
from tilec.backends.election import elected
from tilec.backends.state import Site, lower_instruction, unrolled
from tilec.backends.tcgen05 import instructions
from tilec.backends.tcgen05.memory import FENCE_AFTER, address_of
from tilec.backends.tcgen05.products import products
from tilec.backends.tcgen05.scales import copy_atom
from tilec.errors import Loc
from tilec.hardware.tcgen05 import PAIR, SCALE_ATOM, SCALE_COLUMNS
from tilec.ir.buffer import Region
from tilec.ir.expr import Expr, Load, all_of, cast, eq, op
from tilec.ir.stmt import Block, Stmt, guarded, store
from tilec.ir.tmem import ScaleCopy, Tcgen05Atom, TmemCommit, TmemGemm, cta_group


def lower_gemm(gemm: TmemGemm, site: Site) -> Block:
    assert gemm.form is not None
    blocks, loc = gemm.blocks_in_group, gemm.loc
    setup, issue = products(gemm, gemm.form, site.context)
    commits = (_commit(barrier, blocks, site, loc) for barrier in (gemm.barrier, gemm.done) if barrier is not None)
    issued = *setup, *_by_one_thread((*issue, *commits), blocks, site, loc)
    if gemm.done is None or gemm.phase is None:
        return issued
    wait = run(library.MBARRIER_WAIT(pointer(gemm.done), gemm.phase), loc)
    return *issued, wait, store(gemm.phase, gemm.phase ^ 1, loc), run(FENCE_AFTER(), loc)


def _by_one_thread(statements: Iterable[Stmt], blocks: int, site: Site, loc: Loc) -> Block:
    """It is the same thread each time, so its commits cover its MMAs."""
    return guarded(all_of([eq(clusters.CLUSTER_RANK() % blocks, 0), elected(site)]), statements, loc)


def _commit(barrier: Load, blocks: int, site: Site, loc: Loc) -> Stmt:
    """`blocks` get an arrival. A kernel of pairs has only multicast commits, of which others' kernels confirm more."""
    if cta_group(site.context.kernel.body) == 1:
        return run(instructions.commit(1, False)(pointer(barrier)), loc)
    mask = op("shl", (1 << blocks) - 1, clusters.CLUSTER_RANK())
    return run(instructions.commit(PAIR, True)(pointer(barrier), mask), loc)


@lower_instruction.register
def _tmem_commit(stmt: TmemCommit, site: Site, _: Any) -> Block:
    blocks = stmt.blocks_in_group
    return _by_one_thread([_commit(stmt.barrier, blocks, site, stmt.loc)], blocks, site, stmt.loc)


@lower_instruction.register
def _scale_copy(stmt: ScaleCopy, site: Site, _: Any) -> Block:
    loc = stmt.loc

    def one(block: Expr) -> Block:
        target = address_of(stmt.dst.at((block * SCALE_COLUMNS,)), site.context)
        return (copy_atom(stmt.src.at(()), block * SCALE_ATOM, target, stmt.blocks_in_group, loc),)

    copies = unrolled("block", stmt.dst.extents[-1] // SCALE_COLUMNS, one, loc)
    return Comment(loc=loc), *_by_one_thread(copies, stmt.blocks_in_group, site, loc)


@lower_instruction.register
def _atom(stmt: Tcgen05Atom, site: Site, _: Any) -> Block:
    context = site.context
    a = address_of(stmt.a.at(()), context) if isinstance(stmt.a, Region) else descriptors.moved(stmt.a, stmt.a_offset)
    operands = address_of(stmt.c.at(()), context), a, descriptors.moved(stmt.b, stmt.b_offset)
    call = instructions.multiply(stmt.form)(*operands, cast(stmt.descriptor, t.uint32), stmt.accumulates)
    return _by_one_thread([run(call, stmt.loc)], stmt.blocks_in_group, site, stmt.loc)
