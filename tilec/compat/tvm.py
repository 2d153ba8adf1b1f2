"""The scalar helpers that kernels take from `tvm`, as other names for those of the language."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import tilec.language as T
from tilec.frontend.buffers import Element, Slice, Tile
from tilec.frontend.diagnostics import error
from tilec.frontend.scalar import Scalar, is_scalar, to_expr
from tilec.ir import expr as ir


def const(value: Any, dtype: Any = None, span: Any = None) -> Any:
    return Scalar(to_expr(value)) if dtype is None else T.cast(value, dtype)


def convert(value: Any) -> Any:
    return const(value) if is_scalar(value) else value


def var(name: str = "size", dtype: Any = "int32", span: Any = None) -> Any:
    return T.dynamic(name, dtype)


def div(a: Any, b: Any) -> Any:
    """As in C, where integers round towards zero."""
    return a / b if any(to_expr(value).dtype.is_float for value in (a, b)) else T.truncdiv(a, b)


def call_intrin(dtype: Any, func_name: str, *args: Any) -> Any:
    """Calls the function of the language that has the intrinsic's name, such as "tir.exp2"."""
    function = getattr(T, str(func_name).rpartition(".")[2])
    result = function(*args)
    return T.cast(result, dtype) if is_scalar(result) and dtype not in ("", "void", "handle") else result


def _kind_of_node(name: str, make: Callable[..., Any], accepts: Callable[[ir.Expr], bool]) -> type:
    """A class of TVM's whose instances are plain scalars here."""

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, Scalar) and accepts(value.expr)

    return Kind(name, (), {})


def _immediate(dtype: Any, value: Any, span: Any = None) -> Any:
    if not isinstance((constant := const(value, dtype)).expr, ir.Const):
        raise error(f"a constant is needed here, not `{value!r}`", "T.cast converts a run-time value.")
    return constant


class Op:
    """An intrinsic is known by its name alone."""

    get = staticmethod(str)


_OPERATORS = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": div, "Mod": T.truncmod,
    "FloorDiv": T.floordiv, "FloorMod": T.floormod, "Min": T.min, "Max": T.max,
    "EQ": operator.eq, "NE": operator.ne, "LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge,
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "div": div,
    "indexdiv": T.floordiv, "indexmod": T.floormod, "power": T.pow,
}  # fmt: skip
_NAMES: dict[str, Any] = {
    **_OPERATORS,
    **{function.__name__: function for function in (const, convert, var, call_intrin, Op)},
    "all": lambda *tests: functools.reduce(T.And, tests),
    "any": lambda *tests: functools.reduce(T.Or, tests),
    "IntImm": _kind_of_node("IntImm", _immediate, lambda x: isinstance(x, ir.Const) and not x.dtype.is_float),
    "FloatImm": _kind_of_node("FloatImm", _immediate, lambda x: isinstance(x, ir.Const) and x.dtype.is_float),
    **{name: _kind_of_node(name, var, lambda x: isinstance(x, ir.Var)) for name in ("Var", "SizeVar")},
    "size_var": var,
    "DataType": T.dtype,
    "Buffer": Tile,
    "BufferLoad": Element,
    "BufferRegion": Slice,
}


def lookup(name: str) -> Any:
    """The helper of this name, or None. All the language's functions count, as TileLang's come from there."""
    return _NAMES.get(name) or vars(T).get(name)
