import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Out, product, refused


def test_a_name_is_a_snapshot_and_not_a_formula(check, draw):
    @T.prim_func
    def main(A: T.Tensor((64,)), Old: T.Tensor((64,)), Count: T.Tensor((1,), T.int32), Seen: T.Tensor((64,), T.int32)):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            old = A[tx]
            A[tx] = 100
            Old[tx] = old
            ticket = T.atomic_add(Count[0], 1, return_prev=True)
            Seen[ticket] = ticket + ticket

    a = draw.integers(64)
    check(main, Out(np.full(64, 100), initial=a), Out(a), Out([64], "int32", 0), Out(2 * np.arange(64), "int32"))


def test_a_literal_assigned_under_a_run_time_branch_does_not_escape():
    with pytest.raises(tilec.ProgramError, match="alloc_var") as caught:

        @T.prim_func
        def main(A: T.Tensor((1,))):
            with T.Kernel(1):
                sign = 1
                if A[0] < 0:
                    sign = -1
                A[0] = sign

    assert "sign" in caught.value.loc.text


def test_a_name_is_not_carried_around_a_loop():
    with pytest.raises(tilec.ProgramError, match="alloc_var") as caught:

        @T.prim_func
        def main(A: T.Tensor((1,))):
            with T.Kernel(1):
                total = 0
                for i in range(4):
                    total = total + 1
                A[0] = total

    assert "total" in caught.value.loc.text


def test_python_syntax_has_pythons_meaning(check, draw):
    @T.prim_func
    def main(A: T.Tensor((8,), T.int32), Ranges: T.Tensor((32, 3), T.int32), B: T.Tensor((32, 4), T.int32)):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            table = T.alloc_shared((8,), T.int32)
            trace = T.alloc_var(T.int32, 0)
            T.copy(A, table)
            B[tx, 0] = 1 if 3 < tx <= 9 else 0
            B[tx, 1] = 1 if tx < 8 and table[tx] > 0 else 0
            B[tx, 2] = 1 if tx >= 8 or not table[tx] > 0 else 0
            for i in range(Ranges[tx, 0], Ranges[tx, 1], Ranges[tx, 2]):
                trace = trace * 3 + i
            for i in range(5, -2, -3):
                trace = trace * 3 + i
            for i in range(4, 4):
                trace = 0
            B[tx, 3] = trace

    a, ranges = draw.integers(8, dtype="int32"), draw.integers(32, 3, dtype="int32", low=-5, high=5)
    ranges[ranges[:, 2] == 0, 2] = -1
    expected = [
        [3 < tx <= 9, tx < 8 and a[tx] > 0, tx >= 8 or not a[tx] > 0, np.polyval([*range(*ranges[tx]), 5, 2, -1], 3)]
        for tx in range(32)
    ]
    check(main, a, ranges, Out(np.array(expected), "int32"))


@pytest.mark.parametrize("order", ["row", "column"])
def test_a_swizzled_grid_with_a_remainder_visits_each_tile_once(check, order):
    @T.prim_func
    def main(Visits: T.Tensor((7, 13), T.int32)):
        with T.Kernel(13, 7, threads=32) as (x, y):
            T.use_swizzle(4, order)
            T.atomic_add(Visits[y, x], 1)

    check(main, Out(np.full((7, 13), 32), "int32", 0))


def test_persistent_loops_with_a_remainder_visit_each_tile_once(check):
    @T.prim_func
    def main(Visits: T.Tensor((8, 16), T.int32)):
        with T.Kernel(6, threads=32) as worker:
            for y, x in T.Persistent([7, 13], 6, worker, group_size=4):
                T.atomic_add(Visits[y, x], 1)
            tiles = T.PersistentTileScheduler(7, 13, num_workers=6, swizzle_size=4)
            tiles.init(worker)
            while tiles.valid():
                T.atomic_add(Visits[tiles.m_idx, tiles.n_idx], 100)
                tiles.next_tile()

    check(main, Out(np.pad(np.full((7, 13), 32 * 101), ((0, 1), (0, 3))), "int32", 0))


def test_int64_indices_rank_0_tensors_and_extents_of_1(check, draw):
    @T.prim_func
    def main(A: T.Tensor((9, 1)), Index: T.Tensor((5,), T.int64), Scale: T.Tensor(()), B: T.Tensor((1, 5, 1))):
        with T.Kernel(1):
            one = T.alloc_fragment((1, 1), T.float32)
            one[0, 0] = Scale[()]
            for u, i, v in T.Parallel(1, 5, 1):
                B[u, i, v] = A[Index[i], v] * one[u, v]

    a = draw.integers(9, 1, dtype="float32", low=1)
    expected = 2 * np.array([a[8, 0], 0, a[0, 0], 0, a[3, 0]]).reshape(1, 5, 1)
    check(main, a, np.int64([8, -1, 0, 2**32 + 1, 3]), np.array(2, "float32"), Out(expected))


def test_one_type_object_declares_several_tensors(check, draw):
    vector = T.Tensor((40,))

    @T.prim_func
    def main(A: vector, B: vector, C: vector):
        with T.Kernel(1):
            for i in T.Parallel(40):
                C[i] = A[i] - B[i]

    a, b = draw.integers(2, 40, dtype="float32")
    check(main, a, b, Out(a - b))


@pytest.mark.parametrize(
    ("mistake", "name"),
    [
        (lambda a, tile: T.copy(a, tile, colaesced_width=4), "colaesced_width"),
        (lambda a, tile: T.copy(a, tile, annotations={"mystery": 1}), "mystery"),
        (lambda a, tile: T.copy(a, tile, eviction_policy="evict_all"), "evict_all"),
        (lambda a, tile: T.tcgen05_gemm_sp(tile, tile, tile, tile), "tcgen05_gemm_sp"),
        (lambda a, tile: T.annotate_layout({tile: T.Layout((16, 16), lambda i, j: i + j)}), "one place"),
    ],
)
def test_input_is_refused_and_never_dropped(mistake, name):
    with refused("lambda", name):

        @T.prim_func
        def main(A: T.Tensor((16, 16))):
            with T.Kernel(1):
                mistake(A, T.alloc_shared((16, 16), T.float32))

        tilec.compile(main, target="sm_80")


def test_iterations_that_store_different_values_to_one_place_are_refused(target):
    with refused("i, j"):

        @T.prim_func
        def main(A: T.Tensor((8, 32)), B: T.Tensor((8,))):
            with T.Kernel(1):
                for i, j in T.Parallel(8, 32):
                    B[i] = A[i, j]

        tilec.compile(main, target=target)


def test_iterations_may_store_the_same_value_to_one_place(check, draw):
    @T.prim_func
    def main(A: T.Tensor((8,)), B: T.Tensor((8,))):
        with T.Kernel(1):
            for i, j in T.Parallel(8, 32):
                B[i] = A[i]

    a = draw.integers(8, dtype="float32")
    check(main, a, Out(a))


def test_an_accumulator_never_initialised_is_zeroed_with_a_warning(check, draw):
    a, b = draw.integers(2, 64, 64)
    with pytest.warns(tilec.TilecWarning, match="acc"):

        @T.prim_func
        def main(A: T.Tensor((64, 64), T.float16), B: T.Tensor((64, 64), T.float16), C: T.Tensor((64, 64))):
            with T.Kernel(1):
                a = T.alloc_shared((64, 32), T.float16)
                b = T.alloc_shared((32, 64), T.float16)
                acc = T.alloc_fragment((64, 64), T.float32)
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(A[0, 32 * k], a)
                    T.copy(B[32 * k, 0], b)
                    T.gemm(a, b, acc)
                T.copy(acc, C)

        check(main, a, b, Out(product(a, b)))


def test_a_point_copy_along_the_wrong_axis_warns_and_shows_the_slice(check, draw):
    a = draw.integers(32, 2, 32, dtype="float32")
    expected = np.zeros((2, 16, 32))
    expected[:, :2] = a[::16]
    with pytest.warns(tilec.TilecWarning, match=r"A\[[^\]]*:"):

        @T.prim_func
        def main(A: T.Tensor((32, 2, 32)), B: T.Tensor((2, 16, 32))):
            with T.Kernel(2) as block:
                tile = T.alloc_shared((16, 32), T.float32)
                T.copy(A[block * 16, 0, 0], tile)
                T.copy(tile, B[block, :, :])

        check(main, a, Out(expected))
