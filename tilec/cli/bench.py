"""`tilec bench`."""

from __future__ import annotations

import argparse

from tilec.cli import naming, running
from tilec.measuring.racing import REP_MS, bench


def add_arguments(parser: argparse.ArgumentParser) -> None:
    naming.add_kernel_arguments(parser)
    running.add_inputs_argument(parser)
    parser.add_argument("--flops", type=float, help="the operations of one call (default: those of its T.gemm calls)")
    parser.add_argument("--rep", type=float, default=REP_MS, metavar="MS", help="time to spend (default: %(default)g)")


def run(args: argparse.Namespace) -> int:
    named = naming.from_arguments(args)
    print(bench(named.compile(), running.inputs_of(named, args.inputs), flops=args.flops, rep=args.rep))
    return 0
