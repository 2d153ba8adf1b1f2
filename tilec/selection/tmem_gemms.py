"""Chooses the instructions of the GEMMs into a program's own tensor memory, and the layouts of their tiles."""

from __future__ import annotations

from dataclasses import replace

from tilec.dtypes import int32, uint64
from tilec.errors import ProgramError
from tilec.hardware import tcgen05
from tilec.hardware.targets import TARGETS
from tilec.hardware.tcgen05 import SCALE_COLUMNS, Form
from tilec.hardware.tmem import COLUMN_ALIGNMENT
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.program import Mbarriers
from tilec.ir.stmt import Block, GemmPlan, Stmt, replace_statements, walk
from tilec.ir.tmem import ScaleCopy, Tcgen05Atom, TmemGemm
from tilec.layout.shared import SharedLayout
from tilec.layout.tmem import CELL, LANES, QUARTER, TmemLayout
from tilec.selection.panels import shared_operands, usable_panels
from tilec.selection.tcgen05 import ROW_STEP, wide_chunk_layout
from tilec.selection.tmem_places import first_lane, layout_of

_FIRST_LANES = (0, QUARTER // 2)  # an atom of 64 rows may take either half of each warp's lanes
_PRESCRIBED = "this GEMM's instruction prescribes it"


def select_tmem_gemms(body: Block, context: Context) -> Block:
    """The GEMMs with the lowest atoms choose first, since the others can use such atoms too."""
    gemms = sorted((stmt for stmt in walk(body) if isinstance(stmt, TmemGemm)), key=lambda gemm: _forms(gemm)[0].rows)
    body = replace_statements(body, {gemm: [_planned(gemm, context)] for gemm in gemms})
    for stmt in walk(body):
        _check_issued(stmt, context)
    return body


def _forms(gemm: TmemGemm) -> list[Form]:
    (m, n, k), blocks = gemm.mnk, gemm.blocks_in_group
    a, b, c = (operand.buffer.dtype.storage for operand in (gemm.a, gemm.b, gemm.c))
    majors = gemm.transpose_a, not gemm.transpose_b
    wanted = Form(a, b, c, m * blocks, n, *majors, gemm.a.buffer.scope == "tmem", blocks, scaling=gemm.scaling)
    if k % wanted.k:
        raise ProgramError(f"tcgen05 takes K in steps of {wanted.k} elements of {a}, and this GEMM has {k}", gemm.loc)
    if forms := list(tcgen05.forms_dividing(wanted)):
        return forms
    is_tall = gemm.scaling or (blocks > 1 and wanted.a_in_tmem)
    step = replace(wanted, m=blocks * (LANES if m % LANES == 0 else LANES // 2)).n_step
    raise ProgramError(
        f"no tcgen05 instruction divides this GEMM's {m} x {n}",
        gemm.loc,
        f"Make M a multiple of {LANES if is_tall else LANES // 2} in each block, and N a multiple of {step}"
        + (f", up to {tcgen05.MOST_COLUMNS}." if blocks > 1 or gemm.scaling else "."),
    )


def _planned(gemm: TmemGemm, context: Context) -> TmemGemm:
    forms = _forms(gemm)
    require_kind(forms[0], gemm, context)
    _widen_chunks(gemm, context)
    form = next((form for form in forms if not _obstacle(gemm, form, context)), None)
    if form is None:
        problem, way_out = _obstacle(gemm, forms[0], context) or ("", "")
        raise ProgramError(problem, gemm.loc, way_out)
    for tile, layout in _new_layouts(gemm, form, context).items():
        context.tmem[tile] = layout
        context.note_layout(tile, gemm.loc, _PRESCRIBED)
    context.panels.update(usable_panels(gemm, form.rows, form.n // form.blocks, context))
    context.remarks.applied("gemm", gemm.loc, f"{form}, into `{gemm.c.buffer.name}`")
    gemm = replace(gemm, plan=GemmPlan("tcgen05"), form=form)
    return _with_own_barrier(gemm, context) if gemm.waits else gemm


def require_kind(form: Form, stmt: Stmt, context: Context) -> None:
    if not context.target.has(form.kind.needs):
        others = ", ".join(name for name, target in TARGETS.items() if target.has(form.kind.needs))
        way_out = f"Build for {others}; or use T.gemm into a fragment, which suits every target."
        raise ProgramError(f"tcgen05 on {context.target} does not take {form.a}", stmt.loc, way_out)


def _widen_chunks(gemm: TmemGemm, context: Context) -> None:
    """Only one layout lets tcgen05 transpose 32-bit elements."""
    for region, k_major in shared_operands(gemm):
        tile = region.buffer
        if k_major or tile.dtype.bits != 32:
            continue
        if isinstance(layout := wide_chunk_layout(tile, context), str):
            raise ProgramError(f"K is not the last dimension of the 32-bit `{tile.name}`, so {layout}", gemm.loc)
        context.tiles[tile] = layout
        context.note_layout(tile, gemm.loc, _PRESCRIBED)


def _new_layouts(gemm: TmemGemm, form: Form, context: Context) -> dict[Buffer, TmemLayout]:
    """For the GEMM's tiles that have none yet. One that is used through a view only gets the atoms' height."""
    layouts = {}
    for operand, lay_out in ((gemm.a.buffer, form.operand_layout), (gemm.c.buffer, form.sum_layout)):
        tile = operand.root
        if tile.scope == "tmem" and tile not in context.tmem:
            layout = lay_out(tile.extents)
            is_direct = operand.dtype.bits == tile.dtype.bits and tile.extents[-1] % (layout.folded or 1) == 0
            layouts[tile] = layout if is_direct else TmemLayout(tile.extents, tile.dtype.bytes, form.rows)
    return layouts


def _obstacle(gemm: TmemGemm, form: Form, context: Context) -> tuple[str, str] | None:
    """What keeps instructions of this form from the GEMM's tiles, and the way out."""
    trial = replace(context, tmem=context.tmem | _new_layouts(gemm, form, context), journal=None)
    if obstacle := _tmem_obstacle(form, gemm.a if form.a_in_tmem else None, gemm.c, trial):
        return obstacle
    for region, _ in shared_operands(gemm):
        if context.multiple(region.start[-2]) % ROW_STEP:
            return f"`{region!r}` is not known to start at a multiple of {ROW_STEP} rows", "A descriptor needs that."
    for tile, panels in usable_panels(gemm, form.rows, form.n // form.blocks, context).items():
        if not panels:
            return (
                f"no matrix descriptor can address this part of `{tile.name}` in its layout",
                f"Give it rows in multiples of {ROW_STEP} and of 16 bytes, start slices where an instruction would, "
                "and leave its layout to the compiler or to make_tcgen05mma_swizzled_layout.",
            )
    return None


def _tmem_obstacle(form: Form, a: Region | None, c: Region, context: Context) -> tuple[str, str] | None:
    operands = [(c, form.sum_layout((form.rows, form.n)))]
    operands += [] if a is None else [(a, form.operand_layout((form.rows, form.k)))]
    lanes = [first_lane(region, layout_of(region.buffer, context), atom, COLUMN_ALIGNMENT) for region, atom in operands]
    for (region, atom), lane in zip(operands, lanes, strict=True):
        if lane not in _FIRST_LANES or lane != lanes[0]:
            return (
                f"{form} cannot reach `{region!r}`, whose tile has {layout_of(region.buffer, context)}",
                f"It needs {atom}, from a column that is known to be a multiple of {COLUMN_ALIGNMENT} cells. "
                "Slice at whole atoms, use the tile in one role, and leave its layout to the compiler.",
            )
    return None


def _check_issued(stmt: Stmt, context: Context) -> None:
    if isinstance(stmt, Tcgen05Atom):
        require_kind(stmt.form, stmt, context)
        if obstacle := _tmem_obstacle(stmt.form, stmt.a if isinstance(stmt.a, Region) else None, stmt.c, context):
            raise ProgramError(obstacle[0], stmt.loc, obstacle[1])
    if isinstance(stmt, ScaleCopy):
        layout = context.tiles[stmt.src.buffer.root]
        if (layout.table.ravel() != range(layout.table.size)).any():
            problem = f"scales are copied from a row-major tile, and `{stmt.src.buffer.name}` has {layout}"
            raise ProgramError(problem, stmt.loc, "Leave out its annotation.")
    for region in stmt.scales if isinstance(stmt, TmemGemm) else [stmt.dst] if isinstance(stmt, ScaleCopy) else []:
        columns = region.extents[-1]
        if (
            first_lane(region, layout_of(region.buffer, context), TmemLayout((LANES, columns), CELL), SCALE_COLUMNS)
            != 0
        ):
            problem = f"scales need a lane for each row and a first column that is a multiple of {SCALE_COLUMNS}"
            raise ProgramError(f"{problem}, unlike `{region!r}`", stmt.loc)


def _with_own_barrier(gemm: TmemGemm, context: Context) -> TmemGemm:
    name, kernel = gemm.c.buffer.name, context.kernel
    done, phase = Buffer.new(f"{name}_done", (1,), uint64, "shared", gemm.loc), f"{name}_phase"
    context.kernel = replace(kernel, mbarriers={**kernel.mbarriers, done: Mbarriers((1,), gemm.loc)})
    context.tiles[done] = SharedLayout(done.extents, uint64.bytes, aligned_to=uint64.bytes)
    context.counters.append(Buffer.new(phase, (), int32, "local", gemm.loc)[()])
    return replace(gemm, done=done[0,], phase=context.counters[-1])
