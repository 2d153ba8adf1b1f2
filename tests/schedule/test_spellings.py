"""Other spellings of the plain programs are right, and get the plain programs' schedules."""

import functools

import numpy as np
import pytest

import tilec.language as T
from examples.attention import attention
from examples.attention_spellings import attention_dynamic, attention_seeded, attention_window
from examples.gemm import gemm
from examples.gemm_bias_activation import gemm_bias_activation, relu
from examples.gemm_spellings import gemm_bare, gemm_dynamic, gemm_macros
from tests.checking import Draw, Out, check, product
from tests.schedule.decisions import BF16, applied, attend, planned

GEMMS = {
    "plain": gemm,
    "bare": gemm_bare,
    "macros": gemm_macros,
    "dynamic": lambda m, n, k, *block: gemm_dynamic(*block),
    "bias": lambda m, n, k, *block: gemm_bias_activation(m, n, k, relu, *block),
}
ATTENTIONS = {
    "plain": functools.partial(attention, causal=True),
    "seeded": attention_seeded,
    "window": attention_window,
    "dynamic": lambda batch, heads, seq, dim, **block: attention_dynamic(heads, dim, **block),
}


@pytest.mark.parametrize("spelling", ["bare", "macros", "dynamic"])
def test_gemm_is_right(run, no_slow_paths, spelling):
    draw = Draw()
    a, b = draw.integers(136, 104, dtype=BF16), draw.integers(72, 104, dtype=BF16)
    program = GEMMS[spelling](136, 72, 104, 64, 64, 32)
    check(run, "sm_90a", program, a, b, Out(product(a, b.T), BF16), max_sms=2)


@pytest.mark.parametrize("spelling", ["seeded", "window", "dynamic"])
def test_attention_is_right(run, no_slow_paths, spelling):
    q, k, v = Draw().normal(3, 2, 136, 2, 32, dtype=BF16)
    window = {"window": 40} if spelling == "window" else {}
    program = ATTENTIONS[spelling](2, 2, 136, 32, block_M=64, block_N=32, threads=128)
    out = Out(attend(q, k, v, **window), BF16, tolerance=0.04)
    check(run, "sm_90a", program, q, k, v, *window.values(), out, max_sms=2)


@functools.cache
def gemm_decisions(spelling, size):
    return applied(planned(GEMMS[spelling](*size, 128, 256, 64, 4, 256)))


@functools.cache
def attention_decisions(spelling):
    return applied(planned(ATTENTIONS[spelling](4, 16, 4096, 128), fast_math=True))


@pytest.mark.parametrize("size", [(4096, 4096, 4096), pytest.param((8192, 8192, 512), marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("spelling", "excused"),
    [
        ("bare", set()),
        ("bias", set()),
        ("macros", {"fold_clears", "tile_order", "multicast"}),  # it has no clear, and its grid has no rows
        ("dynamic", {"cache_hints", "multicast", "reciprocals"}),  # these depend on the sizes
    ],
)
def test_gemm_takes_the_plain_decisions(spelling, excused, size):
    assert gemm_decisions("plain", size) >= {"persistent", "warp_stores", "defer_stores"}
    assert gemm_decisions(spelling, size) - excused == gemm_decisions("plain", size) - excused


@pytest.mark.parametrize(
    ("spelling", "excused"),
    [("seeded", {"fold_clears"}), ("window", {"reciprocals"}), ("dynamic", {"cache_hints", "reciprocals"})],
)
def test_attention_takes_the_plain_decisions(spelling, excused):
    assert attention_decisions("plain") >= {"rotate", "guard_masks", "tile_counter", "warp_stores"}
    assert attention_decisions(spelling) - excused == attention_decisions("plain") - excused


def test_the_producer_works_out_the_entries_of_a_computed_table(run):
    @T.prim_func
    def main(A: T.Tensor((512, 64), "float16"), Pages: T.Tensor((3,), "int32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            tops = T.alloc_shared((3,), "int32")
            for i in T.Parallel(3):
                tops[i] = T.max(Pages[i], 0) * 64 + i
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[tops[k], 0], a)
                T.gemm(a, a, acc)
            T.copy(acc, C)

    a = Draw().integers(512, 64)
    expected = sum(product(a[top : top + 64], a[top : top + 64]) for top in (320, 1, 130))
    kernel = check(run, "sm_90a", main, a, np.array([5, -1, 2], "int32"), Out(expected))
    assert "tma_load" in kernel.get_kernel_source()
