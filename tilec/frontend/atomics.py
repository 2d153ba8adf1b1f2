"""Atomic operations, on elements and on tiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from tilec.dtypes import DType, bool_, int32
from tilec.frontend.barriers import issue
from tilec.frontend.buffers import Element, Slice, Tile, as_place, as_slice
from tilec.frontend.builder import current
from tilec.frontend.copies import box_extents, held, over, paired
from tilec.frontend.diagnostics import choice, error, here, hints, named, operation
from tilec.frontend.loops import nest
from tilec.frontend.overlaps import must_read_first
from tilec.frontend.scalar import Scalar, convert, is_scalar, static_bool
from tilec.ir.buffer import Buffer
from tilec.ir.explicit import Semaphore
from tilec.ir.expr import Expr, Load, Var, as_expr, as_int, const
from tilec.ir.stmt import Atomic, Stmt, Store

__all__ = [
    "atomic_add", "atomic_addx2", "atomic_addx4", "atomic_load", "atomic_max", "atomic_min", "atomic_or",
    "atomic_store", "semaphore_signal", "semaphore_wait",
]  # fmt: skip

_Kind = Literal["add", "max", "min", "or", "load", "store"]
_ORDERS = {
    "load": ("relaxed", "consume", "acquire", "seq_cst"),
    "store": ("relaxed", "release", "seq_cst"),
    "": ("relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst"),
}


def _order(kind: _Kind, memory_order: str | None) -> Any:
    order = choice(f"memory_order of T.atomic_{kind}", memory_order or "relaxed", _ORDERS.get(kind, _ORDERS[""]))
    return "acquire" if order == "consume" else order


def _check_target(kind: _Kind, buffer: Buffer) -> None:
    if buffer.scope not in ("global", "shared"):
        raise error(
            f"T.atomic_{kind} works on global or shared memory, not on the {buffer.scope} buffer `{buffer}`",
            "The destination comes first. To combine values in registers, use T.alloc_reducer.",
        )
    dtype: DType = buffer.dtype
    if kind not in ("load", "store") and (dtype is bool_ or (dtype.is_float and (kind == "or" or dtype.bits == 8))):
        raise error(f"T.atomic_{kind} is not defined on {dtype}, the type of `{buffer}`")


def _single(kind: _Kind, place: Load, value: Any, order: str | None, returns: bool) -> Scalar | None:
    _check_target(kind, place.buffer)
    result = current().result("previous", place.dtype) if returns else None
    operand, is_flag = convert(value, place.dtype), kind in ("load", "store")
    current().emit(Atomic(kind, place, operand, _order(kind, order), result, is_flag=is_flag, loc=here()))
    return None if result is None else Scalar(result)


def _update(kind: _Kind, dst: Any, value: Any, memory_order: str | None, return_prev: Any) -> Scalar | None:
    what, returns = f"T.atomic_{kind}", static_bool(return_prev, "return_prev")
    if isinstance(dst, Element) and is_scalar(value):
        return _single(kind, dst.place, value, memory_order, returns)
    read: Callable[[Sequence[Expr]], Any]
    if is_scalar(value) or not as_slice(value, f"the value of {what}").axes:
        target = as_slice(dst, f"the destination of {what}")
        buffers = [target.source]
        if not is_scalar(value):
            value = as_place(value, what)
        uniform = current().snapshot(convert(value, target.dtype))
        extents, read = box_extents(target), lambda at: uniform
    else:
        source, target, extents = paired(value, dst, what)
        buffers, read = [source.source, target.source], source.at
        if must_read_first(source, target, extents):
            read = held(read, buffers, extents)
    if returns:
        raise error(f"{what} on a tile cannot return the old values", "Update single elements in a T.Parallel loop.")
    _check_target(kind, target.source)
    order, loc = _order(kind, memory_order), here()
    over(extents, buffers, lambda at: [Atomic(kind, target.at(at), convert(read(at), target.dtype), order, loc=loc)])
    return None


def _read_modify_write(kind: _Kind) -> Callable[..., Scalar | None]:
    def function(
        dst: Any,
        value: Any,
        memory_order: str | None = None,
        return_prev: bool = False,
        use_tma: bool = False,
        annotations: Mapping[str, Any] | None = None,
    ) -> Scalar | None:
        """Atomically updates an element, or a tile by the rules of `T.copy`; a scalar `value` is broadcast.

        It is relaxed by default. For an element, `return_prev` returns the old value.
        """
        hints(f"atomic_{kind}", annotations, "use_tma")
        return _update(kind, dst, value, memory_order, return_prev)

    return named(f"atomic_{kind}", function)


atomic_add, atomic_max = _read_modify_write("add"), _read_modify_write("max")
atomic_min, atomic_or = _read_modify_write("min"), _read_modify_write("or")


def _run(value: Any, count: int, what: str) -> Callable[[Expr], Load]:
    """The `count` adjacent elements that start at a point, or that a slice names."""
    box = as_slice(value, what)
    if not box.start or (isinstance(value, Slice) and [as_int(box.extents[dim]) for dim in box.axes] != [count]):
        raise error(f"{what} must be {count} adjacent elements, not `{value!r}`")
    if not isinstance(value, Slice):
        ones = (as_expr(1),) * (len(box.start) - 1)
        box = Slice(box.source, box.start, (*ones, as_expr(count)), (*(False for _ in ones), True))
    box.check_inside()
    return lambda offset: box.at([offset])


def _add_several(count: int, dst: Any, value: Any, return_prev: Any) -> Tile | None:
    builder, loc, what = current(), here(), f"T.atomic_addx{count}"
    lane = Var.counter("lane", count)
    place = _run(dst, count, f"the destination of {what}")(lane)
    _check_target("add", place.buffer)
    addend = convert(_run(value, count, f"the value of {what}")(lane), place.dtype)
    body: list[Stmt] = [Atomic("add", place, addend, loc=loc)]
    previous = None
    if static_bool(return_prev, "return_prev"):
        previous, old = builder.allocate("previous", [count], place.dtype, "local"), Var("old", place.dtype)
        body = [Atomic("add", place, addend, result=old, loc=loc), Store(previous[(lane,)], old, loc=loc)]
    builder.emit(*nest([lane], [as_expr(count)], body, loc, "vectorized"))
    return None if previous is None else Tile(previous)


@operation
def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Tile | None:
    """Adds two adjacent elements, from the ones named. The old values come back as a local array."""
    return _add_several(2, dst, value, return_prev)


@operation
def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Tile | None:
    """Adds four adjacent elements, from the ones named. The old values come back as a local array."""
    return _add_several(4, dst, value, return_prev)


def _element(value: Any, what: str) -> Load:
    if as_slice(value, what).axes:
        raise error(f"{what} must be one element, not `{value!r}`")
    return as_place(value, what)


@operation
def atomic_load(src: Any, memory_order: str = "seq_cst") -> Scalar | None:
    """Loads one element atomically."""
    place = _element(src, "the source of T.atomic_load")
    return _single("load", place, const(0, place.dtype), memory_order, returns=True)


@operation
def atomic_store(dst: Any, value: Any, memory_order: str = "seq_cst") -> None:
    """Stores one element atomically."""
    _single("store", _element(dst, "the destination of T.atomic_store"), value, memory_order, returns=False)


def _semaphore(what: str, counter: Any, tensor: Any, signals: Expr | None) -> None:
    place, guarded = _element(counter, f"the counter of {what}"), as_slice(tensor, f"the tensor of {what}").source
    if place.buffer.scope != "global" or guarded.scope != "global" or place.dtype is not int32:
        raise error(f"{what} takes an element of a global int32 tensor, and the global tensor that it guards")
    issue(what, Semaphore(place, guarded, signals, loc=here()))


@operation
def semaphore_wait(counter: Any, tensor: Any, signals: Any) -> None:
    """Waits until `counter`, which starts at 0, has had so many `signals`. They must come from earlier blocks.

    This block's later accesses to `tensor` then follow those that the others made before they signalled. Zero the
    counter before each launch. A signal adds 32 to it.
    """
    _semaphore("T.semaphore_wait", counter, tensor, convert(signals, int32))


@operation
def semaphore_signal(counter: Any, tensor: Any) -> None:
    """Says that this block's accesses to `tensor` so far are done. See `semaphore_wait`."""
    _semaphore("T.semaphore_signal", counter, tensor, None)
