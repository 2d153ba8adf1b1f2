"""To set a part of a fragment, all of it went through shared memory, and the simulator warned of the undefined rest."""

import tilec.language as T

OPTIONS = {}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {"A": ((64, 32), "float16", -3, 3), "Out": ((64, 40), "float32", 2, 2)}


@T.prim_func
def main(A: T.Tensor((64, 32), "float16"), Out: T.Tensor((64, 40), "float32")):
    with T.Kernel(1):
        a, acc = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 40), "float32")
        T.copy(A, a)
        T.gemm(a, a[:20, :], acc[:, :20], transpose_B=True, clear_accum=True)
        T.gemm(a, a[24:44, :], acc[:, 20:], transpose_B=True, clear_accum=True)
        T.copy(acc, Out)
