"""Proves comparisons of integers from other comparisons, where intervals alone cannot.

>>> from tilec.ir.expr import Var, lt
>>> n, block, i = Var("n", lo=0), Var("block", lo=0), Var.counter("i", 64)
>>> known = Inequalities()
>>> known.bind(block)
>>> known.learn(lt(block, n // 64))
>>> known.proves(lt(block * 64 + i, n)), known.proves(lt(block * 64 + i + 1, n))
(True, False)

A comparison is a sum of terms that must not be negative. The term that is bound last is cancelled against a fact that
bounds it, and so on outwards (Fourier-Motzkin elimination). The search is short, and "no" only means "not shown".
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping

from tilec.dtypes import int32, int64
from tilec.ir.expr import Const, Expr, Op, Sum, Var, as_int, cast, conjuncts, is_op, negate, op
from tilec.ir.stmt import reads_of

_MOST_STEPS = 100  # of one proof
_ONE = cast(1, int64)  # the term that carries a sum's constant
_Form = dict[Expr, int]  # the sum of term * factor, in exact arithmetic


class Inequalities:
    """What is known at one point of a kernel. `refined` gives variables that know more of themselves."""

    def __init__(self, refined: Mapping[Var, Expr] | None = None) -> None:
        self._refined = refined or {}
        self._facts: dict[Expr, tuple[_Form, ...]] = {}  # each is at least 0, and is filed under its leading term
        self._depths: dict[Var, int] = {}
        self._ranks: dict[Expr, tuple[bool, int, int, int]] = {}
        self._refinements: dict[Expr, Expr] = {}
        self._steps = 0

    def inner(self) -> Inequalities:
        """For a block inside. What that learns stays in it."""
        nested = copy.copy(self)
        nested._facts = dict(self._facts)
        return nested

    def bind(self, var: Var) -> None:
        """Call this in the order of the program, before any fact about `var`."""
        if var in self._depths:  # a statement may have been lowered twice
            kept = {term: tuple(x for x in facts if not _mentions(x, var)) for term, facts in self._facts.items()}
            self._facts = {term: facts for term, facts in kept.items() if facts}
        self._depths.setdefault(var, len(self._depths) + 1)

    def learn(self, condition: Expr) -> None:
        """The caller makes sure that the memory which `condition` reads does not change."""
        for part in conjuncts(_without_not(condition)):
            for form in _forms(part) or ():
                if (term := self._leading(form)) is not None:
                    self._facts[term] = (self._tightened(form, 0), *self._facts.get(term, ()))

    def proves(self, condition: Expr) -> bool:
        condition = _without_not(condition)
        if isinstance(condition, Const):
            return bool(condition.value)
        if condition.dtype.kind == "bool" and (is_op(condition, "and") or is_op(condition, "or")):
            return (all if is_op(condition, "and") else any)(map(self.proves, condition.args))
        self._steps = 0
        forms = _forms(condition)
        return forms is not None and all(map(self._is_at_least_zero, forms))

    def _is_at_least_zero(self, goal: _Form) -> bool:
        self._steps += 1
        least = sum(k * (self._known(term).lo if k > 0 else self._known(term).hi) for term, k in goal.items())
        if least >= 0:
            return True
        term = self._leading(goal)
        if term is None or self._steps > _MOST_STEPS:
            return False
        return any(all(map(self._is_at_least_zero, goals)) for goals in self._without(term, goal))

    def _without(self, term: Expr, goal: _Form) -> Iterator[list[_Form]]:
        """Ways to be rid of `term`, each as goals that together imply this one."""
        k = goal[term]
        rest = _added(goal, {term: 1}, -k)
        for fact in (*self._facts.get(term, ()), *self._implied(term)):
            if (m := fact.get(term, 0)) * k > 0:
                yield [_added(self._tightened(_added({}, goal, abs(m)), 1), fact, -abs(k))]
        if isinstance(term, Op) and term.name in ("min", "max", "select"):
            yield [_added(rest, _form(arg), k) for arg in term.args[-2:]]
        if is_op(term, "floordiv") and k == -1 and term.args[1].lo >= 0 and term.args[1].variables:
            dividend, divisor = map(_form, term.args)
            above = _product(_added(rest, {_ONE: 1}, 1), divisor)
            yield [_added(_added(above, dividend, -1), {_ONE: 1}, -1)]
        if math.isfinite(end := self._known(term).lo if k > 0 else self._known(term).hi):
            yield [_added(rest, {_ONE: int(end)}, k)]

    def _implied(self, term: Expr) -> Iterator[_Form]:
        """The facts that follow from what a term computes."""
        if not isinstance(term, Op) or len(term.args) != 2:
            return
        own: _Form = {term: 1}
        a, b = term.args
        if term.name == "floordiv" and (divisor := as_int(b) or 0) > 0:
            remainder = _added(_form(a), own, -divisor)
            yield self._tightened(remainder, 0)
            yield self._tightened(_added({_ONE: divisor - 1}, remainder, -1), 0)
        elif term.name == "floormod" and b.lo >= 0 and b.variables:
            yield _added(_added(_form(b), own, -1), {_ONE: 1}, -1)
        elif term.name in ("min", "max"):
            sign = 1 if term.name == "min" else -1
            yield from (_added({term: -sign}, _form(arg), sign) for arg in (a, b))
        elif term.name == "mul":
            other, leading = sorted((_bare(a), _bare(b)), key=self._rank)
            if other.lo >= 0:
                yield from (_product(fact, {other: 1}) for fact in self._facts.get(leading, ()))

    def _tightened(self, form: _Form, slack: int) -> _Form:
        """The same comparison with its least constant, or with `slack` 1 its greatest, given the terms' divisors."""
        step = math.gcd(*(k * self._known(term).multiple for term, k in form.items() if term is not _ONE)) or 1
        return {**form, _ONE: form.get(_ONE, 0) // step * step + slack * (step - 1)}

    def _known(self, term: Expr) -> Expr:
        if term not in self._refinements:
            self._refinements[term] = term.substitute(self._refined)
        return self._refinements[term]

    def _leading(self, form: _Form) -> Expr | None:
        return max((term for term in form if term is not _ONE), key=self._rank, default=None)

    def _rank(self, term: Expr) -> tuple[bool, int, int, int]:
        if term not in self._ranks:
            depth = max((self._depths.get(var, 0) for var in term.variables), default=0)
            is_mutable = any(access.buffer.scope == "local" for access in reads_of(term))
            self._ranks[term] = is_mutable, depth, term.size, len(self._ranks)
        return self._ranks[term]


def _mentions(form: _Form, var: Var) -> bool:
    return any(var in term.variables for term in form)


def _without_not(condition: Expr) -> Expr:
    if is_op(condition, "not") and isinstance(inner := condition.args[0], Op) and inner.name in ("and", "or"):
        return op("or" if inner.name == "and" else "and", *(_without_not(negate(arg)) for arg in inner.args))
    return condition


def _forms(comparison: Expr) -> list[_Form] | None:
    """Sums that are all at least 0 where the comparison holds, and only there."""
    if not isinstance(comparison, Op) or comparison.name not in ("lt", "le", "eq"):
        return None
    a, b = comparison.args
    if a.dtype not in (int32, int64):
        return None
    gap = _added(_form(b), _form(a), -1)
    if comparison.name == "eq":
        return [gap, _added({}, gap, -1)]
    return [_added(gap, {_ONE: 1}, -1) if comparison.name == "lt" else gap]


def _bare(expr: Expr) -> Expr:
    """Without a cast between int32 and int64 that keeps the value."""
    while is_op(expr, "cast") and (inner := expr.args[0]).dtype in (int32, int64):
        if expr.dtype is not int64 and not (expr.dtype is int32 and int32.lowest <= inner.lo <= inner.hi < 2**31):
            break
        expr = inner
    return expr


def _form(expr: Expr) -> _Form:
    expr = _bare(expr)
    if isinstance(expr, Const):
        return {_ONE: int(expr.value)}
    if is_op(expr, "mul"):
        return _product(*map(_form, expr.args))
    if not isinstance(expr, Sum):
        return {expr: 1}
    total: _Form = {_ONE: expr.offset}
    for term, k in zip(expr.args, expr.factors, strict=True):
        total = _added(total, _form(term), k)
    return total


def _added(form: _Form, other: _Form, factor: int) -> _Form:
    total = dict(form)
    for term, k in other.items():
        total[term] = total.get(term, 0) + k * factor
        if not total[term]:
            del total[term]
    return total


def _product(a: _Form, b: _Form) -> _Form:
    total: _Form = {}
    for x, k in a.items():
        for y, m in b.items():
            # The factors stand in one order, so that x * y and y * x are one term.
            term = y if x is _ONE else x if y is _ONE else Op("mul", tuple(sorted((x, y), key=hash)), int64)
            total = _added(total, {term: k}, m)
    return total
