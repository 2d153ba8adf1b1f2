"""Python's statements, traced."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec.language as T
from tests.frontend.tracing import integers, poisoned, refused, run
from tilec.ir import stmt

Ints = T.Tensor((8,), "int32")


@pytest.mark.parametrize("bounds", [(0, 8, 1), (1, 8, 3), (7, -1, -1), (7, 0, -3), (5, 5, 1), (5, 2, 1), (2, 5, -1)])
@pytest.mark.parametrize("known", [True, False], ids=["static", "loaded"])
def test_ranges_are_pythons(bounds, known):
    @T.prim_func
    def visit(Bounds: T.Tensor((3,), "int32"), Order: Ints):
        with T.Kernel(1, threads=1):
            iterations = T.alloc_var("int32")
            for i in range(*(bounds if known else (Bounds[0], Bounds[1], Bounds[2]))):
                Order[iterations] = i
                iterations += 1
                Bounds[0] = 100  # the bounds were read once
                Bounds[2] = 100

    order = poisoned(8, "int32")
    run(visit, np.array(bounds, "int32"), order)
    assert order.tolist() == [*range(*bounds), *[-77] * 8][:8]


def test_while_break_and_continue():
    @T.prim_func
    def collatz(A: Ints, Odd: Ints):
        with T.Kernel(1, threads=8):
            tx = T.get_thread_binding()
            n = T.alloc_var("int32", init=A[tx])
            odd = T.alloc_var("int32")
            while True:
                if n == 1:
                    break
                if n % 2 == 0:
                    n //= 2
                    continue
                n = 3 * n + 1
                odd += 1
            while odd > 10:
                odd -= 10
            Odd[tx] = odd

    def reference(n):
        return 0 if n == 1 else reference(n // 2) if n % 2 == 0 else 1 + reference(3 * n + 1)

    a, odd = np.array([1, 2, 3, 6, 7, 9, 27, 97], "int32"), poisoned(8, "int32")
    run(collatz, a, odd)
    assert odd.tolist() == [(count - 1) % 10 + 1 if (count := reference(n)) else 0 for n in a.tolist()]


def test_continue_in_a_parallel_loop_and_break_in_a_grid():
    @T.prim_func
    def program(A: Ints, B: Ints, Count: Ints):
        with T.Kernel(1, threads=4):
            for i in T.Parallel(8):
                if A[i] < 0:
                    continue
                B[i] = A[i]
            for i, j in T.grid(3, 4):
                Count[0] = 10 * i + j
                if i == 1 and j == 2:
                    T.loop_break()

    a, b, count = integers(8, "int32"), poisoned(8, "int32"), poisoned(8, "int32")
    run(program, a, b, count)
    assert_array_equal(b, np.where(a < 0, -77, a))
    assert count[0] == 12


def test_lists_are_unrolled_and_compile_time_branches_are_not_traced():
    weights = [3, 0, 5, None, "never"]

    @T.prim_func
    def program(A: Ints):
        with T.Kernel(1, threads=1):
            total = 0
            for position, weight in enumerate(weights):
                if weight is None:
                    break
                if weight == 0:
                    continue
                total = total + A[position] * weight
            if len(weights) > 2:
                offset = sum([k for k in range(4) if k % 2])
            else:
                offset = does_not_exist  # noqa: F821
            A[7] = total + offset

    a = integers(8, "int32")
    run(program, a)
    assert a[7] == 3 * a[0] + 5 * a[2] + 4
    assert not any(statement.blocks for statement in program.program.kernels[0].body)


def test_lazy_operators_have_only_the_chosen_sides_effects():
    @T.prim_func
    def program(A: Ints, Calls: Ints, Out: T.Tensor((8, 5), "int32")):
        with T.Kernel(1, threads=8):
            tx = T.get_thread_binding()

            def call(slot):
                return T.atomic_add(Calls[slot], 1, return_prev=True) >= 0

            Out[tx, 0] = A[tx] > 0 and call(0)
            Out[tx, 1] = A[tx] > 0 or call(1)
            Out[tx, 2] = 7 if A[tx] > 0 else call(2)
            Out[tx, 3] = T.if_then_else(A[tx] > 0, call(3), 9)
            Out[tx, 4] = A[tx] or 5

    a, calls, out = np.array([3, -1, 0, 4, 5, -2, 0, -6], "int32"), np.zeros(8, "int32"), poisoned((8, 5), "int32")
    run(program, a, calls, out)
    assert calls[:4].tolist() == [3, 5, 5, 3]
    assert out.tolist() == [[x > 0, 1, 7 if x > 0 else 1, 1 if x > 0 else 9, x or 5] for x in a]


def test_chained_comparisons_and_membership():
    @T.prim_func
    def program(A: Ints, Out: T.Tensor((8, 4), "bool")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Out[i, 0] = -2 < A[i] <= i != 3
                Out[i, 1] = A[i] in (0, 3, i)
                Out[i, 2] = i not in [1, 2] and not A[i]
                Out[i, 3] = ~(A[i] > 0) & (i > 1) | (i == 0)

    a, out = np.array([3, -1, 0, 1, 4, -2, 0, 9], "int32"), np.zeros((8, 4), bool)
    run(program, a, out)
    rows = enumerate(a.tolist())
    assert out.tolist() == [
        [-2 < x <= i != 3, x in (0, 3, i), i not in [1, 2] and not x, (x <= 0 and i > 1) or i == 0] for i, x in rows
    ]


def test_pythons_min_and_max():
    @T.prim_func
    def program(A: Ints, X: T.Tensor((8,))):
        with T.Kernel(1):
            for i in T.Parallel(8):
                A[i] = max(min(A[i], i, 4), min([-2, 5]))
                X[i] = max(X[i], 0.5)

    a, x = integers(8, "int32"), np.array([np.nan, *range(-3, 4)], "float32")
    expected = np.maximum(np.minimum(a, np.minimum(np.arange(8), 4)), -2), [max(value, 0.5) for value in x]
    run(program, a, x)
    assert_array_equal((a, x), expected)


def test_branches_in_both_spellings_and_thread_return():
    @T.prim_func
    def program(A: Ints):
        with T.Kernel(1, threads=8):
            tx = T.get_thread_binding()
            with T.If(tx < 2):
                with T.Then():
                    A[tx] = 10
                with T.Else():
                    if tx == 2:
                        A[tx] = 20
                    elif tx == 3:
                        T.thread_return()
                    elif tx < 6:
                        A[tx] = 30
            A[tx] += 1

    a = np.zeros(8, "int32")
    run(program, a)
    assert a.tolist() == [11, 11, 21, 0, 31, 31, 1, 1]


def test_nested_parallel_loops_merge_or_become_serial():
    @T.prim_func
    def program(A: T.Tensor((4, 6)), Scale: T.Tensor((4,)), B: T.Tensor((4, 6))):
        with T.Kernel(1):
            for i in T.Parallel(4):
                scale = Scale[i]
                for j in T.Parallel(6):
                    A[i, j] *= scale
            for i in T.Parallel(4):
                for j in T.Parallel(i + 1):
                    B[i, j] = A[i, j]

    a, scale, b = integers((4, 6)), integers(4, seed=1), np.zeros((4, 6), "float32")
    expected = np.tril(a * scale[:, None])
    run(program, a, scale, b)
    assert_array_equal(b, expected)
    loops = [s for s in stmt.walk(program.program.kernels[0].body) if isinstance(s, stmt.Parallel)]
    assert [loop.shape for loop in loops] == [(4, 6), (4,)]


@pytest.mark.parametrize(("domain", "group"), [((3, 13), 4), ((2, 3, 8), 8), ((5, 3), 8)])
def test_persistent_loop_visits_each_tile_once_in_grouped_order(domain, group):
    @T.prim_func
    def program(Numbers: T.Tensor(domain, "int32")):
        with T.Kernel(1, threads=1):
            for first in range(5):
                for point in T.Persistent(domain, 5, first, group_size=group):
                    Numbers[point] += 1 + first

    numbers, width = np.zeros(domain, "int32"), min(group, domain[-1])
    run(program, numbers)
    padded = (-(-domain[-1] // width), *domain[:-1], width)
    for point in np.ndindex(domain):
        assert (
            numbers[point] == 1 + np.ravel_multi_index((point[-1] // width, *point[:-1], point[-1] % width), padded) % 5
        )


@pytest.mark.parametrize("column_major", [True, False])
@pytest.mark.parametrize("width", [1, 4, 20])
def test_tile_scheduler(width, column_major):
    @T.prim_func
    def program(Numbers: T.Tensor((6, 13), "int32"), n: T.int32):
        with T.Kernel(7, threads=1) as worker:
            tiles = T.PersistentTileScheduler(6, n, 7, swizzle_size=width, column_major=column_major)
            tiles.init(worker)
            while tiles.valid():
                Numbers[tiles.m_idx, tiles.n_idx] = worker + 7 * tiles.current_iter
                tiles.next_tile()

    numbers = poisoned((6, 13), "int32")
    run(program, numbers, 13)
    key = (lambda m, n: (n // width, m, n)) if column_major else (lambda m, n: (m // width, n, m))
    assert [numbers[tile] for tile in sorted(np.ndindex(6, 13), key=lambda tile: key(*tile))] == list(range(78))


def test_thread_coordinates_and_warpgroups():
    @T.prim_func
    def program(A: T.Tensor((3, 4, 32, 2), "int32")):
        with T.Kernel(1, threads=(32, 4, 3)) as (_,):
            x, y, z = T.get_thread_bindings()
            A[z, y, x, 0] = T.get_warp_idx() * 100 + T.get_lane_idx()
            with T.ws(0, 2):
                A[z, y, x, 1] = T.get_warp_group_idx() + T.get_thread_extent(1)

    a = poisoned((3, 4, 32, 2), "int32")
    run(program, a)
    assert_array_equal(a[..., 0].reshape(12, 32), np.arange(12)[:, None] * 100 + np.arange(32))
    assert_array_equal(a[..., 1].reshape(3, -1), np.repeat([[4], [-77], [6]], 128, axis=1))


def test_kernels_share_scratch_and_a_host_loop_repeats_one():
    n = T.dynamic("n")

    @T.prim_func
    def program(A: T.Tensor((n,))):
        doubled = T.alloc_global((n,), "float32")
        blocks = T.ceildiv(n, 4)
        for step in range(2):
            with T.Kernel(blocks) as bx:
                for i in T.Parallel(4):
                    doubled[bx * 4 + i] = 2 * A[bx * 4 + i] + step
            with T.Kernel(blocks) as bx:
                for i in T.Parallel(4):
                    A[bx * 4 + i] = doubled[n - 1 - bx * 4 - i]

    a = integers(10)
    expected = 4 * a + 1
    run(program, a)
    assert_array_equal(a, expected)
    assert len({kernel.name for kernel in program.program.kernels}) == 4


def test_assertions_are_checked_as_early_as_they_can_be():
    def make(block):
        n = T.dynamic("n")

        @T.prim_func
        def program(A: T.Tensor((n,))):
            assert block % 8 == 0, f"{block} is odd"  # here
            assert n % block == 0, "ragged"
            with T.Kernel(1):
                assert A[0] > 0

        return program.program

    with refused("7 is odd", kind=AssertionError):
        make(7)
    program = make(8)
    assert [message for _, message, _ in program.requirements] == ["ragged"]
    assert [statement.message for statement in program.kernels[0].body] == ["A[0] > 0"]


def test_jumps_that_have_no_meaning_are_refused():
    with refused("T.Parallel", "`break`"):

        @T.prim_func
        def in_parallel(A: Ints):
            with T.Kernel(1):
                for i in T.Parallel(8):
                    if A[i]:
                        break  # here

    with refused("unrolled while tracing"):

        @T.prim_func
        def in_unrolled(A: Ints):
            with T.Kernel(1):
                for i in [1, 2]:
                    if A[i]:
                        continue  # here

    with refused("T.thread_return"):

        @T.prim_func
        def early(A: Ints):
            with T.Kernel(1):
                if A[0]:
                    return  # here


def test_what_python_cannot_do_with_run_time_values_is_refused():
    with refused("`i` is known only at run time"):

        @T.prim_func
        def indexes_list(A: Ints):
            with T.Kernel(1):
                for i in range(2):
                    A[i] = [5, 6][i]  # here

    def relu(x):
        return x if x > 0 else 0  # here

    with refused("T.macro", "called from", "A[0] = relu(A[0])"):

        @T.prim_func
        def branches_in_helper(A: Ints):
            with T.Kernel(1):
                A[0] = relu(A[0])

    with refused("`try`"):

        @T.prim_func
        def tries(A: Ints):
            try:  # here
                pass
            finally:
                pass

    with refused("inside `with T.Kernel"):

        @T.prim_func
        def stores_on_host(A: Ints):
            A[0] = 1  # here
