"""Forward dataflow over the structured IR, with the statements that a pass inserts on the way.

A subclass says what one statement does to its state, and how two states join. The walker follows branches, and iterates
each loop until the state at its head is a fixed point.

>>> from tilec.errors import NOWHERE
>>> from tilec.ir.expr import Var, as_expr
>>> from tilec.ir.stmt import Barrier, For, Print
>>> class Unsynchronised(ForwardFlow[bool]):
...     '''Places a barrier between any two prints. The state says whether one has run since the last barrier.'''
...     def join(self, a, b):
...         return a or b
...     def statement(self, stmt, state, place):
...         if stmt.blocks:
...             return self.enter(stmt, state, place)
...         return ((Barrier(loc=NOWHERE), stmt) if state else (stmt,)), True
>>> loop = For(Var("i"), as_expr(4), (Print(("hello",), loc=NOWHERE),), loc=NOWHERE)
>>> (placed,), _ = Unsynchronised().block((loop,), False)
>>> [type(stmt).__name__ for stmt in placed.body]  # the print follows itself round the loop
['Barrier', 'Print']
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from tilec.ir.stmt import LOOPS, Block, For, Forever, If, Stmt

State = TypeVar("State")


class Place(NamedTuple):
    """Where a statement stands."""

    parents: tuple[Stmt, ...]  # outermost first
    block: Block
    position: int


class ForwardFlow(abc.ABC, Generic[State]):
    """States are values: a method returns a new one, and never changes the one that it is given."""

    def __init__(self) -> None:
        self._at_jumps: list[State] = []
        # Without this, each level of nested loops would double the work.
        self._settled: dict[tuple[Stmt, Hashable], tuple[Stmt, State]] = {}

    @abc.abstractmethod
    def join(self, a: State, b: State) -> State:
        """The state where two paths meet."""

    @abc.abstractmethod
    def statement(self, stmt: Stmt, state: State, place: Place) -> tuple[Block, State]:
        """What to run for `stmt`, and the state after that. Calls `enter` to go inside it, and `jump` where it may."""

    def block(self, block: Block, state: State, parents: tuple[Stmt, ...] = ()) -> tuple[Block, State]:
        result: list[Stmt] = []
        for position, stmt in enumerate(block):
            replacement, state = self.statement(stmt, state, Place(parents, block, position))
            result += replacement
        return tuple(result), state

    def enter(self, stmt: Stmt, state: State, place: Place) -> tuple[Block, State]:
        """Walks the blocks of a statement, if it has any."""
        inside = (*place.parents, stmt)
        if isinstance(stmt, If):
            stmt, state = self.branch(stmt, state, inside)
        elif isinstance(stmt, LOOPS):
            key = stmt, frozenset(state.items()) if isinstance(state, Mapping) else state
            if key not in self._settled:
                self._settled[key] = self._fixed_point(stmt, state, inside)
            stmt, state = self._settled[key]
        elif stmt.blocks:
            (name,) = stmt.block_fields
            body, state = self.block(getattr(stmt, name), state, inside)
            stmt = stmt.map_blocks(lambda _: body)
        return (stmt,), state

    def jump(self, state: State) -> None:
        """Notes that a break or a continue may take this state to the innermost loop's head or exit."""
        self._at_jumps.append(state)

    def branch(self, branch: If, state: State, inside: tuple[Stmt, ...]) -> tuple[Stmt, State]:
        then, after_then = self.block(branch.then, state, inside)
        otherwise, after_otherwise = self.block(branch.otherwise, state, inside)
        return replace(branch, then=then, otherwise=otherwise), self.join(after_then, after_otherwise)

    def iteration(self, loop: For | Forever, state: State, inside: tuple[Stmt, ...]) -> tuple[Block, State]:
        """One pass over a loop's body."""
        return self.block(loop.body, state, inside)

    def after_loop(self, loop: For | Forever, at_head: State, at_end: State) -> State:
        """The state at the head also covers a loop with no iterations."""
        return at_head

    def _fixed_point(self, loop: For | Forever, state: State, inside: tuple[Stmt, ...]) -> tuple[Stmt, State]:
        outer_jumps = self._at_jumps
        while True:
            self._at_jumps = []
            body, at_end = self.iteration(loop, state, inside)
            at_end = functools.reduce(self.join, self._at_jumps, at_end)
            joined = self.join(state, at_end)
            if joined == state:
                self._at_jumps = outer_jumps
                return replace(loop, body=body), self.after_loop(loop, state, at_end)
            state = joined
