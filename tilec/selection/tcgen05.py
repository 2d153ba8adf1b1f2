"""Whether a GEMM into a fragment can run as tcgen05.mma, with its accumulator moved to tensor memory."""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.by_hand import forbids_roles
from tilec.analysis.uniformity import divergence
from tilec.dtypes import uint8
from tilec.hardware import tcgen05, tmem
from tilec.hardware.targets import WARPGROUP
from tilec.hardware.tcgen05 import Form
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.scaled import scaling_of
from tilec.ir.stmt import Block, Gemm, GemmPlan, Stmt, copy
from tilec.layout.fragment import FragmentLayout
from tilec.layout.shared import LINE, WIDE_CHUNK, SharedLayout
from tilec.layout.tmem import LANES, TmemLayout
from tilec.selection.panels import shared_operands, usable_panels
from tilec.selection.tcgen05_rows import PARTS, rows_obstacle, wants_split_rows

ROW_STEP = 8  # at which a descriptor may start; finer steps are not documented
_PLAIN, _STACKED = GemmPlan("tcgen05"), GemmPlan("tcgen05", is_stacked=True)


def form_of(gemm: Gemm) -> Form | None:
    """The largest instruction that divides the GEMM."""
    m, n, _ = gemm.mnk
    if (rows := tcgen05.atom_rows(m)) is None:
        return None
    a, b, accumulator = (operand.buffer.dtype for operand in (gemm.a, gemm.b, gemm.c))
    plan, is_shared = gemm.plan or _PLAIN, gemm.a.buffer.scope == "shared"
    majors = gemm.transpose_a and is_shared, not gemm.transpose_b
    form = Form(a, b, accumulator, rows * plan.blocks, n, *majors, not is_shared, plan.blocks)
    if scaling := scaling_of(gemm):
        return next(tcgen05.forms_dividing(replace(form, m=m * form.blocks, scaling=scaling)), None)
    widths = range(tcgen05.MOST_COLUMNS, 0, -form.n_step)
    return next((replace(form, n=width) for width in widths if n % (width * (1 + plan.is_stacked)) == 0), None)


def tmem_layouts(gemm: Gemm) -> tuple[TmemLayout, TmemLayout]:
    """Of the accumulator, and of a left operand that comes from registers."""
    (m, n, k), rows = gemm.mnk, tcgen05.atom_rows(gemm.mnk[0])
    assert rows is not None
    plan, sums = gemm.plan or _PLAIN, tcgen05.accumulator_layout((m, n), gemm.c.buffer.dtype, rows)
    operand = TmemLayout((m, k), gemm.a.buffer.dtype.bytes, rows, parts=plan.parts)
    return replace(sums, stacked=plan.is_stacked, parts=plan.parts), operand


def transfers(gemm: Gemm, threads: int) -> tuple[tmem.Transfer | None, tmem.Transfer | None]:
    sums, operand = tmem_layouts(gemm)
    from_registers = gemm.a.buffer.scope == "fragment"
    return tmem.whole_transfer(sums, threads, True), tmem.whole_transfer(
        operand, threads, False
    ) if from_registers else None


def fragment_layouts(gemm: Gemm, threads: int) -> tuple[FragmentLayout, FragmentLayout | None]:
    sums, operand = transfers(gemm, threads)
    assert sums is not None
    return sums.layout, operand.layout if operand else None


class Tcgen05Selector:
    """Hands out the columns of tensor memory to a kernel's GEMMs, first come first served.

    Where they run out, it stacks a sum of 64 rows, or else counts on the schedule to share them.
    """

    def __init__(self, body: Block, context: Context) -> None:
        self._context, self._by_hand = context, forbids_roles(body, context)
        self._divergence = divergence(body, context.kernel.thread)
        self._columns: dict[tuple[Buffer, bool], int] = {}  # by the fragment, and whether it is an operand
        self._first: dict[Buffer, Gemm] = {}  # into each accumulator
        may_split = context.options.split_rows is not False and not rows_obstacle(body, context)
        self._plain = replace(_PLAIN, parts=PARTS) if may_split and wants_split_rows(body, context) else _PLAIN

    def select(self, gemm: Gemm, original: Gemm, threads: Threads) -> list[Stmt] | None:
        """The GEMM with its plan, if it can have one. `original` is the program's statement that it stands for."""
        remarks, (before, chosen) = self._context.remarks, self._stacked(gemm, original, threads)
        if (reason := self.obstacle(chosen, original, threads)) is None:
            return [*before, chosen]
        has_kind = tcgen05.kind_for(gemm.a.buffer.dtype, gemm.b.buffer.dtype) is not None
        is_avoidable = self._context.options.tcgen05 and gemm.mnk[0] >= min(tcgen05.ROWS) and has_kind
        (remarks.slow if is_avoidable else remarks.declined)("tcgen05", gemm.loc, f"{reason}, so mma.sync runs")
        return None

    def obstacle(self, gemm: Gemm, original: Gemm, threads: Threads) -> str | None:
        """As `refusal`; but if there is none, the GEMM gets its columns and its tiles' swizzles."""
        if reason := self.refusal(gemm, original, threads):
            return reason
        context, form = self._context, form_of(gemm)
        assert form is not None
        self._columns.update(_columns(gemm))
        self._first.setdefault(gemm.c.buffer, gemm)
        context.panels.update(usable_panels(gemm, form.m, form.n, context))
        where = f"`{gemm.c.buffer.name}`" + (f" and `{gemm.a.buffer.name}`" if form.a_in_tmem else "")
        context.remarks.applied("gemm", gemm.loc, f"{form}, with {where} in tensor memory")
        return None

    def _stacked(self, gemm: Gemm, original: Gemm, threads: Threads) -> tuple[list[Stmt], Gemm]:
        """An instruction of 64 rows uses half of the lanes, so the sum's second half can take the others.

        A left operand in tensor memory would have to lie in both halves, so it goes through shared memory.
        """
        plain, a, sums = replace(gemm, plan=self._plain), gemm.a.buffer, gemm.c.buffer
        if tcgen05.atom_rows(gemm.mnk[0]) != min(tcgen05.ROWS) or type(gemm) is not Gemm:
            return [], plain
        stacked, before = replace(gemm, plan=_STACKED), list[Stmt]()
        if a.scope == "fragment":
            tile = Buffer.new(f"{a.name}_shared", gemm.a.extents[-2:], a.dtype, "shared", gemm.loc).whole()
            stacked, before = replace(stacked, a=tile), [copy(gemm.a, tile, gemm.loc)]
        if sums in self._first:
            is_taken = self._first[sums].plan == _STACKED
        elif self._context.options.stack_halves or sum((self._columns | _columns(plain)).values()) > tmem.COLUMNS:
            benefit = f"the halves of `{sums.name}` lie in the same columns of tensor memory, in different lanes"
            is_taken = self._context.decide("stack_halves", gemm.loc, benefit, self.refusal(stacked, original, threads))
        else:
            is_taken = False
        return (before, stacked) if is_taken else ([], plain)

    def refusal(self, gemm: Gemm, original: Gemm, threads: Threads) -> str | None:
        """Why the GEMM cannot be tcgen05's, beside those that already are."""
        context = self._context
        if not context.options.tcgen05:
            return "tcgen05 is switched off"
        if self._by_hand:
            return f"{self._by_hand}, and only T.alloc_tmem uses tensor memory in such a kernel"
        if threads != context.block or not threads.are_whole(WARPGROUP) or self._divergence.controls(original):
            return f"it is not run by a whole block of whole warpgroups of {WARPGROUP}"
        if gemm.b.buffer.scope != "shared":
            return f"`{gemm.b.buffer.name}` is a fragment, and tcgen05 reads B from shared memory"
        if uint8 in (gemm.a.buffer.dtype, gemm.b.buffer.dtype) and not scaling_of(gemm):
            return "no other compiler's kernel confirms tcgen05's code for uint8"
        if obstacle := instruction_obstacle(gemm, context):
            return obstacle
        form, (m, n, k) = form_of(gemm), gemm.mnk
        assert form is not None
        if _chain(self._first.get(gemm.c.buffer, gemm)) != _chain(gemm):
            return f"another kind of instruction adds to `{gemm.c.buffer.name}`, and the two would keep no order"
        if self._plain.parts > 1 and m != PARTS * LANES:
            return f"the other GEMMs have {PARTS * LANES} rows, half for each warpgroup"
        sums, operand = transfers(gemm, threads.size)
        if sums is None or (form.a_in_tmem and operand is None):
            return f"{threads.size // WARPGROUP} warpgroups cannot divide {m} x {n if sums is None else k} evenly"
        others = self._columns if context.options.share_columns is False else {}
        if (total := sum((others | _columns(gemm)).values())) > tmem.COLUMNS:
            return f"the kernel would need {total} columns of tensor memory, which has {tmem.COLUMNS}"
        return None


def _columns(gemm: Gemm) -> dict[tuple[Buffer, bool], int]:
    layouts = zip(((gemm.c.buffer, False), (gemm.a.buffer, True)), tmem_layouts(gemm), strict=True)
    return {key: tmem.aligned(layout.columns) * layout.parts for key, layout in layouts if key[0].scope == "fragment"}


def _chain(gemm: Gemm) -> tuple[str, int, bool]:
    """What the MMAs into one accumulator must have in common to follow each other without a wait."""
    form = form_of(gemm)
    assert form is not None
    return form.kind.name, form.n, gemm.transpose_c


def wide_chunk_layout(tile: Buffer, context: Context) -> SharedLayout | str:
    """The only one from which tcgen05 transposes 32-bit elements, or what keeps the tile from having it."""
    layout = SharedLayout(tile.extents, tile.dtype.bytes, LINE, chunk=WIDE_CHUNK)
    if tile.extents[-1] * layout.itemsize % LINE or tile.extents[-2] % ROW_STEP:
        return f"its rows must be a multiple of {LINE} bytes, and their number one of {ROW_STEP}"
    if tile not in context.tiles and tile in context.panels:
        return "no other GEMM can read it with K last"
    if context.tiles.get(tile, layout) != layout:
        return "it needs a swizzle of its own, and no annotation"
    return layout


def instruction_obstacle(gemm: Gemm, context: Context) -> str | None:
    """Why no tcgen05.mma takes these types, shapes and tiles."""
    a, (m, n, k) = gemm.a.buffer, gemm.mnk
    kind = scaling.kind if (scaling := scaling_of(gemm)) else tcgen05.kind_for(a.dtype, gemm.b.buffer.dtype)
    if kind is None or not context.target.has(kind.needs):
        return f"tcgen05 on {context.target} does not take {a.dtype}"
    if gemm.c.buffer.dtype not in kind.accumulators:
        return f"tcgen05 does not add products of {a.dtype} in {gemm.c.buffer.dtype}"
    if (form := form_of(gemm)) is None:
        return f"no tcgen05 instruction divides {m} x {n}: it has 64 or 128 rows, and columns in steps of 8 or 16"
    if k % form.k:
        return f"K = {k} is no multiple of {form.k}"
    for region, k_major in shared_operands(gemm):
        is_wide = region.buffer in context.tiles and context.tiles[region.buffer].chunk == WIDE_CHUNK
        if not k_major and region.buffer.dtype.bits == 32 and not is_wide:
            return f"K is not the last dimension of `{region.buffer.name}`, which has 32-bit elements"
        if context.multiple(region.start[-2]) % ROW_STEP:
            return f"the slice of `{region.buffer.name}` may not start at a multiple of {ROW_STEP} rows"
    for tile, panels in usable_panels(gemm, form.m, form.n, context).items():
        if not panels:
            return f"no matrix descriptor can address `{tile.name}` in its layout"
    return None
