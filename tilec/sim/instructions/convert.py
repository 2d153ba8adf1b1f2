"""cvt, with the hardware's rounding, saturation and NaNs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilec.sim.decode import Op, dtype_of, lanewise, translates
from tilec.sim.formats import F32, FORMATS, POWERS_OF_TWO, TO_INTEGER, Format, round_directed, round_to_odd, two_sum
from tilec.sim.instructions.integer import integer_op
from tilec.sim.lanes import UNSIGNED, Array
from tilec.sim.machine import Step
from tilec.sim.syntax import TYPE_BITS

_TO_WHOLE = ("rni", "rzi", "rmi", "rpi")
# What to add to a float32 before cutting it, by its third byte: just under half a step, or half if that byte is odd.
_BFLOAT16_ROUNDING = 0x7FFF + np.arange(256, dtype=np.uint32) % 2


def _is_integer(kind: str) -> bool:
    return kind[0] in "usb" and kind[1:].isdigit()


@translates("cvt")
def _convert(op: Op) -> Step:
    output, kind = op.types
    if output == "ue8m0x2":
        return _to_powers_of_two(op, kind)
    if _is_integer(output):
        return _between_integers(op, output, kind) if _is_integer(kind) else _to_integer(op, output, kind)
    form = FORMATS[output.removesuffix("x2")]
    mode = op.take(*TO_INTEGER) or "rn"
    whole, flush, saturate = op.take(*_TO_WHOLE), bool(op.take("ftz")), op.take("sat")
    rectify, finite = op.take("relu"), bool(op.take("satfinite"))
    decode = _from_integer(kind, form, mode) if _is_integer(kind) else _from_float(kind, flush)
    if (output, kind, mode) == ("bf16x2", "f32", "rn") and not (rectify or finite):
        return lanewise(op, _pack_bfloat16, ["f32"] * 2, output)

    def function(*operands: Array) -> Array:
        x = decode(operands[0])
        if len(operands) == 2:  # the first goes to the upper half
            x = np.stack(np.broadcast_arrays(decode(operands[1]), x), axis=1)
        if whole:
            x = TO_INTEGER[whole[:2]](x)
        if saturate:
            x = np.where(x > 0, np.minimum(x, 1), 0.0)
        if rectify:
            x = np.where(x <= 0, 0.0, x)
        if flush and form is F32:
            x = form.flush(form.round(x, mode))
        codes = form.encode(x, mode, finite)
        return codes[:, 0] | codes[:, 1] << 4 if form.bits == 4 else codes.ravel()

    return lanewise(op, function, [kind] * (len(op.operands) - 1), output)


def _to_powers_of_two(op: Op, kind: str) -> Step:
    """A pair of block scales, from the magnitudes."""
    rounds_up, last, decode = (
        op.take("rz", "rp") == "rp",
        254 if op.take("satfinite") else 255,
        _from_float(kind, False),
    )

    def function(*operands: Array) -> Array:
        x = np.abs(np.stack(np.broadcast_arrays(*map(decode, operands[::-1])), axis=1)).ravel()
        powers = np.append(POWERS_OF_TWO[:-1], np.inf)
        codes = np.searchsorted(powers, x) if rounds_up else np.searchsorted(powers, x, "right") - 1
        return np.where(x == x, codes.clip(0, last), 255).astype(np.uint8)

    return lanewise(op, function, [kind] * (len(op.operands) - 1), "ue8m0x2")


def _pack_bfloat16(high: Array, low: Array) -> Array:
    """The commonest conversion, done on the bits."""
    both = np.empty(2 * max(len(high), len(low)), np.float32)
    both[::2], both[1::2] = low, high
    bits = both.view(np.uint32)
    codes: Array = (bits + _BFLOAT16_ROUNDING.take(both.view(np.uint8)[2::4])).view(np.uint16)[1::2].copy()
    codes[np.isnan(both)] = 0x7FFF
    return codes


def _from_float(kind: str, flush: bool) -> Callable[[Array], Array]:
    if kind == "ue8m0x2":
        return lambda bits: POWERS_OF_TWO.take(bits.view(np.uint8)).reshape(-1, 2)
    form = FORMATS[kind.removesuffix("x2")]

    def decode(bits: Array) -> Array:
        if form.bits == 6:
            return form.decode(form.from_byte(bits.view(np.uint8))).reshape(-1, 2)
        if form.bits == 4:
            return form.decode(np.stack([bits & 15, bits >> 4], axis=1))
        values = form.decode(bits.view(UNSIGNED[form.bits]))
        if flush and form is F32:
            values = form.flush(values)
        return values.reshape(-1, 2) if kind.endswith("x2") else values

    return decode


def _from_integer(kind: str, form: Format, mode: str) -> Callable[[Array], Array]:
    def decode(a: Array) -> Array:
        if TYPE_BITS[kind] < 64:
            return a.astype(np.float64)
        nearest, error = two_sum((a >> 32) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64))
        return round_directed(nearest, error, mode) if form.bits == 64 else round_to_odd(nearest, error)

    return decode


def _to_integer(op: Op, output: str, kind: str) -> Step:
    op.ignore("sat")
    rounding, decode, dtype = (
        TO_INTEGER[op.take(*_TO_WHOLE)[:2]],
        _from_float(kind, bool(op.take("ftz"))),
        dtype_of(output),
    )
    limits = np.iinfo(dtype)
    # NaN gives 0, but only the top bit if either type has 64 bits.
    for_nan = np.array(("64" in kind + output) << limits.bits - 1, UNSIGNED[limits.bits]).view(dtype)

    def function(bits: Array) -> Array:
        x = rounding(decode(bits))
        result: Array = np.maximum(x, limits.min).astype(dtype)
        result[x >= limits.max] = limits.max
        result[x != x] = for_nan
        return result

    return lanewise(op, function, [kind], output)


def _between_integers(op: Op, output: str, kind: str) -> Step:
    dtype = dtype_of(output)
    if op.take("sat"):
        limits = np.iinfo(dtype)
        return integer_op(op, lambda a: min(max(a, limits.min), limits.max), None, [kind], output)
    return integer_op(op, lambda a: a, lambda a: a.astype(dtype), [kind], output)


@translates("cvt.pack")
def _pack_saturated(op: Op) -> Step:
    op.ignore("sat")
    limits = np.iinfo(dtype_of(op.types[0]))

    def clamp(value: int) -> int:
        return min(max(value, limits.min), limits.max) % (1 << limits.bits)

    def scalar(a: int, b: int, c: int = 0) -> int:
        return (c << limits.bits | clamp(a)) << limits.bits | clamp(b)

    return integer_op(op, scalar, None, ["s32", "s32", "b32"][: len(op.operands) - 1], "b32")
