"""GEMMs built from single tensor-core instructions: one from mma.sync, and one from wgmma."""

import tilec.language as T
from tilec.intrinsics import TensorCoreIntrinEmitter, WGMMATensorCoreIntrinEmitter


def mma_gemm(M, N, K, warp_M=32, warp_N=32, block_K=32, stages=3, dtype="float16", out_dtype="float32"):
    """C = A @ B.T on 2 x 2 warps, each of which holds its atoms in local arrays."""
    emitter = TensorCoreIntrinEmitter(
        dtype, dtype, "float32", b_transposed=True, warp_row_tiles=warp_M, warp_col_tiles=warp_N, chunk=block_K
    )
    block_M, block_N = 2 * warp_M, 2 * warp_N

    @T.prim_func
    def mma_gemm_kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), out_dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=emitter.threads) as (col, row):
            a_tile = T.alloc_shared((block_M, block_K), dtype)
            b_tile = T.alloc_shared((block_N, block_K), dtype)
            a = T.alloc_local(emitter.warp_rows * emitter.local_size_a, dtype)
            b = T.alloc_local(emitter.warp_cols * emitter.local_size_b, dtype)
            acc = T.alloc_local(emitter.warp_rows * emitter.warp_cols * emitter.local_size_out, "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[row * block_M, step * block_K], a_tile)
                T.copy(B[col * block_N, step * block_K], b_tile)
                for k in T.unroll(block_K // emitter.micro_size_k):
                    emitter.ldmatrix_a(a, a_tile, k)
                    emitter.ldmatrix_b(b, b_tile, k)
                    for m, n in T.grid(emitter.mma_num_inst_m, emitter.mma_num_inst_n):
                        emitter.mma_atom(a, b, acc, m, n)
            emitter.stmatrix(acc, C, row, col)

    return mma_gemm_kernel


def wgmma_gemm(M, N, K, block_M=128, block_N=128, block_K=64, dtype="float16", out_dtype="float32"):
    """C = A @ B.T on one warpgroup. The compiler adds the barriers and the proxy fence around the tiles."""
    emitter = WGMMATensorCoreIntrinEmitter(
        dtype, dtype, "float32", b_transposed=True, block_row_warps=4, block_col_warps=1,
        warp_row_tiles=block_M // 4, warp_col_tiles=block_N, chunk=block_K,
    )  # fmt: skip

    @T.prim_func
    def wgmma_gemm_kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), out_dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=emitter.threads) as (col, row):
            a_tile = T.alloc_shared((block_M, block_K), dtype)
            b_tile = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            a, a_params = T.alloc_wgmma_desc(), emitter.compute_wgmma_a_desc_params(a_tile)
            b, b_params = T.alloc_wgmma_desc(), emitter.compute_wgmma_b_desc_params(b_tile)
            emitter.init_wgmma_a_desc(a, a_tile, a_params)
            emitter.init_wgmma_b_desc(b, b_tile, b_params)
            for step in T.serial(T.ceildiv(K, block_K)):
                T.copy(A[row * block_M, step * block_K], a_tile)
                T.copy(B[col * block_N, step * block_K], b_tile)
                emitter.wgmma_fence_c(acc)
                emitter.wgmma_arrive()
                for k in T.unroll(emitter.wgmma_num_k_atoms):
                    for m in T.unroll(emitter.wgmma_num_inst_m):
                        for n in T.unroll(emitter.wgmma_num_inst_n):
                            emitter.wgmma_ss_atom(a, b, acc, m, n, k, a_params, b_params, clear_accum=step == 0)
                emitter.wgmma_commit()
                emitter.wgmma_wait(0)
            T.copy(acc, C[row * block_M, col * block_N])

    return wgmma_gemm_kernel
