"""The buffers that the emitters take."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilec.dtypes import DType
from tilec.frontend.barriers import as_int32
from tilec.frontend.buffers import Element, Slice, as_slice
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import error, here
from tilec.frontend.scalar import Scalar
from tilec.ir.buffer import PRIVATE_SCOPES, Region, flatten
from tilec.ir.expr import Expr, Var, as_expr, as_int
from tilec.ir.stmt import For
from tilec.layout import Fragment


def to_buffer_region(obj: Any) -> Slice:
    """The region of a whole buffer, a slice or one element."""
    return as_slice(obj, "a region")


def registers(
    value: Any, dtype: DType, first: Expr, count: int, layout: Callable[[Any], Fragment]
) -> tuple[Region, Expr]:
    """`count` registers from `first` of a local array, or of a fragment, which gets `layout` unless it has one."""
    box = as_slice(value, "an operand in registers")
    array, draft = box.source, current().kernel("an atom")
    if array.scope not in PRIVATE_SCOPES or array.dtype.storage is not dtype.storage:
        raise error(
            f"this atom needs a local array or a fragment of {dtype}, but `{array}` is {array.scope} {array.dtype}"
        )
    if array.scope == "local":
        first, size = first + as_int32(flatten(box.start, array.extents), "an index"), array.size
    elif not box.is_whole or array.base is not None:
        raise error(f"an atom takes a whole fragment, not the slice or view `{box!r}`", "Choose by the atom's indices.")
    else:
        if array not in draft.fragments:
            draft.fragments[array] = layout(box), here()
        size = math.prod(draft.fragments[array][0].get_output_shape())
    if (last := (first.hi if math.isfinite(first.hi) else max(first.lo, 0)) + count) > size:
        raise error(f"this atom reaches element {last - 1} of `{array}`, of which a thread has {size}")
    return array.whole(), first


def matrix(value: Any, corner: Sequence[Expr | int], extents: Sequence[int], what: str) -> Region:
    """The part at `corner` of a buffer, a slice, or what starts at an element, in its last dimensions."""
    box = as_slice(value, what)
    leading = len(box.start) - len(extents)
    if box.source.scope not in ("shared", "global") or leading < 0:
        raise error(f"{what} must be shared or global, with {len(extents)} dimensions, unlike `{box!r}`")
    if any(as_int(extent) != 1 for extent in box.extents[:leading]):
        raise error(f"{what} must be a matrix, unlike `{box!r}`", "Index the leading dimensions, as in S[stage, :, :].")
    start = (*box.start[:leading], *(at + move for at, move in zip(box.start[leading:], corner, strict=True)))
    for dim, (move, extent) in enumerate(zip(map(as_expr, corner), extents, strict=True), leading):
        room = box.source.shape[dim] - box.start[dim] if isinstance(value, Element) else box.extents[dim]
        reach = (move.hi if math.isfinite(move.hi) else 0) + extent
        if box.source.scope == "shared" and reach > room.hi:
            raise error(f"the emitter needs {reach} elements in dimension {dim} of `{box!r}`, which has {room!r}")
    return Region(box.source, start, (1,) * leading + tuple(extents))


def unroll(names: Iterable[str], extents: Sequence[int], body: Callable[..., None]) -> None:
    """Traces `body` inside a nest of unrolled loops."""
    builder = current()
    variables = [Var.counter(name, extent) for name, extent in zip(names, extents, strict=True)]
    builder.open("loop", variables)
    body(*map(Scalar, variables))
    block = builder.close()
    for var, extent in zip(variables[::-1], extents[::-1], strict=True):
        block = (For(var, as_expr(extent), block, "unrolled", loc=here()),)
    builder.append(*block)
