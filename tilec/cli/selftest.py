"""`tilec selftest`. Each rung or race has a process of its own, so that one that hangs or faults spoils no other."""

from __future__ import annotations

import argparse
import platform
import subprocess
import sys
import time

import tilec
from tilec.cli import speed
from tilec.cli.ladder import ladder
from tilec.errors import ArgumentError, DeviceError
from tilec.hardware.targets import Target
from tilec.measuring.timers import require_gpu
from tilec.runtime import driver
from tilec.runtime.targets import parse_target
from tilec.toolchain import tools

_RUNG_COMMAND = (sys.executable, "-P", "-m", "tilec.cli.ladder")
_RACE_COMMAND = (sys.executable, "-P", "-m", "tilec.cli.speed")
_SIZE_STEP = 256  # the largest tile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="run this target's ladder in the simulator, and not on the GPU")
    parser.add_argument("--timeout", type=float, help="seconds for each rung (60) or race (600), its builds included")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="the numbers of the rungs or races to run")
    parser.add_argument("--speed", action="store_true", help="race torch instead, with each decision on and off")
    parser.add_argument("--size", type=int, default=8192, help="of a race's GEMM and attention (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    if args.timeout is not None and not args.timeout > 0:
        raise ArgumentError(f"--timeout must be above 0, not {args.timeout:g}")
    return _race(args) if args.speed else _climb(args)


def _climb(args: argparse.Namespace) -> int:
    if args.target is None and not driver.is_available():
        raise DeviceError("there is no GPU to test", None, "Pass --target sm_100a, say, to use the simulator.")
    target, where = parse_target(args.target), "simulator" if args.target else "card"
    rungs = dict(enumerate(ladder(target), 1))
    numbers = _chosen(args.only, len(rungs), "rung", target)
    print(_versions(target))
    print("In the simulator" if args.target else _card(), end="\n\n")
    width = max(len(rung.name) for rung in rungs.values())
    print(f"| Rung | {'Kernel':<{width}} | Seconds | Result |\n|---|---|---|---|")
    failures = 0
    for number in numbers:
        started = time.perf_counter()
        fault = _fault([*_RUNG_COMMAND, str(number - 1), target.name, where], args.timeout or 60)
        result = "ok" if fault is None else f"FAILED: {fault}"
        seconds = f"{time.perf_counter() - started:>7.1f}"
        print(speed.row((f"{number:>4}", f"{rungs[number].name:<{width}}", seconds, result)), flush=True)
        failures += fault is not None
    print(f"\n{failures} of {len(numbers)} rungs failed. The first says most." if failures else "\nAll passed.")
    return int(failures > 0)


def _race(args: argparse.Namespace) -> int:
    if args.target is not None:
        raise ArgumentError(
            "--speed times the GPU at hand, and the simulator has no clock", None, "Leave out --target."
        )
    if args.size < 1 or args.size % _SIZE_STEP:
        raise ArgumentError(f"--size must be a positive multiple of {_SIZE_STEP}, not {args.size}")
    torch, target = require_gpu(), parse_target(None)
    races = speed.races(target, args.size)
    numbers = _chosen(args.only, len(races), "race", target)
    print(f"{_versions(target)}, torch {torch.__version__}\n{_card()}")
    print(f"GEMMs of {args.size} cubed; attention of {speed.HEADS} heads of {args.size} x {speed.HEAD_SIZE}\n")
    print(speed.row(speed.HEADER), "|---" * len(speed.HEADER) + "|", sep="\n", flush=True)
    failures = 0
    for number in numbers:
        if fault := _fault([*_RACE_COMMAND, str(number), target.name, str(args.size)], args.timeout or 600):
            print(speed.row((number, races[number - 1].name, "", f"FAILED: {fault}", "", "", "", "")), flush=True)
            failures += 1
    return int(failures > 0)


def _chosen(only: list[int] | None, count: int, what: str, target: Target) -> list[int]:
    if unknown := [number for number in only or () if not 1 <= number <= count]:
        raise ArgumentError(f"there is no {what} {unknown[0]}: {target} has 1 to {count}")
    return only or list(range(1, count + 1))


def _versions(target: Target) -> str:
    nvcc = tools.version(tools.find("nvcc"))
    return f"tilec {tilec.__version__}, Python {platform.python_version()}, nvcc {nvcc}, target {target}"


def _card() -> str:
    card, (major, minor) = driver.current_device(), divmod(driver.call("cuDriverGetVersion") // 10, 100)
    return f"On {card.name} ({card.arch}, {card.multiprocessors} SMs), with a driver for CUDA {major}.{minor}"


def _fault(command: list[str], timeout: float) -> str | None:
    """What the process prints passes through. The last line of its errors says what was wrong, or how far it came."""
    try:
        done = subprocess.run(command, stderr=subprocess.PIPE, timeout=timeout)
    except subprocess.TimeoutExpired as expired:
        return "; ".join([f"no end after {timeout:g} s", *_last_line(expired.stderr)])
    if done.returncode < 0:
        return f"killed by signal {-done.returncode}"
    return (_last_line(done.stderr) or [f"exit status {done.returncode}"])[0] if done.returncode else None


def _last_line(errors: bytes | None) -> list[str]:
    return (errors or b"").decode(errors="replace").strip().splitlines()[-1:]
