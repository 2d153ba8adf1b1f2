"""Which fragments are live at each statement, and so how many registers a thread needs.

This is the compiler's one count of registers. It steers choices and decides no result, so it may be a little off: a
write ends a live range even if it covers only a part, and jumps are not followed. ptxas has the last word.

>>> from tests.passes import before
>>> body, context = before("form_channels", '''
... T.fill(s, 1)
... T.copy(s, p)
... T.fill(acc, 2)
... T.copy(acc, C[0, 0])
... T.copy(p, a)
... ''')
>>> live = Liveness(body, context)
>>> [sorted(fragment.name for fragment in live.during[stmt]) for stmt in body]
[['s'], ['p', 's'], ['acc', 'p'], ['acc', 'p'], ['p']]
>>> live.registers(body) - SCALAR_REGISTERS
48
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilec.analysis.dataflow import ForwardFlow, Place
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import as_int
from tilec.ir.stmt import Block, For, Gemm, Parallel, Reduce, Stmt, Store, read, touched, walk

Live = frozenset[Buffer]
REGISTER_BYTES = 4
SCALAR_REGISTERS = 16  # for addresses, counters and temporaries
MMA_OPERAND_REGISTERS = 20  # mma.sync takes its operands from shared memory through registers


class Liveness(ForwardFlow[Live]):
    """Walks each block from its end. `at_end` is what the code after the block reads."""

    def __init__(self, block: Block, context: Context, at_end: Live = frozenset()) -> None:
        super().__init__()
        self._context = context
        self.before: dict[Stmt, Live] = {}
        self.after: dict[Stmt, Live] = {}
        self.during: dict[Stmt, Live] = {}  # of the tile operations, and the other statements with none inside
        self._threads: dict[Buffer, int] = {}
        self.block(block, at_end)

    def registers(self, statements: Iterable[Stmt]) -> int:
        """The most that a thread needs at once while these statements run."""
        return max((self._needed_by(stmt) for stmt in walk(statements) if stmt in self.during), default=0)

    def join(self, a: Live, b: Live) -> Live:
        return a | b

    def block(self, block: Block, state: Live, parents: tuple[Stmt, ...] = ()) -> tuple[Block, Live]:
        return block, super().block(block[::-1], state, parents)[1]

    def statement(self, stmt: Stmt, state: Live, place: Place) -> tuple[Block, Live]:
        self.after[stmt] = state
        if stmt.blocks and not isinstance(stmt, Parallel):
            live = _before(stmt, self.enter(stmt, state, place)[1] - _cleared_by(stmt))
        else:
            live = state
            for inner in reversed(list(walk([stmt]))):
                live = _before(inner, live)
            self.during[stmt] = live | state
            threads = self._context.threads_of(place.parents).size
            self._threads.update(dict.fromkeys(live ^ state, threads))
        self.before[stmt] = live
        return (stmt,), live

    def _needed_by(self, stmt: Stmt) -> int:
        block = self._context.kernel.threads
        held = sum(fragment_registers(x, self._threads.get(x, block), self._context) for x in self.during[stmt])
        is_mma = isinstance(stmt, Gemm) and not stmt.is_asynchronous
        return held + SCALAR_REGISTERS + (MMA_OPERAND_REGISTERS if is_mma else 0)


def fragment_registers(fragment: Buffer, threads: int, context: Context) -> int:
    """A fragment that has no layout yet is taken to be spread evenly."""
    layout = context.fragments.get(fragment)
    elements = layout.registers if layout else fragment.size / threads
    return math.ceil(elements * fragment.dtype.bytes / REGISTER_BYTES)


def overwrites(stmt: Stmt, fragment: Buffer) -> bool:
    """Whether a statement is sure to set all of a fragment without reading what it held. This one is exact."""
    if isinstance(stmt, Parallel) and stmt.shape == fragment.extents:
        stores = (n for n, x in enumerate(stmt.body) if isinstance(x, Store) and x.place == fragment[stmt.vars])
        first = next(stores, None)
        return first is not None and fragment not in read(stmt.body[: first + 1])
    result = stmt.c if isinstance(stmt, Gemm) else stmt.dst if isinstance(stmt, Reduce) else None
    return result == fragment.whole() and fragment not in read([stmt])


def is_set_afresh(buffer: Buffer, block: Block) -> bool:
    """Whether the first statement of a block to use a tile or a scalar is sure to overwrite it."""
    first = next((stmt for stmt in block if buffer in touched([stmt])), None)
    if isinstance(first, Store):
        return first.place.buffer is buffer and not buffer.shape and buffer not in read([first])
    if isinstance(first, Parallel) and None in map(as_int, first.extents):
        return False
    return first is not None and None not in map(as_int, buffer.shape) and overwrites(first, buffer)


def _before(stmt: Stmt, after: Live) -> Live:
    """Without the statements inside it."""
    own = [access for access in stmt.accesses() if access.buffer.root.scope == "fragment"]
    if not own:
        return after
    set_here = {access.buffer.root for access in own if access.mode == "write"}
    return (after - set_here) | {access.buffer.root for access in own if access.mode != "write"}


def _cleared_by(loop: Stmt) -> Live:
    """The accumulators that a loop's first iteration starts afresh."""
    if not isinstance(loop, For):
        return frozenset()
    return frozenset(s.c.buffer for s in walk(loop.body) if isinstance(s, Gemm) and loop.var in s.clear.variables)
