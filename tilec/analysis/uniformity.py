"""Which values and which control flow depend on given sources."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Var
from tilec.ir.scheduled import ChannelOp
from tilec.ir.stmt import (
    LOOPS,
    Block,
    Collective,
    For,
    If,
    Jump,
    Let,
    OnThreads,
    Parallel,
    Stmt,
    Store,
    reads_of,
    walk,
    walk_paths,
)


class Taint:
    """Follows `variables`, loads from buffers that `is_source` accepts, and the results of atomics and calls."""

    def __init__(self, block: Block, variables: Iterable[Var], is_source: Callable[[Buffer], bool]) -> None:
        self._marked: set[Var | Buffer | Stmt] = set(variables)
        self._is_source = is_source
        self._paths = dict(walk_paths(block))
        self._uneven = _unevenly_stored(self._paths)
        size = -1
        while size != len(self._marked):
            size = len(self._marked)
            for stmt in self._paths:
                self._visit(stmt)

    def in_value(self, expr: Expr) -> bool:
        return not self._marked.isdisjoint(expr.variables) or any(
            self._in_buffer(access.buffer) for access in reads_of(expr)
        )

    def _in_buffer(self, buffer: Buffer) -> bool:
        return buffer.root in self._marked or self._is_source(buffer.root) or any(map(self.in_value, buffer.geometry))

    def in_operands(self, stmt: Stmt) -> bool:
        return any(map(self.in_value, stmt.expressions()))

    def steers(self, stmt: Stmt) -> bool:
        """Whether the path through this branch or loop is tainted."""
        return stmt in self._marked

    def controls(self, stmt: Stmt) -> bool:
        """Whether it is tainted if, or how often, this statement runs."""
        return not self._marked.isdisjoint(self._paths[stmt])

    def _visit(self, stmt: Stmt) -> None:
        parents = self._paths[stmt]
        if isinstance(stmt, If | For):
            if self.in_operands(stmt):
                self._marked.add(stmt)
        elif isinstance(stmt, Jump):
            loops = [depth for depth, parent in enumerate(parents) if isinstance(parent, LOOPS)]
            if loops and stmt.kind != "return" and not self._marked.isdisjoint(parents[loops[-1] :]):
                self._marked.add(parents[loops[-1]])
        elif isinstance(stmt, Let):
            if self.in_value(stmt.value):
                self._marked.add(stmt.var)
        elif not (isinstance(stmt, Parallel) or (isinstance(stmt, Collective) and stmt.name.startswith("block_"))):
            self._marked.update(stmt.binds)
            by_some_threads = self.controls(stmt) or any(isinstance(p, Parallel) for p in parents)
            is_computed = isinstance(stmt, Store | ChannelOp)  # all threads move through a ring alike
            if by_some_threads or not is_computed or stmt in self._uneven or self.in_operands(stmt):
                changed = (access.buffer.root for access in stmt.accesses() if access.mode != "read")
                self._marked.update(buffer for buffer in changed if buffer.scope == "local")


def _unevenly_stored(paths: Mapping[Stmt, tuple[Stmt, ...]]) -> set[Stmt]:
    """The stores to a local array, by one range of threads, that only some threads of one of its readers make."""
    ranges = {stmt: [p for p in parents if isinstance(p, OnThreads)][-1:] for stmt, parents in paths.items()}
    stores = [stmt for stmt in paths if isinstance(stmt, Store) and stmt.place.buffer.scope == "local" and ranges[stmt]]
    readers: defaultdict[Buffer, set[OnThreads | None]] = defaultdict(set)
    for stmt in paths if stores else ():
        for access in stmt.accesses():
            if access.mode == "read":
                readers[access.buffer.root].add(ranges[stmt][0] if ranges[stmt] else None)

    def is_even(writer: OnThreads, reader: OnThreads | None) -> bool:
        if reader is None:
            return False
        common = min(writer.first + writer.count, reader.first + reader.count) - max(writer.first, reader.first)
        return common <= 0 or common == reader.count

    return {s for s in stores if not all(is_even(ranges[s][0], reader) for reader in readers[s.place.buffer.root])}


def divergence(block: Block, thread: Var) -> Taint:
    """What may differ from thread to thread."""
    iterations = (var for stmt in walk(block) if isinstance(stmt, Parallel) for var in stmt.vars)
    return Taint(block, [thread, *iterations], lambda buffer: False)
