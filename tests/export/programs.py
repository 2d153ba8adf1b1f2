"""Programs that between them use all that a launch can have."""

import functools

import numpy as np

import tilec
import tilec.language as T
from examples.gemm import gemm
from tests.runtime.programs import integers

BLOCK = 32


@functools.cache
def gemm_kernel(target="sm_90a"):
    """Tensor maps, a tile counter and dependent launch, with any number of rows."""
    program = gemm(T.dynamic("rows"), 64, 128, 64, 64, 64, 2, 128, "float16", "float32")
    configs = {"tilec.persistent": True, "tilec.tile_counter": True}
    return tilec.compile(program, out_idx=-1, target=target, pass_configs=configs)


def gemm_inputs(rows=72):
    return integers(rows, 128, dtype="float16"), integers(64, 128, dtype="float16")


def product(a, b):
    return np.asarray(a, "float32") @ np.asarray(b, "float32").T


@functools.cache
def mixed_kernel(target="sm_90a"):
    """Out = a * X reversed + shift, and Total += X, in two kernels; the second has clusters of two."""
    n = T.dynamic("n")

    @T.prim_func
    def mixed(
        X: T.Tensor((2 * n,), "float32"),
        Unused: T.Tensor((3,), "int32"),
        a: T.float16,
        shift: T.int16,
        Total: T.Tensor((2 * n,), "float32"),
        Out: T.Tensor((2 * n,), "float32"),
    ):
        assert shift != 13, "shift is unlucky"
        reversed_x = T.alloc_global((2 * n,), "float32")
        with T.Kernel(T.ceildiv(2 * n, BLOCK), threads=32) as block:
            for i in T.Parallel(BLOCK):
                at = block * BLOCK + i
                if at < 2 * n:
                    reversed_x[at] = X[2 * n - 1 - at]
                    Total[at] += X[at]
        with T.ClusterKernel(2 * T.ceildiv(n, BLOCK), threads=32, cluster_dims=2) as block:
            for i in T.Parallel(BLOCK):
                Out[block * BLOCK + i] = T.float32(a) * reversed_x[block * BLOCK + i] + shift

    return tilec.compile(mixed, out_idx=-1, target=target)


def mixed_result(x, a, shift):
    return np.float32(np.float16(a)) * np.asarray(x)[::-1] + np.float32(shift)


def misaligned(array):
    """A copy one element beyond an aligned address."""
    spare = np.zeros(array.size + 16, array.dtype)
    start = -spare.ctypes.data % 16 // array.itemsize + 1
    copy = spare[start : start + array.size].reshape(array.shape)
    copy[...] = array
    return copy


@tilec.jit
def scale_rows(X, W, a: T.float32, block=4):
    """M may stay symbolic; N sets the size of a fragment."""
    M, N = T.const("M, N")
    X: T.Tensor((M, N), "float32")
    W: T.Tensor((N,), "float32")
    Y = T.empty((M, N), "float32")
    with T.Kernel(T.ceildiv(M, block), threads=32) as b:
        w = T.alloc_fragment((N,), "float32")
        T.copy(W, w)
        for i, j in T.Parallel(block, N):
            Y[b * block + i, j] = a * X[b * block + i, j] * w[j]
    return Y
