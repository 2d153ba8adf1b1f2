"""examples/specialised_gemm.py against the same schedule as the compiler makes it from examples/gemm.py.

The compiler's side has no persistence, clusters or stores by warps. The aim is a ratio of 0.97 or more.
See method.py for the method.
"""

import functools

import method

import tilec
from examples.gemm import gemm
from examples.specialised_gemm import specialised_gemm

SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (4096, 14336, 4096), (3000, 5000, 2504)]
BLOCK = (128, 256, 64, 4, 256)  # block_M, block_N, block_K, stages, threads
SAME_SCHEDULE = {"tilec.persistent": False, "tilec.multicast": False, "tilec.warp_stores": False}


@functools.cache
def scheduled_by_compiler(size):
    return tilec.compile(gemm(*size, *BLOCK), pass_configs=SAME_SCHEDULE)


class ByHand(method.Problem):
    tolerance = 3e-3  # rounding the output to bfloat16 accounts for 1.7e-3
    blocks = (BLOCK,)

    def __init__(self, m, n, k):
        self.size, self.name, self.work = (m, n, k), f"{m}x{n}x{k}", 2 * m * n * k
        self.shapes = [(m, k), (n, k), (m, n)]

    def program(self, block):
        return specialised_gemm(*self.size, *block)

    def reference(self, a, b):
        return a.float() @ b.float().T

    def rival(self, a, b, c):
        scheduled_by_compiler(self.size)(a, b, c)


def main():
    args = method.arguments(__doc__)
    outcomes = method.run_all(method.selected([ByHand(*shape) for shape in SHAPES], args.only), args)
    method.print_table(outcomes, "plain", ("TFLOP/s", 1e12))
    method.finish(outcomes)


if __name__ == "__main__":
    main()
