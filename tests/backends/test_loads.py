"""A thread loads an index once and early, keeps what a loop does not change, and moves vectors where it can."""

import re

import numpy as np
import pytest

import tilec.language as T
from tests.backends.support import cuda, split_at
from tests.checking import Draw, Out, check, product, wide
from tests.passes import replay
from tilec.hardware.targets import TARGETS
from tilec.options import Facts, Options
from tilec.ranking import ranked_candidates

F16, I32 = "float16", "int32"


def gathered_product(moves):
    """The rows change with the loop, or the columns do."""
    n = T.dynamic("n")

    @T.prim_func
    def kernel(
        A: T.Tensor((n, 128), F16), Rows: T.Tensor((4, 64), I32), B: T.Tensor((32, 32), F16), C: T.Tensor((64, 32))
    ):
        with T.Kernel(1, threads=64):
            a, b, c = (
                T.alloc_shared((64, 32), F16),
                T.alloc_shared((32, 32), F16),
                T.alloc_fragment((64, 32), "float32"),
            )
            T.copy(B, b)
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                for i, j in T.Parallel(64, 32):
                    a[i, j] = A[Rows[k if moves else 0, i], k * 32 + j]
                T.gemm(a, b, c)
            T.copy(c, C)

    return kernel


@pytest.mark.parametrize("moves", [True, False])
def test_a_gather_loads_its_indices_once_and_before_its_first_copy(run, moves):
    draw = Draw()
    a, rows, b = draw.integers(20, 128), draw.integers(4, 64, dtype=I32, low=-2, high=21), draw.integers(32, 32)
    picked = np.where(((rows >= 0) & (rows < 20))[..., None], a[rows % 20], 0)
    expected = sum(product(picked[k if moves else 0, :, k * 32 : k * 32 + 32], b) for k in range(4))
    built = check(run, "sm_80", gathered_product(moves), a, rows, b, Out(expected))
    _, loop = split_at(built.get_kernel_source(), "for (int k = 0; k < 4;")
    before, copies = split_at(loop, "cp_async_gather(")
    assert before.count("Rows[") == int(moves) and "Rows[" not in copies


def test_a_producer_loads_the_indices_of_a_gather_while_it_waits_for_a_stage():
    source = replay(
        """
        T.clear(acc)
        for k in T.Pipelined(8, num_stages=2):
            for i, j in T.Parallel(64, 64):
                a[i, j] = A[I[k * 64 + i], j]
            T.copy(B[k * 64, 0], b)
            T.gemm(a, b, acc)
        T.copy(acc, C[0, 0])
        """,
        producer_gathers=True,
    ).compiled.source
    before, waiting = split_at(source[source.index("// the producer") :], "_empty[")
    assert "= I[" in before and "cp_async_gather(" in waiting and "= I[" not in waiting


def scaled_rows(change=None, columns=256):
    @T.prim_func
    def kernel(
        X: T.Tensor((4, columns)), W: T.Tensor((columns,)), Flag: T.Tensor((1,), I32), Y: T.Tensor((4, columns))
    ):
        with T.Kernel(1, threads=32):
            for k in T.serial(4):
                if change == "acquire":
                    T.atomic_load(Flag[0], memory_order="acquire")
                for j in T.Parallel(columns):
                    Y[k, j] = X[k, j] * W[j]
                if change == "store":
                    for j in T.Parallel(columns):
                        W[j] += 1

    return kernel


@pytest.mark.parametrize(
    ("program", "options", "leaves"),
    [
        (scaled_rows(), {}, True),
        (scaled_rows(), {"hoist_loads": False}, False),
        (scaled_rows("store"), {}, False),
        (scaled_rows("acquire"), {}, False),
        (scaled_rows(columns=2048), {}, False),
    ],
    ids=["unchanged", "switched off", "stored", "acquired", "too many registers"],
)
def test_a_load_leaves_a_loop_that_does_not_change_it(program, options, leaves):
    before, loop = split_at(cuda(program, **options), "for (int k = 0; k < 4;")
    assert ("&W[" in before, "&W[" in loop) == (leaves, not leaves)


def test_a_kernel_that_spills_first_gives_up_the_loads_that_it_holds():
    candidates = ranked_candidates(scaled_rows().program, TARGETS["sm_90a"], Options(), Facts(), spill_bytes=8)
    assert next(candidates) == Options(hoist_loads=False)


def test_a_tile_is_not_read_ahead_of_the_barrier_that_completes_it(run):
    @T.prim_func
    def kernel(W: T.Tensor((64,)), Y: T.Tensor((3, 64))):
        with T.Kernel(1, threads=64):
            w, turned = T.alloc_shared((64,), "float32"), T.alloc_shared((64,), "float32")
            T.copy(W, w)
            for k in T.serial(3):
                for j in T.Parallel(64):
                    turned[j] = k + j
                for j in T.Parallel(64):
                    Y[k, j] = w[63 - j] + turned[63 - j]

    w = Draw().integers(64, dtype="float32")
    check(run, "sm_80", kernel, w, Out((w + np.arange(64) + np.arange(3)[:, None])[:, ::-1]))


def test_an_update_in_place_loads_all_before_it_stores():
    @T.prim_func
    def kernel(X: T.Tensor((2048,))):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(2048):
                X[i] *= 2

    loads, stores = split_at(cuda(kernel), "X_out")
    assert "X_loaded[16]" in loads and "copy_vector" not in stores


@pytest.mark.parametrize("is_atomic", [False, True], ids=["stores", "atomics"])
def test_a_scatter_moves_vectors_and_tests_each_row_once(run, is_atomic):
    @T.prim_func
    def kernel(X: T.Tensor((4, 512)), To: T.Tensor((4,), I32), Y: T.Tensor((5, 512))):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(4, 512):
                doubled = X[i, j] * 2
                row = To[i]
                if row > 0:
                    if is_atomic:
                        T.atomic_add(Y[row, j], doubled)
                    else:
                        Y[row, j] = doubled

    x, expected = Draw().integers(4, 512, dtype="float32"), np.ones((5, 512))
    expected[[3, 1]] = x[[0, 3]] * 2 + is_atomic
    built = check(run, "sm_90a", kernel, x, np.int32([3, 0, 5, 1]), Out(expected, initial=1))
    accesses = re.findall(r"(?:st|red)\.global\S*", built.get_ptx())
    assert len(accesses) == 16 and all(".v4." in access for access in accesses)
    assert len(re.findall(r"\bbra\b", built.get_ptx())) <= 8


def test_vectors_pass_through_inner_loops_edges_and_packed_or_interleaved_tensors(run):
    @T.prim_func
    def kernel(
        X: T.Tensor((8, 512), F16), Q: T.Tensor((128,), "uint8"), At: T.Tensor((4,), I32), Y: T.Tensor((5, 256), F16)
    ):
        with T.Kernel(1, threads=32):
            total = T.alloc_fragment((256,), F16)
            T.clear(total)
            for j in T.Parallel(256):
                for k in T.serial(3):
                    row = At[k]
                    if row >= 0:
                        total[j] += X[row, j]
            T.copy(total, Y[0, :])
            for j in T.Parallel(256):
                Y[1, j] = X[0, j * 2] - X[0, j * 2 + 1]
                Y[2, j] = Q[j // 2]
            for piece in T.Parallel(32):
                for v in T.vectorized(8):
                    Y[3, piece * 8 + v] = X[1, piece * 8 + v]
            end = At[3]
            for j in T.Parallel(256):
                if j < end:
                    Y[4, j] = X[2, j]

    x, q = Draw().integers(8, 512), Draw().integers(128, dtype="uint8", low=0, high=255)
    edge = np.where(np.arange(256) < 101, x[2, :256], 9)
    expected = wide([x[5, :256] + x[2, :256], x[0, ::2] - x[0, 1::2], q.repeat(2), x[1, :256], edge])
    check(run, "sm_80", kernel, x, q, np.int32([5, -1, 2, 101]), Out(expected, F16, initial=9))
    by_vectors, cut_by_the_edge = split_at(cuda(kernel), "} else {")
    assert not re.search(r"[^&]\b[XQY]\[", by_vectors) and re.search(r"Y\[.*\] = X\[", cut_by_the_edge)


@pytest.mark.parametrize("is_written", [False, True])
def test_a_short_serial_loop_loads_a_vector_unless_it_writes_the_tensor(run, is_written):
    @T.prim_func
    def kernel(X: T.Tensor((32, 4), I32), Counts: T.Tensor((8,), I32)):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            for j in T.serial(4):
                if t + j > 9:
                    T.atomic_add(Counts[X[t, j]], 1)
                if is_written:
                    X[t, (j + 1) % 4] = 7

    x = Draw().integers(32, 4, dtype=I32, low=0, high=6)
    t, j = np.indices(x.shape)
    counts = np.bincount(np.where(is_written & (j > 0), 7, x)[t + j > 9], minlength=8)
    after = Out(np.full_like(x, 7) if is_written else x, I32, initial=x)
    check(run, "sm_80", kernel, after, Out(counts, I32, initial=0))
    guarded_vector = re.search(r"if \(9 < thread \+ 3\) \{[^}]*copy_vector<uint4>\(&X_in", cuda(kernel))
    assert bool(guarded_vector) != is_written


def test_a_sum_over_a_vector_keeps_its_order(run):
    @T.prim_func
    def kernel(X: T.Tensor((32, 2, 4), I32), Y: T.Tensor((32,), I32)):
        with T.Kernel(1, threads=32):
            t, digits = T.get_thread_binding(), T.alloc_var(I32, init=0)
            for v in T.vectorized(4):
                for k in T.serial(2):
                    digits = digits * 10 + X[t, k, v]
            Y[t] = digits

    x = Draw().integers(32, 2, 4, dtype=I32, low=0, high=9)
    check(run, "sm_80", kernel, x, Out(x.transpose(0, 2, 1).reshape(32, 8) @ 10 ** np.arange(7, -1, -1), I32))


def test_a_loop_divides_by_a_run_time_size_once(run):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((8, 32), I32), Y: T.Tensor((8, 4, 32), I32), Size: T.Tensor((n,)), zero: T.int32):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            for k in T.serial(8):
                Y[k, 0, t], Y[k, 1, t] = X[k, t] // n, X[k, t] % n
                Y[k, 2, t] = (k * 32 + t) % n + t // n
                Y[k, 3, t] = t // zero if zero != 0 else k

    x = Draw().integers(8, 32, dtype=I32, low=-(2**31), high=2**31 - 1)
    x[0, :4] = -(2**31), 2**31 - 1, -7, -1
    k, t = np.indices(x.shape)
    expected = np.stack([x // 7, x % 7, (k * 32 + t) % 7 + t // 7, k], axis=1)
    check(run, "sm_80", kernel, x, Out(expected, I32), np.zeros(7, "float32"), 0)
    assert not re.search(r" [/%] |floor_", split_at(cuda(kernel), "for (int k")[1])
