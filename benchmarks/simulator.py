"""The simulator's speed on the example GEMM, with all checks on. It needs no GPU.

Times are CPU seconds, the best of `--repeats`. The exit status is 1 if a target is missed.
"""

import argparse
import os
import runpy
import sys
import time
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import tilec
from tilec import sim
from tilec.toolchain import cache
from tilec.toolchain.nvcc import build

LEAST_RATE = 100_000  # warp instructions a second
MOST_GROWTH = 1.2  # of the time per instruction, at ten times the work

gemm = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gemm.py"))["gemm"]


def cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def best_of(repeats, function):
    seconds = []
    for _ in range(repeats):
        start = cpu_seconds()
        function()
        seconds.append(cpu_seconds() - start)
    return min(seconds)


def simulate(target, m, n, k, repeats):
    """The kernel, the seconds of one run and its warp instructions. The result is checked."""
    kernel = tilec.compile(gemm(m, n, k), target=target)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, k)).astype(np.float32) for rows in (m, n))
    c = np.full((m, n), np.nan, bfloat16)
    args = a.astype(bfloat16), b.astype(bfloat16), c
    kernel.get_ptx()  # builds it now, outside the timing
    seconds = best_of(repeats, lambda: kernel.simulate(*args, progress=False))
    np.testing.assert_array_equal(c.astype(np.float32), (a @ b.T).astype(bfloat16).astype(np.float32))
    return kernel, seconds, kernel.last_report.instructions


def measure(target, repeats):
    """Prints the three figures, and says whether all meet their targets."""
    kernel, small, _ = simulate(target, 256, 256, 256, repeats)
    small += best_of(repeats, lambda: sim.parse(kernel.get_ptx()))
    building = best_of(repeats, lambda: build(kernel.get_kernel_source(), target))
    _, once, few = simulate(target, 256, 256, 512, repeats)
    _, tenfold, many = simulate(target, 1280, 512, 512, repeats)
    figures = [
        (
            f"{many / tenfold:,.0f} warp instructions a second ({many:,} in {tenfold:.2f} s)",
            many / tenfold >= LEAST_RATE,
        ),
        (f"256^3: {small:.2f} s to translate and run, {building:.2f} s for nvcc to build", small < building),
        (
            f"{many / few:.1f} times the instructions: {tenfold / once:.1f} times the time",
            tenfold / once <= MOST_GROWTH * many / few,
        ),
    ]
    print(target)
    for text, met in figures:
        print(f"  {'ok    ' if met else 'MISSED'} {text}")
    return all(met for _, met in figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--targets", nargs="+", default=["sm_80", "sm_90a"])
    options = parser.parse_args()
    cache.disable_cache()
    verdicts = [measure(target, options.repeats) for target in options.targets]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
