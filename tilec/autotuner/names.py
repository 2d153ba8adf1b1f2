"""The message for a misspelt name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from tilec.errors import ProgramError


def unknown_name(problem: str, name: object, known: Iterable[str], others: Iterable[str] = ()) -> ProgramError:
    """`others` are offered only if they are near."""
    listed = list(known)
    by_case = {each.lower(): each for each in (*others, *listed)}
    close = [by_case[each] for each in difflib.get_close_matches(str(name).lower(), by_case)]
    advice = f"Did you mean {' or '.join(close)}?" if close else f"There are {', '.join(listed) or 'none'}."
    return ProgramError(problem, None, advice)
