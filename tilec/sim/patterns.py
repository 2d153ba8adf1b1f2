"""The shape of an access, apart from where it lies. Kernels repeat few shapes, so what follows from one is kept."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from tilec.sim.lanes import Array

LINE = 128  # patterns are moved by whole lines, which keeps their banks and their alignment
SECTOR = 32
BANKS = 32
CHUNK = 16  # what swizzles, TMA and the tensor cores move as a unit


def swizzle(address: Array, span: int, base_offset: int = 0, atom: int = CHUNK) -> Array:
    """Where the 128-, 64- or 32-byte swizzle puts an absolute shared address. A span of 16 is no swizzle."""
    return np.asarray(address ^ ((address >> 7) - base_offset & span // atom - 1) * atom)


class Pattern:
    """Pieces of `size` bytes at `addresses`, each moved by one of `lanes` or, without those, by an asynchronous unit.

    `offsets` count from `origin`, the start of the first line that is touched.
    """

    def __init__(self, addresses: Array, size: int, lanes: Array | None = None) -> None:
        lowest = int(addresses.min())
        self.origin = lowest & -LINE
        self.offsets = addresses - self.origin
        self.size = size
        self.lanes = np.zeros(len(addresses), np.intp) if lanes is None else lanes
        self.start = lowest - self.origin
        self.end = int(self.offsets.max()) + size
        self.units = self.offsets // size
        self.aligned = not np.count_nonzero(self.offsets & size - 1)
        self._cells: dict[int, tuple[Array, Array]] = {}
        self._sectors: dict[int, int] = {}

    def cells(self, grain: int) -> tuple[Array, Array]:
        """The cells of `grain` bytes that are touched, and the lane that touches each."""
        if grain not in self._cells:
            parts = max(1, self.size // grain)
            self._cells[grain] = (
                ((self.offsets // grain)[:, None] + np.arange(parts)).ravel(),
                self.lanes.repeat(parts),
            )
        return self._cells[grain]

    @cached_property
    def sharers(self) -> Array:
        """For each piece, the mask of all the lanes that touch it."""
        bits = (1 << self.lanes).astype(np.uint32)
        if not self.overlaps:
            return bits
        _, group = np.unique(self.units, return_inverse=True)
        masks = np.zeros(len(bits), np.uint32)
        np.bitwise_or.at(masks, group, bits)
        return masks[group]

    @cached_property
    def lines(self) -> list[tuple[int, int]]:
        """The offset of each line that is touched, and a mask of those of its bytes that are."""
        masks: dict[int, int] = {}
        piece = (1 << self.size) - 1
        for offset in self.offsets.tolist():
            masks[offset & -LINE] = masks.get(offset & -LINE, 0) | piece << offset % LINE
        return list(masks.items())

    @cached_property
    def overlaps(self) -> bool:
        return len(set(self.units.tolist())) < len(self.units)

    @cached_property
    def wavefronts(self) -> tuple[int, int]:
        """How many passes through the banks this takes, and how many it would take without conflicts."""
        lanes_per_pass = min(BANKS, LINE // self.size)
        words: dict[int, set[int]] = {}
        for lane, offset in zip(self.lanes.tolist(), self.offsets.tolist(), strict=True):
            words.setdefault(lane // lanes_per_pass, set()).add(offset // 4)
        # Pieces are aligned, so two of them meet in all their banks or in none: the first word decides.
        return sum(int(np.bincount([word % BANKS for word in group]).max()) for group in words.values()), len(words)

    def sectors(self, skew: int) -> int:
        """How many sectors are touched, if they begin `skew` bytes into a line."""
        if skew not in self._sectors:
            self._sectors[skew] = len(set(((self.offsets - skew) // SECTOR).tolist()))
        return self._sectors[skew]
