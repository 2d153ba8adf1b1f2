"""What a mixture of experts needs beside the grouped products.

A slot is one of a token's choices, numbered token by token. Sorted by expert, the slots are the rows of the products.
The slots that choose no expert come last, after `Ends[-1]`.
"""

from typing import Any

import tilec.language as T
from tilec.ops.kernels.epilogue_backward import load_kept
from tilec.ops.kernels.formula import Formula
from tilec.ops.kernels.grids import blocks
from tilec.ops.kernels.grouped_matmul import list_tiles, listed_tile
from tilec.ops.kernels.product import Product, corner, shared_tile
from tilec.ops.kernels.scores import tiles

_THREADS = 128
_SUMMED = 2, 512  # a tile of `token_sums`
_GATES = 4, 256  # a tile of `gates_backward`


def routes(dtype: str) -> Any:
    """From the sorted experts and the slot of each: a row's token, a slot's row, and where each expert's rows end."""
    M, experts = T.dynamic("M, experts")
    Table = T.Tensor((M,), "int32")

    @T.prim_func
    def routes_kernel(
        Sorted: T.Tensor((M,), dtype), Slots: T.Tensor((M,), "int64"), Tokens: Table, Rows: Table,
        Ends: T.Tensor((experts,), "int32"), choices: T.int32,
    ) -> None:  # fmt: skip
        with T.Kernel(T.ceildiv(M + 1, _THREADS), threads=_THREADS) as block:
            row = block * _THREADS + T.get_thread_binding()
            if row < M:
                slot = T.int32(Slots[row])
                Tokens[row], Rows[slot] = slot // choices, row
            if row <= M:  # before the first row lies a zero
                for expert in T.serial(T.int32(Sorted[row - 1]), T.Select(row < M, T.int32(Sorted[row]), experts)):
                    Ends[expert] = row

    return routes_kernel


def gated_rows(
    product: Product, block_M: int = 128, block_N: int = 128, block_K: int = 64, stages: int = 4, threads: int = 256,
    starts_early: bool = False,
) -> Any:  # fmt: skip
    """C[row] = activation(A[token] @ Gate[expert]) * (A[token] @ Up[expert]). The tokens are gathered as they load."""
    M, N, K, tokens, experts = T.dynamic("M, N, K, tokens, experts")
    dtype, b_is_nk = product.dtype, product.b_is_nk

    @T.prim_func
    def gated_rows_kernel(
        A: product.matrices("a", 1, (tokens, K)),
        Gate: product.matrices("gate", None, (K, N), b_is_nk),
        Up: product.matrices("up", None, (K, N), b_is_nk),
        Tokens: T.Tensor((M,), "int32"),
        Ends: T.Tensor((experts,), "int32"),
        C: T.Tensor((M, N), dtype),
        KeptGate: T.Tensor((M, N), product.kept_dtype),
        KeptUp: T.Tensor((M, N), dtype),
    ) -> None:
        activation, Tiles = Formula(product.epilogue, ()), list_tiles(Ends, M, block_M, starts_early)
        with blocks(product.is_huge, tiles(N, block_N), Tiles.shape[0], threads=threads) as (col, row):
            a = T.alloc_shared((block_M, block_K), dtype)
            w_gate, w_up = (shared_tile((block_K, block_N), dtype, b_is_nk) for _ in range(2))
            gate, up = (T.alloc_fragment((block_M, block_N), "float32") for _ in range(2))
            (own, first, last), left = listed_tile(Tiles, row), col * block_N
            T.use_swizzle(1)
            T.clear(gate)
            T.clear(up)
            for step in T.Pipelined(T.Select(own < experts, tiles(K, block_K), 0), num_stages=stages):
                for i, k in T.Parallel(block_M, block_K):
                    a[i, k] = A[0, Tokens[first + i], step * block_K + k]
                T.copy(corner(Gate, own, step * block_K, left, b_is_nk), w_gate)
                T.copy(corner(Up, own, step * block_K, left, b_is_nk), w_up)
                T.gemm(a, w_gate, gate, transpose_B=b_is_nk)
                T.gemm(a, w_up, up, transpose_B=b_is_nk)
            for i, j in T.Parallel(block_M, block_N):
                if first + i < last:
                    C[first + i, left + j] = activation(gate[i, j]) * up[i, j]
            for Kept, sums in ((KeptGate, gate), (KeptUp, up)) if product.keeps else ():
                for i, j in T.Parallel(block_M, block_N):
                    if first + i < last:
                        Kept[first + i, left + j] = sums[i, j]

    return gated_rows_kernel


def token_sums(product: Product, choices: int, weights_dtype: str | None) -> Any:
    """C[token] is the sum of its slots' rows of A, in the order of its choices, with their weights if any."""
    M, N, tokens, experts = T.dynamic("M, N, tokens, experts")

    @T.prim_func
    def token_sums_kernel(
        A: T.Tensor((M, N), product.dtype),
        Rows: T.Tensor((tokens, choices), "int32"),
        Ends: T.Tensor((experts,), "int32"),
        Weights: T.Tensor((tokens, choices), weights_dtype or "float32"),
        C: T.Tensor((tokens, N), product.dtype),
    ) -> None:
        with blocks(product.is_huge, tiles(tokens, _SUMMED[0]), tiles(N, _SUMMED[1])) as (row, col):
            total = T.alloc_fragment(_SUMMED, "float32")
            top, left, end = row * _SUMMED[0], col * _SUMMED[1], Ends[experts - 1]
            T.clear(total)
            for choice in T.unroll(choices):
                for i, j in T.Parallel(*_SUMMED):
                    source = Rows[top + i, choice]
                    weight = T.float32(Weights[top + i, choice]) if weights_dtype else 1.0
                    total[i, j] += T.Select(source < end, weight, 0.0) * A[source, left + j]
            T.copy(total, C[top, left])

    return token_sums_kernel


def gates_backward(product: Product, weights_dtype: str) -> Any:
    """Takes DC back through C = weight * activation(KeptGate) * KeptUp, and computes C again.

    DKept holds both gradients side by side. A block takes whole rows, so that it sums each weight's gradient alone.
    """
    M, N, experts = T.dynamic("M, N, experts")
    Matrix, BySlot = T.Tensor((M, N), product.dtype), T.Tensor((M,), weights_dtype)

    @T.prim_func
    def gates_backward_kernel(
        DC: Matrix, KeptGate: T.Tensor((M, N), product.kept_dtype), KeptUp: Matrix, Weights: BySlot,
        Slots: T.Tensor((M,), "int64"), Ends: T.Tensor((experts,), "int32"), C: Matrix,
        DKept: T.Tensor((M, 2, N), product.dtype), DWeights: BySlot,
    ) -> None:  # fmt: skip
        activation = Formula(product.epilogue, ())
        with T.Kernel(tiles(M, _GATES[0]), threads=_THREADS) as row:
            gradient, gate, up, terms = (T.alloc_fragment(_GATES, "float32") for _ in range(4))
            weight, d_weight = (T.alloc_fragment(_GATES[0], "float32") for _ in range(2))
            top = row * _GATES[0]
            for i in T.Parallel(_GATES[0]):
                weight[i] = Weights[Slots[top + i]]
            T.clear(terms)
            for col in T.serial(tiles(N, _GATES[1])):
                left = col * _GATES[1]
                T.copy(DC[top, left], gradient)
                load_kept(KeptGate, top, left, gate)
                T.copy(KeptUp[top, left], up)
                for i, j in T.Parallel(*_GATES):
                    opened, weighted = activation(gate[i, j]), gradient[i, j] * weight[i]
                    terms[i, j] += T.Select(left + j < N, gradient[i, j] * opened * up[i, j], 0)
                    gate[i, j] = activation.backward(weighted * up[i, j], (gate[i, j],), {})
                    gradient[i, j], up[i, j] = weighted * opened, weight[i] * opened * up[i, j]
                T.copy(up, C[top, left])
                for half, d_half in enumerate((gate, gradient)):
                    T.copy(d_half, DKept[top : top + _GATES[0], half, left : left + _GATES[1]])
            T.reduce_sum(terms, d_weight, dim=1)
            for i in T.Parallel(_GATES[0]):
                if top + i < M:
                    DWeights[Slots[top + i]] = T.Select(top + i < Ends[experts - 1], d_weight[i], 0)

    return gates_backward_kernel
