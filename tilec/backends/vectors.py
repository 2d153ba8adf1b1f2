"""Lowers a few independent, neighbouring iterations of one thread to wide loads, stores and conversions.

Loads move ahead of the arithmetic and stores behind it, through small arrays that nvcc keeps in registers.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilec.analysis.effects import Effects
from tilec.analysis.moves import move_of
from tilec.analysis.slicing import escapes
from tilec.backends import library
from tilec.backends.addresses import is_inside
from tilec.backends.atomics import vector_add
from tilec.backends.calls import pointer, run
from tilec.backends.cuda.conversions import pair_converter
from tilec.backends.cuda.narrow import has_instruction, narrowed
from tilec.backends.distribution import distribute, lanes_are_apart
from tilec.backends.state import Site, unrolled
from tilec.dtypes import float32
from tilec.errors import Loc
from tilec.hardware.targets import VECTOR_BYTES
from tilec.ir.buffer import Buffer
from tilec.ir.expr import (
    TRUE,
    ZERO,
    Expr,
    Load,
    Op,
    Var,
    all_of,
    as_int,
    cast,
    conjuncts,
    const,
    is_op,
    lazy_conditions,
    le,
    linear,
    lt,
    op,
    select,
    terms_of,
)
from tilec.ir.stmt import (
    Atomic,
    Block,
    For,
    If,
    Let,
    Stmt,
    Store,
    guarded,
    reads_of,
    redirect,
    substitute,
    walk,
)
from tilec.selection.copies import SMALLEST_CP_ASYNC, has_plain_edges
from tilec.selection.spans import Span, span_of

WIDEST = 16  # iterations


def lower_vectorised(loop: For, site: Site) -> Block:
    extent = as_int(loop.extent)
    width = math.gcd(extent or 1, WIDEST)
    if (
        extent is None
        or extent <= 0
        or any(isinstance(stmt, For) and stmt.kind == "vectorized" for stmt in walk(loop.body))
    ):
        return (replace(loop, kind="serial"),)
    if escapes(loop.body):  # a jump decides which of the later iterations run
        return (replace(loop, kind="unrolled"),)
    lane = Var.counter(loop.var.name, width)

    def vector(iteration: Expr) -> Block:
        return vectorise(
            substitute(loop.body, {loop.var: cast(iteration * width + lane, loop.var.dtype)}),
            lane,
            width,
            site,
            loop.loc,
        )

    return unrolled(f"{loop.var.name}_vector", extent // width, vector, loop.loc)


def vectorise(body: Block, lane: Var, width: int, site: Site, loc: Loc, asynchronous: bool = False) -> Block:
    """Runs `body` for each `lane` below `width`, a power of two."""
    if not body:
        return ()
    vector = _Vector(lane, width, site, loc, body)

    def part(block: Block) -> Block:
        return vectorise(block, lane, width, site, loc, asynchronous)

    for at, stmt in enumerate(body):
        if isinstance(stmt, Let) and lane not in stmt.value.variables and vector.is_ready(stmt.value):
            return stmt, *part((*body[:at], *body[at + 1 :]))
    first = body[0]
    if len(body) == 1 and isinstance(first, If) and (condition := vector.for_all_lanes(first.condition)) is not None:
        return guarded(condition, part(first.then), first.loc, part(first.otherwise))
    if asynchronous and (copies := vector.as_cp_async()):
        return copies
    if width > 1 and (parts := distribute(body, lane, width, vector.starts_of_parts(), vector.effects)):
        return tuple(stmt for block in parts for stmt in part(block))
    if width > 1 and len(body) == 1 and vector.gains_alone(first):
        if isinstance(first, For) and lanes_are_apart(body, lane, width):
            return (replace(first, body=part(first.body)),)
        if isinstance(first, If) and (condition := vector.for_both_ends(first.condition)) is not None:
            return guarded(condition, part(first.then), first.loc, vector.lowered())
    return vector.lowered()


def cp_async(dst: Load, src: Load, inside: Expr, nbytes: int) -> Expr:
    if nbytes == VECTOR_BYTES and any(part.reads_memory for part in (*src.args, inside)):
        return library.CP_ASYNC_GATHER(pointer(dst), pointer(src), inside)
    return library.CP_ASYNC(pointer(dst), pointer(src), inside, template=nbytes)


def slope_of(test: Expr, var: Var) -> int | None:
    """Positive for a comparison that fails from some value of `var` on, and negative if it fails up to some value."""
    if not (is_op(test, "lt") or is_op(test, "le")) or test.args[0].dtype not in ("int32", "int64"):
        return None
    gap = test.args[0] - test.args[1]
    slope = as_int(gap.substitute({var: var * 0 + 1}) - gap.substitute({var: var * 0}))
    return slope if slope and var not in (gap - cast(var, gap.dtype) * slope).variables else None


class _Vector:
    def __init__(self, lane: Var, width: int, site: Site, loc: Loc, body: Block) -> None:
        self.lane, self.width, self.context, self.loc, self.body = lane, width, site.context, loc, body
        self.bound = {var for stmt in walk(body) for var in stmt.binds}
        self.effects = Effects(body, site.context)
        self.loads: list[Stmt] = []
        self.stores: list[Stmt] = []
        self.common: dict[Expr, Var] = {}
        self.loaded: dict[tuple[Load, int, Expr], tuple[Buffer, Span]] = {}  # by first element, length and guard

    def is_ready(self, expr: Expr) -> bool:
        """Whether an expression has the same value before the body as anywhere in it."""
        buffers = [access.buffer for access in reads_of(expr)]
        parts = (expr, *(part for buffer in buffers for part in buffer.geometry))
        is_bound_here = any(not self.bound.isdisjoint(part.variables) for part in parts)
        return not is_bound_here and not any(map(self.effects.may_change, buffers))

    def is_addressable(self, element: Load) -> bool:
        return all(map(self.is_ready, (*element.args, *element.buffer.geometry)))

    def at(self, expr: Expr, lane: Expr | int) -> Expr:
        return expr.substitute({self.lane: self.lane * 0 + lane})

    def element_at(self, element: Load, lane: Expr | int) -> Load:
        return Load(element.buffer, [self.at(index, lane) for index in element.args])

    def for_all_lanes(self, condition: Expr) -> Expr | None:
        """The condition without the lane, if all lanes agree on it."""
        return self.at(condition, 0) if self.is_ready(condition) and self.lanes_agree(condition) else None

    def lanes_agree(self, condition: Expr) -> bool:
        if self.lane not in condition.variables or self.width == 1:
            return True
        if not isinstance(condition, Op):
            return False
        if condition.name in ("and", "or", "not"):
            return all(map(self.lanes_agree, condition.args))
        if condition.name not in ("lt", "le") or condition.args[0].dtype not in ("int32", "int64"):
            return False
        gap = condition.args[0] - condition.args[1] - int(condition.name == "le")  # the test is gap < 0
        terms, offset = terms_of(gap)
        loose = [
            (t, k) for t, k in terms.items() if self.lane in t.variables or k * self.context.multiple(t) % self.width
        ]
        rest = linear(loose, offset, gap.dtype)
        return math.isfinite(rest.hi - rest.lo) and rest.lo // self.width == rest.hi // self.width

    def for_both_ends(self, condition: Expr) -> Expr | None:
        """A condition without the lane under which `condition` holds in all, if it is linear in the lane."""
        tests = []
        for test in conjuncts(condition):
            if self.lanes_agree(test):
                tests.append(self.at(test, 0))
            elif (slope := slope_of(test, self.lane)) is not None:
                tests.append(self.at(test, self.width - 1 if slope > 0 else 0))
            else:
                return None
        return all_of(tests) if self.is_ready(condition) else None

    def starts_of_parts(self) -> list[int]:
        """Where to cut the body: around what gains by standing alone, and after a wide store that cannot wait."""
        starts = {0}
        for at, stmt in enumerate(self.body if len(self.body) > 1 else ()):
            if self.gains_alone(stmt):
                starts |= {at, at + 1}
            elif isinstance(stmt, Store | Atomic) and self.run_of(stmt.place) > 1 and not self.may_wait(stmt, at):
                starts.add(at + 1)
        return sorted(starts - {len(self.body)})

    def may_wait(self, stmt: Store | Atomic, position: int) -> bool:
        return not Effects(self.body[position + 1 :], self.context).may_observe(stmt.place.buffer)

    def gains_alone(self, stmt: Stmt) -> bool:
        """Whether it is a branch or a loop that could go around the lanes, with wide accesses or pairs inside."""
        if isinstance(stmt, For):
            is_uniform = stmt.kind != "vectorized" and self.lane not in stmt.extent.variables
        elif isinstance(stmt, If):
            is_uniform = self.lanes_agree(stmt.condition)
        else:
            return False
        inside = list(walk([stmt]))
        if not all(isinstance(inner, Let | Store | Atomic | If | For) for inner in inside):
            return False
        elements = (element for inner in inside for element in inner.elements() if element.buffer.scope != "local")
        wide = {x.buffer.scope for x in elements if self.context.run_length(x, self.lane, self.width) > 1}
        if not is_uniform:  # the code is written twice, once for the vector that the edge cuts
            return isinstance(stmt, If) and "global" in wide and self.width > 2
        return bool(wide) or any(isinstance(inner, Store) and has_instruction(inner.value) for inner in inside)

    def run_of(self, element: Load) -> int:
        if element.buffer.scope not in ("global", "shared") or not self.is_addressable(element):
            return 1
        return self.context.run_length(element, self.lane, self.width)

    def array(self, name: str, element: Expr) -> Buffer:
        return Buffer.new(name, (self.width,), element.dtype, "local")

    def as_cp_async(self) -> Block:
        move = move_of(self.body)
        if move is None or not self.lanes_agree(move.condition):
            return ()
        count = min(self.context.run_length(side, self.lane, self.width) for side in (move.src, move.dst))
        if count * move.src.dtype.bytes < SMALLEST_CP_ASYNC:
            return ()

        def piece(number: Expr) -> Block:
            src, dst = (self.element_at(side, number * count) for side in (move.src, move.dst))
            inside = all_of([self.at(move.condition, 0), is_inside(src)])
            return (run(cp_async(dst, src, inside, count * src.dtype.bytes), self.loc),)

        return unrolled("piece", self.width // count, piece, self.loc)

    def lowered(self) -> Block:
        if self.width == 1:
            return substitute(self.body, {self.lane: self.lane * 0})
        scalar: list[Stmt] = []
        for position, stmt in enumerate(self.body):
            earlier = Effects(self.body[:position], self.context)
            if isinstance(stmt, Let | Store | Atomic):
                stmt = replace(stmt, value=self.with_wide_loads(stmt.value, TRUE, earlier))
            if isinstance(stmt, Store | Atomic) and self.may_wait(stmt, position):
                stmt = self.with_wide_store(stmt)
            scalar.append(stmt)
        direct = self.as_direct_move(scalar)
        loop = For(self.lane, self.lane * 0 + self.width, tuple(scalar), "unrolled", loc=self.loc)
        return direct or (*self.loads, loop, *self.stores)

    def as_direct_move(self, scalar: list[Stmt]) -> Block:
        """A plain copy from one array to another is left out: the loads write the array that the stores read."""
        stmt = scalar[0]
        whole = [array[self.lane,] for array, _ in self.loaded.values() if array.size == self.width]
        if len(scalar) > 1 or not isinstance(stmt, Store) or stmt.value not in whole or not self.stores:
            return ()
        assert isinstance(stmt.value, Load)
        return (*self.loads, *redirect(self.stores, {stmt.place.buffer: stmt.value.buffer}))

    def with_wide_loads(self, expr: Expr, condition: Expr, earlier: Effects) -> Expr:
        if not expr.reads_memory or is_op(expr, "address"):
            return expr
        fresh = expr if isinstance(expr, Load) and not earlier.may_change(expr.buffer) else None
        if fresh is not None and (wide := self.wide_load(fresh, condition)) is not None:
            return wide
        if fresh is not None and (common := self.common_load(fresh, condition)) is not None:
            return common
        if not expr.args:
            return expr
        sides = zip(expr.args, lazy_conditions(expr, expr.args[0]), strict=True)
        return expr.with_args([self.with_wide_loads(arg, op("and", condition, test), earlier) for arg, test in sides])

    def common_load(self, element: Load, condition: Expr) -> Var | None:
        """Loads once what all lanes load under one test. nvcc would load it again for each."""
        if condition == TRUE or element.buffer.scope == "local" or self.lane in element.variables:
            return None
        if (guard := self.for_all_lanes(condition)) is None or not self.is_addressable(element):
            return None
        value = select(guard, element, const(0, element.dtype))
        if value not in self.common:
            self.common[value] = Var(f"{element.buffer.name}_in", element.dtype)
            self.loads.append(Let(self.common[value], value, loc=self.loc))
        return self.common[value]

    def wide_load(self, element: Load, condition: Expr) -> Load | None:
        if element.buffer.scope == "local" or not self.is_addressable(element):
            return None
        span = span_of(element, self.lane, self.width, self.context)
        if span is None or not has_plain_edges(element, self.context):
            return None
        shared_tests = [self.for_all_lanes(test) for test in conjuncts(condition)]
        guard = all_of(test for test in shared_tests if test is not None)
        if None in shared_tests:  # the lanes that their test keeps out load too, which must do no harm
            bounds = zip(element.args, element.buffer.shape, strict=True)
            in_tile = all_of(test for index, extent in bounds for test in (le(0, index), lt(index, extent))) == TRUE
            if not (element.buffer.root.address is None if element.buffer.scope == "global" else in_tile):
                return None
        first = span.at(ZERO)
        if (first, span.length, guard) not in self.loaded:
            array = Buffer.new(f"{element.buffer.name}_in", (span.length,), element.dtype, "local")
            vector_type = library.VECTOR_TYPES[span.run * element.dtype.bytes]

            def piece(number: Expr) -> Block:
                src, dst = span.at(number * span.run), pointer(array[number * span.run,])
                if (inside := all_of([guard, is_inside(src)])) == TRUE:
                    return (run(library.COPY_VECTOR(dst, pointer(src), template=vector_type), self.loc),)
                return (run(library.LOAD_VECTOR(dst, pointer(src), inside, template=vector_type), self.loc),)

            self.loads += unrolled("piece", span.length // span.run, piece, self.loc)
            self.loaded[first, span.length, guard] = array, span
        array, loaded = self.loaded[first, span.length, guard]
        is_same = loaded.element.substitute({loaded.position: span.position}) == span.element
        return array[span.own,] if is_same else None

    def with_wide_store(self, stmt: Store | Atomic) -> Stmt:
        place, count = stmt.place, self.run_of(stmt.place)
        if isinstance(stmt, Atomic):
            add, count = vector_add(stmt, count, self.context.target)
        if count == 1:
            return self.with_paired_conversion(stmt) if isinstance(stmt, Store) else stmt
        array = self.array(f"{place.buffer.name}_out", place)
        scalar = self.with_paired_conversion(Store(array[self.lane,], stmt.value, loc=stmt.loc))

        def piece(number: Expr) -> Block:
            dst, src = self.element_at(place, number * count), pointer(array[number * count,])
            if isinstance(stmt, Atomic):
                call = add(pointer(dst), src)
            elif place.buffer.scope == "global" and count * place.dtype.bytes in library.STORE_GLOBAL:
                call = library.STORE_GLOBAL[count * place.dtype.bytes](pointer(dst), src)
            else:
                call = library.COPY_VECTOR(pointer(dst), src, template=library.VECTOR_TYPES[count * place.dtype.bytes])
            return guarded(is_inside(dst), [run(call, stmt.loc)], stmt.loc)

        self.stores += unrolled("piece", self.width // count, piece, stmt.loc)
        return scalar

    def with_paired_conversion(self, stmt: Store) -> Stmt:
        """Narrows two floats at once, into neighbouring halves of a register."""
        place, value = stmt.place, narrowed(stmt.value)
        narrows = (
            isinstance(value, Op) and value.name == "cast" and not value.mode and value.args[0].dtype.storage is float32
        )
        convert = pair_converter(place.dtype) if narrows else None
        if convert is None or place.buffer.scope != "local" or len(place.args) != 1 or not self.is_addressable(place):
            return stmt
        first = place.args[0] - self.lane
        if self.lane in first.variables or first.multiple % 2:
            return stmt
        wide = self.array(f"{place.buffer.name}_wide", value.args[0])

        def pair(number: Expr) -> Block:
            return (
                run(
                    convert(pointer(place.buffer[first + number * 2,]), wide[number * 2,], wide[number * 2 + 1,]),
                    stmt.loc,
                ),
            )

        self.stores += unrolled("pair", self.width // 2, pair, stmt.loc)
        return Store(wide[self.lane,], value.args[0], loc=stmt.loc)
