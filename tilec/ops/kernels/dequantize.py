"""Writes out the weights that packed codes stand for."""

from dataclasses import replace
from typing import Any

import tilec.language as T
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.packed import decode
from tilec.ops.kernels.product import Product
from tilec.ops.kernels.scores import LONGEST, tiles

TILE = 64, 128


def dequantize(product: Product) -> Any:
    assert product.coding is not None
    count, N, K = T.dynamic("count, N, K")
    Packed, tables = product.right_types(count, K, N)
    coding = replace(product.coding, group=product.coding.group or LONGEST)  # there are no sums to scale

    @T.prim_func
    def dequantize_kernel(Codes: Packed, Weights: T.Tensor((count, N, K), product.dtype), *Tables: tables) -> None:
        with blocks(product.is_huge, tiles(K, TILE[1]), tiles(N, TILE[0]), count) as (col, row, matrix):
            weights = T.alloc_fragment(TILE, product.dtype)
            decode(coding, Codes, Tables, matrix, col * TILE[1], row * TILE[0], weights)
            T.copy(weights, Weights[matrix, row * TILE[0], col * TILE[1]])

    return dequantize_kernel
