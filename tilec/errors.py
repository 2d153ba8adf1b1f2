"""Errors, warnings and remarks, each tied to a line of the user's program."""

from __future__ import annotations

import difflib
import linecache
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

__all__ = [
    "ArgumentError",
    "DeviceError",
    "PerformanceError",
    "PerformanceWarning",
    "ProgramError",
    "Remark",
    "ResourceError",
    "SimulationError",
    "TilecError",
    "TilecWarning",
    "ToolchainError",
]

held_lines: dict[str, list[str]] = {}
"""By file, the text that its programs were last traced from. The file itself may have changed since."""
_LOOK_UP = "\n"  # no line's text


def lines_of(file: str) -> list[str]:
    return held_lines.get(file) or linecache.getlines(file)


@dataclass(frozen=True, slots=True)
class Loc:
    """A source line, with its text. Inside a macro or a helper, `caller` is the line that called it."""

    file: str
    line: int
    caller: Loc | None = None
    text: str = field(default=_LOOK_UP, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.text == _LOOK_UP:
            lines = lines_of(self.file)
            object.__setattr__(self, "text", lines[self.line - 1].strip() if 0 < self.line <= len(lines) else "")

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def excerpt(self) -> str:
        """This line and the calls that led to it, one to a row."""
        here = f"  {self}  {self.text}".rstrip()
        return here if self.caller is None else f"{here}\n  called from {self.caller.excerpt().lstrip()}"


NOWHERE = Loc("<tilec>", 0)


class TilecError(Exception):
    """Base of every error that tilec raises: the cause, the user's line, then details and a way out."""

    def __init__(self, message: str, loc: Loc | None = None, *notes: str) -> None:
        notes = tuple(note for note in notes if note)
        super().__init__(message, loc, *notes)
        self.message = message
        self.loc = loc
        self.notes = notes

    def __str__(self) -> str:
        where = [self.loc.excerpt()] if self.loc not in (None, NOWHERE) and self.loc else []
        return "\n".join([self.message, *where, *(f"  {note}" for note in self.notes)])


def did_you_mean(word: object, known: Iterable[str], spell: Callable[[str], str] = str, most: int = 3) -> str:
    """The note for a misspelt name, or "" if no known name is near it.

    >>> did_you_mean("m", ["M", "N"]), did_you_mean("stage", ["stages", "threads"], repr), did_you_mean("x", ["y"])
    ('Did you mean M?', "Did you mean 'stages'?", '')
    """
    names = list(dict.fromkeys(known))
    typed = str(word).lower()
    by_case = {name.lower(): name for name in names}
    near = [name for name in names if name.lower() == typed]
    near = near or [by_case[name] for name in difflib.get_close_matches(typed, by_case, most)]
    return f"Did you mean {' or '.join(map(spell, near))}?" if near else ""


class ProgramError(TilecError):
    """The tile program, or an option given with it, is not legal."""


class ResourceError(TilecError):
    """The program needs more of something than the target has."""


class ArgumentError(TilecError):
    """A kernel was called with arguments that do not fit its parameters."""


class ToolchainError(TilecError):
    """nvcc or a program that it needs is missing or failed."""


class DeviceError(TilecError):
    """The CUDA driver is missing or refused a call."""


class SimulationError(TilecError):
    """The simulator or the interpreter found a fault while running a kernel."""


class PerformanceError(TilecError):
    """A kernel compiled with `strict=True` took a slow path."""


class TilecWarning(UserWarning):
    """The program is legal, but probably does not do what its author meant."""


class PerformanceWarning(TilecWarning):
    """The kernel is right, but took a slow path."""


Verdict = Literal["applied", "declined", "slow", "suspect"]


@dataclass(frozen=True, slots=True)
class Remark:
    """One decision of the compiler. "slow" and "suspect" remarks are also issued as warnings."""

    verdict: Verdict
    topic: str
    loc: Loc
    message: str

    def __str__(self) -> str:
        return f"{self.loc}: {self.topic} [{self.verdict}]: {self.message}"


class Remarks:
    """Collects remarks in order, each once."""

    def __init__(self, remarks: Sequence[Remark] = ()) -> None:
        self._remarks = dict.fromkeys(remarks)

    def __iter__(self) -> Iterator[Remark]:
        return iter(self._remarks)

    def retract(self, verdict: Verdict, topic: str, loc: Loc) -> None:
        """Takes back what a later decision has made untrue."""
        self._remarks = {r: None for r in self._remarks if (r.verdict, r.topic, r.loc) != (verdict, topic, loc)}

    def applied(self, topic: str, loc: Loc, message: str) -> None:
        self._remarks[Remark("applied", topic, loc, message)] = None

    def declined(self, topic: str, loc: Loc, message: str) -> None:
        self._remarks[Remark("declined", topic, loc, message)] = None

    def slow(self, topic: str, loc: Loc, message: str) -> None:
        self._remarks[Remark("slow", topic, loc, message)] = None

    def suspect(self, topic: str, loc: Loc, message: str) -> None:
        self._remarks[Remark("suspect", topic, loc, message)] = None
