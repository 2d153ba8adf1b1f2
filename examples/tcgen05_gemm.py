"""A GEMM for Blackwell with its schedule written out. Assembled and simulated, not yet run on hardware.

Each block walks over tiles. One warp loads, one issues the MMAs, and a warpgroup stores one accumulator while the next
tile fills the other. With `blocks=2`, a pair of blocks shares each MMA, and each block loads only half of B.
"""

import tilec.language as T

WARP, WARPGROUP = 32, 128
BLOCK_M, STRIP = 128, 64


def tcgen05_gemm(M, N, K, block_N=256, block_K=64, stages=4, blocks=1, sms=148):
    """C = A @ B.T."""
    is_pair, share = blocks == 2, block_N // blocks
    steps, columns = T.ceildiv(K, block_K), T.ceildiv(N, block_N)
    tiles = T.ceildiv(M, blocks * BLOCK_M) * columns
    groups = min(tiles, sms // blocks)

    @T.prim_func
    def tcgen05_gemm_kernel(
        A: T.Tensor((M, K), "bfloat16"), B: T.Tensor((N, K), "bfloat16"), C: T.Tensor((M, N), "bfloat16")
    ):
        with T.ClusterKernel(groups * blocks, cluster_dims=blocks, threads=2 * WARP + WARPGROUP) as block:
            a = T.alloc_shared((stages, BLOCK_M, block_K), "bfloat16")
            b = T.alloc_shared((stages, share, block_K), "bfloat16")
            strip = T.alloc_shared((BLOCK_M, STRIP), "bfloat16")
            sums = T.alloc_tmem((2, BLOCK_M, block_N), "float32")
            # The issuer waits on these two in the first block of a pair, for both blocks.
            full = T.alloc_cluster_barrier([blocks * WARP] * stages)
            stored = T.alloc_cluster_barrier([blocks * WARPGROUP] * 2)
            empty, summed = T.alloc_barrier([1] * stages), T.alloc_barrier([1] * 2)
            thread, rank, first = T.get_thread_binding(), T.block_rank_in_cluster(), 0 if is_pair else None
            turns = T.ceildiv(tiles - block // blocks, groups)

            def corner(turn):
                tile = turn * groups + block // blocks
                return (tile // columns * blocks + rank) * BLOCK_M, tile % columns * block_N

            if thread < WARPGROUP:
                for turn in T.serial(turns):
                    top, left = corner(turn)
                    T.mbarrier_wait_parity(summed[turn % 2], turn // 2 % 2)
                    for column in T.serial(0, block_N, STRIP):
                        T.copy(sums[turn % 2, :, column : column + STRIP], strip)
                        T.copy(strip, C[top, left + column])
                    T.mbarrier_arrive(stored[turn % 2], first)
            elif thread < WARPGROUP + WARP:
                for count in T.serial(turns * steps):
                    (top, left), k, stage = corner(count // steps), count % steps * block_K, count % stages
                    T.mbarrier_wait_parity(empty[stage], count // stages % 2 ^ 1)
                    T.tma_copy(A[top, k], a[stage, :, :], barrier=full[stage])
                    T.tma_copy(B[left + rank * share, k], b[stage, :, :], barrier=full[stage])
                    T.mbarrier_arrive(full[stage], first)
            elif rank == 0:
                for turn in T.serial(turns):
                    T.mbarrier_wait_parity(stored[turn % 2], turn // 2 % 2 ^ 1)
                    for step in T.serial(steps):
                        count = turn * steps + step
                        stage = count % stages
                        T.mbarrier_wait_parity(full[stage], count // stages % 2)
                        T.tcgen05_gemm(
                            a[stage, :, :],
                            b[stage, :, :],
                            sums[turn % 2, :, :],
                            transpose_B=True,
                            clear_accum=step == 0,
                            mbar=empty[stage],  # the stage is free once this GEMM has read it
                            use_2cta=is_pair,
                        )
                    T.tcgen05_mma_arrive(summed[turn % 2], arrive_2cta=is_pair)

    return tcgen05_gemm_kernel
