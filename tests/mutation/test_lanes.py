"""Mutants within one warp: a barrier or a wait that leaves some of the lanes out."""

import numpy as np
import pytest

from tests.sim.support import ORDERS, run
from tilec import sim

SOURCE = r"""
extern "C" __global__ void halves(int partner, int* out) {
  __shared__ int tile[32];
  int lane = threadIdx.x;
  tile[lane] = lane;
  __syncwarp(lane < 16 ? 0xffffu : 0xffff0000u);
  out[lane] = tile[lane ^ partner];
}

extern "C" __global__ void halves_overwrite(int partner, int* out) {
  __shared__ int tile[32];
  int lane = threadIdx.x;
  tile[lane] = lane;
  __syncwarp();
  out[lane] = tile[lane ^ partner];
  __syncwarp(lane < 16 ? 0xffffu : 0xffff0000u);
  tile[lane] = -1;
}

extern "C" __global__ void one_lane_waits(int partner, int* out) {
  __shared__ int tile[32];
  __shared__ unsigned long long ready;
  unsigned at = __cvta_generic_to_shared(&ready);
  int lane = threadIdx.x % 32;
  if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], 32;" :: "r"(at) : "memory");
  __syncthreads();
  if (threadIdx.x >= 32) {
    tile[lane] = lane;
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(at) : "memory");
    return;
  }
  if (lane == 0)
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra again; }"
                 :: "r"(at) : "memory");
  if (partner < 16) __syncwarp();
  out[lane] = tile[lane ^ partner];
}
"""


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("entry", "block"), [("halves", 32), ("halves_overwrite", 32), ("one_lane_waits", 64)])
def test_only_the_lanes_that_take_part_are_ordered(entry, block, order):
    out = np.full(32, -1, np.int32)
    run(SOURCE, entry, 8, out, block=block, order=order)
    np.testing.assert_array_equal(out, np.arange(32) ^ 8)
    with pytest.raises(sim.RaceError, match="race on"):
        run(SOURCE, entry, 16, out, block=block, order=order)
