"""Decides whether a program keeps its serial result when two of its parameters share memory.

Told of an overlap, the compiler orders the statements of one block. What it cannot order are different blocks, the
iterations of one parallel loop, and threads that the program synchronises by hand. Those must not meet at an element.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilec.ir.buffer import Buffer
from tilec.ir.explicit import orders_roles
from tilec.ir.expr import Expr, Op, Var, const, le, negate, op
from tilec.ir.program import Kernel, Program
from tilec.ir.stmt import Atomic, Barrier, Jump, walk
from tilec.runtime.aliasing.constraints import SIDES, Constraints
from tilec.runtime.aliasing.integers import ONE, Row, combine
from tilec.runtime.aliasing.sites import Site, sites_of, within_bounds

Param = Buffer | Var  # a tensor, or a pointer
Numbers = tuple[tuple[Var, int], ...]
_MOST_SPLITS = 3  # of an access into cases, by its selects, minima and maxima


class Race(NamedTuple):
    """`between` names those who may meet, such as "two blocks"."""

    between: str
    first: Site
    second: Site


@dataclass(frozen=True)
class Placement:
    """How two arguments lie. The default stands for one tensor of any size."""

    values: Numbers = ()  # the call's integer scalars and sizes
    distance: int = 0  # the bytes from the first one's address to the second's
    is_in_place: bool = True  # they have one address, one shape and one layout


def clashes(kernel: Kernel, first: Param, second: Param, other: Kernel | None = None) -> Iterator[tuple[Site, Site]]:
    """The accesses to the one and to the other whose order matters, if they reach the same element.

    Those to the second are taken from `other`, if that is given.
    """
    places = (kernel, first), (other or kernel, second)
    sides = ([site for site in sites_of(where) if site.reaches(param)] for where, param in places)
    for a, b in itertools.product(*sides):
        if (a.writes or b.writes) and not (a.update and a.update == b.update and a.buffer.dtype is b.buffer.dtype):
            yield a, b


@functools.lru_cache(maxsize=1024)
def kernels_unaware(program: Program, first: Param, second: Param) -> tuple[Kernel, ...]:
    """The kernels in which an overlap matters, and whose text does not declare it."""
    tensors = [param for param in (first, second) if isinstance(param, Buffer)]
    undeclared = (kernel for kernel in program.kernels if not tensors or not kernel.may_alias.issuperset(tensors))
    return tuple(kernel for kernel in undeclared if next(clashes(kernel, first, second), None))


@functools.lru_cache(maxsize=1024)
def find_race(program: Program, first: Param, second: Param, placement: Placement, has_barriers: bool) -> Race | None:
    """Any two pointers may overlap, so between those only a race that is certain counts."""
    if race := race_between_kernels(program, first, second):
        return race
    for kernel in kernels_unaware(program, first, second):
        search = _Search(program, kernel, (first, second), placement, has_barriers)
        for a, b in clashes(kernel, first, second):
            if between := search.between(a, b):
                return Race(between, a, b)
    return None


def race_between_kernels(program: Program, first: Param, second: Param) -> Race | None:
    """A kernel that waits for its predecessor by hand runs beside it until then."""
    for earlier, later in itertools.combinations(program.kernels, 2):
        if not all(isinstance(param, Var) or param in later.may_alias for param in (first, second)):
            for one, other in ((first, second), (second, first)):
                for a, b in clashes(earlier, one, other, later):
                    if b.is_early:
                        return Race("two kernels that run at once", a, b)
    return None


@functools.lru_cache(maxsize=256)
def find_repeat(program: Program, tensor: Buffer, values: Numbers) -> Race | None:
    """Two accesses that reach one element of a tensor by different indices, which the compiler takes to differ."""
    for kernel in program.kernels:
        search = _Search(program, kernel, (tensor, tensor), Placement(values, is_in_place=False), has_barriers=True)
        for a, b in clashes(kernel, tensor, tensor):
            if a.number <= b.number and search.repeats(a, b):
                return Race("two indices", a, b)
    return None


class _Search:
    def __init__(
        self,
        program: Program,
        kernel: Kernel,
        params: tuple[Param, Param],
        placement: Placement,
        has_barriers: bool,
    ) -> None:
        self._kernel, self._params, self._placement, self._has_barriers = kernel, params, placement, has_barriers
        self._launch = frozenset(x for x in (*program.params, *program.sizes) if isinstance(x, Var))
        self._values = {var: const(n, var.dtype) for var, n in placement.values}
        self._must_be_certain = all(isinstance(param, Var) for param in params)
        self._has_roles = orders_roles(kernel.body)
        self._may_order_itself = self._has_roles or any(map(_may_order, walk(kernel.body)))

    def between(self, a: Site, b: Site) -> str | None:
        if self._must_be_certain and (self._may_order_itself or a.unknowns or b.unknowns):
            return None
        kernel = self._kernel
        if a.phase != b.phase:
            return None
        if self._meet(a, b, frozenset(), kernel.block):
            return "two blocks"
        loops = [loop for loop in a.place.loops if loop in b.place.loops]
        for loop in loops:
            if loop.is_independent and self._meet(a, b, loop.fixed, loop.counters):
                return "two iterations of a parallel loop"
        if self._must_be_certain:
            return None
        block = frozenset(kernel.block)
        earlier, later = sorted((a, b), key=lambda site: site.number)
        if not any(loop.is_independent for loop in loops) and earlier.place.by_hand and self._meet(a, b, block, None):
            return "an asynchronous copy and a later statement"
        iterations = [var for loop in loops if not loop.is_independent for var in loop.counters]
        if later.place.by_hand and self._meet(a, b, block, iterations):
            return "an asynchronous copy and a later statement"
        are_roles = a.place.role != b.place.role and (self._has_roles or not self._has_barriers)
        are_threads = a.place.is_per_thread and b.place.is_per_thread
        if are_threads:
            is_unordered = are_roles or not self._has_barriers or any(loop.is_uneven for loop in loops)
        else:
            is_unordered = are_roles or (not self._has_barriers and a.place.is_per_thread != b.place.is_per_thread)
        if is_unordered and self._meet(a, b, block, [kernel.thread] if are_threads else None):
            return "two threads with no barrier between them"
        return None

    def repeats(self, a: Site, b: Site) -> bool:
        if a.buffer is not b.buffer:
            return self._meet(a, b, frozenset(), None)
        return any(
            system.may_differ(system.value(x, 0), system.value(y, 1))
            for system, one, other in self._meetings(a, b, frozenset())
            for x, y in zip(one.indices, other.indices, strict=True)
        )

    def _meet(self, a: Site, b: Site, shared: frozenset[Var], differing: Sequence[Var] | None) -> bool:
        """Whether they may reach one element while they agree on `shared`, and not on all of `differing`."""
        for system, _, _ in self._meetings(a, b, shared):
            if self._must_be_certain and not system.is_exact:
                continue
            if differing is None:
                return True
            if any(system.may_differ(system.value(x, 0), system.value(x, 1)) for x in differing if x.lo < x.hi):
                return True
        return False

    def _meetings(self, a: Site, b: Site, shared: frozenset[Var]) -> Iterator[tuple[Constraints, Site, Site]]:
        """For each pair of cases in which the two may reach one element, the constraints of that."""
        cases = (list(_cases(_substituted(site, self._values), _MOST_SPLITS)) for site in (a, b))
        for one, other in itertools.product(*cases):
            system = Constraints(self._launch | shared)
            for side, site in zip(SIDES, (one, other), strict=True):
                for condition in (*site.place.conditions, *within_bounds(site)):
                    system.require(condition, side)
            self._require_same_element(system, one, other)
            if system.may_hold():
                yield system, one, other

    def _require_same_element(self, system: Constraints, a: Site, b: Site) -> None:
        if self._placement.is_in_place and self._are_alike(a, b):
            for x, y in zip((*a.indices, *a.shape), (*b.indices, *b.shape), strict=True):
                system.equal(system.value(x, 0), system.value(y, 1))
            return
        addresses = [
            combine((_offset(system, site, param, side), 1), ({ONE: self._placement.distance}, side))
            for side, site, param in zip(SIDES, (a, b), self._params, strict=True)
        ]
        system.overlap(addresses[0], a.buffer.dtype.bytes, addresses[1], b.buffer.dtype.bytes)

    def _are_alike(self, a: Site, b: Site) -> bool:
        """Whether equal addresses mean equal indices, when the parameters are one tensor."""
        first, second = self._params
        if len(a.shape) != len(b.shape) or a.buffer.dtype.bytes != b.buffer.dtype.bytes:
            return False
        if a.buffer is first and b.buffer is second:
            return True
        are_dense = a.buffer.strides is None and b.buffer.strides is None
        start_together = a.address in (None, first) and b.address in (None, second)
        is_fixed = all(extent.variables <= self._launch for extent in a.shape)
        return are_dense and start_together and is_fixed and a.shape == b.shape


def _may_order(stmt: object) -> bool:
    """Whether it may keep two accesses apart in a way that their conditions do not show."""
    return isinstance(stmt, Jump | Barrier) or (isinstance(stmt, Atomic) and stmt.result is not None)


def _offset(system: Constraints, site: Site, param: Param, side: int) -> Row:
    """The bytes from the parameter's start to the element."""
    products = (op("mul", index, step) for index, step in zip(site.indices, site.steps, strict=True))
    parts = [(system.value(product, side), site.buffer.dtype.bytes) for product in products]
    if site.address is not None and isinstance(param, Var):
        parts.append((system.value(site.address - param, side), 1))
    return combine(*parts)


def _substituted(site: Site, values: Mapping[Var, Expr]) -> Site:
    return _changed(site, lambda expr: expr.substitute(values))


def _changed(site: Site, change: Callable[[Expr], Expr]) -> Site:
    def each(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(map(change, exprs))

    return replace(
        site,
        indices=each(site.indices),
        shape=each(site.shape),
        steps=each(site.steps),
        address=None if site.address is None else change(site.address),
        place=replace(site.place, conditions=each(site.place.conditions)),
    )


def _cases(site: Site, splits: int) -> Iterator[Site]:
    """The access once for each way in which its choices can go, since each way may be linear."""
    choices = [
        node
        for expr in site.expressions
        for node in expr.walk()
        if isinstance(node, Op) and node.name in ("select", "min", "max") and node.dtype.is_integer
    ]
    if not choices or not splits:
        yield site
        return
    choice = choices[0]
    one, other = choice.args[-2:]
    test = choice.args[0] if choice.name == "select" else le(one, other) if choice.name == "min" else le(other, one)
    for value, condition in ((one, test), (other, negate(test))):
        case = _changed(site, functools.partial(Expr.replaced, old=choice, new=value))
        yield from _cases(replace(case, place=case.place.where(condition)), splits - 1)
