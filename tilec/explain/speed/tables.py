"""The diagnosis as tables, which the terminal and the page both show."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

from tilec.errors import Loc
from tilec.explain.speed.facts import Finding, HotLoop, Speed
from tilec.explain.tables import Table, line_name

COSTLIEST = 3
_EXCERPT = 48  # characters of a source line
NO_FINDINGS = "The cost model finds no loss of 3% or more."
_BOUNDS = {
    "memory": "DRAM bandwidth",
    "L2": "L2 bandwidth",
    "arithmetic": "instruction issue",
    "launch": "launch overhead",
}
_LIMITS = {"memory": "each tensor through DRAM once", "tensor cores": "the GEMMs at the tensor cores' peak"}


def time(ms: float) -> str:
    """
    >>> time(0.00123), time(0.4567), time(1234.5)
    ('1.2 µs', '457 µs', '1,234 ms')
    """
    value, unit = (ms * 1e3, "µs") if ms < 1 else (ms, "ms")
    return f"{value:,.{1 if value < 100 else 0}f} {unit}"


def headlines(speed: Speed) -> list[tuple[str, str, str]]:
    """Each a name, a figure, and what it means."""
    return [
        ("estimated time", time(speed.ms), f"{speed.limit_ms / (speed.ms or 1):.0%} of the roofline"),
        ("limit", time(speed.limit_ms), _LIMITS[speed.limited_by]),
        ("bound by", _BOUNDS.get(speed.bound, speed.bound), ""),
    ]


def caveat(speed: Speed, target: str) -> str:
    basis = "" if target == "sm_90a" else ", and scaled to this target by data sheets"
    assumed = f" It assumes {', and '.join(speed.assumptions)}." if speed.assumptions else ""
    return f"By a cost model fitted to GEMMs and attention on an H200{basis}. `tilec bench` measures.{assumed}"


def estimate(speed: Speed, target: str) -> Table:
    rows = [(name, f"{figure}: {meaning}" if meaning else figure) for name, figure, meaning in headlines(speed)]
    return Table("Speed", (), rows, caveat(speed, target))


def gain(finding: Finding) -> str:
    if finding.gain is None:
        return "unknown"
    return f"{'up to ' * finding.is_upper_bound}{finding.gain:.0%}" if finding.gain >= 0.005 else "under 1%"


def findings(shown: Sequence[Finding], note: str = "") -> Table:
    rows = [(gain(finding), finding.loc, finding.cause, finding.advice) for finding in shown]
    return Table("Findings", ("gain", "line", "cause", "try"), rows, note if rows else NO_FINDINGS, numeric=(0,))


def _by_unit(units: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {unit}" for unit, count in units.items())


def _excerpt(loc: Loc | None) -> str:
    return textwrap.shorten(loc.text, _EXCERPT, placeholder=" ...") if loc else ""


def hot_loop(loop: HotLoop, home: str) -> Table:
    rows = [
        (line.loc or "", str(sum(line.units.values())), _by_unit(line.units), _excerpt(line.loc)) for line in loop.lines
    ]
    each = {1: "iteration", None: "pass, which nvcc may have unrolled"}.get(
        loop.unrolled, f"{loop.unrolled} iterations"
    )
    note = f"{loop.live_registers} registers are live at most."
    note += f" A branch may skip {loop.conditional} of the instructions." if loop.conditional else ""
    title = f"Loop at line {line_name(loop.loc, home)}, {loop.role}: {loop.instructions:,} SASS instructions per {each}"
    if loop.is_whole_kernel:
        title = f"The kernel, which has no loop: {loop.instructions:,} SASS instructions"
    rows.append(("all", str(loop.instructions), _by_unit(loop.units), ""))
    return Table(title, ("line", "count", "by unit", "source"), rows, note, numeric=(1,))
