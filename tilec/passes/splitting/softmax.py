"""Proves that a loop keeps its sums relative to a running maximum, as an online softmax does.

One iteration is run on symbols. For each row, it must come to

    peak' = max(peak, x)
    total' = total * 2 ** (k * (peak - peak')) + y * 2 ** (-k * peak')

where x and y do not depend on earlier iterations, and k is the same in all. Then `total * 2 ** (k * peak)` is a plain
sum over the iterations, however the program spells it. So parts of the loop can be brought to one peak, and added.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilec.analysis.liveness import overwrites
from tilec.dtypes import float32
from tilec.ir.buffer import Buffer
from tilec.ir.expr import FALSE, TRUE, Const, Expr, Load, Op, Var, cast, const
from tilec.ir.stmt import For, Gemm, Let, Parallel, Reduce, Stmt, Store, read, walk, written

_LOG2_OF_BASE = {
    f"{prefix}{name}": math.log2(base)
    for name, base in (("exp", math.e), ("exp2", 2), ("exp10", 10))
    for prefix in ("", "fast_")
}
_DIGITS = 6  # to which two constants must agree, since float32 rounds each spelling of log2(e) differently


@dataclass(frozen=True)
class Softmax:
    peak: Buffer
    factors: Mapping[Buffer, Expr]  # each sum's k


@dataclass(frozen=True, eq=False)
class _Peak:
    """The maximum of `earlier` and of some new values."""

    earlier: _Peak | None

    def follows(self, other: _Peak) -> bool:
        return self is other or (self.earlier is not None and self.earlier.follows(other))


@dataclass(frozen=True)
class _Term:
    """number * scalars * state * 2 ** exponent. A `number` of None is any value that no earlier iteration affects."""

    number: float | None
    scalars: tuple[Expr, ...] = ()  # which are the same in all iterations
    state: Buffer | _Peak | None = None  # a sum as the iteration found it, or a peak
    exponent: frozenset[_Term] = frozenset()  # multiples of peaks


_Value = frozenset[_Term]  # their sum
_FRESH: _Value = frozenset({_Term(None)})


class _Unknown(Exception):
    """The loop does something else with what it carries."""


def online_softmax(loop: For, carried: Sequence[Buffer]) -> Softmax | None:
    """None unless all that is `carried` are one peak and its sums."""
    if not all(x.scope == "fragment" and x.dtype.is_float and x.dtype.bits <= 32 and x.shape for x in carried):
        return None
    for peak in (x for x in carried if len(x.shape) == 1 and carried[1:]):
        try:
            return _Iteration(loop, peak, carried).softmax()
        except _Unknown:
            continue
    return None


def _added(terms: Iterable[_Term]) -> _Value:
    numbers: dict[_Term, float | None] = {}
    for term in terms:
        kind = replace(term, number=None)
        earlier = numbers.get(kind, 0)
        numbers[kind] = None if earlier is None or term.number is None else earlier + term.number
    return frozenset(replace(kind, number=number) for kind, number in numbers.items() if number != 0)


def _times(a: _Value, b: _Value) -> _Value:
    def product(x: _Term, y: _Term) -> _Term:
        if x.state and y.state:
            raise _Unknown
        state, exponent = x.state or y.state, _added((*x.exponent, *y.exponent))
        if x.number is None or y.number is None:
            return _Term(None, (), state, exponent)
        return _Term(x.number * y.number, tuple(sorted(x.scalars + y.scalars, key=repr)), state, exponent)

    return _added(product(x, y) for x in a for y in b)


def _constant(number: float) -> _Value:
    return _added([_Term(number)]) if math.isfinite(number) else _FRESH


def _power_of_two(value: _Value) -> _Value:
    peaks = frozenset(term for term in value if term.state)
    if any(x.exponent for x in value) or any(x.number is None or not isinstance(x.state, _Peak) for x in peaks):
        raise _Unknown
    return frozenset({_Term(1 if peaks == value else None, exponent=peaks)})


def _mixed(value: _Value) -> _Value:
    """A sum or a choice among a row's elements, with any weights."""
    if any(term.state for term in value):
        raise _Unknown
    return _times(value, _FRESH)


def _is_fresh(value: _Value) -> bool:
    return not any(term.state or term.exponent for term in value)


def _as_peak(value: _Value) -> _Peak:
    match list(value):
        case [_Term(1, (), _Peak() as peak, exponent)] if not exponent:
            return peak
    raise _Unknown


def _maximum(values: Sequence[_Value]) -> _Value:
    peaks = [_as_peak(value) for value in values if not _is_fresh(value)]
    if not peaks:
        return _FRESH
    latest = next((peak for peak in peaks if all(map(peak.follows, peaks))), None)
    if latest is None:
        raise _Unknown
    return frozenset({_Term(1, state=latest if len(peaks) == len(values) else _Peak(latest))})


def _rounded(exponent: Iterable[_Term]) -> _Value:
    return frozenset(replace(term, number=float(f"{term.number:.{_DIGITS}g}")) for term in exponent)


class _Iteration:
    def __init__(self, loop: For, peak: Buffer, carried: Sequence[Buffer]) -> None:
        self.peak, self.first_peak, self.sums = peak, _Peak(None), [x for x in carried if x is not peak]
        self.changing = {var for stmt in walk([loop]) for var in stmt.binds}
        # Only what depends on earlier iterations is listed.
        self.values: dict[Buffer | Var, _Value] = {x: frozenset({_Term(1, state=x)}) for x in self.sums}
        self.values[peak] = frozenset({_Term(1, state=self.first_peak)})
        for stmt in loop.body:
            self._run(stmt)

    def softmax(self) -> Softmax:
        last_peak = _as_peak(self.values.get(self.peak, _FRESH))
        return Softmax(self.peak, {total: self._factor(total, last_peak) for total in self.sums})

    def _factor(self, total: Buffer, last_peak: _Peak) -> Expr:
        value = self.values.get(total, _FRESH)
        match [term for term in value if term.state]:
            case [_Term(1, (), state, decay)] if state is total:
                old = [term for term in decay if term.state is self.first_peak]
            case _:
                raise _Unknown
        if len(old) != 1 or old[0].number is None or total.extents[0] != self.peak.extents[0]:
            raise _Unknown
        new = _Term(-old[0].number, old[0].scalars, last_peak)
        gains = (_rounded(term.exponent) for term in value if not term.state)
        if _rounded(decay) != _rounded([*old, new]) or any(gain != _rounded([new]) for gain in gains):
            raise _Unknown
        factor: Expr = const(old[0].number, float32)
        for scalar in old[0].scalars:
            factor *= cast(scalar, float32)
        return factor

    def _run(self, stmt: Stmt) -> None:
        if self.values.keys().isdisjoint(read([stmt])):
            for buffer in written([stmt]) & self.values.keys():
                if not overwrites(stmt, buffer):
                    raise _Unknown
                del self.values[buffer]
        elif isinstance(stmt, Parallel):
            for step in stmt.body:
                self._run_element(step, stmt)
        elif isinstance(stmt, Reduce) and stmt.dim == 1 and stmt.src.is_whole and stmt.dst.is_whole:
            if len(stmt.dst.extents) != 1 or stmt.kind not in ("sum", "max"):
                raise _Unknown
            row, old = _mixed(self._whole(stmt.src.buffer)), [] if stmt.clear else [self._whole(stmt.dst.buffer)]
            result = _added(itertools.chain(row, *old)) if stmt.kind == "sum" else _maximum([row, *old])
            self._set(stmt.dst.buffer, result)
        elif isinstance(stmt, Gemm) and stmt.clear in (TRUE, FALSE) and not stmt.transpose_a:
            rows_stay = all(x.is_whole and len(x.extents) == 2 for x in (stmt.a, stmt.c))
            others = read([stmt]) - {stmt.a.buffer, stmt.c.buffer} | {stmt.b.buffer.root}
            if not rows_stay or not others.isdisjoint(self.values):
                raise _Unknown
            old = [] if stmt.clear == TRUE else [self._whole(stmt.c.buffer)]
            self._set(stmt.c.buffer, _added(itertools.chain(_mixed(self._whole(stmt.a.buffer)), *old)))
        else:
            raise _Unknown

    def _run_element(self, stmt: Stmt, loop: Parallel) -> None:
        if isinstance(stmt, Let):
            self._set(stmt.var, self._value(stmt.value, loop))
        elif isinstance(stmt, Store) and stmt.place.args == loop.vars and stmt.place.buffer.shape == loop.extents:
            self._set(stmt.place.buffer, self._value(stmt.value, loop))
        else:
            raise _Unknown

    def _whole(self, buffer: Buffer) -> _Value:
        if buffer.base in self.values:
            raise _Unknown
        return self.values.get(buffer, _FRESH)

    def _set(self, name: Buffer | Var, value: _Value) -> None:
        if isinstance(name, Buffer) and name.base is not None:
            raise _Unknown
        if _is_fresh(value):
            self.values.pop(name, None)
        else:
            self.values[name] = value

    def _depends_on_state(self, expr: Expr) -> bool:
        return any((node.buffer.root if isinstance(node, Load) else node) in self.values for node in expr.walk())

    def _value(self, expr: Expr, loop: Parallel) -> _Value:
        if isinstance(expr, Const):
            return _constant(expr.value)
        if not self._depends_on_state(expr):
            is_invariant = not expr.reads_memory and self.changing.isdisjoint(expr.variables)
            return frozenset({_Term(1, (expr,))}) if is_invariant else _FRESH
        if isinstance(expr, Var):
            return self.values[expr]
        if isinstance(expr, Load) and expr.args == loop.vars[: len(expr.args)]:  # its own row, or its own element
            return self._whole(expr.buffer)
        if not isinstance(expr, Op) or not expr.dtype.is_float:
            raise _Unknown
        return _operation(expr, [self._value(arg, loop) for arg in expr.args])


def _operation(expr: Op, args: list[_Value]) -> _Value:
    a, b = args[0], args[-1]
    match expr.name:
        case "cast":
            return a
        case "neg":
            return _times(a, _constant(-1))
        case "add" | "sub":
            return _added((*a, *_times(b, _constant(1 if expr.name == "add" else -1))))
        case "mul":
            return _times(a, b)
        case "div" if _is_fresh(b):
            divisor = expr.args[1]
            return _times(a, _constant(1 / divisor.value) if isinstance(divisor, Const) and divisor.value else _FRESH)
        case "max":
            return _maximum(args)
        case "select" if _is_fresh(a):
            return _mixed(args[1] | b)
        case name if name in _LOG2_OF_BASE:
            return _power_of_two(_times(a, _constant(_LOG2_OF_BASE[name])))
    raise _Unknown
