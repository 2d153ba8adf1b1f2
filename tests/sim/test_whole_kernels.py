"""Hand-scheduled GEMMs and attention, which tilec did not write, give right numbers and no report."""

import math
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.sim.support import DATA, ORDERS, PRELUDE, attention, module, small_integers, tiled
from tilec import sim

pytestmark = pytest.mark.filterwarnings("error")


def by_hand(name):
    """A hand-scheduled kernel as one text, which the tests can plant faults in."""
    folder = DATA / "by_hand"
    return re.sub(
        r'#include "(.*)"', lambda match: (folder / match[1]).read_text(), (folder / f"{name}.cu").read_text()
    )


def operands(m, n, k):
    a, b = small_integers(1, (m, k), bfloat16), small_integers(2, (n, k), bfloat16)
    return a, b, a.astype(np.float32) @ b.astype(np.float32).T


@pytest.mark.parametrize(("arch", "order"), [("sm_80", "late"), ("sm_80", "early"), ("sm_120a", "random")])
def test_mma_sync_gemm_is_exact_on_a_ragged_shape(arch, order):
    m, n, k = 136, 74, 200
    a, b, expected = operands(m, n, k)
    c = np.full((m, n), np.nan, np.float32)
    kernel = module(PRELUDE + (DATA / "gemm_mma.cu").read_text(), arch)
    report = sim.run_ptx(kernel, [a, b, c, m, n, k], grid=(2, 1), block=128, shared_bytes=3 * 16384, order=order)
    np.testing.assert_array_equal(c, expected)
    assert report.total.wavefronts == report.total.ideal_wavefronts > 0


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("old", "new"),
    [("wait_group 1", "wait_group 2"), ("__syncthreads();", ""), ("ahead % STAGES", "ahead % 2")],
    ids=["lax wait", "no barrier", "stage in use"],
)
def test_a_fault_put_into_the_mma_sync_gemm_is_a_race(old, new, order):
    a, b, c = operands(128, 128, 160)
    kernel = module(PRELUDE + (DATA / "gemm_mma.cu").read_text().replace(old, new), "sm_80")
    with pytest.raises(sim.RaceError):
        sim.run_ptx(kernel, [a, b, c, 128, 128, 160], grid=1, block=128, shared_bytes=3 * 16384, order=order)


def run_wgmma_gemm(source, box_a, box_b, shared_bytes, **launch):
    m, n, k = 300, 264, 456
    a, b, expected = operands(m, n, k)
    c = np.full((m, n), np.nan, bfloat16)
    args = [tiled(a, (box_a, 64)), tiled(b, (box_b, 64)), tiled(c, (16, 64)), c, m, n, k]
    sim.run_ptx(module(source), args, grid=2, block=384, shared_bytes=shared_bytes, **launch)
    np.testing.assert_array_equal(c.astype(np.float32), expected.astype(bfloat16).astype(np.float32))


@pytest.mark.parametrize("order", ORDERS)
def test_persistent_gemm_with_multicast(order):
    run_wgmma_gemm(by_hand("gemm_cluster"), 128, 128, 180480, cluster=2, order=order)


@pytest.mark.parametrize("order", ORDERS)
def test_gemm_whose_warpgroups_take_turns(order):
    run_wgmma_gemm(by_hand("gemm_pingpong"), 64, 128, 106752, order=order)


@pytest.mark.parametrize(
    ("old", "new", "fault", "words"),
    [
        ("mbar_wait(full + 8 * ring.slot(), ring.phase());", "", sim.RaceError, "reads what warp 0 writes"),
        ("wgmma_wait<1>();", "", sim.RaceError, "writes what warp . reads"),
        ("      wgmma_wait<0>();\n      FOR(r, MR) pin", "FOR(r, MR) pin", sim.RaceError, "uses an accumulator"),
        ("tma_store_wait<BUFS - 1>();", "", sim.RaceError, "asynchronous"),
        ('asm volatile("fence.proxy.async.shared::cta;" ::: "memory");', "", sim.RaceError, "missing proxy fence"),
        ("    __syncwarp();\n    if (elect())", "if (elect())", sim.RaceError, "lanes of one warp"),
        ("    tma_store_wait<0>();", "", sim.ExitError, "work in flight"),
        ("mbar_init(full + 8 * s, 1);", "mbar_init(full + 8 * s, 2);", sim.DeadlockError, "1 of 2 arrivals"),
    ],
    ids=["full wait", "early release", "last wait", "store wait", "proxy fence", "syncwarp", "exit", "count"],
)
def test_a_fault_put_into_the_gemm_is_reported(old, new, fault, words):
    source = by_hand("gemm_pingpong")
    assert source.count(old) == 1
    with pytest.raises(fault, match=words):
        run_wgmma_gemm(source.replace(old, new), 64, 128, 106752, order="early")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("name", "dim", "consumers", "shared_bytes"), [("attention", 128, 2, 196864), ("attention_causal", 64, 3, 164096)]
)
def test_attention(name, dim, consumers, shared_bytes, order):
    length, heads, rows = 300, 1, 64 * consumers
    q, k, v = np.random.default_rng(3).standard_normal((3, 1, length, heads, dim)).astype(bfloat16)
    o, counter = np.full_like(q, np.nan), np.zeros(1, np.uint32)
    maps = [tiled(x, (1, box, 1, 64)) for x, box in [(q, rows), (k, 128), (v, 128), (o, 16)]]
    args = [*maps, counter, length, heads, heads * -(-length // rows), 1, math.log2(math.e) / math.sqrt(dim)]
    kernel = module(by_hand(name))
    sim.run_ptx(kernel, args, grid=1, block=128 * (consumers + 1), shared_bytes=shared_bytes, order=order)
    expected = attention(*(x.swapaxes(1, 2) for x in (q, k, v)), causal="causal" in name).swapaxes(1, 2)
    np.testing.assert_allclose(o.astype(np.float64), expected, atol=0.016)
