"""Refuses a parallel loop whose iterations store different values to one place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tilec.errors import ProgramError
from tilec.ir.context import Context
from tilec.ir.evaluate import evaluate, evaluate_indices, grid, is_enumerable
from tilec.ir.expr import TRUE, Expr, Var, le, linear, lt, negate, op, terms_of
from tilec.ir.stmt import Block, For, If, Let, Parallel, Store, walk


def check_parallel_stores(body: Block, context: Context) -> Block:
    for loop in walk(body):
        if isinstance(loop, Parallel):
            for stmt, condition, bound in _stores(loop.body, TRUE, {}):
                if stmt.place.buffer.scope != "local" and is_enumerable(condition, loop.vars):
                    _check(loop, stmt, condition, bound)
    return body


def _stores(block: Block, condition: Expr, bound: dict[Var, Expr]) -> Iterator[tuple[Store, Expr, dict[Var, Expr]]]:
    for stmt in block:
        if isinstance(stmt, Let) and (value := stmt.value.substitute(bound)).size < 1000:
            bound = {**bound, stmt.var: value}
        elif isinstance(stmt, Store):
            yield stmt, condition, bound
        elif isinstance(stmt, For) and stmt.extent.lo > 0:
            yield from _stores(stmt.body, condition, bound)
        elif isinstance(stmt, If):
            yield from _stores(stmt.then, op("and", condition, stmt.condition), bound)
            yield from _stores(stmt.otherwise, op("and", condition, negate(stmt.condition)), bound)


def _check(loop: Parallel, stmt: Store, condition: Expr, bound: dict[Var, Expr]) -> None:
    private = {var for inner in walk(loop.body) if not isinstance(inner, For) for var in inner.binds}
    moving = []
    for index in stmt.place.args:
        terms = terms_of(index)[0]
        part = linear(((t, k) for t, k in terms.items() if not t.variables.isdisjoint(loop.vars)), 0, index.dtype)
        if index.reads_memory or not private.isdisjoint(index.variables) or not is_enumerable(part, loop.vars):
            return
        moving.append(part)
    if all(any(var == part for part in moving) for var, n in zip(loop.vars, loop.shape, strict=True) if n > 1):
        return
    values = grid(loop.vars, loop.shape)
    runs = np.broadcast_to(evaluate(condition, values), loop.shape)
    for index, extent in zip(stmt.place.args, stmt.place.buffer.shape, strict=True):
        for test in (le(0, index), lt(index, extent)):  # a store outside a tensor is dropped
            if is_enumerable(test, loop.vars):
                runs = runs & evaluate(test, values)
    value = stmt.value.substitute(bound)
    # An update of the place itself differs from iteration to iteration, whatever it adds.
    inputs = list(loop.vars) if stmt.place in set(value.walk()) else list(_inputs(value, loop.vars))
    if not inputs or not runs.any():
        return
    places = evaluate_indices(moving or [linear([])], values, loop.shape)[runs]
    _, first, group = np.unique(places, axis=0, return_index=True, return_inverse=True)
    signatures = evaluate_indices(inputs, values, loop.shape)[runs]
    if len(differing := np.flatnonzero((signatures != signatures[first[group.ravel()]]).any(axis=1))):
        iterations = np.argwhere(runs)
        one, other = (
            ", ".join(f"{var.name}={index}" for var, index in zip(loop.vars, iterations[n], strict=True))
            for n in (first[group.ravel()[differing[0]]], differing[0])
        )
        raise ProgramError(
            f"two iterations of a parallel loop store different values to one element of `{stmt.place.buffer.name}`",
            stmt.loc,
            f"They are ({one}) and ({other}); the iterations of T.Parallel must be independent.",
            "Combine the values with T.reduce_sum or its kin, T.atomic_add, a reducer, or an inner T.serial loop.",
        )


def _inputs(value: Expr, variables: Sequence[Var]) -> Iterator[Expr]:
    """The largest parts of a value that the iteration alone decides."""
    if value.variables.isdisjoint(variables):
        return
    if is_enumerable(value, variables):
        yield value
    else:
        for arg in value.args:
            yield from _inputs(arg, variables)
