"""A 3 x 3 convolution as a GEMM. Each tap is a shifted box of the image, whose border reads as zeros."""

import tilec.language as T


def convolution(images, height, width, channels, filters, block_rows=4, block_N=256, block_K=64, stages=4, threads=256):
    """With channels last, a stride of 1 and a padding of 1. A tile is `block_rows` whole rows of an image."""
    assert channels % block_K == 0 and height % block_rows == 0, "a step must lie in one tap, and a tile in one image"
    pixels, steps = block_rows * width, channels // block_K

    @T.prim_func
    def convolution_kernel(
        X: T.Tensor((images, height, width, channels), "float16"),
        W: T.Tensor((filters, 3, 3, channels), "float16"),
        Y: T.Tensor((images, height * width, filters), "float16"),
    ):
        with T.Kernel(T.ceildiv(filters, block_N), height // block_rows, images, threads=threads) as (col, band, n):
            patch = T.alloc_shared((block_rows, width, block_K), "float16")
            w, acc = T.alloc_shared((block_N, block_K), "float16"), T.alloc_fragment((pixels, block_N), "float32")
            T.clear(acc)
            for step in T.Pipelined(9 * steps, num_stages=stages):
                dy, dx, channel = step // steps // 3, step // steps % 3, step % steps * block_K
                T.copy(X[n, band * block_rows + dy - 1, dx - 1, channel], patch)
                T.copy(W[col * block_N : (col + 1) * block_N, dy, dx, channel : channel + block_K], w)
                T.gemm(T.reshape(patch, (pixels, block_K)), w, acc, transpose_B=True)
            T.copy(acc, Y[n, band * pixels, col * block_N])

    return convolution_kernel
