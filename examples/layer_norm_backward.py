"""The backward pass of LayerNorm. Its fragments are summed along rows in the loop, and along columns after it."""

import tilec.language as T


def layer_norm_backward(rows, columns, block_rows=32, step=4, threads=256, dtype="bfloat16"):
    """From the mean and reciprocal deviation that the forward pass saved. It adds to dW and dB, so zero them."""
    Matrix, Statistic = T.Tensor((rows, columns), dtype), T.Tensor((rows,), "float32")

    @T.prim_func
    def layer_norm_backward_kernel(
        X: Matrix,
        dY: Matrix,
        W: T.Tensor((columns,), dtype),
        Mean: Statistic,
        Rstd: Statistic,
        dX: Matrix,
        dW: T.Tensor((columns,), "float32"),
        dB: T.Tensor((columns,), "float32"),
    ):
        with T.Kernel(T.ceildiv(rows, block_rows), threads=threads) as tile:
            normed = T.alloc_fragment((step, columns), "float32")
            grad = T.alloc_fragment((step, columns), "float32")
            both = T.alloc_fragment((step, columns), "float32")
            d_weight = T.alloc_fragment((step, columns), "float32")
            d_bias = T.alloc_fragment((step, columns), "float32")
            grad_sum = T.alloc_fragment((step,), "float32")
            both_sum = T.alloc_fragment((step,), "float32")
            total = T.alloc_fragment((columns,), "float32")
            T.clear(d_weight)
            T.clear(d_bias)
            for k in T.serial(block_rows // step):
                top = tile * block_rows + k * step
                T.copy(X[top, 0], normed)
                T.copy(dY[top, 0], grad)
                for i, j in T.Parallel(step, columns):
                    normed[i, j] = (normed[i, j] - Mean[top + i]) * Rstd[top + i]
                    d_weight[i, j] += grad[i, j] * normed[i, j]
                    d_bias[i, j] += grad[i, j]
                    grad[i, j] *= W[j]
                    both[i, j] = grad[i, j] * normed[i, j]
                T.reduce_sum(grad, grad_sum, dim=1)
                T.reduce_sum(both, both_sum, dim=1)
                for i, j in T.Parallel(step, columns):
                    shift = (normed[i, j] * both_sum[i] + grad_sum[i]) * (1 / columns)
                    dX[top + i, j] = (grad[i, j] - shift) * Rstd[top + i]
            T.reduce_sum(d_weight, total, dim=0)
            T.atomic_add(dW, total)
            T.reduce_sum(d_bias, total, dim=0)
            T.atomic_add(dB, total)

    return layer_norm_backward_kernel
