"""Decodes 4-bit codes by a table, however the program spells their arithmetic.

A subexpression that depends on one byte alone is evaluated here for all 256 bytes. If one iteration gets a function of
the byte's one half, and the next iteration the same function of its other half, 16 values say all about it. Where they
are consecutive integers or small floats, a formula for which `pairs` has an idiom takes their place. Any others are
looked up by byte permutes, four codes at a time.

    half((c > 7 ? c - 16 : c))     becomes    half((c ^ 8) - 8)
    half(c * c)                    becomes    decoded[register], after __byte_perm(table, ..., codes)

The results are the same bit for bit, since only exact arithmetic is evaluated.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilec import dtypes as t
from tilec.analysis.effects import Effects
from tilec.analysis.moves import only_store
from tilec.backends.cuda.narrow import HALVES
from tilec.backends.shuffles import BYTE_PERM, as_words
from tilec.backends.state import Site, unrolled
from tilec.backends.vectors import vectorise
from tilec.errors import Loc
from tilec.interpreter.arithmetic import apply, convert
from tilec.ir.buffer import Buffer
from tilec.ir.expr import (
    COMPARISONS,
    TRUE,
    Const,
    Expr,
    Load,
    Op,
    Sum,
    Var,
    cast,
    const,
    lazy_conditions,
    op,
    reinterpret,
)
from tilec.ir.stmt import Block, Draw, Let, Stmt, Store, reads_of, walk

CODES = 16
QUAD = 4  # codes that one byte permute looks up
_FLOAT_OPERATIONS = ("add", "sub", "mul", "neg", "abs")
_INTEGER_OPERATIONS = (*_FLOAT_OPERATIONS, "and", "or", "xor", "not", "min", "max")
_LEAST_NORMAL = 2.0**-126  # fast math flushes a smaller float32


class _Decoding(NamedTuple):
    byte: Load  # of an even iteration and the next
    table: NDArray[Any]  # the value of each code, in `dtype`
    dtype: t.DType
    is_high_first: bool


class _Unknown(Exception):
    """The GPU might give another value than numpy."""


def decode_by_tables(body: Block, register: Var, site: Site, loc: Loc) -> tuple[Block, Block]:
    """What must run first, and the new body, which a thread runs for each value of `register`."""
    stmt = only_store(body)
    if stmt is None or (register.hi + 1) % QUAD or any(isinstance(step, Draw) for step in walk(body)):
        return (), body
    pair = Var.counter("pair", int(register.hi + 1) // 2)
    effects = Effects(body, site.context)
    first: list[Stmt] = []

    def visit(expr: Expr) -> Expr:
        if isinstance(expr, Load) or not expr.reads_memory:
            return expr
        found = _decoding(expr, register, pair, stmt.place.dtype)
        if found and not any(effects.may_change(access.buffer) for access in reads_of(found.byte)):
            value = _as_arithmetic(found, register, pair)
            how = "two at a time" if value is not None else "by byte permutes"
            if not site.context.decide(
                "decode_tables", loc, f"the 4-bit codes of `{found.byte.buffer}` are decoded {how}"
            ):
                return expr
            if value is None:
                decoded = Buffer.new(f"{found.byte.buffer.name}_decoded", (int(register.hi) + 1,), found.dtype, "local")
                first.extend(_looked_up(found, pair, decoded, site, loc))
                value = decoded[register,]
            return cast(value, expr.dtype)
        # A load that a test guards must stay behind it.
        sides = zip(expr.args, lazy_conditions(expr, expr.args[0]), strict=True)
        args = [visit(arg) if test == TRUE else arg for arg, test in sides]
        return expr if args == list(expr.args) else expr.with_args(args)

    value = visit(stmt.value)
    return tuple(first), body if value == stmt.value else (replace(stmt, value=value),)


def _decoding(expr: Expr, register: Var, pair: Var, stored: t.DType) -> _Decoding | None:
    """A float32 counts if the 16-bit type that the loop stores holds its values."""
    dtype = stored if expr.dtype is t.float32 and stored in HALVES else expr.dtype
    if dtype not in HALVES and not (dtype is stored and dtype.bits == 8 and dtype is not t.bool_):
        return None
    even, odd = (expr.substitute({register: pair * 2 + half}) for half in range(2))
    leaves = _leaves(even) | _leaves(odd)
    byte = leaves.pop() if len(leaves) == 1 else None
    if even == odd or not isinstance(byte, Load) or byte.dtype not in (t.uint8, t.int8):
        return None
    if not _is_always_read(byte, even):
        return None
    every = np.arange(CODES * CODES, dtype=np.uint8).view(byte.dtype.as_numpy())
    try:
        with np.errstate(all="ignore"):
            values = [_exactly(np.broadcast_to(_evaluate(side, every), every.shape), dtype) for side in (even, odd)]
    except _Unknown:
        return None
    for is_high_first in (False, True):
        low, high = (_bits(side).reshape(CODES, CODES) for side in (values[::-1] if is_high_first else values))
        if (low == low[0]).all() and (low[0] == high.T).all():
            return _Decoding(byte, values[is_high_first][:CODES], dtype, is_high_first)
    return None


def _leaves(expr: Expr) -> set[Expr]:
    return {expr} if isinstance(expr, Load | Var) else set().union(*map(_leaves, expr.args))


def _is_always_read(byte: Load, expr: Expr) -> bool:
    if expr == byte or not expr.args:
        return expr == byte
    sides = zip(expr.args, lazy_conditions(expr, expr.args[0]), strict=True)
    return any(test == TRUE and _is_always_read(byte, arg) for arg, test in sides)


def _bits(values: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(values).view(f"u{values.itemsize}")


def _exactly(values: NDArray[Any], dtype: t.DType) -> NDArray[Any]:
    """In `dtype`, which must hold them all as numbers that no setting of the arithmetic changes."""
    result: NDArray[Any] = convert(values, dtype)
    wide = values.astype(np.float64)
    is_flushed = (wide != 0) & (np.abs(wide) < _LEAST_NORMAL) & (dtype is t.float32)
    if not (np.isfinite(wide) & ~is_flushed & (result.astype(np.float64) == wide)).all():
        raise _Unknown
    return result


def _evaluate(expr: Expr, leaf: NDArray[Any]) -> Any:
    """With these values for the expression's one load or variable."""
    kind = expr.dtype.as_numpy()
    if isinstance(expr, Load | Var):
        return leaf
    if isinstance(expr, Const):
        return np.array([expr.value], kind)
    args = [_evaluate(arg, leaf) for arg in expr.args]
    if isinstance(expr, Sum):
        terms = (arg.astype(np.int64) * factor for arg, factor in zip(args, expr.factors, strict=True))
        return sum(terms, np.array([expr.offset])).astype(kind)
    if not isinstance(expr, Op) or expr.mode or expr.dtype is t.float64:
        raise _Unknown
    name, operands = expr.name, expr.args[0].dtype
    if name == "select":
        return np.where(*args)
    if name == "reinterpret" and operands.bits == expr.dtype.bits:
        return np.ascontiguousarray(args[0]).view(kind)
    if name == "cast":
        if operands.is_float:  # the result may round
            _exactly(args[0], t.float32)
        if operands.is_float and not expr.dtype.is_float:  # but not saturate
            return _exactly(np.trunc(args[0].astype(np.float64)), expr.dtype)
        return convert(args[0], expr.dtype)
    if operands.is_float:
        wide = [_exactly(arg, operands).astype(np.float64) for arg in args]
        if name in COMPARISONS:
            return apply(name, wide, t.float64)
        if name in _FLOAT_OPERATIONS:
            return _exactly(apply(name, wide, t.float64), operands)
        raise _Unknown
    is_shift = name in ("shl", "shr") and ((args[1] >= 0) & (args[1] < operands.bits)).all()
    is_division = name in ("floordiv", "floormod") and (args[1] > 0).all()
    if is_shift or is_division or name in (*_INTEGER_OPERATIONS, *COMPARISONS):
        return apply(name, args, operands)
    raise _Unknown


def _as_arithmetic(decoding: _Decoding, register: Var, pair: Var) -> Expr | None:
    """The first of the formulas that gives all 16 values."""
    byte, table, dtype, is_high_first = decoding
    if dtype not in HALVES or is_high_first:
        return None
    code = Var.counter("code", CODES)
    for formula in _formulas(code, table, dtype):
        with contextlib.suppress(_Unknown), np.errstate(all="ignore"):
            if np.array_equal(_bits(_evaluate(formula, np.arange(CODES, dtype=np.int32))), _bits(table)):
                whole = op("and", cast(byte.substitute({pair: register // 2}), t.int32), 255)
                field = op("and", op("shr", whole, register % 2 * 4), CODES - 1)
                return formula.substitute({code: cast(cast(field, t.uint8), t.int32)})  # so that it is extracted once
    return None


def _formulas(code: Var, table: NDArray[Any], dtype: t.DType) -> Iterator[Expr]:
    """Those that take few instructions for a pair of 16-bit floats."""
    sign, values = CODES // 2, table.astype(np.float64)
    if -CODES <= (lowest := int(values.min())) <= 0:
        yield cast(code + lowest, dtype)
        yield cast((code ^ sign) + lowest, dtype)
    # A small float, whose exponent is made right by a sum of bits or, which also serves its subnormals, by a product.
    for shift in (dtype.mantissa - 1, dtype.mantissa):
        size, top = code % sign * (1 << shift), op("and", code, sign) * (0x8000 // sign)
        yield reinterpret(cast(op("or", size + int(_bits(table)[0]), top), t.uint16), dtype)
        least = np.array([1 << shift], np.uint16).view(dtype.as_numpy()).astype(np.float64)[0]
        yield reinterpret(cast(op("or", size, top), t.uint16), dtype) * const(float(values[1] / least), dtype)


def _looked_up(decoding: _Decoding, pair: Var, decoded: Buffer, site: Site, loc: Loc) -> Block:
    """Fills `decoded`. Three bits of each code pick from both halves of the table, and the fourth between those."""
    byte, table, dtype, is_high_first = decoding
    words = as_words(decoded, QUAD // dtype.bytes)
    planes = np.ascontiguousarray(_bits(table).view(np.uint8).reshape(CODES, -1).T).view(np.uint32).tolist()

    def permute(first: Expr | int, second: Expr | int, selector: Expr | int) -> Expr:
        return BYTE_PERM(*(cast(x, t.uint32) for x in (first, second, selector)), dtype=t.uint32)

    def quad(number: Expr) -> Block:
        lane, packed = Var.counter("v", 2), Buffer.new(f"{byte.buffer.name}_packed", (2,), byte.dtype, "local")
        load = Store(packed[lane,], byte.substitute({pair: number * 2 + lane}), loc=loc)
        steps = list(vectorise((load,), lane, 2, site, loc))

        def named(name: str, value: Expr) -> Expr:
            steps.append(Let(var := Var(name, t.uint32), value, loc=loc))
            return var

        both = Buffer(packed.name, (const(1, t.int32),), t.uint16, "local", base=packed)
        codes = named("codes", cast(both[0,], t.uint32))
        halves = op("or", op("and", op("shr", codes, 1), 0x4444), 0x3210)

        def plane_of(plane: list[int]) -> Expr:
            if not any(plane):
                return const(0, t.uint32)
            low, high = (permute(plane[at], plane[at + 1], codes) for at in (0, 2))
            return named("bytes", low if plane[:2] == plane[2:] else permute(low, high, halves))

        found = [plane_of(plane) for plane in planes]
        if dtype.bytes == 1:
            results = [permute(found[0], 0, 0x2301) if is_high_first else found[0]]
        else:
            results = [
                permute(found[0], found[1], x) for x in ((0x4051, 0x6273) if is_high_first else (0x5140, 0x7362))
            ]
        return *steps, *(Store(words[number * len(results) + n,], x, loc=loc) for n, x in enumerate(results))

    return unrolled("quad", decoded.size // QUAD, quad, loc)
