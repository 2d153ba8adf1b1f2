"""Divides an SM's registers between blocks, and a block's between its roles."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.hardware.targets import MAX_REGISTERS, REGISTERS_PER_SM, RESERVED_SHARED, WARP, WARPGROUP
from tilec.ir.context import Context
from tilec.ir.stmt import Block, Gemm, touched, walk

# What a thread needs besides its fragments, for addresses, counters and temporaries.
ROTATION_MARGIN = 16
WGMMA_MARGIN = 32
MMA_MARGIN = 72
GRANULE = 8


@dataclass(frozen=True, slots=True)
class RegisterPlan:
    producer_threads: int = 0
    blocks_per_sm: int | None = None
    at_launch: int | None = None  # these three are set where the producer gives up its registers
    producer: int | None = None
    consumer: int | None = None


def fragment_registers(block: Block, context: Context) -> int:
    fragments = (buffer for buffer in touched(block) if buffer.scope == "fragment")
    return sum(-(-context.fragments[fragment].registers * fragment.dtype.bytes // 4) for fragment in fragments)


def _with_producer(threads: int, blocks: int) -> RegisterPlan:
    if threads % WARPGROUP:  # registers change hands between whole warpgroups only
        return RegisterPlan(WARP, blocks)
    at_launch = REGISTERS_PER_SM // (blocks * (threads + WARPGROUP)) // GRANULE * GRANULE
    if at_launch >= MAX_REGISTERS:
        return RegisterPlan(WARPGROUP, blocks)
    pool = at_launch * (threads + WARPGROUP)
    least_for_producer = 40 if at_launch > 128 else 32 if at_launch > 80 else 24
    consumer = (pool - least_for_producer * WARPGROUP) // threads // GRANULE * GRANULE
    producer = (pool - consumer * threads) // WARPGROUP // GRANULE * GRANULE
    if consumer <= at_launch:
        return RegisterPlan(WARP, blocks)
    return RegisterPlan(WARPGROUP, blocks, at_launch, producer, consumer)


def consumer_registers(threads: int, blocks: int = 1) -> int:
    plan = _with_producer(threads, blocks)
    return plan.consumer or min(MAX_REGISTERS, REGISTERS_PER_SM // (blocks * (threads + plan.producer_threads)))


def plan_registers(consumer: Block, has_producer: bool, shared_bytes: int, context: Context) -> RegisterPlan:
    kernel = context.kernel
    if not has_producer:
        return RegisterPlan(0, kernel.min_blocks_per_sm)
    uses_mma = any(isinstance(stmt, Gemm) and stmt.queue is None for stmt in walk(consumer))
    needed = max(fragment_registers((stmt,), context) for stmt in consumer) + (MMA_MARGIN if uses_mma else WGMMA_MARGIN)
    two_fit = 2 * shared_bytes + RESERVED_SHARED <= context.target.shared_bytes and kernel.threads <= 3 * WARPGROUP
    shares = context.options.share_sm and two_fit and needed <= consumer_registers(kernel.threads, 2)
    blocks = (kernel.min_blocks_per_sm if context.options.share_sm else None) or (2 if shares else 1)
    plan = _with_producer(kernel.threads, blocks)
    if plan.consumer:
        split = f"the producer keeps {plan.producer} registers and the other threads get {plan.consumer}"
        context.remarks.applied("registers", kernel.loc, split + f", with {blocks} blocks on each SM" * (blocks > 1))
    return plan
