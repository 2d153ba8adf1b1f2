"""Divides an SM's registers between its blocks, and a block's between its roles."""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.liveness import SCALAR_REGISTERS, Liveness
from tilec.hardware.registers import RegisterPlan, consumer_registers, with_producer
from tilec.hardware.targets import RESERVED_SHARED, WARP, WARPGROUP
from tilec.hardware.tmem import COLUMNS, aligned
from tilec.ir.context import Context
from tilec.ir.scheduled import has_busy_producer, has_wide_producer
from tilec.ir.stmt import Block, For, Gemm, walk

# A kernel that shares its SM has few registers, and gains little if it then spills. So it must have these to spare.
SPARE_WITH_WGMMA = 16
SPARE_WITH_MMA = 36


def register_budget(body: Block, context: Context) -> int:
    """What each of the program's threads gets beside a producer."""
    return consumer_registers(context.consumers.size, 1, has_busy_producer(body))


def two_blocks_fit(shared_bytes: int, context: Context) -> bool:
    columns = COLUMNS if context.tmem_parts > 1 else sum(aligned(layout.columns) for layout in context.tmem.values())
    has_room = 2 * shared_bytes + RESERVED_SHARED <= context.target.shared_bytes and 2 * columns <= COLUMNS
    return has_room and context.teams == 1  # two teams take all of the registers


def can_share_sm(consumer: Block, threads: int, shared_bytes: int, context: Context, gathers: bool) -> bool:
    """Whether two blocks fit an SM, each of so many threads beside a producer."""
    gemms = [stmt for stmt in walk(consumer) if isinstance(stmt, Gemm)]
    spare = SPARE_WITH_WGMMA if all(gemm.is_asynchronous for gemm in gemms) else SPARE_WITH_MMA
    loops = [stmt for stmt in walk(consumer) if isinstance(stmt, For) and any(s in gemms for s in stmt.body)]
    needed = Liveness(consumer, context).registers(loops or consumer) + spare
    # ptxas fits a single wgmma into the registers of the launch, whatever its warps are given later.
    widths = [min(gemm.mnk[1] // gemm.plan.warps_n, 256) for gemm in gemms if gemm.plan and gemm.queue]
    at_launch = with_producer(threads, 2).at_launch or 0
    wgmma_fits = all(width // 2 + SCALAR_REGISTERS + SPARE_WITH_WGMMA <= at_launch for width in widths)
    fits = two_blocks_fit(shared_bytes, context) and threads <= 3 * WARPGROUP
    return fits and wgmma_fits and needed <= consumer_registers(threads, 2, gathers)


def may_share_sm(consumer: Block, shared_bytes: int, context: Context) -> bool:
    """For a block with a producer. Where that gives up its registers, the others take all that there are."""
    threads = context.kernel.threads
    if not with_producer(threads, 1).at_launch or context.kernel.min_blocks_per_sm:
        return two_blocks_fit(shared_bytes, context)
    return can_share_sm(consumer, threads, shared_bytes, context, has_busy_producer(consumer))


def plan_registers(
    consumer: Block, has_producer: bool, has_issuer: bool, shared_bytes: int, context: Context
) -> RegisterPlan:
    kernel, blocks = context.kernel, 1
    if not has_producer:
        return RegisterPlan(0, kernel.min_blocks_per_sm or (1 if "unroll_loads" in context.decisions else None))
    if context.options.share_sm:
        shares = can_share_sm(consumer, kernel.threads, shared_bytes, context, has_busy_producer(consumer))
        blocks = kernel.min_blocks_per_sm or (2 if shares else 1)
    plan = with_producer(context.consumers.size, blocks, context.options.lean_producer, has_busy_producer(consumer))
    if has_wide_producer(consumer):
        plan = replace(plan, producer_threads=WARPGROUP)
    if has_issuer:
        plan = replace(plan, producer_threads=max(plan.producer_threads, (1 + context.issuers) * WARP))
    if plan.consumer:
        split = f"the producer keeps {plan.producer} registers and the other threads get {plan.consumer}"
        context.remarks.applied(
            "registers", kernel.loc, split + (f", with {blocks} blocks on each SM" if blocks > 1 else "")
        )
    return plan
