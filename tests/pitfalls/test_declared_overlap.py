"""Tensors that a program declares to overlap, or makes from pointers, give the result of its statements in order."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, product, refused
from tests.explicit.support import poisoned

F16, F32 = "float16", "float32"


def in_both(run, kernel, make_args):
    """What the interpreter and the built code leave in the array that `make_args` returns first."""
    for witness in (kernel.interpret, lambda *args: run(kernel, *args)):
        whole, args = make_args()
        witness(*args)
        yield whole


def test_a_mask_is_read_before_an_overlapping_store(run, target):
    @T.prim_func
    def kernel(
        A: T.Tensor((64, 64), F16), M: T.Tensor((64,), F32), N: T.Tensor((64,), F32), C: T.Tensor((64, 64), F32)
    ):
        with T.Kernel(1, threads=128):
            T.annotate_restrict_buffers(M, N)
            a, acc = T.alloc_shared((64, 64), F16), T.alloc_fragment((64, 64), F32)
            T.copy(A, a)
            for i, j in T.Parallel(64, 64):
                acc[i, j] = T.if_then_else(i < j, 0, M[j])
            T.fill(N, 7)
            T.gemm(a, a, acc)
            T.copy(acc, C)

    a, bias, c = Draw().integers(64, 64), Draw(1).integers(64, dtype=F32), poisoned((64, 64))
    m = bias.copy()
    run(tilec.compile(kernel, target=target), a, m, m, c)
    np.testing.assert_array_equal(c, product(a, a) + np.tril(np.ones((64, 64))) * bias)


def mover(how):
    @T.prim_func
    def kernel(Src: T.Tensor((32, 64), F32), Dst: T.Tensor((32, 64), F32)):
        with T.Kernel(1, threads=64):
            T.annotate_restrict_buffers(Src, Dst)
            if how == "copy":
                T.copy(Src, Dst)
            elif how == "sum":
                T.atomic_add(Dst, Src)
            elif how == "transpose":
                T.transpose(Src[:, :32], Dst[:, :32])
            elif T.get_thread_binding() == 0:
                Dst[0, 0:64] = Src[0, 0:64]

    return kernel


@pytest.mark.parametrize("shift", [4, -4, 0, 200])
@pytest.mark.parametrize("how", ["copy", "sum", "transpose", "one thread"])
def test_a_copy_reads_all_of_its_source_first(run, how, shift):
    start = Draw().integers(3 * 2048, dtype=F32, low=-99, high=99)

    def sides(whole):
        return [whole[2048 + at :][:2048].reshape(32, 64) for at in (0, shift)]

    expected = start.copy()
    source, target = sides(start)[0], sides(expected)[1]
    if how == "transpose":
        target[:, :32] = source[:, :32].T
    elif how == "one thread":
        target[0] = source[0]
    else:
        target[...] = source + (target if how == "sum" else 0)
    kernel = tilec.compile(mover(how), target="sm_90a")
    for found in in_both(run, kernel, lambda: (whole := start.copy(), sides(whole))):
        np.testing.assert_array_equal(found, expected)


def test_a_copy_between_pointers_reads_all_of_its_source_first():
    @T.prim_func
    def kernel(source: T.ptr, target: T.ptr):
        with T.Kernel(1, threads=32):
            T.copy(T.make_tensor(source, (1024,), F32), T.make_tensor(target, (1024,), F32))

    start = Draw().normal(1100, dtype=F32)
    whole = start.copy()
    tilec.compile(kernel, target="sm_80").simulate(whole.ctypes.data, whole[76:].ctypes.data, memory=[whole])
    np.testing.assert_array_equal(whole[76:], start[:1024])


def test_a_copy_too_large_to_hold_stops_if_its_sides_do_overlap():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(Src: T.Tensor((n,), F32), Dst: T.Tensor((n,), F32)):
        with T.Kernel(1, threads=32):
            T.annotate_restrict_buffers(Src, Dst)
            T.copy(Src, Dst)

    built, whole = tilec.compile(kernel, target="sm_80"), Draw().normal(256, dtype=F32)
    expected = whole[:128].copy()
    built.simulate(whole[:128], whole[128:])
    np.testing.assert_array_equal(whole[128:], expected)
    with pytest.raises(tilec.SimulationError, match="`Src` and `Dst` overlap"):
        built.simulate(whole[:128], whole[124:252])


def test_a_value_named_outside_an_inner_loop_is_read_before_it(run):
    @T.prim_func
    def kernel(First: T.StridedTensor((8,), (256,), F32), Rows: T.Tensor((8, 256), F32)):
        with T.Kernel(1, threads=128):
            T.annotate_restrict_buffers(First, Rows)
            for i in T.Parallel(8):
                first = First[i]
                for j in T.Parallel(256):
                    Rows[i, j] -= first

    start = Draw().integers(8, 256, dtype=F32, low=1, high=9)
    built = tilec.compile(kernel, target="sm_80")
    for found in in_both(run, built, lambda: (rows := start.copy(), (rows[:, 0], rows))):
        np.testing.assert_array_equal(found, start - start[:, :1])


def test_overlap_is_declared_before_the_lines_that_it_affects():
    with refused("T.annotate_restrict_buffers", "as if `Src` and `Dst` did not overlap"):

        @T.prim_func
        def kernel(Src: T.Tensor((64,), F32), Dst: T.Tensor((64,), F32)):
            with T.Kernel(1):
                T.copy(Src, Dst)
                T.annotate_restrict_buffers(Src, Dst)
