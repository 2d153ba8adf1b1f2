"""The device functions of clusters and persistent blocks."""

from __future__ import annotations

from tilec.backends.calls import helper
from tilec.backends.library import SHARED_ADDRESS
from tilec.ir.expr import Expr, eq
from tilec.ir.launch import TILE_COUNTERS

CLUSTER_RANK = helper("""
    DEVICE int cluster_rank() { int rank; asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank)); return rank; }
""")
CLUSTER_ARRIVE = helper("""
    template <bool RELAXED = false> DEVICE void cluster_arrive() {
      if constexpr (RELAXED) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
      else asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
    }
""")
CLUSTER_WAIT = helper('DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }')
ARRIVE_IN_EACH_BLOCK = helper(
    """
    // Lane r arrives in block r. Handing back a stage that was only read needs no fence across the cluster.
    template <int BLOCKS> DEVICE void mbarrier_arrive_in_each_block(void* barrier, int lane) {
      asm volatile("{ .reg .pred p; .reg .u32 remote; setp.lt.u32 p, %1, %2; "
                   "@p mapa.shared::cluster.u32 remote, %0, %1; "
                   "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                   :: "r"(shared_address(barrier)), "r"(lane), "n"(BLOCKS) : "memory");
    }
    """,
    SHARED_ADDRESS,
)
TRY_CANCEL = helper(
    """
    // Asks for the work of a cluster that has yet to start. The answer's 16 bytes land like those of a TMA load.
    template <bool FOR_ALL_BLOCKS> DEVICE void try_cancel_launch(void* answer, void* barrier) {
      if constexpr (FOR_ALL_BLOCKS)
        asm volatile("clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
                     ".multicast::cluster::all.b128 [%0], [%1];"
                     :: "r"(shared_address(answer)), "r"(shared_address(barrier)) : "memory");
      else
        asm volatile("clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%0], [%1];"
                     :: "r"(shared_address(answer)), "r"(shared_address(barrier)) : "memory");
    }
    """,
    SHARED_ADDRESS,
)
CANCELLED_BLOCK = helper(
    """
    // The first block of the cluster that an answer has cancelled, or -1.
    DEVICE int cancelled_block(const void* answer) {
      int block = -1;
      asm volatile("{ .reg .b64 low, high; .reg .b128 answer; .reg .pred p; "
                   "ld.shared.v2.b64 {low, high}, [%1]; mov.b128 answer, {low, high}; "
                   "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer; "
                   "@p clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %0, answer; }"
                   : "+r"(block) : "r"(shared_address(answer)) : "memory");
      return block;
    }
    """,
    SHARED_ADDRESS,
)
GRID_SIZE = helper("DEVICE int grid_size() { return gridDim.x; }")
DRAW_TILE = helper(f"""
    // A launch draws exactly `count` times, which leaves its counter at zero for the next.
    __device__ unsigned tile_counters[{TILE_COUNTERS}];
    DEVICE int draw_tile(int slot, int count) {{ return atomicInc(&tile_counters[slot], count - 1); }}
""")


def is_even_block() -> Expr:
    """The first of a cluster, which in a pair is the even one."""
    return eq(CLUSTER_RANK(), 0)
