"""What attention's forward and backward kernels share: their tensors, and which keys a query sees, and how."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilec.language as T
from tilec.ops.kernels.formula import Formula

LOG2E = math.log2(math.e)
LONGEST = 2**29
WHOLE = 128
SMALLEST_BOX = 8  # rows; smaller pages are gathered
BLOCK = 128  # queries and keys of a block that a list names
LEAST_SCALE = 2.0**-60  # with 0, a hidden score would be NaN
HIDING = -104  # below this, an exponential is 0 in float32
LOWEST = -3.4028234663852886e38  # of float32. A first peak that is finite lets a row see no key.
# What `Parts` holds for each row. PEAK and REST are its log-sum-exp in a form that keeps its precision at any size: a
# weight is 2^((score - PEAK) * unit * LOG2E - REST).
PARTS = 4
LSE, PEAK, REST, SINK_WEIGHT = range(PARTS)


@dataclass(frozen=True)
class Paging:
    """The keys and values lie in caches of [pages, page size, heads, dim]."""

    page_size: int
    dtype: str
    index_types: tuple[str, str]  # of the page table and of the lengths
    scales_values: bool = False


@dataclass(frozen=True)
class Variant:
    """All that is compiled in. Batch sizes, lengths, strides, the scale and the window's width are not."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    dtype: str = "bfloat16"
    causal: bool = False
    windowed: bool = False
    align_ends: bool = False  # the last query lies on the last key, and not the first on the first
    packed: bool = False
    whole_keys: bool = False  # their number is a multiple of WHOLE, so no tile of them is ragged
    sinks: bool = False
    dropout: bool = False
    score_mod: str = ""
    mask_mod: str = ""
    captured: tuple[tuple[str, int], ...] = ()
    vast: bool = False  # a stride needs 64 bits, or the heads or the sequences are too many for a grid's y or z
    hides: bool = False  # there may be padding, so the results need mending
    listed: bool = False  # lists name the blocks of scores in which the mask_mod shows anything
    paging: Paging | None = None
    wide: bool = False  # the output is float32
    eights: str | None = None  # the 8-bit type of the queries, keys and values, which come with scales

    @property
    def size_type(self) -> str:
        return "int64" if self.vast else "int32"

    def unit(self, scale: Any) -> Any:
        """Of what a tile of scores holds. Without a score_mod they stay unscaled until the exponential."""
        return 1.0 if self.score_mod else scale

    @property
    def tile_dims(self) -> tuple[int, int]:
        """Rounded up to whole swizzles. What lies beyond a head reads as zero."""
        return T.align_up(self.dim, 32), T.align_up(self.value_dim, 32)


def tiles(length: Any, block: int) -> Any:
    """The bound keeps positions in 32-bit arithmetic."""
    T.assume(length <= LONGEST)
    return T.ceildiv(T.min(length, LONGEST), block)


def strided(variant: Variant, name: str, shape: Sequence[Any], dtype: str | None = None) -> Any:
    """A tensor whose last dimension is contiguous."""
    strides = [T.dynamic(f"{name}_stride_{dim}", variant.size_type) for dim in range(len(shape) - 1)]
    return T.StridedTensor(shape, (*strides, 1), dtype or variant.dtype)


def column(shape: Sequence[Any], dtype: str) -> Any:
    """With a last dimension of 1. A kernel is built again for each alignment that the length of its rows has."""
    return T.Tensor((*shape, 1), dtype)


def query_type(variant: Variant, batch: Any, queries: Any) -> Any:
    return strided(variant, "q", (batch, variant.heads, queries, variant.dim), variant.eights)


def key_types(variant: Variant, batch: Any, keys: Any) -> tuple[Any, ...]:
    """Of the keys and of the values."""
    outer, dtype = (batch, variant.kv_heads, keys), variant.eights
    if paging := variant.paging:
        outer, dtype = (T.dynamic("pages"), paging.page_size, variant.kv_heads), paging.dtype
    widths = {"k": variant.dim, "v": variant.value_dim}
    return tuple(strided(variant, name, (*outer, width), dtype) for name, width in widths.items())


def out_type(variant: Variant, batch: Any, queries: Any) -> Any:
    shape = batch, variant.heads, queries, variant.value_dim
    return strided(variant, "out", shape, "float32" if variant.wide else None)


def table_types(variant: Variant) -> tuple[Any, ...]:
    """Of the page table, the lengths, and each head's scale for its values. Or of the scales of 8-bit tensors."""
    if variant.eights:
        return tuple(column((T.dynamic(f"{name}_scales"),), "float32") for name in "qkv")
    if not (paging := variant.paging):
        return ()
    count, slots = T.dynamic("count, slots")
    table, lengths = column((count, slots), paging.index_types[0]), column((count,), paging.index_types[1])
    return table, lengths, T.Tensor((variant.kv_heads,), "float32")


@T.macro
def load_pages(Cache: Any, page_of: Any, kv_head: Any, left: Any, tile: Any) -> None:
    """`page_of(slot)` reads a sequence's row of the page table. A page outside the cache reads as zeros."""
    page_size = int(Cache.shape[1])
    piece = math.gcd(page_size, tile.shape[0])
    if piece < SMALLEST_BOX:
        for i, j in T.Parallel(*tile.shape):
            tile[i, j] = Cache[T.int32(page_of((left + i) // page_size)), (left + i) % page_size, kv_head, j]
    else:
        for first in tuple(range(0, tile.shape[0], piece)):
            page, row = T.int32(page_of((left + first) // page_size)), (left + first) % page_size
            T.copy(Cache[page, row : row + piece, kv_head, 0 : tile.shape[1]], tile[first : first + piece, :])


class Sequences:
    """Where the queries and the keys of sequence `n` lie, in tensors of [batch, heads, positions, dim] or in pages."""

    def __init__(
        self, variant: Variant, n: Any, Starts: Sequence[Any], lengths: Sequence[Any], window: Any,
        Tables: Sequence[Any] = (),
    ) -> None:  # fmt: skip
        """`Tables` starts with the tensors of `table_types`."""
        self._variant, self._window, self._Tables, self.n = variant, window, Tables, n
        self.is_packed = variant.packed
        self.batch = 0 if variant.packed else n
        self.first_query = self.first_key = 0
        self.queries, self.keys = lengths
        if variant.packed:
            self.first_query, self.queries = Starts[0][n, 0], Starts[0][n + 1, 0] - Starts[0][n, 0]
        if variant.paging:
            room = Tables[0].shape[1] * variant.paging.page_size
            T.assume(room <= LONGEST)
            self.keys = T.int32(T.clamp(Tables[1][n, 0], 0, T.min(room, LONGEST)))
        elif variant.packed:
            self.first_key, self.keys = Starts[1][n, 0], Starts[1][n + 1, 0] - Starts[1][n, 0]
        self._shift = self.keys - self.queries if variant.align_ends else 0

    def load(self, Keys: Any, kv_head: Any, left: Any, tile: Any) -> None:
        """A tile of keys or of values."""
        if self._variant.paging:
            load_pages(Keys, lambda slot: self._Tables[0][self.n, slot, 0], kv_head, left, tile)
        else:
            T.copy(Keys[self.batch, kv_head, self.first_key + left, 0], tile)

    def _scale(self, which: int, kv_head: Any) -> Any:
        Scales = self._Tables[which]
        return Scales[T.min(kv_head, Scales.shape[0] - 1), 0]

    def _or_nan(self, value: Any, kv_head: Any) -> Any:
        """The kernels take a row's largest score before they scale it, so they cannot serve a negative factor."""
        return T.Select(self._scale(0, kv_head) * self._scale(1, kv_head) >= 0, value, float("nan"))

    def score_scale(self, scale: Any, kv_head: Any) -> Any:
        if not self._variant.eights:
            return scale
        size = T.abs(scale * self._scale(0, kv_head) * self._scale(1, kv_head))
        return self._or_nan(T.copysign(T.max(size, LEAST_SCALE), scale), kv_head)

    def value_scale(self, kv_head: Any) -> Any:
        if self._variant.eights:
            return self._or_nan(self._scale(2, kv_head), kv_head)
        paging = self._variant.paging
        return self._Tables[2][kv_head] if paging and paging.scales_values else 1

    def keys_of(self, top: Any, rows: int) -> tuple[Any, Any]:
        """The range of keys that these queries may see."""
        variant, place = self._variant, top + self._shift
        start = T.max(place - self._window + 1, 0) if variant.windowed else 0
        reach = 1 if variant.causal else self._window if variant.windowed else None
        stop = self.keys if reach is None else T.min(place + rows - 1 + reach, self.keys)
        return start, T.Select(top < self.queries, stop, 0) if variant.packed else stop

    def queries_of(self, left: Any, columns: int) -> tuple[Any, Any]:
        """The range of queries that may see these keys."""
        variant, place = self._variant, left - self._shift
        reach = 1 if variant.causal else self._window if variant.windowed else None
        start = 0 if reach is None else T.max(place - reach + 1, 0)
        stop = T.min(place + columns - 1 + self._window, self.queries) if variant.windowed else self.queries
        return start, T.Select(left < self.keys, stop, 0) if variant.packed else stop

    def in_range(self, query: Any, key: Any, tile: int) -> Any:
        """For keys that come in tiles of this size."""
        variant, ahead = self._variant, key - query - self._shift
        tests = []
        if not variant.whole_keys or WHOLE % tile:
            tests.append(key < self.keys)
        if variant.causal:
            tests.append(ahead <= 0)
        if variant.windowed:
            tests.append(-ahead < self._window)
        if variant.windowed and not variant.causal:
            tests.append(ahead < self._window)
        return functools.reduce(T.And, tests) if tests else True


def list_types(variant: Variant, *names: str) -> tuple[Any, ...]:
    """Of lists of [sequences or 1, heads or 1, blocks, 1 + most entries]; none unless the variant is listed.

    A list starts with its length. An entry is twice a block's number, plus 1 if the mask hides a part of it.
    """
    shapes = [T.dynamic(f"{x}_sequences, {x}_heads, {x}_blocks, {x}_width") for x in names if variant.listed]
    return tuple(column(shape, "int32") for shape in shapes)


class Walk:
    """The tiles that meet a block's own, which starts at `corner`. They are those of a range, or those of a list."""

    def __init__(self, reach: tuple[Any, Any], size: int, Lists: Sequence[Any], n: Any, h: Any, corner: Any) -> None:
        self._size, self._Lists = size, Lists[0] if Lists else None
        if self._Lists is None:
            self.steps = reach[0] // size, T.ceildiv(reach[1], size)
        else:
            self._row = T.min(n, self._Lists.shape[0] - 1), T.min(h, self._Lists.shape[1] - 1), corner // BLOCK
            self.steps = 0, self._number(0) * (BLOCK // size)

    def _number(self, position: Any) -> Any:
        assert self._Lists is not None
        return self._Lists[(*self._row, position, 0)] & (2 * LONGEST // BLOCK - 1)  # which keeps positions in 32 bits

    def _entry(self, step: Any) -> Any:
        return self._number(1 + step // (BLOCK // self._size))

    def start(self, step: Any) -> Any:
        if self._Lists is None:
            return step * self._size
        return self._entry(step) // 2 * BLOCK + step % (BLOCK // self._size) * self._size

    def is_masked(self, step: Any) -> Any:
        """Whether the mask_mod may hide any of the tile."""
        return True if self._Lists is None else self._entry(step) % 2 == 1


def formulas(variant: Variant, Captured: Sequence[Any]) -> tuple[Formula, Formula]:
    return Formula(variant.score_mod, Captured, is_score=True), Formula(variant.mask_mod, Captured)


@T.macro  # which names each step, so that the formula does not double with it
def is_kept(bits: Any, cut: Any, n: Any, h: Any, query: Any, key: Any) -> Any:
    """False for a share `cut / 2^31` of the weights. It hashes the weight's place into the `bits` of a seed."""
    for part in (n, h, query, key):
        bits = (T.uint32(bits) ^ T.uint32(part)) * T.uint32(0x9E3779B1)
        bits = (bits ^ bits >> 15) * T.uint32(0x85EBCA77)
        bits = bits ^ bits >> 13
    return bits >> 1 >= cut


@T.macro
def modify_and_hide(variant: Variant, at: Sequences, score: Any, place: Any, scale: Any, mods: Any, masks: Any) -> None:
    """Applies the score_mod to a tile of products, and puts minus infinity where a query does not see a key.

    `place(i, j)` gives an element's head, query and key. `masks` says whether the mask_mod needs asking.
    """
    if variant.score_mod:
        for i, j in T.Parallel(*score.shape):
            scaled = T.ieee_mul(score[i, j], scale)
            score[i, j] = mods[0](scaled, at.n, *place(i, j))
    for i, j in T.Parallel(*score.shape):
        if not at.in_range(*place(i, j)[1:], score.shape[1]):
            score[i, j] = -T.infinity("float32")
    if variant.mask_mod and masks:
        for i, j in T.Parallel(*score.shape):
            score[i, j] = score[i, j] if mods[1](at.n, *place(i, j)) else -T.infinity("float32")
