"""The dependence graph of a loop's body: which of its statements must keep their order, and across how many iterations.

>>> from tests.passes import before
>>> body, context = before("form_channels", '''
... for k in T.serial(4):
...     T.copy(A[0, k * 64], a)
...     T.gemm(a, a, acc)
... ''')
>>> for edge in Dependences(context).graph(body[-1].body).edges:
...     print(edge)
line 11 -> line 12 through a, distance 0
line 11 -> line 11 through a, distance 1
line 12 -> line 11 through a, distance 1
line 12 -> line 12 through acc, distance 1
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilec.analysis.effects import Effects
from tilec.analysis.slicing import needs
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.explicit import CpAsync, MmaAtom, TmaCopy, WgmmaAtom, is_meeting
from tilec.ir.expr import Var
from tilec.ir.scheduled import ChannelOp, SelfOrdered, TensorCopy
from tilec.ir.stmt import Assert, Extern, Gemm, Print, Stmt, walk, walk_paths
from tilec.ir.tmem import Tcgen05Atom


class Unit(enum.Enum):
    """The part of an SM that does a statement's work."""

    TENSOR = "tensor cores"
    TMA = "TMA"
    CP_ASYNC = "cp.async"
    THREADS = "threads"


def unit_of(stmt: Stmt) -> Unit:
    if isinstance(stmt, Gemm | MmaAtom | WgmmaAtom | Tcgen05Atom):
        return Unit.TENSOR
    if isinstance(stmt, TensorCopy | TmaCopy):
        return Unit.TMA
    if isinstance(stmt, CpAsync) or stmt.queue == "cp_async":
        return Unit.CP_ASYNC
    return Unit.THREADS


@dataclass(frozen=True)
class Edge:
    """`sink` must follow the `source` of `distance` iterations before.

    `value` is the buffer that both access and one writes, or the scalar that one binds and the other uses. It is None
    where the order itself matters: at an acquire or a release, at output, and among tensors that may overlap.
    """

    source: Stmt
    sink: Stmt
    value: Buffer | Var | None
    distance: int

    def __str__(self) -> str:
        through = f" through {self.value.name}" if self.value is not None else ""
        return f"line {self.source.loc.line} -> line {self.sink.loc.line}{through}, distance {self.distance}"


@dataclass(frozen=True)
class Graph:
    statements: tuple[Stmt, ...]
    edges: tuple[Edge, ...]

    @functools.cached_property
    def ancestors(self) -> dict[Stmt, set[Stmt]]:
        """For each statement, all that must come before it within one iteration."""
        found: dict[Stmt, set[Stmt]] = {stmt: set() for stmt in self.statements}
        for edge in self.edges:  # those of distance 0 stand in the order of their sinks
            if edge.distance == 0:
                found[edge.sink] |= {edge.source, *found[edge.source]}
        return found


class Dependences:
    """Builds graphs over the statements of one loop, in any order, and analyses each statement once."""

    def __init__(self, context: Context) -> None:
        self._node = functools.cache(functools.partial(_Node, context=context))
        self._conflicts = functools.cache(lambda a, b: tuple(self._node(a).conflicts_with(self._node(b))))

    def graph(self, statements: Sequence[Stmt]) -> Graph:
        """Buffers are taken whole, so a dependence between iterations has the distance 1."""
        within: list[Edge] = []
        across: list[Edge] = []
        for position, later in enumerate(statements):
            for earlier in statements[:position]:
                values = self._conflicts(earlier, later)
                within += [Edge(earlier, later, value, 0) for value in values]
                within += [Edge(earlier, later, var, 0) for var in earlier.binds if var in self._node(later).needs]
                across += [Edge(later, earlier, value, 1) for value in values]
            across += [Edge(later, later, value, 1) for value in self._conflicts(later, later)]
        return Graph(tuple(statements), (*within, *across))


class _Node:
    def __init__(self, stmt: Stmt, context: Context) -> None:
        self.effects = Effects([stmt], context)
        self.needs = {value for inner in walk([stmt]) for value in needs(inner)}
        self.stays_put = False
        for inner, parents in walk_paths([stmt]):
            if isinstance(inner, ChannelOp):
                reads, writes = inner.position_effects
                self.effects.reads.update(reads)
                self.effects.writes.update(writes)
            # A wait for a stage ends a load, though it accesses nothing itself, so nothing may pass a release.
            meets = is_meeting(inner) and not any(isinstance(parent, SelfOrdered) for parent in parents)
            if isinstance(inner, Print | Assert | Extern) or meets or inner.acquires or inner.releases:
                self.stays_put = True

    def conflicts_with(self, other: _Node) -> Iterator[Buffer | None]:
        shared = self.effects.conflicts_with(other.effects)
        yield from sorted(shared, key=lambda buffer: buffer.name if buffer else "")
        if (self.stays_put or other.stays_put) and None not in shared:
            yield None
