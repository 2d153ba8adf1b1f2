"""Tensor memory that held nothing yet was loaded, and the simulator warned of that."""

import tilec.language as T

OPTIONS = {}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {"A": ((64, 32), "float16", -3, 3), "Out": ((3, 64, 64), "float32", 2, 2)}


@T.prim_func
def main(A: T.Tensor((64, 32), "float16"), Out: T.Tensor((3, 64, 64), "float32")):
    with T.Kernel(2) as bx:
        a = T.alloc_shared((64, 32), "float16")
        first, second, third = (T.alloc_fragment((64, 64), "float32") for _ in range(3))
        T.copy(A, a)
        for half in T.serial(2):
            T.fill(first[half * 32 : half * 32 + 32, :], half)
        T.gemm(a, a, first, transpose_B=True)
        for k in T.serial(2):
            T.fill(second[:8, :], k)
            T.fill(second[8:, :], 2)
            if bx == k:
                T.clear(third)
            else:
                T.fill(third, 1)
            T.atomic_add(Out[2, :, :], third)
            T.gemm(a, a, second, transpose_B=True)
            T.gemm(a, a, third, transpose_B=True)
            T.atomic_add(Out[1, :, :], second)
            T.atomic_add(Out[2, :, :], third)
        T.atomic_add(Out[0, :, :], first)
