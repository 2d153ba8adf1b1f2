"""Small programs for the runtime's tests."""

import functools

import numpy as np

import tilec
import tilec.language as T
from examples.gemm import gemm

ROWS = 4


def axpy(columns=64, dtype="float32"):
    """Out = a * X + Y, for any number of rows."""
    rows = T.dynamic("rows")

    @T.prim_func
    def axpy_kernel(
        X: T.Tensor((rows, columns), dtype),
        Y: T.Tensor((rows, columns), dtype),
        a: T.float32,
        Out: T.Tensor((rows, columns), dtype),
    ):
        with T.Kernel(T.ceildiv(rows, ROWS), threads=32) as block:
            for i, j in T.Parallel(ROWS, columns):
                Out[block * ROWS + i, j] = a * X[block * ROWS + i, j] + Y[block * ROWS + i, j]

    return axpy_kernel


@functools.cache
def axpy_kernel(dtype="float32", target=None):
    return tilec.compile(axpy(dtype=dtype), out_idx=-1, target=target)


@functools.cache
def gemm_kernel(target=None):
    """C (72 x 64) = A (72 x 128) @ B (64 x 128).T, in float16, with more than 48 KiB of shared memory."""
    return tilec.compile(gemm(72, 64, 128, 64, 64, 64, 4, 128, "float16", "float16"), target=target)


def integers(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)
