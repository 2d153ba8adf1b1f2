"""What differs between two kernels, and that as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilec.comparing.matching import Row
from tilec.explain.opcodes import NOTABLE
from tilec.explain.tables import Table
from tilec.measuring.racing import Timing

ABSENT = "-"
_COLOURS = {"-": 31, "+": 32, "<": 35, ">": 36, "@": 34}
_MOST_PLAIN = 6  # opcodes of plain arithmetic that are listed


@dataclass(frozen=True, repr=False)
class Changes:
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

    def _verdict(self) -> str:
        moved = f"{self.moved:,} line{'s' if self.moved != 1 else ''} moved"
        if not self:
            return f"The same at the stage {self.stage}" + (f", but for {moved}" if self.moved else "") + "."
        counts = f"{self.removed:,} line{'s' if self.removed != 1 else ''} removed, {self.added:,} added"
        return f"At the stage {self.stage}: {counts}" + (f"; {moved} (from < to >)" if self.moved else "") + "."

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
            Table(title, ("", "a", "b", "change"), rows, f"{rest} more differ by less." if rest else "", (1, 2, 3)),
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
