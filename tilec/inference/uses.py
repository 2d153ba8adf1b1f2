"""How a parallel loop uses a fragment, and whether each thread finds what it needs in its own registers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilec.ir.buffer import Access, Buffer
from tilec.ir.evaluate import evaluate, evaluate_indices, is_enumerable
from tilec.ir.expr import TRUE, ZERO, Expr, Var, all_of, as_expr, as_int, conjuncts, lt, negate, select
from tilec.ir.stmt import Block, For, Gemm, If, Jump, Parallel, Stmt, walk
from tilec.layout.fragment import FragmentLayout, Table, digit_values, fit_digits, flat_index

LARGEST_TABLE = 1 << 22
MOST_UNROLLED_ITERATIONS = 256  # of a loop whose variable picks a register
MOST_UNROLLED_GEMMS = 8  # the same, if it holds a GEMM or asks not to be unrolled


@dataclass(frozen=True, eq=False)
class Use:
    buffer: Buffer
    indices: tuple[Expr, ...]
    is_write: bool
    # The serial loops that the indices depend on, or None if they depend on run-time values.
    counters: dict[Var, int] | None
    condition: Expr  # what is known to hold whenever the access happens
    stmt: Stmt
    parents: tuple[Stmt, ...]  # of `stmt`, inside the parallel loop
    is_certain: bool  # it happens whenever `condition` holds


def static_counters(parents: Iterable[Stmt]) -> dict[Var, int]:
    return {p.var: max(int(p.extent.hi), 1) for p in parents if isinstance(p, For) and p.extent.hi <= 1024}


def is_unrolled(loop: For) -> bool:
    """Whether the loop is unrolled if its variable picks a register."""
    extent = as_int(loop.extent)
    if extent is None or loop.kind != "serial":
        return extent is not None
    stays_rolled = loop.unroll_factor == 1 or any(isinstance(stmt, Gemm) for stmt in walk(loop.body))
    return extent <= (MOST_UNROLLED_GEMMS if stays_rolled else MOST_UNROLLED_ITERATIONS)


def guarded_accesses(
    block: Block, parents: tuple[Stmt, ...] = (), condition: Expr = TRUE
) -> Iterator[tuple[Access, Stmt, tuple[Stmt, ...], list[Expr]]]:
    """Each access, with its statement, that statement's parents, and the conditions under which it runs."""
    for stmt in block:
        for access in stmt.accesses():
            yield access, stmt, parents, conjuncts(condition)
        tests = (stmt.condition, negate(stmt.condition)) if isinstance(stmt, If) else (TRUE,)
        for inner, test in zip(stmt.blocks, tests, strict=False):
            yield from guarded_accesses(inner, (*parents, stmt), all_of([condition, test]))


def fragment_uses(loop: Parallel, parents: Sequence[Stmt]) -> list[Use]:
    uses, has_jumps = [], any(isinstance(stmt, Jump) for stmt in walk(loop.body))
    for access, stmt, inner, conditions in guarded_accesses(loop.body):
        if access.buffer.scope != "fragment":
            continue
        known = static_counters([*parents, *inner])
        indices = access.indices or ()
        used = {var: n for var, n in known.items() if any(var in index.variables for index in indices)}
        variables = [*loop.vars, *used]
        is_static = access.indices is not None and all(is_enumerable(index, variables) for index in indices)
        fits = math.prod(loop.shape) * math.prod(used.values()) <= LARGEST_TABLE
        condition = all_of(test for test in conditions if is_enumerable(test, variables))
        may_be_skipped = has_jumps or any(isinstance(p, For) and p.extent.lo < p.extent.hi for p in inner)
        is_certain = not may_be_skipped and all(is_enumerable(test, variables) for test in conditions)
        counters = used if is_static and fits else None
        uses.append(Use(access.buffer, indices, access.mode != "read", counters, condition, stmt, inner, is_certain))
    return uses


def elements_used(use: Use, loop: Parallel, layout: FragmentLayout) -> tuple[Table, Table]:
    """For [thread, iteration], the indices, and their row-major number or -1 where there is no access.

    An iteration is a register of the loop's layout, and then the values of the serial counters.
    """
    assert use.counters is not None
    iterations = np.arange(layout.registers * math.prod(use.counters.values()))
    registers, rest = iterations % layout.registers, iterations // layout.registers
    values = {var: layout.elements[:, registers, dim] for dim, var in enumerate(loop.vars)}
    for var, extent in use.counters.items():
        values[var], rest = rest % extent, rest // extent
    indices = evaluate_indices(use.indices, values, (layout.threads, len(iterations)))
    active = (layout.flat[:, registers] >= 0) & evaluate(use.condition, values)
    return indices, np.where(active, flat_index(indices, use.buffer.extents), -1)


def projected(use: Use, loop: Parallel, layout: FragmentLayout) -> FragmentLayout | None:
    """The layout that suits the usual broadcast, which some of the loop's variables index in order."""
    kept = [dim for dim, var in enumerate(loop.vars) if var in use.indices]
    if use.indices != tuple(loop.vars[dim] for dim in kept) or use.buffer.extents != tuple(loop.shape[d] for d in kept):
        return None
    if not layout.is_exact:
        return None
    for dim in reversed(range(len(loop.vars))):
        layout = layout if dim in kept else layout.without(dim)
    return layout


def registers_used(use: Use, loop: Parallel, layout: FragmentLayout, held: FragmentLayout) -> Table | None:
    """The fragment's register for each iteration (-1: unused), if every thread finds its elements at the same ones."""
    if use.counters is None or layout.threads * layout.registers * math.prod(use.counters.values()) > LARGEST_TABLE:
        return None
    if use.indices == loop.vars and layout == held:
        return np.arange(layout.registers)
    if not use.is_write and use.condition == TRUE and held == projected(use, loop, layout):
        digits = layout.register_digits
        values = digit_values(np.arange(layout.registers), digits)
        table = np.zeros(layout.registers, np.int64)
        for value, digit in zip(values[::-1], digits[::-1], strict=True):
            table = table * digit.extent + value if loop.vars[digit.dim] in use.indices else table
        return table
    _, flat = elements_used(use, loop, layout)
    active, threads = flat >= 0, np.arange(layout.threads)[:, None]
    registers = held.register_of(flat)
    common: Table = registers.max(axis=0)
    if not (held.holds(threads, flat) & (registers == common) | ~active).all():
        return None
    if use.is_write and held.replicas > 1:  # every replica of an element must be written along with it
        passes, register = np.divmod(np.arange(flat.shape[1]), layout.registers)
        keys = passes * use.buffer.size + flat
        if not use.is_certain:  # and by the same iteration, since another may decide otherwise
            keys = passes * math.prod(loop.shape) + layout.flat[:, register]
        if len(np.unique((keys * layout.threads + threads)[active])) != held.replicas * len(np.unique(keys[active])):
            return None
    return common


def table_lookup(table: Table, position: Expr) -> Expr:
    """`table[position]` as arithmetic, which nvcc folds once loops are unrolled. Entries of -1 are free."""
    positions = np.flatnonzero(table >= 0)
    if not len(positions):
        return ZERO
    first, last = int(positions[0]), int(positions[-1])
    if len(positions) == len(table) and (digits := fit_digits(table[:, None])) is not None:
        values = digit_values(position, digits)
        return sum((value * digit.step for value, digit in zip(values, digits, strict=True)), as_expr(int(table[0])))
    if len(np.unique(table[positions] - positions)) == 1:
        return position + int(table[first] - first)
    if len(np.unique(table[positions])) == 1:
        return as_expr(int(table[first]))
    middle = (first + last + 1) // 2
    halves = (
        table_lookup(table[first:middle], position - first),
        table_lookup(table[middle : last + 1], position - middle),
    )
    return select(lt(position, middle), *halves)


def linear_in(index: Expr, variables: Sequence[Var]) -> tuple[Var | None, int, int] | None:
    """(variable, factor, constant) for an index of that form."""
    moving = [var for var in variables if var in index.variables]
    constant = as_int(index.substitute({var: var * 0 for var in moving}))
    if constant is None or len(moving) > 1:
        return None
    if not moving:
        return None, 0, constant
    factor = (as_int(index.substitute({moving[0]: moving[0] * 0 + 1})) or 0) - constant
    return (moving[0], factor, constant) if factor and as_int(index - moving[0] * factor) == constant else None
