"""Buffers, and the parts of them that statements touch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tilec.dtypes import Coded, DType, int64
from tilec.errors import NOWHERE, Loc
from tilec.ir.expr import ZERO, Expr, Load, as_expr, as_int, cast, is_op

Scope = Literal["global", "shared", "fragment", "local", "tmem"]
PRIVATE_SCOPES = ("fragment", "local")  # held in a thread's own registers


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """An array, equal only to itself. A mutable scalar is a local buffer of rank 0.

    Only a global buffer has run-time extents, or strides. Its memory is a parameter's, or that of `base`, or lies at
    `address`. In the other scopes a buffer with a `base` aliases all of it, in logical row-major order.
    """

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    scope: Scope
    loc: Loc = NOWHERE
    strides: tuple[Expr, ...] | None = None  # in elements; None is row-major
    base: Buffer | None = None  # never itself a view
    address: Expr | None = None  # int64; reads no memory
    coded: Coded | None = None  # what the program declared, if these are the bytes of such a type

    @staticmethod
    def new(name: str, shape: Sequence[Expr | int], dtype: DType, scope: Scope, loc: Loc = NOWHERE) -> Buffer:
        return Buffer(name, tuple(map(as_expr, shape)), dtype, scope, loc)

    def __repr__(self) -> str:
        return self.name

    def __getitem__(self, indices: Sequence[Expr | int]) -> Load:
        return Load(self, indices)

    @property
    def root(self) -> Buffer:
        return self.base or self

    @property
    def passed_as(self) -> DType:
        return self.coded or self.dtype

    @property
    def codes_per_byte(self) -> int:
        """Registers hold each code in a byte of its own."""
        is_half = self.coded is not None and self.coded.bits * self.coded.lanes == 4
        return 2 if is_half and self.scope in ("global", "shared") else 1

    @property
    def declared(self) -> tuple[tuple[Expr, ...], tuple[Expr, ...] | None]:
        """The shape and the strides in the program's elements, two of which may share a byte."""
        if self.codes_per_byte == 1:
            return self.shape, self.strides
        strides = self.strides and (*map(_doubled, self.strides[:-1]), self.strides[-1])
        return (*self.shape[:-1], _doubled(self.shape[-1])), strides

    @property
    def geometry(self) -> tuple[Expr, ...]:
        """The expressions that an access depends on, besides its indices."""
        address = self.address if self.address is not None else self.root.address
        return (*self.shape, *(self.strides or ()), *(() if address is None else (address,)))

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape of a buffer that is not global."""
        extents = tuple(n for extent in self.shape if (n := as_int(extent)) is not None)
        assert len(extents) == len(self.shape), self
        return extents

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def steps(self) -> tuple[Expr, ...]:
        """Elements from one index to the next in each dimension, as int64."""
        if self.strides is not None:
            return tuple(cast(stride, int64) for stride in self.strides)
        steps = [cast(1, int64)]
        for extent in self.shape[:0:-1]:
            steps.append(steps[-1] * cast(extent, int64))
        return tuple(steps[::-1]) if self.shape else ()

    def whole(self) -> Region:
        return Region(self, (ZERO,) * len(self.shape), self.extents)


def _doubled(half: Expr) -> Expr:
    """What was halved, given that it is even."""
    return half.args[0] if is_op(half, "floordiv") and as_int(half.args[1]) == 2 else half * 2


@dataclass(frozen=True, slots=True)
class Region:
    """A box in a buffer: a corner and a static extent for each of the buffer's dimensions."""

    buffer: Buffer
    start: tuple[Expr, ...]
    extents: tuple[int, ...]

    def __repr__(self) -> str:
        sides = (f"{at!r}:+{n}" if n > 1 else repr(at) for at, n in zip(self.start, self.extents, strict=True))
        return self.buffer.name if self.is_whole else f"{self.buffer.name}[{', '.join(sides)}]"

    @property
    def is_whole(self) -> bool:
        sides = zip(self.start, self.extents, self.buffer.shape, strict=True)
        return all(as_int(at) == 0 and as_int(full) == n for at, n, full in sides)

    def part(self, dim: int, shift: Expr, extent: int) -> Region:
        """Along one dimension, starts `shift` further on and has this extent."""
        start = tuple(at + shift if d == dim else at for d, at in enumerate(self.start))
        return Region(self.buffer, start, tuple(extent if d == dim else n for d, n in enumerate(self.extents)))

    def at(self, indices: Sequence[Expr | int]) -> Load:
        """The element at `indices` from the corner. Fewer indices than dimensions address the last ones."""
        padded = [0] * (len(self.start) - len(indices)) + list(indices)
        return Load(self.buffer, [at + index for at, index in zip(self.start, padded, strict=True)])


Mode = Literal["read", "write", "atomic"]


@dataclass(frozen=True, slots=True)
class Access:
    """One effect of a statement.

    `indices` is the element that the executing thread touches; None means any part of the buffer, by any thread.
    `async_proxy` marks the copy engine and the tensor cores, which see a thread's stores only after a proxy fence.
    """

    buffer: Buffer
    mode: Mode
    indices: tuple[Expr, ...] | None = None
    async_proxy: bool = False
    update: str = ""  # an atomic's kind: those of one kind need no order


def flatten(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    offset: Expr = ZERO
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return offset


def unflatten(offset: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    digits = (offset // math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return tuple(digit % shape[dim] if dim else digit for dim, digit in enumerate(digits))
