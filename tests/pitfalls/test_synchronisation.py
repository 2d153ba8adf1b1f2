import re

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Out, product, wide


def test_overlapping_writes_keep_their_order(check):
    @T.prim_func
    def main(B: T.Tensor((192,), T.int32)):
        with T.Kernel(1):
            tile = T.alloc_shared((192,), T.int32)
            tx = T.get_thread_binding()
            tile[tx] = tx
            tile[tx + 64] = 1000 + tx
            T.copy(tile, B)

    check(main, Out(np.r_[0:64, 1000:1128], "int32"))


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_iteration_overwrites_what_another_threads_other_register_wrote(check, draw, is_shared):
    @T.prim_func
    def main(A: T.Tensor((4, 256), T.int32), B: T.Tensor((4, 320), T.int32)):
        with T.Kernel(1):
            values = T.alloc_fragment((4, 256), T.int32)
            T.annotate_layout({values: T.Fragment((4, 256), forward_fn=lambda i, j: (j // 2, i * 2 + j % 2))})
            out = T.alloc_shared((4, 320), T.int32) if is_shared else B
            T.copy(A, values)
            T.clear(out)
            for k in T.serial(2):
                for i, j in T.Parallel(4, 256):
                    out[i, j + k] = values[i, j] + k
            if is_shared:
                T.copy(out, B)

    a = draw.integers(4, 256, dtype="int32")
    check(main, a, Out(np.c_[a[:, :1], a + 1, np.zeros((4, 63))], "int32"))


def test_a_read_is_done_before_the_next_iterations_write(check, draw):
    @T.prim_func
    def main(A: T.Tensor((4, 128)), B: T.Tensor((4, 128))):
        with T.Kernel(1):
            tile = T.alloc_shared((128,), T.float32)
            tx = T.get_thread_binding()
            for k in T.serial(4):
                tile[tx] = A[k, tx]
                B[k, tx] = tile[127 - tx]

    a = draw.normal(4, 128, dtype="float32")
    check(main, a, Out(a[:, ::-1]))


def test_a_tile_is_rotated_in_place(check, draw):
    @T.prim_func
    def main(A: T.Tensor((128,)), B: T.Tensor((128,))):
        with T.Kernel(1):
            tile = T.alloc_shared((128,), T.float32)
            tx = T.get_thread_binding()
            T.copy(A, tile)
            for k in T.serial(3):
                neighbour = tile[(tx + 33) % 128]
                tile[tx] = neighbour
            T.copy(tile, B)

    a = draw.normal(128, dtype="float32")
    check(main, a, Out(np.roll(a, -99)))


def test_global_memory_keeps_the_order_of_a_blocks_statements(check, draw):
    @T.prim_func
    def main(A: T.Tensor((256,)), Middle: T.Tensor((256,)), B: T.Tensor((256,))):
        with T.Kernel(1):
            T.copy(A, Middle)
            for i in T.Parallel(256):
                B[i] = Middle[255 - i]
            T.clear(Middle)

    a = draw.normal(256, dtype="float32")
    check(main, a, Out(np.zeros(256)), Out(a[::-1]))


def test_fills_atomics_and_views_are_writes_too(check, draw):
    @T.prim_func
    def main(Keys: T.Tensor((2, 300), T.int32), Counts: T.Tensor((2, 4, 16), T.int32)):
        with T.Kernel(1):
            counts = T.alloc_shared((64,), T.int32)
            square = T.reshape(counts, (4, 16))
            for k in T.serial(2):
                T.clear(square)
                for i in T.Parallel(300):
                    T.atomic_add(counts[Keys[k, i]], 1)
                T.copy(square, Counts[k, :, :])

    keys = draw.integers(2, 300, dtype="int32", low=0, high=63)
    check(main, keys, Out(np.reshape([np.bincount(row, minlength=64) for row in keys], (2, 4, 16)), "int32"))


def test_reduction_scratch_and_shared_storage_are_reused_safely(check, draw):
    @T.prim_func
    def main(A: T.Tensor((3, 512)), Sums: T.Tensor((3,)), B: T.Tensor((2, 512))):
        with T.Kernel(1):
            early = T.alloc_shared((512,), T.float32)
            late = T.alloc_shared((512,), T.float32)
            x = T.alloc_fragment((512,), T.float32)
            total = T.alloc_fragment((1,), T.float32)
            T.copy(A[0, :], early)
            for i in T.Parallel(512):
                B[0, i] = early[511 - i]
            for k in T.serial(3):
                T.copy(A[k, :], x)
                T.reduce_sum(x, total, dim=0)
                T.copy(total, Sums[k : k + 1])
            T.copy(A[1, :], late)
            for i in T.Parallel(512):
                B[1, i] = late[511 - i]

    a = draw.integers(3, 512, dtype="float32")
    check(main, a, Out(a.sum(axis=1)), Out(a[:2, ::-1]))


def test_a_branch_that_takes_a_warp_and_a_half_is_split_around_its_barrier(check, draw):
    @T.prim_func
    def main(A: T.Tensor((48,)), B: T.Tensor((48,))):
        with T.Kernel(1):
            tile = T.alloc_shared((48,), T.float32)
            tx = T.get_thread_binding()
            if tx < 48:
                tile[tx] = A[tx]
                B[tx] = tile[47 - tx]

    a = draw.normal(48, dtype="float32")
    check(main, a, Out(a[::-1]))


def test_a_branch_on_each_threads_data_is_split_around_its_barrier(check, draw):
    @T.prim_func
    def main(A: T.Tensor((128,)), B: T.Tensor((128,))):
        with T.Kernel(1):
            tile = T.alloc_shared((128,), T.float32)
            tx = T.get_thread_binding()
            T.fill(tile, -7)
            if A[tx] > 0:
                tile[tx] = A[tx]
                B[tx] = tile[127 - tx]

    a = draw.normal(128, dtype="float32")
    check(main, a, Out(np.where(a > 0, np.where(a > 0, a, -7)[::-1], 0), initial=0))


def test_barriers_stand_only_where_they_are_needed(check, draw):
    @T.prim_func
    def main(A: T.Tensor((128,)), B: T.Tensor((3, 128))):
        with T.Kernel(1):
            tile = T.alloc_shared((128,), T.float32)
            tx = T.get_thread_binding()
            tile[tx] = A[tx]
            tile[tx] += 1
            B[0, tx] = tile[tx]
            far = tile[127 - tx]
            B[1, tx] = far
            B[2, tx] = tile[(tx + 64) % 128]

    a = draw.integers(128, dtype="float32")
    kernel = check(main, a, Out(np.stack([a, a[::-1], np.roll(a, 64)]) + 1))
    assert len(re.findall(r"\bbar(?:rier)?(?:\.cta)?\.sync", kernel.get_ptx())) == 1


def test_tiles_written_by_threads_are_fenced_for_the_tensor_cores(check, draw):
    @T.prim_func
    def main(A: T.Tensor((64, 96), T.float16), B: T.Tensor((96, 64), T.float16), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a = T.alloc_shared((64, 32), T.float16)
            b = T.alloc_shared((32, 64), T.float16)
            acc = T.alloc_fragment((64, 64), T.float32)
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                for i, j in T.Parallel(64, 32):
                    a[i, j] = A[i, 32 * k + j] + 1
                T.copy(B[32 * k, 0], b)
                for i, j in T.Parallel(32, 64):
                    b[i, j] *= 2
                T.gemm(a, b, acc)
            T.copy(acc, C)

    a, b = draw.integers(64, 96), draw.integers(96, 64)
    check(main, a, b, Out(product(a + 1, 2 * b)))


def test_a_staging_tile_is_not_refilled_while_its_store_is_in_flight(check):
    @T.prim_func
    def main(B: T.Tensor((3 * 32, 64), T.float16)):
        with T.Kernel(1):
            staged = T.alloc_shared((32, 64), T.float16)
            for k in T.serial(3):
                for i, j in T.Parallel(32, 64):
                    staged[i, j] = 32 * k + i - j
                T.copy(staged, B[32 * k, 0])

    check(main, Out(np.arange(96)[:, None] - np.arange(64), "float16"))


def test_registers_are_not_touched_while_a_gemm_owns_them(check, draw):
    @T.prim_func
    def main(A: T.Tensor((64, 128), T.float16), B: T.Tensor((128, 64), T.float16), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a = T.alloc_fragment((64, 32), T.float16)
            b = T.alloc_shared((32, 64), T.float16)
            acc = T.alloc_fragment((64, 64), T.float32)
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=3):
                T.copy(A[0, 32 * k], a)
                T.copy(B[32 * k, 0], b)
                T.gemm(a, b, acc)
                for i, j in T.Parallel(64, 64):
                    acc[i, j] *= 2
                T.gemm(a, b, acc)
            T.copy(acc, C)

    a, b = draw.integers(64, 128), draw.integers(128, 64)
    check(main, a, b, Out(product(wide(a) * np.repeat([24, 12, 6, 3], 32), b)))


def test_an_occupancy_hint_leaves_every_role_its_registers(check, draw):
    @T.prim_func
    def main(A: T.Tensor((128, 96), T.float16), B: T.Tensor((96, 32), T.float16), C: T.Tensor((128, 32))):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((128, 32), T.float16)
            b = T.alloc_shared((32, 32), T.float16)
            acc = T.alloc_fragment((128, 32), T.float32)
            T.annotate_min_blocks_per_sm(3)
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, 32 * k], a)
                T.copy(B[32 * k, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C)

    a, b = draw.integers(128, 96), draw.integers(96, 32)
    ptx = check(main, a, b, Out(product(a, b))).get_ptx()
    counts = dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", ptx))
    assert 256 * int(counts.get("inc", 0)) + 128 * int(counts.get("dec", 0)) <= 65536 // 3
