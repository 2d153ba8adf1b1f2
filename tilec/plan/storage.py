"""Where a kernel's tiles lie in shared memory and in tensor memory."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilec.hardware import tmem
from tilec.hardware.targets import VECTOR_BYTES
from tilec.ir.buffer import Buffer
from tilec.math import round_up


@dataclass(frozen=True)
class Storage:
    spans: dict[Buffer, range]  # in bytes
    columns: dict[Buffer, range] = field(default_factory=dict)  # of tensor memory
    tmem_address: Buffer | None = None  # two words: the allocation's address, and a count of the warps that are done
    per_team: frozenset[Buffer] = frozenset()  # the tiles whose spans hold a copy for each team
    tmem_parts: int = 1  # the equal shares of tensor memory, each of which has the `columns`

    @property
    def tmem_allocation(self) -> int:
        if self.tmem_parts > 1:
            return tmem.COLUMNS
        return tmem.allocation(max(span.stop for span in self.columns.values())) if self.columns else 0

    @property
    def nbytes(self) -> int:
        return max((span.stop for span in self.spans.values()), default=0)

    @property
    def allocation(self) -> int:
        """nvcc may widen a load to a whole vector, so the last one must exist."""
        return round_up(self.nbytes, VECTOR_BYTES)

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        return overlap(self.spans[a.root], self.spans[b.root])


def overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop
