"""Skips the scaling of a large fragment in a warp whose factors are all exactly 1, which changes no value.

A sum in tensor memory that is loaded and stored only to be scaled then stays where it is.

>>> from tests.passes import show
>>> show("skip_unit_scaling", '''
... T.gemm(a, b, acc, clear_accum=True)
... for k in T.serial(8):
...     for i, j in T.Parallel(64, 64):
...         acc[i, j] *= row[i]
... ''', skip_ones=True)
  wgmma acc = a @ b
  wait for gemm, leaving 0
  for k in range(8):
+   all_one = Collective('all', (4294967295, row[0] == 1.0 and row[1] == 1.0))
+   if all_one == 0:
      parallel acc[i, j] = acc[i, j] * row[i]
"""

from __future__ import annotations

from tilec.analysis.moves import only_store
from tilec.dtypes import int32, uint32
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Load, Var, all_of, const, eq, is_op
from tilec.ir.stmt import (
    LOOPS,
    Block,
    Collective,
    If,
    Parallel,
    Stmt,
    Store,
    read,
    reads_of,
    replace_statements,
    walk,
    written,
)
from tilec.ir.tmem import TmemMove
from tilec.passes.fission import distributed
from tilec.schedule.memory.tmem import is_unused_after

MOST_FACTORS = 8  # registers to test
LEAST_SCALED = 32  # registers, below which the vote and the branch cost as much as they save


def skip_unit_scaling(body: Block, context: Context) -> Block:
    changed: dict[Stmt, list[Stmt]] = {}
    for loop, parents, threads in context.walk(body):
        loops = [parent for parent in parents if isinstance(parent, LOOPS)]
        if isinstance(loop, Parallel) and loops and any(_multiplies_in_place(stmt) for stmt in loop.body):
            parts = distributed(loop, context)
            moves = _round_trip(loop, next(b for b in parents[-1].blocks if loop in b)) if len(parts) == 1 else ()
            steps = [step for part in parts for step in _skipped(part, moves, loops[-1], threads, context)]
            if len(steps) > len(parts):
                changed |= {loop: steps} | {move: [] for move in moves}
    return replace_statements(body, changed)


def skips_scaling(loop: Stmt) -> bool:
    """Whether this pass has put a vote into a loop."""
    return any(isinstance(stmt, Collective) and stmt.name == "all" for stmt in walk([loop]))


def _multiplies_in_place(stmt: Stmt) -> bool:
    return isinstance(stmt, Store) and stmt.place.buffer.scope == "fragment" and is_op(stmt.value, "mul")


def _round_trip(scaling: Parallel, block: Block) -> Block:
    """The load from tensor memory just before the loop and the store just after, if no more needs what they move."""
    at = block.index(scaling)
    load, store = (block[n] if 0 <= n < len(block) else None for n in (at - 1, at + 1))
    if not (isinstance(load, TmemMove) and isinstance(store, TmemMove)) or load.is_store or not store.is_store:
        return ()
    fragment = load.fragment.buffer
    is_alone = written([scaling]) == {fragment} and is_unused_after(fragment, block[at + 2 :])
    return (load, store) if is_alone and (load.tile, load.fragment) == (store.tile, store.fragment) else ()


def _skipped(scaling: Parallel, moves: Block, loop: Stmt, threads: Threads, context: Context) -> list[Stmt]:
    stmt, loc = only_store(scaling.body), scaling.loc
    if stmt is None or not _multiplies_in_place(stmt) or stmt.place not in stmt.value.args:
        return [scaling]
    factor = stmt.value.args[stmt.value.args[0] == stmt.place]
    if not isinstance(factor, Load) or factor.buffer.scope != "fragment":
        if any(
            node.buffer.size < stmt.place.buffer.size for node in reads_of(factor) if node.buffer.scope == "fragment"
        ):
            context.remarks.declined("skip_ones", loc, "the factor is a formula; put each row's in a fragment first")
        return [scaling]
    factors, scaled = (context.registers_of(element.buffer) for element in (factor, stmt.place))
    if factors.size > MOST_FACTORS:
        return [scaling]
    obstacle = None if threads.are_whole() else "its threads are not whole warps"
    doubt = f"each thread scales only {scaled.size} values" if scaled.size < LEAST_SCALED else None
    if not moves and not _is_chosen(factor.buffer, loop):
        doubt = "no test in the loop holds the factors still, so they are seldom all 1"
    if not context.decide("skip_ones", loc, "skipped by a warp whose factors are all 1", obstacle, doubt):
        return [scaling]
    all_one, are_ones = Var("all_one", int32), all_of(eq(factors[r,], 1) for r in range(factors.size))
    vote = Collective("all", (const(-1, uint32), are_ones), all_one, loc=loc)
    return [vote, If(eq(all_one, 0), (*moves[:1], scaling.map_blocks(tuple), *moves[1:]), loc=loc)]


def _is_chosen(factors: Buffer, loop: Stmt) -> bool:
    """Whether a select or a branch has a say in the factors, through fragments of their own size."""
    sources, steps = {factors}, [stmt for stmt in walk([loop]) if isinstance(stmt, Parallel)]
    known = 0
    while known < len(sources):
        known = len(sources)
        feeding = [step for step in steps if written([step]) & sources]
        sources |= {buffer for buffer in read(feeding) if buffer.scope == "fragment" and buffer.size == factors.size}
    statements = list(walk(step for step in steps if written([step]) & sources))
    selects = (is_op(node, "select") for stmt in statements for expr in stmt.expressions() for node in expr.walk())
    return any(isinstance(stmt, If) for stmt in statements) or any(selects)
