"""Collects what a kernel may take for granted, and what follows from it for single variables."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

from tilec.ir.expr import INF, Bound, Expr, Var, as_int, conjuncts, disjuncts, is_op, le, op
from tilec.ir.program import Kernel, Program
from tilec.ir.stmt import Let, walk


def with_requirements(kernel: Kernel, program: Program) -> Kernel:
    """Adds what each launch checks to the kernel's assumptions. A kernel that runs has no empty grid."""
    is_empty = {le(extent, 0) for extent in kernel.grid}
    facts = list(kernel.assumptions)
    for condition, _, _ in program.requirements:
        if choices := [choice for choice in disjuncts(condition) if choice not in is_empty]:
            facts += conjuncts(functools.reduce(functools.partial(op, "or"), choices))
    return replace(kernel, assumptions=tuple(facts)) if facts else kernel


def refined_by_assumptions(refined: Mapping[Var, Expr], kernel: Kernel) -> dict[Var, Expr]:
    """Adds the divisors and the least values that are assumed, and the divisors of what is computed from them."""
    result = dict(refined)

    def note(var: Expr, divisor: int = 1, least: Bound = -INF) -> None:
        if isinstance(var, Var) and ((old := result.get(var, var)).multiple % divisor or least > old.lo):
            result[var] = Var(var.name, var.dtype, max(old.lo, least), old.hi, math.lcm(old.multiple, divisor))

    for fact in kernel.assumptions:
        if is_op(fact, "eq") and as_int(fact.args[1]) == 0 and is_op(fact.args[0], "floormod"):
            value, divisor = fact.args[0].args
            note(value, divisor=as_int(divisor) or 1)
        elif (is_op(fact, "lt") or is_op(fact, "le")) and (bound := as_int(fact.args[0])) is not None:
            note(fact.args[1], least=bound + 1 if is_op(fact, "lt") else bound)
    for stmt in walk(kernel.body) if result else ():
        if isinstance(stmt, Let) and stmt.var.dtype.is_integer:
            note(stmt.var, stmt.value.substitute(result).multiple or 1)
    return result
