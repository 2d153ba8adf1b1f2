"""The tcgen05.mma instruction: its kinds, its shapes and its instruction descriptor."""

from __future__ import annotations

from dataclasses import dataclass

from tilec import dtypes as t
from tilec.dtypes import DType
from tilec.hardware.targets import Feature
from tilec.layout.tmem import CELL, LANES, TmemLayout

ROWS = (LANES, LANES // 2)  # of one block's instruction
MOST_COLUMNS = 256
K_BYTES = 32
DESCRIPTOR_VERSION = 1 << 46  # all that tells a tcgen05 matrix descriptor from wgmma's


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
_SUM_CODES = {t.float16: 0, t.float32: 1, t.int32: 2}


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

    @property
    def kind(self) -> Kind:
        kind = kind_for(self.a, self.b)
        assert kind is not None
        return kind

    @property
    def k(self) -> int:
        return K_BYTES // self.a.bytes

    @property
    def n_step(self) -> int:
        """N must be a multiple of this. Where the sources disagree, this is the stricter rule."""
        is_strict = (self.a_in_tmem and self.m // self.blocks == LANES) or (self.b_mn_major and self.b.bits == 8)
        return (16 if is_strict or self.accumulator is t.int32 else 8) * self.blocks

    @property
    def descriptor(self) -> int:
        """
        >>> hex(Form(t.bfloat16, t.bfloat16, t.float32, 128, 128).descriptor)
        '0x8200490'
        """
        fields = {
            4: _SUM_CODES[self.accumulator], 7: self.kind.code(self.a), 10: self.kind.code(self.b),
            15: self.a_mn_major, 16: self.b_mn_major, 17: self.n >> 3, 24: self.m >> 4,
        }  # fmt: skip
        return sum((value or 0) << bit for bit, value in fields.items())

    def __str__(self) -> str:
        return f"tcgen05.mma m{self.m}n{self.n}k{self.k}"


def atom_rows(m: int) -> int | None:
    return next((rows for rows in ROWS if m % rows == 0), None)


def accumulator_layout(shape: tuple[int, ...], dtype: DType, rows: int) -> TmemLayout:
    """A sum takes a whole cell, even in float16."""
    return TmemLayout(shape, dtype.bytes, rows, CELL // dtype.bytes)
