"""GEMMs in MXFP8 and NVFP4, whose scales the tensor cores apply. Assembled and simulated, not yet run on hardware."""

import numpy as np

import tilec.language as T

WARP, BLOCK_M, ROW_BYTES = 32, 128, 128
# The operands' type, its values in a byte, the scales' type, and the values that share a scale.
FORMATS = {"mxfp8": ("float8_e4m3fn", 1, "float8_e8m0fnu", 32), "nvfp4": ("float4_e2m1fn", 2, "float8_e4m3fn", 16)}


def pack_scales(scales):
    """From one byte for each [row, block along K], to words of four blocks, as [word along K, row]."""
    return np.ascontiguousarray(np.ascontiguousarray(scales).view(np.uint32).T)


def block_scaled_gemm(M, N, K, format="mxfp8", block_N=128, stages=4):
    """C = (A * its scales) @ (B * its scales).T."""
    dtype, packing, scale_dtype, granularity = FORMATS[format]
    block_K = ROW_BYTES * packing
    steps, words = K // block_K, block_K // (4 * granularity)  # a row's words of scales in each step
    if K % block_K:
        raise ValueError(f"K must be a multiple of {block_K}")

    @T.prim_func
    def block_scaled_gemm_kernel(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        ScalesA: T.Tensor((steps * words, M), "uint32"),
        ScalesB: T.Tensor((steps * words, N), "uint32"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, BLOCK_M), threads=128) as (col, row):
            a = T.alloc_shared((stages, BLOCK_M, block_K), dtype)
            b = T.alloc_shared((stages, block_N, block_K), dtype)
            a_words = T.alloc_shared((stages, words, BLOCK_M), "uint32")
            b_words = T.alloc_shared((stages, words, block_N), "uint32")
            # Nothing promises that a copy waits for the MMAs before it, so each stage has scales of its own.
            a_scales = T.alloc_tmem((stages, 128, words * BLOCK_M // 32), "uint32")
            b_scales = T.alloc_tmem((stages, 128, words * block_N // 32), "uint32")
            sums = T.alloc_tmem((BLOCK_M, block_N), "float32")
            full, ready = T.alloc_barrier([WARP] * stages), T.alloc_barrier([WARP] * stages)
            empty, summed = T.alloc_barrier([1] * stages), T.alloc_barrier(1)
            warp = T.get_warp_idx()

            for step in T.serial(steps):
                stage, lap = step % stages, step // stages % 2
                if warp == 0:
                    T.mbarrier_wait_parity(empty[stage], lap ^ 1)
                    T.tma_copy(A[row * BLOCK_M, step * block_K], a[stage, :, :], barrier=full[stage])
                    T.tma_copy(B[col * block_N, step * block_K], b[stage, :, :], barrier=full[stage])
                    T.tma_copy(ScalesA[step * words, row * BLOCK_M], a_words[stage, :, :], barrier=full[stage])
                    T.tma_copy(ScalesB[step * words, col * block_N], b_words[stage, :, :], barrier=full[stage])
                    T.mbarrier_arrive(full[stage])
                elif warp == 1:
                    T.mbarrier_wait_parity(full[stage], lap)
                    T.tcgen05_sf_warp_transpose(a_words[stage, :, :])
                    T.tcgen05_sf_warp_transpose(b_words[stage, :, :])
                    T.mbarrier_arrive(ready[stage])
                elif warp == 2:
                    T.mbarrier_wait_parity(ready[stage], lap)
                    T.tcgen05_cp_warpx4(a_words[stage, :, :], a_scales[stage, :, :])
                    T.tcgen05_cp_warpx4(b_words[stage, :, :], b_scales[stage, :, :])
                    T.tcgen05_gemm_blockscaled(
                        a[stage, :, :],
                        b[stage, :, :],
                        sums,
                        a_scales[stage, :, :],
                        b_scales[stage, :, :],
                        transpose_B=True,
                        clear_accum=step == 0,
                        mbar=empty[stage],
                        k_start=step * block_K,
                        sf_a_granularity_k=granularity,
                        sf_b_granularity_k=granularity,
                        sf_dtype=scale_dtype,
                    )
            if warp == 2:
                T.tcgen05_mma_arrive(summed)
            T.mbarrier_wait_parity(summed, 0)
            T.copy(sums, C[row * BLOCK_M, col * block_N])

    return block_scaled_gemm_kernel
