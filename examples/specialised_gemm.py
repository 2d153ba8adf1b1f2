"""A GEMM for Hopper with its schedule written out: one producer, a ring of stages, and one K step in flight."""

import tilec.language as T

WARP, WARPGROUP = 32, 128


def specialised_gemm(M, N, K, block_M=128, block_N=256, block_K=64, stages=4, threads=256):
    """C = A @ B.T. `threads` consumers multiply, and one more warpgroup loads."""
    steps = T.ceildiv(K, block_K)
    at_launch = 65536 // (threads + WARPGROUP) // 8 * 8
    budget = min(at_launch + (at_launch - 40) * WARPGROUP // threads // 8 * 8, 256)

    @T.prim_func
    def specialised_gemm_kernel(
        A: T.Tensor((M, K), "bfloat16"), B: T.Tensor((N, K), "bfloat16"), C: T.Tensor((M, N), "bfloat16")
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads + WARPGROUP) as (col, row):
            a = T.alloc_shared((stages, block_M, block_K), "bfloat16")
            b = T.alloc_shared((stages, block_N, block_K), "bfloat16")
            acc = T.alloc_fragment((block_M, block_N), "float32")
            full = T.alloc_barrier([WARP] * stages)
            empty = T.alloc_barrier([threads // WARP] * stages)
            T.use_swizzle(8)
            thread = T.get_thread_binding()
            T.pdl_trigger()
            T.pdl_sync()

            if thread >= threads:
                T.dec_max_nreg(40)
                if thread < threads + WARP:
                    for step in T.serial(steps):
                        stage = step % stages
                        T.mbarrier_wait_parity(empty[stage], step // stages % 2 ^ 1)
                        T.tma_copy(A[row * block_M, step * block_K], a[stage, :, :], barrier=full[stage])
                        T.tma_copy(B[col * block_N, step * block_K], b[stage, :, :], barrier=full[stage])
                        T.mbarrier_arrive(full[stage])
            else:
                T.inc_max_nreg(budget)
                for step in T.serial(steps):
                    stage = step % stages
                    T.mbarrier_wait_parity(full[stage], step // stages % 2)
                    T.wgmma_gemm(a[stage, :, :], b[stage, :, :], acc, transpose_B=True, clear_accum=step == 0)
                    T.wait_wgmma(1)  # the previous step has now read its stage
                    if step > 0 and thread % WARP == 0:
                        T.mbarrier_arrive(empty[(step - 1) % stages])
                T.wait_wgmma(0)

                # The ring is free now, and a staging tile of its own would not fit: a stage of `a` takes each strip.
                for strip in list(range(block_N // block_K)):
                    if strip >= stages:
                        T.tma_store_wait(stages - 1)
                    T.copy(acc[:, strip * block_K : (strip + 1) * block_K], a[strip % stages, :, :])
                    T.tma_copy(a[strip % stages, :, :], C[row * block_M, col * block_N + strip * block_K])
                T.tma_store_wait()

    return specialised_gemm_kernel
