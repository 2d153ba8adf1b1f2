"""What `kernel.explain()` returns."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilec.errors import ArgumentError, Remark
from tilec.explain import tables
from tilec.explain.facts import NOT_IN_JSON, BufferFacts, ProgramFacts
from tilec.explain.gather import gather
from tilec.explain.html import framed
from tilec.explain.page import explanation_page
from tilec.explain.replay import Replay
from tilec.explain.speed import tables as speed_tables
from tilec.explain.speed.diagnosis import diagnose, run_time_values
from tilec.explain.speed.facts import Speed
from tilec.ir.stmt import walk
from tilec.options import Options
from tilec.toolchain.nvcc import Binary

JSON_VERSION = 1  # keys may be added within a version; none is removed or changes its meaning


@dataclass(frozen=True, repr=False)
class Explanation(ProgramFacts):
    """What the compiler made of a program, and why. Print it, or leave it last in a notebook's cell.

    `to_json()` has `speed` and `remarks` at the top. Within one `version`, keys are only ever added. Each of its
    `kernels` has:

    - `grid`, `persistent`, `threads`, and `resources`: ptxas's registers and spills, and the blocks that an SM holds;
    - `roles`: their threads and registers;
    - `rings`: each pipelined tile, and the roles that write and read it;
    - `operations`: the instruction of each GEMM, and the method of each copy;
    - `buffers`: each layout or swizzle, the line that decided it, and why;
    - `accesses`: for each access by threads, its wavefronts and the ideal, in the worst of 256 sampled pairs of a warp
      and loop iterations;
    - `shared_memory` and `tensor_memory`: where each buffer lies, and which alias;
    - `instructions`: how often each opcode stands in the PTX.
    """

    _diagnose: Callable[[], Speed] = field(compare=False, metadata=NOT_IN_JSON)

    @functools.cached_property
    def speed(self) -> Speed:
        """The estimated time, the findings and the hot loops. The first use takes a second or two."""
        return self._diagnose()

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self, everything: bool = False) -> str:
        """Only with `everything` does it list the routine decisions, and more than three findings."""
        speed, home = self.speed, self.loc.file
        shown = speed.findings if everything else speed.findings[: speed_tables.COSTLIEST]
        more = f"--all lists {len(speed.findings) - len(shown)} more." if shown != speed.findings else ""
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        parts = [f"{self.name} ({self.loc}) for {self.target}{options}"]
        parts += [speed_tables.estimate(speed, self.target).text(), speed_tables.findings(shown, more).text(home)]
        for kernel, details in zip(self.kernels, speed.kernels, strict=True):
            if len(self.kernels) > 1:
                parts.append(f"=== {kernel.entry} ({kernel.loc}) ===")
            launch, roles, *rest = tables.of_kernel(kernel, details.live_registers)
            loops = (speed_tables.hot_loop(loop, home) for loop in details.loops)
            parts += [table.text(home) for table in (launch, roles, *loops, *rest)]
        notable, routine = (self.remarks, ()) if everything else tables.notable_and_routine(self.remarks)
        decisions = tables.decisions(notable, f"{tables.tally(routine)}; --all gives the reasons." if routine else "")
        return "\n\n".join([*parts, *([decisions.text(home)] if self.remarks else [])])

    def buffer(self, name: str) -> BufferFacts:
        """The first buffer of that name. In a notebook it draws its layout."""
        buffers = [buffer for kernel in self.kernels for buffer in kernel.buffers]
        for buffer in buffers:
            if buffer.name == name:
                return buffer
        names = ", ".join(dict.fromkeys(buffer.name for buffer in buffers))
        raise ArgumentError(f"{self.name} has no buffer named {name!r}", None, f"Its buffers are {names}.")

    def to_json(self) -> str:
        """The whole explanation, as JSON."""
        return json.dumps({"version": JSON_VERSION, **_plain(self), "speed": _plain(self.speed)}, indent=2)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return explanation_page(self, self.speed)

    def _repr_html_(self) -> str:
        return framed(self.to_html(), f"{self.name} for {self.target}")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        kept = (part for part in dataclasses.fields(value) if part.metadata != NOT_IN_JSON)
        return {part.name: _plain(getattr(value, part.name)) for part in kept}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def explain(
    replay: Replay, binary: Binary | None, remarks: Sequence[Remark], asked: Options, sizes: Mapping[str, int | float]
) -> Explanation:
    """`asked` are the user's options, from which the build may have stepped back."""
    values = run_time_values(replay.program, sizes)
    defaults = dataclasses.asdict(Options())
    options = {name: value for name, value in dataclasses.asdict(replay.options).items() if value != defaults[name]}
    launches = zip(replay.kernels, replay.compiled.launches, strict=True)
    kernels = tuple(gather(watched, launch, binary) for watched, launch in launches)
    return Explanation(
        replay.program.name, replay.program.loc, replay.target.name, options, kernels, tuple(remarks),
        replay.compiled.source, binary.ptx_with_paths if binary else None,
        frozenset(stmt.loc.file for watched in replay.kernels for stmt in walk(watched.lowered.body)),
        functools.partial(diagnose, replay, binary, kernels, remarks, asked, values),
    )  # fmt: skip
