"""A view costs no copy where the layouts allow it."""

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, check, product, wide
from tests.inference.support import count, said, translated

HOPPER = "sm_90a"


def test_a_fragment_is_joined_and_split_in_registers(run):
    Halves, Words = T.Tensor((16, 128), "float16"), T.Tensor((16, 64), "uint32")

    @T.prim_func
    def main(A: Halves, W: Words, Joined: Words, Split: Halves, Packed: Words, Unpacked: Halves):
        with T.Kernel(1, threads=64):
            halves, more_halves = T.alloc_fragment((16, 128), "float16"), T.alloc_fragment((16, 128), "float16")
            words, more_words = T.alloc_fragment((16, 64), "uint32"), T.alloc_fragment((16, 64), "uint32")
            T.copy(A, halves)
            T.copy(T.view(halves, (16, 64), "uint32"), Joined)
            T.copy(W, words)
            T.copy(T.view(words, (16, 128), "float16"), Split)
            T.copy(A, T.view(more_words, (16, 128), "float16"))
            T.copy(more_words, Packed)
            T.copy(W, T.view(more_halves, (16, 64), "uint32"))
            T.copy(more_halves, Unpacked)

    a, b = Draw().normal(2, 16, 128)
    joined, split = Out(a.view("uint32"), "uint32"), Out(b, "float16")
    kernel = check(run, HOPPER, main, a, b.view("uint32"), joined, split, joined, split)
    assert not count(kernel, r"(shfl|st\.shared)")


@pytest.mark.sweep
def test_a_narrow_view_of_an_accumulator_is_written(run):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, acc, clear_accum=True)
            halves = T.view(acc, (64, 128), "uint16")
            for i, j in T.Parallel(64, 64):
                halves[i, 2 * j + 1] = halves[i, 2 * j + 1] & 0x7FFF
            T.copy(acc, C)

    a = Draw().integers(64, 64)
    check(run, HOPPER, main, a, Out(abs(product(a, a))))


def test_a_loop_over_bytes_follows_the_words_that_are_loaded():
    @T.prim_func
    def main(A: T.Tensor((16, 128), "int32")):
        with T.Kernel(1):
            words, halved = T.alloc_fragment((16, 128), "int32"), T.alloc_fragment((16, 128), "int32")
            T.copy(A, words)
            old, new = T.view(words, (16, 512), "uint8"), T.view(halved, (16, 512), "uint8")
            for i, j in T.Parallel(16, 512):
                new[i, j] = old[i, j] >> 1
            for i, j in T.Parallel(16, 128):
                A[i, j] = words[i, j] ^ halved[i, j]

    assert not said(translated(main), "conversion")


def test_groups_of_a_row_are_reduced_in_place():
    @T.prim_func
    def main(X: T.Tensor((8, 512), "float16"), Top: T.Tensor((8, 16))):
        with T.Kernel(1):
            x, top = T.alloc_fragment((8, 512), "float32"), T.alloc_fragment((8, 16), "float32")
            T.copy(X, x)
            T.reduce_absmax(T.reshape(x, (8, 16, 32)), top, dim=2)
            for i, j in T.Parallel(8, 512):
                X[i, j] = x[i, j] / top[i, j // 32]
            T.copy(top, Top)

    assert not translated(main).launches[0].shared_bytes


@pytest.mark.parametrize(
    ("target", "depth"), [(HOPPER, 128), *(pytest.param(x, 32, marks=pytest.mark.sweep) for x in ("sm_80", "sm_100a"))]
)
def test_a_gemm_reads_a_reshaped_tile_where_it_was_loaded(run, target, depth):
    @T.prim_func
    def main(
        X: T.Tensor((5, 20, 3 * depth), "float16"), W: T.Tensor((32, 3 * depth), "float16"), Y: T.Tensor((64, 32))
    ):
        with T.Kernel(1):
            patch, w = T.alloc_shared((4, 16, depth), "float16"), T.alloc_shared((32, depth), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(X[1, 8, k * depth], patch)
                T.copy(W[0, k * depth], w)
                T.gemm(T.reshape(patch, (64, depth)), w, acc, transpose_B=True)
            T.copy(acc, Y)

    draw = Draw()
    x, w = draw.integers(5, 20, 3 * depth), draw.integers(32, 3 * depth)
    patch = np.pad(wide(x[1:, 8:]), ((0, 0), (0, 4), (0, 0)))
    kernel = check(run, target, main, x, w, Out(product(patch.reshape(64, -1), w.T)))
    assert not said(kernel, "view") and not count(kernel, r"ld\.shared\.v4")
    assert "swizzle" in kernel.layouts["patch"]
    assert target == "sm_80" or "tma_load_3d" in kernel.get_kernel_source()
