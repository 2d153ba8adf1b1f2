"""A plain product with a bias, GELU and a residual, against cuBLASLt's fused GELU and then torch's sum.

See method.py for the method. `--config alternate_tiles=False,stage_inputs=False` times it also without those two.
"""

import method

import tilec.language as T

SIZES = [(16384, 4096, 768), (12000, 3072, 1024), (3000, 2304, 512), (4096, 5120, 2048), (6000, 4096, 5120)]
BF16 = "bfloat16"


def fused(M, N, K, block_M, block_N, block_K, stages, threads):
    @T.prim_func
    def bias_gelu_residual(
        X: T.Tensor((M, K), BF16),
        W: T.Tensor((N, K), BF16),
        Bias: T.Tensor((N,), BF16),
        Residual: T.Tensor((M, N), BF16),
        Y: T.Tensor((M, N), BF16),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            x, w = T.alloc_shared((block_M, block_K), BF16), T.alloc_shared((block_N, block_K), BF16)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            top, left = row * block_M, col * block_N
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(X[top, k * block_K], x)
                T.copy(W[left, k * block_K], w)
                T.gemm(x, w, acc, transpose_B=True)
            for i, j in T.Parallel(block_M, block_N):
                z = acc[i, j] + Bias[left + j]
                gelu = 0.5 * z * (1 + T.tanh(0.7978845608 * (z + 0.044715 * z * z * z)))
                acc[i, j] = gelu + Residual[top + i, left + j]
            T.copy(acc, Y[top, left])

    return bias_gelu_residual


class Fused(method.Problem):
    tolerance, pass_configs = 4e-3, (("tl.enable_fast_math", True),)
    blocks = ((128, 256, 64, 4, 256), (128, 128, 64, 4, 256))

    def __init__(self, m, n, k):
        self.size, self.name, self.work = (m, n, k), f"{m}x{n}x{k}", 2 * m * n * k
        self.shapes = [(m, k), (n, k), (n,), (m, n), (m, n)]

    def program(self, block):
        return fused(*self.size, *block)

    def reference(self, x, w, bias, residual):
        import torch

        return torch.nn.functional.gelu(x.float() @ w.float().T + bias, approximate="tanh") + residual

    def rival(self, x, w, bias, residual, out):
        import torch

        torch.add(torch._addmm_activation(bias, x, w.T, use_gelu=True), residual, out=out)

    def examine(self, block, kernel):
        taken = {remark.topic for remark in kernel.remarks if remark.verdict == "applied"}
        return ", ".join(sorted(taken & {"alternate_tiles", "stage_inputs"}))


def main():
    args = method.arguments(__doc__)
    outcomes = method.run_all(method.selected([Fused(*size) for size in SIZES], args.only), args)
    method.print_table(outcomes, "torch", ("TFLOP/s", 1e12))
    method.finish(outcomes)


if __name__ == "__main__":
    main()
