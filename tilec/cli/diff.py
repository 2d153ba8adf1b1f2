"""`tilec diff`. It exits with 0 if the sources are the same, 1 if they differ, and 2 on trouble."""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilec.cli import naming, running
from tilec.cli.loading import existing
from tilec.cli.naming import Named
from tilec.cli.output import wants_colour, write
from tilec.comparing import diff
from tilec.comparing.sides import Saved
from tilec.errors import ArgumentError
from tilec.hardware.targets import TARGETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    naming.add_kernel_arguments(parser, "FILE.py:NAME|SAVED")
    parser.add_argument(
        "--vs", nargs="+", action="extend", required=True, metavar="CHANGE",
        help="the other side: another program or a saved .cu, .ptx, .sass or .ir file, and any key=value that differs",
    )  # fmt: skip
    parser.add_argument("--stage", help="as for `tilec show` (default: cuda, or the first that both sides have)")
    parser.add_argument("--html", nargs="?", const="diff.html", metavar="FILE", help="write the two side by side")
    parser.add_argument("--time", action="store_true", help="race the two on the GPU")
    running.add_inputs_argument(parser)
    parser.add_argument("--count-moves", action="store_true", help="take a moved line for a change")
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help="for nvcc, to build a saved .cu: --flags='-I DIR'"
    )
    parser.add_argument("-U", "--context", type=int, default=3, metavar="LINES", help="around each change (default: 3)")
    parser.add_argument("-q", "--brief", action="store_true", help="print the summary without the source diff")


def run(args: argparse.Namespace) -> int:
    others = [word for word in args.vs if "=" not in word]
    if others[1:]:
        advice = "Write key=value with no spaces."
        raise ArgumentError(f"--vs takes one program or file, but has {others[0]!r} and {others[1]!r}", None, advice)
    settings = naming.parse_settings(args.settings)
    changes = naming.parse_settings(word for word in args.vs if "=" in word)
    specs = args.kernel, others[0] if others else args.kernel
    saved = [Path(spec).expanduser() if _is_saved(spec) else None for spec in specs]
    for spec in filter(_is_saved, specs):
        existing(spec)
    if (saved[1] and changes) or (all(saved) and settings):
        advice = "Name the program too: --vs FILE.py:NAME key=value."
        raise ArgumentError(f"{specs[1]} is a saved file, which no key=value can change", None, advice)
    built_for = (Saved(path).target for path in saved if path)
    target = args.target or next((name for name in built_for if name in TARGETS), None)
    left = saved[0] or naming.name_kernel(specs[0], settings, target)
    right = saved[1] or _other(specs[1], left, settings, target).with_settings(changes)
    sides = [side.compile() if isinstance(side, Named) else side for side in (left, right)]
    inputs = [
        running.inputs_of(side, args.inputs) if args.time and isinstance(side, Named) else {} for side in (left, right)
    ]
    labels = (
        shlex.join([specs[0], *args.settings * (not saved[0])]),
        shlex.join([specs[1], *args.settings * bool(saved[0]), *(word for word in args.vs if "=" in word)])
        if others
        else f"the same with {shlex.join(args.vs)}",
    )
    difference = diff(
        sides[0], sides[1], args.stage, count_moves=args.count_moves, time=args.time, inputs=(inputs[0], inputs[1]),
        labels=labels, flags=args.flags,
    )  # fmt: skip
    if args.html:
        write(args.html, difference.to_html())
    if args.html != "-":
        print(difference.to_text(None if args.brief or args.html else max(args.context, 0), wants_colour()))
    return 1 if difference else 0


def _is_saved(spec: str) -> bool:
    return not re.search(r"\.py(:[^/]*)?$", spec, re.IGNORECASE)


def _other(spec: str, left: Named | Path, settings: Mapping[str, Any], target: str | None) -> Named:
    """Another program gets the first one's options, and those of its arguments that it has too."""
    named = naming.name_kernel(spec, settings, target)
    return replace(named, lent=frozenset(named.run_time)) if isinstance(left, Named) and spec != left.spec else named
