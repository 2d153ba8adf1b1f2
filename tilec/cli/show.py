"""`tilec show`."""

from __future__ import annotations

import argparse

from tilec.cli import naming
from tilec.cli.output import write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    naming.add_kernel_arguments(parser)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--stage", default="cuda", help="ir, plan, scheduled, cuda (default), ptx, sass, or a pass")
    what.add_argument("--passes", action="store_true", help="list the passes, after each of which the IR can be shown")
    parser.add_argument("-o", "--output", default="-", metavar="FILE", help="write it to this file")


def run(args: argparse.Namespace) -> int:
    named = naming.from_arguments(args)
    if args.passes:
        text = "\n".join(named.compile().passes)
    elif args.stage == "ir":  # also of a program that does not compile
        text = named.program().script()
    else:
        text = named.compile().get_stage(args.stage)
    write(args.output, text)
    return 0
