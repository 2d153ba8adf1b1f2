"""The memory that an argument covers, and whether two arguments have an element in common."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tilec.runtime.aliasing.constraints import SIDES, Constraints
from tilec.runtime.aliasing.integers import ONE, Row, combine


class Footprint(NamedTuple):
    """The elements of a tensor that is not empty. `start` is the bytes from the argument's address to the first."""

    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    start: int = 0

    @property
    def steps(self) -> list[tuple[int, int]]:
        """The stride in bytes and the extent, of each axis along which there is more than one element."""
        return [(stride * self.element_bytes, n) for stride, n in zip(self.strides, self.shape, strict=True) if n > 1]

    def is_like(self, other: Footprint) -> bool:
        """Whether, at one address, equal indices and only those would name the same element."""
        is_equal = (self.element_bytes, self.shape, self.start) == (other.element_bytes, other.shape, other.start)
        return is_equal and self.steps == other.steps and not overlaps_itself(self)


@functools.lru_cache(maxsize=1024)
def span(*parts: Footprint) -> range:
    """From the lowest byte to the highest, gaps included."""
    lows, highs = [], []
    for part in parts:
        ends = [stride * (n - 1) for stride, n in part.steps]
        lows.append(part.start + sum(end for end in ends if end < 0))
        highs.append(part.start + sum(end for end in ends if end > 0) + part.element_bytes)
    return range(min(lows), max(highs))


def _element(system: Constraints, footprint: Footprint) -> tuple[list[Row], Row]:
    """The indices and the address of any element."""
    parts = [(system.unknown(0, n - 1), stride) for stride, n in footprint.steps]
    return [index for index, _ in parts], combine(({ONE: footprint.start}, 1), *parts)


@functools.lru_cache(maxsize=1024)
def share_elements(first: Footprint, second: Footprint, distance: int) -> bool:
    """`distance` is the bytes from the first argument's address to the second's."""
    if distance + second.start == first.start:
        return True
    system = Constraints(frozenset())
    (_, one), (_, other) = _element(system, first), _element(system, second)
    system.overlap(one, first.element_bytes, combine((other, 1), ({ONE: distance}, 1)), second.element_bytes)
    return system.may_hold()


@functools.lru_cache(maxsize=1024)
def overlaps_itself(footprint: Footprint) -> bool:
    """
    >>> [overlaps_itself(Footprint(4, (3, 2), strides)) for strides in ((2, 1), (0, 1), (1, 1), (2, 3))]
    [False, True, True, False]
    """
    reach, is_nested = 0, True
    for stride, n in sorted((abs(stride), n) for stride, n in footprint.steps):
        is_nested &= stride > reach
        reach += stride * (n - 1)
    if is_nested:
        return False
    system = Constraints(frozenset())
    (indices, one), (others, other) = (_element(system, footprint) for _ in SIDES)
    system.equal(one, other)
    return any(map(system.may_differ, indices, others))
