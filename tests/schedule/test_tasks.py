"""Warps with different work: a softmax that is handed off, a recurrence, and operands that the producer converts."""

import numpy as np
import pytest

from examples.mla_decode import mla_decode
from tests.checking import Draw, Out, check, product
from tests.passes import plan_of, program_of, replay, why_declined
from tests.schedule.decisions import applied, planned
from tests.schedule.test_composition import CHAIN, EACH, LOAD_A, LOAD_B, kernel
from tests.schedule.test_operands import FP8, chain, chain_arguments
from tilec.ir.scheduled import Conversion
from tilec.ir.stmt import OnThreads, Reduce, walk

SOFTMAX = *CHAIN[:2], "T.reduce_max(s, row, dim=1)", f"{EACH} p[i, j] = s[i, j] - row[i]", *CHAIN[3:]
CONVERTED = LOAD_A, LOAD_B, f"{EACH} c[i, j] = b[j, i]", "T.gemm(a, c, acc)"
WITH_C = "c = T.alloc_shared((64, 64), 'float16')"


@pytest.mark.quick
def test_a_softmax_is_handed_off_only_where_one_warpgroup_cannot_hold_the_sums():
    assert {"hand_off", "split_k", "tma"} <= applied(planned(mla_decode(4, 128, 128, scale=0.1)))
    assert "one warpgroup could hold" in why_declined(kernel(*SOFTMAX), "hand_off", threads=256)


@pytest.mark.quick
def test_its_reductions_then_stay_in_one_warpgroup():
    consumer = plan_of(kernel(*SOFTMAX), threads=256, hand_off=True).consumer
    alone = [stmt for stmt in walk(consumer) if isinstance(stmt, OnThreads) and stmt.count == 128]
    reductions = [stmt for stmt in walk(consumer) if isinstance(stmt, Reduce)]
    assert reductions and set(reductions) <= set(walk(alone))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "words"), [("I[tx] = 1", "work of their own"), ("if row[0] > 0: T.clear(acc)", "outside a parallel loop")]
)
def test_what_cannot_be_handed_off_says_why(line, words):
    assert words in why_declined(kernel(*SOFTMAX, line), "hand_off", threads=256, hand_off=True)


@pytest.mark.quick
def test_a_recurrence_gets_a_warpgroup_only_if_asked():
    body = kernel(
        LOAD_A, "T.copy(acc, b)", "T.gemm(a, b, s, clear_accum=True)", "T.copy(s, D[k * 64, 0])", "T.gemm(a, a, acc)"
    )
    assert "not software-pipelined" in why_declined(body, "split_recurrence", threads=256)
    ranges = {
        (x.first, x.count)
        for x in walk(plan_of(body, threads=256, split_recurrence=True).consumer)
        if isinstance(x, OnThreads)
    }
    assert ranges == {(0, 128), (128, 128)}


def test_the_producer_transposes_fp8_values(run):
    assert "producer_converts" in applied(check(run, "sm_90a", chain(FP8), *chain_arguments(FP8)))


def test_it_permutes_those_that_need_no_transposing(run):
    body = """
        k8, v8 = T.alloc_shared((64, 64), "int8"), T.alloc_shared((64, 64), "int8")
        first, sums, p8 = (T.alloc_fragment((64, 64), dtype) for dtype in ("int32", "int32", "int8"))
        Bytes = T.view(A, (4096, 512), "int8")
        T.clear(sums)
        for k in T.Pipelined(5, num_stages=2):
            T.copy(Bytes[k * 64, 0], k8)
            T.gemm(k8, k8, first, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                p8[i, j] = first[i, j] % 5
            T.copy(Bytes[k * 64, 64], v8)
            T.gemm(p8, v8, sums, transpose_B=True)
        T.copy(sums, C[0, 0])
    """
    codes = Draw().integers(4096, 512, dtype="int8")
    tiles, expected = codes[:320].reshape(5, 64, 512), np.zeros((4096, 256))
    expected[:64, :64] = product(product(tiles[..., :64], tiles[..., :64].mT) % 5, tiles[..., 64:128].mT).sum(0)
    a, unused = codes.view(np.float16), (np.zeros(4096, np.int32), 0, np.zeros((4096, 256), np.float32))
    compiled = check(run, "sm_90a", program_of(body), a, a.copy(), Out(expected, initial=0), *unused)
    assert {"permute_k", "producer_converts"} <= applied(compiled) and "conversion" not in applied(compiled)


@pytest.mark.quick
def test_a_converted_operand_leaves_the_consumers_only_their_gemm():
    plan = plan_of(kernel(*CONVERTED, before=WITH_C))
    assert any(isinstance(stmt, Conversion) for stmt in walk(plan.producer))
    (loop,) = plan.roles[0].loops
    assert (len(loop.operations), loop.pending("gemm")) == (1, [1])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("b[i, j] * row[i]", "reads `row`"),
        ("b[i, j] * D[0, 0]", "reads `D`"),
        ("b[i, j] * own", "the block's own results"),
    ],
)
def test_what_the_producer_cannot_convert_says_why(value, words):
    before = f"{WITH_C}; T.fill(row, 2); D[0, 0] = 2; own = D[0, 1]"
    body = kernel(*CONVERTED[:2], f"{EACH} c[i, j] = {value}", CONVERTED[3], before=before)
    assert words in why_declined(body, "producer_converts", producer_converts=True, register_operands=False)


@pytest.mark.quick
def test_arithmetic_stays_with_the_consumers_unless_asked():
    body = kernel(*CONVERTED[:2], f"{EACH} c[i, j] = b[i, j] * 2", CONVERTED[3], before=WITH_C)
    assert "three warps" in why_declined(body, "producer_converts")
    assert "producer_converts" in applied(replay(body, producer_converts=True).compiled)
