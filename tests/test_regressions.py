"""Programs of unusual shapes that tilec once got wrong."""

import functools
import re

import numpy as np
import pytest

import tilec.language as T
from examples.gemm import gemm
from tests.checking import Draw, Out, check, product


@pytest.mark.parametrize("columns", [64, 512])
def test_one_iteration_of_a_row_sets_its_replicated_statistic(run, target, columns):
    @T.prim_func
    def argmax(X: T.Tensor((8, columns)), Where: T.Tensor((8,), "int32")):
        with T.Kernel(1):
            x = T.alloc_fragment((8, columns), "float32")
            peak = T.alloc_fragment((8,), "float32")
            where = T.alloc_fragment((8,), "int32")
            T.copy(X, x)
            T.reduce_max(x, peak, dim=1)
            T.fill(where, -1)
            for i, j in T.Parallel(8, columns):
                if x[i, j] == peak[i]:
                    where[i] = j
            T.copy(where, Where)

    x = Draw().normal(8, columns, dtype="float32")
    check(run, target, argmax, x, Out(x.argmax(axis=1), "int32"))


@pytest.mark.filterwarnings("ignore:.*which nothing has written")
def test_a_load_that_nvcc_widens_stays_inside_shared_memory(run, target):
    @T.prim_func
    def total(X: T.Tensor((3,), "int16"), Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            x = T.alloc_shared((3,), "int16")
            T.copy(X, x)
            Y[T.get_thread_binding()] = T.int32(x[0]) + x[1] + x[2]

    x = Draw().integers(3, dtype="int16", low=1)
    for name in (target, "sm_100a"):
        check(run, name, total, x, Out(np.full(32, x.sum()), "int32"))


def forced(*options):
    return {f"tilec.{name}": True for name in options}


def check_in_one_block(run, program, *args, options):
    """Checks a Hopper kernel under forced options. In the simulator, one persistent block takes all the tiles."""
    kernel = check(functools.partial(run, resident_blocks=1), "sm_90a", program, *args, pass_configs=forced(*options))
    return {remark.topic for remark in kernel.remarks if remark.verdict == "applied"}


@T.macro
def step(A, B, a, b, acc, top, left, k):
    T.copy(A[top, k * 32], a)
    T.copy(B[left, k * 32], b)
    T.gemm(a, b, acc, transpose_B=True)


def tiles():
    acc = T.alloc_fragment((64, 64), "float32")
    T.clear(acc)
    return T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16"), acc


OPERAND = T.Tensor((192, 128), "float16")
A_VALUES, B_VALUES = Draw().integers(2, 192, 128)


def product_until(k):
    return product(A_VALUES[:, :k], B_VALUES[:, :k].T)


def test_a_kernel_that_draws_its_tiles_keeps_its_barriers(run):
    @T.prim_func
    def flipped(A: OPERAND, B: OPERAND, C: T.Tensor((192, 64))):
        with T.Kernel(3) as row:
            a, b, acc = tiles()
            staged = T.alloc_shared((64, 64), "float32")
            for k in T.Pipelined(4, num_stages=2):
                step(A, B, a, b, acc, row * 64, 0, k)
            T.copy(acc, staged)
            for i, j in T.Parallel(64, 64):
                C[row * 64 + i, j] = staged[63 - i, j]

    expected = Out(product_until(128)[:, :64].reshape(3, 64, 64)[:, ::-1].reshape(192, 64))
    options = "persistent", "tile_counter"
    assert check_in_one_block(run, flipped, A_VALUES, B_VALUES, expected, options=options) >= {*options}


def test_longest_first_covers_a_grid_of_clusters(run):
    @T.prim_func
    def triangular(A: OPERAND, B: OPERAND, C: T.Tensor((192, 128))):
        with T.Kernel(3, 2) as (row, column):
            a, b, acc = tiles()
            for k in T.Pipelined(row + 1, num_stages=2):
                step(A, B, a, b, acc, row * 64, column * 64, k)
            T.copy(acc, C[row * 64, column * 64])

    expected = Out(np.vstack([product_until(32 * row + 32)[64 * row :][:64, :128] for row in range(3)]))
    options = "multicast", "tile_order"
    assert check_in_one_block(run, triangular, A_VALUES, B_VALUES, expected, options=options) >= {*options}


def test_deferred_stores_end_although_the_loop_is_left_early(run):
    @T.prim_func
    def shortened(A: OPERAND, B: OPERAND, last: T.int32, C: T.Tensor((192, 64))):
        with T.Kernel(3) as row:
            a, b, acc = tiles()
            for k in T.Pipelined(4, num_stages=2):
                step(A, B, a, b, acc, row * 64, 0, k)
                if k == last:
                    break
            T.copy(acc, C[row * 64, 0])

    expected, options = Out(product_until(32)[:, :64]), ("persistent", "defer_stores")
    assert check_in_one_block(run, shortened, A_VALUES, B_VALUES, 0, expected, options=options) >= {*options}


def test_a_spare_block_does_not_repeat_stores_that_overwrite_each_other(run):
    @T.prim_func
    def running(A: OPERAND, B: OPERAND, C: T.Tensor((192, 64))):
        with T.Kernel(3) as row:
            a, b, acc = tiles()
            for k in T.Pipelined(4, num_stages=2):
                step(A, B, a, b, acc, row * 64, 0, k)
                T.copy(acc, C[row * 64, 0])

    check_in_one_block(run, running, A_VALUES, B_VALUES, Out(product_until(128)[:, :64]), options=["multicast"])


def test_warps_store_overlapping_boxes_in_the_order_of_the_iterations(run):
    @T.prim_func
    def sliding(A: OPERAND, B: OPERAND, C: T.Tensor((112, 64))):
        with T.Kernel(1):
            a, b, acc = tiles()
            for k in T.Pipelined(3, num_stages=2):
                step(A, B, a, b, acc, 0, 0, k)
                T.copy(acc, C[k * 24, 0])

    expected = np.zeros((112, 64))
    for k in range(3):
        expected[k * 24 :][:64] = product_until(32 * k + 32)[:64, :64]
    assert "warp_stores" in check_in_one_block(run, sliding, A_VALUES, B_VALUES, Out(expected), options=["warp_stores"])


def test_a_producer_is_given_up_if_one_wgmma_needs_its_registers(run):
    program = gemm(192, 192, 128, block_M=192, block_N=256, stages=2, threads=384, dtype="float16", out_dtype="float16")
    check(run, "sm_90a", program, A_VALUES, B_VALUES, Out(product_until(128), "float16"))


def test_a_loop_keeps_a_register_operand_that_it_never_changes(run):
    """ptxas 13.0 would give the registers of `q` to `weight`, which shows only on a card."""
    Square, Tall = T.Tensor((64, 64), "float16"), T.Tensor((192, 64), "float16")

    @T.prim_func
    def chained(Q: Square, K: Tall, V: Tall, Result: T.Tensor((64, 64))):
        with T.Kernel(1):
            k, v = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            q, weight = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            score, acc = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(Q, q)
            T.clear(acc)
            for iteration in T.Pipelined(3, num_stages=2):
                T.copy(K[64 * iteration, 0], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                T.copy(score, weight)
                T.copy(V[64 * iteration, 0], v)
                T.gemm(weight, v, acc)
            T.copy(acc, Result)

    draw = Draw()
    q, k, v = draw.integers(64, 64), draw.integers(192, 64), draw.integers(192, 64)
    expected = Out(product(product(q, k.T), v))
    kernel = check(run, "sm_90a", chained, q, k, v, expected, pass_configs={"tilec.rotate": False})
    assert ["`q`" in remark.message for remark in kernel.remarks if remark.topic == "live operand"] == [True]


@pytest.mark.parametrize("scope", ["shared", "global"])
def test_atomics_of_different_kinds_keep_their_order(run, scope):
    @T.prim_func
    def program(A: T.Tensor(128, "int32"), G: T.Tensor(128, "int32"), B: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=128):
            sums = T.alloc_shared(128, "int32") if scope == "shared" else G
            for i in T.Parallel(128):
                T.atomic_store(sums[127 - i], 5)
            for i in T.Parallel(128):
                T.atomic_add(sums[i], A[i])
            for i in T.Parallel(128):
                T.atomic_max(sums[127 - i], 6)
            for i in T.Parallel(128):
                B[i] = T.atomic_load(sums[i])

    a = Draw().integers(128, dtype="int32")
    expected = np.maximum(a + 5, 6)
    left = Out(expected * (scope == "global"), "int32", initial=0)
    check(run, "sm_80", program, a, left, Out(expected, "int32"))


@pytest.mark.parametrize("iterations", [0, 2])
def test_a_clear_that_only_an_empty_loop_needs_reaches_tensor_memory(run, iterations):
    @T.prim_func
    def program(A: T.Tensor((128, 128), "float16"), C: T.Tensor((128, 128), "float32"), count: T.int32):
        with T.Kernel(1):
            a, acc = T.alloc_shared((128, 64), "float16"), T.alloc_fragment((128, 128), "float32")
            T.clear(acc)
            for step in T.Pipelined(count, num_stages=2):
                T.copy(A[0, step * 64], a)
                T.gemm(a, a, acc, transpose_B=True)
            T.copy(acc, C)

    a = Draw().integers(128, 128)
    kernel = check(
        run, "sm_100a", program, a, Out(product(a[:, : iterations * 64], a[:, : iterations * 64].T)), iterations
    )
    source = kernel.get_kernel_source()
    branch = re.search(r"\n( +)if \(count < 1\) \{\n(.*?)\n\1\}", source, re.DOTALL)
    assert "tcgen05_st" in branch[2]


def test_a_broadcast_does_not_keep_parts_of_a_sum_from_sharing_a_layout(run, no_slow_paths):
    @T.prim_func
    def program(A: T.Tensor((128, 64), "float16"), Bias: T.Tensor(128), C: T.Tensor((64, 128), "float32")):
        with T.Kernel(1):
            a, bias = T.alloc_shared((128, 64), "float16"), T.alloc_fragment(128, "float32")
            part, acc = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 128), "float32")
            T.copy(A, a)
            T.copy(Bias, bias)
            for half in (0, 64):
                T.gemm(a[0:64, :], a[half : half + 64, :], part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    acc[i, half + j] = part[i, j]
            for i, j in T.Parallel(64, 128):
                acc[i, j] += bias[j]
            T.copy(acc, C)

    a, bias = Draw().integers(128, 64), Draw(1).integers(128, dtype="float32")
    kernel = check(run, "sm_90a", program, a, bias, Out(product(a[:64], a.T) + bias))
    assert [remark for remark in kernel.remarks if remark.topic == "conversion"] == []


@pytest.mark.parametrize("scope", ["shared", "global"])
@pytest.mark.parametrize("kind", ["add", "max", "min", "or"])
def test_atomics_on_bytes_leave_the_rest_of_their_word_alone(run, kind, scope):
    """Both ends of the tensor lie inside words, and its odd bytes are stored meanwhile."""

    @T.prim_func
    def program(A: T.Tensor((96, 3), "int8"), B: T.Tensor(5, "int8")):
        with T.Kernel(1, threads=128):
            cells = T.alloc_shared(5, "int8") if scope == "shared" else B
            if scope == "shared":
                T.copy(B, cells)
            thread = T.get_thread_binding()
            if thread < 96:
                for j in T.serial(3):
                    getattr(T, f"atomic_{kind}")(cells[2 * j], A[thread, j])
            elif thread < 98:
                cells[2 * (thread - 96) + 1] = 9
            if scope == "shared":
                T.copy(cells, B)

    a, expected = Draw().integers(96, 3, dtype="int8", low=0, high=30) * np.int8([1, -4, 2]), np.full(5, 9, "int8")
    combine = {"add": np.add, "max": np.maximum, "min": np.minimum, "or": np.bitwise_or}[kind]
    expected[::2] = combine.reduce(a, initial=1, dtype="int8")
    check(run, "sm_80", program, a, Out(expected, "int8", initial=1), skew=1)
