"""Recomputes a tile of attention's weights, and their gradients, from what the forward pass kept of each row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tilec.language as T
from tilec.ops.kernels.formula import Formula
from tilec.ops.kernels.scores import LOG2E, Sequences, Variant, is_kept

# The planes of `Stats`, with a number for each query:
OFFSET = 0  # a weight is 2^((score - SHIFT) * unit * LOG2E - OFFSET). Infinite for a row that takes no part
DELTA = 1  # dOut . Out - dLse, over dropout's gain
SHIFT = 2  # the row's peak, if one float cannot hold its log-sum-exp precisely enough; otherwise 0
PRODUCT = 3  # dOut . Out, over dropout's gain
PLANES = 4
PADDING = 128  # a sequence's rows in `Stats` come in multiples of this
_ALONE = 1 - 2**-17  # a weight above this is 1, but for the error of the exponential


def first_pad(at: Sequences) -> Any:
    """`Stats` is [batch, heads, pads, PLANES, PADDING]. Each packed sequence starts a pad, and may waste one."""
    return at.first_query // PADDING + at.n if at.is_packed else 0


def place_in_stats(at: Sequences, h: Any, top: Any, plane: int = 0, row: Any = 0) -> tuple[Any, ...]:
    return at.batch, h, first_pad(at) + top // PADDING, plane, top % PADDING + row


@dataclass(frozen=True)
class Tile:
    """Some scores of head `h`. `place(i, j)` gives an element's column in `stats`, its query and its key."""

    variant: Variant
    at: Sequences
    h: Any
    stats: Any
    place: Callable[[Any, Any], tuple[Any, Any, Any]]
    scale: Any
    mods: tuple[Formula, Formula]
    Seed: Any
    cut: Any
    is_masked: Any = True  # whether the mask_mod may hide any of them

    def scaled(self, product: Any) -> Any:
        return T.ieee_mul(product, self.scale)

    def dropped(self, value: Any, i: Any, j: Any) -> Any:
        """`value`, or 0 where dropout takes this element's weight."""
        if not self.variant.dropout:
            return value
        return T.Select(is_kept(self.Seed[0], self.cut, self.at.n, self.h, *self.place(i, j)[1:]), value, 0.0)

    def counts(self, weight: Any, i: Any, j: Any) -> Any:
        """Whether this element has a say in any result."""
        return T.And(weight != 0, self.stats[OFFSET, self.place(i, j)[0]] != T.infinity("float32"))


@T.macro
def weigh(tile: Tile, score: Any, width: int, is_shifted: Any, modified: Any = None) -> None:
    """Turns products of queries and keys into weights. The keys come in tiles of `width`.

    `modified` receives the results of the score_mod.
    """
    variant, stats, place, at = tile.variant, tile.stats, tile.place, tile.at
    if variant.score_mod:
        for i, j in T.Parallel(*score.shape):
            scaled = tile.scaled(score[i, j])
            score[i, j] = tile.mods[0](scaled, at.n, tile.h, *place(i, j)[1:])
        if modified is not None:
            T.copy(score, modified)
    if is_shifted:
        for i, j in T.Parallel(*score.shape):
            score[i, j] = T.ieee_sub(score[i, j], stats[SHIFT, place(i, j)[0]])
    for i, j in T.Parallel(*score.shape):
        score[i, j] = T.exp2(score[i, j] * (variant.unit(tile.scale) * LOG2E) - stats[OFFSET, place(i, j)[0]])
    for i, j in T.Parallel(*score.shape):
        if not at.in_range(*place(i, j)[1:], width):
            score[i, j] = 0.0
    if variant.mask_mod and tile.is_masked:
        for i, j in T.Parallel(*score.shape):
            score[i, j] = score[i, j] if tile.mods[1](at.n, tile.h, *place(i, j)[1:]) else 0.0


@T.macro
def slope(tile: Tile, d_weight: Any, weight: Any, raw: Any, sums: Mapping[int, Any], is_shifted: Any) -> None:
    """Turns the weights' gradients into those of the scaled scores. These, and the `sums`, lack dropout's gain."""
    stats, place = tile.stats, tile.place
    if is_shifted:
        # Where one key has all the weight, its gradient and PRODUCT cancel. A large scale would magnify the error.
        for i, j in T.Parallel(*weight.shape):
            d_weight[i, j] = T.Select(weight[i, j] > _ALONE, stats[PRODUCT, place(i, j)[0]], d_weight[i, j])
    for i, j in T.Parallel(*weight.shape):
        row, query, key = place(i, j)
        d_weight[i, j] = weight[i, j] * (tile.dropped(d_weight[i, j], i, j) - stats[DELTA, row])
        if tile.variant.score_mod and (tile.counts(weight[i, j], i, j) if sums else weight[i, j] != 0):
            scaled = tile.scaled(raw[i, j])
            arguments = scaled, tile.at.n, tile.h, query, key
            d_weight[i, j] = tile.mods[0].backward(d_weight[i, j], arguments, sums)
