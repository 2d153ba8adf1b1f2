"""Copies whose two sides may share memory. Such a copy reads all of its source before it writes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilec.frontend.buffers import ONE, Slice
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import here
from tilec.ir.expr import Expr, Load, address_of, all_of, le, lt, op
from tilec.ir.stmt import Assert

MOST_HELD = 256  # elements that a thread holds between the reads and the writes, if the overlap is only a possibility


def must_read_first(source: Slice, target: Slice, extents: Sequence[Expr], per_thread: bool = False) -> bool:
    """Whether to pass the elements through registers. A copy too large for that checks that its sides are apart."""
    if not extents:
        return False
    if source.source.root is target.source.root:
        return source.source is not target.source or _boxes_may_overlap(source, target, extents)
    builder = current()
    if not builder.may_overlap(source.source, target.source):
        return False
    threads = 1 if per_thread or builder.in_parallel else builder.kernel().threads
    if math.prod(max(extent.hi, 1) for extent in extents) <= MOST_HELD * threads:
        return True
    _assert_apart(source, target, extents)
    return False


def _boxes_may_overlap(source: Slice, target: Slice, extents: Sequence[Expr]) -> bool:
    if source.start == target.start and source.axes == target.axes:
        return False  # each element goes to its own place
    read, written = (dict(zip(box.axes, extents, strict=True)) for box in (source, target))
    return not any(
        (there - here_ - read.get(dim, ONE)).lo >= 0 or (here_ - there - written.get(dim, ONE)).lo >= 0
        for dim, (here_, there) in enumerate(zip(source.start, target.start, strict=True))
    )


def _assert_apart(source: Slice, target: Slice, extents: Sequence[Expr]) -> None:
    (read_from, read_to), (written_from, written_to) = (_byte_range(box, extents) for box in (source, target))
    are_apart = op("or", le(read_to, written_from), le(written_to, read_from))
    has_elements = all_of(lt(0, extent) for extent in extents)
    message = (
        f"`{source.source}` and `{target.source}` overlap, in a copy that is too large to read before it writes; "
        "copy it piece by piece"
    )
    current().emit(Assert(op("or", are_apart, op("not", has_elements)), message, loc=here()))


def _byte_range(box: Slice, extents: Sequence[Expr]) -> tuple[Expr, Expr]:
    """From the box's first byte to past its last, leaving out what lies beyond the tensor's end."""
    last = box.at([extent - 1 for extent in extents])
    inside = [op("min", index, size - 1) for index, size in zip(last.args, box.source.shape, strict=True)]
    first = box.at([extent * 0 for extent in extents])
    return address_of(first, "r"), address_of(Load(last.buffer, inside), "r") + max(last.dtype.bytes, 1)
