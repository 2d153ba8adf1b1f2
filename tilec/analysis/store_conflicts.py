"""Which iterations of a parallel loop store different values to one place, found by enumeration."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilec.errors import ProgramError
from tilec.ir.evaluate import evaluate, evaluate_indices, grid, is_enumerable
from tilec.ir.expr import TRUE, Expr, Var, as_expr, as_int, le, linear, lt, negate, op, terms_of
from tilec.ir.program import Kernel
from tilec.ir.stmt import Block, For, If, Let, Parallel, Stmt, Store, replace_statements, substitute, touched, walk
from tilec.layout.fragment import Digit, fit_digits

_MOST_ITERATIONS = 1 << 17


class Conflict(NamedTuple):
    indices: list[Expr]  # of the place, as far as the iteration decides them
    is_update: bool
    error: ProgramError


def first_conflict(loop: Parallel) -> Conflict | None:
    for stmt, condition, bound in _stores(loop.body, TRUE, {}):
        is_decidable = stmt.place.buffer.scope != "local" and is_enumerable(condition, loop.vars)
        if is_decidable and (conflict := _conflict(loop, stmt, condition, bound)):
            return conflict
    return None


def serialise_updates(body: Block, kernel: Kernel) -> Block:
    """Where the program gives layouts, the iterations that update one place become a serial loop within one."""
    has_layouts = any(buffer.scope == "fragment" for buffer in kernel.layouts)

    def serialised(loop: Parallel) -> Parallel:
        conflict = first_conflict(loop)
        folded = _with_serial_updates(loop, conflict.indices, kernel) if conflict and conflict.is_update else None
        return loop if folded is None else serialised(folded)

    changed: dict[Stmt, list[Stmt]] = {}
    for loop in walk(body):
        if not isinstance(loop, Parallel) or not (has_layouts or loop.layout) or not _can_enumerate(loop):
            continue
        if (new := serialised(loop)) is not loop:
            changed[loop] = [new]
    return replace_statements(body, changed) if changed else body


def _can_enumerate(loop: Parallel) -> bool:
    return all(as_int(extent) for extent in loop.extents) and math.prod(loop.shape) <= _MOST_ITERATIONS


def _with_serial_updates(loop: Parallel, indices: list[Expr], kernel: Kernel) -> Parallel | None:
    """One iteration for each place, if the iterations that share a place follow one pattern."""
    reads_thread = any(kernel.thread in x.variables for stmt in walk(loop.body) for x in stmt.expressions())
    if loop.layout is not None and (reads_thread or any(buffer.scope == "local" for buffer in touched([loop]))):
        return None  # the results show which thread runs an iteration
    places = evaluate_indices(indices, grid(loop.vars, loop.shape), loop.shape).reshape(-1, len(indices))
    _, first, group, sizes = np.unique(places, axis=0, return_index=True, return_inverse=True, return_counts=True)
    if sizes.min() != sizes.max():
        return None
    order = np.argsort(first[group.ravel()], kind="stable")
    members = np.stack(np.unravel_index(order, loop.shape), axis=-1).reshape(len(sizes), sizes[0], -1)
    across, within = fit_digits(members[:, 0]), fit_digits(members[0])
    if across is None or within is None or (members != members[:, :1] + members[:1]).any():
        return None

    values: dict[Var, Expr] = {var: var * 0 for var in loop.vars}

    def counter(digit: Digit) -> Var:
        old = loop.vars[digit.dim]
        new = Var.counter(old.name, digit.extent)
        values[old] += new * digit.step
        return new

    outer = [counter(digit) for digit in reversed(across)] or [Var.counter("i", 1)]
    inner = [counter(digit) for digit in within]
    body = substitute(loop.body, values)
    for var in inner:
        body = (For(var, as_expr(var.hi + 1), body, loc=loop.loc),)
    return Parallel(tuple(outer), tuple(as_expr(var.hi + 1) for var in outer), body, loc=loop.loc)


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


def _conflict(loop: Parallel, stmt: Store, condition: Expr, bound: dict[Var, Expr]) -> Conflict | None:
    private = {var for inner in walk(loop.body) if not isinstance(inner, For) for var in inner.binds}
    moving = []
    for index in stmt.place.args:
        terms = terms_of(index)[0]
        part = linear(((t, k) for t, k in terms.items() if not t.variables.isdisjoint(loop.vars)), 0, index.dtype)
        if index.reads_memory or not private.isdisjoint(index.variables) or not is_enumerable(part, loop.vars):
            return None
        moving.append(part)
    if all(any(var == part for part in moving) for var, n in zip(loop.vars, loop.shape, strict=True) if n > 1):
        return None
    values = grid(loop.vars, loop.shape)
    runs = np.broadcast_to(evaluate(condition, values), loop.shape)
    for index, extent in zip(stmt.place.args, stmt.place.buffer.shape, strict=True):
        for test in (le(0, index), lt(index, extent)):  # a store outside a tensor is dropped
            if is_enumerable(test, loop.vars):
                runs = runs & evaluate(test, values)
    value = stmt.value.substitute(bound)
    # An update of the place itself differs from iteration to iteration, whatever it adds.
    is_update = stmt.place in set(value.walk())
    inputs = list(loop.vars) if is_update else list(_inputs(value, loop.vars))
    if not inputs or not runs.any():
        return None
    moving = moving or [linear([])]
    places = evaluate_indices(moving, values, loop.shape)[runs]
    _, first, group = np.unique(places, axis=0, return_index=True, return_inverse=True)
    signatures = evaluate_indices(inputs, values, loop.shape)[runs]
    if len(differing := np.flatnonzero((signatures != signatures[first[group.ravel()]]).any(axis=1))):
        iterations = np.argwhere(runs)
        one, other = (
            ", ".join(f"{var.name}={index}" for var, index in zip(loop.vars, iterations[n], strict=True))
            for n in (first[group.ravel()[differing[0]]], differing[0])
        )
        error = ProgramError(
            f"two iterations of a parallel loop store different values to one element of `{stmt.place.buffer.name}`",
            stmt.loc,
            f"They are ({one}) and ({other}); the iterations of T.Parallel must be independent.",
            "Combine the values with T.reduce_sum or its kin, T.atomic_add, a reducer, or an inner T.serial loop.",
        )
        return Conflict(moving, is_update, error)
    return None


def _inputs(value: Expr, variables: Sequence[Var]) -> Iterator[Expr]:
    """The largest parts of a value that the iteration alone decides."""
    if value.variables.isdisjoint(variables):
        return
    if is_enumerable(value, variables):
        yield value
    else:
        for arg in value.args:
            yield from _inputs(arg, variables)
