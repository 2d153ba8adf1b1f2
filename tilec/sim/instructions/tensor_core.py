"""What the tensor-core instructions share: where elements lie in registers and in shared memory, and how sums round."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from tilec.sim.decode import dtype_of
from tilec.sim.formats import F16, FORMATS
from tilec.sim.lanes import LANES, UNSIGNED, WARP, Array
from tilec.sim.patterns import CHUNK, Pattern, swizzle
from tilec.sim.syntax import TYPE_BITS

_FLOAT32_BITS = np.uint64(2**64 - 2**29)  # of a float64


@lru_cache
def fragment(operand: str, rows: int, columns: int, kind: str) -> Array:
    """For each element of a warp's A (m x k), B (k x n) or D (m x n), its index among the elements of its registers.

    Those count through one register's lanes before the next register, low bits first.
    """
    packed = max(1, 32 // TYPE_BITS[kind])
    register, lane, part = np.ogrid[: rows * columns // WARP // packed, :WARP, :packed]
    group, member, halves = LANES[lane] // 4, LANES[lane] % 4, rows // 8
    if operand == "A":
        row, column = group + 8 * (register % halves), packed * (member + 4 * (register // halves)) + part
    elif operand == "B":
        row, column = packed * (member + 4 * register) + part, group
    else:
        element = packed * register + part
        row, column = group + 8 * (element // 2 % halves), 8 * (element // 2 // halves) + 2 * member + element % 2
    return np.argsort((row * columns + column).ravel()).reshape(rows, columns)


@lru_cache
def register_order(rows: int, columns: int, kind: str) -> Array:
    """The inverse of D's `fragment`."""
    return np.argsort(fragment("D", rows, columns, kind).ravel())


def spread_out(packed: Array, words: Array, kind: str, selector: int) -> Array:
    """The dense A of a sparse instruction, from its 16 packed rows and each lane's word of metadata.

    Four bits serve two elements of four, or one tf32 of two. With 8-bit elements, each lane of a quad has half of one
    row. Otherwise `selector` picks two lanes, each of which has half of the quad's upper row and then of its lower one.
    """
    bits, columns = TYPE_BITS[kind], packed.shape[1]
    row, column = np.ogrid[:16, :columns]
    half, place = np.divmod(column * (4 if bits == 32 else 2), 32 if bits == 8 else 16)
    if bits == 8:
        lane, shift = row % 8 * 4 + half * 2 + row // 8, place
    else:
        lane, shift = row % 8 * 4 + selector * 2 + half, place + row // 8 * 16
    position = words[lane].astype(np.int64) >> shift & 3
    dense = np.zeros((16, 2 * columns))
    np.add.at(dense, (row, column * 2 + position // 2 if bits == 32 else column // 2 * 4 + position), packed)
    return dense


def codes_of(bits: Array, kind: str) -> Array:
    return bits.view(UNSIGNED[TYPE_BITS[kind]])


def decode(codes: Array, kind: str) -> Array:
    """Elements as float64. A tf32 operand loses its low 13 bits."""
    return FORMATS[kind].decode(codes) if kind in FORMATS else codes.view(dtype_of(kind)).astype(np.float64)


def round_sums(sums: Array, kind: str, saturate: bool) -> Array:
    """What an accumulator keeps of one instruction's exact sums, as float64. f32 is cut towards zero, in place."""
    if kind == "f32":
        bits = sums.view(np.uint64)
        bits &= _FLOAT32_BITS
        return sums
    if kind == "f16":
        return F16.round(sums)
    return np.clip(sums, -(2**31), 2**31 - 1) if saturate else sums


def encode(sums: Array, kind: str) -> Array:
    """Rounded sums as the bits of registers."""
    if kind == "s32":
        return sums.astype(np.int64).astype(np.uint32)
    return sums.astype(f"f{TYPE_BITS[kind] // 8}").view(UNSIGNED[max(32, TYPE_BITS[kind])])


@lru_cache(maxsize=4096)
def operand_chunks(
    start: int,
    leading: int,
    stride: int,
    span: int,
    base_offset: int,
    rows: range,
    mn_major: bool,
    element_bytes: int = 2,
    atom: int = CHUNK,
    depth: int = 2,
) -> Pattern:
    """The chunks of an operand in shared memory that is `depth` chunks deep. Its swizzle moves `atom` bytes as one.

    K-major: those along k for each of `rows`. MN-major: for each k, those along mn.
    """
    if mn_major:
        k, group = np.arange(depth * CHUNK // element_bytes)[:, None], 8 * CHUNK // atom
        byte = element_bytes * np.array(rows[:: CHUNK // element_bytes])
        along_mn, along_k = (stride, leading) if span == CHUNK else (leading, stride)
        offsets = byte // span * along_mn + byte % span + k // group * along_k + k % group * span
    else:
        row, chunk = np.array(rows)[:, None], np.arange(depth)
        offsets = row // 8 * stride + row % 8 * span + chunk * (leading if span == CHUNK else CHUNK)
    return Pattern(swizzle(start + offsets.ravel(), span, base_offset, atom), CHUNK)


def operand_matrix(chunks: Array, kind: str, rows: int, mn_major: bool) -> Array:
    """The (mn, k) values in what `operand_chunks` addresses."""
    values = decode(codes_of(chunks, kind), kind)
    return values.reshape(-1, rows).T if mn_major else values.reshape(rows, -1)
