"""`tilec cache`."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import os
import re
from pathlib import Path

from tilec.explain.tables import Table
from tilec.toolchain import cache

_LISTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.add_argument("--all", action="store_true", help=f"list every build, not only the latest {_LISTED}")
    parser.add_argument("--tuning", action="store_true", help="clear the tuning results too, which took GPU time")


def run(args: argparse.Namespace) -> int:
    builds, tunings = _by_age(cache.entries()), _by_age(tuning_results())
    if args.action == "clear":
        doomed = builds | (tunings if args.tuning else {})
        for path in doomed:
            path.unlink(missing_ok=True)
        print(f"removed {_amount(builds, 'build')} from {cache.directory()}")
        if tunings:
            print(
                f"{'removed' if args.tuning else 'kept'} {_amount(tunings, 'tuning result')}"
                + ("; --tuning removes them" if not args.tuning else "")
            )
        return 0
    print(f"{cache.directory()}: {summary()}")
    shown = list(builds)[: None if args.all else _LISTED]
    rows = [(_when(builds[path]), _size(builds[path].st_size), *_contents(path)) for path in shown]
    note = f"{len(builds) - len(shown):,} older ones are listed by --all." if len(shown) < len(builds) else ""
    tuned = [(_when(status), _size(status.st_size), path.name) for path, status in tunings.items()]
    for table in (
        Table("Builds", ("used", "size", "target", "kernels"), rows, note, (1,)),
        Table("Tuning results", ("saved", "size", "file"), tuned, numeric=(1,)),
    ):
        if table.rows:
            print(f"\n{table.text()}")
    return 0


def tuning_results() -> list[Path]:
    return list(cache.directory().glob("tuning/*.json"))


def summary() -> str:
    return f"{_amount(_by_age(cache.entries()), 'build')} and {_amount(_by_age(tuning_results()), 'tuning result')}"


def _by_age(paths: list[Path]) -> dict[Path, os.stat_result]:
    found = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # another process may clear it meanwhile
            found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda entry: -entry[1].st_mtime))


def _amount(files: dict[Path, os.stat_result], noun: str) -> str:
    size = f" ({_size(sum(status.st_size for status in files.values()))})" if files else ""
    return f"{len(files):,} {noun}{'s' if len(files) != 1 else ''}{size}"


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:.0f} kB"


def _when(status: os.stat_result) -> str:
    return f"{datetime.datetime.fromtimestamp(status.st_mtime):%Y-%m-%d %H:%M}"


def _contents(path: Path) -> tuple[str, str]:
    if (payload := cache.load(path.name)) is None:
        return "", "damaged, unfinished or of another version"
    targets, entries = (re.findall(rb"\.%b (\w+)" % word, payload) for word in (b"target", b"entry"))
    return b"".join(targets[:1]).decode(), b", ".join(entries).decode()
