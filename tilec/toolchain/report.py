"""What `ptxas -v` says about each kernel."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Usage:
    registers: int  # for each thread, at launch
    stack_bytes: int
    spill_bytes: int  # stored
    losses: tuple[str, ...]  # ptxas's own words, such as why it serialised wgmma


def parse_report(log: str) -> dict[str, Usage]:
    """The usage of each entry function, by name."""
    losses = re.findall(r"Potential Performance Loss: *(.*?)\.?\s*$", log, re.MULTILINE)
    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    entries = parts[::2]
    usages = {}
    for entry, text in zip(entries, parts[1::2], strict=True):
        # A loss names its function, or nothing; it may be printed before that function's section.
        others = [f"'{other}'" for other in entries if other != entry]
        own = (loss for loss in losses if not any(other in loss for other in others))
        usages[entry] = Usage(
            registers=_total(r"Used (\d+) registers", text),
            stack_bytes=_total(r"(\d+) bytes stack frame", text),
            spill_bytes=_total(r"(\d+) bytes spill stores", text),
            losses=tuple(dict.fromkeys(re.sub(r" in (the )?function '.*", "", loss) for loss in own)),
        )
    return usages


def _total(pattern: str, text: str) -> int:
    return sum(map(int, re.findall(pattern, text)))
