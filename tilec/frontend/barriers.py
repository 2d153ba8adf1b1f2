"""Synchronisation by hand: mbarriers, named, cluster and grid barriers, register budgets and dependent launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilec.analysis.slicing import needs
from tilec.dtypes import int32, uint64
from tilec.errors import ProgramError
from tilec.frontend.buffers import Element, Tile
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import error, here, operation
from tilec.frontend.memory import allocate
from tilec.frontend.scalar import Scalar, convert, index, static_bool, static_int, wrap
from tilec.hardware.targets import NAMED_BARRIERS, WARP
from tilec.ir import explicit as ir
from tilec.ir.buffer import flatten
from tilec.ir.expr import Expr, Load, as_int, eq, op
from tilec.ir.program import Mbarriers, RoleRegisters
from tilec.ir.scheduled import ProxyFence
from tilec.ir.stmt import Block, Let, Parallel, Stmt, transform, walk, written
from tilec.layout.shared import SharedLayout

__all__ = [
    "alloc_barrier", "alloc_cluster_barrier", "annotate_consumer_reg_alloc", "annotate_producer_reg_dealloc",
    "barrier_arrive", "barrier_wait", "block_rank_in_cluster", "cluster_arrive", "cluster_arrive_relaxed",
    "cluster_sync", "cluster_wait", "cp_async_barrier_noinc", "dec_max_nreg", "disable_warp_group_reg_alloc",
    "fence_proxy_async", "inc_max_nreg", "mbarrier_arrive", "mbarrier_arrive_expect_tx", "mbarrier_expect_tx",
    "mbarrier_wait_parity", "named_barrier_arrive", "no_set_max_nreg", "pdl_sync", "pdl_trigger", "set_max_nreg",
    "shuffle_elect", "sync_grid",
]  # fmt: skip

_MOST_COUNTED = (1 << 20) - 1  # arrivals or bytes
_BUDGETS = range(ir.SMALLEST_BUDGET, ir.LARGEST_BUDGET + 1, 8)


def issue(what: str, *statements: Stmt) -> None:
    """Adds statements that threads run as themselves, and not for an iteration."""
    builder = current()
    builder.kernel(what)
    if builder.in_parallel:
        raise error(f"{what} cannot stand inside T.Parallel, whose iterations belong to no thread", "Use T.serial.")
    builder.emit(*statements)


def as_int32(value: Any, what: str) -> Expr:
    return convert(index(value, what), int32)


def as_mbarrier(value: Any) -> Load:
    place = value.data.place if isinstance(value, Tile) else value.place if isinstance(value, Element) else None
    if place is None or place.buffer not in current().kernel("an mbarrier").mbarriers:
        named = ["A name given to `bars[i]` holds a value, not the barrier; write `bars[i]` here."]
        raise error(f"`{value!r}` is not a barrier from T.alloc_barrier", *named * isinstance(value, Scalar))
    return place


def as_rank(value: Any, what: str) -> Expr:
    rank, blocks = as_int32(value, what), math.prod(current().kernel().cluster)
    if rank.lo >= blocks or rank.hi < 0:
        raise error(f"{what} is {rank!r}, but the cluster has blocks 0 to {blocks - 1}", "See T.ClusterKernel.")
    return rank


@operation
def alloc_barrier(arrive_count: int | Sequence[int]) -> Tile:
    """An array of mbarriers, one for each arrival count in a list. `bars` alone means `bars[0]`."""
    given = arrive_count if isinstance(arrive_count, list | tuple) else [arrive_count]
    counts = tuple(static_int(count, "an arrival count", least=1) for count in given)
    if max(counts, default=0) > _MOST_COUNTED:
        raise error(f"an mbarrier counts at most {_MOST_COUNTED:,} arrivals, not {max(counts):,}")
    array, draft = allocate(len(counts), uint64, "shared"), current().kernel()
    draft.mbarriers[array] = Mbarriers(counts, here())
    draft.layouts[array] = SharedLayout(array.extents, uint64.bytes, aligned_to=uint64.bytes), here()
    return Tile(array)


@operation
def alloc_cluster_barrier(arrive_count: int | Sequence[int]) -> Tile:
    """As `alloc_barrier`. Where a pair of blocks multiplies together, both blocks' loads arrive on the even one's."""
    barriers, mbarriers = alloc_barrier(arrive_count), current().kernel().mbarriers
    mbarriers[barriers.source] = replace(mbarriers[barriers.source], for_cluster=True)
    return barriers


@operation
def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Waits until the phase with this parity completes. On a new barrier, a wait for 1 passes at once."""
    value = as_int32(parity, "a parity")
    if value.lo > 1 or value.hi < 0:
        raise error(
            f"a parity is 0 or 1, not {value!r}", "The phases of a barrier have the parities 0, 1, 0, and so on."
        )
    lowest_bit = value if value.lo >= 0 and value.hi <= 1 else op("and", value, 1)
    issue("a wait", ir.MbarrierOp("wait", as_mbarrier(mbarrier), lowest_bit, loc=here()))


@operation
def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """Each thread that runs this arrives once: in its own block, or in the block `cta_id` of the cluster."""
    rank = None if cta_id is None else as_rank(cta_id, "cta_id")
    issue("an arrival", ir.MbarrierOp("arrive", as_mbarrier(mbarrier), rank=rank, loc=here()))


barrier_wait, barrier_arrive = mbarrier_wait_parity, mbarrier_arrive


def _bytes(tx: Any) -> Expr:
    nbytes = as_int32(tx, "a number of bytes")
    if nbytes.hi < 0 or nbytes.lo > _MOST_COUNTED:
        raise error(f"an mbarrier expects 0 to {_MOST_COUNTED:,} bytes, not {nbytes!r}")
    return nbytes


@operation
def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Each thread that runs this adds `tx` to the bytes that the phase waits for. T.tma_copy adds its own."""
    issue("T.mbarrier_expect_tx", ir.MbarrierOp("expect", as_mbarrier(mbarrier), _bytes(tx), loc=here()))


@operation
def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Adds expected bytes, and arrives."""
    issue("an arrival", ir.MbarrierOp("arrive_expect", as_mbarrier(mbarrier), _bytes(tx), loc=here()))


@operation
def cp_async_barrier_noinc(barrier: Any) -> None:
    """Each thread arrives once its cp.async copies so far have landed."""
    issue("an arrival", ir.MbarrierOp("arrive_after_copies", as_mbarrier(barrier), loc=here()))


@operation
def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    """Counts these threads towards `T.sync_threads(barrier_id, thread_count)`, without waiting."""
    number, count = as_int32(barrier_id, "barrier_id"), as_int32(thread_count, "thread_count")
    if number.hi < 0 or number.lo >= NAMED_BARRIERS:
        raise error(f"barriers are numbered from 0 to {NAMED_BARRIERS - 1}, not {number!r}")
    if (as_int(count) or 0) % WARP or count.hi <= 0 or count.lo > current().kernel().threads:
        raise error(f"thread_count is a multiple of {WARP}, up to the block's threads; it is {count!r}")
    issue("T.named_barrier_arrive", ir.NamedArrive(number, count, loc=here()))


@operation
def fence_proxy_async() -> None:
    """Makes this thread's stores to shared memory visible to TMA and wgmma."""
    issue("T.fence_proxy_async", ProxyFence(loc=here()))


@operation
def shuffle_elect(thread_extent: int) -> Scalar:
    """True in the first of each `thread_extent` threads, or with 0 in the first of the block."""
    thread, extent = current().kernel("T.shuffle_elect").thread, static_int(thread_extent, "thread_extent", least=0)
    return Scalar(eq(thread % extent if extent else thread, 0))


def _budget(reg_count: Any) -> int:
    if (count := static_int(reg_count, "a register budget")) not in _BUDGETS:
        raise error(f"a register budget is a multiple of 8 from {_BUDGETS[0]} to {_BUDGETS[-1]}, not {count}")
    return count


@operation
def set_max_nreg(reg_count: int, is_inc: Any) -> None:
    """`setmaxnreg`: raises or lowers the registers of each thread of these warpgroups."""
    issue("a register budget", ir.RegisterBudget(_budget(reg_count), static_bool(is_inc, "is_inc"), loc=here()))


@operation
def inc_max_nreg(reg_count: int) -> None:
    """Raises this warpgroup's registers to `reg_count` a thread, once others have released enough.

    An impossible budget is an error. Budgets are dropped if the threads already have 255 registers.
    """
    set_max_nreg(reg_count, True)


@operation
def dec_max_nreg(reg_count: int) -> None:
    """Lowers this warpgroup's registers to `reg_count` a thread."""
    set_max_nreg(reg_count, False)


@operation
def annotate_producer_reg_dealloc(reg_count: int = 24) -> None:
    """The registers of each thread of a producer that the compiler adds."""
    draft = current().kernel("a register budget")
    consumer = draft.role_registers.consumer if draft.role_registers else None
    draft.role_registers = RoleRegisters(_budget(reg_count), consumer, here())


@operation
def annotate_consumer_reg_alloc(reg_count: int = 240) -> None:
    """The registers of each of the program's own threads, if the compiler adds a producer."""
    draft = current().kernel("a register budget")
    producer = draft.role_registers.producer if draft.role_registers else None
    draft.role_registers = RoleRegisters(producer, _budget(reg_count), here())


@operation
def no_set_max_nreg() -> None:
    """Stops the compiler from moving registers from its producer to the consumers."""
    current().kernel("T.no_set_max_nreg").role_registers = RoleRegisters(None, None, here())


disable_warp_group_reg_alloc = no_set_max_nreg


@operation
def block_rank_in_cluster() -> Any:
    """The block's number within its cluster, x fastest."""
    draft = current().kernel("T.block_rank_in_cluster")
    within = [block % extent for block, extent in zip(draft.block, draft.cluster, strict=True)]
    return wrap(flatten(within[::-1], draft.cluster[::-1]))


@operation
def cluster_sync() -> None:
    """Waits for all threads of the cluster."""
    issue("T.cluster_sync", ir.ClusterBarrier("sync", loc=here()))


@operation
def cluster_arrive() -> None:
    """The first half of `cluster_sync`."""
    issue("T.cluster_arrive", ir.ClusterBarrier("arrive", loc=here()))


@operation
def cluster_arrive_relaxed() -> None:
    """An arrival that promises nothing about earlier stores."""
    issue("T.cluster_arrive_relaxed", ir.ClusterBarrier("arrive_relaxed", loc=here()))


@operation
def cluster_wait() -> None:
    """The second half of `cluster_sync`."""
    issue("T.cluster_wait", ir.ClusterBarrier("wait", loc=here()))


@operation
def sync_grid() -> None:
    """Waits for all threads of the launch, whose blocks must all fit the GPU at once."""
    current().emit(ir.GridBarrier(loc=here()))


def split_at_grid_barriers(body: Block) -> Block:
    """A parallel loop with a grid barrier in it is one loop before the barrier, and another after."""

    def rule(loop: Stmt) -> Block:
        if not isinstance(loop, Parallel) or not (found := [s for s in walk([loop]) if isinstance(s, ir.GridBarrier)]):
            return (loop,)
        at = loop.body.index(found[0]) if found[0] in loop.body else 0
        before, after = loop.body[:at], loop.body[at + 1 :]
        names = tuple(stmt for stmt in before if isinstance(stmt, Let) and not stmt.value.reads_memory)
        lost: set[object] = {var for stmt in before if stmt not in names for var in stmt.binds}
        lost |= {buffer for buffer in written(before) if buffer.scope == "local"}
        if found[0] not in loop.body or any(need in lost for stmt in walk((*names, *after)) for need in needs(stmt)):
            raise ProgramError(
                "T.sync_grid can stand in T.Parallel only directly, with values passed across it in fragments",
                found[0].loc,
                "End the loop before it, and start another after.",
            )
        return replace(loop, body=before), found[0], *rule(replace(loop, body=names + after))

    return transform(body, rule) if any(isinstance(stmt, ir.GridBarrier) for stmt in walk(body)) else body


@operation
def pdl_trigger() -> None:
    """Lets the next kernel of the stream start."""
    issue("T.pdl_trigger", ir.DependentLaunch("trigger", loc=here()))


@operation
def pdl_sync() -> None:
    """Lets this kernel start early, and waits here until the previous one has ended."""
    issue("T.pdl_sync", ir.DependentLaunch("wait", loc=here()))
