"""Tiles that overhang their tensor get shorter boxes after the ring's first lap, and still hold zeros beyond it."""

import random

import pytest

import tilec
import tilec.language as T
from examples.gemm import gemm
from examples.gemm_bias_activation import gemm_bias_activation
from examples.swiglu import swiglu
from tests.checking import Draw, Out, agree, product, wide
from tests.schedule.decisions import BF16, applied, planned

STEPS, STAGES = 7, 2


def compiled(program, **options):
    configs = {f"tilec.{name}": value for name, value in {"more_stages": False, **options}.items()}
    return tilec.compile(program, target="sm_90a", pass_configs=configs)


def gram(rows, adds_one=False):
    """Sums over a tile's rows, so that whatever lies beyond the tensor reaches the result."""

    @T.prim_func
    def gram_kernel(X: T.Tensor((rows, STEPS * 64), BF16), Y: T.Tensor((2, 64, 64))):
        with T.Kernel(2, threads=128) as tile:
            x, acc = T.alloc_shared((64, 64), BF16), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(STEPS, num_stages=STAGES):
                T.copy(X[tile * 64, k * 64], x)
                if adds_one:
                    for i, j in T.Parallel(64, 64):
                        x[i, j] += 1
                T.gemm(x, x, acc, transpose_A=True)
            T.copy(acc, Y[tile, 0, 0])

    return gram_kernel


@pytest.mark.parametrize(("rows", "adds_one"), [(67, False), (104, False), (67, True)])
def test_the_zeros_last_after_a_whole_tile_has_used_the_ring(run, rows, adds_one):
    kernel = compiled(gram(rows, adds_one), max_sms=1, trim_boxes=True)
    assert ("trim_boxes" in applied(kernel)) != adds_one
    x = Draw().integers(128, STEPS * 64, dtype=BF16)
    x[rows:] = 0
    tiles = wide(x).reshape(2, 64, STEPS, 64).transpose(0, 2, 1, 3).reshape(2, -1, 64) + adds_one
    agree(run, kernel, x[:rows], Out(tiles.transpose(0, 2, 1) @ tiles, "float32"))


def drawn_gemms():
    draw = random.Random(0)
    ways = [{}, {"cluster_size": 2}, {"cluster_size": 4}, {"max_sms": 2, "multicast": True}, {"split_k": True}]
    for options in (*ways, {"alternate_tiles": True, "max_sms": 1}):
        for b_is_nk in (True, False):
            yield 64 + draw.randint(1, 24), 128 + 8 * draw.randint(1, 8), b_is_nk, draw.choice((64, 128)), options


@pytest.mark.slow
@pytest.mark.parametrize(("m", "n", "b_is_nk", "depth", "options"), list(drawn_gemms()))
def test_both_operands_of_a_gemm_are_trimmed(run, m, n, b_is_nk, depth, options):
    k = STEPS * depth * (4 if "split_k" in options else 1) - 8
    program = gemm(m, n, k, 64, 128, depth, STAGES, out_dtype="float32", b_is_nk=b_is_nk)
    kernel = compiled(program, trim_boxes=True, **{"split_k": False} | options)
    assert sum(x.topic == "trim_boxes" and x.verdict == "applied" for x in kernel.remarks) == 2
    a, b = Draw().integers(m, k, dtype=BF16), Draw(1).integers(n, k, dtype=BF16)
    agree(run, kernel, a, b if b_is_nk else b.T.copy(), Out(product(a, b.T), "float32"))


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (gram(67, adds_one=True), "something else writes `x`"),
        (gemm(72, 128, 128, 64, 64), "soon after its first lap"),
        (gemm(248, 128, 4096, 128, 128), "overhangs by little"),
    ],
)
def test_it_says_why_not(program, reason):
    (remark,) = (each for each in planned(program, split_k=False).remarks if each.topic == "trim_boxes")
    assert remark.verdict == "declined" and reason in remark.message


@pytest.mark.parametrize("factory", [gemm_bias_activation, swiglu])
def test_fused_programs_get_shorter_boxes_and_larger_clusters_too(factory):
    fused = planned(factory(1160, 1416, 4104))
    assert "trim_boxes" in applied(fused) and fused.launches[0].cluster == (4, 1, 1)
