"""Each program multiplies some of eight pairs of tiles, and must mean what its serial loop means."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Out, product, wide

Left, Right, Result = T.Tensor((8, 64, 32), T.float16), T.Tensor((8, 32, 32), T.float16), T.Tensor((64, 32))
Steps = T.Tensor((8,), T.int32)


@T.macro
def tiles():
    a = T.alloc_shared((64, 32), T.float16)
    b = T.alloc_shared((32, 32), T.float16)
    acc = T.alloc_fragment((64, 32), T.float32)
    T.clear(acc)
    return a, b, acc


@T.macro
def step(A, B, k, a, b, acc):
    T.copy(A[k, :, :], a)
    T.copy(B[k, :, :], b)
    T.gemm(a, b, acc)


@pytest.fixture
def a(draw):
    return draw.integers(8, 64, 32)


@pytest.fixture
def b(draw):
    return draw.integers(8, 32, 32)


@pytest.fixture
def total(a, b):
    return lambda steps: Out(product(a, b)[list(steps)].sum(axis=0))


def is_asynchronous(kernel):
    return "cp.async" in kernel.get_ptx()


def test_every_count_of_iterations_at_run_time(agree, target, a, b, total):
    @T.prim_func
    def main(A: Left, B: Right, start: T.int32, stop: T.int32, C: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            for k in T.Pipelined(start, stop, num_stages=3):
                step(A, B, k, a, b, acc)
            T.copy(acc, C)

    kernel = tilec.compile(main, target=target)
    for start, stop in [(0, 0), (5, 2), (0, 1), (3, 5), (1, 4), (1, 8)]:
        agree(kernel, a, b, start, stop, total(range(start, stop)))
    assert is_asynchronous(kernel)


def test_short_static_loops_in_a_row(check, a, b, total):
    @T.prim_func
    def main(A: Left, B: Right, C: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            for k in T.Pipelined(0, num_stages=2):
                step(A, B, k, a, b, acc)
            for k in T.Pipelined(2, num_stages=4):
                step(A, B, k, a, b, acc)
            for k in T.Pipelined(3, 8, num_stages=3):
                step(A, B, k, a, b, acc)
            T.copy(acc, C)

    check(main, a, b, total([0, 1, *range(3, 8)]))


def test_a_tile_is_read_before_its_refill(check, a, b):
    @T.prim_func
    def main(A: Left, B: Right, C: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            T.fill(a, 1)
            for k in T.Pipelined(5, num_stages=3):
                T.copy(B[k, :, :], b)
                T.gemm(a, b, acc)
                T.copy(A[k, :, :], a)
            T.copy(acc, C)

    kernel = check(main, a, b, Out(product([np.ones((64, 32)), *a[:4]], b[:5]).sum(axis=0)))
    assert any(remark.verdict != "applied" and "T.copy(A" in remark.loc.text for remark in kernel.remarks)


def test_a_tile_is_read_after_the_loop(check, agree, a, b, total):
    @T.prim_func
    def main(A: Left, B: Right, n: T.int32, C: Result, Last: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            T.fill(a, 7)
            for k in T.Pipelined(n, num_stages=3):
                step(A, B, k, a, b, acc)
            T.copy(acc, C)
            T.copy(a, Last)

    kernel = check(main, a, b, 5, total(range(5)), Out(a[4]))
    agree(kernel, a, b, 0, total([]), Out(np.full((64, 32), 7)))


def test_a_tile_is_refilled_only_in_part_or_on_some_iterations(check, a, b):
    @T.prim_func
    def main(A: Left, B: Right, C: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            T.fill(a, 1)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(A[k, :32, :], a[:32, :])
                if k % 3 == 0:
                    T.copy(B[k, :, :], b)
                T.gemm(a, b, acc)
            T.copy(acc, C)

    left = np.where(np.arange(64)[:, None] < 32, a[:5], 1)
    check(main, a, b, Out(product(left, b[[0, 0, 0, 3, 3]]).sum(axis=0)))


def test_addresses_are_loaded_from_memory_and_carried_in_a_variable(check, a, b):
    @T.prim_func
    def main(A: Left, B: Right, Next: Steps, C: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            cursor = T.alloc_var(T.int32, 0)
            for k in T.Pipelined(5, num_stages=3):
                T.copy(A[cursor, :, :], a)
                T.copy(B[Next[k], :, :], b)
                T.gemm(a, b, acc)
                cursor = Next[cursor]
            T.copy(acc, C)

    following = np.int32([3, 7, -1, 6, 2, 0, 1, 4])
    kernel = check(main, a, b, following, Out(product(a[[0, 3, 1, 7]], b[[3, 7, 6, 2]]).sum(axis=0)))
    assert is_asynchronous(kernel)


@pytest.mark.parametrize("write", [T.copy, lambda tile, place: T.atomic_add(place, tile)], ids=["store", "atomic"])
def test_a_later_iteration_loads_what_this_one_stores(check, draw, write):
    @T.prim_func
    def main(A: T.Tensor((6, 32, 32))):
        with T.Kernel(1):
            tile = T.alloc_shared((32, 32), T.float32)
            x = T.alloc_fragment((32, 32), T.float32)
            for k in T.Pipelined(5, num_stages=3):
                T.copy(A[k, :, :], tile)
                for i, j in T.Parallel(32, 32):
                    x[i, j] = tile[j, i] + 1
                write(x, A[k + 1, :, :])

    start = np.zeros((6, 32, 32))
    start[0] = draw.integers(32, 32)
    check(main, Out(np.stack([(start[0].T if k % 2 else start[0]) + k for k in range(6)]), initial=start))


@pytest.mark.parametrize("spelling", ["if", "continue and break"])
def test_skipped_iterations(agree, target, a, b, total, spelling):
    @T.prim_func
    def main(A: Left, B: Right, Wanted: Steps, C: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            for k in T.Pipelined(8, num_stages=2):
                if spelling == "if":
                    if Wanted[k] > 0:
                        step(A, B, k, a, b, acc)
                else:
                    if Wanted[k] == 0:
                        continue
                    if Wanted[k] < 0:
                        break
                    step(A, B, k, a, b, acc)
            T.copy(acc, C)

    kernel = tilec.compile(main, target=target)
    for wanted in ([0] * 8, [0, 1, 0, 0, 1, 1, 1, 0], [1, 1, 0, 1, -1, -1, -1, -1]):
        agree(kernel, a, b, np.int32(wanted), total(np.flatnonzero(np.array(wanted) > 0)))


def test_a_pipeline_is_entered_again_with_another_count(check, a, b):
    @T.prim_func
    def main(A: Left, B: Right, Counts: T.Tensor((4,), T.int32), C: T.Tensor((4, 64, 32))):
        with T.Kernel(1):
            staged = T.alloc_shared((64, 32), T.float32)
            for outer in T.serial(4):
                a, b, acc = tiles()
                for k in T.Pipelined(Counts[outer], num_stages=3):
                    step(A, B, outer + k, a, b, acc)
                T.copy(acc, staged)
                T.copy(staged, C[outer, :, :])

    counts = np.int32([4, 0, 1, 5])
    expected = [product(a, b)[outer : outer + count].sum(axis=0) for outer, count in enumerate(counts)]
    assert is_asynchronous(check(main, a, b, counts, Out(np.stack(expected))))


def test_a_pipeline_inside_a_pipeline(check, a, b):
    @T.prim_func
    def main(A: Left, B: Right, C: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            for outer in T.Pipelined(3, num_stages=2):
                T.copy(A[outer, :, :], a)
                for k in T.Pipelined(outer + 1, num_stages=2):
                    T.copy(B[k, :, :], b)
                    T.gemm(a, b, acc)
            T.copy(acc, C)

    check(main, a, b, Out(product(a[:3], wide(b[:3]).cumsum(axis=0)).sum(axis=0)))


def test_pipelines_under_while_and_if(check, a, b, total):
    @T.prim_func
    def main(A: Left, B: Right, Wanted: Steps, C: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            first = T.alloc_var(T.int32, 0)
            while first < 6:
                if Wanted[first] > 0:
                    for k in T.Pipelined(3, num_stages=2):
                        step(A, B, first + k, a, b, acc)
                first += 2
            T.copy(acc, C)

    check(main, a, b, np.int32([1, 1, 0, 1, 1, 1, 1, 1]), total([0, 1, 2, 4, 5, 6]))


def test_a_gather_shares_its_stage_with_a_tensor_copy_and_a_late_reader(check, draw, b):
    @T.prim_func
    def main(Rows: T.Tensor((100, 32), T.float16), Index: T.Tensor((5, 64), T.int32), B: Right, C: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            for k in T.Pipelined(5, num_stages=2):
                for i, j in T.Parallel(64, 32):
                    a[i, j] = Rows[Index[k, i], j]
                T.copy(B[k, :, :], b)
                T.gemm(a, b, acc)
                for i, j in T.Parallel(64, 32):
                    acc[i, j] += b[i % 32, j]
            T.copy(acc, C)

    rows, index = draw.integers(100, 32), draw.integers(5, 64, dtype="int32", low=-9, high=99)
    gathered = np.where(index[..., None] >= 0, rows[index], 0)
    kernel = check(main, rows, index, b, Out((product(gathered, b[:5]) + np.tile(b[:5], (1, 2, 1))).sum(axis=0)))
    assert any(instruction in kernel.get_ptx() for instruction in ("cp.async.cg", "cp.async.ca", "gather4"))


def test_a_parallel_loop_that_only_copies_is_a_copy(check, target, a, b, total):
    @T.prim_func
    def main(A: Left, B: Right, C: Result):
        with T.Kernel(1):
            a, b, acc = tiles()
            for k in T.Pipelined(8, num_stages=3):
                for i, j in T.Parallel(64, 32):
                    a[i, j] = A[k, i, j]
                for j, i in T.Parallel(32, 32):
                    b[i, j] = B[k, i, j]
                T.gemm(a, b, acc)
            T.copy(acc, C)

    ptx = check(main, a, b, total(range(8))).get_ptx()
    assert "ld.global" not in ptx and ("cp.async.bulk.tensor" in ptx) == (target != "sm_80")


def test_added_warps_change_neither_thread_numbers_nor_barriers(check, a, b, total):
    @T.prim_func
    def main(A: Left, B: Right, C: Result, Visits: T.Tensor((256,), T.int32)):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            T.atomic_add(Visits[tx], 1)
            a, b, acc = tiles()
            for k in T.Pipelined(4, num_stages=2):
                step(A, B, k, a, b, acc)
                T.sync_threads()
                T.atomic_add(Visits[tx], 10)
            T.atomic_add(Visits[tx], T.syncthreads_count(tx >= 28) + 1000 * T.get_thread_extent())
            T.copy(acc, C)

    check(main, a, b, total(range(4)), Out(np.repeat([128_141, 0], 128), "int32", 0))
