"""Which stored results may serve a search, and why the others may not."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

Key = Mapping[str, Any]
# In the order in which they rule a result out. The versions of tilec and nvcc are only a record.
_PARTS = ("function", "card", "target", "arguments", "parameters", "sizes", "space")
_SHOWN = 3


def is_same(key: Key, stored: Key) -> bool:
    """Whether a result for `key` takes the place of the stored one. A stored key need not have `annotations`."""
    return {"annotations": key.get("annotations"), **stored} == {"annotations": None, **key}


def differences(key: Key, stored: Key, is_exact: bool) -> list[str]:
    """The parts, besides the program, in which they differ.

    Where digests tell the whole program, it does not matter what the function and its arguments are called.
    """
    parts = [part for part in _PARTS if key[part] != stored.get(part)]
    is_renamed = is_exact and all(key[part] == stored.get(part) for part in ("program", "annotations"))
    return [part for part in parts if not (is_renamed and part in ("function", "arguments"))]


def why_none_fits(key: Key, stored: Sequence[Key]) -> str:
    """Names the first part that rules out all the results that are left."""
    for part in _PARTS:
        if not (left := [each for each in stored if each.get(part) == key[part]]):
            break
        stored = left
    if part == "space":
        return "its result was chosen among other candidates"
    others = list(dict.fromkeys(json.dumps(each.get(part)) for each in stored))
    held = ", ".join(others[:_SHOWN]) + (f" and {len(others) - _SHOWN} more" if others[_SHOWN:] else "")
    wanted = "there is no GPU here" if part == "card" and key[part] is None else f"this is {json.dumps(key[part])}"
    return f"its results are for the {part} {held}, and {wanted}"
