"""Brings every reduction to one form: a whole fragment into a fresh one, then a loop that stores the result.

>>> from tests.passes import show
>>> show("normalise_reductions", "T.reduce_max(s, row, dim=1, clear=False)")
- row = max of s
+ row_new = max of s
+ parallel row[i] = max(row[i], row_new[i])
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilec.dtypes import DType, float32, int32
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Var, cast, const, op, select
from tilec.ir.stmt import Block, Reduce, Stmt, copy, parallel, squeezed, store, transform

_COMBINERS = {"sum": "add", "abssum": "add", "max": "max", "absmax": "max", "min": "min"}


def working_type(dtype: DType) -> DType:
    return dtype.storage if dtype.bits >= 32 else float32 if dtype.is_float else int32


def combiner(kind: str) -> str:
    """The operation that joins two partial results."""
    return _COMBINERS.get(kind, kind.removeprefix("bit"))


def combine(kind: str, a: Expr, b: Expr, nan_propagate: bool = False) -> Expr:
    name = combiner(kind)
    if nan_propagate and a.dtype.is_float and name != "add":
        return select(op("or", op("isnan", a), op("isnan", b)), a + b, op(name, a, b))
    return op(name, a, b)


def identity(kind: str, dtype: DType) -> Expr:
    if kind in ("max", "min"):
        extremes = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
        return const(extremes[kind == "min"], dtype)
    # Adding -0.0 changes nothing, so nvcc drops the addition; adding 0.0 would turn -0.0 into 0.0.
    return const(-1 if kind == "bitand" else -0.0 if kind == "sum" and dtype.is_float else 0, dtype)


def normalise_reductions(body: Block, context: Context) -> Block:
    return transform(body, lambda stmt: _normalised(stmt) if isinstance(stmt, Reduce) else [stmt])


def _normalised(stmt: Reduce) -> list[Stmt]:
    src, dst, loc, dtype = stmt.src, stmt.dst, stmt.loc, stmt.dst.buffer.dtype
    result: list[Stmt] = []
    is_plain = src.buffer.scope == "fragment" and src.is_whole and src.buffer.base is None
    if not is_plain or (src.buffer.dtype is not dtype and working_type(dtype) is not dtype):
        src = Buffer.new(f"{src.buffer.name}_held", src.extents, dtype, "fragment", loc).whole()
        result.append(copy(stmt.src, src, loc))
    shape = src.extents[: stmt.dim] + src.extents[stmt.dim + 1 :]
    partial = Buffer.new(f"{dst.buffer.name}_new", shape, working_type(dtype), "fragment", loc).whole()

    def finish(at: tuple[Var, ...]) -> list[Stmt]:
        place, value = squeezed(dst, at), squeezed(partial, at)
        total = value if stmt.clear else combine(stmt.kind, cast(place, value.dtype), value, stmt.nan_propagate)
        return [store(place, total, loc)]

    reduce = replace(stmt, src=src, dst=partial, clear=True)
    return [*result, reduce, parallel([n for n in shape if n != 1], finish, loc)]
