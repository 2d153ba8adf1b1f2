"""The simulator's speed with all checks on: `python benchmarks/simulator.py`. It needs no GPU.

Times are CPU seconds, the best of `--repeats`. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from tilec import sim
from tilec.toolchain import cache
from tilec.toolchain.nvcc import build

KERNELS = Path(__file__).parents[1] / "tests" / "sim" / "data"
LEAST_RATE = 100_000  # warp instructions a second
MOST_GROWTH = 1.2  # of the time per instruction, at ten times the work


def run_wgmma(module, a, b):
    (m, k), n = a.shape, len(b)
    c = np.full((m, n), np.nan, bfloat16)
    boxes = [(a, 128), (b, 128), (c, 16)]
    maps = [sim.TensorMap(x, 9, x.shape[::-1], x.strides[:1], (64, rows), swizzle=3) for x, rows in boxes]
    blocks = m // 128 * n // 256
    return c, sim.run_ptx(module, [*maps, c, m, n, k], grid=blocks, block=384, cluster=2, shared_bytes=180480)


def run_mma_sync(module, a, b):
    (m, k), n = a.shape, len(b)
    c = np.full((m, n), np.nan, np.float32)
    return c, sim.run_ptx(module, [a, b, c, m, n, k], grid=(m // 128, n // 128), block=128, shared_bytes=49152)


@dataclass
class Gemm:
    name: str
    arch: str
    files: list[str]
    run: Callable


GEMMS = [
    Gemm("TMA and wgmma", "sm_90a", ["gemm_cluster.cu"], run_wgmma),
    Gemm("cp.async and mma.sync", "sm_80", ["prelude.cuh", "gemm_mma.cu"], run_mma_sync),
]


def cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def best_of(repeats, function):
    seconds = []
    for _ in range(repeats):
        start = cpu_seconds()
        result = function()
        seconds.append(cpu_seconds() - start)
    return min(seconds), result


def simulate(gemm, program, shape, repeats):
    """The seconds and the warp instructions of one GEMM, whose result is checked."""
    m, n, k = shape
    a, b = (np.random.default_rng(rows).integers(-3, 4, (rows, k)).astype(np.float32) for rows in (m, n))
    inputs = a.astype(bfloat16), b.astype(bfloat16)
    seconds, (c, report) = best_of(repeats, lambda: gemm.run(program, *inputs))
    np.testing.assert_array_equal(c.astype(np.float32), (a @ b.T).astype(c.dtype).astype(np.float32))
    return seconds, report.instructions


def measure(gemm, repeats):
    """Prints the three figures, and says whether all meet their targets."""
    source = "".join((KERNELS / name).read_text() for name in gemm.files)
    building, binary = best_of(repeats, lambda: build(source, gemm.arch))
    small, _ = simulate(gemm, binary.ptx, (256, 256, 256), repeats)  # from the text, so translation counts
    module = sim.parse(binary.ptx)
    once, few = simulate(gemm, module, (256, 512, 256), repeats)
    tenfold, many = simulate(gemm, module, (1280, 1024, 256), repeats)
    large, instructions = simulate(gemm, module, (1024, 1024, 1024), 1)
    figures = [
        (
            f"1024^3: {instructions:,} warp instructions in {large:.2f} s, {instructions / large:,.0f} a second",
            instructions / large >= LEAST_RATE,
        ),
        (f"256^3: {small:.2f} s to translate and run, {building:.2f} s for nvcc to build", small < building),
        (
            f"{many / few:.1f} times the work: {tenfold / once:.1f} times the time ({once:.2f} s, {tenfold:.2f} s)",
            tenfold / once <= MOST_GROWTH * many / few,
        ),
    ]
    print(f"GEMM by {gemm.name} ({gemm.arch})")
    for text, met in figures:
        print(f"  {'ok    ' if met else 'MISSED'} {text}")
    return all(met for _, met in figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    cache.disable_cache()
    verdicts = [measure(gemm, repeats) for gemm in GEMMS]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
