"""A GEMM in MXFP8, MXFP4 or NVFP4. Blackwell's tensor cores apply the scales; on older cards the threads do."""

import tilec.language as T

# The values' type, the scales' type, and the values that share a scale.
FORMATS = {
    "mxfp8": ("float8_e4m3fn", "float8_e8m0fnu", 32),
    "mxfp4": ("float4_e2m1fn", "float8_e8m0fnu", 32),
    "nvfp4": ("float4_e2m1fn", "float8_e4m3fn", 16),
}


def microscaled_gemm(M, N, K, format="mxfp8", block_M=128, block_N=128, block_K=128, stages=2, threads=256):
    """C = (A * its scales) @ (B * its scales).T. Scales are swizzled as torch's: 512 bytes for each 128 rows by 4."""
    dtype, scale_dtype, block = FORMATS[format]

    def atoms(rows, depth):
        return T.ceildiv(rows, 128), T.ceildiv(depth, 4 * block), 2, 256  # a side of a TMA box is at most 256

    @T.prim_func
    def microscaled_kernel(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        ScaleA: T.Tensor(atoms(M, K), scale_dtype),
        ScaleB: T.Tensor(atoms(N, K), scale_dtype),
        C: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            a, b = T.alloc_shared((block_M, block_K), dtype), T.alloc_shared((block_N, block_K), dtype)
            scale_a = T.alloc_shared(atoms(block_M, block_K), scale_dtype)
            scale_b = T.alloc_shared(atoms(block_N, block_K), scale_dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[row * block_M, step * block_K], a)
                T.copy(B[col * block_N, step * block_K], b)
                T.copy(ScaleA[row * scale_a.shape[0], step * scale_a.shape[1], 0, 0], scale_a)
                T.copy(ScaleB[col * scale_b.shape[0], step * scale_b.shape[1], 0, 0], scale_b)
                T.gemm(a, b, acc, transpose_B=True, scale_A=T.tiled_scales(scale_a), scale_B=T.tiled_scales(scale_b))
            T.copy(acc, C[row * block_M, col * block_N])

    return microscaled_kernel
