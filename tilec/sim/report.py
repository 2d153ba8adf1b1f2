"""What a run counted."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tilec.errors import Loc


@dataclass(slots=True)
class Traffic:
    """The memory work of one source line, summed over all warps."""

    wavefronts: int = 0
    """Passes through the banks of shared memory, by loads, stores, atomics, cp.async, ldmatrix and stmatrix."""
    ideal_wavefronts: int = 0
    """The passes that the same accesses would take without bank conflicts."""
    sectors: int = 0
    """32-byte sectors of global memory, counted once for each instruction that touches them."""

    def add(self, other: Traffic) -> None:
        self.wavefronts += other.wavefronts
        self.ideal_wavefronts += other.ideal_wavefronts
        self.sectors += other.sectors


class Form(NamedTuple):
    """One value of one independent field of the tcgen05 instructions, such as `Form("ld shape", "32x32b")`."""

    field: str
    value: str


@dataclass(slots=True)
class Report:
    """The result of a run that found no fault."""

    instructions: int = 0
    """Warp instructions run. A diverged warp counts once for each of its paths."""
    lines: dict[Loc, Traffic] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    forms: frozenset[Form] = frozenset()
    """The forms of tcgen05 that the run used."""

    @property
    def total(self) -> Traffic:
        """The sum of `lines`, which has each source line's `Traffic`."""
        total = Traffic()
        for traffic in self.lines.values():
            total.add(traffic)
        return total

    def __str__(self) -> str:
        rows = [
            f"{self.instructions:,} warp instructions",
            f"{'line':<24}{'wavefronts':>12}{'ideal':>12}{'sectors':>12}",
        ]
        for loc, t in self.lines.items():
            rows.append(f"{loc!s:<24}{t.wavefronts:>12,}{t.ideal_wavefronts:>12,}{t.sectors:>12,}")
        return "\n".join([*rows, *(f"warning: {warning}" for warning in self.warnings)])
