"""Forcing a decision does not get it past its condition of legality, and the remark names the obstacle.

Each program takes the decision until one flaw is written into it.
"""

import pytest

import tilec.language as T
from examples.gemm import gemm
from tests.passes import plan_of
from tests.schedule.decisions import BF16, applied, planned
from tilec.ir.stmt import Barrier, walk

BLOCK = 128


def product_with(flaw):
    """A GEMM on a grid that is odd both ways."""
    size = 3 * BLOCK
    Square = T.Tensor((size, size), BF16)

    @T.prim_func
    def kernel(A: Square, B: Square, C: Square, Count: T.Tensor((1,), "int32")):
        with T.Kernel(3, 3, threads=128) as (col, row):
            a = T.alloc_shared((BLOCK, 64), BF16)
            b = T.alloc_shared((BLOCK, 64), BF16)
            acc = T.alloc_fragment((BLOCK, BLOCK), "float32")
            T.clear(acc)
            if Count[0] > 0 if flaw == "optional loop" else True:
                for step in T.Pipelined(size // 64, num_stages=1 if flaw == "one stage" else 2):
                    T.copy(A[row * BLOCK, step * 64], a)
                    T.copy(B[col * BLOCK, step * 64], b)
                    if flaw == "break":
                        if Count[0] == step:
                            break
                    T.gemm(a, b, acc, transpose_B=True)
            if flaw == "reads its output":
                for i, j in T.Parallel(BLOCK, BLOCK):
                    acc[i, j] += C[row * BLOCK + i, col * BLOCK + j]
            if flaw == "atomic":
                T.atomic_add(Count[0], 1)
            if flaw == "spin-wait":
                while T.atomic_load(Count[0]) == 0:
                    pass
            if flaw == "numbered barrier":
                T.sync_threads(1, 128)
            T.copy(acc, C[row * BLOCK, col * BLOCK])

    return kernel


def chain_with(flaw):
    """Two GEMMs with a mask and a running sum between them, as in attention."""
    Tall = T.Tensor((4 * BLOCK, 64), BF16)

    @T.prim_func
    def kernel(Q: Tall, K: Tall, V: Tall, Keep: T.Tensor((4 * BLOCK,), "int32"), Out: Tall):
        with T.Kernel(4, threads=256) as tile:
            q = T.alloc_shared((BLOCK, 64), BF16)
            k = T.alloc_shared((64, 64), BF16)
            v = T.alloc_shared((64, 64), BF16)
            score = T.alloc_fragment((BLOCK, 64), "float32")
            weight = T.alloc_fragment((BLOCK, 64), BF16)
            acc = T.alloc_fragment((BLOCK, 64), "float32")
            mass = T.alloc_fragment((BLOCK,), "float32")
            total = T.alloc_fragment((BLOCK,), "float32")
            T.copy(Q[tile * BLOCK, 0], q)
            T.clear(acc)
            T.clear(total)
            for step in T.Pipelined(8, num_stages=2):
                T.copy(K[step * 64, 0], k)
                T.copy(V[step * 64, 0], v)
                if flaw == "changing operand":
                    T.copy(Q[step * 32, 0], q)
                T.gemm(q, k, score, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
                for i, j in T.Parallel(BLOCK, 64):
                    if (Keep[step * 64 + j] if flaw == "mask from memory" else step * 64 + j) > tile * BLOCK + i:
                        score[i, j] = 0
                T.reduce_sum(score, mass, dim=1)
                for i in T.Parallel(BLOCK):
                    total[i] += mass[i] * mass[i] if flaw == "squared sum" else mass[i]
                T.copy(score, weight)
                T.gemm(weight, v, acc, policy=T.GemmWarpPolicy.FullRow)
                if flaw == "barrier":
                    T.sync_threads()
            for i, j in T.Parallel(BLOCK, 64):
                Out[tile * BLOCK + i, j] = acc[i, j] / total[i]

    return kernel


def reasons(compiled, decision):
    return " ".join(r.message for r in compiled.remarks if (r.topic, r.verdict) == (decision, "declined"))


OBSTACLES = [
    ("multicast", product_with, "atomic", "cannot be done twice"),
    ("multicast", product_with, "reads its output", "cannot be done twice"),
    ("persistent", product_with, "numbered barrier", "by hand"),
    ("persistent", product_with, "spin-wait", "wait for another block"),
    ("warp_stores", product_with, "reads its output", "also accesses `C`"),
    ("defer_stores", product_with, "optional loop", "sure to be reached"),
    ("defer_release", product_with, "one stage", "two stages"),
    ("fold_clears", product_with, "break", "sure to run"),
    ("rotate", chain_with, "barrier", "needs a barrier"),
    ("guard_masks", chain_with, "mask from memory", "no bound"),
    ("late_sums", chain_with, "squared sum", "the whole sum"),
    ("hold_operands", chain_with, "changing operand", "the loop changes"),
]


@pytest.mark.parametrize(("decision", "program", "flaw", "reason"), OBSTACLES)
def test_a_flaw_stops_a_forced_decision(decision, program, flaw, reason):
    options = {"fast_math": True, "persistent": True, decision: True}
    assert decision in applied(planned(program(None), **options))
    flawed = planned(program(flaw), **options)
    assert decision not in applied(flawed)
    assert reason in reasons(flawed, decision)


def test_sums_are_reordered_only_with_fast_math():
    assert "needs fast math" in reasons(planned(chain_with(None), late_sums=True), "late_sums")


def test_a_cluster_draws_no_tiles_from_a_counter():
    options = {"persistent": True, "tile_counter": True}
    assert "tile_counter" in applied(planned(product_with(None), multicast=False, **options))
    assert "take their tiles together" in reasons(
        planned(product_with(None), multicast=True, **options), "tile_counter"
    )


def test_one_sm_holds_no_cluster():
    assert "no room" in reasons(planned(product_with(None), multicast=True, max_sms=1), "multicast")


def test_a_single_row_has_no_panels():
    assert "single row" in reasons(planned(gemm(BLOCK, 4096, 256), tile_order=True), "tile_order")


def test_a_long_formula_that_repeats_one_load_costs_no_barrier():
    body = """
    hashed = lambda x, rounds: hashed(x ^ x >> 3, rounds - 1) if rounds else x
    for k in T.serial(8):
        T.gemm(a, b, s, clear_accum=True)
        for i, j in T.Parallel(64, 64):
            acc[i, j] += s[i, j] * hashed(I[k] + j, 9)
    """
    assert not any(isinstance(stmt, Barrier) for stmt in walk(plan_of(body).consumer))
