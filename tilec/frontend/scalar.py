"""Run-time scalars as the user's code holds them, and their arithmetic."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from tilec.dtypes import Coded, DType, bool_, float32, int32, int64, uint64
from tilec.frontend import limits
from tilec.frontend.builder import Moment, active
from tilec.frontend.codes import decode, encode
from tilec.frontend.diagnostics import error
from tilec.frontend.element_types import as_element_type, promote
from tilec.ir.expr import COMPARISONS, PREDICATES, Const, Expr, as_expr, as_int, cast, const, is_op, op

Number = bool | int | float
_BITWISE = ("and", "or", "xor", "shl", "shr")


def _operator(name: str, swapped: bool = False) -> Callable[[Scalar, Any], Any]:
    def method(self: Scalar, other: Any) -> Any:
        if not is_scalar(other):
            return NotImplemented
        return Scalar(binary(name, other, self) if swapped else binary(name, self, other))

    return method


class Scalar:
    """A typed value that is, in general, known only when the kernel runs."""

    __slots__ = ("_expr", "_moment")
    __array_ufunc__ = None  # makes numpy's numbers defer to the reflected operators

    def __init__(self, expr: Expr) -> None:
        limits.OPERATIONS.check(expr.size)
        limits.FORMULA_DEPTH.check(expr.depth)
        self._expr = expr
        builder = active() if expr.reads_memory else None
        self._moment = None if builder is None else Moment(builder)

    @property
    def expr(self) -> Expr:
        if self._moment is not None:
            self._expr = self._moment.value_of(self._expr)
        return self._expr

    @property
    def dtype(self) -> DType:
        """Its element type."""
        return self._expr.dtype

    @property
    def name(self) -> str:
        return repr(self)

    @property
    def value(self) -> Number:
        """The value of a constant."""
        if not isinstance(self._expr, Const):
            raise error(
                f"`{self!r}` is known only at run time, but Python needs its value now",
                "A run-time value cannot index a list or go into Python's own functions; use a buffer, or those of T.",
                "To unroll a loop while tracing, loop over a list: `for i in list(range(n))`.",
            )
        return self._expr.value

    def astype(self, dtype: Any) -> Scalar:
        """The same as `T.cast`."""
        return converted(self, as_element_type(dtype))

    def __repr__(self) -> str:
        return repr(self._expr)

    def __hash__(self) -> int:
        return hash(self._expr.value if isinstance(self._expr, Const) else self._expr)

    def __bool__(self) -> bool:
        expr = self._expr
        if isinstance(expr, Const):
            return bool(expr.value)
        if active() is None and (is_op(expr, "eq") or is_op(expr, "ne")):
            return is_op(expr, "ne")  # to a factory, a dynamic size is an object that equals only itself
        raise error(
            f"`{self!r}` is known only at run time, so plain Python cannot branch on it",
            "Decorate a helper with T.macro; or use T.min, T.max, T.if_then_else, `&` and `|`.",
        )

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __index__(self) -> int:
        if isinstance(self.value, float):
            raise error(f"an integer is needed here, not the {self.dtype} {self!r}")
        return int(self.value)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")

    def __divmod__(self, other: Any) -> tuple[Scalar, Scalar]:
        return self // other, self % other

    def __pos__(self) -> Scalar:
        return Scalar(self.expr)

    def __neg__(self) -> Scalar:
        expr = self.expr
        if isinstance(expr, Const) and expr.dtype.is_float:
            return Scalar(Const(-expr.value, expr.dtype))  # exact, so an 8-bit infinity must not saturate
        return Scalar(apply("neg", cast(expr, int32 if expr.dtype is bool_ else expr.dtype.storage)))

    def __abs__(self) -> Scalar:
        expr = self.expr
        return Scalar(expr if expr.lo >= 0 else apply("abs", cast(expr, expr.dtype.storage)))

    def __invert__(self) -> Scalar:
        if self.dtype.is_float:
            raise error(f"`~` needs an integer or a condition, but `{self!r}` is {self.dtype}")
        return Scalar(op("not", self.expr))


def is_scalar(value: Any) -> bool:
    return isinstance(value, Scalar | Expr | numbers.Real | np.bool_)


def is_static(value: Any) -> bool:
    """Whether Python can tell now if `value` is true."""
    return not isinstance(value, Scalar) or isinstance(value._expr, Const)


def operand(value: Any) -> Expr | Number:
    """An expression, or a Python number that has yet to be given a type."""
    if isinstance(value, Scalar):
        return value.expr
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**64:
            raise error(f"{value} does not fit in 64 bits")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    way_out = ["Index one element; whole tiles are computed in a T.Parallel loop."] if hasattr(value, "shape") else []
    raise error(f"a scalar is needed here, not `{value!r}`", *way_out)


def _type_of(value: Expr | Number) -> DType:
    return uint64 if isinstance(value, int) and value >= 2**63 else as_expr(value).dtype


def to_expr(value: Any) -> Expr:
    value = operand(value)
    return cast(value, _type_of(value))


def wrap(expr: Expr) -> Any:
    """An integer constant as a Python int, and anything else as a Scalar."""
    number = as_int(expr)
    return Scalar(expr) if number is None else number


def convert(value: Any, dtype: DType) -> Expr:
    return condition(value) if dtype is bool_ else cast(operand(value), dtype)


def converted(value: Any, dtype: DType) -> Scalar:
    """What the program gets for a conversion. For a type that only memory holds, that is a store and a load."""
    if not isinstance(dtype, Coded):
        return Scalar(convert(value, dtype))

    def named(expr: Expr, name: str) -> Expr:
        builder = active()
        return builder.let(expr, name) if expr.args and builder and builder.draft else expr

    return Scalar(decode(named(encode(named(to_expr(value), "number"), dtype), "code"), dtype))


def condition(value: Any) -> Expr:
    """Whether `value` is true, as Python means it."""
    if not isinstance(value, Scalar | Expr):
        return as_expr(bool(value))
    expr = to_expr(value)
    return expr if expr.dtype is bool_ else binary("ne", expr, const(0, expr.dtype))


def index(value: Any, what: str = "an index") -> Expr:
    """An int32 or an int64."""
    expr = to_expr(value)
    if expr.dtype.is_float:
        raise error(f"{what} must be an integer, but `{expr!r}` is {expr.dtype}", "Use `//`, or convert with T.int32.")
    fits = expr.dtype is int32 or expr.dtype.bits < 32 or (isinstance(expr, Const) and abs(expr.value) < 2**31)
    return cast(expr, int32 if fits else int64)


def static_int(value: Any, what: str, least: int | None = None) -> int:
    number = as_int(expr := index(value, what))
    if number is None:
        raise error(f"{what} must be known at compile time, but is `{expr!r}`")
    if least is not None and number < least:
        raise error(f"{what} must be at least {least}, but is {number}")
    return number


def static_bool(value: Any, what: str) -> bool:
    if not is_static(value):
        raise error(f"{what} must be known at compile time, but is `{value!r}`")
    return bool(value)


def unify(*values: Any) -> list[Expr]:
    """The values in their common type. A Python number goes straight to that type, and so is rounded once."""
    operands = [operand(value) for value in values]
    dtype = functools.reduce(promote, map(_type_of, operands)).storage
    return [cast(value, dtype) for value in operands]


def apply(name: str, *args: Expr, mode: str = "") -> Expr:
    """An operation on operands of one type. No hardware computes in 8-bit floats, so those go through float32."""
    dtype = args[0].dtype
    if not dtype.is_float or dtype.bits > 8:
        return op(name, *args, mode=mode)
    result = op(name, *(cast(arg, float32) for arg in args), mode=mode)
    return result if name in COMPARISONS or name in PREDICATES else cast(result, dtype)


def binary(name: str, left: Any, right: Any) -> Expr:
    x, y = operand(left), operand(right)
    if name == "pow":
        return _power(x, y)
    if name in _BITWISE:
        x, y = _as_mask(x, y), _as_mask(y, x)
    a, b = unify(x, y)
    if a.dtype.is_float:
        return _float_binary(name, a, b)
    if name == "div":
        raise error(f"`/` is not defined on two integers, `{a!r}` and `{b!r}`", "Use `//`, or convert one to a float.")
    if name.endswith(("div", "mod")) and as_int(b) == 0:
        raise error(f"`{a!r}` is divided by zero")
    if a.dtype is bool_ and name not in ("and", "or"):
        if name in ("xor", "eq", "ne", "min", "max"):
            return op({"xor": "ne", "min": "and", "max": "or"}.get(name, name), a, b)
        a, b = cast(a, int32), cast(b, int32)
    if a.dtype is int32 and name in ("add", "sub", "mul"):
        reach_a, reach_b = max(-a.lo, a.hi), max(-b.lo, b.hi)
        if 2**31 <= (reach_a * reach_b if name == "mul" else reach_a + reach_b) < math.inf:
            wide = op(name, cast(a, int64), cast(b, int64))
            if wide.lo < int32.lowest or wide.hi > int32.highest:
                return wide
    return op(name, a, b)


def _as_mask(value: Expr | Number, other: Expr | Number) -> Expr | Number:
    """In a bit operation a Python int takes the other operand's type, if it fits."""
    if type(value) is int and isinstance(other, Expr) and other.dtype.is_integer:
        return const(value, other.dtype) if other.dtype.lowest <= value <= other.dtype.highest else value
    return value


def _float_binary(name: str, a: Expr, b: Expr) -> Expr:
    if name in _BITWISE:
        raise error(f"bit operations need integers, but these operands are {a.dtype}", "T.reinterpret gives the bits.")
    if name in ("floordiv", "truncdiv"):
        return apply(name.removesuffix("div"), apply("div", a, b))
    if name == "floormod":
        return apply("sub", a, apply("mul", _float_binary("floordiv", a, b), b))
    return apply("fmod" if name == "truncmod" else name, a, b)


def _power(base: Expr | Number, exponent: Expr | Number) -> Expr:
    a, b = unify(base, exponent)
    count = as_int(as_expr(exponent))
    if count is not None and 0 <= count <= (4 if a.dtype.is_float else 64):
        return functools.reduce(functools.partial(binary, "mul"), [a] * count) if count else const(1, a.dtype)
    if a.dtype.is_float:
        return apply("pow", a, b)
    if as_int(a) == 2:
        return op("shl", const(1, a.dtype), b)
    raise error(f"an integer to the power `{b!r}` is not supported", "Convert the base to a float type.")


DType.converter = staticmethod(converted)
