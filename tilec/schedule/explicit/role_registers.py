"""Hands the registers of a hand-written loading warpgroup to the others, as the compiler's own producer does.

ptxas needs each role's code apart for that, so the loops and branches that the roles share are repeated in each. Legal
since every thread still runs the same statements in the same order.

>>> from tests.passes import show
>>> show("divide_registers", '''
... full = T.alloc_barrier(128)
... for k in T.serial(2):
...     with T.ws(1):
...         T.barrier_arrive(full)
...     with T.ws(0):
...         T.barrier_wait(full, k)
...         T.fill(acc, k)
...         T.copy(acc, C[k * 64, 0])
... ''', threads=256, role_registers=True)
+ on threads 128 to 255:
+   RegisterBudget(32, False)
    for k in range(2):
-   on threads 128 to 255:
      MbarrierOp('arrive', full[0])
  on threads 0 to 127:
+   RegisterBudget(224, True)
+   for k in range(2):
      MbarrierOp('wait', full[0], value=k)
      parallel acc[i, j] = float32(k)
      parallel C[k * 64 + i, j] = acc[i, j]
"""

from __future__ import annotations

from tilec.analysis.liveness import Liveness
from tilec.analysis.slicing import escapes, without_dead_code
from tilec.hardware.registers import RegisterPlan, with_producer
from tilec.hardware.targets import WARPGROUP, Feature
from tilec.ir.context import Context, Threads
from tilec.ir.explicit import RegisterBudget
from tilec.ir.stmt import LOOPS, Block, If, Jump, Let, OnThreads, Parallel, Stmt, rebound, touched, walk
from tilec.schedule.memory.registers import SPARE_WITH_WGMMA, can_share_sm


def divide_registers(body: Block, shared_bytes: int, context: Context) -> tuple[Block, RegisterPlan | None]:
    kernel = context.kernel
    if not context.target.has(Feature.TMA) or context.tmem or kernel.role_registers or kernel.min_blocks_per_sm:
        return body, None
    start = max((at + 1 for at, stmt in enumerate(body) if not _only_holds_roles(stmt)), default=0)
    common, divided = body[:start], body[start:]
    roles = {threads: _code_of(threads, divided) for threads in _ranges(divided)}
    loaders = [threads for threads, code in roles.items() if not _holds_arrays(code)]
    if escapes(common) or _holds_arrays(common) or not _are_warpgroups(list(roles), context):
        return body, None
    if len(loaders) != 1 or loaders[0].size != WARPGROUP or len(roles) < 2:
        return body, None

    threads = kernel.threads - WARPGROUP
    gathers = any(isinstance(stmt, Parallel) for stmt in walk(roles[loaders[0]]))
    shares = context.options.share_sm and can_share_sm(body, threads, shared_bytes, context, gathers)
    plan = with_producer(threads, 2 if shares else 1, gathers=gathers)
    if not (plan.at_launch and plan.producer and plan.consumer):
        return body, None
    needed = Liveness(body, context).registers(body) + SPARE_WITH_WGMMA
    doubt = None if needed > plan.at_launch else f"the {plan.at_launch} that every thread can have are enough"
    benefit = f"{loaders[0]} keep {plan.producer} registers and the others get {plan.consumer}"
    benefit += ", with 2 blocks on each SM" if shares else ""
    if not context.decide("role_registers", kernel.loc, benefit, doubt=doubt):
        return body, None
    apart = []
    for threads_of_role, code in roles.items():
        grows = threads_of_role not in loaders
        budget = RegisterBudget(plan.consumer if grows else plan.producer, grows=grows, loc=kernel.loc)
        apart.append(OnThreads(*threads_of_role, (budget, *code), loc=kernel.loc))
    return (*common, *apart), RegisterPlan(0, plan.blocks_per_sm, plan.at_launch, plan.producer, plan.consumer)


def _only_holds_roles(stmt: Stmt) -> bool:
    if isinstance(stmt, (*LOOPS, If)):
        return all(_only_holds_roles(inner) for block in stmt.blocks for inner in block)
    return isinstance(stmt, OnThreads | Jump) or type(stmt) is Let


def _ranges(block: Block) -> list[Threads]:
    """Of the outermost roles."""
    found: list[Threads] = []
    for stmt in block:
        if isinstance(stmt, OnThreads):
            found.append(Threads(stmt.first, stmt.count))
        else:
            found += (threads for inner in stmt.blocks for threads in _ranges(inner))
    return list(dict.fromkeys(found))


def _are_warpgroups(roles: list[Threads], context: Context) -> bool:
    """Whether they divide the block among them, and split no warpgroup."""
    ends = [0, *(threads.end for threads in sorted(roles))]
    tiles_the_block = ends == [*(threads.first for threads in sorted(roles)), context.kernel.threads]
    return tiles_the_block and all(threads.are_whole(WARPGROUP) for threads in roles)


def _code_of(threads: Threads, block: Block) -> Block:
    def own(block: Block) -> Block:
        code: list[Stmt] = []
        for stmt in block:
            if not isinstance(stmt, OnThreads):
                code.append(stmt.map_blocks(own))
            elif (stmt.first, stmt.count) == threads:
                code += stmt.body
        return tuple(code)

    return rebound(without_dead_code(own(block)))


def _holds_arrays(block: Block) -> bool:
    return any(x.scope == "fragment" or (x.scope == "local" and x.size > 1) for x in touched(block))
