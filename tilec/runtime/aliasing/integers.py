"""Whether linear constraints have a solution in integers: Pugh's Omega test, which may err only towards "yes"."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

# The factor of each unknown, by its number. The constant term is the factor of ONE.
Row = Mapping[int, int]
ONE = 0
_MOST_ROWS = 1000
_MOST_CASES = 300


def combine(*parts: tuple[Row, int]) -> Row:
    """The sum of row * factor."""
    total: dict[int, int] = {}
    for row, factor in parts:
        for unknown, k in row.items():
            total[unknown] = total.get(unknown, 0) + k * factor
    return {unknown: k for unknown, k in total.items() if k}


def may_hold(rows: Iterable[Row]) -> bool:
    """Whether all the rows can be 0 or more at once.

    >>> may_hold([{1: 2, ONE: -1}, {1: -2, ONE: 1}]), may_hold([{1: 2, ONE: -1}, {1: -2, ONE: 2}])
    (False, True)
    """
    cases = [list(rows)]
    for _ in range(_MOST_CASES):
        if not cases:
            return False
        if _reduce(cases.pop(), cases):
            return True
    return True


def _reduce(rows: list[Row], cases: list[list[Row]]) -> bool:
    """Eliminates the unknowns one by one. Where that would lose precision, it leaves simpler problems in `cases`."""
    while True:
        if (bounds := _tightened(rows)) is None:
            return False
        if not bounds or len(bounds) > _MOST_ROWS:
            return True
        rows = [{**dict(terms), ONE: constant} for terms, constant in bounds.items()]
        # A sum that is bounded on both sides has this many values, less one.
        widths = {terms: n + bounds[other] for terms, n in bounds.items() if (other := _negated(terms)) in bounds}
        if min(widths.values(), default=0) < 0:
            return False
        if equations := [terms for terms, width in widths.items() if width == 0]:
            terms = min(equations, key=lambda terms: (min(abs(k) for _, k in terms), len(terms)))
            rows = _solved({**dict(terms), ONE: bounds[terms]}, rows)
            continue
        is_lossy, unknown = _cheapest(rows)
        if is_lossy and widths and min(widths.values()) < _MOST_CASES // 4:
            terms = min(widths, key=widths.__getitem__)
            cases += _each_value(terms, bounds[terms], widths[terms], rows)
            return False
        rows = _eliminated(unknown, rows)


Terms = tuple[tuple[int, int], ...]


def _negated(terms: Terms) -> Terms:
    return tuple((unknown, -k) for unknown, k in terms)


def _tightened(rows: Iterable[Row]) -> dict[Terms, int] | None:
    """The least constant for each sum, in lowest terms. None if a row without unknowns fails."""
    bounds: dict[Terms, int] = {}
    for row in rows:
        factors = [(unknown, k) for unknown, k in row.items() if unknown != ONE]
        if not factors:
            if row.get(ONE, 0) < 0:
                return None
            continue
        divisor = math.gcd(*(k for _, k in factors))
        terms = tuple(sorted((unknown, k // divisor) for unknown, k in factors))
        constant = row.get(ONE, 0) // divisor
        bounds[terms] = min(constant, bounds.get(terms, constant))
    return bounds


def _solved(equation: Row, rows: list[Row]) -> list[Row]:
    """Substitutes for an unknown. Euclid's algorithm, as a change of unknowns, first brings a factor down to 1."""
    while True:
        unknown = min((x for x in equation if x != ONE), key=lambda x: abs(equation[x]))
        factor = equation[unknown]
        if abs(factor) == 1:
            return [combine((row, 1), (equation, -row[unknown] * factor)) if unknown in row else row for row in rows]
        shift = {x: k // factor for x, k in equation.items() if x not in (unknown, ONE)}
        equation, *rows = (combine((row, 1), (shift, -row.get(unknown, 0))) for row in (equation, *rows))


def _cheapest(rows: list[Row]) -> tuple[bool, int]:
    """The unknown to eliminate next, and whether that may admit solutions that are not whole."""
    factors: dict[int, tuple[list[int], list[int]]] = {}
    for row in rows:
        for unknown, k in row.items():
            if unknown != ONE:
                factors.setdefault(unknown, ([], []))[k < 0].append(abs(k))
    is_lossy, _, unknown = min(
        (min(max(lower, default=1), max(upper, default=1)) > 1, (len(lower) - 1) * (len(upper) - 1), unknown)
        for unknown, (lower, upper) in factors.items()
    )
    return is_lossy, unknown


def _eliminated(unknown: int, rows: list[Row]) -> list[Row]:
    """Fourier and Motzkin: each lower bound must lie below each upper bound."""
    lower = [row for row in rows if row.get(unknown, 0) > 0]
    upper = [row for row in rows if row.get(unknown, 0) < 0]
    joined = [combine((a, -b[unknown]), (b, a[unknown])) for a, b in itertools.product(lower, upper)]
    return [row for row in rows if unknown not in row] + joined


def _each_value(terms: Terms, constant: int, width: int, rows: list[Row]) -> Iterator[list[Row]]:
    for value in range(width + 1):
        row = {**dict(terms), ONE: constant - value}
        yield [*rows, row, combine((row, -1))]
