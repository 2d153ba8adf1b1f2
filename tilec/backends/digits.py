"""Finds which of a thread's iterations agree on a value, from the digits of the register that each one stands for."""

from __future__ import annotations

import math
from collections.abc import Set

from tilec.ir.expr import ZERO, Expr, Var, cast
from tilec.layout.fragment import Digit, digit_values, merged


class RegisterDigits:
    """A register's number, spelled in prime radices from the fastest on. A set of digits is a set of their places.

    >>> register = Var.counter("register", 12)
    >>> digits = RegisterDigits(register)
    >>> used = digits.used_by(register // 4 * 10 + register % 2)
    >>> used, digits.count(used), digits.position(used)
    ({0, 2}, 6, (floormod(register, 2) + floordiv(register, 4) * 2))
    """

    def __init__(self, register: Var) -> None:
        self._register = register
        self._extents = _prime_factors(int(register.hi) + 1)
        self._variables = [Var.counter("digit", extent) for extent in self._extents]
        self.all = set(range(len(self._extents)))

    def used_by(self, expr: Expr) -> set[int]:
        spelled = sum((var * math.prod(self._extents[:at]) for at, var in enumerate(self._variables)), ZERO)
        used = expr.substitute({self._register: cast(spelled, self._register.dtype)}).variables
        return {at for at, var in enumerate(self._variables) if var in used}

    def count(self, chosen: Set[int]) -> int:
        return math.prod(self._extents[at] for at in chosen)

    def position(self, chosen: Set[int]) -> Expr:
        """The number that the register's chosen digits spell."""
        digits = self._digits(chosen)
        values = digit_values(cast(self._register, ZERO.dtype), digits)
        return sum((value * digit.step for value, digit in zip(values, digits, strict=True)), ZERO)

    def register_at(self, chosen: Set[int], position: Expr) -> Expr:
        """The register whose chosen digits spell `position`, and whose others are 0."""
        number: Expr = ZERO
        stride = 1
        for digit in self._digits(chosen):
            if digit.step:
                number += position // digit.step % digit.extent * stride
            stride *= digit.extent
        return cast(number, self._register.dtype)

    def _digits(self, chosen: Set[int]) -> tuple[Digit, ...]:
        steps = [self.count({x for x in chosen if x < at}) if at in chosen else 0 for at in sorted(self.all)]
        return merged(Digit(extent, 0, step) for extent, step in zip(self._extents, steps, strict=True))


def _prime_factors(number: int) -> list[int]:
    factor = next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)
    return [] if number == 1 else [factor, *_prime_factors(number // factor)]
