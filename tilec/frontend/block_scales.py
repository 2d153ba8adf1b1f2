"""The scales of `T.gemm`, and its 4-bit operands."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tilec import dtypes as t
from tilec.frontend.buffers import Slice, Tile, as_slice
from tilec.frontend.builder import current
from tilec.frontend.coded import as_declared, as_held
from tilec.frontend.copies import copy
from tilec.frontend.diagnostics import error, here, operation
from tilec.hardware.tcgen05 import SCALE_ATOM, SCALED_ROWS, SCALES_IN_CELL
from tilec.ir.buffer import Buffer, Region
from tilec.ir.scaled import Encoding, ScaledGemm
from tilec.ir.stmt import Gemm
from tilec.math import cdiv

__all__ = ["tiled_scales"]

_NARROW = (t.float8_e4m3fn, t.float8_e5m2, t.float4_e2m1fn)
_SCALES = {t.float8_e8m0fnu: 32, t.float8_e4m3fn: 16}  # and the blocks that they usually have


@dataclass(frozen=True)
class TiledScales:
    tile: Slice


@operation
def tiled_scales(tile: Any) -> TiledScales:
    """Tells `T.gemm` that a tile holds scales in the order of cuBLAS and torch: 512 bytes for each 128 rows by 4.

    Among those, block `j` of row `r` is byte `r % 32 * 16 + r // 32 * 4 + j`. These atoms follow each other along K
    first. The tile may have any shape whose bytes are whole atoms for the operand's rows, so K is a multiple of four
    blocks. With the shape [rows / 128, blocks / 4, 2, 256], one TMA instruction loads it.
    """
    return TiledScales(as_slice(tile, "the argument of T.tiled_scales"))


def has_4_bit_floats(operand: Any) -> bool:
    return isinstance(operand, Tile | Slice) and operand.dtype.is_float and operand.dtype.bits == 4


def with_scales(gemm: Gemm, operands: tuple[Any, Any], scales: tuple[Any, Any]) -> ScaledGemm:
    """`gemm` has the right shapes, and its regions still count 4-bit values."""
    m, n, k = gemm.mnk
    a, a_scales, a_encoding = _side("A", operands[0], not gemm.transpose_a, scales[0], m, k)
    b, b_scales, b_encoding = _side("B", operands[1], gemm.transpose_b, scales[1], n, k)
    for own, other in ((a_encoding, b_encoding), (b_encoding, a_encoding)):
        if (
            own.values is t.float16
            and other.values.highest * (other.scale.highest if other.scale else 1) > t.float16.highest
        ):
            raise error(f"float16 cannot hold {other}", "Copy the float16 operand to bfloat16.")
    if gemm.c.buffer.dtype.storage is not t.float32:
        raise error(
            f"T.gemm accumulates scaled products in float32, but `{gemm.c.buffer}` is {gemm.c.buffer.dtype}",
            "Allocate it as float32, and convert the result with T.copy.",
        )
    return ScaledGemm.of(gemm, a=a, b=b, encodings=(a_encoding, b_encoding), scales=(a_scales, b_scales))


def _side(
    role: str, operand: Any, k_is_last: bool, scales: Any, rows: int, k: int
) -> tuple[Region, Region | None, Encoding]:
    box = as_slice(operand, f"operand {role} of T.gemm")
    values = box.dtype
    if values is t.float4_e2m1fnx2:
        raise error(f"T.gemm takes single values, and `{box.source}` holds pairs", "Use a T.view of float4_e2m1fn.")
    if values not in _NARROW and (scales is not None or values not in (t.float16, t.bfloat16)):
        raise error(
            f"with scales or 4-bit floats, T.gemm cannot take `{box.source}`, of {values}",
            f"An operand is one of {', '.join(_NARROW)}; or, without scales, float16 or bfloat16.",
            "T.copy converts a tile.",
        )
    if values is t.float4_e2m1fn:
        if not k_is_last:
            shape, flag = ("[M, K]", "transpose_A=False") if role == "A" else ("[N, K]", "transpose_B=True")
            raise error(
                f"4-bit floats are paired along K, which is not last in `{box!r}`", f"Store it as {shape}, with {flag}."
            )
        box = _in_shared_memory(box)
    region = box.as_bytes("T.gemm").region("T.gemm")
    return (
        (region, None, Encoding(values))
        if scales is None
        else (region, *_scales(f"scale_{role}", scales, values, rows, k))
    )


def _scales(name: str, given: Any, values: t.DType, rows: int, k: int) -> tuple[Region, Encoding]:
    is_tiled = isinstance(given, TiledScales)
    box = given.tile if is_tiled else as_slice(given, f"`{name}` of T.gemm")
    if box.source.scope not in ("shared", "fragment"):
        raise error(
            f"`{name}` cannot be the {box.source.scope} buffer `{box.source}`",
            "Copy it into a T.alloc_shared tile first.",
        )
    if box.dtype not in _SCALES:
        raise error(
            f"a scale of T.gemm is {' or '.join(_SCALES)}, but `{box.source}` is {box.dtype}",
            "Give bytes that type with T.view. Apply wider scales in a T.Parallel loop.",
        )
    extents = box.region("T.gemm").extents
    if is_tiled:
        atoms, rest = divmod(math.prod(extents), cdiv(rows, SCALED_ROWS) * SCALE_ATOM)
        count = 0 if rest else atoms * SCALES_IN_CELL
        wanted = f"{SCALE_ATOM} bytes for each {SCALED_ROWS} of its {rows} rows and each {SCALES_IN_CELL} blocks"
    else:
        count = extents[-1] if extents[-2:-1] == (rows,) and math.prod(extents[:-2]) == 1 else 0
        wanted = f"the shape [{rows}, blocks]"
    if not count or k % count:
        raise error(
            f"`{name}` needs {wanted}, where the blocks divide K = {k} evenly, "
            f"but `{box!r}` has the extents {list(extents)}",
            "MXFP8 and MXFP4 have blocks of 32 values, and NVFP4 of 16.",
            "For scales as torch swizzles them, see T.tiled_scales.",
        )
    if is_tiled and k // count < (usual := _SCALES[box.dtype]):  # most likely, only a part of each atom is meant
        raise error(
            f"`{box!r}` has {count} scales for each row, which is more than blocks of {usual} need for K = {k}",
            f"T.tiled_scales takes whole atoms, so make K a multiple of {SCALES_IN_CELL * usual}.",
        )
    return _in_shared_memory(box).as_bytes("T.gemm").region("T.gemm"), Encoding(values, box.dtype, k // count, is_tiled)


def _in_shared_memory(box: Slice) -> Slice:
    if box.source.scope == "shared":
        return box
    declared = Buffer.new(f"{box.source.name}_shared", box.region("T.gemm").extents, box.dtype, "shared", here())
    tile = Tile(as_declared(current().own(as_held(declared))))
    copy(box, tile)
    return tile.whole()
