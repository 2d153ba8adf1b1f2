"""Multi-head latent attention for one new token. All heads read one paged cache, whose keys begin with the values."""

import tilec.language as T
from examples.online_softmax import LOG2E, online_softmax, start_softmax

LATENT, ROTARY, PAGE = 512, 64, 64


def mla_decode(batch, heads, slots, scale, parts=2, block_heads=64, block_keys=64, stages=2, threads=256):
    """Each sequence has `slots` pages, and at least one key. `parts` blocks share them, and a second kernel joins."""

    @T.prim_func
    def mla_kernel(
        Q: T.Tensor((batch, heads, LATENT + ROTARY), "bfloat16"),
        Cache: T.Tensor((batch * slots, PAGE, LATENT + ROTARY), "bfloat16"),
        Pages: T.Tensor((batch, slots), "int32"),
        Lengths: T.Tensor((batch,), "int32"),
        Out: T.Tensor((batch, heads, LATENT), "bfloat16"),
    ):
        Sums = T.alloc_global((batch, parts, heads, LATENT), "float32")
        Peaks, Totals = (T.alloc_global((batch, parts, heads), "float32") for _ in range(2))

        with T.Kernel(T.ceildiv(heads, block_heads), parts, batch, threads=threads) as (group, part, n):
            q_latent, q_rotary = (T.alloc_shared((block_heads, width), "bfloat16") for width in (LATENT, ROTARY))
            latent, rotary = (T.alloc_shared((block_keys, width), "bfloat16") for width in (LATENT, ROTARY))
            score = T.alloc_fragment((block_heads, block_keys), "float32")
            weight = T.alloc_shared((block_heads, block_keys), "bfloat16")
            top, length = group * block_heads, Lengths[n]
            T.copy(Q[n, top, 0], q_latent)
            T.copy(Q[n, top, LATENT], q_rotary)
            peak, total, acc = start_softmax(block_heads, LATENT)
            steps = T.ceildiv(length, block_keys)
            for step in T.Pipelined(steps * part // parts, steps * (part + 1) // parts, num_stages=stages):
                first = step * block_keys
                page = Pages[n, first // PAGE]
                T.copy(Cache[page, first % PAGE, 0], latent)
                T.copy(Cache[page, first % PAGE, LATENT], rotary)
                T.gemm(q_latent, latent, score, transpose_B=True, policy=T.GemmWarpPolicy.FullCol, clear_accum=True)
                T.gemm(q_rotary, rotary, score, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
                for i, j in T.Parallel(block_heads, block_keys):
                    if first + j >= length:
                        score[i, j] = -T.infinity("float32")
                online_softmax(score, scale * LOG2E, peak, total, acc)
                T.copy(score, weight)
                T.gemm(weight, latent, acc, policy=T.GemmWarpPolicy.FullCol)
            T.copy(acc, Sums[n, part, top, 0])
            T.copy(peak, Peaks[n, part, top])
            T.copy(total, Totals[n, part, top])

        with T.Kernel(heads, batch, threads=128) as (h, n):
            every = tuple(range(parts))
            level = max(-1e30, *(Peaks[n, part, h] for part in every))
            fades = [T.exp2(Peaks[n, part, h] - level) for part in every]
            joined = sum(fades[part] * Totals[n, part, h] for part in every)
            for j in T.Parallel(LATENT):
                Out[n, h, j] = sum(fades[part] * Sums[n, part, h, j] for part in every) / joined

    return mla_kernel
