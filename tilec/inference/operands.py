"""The layouts that are given, not inferred: by the user, by accesses outside parallel loops, and by GEMMs."""

from __future__ import annotations

from dataclasses import replace

from tilec.errors import ProgramError
from tilec.hardware.mma import COLUMN, ROW
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.explicit import ATOMS, atom_fragments
from tilec.ir.expr import TRUE
from tilec.ir.stmt import TILE_OPS, Block, Gemm, Stmt, copy, replace_statements
from tilec.ir.tmem import TmemGemm, TmemMove
from tilec.layout.fragment import FragmentLayout
from tilec.layout.shared import CHUNK
from tilec.selection.gemms import atom_of
from tilec.selection.tcgen05 import fragment_layouts

# A fragment that single threads only read is replicated up to this size; a larger one is mirrored in shared memory.
LARGEST_REPLICA = 32
PRESCRIBED = "this GEMM's instruction prescribes it"


def fix_given_layouts(body: Block, context: Context) -> Block:
    homes, exposed = {}, atom_fragments(body)
    for stmt, parents, threads in context.walk(body):
        in_tile_op = isinstance(stmt, (*TILE_OPS, *ATOMS, TmemMove)) or any(
            isinstance(parent, TILE_OPS) for parent in parents
        )
        for access in (access for access in stmt.accesses() if access.buffer.scope == "fragment"):
            fragment = access.buffer
            if in_tile_op:
                homes[fragment] = threads
            elif fragment in exposed and access.mode != "read":
                raise ProgramError(
                    f"an atom uses `{fragment.name}`, so only tile operations may write it", stmt.loc, "Use T.Parallel."
                )
            elif access.mode != "read" or (fragment.size <= LARGEST_REPLICA and fragment not in exposed):
                context.fragments[fragment] = FragmentLayout.replicated(fragment.extents, context.kernel.threads)
                context.note_layout(fragment, stmt.loc, "this line uses it outside a parallel loop, so all hold all")

    for fragment, (layout, loc) in context.kernel.layouts.items():
        if isinstance(layout, FragmentLayout) and fragment in homes:
            problem = f"the layout of `{fragment.name}`, for {layout.threads} threads, does not fit {homes[fragment]}"
            if (fitted := layout.over(homes[fragment].size)) and fragment not in context.fragments:
                context.fragments[fragment] = fitted
                context.note_layout(fragment, loc, "the program gives this layout")
            elif fragment in exposed:
                raise ProgramError(problem, loc, "Give the emitter as many warps as run its atoms.")
            else:
                context.remarks.slow("layout", loc, problem)

    gemms = [(stmt, threads.size) for stmt, _, threads in context.walk(body) if isinstance(stmt, Gemm)]
    everyone = [gemm for gemm, _ in gemms]
    paired = {gemm: _with_pairs(gemm, everyone, context) for gemm in everyone}
    return replace_statements(body, {g: _with_operand_layouts(paired[g], threads, context) for g, threads in gemms})


def _with_pairs(gemm: Gemm, gemms: list[Gemm], context: Context) -> Gemm:
    """Pairs the accumulator's rows or columns, if that lets ldmatrix transpose an operand in every GEMM into it."""
    acc = gemm.c.buffer
    assert gemm.plan is not None
    if acc in context.fragments or any(acc in (other.a.buffer, other.b.buffer) for other in gemms):
        return gemm
    own = [other for other in gemms if other.c.buffer is acc]
    # Other accumulators would meet paired rows in the vectors that they share, such as attention's maxima.
    rows = len(own) == len(gemms) and all(_gains_by_paired_rows(other, context) for other in own)
    columns = all(_has_bytes_to_transpose(other, COLUMN, context) for other in own)
    return replace(gemm, plan=replace(gemm.plan, paired=(rows, columns))) if rows or columns else gemm


def _gains_by_paired_rows(gemm: Gemm, context: Context) -> bool:
    """A wgmma's left operand in registers may have its rows in any order, and a [K, M] one is loaded along them."""
    left = gemm.a.buffer
    if gemm.queue and left.scope == "fragment" and not (gemm.by_hand or gemm.metadata):
        return gemm.transpose_a and left.dtype.bits != 16 and left not in context.fragments
    return _has_bytes_to_transpose(gemm, ROW, context)


def _has_bytes_to_transpose(gemm: Gemm, side: int, context: Context) -> bool:
    """Whether mma.sync takes an 8-bit operand whose rows, not K, are contiguous, in whole and aligned matrices."""
    region, is_k_major = (gemm.a, not gemm.transpose_a) if side == ROW else (gemm.b, gemm.transpose_b)
    tile, plan = region.buffer, gemm.plan
    if plan is None or plan.emitter != "mma" or is_k_major or tile.scope != "shared" or tile.dtype.bytes != 1:
        return False
    atom, warps = atom_of(gemm, context), (plan.warps_m, plan.warps_n)[side]
    is_whole = gemm.mnk[side] % (CHUNK * warps) == 0 and gemm.mnk[2] % atom.k == 0
    is_aligned = context.multiple(region.start[-1]) % CHUNK == 0 and context.row_run(tile) == CHUNK
    return tile.dtype in atom.inputs and gemm.sparsity == 1 and is_whole and is_aligned


def _with_operand_layouts(gemm: Gemm, threads: int, context: Context) -> list[Stmt]:
    """An operand that is a slice, or has another layout already, is copied to one that fits."""
    assert gemm.plan is not None
    if isinstance(gemm, TmemGemm):
        return [gemm]
    atom, (m, n, k), warps = atom_of(gemm, context), gemm.mnk, (gemm.plan.warps_m, gemm.plan.warps_n)
    before: list[Stmt] = []
    after: list[Stmt] = []

    def fitted(region: Region, layout: FragmentLayout, is_result: bool = False) -> Region:
        fragment = region.buffer
        if fragment.scope != "fragment":
            return region
        if region.is_whole and len(region.extents) == 2 and context.fragments.setdefault(fragment, layout) == layout:
            context.note_layout(fragment, gemm.loc, PRESCRIBED)
            return region
        if gemm.by_hand:
            raise ProgramError(
                f"T.wgmma_gemm needs all of `{fragment.name}` in the instruction's layout, since it waits for no copy",
                gemm.loc,
                "Give it a fragment of its own, with no annotation; or use T.gemm.",
            )
        tile = Buffer.new(f"{fragment.name}_operand", layout.shape, fragment.dtype, "fragment", gemm.loc)
        context.fragments[tile] = layout
        context.note_layout(tile, gemm.loc, PRESCRIBED)
        if not (is_result and gemm.clear == TRUE):
            before.append(copy(region, tile.whole(), gemm.loc))
        if is_result:
            after.append(copy(tile.whole(), region, gemm.loc))
        return tile.whole()

    a = atom.operand_a(m, k // gemm.sparsity, *warps, gemm.plan.paired[ROW])
    b = atom.operand_b(n, k, *warps)
    c = atom.accumulator(m, n, *warps, gemm.plan.paired)
    if gemm.plan.emitter == "tcgen05":
        c, stored = fragment_layouts(gemm, threads)
        a = stored or a
    gemm = replace(
        gemm,
        c=fitted(gemm.c, c.transposed() if gemm.transpose_c else c, is_result=True),
        a=fitted(gemm.a, a.transposed() if gemm.transpose_a else a),
        b=fitted(gemm.b, b if gemm.transpose_b else b.transposed()),
        metadata=gemm.metadata and fitted(gemm.metadata, atom.metadata(m, k, *warps)),
    )
    return [*before, gemm, *after]
