"""Estimates the registers that a thread needs, and so how many blocks can share an SM."""

from __future__ import annotations

from dataclasses import replace

from tilec.hardware.registers import RegisterPlan, consumer_registers, with_producer
from tilec.hardware.targets import RESERVED_SHARED, WARP, WARPGROUP
from tilec.hardware.tmem import COLUMNS, aligned
from tilec.ir.context import Context
from tilec.ir.stmt import Block, For, Gemm, Stmt, touched, walk

# What a thread needs besides its fragments, for addresses, counters and temporaries.
ROTATION_MARGIN = 16
WGMMA_MARGIN = 32
MMA_MARGIN = 72


def fragment_registers(block: Block, context: Context) -> int:
    fragments = (buffer for buffer in touched(block) if buffer.scope == "fragment")
    return sum(-(-context.fragments[fragment].registers * fragment.dtype.bytes // 4) for fragment in fragments)


def two_blocks_fit(shared_bytes: int, context: Context) -> bool:
    columns = sum(aligned(layout.columns) for layout in context.tmem.values())
    return 2 * shared_bytes + RESERVED_SHARED <= context.target.shared_bytes and 2 * columns <= COLUMNS


def _can_share_sm(consumer: Block, shared_bytes: int, context: Context) -> bool:
    threads, gemms = context.kernel.threads, [stmt for stmt in walk(consumer) if isinstance(stmt, Gemm)]
    margin = WGMMA_MARGIN if all(gemm.is_asynchronous for gemm in gemms) else MMA_MARGIN
    needed = max(fragment_registers((loop,), context) for loop in _innermost_work(consumer)) + margin
    # ptxas fits a single wgmma into the registers of the launch, whatever its warps are given later.
    widths = [min(gemm.mnk[1] // gemm.plan.warps_n, 256) for gemm in gemms if gemm.plan and gemm.queue]
    wgmma_fits = all(width // 2 + WGMMA_MARGIN <= (with_producer(threads, 2).at_launch or 0) for width in widths)
    fits = two_blocks_fit(shared_bytes, context) and threads <= 3 * WARPGROUP
    return fits and wgmma_fits and needed <= consumer_registers(threads, 2)


def plan_registers(consumer: Block, has_producer: bool, shared_bytes: int, context: Context) -> RegisterPlan:
    kernel, blocks = context.kernel, 1
    if not has_producer:
        return RegisterPlan(0, kernel.min_blocks_per_sm)
    if context.options.share_sm:
        blocks = kernel.min_blocks_per_sm or (2 if _can_share_sm(consumer, shared_bytes, context) else 1)
    plan = with_producer(kernel.threads, blocks, context.options.lean_producer)
    if "issuer_warp" in context.taken:
        plan = replace(plan, producer_threads=max(plan.producer_threads, 2 * WARP))
    if plan.consumer:
        split = f"the producer keeps {plan.producer} registers and the other threads get {plan.consumer}"
        context.remarks.applied(
            "registers", kernel.loc, split + (f", with {blocks} blocks on each SM" if blocks > 1 else "")
        )
    return plan


def _innermost_work(block: Block) -> list[Stmt]:
    """The loops that hold GEMMs themselves, or else the statements of the block."""
    loops = [stmt for stmt in walk(block) if isinstance(stmt, For) and any(isinstance(s, Gemm) for s in stmt.body)]
    return [*loops] or list(block)
