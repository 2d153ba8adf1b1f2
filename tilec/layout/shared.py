"""Where each element of a shared tile lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from tilec.layout.fragment import Table
from tilec.math import round_up

CHUNK = 16  # bytes that a swizzle moves as one
WIDE_CHUNK = 32  # and in the one swizzle from which tcgen05 transposes 32-bit elements
LINE = 128  # bytes in one pass over the banks
# The hardware's layouts, by the width in bytes of their panels.
SWIZZLE_NAMES = {
    128: "full-bank (128-byte) swizzle",
    64: "half-bank (64-byte) swizzle",
    32: "quarter-bank (32-byte) swizzle",
    16: "no swizzle, in 16-byte panels",
}


@dataclass(frozen=True)
class SharedLayout:
    """A hardware layout if `panel` is set, the user's function if `formula` is, and otherwise row-major.

    A hardware layout cuts the last dimension into panels of `panel` bytes, each holding all the rows, and XORs a
    chunk's place in its row with the row's number. Leading dimensions are outermost.

    >>> SharedLayout((8, 64), itemsize=2, panel=128).offset((3, 8))
    208
    """

    shape: tuple[int, ...]
    itemsize: int
    panel: int | None = None
    formula: Callable[[Sequence[Any]], Any] | None = None  # on the compiler's expressions
    values: Table | None = field(default=None, compare=False, repr=False)  # the formula's, for every element
    stages: int | None = None  # a ring of so many tiles, whose number is one more leading index
    aligned_to: int = field(default=LINE, compare=False)  # bytes, at least
    chunk: int = CHUNK  # bytes
    title: str = field(default="the user's function", compare=False)  # of a formula

    @staticmethod
    def candidates(shape: tuple[int, ...], itemsize: int) -> list[SharedLayout]:
        """The layouts that inference chooses from, widest swizzle first."""
        panels = [
            panel
            for panel in SWIZZLE_NAMES
            if len(shape) >= 2 and shape[-1] * itemsize % panel == 0 and (shape[-2] % 8 == 0)
        ]
        swizzled = [SharedLayout(shape, itemsize, panel) for panel in panels]
        if panels == [CHUNK] and shape[-1] * itemsize == CHUNK:
            return swizzled  # one 16-byte panel is row-major
        return [*swizzled[:-1], SharedLayout(shape, itemsize), *swizzled[-1:]]

    @staticmethod
    def recognise(values: Table, itemsize: int, formula: Callable[[Sequence[Any]], Any]) -> SharedLayout:
        """The layout with these offsets, one for each element: a hardware layout if any has the same."""
        for layout in SharedLayout.candidates(values.shape, itemsize):
            if np.array_equal(layout.table, values):
                return layout
        return SharedLayout(values.shape, itemsize, formula=formula, values=values)

    @property
    def is_row_major(self) -> bool:
        return self.formula is None and self.panel is None

    @property
    def alignment(self) -> int:
        """A swizzle acts on absolute addresses, so a tile starts where its pattern does."""
        return max(8 * (self.panel or 0), self.aligned_to)

    @property
    def tile_bytes(self) -> int:
        return self.itemsize * (math.prod(self.shape) if self.values is None else int(self.values.max()) + 1)

    @property
    def stage_bytes(self) -> int:
        return round_up(self.tile_bytes, self.alignment)

    @property
    def nbytes(self) -> int:
        return self.tile_bytes if self.stages is None else self.stages * self.stage_bytes

    def staged(self, stages: int) -> SharedLayout:
        return replace(self, stages=stages)

    def offset(self, indices: Sequence[Any], swizzled: bool = True) -> Any:
        """In elements, for ints, arrays or expressions. Descriptors and TMA name a place as it is before swizzling."""
        offset: Any = 0
        if self.stages is not None:
            offset, indices = indices[0] * (self.stage_bytes // self.itemsize), indices[1:]
        if self.formula is not None and self.values is not None:
            numeric = all(isinstance(index, int | np.ndarray | np.integer) for index in indices)
            return offset + (self.values[tuple(indices)] if numeric else self.formula(indices))
        outer = len(indices) - (2 if self.panel else 0)
        for dim in range(outer):
            offset = offset + indices[dim] * math.prod(self.shape[dim + 1 :])
        if self.panel is None:
            return offset
        row, column = indices[outer:]
        width, per_chunk = self.panel // self.itemsize, self.chunk // self.itemsize
        chunk = column % width // per_chunk
        if swizzled and self.panel > CHUNK:
            chunk = chunk ^ (row // (LINE // self.panel) % (self.panel // self.chunk))
        return (
            offset + column // width * (self.shape[-2] * width) + row * width + chunk * per_chunk + column % per_chunk
        )

    @cached_property
    def table(self) -> Table:
        """The offset of every element of one tile."""
        offsets = replace(self, stages=None).offset(tuple(np.indices(self.shape)))
        return np.broadcast_to(offsets, self.shape)

    @cached_property
    def run(self) -> int:
        """Elements along the last dimension that lie together and aligned, at any index; at most 16 bytes."""
        run = CHUNK // self.itemsize
        while run > 1:
            if self.shape and self.shape[-1] % run == 0:
                if self.values is None:
                    break
                pieces = self.values.reshape(-1, run)
                if (pieces == pieces[:, :1] // run * run + np.arange(run)).all():
                    break
            run //= 2
        return run

    def __str__(self) -> str:
        if self.chunk != CHUNK:
            return f"{self.panel}-byte swizzle of {self.chunk}-byte chunks"
        return SWIZZLE_NAMES[self.panel] if self.panel else "row-major" if self.is_row_major else self.title


@lru_cache(maxsize=64)
def strided_swizzles(shape: tuple[int, ...], itemsize: int) -> list[SharedLayout]:
    """Row-major, but each chunk's place in its line is XORed with the number of its span of 1 to 16 rows.

    They suit lanes that are several rows apart, as in a transpose, where the hardware's swizzles repeat too soon.
    Neither TMA nor a matrix descriptor can address them.

    >>> [int(layout.offset((8, 0))) - 8 * 64 for layout in strided_swizzles((64, 64), itemsize=2)]
    [0, 32, 16, 8, 0]
    """

    def offset(span: int, indices: Sequence[Any]) -> Any:
        place = SharedLayout(shape, itemsize).offset(indices)
        per_chunk, chunks = CHUNK // itemsize, LINE // CHUNK
        chunk = (place // per_chunk % chunks) ^ (place // span % chunks)
        return place // (per_chunk * chunks) * (per_chunk * chunks) + chunk * per_chunk + place % per_chunk

    size = math.prod(shape)
    row = shape[-1] if len(shape) > 1 and shape[-1] * itemsize <= 4 * LINE else LINE // itemsize
    layouts = []
    for span in (row << shift for shift in range(5)):
        if span < size and span * itemsize % LINE == 0 and size * itemsize % LINE == 0:
            values, title = (
                offset(span, tuple(np.indices(shape))),
                f"swizzle that changes every {span * itemsize} bytes",
            )
            layouts.append(SharedLayout(shape, itemsize, formula=partial(offset, span), values=values, title=title))
    return layouts
