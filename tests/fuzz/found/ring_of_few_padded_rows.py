"""Pricing the bank conflicts of a ring whose tiles have fewer rows than an ldmatrix looked past the last row."""

import tilec.language as T

TARGET = "sm_90a"
OPTIONS = {}
SIMULATION = {}
SKEW = 0
ARGUMENTS = {"A": ((5, 120), "float64", -3, 3), "B": ((8, 120), "float64", -3, 3), "Out": ((5, 8), "float64", 2, 2)}


@T.prim_func
def main(A: T.Tensor((5, 120), "float64"), B: T.Tensor((8, 120), "float64"), Out: T.Tensor((5, 8), "float64")):
    with T.Kernel(1):
        a, b = T.alloc_shared((5, 40), "float64"), T.alloc_shared((8, 40), "float64")
        acc = T.alloc_fragment((5, 8), "float64")
        T.annotate_layout({a: T.Layout((5, 40), lambda i, j: i * 48 + j)})
        T.clear(acc)
        for k in T.Pipelined(3, num_stages=2):
            T.copy(A[0, k * 40], a)
            T.copy(B[0, k * 40], b)
            T.gemm(a, b, acc, transpose_B=True)
        T.copy(acc, Out)
