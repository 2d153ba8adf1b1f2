"""Tensor memory that held nothing yet was loaded before a statement that overwrites the accumulator in registers."""

import tilec.language as T

OPTIONS = {}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {"A": ((64, 32), "float16", -3, 3), "Out": ((3, 64, 64), "float32", 2, 2)}


@T.prim_func
def main(A: T.Tensor((64, 32), "float16"), Out: T.Tensor((3, 64, 64), "float32")):
    with T.Kernel(1):
        a, padded = (T.alloc_shared((64, 32), "float16") for _ in range(2))
        T.annotate_layout({padded: T.Layout((64, 32), lambda i, j: i * 40 + j)})  # which only mma.sync can read
        first, second, third = (T.alloc_fragment((64, 64), "float32") for _ in range(3))
        terms = T.alloc_fragment((64, 64, 2), "float32")
        T.copy(A, a)
        T.copy(A, padded)
        for _ in T.serial(2):
            T.gemm(padded, a, first, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
            for k in T.serial(2):
                T.gemm(padded, a, second, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=k == 0)
            for i, j, k in T.Parallel(64, 64, 2):
                terms[i, j, k] = a[i, k] + j
            T.reduce_sum(terms, third, dim=2)
            for n, sums in enumerate((first, second, third)):
                T.gemm(a, a, sums, transpose_B=True)
                T.atomic_add(Out[n, :, :], sums)
