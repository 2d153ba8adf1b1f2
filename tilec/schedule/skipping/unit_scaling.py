"""Skips the scaling of a large fragment in a warp whose factors are all exactly 1, which changes no value.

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

from tilec.dtypes import int32, uint32
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Load, Var, all_of, const, eq, is_op
from tilec.ir.stmt import LOOPS, Block, Collective, If, Parallel, Stmt, Store, read, replace_statements, walk, written

MOST_FACTORS = 8  # registers to test
LEAST_SCALED = 32  # registers, below which the vote and the branch cost as much as they save


def skip_unit_scaling(body: Block, context: Context) -> Block:
    changed: dict[Stmt, list[Stmt]] = {}
    for loop, parents, threads in context.walk(body):
        stmt = loop.body[0] if isinstance(loop, Parallel) and len(loop.body) == 1 else None
        if not isinstance(stmt, Store) or not is_op(stmt.value, "mul") or stmt.place not in stmt.value.args:
            continue
        factor = stmt.value.args[stmt.value.args[0] == stmt.place]
        if not isinstance(factor, Load) or not factor.buffer.scope == stmt.place.buffer.scope == "fragment":
            continue
        factors, scaled = (context.registers_of(element.buffer) for element in (factor, stmt.place))
        if factors.size > MOST_FACTORS or not any(isinstance(parent, LOOPS) for parent in parents):
            continue
        obstacle = None if threads.are_whole() else "its threads are not whole warps"
        doubt = f"each thread scales only {scaled.size} values" if scaled.size < LEAST_SCALED else None
        if not _is_chosen(factor.buffer, [parent for parent in parents if isinstance(parent, LOOPS)][-1]):
            doubt = "no test in the loop holds the factors still, so they are seldom all 1"
        if context.decide("skip_ones", loop.loc, "skipped by a warp whose factors are all 1", obstacle, doubt):
            all_one, are_ones = Var("all_one", int32), all_of(eq(factors[r,], 1) for r in range(factors.size))
            vote = Collective("all", (const(-1, uint32), are_ones), all_one, loc=loop.loc)
            changed[loop] = [vote, If(eq(all_one, 0), (loop.map_blocks(tuple),), loc=loop.loc)]
    return replace_statements(body, changed)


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
