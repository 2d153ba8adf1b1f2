"""Products over ragged groups. Group g ends before `Ends[g]`, which only the device knows."""

from typing import Any

import tilec.language as T
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.packed import scale_columns
from tilec.ops.kernels.product import Product, load_right, right_tile
from tilec.ops.kernels.scores import LONGEST, tiles

LISTED = 128  # tiles that a block of the first kernel looks up
BAD_OFFSETS = "the offsets of grouped_matmul must not fall, and must lie from 0 to the size that they divide"


@T.macro
def check_ends(Ends: Any, size: Any) -> None:
    for group in T.serial(T.get_thread_binding(), Ends.shape[0], LISTED):
        assert Ends[group - 1] <= Ends[group] <= size, BAD_OFFSETS  # before the first lies a zero


@T.macro
def list_tiles(Ends: Any, M: Any, block_M: int, starts_early: bool) -> Any:
    """A kernel that cuts each group's rows into tiles. The rows after the last group count as one more group."""
    groups = Ends.shape[0]
    most = tiles(M, block_M) + T.min(T.min(groups, M), LONGEST)
    Tiles = T.alloc_global((most, 3), "int32")  # a group, its first row here, and the row after its last

    with T.Kernel(T.ceildiv(most, LISTED), threads=LISTED) as block:
        tile = block * LISTED + T.get_thread_binding()
        if starts_early:
            T.pdl_trigger()
            T.pdl_sync()
        if block == 0:
            check_ends(Ends, M)
        before, start = T.alloc_var("int32", tile), T.alloc_var("int32", 0)
        found, top, stop = T.alloc_var("int32", groups), T.alloc_var("int32", M), T.alloc_var("int32", M)
        for group in T.unroll(groups + 1, unroll_factor=8):
            end = T.clamp(T.Select(group < groups, Ends[group], M), start, M)
            count = T.ceildiv(end - start, block_M)
            if 0 <= before < count:
                found, top, stop = group, start + before * block_M, end
            before, start = before - count, end
        Tiles[tile, 0], Tiles[tile, 1], Tiles[tile, 2] = found, top, stop
    return Tiles


def listed_tile(Tiles: Any, number: Any) -> tuple[Any, Any, Any]:
    return Tiles[number, 0], T.clamp(Tiles[number, 1], 0, LONGEST), Tiles[number, 2]


def grouped_rows(
    product: Product, block_M: int = 128, block_N: int = 256, block_K: int = 64, stages: int = 4, threads: int = 256,
    starts_early: bool = False, holds_b: bool = False,
) -> Any:  # fmt: skip
    """C[rows of g] = A[rows of g] @ B[g]. The rows after the last group are zeros."""
    M, N, K, groups = T.dynamic("M, N, K, groups")
    dtype, b_is_nk = product.dtype, product.b_is_nk
    Right, tables = product.right_types(None, K, N)

    @T.prim_func
    def grouped_rows_kernel(
        A: product.matrices("a", 1, (M, K)),
        B: Right,
        Ends: T.Tensor((groups,), "int32"),
        C: T.Tensor((M, N), product.out_dtype),
        *Tables: tables,
    ) -> None:
        Tiles, steps = list_tiles(Ends, M, block_M, starts_early), tiles(K, block_K)
        with blocks(product.is_huge, tiles(N, block_N), Tiles.shape[0], threads=threads) as (col, row):
            a, b = T.alloc_shared((block_M, block_K), dtype), right_tile(product, (block_K, block_N), holds_b)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            (own, first, last), left = listed_tile(Tiles, row), col * block_N
            T.use_swizzle(1)
            T.clear(acc)
            for step in T.Pipelined(T.Select(own < groups, steps, 0), num_stages=stages):
                T.copy(A[0, first, step * block_K], a)
                load_right(product, B, Tables, own, step * block_K, left, b)
                T.gemm(a, b, acc, transpose_B=b_is_nk)
            if product.coding:
                scale_columns(product.coding, Tables, own, left, acc)
            for i, j in T.Parallel(block_M, block_N):
                if first + i < last:
                    C[first + i, left + j] = acc[i, j]

    return grouped_rows_kernel


def grouped_sums(
    product: Product, block_M: int = 128, block_N: int = 256, block_K: int = 64, stages: int = 4, threads: int = 256
) -> Any:
    """C[g] = A[rows of g].T @ B[rows of g], which is the gradient of the weights above."""
    M, N, K, groups = T.dynamic("M, N, K, groups")
    dtype = product.dtype

    @T.prim_func
    def grouped_sums_kernel(
        A: product.matrices("a", 1, (K, M)),
        B: product.matrices("b", 1, (K, N)),
        Ends: T.Tensor((groups,), "int32"),
        C: T.Tensor((groups, M, N), product.out_dtype),
    ) -> None:
        with T.Kernel(1, threads=LISTED):  # its own, since an assertion would make ptxas serialise the GEMMs
            check_ends(Ends, K)

        grid = tiles(N, block_N), tiles(M, block_M), groups
        with blocks(product.is_huge, *grid, threads=threads) as (col, row, group):
            a, b = T.alloc_shared((block_K, block_M), dtype), T.alloc_shared((block_K, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            top, left = row * block_M, col * block_N
            start = T.clamp(Ends[group - 1], 0, LONGEST)
            length = T.clamp(T.min(Ends[group], K), start, LONGEST) - start
            T.use_swizzle(8)
            T.clear(acc)
            for step in T.Pipelined(length // block_K, num_stages=stages):
                T.copy(A[0, start + step * block_K, top], a)
                T.copy(B[0, start + step * block_K, left], b)
                T.gemm(a, b, acc, transpose_A=True)
            if length % block_K:
                T.copy(A[0, start + length - length % block_K, top], a)
                T.copy(B[0, start + length - length % block_K, left], b)
                for tile in (a, b):  # both, since the next group's rows may hold NaN
                    for k, j in T.Parallel(*tile.shape):
                        if k >= length % block_K:
                            tile[k, j] = 0
                T.gemm(a, b, acc, transpose_A=True)
            T.copy(acc, C[group, top, left])

    return grouped_sums_kernel
