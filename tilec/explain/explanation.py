"""What `kernel.explain()` returns."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilec.errors import ArgumentError, Remark
from tilec.explain import tables
from tilec.explain.facts import NOT_IN_JSON, BufferFacts, ProgramFacts
from tilec.explain.gather import gather
from tilec.explain.html import framed
from tilec.explain.page import explanation_page
from tilec.explain.replay import Replay
from tilec.ir.stmt import walk
from tilec.options import Options
from tilec.toolchain.nvcc import Binary

JSON_VERSION = 1  # keys may be added within a version; none is removed or changes its meaning


@dataclass(frozen=True, repr=False)
class Explanation(ProgramFacts):
    """What the compiler made of a program, and why. Print it, or leave it last in a notebook's cell."""

    def __repr__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        parts = [f"{self.name} ({self.loc}) for {self.target}{options}"]
        for kernel in self.kernels:
            if len(self.kernels) > 1:
                parts.append(f"=== {kernel.entry} ({kernel.loc}) ===")
            parts += [table.text(self.loc.file) for table in tables.of_kernel(kernel)]
        return "\n\n".join([*parts, *([tables.decisions(self.remarks).text(self.loc.file)] if self.remarks else [])])

    def buffer(self, name: str) -> BufferFacts:
        """The first buffer of that name. In a notebook it draws its layout."""
        buffers = [buffer for kernel in self.kernels for buffer in kernel.buffers]
        for buffer in buffers:
            if buffer.name == name:
                return buffer
        names = ", ".join(dict.fromkeys(buffer.name for buffer in buffers))
        raise ArgumentError(f"{self.name} has no buffer named {name!r}", None, f"Its buffers are {names}.")

    def to_json(self) -> str:
        return json.dumps({"version": JSON_VERSION, **_plain(self)}, indent=2)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return explanation_page(self)

    def _repr_html_(self) -> str:
        return framed(self.to_html(), f"{self.name} for {self.target}")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        kept = (part for part in dataclasses.fields(value) if part.metadata != NOT_IN_JSON)
        return {part.name: _plain(getattr(value, part.name)) for part in kept}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def explain(replay: Replay, binary: Binary | None, remarks: Sequence[Remark]) -> Explanation:
    defaults = dataclasses.asdict(Options())
    options = {name: value for name, value in dataclasses.asdict(replay.options).items() if value != defaults[name]}
    launches = zip(replay.kernels, replay.compiled.launches, strict=True)
    return Explanation(
        replay.program.name, replay.program.loc, replay.target.name, options,
        tuple(gather(watched, launch, binary) for watched, launch in launches), tuple(remarks),
        replay.compiled.source, binary.ptx_with_paths if binary else None,
        frozenset(stmt.loc.file for watched in replay.kernels for stmt in walk(watched.lowered.body)),
    )  # fmt: skip
