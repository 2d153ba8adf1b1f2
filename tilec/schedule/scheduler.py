"""Schedules one kernel: the order in which the decisions are made, up to the finished `Plan`."""

from __future__ import annotations

from dataclasses import replace

from tilec.hardware.targets import WARP, WARPGROUP
from tilec.ir.context import Context, Threads
from tilec.ir.explicit import DependentLaunch
from tilec.ir.expr import Var
from tilec.ir.journal import WHOLE
from tilec.ir.scheduled import ChannelOp, Commit, Wait, WarpStore, channels_of, has_gathers, has_wide_producer
from tilec.ir.stmt import Block, store, touched, walk
from tilec.ir.tmem import is_tcgen05
from tilec.plan import Plan, Role, Work
from tilec.plan.storage import Storage
from tilec.schedule.channels import form_channels
from tilec.schedule.conversions import convert_in_producer
from tilec.schedule.explicit.checks import demands_of, resolve_explicit
from tilec.schedule.explicit.role_registers import divide_registers
from tilec.schedule.grid.clusters import form_clusters
from tilec.schedule.grid.edges import trim_boxes
from tilec.schedule.grid.pairs import pair_blocks
from tilec.schedule.grid.teams import alternate_tiles
from tilec.schedule.grid.weights import prefetch_weights
from tilec.schedule.grid.work import plan_grid
from tilec.schedule.memory.pointer_loads import map_pointer_loads
from tilec.schedule.memory.registers import may_share_sm, plan_registers
from tilec.schedule.memory.scale_columns import place_scale_columns
from tilec.schedule.memory.shared import completed, plan_storage
from tilec.schedule.memory.tensor_maps import update_tensor_maps
from tilec.schedule.memory.tmem import move_to_tensor_memory
from tilec.schedule.memory.tmem_columns import share_columns
from tilec.schedule.memory.tmem_lifetime import free_tensor_memory
from tilec.schedule.memory.tmem_slices import slice_sums
from tilec.schedule.pipelining.double_buffers import double_buffer
from tilec.schedule.pipelining.loads import make_loads_asynchronous, start_loads_early
from tilec.schedule.pipelining.modulo import pipeline_gemms
from tilec.schedule.pipelining.ping_pong import take_turns
from tilec.schedule.pipelining.releases import share_fences, sink_releases
from tilec.schedule.pipelining.streams import unroll_loads
from tilec.schedule.ptxas.anchors import anchor_operands
from tilec.schedule.ptxas.hold_waits import hold_waits
from tilec.schedule.ptxas.live_operands import keep_operands_alive
from tilec.schedule.relays import relay_semaphores
from tilec.schedule.remarks import remark_on
from tilec.schedule.roles import split_issuer, split_roles
from tilec.schedule.skipping.idle_gemms import skip_idle_gemms
from tilec.schedule.skipping.lane_reduce import skip_joins
from tilec.schedule.skipping.unit_scaling import skip_unit_scaling
from tilec.schedule.stores.canonical import separate_stores
from tilec.schedule.stores.ragged import store_ragged_rows
from tilec.schedule.stores.tma import add_by_tma, hint_streaming_stores, store_by_tma
from tilec.schedule.stores.warp import store_by_warps
from tilec.schedule.sync.barriers import insert_barriers
from tilec.schedule.sync.handoffs import choose_issuer, choose_split_rows, hand_over
from tilec.schedule.sync.tmem_fences import order_tensor_memory
from tilec.schedule.sync.waits import insert_waits

# These see one program in which both roles' statements stand in their serial order.
UP_TO_CHANNELS = (resolve_explicit, map_pointer_loads, form_channels, convert_in_producer)
BEFORE_ROLES = (
    start_loads_early,
    unroll_loads,
    make_loads_asynchronous,
    double_buffer,
    separate_stores,
    store_by_warps,
    store_ragged_rows,
    store_by_tma,
    add_by_tma,
    hint_streaming_stores,
    pipeline_gemms,
    sink_releases,
    update_tensor_maps,
    move_to_tensor_memory,
    slice_sums,
    share_columns,
    relay_semaphores,
)
AFTER_BARRIERS = (
    share_fences,
    skip_unit_scaling,
    skip_joins,
    take_turns,
    hold_waits,
    keep_operands_alive,
    anchor_operands,
    skip_idle_gemms,
)


def schedule(body: Block, context: Context) -> Plan:
    loc = context.kernel.loc
    body = context.run(UP_TO_CHANNELS, body)
    has_issuer = choose_issuer(body, context)
    choose_split_rows(body, has_issuer, context)
    body, cluster = pair_blocks(body, has_issuer, context)
    context.note_pass("pair_blocks", {WHOLE: body})
    body = context.run(BEFORE_ROLES, body)
    demands = demands_of(body, context)
    if cluster is None:
        body, cluster = form_clusters(body, context)
    context.note_pass("form_clusters", {WHOLE: body})
    producer, consumer = split_roles(body)
    context.note_pass("split_roles", {"producer": producer, "consumer": consumer})
    grid = plan_grid(producer, consumer, cluster, context)

    # No block may end while its partner or an MMA can still free a stage in it, nor while TMA reads its buffers.
    by_mma = touched(stmt for stmt in walk(grid.consumer) if is_tcgen05(stmt))
    freed_late = (c for c in channels_of(grid.producer) if c.blocks > 1 or not by_mma.keys().isdisjoint(c.tiles))
    producer = (*grid.producer, *(ChannelOp("drain", channel, loc=loc) for channel in freed_late))
    if has_gathers(producer):
        producer += (Commit(loc=loc), Wait("cp_async", 0, loc=loc))
    consumer = (*(store(x, 0, loc) for x in context.counters), *grid.consumer)
    if any(isinstance(stmt, WarpStore) for stmt in walk(consumer)):
        consumer += (Wait("tma_store", 0, reads_only=True, loc=loc),)
    context.note_pass("plan_grid", {"producer": producer, "consumer": consumer})
    producer = trim_boxes(producer, consumer, context)
    context.note_pass("trim_boxes", {"producer": producer})

    consumer = context.run([place_scale_columns], consumer, "consumer")
    storage = plan_storage(consumer, context)
    consumer = insert_waits(consumer, storage, context)
    context.note_pass("insert_waits", {"consumer": consumer})
    consumer = hand_over(consumer, storage, has_issuer, context)
    context.note_pass("hand_over", {"consumer": consumer})
    for insert in (insert_barriers, order_tensor_memory):
        consumer = insert(consumer, storage, context)
        context.note_pass(insert.__name__, {"consumer": consumer})
    storage = completed(storage, consumer, context)
    context.columns.update(storage.columns)
    consumer = context.run(AFTER_BARRIERS, free_tensor_memory(consumer, storage, context), "consumer")
    registers = demands.registers
    if registers is None and not producer:
        consumer, registers = divide_registers(consumer, storage.nbytes, context)
        context.note_pass("divide_registers", {"consumer": consumer})
    registers = registers or plan_registers(consumer, bool(producer), has_issuer, storage.nbytes, context)
    work, threads = grid.work, context.consumers.size
    if context.teams > 1:
        assert grid.round is not None
        work = replace(work, team=(team := Var.counter("team", context.teams)))
        consumer = alternate_tiles(producer, consumer, grid.round, team, context)
        context.note_pass("alternate_tiles", {"consumer": consumer})
    places_own = any(isinstance(stmt, DependentLaunch) for stmt in walk(consumer))
    awaits_at_start = bool(producer) and not places_own and _starts_early(work, consumer, storage, context)
    producer = prefetch_weights(producer, awaits_at_start, context)
    context.note_pass("prefetch_weights", {"producer": producer})
    loaders = Threads(threads, WARPGROUP if has_wide_producer(producer) else WARP)
    added = [Role("producer", loaders, registers.producer, producer)] if producer else []
    if has_issuer:
        issuer, consumer = split_issuer(consumer)
        context.note_pass("split_issuer", {"issuer": issuer, "consumer": consumer})
        added.append(Role("issuer", Threads(threads + WARP, context.issuers * WARP), registers.producer, issuer))
    plan = Plan(
        work=work,
        threads=threads + registers.producer_threads,
        roles=(Role("consumer", context.consumers, registers.consumer, consumer), *added),
        storage=storage,
        registers=registers,
        dependent_launch=demands.dependent_launch or awaits_at_start,
        cooperative=demands.cooperative,
        decisions=context.decisions,
    )
    remark_on(plan, context)
    pipelining = tuple(remark for remark in context.remarks if remark.topic in ("rotate", "defer_release"))
    return replace(plan, decisions=context.decisions, pipelining=pipelining)


def _starts_early(work: Work, consumer: Block, storage: Storage, context: Context) -> bool:
    """Programmatic dependent launch. Legal since every access to global memory follows the wait for the last kernel."""
    crowds = may_share_sm(consumer, storage.nbytes, context) and not work.is_persistent
    doubt = "an SM holds two of these blocks, and those that start early would crowd onto a few" if crowds else None
    if context.is_last_wave:
        doubt = "its first blocks would wait through the full waves, and a profile would count that time twice"
    benefit = "the block sets itself up while the previous kernel ends"
    return context.decide("dependent_launch", context.kernel.loc, benefit, doubt=doubt)
