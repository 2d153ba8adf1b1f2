"""What a block of statements does to memory. Every pass that moves an access asks this whether it may.

Besides reads and writes there is memory order. After an acquire, memory that others can reach may hold new values, so
no access may move above one. A release tells others that all before it is done, so no access may move below one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tilec.ir.buffer import PRIVATE_SCOPES, Buffer
from tilec.ir.context import Context
from tilec.ir.stmt import LOOPS, Block, If, Stmt, accesses, walk


class Effects:
    """Buffers are named by `Context.memory`, so those that may overlap count as one."""

    def __init__(self, block: Iterable[Stmt], context: Context) -> None:
        statements = tuple(block)
        self._context = context
        self.reads: set[Buffer | None] = set()
        self.writes: set[Buffer | None] = set()
        self._shares_memory = False
        for access in accesses(statements):
            if access.mode != "write":
                self.reads.add(context.memory(access.buffer))
            if access.mode != "read":
                self.writes.add(context.memory(access.buffer))
            self._shares_memory = self._shares_memory or self._others_may_write(access.buffer)
        self.acquire = next((stmt for stmt in walk(statements) if stmt.acquires), None)
        self.release = next((stmt for stmt in walk(statements) if stmt.releases), None)

    def may_change(self, buffer: Buffer) -> bool:
        """Whether a load from `buffer` may give one value before the block and another after it."""
        if self._context.memory(buffer) in self.writes:
            return True
        return self.acquire is not None and self._others_may_write(buffer)

    def may_observe(self, buffer: Buffer) -> bool:
        """Whether it matters if a store to `buffer` comes before the block or after it."""
        memory = self._context.memory(buffer)
        if memory in self.reads or memory in self.writes:
            return True
        return self._orders_memory and self._others_may_write(buffer)

    def conflicts_with(self, other: Effects) -> set[Buffer | None]:
        """The memory that one of the two blocks writes, and the other accesses."""
        return self.writes & (other.reads | other.writes) | self.reads & other.writes

    def commute_with(self, other: Effects) -> bool:
        """Whether the two blocks may run in either order."""
        if self.conflicts_with(other):
            return False
        if self._orders_memory and (other._orders_memory or other._shares_memory):
            return False
        return not (other._orders_memory and self._shares_memory)

    @property
    def _orders_memory(self) -> bool:
        return self.acquire is not None or self.release is not None

    def _others_may_write(self, buffer: Buffer) -> bool:
        return buffer.root.scope not in PRIVATE_SCOPES and not self._context.is_constant(buffer)


def acquires_before(body: Block, is_shared: Callable[[Stmt], bool] = lambda stmt: False) -> dict[Stmt, Stmt]:
    """For each statement that may run after an acquire, also in a loop's later iteration, such an acquire.

    Those that `is_shared` accepts do not count: every role makes them for itself.
    """
    return _reached_from({stmt for stmt in walk(body) if stmt.acquires and not is_shared(stmt)}, body, backwards=False)


def releases_after(body: Block) -> dict[Stmt, Stmt]:
    """For each statement that may run before a release, such a release."""
    return _reached_from({stmt for stmt in walk(body) if stmt.releases}, body, backwards=True)


def _reached_from(sources: set[Stmt], body: Block, backwards: bool) -> dict[Stmt, Stmt]:
    reached: dict[Stmt, Stmt] = {}

    def visit(block: Block, source: Stmt | None) -> None:
        for stmt in reversed(block) if backwards else block:
            inside = next((inner for inner in walk([stmt]) if inner in sources), None)
            # A loop comes round again, and what a branch tests is read before either arm.
            if inside and (isinstance(stmt, LOOPS) or (backwards and isinstance(stmt, If))):
                source = source or inside
            if source:
                reached[stmt] = source
            for inner in stmt.blocks:
                visit(inner, source)
            source = source or inside

    if sources:
        visit(body, None)
    return reached
