"""The three ways to multiply a tile of 16 rows, against cuBLAS. See method.py for the method.

The compiler takes mma.sync. The other two are written out as programs, which it gives wgmma.
"""

import method
from gemm import Gemm

import tilec.language as T
from examples.gemm import gemm

SIZES = [(16, 14336, 4096), (16, 4096, 4096)]
WGMMA_ROWS = 64


def thin_gemm(M, N, K, block_M, block_N, block_K, stages, threads, swapped):
    """Either computes the transposed product, or pads A to 64 rows in registers."""

    @T.prim_func
    def thin_kernel(A: T.Tensor((M, K), "bfloat16"), B: T.Tensor((N, K), "bfloat16"), C: T.Tensor((M, N), "bfloat16")):
        with T.Kernel(T.ceildiv(N, block_N), threads=threads) as col:
            a = T.alloc_shared((block_M, block_K), "bfloat16")
            b = T.alloc_shared((block_N, block_K), "bfloat16")
            padded = T.alloc_fragment((WGMMA_ROWS, block_K), "bfloat16")
            acc = T.alloc_fragment((block_N, block_M) if swapped else (WGMMA_ROWS, block_N), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[0, step * block_K], a)
                T.copy(B[col * block_N, step * block_K], b)
                if swapped:
                    T.gemm(b, a, acc, transpose_B=True)
                else:
                    for i, k in T.Parallel(WGMMA_ROWS, block_K):
                        padded[i, k] = a[i % block_M, k]
                    T.gemm(padded, b, acc, transpose_B=True)
            for i, j in T.Parallel(*acc.shape):
                if swapped:
                    C[j, col * block_N + i] = acc[i, j]
                elif i < block_M:
                    C[i, col * block_N + j] = acc[i, j]

    return thin_kernel


WAYS = {
    "mma.sync": gemm,
    "swapped": lambda *sizes: thin_gemm(*sizes, swapped=True),
    "registers": lambda *sizes: thin_gemm(*sizes, swapped=False),
}


class Thin(Gemm):
    def __init__(self, way, size):
        super().__init__(*size)
        self.way, self.name = way, f"{way},{size[1]}"
        blocks = [(16, 128, 128, 5, 128), (16, 64, 128, 8, 128), (16, 112, 128, 6, 128), (16, 32, 256, 8, 128)]
        self.blocks = [block for block in blocks if way != "swapped" or block[1] % WGMMA_ROWS == 0]

    def program(self, block):
        return WAYS[self.way](*self.size, *block)

    def examine(self, block, kernel):
        return next(remark.message for remark in kernel.remarks if remark.topic == "gemm")


def main():
    args = method.arguments(__doc__)
    outcomes = method.run_all(method.selected([Thin(way, size) for size in SIZES for way in WAYS], args.only), args)
    method.print_table(outcomes, "cuBLAS", ("TFLOP/s", 1e12))
    method.finish(outcomes)


if __name__ == "__main__":
    main()
