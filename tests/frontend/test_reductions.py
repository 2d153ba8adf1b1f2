"""Reductions, scans and reducers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec.language as T
from tests.frontend.tracing import integers, poisoned, refused, run
from tilec.ir import stmt

COMBINE = {
    "sum": np.add, "max": np.maximum, "min": np.minimum,
    "bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor,
}  # fmt: skip


@pytest.mark.parametrize("kind", [*COMBINE, "abssum", "absmax"])
@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_local])
def test_reduce_combines_with_the_destination_once(kind, allocate):
    @T.prim_func
    def program(A: T.Tensor((3, 5, 4), "int32"), Kept: T.Tensor((3, 4), "int32"), Fresh: T.Tensor((3, 4), "int32")):
        with T.Kernel(1, threads=1):
            tile, out = allocate((3, 5, 4), "int32"), allocate((3, 1, 4), "int32")
            T.copy(A, tile)
            T.copy(Kept, out)
            T.reduce(tile, out, kind, dim=1, clear=False)
            T.copy(out, Kept)
            getattr(T, f"reduce_{kind}")(tile, out, dim=-2)
            T.copy(out, Fresh)

    a, old, fresh = integers((3, 5, 4), "int32"), integers((3, 4), "int32", 1), poisoned((3, 4), "int32")
    kept, combine = old.copy(), COMBINE[kind.removeprefix("abs")]
    run(program, a, kept, fresh)
    assert_array_equal(fresh, combine.reduce(abs(a) if kind.startswith("abs") else a, axis=1))
    assert_array_equal(kept, combine(old, fresh))


@pytest.mark.parametrize("n", [0, 5, 8])
def test_scans_of_slices_and_of_run_time_extents(n):
    @T.prim_func
    def program(A: T.Tensor((2, 8)), count: T.int32):
        with T.Kernel(1):
            tile = T.alloc_shared((2, 8), "float32")
            T.copy(A, tile)
            T.cumsum(tile[0, 2:7])
            T.cummax(tile[1, 0:count], reverse=True)
            T.copy(tile, A)

    a = integers((2, 8))
    expected = a.copy()
    expected[0, 2:7], expected[1, :n] = a[0, 2:7].cumsum(), np.maximum.accumulate(a[1, :n][::-1])[::-1]
    run(program, a, n)
    assert_array_equal(a, expected)


@pytest.mark.parametrize("width", [3, 40])
def test_any_of_and_all_of(width):
    @T.prim_func
    def program(A: T.Tensor((3, width), "int8"), Out: T.Tensor((3, 2), "int32")):
        with T.Kernel(3, threads=1) as bx:
            Out[bx, 0] = T.any_of(A[bx, :])
            Out[bx, 1] = T.all_of(A[bx, :])

    a, out = np.zeros((3, width), "int8"), poisoned((3, 2), "int32")
    a[1, -1] = a[2] = 2
    run(program, a, out)
    assert out.tolist() == [[0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize("kind", COMBINE)
@pytest.mark.parametrize("is_projection", [True, False], ids=["projection", "scatter"])
def test_reducer_counts_each_contribution_once(kind, is_projection):
    @T.prim_func
    def program(A: T.Tensor((2, 3, 5, 4), "int16"), Out: T.Tensor((2, 5), "int16")):
        with T.Kernel(1, threads=32):
            reducer, result = T.alloc_reducer(5, "int16", op=kind), T.alloc_fragment(5, "int16")
            for epoch in range(2):
                T.reducer_init(reducer, 6)
                for k in range(2):
                    for i, j, m in T.Parallel(3, 5, 2):
                        T.reducer_update(reducer[j if is_projection else 4 - j], A[epoch, i, j, 2 * k + m])
                T.finalize_reducer(reducer, result)
                T.copy(result, Out[epoch, :])

    a, out = integers((2, 3, 5, 4), "int16", low=-100, high=100), poisoned((2, 5), "int16")
    run(program, a, out)
    assert_array_equal(out[:, :: 1 if is_projection else -1], COMBINE[kind].reduce(a, axis=(1, 3), initial=6))
    uses_atomics = any(isinstance(s, stmt.Atomic) for s in stmt.walk(program.program.kernels[0].body))
    assert uses_atomics != is_projection


def test_reducers_in_the_older_spelling():
    @T.prim_func
    def program(A: T.Tensor((4, 8)), Rows: T.Tensor((4,)), Total: T.Tensor((1,))):
        with T.Kernel(1, threads=32):
            rows = T.alloc_reducer(4, "float32", replication="all")
            total = T.alloc_reducer(1, "float32", replication="all")
            T.clear(rows)
            T.fill(total, 0)
            for i, j in T.Parallel(4, 8):
                if A[i, j] > 0:
                    rows[i] = rows[i] + A[i, j] + 1
                total[0] -= A[i, j]
            total[0] += T.get_thread_binding()
            T.finalize_reducer(rows)
            T.finalize_reducer(total)
            total[0] += 1000
            for i in T.Parallel(4):
                rows[i] += total[0]
                Rows[i] = rows[i]
            T.copy(total, Total)

    a, rows, total = integers((4, 8)), poisoned(4), poisoned(1)
    run(program, a, rows, total)
    assert total[0] == -a.sum() + sum(range(32)) + 1000
    assert_array_equal(rows, np.where(a > 0, a + 1, 0).sum(1) + total)


def test_a_store_that_is_not_the_reducers_operation_is_refused():
    with refused("T.reducer_update"):

        @T.prim_func
        def program(A: T.Tensor((8,))):
            with T.Kernel(1):
                peak = T.alloc_reducer(1, "float32", op="max")
                for i in T.Parallel(8):
                    peak[0] += A[i]  # here
