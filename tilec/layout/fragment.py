"""Which thread holds which element of a tile, and in which register."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilec.math import cdiv

Table = NDArray[np.int64]


class Digit(NamedTuple):
    """One digit of a thread or register number: it moves `step` along dimension `dim`. With no step it replicates."""

    extent: int
    dim: int = 0
    step: int = 0


def merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """The canonical spelling: no digit of extent 1, and neighbours joined where one continues the other."""
    result: list[Digit] = []
    for extent, dim, step in digits:
        dim = dim if step else 0
        if result and result[-1].dim == dim and result[-1].step * result[-1].extent == step:
            result[-1] = result[-1]._replace(extent=result[-1].extent * extent)
        elif extent > 1:
            result.append(Digit(extent, dim, step))
    return tuple(result)


def digit_values(number: Any, digits: Sequence[Digit]) -> list[Any]:
    """The digits of `number`, which may be an int, an array or an expression."""
    values, stride = [], 1
    for digit in digits:
        values.append(number // stride % digit.extent)
        stride *= digit.extent
    return values


def fit_digits(table: Table) -> tuple[Digit, ...] | None:
    """Digits that give `table[n] - table[0]` for each row n, if there are any.

    >>> fit_digits(np.array([[0], [8], [16], [1], [9], [17]]))
    (Digit(extent=3, dim=0, step=8), Digit(extent=2, dim=0, step=1))
    """
    digits = []
    while len(table) > 1:
        move = table[1] - table[0]
        if np.count_nonzero(move) > 1:
            return None
        for extent in (n for n in range(2, len(table) + 1) if len(table) % n == 0):
            if (np.diff(table.reshape(len(table) // extent, extent, -1), axis=1) == move).all():
                break
        else:
            return None
        digits.append(Digit(extent, int(np.abs(move).argmax()) if move.any() else 0, int(move.sum())))
        table = table[::extent]
    return merged(digits)


@dataclass(frozen=True)
class FragmentLayout:
    """Maps (thread, register) to an element, as mixed-radix digits, fastest first.

    An element outside `shape` is overhang: nothing reads or writes that register.

    >>> layout = FragmentLayout.of((16, 24), [(4, 1, 2), (8, 0, 1)], [(2, 1, 1), (2, 0, 8), (3, 1, 8)])
    >>> layout.element(thread=5, register=10)
    (9, 18)
    """

    shape: tuple[int, ...]
    thread_digits: tuple[Digit, ...]
    register_digits: tuple[Digit, ...]
    origin: tuple[int, ...]

    @staticmethod
    def of(
        shape: Sequence[int],
        thread: Iterable[tuple[int, int, int]],
        register: Iterable[tuple[int, int, int]],
        origin: Sequence[int] | None = None,
    ) -> FragmentLayout:
        thread_digits, register_digits = (merged(Digit(*digit) for digit in part) for part in (thread, register))
        return FragmentLayout(tuple(shape), thread_digits, register_digits, tuple(origin or (0,) * len(shape)))

    @staticmethod
    def replicated(shape: Sequence[int], threads: int) -> FragmentLayout:
        """Every thread holds everything, in row-major order."""
        return FragmentLayout.of(shape, [(threads, 0, 0)], [(n, dim, 1) for dim, n in enumerate(shape)][::-1])

    @staticmethod
    def from_elements(shape: Sequence[int], elements: Table) -> FragmentLayout | None:
        """The layout with element `elements[thread, register]`, if digits can spell it."""
        origin = elements[0, 0]
        if not np.array_equal(elements, elements[:, :1] + elements[:1] - origin):
            return None
        thread, register = fit_digits(elements[:, 0]), fit_digits(elements[0])
        if thread is None or register is None:
            return None
        layout = FragmentLayout.of(shape, thread, register, origin.tolist())
        return layout if layout.is_one_to_one() else None

    def is_one_to_one(self) -> bool:
        """Whether the digits that replicate are the only way for two places to hold one element."""
        if not all(digit.step for digit in self.register_digits):
            return False
        held = self.flat[self.is_first_replica]
        return len(np.unique(held[held >= 0])) == np.count_nonzero(held >= 0)

    @property
    def threads(self) -> int:
        return math.prod(digit.extent for digit in self.thread_digits)

    @property
    def registers(self) -> int:
        return math.prod(digit.extent for digit in self.register_digits)

    @property
    def replicas(self) -> int:
        return math.prod(digit.extent for digit in self.thread_digits if not digit.step)

    def element(self, thread: Any, register: Any) -> tuple[Any, ...]:
        """Works on ints, arrays and expressions alike."""
        indices: list[Any] = list(self.origin)
        for number, digits in ((thread, self.thread_digits), (register, self.register_digits)):
            for value, digit in zip(digit_values(number, digits), digits, strict=True):
                if digit.step:
                    indices[digit.dim] = indices[digit.dim] + value * digit.step
        return tuple(indices)

    def replica_digits(self, thread: Any) -> list[Any]:
        """These are all 0 in the first holder of each element."""
        values = digit_values(thread, self.thread_digits)
        return [value for value, digit in zip(values, self.thread_digits, strict=True) if not digit.step]

    @cached_property
    def is_first_replica(self) -> NDArray[np.bool_]:
        return np.asarray(sum(self.replica_digits(np.arange(self.threads)), np.zeros(self.threads)) == 0)

    @cached_property
    def elements(self) -> Table:
        """[thread, register, dimension]"""
        table = np.empty((self.threads, self.registers, len(self.shape)), np.int64)
        for dim, indices in enumerate(self.element(np.arange(self.threads)[:, None], np.arange(self.registers))):
            table[..., dim] = indices
        return table

    @cached_property
    def flat(self) -> Table:
        """[thread, register]: the row-major number of the element, or -1 for overhang."""
        return flat_index(self.elements, self.shape)

    @property
    def is_exact(self) -> bool:
        """Whether a layout that covers its shape has no place to spare."""
        return self.threads * self.registers == math.prod(self.shape) * self.replicas

    @property
    def overhangs(self) -> bool:
        return bool((self.flat < 0).any())

    @property
    def covers_shape(self) -> bool:
        return len(np.unique(self.flat[self.flat >= 0])) == math.prod(self.shape)

    @cached_property
    def _places(self) -> tuple[Table, Table]:
        """For each element, its first holder and its register; -1 where nothing holds it, and at position -1."""
        holder, register = np.full((2, math.prod(self.shape) + 1), -1)
        threads, registers = np.nonzero((self.flat >= 0) & self.is_first_replica[:, None])
        holder[self.flat[threads, registers]], register[self.flat[threads, registers]] = threads, registers
        return holder, register

    def first_holder(self, flat: Table) -> Table:
        return self._places[0][flat]

    def register_of(self, flat: Table) -> Table:
        """The register of each element, in whichever threads hold it."""
        return self._places[1][flat]

    def holds(self, threads: Table, flat: Table) -> NDArray[np.bool_]:
        return np.asarray((flat >= 0) & (self.flat[threads, self.register_of(flat)] == flat))

    def over(self, threads: int) -> FragmentLayout | None:
        """The same layout for a multiple of its threads, of which the further ones hold replicas."""
        copies, rest = divmod(threads, self.threads)
        digits = [*self.thread_digits, Digit(copies)]
        return None if rest else FragmentLayout.of(self.shape, digits, self.register_digits, self.origin)

    def without(self, dim: int) -> FragmentLayout:
        """The layout of a reduction along `dim`: the threads that differed only there now hold replicas."""

        def moved(digit: Digit) -> Digit:
            return Digit(digit.extent) if digit.dim == dim else digit._replace(dim=digit.dim - (digit.dim > dim))

        registers = [moved(digit) for digit in self.register_digits if digit.dim != dim]
        shape, origin = (sides[:dim] + sides[dim + 1 :] for sides in (self.shape, self.origin))
        return FragmentLayout.of(shape, map(moved, self.thread_digits), registers, origin)

    def along(self, dim: int) -> FragmentLayout:
        """The same elements in each thread, with those that are neighbours along `dim` in its first registers."""
        rest, run = list(self.register_digits), 1
        while digit := next((digit for digit in rest if digit.dim == dim and digit.step == run), None):
            rest.remove(digit)
            run *= digit.extent
        return FragmentLayout.of(self.shape, self.thread_digits, [Digit(run, dim, 1), *rest], self.origin)

    def transposed(self) -> FragmentLayout:
        thread, register = (
            [digit._replace(dim=1 - digit.dim) for digit in digits]
            for digits in (self.thread_digits, self.register_digits)
        )
        return FragmentLayout.of(self.shape[::-1], thread, register, self.origin[::-1])

    def __str__(self) -> str:
        axes = ("row", "column") if len(self.shape) == 2 else [f"axis {dim}" for dim in range(len(self.shape))]

        def spell(digits: Sequence[Digit]) -> str:
            words = (f"{n} by {axes[dim]} {step}" if step else f"{n} replicas" for n, dim, step in digits)
            return ", ".join(words) or "1"

        return f"threads: {spell(self.thread_digits)}; registers: {spell(self.register_digits)}"


def flat_index(elements: Table, shape: Sequence[int]) -> Table:
    """Row-major numbers of the indices along the last axis; -1 for those outside `shape`."""
    flat = np.zeros(elements.shape[:-1], np.int64)
    inside = np.ones(elements.shape[:-1], bool)
    for dim, extent in enumerate(shape):
        flat = flat * extent + elements[..., dim]
        inside &= (elements[..., dim] >= 0) & (elements[..., dim] < extent)
    return np.where(inside, flat, -1)


def coalesced(
    shape: Sequence[int], threads: int, vector: int = 1, order: Sequence[int] | None = None
) -> FragmentLayout:
    """Spreads any shape over any number of threads, `vector` adjacent elements at a time.

    `order` lists the dimensions from the contiguous one outwards. Threads that are left over hold replicas.

    >>> print(coalesced((3, 229), 128))
    threads: 128 by column 1; registers: 2 by column 128, 3 by row 1
    """
    order = list(range(len(shape)))[::-1] if order is None else order
    if not order:
        return FragmentLayout.replicated(shape, threads)
    units = [vector] + [1] * (len(order) - 1)
    counts = [cdiv(shape[dim], unit) for dim, unit in zip(order, units, strict=True)]
    split = _split_threads(counts, threads)
    sides = list(zip(order, units, counts, split, strict=True))
    thread = [(share, dim, unit) for dim, unit, _, share in sides] + [(threads // math.prod(split), 0, 0)]
    register = [(vector, order[0], 1)] + [(cdiv(n, share), dim, unit * share) for dim, unit, n, share in sides]
    return FragmentLayout.of(shape, thread, register)


def _split_threads(counts: Sequence[int], threads: int) -> tuple[int, ...]:
    """Threads along each dimension: few iterations, then one warp along the first, whose rows reduce by shuffles."""

    def splits(counts: Sequence[int], threads: int) -> Iterable[tuple[int, ...]]:
        if not counts:
            yield ()
            return
        for share in (n for n in range(1, threads + 1) if threads % n == 0):
            yield from ((share, *rest) for rest in splits(counts[1:], threads // share))
            if share >= counts[0]:
                break

    def cost(split: tuple[int, ...]) -> tuple[float, ...]:
        iterations = math.prod(cdiv(count, share) for count, share in zip(counts, split, strict=True))
        scattered = split[0] < min(counts[0] / 2, 8)  # neighbouring lanes would not fill a memory sector
        return iterations * (2 if scattered else 1), -min(split[0], 32), split[0], *(-share for share in split)

    return min(splits(counts, threads), key=cost)
