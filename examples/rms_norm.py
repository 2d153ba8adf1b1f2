"""RMSNorm along rows, each of which is read once and held in registers."""

import tilec.language as T

EPSILON = 1e-6


def rms_norm(rows, columns, block_rows=1, threads=256, dtype="bfloat16"):
    """Y = X / sqrt(mean(X^2) + EPSILON) * W along each row, computed in float32."""

    @T.prim_func
    def rms_norm_kernel(
        X: T.Tensor((rows, columns), dtype),
        W: T.Tensor((columns,), dtype),
        Y: T.Tensor((rows, columns), dtype),
    ):
        with T.Kernel(T.ceildiv(rows, block_rows), threads=threads) as tile:
            x = T.alloc_fragment((block_rows, columns), "float32")
            square = T.alloc_fragment((block_rows, columns), "float32")
            scale = T.alloc_fragment((block_rows,), "float32")
            T.copy(X[tile * block_rows, 0], x)
            for i, j in T.Parallel(block_rows, columns):
                square[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(square, scale, dim=1)
            for i in T.Parallel(block_rows):
                scale[i] = T.rsqrt(scale[i] / columns + EPSILON)
            for i, j in T.Parallel(block_rows, columns):
                x[i, j] *= scale[i] * W[j]
            T.copy(x, Y[tile * block_rows, 0])

    return rms_norm_kernel
