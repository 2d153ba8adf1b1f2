"""Quotients that are rounded up, computed so that the rounding cannot overflow.

The IR writes one as `(n + d - 1) // d`, which keeps what is known of its range. The sum is part of the division, and
may pass the type's range where `n` does not.
"""

from __future__ import annotations

from tilec.dtypes import unsigned
from tilec.ir.expr import Bound, Expr, Sum, as_int, cast, is_op, op, terms_of


def without_overflow(quotient: Expr) -> Expr:
    """The same value, with no sum that is larger than the number being divided. Other expressions stay as they are.

    >>> from tilec.ir.expr import Var, ceildiv
    >>> without_overflow(ceildiv(Var("n"), 64))
    (floordiv(n, 64) + floordiv((floormod(n, 64) + 63), 64))
    """
    if not is_op(quotient, "floordiv") or not isinstance(total := quotient.args[0], Sum):
        return quotient
    dtype, divisor = total.dtype, quotient.args[1]
    if _highest(total) <= dtype.highest:
        return quotient
    if (number := as_int(divisor)) is not None:
        if not 0 < total.offset < number:
            return quotient
        added = cast(total.offset, dtype)
    elif any(k * terms_of(total)[0].get(term, 0) > 0 for term, k in terms_of(divisor)[0].items()):
        added = divisor - 1
    else:
        return quotient
    dividend = total - added
    if dividend.lo >= 0 and divisor.lo >= 0:
        wide = unsigned(dtype.bits)
        return cast((cast(dividend, wide) + cast(added, wide)) // cast(divisor, wide), dtype)
    rest = dividend % divisor
    if number is not None and number <= dtype.highest // 2:
        return dividend // divisor + (rest + added) // divisor
    if divisor.lo >= 0:
        return dividend // divisor + cast(op("le", divisor - added, rest), dtype)
    return dividend // divisor + (rest - 1) // divisor + 1


def _highest(total: Sum) -> Bound:
    """As `hi`, but a term that was widened has the range of its first type."""
    highest: Bound = total.offset
    for term, factor in terms_of(total)[0].items():
        dtype = term.args[0].dtype if is_op(term, "cast") and term.args[0].dtype.is_integer else term.dtype
        highest += factor * (min(term.hi, dtype.highest) if factor > 0 else max(term.lo, dtype.lowest))
    return highest
