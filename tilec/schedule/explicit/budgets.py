"""Checks the register budgets that a program gives its warpgroups. One that cannot be met would wait for ever."""

from __future__ import annotations

from tilec.analysis.uniformity import divergence
from tilec.errors import ProgramError, ResourceError
from tilec.hardware.registers import GRANULE, RegisterPlan
from tilec.hardware.targets import MAX_REGISTERS, REGISTERS_PER_SM, WARP, WARPGROUP
from tilec.ir.context import Context
from tilec.ir.explicit import LARGEST_BUDGET, SMALLEST_BUDGET, RegisterBudget
from tilec.ir.scheduled import ChannelOp
from tilec.ir.stmt import Block, transform, walk


def _at_launch(context: Context, added_threads: int = 0) -> int:
    threads = (context.kernel.threads + added_threads) * (context.kernel.min_blocks_per_sm or 1)
    return REGISTERS_PER_SM // threads // GRANULE * GRANULE


def demanded_registers(body: Block, context: Context) -> RegisterPlan | None:
    """The plan that the program's own budgets need, or that it asks for the compiler's producer and consumers."""
    kernel, wish = context.kernel, context.kernel.role_registers
    blocks = kernel.min_blocks_per_sm or 1
    if any(isinstance(stmt, RegisterBudget) for stmt in walk(body)):
        return RegisterPlan(blocks_per_sm=blocks, at_launch=_at_launch(context))
    if wish is None or not any(isinstance(stmt, ChannelOp) for stmt in walk(body)):
        return None
    at_launch, groups = _at_launch(context, WARPGROUP), kernel.threads // WARPGROUP
    if not (wish.producer or wish.consumer) or kernel.threads % WARPGROUP or at_launch >= MAX_REGISTERS:
        context.remarks.declined("registers", wish.loc, "the producer is one warp, and no registers change hands")
        return RegisterPlan(WARP, blocks)
    producer = wish.producer or SMALLEST_BUDGET
    consumer = wish.consumer or at_launch + (at_launch - producer) // groups // GRANULE * GRANULE
    rises = ([RegisterBudget(consumer, grows=True, loc=wish.loc)] for _ in range(groups))
    _grant([*rises, [RegisterBudget(producer, grows=False, loc=wish.loc)]], at_launch)
    return RegisterPlan(WARPGROUP, blocks, at_launch, producer, min(consumer, LARGEST_BUDGET))


def check_budgets(body: Block, context: Context) -> Block:
    """Drops the budgets of a block so small that each of its threads starts with all that a thread can have."""
    found = [entry for entry in context.walk(body) if isinstance(entry[0], RegisterBudget)]
    if not found:
        return body
    taint = divergence(body, context.kernel.thread)
    requests: list[list[RegisterBudget]] = [[] for _ in range(context.kernel.threads // WARPGROUP)]
    for stmt, _, threads in found:
        assert isinstance(stmt, RegisterBudget)
        if taint.controls(stmt) or not (threads.are_whole(WARPGROUP) and context.block.are_whole(WARPGROUP)):
            raise ProgramError(
                f"registers change hands between whole warpgroups, but this line runs on {threads}"
                f"{' or some of them' if taint.controls(stmt) else ''}, of {context.kernel.threads}",
                stmt.loc,
                f"Give the kernel a multiple of {WARPGROUP} threads, and put the line directly under `with T.ws(...)`.",
            )
        for group in range(threads.first // WARPGROUP, threads.end // WARPGROUP):
            requests[group].append(stmt)
    if (at_launch := _at_launch(context)) < MAX_REGISTERS:
        _grant(requests, at_launch)
        return body
    context.remarks.declined("registers", found[0][0].loc, f"every thread has {MAX_REGISTERS} registers already")
    return transform(body, lambda stmt: [] if isinstance(stmt, RegisterBudget) else [stmt])


def _grant(requests: list[list[RegisterBudget]], at_launch: int) -> None:
    """Plays each warpgroup's requests in order, the smallest rise first."""
    held = [at_launch] * len(requests)
    while waiting := [group for group, queue in enumerate(requests) if queue]:
        group = min(waiting, key=lambda group: requests[group][0].count - held[group])
        request, had = requests[group].pop(0), held[group]
        if request.count != had and request.grows != (request.count > had):
            raise ProgramError(
                f"warpgroup {group} has {had} registers a thread, and cannot "
                f"{'raise' if request.grows else 'lower'} that to {request.count}",
                request.loc,
                f"Use T.{'dec' if request.grows else 'inc'}_max_nreg.",
            )
        held[group] = request.count
        if (excess := sum(held) - at_launch * len(held)) > 0:
            raise ResourceError(
                f"the warpgroups ask for {' + '.join(map(str, held))} registers a thread, "
                f"and have {len(held)} x {at_launch} to share",
                request.loc,
                f"Warpgroup {group} would wait here for ever. Take {excess} off the budgets.",
            )
