"""GEMMs that no tcgen05.mma takes as they are written, or whose results do not fit side by side, still run on it."""

import math

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.attention_backward import attention_backward
from examples.gemm import gemm
from tests.checking import Draw, Out, check, product, wide
from tests.passes import replay
from tests.schedule.decisions import applied
from tilec.sim import Form

pytestmark = pytest.mark.filterwarnings("error::tilec.TilecWarning", "ignore::tilec.PerformanceWarning")


def decisions_on_tcgen05(kernel):
    assert "tcgen05.mma" in kernel.get_ptx() and "mma.sync" not in kernel.get_ptx()
    return applied(kernel)


@pytest.mark.parametrize("decision", ["transpose_tiles", "wide_chunks"])
def test_tf32_with_b_stored_k_by_n(run, decision):
    a, b = Draw().integers(130, 40, dtype="float32"), Draw(1).integers(40, 72, dtype="float32")
    program = gemm(130, 72, 40, 128, 64, 16, 2, dtype="float32", out_dtype="float32", b_is_nk=False)
    configs = {"tilec.wide_chunks": True, "tilec.block_pairs": True} if decision == "wide_chunks" else {}
    unwitnessed = [Form("B layout", "MN-major 32-bit, 128-byte swizzle of 32-byte atoms")] if configs else []
    kernel = check(run, "sm_100a", program, a, b, Out(product(a, b)), pass_configs=configs, unwitnessed=unwitnessed)
    assert decision in decisions_on_tcgen05(kernel)


@pytest.mark.parametrize("is_nk", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_a_thin_tile_times_decoded_weights_runs_transposed(run, is_nk):
    shape = (128, 32) if is_nk else (32, 128)

    @T.prim_func
    def main(X: T.Tensor((16, 96), "float16"), W: T.Tensor((3, *shape), "int8"), Y: T.Tensor((16, 128))):
        with T.Kernel(1):
            x, codes = T.alloc_shared((16, 32), "float16"), T.alloc_shared(shape, "int8")
            w, acc = T.alloc_fragment(shape, "float16"), T.alloc_fragment((16, 128), "float32")
            T.fill(acc, 1)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(X[0, k * 32], x)
                T.copy(W[k, 0, 0], codes)
                for i, j in T.Parallel(*shape):
                    w[i, j] = codes[i, j] - 1
                T.gemm(x, w, acc, transpose_B=is_nk)
            T.copy(acc, Y)

    x, w = Draw().integers(16, 96), Draw(1).integers(3, *shape, dtype="int8")
    weights = np.concatenate(w.swapaxes(1, 2) if is_nk else w) - 1
    assert "swap_operands" in decisions_on_tcgen05(check(run, "sm_100a", main, x, w, Out(1 + product(x, weights))))


def test_a_sum_of_512_columns_leaves_room_for_the_scores(run):
    """As in MLA."""

    @T.prim_func
    def main(Q: T.Tensor((64, 16), "float16"), KV: T.Tensor((32, 512), "float16"), Out: T.Tensor((64, 512))):
        with T.Kernel(1, threads=256):
            q, kv = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 512), "float16")
            score, acc = T.alloc_fragment((64, 16), "float32"), T.alloc_fragment((64, 512), "float32")
            weight = T.alloc_fragment((64, 16), "float16")
            T.copy(Q, q)
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(KV[k * 16, 0], kv)
                T.gemm(q, kv[:, :16], score, transpose_B=True, clear_accum=True)
                T.copy(score, weight)
                for i, j in T.Parallel(64, 512):
                    acc[i, j] *= 2
                T.gemm(weight, kv, acc)
            T.copy(acc, Out)

    q, kv = Draw().integers(64, 16), Draw(1).integers(32, 512)
    expected = product(product(q, kv[:, :16].T) * np.repeat([2, 1], 16), kv)
    assert "stack_halves" in decisions_on_tcgen05(check(run, "sm_100a", main, q, kv, Out(expected)))


@pytest.mark.sweep
def test_the_backward_pass_of_attention_shares_columns(run):
    q, k, v, d_out = (wide(x) for x in Draw().normal(4, 136, 128))
    score = q @ k.T / math.sqrt(128)
    lse = np.log(np.exp(score).sum(axis=1))
    weight, d_weight = np.exp(score - lse[:, None]), d_out @ v.T
    d_score = weight * (d_weight - (weight * d_weight).sum(axis=1, keepdims=True)) / math.sqrt(128)
    inputs = (x.astype("float16")[None, :, None] for x in (q, k, v, weight @ v, d_out))
    gradients = zip((d_score @ k, d_score.T @ q, weight.T @ d_out), ("float32", "float16", "float16"), strict=True)
    outputs = (Out(x[None, :, None], dtype, tolerance=0.02) for x, dtype in gradients)
    program = attention_backward(1, 1, 136, 128, False, block_queries=128, stages=1, dtype="float16")
    kernel = check(run, "sm_100a", program, *inputs, lse.astype("float32")[None, None], *outputs)
    assert "share_columns" in decisions_on_tcgen05(kernel)


def three_results(n, running):
    """Of 128 x n each. So many of them are running sums."""

    @T.prim_func
    def main(A: T.Tensor((2, 128, 16), "float16"), B: T.Tensor((3, n, 16), "float16"), C: T.Tensor((3, 128, n))):
        with T.Kernel(1, threads=512):
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((3, n, 16), "float16")
            sums = [T.alloc_fragment((128, n), "float32") for _ in range(3)]
            T.copy(B, b)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[k, 0, 0], a)
                for number, acc in enumerate(sums):
                    is_running = number < running
                    T.gemm(a, b[number, :, :], acc, transpose_B=True, clear_accum=k == 0 if is_running else True)
                    T.copy(acc, C[number, 0, 0])

    return main


def test_results_that_are_never_live_together_share_columns_and_a_running_sum_keeps_its_own(run):
    a, b = Draw().integers(2, 128, 16), Draw(1).integers(3, 192, 16)
    expected = np.stack([product(wide(a[1]) + wide(a[0]) * (n == 0), b[n].T) for n in range(3)])
    kernel = check(run, "sm_100a", three_results(192, 1), a, b, Out(expected))
    assert "share_columns" in decisions_on_tcgen05(kernel)
    assert "384 serve in place of 576" in str(kernel.remarks)


def test_results_that_are_live_together_fall_back_with_the_reason():
    kernel = tilec.compile(three_results(192, 2), target="sm_100a")
    messages = {remark.topic: remark.message for remark in kernel.remarks}
    assert "live together need 576" in messages["share_columns"] and "so mma.sync runs" in messages["tcgen05"]


def test_a_value_that_crosses_the_back_edge_shares_no_columns():
    body = """
    for k in T.serial(n):
        T.gemm(a, b, acc, clear_accum=k == 0)
        T.copy(acc, C[0, 0])
        T.gemm(a, b, s, clear_accum=True)
        T.copy(s, D[0, 0])
    """
    remarks = replay(body, target="sm_100a", share_columns=True).compiled.remarks
    assert [remark.verdict for remark in remarks if remark.topic == "share_columns"] == ["declined"]
