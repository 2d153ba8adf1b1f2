"""Copies and fills. Each becomes a loop around one store."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilec.dtypes import Coded
from tilec.frontend.annotate import fragment_layout
from tilec.frontend.buffers import ONE, Element, Slice, Tile, as_slice, storable
from tilec.frontend.builder import current
from tilec.frontend.coded import CodedBuffer, pair_stores, stores, with_atomic_reads
from tilec.frontend.diagnostics import choice, error, here, hints, operation, warn
from tilec.frontend.loops import nest, optional_count
from tilec.frontend.overlaps import must_read_first
from tilec.frontend.scalar import index, is_scalar, static_int
from tilec.frontend.spans import with_plain_spans
from tilec.frontend.vector_values import Vector
from tilec.ir import stmt
from tilec.ir.buffer import Buffer
from tilec.ir.expr import ZERO, Expr, Load, Var, all_of, as_int, le, lt, op, select, terms_of
from tilec.ir.stmt import Stmt

__all__ = ["c2d_im2col", "clear", "copy", "fill", "im2col", "transpose"]

_NEARNESS = {"global": 0, "shared": 1, "tmem": 1, "fragment": 2, "local": 2}
_UNCLIPPED = ("global", "tmem")  # an access to a tensor tests its own bounds, and tensor memory moves in whole boxes
EVICTION = (None, "evict_normal", "evict_first", "evict_last")
Read = Callable[[Sequence[Expr]], Expr]
Body = Callable[[Sequence[Expr]], Iterable[Stmt]]


def over(
    extents: Sequence[Expr], buffers: Iterable[Buffer], body: Body, per_thread: bool = False, **fields: Any
) -> None:
    """Emits `body` for every point of a box. The threads share the points, unless each has buffers of its own."""
    builder, loc = current(), here()
    if any(extent.hi <= 0 for extent in extents):
        return
    variables = [Var.counter("ijklmn"[dim % 6], extent) for dim, extent in enumerate(extents)]
    block = tuple(body(variables))
    # `clipped` keeps a box from passing a tile's end; this keeps it from starting before the tile does.
    indices = (at for use in stmt.accesses(block) if use.buffer.scope not in _UNCLIPPED for at in use.indices or ())
    inside = all_of(dict.fromkeys(le(0, at) for at in indices if not at.variables.isdisjoint(variables)))
    block = stmt.guarded(inside, block, loc)
    if per_thread or builder.in_parallel or any(buffer.scope == "local" for buffer in buffers):
        builder.emit(*nest(variables, extents, block, loc, "vectorized"))
        return
    if not extents:
        variables, extents = [Var.counter("i", 1)], [ONE]
    if (layout := fields.pop("layout", None)) is not None:
        fields["layout"] = fragment_layout(layout, extents, "this copy")
    builder.emit(stmt.Parallel(tuple(variables), tuple(extents), block, loc=loc, **fields))


def clipped(extents: Sequence[Expr], *boxes: Slice) -> list[Expr]:
    """The extents along the boxes' axes, cut short where one might otherwise reach beyond a tile."""
    result = list(extents)
    for box in boxes:
        if box.source.scope not in _UNCLIPPED:
            for position, dim in enumerate(box.axes):
                result[position] = op("min", result[position], box.source.shape[dim] - box.start[dim])
    return result


def box_extents(box: Slice) -> list[Expr]:
    box.check_inside()
    return clipped([box.extents[dim] for dim in box.axes], box)


def _grown(corner: Slice, other: Slice) -> Slice:
    """The box at a point, with the other operand's extents on its last dimensions."""
    rank, extents = len(corner.start), other.extents
    is_tile_of_slice = corner.source.scope != "global" and not all(other.is_sliced)
    if any(as_int(extent) != 1 for extent in extents[: max(len(extents) - rank, 0)]) or (
        is_tile_of_slice
        and any(n.lo > full.hi for n, full in zip(extents[::-1], corner.source.shape[::-1], strict=False))
    ):
        extents = tuple(extents[dim] for dim in other.axes)
        if len(extents) > rank:
            raise error(f"`{other!r}` has {len(extents)} dimensions, but `{corner.source}` has only {rank}")
    extents = ((ONE,) * rank + extents)[len(extents) :]
    box = Slice(corner.source, corner.start, extents, tuple(as_int(extent) != 1 for extent in extents))
    _check_axes(box)
    return box


def _check_axes(box: Slice) -> None:
    """Warns of a point whose box overhangs a dimension, while an earlier index moves by just that extent."""
    for dim in box.axes:
        extent, full = as_int(box.extents[dim]), as_int(box.source.shape[dim])
        if extent is None or full is None or extent <= full:
            continue
        for earlier in range(dim):
            if earlier not in box.axes and extent in terms_of(box.start[earlier])[0].values():
                extents = list(box.extents)
                extents[earlier], extents[dim] = extents[dim], ONE
                meant = Slice(box.source, box.start, tuple(extents), tuple(as_int(n) != 1 for n in extents))
                warn(
                    f"this copy spans {extent} elements of dimension {dim} of `{box.source}`, which has only {full}, "
                    f"while the index of dimension {earlier} steps by {extent}",
                    f"A point is the corner of a box over the last dimensions. You may mean `{meant!r}`.",
                )
                return


def _gaps(first: Sequence[Expr], second: Sequence[Expr]) -> list[Expr]:
    return [with_plain_spans(x) - with_plain_spans(y) for x, y in zip(first, second, strict=True)]


def _are_equal(first: Sequence[Expr], second: Sequence[Expr]) -> bool:
    return len(first) == len(second) and all(as_int(gap) == 0 for gap in _gaps(first, second))


def paired(src: Any, dst: Any, what: str) -> tuple[Slice, Slice, list[Expr]]:
    """The two boxes of a copy, whose axes pair up in order, and the extents to go over."""
    source, target = as_slice(src, f"the source of {what}"), as_slice(dst, f"the destination of {what}")
    if isinstance(src, Element) and not isinstance(dst, Element):
        source = _grown(source, target)
    elif isinstance(dst, Element) and not isinstance(src, Element):
        target = _grown(target, source)
    read, written = ([box.extents[dim] for dim in box.axes] for box in (source, target))
    sizes = f"`{source!r}` has the extents {read}, and `{target!r}` has {written}"
    if len(read) != len(written):
        raise error(
            f"{what} needs as many dimensions on both sides, but {sizes}", "Extents of 1 are left out of the count."
        )
    source_decides = _NEARNESS[source.source.scope] >= _NEARNESS[target.source.scope]
    extents = read if source_decides else written
    gaps = _gaps(read, written)
    if isinstance(src, Tile) and isinstance(dst, Tile) and any(gap.lo > 0 or gap.hi < 0 for gap in gaps):
        raise error(f"{what} of whole buffers needs equal shapes, but {sizes}", "Slice the larger one.")
    if not source_decides and any(gap.lo > 0 for gap in gaps):
        raise error(f"the source of {what} is larger than its destination: {sizes}", "Slice the source.")
    for box in (source, target):
        moved = dict(zip(box.axes, extents, strict=True))
        dataclasses.replace(box, extents=tuple(moved.get(dim, ONE) for dim in range(len(box.start)))).check_inside()
    if not _are_equal(read, written):
        ignored = target if source_decides else source
        warn(f"{what} moves {extents} elements, though {sizes}", f"The end of `{ignored!r}` is ignored.")
    return source, target, clipped(extents, source, target)


def _put(
    read: Read, target: Slice, extents: Sequence[Expr], buffers: Iterable[Buffer], per_thread: bool, **fields: Any
) -> None:
    """Sets each element of a box. Where two share a byte, one iteration sets both if it can."""
    loc, last = here(), len(target.start) - 1
    is_packed = isinstance(target.source, CodedBuffer) and target.source.is_packed
    may_pair = is_packed and last in target.axes and fields.get("layout") is None

    def both(at: Sequence[Expr]) -> list[Stmt]:
        first, second = ([*at[:-1], at[-1] * 2 + half] for half in (0, 1))
        return pair_stores(target.at(first), read(first), read(second), loc)

    if may_pair and dataclasses.replace(target, extents=(*target.extents[:-1], extents[-1])).has_whole_bytes:
        over([*extents[:-1], extents[-1] // 2], buffers, both, per_thread, **fields)
    else:
        over(
            extents,
            buffers,
            lambda at: with_atomic_reads(tuple(stores(target.at(at), read(at), loc))),
            per_thread,
            **fields,
        )


def _move(
    read: Read,
    source: Buffer,
    target: Slice,
    extents: Sequence[Expr],
    overlaps: bool,
    per_thread: bool = False,
    **fields: Any,
) -> None:
    buffers = (source, target.source)
    if overlaps:
        _put(held(read, buffers, extents, per_thread), target, extents, buffers, per_thread)
    else:
        _put(read, target, extents, buffers, per_thread, **fields)


def held(read: Read, buffers: Sequence[Buffer], extents: Sequence[Expr], per_thread: bool = False) -> Read:
    """Reads a box of the first of `buffers` into registers, where stores to the others cannot change it."""
    builder, loc, source = current(), here(), buffers[0]
    if any(math.isinf(extent.hi) for extent in extents):
        raise error(
            f"the two sides may overlap in `{source.root}`, and their extents have no bound", "Copy through a tile."
        )
    private = per_thread or builder.in_parallel or source.scope == "local"
    shape = [max(int(extent.hi), 1) for extent in extents]
    dtype = source.dtype.read_as if isinstance(source.dtype, Coded) else source.dtype
    spare = builder.allocate(f"{source.name}_moved", shape, dtype, "local" if private else "fragment")
    over(extents, buffers, lambda at: stores(spare[at], read(at), loc), per_thread)
    return spare.__getitem__


@operation
def copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: Mapping[str, Any] | None = None,
    loop_layout: Any = None,
) -> None:
    """Copies between any two scopes, and converts the type.

    Each side is a buffer, a slice, or the element at which the copy starts. Out-of-bounds elements of a global tensor
    read as 0 and are not written. The keywords only affect speed.
    """
    given = hints("copy", annotations, "coalesced_width", "disable_tma", "eviction_policy", "prefer_instruction")
    instruction = given.get("prefer_instruction", prefer_instruction)
    choice("prefer_instruction", instruction, (None, "tma", "cp_async", "sync"))
    source, target, extents = paired(src, dst, "T.copy")
    _move(
        source.at, source.source, target, extents, must_read_first(source, target, extents),
        max_vector=optional_count(given.get("coalesced_width", coalesced_width), "coalesced_width"),
        allow_tma=not given.get("disable_tma", disable_tma) and instruction in (None, "tma"),
        eviction=choice("eviction_policy", given.get("eviction_policy", eviction_policy), EVICTION) or "evict_normal",
        layout=loop_layout,
    )  # fmt: skip


def _fill(box: Slice, value: Any, per_thread: bool) -> None:
    filler = current().snapshot(storable(value, box.dtype))
    _put(lambda at: filler, box, box_extents(box), [box.source], per_thread)


@operation
def fill(buffer: Any, value: Any) -> None:
    """Sets every element of a buffer or a slice."""
    _fill(as_slice(buffer, "what T.fill sets"), value, per_thread=False)


@operation
def clear(buffer: Any) -> None:
    """Zeroes a buffer or a slice."""
    fill(buffer, 0)


def _move_vector(target: Slice, value: Any) -> None:
    """`A[0:4] = B[4:8]`, or a scalar for each element. The thread that runs it moves it all."""
    if is_scalar(value):
        _fill(target, value, per_thread=True)
        return
    source = value.in_registers() if isinstance(value, Vector) else as_slice(value, "what a slice is assigned")
    if not _are_equal(*([box.extents[dim] for dim in box.axes] for box in (source, target))):
        raise error(f"`{source!r}` cannot be assigned to `{target!r}`, since their extents differ")
    source, target, extents = paired(source, target, "an assignment")
    _move(source.at, source.source, target, extents, must_read_first(source, target, extents, True), per_thread=True)


Tile.move_vector = staticmethod(_move_vector)


@operation
def transpose(src: Any, dst: Any) -> None:
    """Copies with the last two dimensions swapped."""
    source, target = as_slice(src, "the source of T.transpose"), as_slice(dst, "the destination of T.transpose")
    dims = [dim for dim, cut in enumerate(source.is_sliced) if cut]
    if len(dims) < 2:
        raise error(f"T.transpose needs two dimensions to swap, but `{source!r}` has {len(dims)}")
    order = [dim for dim in (*dims[:-2], dims[-1], dims[-2]) if dim in source.axes]
    extents = [target.extents[dim] for dim in target.axes]
    if not _are_equal(extents, [source.extents[dim] for dim in order]):
        raise error(
            f"the transpose of `{source!r}`, with shape {list(source.shape)}, "
            f"does not have the shape {list(target.shape)} of `{target!r}`"
        )
    limits = dict(zip(source.axes, box_extents(source), strict=True))
    target.check_inside()

    def read(at: Sequence[Expr]) -> Load:
        return source.at([at[order.index(dim)] for dim in source.axes])

    extents = clipped([limits[dim] for dim in order], target)
    overlaps = source.source.root is target.source.root or current().may_overlap(source.source, target.source)
    _move(read, source.source, target, extents, overlaps)


@operation
def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
) -> None:
    """Fills `col` with one tile of an NHWC image's patch matrix.

    The matrix has a row for each (n, y, x) and a column for each (ky, kx, c). `nhw_step` and `c_step` number the tile.
    """
    builder = current()
    image, target = as_slice(img, "the image of T.im2col"), as_slice(col, "the destination of T.im2col")
    if not image.is_whole or len(image.start) != 4 or image.source.scope != "global":
        raise error(f"T.im2col needs a whole global tensor [N, H, W, C], not `{image!r}`, of shape {list(image.shape)}")
    if len(target.axes) != 2:
        raise error(f"T.im2col fills a tile of two dimensions, but `{target!r}` has the shape {list(target.shape)}")
    kernel, stride, dilation = (
        static_int(n, "a kernel, stride or dilation", least=1) for n in (kernel, stride, dilation)
    )
    pad = static_int(pad, "`pad`", least=0)
    _, height, width, channels = image.extents
    out_h, out_w = ((size + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for size in (height, width))
    rows, columns = (target.extents[dim] for dim in target.axes)
    top, left = builder.snapshot(index(nhw_step)) * rows, builder.snapshot(index(c_step)) * columns

    def read(at: Sequence[Expr]) -> Expr:
        row, column = top + at[0], left + at[1]
        y = row // out_w % out_h * stride + column // channels // kernel * dilation - pad
        x = row % out_w * stride + column // channels % kernel * dilation - pad
        # Columns past the last patch must be zero too, and an image with the number -1 does not exist.
        exists = all_of([le(ZERO, column), lt(column, channels * (kernel * kernel))])
        return Load(image.source, [select(exists, row // (out_h * out_w), -1), y, x, column % channels])

    eviction = choice("eviction_policy", eviction_policy, EVICTION) or "evict_normal"
    _move(
        read,
        image.source,
        target,
        box_extents(target),
        builder.may_overlap(image.source, target.source),
        eviction=eviction,
    )


c2d_im2col = im2col
