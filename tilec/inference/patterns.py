"""What the lanes of one warp touch in memory, and how many wavefronts, cache lines and sectors that takes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilec.hardware.targets import VECTOR_BYTES, WARP
from tilec.inference.uses import guarded_accesses
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.evaluate import evaluate, is_enumerable
from tilec.ir.expr import Expr, Load, Sum, Var, as_int, cast
from tilec.ir.stmt import Atomic, Block, Let, Parallel, Stmt, walk
from tilec.layout.banks import wavefronts
from tilec.layout.fragment import FragmentLayout, Table, flat_index
from tilec.layout.shared import CHUNK, SharedLayout
from tilec.selection.atomics import atomic_width
from tilec.selection.spans import span_of

_LARGEST_INDEX = 200  # nodes, beyond which a variable is not replaced by its value
_FAR = 1 << 20  # elements, for a pitch that only the launch knows
_SCATTER = 37  # between the values of an index that is loaded: no two are neighbours, and their banks differ


@dataclass(frozen=True)
class Pattern:
    """What one warp touches in one instruction."""

    indices: Table  # [lane, dimension]; a lane that sits out has negative ones
    nbytes: int

    @staticmethod
    def of_matrix(rank: int) -> Pattern:
        """One matrix of an ldmatrix."""
        rows = np.zeros((8, rank), np.int64)
        rows[:, -2] = np.arange(8)
        return Pattern(rows, CHUNK)

    def wavefronts(self, layout: SharedLayout) -> tuple[int, int]:
        shape = layout.shape if layout.stages is None else (layout.stages, *layout.shape)
        inside = flat_index(self.indices, shape) >= 0
        offsets = layout.offset(tuple(np.where(inside[:, None], self.indices, 0).T))
        return wavefronts(np.where(inside, offsets * layout.itemsize, -1), self.nbytes)

    def segments(self, tensor: Buffer, size: int) -> int:
        """How many aligned pieces of `size` bytes it touches in a global tensor."""
        steps = [as_int(step) or _FAR * (len(tensor.steps) - dim) for dim, step in enumerate(tensor.steps)]
        active = self.indices[(self.indices >= 0).all(axis=1)]
        return len({offset * tensor.dtype.bytes // size for offset in (active @ np.array(steps)).tolist()})


@dataclass(eq=False)
class Touch:
    """An access to one element of shared or global memory, with each named index replaced by its value."""

    element: Load
    mode: str
    tests: list[Expr]  # those around it that the thread and the iteration decide
    stmt: Stmt
    parents: tuple[Stmt, ...]
    context: Context
    _runs: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.loop = next((parent for parent in self.parents if isinstance(parent, Parallel)), None)
        self._is_exact = [is_enumerable(index, index.variables) for index in self.element.args]

    @property
    def is_exact(self) -> bool:
        """Whether no index is loaded."""
        return all(self._is_exact)

    def run_along(self, dim: int) -> int:
        """The widest vector along a dimension of its loop, in elements."""
        assert self.loop is not None
        if dim not in self._runs:
            var, extent = self.loop.vars[dim], self.loop.shape[dim]
            run = self.context.run_length(self.element, var, extent) if var in self.element.args[-1].variables else 1
            if isinstance(self.stmt, Atomic) and self.mode == "atomic":
                run = atomic_width(self.stmt, run, self.context.target)
            self._runs[dim] = run
        return self._runs[dim]

    def run(self, layout: FragmentLayout | None) -> int:
        """The elements that one instruction moves for a thread, if its loop has this layout."""
        if layout is None or not layout.register_digits:
            return 1
        extent, dim, step = layout.register_digits[0]
        return math.gcd(extent, self.run_along(dim)) if step == 1 else 1

    def reach(self, layout: FragmentLayout | None) -> tuple[int, float]:
        """The elements that one instruction moves, and the iterations that it serves. A load's may differ."""
        run = self.run(layout)
        if run > 1 or self.mode != "read" or not (self.loop and layout and layout.register_digits):
            return run, run
        extent, dim, step = layout.register_digits[0]
        var, width = self.loop.vars[dim], math.gcd(extent, self.loop.shape[dim], VECTOR_BYTES)
        if step != 1 or width == 1 or var not in self.element.args[-1].variables:
            return 1, 1
        vector, lane = Var.counter("vector", self.loop.shape[dim] // width), Var.counter("lane", width)
        indices = [index.substitute({var: cast(vector * width + lane, var.dtype)}) for index in self.element.args]
        span = span_of(self.element.buffer[indices], lane, width, self.context)
        return (span.run, width * span.run / span.length) if span else (1, 1)

    def pattern(self, layout: FragmentLayout | None, register: int = 0) -> Pattern:
        """Of the first warp, in the first iteration of each serial loop."""
        threads = self.context.threads_of(self.parents)
        lanes = np.arange(min(WARP, threads.size))
        own: dict[Var, Any] = {self.context.kernel.thread: threads.first + lanes}
        active = np.ones(len(lanes), bool)
        if self.loop and layout:
            for var, index, extent in zip(self.loop.vars, layout.element(lanes, register), layout.shape, strict=True):
                own[var] = np.asarray(index)
                active &= (own[var] >= 0) & (own[var] < extent)
        values: defaultdict[Var, Any] = defaultdict(np.int64, own)
        for test in self.tests:  # one that no lane passes here may pass in another warp or iteration
            if (passing := active & evaluate(test, values)).any():
                active = passing
        table = np.empty((len(lanes), len(self.element.args)), np.int64)
        for dim, (index, is_exact) in enumerate(zip(self.element.args, self._is_exact, strict=True)):
            table[:, dim] = evaluate(index, values) if is_exact else _guess(index, values)
        if self.element.buffer.scope == "global":  # the corner of a tile is not known
            table -= np.minimum(table.min(axis=0), 0)
        return Pattern(np.where(active[:, None], table, -1), self.reach(layout)[0] * self.element.dtype.bytes)


def _guess(expr: Expr, values: defaultdict[Var, Any]) -> Any:
    """A loaded value is taken to be the same in lanes that load it from one place, and otherwise far apart."""
    if is_enumerable(expr, expr.variables):
        return evaluate(expr, values)
    parts = [_guess(arg, values) for arg in expr.args]
    if isinstance(expr, Sum):
        return sum(part * factor for part, factor in zip(parts, expr.factors, strict=True))
    return sum(parts) * (_SCATTER if isinstance(expr, Load) else 1)


def named_values(body: Block) -> dict[Var, Expr]:
    """What each `Let` of an integer stands for, in terms of no other."""
    values: dict[Var, Expr] = {}
    for stmt in walk(body):
        if isinstance(stmt, Let) and not stmt.var.dtype.is_float:
            value = stmt.value.substitute(values)
            if value.size <= _LARGEST_INDEX:
                values[stmt.var] = value
    return values


def touches(
    block: Block,
    parents: tuple[Stmt, ...],
    named: Mapping[Var, Expr],
    context: Context,
    scopes: tuple[str, ...] = ("global", "shared"),
) -> Iterator[Touch]:
    """Each once, for every statement that makes it."""
    seen = set()
    plain = {var: value for var, value in named.items() if var not in context.refined}  # those know their divisors
    for access, stmt, around, conditions in guarded_accesses(block, parents):
        key = access, stmt
        if access.buffer.scope not in scopes or not access.indices or key in seen:
            continue
        seen.add(key)
        spelt_out = (condition.substitute(named) for condition in conditions)
        tests = [test for test in spelt_out if is_enumerable(test, test.variables)]
        element = Load(access.buffer, [index.substitute(plain) for index in access.indices])
        yield Touch(element, access.mode, tests, stmt, around, context)
