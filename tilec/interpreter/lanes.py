"""Expressions, evaluated for many threads or loop iterations at once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tilec.interpreter.arithmetic import Value, apply, convert
from tilec.ir.expr import FALSE, TRUE, Const, Expr, Load, Op, Sum, Var
from tilec.ir.quotients import without_overflow
from tilec.layout.fragment import Table


class Fault(Exception):
    """An error in the program, which the statement being run turns into one with a line."""


class Readable(Protocol):
    def load(self, element: Load, lanes: Lanes) -> Value: ...

    def address(self, element: Load, lanes: Lanes) -> Value: ...


@dataclass(frozen=True, slots=True)
class Lanes:
    """The members of a group that run a statement together. The group is a block's threads, or a loop's iterations."""

    values: dict[Var, Value]  # each a scalar, or an array over the whole group
    thread_of: Table  # for each member of the group
    members: Table  # the active ones, ascending
    memory: Readable | None = None
    in_tile_op: bool = False

    @staticmethod
    def one(values: dict[Var, Value]) -> Lanes:
        return Lanes(values, np.arange(1), np.arange(1))

    def __len__(self) -> int:
        return len(self.members)

    @property
    def is_everyone(self) -> bool:
        return len(self.members) == len(self.thread_of)

    @property
    def threads(self) -> Table:
        return self.thread_of[self.members]

    def where(self, condition: Value) -> Lanes:
        if condition.ndim:
            return replace(self, members=self.members[condition])
        return self if condition else replace(self, members=self.members[:0])

    def joined(self, other: Lanes) -> Lanes:
        if not self or not other:
            return self or other
        return replace(self, members=np.union1d(self.members, other.members))

    def iterations(self, threads: Table) -> Lanes:
        """A new group, whose members see the values of these threads."""
        values = {var: value[threads] if value.ndim else value for var, value in self.values.items()}
        return Lanes(values, threads, np.arange(len(threads)), self.memory, in_tile_op=True)

    def each(self, value: Value) -> Value:
        return np.broadcast_to(value, len(self))

    def bind(self, var: Var, value: Value) -> None:
        if value.ndim and not self.is_everyone:
            value, active = np.zeros(len(self.thread_of), value.dtype), value
            value[self.members] = active
        self.values[var] = value

    def lookup(self, var: Var) -> Value:
        if (value := self.values.get(var)) is None:
            raise Fault(f"`{var.name}` has no value here")
        return value[self.members] if value.ndim and not self.is_everyone else value


def evaluate(expr: Expr, lanes: Lanes) -> Value:
    if isinstance(expr, Var):
        return lanes.lookup(expr)
    if isinstance(expr, Const):
        return expr.dtype.as_numpy().type(expr.value)
    if isinstance(expr, Sum):
        total = expr.dtype.as_numpy().type(expr.offset)
        for term, factor in zip(expr.args, expr.factors, strict=True):
            total = total + evaluate(term, lanes) * factor
        return total
    if isinstance(expr, Load):
        return _memory(lanes).load(expr, lanes)
    assert isinstance(expr, Op)
    first = expr.args[0]
    if expr.name == "select":
        return _select(expr.args[0], expr.args[1], expr.args[2], lanes)
    if expr.name in ("and", "or") and expr.dtype.kind == "bool":
        if_true, if_false = (expr.args[1], FALSE) if expr.name == "and" else (TRUE, expr.args[1])
        return _select(first, if_true, if_false, lanes)
    if expr.name == "address" and isinstance(first, Load):
        return _memory(lanes).address(first, lanes)
    if (safe := without_overflow(expr)) is not expr:
        return evaluate(safe, lanes)
    args = [evaluate(arg, lanes) for arg in expr.args]
    if expr.name == "cast":
        return convert(args[0], expr.dtype, expr.mode)
    if expr.name == "reinterpret":
        return np.array(args[0]).view(expr.dtype.as_numpy())[()]
    if expr.name.endswith(("div", "mod")) and expr.dtype.is_integer and not args[1].all():
        raise Fault("integer division by zero")
    return apply(expr.name, args, first.dtype, expr.mode)


def evaluate_uniform(expr: Expr, lanes: Lanes) -> int:
    """An operand of a tile operation, on which the threads that share the work must agree."""
    values = np.unique(evaluate(expr, lanes))
    if len(values) > 1:
        raise Fault(f"the threads of a tile operation disagree on `{expr!r}`: it is {values[0]}, and {values[1]} too")
    return int(values[0])


def _memory(lanes: Lanes) -> Readable:
    if lanes.memory is None:
        raise Fault("a tensor is read outside any kernel")
    return lanes.memory


def _select(condition: Expr, if_true: Expr, if_false: Expr, lanes: Lanes) -> Value:
    chosen = evaluate(condition, lanes)
    if chosen.all() or not chosen.any():
        return evaluate(if_true if chosen.all() else if_false, lanes)
    result = np.empty(len(lanes), if_true.dtype.as_numpy())
    result[chosen] = evaluate(if_true, lanes.where(chosen))
    result[~chosen] = evaluate(if_false, lanes.where(~chosen))
    return result
