"""The message for a misspelt name."""

from __future__ import annotations

from collections.abc import Iterable

from tilec.errors import ProgramError, did_you_mean


def unknown_name(problem: str, name: object, known: Iterable[str], others: Iterable[str] = ()) -> ProgramError:
    """`others` are offered only if they are near."""
    listed = list(known)
    advice = did_you_mean(name, [*others, *listed]) or f"There are {', '.join(listed) or 'none'}."
    return ProgramError(problem, None, advice)
