"""The pipeline: from a program, a target, options and facts to CUDA source, a launch plan and remarks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tilec.backends.calls import Helper
from tilec.backends.cuda.names import identifier
from tilec.backends.cuda.printer import print_file, print_kernel, variables_of
from tilec.backends.float_rules import FloatRules
from tilec.backends.lowering import Lowered, in_registers, lower
from tilec.errors import Remarks, ResourceError
from tilec.hardware.occupancy import least_shared_bytes
from tilec.hardware.targets import MAX_THREADS, VECTOR_BYTES, WARPGROUP, Feature, Target
from tilec.inference.conversions import convert_clashes
from tilec.inference.late_sums import join_sums_late
from tilec.inference.operands import fix_given_layouts
from tilec.inference.search import choose_layouts
from tilec.inference.slow_paths import remark_on_slow_paths
from tilec.inference.swizzles import choose_swizzles
from tilec.inference.warp_reductions import split_warp_reductions
from tilec.inference.warp_scans import fit_scans, split_warp_scans
from tilec.ir.buffer import Buffer
from tilec.ir.context import TEAMS, Context
from tilec.ir.expr import Expr, Var
from tilec.ir.journal import Journal
from tilec.ir.launch import COUNTER_SLOT, Compiled, Launch, SharedSpan
from tilec.ir.program import Kernel, Program
from tilec.ir.scaled import ScaledGemm
from tilec.ir.sized_tiles import room_requirements, with_room
from tilec.ir.stmt import Block, accesses, touched, walk, written
from tilec.ir.tmem import uses_tensor_memory
from tilec.layout.shared import SharedLayout
from tilec.options import Facts, Options
from tilec.passes.accumulators import zero_unset_accumulators
from tilec.passes.assumptions import refined_by_assumptions, with_requirements
from tilec.passes.compaction import compact_loops
from tilec.passes.fission import split_tile_loads
from tilec.passes.launch_limits import launch_limits
from tilec.passes.loop_shapes import shape_loops
from tilec.passes.masks import guard_masks
from tilec.passes.own_gemms import adopt_own_gemms
from tilec.passes.own_rings import deepen_own_rings
from tilec.passes.reductions import normalise_reductions
from tilec.passes.renaming import rename_results
from tilec.passes.scans import normalise_scans
from tilec.passes.splitting.choice import split_loop
from tilec.passes.store_conflicts import check_parallel_stores
from tilec.passes.tables import forward_tables
from tilec.passes.tasks.hand_off import hand_off
from tilec.passes.tasks.recurrences import split_recurrence
from tilec.passes.thread_counts import team_obstacle, with_more_threads, with_threads
from tilec.passes.thread_ranges import assign_thread_ranges
from tilec.passes.unrolling import unroll_tile_loops
from tilec.passes.views import resolve_views
from tilec.plan import Plan
from tilec.schedule.grid.teams import ALTERNATING, register_doubt, teams_would_pay
from tilec.schedule.memory.tmem_columns import TooFewColumns
from tilec.schedule.pipelining.depth import deeper_pays, depths_to_try, with_stages
from tilec.schedule.scheduler import schedule
from tilec.selection.block_scales import select_scalings
from tilec.selection.clears import fold_clears
from tilec.selection.converting_loads import split_converting_loads
from tilec.selection.epilogue_inputs import stage_inputs
from tilec.selection.gemms import select_gemms
from tilec.selection.held_operands import hold_operands
from tilec.selection.loop_inputs import stage_loop_inputs
from tilec.selection.operands import place_operands
from tilec.selection.scales import stage_scales
from tilec.selection.tcgen05_operands import transpose_wide_operands
from tilec.selection.tmem import select_tensor_memory

Pass = Callable[[Block, Context], Block]
# Sees each kernel, with its context's journal, before it is printed; and returns what to print.
Watch = Callable[[Plan, Lowered, Context], Lowered]

# After each of these the program still means the same to the interpreter.
TILE_PASSES: tuple[Pass, ...] = (
    zero_unset_accumulators,
    rename_results,
    normalise_reductions,
    normalise_scans,
    resolve_views,
    shape_loops,
    check_parallel_stores,
    unroll_tile_loops,
    split_tile_loads,
    split_converting_loads,
    forward_tables,
    hand_off,
    split_recurrence,
    assign_thread_ranges,
    deepen_own_rings,
    select_tensor_memory,
    select_scalings,
    stage_scales,
    stage_loop_inputs,
    stage_inputs,
    place_operands,
    transpose_wide_operands,
    select_gemms,
    adopt_own_gemms,
    compact_loops,
    fold_clears,
    guard_masks,
    hold_operands,
)
INFERENCE: tuple[Pass, ...] = (
    fix_given_layouts,
    choose_layouts,
    fit_scans,
    convert_clashes,
    split_warp_reductions,
    split_warp_scans,
    join_sums_late,
    choose_swizzles,
)

DEFAULT_OPTIONS, NO_FACTS = Options(), Facts()


def compile_program(
    program: Program,
    target: Target,
    options: Options = DEFAULT_OPTIONS,
    facts: Facts = NO_FACTS,
    watch: Watch | None = None,
) -> Compiled:
    remarks, hoped = Remarks(), hoped_divisors(program)
    for name in options.ignored:
        remarks.declined("option", program.loc, f"{name} has no effect in tilec")
    helpers: dict[str, Helper] = {}
    floats = FloatRules.of(program, options)
    sources: list[str] = []
    launches: list[Launch] = []
    layouts: list[tuple[str, str]] = []
    for number, plan, context in planned_launches(program, target, options, facts, journal=bool(watch)):
        remark_on_slow_paths(plan, context)
        lowered = in_registers(floats.apply(lower(plan, context)), context)
        if watch:
            lowered = watch(plan, lowered, context)
        suffix = f"_{number}" if number > 0 else ""
        name = identifier(context.kernel.name.removesuffix(suffix)).removesuffix("_kernel")
        entry = f"{name}{'_last_wave' if context.is_last_wave else ''}_kernel{suffix}"
        launches.append(launch := _launch(entry, program, plan, lowered, context))
        sources.append(print_kernel(entry, lowered, plan, launch.args, launch.written, context, helpers))
        layouts += _layouts(context)
        remarks = Remarks([*remarks, *context.remarks])

    flags = ("-std=c++17", *floats.flags)
    preludes = [text for kernel in program.kernels for text in kernel.prelude]
    source = print_file(sources, helpers, preludes, target, flags)
    return Compiled(source, flags, tuple(launches), tuple(remarks), tuple(layouts), hoped)


def planned_launches(
    program: Program, target: Target, options: Options, facts: Facts = NO_FACTS, journal: bool = False
) -> Iterator[tuple[int, Plan, Context]]:
    """Each with the number of its kernel. One whose last wave is split has two."""
    for number in range(len(program.kernels)):
        new_context = functools.partial(context_for, program, number, target, facts=facts, journal=journal)
        plan, context = schedule_that_fits(new_context, options)
        yield number, plan, context
        if "split_last_wave" in plan.decisions:
            yield number, *schedule_that_fits(functools.partial(new_context, is_last_wave=True), options)


def context_for(
    program: Program,
    number: int,
    target: Target,
    options: Options,
    facts: Facts = NO_FACTS,
    journal: bool = False,
    is_last_wave: bool = False,
) -> Context:
    kernel = _with_overlaps(with_room(program.kernels[number], program, facts.tile_room), program, facts)
    kernel = with_requirements(kernel, program)
    has_teams = bool(options.alternate_tiles) and not team_obstacle(kernel)
    if has_teams:
        kernel = with_threads(kernel, WARPGROUP)
    elif options.more_threads and options.insert_barriers:
        kernel = with_more_threads(kernel)
    if kernel.threads > MAX_THREADS:
        raise ResourceError(
            f"the block has {kernel.threads} threads; a GPU allows {MAX_THREADS}", kernel.loc, "Use fewer threads."
        )
    alignments = {param: n for position, n in facts.alignments if isinstance(param := program.params[position], Buffer)}
    divisors = {var: dict(facts.divisors).get(at, hoped) for at, (var, hoped) in enumerate(hoped_divisors(program))}
    aligned = (tensor for tensor in touched(kernel.body) if tensor in program.params and tensor not in alignments)
    positive = {extent for tensor in aligned for extent in tensor.shape if isinstance(extent, Var)}
    refined: dict[Var, Expr] = {
        var: Var(var.name, var.dtype, max(var.lo, 1) if var in positive else var.lo, var.hi, divisors.get(var, 1))
        for var in (*divisors, *positive)
    }
    refined = refined_by_assumptions(refined, kernel)
    tiles = {tile: layout for tile, (layout, _) in kernel.layouts.items() if isinstance(layout, SharedLayout)}
    kept = Journal() if journal else None
    context = Context(kernel, target, options, Remarks(), alignments, refined, tiles=tiles, journal=kept)
    if has_teams:
        context.teams = TEAMS
        context.decide("alternate_tiles", kernel.loc, ALTERNATING)
    context.kernel = split_loop(context, is_last_wave)
    return context


def _with_overlaps(kernel: Kernel, program: Program, facts: Facts) -> Kernel:
    """As if the kernel had declared the call's overlaps. A pointer may overlap any tensor that is so declared."""
    if not facts.overlaps:
        return kernel
    used = touched(kernel.body)
    pairs = ([x for at in pair if isinstance(x := program.params[at], Buffer)] for pair in facts.overlaps)
    shared = (tensor for pair in pairs if all(tensor in used for tensor in pair) for tensor in pair)
    return replace(kernel, may_alias=kernel.may_alias.union(shared))


def hoped_divisors(program: Program) -> tuple[tuple[Var, int], ...]:
    """The run-time sizes that set the length or the pitch of a row, and what would make those whole vectors."""
    hoped: dict[Var, int] = {}
    tensors = dict.fromkeys(
        a.buffer for kernel in program.kernels for a in accesses(kernel.body) if a.buffer.scope == "global"
    )
    # 4-bit floats that the tensor cores read as they lie are worth rows of whole vectors of pairs.
    takes_pairs = any(isinstance(stmt, ScaledGemm) for kernel in program.kernels for stmt in walk(kernel.body))
    for var in (x for x in (*program.params, *program.sizes) if isinstance(x, Var) and x.dtype.is_integer):
        for tensor in tensors:
            if any(var in expr.variables for expr in (*tensor.shape[-1:], *(tensor.strides or ())[:-1])):
                elements = VECTOR_BYTES // tensor.dtype.bytes * (tensor.codes_per_byte if takes_pairs else 1)
                hoped[var] = max(hoped.get(var, 1), elements)
    return tuple(hoped.items())


def schedule_that_fits(new_context: Callable[[Options], Context], options: Options) -> tuple[Plan, Context]:
    """More stages are tried last, on a plan that has the options asked for: any other is short of shared memory."""

    def deeper_context(stages: int, options: Options) -> Context:
        context = new_context(options)
        context.kernel = with_stages(context, stages)
        context.decide("more_stages", context.kernel.loc, f"loops that would wait for their loads get {stages} stages")
        return context

    planned = plan, context = _with_or_without_teams(new_context, options)
    if context.options != options or context.teams > 1:
        return planned
    for stages in depths_to_try(plan, context):
        with contextlib.suppress(ResourceError):
            deeper = _with_or_without_teams(functools.partial(deeper_context, stages), options)
            if deeper_pays(deeper, planned):
                return deeper
    return planned


def _with_or_without_teams(new_context: Callable[[Options], Context], options: Options) -> tuple[Plan, Context]:
    """Teams change every layout, so the plan without them is finished first, to see whether they would pay."""
    forced = options.alternate_tiles
    plan, context = _fitted(new_context, replace(options, alternate_tiles=None) if forced else options)
    if not forced and not teams_would_pay(plan, context):  # as in most kernels, where a remark would be noise
        return plan, context
    obstacle, doubt = team_obstacle(context.kernel), None if forced else register_doubt(plan)
    if not (obstacle or doubt) and forced is not False:
        try:
            return _attempt(new_context(replace(options, alternate_tiles=True)))
        except ResourceError as too_large:
            obstacle = too_large.message
    context.decide("alternate_tiles", context.kernel.loc, ALTERNATING, obstacle, doubt)
    return plan, context


def _attempt(context: Context) -> tuple[Plan, Context]:
    body = context.run((*TILE_PASSES, *INFERENCE), context.kernel.body)
    return schedule(body, context), context


def _fitted(new_context: Callable[[Options], Context], options: Options) -> tuple[Plan, Context]:
    """A producer keeps its rings to itself from the start, so a kernel that is too large with one may fit without.

    Likewise without tcgen05, whose layouts may call for more conversions.
    """
    first = new_context(options)
    try:
        return _attempt(first)
    except ResourceError as too_large:
        if isinstance(too_large, TooFewColumns):  # `rotate` keeps a loop's results live throughout
            decision = "rotate" if "rotate" in first.decisions else "share_columns"
            return _without(decision, too_large.message, new_context, options)
        if hungry := next(
            (name for name in ("double_buffer", "stage_inputs", "split_rows") if name in first.decisions), None
        ):
            return _without(hungry, too_large.message, new_context, options)
        if "block_pairs" in first.decisions:
            reason = f"no tile may lie over a pair's rings, and then {too_large.message}"
            return _without("block_pairs", reason, new_context, options)
        retreats = {"producer": ("no producer warp, since with one", replace(options, warp_specialize=False))}
        if options.producer_gathers is None:
            own = replace(options, producer_gathers=False)
            retreats = {"tma": ("the threads gather for themselves, since otherwise", own), **retreats}
        if options.transpose_tiles is not False and first.target.has(Feature.WGMMA):
            as_stored = replace(options, transpose_tiles=False)
            retreats = {"wgmma": ("mma.sync runs, since with a transposed tile", as_stored), **retreats}
        if first.target.has(Feature.TCGEN05):
            retreats["tcgen05"] = "mma.sync runs, since with tcgen05", replace(options, tcgen05=False)
        for topic, (words, fewer) in retreats.items():
            with contextlib.suppress(ResourceError):
                plan, context = _attempt(new_context(fewer))
                context.remarks.slow(topic, too_large.loc or context.kernel.loc, f"{words} {too_large.message}")
                return plan, context
        raise too_large from None


def _without(
    decision: str, reason: str, new_context: Callable[[Options], Context], options: Options
) -> tuple[Plan, Context]:
    """For a decision whose obstacle shows only once the kernel is planned."""
    forbidden: dict[str, Any] = {decision: False}
    plan, context = _fitted(new_context, replace(options, **forbidden))
    loc = next((remark.loc for remark in context.remarks if remark.topic == decision), context.kernel.loc)
    context.remarks.retract("declined", decision, loc)
    context.remarks.declined(decision, loc, reason)
    return plan, context


def _launch(entry: str, program: Program, plan: Plan, lowered: Lowered, context: Context) -> Launch:
    used: set[Buffer | Var] = set()
    for stmt in walk(lowered.body):
        used.update(variables_of(stmt), (element.buffer.root for element in stmt.elements()))
    available = (*program.params, *program.scratch, *context.scratch, *program.sizes, COUNTER_SLOT)
    stored = (buffer for buffer in written(context.kernel.body) if buffer.scope == "global")
    return Launch(
        entry=entry,
        loc=context.kernel.loc,
        grid=plan.work.grid,
        threads=plan.threads,
        shared_bytes=_shared_bytes(plan, context),
        args=(*(x for x in available if x in used), *lowered.tensor_maps),
        written=frozenset((*stored, *context.scratch)),
        shared_spans=tuple(SharedSpan(tile.name, span.start, len(span)) for tile, span in plan.storage.spans.items()),
        registers=plan.registers.at_launch,
        dependent_launch=plan.dependent_launch,
        cluster=plan.work.cluster,
        cooperative=plan.cooperative,
        scratch=tuple(context.scratch),
        requirements=(*room_requirements(context.kernel), *launch_limits(program, context.kernel, lowered.body)),
    )


def _shared_bytes(plan: Plan, context: Context) -> int:
    """A program that allocates tensor memory itself may free it early for another block, and so is left alone."""
    needed, columns = plan.storage.allocation, plan.storage.tmem_allocation
    if not columns or uses_tensor_memory(context.kernel.body):
        return needed
    least = least_shared_bytes(context.target, plan.threads, plan.registers.at_launch or 0, columns)
    if least > needed:
        reason = f"it asks for {least:,} bytes of shared memory, so that no block waits for its {columns} columns"
        context.remarks.applied("residency", context.kernel.loc, reason)
    return max(needed, least)


def _layouts(context: Context) -> list[tuple[str, str]]:
    named = dict.fromkeys(access.buffer.root for access in accesses(context.kernel.body))
    layouts = {**context.tiles, **context.fragments}
    # A tile that is stored as one of its views has kept only its name and its line.
    alike = {(tile.name, tile.loc): layout for tile, layout in layouts.items()}
    found = ((tile.name, layouts.get(tile) or alike.get((tile.name, tile.loc))) for tile in named)
    return [(name, str(layout)) for name, layout in found if layout is not None]
