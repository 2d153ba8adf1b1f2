"""A warp's piece was taken to start at its first register, which here holds the second column."""

import tilec.language as T

OPTIONS = {}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {"A": ((128, 64), "float16", -3, 3), "Out": ((128, 128), "float32", 2, 2)}


@T.prim_func
def main(A: T.Tensor((128, 64), "float16"), Out: T.Tensor((128, 128), "float32")):
    with T.Kernel(1):
        a = T.alloc_shared((128, 32), "float16")
        acc, other = T.alloc_fragment((128, 128), "float32"), T.alloc_fragment((128, 128), "float32")
        T.clear(acc)
        for k in T.Pipelined(2, num_stages=2):
            T.copy(A[0, k * 32], a)
            T.gemm(a, a, acc, transpose_B=True)
        for i, j in T.Parallel(128, 128):
            other[i, j ^ 1] = acc[i, j]
        T.copy(other, Out)
