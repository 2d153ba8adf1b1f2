"""Cuts the body of a vector of iterations into parts, each of which runs for all lanes before the next does.

    for v: (x = A[v]; if ok: B[v] = x)    becomes    for v: x[v] = A[v];  for v: (if ok: B[v] = x[v])

A branch or a loop that stands alone can then go around its lanes, and a store can be wide though a later statement uses
its memory. Iterations are independent in shared and global memory by the program's word. A thread's own arrays are not
covered by that, and so are checked.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilec.analysis.effects import Effects
from tilec.ir.buffer import Access, Buffer
from tilec.ir.expr import Const, Expr, Var, is_op, terms_of
from tilec.ir.stmt import Block, Jump, Let, Stmt, Store, accesses, reads_of, substitute, walk, written

LARGEST_FORMULA = 100  # nodes


def lanes_are_apart(body: Block, lane: Var, width: int) -> bool:
    """Whether the lanes may take turns in any order: none jumps, and each writes only its own part of any array."""
    if any(isinstance(stmt, Jump) for stmt in walk(body)):
        return False
    bound = {var for stmt in walk(body) for var in stmt.binds}
    changed = written(body)
    uses: dict[Buffer, list[Access]] = {}
    for access in accesses(body):
        if access.buffer.scope == "local" and access.buffer.root in changed:
            uses.setdefault(access.buffer.root, []).append(access)

    def tells_lanes_apart(indices: set[Expr]) -> bool:
        if all(lane not in (index - lane).variables and (index - lane).multiple % width == 0 for index in indices):
            return True
        index, *others = indices
        rest = index - lane * terms_of(index)[0].get(lane, 0)
        is_fixed = not index.reads_memory and bound.isdisjoint(index.variables)
        return not others and is_fixed and lane in index.variables and lane not in rest.variables

    for each in uses.values():
        elements = [access.indices for access in each if access.indices and access.buffer is each[0].buffer]
        if len(elements) < len(each) or not any(tells_lanes_apart(set(x)) for x in zip(*elements, strict=True)):
            return False
    return True


def distribute(body: Block, lane: Var, width: int, starts: Sequence[int], effects: Effects) -> list[Block] | None:
    """The parts that start at these statements, or None. A value passes from one to the next through an array.

    An integer is computed again where it can be, since its formula knows its range. A product passes as its factors,
    so that the one sum that uses it may still fuse it.
    """
    if len(starts) < 2 or not lanes_are_apart(body, lane, width):
        return None
    bound = {var for stmt in body if not stmt.blocks for var in stmt.binds}
    if any(not bound.isdisjoint(part.variables) for access in accesses(body) for part in access.buffer.geometry):
        return None

    def is_repeatable(formula: Expr) -> bool:
        is_steady = not any(effects.may_change(access.buffer) for access in reads_of(formula))
        return is_steady and bound.isdisjoint(formula.variables) and formula.size < LARGEST_FORMULA

    def kept(name: str, value: Expr, origin: Stmt, part: list[Stmt]) -> Expr:
        if isinstance(value, Const):
            return value
        part.append(Store(place := Buffer.new(name, (width,), value.dtype, "local")[lane,], value, loc=origin.loc))
        return place

    parts: list[Block] = []
    passed: dict[Var, Expr] = {}
    for start, end in zip(starts, (*starts[1:], len(body)), strict=True):
        part: list[Stmt] = []
        for stmt in substitute(body[start:end], passed):
            formula = stmt.value.substitute(passed) if isinstance(stmt, Let) and stmt.var.dtype.is_integer else None
            if isinstance(stmt, Let) and formula is not None and is_repeatable(formula):
                passed[stmt.var] = formula
            elif isinstance(stmt, Let) and _is_lone_product(stmt, body) and _uses(stmt.var, body[end:]):
                passed[stmt.var] = stmt.value.with_args([kept("factor", x, stmt, part) for x in stmt.value.args])
                continue
            part.append(stmt)
            for var in stmt.binds:
                if var in bound and var not in passed and _uses(var, body[end:]):
                    passed[var] = kept(var.name, var, stmt, part)
        parts.append(tuple(part))
    return parts


def _is_lone_product(binding: Let, body: Block) -> bool:
    return is_op(binding.value, "mul") and binding.var.dtype.is_float and _uses(binding.var, body) == 1


def _uses(var: Var, block: Block) -> int:
    expressions = (expr for stmt in walk(block) for expr in stmt.expressions() if var in expr.variables)
    return sum(node is var for expr in expressions for node in expr.walk())
