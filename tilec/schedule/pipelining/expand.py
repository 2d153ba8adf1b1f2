"""Expands a loop whose statements have stages into a prologue, a steady state and an epilogue.

In iteration k of the steady state, a statement of stage s does its work for iteration k - s.

    for k in range(n):              load(0)
        load(k)    # stage -1       for k in range(n):
        use(k)     # stage 0            use(k)
        free(k)    # stage 1            if 0 < k: free(k - 1)
                                        if k + 1 < n: load(k + 1)
                                    if 0 < n: free(n - 1)

A wgmma cannot stay in flight past such a test, so a loop of GEMMs has its first iteration peeled in place of them.
The caller answers for the dependences, and for the copies of values that cross stages.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from tilec.ir.expr import Expr, Var, as_expr, cast, lt
from tilec.ir.scheduled import SelfOrdered
from tilec.ir.stmt import Block, For, Let, Stmt, guarded, rebound, substitute

Stages = Mapping[Stmt, int]  # 0 for a statement that is not named


def expand(loop: For, stages: Stages, harmless: Collection[Stmt] = ()) -> Block:
    """The loop's body stands in the order of the steady state. No stage is above 1.

    A `harmless` statement may also run for an iteration that never comes, and so needs no test.
    """

    def ahead(stmt: Stmt, iteration: Expr) -> Block:
        return substitute([stmt], {loop.var: iteration}) if stmt in harmless else _unless_past(stmt, iteration, loop)

    prologue: list[Stmt] = []
    for stage in sorted({stage for stage in stages.values() if stage < 0}):
        early = [stmt for stmt in loop.body if stages.get(stmt) == stage]
        if stage == -1 and all(stmt in harmless for stmt in early):
            prologue += substitute(early, {loop.var: loop.var * 0})
        else:
            warm_up = Var.counter("warm_up", -stage)
            started = tuple(new for stmt in early for new in ahead(stmt, warm_up))
            prologue.append(For(warm_up, as_expr(-stage), started, "unrolled", loc=loop.loc))

    steady: list[Stmt] = []
    for stmt in loop.body:
        stage = stages.get(stmt, 0)
        if stage < 0:
            steady += _lagging(ahead(stmt, loop.var - stage), stage)
        elif stage > 0:
            steady += guarded(lt(0, loop.var), _lagging(substitute([stmt], {loop.var: loop.var - 1}), 1), stmt.loc)
        else:
            steady.append(stmt)

    last = substitute((stmt for stmt in loop.body if stages.get(stmt, 0) > 0), {loop.var: loop.extent - 1})
    epilogue = guarded(lt(0, loop.extent), last, loop.loc) if last else ()
    return *prologue, replace(loop, body=tuple(steady)), *epilogue


def expand_peeled(loop: For, stages: Stages, order: Sequence[Stmt]) -> Block:
    """The loop's body stands in its serial order, and `order` is that of the steady state. Stages are 0 and 1."""
    first = [stmt for stmt in loop.body if not stages.get(stmt)]
    second = [stmt for stmt in loop.body if stages.get(stmt)]
    if not second:
        return (replace(loop, body=tuple(order), is_scheduled=True),)
    counter = Var.counter(loop.var.name, loop.extent - 1)
    steady: list[Stmt] = []
    for stmt in order:
        stage = stages.get(stmt, 0)
        steady += _lagging(substitute([stmt], {loop.var: counter + 1 - stage}), stage)
    expanded = (
        *rebound(substitute(first, {loop.var: loop.var * 0})),
        replace(loop, var=counter, extent=loop.extent - 1, body=tuple(steady), is_scheduled=True),
        *rebound(substitute(second, {loop.var: loop.extent - 1})),
    )
    return guarded(lt(0, loop.extent), expanded, loop.loc)


def _unless_past(stmt: Stmt, iteration: Expr, loop: For) -> Block:
    """The iteration gets a name with the range of the loop's own variable, which the test justifies."""
    if isinstance(stmt, SelfOrdered):  # no later pass may look inside, so the test goes there too
        return (replace(stmt, body=_tested(stmt.body, iteration, loop)),)
    return _tested((stmt,), iteration, loop)


def _tested(block: Block, iteration: Expr, loop: For) -> Block:
    ahead = Var.like(f"{loop.var.name}_ahead", loop.var)
    named = Let(ahead, cast(iteration, ahead.dtype), loc=loop.loc)
    return guarded(lt(iteration, loop.extent), (named, *substitute(block, {loop.var: ahead})), loop.loc)


def _lagging(block: Iterable[Stmt], stage: int) -> list[Stmt]:
    return [replace(stmt, lag=stmt.lag + stage) for stmt in block]
