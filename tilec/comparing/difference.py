"""`tilec.diff`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilec.comparing.changes import ABSENT, Changes
from tilec.comparing.lines import lines_of
from tilec.comparing.matching import Row, match
from tilec.comparing.page import difference_page
from tilec.comparing.sides import Live, Saved, Side, instructions_of
from tilec.errors import ArgumentError, ToolchainError
from tilec.explain.html import framed
from tilec.explain.opcodes import count_sass
from tilec.frontend import PrimFunc
from tilec.measuring.racing import race
from tilec.runtime import api
from tilec.runtime.kernel import JITKernel
from tilec.runtime.targets import parse_target

Comparable = JITKernel | PrimFunc | str | os.PathLike[str]
Inputs = Mapping[str, Any]


@dataclass(frozen=True, repr=False)
class Difference(Changes):
    """True if the two sources differ at `stage`. Print it, or leave it last in a notebook's cell."""

    def to_html(self) -> str:
        """One page with the sources side by side, which needs no other file and no network."""
        return difference_page(self)

    def _repr_html_(self) -> str:
        return framed(self.to_html(), " against ".join(self.labels))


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
