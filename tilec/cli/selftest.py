"""`tilec selftest`. Each rung has a process of its own, so that one that hangs or faults spoils no other."""

from __future__ import annotations

import argparse
import platform
import subprocess
import sys
import time

import tilec
from tilec.cli.ladder import ladder
from tilec.errors import ArgumentError, DeviceError
from tilec.runtime import driver
from tilec.runtime.targets import parse_target
from tilec.toolchain import tools

_RUNG_COMMAND = (sys.executable, "-P", "-m", "tilec.cli.ladder")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="run this target's ladder in the simulator, and not on the GPU")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each rung, its build included")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="the numbers of the rungs to run")


def run(args: argparse.Namespace) -> int:
    if args.target is None and not driver.is_available():
        raise DeviceError("there is no GPU to test", None, "Pass --target sm_100a, say, to use the simulator.")
    if not args.timeout > 0:
        raise ArgumentError(f"--timeout must be above 0, not {args.timeout:g}")
    target, where = parse_target(args.target), "simulator" if args.target else "card"
    rungs = dict(enumerate(ladder(target), 1))
    if unknown := sorted(set(args.only or ()) - rungs.keys()):
        raise ArgumentError(f"there is no rung {unknown[0]}: the ladder for {target} has 1 to {len(rungs)}")
    nvcc = tools.version(tools.find("nvcc"))
    print(f"tilec {tilec.__version__}, Python {platform.python_version()}, nvcc {nvcc}, target {target}")
    print("In the simulator" if args.target else _card(), end="\n\n")
    width = max(len(rung.name) for rung in rungs.values())
    print(f"| Rung | {'Kernel':<{width}} | Seconds | Result |\n|---|---|---|---|")
    failures = 0
    for number in args.only or rungs:
        started = time.perf_counter()
        fault = _fault([*_RUNG_COMMAND, str(number - 1), target.name, where], args.timeout)
        result = "ok" if fault is None else "FAILED: " + fault.replace("|", "\\|")
        print(
            f"| {number:>4} | {rungs[number].name:<{width}} | {time.perf_counter() - started:>7.1f} | {result} |",
            flush=True,
        )
        failures += fault is not None
    print(
        f"\n{failures} of {len(args.only or rungs)} rungs failed. The first says most." if failures else "\nAll passed."
    )
    return int(failures > 0)


def _card() -> str:
    card, (major, minor) = driver.current_device(), divmod(driver.call("cuDriverGetVersion") // 10, 100)
    return f"On {card.name} ({card.arch}, {card.multiprocessors} SMs), with a driver for CUDA {major}.{minor}"


def _fault(command: list[str], timeout: float) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
    except subprocess.TimeoutExpired:
        return f"no end after {timeout:g} s"
    if done.returncode < 0:
        return f"killed by signal {-done.returncode}"
    return (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1] if done.returncode else None
