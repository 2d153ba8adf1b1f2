"""examples/gemm.py against cuBLAS: ten shapes, each with its best block shape. See method.py for the method.

It also times the mma.sync path (the problem "mma.sync") and the host's share of a launch ("launch").
"""

import statistics
import time

import method
import numpy as np

import tilec
from examples.gemm import gemm

SHAPES = [
    (1024, 1024, 1024), (2048, 2048, 2048), (4096, 4096, 4096), (8192, 8192, 8192), (4096, 14336, 4096),
    (4096, 4096, 14336), (8192, 8192, 512), (128, 8192, 8192), (16, 14336, 4096), (3000, 5000, 2504),
]  # fmt: skip
# block_M, block_N, block_K, stages, threads
BLOCKS = [
    (128, 256, 64, 3, 256), (128, 256, 64, 4, 256), (256, 128, 64, 3, 256), (256, 160, 64, 3, 256),
    (128, 232, 64, 4, 256), (128, 192, 64, 4, 256), (128, 128, 64, 4, 128), (128, 128, 64, 5, 256),
    (64, 128, 64, 8, 128), (64, 128, 128, 4, 128), (64, 64, 128, 5, 128), (16, 112, 128, 6, 128),
    (16, 128, 128, 5, 128),
]  # fmt: skip
MMA_SYNC_BLOCKS = [
    (128, 256, 64, 3, 256), (256, 128, 64, 3, 256), (256, 128, 32, 4, 256), (128, 128, 64, 3, 128),
    (128, 128, 64, 2, 128), (128, 128, 32, 4, 128),
]  # fmt: skip


class Gemm(method.Problem):
    tolerance = 3e-3  # rounding the output to bfloat16 accounts for 1.7e-3
    blocks = BLOCKS

    def __init__(self, m, n, k):
        self.size, self.name, self.work = (m, n, k), f"{m}x{n}x{k}", 2 * m * n * k
        self.shapes = [(m, k), (n, k), (m, n)]

    def program(self, block):
        return gemm(*self.size, *block)

    def reference(self, a, b):
        return a.float() @ b.float().T

    def rival(self, a, b, c):
        import torch

        torch.matmul(a, b.T, out=c)

    def examine(self, block, kernel):
        (usage,) = kernel.usage.values()
        serialised = sum("serialized" in loss for loss in usage.losses)
        return f"spills {usage.spill_bytes}, serialised {serialised}, bank conflicts {self.bank_conflicts(block)}"

    def bank_conflicts(self, block):
        """The simulator's wavefronts above the ideal, on a problem of one tile whose loop wraps the ring."""
        block_m, block_n, block_k, stages, _ = block
        kernel = self.build(gemm(block_m, block_n, block_k * (stages + 2), *block))
        rng = np.random.default_rng(0)
        kernel.simulate(*(rng.standard_normal(p.shape).astype(p.element_type.as_numpy()) for p in kernel.params))
        traffic = kernel.last_report.total
        return traffic.wavefronts - traffic.ideal_wavefronts


class MmaSync(Gemm):
    """The source for sm_80, built for the card at hand."""

    blocks, target = MMA_SYNC_BLOCKS, "sm_80"

    def __init__(self):
        super().__init__(4096, 4096, 4096)
        self.name = "mma.sync"


def print_host_time():
    """The host's time to queue one launch, in batches too short to fill the queue."""
    import torch

    kernel = tilec.compile(gemm(256, 256, 256))
    a, b, c = (torch.randn(param.shape, dtype=torch.bfloat16, device="cuda") for param in kernel.params)
    transposed, matmul, calls = b.T, torch.matmul, 200
    contenders = {"tilec": lambda: kernel(a, b, c), "torch": lambda: matmul(a, transposed, out=c)}
    times = {name: [] for name in contenders}
    for _ in range(25):
        for name, launch in contenders.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(calls):
                launch()
            times[name].append((time.perf_counter() - started) / calls * 1e6)
    ours, theirs = map(statistics.median, times.values())
    print(f"\nhost time a launch: {ours:.2f} us, which is {ours / theirs:.2f} of torch.matmul's {theirs:.2f} us")


def main():
    args = method.arguments(__doc__)
    only = args.only and [name for name in args.only if name != "launch"]
    outcomes = []
    if only != []:
        outcomes = method.run_all(method.selected([*(Gemm(*shape) for shape in SHAPES), MmaSync()], only), args)
    for kind in (Gemm, MmaSync):
        if group := [outcome for outcome in outcomes if type(outcome.problem) is kind]:
            method.print_table(group, "cuBLAS", ("TFLOP/s", 1e12))
    if not args.only or "launch" in args.only:
        print_host_time()
    method.finish(outcomes)


if __name__ == "__main__":
    main()
