"""Device loops."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from tilec.dtypes import int32, int64
from tilec.errors import Loc
from tilec.frontend import limits
from tilec.frontend.annotate import fragment_layout
from tilec.frontend.builder import Builder
from tilec.frontend.coded import with_atomic_reads
from tilec.frontend.diagnostics import error, here, hints, operation
from tilec.frontend.scalar import Scalar, condition, index, is_static, static_int
from tilec.frontend.spans import span_of
from tilec.ir import stmt
from tilec.ir.expr import ZERO, Expr, Var, as_expr, as_int, cast, ceildiv, lt, negate, select
from tilec.ir.stmt import Block, For, Forever, Jump, Let, Stmt

__all__ = [
    "Parallel", "Pipelined", "Serial", "Unroll", "Vectorized", "grid", "parallel", "serial", "unroll", "vectorized",
]  # fmt: skip

LoopKind = Literal["serial", "unrolled", "vectorized"]


class Loop(abc.ABC):
    """What `for` runs over to make a device loop."""

    @abc.abstractmethod
    def trace(self, builder: Builder) -> Iterator[Any]:
        """Opens the loop, yields its variables once (never, if it is surely empty), and closes it when resumed."""

    def __iter__(self) -> Iterator[Any]:
        raise error(
            "a device loop must stand directly in a `for` statement of a tile program",
            "Decorate a helper that loops with T.macro. In a comprehension, use Python's range.",
        )


def _counter(builder: Builder, name: str, extent: Expr) -> Var:
    builder.check(extent)
    var = Var.counter(name, extent)
    builder.unnamed.add(var)
    return var


def _trip_count(span: Expr, step: Expr) -> Expr:
    if as_int(step) == 0:
        raise error("a loop's step cannot be zero")
    if step.lo > 0 or step.hi < 0:
        return ceildiv(span, step) if step.lo > 0 else ceildiv(-span, -step)
    return select(lt(0, step), ceildiv(span, step), select(lt(step, 0), ceildiv(-span, -step), 0))


class Range(Loop):
    def __init__(self, start: Any, stop: Any, step: Any, kind: LoopKind, stages: int = 0, factor: int | None = None):
        if stop is None:
            start, stop = 0, start
        self._bounds = (start, stop, 1 if step is None else step)
        self._kind, self._stages, self._factor = kind, stages, factor

    def trace(self, builder: Builder) -> Iterator[Any]:
        start, stop, step = (index(bound, "a loop's bound") for bound in self._bounds)
        if builder.draft is None:  # around kernels, so each iteration is traced
            yield from range(*(static_int(bound, "outside a kernel, a loop's bound") for bound in (start, stop, step)))
            return
        dtype = (stop - start + step).dtype
        span = builder.snapshot(span_of(start, stop, builder.names, may_descend=step.lo < 0), "span")
        start, step = builder.snapshot(start, "start"), builder.snapshot(step, "step")
        extent, loc = index(_trip_count(span, step)), here()
        if extent.hi <= 0:
            return
        var = _counter(builder, "i", extent)
        builder.open("loop", [var])
        outer = builder.copies
        iterations = 1 if self._kind == "serial" else as_int(extent) or 1
        builder.copies *= min(self._factor or iterations, iterations)
        limits.UNROLLED.check(builder.copies)
        value = start + var * step
        yield Scalar(cast(value, int32) if dtype is int32 else value)  # a wide counter does not change its type
        builder.copies = outer
        builder.append(For(var, extent, builder.close(), self._kind, self._stages, self._factor, loc=loc))


def _extents(builder: Builder, extents: Sequence[Any]) -> list[Expr]:
    builder.kernel("this loop")
    if len(extents) == 1 and isinstance(extents[0], tuple | list):
        extents = extents[0]
    if not extents:
        raise error("a loop needs at least one extent")
    return [builder.snapshot(index(extent, "a loop's extent"), "extent") for extent in extents]


def _coordinates(variables: Sequence[Var]) -> Any:
    return Scalar(variables[0]) if len(variables) == 1 else tuple(map(Scalar, variables))


def nest(
    variables: Sequence[Var], extents: Sequence[Expr], body: Iterable[Stmt], loc: Loc, innermost: LoopKind
) -> Block:
    """Loops that one thread runs."""
    block = tuple(body)
    for depth, (var, extent) in enumerate(zip(reversed(variables), reversed(extents), strict=True)):
        block = (For(var, extent, block, "serial" if depth else innermost, loc=loc),)
    return block


class _Grid(Loop):
    def __init__(self, extents: Sequence[Any]) -> None:
        self._extents = extents

    def trace(self, builder: Builder) -> Iterator[Any]:
        extents, loc = _extents(builder, self._extents), here()
        if any(extent.hi <= 0 for extent in extents):
            return
        variables = [_counter(builder, "i", extent) for extent in extents]
        builder.open("loop", variables)
        yield _coordinates(variables)
        body = builder.close()
        if _breaks(body):  # `break` leaves the whole nest, which must then be one loop
            flat, total = flat_counter(extents)
            values = {var: cast(at, var.dtype) for var, at in zip(variables, coordinates(flat, extents), strict=True)}
            builder.append(For(flat, total, stmt.substitute(body, values), loc=loc))
        else:
            builder.append(*nest(variables, extents, body, loc, "serial"))


def flat_counter(extents: Sequence[Expr]) -> tuple[Var, Expr]:
    counts = [select(lt(extent, 0), 0, extent) for extent in extents]
    total = cast(1, int32 if len(counts) == 1 or math.prod(max(count.hi, 1) for count in counts) < 2**31 else int64)
    for count in counts:
        total = total * count
    return Var.counter("trip", total), total


def coordinates(number: Any, extents: Sequence[Any]) -> list[Any]:
    """The row-major coordinates of the element with this number."""
    digits = []
    for extent in reversed(extents[1:]):
        digits.append(number % extent)
        number = number // extent
    return [number, *reversed(digits)]


def _breaks(body: Block) -> bool:
    return any(
        isinstance(inner, Jump) and inner.kind == "break" and not any(isinstance(p, stmt.LOOPS) for p in parents)
        for inner, parents in stmt.walk_paths(body)
    )


class _Parallel(Loop):
    def __init__(self, extents: Sequence[Any], width: int | None, layout: Any) -> None:
        self._extents, self._width, self._layout = extents, width, layout

    def trace(self, builder: Builder) -> Iterator[Any]:
        extents, loc = _extents(builder, self._extents), here()
        if any(extent.hi <= 0 for extent in extents):
            return
        variables = [_counter(builder, "i", extent) for extent in extents]
        scope = builder.open("parallel", variables)
        yield _coordinates(variables)
        body = with_atomic_reads(builder.close())
        if scope.is_continued:
            body = (For(Var.counter("once", 1), as_expr(1), body, "unrolled", loc=loc),)
        loop = _merged(stmt.Parallel(tuple(variables), tuple(extents), body, max_vector=self._width, loc=loc), builder)
        layout = None if self._layout is None else fragment_layout(self._layout, loop.extents, "this loop")
        builder.append(dataclasses.replace(loop, body=stmt.transform(loop.body, _serialized), layout=layout))


def _merged(outer: stmt.Parallel, builder: Builder) -> stmt.Parallel:
    """Joins a parallel loop with one that is all its body, but for names whose values that body cannot change."""
    if not outer.body or not isinstance(inner := outer.body[-1], stmt.Parallel):
        return outer
    names = outer.body[:-1]
    varying = {*outer.vars, *(var for name in names for var in name.binds)}
    if (
        not all(isinstance(name, Let) for name in names)
        or any(extent.variables & varying for extent in inner.extents)
        or any(builder.may_overlap(a, b) for a in stmt.written(inner.body) for b in stmt.read(names))
    ):
        return outer
    return dataclasses.replace(
        outer,
        vars=outer.vars + inner.vars,
        extents=outer.extents + inner.extents,
        body=names + inner.body,
        max_vector=outer.max_vector or inner.max_vector,
    )


def _serialized(inner: Stmt) -> Block:
    if isinstance(inner, stmt.Parallel):
        return nest(inner.vars, inner.extents, inner.body, inner.loc, "serial")
    return (inner,)


class While:
    """A `while` statement. Outside a kernel it is Python's own."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._loc = builder, here()
        self.scope = None if builder.draft is None else builder.open("loop")
        self._iterations = 0

    def begin_iteration(self) -> bool:
        self._iterations += 1
        return self.scope is None or self._iterations == 1

    def test(self, value: Any) -> bool:
        if is_static(value) and (self.scope is None or value):
            return bool(value)
        self._builder.kernel(f"a loop on the run-time value `{value!r}`")
        self._builder.emit(*stmt.guarded(negate(condition(value)), [Jump("break", loc=self._loc)], self._loc))
        return not is_static(value)

    def close(self) -> None:
        if self.scope is not None:
            self._builder.append(Forever(self._builder.close(), loc=self._loc))


def optional_count(value: Any, what: str) -> int | None:
    return None if value is None else static_int(value, what, least=1)


@operation
def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Mapping[str, Any] | None = None) -> Loop:
    """As Python's range. Every thread runs every iteration."""
    given = hints("serial", annotations, "num_stages", "pragma_unroll_factor")
    stages = static_int(given.get("num_stages", 0), "num_stages", least=0)
    factor = optional_count(given.get("pragma_unroll_factor"), "the unroll factor")
    return Range(start, stop, step, "unrolled" if factor else "serial", stages, factor)


@operation
def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Mapping[str, Any] | None = None,
) -> Loop:
    """A serial loop that is unrolled, wholly or by `unroll_factor`."""
    given = hints("unroll", annotations, "pragma_unroll_explicit", "pragma_unroll_factor")
    factor = optional_count(given.get("pragma_unroll_factor", unroll_factor), "the unroll factor")
    return Range(start, stop, step, "unrolled", factor=factor)


@operation
def vectorized(start: Any, stop: Any = None, *, annotations: Mapping[str, Any] | None = None) -> Loop:
    """One thread's independent iterations, which become wide accesses. With a jump inside, it is only unrolled."""
    hints("vectorized", annotations)
    return Range(start, stop, None, "vectorized")


@operation
def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Sequence[int] | None = None,
    stage: Sequence[int] | None = None,
    sync: Sequence[Sequence[int]] | None = None,
    group: Sequence[Sequence[int]] | None = None,
    annotations: Mapping[str, Any] | None = None,
) -> Loop:
    """A serial loop whose copies may start up to `num_stages - 1` iterations early.

    `order`, `stage`, `sync` and `group` are hints; the compiler makes its own schedule.
    """
    hints("Pipelined", annotations)
    stages = static_int(num_stages, "num_stages", least=0)
    if not stages and stage:
        stages = max(static_int(number, "a stage") for number in stage) + 1
    return Range(start, stop, None, "serial", stages)


@operation
def grid(*extents: Any) -> Loop:
    """Nested serial loops. `break` leaves them all."""
    return _Grid(extents)


@operation
def Parallel(
    *extents: Any,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    prefer_async: bool | None = None,
    annotations: Mapping[str, Any] | None = None,
) -> Loop:
    """A loop of independent iterations, which the compiler distributes over the threads.

    Args:
        extents: One for each loop variable.
        coalesced_width: A hint for how many adjacent elements a thread takes.
        loop_layout: A `T.Fragment` that assigns iterations to threads.
    """
    given = hints("Parallel", annotations, "coalesced_width", "parallel_loop_layout", "parallel_prefer_async")
    width = optional_count(given.get("coalesced_width", coalesced_width), "coalesced_width")
    return _Parallel(extents, width, given.get("parallel_loop_layout", loop_layout))


@operation
def parallel(start: Any, stop: Any = None) -> Loop:
    """`T.Parallel` in one dimension."""
    if stop is not None and index(start) != ZERO:
        raise error("a parallel loop starts at 0", "Write `for i in T.Parallel(stop - start)` and add the start to i.")
    return _Parallel([start if stop is None else stop], None, None)


Serial, Unroll, Vectorized = serial, unroll, vectorized
