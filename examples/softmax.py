"""Softmax along rows, each of which is read once and held in registers."""

import math

import tilec.language as T


def softmax(rows, columns, block_rows=1, threads=256, dtype="bfloat16"):
    """Y = exp(X) / sum(exp(X)) along each row, computed in float32."""
    log2e = math.log2(math.e)

    @T.prim_func
    def softmax_kernel(X: T.Tensor((rows, columns), dtype), Y: T.Tensor((rows, columns), dtype)):
        with T.Kernel(T.ceildiv(rows, block_rows), threads=threads) as tile:
            x = T.alloc_fragment((block_rows, columns), "float32")
            peak = T.alloc_fragment((block_rows,), "float32")
            scale = T.alloc_fragment((block_rows,), "float32")
            T.copy(X[tile * block_rows, 0], x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(block_rows, columns):
                x[i, j] = T.exp2((x[i, j] - peak[i]) * log2e)
            T.reduce_sum(x, scale, dim=1)
            for i in T.Parallel(block_rows):
                scale[i] = 1 / scale[i]
            for i, j in T.Parallel(block_rows, columns):
                x[i, j] *= scale[i]
            T.copy(x, Y[tile * block_rows, 0])

    return softmax_kernel
