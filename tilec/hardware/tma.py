"""The limits and codes of tensor maps."""

from __future__ import annotations

from dataclasses import dataclass

MAX_RANK = 5
MAX_BOX = 256
MAX_EXTENT = 2**31 - 1  # coordinates are signed 32-bit numbers
MAX_STRIDE = 2**40
GLOBAL_ALIGNMENT = 16
SHARED_ALIGNMENT = 128

DTYPE_CODES = {1: 0, 2: 1, 4: 2, 8: 4}  # by size: a copy moves bits, so the unsigned types serve for all
SUM_CODES = {"int32": 3, "uint32": 2, "float16": 6, "float32": 7, "bfloat16": 9}  # the types that a store can add
SWIZZLE_CODES = {None: 0, 16: 0, 32: 1, 64: 2, 128: 3}
WIDE_CHUNK_SWIZZLE = 4  # 128 bytes in chunks of 32, from sm_100a on
ODD_BLOCK = 1 << 24  # the bit of a shared address that tells the blocks of a pair apart
L2_PROMOTION_128_BYTES = 2
EVICTION_POLICIES = {"evict_first": 0x12F0000000000000, "evict_last": 0x14F0000000000000}


@dataclass(frozen=True, slots=True)
class Im2col:
    """The pixels that a map in im2col mode walks through, along W and H. Its box is channels by pixels."""

    lower: tuple[int, int]  # the first, counted from the image's first
    upper: tuple[int, int]  # the last, counted from the image's last
    strides: tuple[int, int]
