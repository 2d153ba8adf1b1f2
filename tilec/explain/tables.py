"""An explanation as tables, which the terminal and the page both show."""

from __future__ import annotations

import itertools
import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilec.errors import Loc, Remark
from tilec.explain.facts import KernelFacts, SharedAccess, Span
from tilec.explain.opcodes import NOTABLE
from tilec.explain.terms import with_term

Cell = str | Loc
VERDICTS = {"slow": "slow", "suspect": "suspect", "applied": "taken", "declined": "declined"}  # in the order shown
_TINY = 64  # bytes
_NARROWEST = 24  # characters of a column that wraps


@dataclass(frozen=True)
class Table:
    title: str
    header: tuple[str, ...]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    numeric: tuple[int, ...] = ()  # the columns that stand flush right

    def text(self, home: str | None = None) -> str:
        """Lines of the file `home` are given by number alone. The widest columns wrap to fit the terminal."""
        rows = [
            [_cell(cell, home) for cell in row] for row in (([self.header] if self.header else []) + list(self.rows))
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        room = shutil.get_terminal_size((120, 24)).columns - 2 * len(widths)
        while sum(widths) > room and max(widths) > _NARROWEST:
            widths[widths.index(max(widths))] -= 1
        lines = [self.title] if self.title else []
        for row in rows if self.rows else ():
            parts = [
                textwrap.wrap(cell, width, break_on_hyphens=False) if width else []
                for cell, width in zip(row, widths, strict=True)
            ]
            for n in range(max(map(len, parts))):
                cells = ("".join(part[n : n + 1]) for part in parts)
                sides = enumerate(zip(cells, widths, strict=True))
                padded = (cell.rjust(width) if at in self.numeric else cell.ljust(width) for at, (cell, width) in sides)
                lines.append(("  " + "  ".join(padded)).rstrip())
        return "\n".join(
            lines + textwrap.wrap(self.note, max(room, _NARROWEST), initial_indent="  ", subsequent_indent="  ")
        )


def _cell(cell: Cell, home: str | None) -> str:
    return line_name(cell, home) if isinstance(cell, Loc) else cell


def line_name(loc: Loc, home: str | None) -> str:
    """Inside a macro, the line that called it follows."""
    own = str(loc.line) if loc.file == home else str(loc)
    return f"{own} < {line_name(loc.caller, home)}" if loc.caller else own


def times(numbers: Iterable[object]) -> str:
    return " x ".join(map(str, numbers))


def spills(nbytes: int) -> str:
    return f"{nbytes:,} bytes" if nbytes else "none"


def summary(kernel: KernelFacts) -> dict[str, str]:
    facts = {
        "grid": times(kernel.grid) + (", on persistent blocks" if kernel.persistent else ""),
        "cluster": times(kernel.cluster) if max(kernel.cluster) > 1 else "",
        "threads": str(kernel.threads),
        "shared memory": f"{kernel.shared_bytes:,} bytes",
        "tensor memory": f"{max(s.start + s.size for s in kernel.tensor_memory)} columns"
        if kernel.tensor_memory
        else "",
    }
    if used := kernel.resources:
        facts["registers"] = str(used.registers)
        facts["spills"] = spills(used.spill_bytes)
        facts["occupancy"] = (
            f"{used.occupancy:.0%}: {used.blocks_per_sm} block{'s' if used.blocks_per_sm != 1 else ''} per SM"
        )
        facts["limited by"] = ", ".join(used.limited_by)
    return {name: value for name, value in facts.items() if value}


def launch(kernel: KernelFacts) -> Table:
    facts = summary(kernel)
    facts["shared memory"] += f" of {kernel.shared_limit:,}"
    note = "" if kernel.resources else "Registers, spills, occupancy and instruction counts need nvcc."
    return Table("Launch", (), list(facts.items()), note)


def roles(kernel: KernelFacts, live_registers: Mapping[str, int]) -> Table:
    rows = []
    for role in kernel.roles:
        kinds = dict.fromkeys(op.kind for op in kernel.operations if op.role == role.name)
        threads = f"{role.first_thread} to {role.first_thread + role.threads - 1}"
        registers = role.registers or (kernel.resources.registers if kernel.resources else "")
        rows.append((role.name, threads, str(registers), str(live_registers.get(role.name, "")), ", ".join(kinds)))
    return Table("Warp roles", ("role", "threads", "registers", "peak live", "runs"), rows, numeric=(2, 3))


def stages(kernel: KernelFacts) -> Table:
    rows = [
        (r.loc, r.buffer, str(r.stages), f"{r.stage_bytes:,}", ", ".join(r.filled_by), ", ".join(r.read_by))
        for r in kernel.rings
    ]
    return Table(
        "Pipeline stages", ("line", "tile", "stages", "bytes each", "written by", "read by"), rows, numeric=(2, 3)
    )


def operations(kernel: KernelFacts) -> Table:
    rows = [(op.loc, op.role, op.kind, op.what, op.method) for op in kernel.operations]
    if len(kernel.roles) == 1:
        return Table("Operations", ("line", "kind", "of", "method"), [(row[0], *row[2:]) for row in rows])
    return Table("Operations", ("line", "role", "kind", "of", "method"), rows)


def buffers(kernel: KernelFacts) -> Table:
    rows = [
        (b.name, b.scope, f"{times(b.shape)} {b.dtype}".strip(), b.layout, b.decided_at, b.reason)
        for b in kernel.buffers
    ]
    return Table("Buffers", ("name", "scope", "type", "layout", "line", "why"), rows)


def conflict(access: SharedAccess) -> str:
    return "depends on the data" if access.ways is None else "none" if access.ways <= 1 else f"{access.ways}-way"


def accesses(kernel: KernelFacts) -> Table:
    rows = [
        (a.loc, a.buffer, a.instruction, str(a.wavefronts or ""), str(a.ideal_wavefronts or ""), conflict(a))
        for a in kernel.accesses
    ]
    note = "These are the threads' own accesses. TMA and matrix descriptors are not listed."
    note = note if rows else "No thread reads or writes shared memory itself."
    header = ("line", "tile", "instruction", "wavefronts", "ideal", "conflict")
    return Table("Bank conflicts", header, rows, note if kernel.shared_memory else "", (3, 4))


def memory(title: str, unit: str, spans: Sequence[Span]) -> Table:
    """Neighbours that are tiny, as mbarriers are, share a row."""
    rows = []
    for is_tiny, group in itertools.groupby(
        spans, lambda span: unit == "bytes" and span.size <= _TINY and not span.overlays
    ):
        part = list(group)
        if is_tiny and part[1:]:
            size, names = part[-1].start + part[-1].size - part[0].start, ", ".join(span.name for span in part)
            part = [Span(names, part[0].start, size, part[0].loc)]
        for span in part:
            remarks = [f"{span.stages} stages"] if span.stages > 1 else []
            if span.overlays:
                remarks.append(f"aliases {', '.join(span.overlays)}")
            rows.append(
                (f"{span.start:,}", f"{span.size:,}", span.name + (f" ({'; '.join(remarks)})" if remarks else ""))
            )
    return Table(title, ("start", unit, "holds"), rows, numeric=(0, 1))


def instructions(kernel: KernelFacts) -> Table:
    notable = sorted((name, count) for name, count in kernel.instructions.items() if NOTABLE.match(name))
    rest = sum(kernel.instructions.values()) - sum(count for _, count in notable)
    rows = [(f"{count:,}", name) for name, count in (*notable, ("arithmetic, moves and branches", rest)) if count]
    return Table("Instructions in the PTX", (), rows, numeric=(0,))


def notable_and_routine(remarks: Sequence[Remark]) -> tuple[Sequence[Remark], Sequence[Remark]]:
    """Notable are the warnings, and whatever did not go by the compiler's own rules."""

    def is_notable(remark: Remark) -> bool:
        is_overruled = remark.topic in ("step back", "option") or "switched off" in remark.message
        return is_overruled or remark.verdict in ("slow", "suspect")

    return list(filter(is_notable, remarks)), list(itertools.filterfalse(is_notable, remarks))


def tally(remarks: Sequence[Remark]) -> str:
    topics = {verdict: dict.fromkeys(x.topic for x in remarks if x.verdict == verdict) for verdict in VERDICTS}
    return ". ".join(
        f"{VERDICTS[verdict].capitalize()}: {', '.join(names)}" for verdict, names in topics.items() if names
    )


def decisions(remarks: Iterable[Remark], note: str = "") -> Table:
    ordered = sorted(remarks, key=lambda remark: (list(VERDICTS).index(remark.verdict), remark.loc.line))
    rows = [(remark.loc, VERDICTS[remark.verdict], with_term(remark.topic), remark.message) for remark in ordered]
    return Table("Decisions", ("line", "verdict", "topic", "reason"), rows, note)


def of_kernel(kernel: KernelFacts, live_registers: Mapping[str, int]) -> list[Table]:
    maps = (
        memory("Shared memory", "bytes", kernel.shared_memory),
        memory("Tensor memory", "columns", kernel.tensor_memory),
    )
    tables = [
        launch(kernel),
        roles(kernel, live_registers),
        *(make(kernel) for make in (stages, operations, buffers, accesses)),
        *maps,
        instructions(kernel),
    ]
    return [table for table in tables if table.rows or table.note]
