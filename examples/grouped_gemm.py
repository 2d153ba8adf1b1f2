"""Many GEMMs of different sizes in one launch, over a table of pointers: C[g] = A[g] @ B[g].T for each group g.

A row of `Pointers` holds the addresses of A, B and C, and a row of `Sizes` holds M, N and K. `Tiles` lists the work.
"""

import numpy as np

import tilec.language as T

GROUPS, TILES = T.dynamic("groups"), T.dynamic("tiles")


def list_tiles(sizes, block_M=128, block_N=128):
    """A row for each tile of each C: its group, its first row and its first column."""
    corners = [
        (group, top, left)
        for group, (m, n, _) in enumerate(sizes)
        for top in range(0, m, block_M)
        for left in range(0, n, block_N)
    ]
    return np.array(corners, np.int32).reshape(-1, 3)


def grouped_gemm(block_M=128, block_N=128, block_K=64, stages=3, threads=256, dtype="bfloat16"):
    """For any sizes and addresses. The compiler's producer keeps the tensor maps, where TMA can serve."""

    @T.prim_func
    def grouped_gemm_kernel(
        Pointers: T.Tensor((GROUPS, 3), T.ptr),
        Sizes: T.Tensor((GROUPS, 3), "int32"),
        Tiles: T.Tensor((TILES, 3), "int32"),
    ):
        with T.Kernel(TILES, threads=threads) as tile:
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            group, top, left = Tiles[tile, 0], Tiles[tile, 1], Tiles[tile, 2]
            m, n, k = Sizes[group, 0], Sizes[group, 1], Sizes[group, 2]
            A = T.make_tensor(Pointers[group, 0], (m, k), dtype)
            B = T.make_tensor(Pointers[group, 1], (n, k), dtype)
            C = T.make_tensor(Pointers[group, 2], (m, n), dtype)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, block_K), num_stages=stages):
                T.copy(A[top, step * block_K], a)
                T.copy(B[left, step * block_K], b)
                T.gemm(a, b, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            T.copy(acc, C[top, left])

    return grouped_gemm_kernel


def grouped_gemm_by_hand(mode, blocks, block_M=128, block_N=128, block_K=64, stages=3, threads=256, dtype="bfloat16"):
    """The same, with its own producer, which edits the maps in "global" or in "shared" memory.

    The result is stored by TMA too. Addresses, and the rows of all tensors, must be multiples of 16 bytes.
    """

    @T.prim_func
    def grouped_gemm_kernel(
        Pointers: T.Tensor((GROUPS, 3), T.ptr),
        Sizes: T.Tensor((GROUPS, 3), "int32"),
        Tiles: T.Tensor((TILES, 3), "int32"),
    ):
        with T.Kernel(blocks, threads=threads + 32) as block:
            a = T.alloc_shared((stages, block_M, block_K), dtype)
            b = T.alloc_shared((stages, block_N, block_K), dtype)
            staged = T.alloc_shared((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            full, empty = T.alloc_barrier([32] * stages), T.alloc_barrier([threads] * stages)
            done = T.alloc_var("int32", 0)  # the steps of this thread's role so far

            if T.get_thread_binding() >= threads:
                for tile in T.serial(block, TILES, blocks):
                    group, top, left = Tiles[tile, 0], Tiles[tile, 1], Tiles[tile, 2]
                    m, n, k = Sizes[group, 0], Sizes[group, 1], Sizes[group, 2]
                    for step in T.serial(T.max(done - stages, 0), done):  # these loads may still use the old maps
                        T.mbarrier_wait_parity(full[step % stages], step // stages % 2)
                    A = T.update_tensor_map(T.make_tensor(Pointers[group, 0], (m, k), dtype), mode)
                    B = T.update_tensor_map(T.make_tensor(Pointers[group, 1], (n, k), dtype), mode)
                    for step in T.serial(T.ceildiv(k, block_K)):
                        stage = done % stages
                        T.mbarrier_wait_parity(empty[stage], (done // stages + 1) % 2)
                        T.tma_copy(A[top, step * block_K], a[stage, :, :], barrier=full[stage])
                        T.tma_copy(B[left, step * block_K], b[stage, :, :], barrier=full[stage])
                        T.mbarrier_arrive(full[stage])
                        done += 1
            else:
                for tile in T.serial(block, TILES, blocks):
                    group, top, left = Tiles[tile, 0], Tiles[tile, 1], Tiles[tile, 2]
                    m, n, k = Sizes[group, 0], Sizes[group, 1], Sizes[group, 2]
                    C = T.update_tensor_map(T.make_tensor(Pointers[group, 2], (m, n), dtype), mode)
                    T.clear(acc)
                    for _ in T.serial(T.ceildiv(k, block_K)):
                        stage = done % stages
                        T.mbarrier_wait_parity(full[stage], done // stages % 2)
                        T.gemm(a[stage, :, :], b[stage, :, :], acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                        T.mbarrier_arrive(empty[stage])
                        done += 1
                    T.copy(acc, staged)
                    T.tma_copy(staged, C[top, left])
                    T.tma_store_wait()

    return grouped_gemm_kernel
