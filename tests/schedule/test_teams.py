"""Ping-pong over tiles, and the epilogue's inputs that the producer loads."""

import functools
import re

import numpy as np
import pytest

import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from tests.checking import Draw, Out, check, product, wide
from tests.passes import plan_of, why_declined
from tests.schedule.decisions import BF16, applied, attend, planned
from tests.schedule.test_composition import STORE
from tests.sim.support import ORDERS
from tilec.ir.scheduled import ChannelOp, PingPongBarrier, TensorCopy, Wait
from tilec.ir.stmt import walk

TEAMS = {"tilec.alternate_tiles": True}
LOOP = """
for k in T.Pipelined(5, num_stages=3):
    T.copy(A[bx * 64, k % 4 * 64], a)
    T.gemm(a, a, acc, clear_accum=k == 0)
"""
RESIDUAL = "for i, j in T.Parallel(64, 64):\n    C[bx * 64 + i, j] = acc[i, j] + {}\n"


def fused(M, N, K, block_M=128, block_N=128, stages=4, threads=256, depth=64):
    @T.prim_func
    def main(
        X: T.Tensor((M, K), BF16),
        W: T.Tensor((N, K), BF16),
        Bias: T.Tensor((N,), BF16),
        Residual: T.Tensor((M, N), BF16),
        Y: T.Tensor((M, N), BF16),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            x, w = T.alloc_shared((block_M, depth), BF16), T.alloc_shared((block_N, depth), BF16)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, depth), num_stages=stages):
                T.copy(X[row * block_M, k * depth], x)
                T.copy(W[col * block_N, k * depth], w)
                T.gemm(x, w, acc, transpose_B=True)
            for i, j in T.Parallel(block_M, block_N):
                acc[i, j] = (
                    T.max(acc[i, j] + Bias[col * block_N + j], 0) + Residual[row * block_M + i, col * block_N + j]
                )
            T.copy(acc, Y[row * block_M, col * block_N])

    return main


def fused_arguments(M, N, K):
    draw = Draw()
    x, w, bias, residual = (draw.integers(*shape, dtype=BF16) for shape in ((M, K), (N, K), (N,), (M, N)))
    return x, w, bias, residual, Out(np.maximum(product(x, w.T) + wide(bias), 0) + wide(residual), BF16)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "block", "is_taken"),
    [
        ((16384, 4096, 768), (128, 128), True),
        ((16384, 4096, 768), (128, 256), False),  # for its registers
        ((8192, 8192, 65536), (128, 128, 6), False),  # whose epilogue is next to nothing
        ((1024, 1024, 768), (128, 128), False),  # a single wave
    ],
    ids=str,
)
def test_warpgroups_alternate_where_an_epilogue_is_worth_hiding(shape, block, is_taken):
    assert ("alternate_tiles" in applied(planned(fused(*shape, *block)))) == is_taken


@pytest.mark.quick
@pytest.mark.parametrize("b_is_nk", [True, False])
def test_warpgroups_that_transpose_each_tile_stay_together(b_is_nk):
    program = gemm(4096, 4096, 1024, 128, 128, 32, 3, 256, dtype="float32", b_is_nk=b_is_nk)
    assert ("alternate_tiles" in applied(planned(program))) == b_is_nk


@pytest.mark.parametrize(
    ("target", "blocks", "multicast"),
    [("sm_90a", 1, False), ("sm_90a", 2, False), ("sm_90a", 2, True), ("sm_120a", 2, False)],
)
def test_a_fused_product_on_alternate_tiles(run, target, blocks, multicast):
    """Nine ragged tiles, of five steps each in a ring of six, so that the teams meet every stage and phase."""
    shape, configs = (170, 136, 152), TEAMS | {"tilec.multicast": multicast}
    for order in ORDERS:
        program, arguments = fused(*shape, 64, 64, 3, 128, depth=32), fused_arguments(*shape)
        ordered = functools.partial(run, order=order)
        kernel = check(ordered, target, program, *arguments, pass_configs=configs, max_sms=blocks)
        assert {"alternate_tiles", "stage_inputs", "warp_stores"} <= applied(kernel)
        assert ("multicast" in applied(kernel)) == multicast


def test_a_program_of_two_warpgroups_is_given_to_each(run):
    shape = 300, 200, 136
    kernel = check(run, "sm_90a", fused(*shape), *fused_arguments(*shape), pass_configs=TEAMS, max_sms=2)
    assert "alternate_tiles" in applied(kernel) and not any(usage.spill_bytes for usage in kernel.usage.values())


@pytest.mark.parametrize("order", ORDERS)
def test_each_team_has_its_own_tiles_and_barriers(run, order):
    draw, (M, N, K) = Draw(), (200, 128, 96)
    a, b = draw.integers(M, K, dtype=BF16), draw.integers(N, K, dtype=BF16)
    configs = TEAMS | {"tilec.warp_stores": False}
    program, ordered = gemm(M, N, K, 64, 64, 32, 2, 128), functools.partial(run, order=order)
    kernel = check(ordered, "sm_90a", program, a, b, Out(product(a, b.T), BF16), pass_configs=configs, max_sms=1)
    assert "alternate_tiles" in applied(kernel)


@pytest.mark.parametrize("order", ORDERS)
def test_tiles_of_different_lengths(run, order):
    q, k, v = Draw().normal(3, 1, 200, 2, 32, dtype=BF16)
    program, out = attention(1, 2, 200, 32, True, 64, 32, 3, 128), Out(attend(q, k, v), BF16, tolerance=0.04)
    kernel = check(functools.partial(run, order=order), "sm_90a", program, q, k, v, out, pass_configs=TEAMS, max_sms=1)
    assert {"alternate_tiles", "rotate"} <= applied(kernel)


@pytest.mark.parametrize("order", ORDERS)
def test_tiles_that_tables_shorten_or_skip(run, order):
    """The first rows are gathered, and each tile's steps are those that a table lists."""

    @T.prim_func
    def main(
        A: T.Tensor((64, 128), BF16),
        Rows: T.Tensor((7, 64), "int32"),
        Live: T.Tensor((7, 5), "int32"),
        C: T.Tensor((7, 64, 64), "float32"),
    ):
        with T.Kernel(7) as n:
            a, b = T.alloc_shared((64, 32), BF16), T.alloc_shared((64, 32), BF16)
            acc = T.alloc_fragment((64, 64), "float32")
            if Live[n, 4] > 0:
                T.clear(acc)
                for k in T.Pipelined(4, num_stages=2):
                    if Live[n, k] > 0:
                        for i, j in T.Parallel(64, 32):
                            a[i, j] = A[Rows[n, i], k * 32 + j]
                        T.copy(A[0, k * 32], b)
                        T.gemm(a, b, acc, transpose_B=True)
                T.copy(acc, C[n, :, :])

    draw = Draw(3)
    a, rows = draw.integers(64, 128, dtype=BF16), draw.integers(7, 64, dtype="int32", low=0, high=63)
    live = draw.integers(7, 5, dtype="int32", low=0, high=2)
    live[:, 4] = 1, 0, 1, 1, 0, 0, 1
    kept = (live[:, None, :4] > 0).repeat(32, 2)
    expected = np.where(live[:, 4, None, None], wide(a)[rows] * kept @ wide(a).T, 0)
    ordered = functools.partial(run, order=order)
    kernel = check(ordered, "sm_90a", main, a, rows, live, Out(expected, initial=0), pass_configs=TEAMS, max_sms=1)
    assert {"alternate_tiles", "producer_gathers"} <= applied(kernel)


@pytest.mark.quick
def test_the_turn_passes_before_the_last_wgmma_ends_and_before_the_epilogue_waits():
    plan = plan_of(LOOP + RESIDUAL.format("B[bx * 64 + i, j]"), grid=32, max_sms=4, alternate_tiles=True)
    steps = list(walk(plan.consumer))
    (passed,) = (at for at, s in enumerate(steps) if isinstance(s, PingPongBarrier) and s.kind == "pass")
    later = steps[passed:]
    assert any(isinstance(s, Wait) and (s.on, s.pending) == ("gemm", 0) for s in later)
    assert [s.channel.name for s in later if isinstance(s, ChannelOp) and s.kind == "wait"] == ["B_staged"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("body", "settings", "words"),
    [
        (LOOP + "I[bx * 256 + tx] = 1\n" + STORE, {"threads": 256}, "use threads=128"),
        (LOOP + STORE, {"warp_specialize": False}, "no producer"),
        (LOOP + STORE, {"persistent": False}, "not persistent"),
        (LOOP + STORE, {"target": "sm_100a"}, "tcgen05"),
    ],
    ids=["thread index", "no producer", "not persistent", "tcgen05"],
)
def test_why_warpgroups_do_not_alternate(body, settings, words):
    assert words in why_declined(body, "alternate_tiles", grid=32, max_sms=4, alternate_tiles=True, **settings)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("value", "loaded"),
    [
        ("B[bx * 64 + i, 64 + j]", {"B"}),
        ("B[bx * 64 + j, i] * D[i, j]", {"B", "D"}),
        ("T.if_then_else(bx * 64 + i < n, B[bx * 64 + i, j], 0)", {"B"}),
        ("B[i, j]\nfor i, j in T.Parallel(64, 64): C[2048 + i, j] = acc[i, j] * D[i, j]", {"B", "D"}),
        ("B[0, j] + B[i, 0]", set()),  # no whole tiles
        ("B[I[i], j]", set()),  # a gather
        ("B[i, j + 1]", set()),  # whose rows TMA cannot start
        ("C[bx * 64 + i, j]", set()),  # which the kernel writes
    ],
)
def test_the_producer_loads_an_epilogues_whole_tiles(value, loaded):
    producer = plan_of(LOOP + RESIDUAL.format(value), share_sm=False, stage_inputs=True).producer
    assert {s.tensor.buffer.name for s in walk(producer) if isinstance(s, TensorCopy)} == {"A", *loaded}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("stages", "depth", "words"), [(3, 64, "during the main loop$"), (4, 64, "has 3 stages"), (2, 128, "no room")]
)
def test_an_input_takes_one_of_four_stages_if_memory_is_short(stages, depth, words):
    remarks = planned(fused(4096, 4096, 768, 128, 256, stages, depth=depth)).remarks
    assert [bool(re.search(words, x.message)) for x in remarks if x.topic == "stage_inputs"] == [True]


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_a_staged_input_without_teams(run, target):
    shape, configs = (300, 136, 104), {"tilec.stage_inputs": True, "tilec.alternate_tiles": False}
    program, arguments = fused(*shape, 128, 64), fused_arguments(*shape)
    assert "stage_inputs" in applied(check(run, target, program, *arguments, pass_configs=configs, max_sms=2))


@pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")  # TMA cannot load an empty tensor
@pytest.mark.parametrize("K", [0, 64])
def test_sizes_known_only_at_launch(run, K):
    shape, program = (130, 72, K), fused(*T.dynamic("M, N, K"), 64, 64, 2, 128)
    check(run, "sm_90a", program, *fused_arguments(*shape), pass_configs=TEAMS, max_sms=1)
