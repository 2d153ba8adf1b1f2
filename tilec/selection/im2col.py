"""Loads a tile of an image's patch matrix by TMA's im2col mode, in place of a gather.

In that mode TMA walks through the pixels of a box in an [N, H, W, C] tensor, along W, then H, then N. It reads each at
one offset, the filter's tap. Legal if a copy's indices are the digits of such a walk, which the simplifier proves by
joining them again. So a convolution that spells out its indices is loaded as `T.im2col` is.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tilec.analysis.moves import tile_load
from tilec.hardware import tma
from tilec.hardware.targets import Feature
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Var, as_int, linear, terms_of
from tilec.ir.scheduled import TensorCopy
from tilec.ir.stmt import Parallel, store
from tilec.layout.shared import SharedLayout
from tilec.selection.copies import tensor_copy

_LIMIT = 128  # the box's corners lie less than this from the image's, and the taps less than twice this apart
_LARGEST_STRIDE = 8


class _Axis(NamedTuple):
    """An index along H or W, which is `lower + stride * pixel + tap`."""

    lower: int
    stride: int
    pixel: Expr
    tap: Expr

    @property
    def pixels(self) -> int:
        return int(self.pixel.hi) + 1

    def upper(self, extent: int) -> int:
        """The last pixel, counted from the image's last."""
        return self.lower + self.stride * (self.pixels - 1) - (extent - 1)


def im2col_copy(loop: Parallel, layout: SharedLayout, context: Context) -> TensorCopy | None:
    move = tile_load(loop)
    if move is None or move.condition != TRUE or len(move.src.args) != 4 or len(loop.vars) != 2:
        return None
    (n, y, x, c), (row, column), image = move.src.args, loop.vars, move.src.buffer
    height, width = (as_int(extent) for extent in image.shape[1:3])
    if not (height and width and context.target.has(Feature.WGMMA)) or image.root.address is not None:
        return None
    walking = n.variables.union([row], *(t.variables for at in (y, x) for t in terms_of(at)[0] if row in t.variables))
    down, across = _axis(y, walking), _axis(x, walking)
    if down is None or across is None or row in c.variables or any(column in at.variables for at in (n, y, x)):
        return None
    if row in ((n * down.pixels + down.pixel) * across.pixels + across.pixel - row).variables:
        return None
    walk = tma.Im2col(
        (across.lower, down.lower), (across.upper(width), down.upper(height)), (across.stride, down.stride)
    )
    if not all(-_LIMIT <= corner < _LIMIT for corner in (*walk.lower, *walk.upper)):
        return None

    # But for the walk, it is the box of so many pixels along W from the first.
    n, y, x = (at.substitute({row: row * 0}) for at in (n, y - down.tap, x - across.tap))
    as_box = replace(loop, body=(store(move.dst, image[n, y, x + row, c], loop.loc),))
    copy = tensor_copy(as_box, layout, context)
    if isinstance(copy, str) or copy.box[:-1] != loop.shape[:1]:
        return None
    return replace(copy, im2col=walk, taps=(across.tap, down.tap))


def _axis(index: Expr, walking: frozenset[Var]) -> _Axis | None:
    """The terms in the variables that are `walking` number the pixel, and the others the tap."""
    own = {term: factor for term, factor in terms_of(index)[0].items() if term.variables & walking}
    stride = math.gcd(*own.values()) or 1
    pixel = linear(((term, factor // stride) for term, factor in own.items()), 0, index.dtype)
    shift = index - pixel * stride
    if index.reads_memory or pixel.lo < 0 or math.isinf(pixel.hi) or stride > _LARGEST_STRIDE:
        return None
    return _Axis(int(shift.lo), stride, pixel, shift - int(shift.lo)) if shift.hi - shift.lo < 2 * _LIMIT else None
