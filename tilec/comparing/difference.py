"""`tilec.diff`."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilec.comparing.lines import lines_of
from tilec.comparing.matching import Row, match
from tilec.comparing.sides import Live, Saved, Side, instructions_of
from tilec.errors import ArgumentError, ToolchainError
from tilec.explain.opcodes import NOTABLE, count_sass
from tilec.explain.tables import Table
from tilec.frontend import PrimFunc
from tilec.measuring.racing import Timing, race
from tilec.runtime import api
from tilec.runtime.kernel import JITKernel
from tilec.runtime.targets import parse_target

Comparable = JITKernel | PrimFunc | str | os.PathLike[str]
Inputs = Mapping[str, Any]
ABSENT = "-"
_COLOURS = {"-": 31, "+": 32, "<": 35, ">": 36, "@": 34}
_MOST_PLAIN = 6  # opcodes of plain arithmetic that are listed


@dataclass(frozen=True, repr=False)
class Difference:
    """True if the two sources differ at `stage`. Print it, or leave it last in a notebook's cell."""

    labels: tuple[str, str]
    stage: str
    facts: Mapping[str, tuple[str, str]]  # those that differ, in the terms of `explain`
    instructions: Mapping[str, tuple[int, int]]  # the counts that differ, with their "total"
    removed: int
    added: int
    moved: int
    timings: tuple[Timing, Timing] | None
    notes: tuple[str, ...]  # what could not be compared, and why
    _rows: Sequence[Row]

    def __bool__(self) -> bool:
        return bool(self.removed or self.added)

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self, context: int | None = 3, colour: bool = False) -> str:
        """The summary, then a unified diff with `context` lines around each change; None leaves the diff out."""
        parts = [f"a: {self.labels[0]}\nb: {self.labels[1]}", *(table.text() for table in self._tables()), *self.notes]
        lines = [self._verdict()]
        if self and context is not None:
            lines += [f"--- {self.labels[0]}", f"+++ {self.labels[1]}", *_unified(self._rows, context, colour)]
        return "\n\n".join([*parts, "\n".join(lines)])

    def to_html(self) -> str:
        """One page with the sources side by side, which needs no other file and no network."""
        from tilec.comparing.page import difference_page

        return difference_page(self)

    def _repr_html_(self) -> str:
        from tilec.explain.html import framed

        return framed(self.to_html(), " against ".join(self.labels))

    def _verdict(self) -> str:
        moved = f"{self.moved:,} line{'s' * (self.moved != 1)} moved"
        if not self:
            return f"The same at the stage {self.stage}" + f", but for {moved}" * bool(self.moved) + "."
        counts = f"{self.removed:,} line{'s' * (self.removed != 1)} removed, {self.added:,} added"
        return f"At the stage {self.stage}: {counts}" + f"; {moved} (from < to >)" * bool(self.moved) + "."

    def _tables(self) -> list[Table]:
        facts = Table("What differs", ("", "a", "b"), [(name, *values) for name, values in self.facts.items()])
        names = sorted(
            self.instructions, key=lambda name: -abs(self.instructions[name][0] - self.instructions[name][1])
        )
        plain = [name for name in names if not NOTABLE.match(name) and name != "total"]
        listed = [*sorted(filter(NOTABLE.match, names)), *plain[: _MOST_PLAIN * (1 + 2 * (self.stage == "sass"))]]
        counts = [(name, *self.instructions[name]) for name in [*listed, "total"] if name in self.instructions]
        rows = [(name, f"{a:,}", f"{b:,}", f"{b - a:+,}") for name, a, b in counts]
        rest = len(names) - len(rows)
        title = f"Instructions in the {'SASS' if self.stage == 'sass' else 'PTX'}"
        tables = [
            facts,
            Table(title, ("", "a", "b", "change"), rows, f"{rest} more differ by less." * bool(rest), (1, 2, 3)),
        ]
        if self.timings:
            a, b = self.timings
            noise = a.noise + b.noise
            verdict = f"b takes {b.seconds / a.seconds:.3f} times as long as a"
            verdict += ", which is within the noise." if abs(b.seconds / a.seconds - 1) <= noise else "."
            times = [(name, value, b._figures().get(name, ABSENT)) for name, value in a._figures().items()]
            tables.append(Table(f"Time on {a.device}", ("", "a", "b"), times, verdict, (1, 2)))
        return [table for table in tables if table.rows]


def near_changes(rows: Sequence[Row], context: int) -> list[bool]:
    changed = [at for at, row in enumerate(rows) if not row.is_common]
    near = {at + distance for at in changed for distance in range(-min(context, at), min(context, len(rows)) + 1)}
    return [at in near for at in range(len(rows))]


def _unified(rows: Sequence[Row], context: int, colour: bool) -> Iterator[str]:
    def painted(sign: str, text: str) -> str:
        return f"\x1b[{_COLOURS[sign]}m{sign}{text}\x1b[0m" if colour and sign in _COLOURS else sign + text

    for is_shown, group in itertools.groupby(zip(near_changes(rows, context), rows, strict=True), lambda pair: pair[0]):
        if not is_shown:
            continue
        hunk = [row for _, row in group]
        sides = [row.left for row in hunk if row.left], [row.right for row in hunk if row.right]
        old, new = (f"{side[0].number if side else 0},{len(side)}" for side in sides)
        heading = next(line.heading for row in hunk if not row.is_common and (line := row.right or row.left))
        yield painted("@", f"@ -{old} +{new} @@ {heading}".rstrip())
        for row in hunk:
            if row.right:
                yield painted(" " if row.left else ">" if row.is_moved else "+", row.right.text)
            elif row.left:
                yield painted("<" if row.is_moved else "-", row.left.text)


def diff(
    a: Comparable,
    b: Comparable,
    stage: str | None = None,
    *,
    count_moves: bool = False,
    time: bool = False,
    inputs: Inputs | tuple[Inputs, Inputs] | None = None,
    labels: tuple[str, str] | None = None,
    flags: Sequence[str] = (),
) -> Difference:
    """Compares two kernels. Either may be a `T.prim_func`, or the path of a saved .cu, .ptx, .sass or .ir file.

    Args:
        stage: As for `kernel.get_stage`. By default "cuda", or the first stage that both sides have.
        count_moves: Takes a moved line for a change. Moving a barrier does change what a kernel does.
        time: Races the two on the GPU. `inputs` are as for `tilec.bench`, for both sides or as a pair.
        flags: For nvcc, to build a saved .cu file with.
    """
    left, right = _side(a, flags), _side(b, flags)
    saved = [side for side in (left, right) if isinstance(side, Saved)]
    if time and saved:
        advice = "Race two programs, or two sets of options."
        raise ArgumentError(
            f"{saved[0].label} cannot be timed: a saved file does not say how to launch it", None, advice
        )
    for side in saved:
        side.target = side.target or left.target or right.target or parse_target(None).name
    stage = stage or min((side.stages or ("ir",) for side in saved), key=len, default=("cuda",))[0]
    rows = match(lines_of(left.text(stage), stage), lines_of(right.text(stage), stage))
    rows = [Row(row.left, row.right) for row in rows] if count_moves else rows
    removed, added = (sum(row.is_change and bool(row.right) == is_new for row in rows) for is_new in (False, True))
    notes: list[str] = []
    facts, counts = _summary(left, right, stage, notes) if removed or added or not saved else ({}, {})
    timings = None
    if time and isinstance(left, Live) and isinstance(right, Live):
        first, second = race([left.kernel, right.kernel], inputs if isinstance(inputs, tuple) else [inputs or {}] * 2)
        timings = first, second
    moved = sum(row.is_moved and bool(row.right) for row in rows)
    names = labels or (left.label, right.label)
    return Difference(names, stage, facts, counts, removed, added, moved, timings, tuple(notes), rows)


def _side(given: Comparable, flags: Sequence[str]) -> Side:
    if isinstance(given, str | os.PathLike):
        return Saved(Path(given), flags)
    if isinstance(given, JITKernel | PrimFunc):
        return Live(given if isinstance(given, JITKernel) else api.compile(given))
    advice = ["Pass what its `compile(...)` returns." if hasattr(given, "compile") else "Pass what it returns."]
    raise ArgumentError(f"diff takes kernels, programs and paths, not {given!r}", None, *advice * callable(given))


def _summary(
    left: Side, right: Side, stage: str, notes: list[str]
) -> tuple[dict[str, tuple[str, str]], dict[str, tuple[int, int]]]:
    """The source can be compared even where nvcc is missing, or refuses a saved file."""
    a, b, counts = left.facts(notes), right.facts(notes), {}
    both_live = isinstance(left, Live) and isinstance(right, Live)
    names = _merged(list(a), list(b)) if both_live else [name for name in a if name in b]
    facts = {name: (a.get(name, ABSENT), b.get(name, ABSENT)) for name in names if a.get(name) != b.get(name)}
    try:
        x, y = (count_sass(side.text(stage)) if stage == "sass" else instructions_of(side) for side in (left, right))
        counts = {name: (x[name], y[name]) for name in Counter(x | y) if x[name] != y[name]}
        counts |= {"total": (x.total(), y.total())} if counts else {}
    except (ToolchainError, ArgumentError) as error:
        notes.append("Nor were instructions." if notes else f"Instructions were not counted, since {error}")
    return facts, counts


def _merged(first: list[str], second: list[str]) -> list[str]:
    """Both lists' names. One that only the second has follows its predecessor there."""
    names, at = list(first), 0
    for name in second:
        if name not in names:
            names.insert(at, name)
        at = names.index(name) + 1
    return names
