"""The programs that `tilec demo` and `tilec selftest` compile. Each writes its last parameter."""

from typing import Any

import tilec.language as T

SIDE, DEPTH = 128, 16  # of a single instruction
# The values' type, the scales' type, and the values that share a scale.
FORMATS = {
    "MXFP8": ("float8_e4m3fn", "float8_e8m0fnu", 32),
    "MXFP4": ("float4_e2m1fn", "float8_e8m0fnu", 32),
    "NVFP4": ("float4_e2m1fn", "float8_e4m3fn", 16),
}


def doubling(rows: int, columns: int, stages: int) -> Any:
    """With stages, its tiles come in through a pipeline."""

    @T.prim_func
    def doubling_kernel(X: T.Tensor((rows, columns), "float16"), Y: T.Tensor((rows, columns), "float16")) -> None:
        with T.Kernel(1, threads=128):
            x, y = T.alloc_shared((32, columns), "float16"), T.alloc_shared((32, columns), "float16")
            for step in T.Pipelined(T.ceildiv(rows, 32), num_stages=stages):
                T.copy(X[step * 32, 0], x)
                for i, j in T.Parallel(32, columns):
                    y[i, j] = x[i, j] * 2
                T.copy(y, Y[step * 32, 0])

    return doubling_kernel


def matmul(
    M: int, N: int, K: int, block_M: int = 128, block_N: int = 128, block_K: int = 32, dtype: str = "float16",
    b_is_nk: bool = False, a_in_registers: bool = False, stages: int = 3, threads: int = 128,
) -> Any:  # fmt: skip
    accum, out = ("int32", "int32") if dtype == "int8" else ("float32", "float16")

    @T.prim_func
    def matmul_kernel(
        A: T.Tensor((M, K), dtype), B: T.Tensor((N, K) if b_is_nk else (K, N), dtype), C: T.Tensor((M, N), out)
    ) -> None:
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_N, block_K) if b_is_nk else (block_K, block_N), dtype)
            left = T.alloc_fragment((block_M, block_K), dtype) if a_in_registers else a
            acc = T.alloc_fragment((block_M, block_N), accum)
            staged = T.alloc_shared((block_M, block_N), out)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages if block_K < K else 0):
                T.copy(A[row * block_M, step * block_K], a)
                T.copy(B[col * block_N, step * block_K] if b_is_nk else B[step * block_K, col * block_N], b)
                if a_in_registers:
                    T.copy(a, left)
                T.gemm(left, b, acc, transpose_B=b_is_nk)
            T.copy(acc, staged)
            T.copy(staged, C[row * block_M, col * block_N])

    return matmul_kernel


def scaled_matmul(
    M: int, N: int, K: int, format: str, block_M: int = SIDE, block_N: int = SIDE, block_K: int = SIDE, stages: int = 2,
    threads: int = 256,
) -> Any:  # fmt: skip
    """B is stored [N, K], and the scales are tiled."""
    dtype, scale_dtype, block = FORMATS[format]

    def scales(rows: int, depth: int) -> tuple[Any, ...]:
        return (T.ceildiv(rows, SIDE), T.ceildiv(depth, 4 * block), 2, 256), scale_dtype

    @T.prim_func
    def scaled_matmul_kernel(
        A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), ScaleA: T.Tensor(*scales(M, K)),
        ScaleB: T.Tensor(*scales(N, K)), C: T.Tensor((M, N), "float16"),
    ) -> None:  # fmt: skip
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            a, b = T.alloc_shared((block_M, block_K), dtype), T.alloc_shared((block_N, block_K), dtype)
            x, y = T.alloc_shared(*scales(block_M, block_K)), T.alloc_shared(*scales(block_N, block_K))
            acc = T.alloc_fragment((block_M, block_N), "float32")
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages if block_K < K else 0):
                for Values, Scales, values, tile, at in ((A, ScaleA, a, x, row), (B, ScaleB, b, y, col)):
                    T.copy(Values[at * values.shape[0], step * block_K], values)
                    T.copy(Scales[at * tile.shape[0], step * tile.shape[1], 0, 0], tile)
                T.gemm(
                    a, b, acc, False, True, clear_accum=step == 0, scale_A=T.tiled_scales(x), scale_B=T.tiled_scales(y)
                )
            T.copy(acc, C[row * block_M, col * block_N])

    return scaled_matmul_kernel


def gathered_matmul(size: int = 128, depth: int = 32) -> Any:
    """A's rows are taken in reverse."""
    square = T.Tensor((size, size), "float16")

    @T.prim_func
    def gathered_kernel(A: square, B: square, C: T.Tensor((size, size), "float32")) -> None:
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((size, depth), "float16"), T.alloc_shared((depth, size), "float16")
            acc = T.alloc_fragment((size, size), "float32")
            T.clear(acc)
            for step in T.Pipelined(size // depth, num_stages=2):
                for i, j in T.Parallel(size, depth):
                    a[i, j] = A[size - 1 - i, step * depth + j]
                T.copy(B[step * depth, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C)

    return gathered_kernel


def attention(seq: int, dim: int, block_M: int = 128, block_N: int = 64, heads: int = 1, causal: bool = True) -> Any:
    """The scores are taken as they are, as powers of 2. Only one causal head may end inside a tile."""
    matrix = T.Tensor((heads * seq, dim), "float16")

    @T.prim_func
    def attention_kernel(Q: matrix, K: matrix, V: matrix, Out: matrix) -> None:
        with T.Kernel(T.ceildiv(seq, block_M), heads, threads=min(2 * block_M, 256)) as (tile, head):
            first = head * seq
            q, k, v = (T.alloc_shared((rows, dim), "float16") for rows in (block_M, block_N, block_N))
            score, weight = (T.alloc_fragment((block_M, block_N), dtype) for dtype in ("float32", "float16"))
            peak, decay, total = (T.alloc_fragment((block_M,), "float32") for _ in range(3))
            acc = T.alloc_fragment((block_M, dim), "float32")
            T.copy(Q[first + tile * block_M, 0], q)
            T.fill(peak, -T.infinity("float32"))
            T.clear(total)
            T.clear(acc)
            for step in T.Pipelined(((tile + 1) * block_M if causal else seq) // block_N, num_stages=2):
                T.copy(K[first + step * block_N, 0], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                if causal:
                    for i, j in T.Parallel(block_M, block_N):
                        if step * block_N + j > tile * block_M + i:
                            score[i, j] = -T.infinity("float32")
                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(block_M):
                    decay[i] = T.exp2(decay[i] - peak[i])
                    total[i] *= decay[i]
                for i, j in T.Parallel(block_M, block_N):
                    score[i, j] = T.exp2(score[i, j] - peak[i])
                T.reduce_sum(score, total, dim=1, clear=False)
                T.copy(score, weight)
                for i, j in T.Parallel(block_M, dim):
                    acc[i, j] *= decay[i]
                T.copy(V[first + step * block_N, 0], v)
                T.gemm(weight, v, acc)
            for i, j in T.Parallel(block_M, dim):
                Out[first + tile * block_M + i, j] = acc[i, j] / total[i]

    return attention_kernel


def first_steps(steps: int) -> Any:
    """Allocates tensor memory; with 2 steps also issues one MMA and waits for it; with 3 also loads the result.

    Short of the result, it writes ones.
    """
    operand = T.Tensor((SIDE, DEPTH), "float16")

    @T.prim_func
    def first_steps_kernel(A: operand, B: operand, C: T.Tensor((SIDE, SIDE), "float32")) -> None:
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((SIDE, DEPTH), "float16"), T.alloc_shared((SIDE, DEPTH), "float16")
            sums, result = T.alloc_tmem((SIDE, SIDE), "float32"), T.alloc_fragment((SIDE, SIDE), "float32")
            done = T.alloc_barrier(1)
            if steps >= 2:
                T.copy(A, a)
                T.copy(B, b)
                T.tcgen05_gemm(a, b, sums, transpose_B=True, clear_accum=True, mbar=done)
                T.mbarrier_wait_parity(done, 0)
            if steps >= 3:
                T.copy(sums, result)
                T.copy(result, C)
            else:
                T.fill(C, 1)
            T.deallocate_tmem(sums)

    return first_steps_kernel


def round_trip(columns: int) -> Any:
    matrix = T.Tensor((SIDE, columns), "float32")

    @T.prim_func
    def round_trip_kernel(X: matrix, Y: matrix) -> None:
        with T.Kernel(1, threads=128):
            kept = T.alloc_tmem((SIDE, columns), "float32")
            going, coming = (T.alloc_fragment((SIDE, columns), "float32") for _ in range(2))
            T.copy(X, going)
            T.copy(going, kept)
            T.copy(kept, coming)
            T.copy(coming, Y)

    return round_trip_kernel
