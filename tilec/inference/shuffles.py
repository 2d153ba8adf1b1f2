"""Plans a change of layout by shuffles, where every element stays within its warp. Narrow ones travel in words."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilec.hardware.targets import WARP
from tilec.layout.fragment import FragmentLayout, Table, fit_digits

MOST_SHUFFLES_A_REGISTER = 2  # beyond this, shared memory is cheaper
MOST_REGISTERS = 128
WORD = 4  # bytes


class Shuffle(NamedTuple):
    """Each lane fetches one word of the source from another."""

    word: int
    lanes: tuple[int, ...]


class Pick(NamedTuple):
    """Takes bytes from the result of a shuffle. For each lane, the selector of `__byte_perm(so_far, result)`."""

    shuffle: Shuffle
    selectors: tuple[int, ...]


KEEP, TAKE = 0x3210, 0x7654  # the selectors of a whole operand


@dataclass(frozen=True)
class Exchange:
    """For each word of the target, the picks that make it. A word is a register, if elements are that wide."""

    per_word: int
    words: tuple[tuple[Pick, ...], ...]

    @property
    def shuffles(self) -> list[Shuffle]:
        return list(dict.fromkeys(pick.shuffle for picks in self.words for pick in picks))


def _sources(src: FragmentLayout, dst: FragmentLayout) -> tuple[Table, Table] | None:
    """For each of a warp's [lane, register], the lane and the register that it comes from, if all warps agree."""
    if src.shape != dst.shape or dst.threads % WARP or dst.registers > MOST_REGISTERS or dst.overhangs:
        return None
    registers = src.register_of(dst.flat).reshape(-1, WARP, dst.registers)
    lanes = (src.first_holder(dst.flat) % WARP).reshape(registers.shape)
    warps = np.arange(len(lanes))[:, None, None] * WARP
    if (lanes != lanes[0]).any() or (registers != registers[0]).any():
        return None
    return (lanes[0], registers[0]) if src.holds(warps + lanes, dst.flat.reshape(lanes.shape)).all() else None


@functools.lru_cache(maxsize=256)
def packed_for(src: FragmentLayout, dst: FragmentLayout, itemsize: int) -> FragmentLayout:
    """`src` with its registers in such an order that those which one shuffle could carry share a word."""
    per_word = WORD // itemsize
    if per_word <= 1 or (sources := _sources(src, dst)) is None:
        return src
    lanes, registers = sources
    cargo: dict[tuple[int, bytes], set[int]] = {}
    for register in range(dst.registers):
        cargo.setdefault((register // per_word, lanes[:, register].tobytes()), set()).update(registers[:, register])
    order = list(dict.fromkeys(register for together in cargo.values() for register in sorted(together)))
    packed = FragmentLayout.from_elements(src.shape, src.elements[:, order]) if len(order) == src.registers else None
    return packed or src


@functools.lru_cache(maxsize=256)
def plan_exchange(src: FragmentLayout, dst: FragmentLayout, itemsize: int) -> Exchange | None:
    """None if elements leave their warps, or if shared memory would be cheaper."""
    if (sources := _sources(src, dst)) is None:
        return None
    lanes, registers = sources
    per_word = max(WORD // itemsize, 1)
    if src.registers % per_word or dst.registers % per_word:
        per_word = 1
    width = WORD // per_word  # bytes of a selector that one element takes
    words = []
    for first in range(0, dst.registers, per_word):
        selectors: dict[Shuffle, Table] = {}
        for place in range(per_word):
            word, part = np.divmod(registers[:, first + place], per_word)
            for option in sorted(set(word.tolist())):
                shuffle = Shuffle(option, tuple(lanes[:, first + place].tolist()))
                selector = selectors.setdefault(shuffle, np.tile(np.arange(WORD), (WARP, 1)))
                taken = WORD + part[:, None] * width + np.arange(width)
                selector[word == option, place * width : (place + 1) * width] = taken[word == option]
        words.append(_picks(selectors))
    exchange = Exchange(per_word, tuple(words))
    if len(exchange.shuffles) > MOST_SHUFFLES_A_REGISTER * dst.registers or max(map(len, words)) > 2 * per_word:
        return None
    tables = {table for picks in words for pick in picks for table in (pick.selectors, pick.shuffle.lanes)}
    return exchange if all(fit_digits(np.array(table)[:, None]) is not None for table in tables) else None


def _picks(selectors: dict[Shuffle, Table]) -> tuple[Pick, ...]:
    """The first shuffle's result is taken whole, and the second pick moves its bytes into place."""
    shuffles, tables = list(selectors), list(selectors.values())
    if len(tables) > 1:
        tables[1] = np.where(tables[1] >= WORD, tables[1], tables[0] % WORD)
        tables[0] = np.tile(WORD + np.arange(WORD), (WARP, 1))
    nibbles = 16 ** np.arange(WORD)
    return tuple(Pick(x, tuple((table @ nibbles).tolist())) for x, table in zip(shuffles, tables, strict=True))
