"""Buffers of the types that only memory holds. The program indexes their elements, and the IR sees only bytes."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from tilec.dtypes import Coded, int32, uint8
from tilec.errors import Loc
from tilec.frontend.codes import decode, encode, half_of
from tilec.frontend.diagnostics import error
from tilec.frontend.scalar import convert
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Load, Var, as_int, cast, const, eq, op
from tilec.ir.stmt import Atomic, Block, If, Let, Stmt, Store, transform, walk


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class CodedBuffer(Buffer):
    """A buffer with the shape and type that the program gave it. No statement may mention one."""

    dtype: Coded
    held_in: Buffer = field(kw_only=True)

    @property
    def is_packed(self) -> bool:
        return self.held_in.codes_per_byte == 2


def as_declared(buffer: Buffer) -> Buffer:
    """What the program sees of a buffer of the IR."""
    if buffer.coded is None:
        return buffer
    shape, strides = buffer.declared
    return CodedBuffer(buffer.name, shape, buffer.coded, buffer.scope, buffer.loc, strides, buffer.root, held_in=buffer)


def as_held(buffer: Buffer) -> Buffer:
    """The buffer of the IR for one that the program sees, or has just declared."""
    if isinstance(buffer, CodedBuffer):
        return buffer.held_in
    if not isinstance(buffer.dtype, Coded):
        return buffer
    if buffer.scope == "tmem":
        raise error(f"tensor memory cannot hold {buffer.dtype}", "Allocate its bits as an integer type.")
    held = dataclasses.replace(buffer, dtype=uint8, coded=buffer.dtype)
    if held.codes_per_byte == 1:
        return held
    if not buffer.shape or (buffer.strides is not None and as_int(buffer.strides[-1]) != 1):
        raise error(f"two {buffer.dtype} share a byte along the last dimension, which must have the stride 1")
    if odd := [size for size in paired_sizes(buffer) if as_int(size % 2) == 1]:
        raise error(
            f"two {buffer.dtype} share a byte, so the last extent and the other strides must be even, not {odd[0]!r}"
        )
    strides = buffer.strides and (*(step // 2 for step in buffer.strides[:-1]), buffer.strides[-1])
    return dataclasses.replace(held, shape=(*buffer.shape[:-1], buffer.shape[-1] // 2), strides=strides)


def paired_sizes(buffer: Buffer) -> tuple[Expr, ...]:
    return buffer.shape[-1], *(buffer.strides or ())[:-1]


def evenness(held: Buffer) -> list[tuple[Expr, str, Loc]]:
    """What a call must meet for the rows of a buffer to be whole bytes."""
    sizes = paired_sizes(as_declared(held)) if held.codes_per_byte == 2 else ()
    tests = ((size, eq(size % 2, 0)) for size in sizes if size.multiple % 2 and as_int(size) is None)
    return [(test, f"`{size!r}` must be even, since two {held.coded} share a byte", held.loc) for size, test in tests]


def byte_of(place: Load) -> Load:
    buffer = place.buffer
    assert isinstance(buffer, CodedBuffer)
    return Load(buffer.held_in, (*place.args[:-1], place.args[-1] // 2) if buffer.is_packed else place.args)


def is_packed(place: Expr) -> bool:
    return isinstance(place, Load) and isinstance(place.buffer, CodedBuffer) and place.buffer.is_packed


def code_of(place: Load) -> Expr:
    return half_of(byte_of(place), place.args[-1]) if is_packed(place) else byte_of(place)


def _shift(place: Load) -> Expr:
    return cast(place.args[-1] % 2, int32) * 4


def readable(value: Expr) -> Expr:
    """An element of a coded buffer as a number. Anything else stays as it is."""
    return decode(code_of(value), value.dtype) if isinstance(value, Load) and isinstance(value.dtype, Coded) else value


def _encoded(value: Expr, dtype: Coded, loc: Loc) -> tuple[list[Stmt], Expr]:
    if isinstance(value, Load) and value.dtype is dtype:
        return [], code_of(value)
    if not (value := readable(value)).args:
        return [], encode(value, dtype)
    number = Var.like("number", value)
    return [Let(number, value, loc=loc)], encode(number, dtype)


def stores(place: Load, value: Expr, loc: Loc) -> list[Stmt]:
    """Statements that convert a value and put it in a place. Either may belong to a coded buffer."""
    if not isinstance(place.dtype, Coded):
        return [Store(place, convert(readable(value), place.dtype), loc=loc)]
    before, code = _encoded(value, place.dtype, loc)
    if not is_packed(place):
        return [*before, Store(byte_of(place), code, loc=loc)]
    half, mask = (cast(op("shl", bits, _shift(place)), uint8) for bits in (cast(code, int32), 15))
    return [*before, Atomic("store", byte_of(place), half, mask=mask, loc=loc)]


def with_atomic_reads(body: Block) -> Block:
    """Where an iteration stores half of a byte, another may be reading the other half."""
    halved = {stmt.place.buffer.root for stmt in walk(body) if isinstance(stmt, Atomic) and stmt.mask is not None}

    def rule(stmt: Stmt) -> Block:
        loads: list[Stmt] = []

        def hoist(part: Expr) -> Expr:
            if not isinstance(part, Load) or part.buffer.root not in halved:
                return part
            loads.append(
                Atomic("load", part, const(0, part.dtype), result=(var := Var("byte", part.dtype)), loc=stmt.loc)
            )
            return var

        if isinstance(stmt, Let | Store | Atomic):
            stmt = dataclasses.replace(stmt, value=stmt.value.rewrite(hoist))
        elif isinstance(stmt, If):
            stmt = dataclasses.replace(stmt, condition=stmt.condition.rewrite(hoist))
        return *loads, stmt

    return transform(body, rule) if halved else body


def pair_stores(place: Load, first: Expr, second: Expr, loc: Loc) -> list[Stmt]:
    """Stores both halves of the byte that starts at `place`."""
    assert isinstance(place.dtype, Coded)
    if isinstance(first, Load) and is_packed(first) and first.dtype is place.dtype:
        following = Load(first.buffer, (*first.args[:-1], first.args[-1] + 1))
        if second == following and as_int(first.args[-1] % 2) == 0:
            return [Store(byte_of(place), byte_of(first), loc=loc)]
    (before, low), (between, high) = (_encoded(value, place.dtype, loc) for value in (first, second))
    return [*before, *between, Store(byte_of(place), cast(cast(low, int32) + cast(high, int32) * 16, uint8), loc=loc)]
