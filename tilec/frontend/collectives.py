"""Barriers, and functions of the values that several threads hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilec.dtypes import DType, int32, uint32, uint64
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import error, here, named, operation
from tilec.frontend.reducers import combine
from tilec.frontend.scalar import Scalar, condition, convert, index, to_expr
from tilec.ir.expr import Expr, as_int
from tilec.ir.stmt import Barrier, Collective, ReduceKind

__all__ = [
    "activemask", "all_sync", "any_sync", "ballot", "ballot_sync", "match_all_sync", "match_any_sync", "shfl_down",
    "shfl_sync", "shfl_up", "shfl_xor", "sync_threads", "sync_warp", "syncthreads_and", "syncthreads_count",
    "syncthreads_or", "warp_reduce_bitand", "warp_reduce_bitor", "warp_reduce_max", "warp_reduce_min",
    "warp_reduce_sum",
]  # fmt: skip

_FULL = 0xFFFFFFFF
_WARP = 32
_BARRIERS = 16


def _collective(name: str, dtype: DType, *args: Expr) -> Scalar:
    result = current().result(name, dtype)
    current().emit(Collective(name, args, result, loc=here()))
    return Scalar(result)


def _mask(mask: Any) -> Expr:
    return convert(index(_FULL if mask is None else mask, "a mask of lanes"), uint32)


def refuse_in_parallel(what: str) -> None:
    if current().in_parallel:
        raise error(f"{what} cannot stand inside T.Parallel, whose iterations do not involve every thread")


@operation
def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """Waits for the block's threads, or for `arrive_count` of them at the barrier with this number."""
    refuse_in_parallel("T.sync_threads")
    number, count = (None if value is None else convert(index(value), int32) for value in (barrier_id, arrive_count))
    if number is not None and (number.hi < 0 or number.lo >= _BARRIERS):
        raise error(f"barriers are numbered from 0 to {_BARRIERS - 1}, not {number!r}")
    if count is not None and (number is None or (as_int(count) or 0) % _WARP or count.hi <= 0):
        raise error(f"arrive_count needs a barrier_id, and is a positive multiple of {_WARP}; it is {count!r}")
    if count is not None and count.lo > (threads := current().kernel().threads):
        raise error(f"this barrier waits for {count!r} threads, but the kernel has {threads}")
    current().emit(Barrier(number, count, loc=here()))


@operation
def sync_warp(mask: Any = None) -> None:
    """A barrier for the lanes of `mask`, by default the whole warp."""
    current().emit(Collective("sync_warp", (_mask(mask),), loc=here()))


def _shuffle(name: str, value: Any, lane: Any, width: Any, mask: Any) -> Scalar:
    held, group = to_expr(value), convert(index(width, "`width`"), int32)
    if as_int(group) not in (None, 1, 2, 4, 8, 16, _WARP):
        raise error(f"a shuffle's width is a power of two up to {_WARP}, not {group!r}")
    return _collective(name, held.dtype, _mask(mask), held, convert(index(lane, "a lane"), int32), group)


@operation
def shfl_sync(value: Any, srcLane: Any, width: Any = _WARP, mask: Any = _FULL) -> Scalar:
    """The value that lane `srcLane` holds."""
    return _shuffle("shfl_idx", value, srcLane, width, mask)


def _relative_shuffle(name: str) -> Callable[..., Scalar]:
    doc = f"CUDA's `__{name}_sync`, with the mask last."
    return named(name, lambda value, delta, width=_WARP, mask=_FULL: _shuffle(name, value, delta, width, mask), doc)


shfl_xor, shfl_down, shfl_up = map(_relative_shuffle, ("shfl_xor", "shfl_down", "shfl_up"))


def _warp_reduction(kind: ReduceKind) -> Callable[[Any], Scalar]:
    def function(value: Any) -> Scalar:
        """Combines the values of a warp's lanes. Every lane gets the result."""
        builder = current()
        refuse_in_parallel(f"T.warp_reduce_{kind}")
        if (threads := builder.kernel().threads) % _WARP:
            raise error(f"T.warp_reduce_{kind} needs whole warps, but the kernel has {threads} threads")
        total: Expr = builder.let(to_expr(value), kind)
        for distance in (16, 8, 4, 2, 1):
            total = builder.let(combine(kind, total, shfl_xor(total, distance).expr), kind)
        return Scalar(total)

    return named(f"warp_reduce_{kind}", function)


warp_reduce_sum, warp_reduce_max, warp_reduce_min = (
    _warp_reduction("sum"),
    _warp_reduction("max"),
    _warp_reduction("min"),
)
warp_reduce_bitand, warp_reduce_bitor = _warp_reduction("bitand"), _warp_reduction("bitor")


@operation
def any_sync(predicate: Any, mask: Any = _FULL) -> Scalar:
    """Whether the predicate holds in any lane of `mask`."""
    return _collective("any", int32, _mask(mask), condition(predicate))


@operation
def all_sync(predicate: Any, mask: Any = _FULL) -> Scalar:
    """Whether the predicate holds in all lanes of `mask`."""
    return _collective("all", int32, _mask(mask), condition(predicate))


@operation
def ballot_sync(predicate: Any, mask: Any = _FULL) -> Scalar:
    """A bit for each lane in which the predicate holds, as a uint64."""
    return _collective("ballot", uint32, _mask(mask), condition(predicate)).astype(uint64)


@operation
def ballot(predicate: Any) -> Scalar:
    """`ballot_sync` over the whole warp."""
    return ballot_sync(predicate)


@operation
def activemask() -> Scalar:
    """A bit for each active lane of the warp, as a uint64."""
    return _collective("activemask", uint32).astype(uint64)


@operation
def match_any_sync(value: Any, mask: Any = _FULL) -> Scalar:
    """The lanes that hold the same value as this one."""
    return _collective("match_any", uint32, _mask(mask), to_expr(value))


@operation
def match_all_sync(value: Any, mask: Any = _FULL) -> Scalar:
    """`mask` if all its lanes hold the same value, and otherwise 0."""
    return _collective("match_all", uint32, _mask(mask), to_expr(value))


def _block_vote(name: str) -> Callable[[Any], Scalar]:
    def function(predicate: Any) -> Scalar:
        """A barrier for the block, which also combines its threads' predicates."""
        refuse_in_parallel(f"T.syncthreads_{name}")
        return _collective(f"block_{name}", int32, condition(predicate))

    return named(f"syncthreads_{name}", function)


syncthreads_count, syncthreads_and, syncthreads_or = map(_block_vote, ("count", "and", "or"))
