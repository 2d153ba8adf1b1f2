"""Clusters of four and eight blocks, which share tiles along several axes of the grid."""

import functools

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.gemm import gemm
from tests.checking import Draw, Out, agree, product
from tests.schedule.decisions import BF16, applied, planned


def remark(compiled):
    return next(remark for remark in compiled.remarks if remark.topic == "multicast")


def build(program, size, target="sm_90a", **options):
    kernel = tilec.compile(program, target=target, pass_configs={"tilec.cluster_size": size}, **options)
    assert "multicast" in applied(kernel), remark(kernel)
    return kernel


def check(run, kernel, m, n, k):
    draw = Draw()
    a, b = draw.integers(m, k, dtype=BF16), draw.integers(n, k, dtype=BF16)
    for order in ("late", "random"):
        agree(functools.partial(run, order=order), kernel, a, b, Out(product(a, b.T), BF16))


@pytest.mark.parametrize(
    ("size", "m", "n", "target", "max_sms", "shape"),
    [
        (4, 128, 256, "sm_90a", None, "2 x 2 blocks along x and y each load 1/2 of `a` and 1/2 of `b`"),
        (8, 190, 300, "sm_90a", 8, "4 x 2 blocks along x and y each load 1/4 of `a` and 1/2 of `b`"),  # it overhangs
        (4, 64, 500, "sm_90a", 4, "4 blocks along x each load 1/4 of `a`"),
        (4, 256, 320, "sm_100a", None, "2 x 2 blocks"),
    ],
)
def test_a_product_is_right_in_clusters(run, size, m, n, target, max_sms, shape):
    kernel = build(gemm(m, n, 160, 64, 64, 32, 2, 128), size, target, max_sms=max_sms)
    assert shape in remark(kernel).message
    check(run, kernel, m, n, 160)


def test_so_is_one_of_dynamic_sizes_whose_clusters_cancel_launches(run):
    program = gemm(T.dynamic("m"), T.dynamic("n"), 96, 64, 64, 32, 2, 128)
    kernel = build(program, 4, "sm_100a")
    assert "launch_control" in applied(kernel)
    check(run, kernel, 260, 136, 96)


def grouped(heads, group):
    """On a flat grid, each `group` of heads multiplies by the same matrix."""

    @T.prim_func
    def scores(
        Q: T.Tensor((heads, 64, 96), BF16), K: T.Tensor((heads // group, 96, 64), BF16), S: T.Tensor((heads, 64, 64))
    ):
        with T.Kernel(heads, threads=128) as head:
            q, k, s = (
                T.alloc_shared((64, 32), BF16),
                T.alloc_shared((32, 64), BF16),
                T.alloc_fragment((64, 64), "float32"),
            )
            T.clear(s)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(Q[head, 0, step * 32], q)
                T.copy(K[head // group, step * 32, 0], k)
                T.gemm(q, k, s)
            T.copy(s, S[head, 0, 0])

    return scores


def test_grouped_heads_share_their_keys(run):
    kernel, draw = build(grouped(8, 4), 4), Draw()
    assert remark(kernel).message.endswith("each load 1/4 of `k`")
    q, k = draw.integers(8, 64, 96, dtype=BF16), draw.integers(2, 96, 64, dtype=BF16)
    agree(run, kernel, q, k, Out(np.stack([product(q[head], k[head // 4]) for head in range(8)]), "float32"))


@pytest.mark.parametrize(
    ("program", "reason"),
    [(grouped(12, 6), "no two neighbouring blocks"), (grouped(3, 3), "no room for a cluster of 4")],
)
def test_a_cluster_that_would_straddle_groups_or_exceed_the_grid_is_declined(program, reason):
    declined = remark(planned(program, cluster_size=4))
    assert declined.verdict == "declined" and reason in declined.message


def test_other_sizes_are_refused():
    with pytest.raises(tilec.ProgramError, match=r"one of \(2, 4, 8\), not 3"):
        tilec.compile(grouped(8, 4), pass_configs={"tilec.cluster_size": 3})


@pytest.mark.parametrize(
    ("sizes", "blocks"),
    [
        ((1280, 1536, 6152), 4),  # rows aligned to 16 bytes keep TMA busy, and 120 tiles fit in clusters of four
        ((1280, 1664, 6152), 2),  # 130 would take two waves
        ((1280, 1536, 6144), 1),
    ],
)
def test_rows_that_straddle_lines_get_the_largest_cluster_that_pays(sizes, blocks):
    (launch,) = planned(gemm(*sizes, 128, 128, 64, 4, 256)).launches
    assert launch.cluster == (blocks, 1, 1)


def test_blocks_do_not_pair_up_for_a_tile_that_is_mostly_padding():
    assert "few of the bytes" in remark(planned(gemm(16, 14336, 4096, 64, 128))).message
