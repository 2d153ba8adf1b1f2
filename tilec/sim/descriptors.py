"""The shared-memory and instruction descriptors of tcgen05: their fields, and the values that PTX defines."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilec.sim.faults import ProtocolError, UnsupportedError
from tilec.sim.patterns import CHUNK

# Each field's first bit and width. All other bits must be 0.
SHARED_FIELDS = {
    "start": (0, 14), "leading": (16, 14), "stride": (32, 14), "version": (46, 3), "base_offset": (49, 3),
    "absolute": (52, 1), "swizzle": (61, 3),
}  # fmt: skip
MMA_FIELDS = {
    "sparse": (2, 1), "a": (7, 3), "b": (10, 3), "negate_a": (13, 1), "negate_b": (14, 1), "a_mn_major": (15, 1),
    "b_mn_major": (16, 1), "n": (17, 6), "m": (24, 5),
}  # fmt: skip
UNSCALED_FIELDS = {"selector": (0, 2), "saturate": (3, 1), "d": (4, 2), "shift": (30, 2)}
SCALED_FIELDS = {"b_scale_byte": (4, 2), "scale": (23, 1), "a_scale_byte": (29, 2), "deeper": (31, 1)}


class Swizzle(NamedTuple):
    span: int
    atom: int = CHUNK

    def __str__(self) -> str:
        atoms = f" of {self.atom}-byte atoms" if self.atom != CHUNK else ""
        return "no swizzle" if self.span == CHUNK else f"{self.span}-byte swizzle{atoms}"


SWIZZLES = {0: Swizzle(16), 1: Swizzle(128, 32), 2: Swizzle(128), 4: Swizzle(64), 6: Swizzle(32)}


class Kind(NamedTuple):
    """A `.kind`: its types by their codes and, if it is block-scaled, how many scales of each type a row may have."""

    k: int
    inputs: dict[int, str]
    sums: dict[int, str]
    scales: dict[str, tuple[int, ...]] | None = None


_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
KINDS = {
    "f16": Kind(16, {0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}),
    "tf32": Kind(8, {2: "tf32"}, {1: "f32"}),
    "f8f6f4": Kind(32, _NARROW, {0: "f16", 1: "f32"}),
    "i8": Kind(32, {0: "u8", 1: "s8"}, {2: "s32"}),
    "mxf8f6f4": Kind(32, _NARROW, {0: "f32"}, {"ue8m0": (1,)}),
    "mxf4": Kind(64, {1: "e2m1"}, {0: "f32"}, {"ue8m0": (2,)}),
    "mxf4nvf4": Kind(64, {1: "e2m1"}, {0: "f32"}, {"ue8m0": (2, 4), "ue4m3": (4,)}),
}
SCALE_TYPES = {0: "ue4m3", 1: "ue8m0"}
ROW_BYTES = 32  # of A and of B, along K
_UNTRANSPOSABLE = ("e2m1", "e2m3", "e3m2")


def _read_fields(bits: int, fields: dict[str, tuple[int, int]], what: str) -> dict[str, int]:
    if reserved := bits & ~sum((1 << width) - 1 << first for first, width in fields.values()):
        raise _undefined(what, bits, f"bit {reserved.bit_length() - 1} is reserved")
    return {name: bits >> first & (1 << width) - 1 for name, (first, width) in fields.items()}


def _undefined(what: str, bits: int, why: str) -> ProtocolError:
    return ProtocolError(f"the hardware does not define the {what} descriptor {bits:#x}: {why}")


class SharedDescriptor(NamedTuple):
    start: int
    leading: int
    stride: int
    base_offset: int
    swizzle: Swizzle


def decode_shared(bits: int, element_bytes: int, mn_major: bool) -> SharedDescriptor:
    fields = _read_fields(bits, SHARED_FIELDS, "shared-memory")
    swizzle = SWIZZLES.get(fields["swizzle"])
    if fields["version"] != 1:
        raise _undefined("shared-memory", bits, "bits 46-48 must hold 1")
    if swizzle is None:
        raise _undefined("shared-memory", bits, f"no swizzle has the code {fields['swizzle']}")
    if (swizzle.atom != CHUNK) != (mn_major and element_bytes == 4):
        raise _undefined("shared-memory", bits, "MN-major tf32, and nothing else, takes the swizzle of 32-byte atoms")
    if fields["absolute"]:
        raise UnsupportedError("the simulator does not model descriptors with an absolute leading address (bit 52)")
    start, leading, stride = (CHUNK * fields[name] for name in ("start", "leading", "stride"))
    return SharedDescriptor(start, leading, stride, fields["base_offset"], swizzle)


class Variant(NamedTuple):
    """What the spelling of a tcgen05.mma says."""

    kind: str
    blocks: int = 1
    a_in_tmem: bool = False
    weight_stationary: bool = False
    scales: int = 0  # for each row


@dataclass(frozen=True, slots=True)
class Mma:
    """What its instruction descriptor adds. `m` and `n` are those of all its blocks together."""

    a: str
    b: str
    d: str
    m: int
    n: int
    a_mn_major: bool
    b_mn_major: bool
    negate_a: bool
    negate_b: bool
    saturate: bool
    scale: str | None
    a_scale_byte: int
    b_scale_byte: int


def decode_mma(bits: int, variant: Variant) -> Mma:
    kind = KINDS[variant.kind]
    fields = _read_fields(bits, MMA_FIELDS | (SCALED_FIELDS if kind.scales else UNSCALED_FIELDS), "instruction")
    if fields.get("deeper") and kind.k == 64:
        raise UnsupportedError("the simulator does not model tcgen05.mma with K = 96")
    mma = Mma(
        a=kind.inputs.get(fields["a"], ""),
        b=kind.inputs.get(fields["b"], ""),
        d=kind.sums.get(fields.get("d", 0), ""),
        m=16 * fields["m"],
        n=8 * fields["n"],
        a_mn_major=bool(fields["a_mn_major"]),
        b_mn_major=bool(fields["b_mn_major"]),
        negate_a=bool(fields["negate_a"]),
        negate_b=bool(fields["negate_b"]),
        saturate=bool(fields.get("saturate")),
        scale=SCALE_TYPES[fields["scale"]] if kind.scales else None,
        a_scale_byte=fields.get("a_scale_byte", 0),
        b_scale_byte=fields.get("b_scale_byte", 0),
    )
    for holds, rule in _rules(mma, variant, fields):
        if not holds:
            raise _undefined("instruction", bits, rule)
    return mma


def _rules(mma: Mma, variant: Variant, fields: dict[str, int]) -> Iterator[tuple[bool, str]]:
    kind, name = KINDS[variant.kind], f"kind::{variant.kind}"
    yield not fields["sparse"], "only tcgen05.mma.sp is sparse"
    yield not fields.get("deeper"), f"{name} has no K = 96"
    yield variant.weight_stationary or not fields.get("shift"), "only tcgen05.mma.ws has a shift in bits 30-31"
    for operand in "abd":
        yield bool(getattr(mma, operand)), f"{name} has no type of code {fields.get(operand)} for {operand.upper()}"
    if variant.kind == "f16":
        yield mma.a == mma.b, "f16 and bf16 cannot be mixed"
        yield mma.a == "f16" or mma.d == "f32", "bf16 needs an f32 accumulator"
    yield variant.kind == "i8" or not mma.saturate, "only kind::i8 saturates"
    yield variant.kind != "i8" or not (mma.negate_a or mma.negate_b), "kind::i8 cannot negate"
    yield not (mma.a_mn_major and variant.a_in_tmem), "an A in tensor memory cannot be MN-major"
    for element, mn_major in ((mma.a, mma.a_mn_major), (mma.b, mma.b_mn_major)):
        yield not mn_major or element not in _UNTRANSPOSABLE, f"{element} cannot be MN-major"
    heights, widths = _shapes(mma, variant)
    yield mma.m in heights, f"M is {mma.m}, and this instruction takes {' or '.join(map(str, heights))}"
    yield mma.n in widths, f"N is {mma.n}, and this instruction takes {', '.join(map(str, widths[:5]))} ... 256"
    if kind.scales:
        counts = kind.scales.get(str(mma.scale), ())
        yield variant.scales in counts, f"{name} takes no {mma.scale} scales, {variant.scales} to a row"
        for byte in (mma.a_scale_byte, mma.b_scale_byte):
            yield byte % variant.scales == 0, f"{variant.scales} scales cannot begin at byte {byte} of a column"


def _shapes(mma: Mma, variant: Variant) -> tuple[tuple[int, ...], list[int]]:
    kind, blocks = KINDS[variant.kind], variant.blocks
    if variant.weight_stationary:
        return (32, 64, 128), [64, 128, 256]
    heights = (128,) if kind.scales and blocks == 1 else (64 * blocks, 128 * blocks)
    transposes_bytes = mma.b_mn_major and kind.k == ROW_BYTES
    step = blocks * (16 if transposes_bytes or variant.kind == "i8" else 8)
    narrow = [8, 24] if variant.kind == "i8" and blocks == 1 and not transposes_bytes else []
    return heights, sorted([*narrow, *range(step, 257, step)])
