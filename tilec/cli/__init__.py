"""The `tilec` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import tilec

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilec", description="A tile-level GEMM and attention kernel compiler.")
    parser.add_argument("--version", action="version", version=f"tilec {tilec.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="compile a GEMM with each emitter, run it, and check it against numpy")
    demo.add_argument("--simulate", action="store_true", help="use the simulator even if there is a GPU")
    demo.add_argument("--source", action="store_true", help="also print the generated CUDA")
    args = parser.parse_args(argv)
    from tilec.cli.demo import run_demo

    try:
        return 0 if run_demo(args.simulate, args.source) else 1
    except tilec.TilecError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
