"""The arguments of cuTensorMapEncodeTiled: the driver's rules for them, and the 128 bytes that it makes of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilec.hardware import tma

MAP_BYTES = 128
LARGEST_BOX = 233_472  # bytes; the driver's header does not mention this limit


class ElementType(NamedTuple):
    name: str
    size: int
    bits: int  # as the map holds it, in the word of flags


_ROUNDS = 1 << 16
# In the order of the driver's codes.
ELEMENT_TYPES = tuple(
    ElementType(name, size, code << 7 | _ROUNDS * name.startswith("tfloat"))
    for name, size, code in (
        ("uint8", 1, 0), ("uint16", 2, 1), ("uint32", 4, 2), ("int32", 4, 3), ("uint64", 8, 4), ("int64", 8, 5),
        ("float16", 2, 6), ("float32", 4, 7), ("float64", 8, 9), ("bfloat16", 2, 10), ("float32_ftz", 4, 8),
        ("tfloat32", 4, 7), ("tfloat32_ftz", 4, 8),
    )
)  # fmt: skip
# What each of the driver's codes stands for, in bytes.
SWIZZLES = (None, 32, 64, 128)
INTERLEAVES = (None, 16, 32)
L2_PROMOTIONS = (None, 64, 128, 256)


@dataclass(frozen=True, slots=True)
class Finding:
    """A rule that the argument `field` breaks. If not `refused`, the driver accepts it, but it is likely a mistake."""

    field: str
    message: str
    refused: bool = True

    def __str__(self) -> str:
        return f"{self.field} [{'refused' if self.refused else 'suspect'}]: {self.message}"


@dataclass(frozen=True, slots=True)
class MapArguments:
    """The driver's codes, and arrays that run from the innermost axis outwards."""

    dtype: int
    rank: int
    address: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, from the second axis on
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    interleave: int = 0
    swizzle: int = 0
    l2: int = 0
    oob_fill: int = 0

    @property
    def element(self) -> ElementType:
        return ELEMENT_TYPES[self.dtype]

    @property
    def box_bytes(self) -> int:
        """As the driver counts them."""
        return self.element.size * math.prod(n // step for n, step in zip(self.box, self.element_strides, strict=True))

    def as_read(self) -> MapArguments:
        """Without the entries that lie beyond the rank."""
        rank = self.rank
        return replace(
            self, dims=self.dims[:rank], strides=self.strides[: rank - 1], box=self.box[:rank],
            element_strides=self.element_strides[:rank],
        )  # fmt: skip


@dataclass(frozen=True, slots=True)
class Im2colArguments(MapArguments):
    """Those of cuTensorMapEncodeIm2col. The box is channels by pixels."""

    corners: tuple[int, ...] = ()  # the lower and the upper, each along W and H


def findings(given: MapArguments) -> list[Finding]:
    found = list(_codes_and_lengths(given))
    if any(finding.refused for finding in found):  # the other rules depend on these
        return found
    found += _refusals(given.as_read())
    return found + [Finding(field, message, refused=False) for field, message in _doubts(given.as_read())]


def _codes_and_lengths(given: MapArguments) -> Iterator[Finding]:
    codes = {"dtype": ELEMENT_TYPES, "interleave": INTERLEAVES, "swizzle": SWIZZLES, "l2": L2_PROMOTIONS}
    for field, count in {**{name: len(table) for name, table in codes.items()}, "oob_fill": 2}.items():
        if not 0 <= (code := getattr(given, field)) < count:
            yield Finding(field, f"the code {code} is not one of 0 to {count - 1}")
    if not 1 <= given.rank <= tma.MAX_RANK:
        are_swapped = given.dtype == len(given.dims)
        hint = "; the type comes before the rank, and the two look swapped" if are_swapped else ""
        yield Finding("rank", f"a map has 1 to {tma.MAX_RANK} axes, not {given.rank}{hint}")
        return
    for field in ("dims", "strides", "box", "element_strides"):
        have, read = len(getattr(given, field)), given.rank - (field == "strides")
        if have < read:
            yield Finding(field, f"the driver reads {read} entries at rank {given.rank}, and there are only {have}")
        elif have > read:
            hint = "; the innermost axis is contiguous, and has no stride" if field == "strides" else ""
            yield Finding(field, f"the driver reads only the first {read} of these {have} entries{hint}", False)


def _refusals(given: MapArguments) -> Iterator[Finding]:
    unit, size = 32 if INTERLEAVES[given.interleave] == 32 else tma.GLOBAL_ALIGNMENT, given.element.size
    if given.address % unit:
        yield Finding("address", f"{given.address:#x} is no multiple of {unit} bytes")
    if not 0 <= given.address < 2**57:
        yield Finding("address", f"{given.address:#x} does not lie below 2^57")
    for extent in (extent for extent in given.dims if not 1 <= extent <= 2**32):
        hint = "; the entries have 64 bits, and two of 32 would read like this" if extent > 2**32 else ""
        yield Finding("dims", f"an extent is 1 to 2^32, not {extent}{hint}")
    for stride in given.strides:
        if stride % unit:
            yield Finding("strides", f"a stride of {stride} bytes is no multiple of {unit}")
        if not 0 <= stride < tma.MAX_STRIDE:
            yield Finding("strides", f"a stride is at least 0 and below 2^40 bytes, not {stride}")
    out_of_range = [
        *(Finding("box", f"a side is 1 to {tma.MAX_BOX} elements, not {n}") for n in given.box if not 1 <= n <= 256),
        *(Finding("element_strides", f"each is 1 to 8, not {n}") for n in given.element_strides if not 1 <= n <= 8),
    ]
    yield from out_of_range
    if not out_of_range and given.box_bytes > LARGEST_BOX:
        yield Finding("box", f"it holds {given.box_bytes:,} bytes, and the most is {LARGEST_BOX:,}")
    row, span = given.box[0] * size, SWIZZLES[given.swizzle]
    if given.interleave and given.rank < 3:
        yield Finding("interleave", f"an interleaved map has at least 3 axes, not {given.rank}")
    if row % tma.GLOBAL_ALIGNMENT:  # also with an interleave, whatever the driver's header says
        yield Finding("box", f"its innermost side is {row} bytes, which is no multiple of {tma.GLOBAL_ALIGNMENT}")
    if not given.interleave and span and row > span:
        yield Finding("box", f"its innermost side is {row} bytes, which is wider than the swizzle of {span}")
    if given.oob_fill and "float" not in given.element.name:
        yield Finding("oob_fill", f"only a floating-point type can be filled with NaN, not {given.element.name}")


def _doubts(given: MapArguments) -> Iterator[tuple[str, str]]:
    size, span = given.element.size, SWIZZLES[given.swizzle]

    def dense(dims: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size * math.prod(dims[:axis]) for axis in range(1, len(dims)))

    def overlaps(dims: tuple[int, ...]) -> bool:
        reach = size * dims[0]
        for stride, extent in sorted(zip(given.strides, dims[1:], strict=True)):
            if extent > 1 and 0 < stride < reach:
                return True
            reach += stride * (extent - 1)
        return False

    if not given.address:
        yield "address", "it is null"
    if given.interleave:
        if INTERLEAVES[given.interleave] == 32 and span != 32:
            yield "swizzle", "an interleave of 32 bytes is documented only with a swizzle of 32"
        return
    dims, turned = given.dims, given.dims[::-1]
    if given.strides == dense(turned) != dense(dims) or (overlaps(dims) and not overlaps(turned)):
        yield "dims", f"{dims} looks like axes outermost first; innermost first, {turned} would suit the strides"
    elif overlaps(dims):
        in_elements = all(stride * size == full for stride, full in zip(given.strides, dense(dims), strict=True))
        yield (
            "strides",
            f"with {given.strides} the rows overlap" + ("; strides count bytes, not elements" if in_elements else ""),
        )
    if any(stride == 0 and extent > 1 for stride, extent in zip(given.strides, dims[1:], strict=True)):
        yield "strides", "a stride of 0 repeats the same memory"
    if any(side > extent for side, extent in zip(given.box, dims, strict=True)):
        yield "box", "it is larger than the tensor; loads fill the rest, and their barrier still gets all its bytes"
    if span and given.box[0] * size < span:
        yield "swizzle", f"each row takes {span} bytes of shared memory, of which the box fills {given.box[0] * size}"
    if given.element_strides[0] != 1:
        yield "element_strides", "TMA does not skip elements along the innermost axis"


# Where each field begins among the map's 1,024 bits, and its width. Those of an array lie side by side.
_SCALARS = {"address": (0, 64), "interleave": (75, 2), "swizzle": (77, 2), "oob_fill": (79, 1), "l2": (81, 2)}
_COUNTS = {"dims": (256, 32), "element_strides": (416, 3), "box": (440, 8)}  # each less one
_FLAGS, _RANK, _STRIDE_LOW, _STRIDE_HIGH, _BOX_BYTES, _PERIOD = 64, 68, 96, 224, 512, 576


def encode(given: MapArguments) -> bytes:
    """What the driver was seen to write. NVIDIA promises no layout, so a launch takes the driver's own bytes."""
    bits = given.element.bits << _FLAGS | given.rank - 1 << _RANK | given.box_bytes << _BOX_BYTES
    bits |= 8 * (SWIZZLES[given.swizzle] or 2) << _PERIOD
    for field, (start, _) in _SCALARS.items():
        bits |= getattr(given, field) << start
    for field, (start, width) in _COUNTS.items():
        bits |= sum(count - 1 << start + axis * width for axis, count in enumerate(getattr(given, field)))
    for axis, stride in enumerate(given.strides):
        bits |= (stride >> 4 & 0xFFFFFFFF) << _STRIDE_LOW + 32 * axis | stride >> 36 << _STRIDE_HIGH + 4 * axis
    return bits.to_bytes(MAP_BYTES, "little")


# With this bit set, Blackwell's TMA counts on 128 KiB of memory behind a map's address, and drivers set it for some
# smaller tensors that are not dense. The size is CUTLASS's and Triton's. They trust drivers after CUDA 13.1, but those
# of 13.2 have the fault too, and a sound driver leaves the bit clear. Hopper ignores it.
LARGE_TENSOR_BIT, LARGE_TENSOR_BYTES, LAST_BLACKWELL = 64 + 21, 128 << 10, 12


def mended(raw: bytes, given: MapArguments, major: int) -> bytes:
    """The map that the driver should have made of these arguments, for a GPU of this major compute capability."""
    strides = (given.element.size, *given.strides)
    span = given.element.size + sum((n - 1) * stride for n, stride in zip(given.dims, strides, strict=True))
    if major > LAST_BLACKWELL or span >= LARGE_TENSOR_BYTES:
        return raw
    return (int.from_bytes(raw, "little") & ~(1 << LARGE_TENSOR_BIT)).to_bytes(MAP_BYTES, "little")


def decode(raw: bytes) -> MapArguments:
    """An unknown type comes out as -1."""
    bits = int.from_bytes(raw, "little")

    def take(start: int, width: int) -> int:
        return bits >> start & (1 << width) - 1

    rank, kind = take(_RANK, 3) + 1, take(_FLAGS, 32) & (15 << 7 | _ROUNDS)
    dims, element_strides, box = (
        tuple(take(start + axis * width, width) + 1 for axis in range(rank)) for start, width in _COUNTS.values()
    )
    return MapArguments(
        dtype=next((code for code, element in enumerate(ELEMENT_TYPES) if element.bits == kind), -1),
        rank=rank,
        dims=dims,
        strides=tuple(
            take(_STRIDE_LOW + 32 * n, 32) << 4 | take(_STRIDE_HIGH + 4 * n, 4) << 36 for n in range(rank - 1)
        ),
        box=box,
        element_strides=element_strides,
        **{field: take(*place) for field, place in _SCALARS.items()},
    )
