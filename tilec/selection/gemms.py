"""Gives each GEMM the best instruction that its operands allow, and divides its accumulator among the warps.

>>> from tests.passes import show
>>> show("select_gemms", "T.gemm(a, b, acc, clear_accum=True)")
- gemm acc = a @ b
+ wgmma acc = a @ b
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilec.dtypes import float16, float32, uint32
from tilec.errors import ProgramError, ResourceError
from tilec.hardware.mma import MMA_N, PACKED_FP4, TF32_BITS, WGMMA_M, Atom, atom_for
from tilec.hardware.targets import WARP, WARPGROUP, Feature
from tilec.ir.buffer import Buffer, Region, Scope
from tilec.ir.context import Context, Threads
from tilec.ir.expr import TRUE, Expr, Var, as_expr, cast, op, reinterpret
from tilec.ir.scaled import ScaledGemm
from tilec.ir.stmt import (
    LOOPS,
    Block,
    For,
    Gemm,
    GemmPlan,
    Parallel,
    Stmt,
    WarpPolicy,
    copy,
    guarded,
    parallel,
    read,
    replace_statements,
    store,
    walk,
    written,
)
from tilec.selection.panels import shared_operands, usable_panels
from tilec.selection.sparse import as_dense, sparse_obstacle
from tilec.selection.tcgen05 import Tcgen05Selector

Split = tuple[int, int]  # warps along M and along N
ROWS_ACROSS_WARPS = "its rows would lie across warps, which pays only in a loop that just accumulates"
_CUT_TO_TF32 = 'float32 operands are cut to TF32, with 10 bits of fraction; T.gemm(..., precision="float32") keeps them'
_COMPENSATED = "three TF32 products give float32's precision"


def select_gemms(body: Block, context: Context) -> Block:
    chained = _chained(body)
    partitions: dict[Buffer, Split] = {}
    selected: dict[Stmt, list[Stmt]] = {}
    tcgen05 = Tcgen05Selector(body, context) if context.target.has(Feature.TCGEN05) else None
    for gemm, parents, threads in context.walk(body):
        if not isinstance(gemm, Gemm):
            continue
        if gemm.a.buffer.dtype.storage is float32:
            context.remarks.applied("precision", gemm.loc, _COMPENSATED if gemm.is_compensated else _CUT_TO_TF32)
        if gemm.c.buffer.scope == "tmem":
            continue
        before, step, after = _widened(gemm, threads, context)
        if gemm.metadata and (obstacle := sparse_obstacle(gemm, atom_of(gemm, context), threads)):
            context.remarks.slow("sparse", gemm.loc, f"{obstacle}, so A is spread out for a dense GEMM")
            spread, step = as_dense(step)
            before.append(spread)
        steps = None
        if tcgen05 and not gemm.by_hand and not gemm.metadata:
            steps = tcgen05.select(_oriented_for(tcgen05, step, gemm, parents, threads, context), gemm, threads)
        if steps is None:
            step = replace(step, policy=WarpPolicy.FullRow) if gemm in chained else step
            steps = _select(_oriented(step, parents, threads, context), threads, partitions, context)
        selected[gemm] = [*before, *steps, *after]
    return replace_statements(body, selected)


def _widened(gemm: Gemm, threads: Threads, context: Context) -> tuple[list[Stmt], Gemm, list[Stmt]]:
    """An accumulator of a type that no instruction has is copied to a wider one, and back."""
    acc, loc, accumulators = gemm.c.buffer, gemm.loc, atom_of(gemm, context).accumulators
    if acc.dtype in accumulators or not threads.are_whole():
        return [], gemm, []
    wide = Buffer.new(f"{acc.name}_wide", gemm.c.extents[-2:], accumulators[0], "fragment", loc).whole()
    return [] if gemm.clear == TRUE else [copy(gemm.c, wide, loc)], replace(gemm, c=wide), [copy(wide, gemm.c, loc)]


def _oriented(gemm: Gemm, parents: tuple[Stmt, ...], threads: Threads, context: Context) -> Gemm:
    """wgmma takes rows by 64 but columns by 8, so a tile of other rows may run as the transposed product."""
    if gemm.mnk[0] % WGMMA_M == 0 or gemm.by_hand or gemm.metadata or not context.target.has(Feature.WGMMA):
        return gemm
    turned = swapped(gemm)
    obstacle = _wgmma_obstacle(turned, atom_of(gemm, context), threads, context)
    if not obstacle and gemm.b.buffer.scope != "shared":
        obstacle = f"`{gemm.b.buffer.name}` is a fragment"
    if not obstacle and not wgmma_splits(turned, threads, context):
        obstacle = f"wgmma cannot divide {gemm.mnk[1]} x {gemm.mnk[0]} either"
    doubt = None if only_accumulates(gemm, parents) else ROWS_ACROSS_WARPS
    benefit = f"its {gemm.mnk[0]} rows become the columns of a wgmma"
    return turned if context.decide("swap_operands", gemm.loc, benefit, obstacle, doubt) else gemm


def _oriented_for(
    tcgen05: Tcgen05Selector, gemm: Gemm, original: Gemm, parents: tuple[Stmt, ...], threads: Threads, context: Context
) -> Gemm:
    """tcgen05 takes its rows by 64 too, and only its left operand from a fragment."""
    if type(gemm) is not Gemm or (gemm.mnk[0] % WGMMA_M == 0 and gemm.b.buffer.scope == "shared"):
        return gemm
    obstacle = tcgen05.refusal(turned := swapped(gemm), original, threads)
    doubt = None if only_accumulates(original, parents) else ROWS_ACROSS_WARPS
    benefit = f"the product is transposed, so that tcgen05 takes `{gemm.b.buffer.name}` as its left operand"
    return turned if context.decide("swap_operands", gemm.loc, benefit, obstacle, doubt) else gemm


def swapped(gemm: Gemm) -> Gemm:
    """The same sums, as the transposed product."""
    turned = replace(gemm, a=gemm.b, b=gemm.a, transpose_a=not gemm.transpose_b, transpose_b=not gemm.transpose_a)
    return replace(turned, transpose_c=True)


def only_accumulates(gemm: Gemm, parents: tuple[Stmt, ...]) -> bool:
    """Whether it stands in a loop in which only GEMMs touch its accumulator."""
    loop = next((parent for parent in reversed(parents) if isinstance(parent, LOOPS)), None)
    others = (stmt for stmt in walk([loop] if loop else []) if not isinstance(stmt, Gemm) or stmt.c != gemm.c)
    return bool(loop) and not any(access.buffer is gemm.c.buffer for stmt in others for access in stmt.accesses())


def wgmma_splits(gemm: Gemm, threads: Threads, context: Context) -> list[Split]:
    """The ways in which wgmma can run a GEMM as it stands."""
    atom = atom_of(gemm, context)
    return [] if _wgmma_obstacle(gemm, atom, threads, context) else _wgmma_splits(gemm, atom, threads, context)[1]


def atom_of(gemm: Gemm, context: Context) -> Atom:
    """Without fp8 instructions, operands are widened to float16 as they are loaded, which is exact."""
    if gemm.depth != gemm.mnk[2]:
        return PACKED_FP4
    atom = atom_for(gemm.a.buffer.dtype, gemm.b.buffer.dtype)
    if atom is not None and not context.target.has(atom.needs):
        atom = atom_for(float16, float16)
    if atom is None:
        raise ProgramError(
            f"no tensor-core instruction multiplies {gemm.a.buffer.dtype} by {gemm.b.buffer.dtype}",
            gemm.loc,
            "Copy both operands to one of float16, bfloat16, float32, float64, the fp8 types or the 8-bit integers.",
        )
    return atom


def _chained(body: Block) -> set[Gemm]:
    """GEMMs where one's result reaches the other's left operand. Whole rows in a warp keep that in registers."""
    gemms = [stmt for stmt in walk(body) if isinstance(stmt, Gemm)]
    chained = set()
    for first in gemms:
        reached = derived_from({first.c.buffer}, body)
        for second in gemms:
            if second.a.buffer in reached and not second.transpose_a and second.mnk[0] == first.mnk[0]:
                chained |= {first, second}
    return chained


def derived_from(sources: set[Buffer], body: Block, scopes: tuple[Scope, ...] = ("fragment",)) -> set[Buffer]:
    """These buffers, and those in `scopes` that parallel loops compute from them."""
    loops = (stmt for stmt in walk(body) if isinstance(stmt, Parallel))
    flows = [(read([loop]), {buffer for buffer in written([loop]) if buffer.scope in scopes}) for loop in loops]
    reached = set(sources)
    while more := {out for ins, outs in flows if ins & reached for out in outs} - reached:
        reached |= more
    return reached


def _select(gemm: Gemm, threads: Threads, partitions: dict[Buffer, Split], context: Context) -> list[Stmt]:
    atom, acc, loc = atom_of(gemm, context), gemm.c.buffer, gemm.loc
    if isinstance(gemm, ScaledGemm) and gemm.home:  # see `select_scalings`
        raise ResourceError("the other GEMMs leave a block-scaled one no room", loc)
    if gemm.by_hand and (reason := _wgmma_obstacle(gemm, atom, threads, context)):
        raise _no_wgmma(reason, gemm)
    if not threads.are_whole():
        context.remarks.slow("gemm", loc, f"{threads} are not whole warps, so this GEMM runs without tensor cores")
        return _scalar_gemm(gemm)

    def best(options: list[Split]) -> Split:
        choice = partitions.get(acc)
        return choice if choice is not None and choice in options else min(options, key=_preference(gemm, atom))

    obstacle = _wgmma_obstacle(gemm, atom, threads, context)
    fitting, addressable = ([], []) if obstacle else _wgmma_splits(gemm, atom, threads, context)
    if addressable:
        if gemm.policy == WarpPolicy.Square:  # each wgmma reads its own operands, so the widest reads least
            gemm = replace(gemm, policy=WarpPolicy.FullRow)
        plan = GemmPlan("wgmma", *best(addressable))
        context.panels.update(_panels(gemm, atom, plan.warps_n, context))
        name = f"wgmma m{WGMMA_M}n{atom.wgmma_width(gemm.mnk[1] // plan.warps_n)}k{atom.k * gemm.sparsity}"
    elif gemm.by_hand:
        undivided = (
            f"{threads.size // WARPGROUP} warpgroups cannot divide {gemm.mnk[0]} x {gemm.mnk[1]} into 64 rows each"
        )
        raise _no_wgmma("no matrix descriptor can address its tiles in their layouts" if fitting else undivided, gemm)
    else:
        splits = [split for split in _splits(threads) if not gemm.metadata or gemm.mnk[0] % (atom.m * split[0]) == 0]
        plan = GemmPlan("mma", *best(splits))
        name = f"mma.sync m{atom.m}n{MMA_N}k{atom.k * gemm.sparsity * gemm.depth // gemm.mnk[2]}"
        if fitting:
            tiles = " or ".join(
                f"`{tile.name}`" for tile, ok in _panels(gemm, atom, fitting[0][1], context).items() if not ok
            )
            context.remarks.slow(
                "wgmma", loc, f"no matrix descriptor can address {tiles} in its layout, so mma.sync runs"
            )
        elif context.target.has(Feature.WGMMA):
            m, n, _ = gemm.mnk
            reason = (
                obstacle or f"{threads.size // WARPGROUP} warpgroups cannot divide {m} x {n} into 64-row instructions"
            )
            is_avoidable = context.options.wgmma and m >= WGMMA_M and bool(atom.wgmma_widths)
            (context.remarks.slow if is_avoidable else context.remarks.declined)(
                "wgmma", loc, f"{reason}, so mma.sync runs"
            )
    name = f"sparse {name}" if gemm.metadata else name
    name = f"block-scaled {name}" if isinstance(gemm, ScaledGemm) else name
    partitions.setdefault(acc, (plan.warps_m, plan.warps_n))
    context.remarks.applied("gemm", loc, f"{name}, with {plan.warps_m} x {plan.warps_n} warps")
    return [replace(gemm, plan=plan)]


def _splits(threads: Threads) -> list[Split]:
    warps = threads.size // WARP
    return [(warps_m, warps // warps_m) for warps_m in range(1, warps + 1) if warps % warps_m == 0]


def _wgmma_splits(gemm: Gemm, atom: Atom, threads: Threads, context: Context) -> tuple[list[Split], list[Split]]:
    """Those that divide the GEMM into instructions, and those of them whose tiles a descriptor can address."""
    fitting = [split for split in _splits(threads) if _wgmma_divides(gemm, atom, *split)]
    return fitting, [split for split in fitting if all(_panels(gemm, atom, split[1], context).values())]


def _no_wgmma(reason: str, gemm: Gemm) -> ProgramError:
    return ProgramError(f"this GEMM cannot run as wgmma: {reason}", gemm.loc, "T.gemm falls back to mma.sync.")


def _preference(gemm: Gemm, atom: Atom) -> Callable[[Split], tuple[int, ...]]:
    """The least padding, and then the program's policy."""

    def key(split: Split) -> tuple[int, ...]:
        steps_m, steps_n = atom.steps(*gemm.mnk[:2], *split)
        wishes = {
            WarpPolicy.FullRow: split[1],
            WarpPolicy.FullCol: split[0],
            WarpPolicy.Square: steps_m * atom.m + steps_n * MMA_N,
        }
        return steps_m * steps_n, wishes[gemm.policy], split[1]

    return key


def _wgmma_obstacle(gemm: Gemm, atom: Atom, threads: Threads, context: Context) -> str | None:
    if not context.target.has(Feature.WGMMA):
        return f"{context.target} has no wgmma"
    if not (context.options.wgmma or gemm.by_hand):
        return "wgmma is switched off"
    if not atom.wgmma_widths:
        return f"wgmma does not take {gemm.a.buffer.dtype}"
    if not threads.are_whole(WARPGROUP):
        return f"{threads} are not whole warpgroups of {WARPGROUP}"
    if gemm.b.buffer.scope != "shared":
        return f"`{gemm.b.buffer.name}` is a fragment, and wgmma reads B from shared memory"
    if gemm.mnk[2] % atom.k:
        return f"K = {gemm.mnk[2]} is no multiple of {atom.k}"
    for region, k_major in shared_operands(gemm):
        if not k_major and region.buffer.dtype.bits != 16:
            return f"K is not the last dimension of `{region.buffer.name}`, and wgmma transposes only 16-bit types"
    return None


def _wgmma_divides(gemm: Gemm, atom: Atom, warps_m: int, warps_n: int) -> bool:
    m, n, _ = gemm.mnk
    whole = warps_m % (WARPGROUP // WARP) == 0 and m % (atom.m * warps_m) == 0 and n % warps_n == 0
    return whole and atom.wgmma_width(n // warps_n) is not None


def _panels(gemm: Gemm, atom: Atom, warps_n: int, context: Context) -> dict[Buffer, set[int]]:
    return usable_panels(gemm, WGMMA_M, atom.wgmma_width(gemm.mnk[1] // warps_n) or 0, context)


def _scalar_gemm(gemm: Gemm) -> list[Stmt]:
    (m, n, k), loc = gemm.mnk, gemm.loc
    dtype = gemm.c.buffer.dtype if gemm.c.buffer.dtype.bits >= 32 else float32

    def operand(region: Region, indices: tuple[Expr, Expr], transposed: bool) -> Expr:
        value: Expr = region.at(indices[::-1] if transposed else indices)
        if value.dtype.storage is float32:
            value = reinterpret(op("and", reinterpret(value, uint32), TF32_BITS), float32)
        return cast(value, dtype)

    def element(at: tuple[Var, ...]) -> list[Stmt]:
        step, place = Var.counter("k", k), gemm.c.at(at)
        product = operand(gemm.a, (at[0], step), gemm.transpose_a) * operand(gemm.b, (step, at[1]), gemm.transpose_b)
        update = store(place, cast(place, dtype) + product, loc)
        return [*guarded(gemm.clear, [store(place, 0, loc)], loc), For(step, as_expr(k), (update,), loc=loc)]

    return [parallel((m, n), element, loc)]
