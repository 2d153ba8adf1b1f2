"""How an SM's registers divide between its blocks, and a block's between its roles."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.hardware.targets import MAX_REGISTERS, REGISTERS_PER_SM, WARP, WARPGROUP

GRANULE = 8
GATHER_REGISTERS = 16


@dataclass(frozen=True, slots=True)
class RegisterPlan:
    producer_threads: int = 0
    blocks_per_sm: int | None = None
    at_launch: int | None = None  # these three are set where the producer gives up its registers
    producer: int | None = None
    consumer: int | None = None


def with_producer(threads: int, blocks: int, lean: bool = False, gathers: bool = False) -> RegisterPlan:
    """A lean producer keeps the fewest registers that it can have, in which it may spill. One that gathers needs more.

    >>> with_producer(threads=256, blocks=1)
    RegisterPlan(producer_threads=128, blocks_per_sm=1, at_launch=168, producer=40, consumer=232)
    """
    if threads % WARPGROUP:  # registers change hands between whole warpgroups only
        return RegisterPlan(WARP, blocks)
    at_launch = REGISTERS_PER_SM // (blocks * (threads + WARPGROUP)) // GRANULE * GRANULE
    if at_launch >= MAX_REGISTERS:
        return RegisterPlan(WARPGROUP, blocks)
    pool = at_launch * (threads + WARPGROUP)
    least_for_producer = 24 if lean or at_launch <= 80 else 40 if at_launch > 128 else 32
    least_for_producer += GATHER_REGISTERS if gathers else 0
    consumer = (pool - least_for_producer * WARPGROUP) // threads // GRANULE * GRANULE
    producer = (pool - consumer * threads) // WARPGROUP // GRANULE * GRANULE
    if consumer <= at_launch:
        return RegisterPlan(WARPGROUP if gathers else WARP, blocks)
    return RegisterPlan(WARPGROUP, blocks, at_launch, producer, consumer)


def consumer_registers(threads: int, blocks: int = 1, gathers: bool = False) -> int:
    plan = with_producer(threads, blocks, gathers=gathers)
    return plan.consumer or min(MAX_REGISTERS, REGISTERS_PER_SM // (blocks * (threads + plan.producer_threads)))
