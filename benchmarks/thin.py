"""The three ways to multiply a tile of 16 rows, against cuBLAS. See method.py for the method.

The compiler chooses between mma.sync and the transposed product. The third way is written out as a program.
"""

import method
from gemm import Gemm

import tilec.language as T
from examples.gemm import gemm

SIZES = [(16, 14336, 4096), (16, 4096, 4096)]
WGMMA_ROWS = 64


def padded_gemm(M, N, K, block_M, block_N, block_K, stages, threads):
    """Repeats A's rows in registers, until wgmma takes it."""

    @T.prim_func
    def thin_kernel(A: T.Tensor((M, K), "bfloat16"), B: T.Tensor((N, K), "bfloat16"), C: T.Tensor((M, N), "bfloat16")):
        with T.Kernel(T.ceildiv(N, block_N), threads=threads) as col:
            a = T.alloc_shared((block_M, block_K), "bfloat16")
            b = T.alloc_shared((block_N, block_K), "bfloat16")
            padded = T.alloc_fragment((WGMMA_ROWS, block_K), "bfloat16")
            acc = T.alloc_fragment((WGMMA_ROWS, block_N), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[0, step * block_K], a)
                T.copy(B[col * block_N, step * block_K], b)
                for i, k in T.Parallel(WGMMA_ROWS, block_K):
                    padded[i, k] = a[i % block_M, k]
                T.gemm(padded, b, acc, transpose_B=True)
            for i, j in T.Parallel(WGMMA_ROWS, block_N):
                if i < block_M:
                    C[i, col * block_N + j] = acc[i, j]

    return thin_kernel


WAYS = {"mma.sync": gemm, "swapped": gemm, "registers": padded_gemm}


class Thin(Gemm):
    """With blocks that all three ways can take."""

    blocks = ((16, 128, 128, 5, 128), (16, 64, 128, 8, 128))

    def __init__(self, way, size):
        super().__init__(*size)
        self.way, self.name = way, f"{way},{size[1]}"
        self.pass_configs = (("tilec.swap_operands", way == "swapped"),)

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
