"""CUDA's half and bfloat16 intrinsics that are operations of the language, so that they need no header."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilec import dtypes as t
from tilec.ir.expr import Expr, cast, op, reinterpret

_TYPES = {
    "half": t.float16, "bfloat16": t.bfloat16, "float": t.float32, "double": t.float64,
    "short": t.int16, "ushort": t.uint16, "int": t.int32, "uint": t.uint32, "ll": t.int64, "ull": t.uint64,
}  # fmt: skip
_CONVERSION = re.compile(r"__({0})(2|_as_)({0})(?:_(r[nzud]))?".format("|".join(_TYPES)))
_TO_WHOLE = {"rn": "nearbyint", "rz": "trunc", "ru": "ceil", "rd": "floor"}
# float32 has over twice their bits, so computing there and rounding again gives the correctly rounded result.
_ARITHMETIC = {
    "__hadd": ("add", 2), "__hsub": ("sub", 2), "__hmul": ("mul", 2), "__hmax": ("max", 2), "__hmin": ("min", 2),
    "__hneg": ("neg", 1), "__habs": ("abs", 1),
}  # fmt: skip
_HALVES = (t.float16, t.bfloat16)


def as_operation(name: str, args: Sequence[Expr]) -> Expr | None:
    """What a call of the intrinsic `name` computes, if the language can say it exactly.

    >>> from tilec.ir.expr import Var
    >>> as_operation("__half2int_rd", [Var("h", t.float16)])
    int32(floor(h))
    """
    if name in _ARITHMETIC:
        operation, arity = _ARITHMETIC[name]
        fits = len(args) == arity and args[0].dtype in _HALVES and args[0].dtype is args[-1].dtype
        return op(operation, *args) if fits else None
    found = _CONVERSION.fullmatch(name)
    if found is None or len(args) != 1:
        return None
    source, target, rounding = _TYPES[found[1]], _TYPES[found[3]], found[4] or "rn"
    if (source in _HALVES) == (target in _HALVES):
        return None
    value = cast(args[0], source)
    if found[2] == "_as_":
        return reinterpret(value, target) if source.bits == target.bits else None
    if target.is_integer:
        return cast(op(_TO_WHOLE[rounding], value), target) if target is t.int32 else None
    return cast(value, target, "" if rounding == "rn" else rounding) if source.is_float and source.bits <= 32 else None
