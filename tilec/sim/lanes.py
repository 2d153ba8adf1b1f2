"""Register values and lane masks.

A register holds unsigned bits: an `int` if they are the same in every active lane, else an array of 32 that is never
changed in place. A predicate holds a lane mask. What inactive lanes hold means nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Value = Any

WARP = 32
ALL_LANES = 0xFFFFFFFF
LANES = np.arange(WARP)
UNSIGNED: dict[int, np.dtype[Any]] = {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}


@lru_cache(maxsize=4096)
def flags_of(mask: int) -> Array:
    return np.asarray(mask >> LANES & 1, bool)


@lru_cache(maxsize=4096)
def indices_of(mask: int) -> Array:
    return np.flatnonzero(flags_of(mask))


@lru_cache(maxsize=4096)
def lanes_of(mask: int) -> tuple[int, ...]:
    return tuple(indices_of(mask).tolist())


def mask_of(flags: Array) -> int:
    """The mask of 32 flags, or of one that stands for every lane."""
    return _mask_of_bytes(flags.tobytes())


@lru_cache(maxsize=4096)
def _mask_of_bytes(flags: bytes) -> int:
    if len(flags) == 1:
        return ALL_LANES if flags[0] else 0
    return int.from_bytes(np.packbits(np.frombuffer(flags, bool), bitorder="little").tobytes(), "little")


def any_true(flags: Array) -> bool:
    """`flags.any()`, which on small arrays takes ten times as long."""
    return 1 in flags.tobytes()


def first_lane(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def in_lane(value: Value, lane: int) -> int:
    return value if value.__class__ is int else value.item(lane)


def spread(value: Value, bits: int) -> Array:
    """A value as 32 lanes of `bits` bits."""
    if value.__class__ is int:
        return np.full(WARP, value & (1 << bits) - 1, UNSIGNED[bits])
    return value.astype(UNSIGNED[bits], copy=False)  # type: ignore[no-any-return]


def stack(values: Sequence[Value], bits: int) -> Array:
    """Registers of `bits` bits, one to a row."""
    try:
        return np.frombuffer(b"".join(values), UNSIGNED[bits]).reshape(len(values), WARP)
    except (TypeError, ValueError):  # some are uniform, or wider
        return np.array([spread(value, bits) for value in values])


def collapse(value: Array) -> Value:
    """An `int` if all lanes agree, which makes whatever is computed from it much faster."""
    raw, size = value.tobytes(), value.itemsize
    return value.item(0) if raw[size:] == raw[:-size] else value


def blend(mask: int, chosen: Value, other: Value, bits: int) -> Value:
    """`chosen` in the lanes of `mask`, and `other` in the rest."""
    if bits == 1:
        return chosen & mask | other & ~mask
    if chosen.__class__ is int:
        if other.__class__ is int and chosen == other:
            return chosen
        chosen = UNSIGNED[bits].type(chosen)
    return np.where(flags_of(mask), chosen, other)


def signed(value: int, bits: int) -> int:
    return value - (value >> bits - 1 << bits)


def ranges(numbers: Sequence[int]) -> str:
    """
    >>> ranges([0, 1, 2, 5])
    '0-2, 5'
    """
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def name_lanes(mask: int) -> str:
    return f"{'lanes' if mask & mask - 1 else 'lane'} {ranges(lanes_of(mask))}"
