"""The schedule of one kernel, and the order in which it is decided."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.ir.context import Context
from tilec.ir.expr import Expr, Var
from tilec.ir.stmt import Block
from tilec.schedule.barriers import insert_barriers
from tilec.schedule.block_order import bind_block_indices
from tilec.schedule.channels import form_channels
from tilec.schedule.explicit import resolve_explicit
from tilec.schedule.map_updates import update_tensor_maps
from tilec.schedule.prefetch import make_loads_asynchronous, prefetch_loads
from tilec.schedule.registers import RegisterPlan, plan_registers
from tilec.schedule.roles import split_roles
from tilec.schedule.rotation import rotate_loops
from tilec.schedule.storage import Storage, plan_storage
from tilec.schedule.stores import store_by_tma
from tilec.schedule.waits import insert_waits


@dataclass(frozen=True)
class Schedule:
    grid: tuple[Expr, Expr, Expr]
    launched: tuple[Var, Var, Var]  # the hardware's block indices
    threads: int  # with the producer's
    producer: Block
    consumer: Block
    storage: Storage
    registers: RegisterPlan
    dependent_launch: bool


def schedule(body: Block, context: Context) -> Schedule:
    kernel = context.kernel
    x, y, z = (Var.like(f"block_{axis}", var) for axis, var in zip("xyz", kernel.block, strict=True))
    body = bind_block_indices(body, (x, y, z), context)
    for decide in (
        resolve_explicit, form_channels, prefetch_loads, make_loads_asynchronous, store_by_tma, rotate_loops,
        update_tensor_maps,
    ):  # fmt: skip
        body = decide(body, context)
    producer, consumer = split_roles(body)
    storage = plan_storage(consumer, context)
    consumer = insert_barriers(insert_waits(consumer, storage, context), storage, context)
    registers = plan_registers(consumer, bool(producer), storage.nbytes, context)
    dependent_launch = bool(producer) and context.options.dependent_launch
    if dependent_launch:
        context.remarks.applied(
            "dependent launch", kernel.loc, "the block sets itself up while the previous kernel ends"
        )
    threads = kernel.threads + registers.producer_threads
    return Schedule(kernel.grid, (x, y, z), threads, producer, consumer, storage, registers, dependent_launch)
