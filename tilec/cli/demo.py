"""`tilec demo`: one GEMM through each emitter. It needs neither torch nor a GPU."""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.cli.programs import matmul
from tilec.runtime import driver, memory
from tilec.runtime.api import JITKernel, compile

_EMITTERS = {"mma.sync": "sm_80", "wgmma": "sm_90a", "tcgen05": "sm_100a"}
_M, _N, _K = 200, 248, 168  # no tile divides these


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--simulate", action="store_true", help="use the simulator even if there is a GPU")
    parser.add_argument("--source", action="store_true", help="also print the generated CUDA")


def run(args: argparse.Namespace) -> int:
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype("float16") for shape in ((_M, _K), (_K, _N)))
    expected = a.astype("float32") @ b.astype("float32")  # small integers keep every sum exact
    print(f"C = A @ B in float16, {_M} x {_N} x {_K}")
    all_right = True
    for emitter, target in _EMITTERS.items():
        started = time.perf_counter()
        kernel = compile(matmul(_M, _N, _K), target=target)
        print(f"\n{emitter} ({target}), compiled in {time.perf_counter() - started:.1f} s")
        if args.source:
            kernel.show_source()
        print("  layouts", *(f"{name}: {words}" for name, words in kernel.layouts.items()), sep="\n    ")
        print("  remarks", *kernel.remarks, sep="\n    ")
        c, where = _run(kernel, a, b, args.simulate)
        wrong = np.count_nonzero(c != expected)
        print(f"  {where}")
        print(f"  WRONG: {wrong:,} of {c.size:,} elements differ from numpy" if wrong else "  matches numpy exactly")
        all_right &= not wrong
    return 0 if all_right else 1


def _run(kernel: JITKernel, a: NDArray[Any], b: NDArray[Any], simulate: bool) -> tuple[NDArray[Any], str]:
    c = np.full((_M, _N), np.nan, "float16")
    if not simulate and driver.is_available():
        card = driver.current_device()
        if kernel.target.name in ("sm_80", card.arch):
            on_card = [memory.upload(array) for array in (a, b, c)]
            kernel(*on_card)
            return memory.download(on_card[-1]), f"ran on {card.name}"
    kernel.simulate(a, b, c)
    assert kernel.last_report is not None
    traffic = kernel.last_report.total
    return c, (
        f"simulated {kernel.last_report.instructions:,} warp instructions: no race or deadlock, "
        f"{traffic.wavefronts:,} shared-memory wavefronts for an ideal of {traffic.ideal_wavefronts:,}"
    )
