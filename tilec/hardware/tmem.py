"""Tensor memory, and the shapes in which tcgen05.ld and tcgen05.st move it to and from registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilec.hardware.targets import WARP, WARPGROUP
from tilec.layout.fragment import FragmentLayout, Table
from tilec.layout.tmem import CELL, LANES, QUARTER, TmemLayout
from tilec.layout.tmem import COLUMNS as COLUMNS
from tilec.math import cdiv, round_up

FEWEST_COLUMNS = 32  # an allocation is a power of two from here
COLUMN_ALIGNMENT = 8
LANE_SHIFT = 16  # an address is lane << 16 | column
MOST_WORDS = 32  # in one instruction: ptxas must fit it into the registers that a thread has at launch


class Shape(NamedTuple):
    """One repeat moves `lanes` x `columns` cells. `cell` gives (lane, column) for a thread and its register."""

    name: str
    lanes: int
    columns: int
    cell: Callable[[Any, Any], tuple[Any, Any]]

    @property
    def words(self) -> int:
        return self.lanes * self.columns // WARP


WHOLE_ROWS = Shape("32x32b", 32, 1, lambda t, j: (t + 0 * j, j + 0 * t))
# These two give a thread the elements that it has of an mma.sync's accumulator, and of its left operand.
LIKE_SUMS = Shape("16x256b", 16, 8, lambda t, j: (t // 4 + 8 * (j // 2 % 2), 2 * (t % 4) + j % 2 + 8 * (j // 4)))
LIKE_OPERANDS = Shape("16x128b", 16, 4, lambda t, j: (t // 4 + 8 * (j % 2), t % 4 + 4 * (j // 2)))
NARROW = Shape("16x64b", 16, 2, lambda t, j: (t // 4 + 8 * (t % 2) + 0 * j, t // 2 % 2 + 2 * j))
SHAPES = {shape.name: shape for shape in (WHOLE_ROWS, LIKE_SUMS, LIKE_OPERANDS, NARROW)}


def allocation(columns: int) -> int:
    """
    >>> allocation(8), allocation(136)
    (32, 256)
    """
    return max(FEWEST_COLUMNS, 1 << (columns - 1).bit_length())


def aligned(columns: int) -> int:
    return round_up(columns, COLUMN_ALIGNMENT)


def first_fit(columns: int, taken: Iterable[range]) -> range:
    """
    >>> first_fit(16, [range(0, 20), range(32, 64)])
    range(64, 80)
    """
    start = 0
    for span in sorted(taken, key=lambda span: span.start):
        if start + columns > span.start:
            start = max(start, aligned(span.stop))
    return range(start, start + columns)


class Piece(NamedTuple):
    """One instruction: its first register, its address from the warp's first, and its repeats."""

    word: int
    offset: int
    repeats: int


@dataclass(frozen=True)
class Transfer:
    """How some warps move a box of tensor memory. Each warp adds the first of its own lanes to the addresses."""

    layout: FragmentLayout
    shape: str
    packs: bool  # a register holds the low halves of two cells
    starts: tuple[int, ...]  # each warpgroup's address, from that of the box's first element
    pieces: tuple[Piece, ...]

    def __str__(self) -> str:
        return self.shape


def plan_transfer(
    lanes: Table, slots: Table, itemsize: int, threads: int, shape: Shape, first_warp: int = 0, by_columns: bool = False
) -> Transfer | None:
    """For elements at these places, and for up to four warps or a multiple of four.

    Warpgroups divide each warp's lanes first, so that rows stay within warps; or else only the columns.
    """
    packs = itemsize == 2 and not (slots % 2).any()
    per_word, groups = CELL // itemsize, cdiv(threads, WARPGROUP)
    if not per_word or threads % (WARP if groups == 1 else WARPGROUP):
        return None
    slots = slots // 2 if packs else slots
    bands, words = np.unique(lanes % QUARTER // shape.lanes) * shape.lanes, np.unique(slots // per_word)
    across = 1 if by_columns else math.gcd(groups, len(bands))
    if len(words) % (groups // across):
        return None
    band_shares, word_shares = bands.reshape(across, -1), words.reshape(groups // across, -1)
    own_bands, own_words = band_shares[0] - bands[0], word_shares[0] - words[0]
    runs = _runs(own_words, shape)
    if runs is None or (word_shares - word_shares[:, :1] != own_words).any():
        return None

    corners = [(int(band), int(word)) for word in word_shares[:, 0] for band in band_shares[:, 0]]
    steps = [(int(band), word, repeats) for band in own_bands for word, repeats in runs]
    cells = [
        np.add(shape.cell(np.arange(WARP)[:, None], np.arange(repeats * shape.words)), [[[band]], [[word]]])
        for band, word, repeats in steps
    ]
    tops = [(first_warp + warp) * QUARTER % LANES for warp in range(threads // groups // WARP)]
    warps = [(band + top, word) for band, word in corners for top in tops]
    lane, word = np.concatenate([np.concatenate(cells, 2) + np.reshape(warp, (2, 1, 1)) for warp in warps], 1)
    owner = np.full((LANES, int(words[-1]) + 1, per_word), -1)
    owner[lanes, slots // per_word, slots % per_word] = np.arange(lanes.size).reshape(lanes.shape)
    held = owner[lane, word].reshape(threads, -1)
    if held.size != lanes.size or (held < 0).any():
        return None
    layout = FragmentLayout.from_elements(lanes.shape, np.stack(np.unravel_index(held, lanes.shape), -1))
    if layout is None:
        return None

    def address(lane: int, word: int) -> int:
        return (lane << LANE_SHIFT) + word * (1 + packs)

    first = address(int(lanes.flat[0]), int(slots.flat[0]) // per_word)
    counts = np.cumsum([0, *(repeats * shape.words for _, _, repeats in steps)]).tolist()
    pieces = (Piece(count, address(band, word), n) for count, (band, word, n) in zip(counts, steps, strict=False))
    return Transfer(layout, shape.name, packs, tuple(address(*corner) - first for corner in corners), tuple(pieces))


def _runs(words: Table, shape: Shape) -> list[tuple[int, int]] | None:
    """(first word, repeats) of the fewest instructions that move exactly these words."""
    runs, left = [], words
    while len(left):
        adjacent = np.count_nonzero(left - left[0] == np.arange(len(left)))
        if not (fit := min(int(adjacent) // shape.columns, MOST_WORDS // shape.words)):
            return None
        runs.append((int(left[0]), repeats := 1 << fit.bit_length() - 1))
        left = left[repeats * shape.columns :]
    return runs


@functools.cache
def whole_transfer(layout: TmemLayout, threads: int, is_sum: bool) -> Transfer | None:
    """Gives each thread the elements that it would have of an mma.sync's accumulator or left operand."""
    shape = LIKE_SUMS if is_sum and layout.itemsize == CELL else LIKE_OPERANDS
    return plan_transfer(*layout.tables, layout.itemsize, threads, shape, by_columns=layout.parts > 1)
