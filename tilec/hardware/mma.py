"""The tensor-core instructions: their types and shapes, and the layouts of their operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilec import dtypes as t
from tilec.dtypes import DType
from tilec.hardware.targets import Feature
from tilec.layout.fragment import FragmentLayout
from tilec.layout.shared import CHUNK
from tilec.math import cdiv, round_up

ROW, COLUMN = 0, 1
MMA_N = 8
TF32_BITS = 0xFFFFE000  # of a float32, which the tensor cores read
WGMMA_M = 64
WGMMA_K_BYTES = 32
WGMMA_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}
# Of [K, rows] bytes: what a warp holds after four transposing ldmatrix and four byte permutes.
TRANSPOSED_BYTES = FragmentLayout.of((32, 16), [(4, 0, 4), (8, 1, 2)], [(4, 0, 1), (2, 1, 1), (2, 0, 16)])

PTX_TYPES: dict[DType, str] = {
    t.float16: "f16", t.bfloat16: "bf16", t.float32: "f32", t.tfloat32: "f32", t.float64: "f64",
    t.float8_e4m3fn: "e4m3", t.float8_e5m2: "e5m2",
    **{dtype: f"{'s' if dtype.kind == 'int' else 'u'}{dtype.bits}" for dtype in t.BY_NAME.values() if dtype.is_integer},
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Atom:
    """One warp's m x 8 x k step. A and B may each have any of the `inputs`."""

    inputs: tuple[DType, ...]
    accumulators: tuple[DType, ...]  # the usual one first
    k: int
    m: int = 16
    needs: Feature = Feature.NONE  # for mma.sync
    wgmma_widths: tuple[int, ...] = tuple(range(8, 257, 8))

    @property
    def per_register(self) -> int:
        return max(1, 4 // self.inputs[0].bytes)

    def accumulator(
        self, rows: int, columns: int, warps_m: int, warps_n: int, paired: tuple[bool, bool] = (False, False)
    ) -> FragmentLayout:
        """Warps take turns down the rows, as the four of a wgmma do, and each has one band of columns.

        Where the rows or the columns are `paired`, the instructions see the even ones of each 16 before the odd ones.

        >>> ATOMS[0].accumulator(16, 24, 1, 1).element(thread=5, register=10)
        (9, 18)
        """
        steps_m, steps_n = self.steps(rows, columns, warps_m, warps_n)
        across = 2 if paired[COLUMN] else 1
        down, within = self._rows(warps_m, paired[ROW])
        thread = [(4, COLUMN, 2 * across), *down, (warps_n, COLUMN, steps_n * MMA_N)]
        register = [(2, COLUMN, across), within, (across, COLUMN, 1)]
        register += [(steps_n // across, COLUMN, MMA_N * across), (steps_m, ROW, self.m * warps_m)]
        return FragmentLayout.of((rows, columns), thread, register)

    def operand_a(self, rows: int, k: int, warps_m: int, warps_n: int, paired: bool = False) -> FragmentLayout:
        """Of an [M, K] tile."""
        p, steps_m = self.per_register, self.steps(rows, 1, warps_m, 1)[0]
        down, within = self._rows(warps_m, paired)
        thread = [(4, COLUMN, p), *down, (warps_n, 0, 0)]
        register = [(p, COLUMN, 1), within, self._along_k(k), (steps_m, ROW, self.m * warps_m)]
        return FragmentLayout.of((rows, k), thread, register)

    def operand_b(self, columns: int, k: int, warps_m: int, warps_n: int) -> FragmentLayout:
        """Of an [N, K] tile."""
        p, steps_n = self.per_register, self.steps(1, columns, 1, warps_n)[1]
        thread = [(4, COLUMN, p), (8, ROW, 1), (warps_m, 0, 0), (warps_n, ROW, steps_n * MMA_N)]
        return FragmentLayout.of((columns, k), thread, [(p, COLUMN, 1), self._along_k(k), (steps_n, ROW, MMA_N)])

    def metadata(self, rows: int, k: int, warps_m: int, warps_n: int) -> FragmentLayout:
        """Of the [M, units of 16 bits] that describe a sparse A. Each two registers are one instruction's word.

        That instruction is 2 * `self.k` deep. With 8-bit operands it reads all four lanes of a row's quad, each for
        one row. Otherwise it reads the first two, each for two rows, and the other two repeat them.

        >>> ATOMS[0].metadata(16, 32, 1, 1).element(thread=5, register=1)
        (9, 1)
        """
        units = 2 * self.k // elements_described(self.inputs[0], 16)
        if units == 4:
            quad, word = [(2, ROW, 8), (2, COLUMN, 2)], (2, COLUMN, 1)
        else:
            quad, word = [(2, COLUMN, 1), (2, 0, 0)], (2, ROW, 8)
        steps_k, steps_m = k // (2 * self.k), self.steps(rows, 1, warps_m, 1)[0]
        thread = [*quad, (8, ROW, 1), (warps_m, ROW, self.m), (warps_n, 0, 0)]
        register = [word, (steps_k, COLUMN, units), (steps_m, ROW, self.m * warps_m)]
        return FragmentLayout.of((rows, steps_k * units), thread, register)

    def scales(self, rows: int, count: int, warps_m: int, warps_n: int, is_left: bool) -> FragmentLayout:
        """Of [rows, count] block scales. The first two lanes of a quad give two rows' of A, and the first one B's.

        >>> ATOMS[3].scales(16, 4, 1, 1, is_left=True).element(thread=5, register=2)
        (9, 2)
        """
        steps_m, steps_n = self.steps(rows, rows, warps_m, warps_n)
        if is_left:
            thread = [(2, ROW, 8), (2, 0, 0), (8, ROW, 1), (warps_m, ROW, self.m), (warps_n, 0, 0)]
            atoms = steps_m, ROW, self.m * warps_m
        else:
            thread = [(4, 0, 0), (8, ROW, 1), (warps_m, 0, 0), (warps_n, ROW, steps_n * MMA_N)]
            atoms = steps_n, ROW, MMA_N
        return FragmentLayout.of((rows, count), thread, [(count, COLUMN, 1), atoms])

    def steps(self, rows: int, columns: int, warps_m: int, warps_n: int) -> tuple[int, int]:
        """Atoms for each warp along M and along N."""
        return cdiv(rows, self.m * warps_m), cdiv(columns, MMA_N * warps_n)

    def k_as_accumulated(self, position: Any) -> Any:
        """The column of an accumulator that lies in the thread which holds this column of a left operand.

        >>> [ATOMS[3].k_as_accumulated(position) for position in range(8)]
        [0, 1, 8, 9, 2, 3, 10, 11]
        """
        if self.per_register == 1:
            return position // 8 * 8 + position % 4 * 2 + position // 4 % 2
        if self.per_register == 2:
            return position
        return position // 16 * 16 + position // 2 % 2 * 8 + position // 4 % 4 * 2 + position % 2

    def _rows(self, warps_m: int, paired: bool) -> tuple[list[tuple[int, int, int]], tuple[int, int, int]]:
        """The digits that run down the rows: those of the lane and the warp, and the register's."""
        if not paired:
            return [(8, ROW, 1), (warps_m, ROW, self.m)], (self.m // 8, ROW, 8)
        if self.per_register > 1:
            return [(8, ROW, 2), (warps_m, ROW, self.m)], (2, ROW, 1)
        # Two warps share 32 rows, so that loads of 8 bytes from a swizzled [K, M] tile meet no bank conflicts.
        return [(2, ROW, 2), (2, ROW, 16), (2, ROW, 4), (2, ROW, 8), (warps_m // 2, ROW, 32)], (2, ROW, 1)

    def _along_k(self, k: int) -> tuple[int, int, int]:
        span = 4 * self.per_register
        return round_up(k, self.k) // span, COLUMN, span

    def wgmma_width(self, columns: int) -> int | None:
        """The widest instruction that divides a warpgroup's columns."""
        return max((n for n in self.wgmma_widths if columns % n == 0), default=None)


ATOMS = (
    Atom((t.float16,), (t.float32, t.float16), k=16),
    Atom((t.bfloat16,), (t.float32,), k=16),
    Atom((t.float32, t.tfloat32), (t.float32,), k=8),
    Atom((t.float8_e4m3fn, t.float8_e5m2), (t.float32,), k=32, needs=Feature.MMA_FP8),
    Atom((t.int8, t.uint8), (t.int32,), k=32, wgmma_widths=(8, 24, *range(16, 257, 16))),
    Atom((t.float64,), (t.float64,), k=4, m=8, wgmma_widths=()),
)
PACKED_FP4 = Atom((t.uint8,), (t.float32,), k=32, needs=Feature.MMA_SCALED, wgmma_widths=())  # K counts pairs


# Structured sparsity: how many elements of A are kept, of how many along K. Four bits of metadata say which.
SPARSE_GROUPS = {
    dtype: (1, 2) if dtype.bits == 32 else (2, 4) for atom in ATOMS for dtype in atom.inputs if dtype is not t.float64
}


def elements_described(dtype: DType, metadata_bits: int) -> int:
    """How far along K so many bits of metadata reach.

    >>> elements_described(t.float16, 16), elements_described(t.float32, 16)
    (16, 8)
    """
    return metadata_bits // 4 * SPARSE_GROUPS[dtype][1]


def atom_for(a: DType, b: DType) -> Atom | None:
    return next((atom for atom in ATOMS if a in atom.inputs and b in atom.inputs), None)


def operand_type(dtype: DType) -> str:
    return "tf32" if dtype.storage is t.float32 else PTX_TYPES[dtype]


def descriptor_offsets(rows: int, panel: int, k_major: bool) -> tuple[int, int]:
    """The leading and stride byte offsets of a matrix descriptor, for a tile of `rows` rows in panels."""
    if k_major:
        return (rows * panel if panel == CHUNK else CHUNK), 8 * panel
    return (8 * panel, rows * panel) if panel == CHUNK else (rows * panel, 8 * panel)
