"""One store stood on both sides of a vote, and was dropped from the first when the issuer's warp was split off."""

import tilec.language as T

OPTIONS = {}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {"A": ((64, 96), "float16", -3, 3), "Out": ((64,), "float32", 2, 2)}


@T.prim_func
def main(A: T.Tensor((64, 96), "float16"), Out: T.Tensor((64,), "float32")):
    with T.Kernel(1):
        a, acc = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
        seen, peak = T.alloc_fragment((64,), "float32"), T.alloc_fragment((64,), "float32")
        T.clear(peak)
        for k in T.Pipelined(3, num_stages=2):
            T.copy(A[0, k * 32], a)
            T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
            T.reduce_max(acc, seen, dim=1)
            for i in T.Parallel(64):
                peak[i] = seen[i] if seen[i] > peak[i] + 9 else peak[i]
        T.copy(peak, Out)
