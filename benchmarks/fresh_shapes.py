"""examples/gemm.py against cuBLAS on forty shapes that `--seed` draws, each with the winner of a 16-trial tuning.

Sides run from 100 to 8,000, uniform in their logarithms, and N and K are multiples of 8. Every fifth shape has few
tiles and a long K. The searches take turns on the card, and are stored, so a second run only races. See calls.py.
"""

import math
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import calls
from calls import normal
from tuning import gemm_is_sensible

import tilec
from examples.gemm import gemm

SHAPES, SEARCHES_AT_ONCE = 40, 4
# Sides in steps of 8, since the last wave is fullest when they nearly divide the problem's.
SPACE = {
    "block_M": range(32, 257, 8), "block_N": range(32, 257, 8), "block_K": [64, 128], "threads": [128, 256, 384],
    "stages": [3], "more_stages": [True],
}  # fmt: skip


def is_sensible(block_M, block_N, block_K, threads):
    """wgmma takes 64 rows at a time. Where block_M is no multiple of that, the compiler swaps the operands."""
    rows, columns = (block_N, block_M) if block_M % 64 else (block_M, block_N)
    is_whole = rows % (threads // 2) == 0
    return is_whole and gemm_is_sensible(rows, columns, threads) and (block_K == 64 or rows + columns <= 192)


tuned = tilec.autotune(configs=SPACE, where=is_sensible)(tilec.jit(gemm, out_idx=-1))


class Product(calls.Call):
    tolerance = 3e-3

    def __init__(self, *sizes):
        self.sizes, self.name = sizes, "x".join(map(str, sizes))

    def inputs(self):
        m, n, k = self.sizes
        return [normal(m, k), normal(n, k)]

    def contenders(self, *inputs):
        kernel = tuned(*self.sizes)
        return {",".join(str(kernel.config[name]) for name in ("block_M", "block_N", "block_K", "threads")): kernel}

    def theirs(self, a, b):
        return a @ b.T

    def reference(self, a, b):
        return a.float() @ b.float().T


def search(product):
    tuned(*product.sizes)


def drawn(rng):
    def side(low, high, unit=1):
        return unit * round(math.exp(rng.uniform(math.log(low), math.log(high))) / unit)

    for number in range(SHAPES):
        most, least_depth = (8000, 104) if number % 5 else (600, 4000)
        yield Product(side(100, most), side(104, most, 8), side(least_depth, 8000, 8))


if __name__ == "__main__":
    args = calls.arguments(__doc__)
    products = [Product(100, 104, 136)] if args.check else list(drawn(random.Random(args.seed)))
    if calls.DEVICE == "cuda":
        with ProcessPoolExecutor(SEARCHES_AT_ONCE, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(search, calls.selected(products, args.only)))
    calls.run(products, args)
