"""Checks a program's use of tensor memory, and plans its GEMMs and its copies."""

from __future__ import annotations

from dataclasses import replace

from tilec.errors import ProgramError
from tilec.hardware.targets import TARGETS, WARP, Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.explicit import ClusterBarrier, SetDescriptor, TmaCopy
from tilec.ir.stmt import Barrier, Block, Parallel, Stmt, transform, walk, walk_paths
from tilec.ir.tmem import BlackwellGemm, Issued, ReleaseTile, TmemCommit, TmemFence, TmemGemm, cta_group
from tilec.layout.tmem import TmemLayout
from tilec.selection.tmem_gemms import select_tmem_gemms
from tilec.selection.tmem_moves import move_through_fragments
from tilec.selection.tmem_places import layout_of


def select_tensor_memory(body: Block, context: Context) -> Block:
    if (first := next(filter(_needs_tcgen05, walk(body)), None)) is None:
        return body
    if not context.target.has(Feature.TCGEN05):
        others = ", ".join(name for name, target in TARGETS.items() if target.has(Feature.TCGEN05))
        way_out = f"Build for {others}; or use T.gemm into a fragment, which suits every target."
        raise ProgramError(f"{context.target} has no tcgen05 and no tensor memory", first.loc, way_out)
    if context.kernel.threads < WARP:
        raise ProgramError(f"tensor memory is allocated by a whole warp of {WARP} threads", context.kernel.loc)
    _check_uses(body)
    for tile, (layout, loc) in context.kernel.layouts.items():
        if isinstance(layout, TmemLayout):
            context.tmem[tile] = layout
            context.note_layout(tile, loc, "the program gives this layout")
    body = select_tmem_gemms(_with_releases(_for_pairs(body, context), context), context)
    for stmt in walk(body):
        for tile in (access.buffer for access in stmt.accesses() if access.buffer.scope == "tmem"):
            layout_of(tile, context)
    return move_through_fragments(body, context)


def _needs_tcgen05(stmt: Stmt) -> bool:
    if isinstance(stmt, Issued | TmemFence | BlackwellGemm) or (
        isinstance(stmt, SetDescriptor) and stmt.reader != "wgmma"
    ):
        return True
    return any(access.buffer.scope == "tmem" for access in stmt.accesses())


def _check_uses(body: Block) -> None:
    for stmt, parents in walk_paths(body):
        if isinstance(stmt, TmemGemm | Issued | ReleaseTile) or any(isinstance(parent, Parallel) for parent in parents):
            continue
        for tile in (access.buffer for access in stmt.accesses() if access.buffer.scope == "tmem"):
            raise ProgramError(
                f"`{tile.name}` is in tensor memory, which only whole warps can reach, not single threads",
                stmt.loc,
                "Use T.Parallel, or T.copy to or from a fragment or a shared tile.",
            )


def _for_pairs(body: Block, context: Context) -> Block:
    """Where the blocks of a pair multiply together, a load onto a cluster's barrier counts in the even block."""
    if (blocks := cta_group(body)) == 1:
        return body
    paired = next(stmt for stmt in walk(body) if cta_group((stmt.map_blocks(lambda _: ()),)) == blocks)

    def rule(stmt: Stmt) -> Block:
        if isinstance(stmt, TmemGemm | Issued) and not isinstance(stmt, TmemCommit) and stmt.blocks_in_group != blocks:
            raise ProgramError(
                f"this line is for one block and line {paired.loc.line} for a pair, and a kernel cannot have both",
                stmt.loc,
                "Use T.tcgen05_gemm and T.tcgen05_cp_warpx4 with use_2cta=True throughout.",
            )
        if isinstance(stmt, TmaCopy) and stmt.barrier is not None:
            return (replace(stmt, for_pair=context.kernel.mbarriers[stmt.barrier.buffer].for_cluster),)
        return (stmt,)

    return transform(body, rule)


def _with_releases(body: Block, context: Context) -> Block:
    """A tile is freed early only where all threads are sure to come, and they meet there."""
    freed: dict[Buffer, Stmt] = {}
    result: list[Stmt] = []

    def declined(stmt: Stmt) -> Block:
        if not isinstance(stmt, ReleaseTile):
            return (stmt,)
        reason = "this line stands under a branch or a loop, so the tile is freed when the kernel ends"
        context.remarks.declined("storage", stmt.loc, reason)
        return ()

    for stmt in body:
        for user in (inner for inner in walk([stmt]) if freed):
            for tile in (access.buffer.root for access in user.accesses() if access.buffer.root in freed):
                problem = f"`{tile.name}` is used after line {freed[tile].loc.line} has freed it"
                raise ProgramError(problem, user.loc, "Allocate another tile.")
        if isinstance(stmt, ReleaseTile):
            freed[stmt.tile.buffer] = stmt
            result += [Barrier(loc=stmt.loc) if cta_group(body) == 1 else ClusterBarrier("sync", loc=stmt.loc), stmt]
        else:
            result += transform([stmt], declined)
    return tuple(result)
