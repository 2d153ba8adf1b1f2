"""`tilec profile`."""

from __future__ import annotations

import argparse

from tilec.cli import naming, running
from tilec.measuring import profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    naming.add_kernel_arguments(parser)
    running.add_inputs_argument(parser)
    parser.add_argument("--simulate", action="store_true", help="use the simulator even if there is a GPU")


def run(args: argparse.Namespace) -> int:
    named = naming.from_arguments(args)
    print(profile(named.compile(), running.inputs_of(named, args.inputs), simulate=args.simulate))
    return 0
