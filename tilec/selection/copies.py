"""Says which of the loops that only copy TMA or cp.async can do."""

from __future__ import annotations

import math

from tilec.analysis.moves import is_zero_bits, move_of, tile_load
from tilec.hardware import tma
from tilec.hardware.targets import Feature
from tilec.ir.buffer import Buffer, Region, flatten
from tilec.ir.context import Context
from tilec.ir.expr import TRUE, Expr, Load, Var, all_of, as_int, le, linear, terms_of
from tilec.ir.map_updates import MapUpdate
from tilec.ir.scheduled import TensorCopy
from tilec.ir.stmt import Parallel, walk
from tilec.layout.shared import SharedLayout

SMALLEST_CP_ASYNC = 4  # bytes
MOST_BOXES = 64  # instructions for one copy


def has_plain_edges(tensor: Load, context: Context) -> bool:
    """Whether what lies outside the tensor reads as zero, as the copy engines make it."""
    safe = context.kernel.safe_values.get(tensor.buffer)
    return safe is None or is_zero_bits(safe)


def cp_async_obstacle(loop: Parallel, context: Context) -> str | None:
    move = tile_load(loop)
    if move is None:
        return "it does more than copy, or converts the type"
    if not has_plain_edges(move.src, context):
        return f"`{move.src.buffer.name}` has a safe value other than zero"
    sides = zip(loop.vars, loop.shape, strict=True)
    run = max((min(context.run_length(side, var, n) for side in (move.src, move.dst)) for var, n in sides), default=1)
    if run * move.dst.dtype.bytes < SMALLEST_CP_ASYNC:
        return f"its rows are not made of aligned pieces of {SMALLEST_CP_ASYNC} bytes or more"
    return None


def tensor_copy(
    loop: Parallel, layout: SharedLayout, context: Context, by_hand: bool = False, tests_corner: bool = False
) -> TensorCopy | str:
    """The loop as a TMA copy to or from a tile of this layout, or else why it cannot be one.

    A store faults at a negative coordinate. A caller that `tests_corner` runs it only where `corner_test` holds.
    """
    if not context.target.has(Feature.TMA):
        return f"{context.target} has no TMA"
    if not (context.options.tma and loop.allow_tma):
        return "TMA is switched off"
    move = move_of(loop.body)
    if move is None or move.condition != TRUE or {move.src.buffer.scope, move.dst.buffer.scope} != {"global", "shared"}:
        return "it does more than copy, or converts the type"
    is_load = move.src.buffer.scope == "global"
    outer, inner = (move.src, move.dst) if is_load else (move.dst, move.src)
    tensor, tile = _box(outer, loop), _box(inner, loop, may_merge=True)
    if tensor is None or tile is None or list(tensor[1]) != list(tile[1]):
        return "it gathers or transposes, and TMA moves boxes"
    pairs = tuple(zip(tensor[1].values(), tile[1].values(), strict=True))
    if not pairs or pairs[-1] != (len(outer.args) - 1, len(inner.args) - 1):
        return "it does not run along the last dimension of both sides"
    if inner.buffer.base is not None or layout.formula is not None:
        return f"`{inner.buffer.name}` has no layout that TMA can write"
    if is_load and not has_plain_edges(outer, context):
        return f"`{outer.buffer.name}` has a safe value other than zero"
    if obstacle := _map_obstacle(outer.buffer, by_hand, context) or _tensor_obstacle(tensor[0], is_load, context):
        return obstacle
    if not (is_load or tests_corner) and any(_least(at, context) < 0 for at in tensor[0].start):
        return f"its corner in `{outer.buffer.name}` may be negative"
    box = instruction_box(tile[0], [dim for _, dim in pairs], layout)
    if box is not None and len(set(tile[1].values())) < len(pairs):
        box = _split_sides(box, tensor[0], tile[0], pairs)
    if box is None:
        return f"this part of `{inner.buffer.name}` does not divide into aligned boxes"
    return TensorCopy(tensor[0], tile[0], pairs, box, loop.eviction, loc=loop.loc)


def _box(element: Load, loop: Parallel, may_merge: bool = False) -> tuple[Region, dict[Var, int]] | None:
    """The box that the loop runs through, and the dimension of each of its variables, outermost first.

    If it `may_merge`, several variables can be the digits of one index, other than the last.
    """
    extents = {var: n for var, n in zip(loop.vars, loop.shape, strict=True) if n > 1}
    start, sizes, dims = [], [], dict[Var, int]()
    for dim, index in enumerate(element.args):
        index = index.substitute({var: var * 0 for var in loop.vars if var not in extents})
        moving = [var for var in extents if var in index.variables]
        digits = [extents[var] for var in moving]
        start.append(index - flatten(moving, digits))
        sizes.append(math.prod(digits))
        if len(moving) > 1 and not (may_merge and dim < len(element.args) - 1):
            return None
        if not start[-1].variables.isdisjoint(extents) or not dims.keys().isdisjoint(moving):
            return None
        dims.update(dict.fromkeys(moving, dim))
    return (Region(element.buffer, tuple(start), tuple(sizes)), dims) if len(dims) == len(extents) else None


def _split_sides(
    box: tuple[int, ...], tensor: Region, tile: Region, pairs: tuple[tuple[int, int], ...]
) -> tuple[int, ...] | None:
    """Where several dimensions of the tensor make one of the tile, a box must take all of them at once."""
    sides = []
    for side, (outer, inner) in zip(box, pairs, strict=True):
        is_merged = tensor.extents[outer] < tile.extents[inner]
        if is_merged and side < tile.extents[inner]:
            return None
        sides.append(tensor.extents[outer] if is_merged else side)
    return tuple(sides)


def _map_obstacle(tensor: Buffer, by_hand: bool, context: Context) -> str | None:
    if tensor.root.address is None:
        return None
    if not by_hand:
        is_mapped = context.memory(tensor) is not None  # see schedule.memory.pointer_loads
        return None if is_mapped else f"`{tensor.name}` is made from a pointer, and has no tensor map"
    if any(isinstance(stmt, MapUpdate) and stmt.tensor is tensor for stmt in walk(context.kernel.body)):
        return None
    return f"`{tensor.name}` is made from a pointer; use the tensor that T.update_tensor_map returns for it"


def _tensor_obstacle(region: Region, is_load: bool, context: Context) -> str | None:
    tensor, name = region.buffer, region.buffer.name
    unit = tma.GLOBAL_ALIGNMENT // tensor.dtype.bytes
    if len(tensor.shape) > tma.MAX_RANK:
        return f"`{name}` has more than {tma.MAX_RANK} dimensions"
    if any(as_int(n) == 0 or (n.hi > tma.MAX_EXTENT and n.dtype.bits > 32) for n in tensor.shape):
        return f"an extent of `{name}` is 0, or may pass 2^31"
    if context.base_alignment(tensor) % tma.GLOBAL_ALIGNMENT:
        return f"the address of `{name}` is no multiple of {tma.GLOBAL_ALIGNMENT} bytes"
    if as_int(tensor.steps[-1]) != 1:
        return f"the last dimension of `{name}` is not contiguous"
    if any(
        context.multiple(s) % unit or s.lo < 0 or s.lo * tensor.dtype.bytes >= tma.MAX_STRIDE for s in tensor.steps[:-1]
    ):
        return f"the pitch of `{name}` is no multiple of {tma.GLOBAL_ALIGNMENT} bytes"
    if context.multiple(region.start[-1]) % unit:
        return f"its first column in `{name}` is not known to be a multiple of {tma.GLOBAL_ALIGNMENT} bytes"
    # A store clips its rows only to 16 bytes.
    if not is_load and context.multiple(tensor.shape[-1]) % unit:
        return f"the rows of `{name}` do not end at a multiple of {tma.GLOBAL_ALIGNMENT} bytes"
    return None


def corner_test(store: TensorCopy, context: Context) -> Expr:
    """Holds where no coordinate of the store is negative."""
    return all_of(le(0, at) for at in store.tensor.start if _least(at, context) < 0)


def _least(index: Expr, context: Context) -> float:
    """A lower bound that also sees through a block index counted from the end of a grid of run-time size."""
    terms, offset = terms_of(index)
    last = dict(zip(context.kernel.block, (extent - 1 for extent in context.kernel.grid), strict=True))
    parts = ((last[term] if k < 0 and isinstance(term, Var) and term in last else term, k) for term, k in terms.items())
    return max(index.lo, linear(parts, offset, index.dtype).lo)


def instruction_box(region: Region, dims: list[int], layout: SharedLayout) -> tuple[int, ...] | None:
    """The largest piece of `region` that is dense in the layout and within TMA's limits."""
    shape, rank, size = region.buffer.extents, len(region.extents), layout.itemsize
    box, dense = [1] * rank, True
    for dim in reversed(range(rank)):
        extent = region.extents[dim]
        if layout.panel and dim == rank - 1:
            box[dim] = layout.panel // size
            if extent % box[dim] or region.start[dim].multiple % box[dim]:
                return None
        elif dense:
            box[dim] = max(n for n in range(1, tma.MAX_BOX + 1) if extent % n == 0)
            one_panel = not layout.panel or layout.panel == shape[-1] * size
            dense = box[dim] == shape[dim] and one_panel
    counts = [extent // piece for extent, piece in zip(region.extents, box, strict=True)]
    pieces = [Var.counter("piece", n) * piece if n > 1 else 0 for n, piece in zip(counts, box, strict=True)]
    corner = layout.offset(region.at(pieces).args, swizzled=False)
    if box[-1] * size % tma.GLOBAL_ALIGNMENT or corner.multiple * size % tma.SHARED_ALIGNMENT:
        return None
    return tuple(box[dim] for dim in dims) if math.prod(counts) <= MOST_BOXES else None
