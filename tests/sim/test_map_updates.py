"""Tensor maps that a kernel rewrites."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

from tests.sim.support import ORDERS, aligned, run
from tilec import sim

REPLACEMENTS = json.loads((Path(__file__).parents[1] / "vectors" / "tensor_map_replace.json").read_text())


@pytest.mark.parametrize("case", REPLACEMENTS["cases"], ids=lambda case: f"{case['field']}={case['value']}")
def test_replace_changes_the_bits_that_the_card_does(case):
    bits = 64 if case["field"] in ("global_address", "global_stride") else 32
    axis = "" if case["ord"] is None else f"{case['ord']}, "
    ptx = f""".entry edit(.param .u64 map) {{
      .reg .b64 at; ld.param.u64 at, [map];
      tensormap.replace.tile.{case["field"]}.global.b1024.b{bits} [at], {axis}{case["value"]};
    }}"""
    data = aligned(128)
    data[:76] = list(bytes.fromhex(REPLACEMENTS["before"]))
    sim.run_ptx(ptx, [data], grid=1, block=1)
    assert data.tobytes() == bytes.fromhex(case["bytes"]).ljust(128, b"\0")


# Warp 0 points a map at each of two tables in turn. Thread `issuer` loads a box through it, and stores another.
SOURCE = """
enum { RELEASE = 1, BARRIER = 2, ACQUIRE = 4, AWAIT_LOAD = 8, AWAIT_STORE = 16 };
KERNEL retarget(MAP model, u64* slot, u64 first, u64 second, u64 pitch, u32* out, int staged, int issuer, int omit) {
  const u32 bar = shared(1024), copy = shared(896);
  if (TID == issuer) bar_init(bar, 1);
  for (int i = TID; i < 32; i += 64) view<u32>(512)[i] = 7;
  proxy_fence();
  __syncthreads();
  for (int turn = 0; turn < 2; ++turn) {
    const u64 table = turn ? second : first;
    if (TID == 0 && staged) {
      for (int i = 0; i < 16; ++i) view<u64>(896)[i] = model.opaque[i];
      asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
                   "tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %2;"
                   :: "r"(copy), "l"(table), "l"(pitch) : "memory");
    } else if (TID == 0) {
      if (!turn) for (int i = 0; i < 16; ++i) slot[i] = model.opaque[i];
      asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;"
                   "tensormap.replace.tile.global_stride.global.b1024.b64 [%0], 0, %2;"
                   :: "l"(slot), "l"(table), "l"(pitch) : "memory");
      if (!(omit & RELEASE)) PTX("fence.proxy.tensormap::generic.release.gpu;");
    }
    __syncwarp();
    if (TID < 32 && staged)
      asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
                   "[%0], [%1], 128;" :: "l"(slot), "r"(copy) : "memory");
    if (!(omit & BARRIER) || !turn) __syncthreads();
    if (TID == issuer) {
      if (!(omit & ACQUIRE) || !turn)
        asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(slot) : "memory");
      bar_expect(bar, 128);
      asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                   "[%0], [%1, {0, 0}], [%2];" :: "r"(shared(128 * turn)), "l"(slot), "r"(bar) : "memory");
      asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, 4}], [%1];"
                   "cp.async.bulk.commit_group;" :: "l"(slot), "r"(shared(512)) : "memory");
      if (!(omit & AWAIT_LOAD) || turn) bar_wait(bar, turn);
      if (!(omit & AWAIT_STORE) || turn) PTX("cp.async.bulk.wait_group.read 0;");
    }
    __syncthreads();
  }
  out[TID] = view<u32>()[TID];
}"""
RELEASE, BARRIER, ACQUIRE, AWAIT_LOAD, AWAIT_STORE = 1, 2, 4, 8, 16


def retarget(staged, issuer=32, omit=0, pitch=48, order="late"):
    tables = [aligned(8 * 48).view(np.uint32).reshape(8, 12) for _ in range(2)]
    for seed, table in enumerate(tables):
        table[...] = np.random.default_rng(seed).integers(8, 1000, table.shape)
    model, out = sim.TensorMap(aligned(256), 2, (8, 8), (32,), (8, 4)), np.zeros((2, 4, 8), np.uint32)
    args = model, aligned(128), *tables, pitch, out, int(staged), issuer, omit
    run(SOURCE, "retarget", *args, block=64, shared_bytes=1032, order=order, names=["model", "slot"])
    return tables, out


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("issuer", [0, 32])
@pytest.mark.parametrize("staged", [False, True])
def test_copies_follow_a_map_that_is_properly_changed(staged, issuer, order):
    tables, out = retarget(staged, issuer, order=order)
    np.testing.assert_array_equal(out, [table[:4, :8] for table in tables])
    assert all((table[4:, :8] == 7).all() and (table[:, 8:] > 7).all() for table in tables)


@pytest.mark.parametrize("order", ORDERS[:2])
@pytest.mark.parametrize(
    ("staged", "omit", "complaint"),
    [
        (False, RELEASE, r"missing tensor map fence.*`slot`.*must run fence.proxy.tensormap::generic.release"),
        (False, ACQUIRE, r"missing tensor map fence.*tensormap.replace.*generic.acquire on the map"),
        (True, ACQUIRE, r"missing tensor map fence.*tensormap.cp_fenceproxy.*generic.acquire on the map"),
        (False, BARRIER, "missing tensor map fence.*then a barrier|rewritten while in use"),
        *((staged, omit, "rewritten while in use") for staged in (False, True) for omit in (AWAIT_LOAD, AWAIT_STORE)),
    ],
)
def test_each_missing_step_is_reported(staged, omit, complaint, order):
    with pytest.raises(sim.RaceError, match=f"(?s){complaint}"):
        retarget(staged, omit=omit, order=order)


def test_a_stride_that_a_map_cannot_hold_is_reported():
    with pytest.raises(sim.AccessError, match="global_stride is set to 0x28, which is off 16 bytes"):
        retarget(False, pitch=40)


def test_a_cooperative_grid_meets_in_the_drivers_workspace():
    source = """
    KERNEL meet(volatile int* values, int* sums) {
      u32 high, low, arrived;
      asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
      u32* counter = (u32*)((u64)high << 32 | low) + 1;
      values[blockIdx.x] = blockIdx.x;
      __threadfence();
      atomicAdd(counter, 1);
      do arrived = *(volatile u32*)counter; while (arrived < gridDim.x);
      for (int i = 0; i < gridDim.x; ++i) sums[blockIdx.x] += values[i];
    }"""
    sums = np.zeros(9, np.int32)
    meet = functools.partial(run, source, "meet", np.zeros(9, np.int32), sums, grid=9, block=1)
    meet(cooperative=True)
    assert (sums == 36).all()
    with pytest.raises(sim.AccessError, match=r"out of bounds(.|\n)*atom\.add"):
        meet()
