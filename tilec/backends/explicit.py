"""Lowers the synchronisation and the copies that a program writes by hand."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

from tilec.backends import atoms, clusters, library, wgmma
from tilec.backends.addresses import is_inside
from tilec.backends.calls import Comment, Helper, helper, pointer, run
from tilec.backends.election import elected
from tilec.backends.state import Site, lower_instruction, unrolled
from tilec.backends.tma import fence_for, issue_boxes
from tilec.backends.vectors import cp_async
from tilec.hardware.targets import Feature
from tilec.hardware.tcgen05 import PAIR
from tilec.ir import explicit as ir
from tilec.ir.buffer import PRIVATE_SCOPES, unflatten
from tilec.ir.expr import Expr, Var, all_of, eq, lt, op
from tilec.ir.stmt import Block, Stmt, guarded, squeezed, touched, walk
from tilec.math import cdiv
from tilec.selection.tma_copies import tensor_copy_of

__all__ = ["atoms", "prologue"]  # importing `atoms` registers its lowerings

_NAMED_ARRIVE = helper("""
    DEVICE void named_barrier_arrive(int number, int threads) {
      asm volatile("bar.arrive %0, %1;" :: "r"(number), "r"(threads) : "memory");
    }
""")
_LAUNCH_DEPENDENTS = helper('DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }')
_AWAIT_PREDECESSOR = helper('DEVICE void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }')
_SYNC_GRID = helper("""
    // The driver gives a cooperative launch a counter. The blocks' shares add up to a flip of its top bit.
    DEVICE void sync_grid() {
      __syncthreads();
      if (threadIdx.x == 0) {
        unsigned high, low, before, now;
        asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
        const unsigned long long counter = ((unsigned long long)high << 32 | low) + 4;
        const unsigned others = gridDim.x * gridDim.y * gridDim.z - 1;
        const unsigned share = (blockIdx.x | blockIdx.y | blockIdx.z) == 0 ? 0x80000000u - others : 1;
        asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(share) : "memory");
        do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
        while ((int)(now ^ before) >= 0);
      }
      __syncthreads();
    }
""")
_MAP_TO_RANK = helper("""
    DEVICE void* map_shared_rank(void* own, int rank) {
      asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
      return own;
    }
""")
_STORE_REMOTE = helper(
    """
    template <class Vector> DEVICE void store_in_block(int rank, void* to, const void* from) {
      *(Vector*)map_shared_rank(to, rank) = *(const Vector*)from;
    }
    """,
    _MAP_TO_RANK,
)


def prologue(body: Block, site: Site) -> Block:
    """What all the launch's threads run first."""
    context, used = site.context, touched(body)
    setup: list[Stmt] = [
        run(library.MBARRIER_INIT(pointer(array[number,]), count), barriers.loc)
        for array, barriers in context.kernel.mbarriers.items()
        if array in used
        for number, count in enumerate(barriers.counts)
    ]
    loc, in_cluster = context.kernel.loc, math.prod(context.kernel.cluster) > 1
    if setup and context.target.has(Feature.TMA):
        maps = (run(library.PREFETCH_MAP(tensor_map), loc) for tensor_map in site.tensor_maps.values())
        setup = [*maps, *setup, run(library.MBARRIER_INIT_FENCE(), loc)]
    # Another block's shared memory exists only once that block has started.
    if in_cluster and (setup or any(isinstance(stmt, ir.RemoteCopy) for stmt in walk(body))):
        meet = [clusters.CLUSTER_ARRIVE(), clusters.CLUSTER_WAIT()]
    else:
        meet = [library.SYNC_BLOCK()] if setup else []
    return *(guarded(eq(site.thread, 0), setup, loc) if setup else ()), *(run(call, loc) for call in meet)


@lower_instruction.register
def _mbarrier_op(stmt: ir.MbarrierOp, site: Site, _: Any) -> Block:
    barrier, values = pointer(stmt.barrier), [] if stmt.value is None else [stmt.value]
    if stmt.rank is not None:
        call = _remote_arrive(stmt.cluster_scope)(barrier, stmt.rank)
    elif stmt.kind == "wait":
        call = _wait(site.context.target.has(Feature.TMA), stmt.cluster_scope)(barrier, *values)
    elif stmt.kind == "arrive":
        call = library.MBARRIER_ARRIVE(barrier, True)
    elif stmt.kind == "arrive_after_copies":
        call = library.MBARRIER_ARRIVE_AFTER_COPIES(barrier)
    else:
        call = (library.MBARRIER_ADD_BYTES if stmt.kind == "expect" else library.MBARRIER_EXPECT)(barrier, *values)
    done = (run(call, stmt.loc),)
    return guarded(elected(site), done, stmt.loc) if stmt.elected else done


@functools.cache
def _wait(may_sleep: bool, cluster_scope: bool) -> Helper:
    if may_sleep and not cluster_scope:
        return library.MBARRIER_WAIT
    name, opcode = ("wait_in_cluster", "try_wait.parity.acquire.cluster") if may_sleep else ("poll", "test_wait.parity")
    return helper(
        f"""
        DEVICE void mbarrier_{name}(void* barrier, int parity) {{
          asm volatile("{{ .reg .pred p; again: mbarrier.{opcode}.shared::cta.b64 p, [%0], %1; @!p bra again; }}"
                       :: "r"(shared_address(barrier)), "r"(parity) : "memory");
        }}""",
        library.SHARED_ADDRESS,
    )


@functools.cache
def _remote_arrive(cluster_scope: bool) -> Helper:
    order = ".release.cluster" if cluster_scope else ""
    return helper(
        f"""
        DEVICE void mbarrier_{"release" if cluster_scope else "arrive"}_in_block(void* barrier, int rank) {{
          asm volatile("{{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
                       "mbarrier.arrive{order}.shared::cluster.b64 _, [remote]; }}"
                       :: "r"(shared_address(barrier)), "r"(rank) : "memory");
        }}""",
        library.SHARED_ADDRESS,
    )


@lower_instruction.register
def _named_arrive(stmt: ir.NamedArrive, site: Site, _: Any) -> Block:
    return (run(_NAMED_ARRIVE(stmt.number, stmt.count), stmt.loc),)


@lower_instruction.register
def _cluster_barrier(stmt: ir.ClusterBarrier, site: Site, _: Any) -> Block:
    arrive = clusters.CLUSTER_ARRIVE(template="true" if stmt.kind == "arrive_relaxed" else None)
    calls = {"wait": [clusters.CLUSTER_WAIT()], "sync": [arrive, clusters.CLUSTER_WAIT()]}.get(stmt.kind, [arrive])
    return tuple(run(call, stmt.loc) for call in calls)


@lower_instruction.register
def _epilogue_start(stmt: ir.EpilogueStart, site: Site, _: Any) -> Block:
    return (Comment("from here on, tiles lie over the earlier ones", loc=site.context.kernel.loc),)


@lower_instruction.register
def _grid_barrier(stmt: ir.GridBarrier, site: Site, _: Any) -> Block:
    return (run(_SYNC_GRID(), stmt.loc),)


@lower_instruction.register
def _dependent_launch(stmt: ir.DependentLaunch, site: Site, _: Any) -> Block:
    return (run(_LAUNCH_DEPENDENTS() if stmt.kind == "trigger" else _AWAIT_PREDECESSOR(), stmt.loc),)


@lower_instruction.register
def _register_budget(stmt: ir.RegisterBudget, site: Site, _: Any) -> Block:
    return (run((library.GROW_REGISTERS if stmt.grows else library.SHRINK_REGISTERS)(template=stmt.count), stmt.loc),)


@lower_instruction.register
def _commit_group(stmt: ir.CommitGroup, site: Site, _: Any) -> Block:
    return (run(library.WGMMA_COMMIT() if stmt.on == "gemm" else library.CP_ASYNC_COMMIT(), stmt.loc),)


@lower_instruction.register
def _wait_groups(stmt: ir.WaitGroups, site: Site, _: Any) -> Block:
    for_stores = library.TMA_WAIT_READ if stmt.reads_only else library.TMA_WAIT
    wait = {"gemm": library.WGMMA_WAIT, "cp_async": library.CP_ASYNC_WAIT, "tma_store": for_stores}[stmt.on]
    arrays = dict.fromkeys(access.buffer for access in stmt.completed if access.buffer.scope in PRIVATE_SCOPES)
    return run(wait(template=stmt.pending), stmt.loc), *(wgmma.pin(array, site.context, stmt.loc) for array in arrays)


@lower_instruction.register
def _cp_async(stmt: ir.CpAsync, site: Site, _: Any) -> Block:
    count = stmt.nbytes // stmt.src.dtype.bytes
    last = stmt.src.buffer[(*stmt.src.args[:-1], stmt.src.args[-1] + count - 1)] if stmt.src.args else stmt.src
    inside = all_of(dict.fromkeys([stmt.condition, is_inside(stmt.src), is_inside(last)]))
    return (run(cp_async(stmt.dst, stmt.src, inside, stmt.nbytes), stmt.loc),)


@lower_instruction.register
def _tma_copy(stmt: ir.TmaCopy, site: Site, _: Any) -> Block:
    copy, loc = tensor_copy_of(stmt, site.context), stmt.loc
    issue = issue_boxes(copy, site, stmt.barrier, stmt.for_pair)
    if stmt.multicast is not None:
        rank, for_all = (
            clusters.CLUSTER_RANK(),
            issue_boxes(replace(copy, multicast=stmt.multicast), site, stmt.barrier, stmt.for_pair),
        )
        alone = guarded(eq(op("and", op("shr", stmt.multicast, rank), 1), 0), issue, loc)
        issue = guarded(eq(op("ffs", stmt.multicast) - 1, rank), for_all, loc, alone)
    if stmt.barrier is None:
        issue = *issue, run(library.TMA_COMMIT(), loc)
    else:
        blocks = PAIR if stmt.for_pair else 1
        nbytes = blocks * math.prod(stmt.tile.extents) * stmt.tile.buffer.dtype.bytes
        expect = run(library.MBARRIER_ADD_BYTES(pointer(stmt.barrier), nbytes), loc)
        issue = *guarded(eq(clusters.CLUSTER_RANK() % blocks, 0), [expect], loc), *issue
    return Comment(loc=loc), *guarded(
        elected(site, stmt.scope), (*fence_for(copy, site.context, is_by_hand=True), *issue), loc
    )


@lower_instruction.register
def _remote_copy(stmt: ir.RemoteCopy, site: Site, _: Any) -> Block:
    *outer, length = [n for n in stmt.src.extents if n != 1] or [1]
    at = [Var.counter("i", n) for n in (*outer, length)]
    width = min(site.context.run_length(squeezed(side, at), at[-1], length) for side in (stmt.src, stmt.dst))
    vectors, loc = math.prod(outer) * length // width, stmt.loc
    vector_type = library.VECTOR_TYPES.get(width * stmt.src.buffer.dtype.bytes, "unsigned char")

    def iteration(number: Expr) -> Block:
        vector = number * site.threads.size + site.thread
        *rows, column = unflatten(vector, (*outer, length // width))
        src, dst = (pointer(squeezed(side, [*rows, column * width])) for side in (stmt.src, stmt.dst))
        return guarded(lt(vector, vectors), [run(_STORE_REMOTE(stmt.rank, dst, src, template=vector_type), loc)], loc)

    return Comment(loc=loc), *unrolled("trip", cdiv(vectors, site.threads.size), iteration, loc, "serial")
