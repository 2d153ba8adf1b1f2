"""Expands a loop whose statements have stages into a prologue, a steady state and an epilogue.

A statement of stage 1 runs beside stage 0 of the next iteration:

    for k in range(n):          if 0 < n:
        first(k)   # stage 0        first(0)
        second(k)  # stage 1        for k in range(n - 1):
                                        second(k); first(k + 1)     in an order that suits the hardware
                                    second(n - 1)

The steady state is the serial order with the loop's boundary moved, so no value needs a second copy. That is legal if,
within an iteration, no dependence leads from stage 1 to stage 0, and no scalar crosses from one stage to the other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilec.analysis.dependence import Graph
from tilec.ir.expr import Var, lt
from tilec.ir.stmt import Block, For, Stmt, guarded, substitute

Stages = Mapping[Stmt, int]


def broken_dependence(graph: Graph, stages: Stages) -> str | None:
    """Says which dependence these stages would break, if any."""
    for edge in graph.edges:
        source, sink = edge.source.loc.line, edge.sink.loc.line
        if stages[edge.source] > stages[edge.sink] + edge.distance:
            return f"line {sink} must follow line {source} within an iteration"
        if isinstance(edge.value, Var) and stages[edge.source] != stages[edge.sink]:
            return f"line {sink} needs a value that line {source} binds"
    return None


def expand(loop: For, stages: Stages, order: Callable[[Sequence[Stmt]], Block]) -> Block:
    """`order` arranges the statements of the steady state, which it is given in their serial order."""
    first = [stmt for stmt in loop.body if stages[stmt] == 0]
    second = [stmt for stmt in loop.body if stages[stmt] == 1]
    counter = Var.counter(loop.var.name, loop.extent - 1)
    lagging = [replace(stmt, lag=1) for stmt in substitute(second, {loop.var: counter})]
    steady = order([*lagging, *substitute(first, {loop.var: counter + 1})])
    expanded = (
        *substitute(first, {loop.var: loop.var * 0}),
        replace(loop, var=counter, extent=loop.extent - 1, body=steady),
        *substitute(second, {loop.var: loop.extent - 1}),
    )
    return guarded(lt(0, loop.extent), expanded, loop.loc)
