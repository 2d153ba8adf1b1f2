"""Ordinary slips in a hand-written pipeline. For each, the simulator's report must show the line to mend."""

import inspect

import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, product
from tests.explicit.support import gives, poisoned
from tilec import sim

STEPS = 6


def pipeline(slip=None):
    """A GEMM through a ring of two stages. A comment names the slips that are mended at or next to its line."""

    @T.prim_func
    def kernel(A: T.Tensor((64, 32 * STEPS), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((64, 32))):
        with T.Kernel(1, threads=160):
            a, b = T.alloc_shared((2, 64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc, staged = T.alloc_fragment((64, 32), "float32"), T.alloc_shared((64, 32), "float32")
            full = T.alloc_barrier([1 if slip == "low_count" else 32] * 2)  # low_count
            empty = T.alloc_barrier([160 if slip == "high_count" else 128] * 2)  # high_count
            if T.get_thread_binding() >= 128:
                for step in T.serial(STEPS):
                    stage, lap = step % 2, step // 2
                    T.barrier_wait(empty[stage], (lap + (slip != "producer_parity")) % 2)  # producer_parity
                    if slip == "bytes_twice" and T.shuffle_elect(32):
                        T.mbarrier_expect_tx(full[stage], 64 * 32 * 2)  # bytes_twice
                    T.tma_copy(A[0, step * 32], a[stage, :, :], barrier=full[stage])
                    T.barrier_arrive(full[stage])
            else:
                T.async_copy(B, b)  # no_copy_wait
                if slip != "no_copy_wait":
                    T.ptx_wait_group(0)
                T.fence_proxy_async()
                for step in T.serial(STEPS):
                    stage, lap = step % 2, step // 2
                    if slip != "no_full_wait":
                        T.barrier_wait(full[stage], 0 if slip == "stuck_parity" else lap % 2)  # stuck_parity
                    T.wgmma_gemm(a[stage, :, :], b, acc, clear_accum=step == 0)  # no_full_wait no_wgmma_wait
                    if slip != "no_wgmma_wait":
                        T.wait_wgmma(0)
                    T.barrier_arrive(empty[stage])
                T.wait_wgmma(0)
                T.copy(acc, staged)  # no_fence
                if slip != "no_fence":
                    T.fence_proxy_async()
                T.sync_threads(1, 160 if slip == "named_count" else 128)  # named_count
                T.tma_copy(staged, C)  # no_store_wait
                if slip != "no_store_wait":
                    T.tma_store_wait()

    return kernel


OWN_FENCES = {"pass_configs": {"tilec.insert_fences": False}}
INPUTS = [Draw(0).integers(64, 32 * STEPS), Draw(1).integers(32, 32)]


def test_the_pipeline_is_right_without_a_slip(run):
    expected = sum(product(INPUTS[0][:, 32 * step : 32 * step + 32], INPUTS[1]) for step in range(STEPS))
    gives(run, pipeline(), INPUTS, expected, **OWN_FENCES)


@pytest.mark.parametrize(
    ("slip", "fault", "words"),
    [
        ("high_count", sim.DeadlockError, "128 of 160 arrivals"),
        ("low_count", sim.ProtocolError, "too many arrivals"),
        ("producer_parity", sim.DeadlockError, "parity 0 of the mbarrier at `empty`"),
        ("stuck_parity", sim.RaceError, "race on `a`"),
        ("bytes_twice", sim.DeadlockError, "4096 bytes still due"),
        ("no_full_wait", sim.RaceError, "race on `a`"),
        ("no_wgmma_wait", sim.RaceError, "no wait for it"),
        ("no_copy_wait", sim.RaceError, "race on `b`"),
        ("no_store_wait", sim.ExitError, "exits"),
        ("no_fence", sim.RaceError, "fence.proxy.async"),
        ("named_count", sim.DeadlockError, "128 of 160 threads"),
    ],
)
def test_the_report_shows_the_line_to_mend(slip, fault, words):
    (line,) = (text.strip() for text in inspect.getsourcelines(pipeline)[0] if slip in text.partition("#")[2].split())
    kernel = tilec.compile(pipeline(slip), target="sm_90a", **OWN_FENCES)
    with pytest.raises(fault) as caught:
        kernel.simulate(*INPUTS, poisoned((64, 32)))
    assert words in str(caught.value) and line in str(caught.value), str(caught.value)
