"""Linear layers with work fused around them: a norm before, and a quantiser or a loss after."""

import tilec.language as T

EPSILON, FP8_MAX, GROUP = 1e-6, 448.0, 128


@T.macro
def tile_product(X, W, top, left, block_M, block_N, block_K, stages):
    """A tile of X @ W^T."""
    x, w = T.alloc_shared((block_M, block_K), X.dtype), T.alloc_shared((block_N, block_K), W.dtype)
    acc = T.alloc_fragment((block_M, block_N), "float32")
    T.clear(acc)
    for step in T.Pipelined(T.ceildiv(X.shape[1], block_K), num_stages=stages):
        T.copy(X[top, step * block_K], x)
        T.copy(W[left, step * block_K], w)
        T.gemm(x, w, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
    return acc


def norm_then_linear(M, N, K, block_M=128, block_N=256, block_K=64, stages=4, threads=256):
    """Y = rms_norm(X, Gain) @ W^T. A row's factor is known only in the end, and so scales the product."""

    @T.prim_func
    def norm_kernel(
        X: T.Tensor((M, K), "bfloat16"),
        Gain: T.Tensor((K,), "bfloat16"),
        W: T.Tensor((N, K), "bfloat16"),
        Y: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            x, w = T.alloc_shared((block_M, block_K), "bfloat16"), T.alloc_shared((block_N, block_K), "bfloat16")
            gained, square = (T.alloc_fragment((block_M, block_K), dtype) for dtype in ("bfloat16", "float32"))
            acc, energy = T.alloc_fragment((block_M, block_N), "float32"), T.alloc_fragment((block_M,), "float32")
            T.clear(acc)
            T.clear(energy)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(X[row * block_M, step * block_K], x)
                T.copy(W[col * block_N, step * block_K], w)
                for i, k in T.Parallel(block_M, block_K):
                    value = x[i, k]
                    gained[i, k] = value * Gain[step * block_K + k]
                    square[i, k] = T.float32(value) * value
                T.gemm(gained, w, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                T.reduce_sum(square, energy, dim=1, clear=False)
            for i, j in T.Parallel(block_M, block_N):
                Y[row * block_M + i, col * block_N + j] = acc[i, j] * T.rsqrt(energy[i] / K + EPSILON)

    return norm_kernel


def linear_then_quantise(M, N, K, block_M=128, block_K=64, stages=4, threads=256):
    """X @ W^T in fp8, with a scale for each GROUP of a row."""

    @T.prim_func
    def quantise_kernel(
        X: T.Tensor((M, K), "bfloat16"),
        W: T.Tensor((N, K), "bfloat16"),
        Y: T.Tensor((M, N), "float8_e4m3fn"),
        Scales: T.Tensor((T.ceildiv(N, GROUP), M)),
    ):
        with T.Kernel(T.ceildiv(N, GROUP), T.ceildiv(M, block_M), threads=threads) as (col, row):
            acc = tile_product(X, W, row * block_M, col * GROUP, block_M, GROUP, block_K, stages)
            scale = T.alloc_fragment((block_M,), "float32")
            T.reduce_absmax(acc, scale, dim=1)
            for i in T.Parallel(block_M):
                scale[i] = T.max(scale[i], EPSILON) / FP8_MAX
            T.copy(scale, Scales[col, row * block_M])
            for i, j in T.Parallel(block_M, GROUP):
                Y[row * block_M + i, col * GROUP + j] = acc[i, j] / scale[i]

    return quantise_kernel


def linear_then_loss(M, words, K, parts=4, block_M=128, block_N=256, block_K=64, stages=4, threads=256):
    """Each row's cross-entropy of the logits X @ W^T, which are never stored. `parts` blocks share the vocabulary."""
    assert words % (parts * block_N) == 0, "each part must be whole tiles"

    @T.prim_func
    def loss_kernel(
        X: T.Tensor((M, K), "bfloat16"),
        W: T.Tensor((words, K), "bfloat16"),
        Labels: T.Tensor((M,), "int32"),
        Loss: T.Tensor((M,)),
    ):
        Levels, Hits = T.alloc_global((parts, M), "float32"), T.alloc_global((parts, M), "float32")

        with T.Kernel(T.ceildiv(M, block_M), parts, threads=threads) as (row, part):
            peak, earlier, total, mass, hit = (T.alloc_fragment((block_M,), "float32") for _ in range(5))
            labelled, top = T.alloc_fragment((block_M, block_N), "float32"), row * block_M
            T.fill(peak, -T.infinity("float32"))
            T.clear(total)
            T.clear(hit)
            for left in T.serial(part * (words // parts), (part + 1) * (words // parts), block_N):
                logit = tile_product(X, W, top, left, block_M, block_N, block_K, stages)
                for i, j in T.Parallel(block_M, block_N):
                    labelled[i, j] = logit[i, j] if Labels[top + i] == left + j else 0.0
                T.reduce_sum(labelled, hit, dim=1, clear=False)
                T.copy(peak, earlier)
                T.reduce_max(logit, peak, dim=1, clear=False)
                for i, j in T.Parallel(block_M, block_N):
                    logit[i, j] = T.exp(logit[i, j] - peak[i])
                T.reduce_sum(logit, mass, dim=1)
                for i in T.Parallel(block_M):
                    total[i] = total[i] * T.exp(earlier[i] - peak[i]) + mass[i]
            for i in T.Parallel(block_M):
                Levels[part, top + i] = peak[i] + T.log(total[i])
                Hits[part, top + i] = hit[i]

        with T.Kernel(T.ceildiv(M, 128), threads=128) as block:
            i, every = block * 128 + T.get_thread_binding(), tuple(range(parts))
            level = max(-T.infinity("float32"), *(Levels[part, i] for part in every))
            joined = sum(T.exp(Levels[part, i] - level) for part in every)
            Loss[i] = level + T.log(joined) - sum(Hits[part, i] for part in every)

    return loss_kernel
