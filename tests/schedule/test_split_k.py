"""Split-K: the blocks of a cluster share one tile's loop, in all tiles or in those of the last wave."""

import functools

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.attention import attention
from examples.fp8_block_scaled import fp8_block_scaled
from examples.gemm import gemm
from examples.plain_decode import plain_decode
from tests.checking import Draw, Out, check, product, wide
from tests.passes import replay
from tests.schedule.decisions import BF16, applied, attend, planned
from tests.schedule.test_composition import CHAIN, EACH, PRODUCT, STORE, kernel

FORCED = {"tilec.split_k": True}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "parts"),
    [
        ((256, 256, 32768), 8),
        ((512, 512, 32768), 6),
        ((1024, 1024, 16384), 2),
        ((256, 256, 512), 1),
        ((4096, 4096, 32768), 1),
        ((16, 8192, 8192), 1),  # which waits for memory, and not for its SMs
    ],
    ids=str,
)
def test_only_few_tiles_with_a_long_loop_are_split(shape, parts):
    (launch,) = planned(gemm(*shape, min(shape[0], 128), 128, 64, 4, 128), multicast=False).launches
    assert launch.cluster == (parts, 1, 1)


@pytest.mark.quick
def test_it_can_be_switched_off_and_keeps_the_pipeline():
    program = gemm(256, 256, 32768)
    assert {"split_k", "tma", "defer_release", "fold_clears"} <= applied(planned(program))
    assert "split_k" not in applied(planned(program, split_k=False))


@pytest.mark.parametrize("order", ["late", "early"])
def test_a_long_product_is_split_by_default(run, order):
    draw, (M, N, K) = Draw(), (50, 72, 10000)
    a, b = draw.integers(M, K, dtype=BF16, low=-1, high=1), draw.integers(N, K, dtype=BF16, low=-1, high=1)
    program = gemm(M, N, K, 64, 128, 128, 3, 128)
    kernel = check(functools.partial(run, order=order), "sm_90a", program, a, b, Out(product(a, b.T), BF16))
    assert "split_k" in applied(kernel)


def normalised(K):
    """Two sums, one of them seeded by the result's old value, and an epilogue that loads a tile."""

    @T.prim_func
    def main(
        A: T.Tensor((100, K), "float16"),
        B: T.Tensor((K, 64), "float16"),
        Bias: T.Tensor((64,), "float32"),
        C: T.Tensor((100, 64), "float32"),
    ):
        with T.Kernel(1, 2) as (_, row):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            acc, squares = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 32), "float32")
            norm, bias = T.alloc_fragment((64,), "float32"), T.alloc_shared((64,), "float32")
            T.copy(C[row * 64, 0], acc)
            T.clear(norm)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=3):
                T.copy(A[row * 64, k * 32], a)
                T.copy(B[k * 32, 0], b)
                for i, j in T.Parallel(64, 32):
                    squares[i, j] = a[i, j] * a[i, j]
                T.reduce_sum(squares, norm, dim=1, clear=False)
                T.gemm(a, b, acc)
            T.copy(Bias, bias)
            for i, j in T.Parallel(64, 64):
                C[row * 64 + i, j] = acc[i, j] * norm[i] + bias[j]

    return main


@pytest.mark.parametrize(
    "target", ["sm_90a", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("sm_100a", "sm_120a"))]
)
@pytest.mark.parametrize("K", [160, 32])
def test_every_sum_is_joined_before_the_epilogue(run, target, K):
    draw = Draw()
    a, b, bias = draw.integers(100, K), draw.integers(K, 64), draw.integers(64, dtype="float32")
    expected = (2 + product(a, b)) * np.square(wide(a)).sum(1, keepdims=True) + bias
    program = normalised(T.dynamic("K"))
    kernel = check(run, target, program, a, b, bias, Out(expected, initial=2), pass_configs=FORCED)
    assert "split_k" in applied(kernel)


@pytest.mark.quick
def test_other_spellings_of_a_sum():
    first_clears = kernel(*PRODUCT[:2], "T.gemm(a, b, acc, clear_accum=k == 0)").replace("T.clear(acc)", "")
    assert {"split_k", "fold_clears"} <= applied(replay(first_clears, split_k=True).compiled)
    assert "split_k" in applied(planned(fp8_block_scaled(128, 256, 65536)))


OBSTACLES = {
    "may hand `acc`": kernel(*CHAIN[:-1], f"{EACH} acc[i, j] *= 2", CHAIN[-1]),
    "may hand `a`": kernel(*PRODUCT[1:], PRODUCT[0], before="T.clear(a)"),
    "may hand `at`": kernel(*PRODUCT, "at += I[k]", before="at = T.alloc_var('int32', init=0)"),
    "leaves in `s`": kernel(*CHAIN, after=f"{STORE}; T.copy(s, D[0, 0])"),
    "stores to a tensor": kernel(*PRODUCT, before=f"{EACH} T.atomic_add(D[i, j], 1)"),
    "jumps": kernel(*PRODUCT, "if I[k] > 0: break"),
    "work of their own": kernel(*PRODUCT, after=f"{STORE}; I[tx] = 1"),
    "follows the loop": kernel(*PRODUCT, after=f"T.copy(acc, p); T.gemm(p, p, acc); {STORE}"),
    "loads `a` again": kernel(
        *PRODUCT, after=f"T.copy(A[0, 0], a); {EACH} C[i, j] = acc[i, j] + a[i, j]".replace("; ", "\n")
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("words", OBSTACLES)
def test_what_cannot_be_split_says_why(words):
    said = [x for x in replay(OBSTACLES[words], split_k=True).compiled.remarks if x.topic == "split_k"]
    assert [(x.verdict, words in x.message) for x in said] == [("declined", True)], said


@pytest.mark.quick
@pytest.mark.parametrize(("target", "is_split"), [("sm_90a", True), ("sm_100a", False)])
def test_no_producer_waits_for_a_tile_that_is_read_after_the_join(target, is_split):
    body = kernel(*PRODUCT[1:], before=PRODUCT[0].replace("k * 64", "0"), after=f"{EACH} C[i, j] = acc[i, j] + a[i, j]")
    assert ("split_k" in applied(replay(body, target=target, split_k=True).compiled)) == is_split


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "options", "clusters"),
    [
        ((1536, 3072, 8192), {}, [1, 8]),  # 144 tiles
        ((1536, 3072, 8192), {"split_k": False}, [1]),
        ((1536, 3072, 256), {}, [1]),
        ((1408, 3072, 8192), {}, [1]),  # 132
        ((2048, 3584, 8192), {}, [1]),  # 224
    ],
    ids=str,
)
def test_only_a_short_last_wave_of_long_loops_is_split(shape, options, clusters):
    launches = planned(gemm(*shape, 128, 256, 64, 4, 256), multicast=False, **options).launches
    assert [launch.cluster[0] for launch in launches] == clusters


def test_the_two_launches_cover_every_tile_once(run):
    draw, (M, N, K) = Draw(), (150, 136, 264)
    a, b = draw.integers(M, K, dtype=BF16), draw.integers(N, K, dtype=BF16)
    program, forced = gemm(M, N, K, 64, 64, 32, 3, 128), {"tilec.split_last_wave": True}
    kernel = check(run, "sm_90a", program, a, b, Out(product(a, b.T), BF16), pass_configs=forced)
    assert set(kernel.usage) == {"gemm_kernel", "gemm_last_wave_kernel"}
    assert len(kernel.explain().kernels) == 2


def test_a_part_may_see_only_masked_keys(run):
    """The upper rows of a causal tile see nothing of the later blocks of keys."""
    q, k, v = Draw().normal(3, 1, 250, 1, 32, dtype=BF16)
    program = attention(1, 1, 250, 32, True, block_M=128, block_N=32)
    kernel = check(run, "sm_90a", program, q, k, v, Out(attend(q, k, v), BF16, tolerance=0.04), pass_configs=FORCED)
    assert "split_k" in applied(kernel)


def test_a_long_cache_is_split_by_default_for_any_lengths(run):
    draw, lengths = Draw(), np.array([1, 200, 1100], np.int32)
    q, (k, v) = draw.normal(3, 1, 4, 64, dtype=BF16), draw.normal(2, 3, 1, 4096, 64, dtype=BF16)
    weights = np.exp(product(q, k.mT) / 8) * (np.arange(4096) < lengths[:, None, None, None])
    expected = Out(product(weights / weights.sum(-1, keepdims=True), v), BF16, tolerance=0.03)
    kernel = check(run, "sm_90a", plain_decode(3, 4, 1, 4096, 64), q, k, v, lengths, expected)
    assert {"split_k", "tma"} <= applied(kernel)


def softmax(peak="T.max(old[i], new[i])", decay="T.exp(old[i] - row[i])", weight="T.exp(s[i, j] - row[i])"):
    return kernel(
        *CHAIN[:2],
        "T.copy(row, old); T.reduce_max(s, new, dim=1)",
        f"for i in T.Parallel(64): row[i] = {peak}",
        f"{EACH} p[i, j] = {weight}",
        f"{EACH} acc[i, j] *= {decay}",
        *CHAIN[3:],
        before="old, new = (T.alloc_fragment(64, 'float32') for _ in 'ab'); T.fill(row, -1e30)",
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "is_softmax"),
    [
        ({}, True),
        ({"weight": "T.exp2(s[i, j] * 1.44269504 - row[i] * 1.44269504)"}, True),
        ({"decay": "T.exp((old[i] - row[i]) * T.float32(n))", "weight": "T.exp((s[i, j] - row[i]) * n)"}, True),
        ({"weight": "T.if_then_else(j < k, T.exp(s[i, j] - row[i]) / 3, 0)"}, True),
        ({"weight": "T.exp2(s[i, j] - row[i])"}, False),
        ({"weight": "T.exp(s[i, j] - old[i])"}, False),
        ({"weight": "T.exp(s[i, j] - row[j])"}, False),
        ({"weight": "T.exp(s[i, j] - row[i]) + 1"}, False),
        ({"decay": "T.exp(old[i] - row[i]) * 2"}, False),
        ({"decay": "T.exp(old[i] - row[i] + s[i, j])"}, False),
        ({"decay": "T.exp((old[i] - row[i]) * k)", "weight": "T.exp((s[i, j] - row[i]) * k)"}, False),
        ({"peak": "new[i]"}, False),
        ({"peak": "old[i] + new[i]"}, False),
    ],
    ids=str,
)
def test_a_softmax_is_known_by_its_algebra(changes, is_softmax):
    assert ("split_k" in applied(replay(softmax(**changes), split_k=True).compiled)) == is_softmax


@pytest.mark.quick
@pytest.mark.parametrize(
    ("after", "has_bands"),
    [
        (STORE, True),
        ("T.copy(acc, b); T.copy(b, B[0, 0])", True),
        (f"T.copy(D[0, 0:64], row)\n{EACH} C[i, j] = acc[i, j] * row[i]", True),
        (f"T.copy(D[0, 0:64], row)\n{EACH} C[i, j] = acc[i, j] * row[j]", True),
        (f"T.copy(acc, b)\n{EACH} C[i, j] = b[j, i] + b[i, j]", False),
        (f"{STORE}\n{EACH} D[i, j] = C[j, i] + acc[i, j]", False),
        (f"{STORE}\nfor i in T.Parallel(64): T.atomic_add(D[0, i], 1)", False),
        ("T.reduce_sum(acc, row, dim=0); T.copy(row, C[0, 0:64])", False),
    ],
)
def test_each_block_finishes_a_band_unless_the_epilogue_mixes_rows(after, has_bands):
    loop = kernel("T.copy(A[k * 64, 0], a)", "T.gemm(a, a, acc)", after=after)
    compiled = replay(loop, split_k=True).compiled
    assert "split_k" in applied(compiled) and ("acc_band" in dict(compiled.layouts)) == has_bands


@pytest.mark.gpu
def test_every_run_gives_the_same_bits():
    import torch

    a, b = torch.randn(2, 512, 32768, device="cuda").bfloat16()
    kernel = tilec.compile(gemm(512, 512, 32768), out_idx=[2])
    first = kernel(a, b)
    assert "split_k" in applied(kernel) and all(torch.equal(first, kernel(a, b)) for _ in range(50))
    torch.testing.assert_close(first.float(), a.float() @ b.float().T, rtol=0.01, atol=0.1)
