"""Pairs of blocks run one tcgen05.mma together where that is legal, and say why not elsewhere."""

import functools

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from tests.checking import Draw, Out, check, product
from tests.passes import replay
from tests.schedule.decisions import BF16, applied, attend
from tilec.sim import Form

pytestmark = pytest.mark.filterwarnings("error::tilec.TilecWarning", "ignore::tilec.PerformanceWarning")

PAIRED = {"tilec.block_pairs": True}


def ran_on_pairs(kernel):
    """In the simulator, which also notes the forms that ran."""
    forms = kernel.last_report.forms if kernel.last_report else {Form("cta_group", "2")}
    return "block_pairs" in applied(kernel) and {x.value for x in forms if x.field == "cta_group"} == {"2"}


@pytest.mark.usefixtures("no_slow_paths")
def test_a_large_plain_gemm_runs_on_pairs_by_default():
    kernel = tilec.compile(gemm(8192, 8192, 8192, 128, 256, 64, 6, 256), target="sm_100a")
    assert {"block_pairs", "persistent", "double_sums", "warp_stores", "epilogue", "sliced_sums"} <= applied(kernel)
    assert "tcgen05.mma.cta_group::2" in kernel.get_ptx() and "cta_group::1" not in kernel.get_ptx()
    assert [usage.spill_bytes for usage in kernel.usage.values()] == [0]


@pytest.mark.parametrize(
    ("M", "block", "b_is_nk", "options"),
    [
        pytest.param(330, (128, 64, 32, 3, 128), True, {"persistent": True}, id="odd grid, persistent"),
        pytest.param(256, (128, 64, 32, 2, 256), False, {"warp_stores": False}, id="narrower panels, staged"),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                (512, (256, 48, 16, 2, 256), True, {"persistent": True, "double_sums": False}),
                (256, (128, 256, 64, 2, 256), False, {"fold_clears": False}),
                (256, (128, 16, 64, 1, 128), False, {"persistent": True}),
            ]
        ),
    ],
)
def test_a_gemm_on_pairs(run, M, block, b_is_nk, options):
    N, K = 168, 136
    a, b = Draw().integers(M, K, dtype=BF16), Draw(1).integers(K, N, dtype=BF16)
    configs = PAIRED | {f"tilec.{name}": value for name, value in options.items()}
    one_cluster = functools.partial(run, resident_blocks=2)
    program, stored = gemm(M, N, K, *block, b_is_nk=b_is_nk), b.T.copy() if b_is_nk else b
    assert ran_on_pairs(
        check(one_cluster, "sm_100a", program, a, stored, Out(product(a, b), BF16), pass_configs=configs)
    )


def test_attention_on_pairs_hands_over_its_weights_and_scaled_sums(run):
    q, k, v = Draw().normal(3, 1, 200, 1, 64, dtype=BF16)
    expected = Out(attend(q, k, v, causal=False), BF16, tolerance=0.04)
    program = attention(1, 1, 200, 64, False, 128, 64, 2, 128)
    assert ran_on_pairs(check(run, "sm_100a", program, q, k, v, expected, pass_configs=PAIRED))


def test_each_block_of_a_pair_computes_its_own_left_operand_and_skips_alike(run):
    @T.prim_func
    def main(A: T.Tensor((512, 96), "int8"), B: T.Tensor((32, 96), "float16"), C: T.Tensor((2, 512, 32))):
        with T.Kernel(2, 4) as (skipped, row):
            codes, b = T.alloc_shared((128, 32), "int8"), T.alloc_shared((32, 32), "float16")
            a, acc = T.alloc_fragment((128, 32), "float16"), T.alloc_fragment((128, 32), "float32")
            T.fill(acc, row)
            for k in T.Pipelined(3, num_stages=2):
                if k != skipped:
                    T.copy(A[row * 128, k * 32], codes)
                    T.copy(B[0, k * 32], b)
                    for i, j in T.Parallel(128, 32):
                        a[i, j] = codes[i, j] + row
                    T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[skipped, row * 128, 0])

    a, b, rows = Draw().integers(512, 96, dtype="int8"), Draw(1).integers(32, 96), np.arange(512)[:, None] // 128
    expected = [rows + product((a + rows) * (np.arange(96) // 32 != skipped), b.T) for skipped in range(2)]
    assert ran_on_pairs(check(run, "sm_100a", main, a, b, Out(np.stack(expected)), pass_configs=PAIRED))


LOOP = """
T.clear(acc)
for k in T.Pipelined({count}, num_stages=2):
    T.copy(A[bx * 128, k * 64], a)
    T.copy(B[{top}, k * 64], b)
    {between}
    T.gemm(a, b, acc, clear_accum={clear})
{store}
"""
NARROW = "z = T.alloc_fragment((128, 16), 'float32'); T.clear(p); T.gemm(p, b[:, :16], z, clear_accum=True)"
LEGAL = {"count": 4, "top": "bx // 2 * 64", "between": "pass", "clear": False, "store": "T.copy(acc, C[bx * 128, 0])"}


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        ({}, {}, "pairs of blocks along x"),
        ({"top": "bx * 64"}, {}, "load the same B"),
        ({"count": "bx + 1"}, {}, "do not run line"),
        ({"clear": "k == bx"}, {}, "do not run line"),
        ({"between": "T.copy(a, p)"}, {}, "uses `a`"),
        ({"between": "T.gemm(a, b, s, transpose_B=True, clear_accum=True)"}, {}, "in two ways"),
        ({"store": "T.atomic_add(C[bx * 128, 0], acc)"}, {"grid": 3}, "cannot be done twice"),
        ({"between": NARROW}, {}, "in steps of 32"),
        ({}, {"rows": 64}, "a multiple of 128"),
        ({}, {"issuer_warp": False}, "no added warp"),
        ({}, {"max_sms": 1}, "no room for a cluster"),
        ({}, {"block_pairs": None}, "a single wave"),
    ],
)
def test_the_remark_says_what_stands_in_the_way(change, settings, words):
    settings = {"target": "sm_100a", "rows": 128, "grid": 4, "block_pairs": True} | settings
    compiled = replay(LOOP.format(**LEGAL | change), **settings).compiled
    (remark,) = (remark for remark in compiled.remarks if remark.topic == "block_pairs")
    assert words in remark.message
    assert ("cta_group::2" in compiled.source) == (remark.verdict == "applied") == words.startswith("pairs")
