"""Quantises a matrix to fp8 in both orientations, as training needs. The compiler finds the transpose's swizzle."""

import tilec.language as T

FP8, FP8_MAX = "float8_e4m3fn", 448.0


def cast_transpose(rows, columns, block=128, threads=256, dtype="bfloat16"):
    """X is about Y times the scale of each square block, and Yt is Y transposed."""
    grid = T.ceildiv(rows, block), T.ceildiv(columns, block)

    @T.prim_func
    def cast_transpose_kernel(
        X: T.Tensor((rows, columns), dtype),
        Y: T.Tensor((rows, columns), FP8),
        Yt: T.Tensor((columns, rows), FP8),
        Scales: T.Tensor(grid, "float32"),
    ):
        with T.Kernel(grid[1], grid[0], threads=threads) as (bx, by):
            x = T.alloc_fragment((block, block), "float32")
            y = T.alloc_fragment((block, block), FP8)
            turned = T.alloc_shared((block, block), FP8)
            largest = T.alloc_fragment((1,), "float32")
            T.copy(X[by * block, bx * block], x)
            T.reduce_absmax(T.reshape(x, (1, block * block)), largest, dim=1)
            scale = T.max(largest[0], 1e-6) / FP8_MAX
            inverse = 1 / scale
            for i, j in T.Parallel(block, block):
                y[i, j] = x[i, j] * inverse
            T.copy(y, Y[by * block, bx * block])
            for i, j in T.Parallel(block, block):
                turned[j, i] = y[i, j]
            T.copy(turned, Yt[bx * block, by * block])
            if T.get_thread_binding() == 0:
                Scales[by, bx] = scale

    return cast_transpose_kernel
