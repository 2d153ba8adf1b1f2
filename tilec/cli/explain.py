"""`tilec explain`."""

from __future__ import annotations

import argparse

from tilec.cli import naming
from tilec.cli.output import write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    naming.add_kernel_arguments(parser)
    parser.add_argument("--all", action="store_true", help="list every finding, and the routine decisions too")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument(
        "--html", nargs="?", const="", metavar="FILE", help="write one self-contained page (default: KERNEL.html)"
    )


def run(args: argparse.Namespace) -> int:
    named = naming.from_arguments(args)
    explanation = named.compile().explain(**named.inputs())
    if args.html is not None:
        write(
            args.html or f"{explanation.kernels[0].entry if explanation.kernels else 'explain'}.html",
            explanation.to_html(),
        )
    if args.json or args.html is None:
        print(explanation.to_json() if args.json else explanation.to_text(args.all))
    return 0
