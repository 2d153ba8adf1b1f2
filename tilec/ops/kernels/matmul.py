"""C = epilogue(A @ B + Bias), for any sizes.

Several blocks may share each tile's K, in `parts`. A second kernel then adds those up, in a fixed order.
"""

from typing import Any

import tilec.language as T
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.packed import scale_columns
from tilec.ops.kernels.product import Product, bias_type, corner, finisher, inwards, load_right, right_tile, shared_tile
from tilec.ops.kernels.scores import tiles

JOINED = 4, 128  # a tile of the second kernel


def matmul(
    product: Product, block_M: int = 128, block_N: int = 256, block_K: int = 64, stages: int = 4, threads: int = 256,
    parts: int = 1, starts_early: bool = False, holds_b: bool = False,
) -> Any:  # fmt: skip
    """`starts_early` launches the second kernel under the first, which needs sm_90a or later.

    `holds_b` decodes a packed B into a fragment, and not into shared memory.
    """
    M, N, K = T.dynamic("M, N, K")
    batch, count = (T.dynamic("batch"), None) if product.batched else (1, 1)
    dtype, a_is_km, b_is_nk = product.dtype, product.a_is_km, product.b_is_nk
    Right, tables = product.right_types(count, K, N)

    @T.prim_func
    def matmul_kernel(
        A: product.matrices("a", count, (M, K), a_is_km),
        B: Right,
        Bias: bias_type(product, batch, M, N),
        C: T.Tensor((batch, M, N), product.out_dtype),
        Kept: T.Tensor((batch, M, N), product.kept_dtype if product.keeps else dtype),
        rows: T.int32,
        *Tensors: (*tables, *product.captured_types()),
    ) -> None:
        Tables, Captured = Tensors[: len(tables)], Tensors[len(tables) :]
        finish, steps = finisher(product, Bias, Kept, Captured, rows), tiles(K, block_K)
        if parts > 1:
            Parts = T.alloc_global((parts, batch, M, N), "float32")

        grid = tiles(N, block_N), tiles(M, block_M), parts * batch
        with blocks(product.is_huge, *grid, threads=threads) as (col, row, layer):
            a, b = shared_tile((block_M, block_K), dtype, a_is_km), right_tile(product, (block_K, block_N), holds_b)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            n, part = (layer // parts, layer % parts) if parts > 1 else (layer, 0)
            top, left = inwards(row, block_M, M), col * block_N if product.coding else inwards(col, block_N, N)
            T.use_swizzle(8)
            T.clear(acc)
            for step in T.Pipelined(part * steps // parts, (part + 1) * steps // parts, num_stages=stages):
                T.copy(corner(A, n, top, step * block_K, a_is_km), a)
                load_right(product, B, Tables, n, step * block_K, left, b)
                T.gemm(a, b, acc, transpose_A=a_is_km, transpose_B=b_is_nk)
            if product.coding:
                scale_columns(product.coding, Tables, n, left, acc)
            if parts > 1:
                T.copy(acc, Parts[part, n, top, left])
            else:
                finish(acc, C, n, top, left)

        if parts > 1:
            with blocks(product.is_huge, tiles(M, JOINED[0]), tiles(N, JOINED[1]), batch) as (row, col, n):
                total = T.alloc_fragment(JOINED, "float32")
                top, left = row * JOINED[0], col * JOINED[1]
                if starts_early:
                    T.pdl_trigger()
                    T.pdl_sync()
                for i, j in T.Parallel(*JOINED):
                    total[i, j] = sum(Parts[part, n, top + i, left + j] for part in range(parts))
                finish(total, C, n, top, left)

    return matmul_kernel
