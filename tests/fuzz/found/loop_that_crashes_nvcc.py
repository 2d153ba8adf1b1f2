"""For sm_120a, nvcc 13.5 crashes on these guarded loads, which both trips of the loop repeat."""

import tilec.language as T

OPTIONS = {}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {
    "A": ((127, 63), "float8_e4m3fn", -1, 1),
    "B": ((128, 64), "float8_e4m3fn", -1, 1),
    "Out": ((128, 52), "float32", 2, 2),
}


@T.prim_func
def main(
    A: T.Tensor((127, 63), "float8_e4m3fn"),
    B: T.Tensor((128, 64), "float8_e4m3fn"),
    Out: T.Tensor((128, 52), "float32"),
):
    with T.Kernel(2, 2, threads=128) as (bx, by):
        a = T.alloc_shared((64, 64), "float8_e4m3fn")
        pointed = T.make_tensor(A.data, (127, 63), "float8_e4m3fn")
        left = T.alloc_shared((64, 64), "float8_e4m3fn")
        b = T.alloc_shared((32, 64), "float8_e4m3fn")
        acc = T.alloc_fragment((64, 32), "float32")
        T.copy(B[by * 64 + 8, 0], left)
        for k in T.Pipelined(2, num_stages=1):
            T.copy(pointed[by * 64, 0], a)
            for i, j in T.Parallel(32, 64):
                b[i, j] = T.int32(a[j, i]) % 3 - 1
            T.gemm(left, b, acc, transpose_B=True, clear_accum=True)
            T.atomic_add(Out[k * 64, bx * 32], acc)
