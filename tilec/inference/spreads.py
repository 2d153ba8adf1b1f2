"""The layouts that are tried for a loop which no fragment determines."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilec.hardware.targets import WARP
from tilec.layout.fragment import Digit, FragmentLayout
from tilec.math import cdiv

WIDEST = 16  # elements that a thread holds side by side


@dataclass(frozen=True)
class Spread:
    """Threads in a grid over a shape, each with a block of elements; the grid repeats until it covers the shape.

    >>> rows = Spread.of(FragmentLayout.of((32, 128), [(16, 1, 8), (8, 0, 1)], [(8, 1, 1), (4, 0, 8)]), [1, 0])
    >>> print(rows.with_share(1, 8).layout())
    threads: 8 by column 8, 16 by row 1; registers: 8 by column 1, 2 by column 64, 2 by row 16
    """

    shape: tuple[int, ...]
    threads: int
    order: tuple[int, ...]  # the dimensions, from that of neighbouring lanes outwards
    blocks: tuple[int, ...]  # by dimension: the neighbouring elements of a thread
    shares: tuple[int, ...]  # by dimension: the threads along it. Those that are left over hold replicas
    warps_along: int = 1  # of the first dimension's share, so many are the outermost digit of a thread's number

    @staticmethod
    def of(layout: FragmentLayout, order: Sequence[int]) -> Spread:
        """For a layout from `coalesced`."""
        along = [[d for d in layout.thread_digits if d.step and d.dim == dim] for dim in range(len(layout.shape))]
        blocks = [digits[0].step if digits else 1 for digits in along]
        if not along[order[0]]:
            blocks[order[0]] = math.gcd(layout.shape[order[0]], WIDEST)
        shares = (math.prod(digit.extent for digit in digits) for digits in along)
        return Spread(layout.shape, layout.threads, tuple(order), tuple(blocks), tuple(shares))

    def layout(self) -> FragmentLayout:
        first = self.order[0]
        lanes = self.shares[first] // self.warps_along
        thread = [Digit(lanes if dim == first else self.shares[dim], dim, self.blocks[dim]) for dim in self.order]
        thread += [Digit(self.warps_along, first, lanes * self.blocks[first]), Digit(self.threads // self._busy)]
        register = [Digit(self.blocks[dim], dim, 1) for dim in self.order]
        for dim in self.order:
            span = self.blocks[dim] * self.shares[dim]
            register.append(Digit(cdiv(self.shape[dim], span), dim, span))
        return FragmentLayout.of(self.shape, thread, register)

    @property
    def _busy(self) -> int:
        return math.prod(self.shares)

    def with_share(self, dim: int, share: int) -> Spread:
        """So many threads along `dim`. The others take the rest, with shorter blocks if threads would be idle."""
        blocks, shares = list(self.blocks), [1] * len(self.shape)
        shares[dim] = share
        while blocks[dim] > 1 and blocks[dim] * share > self.shape[dim]:
            blocks[dim] //= 2
        others = [other for other in self.order if other != dim]
        for other in others:
            left = self.threads // math.prod(shares)
            while other == others[-1] and blocks[other] > 1 and blocks[other] * left > self.shape[other]:
                blocks[other] //= 2
            shares[other] = _fewest_for_fewest_steps(cdiv(self.shape[other], blocks[other]), left)
        return replace(self, blocks=tuple(blocks), shares=tuple(shares), warps_along=1)

    def with_block(self, dim: int, block: int) -> Spread:
        blocks = tuple(block if other == dim else old for other, old in enumerate(self.blocks))
        share = _fewest_for_fewest_steps(cdiv(self.shape[dim], block), self.shares[dim])
        return replace(self, blocks=blocks).with_share(dim, share)

    def leaps(self) -> Iterator[Spread]:
        """Each dimension within a thread, and within a warp. Costs drop at these without falling on the way there."""
        for dim in self.order:
            if self.shares[dim] > 1:
                yield self.with_share(dim, 1)
        first = self.order[0]
        if self.shares[first] > WARP and self.threads % WARP == 0:
            yield self.with_share(first, WARP).with_block(first, self._widest(first, WARP))
        lanes = WARP * self.shares[first] // self._busy
        if 0 < lanes < min(self.shares[first], WARP) and self.shares[first] % lanes == 0:
            yield replace(self, warps_along=self.shares[first] // lanes)

    def steps(self) -> Iterator[Spread]:
        """Half or twice the threads along the first dimension, or the elements of a block along it."""
        first = self.order[0]
        share, block = self.shares[first], self.blocks[first]
        if share % 2 == 0:
            yield self.with_share(first, share // 2)
        if self.threads % (2 * share) == 0 and 2 * share <= self.shape[first]:
            yield self.with_share(first, 2 * share)
        if block < WIDEST and self.shape[first] % (2 * block) == 0:
            yield self.with_block(first, 2 * block)
        if block > 1:
            yield self.with_block(first, block // 2)

    def squares(self, dim: int, block: int) -> Iterator[Spread]:
        """Blocks that are vectors along `dim` too, so that a thread transposes its own."""
        first = self.order[0]
        while block > 1 and math.prod(self.shape) < self.threads * self.blocks[first] * block:
            block //= 2
        blocks = tuple(block if other == dim else old for other, old in enumerate(self.blocks))
        for lanes in (4, 8):
            if self.threads % lanes == 0 and block > 1:
                yield replace(self, blocks=blocks).with_share(first, lanes)

    def _widest(self, dim: int, share: int) -> int:
        return max(self.blocks[dim], math.gcd(cdiv(self.shape[dim], share), self.shape[dim], 4))


def _fewest_for_fewest_steps(count: int, threads: int) -> int:
    """The divisor of `threads` that covers `count` items in the fewest steps."""
    return min((n for n in range(1, threads + 1) if threads % n == 0), key=lambda n: cdiv(count, n))
