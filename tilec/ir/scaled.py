"""The GEMM whose operands are narrow floats with a scale for each block along K."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from tilec.dtypes import DType, uint8
from tilec.hardware.tcgen05 import SCALES_IN_CELL, Scaling, tiled_scale
from tilec.ir.buffer import Access, Buffer, Region, unflatten
from tilec.ir.expr import Expr, const, reinterpret
from tilec.ir.stmt import Gemm
from tilec.math import cdiv

SIDES = LEFT, RIGHT = 0, 1


@dataclass(frozen=True, slots=True)
class Encoding:
    """What an operand's tiles stand for. The IR holds 4-bit floats in pairs, and e8m0, as uint8."""

    values: DType
    scale: DType | None = None
    block: int = 0  # the values that share a scale
    is_tiled: bool = False  # the scales lie in row-major order as `tiled_scale` says, and not as [rows, K / block]

    @property
    def packing(self) -> int:
        """Values in one element of the operand's tile."""
        return 2 if self.values.bits == 4 else 1

    def __str__(self) -> str:
        return self.values + (f" with a {self.scale} for each {self.block}" if self.scale else "")


@dataclass(frozen=True, eq=False)
class ScaleHome:
    """One stage of the columns to which tcgen05 copies a GEMM's scales. See `selection.tiled_scales`."""

    columns: Buffer
    follows: int  # the side whose tile of scales gives them their stages


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledGemm(Gemm):
    """Each value of A and of B is first multiplied by its scale. Scales are in shared memory, and so are 4-bit values.

    `mnk` counts the elements of A's tile, and `depth` its values. Selection either gives it the `scaling` of an
    instruction, or replaces it. For tcgen05 it also gets a `home`, of which the schedule makes its `columns`.
    """

    encodings: tuple[Encoding, Encoding]
    scales: tuple[Region | None, Region | None]
    scaling: Scaling | None = None
    home: ScaleHome | None = None
    columns: Region | None = None

    @staticmethod
    def of(gemm: Gemm, **changes: Any) -> ScaledGemm:
        return ScaledGemm(**{field.name: getattr(gemm, field.name) for field in fields(gemm)} | changes)

    @property
    def depth(self) -> int:
        return self.mnk[2] * self.encodings[LEFT].packing

    @property
    def scale_words(self) -> int:
        """The words of four scales that the instructions take for each row."""
        assert self.scaling is not None
        return cdiv(self.depth, self.scaling.block * SCALES_IN_CELL)

    def operand(self, side: int) -> tuple[Region, bool]:
        """Its tile, and whether K is the last dimension of that."""
        return (self.a, not self.transpose_a) if side == LEFT else (self.b, self.transpose_b)

    def scale_position(self, side: int, row: Any, k: Any) -> Any:
        """Where the scale of a value lies in its region, in row-major order. For ints, arrays or expressions."""
        encoding = self.encodings[side]
        count, number = self.depth // encoding.block, k // encoding.block
        return tiled_scale(row, number, count) if encoding.is_tiled else row * count + number

    def scale_tile(self, side: int) -> Region:
        scales = self.scales[side]
        assert scales is not None
        return scales

    def scale_code(self, side: int, row: Expr, k: Expr) -> Expr:
        """The scale of a value, as uint8. An operand without any has the instruction's 1."""
        scales, encoding = self.scales[side], self.encodings[side]
        if scales is None:
            assert self.scaling is not None
            return const(self.scaling.one, uint8)
        if encoding.is_tiled:
            return reinterpret(scales.at(unflatten(self.scale_position(side, row, k), scales.extents)), uint8)
        return reinterpret(scales.at((row, k // encoding.block)), uint8)

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield from (Access(x.buffer, "read", async_proxy=self.is_asynchronous) for x in self.scales if x is not None)
        if self.columns is not None:
            yield Access(self.columns.buffer, "write")


def scaling_of(gemm: Gemm) -> Scaling | None:
    return gemm.scaling if isinstance(gemm, ScaledGemm) else None
