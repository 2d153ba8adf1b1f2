"""The wgmma was waited for in the next trip, and nvcc set its left operand to a masked load's zero above that wait."""

import tilec.language as T

OPTIONS = {}
SIMULATION = {"order": "late"}
SKEW = 0
ARGUMENTS = {"A": ((43, 152), "bfloat16", -3, 3), "Out": ((64, 24), "float32", 2, 2)}


@T.prim_func
def main(A: T.Tensor((T.dynamic("rows"), 152), "bfloat16"), Out: T.Tensor((64, 24), "float32")):
    with T.Kernel(1):
        a, b = T.alloc_fragment((64, 32), "bfloat16"), T.alloc_shared((24, 32), "bfloat16")
        acc = T.alloc_fragment((64, 24), "float32")
        T.clear(acc)
        for k in T.Pipelined(5, num_stages=1):
            T.copy(A[0, k * 32], a)
            for i, j in T.Parallel(24, 32):
                b[i, j] = T.int32(a[i, j]) % 7 - 3
            T.gemm(a, b, acc, transpose_B=True)
        T.copy(acc, Out)
