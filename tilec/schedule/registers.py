"""Estimates the registers that a thread needs, and so how many blocks can share an SM."""

from __future__ import annotations

from tilec.hardware.registers import RegisterPlan as RegisterPlan
from tilec.hardware.registers import consumer_registers, with_producer
from tilec.hardware.targets import RESERVED_SHARED, WARPGROUP
from tilec.ir.context import Context
from tilec.ir.stmt import Block, For, Gemm, Stmt, touched, walk

# What a thread needs besides its fragments, for addresses, counters and temporaries.
ROTATION_MARGIN = 16
WGMMA_MARGIN = 32
MMA_MARGIN = 72


def fragment_registers(block: Block, context: Context) -> int:
    fragments = (buffer for buffer in touched(block) if buffer.scope == "fragment")
    return sum(-(-context.fragments[fragment].registers * fragment.dtype.bytes // 4) for fragment in fragments)


def plan_registers(consumer: Block, has_producer: bool, shared_bytes: int, context: Context) -> RegisterPlan:
    kernel = context.kernel
    if not has_producer:
        return RegisterPlan(0, kernel.min_blocks_per_sm)
    uses_mma = any(isinstance(stmt, Gemm) and stmt.queue is None for stmt in walk(consumer))
    needed = max(fragment_registers((loop,), context) for loop in _innermost_work(consumer)) + (
        MMA_MARGIN if uses_mma else WGMMA_MARGIN
    )
    two_fit = 2 * shared_bytes + RESERVED_SHARED <= context.target.shared_bytes and kernel.threads <= 3 * WARPGROUP
    # ptxas fits a single wgmma into the registers of the launch, whatever its warps are given later.
    widest = max(
        (s.mnk[1] // s.plan.warps_n for s in walk(consumer) if isinstance(s, Gemm) and s.plan and s.queue), default=0
    )
    two_fit &= min(widest, 256) // 2 + WGMMA_MARGIN <= (with_producer(kernel.threads, 2).at_launch or 0) or not widest
    shares = context.options.share_sm and two_fit and needed <= consumer_registers(kernel.threads, 2)
    blocks = (kernel.min_blocks_per_sm if context.options.share_sm else None) or (2 if shares else 1)
    plan = with_producer(kernel.threads, blocks)
    if plan.consumer:
        split = f"the producer keeps {plan.producer} registers and the other threads get {plan.consumer}"
        context.remarks.applied("registers", kernel.loc, split + f", with {blocks} blocks on each SM" * (blocks > 1))
    return plan


def _innermost_work(block: Block) -> list[Stmt]:
    """The loops that hold GEMMs themselves, or else the statements of the block."""
    loops = [stmt for stmt in walk(block) if isinstance(stmt, For) and any(isinstance(s, Gemm) for s in stmt.body)]
    return [*loops] or list(block)
