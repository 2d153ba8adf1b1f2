"""TVM's spellings of allocations, shuffles, barriers, pointers and the all-reduce."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilec.dtypes import DType, uint32
from tilec.frontend import collectives
from tilec.frontend.buffers import Address, Tile, as_place, write
from tilec.frontend.builder import current
from tilec.frontend.control import Guard
from tilec.frontend.diagnostics import choice, error, here, hints, named, operation
from tilec.frontend.element_types import as_dtype
from tilec.frontend.kernel import get_thread_bindings
from tilec.frontend.memory import alloc_fragment, alloc_global, alloc_local, alloc_shared, flat_view
from tilec.frontend.scalar import Scalar, condition, convert, static_int, to_expr
from tilec.hardware.targets import WARP
from tilec.ir.expr import Expr, Load, Var, as_expr, cast, const, op, select
from tilec.ir.stmt import Barrier, For, Store

__all__ = [
    "alloc_buffer", "attr", "block", "comm_reducer", "func_attr", "likely", "reads", "sblock", "tvm_access_ptr",
    "tvm_storage_sync", "tvm_thread_allreduce", "tvm_thread_invariant", "tvm_warp_activemask", "tvm_warp_shuffle",
    "tvm_warp_shuffle_down", "tvm_warp_shuffle_up", "tvm_warp_shuffle_xor", "type_annotation", "writes",
]  # fmt: skip

Axis = tuple[int, int]  # how many threads it has, and how far apart their numbers are


def _shuffle(name: str, function: Callable[..., Scalar]) -> Callable[..., Scalar]:
    return named(
        name,
        lambda mask, value, lane, width, warp_size=WARP, dtype=None: function(value, lane, width, mask),
        f"`T.{function.__name__}`, with the mask first.",
    )


tvm_warp_shuffle = _shuffle("tvm_warp_shuffle", collectives.shfl_sync)
tvm_warp_shuffle_up = _shuffle("tvm_warp_shuffle_up", collectives.shfl_up)
tvm_warp_shuffle_down = _shuffle("tvm_warp_shuffle_down", collectives.shfl_down)
tvm_warp_shuffle_xor = _shuffle("tvm_warp_shuffle_xor", collectives.shfl_xor)
likely = named("likely", lambda cond: cond, "Returns its argument.")
tvm_thread_invariant = named("tvm_thread_invariant", lambda cond: cond, "Returns its argument.")


@operation
def tvm_warp_activemask(dtype: Any = None) -> Scalar:
    """`T.activemask`, as a uint32."""
    return collectives.activemask().astype(uint32)


@operation
def tvm_storage_sync(storage_scope: str, dtype: Any = None) -> None:
    """`T.sync_threads` for "shared", and `T.sync_warp` for "warp"."""
    if choice("the scope of T.tvm_storage_sync", storage_scope, ("warp", "shared", "shared.dyn")) == "warp":
        collectives.sync_warp()
    else:
        collectives.sync_threads()


@operation
def alloc_buffer(shape: Any, dtype: Any = "float32", scope: str = "global") -> Tile:
    """The `T.alloc_` function of this scope."""
    allocators: dict[str, Callable[[Any, Any], Tile]] = {
        "global": alloc_global, "shared": alloc_shared, "shared.dyn": alloc_shared,
        "local": alloc_local, "local.fragment": alloc_fragment,
    }  # fmt: skip
    return allocators[choice("the scope of T.alloc_buffer", scope, allocators)](shape, dtype)


@operation
def type_annotation(dtype: Any) -> DType:
    """The element type, for `T.tvm_access_ptr`."""
    return as_dtype(dtype)


@operation
def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: Any, dtype: Any = None) -> Address:
    """The address `offset` elements of the type `ptype` into a buffer's `.data`.

    `rw_mask` is 1 to read, 2 to write, or 3 for both.
    """
    if not isinstance(data, Address):
        raise error(f"T.tvm_access_ptr takes a buffer's `.data`, not `{data!r}`")
    buffer, element = data.place.buffer, as_dtype(ptype)
    is_plain = element is buffer.dtype and buffer.scope != "global"
    return (Tile(buffer) if is_plain else flat_view(buffer, element)).access_ptr(rw_mask, offset)


@operation
def func_attr(attrs: Mapping[str, Any]) -> None:
    """Accepted, with no effect."""
    hints("func_attr", attrs, "global_symbol", "tir.noalias", "tirx.noalias")


# The compiler finds a block's accesses itself.
sblock = block = named("sblock", lambda name="", no_realize=False: Guard(True), "A `with` block that has no effect.")
reads = named("reads", lambda *regions: None, "Accepted, with no effect.")
writes = named("writes", lambda *regions: None, "Accepted, with no effect.")


@dataclass(frozen=True)
class CommReducer:
    """`combiner(*xs, *ys)` joins two tuples of values, in any order, and gives back `xs` if `ys` is `identity`."""

    combiner: Callable[..., Any]
    identity: tuple[Any, ...]

    def join(self, xs: Sequence[Expr], ys: Sequence[Expr]) -> list[Expr]:
        joined = self.combiner(*map(Scalar, xs), *map(Scalar, ys))
        joined = joined if isinstance(joined, tuple | list) else [joined]
        if len(joined) != len(xs):
            raise error(f"the reducer's function gives {len(joined)} values, but there are {len(xs)} to reduce")
        return [current().let(convert(value, x.dtype), "joined") for value, x in zip(joined, xs, strict=True)]


@operation
def comm_reducer(combiner: Callable[..., Any], identity: Sequence[Any]) -> CommReducer:
    """A combining function and its identities, for `T.tvm_thread_allreduce`."""
    if not callable(combiner) or not isinstance(identity, tuple | list):
        raise error("T.comm_reducer takes a function and a list of identities", "Such as: lambda x, y: x + y, [0.0]")
    return CommReducer(combiner, tuple(identity))


@operation
def attr(node: Any, attr_key: str, value: Any) -> Guard:
    """With "reduce_scope", names the reducer of the all-reduces that follow.

    "async_scope" is an older way to ask for cp.async. The stores in its block run as they are written.
    """
    if attr_key == "reduce_scope" and isinstance(node, CommReducer):
        current().kernel("T.attr").all_reducer = node
    elif attr_key != "async_scope":
        raise error(f"T.attr belongs to TVM, and tilec does not know {attr_key!r} for `{node!r}`")
    return Guard(True)


@operation
def tvm_thread_allreduce(count: Any, *args: Any, dtype: Any = None) -> None:
    """`(n, *values, condition, *results, *axes)` combines n values over the threads that differ only in `axes`.

    Each of them gets the results. One whose condition fails contributes the identity.
    """
    builder, n = current(), static_int(count, "the number of values", least=1)
    reducer = builder.kernel("T.tvm_thread_allreduce").all_reducer
    if not isinstance(reducer, CommReducer) or len(reducer.identity) != n:
        way_out = 'Put it in `with T.attr(T.comm_reducer(function, identities), "reduce_scope", 0):`.'
        raise error(f"T.tvm_thread_allreduce needs a reducer of {n} values", way_out)
    if len(args) < 2 * n + 2:
        raise error(f"T.tvm_thread_allreduce takes {n} values, a condition, {n} results and a thread's coordinates")
    collectives.refuse_in_parallel("T.tvm_thread_allreduce")
    takes_part, axes = condition(args[n]), _axes(args[2 * n + 1 :])
    results = [as_place(result, "a result of T.tvm_thread_allreduce") for result in args[n + 1 : 2 * n + 1]]
    values: list[Expr] = []
    for value, neutral in zip(map(to_expr, args[:n]), reducer.identity, strict=True):
        values.append(builder.let(select(takes_part, value, convert(neutral, value.dtype)), "own"))
    distances, axes = _split_at_warps(axes)
    values = _across_lanes(values, distances, reducer)
    for result, value in zip(results, _through_shared(values, axes, reducer) if axes else values, strict=True):
        write(result, value)


def _axes(coordinates: Sequence[Any]) -> list[Axis]:
    extents, known = current().kernel().thread_extents, [binding.expr for binding in get_thread_bindings()]
    given = [to_expr(coordinate) for coordinate in coordinates]
    if unknown := [expr for expr in given if expr not in known]:
        raise error(
            f"T.tvm_thread_allreduce runs along a thread's x, y or z, and `{unknown[0]!r}` is none of them",
            "Pass T.get_thread_binding(dim), and shape the block with `threads=(x, y)`.",
        )
    return [(extent, math.prod(extents[:dim])) for dim, extent in enumerate(extents) if known[dim] in given]


def _split_at_warps(axes: Sequence[Axis]) -> tuple[list[int], list[Axis]]:
    """The distances of the shuffles that stay within a warp, and what is left of the axes after them."""
    has_whole_warps = current().kernel().threads % WARP == 0
    distances, left = [], []
    for extent, stride in axes:
        while has_whole_warps and extent % 2 == 0 and WARP % (2 * stride) == 0:
            distances.append(stride)
            extent, stride = extent // 2, stride * 2
        if extent > 1:
            left.append((extent, stride))
    return distances, left


def _across_lanes(values: list[Expr], distances: Sequence[int], reducer: CommReducer) -> list[Expr]:
    builder, varying = current(), sum(distances)
    mask: Expr = const(-1, uint32)
    if builder.in_control_flow and varying != WARP - 1:  # the warp's other groups may not be here
        group = sum(1 << lane for lane in range(WARP) if lane & varying == lane)
        first = op("and", builder.kernel().thread, WARP - 1 - varying)
        mask = op("shl", const(group, uint32), cast(first, uint32))
    for distance in reversed(distances):
        values = reducer.join(values, [collectives.shfl_xor(value, distance, mask=mask).expr for value in values])
    return values


def _through_shared(values: list[Expr], axes: Sequence[Axis], reducer: CommReducer) -> list[Expr]:
    """Every thread leaves its values in shared memory, and then joins those of its group in one order."""
    builder, loc = current(), here()
    draft = builder.kernel()
    tiles = [builder.allocate("partial", (draft.threads,), value.dtype, "shared") for value in values]
    totals = [Load(builder.allocate("total", (), value.dtype, "local")) for value in values]
    builder.emit(*(Store(tile[draft.thread,], value, loc=loc) for tile, value in zip(tiles, values, strict=True)))
    builder.emit(Barrier(loc=loc))

    def member(number: Expr) -> list[Expr]:
        thread: Expr = draft.thread
        for extent, stride in axes:
            thread += (number % extent - draft.thread // stride % extent) * stride
            number //= extent
        return [tile[thread,] for tile in tiles]

    def assign(new: Sequence[Expr]) -> None:
        builder.emit(*(Store(total, value, loc=loc) for total, value in zip(totals, new, strict=True)))

    assign(member(as_expr(0)))
    others = as_expr(math.prod(extent for extent, _ in axes) - 1)
    builder.open("loop", [other := Var.counter("other", others)])
    assign(reducer.join(totals, member(other + 1)))
    builder.append(For(other, others, builder.close(), loc=loc), Barrier(loc=loc))
    return list(totals)
