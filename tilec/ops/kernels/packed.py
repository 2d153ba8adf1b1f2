"""A product's right operand as 4- or 8-bit codes with scales, which the threads decode on its way to the tensor cores.

The codes of a weight of [N, K] are stored in panels of 16 rows and 512 bytes, as [K / depth, N / 16, 128] words. In a
panel, the codes that one thread gives to the tensor cores lie together in 16 bytes, and two neighbours along K lie 16
bits apart. So a thread makes one load for a panel, and one mask gives it a pair of 16-bit floats. `place` defines the
order, for the packing and the kernels alike.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilec.language as T

PANEL_ROWS, PANEL_WORDS = 16, 128
_FRACTION_BITS = {"float16": 10, "bfloat16": 7}


class Format(NamedTuple):
    bits: int
    exponent_bits: int = 0  # none in an integer, which is stored with half of its range added

    @property
    def depth(self) -> int:
        """Of a panel."""
        return PANEL_WORDS * 32 // (PANEL_ROWS * self.bits)


FORMATS = {
    "int4": Format(4),
    "int8": Format(8),
    "mxfp4": Format(4, 2),
    "float8_e4m3fn": Format(8, 4),
    "float8_e5m2": Format(8, 5),
}


@dataclass(frozen=True)
class Coding:
    format: str = "int4"
    group: int = 128  # of the codes along K that share a scale; 0 if a whole row does
    scale_dtype: str = "bfloat16"
    has_zeros: bool = False

    def codes_type(self, count: Any) -> Any:
        return T.Tensor((count, *T.dynamic("panels_K, panels_N"), PANEL_WORDS), "int32")

    def table_types(self, count: Any) -> tuple[Any, ...]:
        """The scales, and the zero points if there are any, as [count, K / group, N or more]."""
        shape = count, *T.dynamic("scale_rows, scale_columns")
        return T.Tensor(shape, self.scale_dtype), *[T.Tensor(shape, "uint8")] * self.has_zeros


def place(format: Format, n: Any, k: Any) -> tuple[Any, Any]:
    """The word of its panel that holds the code of row n and column k, and its lowest bit there.

    Saved models hold their codes in this order, so it must not change.

    >>> [place(FORMATS["int4"], n, k) for n, k in ((0, 0), (0, 1), (0, 8), (0, 32), (8, 0), (0, 2), (1, 0))]
    [(0, 0), (0, 16), (0, 4), (1, 0), (2, 0), (4, 0), (16, 0)]
    """
    n, k, span = n % PANEL_ROWS, k % format.depth, format.depth // 2
    thread = n % 8 * 4 + k % 8 // 2
    return thread * 4 + n // 8 * 2 + k // span, k % span // 8 * format.bits + k % 2 * 16


def _number(format: Format, code: Any, zero: Any, dtype: Any) -> Any:
    """Exactly, in a 16-bit float."""
    fraction_bits = _FRACTION_BITS[dtype]
    if format.exponent_bits:  # its fields go to the bottom of the exponent and the top of the fraction
        sign, shift = 1 << format.bits - 1, fraction_bits + 1 + format.exponent_bits - format.bits
        tiny = T.reinterpret(T.uint16((code & sign - 1) << shift | (code & sign) << 16 - format.bits), dtype)
        return tiny * dtype(2.0 ** (2 ** (14 - fraction_bits) - 2 ** (format.exponent_bits - 1)))
    if zero is None:
        return dtype(code - (1 << format.bits - 1))
    base = dtype.to_bits(2**fraction_bits)  # in whose fraction a small integer adds itself
    return T.reinterpret(T.uint16(code | base), dtype) - T.reinterpret(T.uint16(zero | base), dtype)


@T.macro
def decode(coding: Coding, Codes: Any, Tables: Any, matrix: Any, first: Any, left: Any, tile: Any) -> None:
    """Fills a tile of [N, K], whose corner is that of a panel. A scale for a whole row is left to `scale_columns`."""
    format, dtype, (rows, depth) = FORMATS[coding.format], tile.dtype, tile.shape
    words = T.alloc_shared((depth // format.depth, rows // PANEL_ROWS, PANEL_WORDS), "int32")
    T.copy(Codes[matrix, first // format.depth, left // PANEL_ROWS, 0], words)
    for n, k in T.Parallel(rows, depth):
        word, shift = place(format, n, k)
        code = words[k // format.depth, n // PANEL_ROWS, word] >> shift & (1 << format.bits) - 1
        at = matrix, (first + k) // coding.group if coding.group else 0, left + n
        number = _number(format, code, T.int32(Tables[1][at]) if coding.has_zeros else None, dtype)
        if not coding.group:
            tile[n, k] = number
        else:
            tile[n, k] = number * (Tables[0][at] if coding.scale_dtype == dtype else T.float32(Tables[0][at]))


@T.macro
def scale_columns(coding: Coding, Tables: Any, matrix: Any, left: Any, acc: Any) -> None:
    """Scales that do not change along K are applied once, to the sums."""
    if not coding.group:
        scales = T.alloc_fragment(acc.shape[1], "float32")
        T.copy(Tables[0][matrix, 0, left], scales)
        for i, j in T.Parallel(*acc.shape):
            acc[i, j] *= scales[j]
