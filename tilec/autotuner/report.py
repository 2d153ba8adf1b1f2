"""What a search found."""

from __future__ import annotations

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from tilec.autotuner.estimates import Estimate
from tilec.autotuner.space import Config, flattened, spelled

Item = TypeVar("Item")
Status = Literal["timed", "estimated", "failed", "unfit", "duplicate"]
_COUNTED: dict[Status, str] = {
    "timed": "timed", "estimated": "only estimated", "failed": "failed", "unfit": "too large for the target",
    "duplicate": "the same as another",
}  # fmt: skip
_log = logging.getLogger("tilec")
_ROWS = 16
_REASONS = 10


@dataclass(frozen=True)
class Candidate:
    """One config of a search, with its time, its estimate, or the reason that it failed."""

    config: Config
    status: Status
    ms: float | None = None
    estimate: Estimate | None = None
    reason: str | None = None
    """Why it failed, or does not fit."""
    is_finalist: bool = False


@dataclass(frozen=True)
class Tuning:
    """The report of a search. `print` shows it as a table."""

    name: str
    candidates: Sequence[Candidate]
    """The best first. A stored result has only those that had a trial."""
    origin: Literal["timed", "stored", "estimate"]
    target: str
    card: str | None
    sizes: Mapping[str, int]
    seconds: float = 0.0
    ref_latency: float | None = None
    path: Path | None = None
    """The file that holds it."""
    note: str | None = None

    @property
    def config(self) -> Config:
        """The winner's parameters."""
        return dict(self.candidates[0].config)

    @property
    def latency(self) -> float | None:
        """Milliseconds, or None for an estimate."""
        return self.candidates[0].ms

    @property
    def is_estimate(self) -> bool:
        """Whether the cost model chose the winner, with nothing timed."""
        return self.origin == "estimate"

    def __repr__(self) -> str:
        return self.table()

    def table(self, rows: int | None = _ROWS) -> str:
        """The best `rows` candidates, as text."""
        how = {
            "timed": f"timed on {self.card} in {self.seconds:.1f} s",
            "stored": f"stored for {self.card}",
            "estimate": f"ESTIMATE for {self.target}, nothing was timed",
        }[self.origin]
        counts = Counter(each.status for each in self.candidates)
        lines = [
            f"{' '.join([self.name, in_words(self.sizes)]).strip()}: {how}" + (f": {self.note}" if self.note else "")
        ]
        lines.append(", ".join(f"{counts[status]} {words}" for status, words in _COUNTED.items() if counts[status]))
        shown = [each for each in self.candidates if each.status == ("estimated" if self.is_estimate else "timed")]
        lines += _columns(shown[:rows], self.is_estimate)
        lines += reasons(each for each in self.candidates if each.status == "failed")
        if self.ref_latency is not None:
            lines.append(f"The reference takes {self.ref_latency * 1e3:.1f} us.")
        return "\n".join([*lines, *([f"Results: {self.path}"] if self.path else [])])

    def as_json(self) -> dict[str, Any]:
        """The whole report, as a dict for JSON."""
        candidates = [
            {"config": spelled(each.config), "status": each.status, "ms": each.ms, "reason": each.reason}
            | {"estimated_ms": each.estimate and each.estimate.ms, "bound": each.estimate and each.estimate.bound}
            for each in self.candidates
        ]
        names = ("name", "origin", "target", "card", "sizes", "seconds", "ref_latency", "note")
        return {"version": 1} | {name: spelled(getattr(self, name)) for name in names} | {"candidates": candidates}


def in_words(config: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={spelled(value)}" for name, value in flattened(config).items())


def reasons(candidates: Iterable[Candidate]) -> list[str]:
    """A line for each reason, with one config that has it."""
    groups: dict[str | None, list[Candidate]] = {}
    for each in candidates:
        groups.setdefault(each.reason, []).append(each)
    lines = [
        in_words(first.config) + (f" and {len(rest)} more" if rest else "") + f": {reason}"
        for reason, (first, *rest) in groups.items()
    ]
    return lines[:_REASONS] + ([f"... and {len(lines) - _REASONS} more reasons"] if len(lines) > _REASONS else [])


def _columns(candidates: Sequence[Candidate], is_estimate: bool) -> list[str]:
    rows = []
    for each in candidates:
        row = {name: str(spelled(value)) for name, value in flattened(each.config).items()}
        if not is_estimate and each.ms is not None:
            row["time, us"] = f"{each.ms * 1e3:.2f}" + ("*" if each.is_finalist else " ")
        if each.estimate:
            row |= {"estimate, us": f"{each.estimate.ms * 1e3:.1f}", "bound by": each.estimate.bound}
        rows.append(row)
    names = list(dict.fromkeys(name for row in rows for name in row))
    names.sort(key=("time, us", "estimate, us", "bound by").__contains__)
    cells = [names, *([row.get(name, "") for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.rjust, line, widths)).rstrip() for line in cells]


class Progress:
    """On stderr. By default it shows in a terminal and in a notebook; elsewhere what matters goes to the log."""

    def __init__(self, name: str, wanted: bool | Literal["bar"] | None) -> None:
        is_watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._name, self._wanted = name, wanted
        self._is_shown = wanted if isinstance(wanted, bool) else is_watched

    def over(self, doing: str, items: Iterable[Item], total: int) -> Iterator[Item]:
        if not self._is_shown:
            yield from items
            return
        from tqdm import tqdm

        with tqdm(items, f"{self._name}: {doing}", total, leave=False, file=sys.stderr) as bar:
            yield from bar

    def finish(self, tuning: Tuning) -> None:
        if self._wanted == "bar":
            return
        if self._is_shown:
            print(tuning, file=sys.stderr)
            return
        for line in reasons(each for each in tuning.candidates if each.status == "failed"):
            _log.warning("tilec: autotune drops %s", line)
        if tuning.is_estimate:
            _log.warning("tilec: %s: %s; the cost model picks %s", tuning.name, tuning.note, in_words(tuning.config))
