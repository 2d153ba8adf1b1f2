"""Lists a kernel's accesses to global memory, each in terms of the block, the thread and the loops' counters."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilec.analysis.uniformity import divergence
from tilec.errors import Loc
from tilec.ir.buffer import Access, Buffer
from tilec.ir.explicit import DependentLaunch, GridBarrier, TmaCopy
from tilec.ir.expr import ZERO, Expr, Load, Var, as_int, cast, is_op, le, lt, negate
from tilec.ir.program import Kernel
from tilec.ir.stmt import (
    LOOPS,
    Atomic,
    Block,
    For,
    Forever,
    If,
    Jump,
    Let,
    OnThreads,
    Parallel,
    Stmt,
    Store,
    walk,
    written,
)

_LARGEST_VALUE = 400  # nodes; a name for a larger one stays unknown
Values = dict[Var | Buffer, Expr]  # of the names, and of a thread's integer variables


@dataclass(frozen=True, eq=False)
class Loop:
    stmt: Stmt
    counters: tuple[Var, ...]
    fixed: frozenset[Var]  # what all its iterations agree on, each time that it runs
    is_uneven: bool  # threads may run it different numbers of times

    @property
    def is_independent(self) -> bool:
        return isinstance(self.stmt, Parallel) or (isinstance(self.stmt, For) and self.stmt.kind == "vectorized")


@dataclass(frozen=True, eq=False)
class Place:
    """Where in the kernel something happens."""

    conditions: tuple[Expr, ...] = ()
    loops: tuple[Loop, ...] = ()
    role: tuple[tuple[Stmt, bool], ...] = ()  # the arms of the branches on which threads disagree
    by_hand: bool = False  # asynchronous, and the program waits for it itself

    def where(self, *conditions: Expr) -> Place:
        return replace(self, conditions=(*self.conditions, *conditions))

    @property
    def is_per_thread(self) -> bool:
        return not any(isinstance(loop.stmt, Parallel) for loop in self.loops)


@dataclass(frozen=True, eq=False)
class Site:
    """An access. Its expressions read no memory: what they would read is a variable in `unknowns`."""

    number: int  # in program order
    buffer: Buffer
    indices: tuple[Expr, ...]
    shape: tuple[Expr, ...]
    steps: tuple[Expr, ...]
    address: Expr | None  # of a tensor made from a pointer
    writes: bool
    update: str  # the kind of an atomic whose order does not matter among its kind
    place: Place
    phase: int  # how many grid barriers come before it
    is_early: bool  # it comes before the program's own wait for the previous kernel
    unknowns: frozenset[Var]
    loc: Loc

    def reaches(self, param: Buffer | Var) -> bool:
        return self.buffer.root is param or (self.address is not None and param in self.address.variables)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        address = () if self.address is None else (self.address,)
        return (*self.indices, *self.shape, *self.steps, *address, *self.place.conditions)


@functools.lru_cache(maxsize=64)
def sites_of(kernel: Kernel) -> tuple[Site, ...]:
    finder = _Finder(kernel)
    inside = Place(tuple(map(lt, kernel.block, kernel.grid)))
    finder.block(kernel.body, inside, {})
    return tuple(finder.sites)


class _Finder:
    def __init__(self, kernel: Kernel) -> None:
        self.sites: list[Site] = []
        self._taint = divergence(kernel.body, kernel.thread)
        self._bound: set[Var] = {*kernel.block, kernel.thread}
        self._per_thread: set[Var] = {kernel.thread}
        self._unknowns: set[Var] = set()
        self._phase = 0
        self._is_early = any(map(_awaits_previous_kernel, walk(kernel.body)))

    def block(self, block: Block, place: Place, values: Values) -> None:
        for stmt in block:
            if isinstance(stmt, TmaCopy):
                self.block((stmt.as_loop(stmt.tensor),), replace(place, by_hand=True), values)
                continue
            for access in stmt.accesses():
                if access.buffer.scope == "global":
                    self._note(stmt, access, place, values)
            if isinstance(stmt, If):
                place = self._branch(stmt, place, values)
            elif isinstance(stmt, (*LOOPS, Parallel)):
                self._loop(stmt, place, values)
            elif isinstance(stmt, OnThreads):
                self.block(stmt.body, replace(place, role=(*place.role, (stmt, True))), values)
                _forget(stmt, values)
            elif isinstance(stmt, Let):
                values[stmt.var] = self._resolved(stmt.value, values)
            elif isinstance(stmt, Store) and _is_variable(stmt.place.buffer):
                values[stmt.place.buffer] = self._resolved(stmt.value, values)
            elif isinstance(stmt, GridBarrier) and not place.loops:
                self._phase += 1
            elif _awaits_previous_kernel(stmt):
                self._is_early = False
            else:
                values.update({var: self._unknown(var) for var in stmt.binds})
                _forget(stmt, values)

    def _unknown(self, like: Expr) -> Var:
        var = Var.like("unknown", like)
        self._bound.add(var)
        self._unknowns.add(var)
        if self._taint.in_value(like):
            self._per_thread.add(var)
        return var

    def _resolved(self, expr: Expr, values: Values) -> Expr:
        if isinstance(expr, Var):
            return values.get(expr, expr)
        if isinstance(expr, Load) and _is_variable(expr.buffer):
            if expr.buffer not in values:
                values[expr.buffer] = self._unknown(expr)
            return values[expr.buffer]
        if isinstance(expr, Load) or expr.dtype.is_float or is_op(expr, "address"):
            return self._unknown(expr)
        result = expr.with_args([self._resolved(arg, values) for arg in expr.args]) if expr.args else expr
        return result if result.size <= _LARGEST_VALUE else self._unknown(expr)

    def _note(self, stmt: Stmt, access: Access, place: Place, values: Values) -> None:
        def resolved(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
            return tuple(self._resolved(expr, values) for expr in exprs)

        buffer = access.buffer
        start = buffer.address if buffer.address is not None else buffer.root.address
        anywhere = tuple(self._unknown(Var("index", extent.dtype)) for extent in buffer.shape)
        is_atomic = access.mode == "atomic" and isinstance(stmt, Atomic)
        commutes = is_atomic and not stmt.binds and access.update != "store"
        site = Site(
            number=len(self.sites),
            buffer=buffer,
            indices=anywhere if access.indices is None else resolved(access.indices),
            shape=resolved(buffer.shape),
            steps=resolved(buffer.steps),
            address=None if start is None else self._resolved(start, values),
            writes=access.mode != "read" and access.update != "load",
            update=access.update if commutes else "",
            place=replace(place, by_hand=True) if stmt.by_hand else place,
            phase=self._phase,
            is_early=self._is_early,
            unknowns=frozenset(),
            loc=stmt.loc,
        )
        unknowns = frozenset(var for expr in site.expressions for var in expr.variables if var in self._unknowns)
        self.sites.append(replace(site, unknowns=unknowns))

    def _branch(self, branch: If, place: Place, values: Values) -> Place:
        """Returns the place of what follows it."""
        test = self._resolved(branch.condition, values)
        for arm, is_taken in ((branch.then, True), (branch.otherwise, False)):
            inner = place.where(test if is_taken else negate(test))
            if place.is_per_thread and self._taint.steers(branch):
                inner = replace(inner, role=(*place.role, (branch, is_taken)))
            self.block(arm, inner, dict(values))
        _forget(branch, values)
        leaves = bool(branch.then) and isinstance(branch.then[-1], Jump)
        return place.where(negate(test)) if leaves else place

    def _loop(self, stmt: For | Forever | Parallel, place: Place, values: Values) -> None:
        counters = tuple(stmt.binds) or (Var("trip", lo=0),)
        extents = stmt.extents if isinstance(stmt, Parallel) else (stmt.extent,) if isinstance(stmt, For) else ()
        limits = [lt(var, self._resolved(extent, values)) for var, extent in zip(counters, extents, strict=False)]
        fixed = self._bound - self._per_thread if isinstance(stmt, Parallel) else self._bound
        loop = Loop(stmt, counters, frozenset(fixed), self._taint.steers(stmt))
        inner = replace(place, loops=(*place.loops, loop), by_hand=place.by_hand or stmt.by_hand).where(*limits)
        before = dict(values)
        _forget(stmt, values)
        stepped = {} if isinstance(stmt, Parallel) else self._stepped(stmt, counters[0], inner, before, values)
        self._bound.update(counters)
        self.block(stmt.body, inner, values | stepped)

    def _stepped(self, loop: For | Forever, iteration: Var, place: Place, before: Values, kept: Values) -> Values:
        """The variables that grow by a fixed step in each iteration, and those that follow from these alone."""
        starts = {x: Var(x.name, x.dtype) for x in before if x not in kept}
        if not starts or any(isinstance(x, Jump) and x.kind == "continue" for x in walk(loop.body)):
            return {}
        ends: Values = {**kept, **starts}
        count, outer = len(self.sites), set(self._bound)
        self.block(loop.body, place, ends)
        changing = {iteration, *starts.values(), *(self._bound - outer)}
        del self.sites[count:]
        self._bound = outer
        steps = {x: ends[x] - start for x, start in starts.items() if x in ends}

        def after(iterations: Expr) -> Mapping[Var, Expr]:
            fixed = (x for x, step in steps.items() if step.variables.isdisjoint(changing))
            return {starts[x]: before[x] + steps[x] * cast(iterations, x.dtype) for x in fixed}

        found: Values = {}
        for x in steps:
            value = ends[x].substitute(after(iteration - 1))
            is_closed = iteration not in ends[x].variables and value.variables & changing <= {iteration}
            if is_closed and as_int(value.substitute({iteration: cast(ZERO, iteration.dtype)}) - before[x]) == 0:
                found[x] = value
        return found


def _awaits_previous_kernel(stmt: Stmt) -> bool:
    return isinstance(stmt, DependentLaunch) and stmt.kind == "wait"


def _is_variable(buffer: Buffer) -> bool:
    is_scalar = buffer.scope == "local" and buffer.base is None and buffer.size == 1
    return is_scalar and buffer.dtype in ("int32", "int64")


def _forget(stmt: Stmt, values: Values) -> None:
    for buffer in written([stmt]):
        values.pop(buffer, None)


def within_bounds(site: Site) -> list[Expr]:
    """An access outside its tensor does not happen."""
    return [test for at, n in zip(site.indices, site.shape, strict=True) for test in (le(0, at), lt(at, n))]
