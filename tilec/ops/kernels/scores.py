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
HIDING = -104  # below this, an exponential is 0 in float32
LOWEST = -3.4028234663852886e38  # of float32. A first peak that is finite lets a row see no key.
# What `Parts` holds for each row. PEAK and REST are its log-sum-exp in a form that keeps its precision at any size: a
# weight is 2^((score - PEAK) * unit * LOG2E - REST).
PARTS = 4
LSE, PEAK, REST, SINK_WEIGHT = range(PARTS)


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


def strided(variant: Variant, name: str, shape: Sequence[Any]) -> Any:
    """A tensor whose last dimension is contiguous."""
    strides = [T.dynamic(f"{name}_stride_{dim}", variant.size_type) for dim in range(len(shape) - 1)]
    return T.StridedTensor(shape, (*strides, 1), variant.dtype)


def column(shape: Sequence[Any], dtype: str) -> Any:
    """With a last dimension of 1. A kernel is built again for each alignment that the length of its rows has."""
    return T.Tensor((*shape, 1), dtype)


class Sequences:
    """Where the queries and the keys of sequence `n` lie, in tensors of [batch, heads, positions, dim]."""

    def __init__(self, variant: Variant, n: Any, Starts: Sequence[Any], lengths: Sequence[Any], window: Any) -> None:
        self._variant, self._window, self.n = variant, window, n
        self.is_packed = variant.packed
        self.batch = 0 if variant.packed else n
        self.first_query, self.first_key = (starts[n, 0] if variant.packed else 0 for starts in Starts)
        if variant.packed:
            lengths = [starts[n + 1, 0] - starts[n, 0] for starts in Starts]
        self.queries, self.keys = lengths
        self._shift = self.keys - self.queries if variant.align_ends else 0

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


def formulas(variant: Variant, Captured: Sequence[Any]) -> tuple[Formula, Formula]:
    return Formula(variant.score_mod, Captured, is_score=True), Formula(variant.mask_mod, Captured)


def is_kept(seed: Any, cut: Any, n: Any, h: Any, query: Any, key: Any) -> Any:
    """False for a share `cut / 2^31` of the weights. It is a hash of the weight's place."""
    bits = T.uint32(seed)
    for part in (n, h, query, key):
        bits = (bits ^ T.uint32(part)) * T.uint32(0x9E3779B1)
        bits = (bits ^ bits >> 15) * T.uint32(0x85EBCA77)
        bits = bits ^ bits >> 13
    return bits >> 1 >= cut
