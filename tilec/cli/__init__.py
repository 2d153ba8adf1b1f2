"""The `tilec` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

import tilec
from tilec.errors import did_you_mean

__all__ = ["main"]

# Each is the module of its name in this package, with `add_arguments(parser)` and `run(args) -> exit status`.
COMMANDS = {
    "check": "simulate a kernel on random inputs, against the interpreter or a reference",
    "show": "print a kernel's IR, CUDA, PTX or SASS",
    "explain": "say what the compiler made of a kernel, and why",
    "diff": "compare two kernels, or a kernel with a saved file",
    "bench": "time a kernel on the GPU",
    "profile": "show how long each role waits, by Python line",
    "doctor": "report on the driver, the cards, nvcc and the cache",
    "cache": "list or clear the cached builds",
    "tune": "find the fastest values for a kernel's parameters",
    "selftest": "run a ladder of small kernels on the GPU at hand, for a bug report; or race torch",
    "demo": "compile a GEMM with each emitter, run it, and check it against numpy",
}
TROUBLE = 2  # as for diff(1) and grep(1), 1 is an answer: they differ, or the check failed


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = _choose_command(words[:1])
    command = importlib.import_module(f"tilec.cli.{name}")
    parser = argparse.ArgumentParser(f"tilec {name}", description=f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}.")
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(words[1:])
    formatter, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        status: int = command.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (tilec.TilecError, OSError, MemoryError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return TROUBLE
    except KeyboardInterrupt:
        return 130
    finally:
        warnings.formatwarning = formatter


def _choose_command(first: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(
        "tilec",
        description="A tile-level GEMM and attention kernel compiler.",
        epilog="commands:\n" + "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"tilec {tilec.__version__}")
    parser.add_argument("command", nargs="?", help="`tilec COMMAND --help` lists its arguments")
    name: str | None = parser.parse_args(first).command
    if name is None:
        parser.exit(TROUBLE, parser.format_help())
    if name not in COMMANDS:
        advice = did_you_mean(name, COMMANDS) or f"The commands are {', '.join(COMMANDS)}."
        parser.error(f"there is no command {name!r}. {advice}")
    return name


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: str | None = None
) -> str:
    return f"{os.path.basename(filename)}:{lineno}: {category.__name__}: {message}\n"
