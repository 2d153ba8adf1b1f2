"""The tcgen05.mma instruction: its kinds, its shapes and its instruction descriptor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilec import dtypes as t
from tilec.dtypes import DType
from tilec.hardware.targets import Feature
from tilec.layout.tmem import CELL, LANES, QUARTER, TmemLayout
from tilec.math import cdiv

ROWS = (LANES, LANES // 2)  # of one block's instruction
MOST_COLUMNS = 256
K_BYTES = 32
WEIGHT_STATIONARY_ROWS, WEIGHT_STATIONARY_COLUMNS = (64, 32), (256, 128, 64)  # of tcgen05.mma.ws
PAIR = 2  # blocks that run one instruction together
# The scales of 128 rows take 4 columns of tensor memory, where each row has 4 of them in one cell.
SCALED_ROWS, SCALE_COLUMNS, SCALES_IN_CELL = 128, 4, 4
SCALE_ATOM = SCALED_ROWS * SCALES_IN_CELL  # their bytes in shared memory
SCALE_BYTE_BITS = (29, 4)  # where the descriptor names the byte of A's first scale, and of B's
PACKED_E2M1 = t.uint8  # a block-scaled operand of this type has two 4-bit floats in each element, the low bits first
DESCRIPTOR_VERSION = 1 << 46  # all that tells a tcgen05 matrix descriptor from wgmma's
WIDE_CHUNK_MODE, WIDE_CHUNK_ROWS = 1 << 61, 4  # in place of a swizzle's code; the rows after which that one repeats


@dataclass(frozen=True, slots=True)
class Kind:
    """A and B may each have any of the `formats`, which gives its code in the instruction descriptor."""

    name: str
    formats: tuple[tuple[DType, int], ...]
    accumulators: tuple[DType, ...]
    needs: Feature = Feature.TCGEN05

    def code(self, dtype: DType) -> int | None:
        return dict(self.formats).get(dtype)


KINDS = (
    Kind("f16", ((t.float16, 0),), (t.float32, t.float16)),
    Kind("f16", ((t.bfloat16, 1),), (t.float32,)),
    Kind("tf32", ((t.float32, 2), (t.tfloat32, 2)), (t.float32,)),
    Kind("f8f6f4", ((t.float8_e4m3fn, 0), (t.float8_e5m2, 1)), (t.float32, t.float16)),
    Kind("i8", ((t.uint8, 0), (t.int8, 1)), (t.int32,), Feature.TCGEN05_INT8),
)
_SCALED_FP8 = Kind("mxf8f6f4", ((t.float8_e4m3fn, 0), (t.float8_e5m2, 1)), (t.float32,))
_SCALED_FP4, _FINELY_SCALED_FP4 = (Kind(name, ((PACKED_E2M1, 1),), (t.float32,)) for name in ("mxf4", "mxf4nvf4"))
_SUM_CODES = {t.float16: 0, t.float32: 1, t.int32: 2}


@dataclass(frozen=True, slots=True)
class Scaling:
    """A kind that multiplies each `block` elements of a row of A or B by a scale of type `dtype`."""

    kind: Kind
    block: int
    dtype: str
    depth: int  # the K of one instruction

    @property
    def count(self) -> int:
        """The scales that one instruction takes for each row."""
        return self.depth // self.block

    @property
    def bits(self) -> int:
        """Of a value."""
        return 8 * K_BYTES // self.depth

    @property
    def one(self) -> int:
        """The code of the scale 1."""
        return 127 if self.dtype == E8M0 else t.float8_e4m3fn.to_bits(1.0)

    def takes(self, granularity: int) -> bool:
        """An instruction that has one scale a row can share it with the next ones."""
        return granularity == self.block or (self.block == self.depth and granularity % self.block == 0)


E8M0, E4M3 = "float8_e8m0fnu", "float8_e4m3fn"
SCALINGS = (
    Scaling(_SCALED_FP8, 32, E8M0, 32),
    Scaling(_SCALED_FP4, 32, E8M0, 64),
    Scaling(_FINELY_SCALED_FP4, 16, E4M3, 64),
    Scaling(_FINELY_SCALED_FP4, 16, E8M0, 64),
)
WITNESSED_SCALINGS = MXFP8, MXFP4, NVFP4 = SCALINGS[:3]  # by other compilers' kernels, for sm_120a's mma.sync too


def kind_for(a: DType, b: DType) -> Kind | None:
    return next((kind for kind in KINDS if kind.code(a) is not None and kind.code(b) is not None), None)


@dataclass(frozen=True, slots=True)
class Form:
    """All that one instruction's text and descriptor depend on. `m` and `n` count both blocks of a pair."""

    a: DType
    b: DType
    accumulator: DType
    m: int
    n: int
    a_mn_major: bool = False
    b_mn_major: bool = False
    a_in_tmem: bool = False
    blocks: int = 1
    weight_stationary: bool = False
    scaling: Scaling | None = None

    @property
    def rows(self) -> int:
        """Of one block."""
        return self.m // self.blocks

    @property
    def kind(self) -> Kind:
        kind = self.scaling.kind if self.scaling else kind_for(self.a, self.b)
        assert kind is not None
        return kind

    @property
    def k(self) -> int:
        return K_BYTES // self.a.bytes

    @property
    def n_step(self) -> int:
        """N must be a multiple of this. Where the sources disagree, this is the stricter rule."""
        is_strict = (self.a_in_tmem and self.rows == LANES) or (self.b_mn_major and self.b.bits == 8)
        return (16 if is_strict or self.accumulator is t.int32 else 8) * self.blocks

    @property
    def widths(self) -> Sequence[int]:
        """The values that N may have, widest first."""
        return WEIGHT_STATIONARY_COLUMNS if self.weight_stationary else range(MOST_COLUMNS, 0, -self.n_step)

    @property
    def descriptor(self) -> int:
        """With scales, it names their first bytes.

        >>> hex(Form(t.bfloat16, t.bfloat16, t.float32, 128, 128).descriptor)
        '0x8200490'
        """
        fields = {
            7: self.kind.code(self.a), 10: self.kind.code(self.b), 15: self.a_mn_major, 16: self.b_mn_major,
            17: self.n >> 3, 24: self.m >> 4,
        }  # fmt: skip
        fields |= {23: self.scaling.dtype == E8M0} if self.scaling else {4: _SUM_CODES[self.accumulator]}
        return sum((value or 0) << bit for bit, value in fields.items())

    def sum_layout(self, shape: tuple[int, ...]) -> TmemLayout:
        """Of an accumulator that such instructions cover."""
        is_folded = self.rows < LANES and (self.weight_stationary or self.blocks == PAIR)
        return replace(accumulator_layout(shape, self.accumulator, self.rows), folded=self.n * is_folded)

    def operand_layout(self, shape: tuple[int, ...]) -> TmemLayout:
        """Of an A in tensor memory."""
        return TmemLayout(shape, self.a.bytes, self.rows)

    def __str__(self) -> str:
        depth = self.scaling.depth if self.scaling else self.k
        name = f"tcgen05.mma{'.ws' if self.weight_stationary else ''} m{self.m}n{self.n}k{depth}"
        return (
            name
            + (f" of kind {self.kind.name}" if self.scaling else "")
            + (" on a pair of blocks" if self.blocks > 1 else "")
        )


def forms_dividing(wanted: Form) -> Iterator[Form]:
    """The instructions that divide a GEMM of this M and N, tallest and then widest first.

    A pair's blocks each hold half of an instruction's B, so several would not add up to halves of the GEMM's.
    Where an atom's columns are folded over the lanes, an A in tensor memory would have to be stored twice.
    """
    heights = [*((rows, False) for rows in ROWS), *((rows, True) for rows in WEIGHT_STATIONARY_ROWS)]
    is_pair = wanted.blocks == PAIR
    for rows, weight_stationary in heights:
        is_folded = rows < LANES and (weight_stationary or is_pair)
        if wanted.rows % rows or (weight_stationary and is_pair) or (is_folded and wanted.a_in_tmem):
            continue
        if wanted.scaling and rows != SCALED_ROWS:
            continue
        form = replace(wanted, m=rows * wanted.blocks, weight_stationary=weight_stationary)
        for n in form.widths:
            if n == wanted.n or not (wanted.n % n or is_pair or (wanted.scaling and n % SCALED_ROWS)):
                yield replace(form, n=n)


def scale_columns(rows: int) -> int:
    """The columns that hold four scales for each of so many rows."""
    return cdiv(rows, SCALED_ROWS) * SCALE_COLUMNS


def tiled_scale(row: Any, number: Any, count: int) -> Any:
    """The byte of a row's scale of this number, among `count`, in the order that tcgen05.cp copies.

    Each 128 rows by 4 scales make an atom, in which rows 32 apart lie side by side. Atoms run along K first.

    >>> tiled_scale(33, 6, count=8)
    534
    """
    atom = row // SCALED_ROWS * cdiv(count, SCALES_IN_CELL) + number // SCALES_IN_CELL
    cell = row % QUARTER * SCALE_COLUMNS + row // QUARTER % SCALE_COLUMNS
    return atom * SCALE_ATOM + cell * SCALES_IN_CELL + number % SCALES_IN_CELL


def atom_rows(m: int) -> int | None:
    return next((rows for rows in ROWS if m % rows == 0), None)


def accumulator_layout(shape: tuple[int, ...], dtype: DType, rows: int) -> TmemLayout:
    """A sum takes a whole cell, even in float16."""
    return TmemLayout(shape, dtype.bytes, rows, CELL // dtype.bytes)
