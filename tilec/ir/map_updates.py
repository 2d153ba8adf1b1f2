"""Tensor maps that a kernel rewrites, for tensors whose address or sizes only the kernel knows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilec.dtypes import int32, int64
from tilec.errors import Loc
from tilec.hardware import tma
from tilec.ir.buffer import Access, Buffer
from tilec.ir.expr import Expr, Load, Var, all_of, as_int, cast, eq, le, lt
from tilec.ir.scheduled import Instruction, TensorCopy
from tilec.ir.stmt import Let

MAP_WORDS = 16  # of 64 bits
# The runtime supplies the first to the shapes of scratch buffers. The second numbers those blocks.
LAUNCHED_BLOCKS = Var("launched_blocks", lo=1)
LAUNCHED_BLOCK = Var("launched_block", int64, lo=0)


@dataclass(frozen=True, eq=False)
class MapSlot:
    """Where a block keeps the map that `copy`, and all copies with its box and swizzle, go through."""

    copy: TensorCopy
    ring: Buffer  # [launched block, slot, word]

    def at(self, slot: Expr) -> Load:
        return self.ring[LAUNCHED_BLOCK, slot, 0]


@dataclass(frozen=True, eq=False)
class MapUpdate(Instruction):
    """Points the maps of `tensor` at its memory, and makes that visible to TMA. It traps unless `is_valid`.

    One of the threads that run it edits, in place or through `staging`. The schedule fills in `maps` and `staging`.
    """

    tensor: Buffer
    is_valid: Expr
    slot: Expr
    is_staged: bool = False
    by_producer: bool = False
    maps: tuple[MapSlot, ...] = ()
    staging: Buffer | None = None

    def expressions(self) -> Iterator[Expr]:
        yield from super().expressions()
        yield from self.tensor.geometry

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        if self.staging:
            yield Access(self.staging, "write")


class Mappable(NamedTuple):
    """A tensor that equals another and suits a tensor map, once `bindings` have run, if `condition` holds."""

    tensor: Buffer
    bindings: list[Let]  # the address comes last
    condition: Expr


def mappable(tensor: Buffer, loc: Loc) -> Mappable:
    """`tensor` is made from a pointer."""
    assert tensor.root.address is not None
    bindings: list[Let] = []
    tests: list[Expr] = []
    unit, limit = tma.GLOBAL_ALIGNMENT // tensor.dtype.bytes, tma.MAX_STRIDE // tensor.dtype.bytes

    def bound(var: Var, value: Expr) -> Expr:
        bindings.append(Let(var, cast(value, var.dtype), loc=loc))
        return var

    def extent(value: Expr, multiple: int) -> Expr:
        if value.dtype is not int32:
            tests.extend([le(-tma.MAX_EXTENT, value), le(value, tma.MAX_EXTENT)])
        known = Var(
            f"{tensor.name}_extent",
            int32,
            value.lo,
            min(value.hi, tma.MAX_EXTENT),
            math.lcm(value.multiple or 1, multiple),
        )
        return value if as_int(value) is not None else bound(known, value)

    def pitch(value: Expr) -> Expr:
        tests.extend([eq(value % unit, 0), le(0, value), lt(value, limit)])
        known = Var(f"{tensor.name}_pitch", int64, 0, limit - 1, unit)
        return value if as_int(value) is not None else bound(known, value)

    shape = tuple(extent(n, unit if cast(n, int64) in tensor.steps[:-1] else 1) for n in tensor.shape)
    strides = (*map(pitch, tensor.steps[:-1]), *tensor.steps[-1:])
    tests.append(eq(tensor.root.address % tma.GLOBAL_ALIGNMENT, 0))
    address = bound(Var(f"{tensor.name}_address", int64, multiple=tma.GLOBAL_ALIGNMENT), tensor.root.address)
    twin = Buffer(tensor.name, shape, tensor.dtype, "global", tensor.loc, strides, address=address)
    return Mappable(twin, bindings, all_of(tests))
