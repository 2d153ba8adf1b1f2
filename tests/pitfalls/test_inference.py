import re

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Out, product

FullRow, FullCol = T.GemmWarpPolicy.FullRow, T.GemmWarpPolicy.FullCol
Half = T.Tensor((64, 64), T.float16)


@T.macro
def multiply(A, B, acc, policy=T.GemmWarpPolicy.Square):
    a = T.alloc_shared(A.shape, A.dtype)
    b = T.alloc_shared(B.shape, B.dtype)
    T.copy(A, a)
    T.copy(B, b)
    T.gemm(a, b, acc, policy=policy, clear_accum=True)


@pytest.mark.parametrize(("rows", "columns", "threads"), [(1, 200, 128), (3, 229, 128), (5, 40, 96)])
def test_padding_enters_no_reduction_and_is_never_stored(check, draw, rows, columns, threads):
    @T.prim_func
    def main(A: T.Tensor((rows, columns)), B: T.Tensor((rows, columns)), Sums: T.Tensor((columns,))):
        with T.Kernel(1, threads=threads):
            x = T.alloc_fragment((rows, columns), T.float32)
            peak = T.alloc_fragment((rows,), T.float32)
            sums = T.alloc_fragment((columns,), T.float32)
            T.copy(A, x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(rows, columns):
                x[i, j] = x[i, j] - peak[i] + 1
            T.reduce_sum(x, sums, dim=0)
            T.copy(x, B)
            T.copy(sums, Sums)

    a = draw.integers(rows, columns, dtype="float32", low=-5000, high=-1)
    b = a - a.max(axis=1, keepdims=True) + 1
    check(main, a, Out(b), Out(b.sum(axis=0)))


@pytest.mark.parametrize(("policy", "threads"), [(FullRow, 128), (FullCol, 256)])
def test_one_gemms_result_is_the_next_ones_operand(check, draw, policy, threads):
    @T.prim_func
    def main(A: Half, B: Half, C: Half, D: T.Tensor((64, 64))):
        with T.Kernel(1, threads=threads):
            first = T.alloc_fragment((64, 64), T.float32)
            narrow = T.alloc_fragment((64, 64), T.float16)
            second = T.alloc_fragment((64, 64), T.float32)
            c = T.alloc_shared((64, 64), T.float16)
            multiply(A, B, first, policy)
            T.copy(first, narrow)
            T.copy(C, c)
            T.gemm(narrow, c, second, policy=policy, clear_accum=True)
            T.copy(second, D)

    a, b, c = draw.integers(3, 64, 64)
    kernel = check(main, a, b, c, Out(product(product(a, b), c)))
    if policy == FullRow:
        assert not [remark for remark in kernel.remarks if "through shared memory" in remark.message]


@pytest.mark.parametrize(
    "source",
    [lambda i, j: (63 - i, j), lambda i, j: (i, (j + 1) % 64), lambda i, j: (j, i), lambda i, j: (i // 4, j // 8)],
    ids=["reversed", "shifted", "transposed", "coarse"],
)
def test_a_loop_reads_elements_that_other_threads_hold(check, draw, source):
    @T.prim_func
    def main(A: Half, B: Half, C: T.Tensor((64, 64))):
        with T.Kernel(1):
            acc = T.alloc_fragment((64, 64), T.float32)
            mixed = T.alloc_fragment((64, 64), T.float32)
            multiply(A, B, acc)
            for i, j in T.Parallel(64, 64):
                mixed[i, j] = acc[i, j] * 1000 + acc[source(i, j)]
            T.copy(mixed, C)

    a, b = draw.integers(2, 64, 64)
    kernel = check(main, a, b, Out(product(a, b) * 1000 + product(a, b)[source(*np.indices((64, 64)))]))
    [conversion] = {remark.message for remark in kernel.remarks if remark.topic == "conversion"}
    assert "through shared memory" in conversion or "shuffles" in conversion


def test_a_fragment_is_indexed_by_another(check, draw):
    @T.prim_func
    def main(A: T.Tensor((200,)), Order: T.Tensor((200,), T.int32), B: T.Tensor((2, 200))):
        with T.Kernel(1):
            x = T.alloc_fragment((200,), T.float32)
            scattered = T.alloc_fragment((200,), T.float32)
            order = T.alloc_fragment((200,), T.int32)
            T.copy(A, x)
            T.copy(Order, order)
            for i in T.Parallel(200):
                B[0, i] = x[order[i]]
                scattered[order[i]] = x[i]
            T.copy(scattered, B[1, :])

    a, order = draw.normal(200, dtype="float32"), draw.rng.permutation(200).astype("int32")
    check(main, a, order, Out(np.stack([a[order], a[np.argsort(order)]])))


def test_one_vector_is_read_along_rows_and_along_columns(check, draw):
    @T.prim_func
    def main(A: Half, B: Half, C: T.Tensor((64, 64))):
        with T.Kernel(1):
            acc = T.alloc_fragment((64, 64), T.float32)
            sums = T.alloc_fragment((64,), T.float32)
            multiply(A, B, acc)
            T.reduce_sum(acc, sums, dim=1)
            for i, j in T.Parallel(64, 64):
                acc[i, j] += sums[i] - 2 * sums[j] + sums[5]
            T.copy(acc, C)

    a, b = draw.integers(2, 64, 64)
    sums = product(a, b).sum(axis=1)
    check(main, a, b, Out(product(a, b) + sums[:, None] - 2 * sums + sums[5]))


def test_a_partial_access_does_not_fix_the_layout(check, agree, draw):
    @T.prim_func
    def main(A: T.Tensor((16, 48)), n: T.int32, B: T.Tensor((16, 48))):
        with T.Kernel(1):
            x = T.alloc_fragment((16, 48), T.float32)
            for i, j in T.Parallel(5, 48):
                x[i, j] = A[i, j]
            T.copy(A[5:16, :], x[5:16, :])
            T.fill(x[2:4, 7:30], 9)
            for i, j in T.Parallel(16, n):
                x[i, j] += 100
            T.copy(x, B)

    a = draw.integers(16, 48, dtype="float32")
    filled = a.copy()
    filled[2:4, 7:30] = 9
    kernel = check(main, a, 13, Out(filled + 100 * (np.arange(48) < 13)))
    agree(kernel, a, 0, Out(filled))


def test_replicas_count_once(check, draw):
    @T.prim_func
    def main(A: Half, B: Half, Total: T.Tensor((1,)), Rows: T.Tensor((2, 64)), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            acc = T.alloc_fragment((64, 64), T.float32)
            peak = T.alloc_fragment((64,), T.float32)
            old = T.alloc_fragment((64,), T.float32)
            total = T.alloc_fragment((1,), T.float32)
            multiply(A, B, acc)
            T.reduce_max(acc, peak, dim=1)
            T.reduce_sum(peak, total, dim=0)
            T.atomic_add(Total, total)
            for i in T.Parallel(64):
                Rows[0, i] += peak[i]
                old[i] = T.atomic_add(Rows[1, i], peak[i], return_prev=True)
            for i, j in T.Parallel(64, 64):
                acc[i, j] += old[i]
            T.copy(acc, C)

    (a, b), rows = draw.integers(2, 64, 64), draw.integers(2, 64, low=1, high=99)
    peak = product(a, b).max(axis=1)
    check(
        main, a, b, Out([peak.sum()], initial=0), Out(rows + peak, initial=rows), Out(product(a, b) + rows[1, :, None])
    )


def test_a_reducer_counts_each_contribution_once(check, draw):
    @T.prim_func
    def main(A: T.Tensor((3, 6, 10)), B: T.Tensor((6,))):
        with T.Kernel(1):
            x = T.alloc_fragment((6, 10), T.float32)
            sums = T.alloc_reducer((6,), T.float32, op="sum", replication="all")
            T.clear(sums)
            for k in T.serial(3):
                T.copy(A[k, :, :], x)
                for i, j in T.Parallel(6, 10):
                    sums[i] += x[i, j]
            T.finalize_reducer(sums)
            T.copy(sums, B)

    a = draw.integers(3, 6, 10, dtype="float32")
    check(main, a, Out(a.sum(axis=(0, 2))))


def test_accumulating_reductions_combine_once_in_every_scope(check, draw):
    @T.macro
    def accumulate(A, Row, allocate_source, allocate_result):
        x = allocate_source((3, 192), T.float32)
        result = allocate_result((3,), T.float32)
        T.copy(A, x)
        T.copy(Row, result)
        T.reduce_sum(x, result, dim=1, clear=False)
        T.copy(result, Row)

    @T.prim_func
    def main(A: T.Tensor((3, 192)), B: T.Tensor((4, 3))):
        with T.Kernel(1, threads=192):
            accumulate(A, B[0, :], T.alloc_fragment, T.alloc_fragment)
            accumulate(A, B[1, :], T.alloc_fragment, T.alloc_shared)
            accumulate(A, B[2, :], T.alloc_shared, T.alloc_fragment)
            accumulate(A, B[3, :], T.alloc_shared, T.alloc_shared)

    a, b = draw.integers(3, 192, dtype="float32"), draw.integers(4, 3, low=1, high=99)
    check(main, a, Out(b + a.sum(axis=1), initial=b))


def test_scans_off_the_round_numbers(check, draw):
    @T.prim_func
    def main(A: T.Tensor((5, 77)), B: T.Tensor((2, 5, 77))):
        with T.Kernel(1):
            x = T.alloc_fragment((5, 77), T.float32)
            tile = T.alloc_shared((5, 77), T.float32)
            T.copy(A, x)
            T.copy(A, tile)
            T.cumsum(x, dim=1, reverse=True)
            T.cummax(tile)
            T.copy(x, B[0, :, :])
            T.copy(tile, B[1, :, :])

    a = draw.integers(5, 77, dtype="float32")
    check(main, a, Out(np.stack([a[:, ::-1].cumsum(axis=1)[:, ::-1], np.maximum.accumulate(a)])))


def test_operand_fragments_are_copied_out_by_their_own_layout(check, draw):
    @T.prim_func
    def main(A: Half, B: Half, C: T.Tensor((64, 64)), Copies: T.Tensor((2, 64, 64), T.float16)):
        with T.Kernel(1):
            a = T.alloc_fragment((64, 64), T.float16)
            b = T.alloc_fragment((64, 64), T.float16)
            acc = T.alloc_fragment((64, 64), T.float32)
            staged = T.alloc_shared((2, 64, 64), T.float16)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, acc, clear_accum=True)
            T.copy(a, staged[0, :, :])
            T.copy(b, staged[1, :, :])
            T.copy(staged, Copies)
            T.copy(acc, C)

    a, b = both = draw.integers(2, 64, 64)
    check(main, a, b, Out(product(a, b)), Out(both, "float16"))


@pytest.mark.parametrize(
    ("M", "N", "K", "threads", "policy"),
    [
        (48, 24, 16, 128, FullRow),
        (40, 20, 24, 96, FullCol),
        (64, 48, 32, 256, FullCol),
        (256, 32, 32, 256, FullRow),
    ],
    ids=["warps divide nothing", "no instruction fits", "odd multiples of 8", "two instructions each along M"],
)
def test_instructions_cover_the_tile_exactly(check, draw, M, N, K, threads, policy):
    @T.prim_func
    def main(A: T.Tensor((M, K), T.float16), B: T.Tensor((K, N), T.float16), C: T.Tensor((M, N))):
        with T.Kernel(1, threads=threads):
            acc = T.alloc_fragment((M, N), T.float32)
            multiply(A, B, acc, policy)
            T.copy(acc, C)

    a, b = draw.integers(M, K), draw.integers(K, N)
    check(main, a, b, Out(product(a, b)))


def test_tile_operations_work_on_a_range_of_threads(check, draw):
    @T.prim_func
    def main(A: Half, B: Half, C: T.Tensor((64, 64)), Sums: T.Tensor((64,))):
        with T.Kernel(1, threads=256):
            acc = T.alloc_fragment((64, 64), T.float32)
            x = T.alloc_fragment((64, 64), T.float32)
            sums = T.alloc_fragment((64,), T.float32)
            tx = T.get_thread_binding()
            if tx >= 128:
                multiply(A, B, acc)
            elif tx < 64:
                T.copy(A, x)
                T.reduce_sum(x, sums, dim=0)
                T.copy(sums, Sums)
            if tx >= 128:
                T.copy(acc, C)

    a, b = draw.integers(2, 64, 64)
    check(main, a, b, Out(product(a, b)), Out(a.sum(axis=0)))


def test_an_annotated_fragment_keeps_its_layout(check):
    by_columns = T.Fragment((8, 32), lambda i, j: (j * 2 + i % 2, i // 2))

    @T.prim_func
    def main(Owner: T.Tensor((8, 32), T.int32)):
        with T.Kernel(1, threads=64):
            owner = T.alloc_fragment((8, 32), T.int32)
            T.annotate_layout({owner: by_columns})
            for i, j in T.Parallel(8, 32, loop_layout=by_columns):
                owner[i, j] = T.get_thread_binding()
            T.copy(owner, Owner)

    i, j = np.indices((8, 32))
    check(main, Out(j * 2 + i % 2, "int32"))


def test_loops_over_global_memory_move_16_bytes_at_a_time(check, draw):
    @T.prim_func
    def main(A: Half, B: Half):
        with T.Kernel(1):
            for j, i in T.Parallel(64, 64):
                B[i, j] = A[i, j] * 2

    a = draw.integers(64, 64)
    accesses = re.findall(r"(?:ld|st)\.global\S*", check(main, a, Out(2 * a, "float16")).get_ptx())
    assert accesses and all(re.search(r"v4\.[busf]32|v2\.[busf]64|b128", access) for access in accesses)
