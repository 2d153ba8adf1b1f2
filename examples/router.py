"""The router of a mixture of experts. Its loop reduces each row twice, so the compiler gives a row only a few lanes."""

import tilec.language as T


def router(tokens, experts, chosen, block_tokens=32, threads=128):
    """Each token's `chosen` likeliest experts, and their probabilities under a softmax. Ties go to the first."""

    @T.prim_func
    def router_kernel(
        Logits: T.Tensor((tokens, experts), "float32"),
        Gates: T.Tensor((tokens, chosen), "float32"),
        Experts: T.Tensor((tokens, chosen), "int32"),
    ):
        with T.Kernel(T.ceildiv(tokens, block_tokens), threads=threads) as tile:
            logit = T.alloc_fragment((block_tokens, experts), "float32")
            weight = T.alloc_fragment((block_tokens, experts), "float32")
            place = T.alloc_fragment((block_tokens, experts), "int32")
            peak = T.alloc_fragment((block_tokens,), "float32")
            total = T.alloc_fragment((block_tokens,), "float32")
            best = T.alloc_fragment((block_tokens,), "float32")
            winner = T.alloc_fragment((block_tokens,), "int32")
            top = tile * block_tokens
            T.copy(Logits[top, 0], logit)
            T.reduce_max(logit, peak, dim=1)
            for i, j in T.Parallel(block_tokens, experts):
                weight[i, j] = T.exp(logit[i, j] - peak[i])
            T.reduce_sum(weight, total, dim=1)
            for rank in T.serial(chosen):
                T.reduce_max(logit, best, dim=1)
                for i, j in T.Parallel(block_tokens, experts):
                    place[i, j] = T.if_then_else(logit[i, j] == best[i], j, experts)
                T.reduce_min(place, winner, dim=1)
                for i, j in T.Parallel(block_tokens, experts):
                    logit[i, j] = T.if_then_else(j == winner[i], -T.infinity("float32"), logit[i, j])
                for i in T.Parallel(block_tokens):
                    Gates[top + i, rank] = T.exp(best[i] - peak[i]) / total[i]
                    Experts[top + i, rank] = winner[i]

    return router_kernel
