"""A GEMM's result that is added to a tensor goes through TMA, and stages are freed where that costs least."""

import functools

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, check, product, wide
from tests.schedule.decisions import planned

TMA_SUM = "cp.reduce.async.bulk.tensor"
M, K, STEPS = 100, 32, 3


def summed(columns, dtype, signals=False):
    """Three blocks each add three products to the same tile."""

    @T.prim_func
    def main(
        A: T.Tensor((3, STEPS, M, K), "float16"),
        B: T.Tensor((columns, K), "float16"),
        Flag: T.Tensor((1,), "int32"),
        C: T.Tensor((M, columns), dtype),
    ):
        with T.Kernel(3, threads=256) as part:
            a, b = T.alloc_shared((128, K), "float16"), T.alloc_shared((columns, K), "float16")
            acc = T.alloc_fragment((128, columns), "float32")
            T.copy(B, b)
            for step in T.Pipelined(STEPS, num_stages=2):
                T.copy(A[part, step, 0, 0], a)
                T.gemm(a, b, acc, transpose_B=True, clear_accum=True)
                T.atomic_add(C[0, 0], acc)
            if signals:
                T.atomic_max(Flag[0], 0, memory_order="release")

    return main


@pytest.mark.parametrize("order", ["late", "early"])
@pytest.mark.parametrize(
    ("columns", "dtype", "signals"),
    [
        (64, "float32", False),
        (104, "float32", False),
        (96, "float16", False),
        (40, "float16", False),
        (64, "float32", True),
    ],
)
def test_each_product_is_added_once(run, order, columns, dtype, signals):
    draw = Draw()
    a, b = draw.integers(3, STEPS, M, K, low=-1, high=1), draw.integers(columns, K, low=-1, high=1)
    expected = Out(1 + product(a, b.T).sum((0, 1)), dtype, initial=1)
    program = summed(columns, dtype, signals)
    kernel = check(functools.partial(run, order=order), "sm_90a", program, a, b, np.zeros(1, "int32"), expected)
    assert (TMA_SUM in kernel.get_ptx()) == (columns != 40 and not signals)


@pytest.mark.parametrize("order", ["late", "early", "random"])
@pytest.mark.parametrize("stages", [1, 2])
def test_releases_move_past_independent_work_and_share_a_fence(run, stages, order):
    @T.prim_func
    def main(A: T.Tensor((5, 64, 64), "float16"), X: T.Tensor((5, 64, 64), "float16"), C: T.Tensor((2, 64, 64))):
        with T.Kernel(1):
            a, x, doubled = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            squares, others = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.clear(squares)
            T.clear(others)
            for step in T.Pipelined(5, num_stages=stages):
                T.copy(A[step, 0, 0], a)
                T.copy(X[step, 0, 0], x)
                for i, j in T.Parallel(64, 64):
                    doubled[i, j] = 2 * x[j, i]
                T.gemm(doubled, doubled, others)
                T.gemm(a, a, squares)
                for i, j in T.Parallel(64, 64):
                    others[i, j] += 1
            T.copy(squares, C[0, 0, 0])
            T.copy(others, C[1, 0, 0])

    a, x = Draw().integers(2, 5, 64, 64)
    expected = Out(np.stack([product(a, a).sum(0), 4 * product(x, x).sum(0).T + 5]))
    run = functools.partial(run, order=order)
    kernel = check(run, "sm_90a", main, a, x, expected, pass_configs={"tilec.rotate": False})
    reasons = " ".join(remark.message for remark in kernel.remarks if remark.topic == "defer_release")
    assert "`a` is freed later" in reasons and "behind the next fence" in reasons


def summed_tiles(dtype, reads_back=False):
    """Two blocks each add three tiles, which overlap and hang over the tensor's edge."""

    @T.prim_func
    def main(X: T.Tensor((2, STEPS, 32, 64), dtype), Y: T.Tensor((1,), dtype), C: T.Tensor((40, 64), dtype)):
        with T.Kernel(2) as part:
            tile = T.alloc_shared((32, 64), dtype)
            for step in T.serial(STEPS):
                for i, j in T.Parallel(32, 64):
                    tile[i, j] = X[part, step, i, j] + Y[0]
                T.atomic_add(C[step * 8, 0], tile)
            if reads_back:
                Y[0] = C[0, 0]

    return main


@pytest.mark.parametrize("order", ["late", "early"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_tma_adds_a_shared_tile(run, dtype, order):
    x, total = Draw().integers(2, STEPS, 32, 64, dtype=dtype), np.ones((48, 64))
    for step in range(STEPS):
        total[step * 8 : step * 8 + 32] += wide(x[:, step]).sum(0) + 2
    expected = Out(total[:40], dtype, initial=1)
    kernel = check(functools.partial(run, order=order), "sm_90a", summed_tiles(dtype), x, np.ones(1, dtype), expected)
    assert TMA_SUM in kernel.get_ptx()


def test_threads_add_a_tile_to_a_tensor_that_they_also_read():
    assert TMA_SUM not in planned(summed_tiles("float32", reads_back=True)).source
