"""`tilec check`."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

from tilec.cli import naming, running
from tilec.cli.loading import user_errors
from tilec.measuring import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    naming.add_kernel_arguments(parser)
    parser.add_argument("--ref", metavar="FILE.py:FN", help="a numpy or torch function (default: the interpreter)")
    running.add_inputs_argument(parser)
    parser.add_argument("--rtol", type=float, help="default: four roundings of the narrowest type computed in")
    parser.add_argument("--atol", type=float, help="default: rtol times the expected tensor's root mean square")
    parser.add_argument("--seed", type=_seed, default=0, help="of the inputs, and of a random order")
    parser.add_argument(
        "--order", choices=("late", "early", "random"), default="late", help="when asynchronous work completes"
    )


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 0 up")
    return int(text)


def run(args: argparse.Namespace) -> int:
    named = naming.from_arguments(args)
    ref = None if args.ref is None else _guarded(args.ref)
    inputs = running.inputs_of(named, args.inputs)
    result = check(named.compile(), ref, inputs, rtol=args.rtol, atol=args.atol, seed=args.seed, order=args.order)
    print(result)
    return 0 if result else 1


def _guarded(spec: str) -> Callable[..., Any]:
    function = running.load_function(spec)

    @functools.wraps(function, updated=())
    def call(*args: Any) -> Any:
        with user_errors(f"calling {spec}"):
            return function(*args)

    return call
