"""GEMMs, reductions and scans. Each runs once, for all the threads that reach it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilec.dtypes import DType, float8_e4m3fn, float64
from tilec.hardware.mma import SPARSE_GROUPS
from tilec.interpreter.arithmetic import Value, combiner, convert, matrix_product
from tilec.interpreter.lanes import Lanes, evaluate_uniform
from tilec.interpreter.memory import BlockMemory
from tilec.ir.buffer import Region
from tilec.ir.scaled import LEFT, RIGHT, ScaledGemm
from tilec.ir.stmt import Gemm, Reduce, Scan


def coordinates(shape: Sequence[int]) -> Value:
    """[dimension, element], in row-major order."""
    return np.indices(shape).reshape(len(shape), math.prod(shape))


def _elements(region: Region, lanes: Lanes) -> tuple[list[Value], Lanes]:
    offsets = coordinates(region.extents)
    indices = [evaluate_uniform(start, lanes) + offset for start, offset in zip(region.start, offsets, strict=True)]
    return indices, lanes.iterations(np.full(offsets.shape[1], lanes.threads[0]))


def _read(region: Region, lanes: Lanes, memory: BlockMemory) -> Value:
    indices, elements = _elements(region, lanes)
    return elements.each(memory.read(region.buffer, indices, elements)).reshape(region.extents).copy()


def _write(region: Region, values: Value, lanes: Lanes, memory: BlockMemory) -> None:
    indices, elements = _elements(region, lanes)
    memory.write(region.buffer, indices, convert(values, region.buffer.dtype).reshape(-1), elements)


def _widened(values: Value, dtype: DType) -> Value:
    """As `dtype` holds them; floats then in float64, since the order of a sum is not specified."""
    values = convert(values, dtype)
    return convert(values, float64) if dtype.is_float else values


def _spread_out(packed: Value, metadata: Value, kept: int, group: int) -> Value:
    """The dense matrix, of which `packed` holds `kept` elements in each `group` of a row."""
    rows, columns = packed.shape
    number, slot = np.divmod(np.arange(columns), kept)
    positions = (metadata[:, number // 4] >> number % 4 * 4 + slot * 2 & 3) // (4 // group)
    dense = np.zeros((rows, columns // kept * group), packed.dtype)
    dense[np.arange(rows)[:, None], number * group + positions] = packed
    return dense


def _decoded(codes: Value, dtype: DType) -> Value:
    """In float64. numpy knows the coded types by their names once it has been asked for an 8-bit float."""
    float8_e4m3fn.as_numpy()
    return codes.view(str(dtype)).astype(np.float64)


def _scaled(op: ScaledGemm, side: int, stored: Value, lanes: Lanes, memory: BlockMemory) -> Value:
    """The [rows, K] numbers that an operand stands for. A scale's sign is ignored."""
    encoding, scales = op.encodings[side], op.scales[side]
    if encoding.packing == 2:
        stored = np.stack([stored & 15, stored >> 4], axis=-1).reshape(len(stored), -1)
    values = _decoded(stored, encoding.values)
    if scales is None or encoding.scale is None:
        return values
    factors = np.abs(_decoded(_read(scales, lanes, memory), encoding.scale))
    scaled: Value = values * factors.reshape(-1)[op.scale_position(side, *np.indices(values.shape))]
    return scaled


def gemm(op: Gemm, lanes: Lanes, memory: BlockMemory) -> None:
    memory.zero_if_never_written(op.c.buffer)
    a, b, c = (_read(region, lanes, memory).reshape(region.extents[-2:]) for region in (op.a, op.b, op.c))
    c = c.T if op.transpose_c else c
    initial = np.zeros_like(c) if evaluate_uniform(op.clear, lanes) else c
    a = a.T if op.transpose_a else a
    if op.metadata is not None:
        a = _spread_out(a, _read(op.metadata, lanes, memory), *SPARSE_GROUPS[op.a.buffer.dtype])
    b = b.T if op.transpose_b else b
    if isinstance(op, ScaledGemm):
        a, b = _scaled(op, LEFT, a, lanes, memory), _scaled(op, RIGHT, b.T, lanes, memory).T
    product = matrix_product(a, b, initial, op.c.buffer.dtype)
    _write(op.c, product.T if op.transpose_c else product, lanes, memory)


def reduce(op: Reduce, lanes: Lanes, memory: BlockMemory) -> None:
    combine, dtype = combiner(op.kind, op.nan_propagate), op.dst.buffer.dtype
    values = _widened(_read(op.src, lanes, memory), dtype)
    result = combine.reduce(np.abs(values) if op.kind.startswith("abs") else values, op.dim).reshape(-1)
    if not op.clear:
        result = combine(result, _widened(_read(op.dst, lanes, memory), dtype).reshape(-1))
    _write(op.dst, result, lanes, memory)


def scan(op: Scan, lanes: Lanes, memory: BlockMemory) -> None:
    flipped = op.dim if op.reverse else ()
    values = np.flip(_widened(_read(op.src, lanes, memory), op.dst.buffer.dtype), flipped)
    _write(op.dst, np.flip(combiner(op.kind).accumulate(values, op.dim), flipped), lanes, memory)
