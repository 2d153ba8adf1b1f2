"""Reductions and scans of tiles."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

from tilec.dtypes import DType, bool_, float32, int32
from tilec.frontend.buffers import Slice, Tile, as_slice
from tilec.frontend.builder import current
from tilec.frontend.copies import box_extents, copy, fill, over
from tilec.frontend.diagnostics import choice, error, here, hints, named, operation
from tilec.frontend.gemm import refuse_in_parallel
from tilec.frontend.loops import nest
from tilec.frontend.reducers import combine, identity
from tilec.frontend.scalar import Scalar, condition, convert, static_bool, static_int
from tilec.ir.expr import ZERO, Expr, Load, Var, as_expr, as_int, eq, op, select
from tilec.ir.stmt import Reduce, ReduceKind, Scan, Store, squeezed, store

__all__ = [
    "all_of", "any_of", "cummax", "cumsum", "reduce", "reduce_absmax", "reduce_abssum", "reduce_argmax",
    "reduce_argmin", "reduce_bitand", "reduce_bitor", "reduce_bitxor", "reduce_max", "reduce_min", "reduce_sum",
]  # fmt: skip

_LONGEST_CHAIN = 16  # elements that any_of and all_of test in one expression


def _axis(box: Slice, dim: Any, what: str) -> int:
    """The buffer's dimension that `dim` means. It counts the dimensions that the slice keeps."""
    dims = [axis for axis, cut in enumerate(box.is_sliced) if cut]
    number = static_int(dim, "`dim`")
    if len(dims) <= number < len(box.start):  # it can only be counting the buffer's dimensions
        return number
    if not -len(dims) <= number < len(dims):
        raise error(f"{what} cannot run along dim={number} of `{box!r}`, which has the shape {list(box.shape)}")
    return dims[number]


def _without_ones(extents: Sequence[int]) -> list[int]:
    return [extent for extent in extents if extent != 1]


def _check_result(source: Slice, target: Slice, dim: Any, what: str) -> None:
    axis = _axis(source, dim, what)
    kept = _without_ones([extent for at, extent in enumerate(source.region(what).extents) if at != axis])
    if kept != _without_ones(target.region(what).extents):
        raise error(
            f"{what} of `{source!r}`, with shape {list(source.shape)}, along dim={dim} "
            f"gives the shape {kept or [1]}, but `{target!r}` has {list(target.shape)}"
        )


@operation
def reduce(
    buffer: Any,
    out: Any,
    reduce_type: ReduceKind,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """Reduces one dimension of `buffer` into `out`. Both are shared tiles or fragments, or both are local.

    Args:
        out: Has the shape of `buffer` without `dim`, or with 1 there.
        reduce_type: "sum", "max", "min", "abssum", "absmax", "bitand", "bitor" or "bitxor".
        clear: If false, the old value of `out` is included, once.
        nan_propagate: Whether a NaN wins a maximum or minimum. By default it is ignored.
    """
    what = f"T.reduce_{choice('reduce_type', reduce_type, get_args(ReduceKind))}"
    hints("reduce", annotations, "enable_fadd2")  # a packed instruction, which changes no result
    static_int(batch, "`batch`", least=1)
    source, target = as_slice(buffer, f"the source of {what}"), as_slice(out, f"the destination of {what}")
    axis, src, dst = _axis(source, dim, what), source.region(what), target.region(what)
    _check_result(source, target, dim, what)
    if reduce_type.startswith("bit") and (src.buffer.dtype.is_float or dst.buffer.dtype.is_float):
        raise error(f"{what} needs integers, but is given {src.buffer.dtype} and {dst.buffer.dtype}")
    scopes = {src.buffer.scope, dst.buffer.scope}
    statement = Reduce(
        reduce_type,
        src,
        dst,
        axis,
        static_bool(clear, "`clear`"),
        static_bool(nan_propagate, "nan_propagate"),
        loc=here(),
    )
    if scopes == {"local"}:
        _reduce_in_thread(statement)
    elif scopes <= {"shared", "fragment"}:
        refuse_in_parallel(what)
        current().emit(statement)
    else:
        raise error(
            f"{what} cannot go from the {src.buffer.scope} `{src.buffer}` to the {dst.buffer.scope} `{dst.buffer}`",
            "Each side is a fragment or a shared tile, or both are local. T.copy moves the data.",
        )


def _wide(dtype: DType) -> DType:
    return float32 if dtype.is_float and dtype.bits < 32 else dtype.storage


def _reduce_in_thread(reduction: Reduce) -> None:
    builder, loc = current(), reduction.loc
    src, dtype = reduction.src, reduction.dst.buffer.dtype
    kind: Any = reduction.kind.removeprefix("abs")
    total = Load(builder.allocate("total", (), _wide(dtype), "local"))
    at = [Var.counter("i", extent) if extent != 1 else as_expr(0) for extent in src.extents]
    step = Var.counter("k", src.extents[reduction.dim])
    at[reduction.dim] = step
    outer = [(var, as_expr(n)) for var, n in zip(at, src.extents, strict=True) if isinstance(var, Var) and var != step]
    result = squeezed(reduction.dst, [var for var, _ in outer])
    value = convert(convert(src.at(at), dtype), total.dtype)
    if reduction.kind.startswith("abs"):
        value = abs(Scalar(value)).expr
    combined = combine(kind, total, value)
    if total.dtype.is_float and kind != "sum" and reduction.nan_propagate:
        combined = select(op("or", op("isnan", total), op("isnan", value)), op("add", total, value), combined)
    first = identity(kind, total.dtype) if reduction.clear else result
    loop = nest([step], [as_expr(src.extents[reduction.dim])], [Store(total, combined, loc=loc)], loc, "serial")
    body = [store(total, first, loc), *loop, store(result, total, loc)]
    builder.emit(*nest([var for var, _ in outer], [n for _, n in outer], body, loc, "serial"))


def _reduction(kind: ReduceKind) -> Callable[..., None]:
    def function(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: Mapping[str, Any] | None = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear, batch, nan_propagate, annotations)

    function.__doc__ = f'`T.reduce` with reduce_type="{kind}".'
    return named(f"reduce_{kind}", function)


reduce_sum, reduce_max, reduce_min = _reduction("sum"), _reduction("max"), _reduction("min")
reduce_abssum, reduce_absmax = _reduction("abssum"), _reduction("absmax")
reduce_bitand, reduce_bitor, reduce_bitxor = _reduction("bitand"), _reduction("bitor"), _reduction("bitxor")


def _find_extreme(kind: ReduceKind, buffer: Any, out: Any, dim: Any, values: Any, nan_propagate: Any) -> None:
    """Two reductions: to the extreme, and to the least position that holds it."""
    builder, loc, what = current(), here(), f"T.reduce_arg{kind}"
    source, target = as_slice(buffer, f"the source of {what}"), as_slice(out, f"the destination of {what}")
    axis, src = _axis(source, dim, what), source.region(what)
    length, kept = src.extents[axis], _without_ones(src.extents[:axis] + src.extents[axis + 1 :])
    if not target.dtype.is_integer or target.dtype.highest < length - 1:
        raise error(f"{what} gives positions up to {length - 1}, which `{target!r}`, of {target.dtype}, cannot hold")
    results = [target] if values is None else [target, as_slice(values, f"`values` of {what}")]
    for box in results:
        _check_result(source, box, dim, what)
    if src.buffer.scope not in ("local", "shared", "fragment"):
        raise error(f"{what} cannot read the {src.buffer.scope} `{src.buffer}`", "T.copy it into a fragment first.")
    if src.buffer.scope != "local":
        refuse_in_parallel(what)

    scope, name = "local" if src.buffer.scope == "local" else "fragment", src.buffer.name
    extreme = builder.allocate(f"{name}_{kind}", kept or [1], _wide(source.dtype), scope)
    shape = [n for at, n in enumerate(src.extents) if n != 1 or at == axis]
    along = len(_without_ones(src.extents[:axis]))
    positions = builder.allocate(f"{name}_positions", shape, int32, scope)
    first = builder.allocate(f"{name}_first", extreme.extents, int32, scope)

    def mark(at: Sequence[Expr]) -> list[Store]:
        others = [*at[:along], *at[along + 1 :]]
        value = convert(squeezed(src, at if length > 1 else others), extreme.dtype)
        is_extreme = eq(value, extreme[others or [ZERO]])
        if value.dtype.is_float and nan_propagate:
            is_extreme = op("or", is_extreme, op("isnan", value))
        return [store(positions[at], select(is_extreme, at[along], length), loc)]

    def finish(at: Sequence[Expr]) -> list[Store]:
        position = first[at or [ZERO]]  # past the end if all are NaN
        found = select(eq(position, length), 0, position), extreme[at or [ZERO]]
        return [store(box.at(at), value, loc) for box, value in zip(results, found, strict=False)]

    whole_source = dataclasses.replace(source, is_sliced=(True,) * len(src.extents))
    reduce(whole_source, Tile(extreme), kind, axis, nan_propagate=nan_propagate)
    over(positions.shape, [positions], mark)
    reduce(Tile(positions), Tile(first), "min", along)
    over([as_expr(n) for n in kept], [first, *(box.source for box in results)], finish)


@operation
def reduce_argmax(buffer: Any, out: Any, dim: int = -1, values: Any = None, nan_propagate: bool = False) -> None:
    """The position of the first maximum along `dim`, into integers of any scope.

    `values`, if given, gets the maxima. NaN is ignored, or with `nan_propagate` wins, as in torch.
    """
    _find_extreme("max", buffer, out, dim, values, nan_propagate)


@operation
def reduce_argmin(buffer: Any, out: Any, dim: int = -1, values: Any = None, nan_propagate: bool = False) -> None:
    """As `reduce_argmax`, for the first minimum."""
    _find_extreme("min", buffer, out, dim, values, nan_propagate)


def _scan(kind: Literal["sum", "max"], src: Any, dst: Any, dim: Any, reverse: Any) -> None:
    what = f"T.cum{kind}"
    refuse_in_parallel(what)
    source = as_slice(src, f"the source of {what}")
    target = source if dst is None else as_slice(dst, f"the destination of {what}")
    for box in (source, target):
        if box.source.scope not in ("shared", "fragment"):
            raise error(f"{what} works on shared tiles and fragments, not on the {box.source.scope} `{box.source}`")
    axis = _axis(source, dim, what)
    if any(as_int(extent) is None for extent in (*source.extents, *target.extents)):
        _scan_ragged(kind, source, target, axis, reverse)
        return
    regions = source.region(what), target.region(what)
    if _without_ones(regions[0].extents) != _without_ones(regions[1].extents):
        raise error(
            f"{what} needs equal shapes, but `{source!r}` has {source.shape} and `{target!r}` has {target.shape}"
        )
    current().emit(Scan(kind, *regions, axis, static_bool(reverse, "`reverse`"), loc=here()))


def _scan_ragged(kind: Literal["sum", "max"], source: Slice, target: Slice, axis: int, reverse: Any) -> None:
    """A scan over run-time extents goes through a tile of the largest ones, padded with the identity."""
    builder = current()
    bounds = [int(min(n.hi, full)) for n, full in zip(source.extents, source.source.extents, strict=True)]
    padded = builder.allocate(f"{source.source.name}_scan", bounds, target.dtype, "shared")
    part = Slice(padded, (as_expr(0),) * len(bounds), source.extents, source.is_sliced)
    fill(Tile(padded), Scalar(identity(kind, target.dtype)))
    copy(source, part)
    whole = padded.whole()
    builder.emit(Scan(kind, whole, whole, axis, static_bool(reverse, "`reverse`"), loc=here()))
    copy(part, target)


@operation
def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """Inclusive running sums along `dim`, in place unless `dst` is given."""
    hints("cumsum", annotations)
    _scan("sum", src, dst, dim, reverse)


@operation
def cummax(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """Inclusive running maxima along `dim`, in place unless `dst` is given."""
    hints("cummax", annotations)
    _scan("max", src, dst, dim, reverse)


def _test_elements(name: Literal["and", "or"], buffer: Any) -> Scalar:
    builder, loc = current(), here()
    box = as_slice(buffer, "what T.any_of or T.all_of tests")
    extents, neutral = box_extents(box), as_expr(name == "and")
    if all(as_int(n) is not None for n in extents) and math.prod(n.hi for n in extents) <= _LONGEST_CHAIN:
        points = itertools.product(*([as_expr(at) for at in range(int(n.hi))] for n in extents))
        tests: list[Expr] = [condition(box.at(point)) for point in points]
        return Scalar(functools.reduce(lambda a, b: op(name, a, b), tests, neutral))
    verdict = Load(builder.allocate("verdict", (), bool_, "local"))
    at = [Var.counter("i", extent) for extent in extents]
    step = Store(verdict, op(name, verdict, condition(box.at(at))), loc=loc)
    builder.emit(Store(verdict, neutral, loc=loc), *nest(at, extents, [step], loc, "serial"))
    return Scalar(verdict)


@operation
def any_of(buffer: Any) -> Scalar:
    """Whether some element of a buffer or a slice is not zero."""
    return _test_elements("or", buffer)


@operation
def all_of(buffer: Any) -> Scalar:
    """Whether no element of a buffer or a slice is zero."""
    return _test_elements("and", buffer)
