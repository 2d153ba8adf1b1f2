"""The functions of short vectors, and loads and stores of a given width."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilec.dtypes import float32, uint32
from tilec.frontend import functions
from tilec.frontend.buffers import Element, Tile, as_place
from tilec.frontend.builder import current
from tilec.frontend.control import Guard
from tilec.frontend.diagnostics import error, named, operation
from tilec.frontend.memory import flat_offset, flat_view
from tilec.frontend.scalar import Scalar, is_scalar, static_int, unify
from tilec.frontend.vector_values import Vector, VectorType, as_vector, lanes_of, lanewise, reinterpreted
from tilec.ir.expr import cast, op

__all__ = [
    "Broadcast", "Ramp", "Shuffle", "__ldg", "abs2", "add2", "extract_lane", "fma2", "ldg32", "ldg64", "ldg128",
    "ldg256", "lds32", "lds64", "lds128", "max2", "min2", "mul2", "stg32", "stg64", "stg128", "stg256", "sts32",
    "sts64", "sts128", "sub2",
]  # fmt: skip


def _fused(x: Any, y: Any, z: Any) -> Scalar:
    values = unify(x, y, z)
    return Scalar(cast(op("ieee_fma", *(cast(value, float32) for value in values), mode="rn"), values[0].dtype))


add2 = named("add2", lambda x, y: lanewise(operator.add, x, y), "`x + y` in each lane of the vectors.")
sub2 = named("sub2", lambda x, y: lanewise(operator.sub, x, y), "`x - y` in each lane of the vectors.")
mul2 = named("mul2", lambda x, y: lanewise(operator.mul, x, y), "`x * y` in each lane of the vectors.")
max2 = named("max2", lambda x, y: lanewise(functions.max, x, y), "The maximum in each lane of the vectors.")
min2 = named("min2", lambda x, y: lanewise(functions.min, x, y), "The minimum in each lane of the vectors.")
abs2 = named("abs2", lambda x: lanewise(functions.abs, x), "The absolute value in each lane of the vectors.")
fma2 = named("fma2", lambda x, y, z: lanewise(_fused, x, y, z), "`x * y + z`, fused, in each lane of the vectors.")


@operation
def Broadcast(value: Any, lanes: int) -> Vector:
    """A vector with `value` in each of its lanes."""
    return Vector(lanes_of(value, static_int(lanes, "`lanes`", least=2)))


@operation
def extract_lane(vector: Any, lane: int) -> Scalar:
    """One lane of a vector."""
    return as_vector(vector)[lane]


@operation
def Shuffle(vectors: Sequence[Any], indices: Sequence[int]) -> Vector | Scalar:
    """Picks lanes from the vectors, laid end to end."""
    joined = Vector([lane for value in vectors for lane in ([value] if is_scalar(value) else as_vector(value))])
    return joined[indices[0]] if len(indices) == 1 else Vector(joined[number] for number in indices)


@operation
def Ramp(base: Any, stride: Any, lanes: int) -> slice:
    """As an index, the slice of `lanes` elements from `base`."""
    return slice(base, base + static_int(lanes, "`lanes`", least=1) * stride, stride)


@operation
def __ldg(load_or_buf: Any, index: Any = None) -> Element:
    """A plain load: the compiler uses the read-only cache wherever it may."""
    element = load_or_buf if index is None else load_or_buf[index]
    if not isinstance(element, Element) or element.place.buffer.scope != "global":
        raise error(f"T.__ldg reads one element of a global tensor, not `{element!r}`")
    return element


def _words(start: Any, bits: int, scope: str, what: str) -> Any:
    """The slice of uint32 that starts at an element. As for the instruction, its address is a multiple of its size."""
    place, count = as_place(start, f"the address of T.{what}"), bits // uint32.bits
    if place.buffer.scope != scope:
        raise error(f"T.{what} is for {scope} memory, and `{place.buffer}` is {place.buffer.scope}")
    if place.dtype.bits > bits:
        raise error(f"T.{what} moves less than one element of `{place.buffer}`, which holds {place.dtype}")
    first = Scalar(flat_offset(place) // (bits // place.dtype.bits) * count)
    return flat_view(place.buffer, uint32)[first : first + count]


def _load(name: str, scope: str, bits: int) -> Callable[..., Any]:
    def load(src: Any, pred: Any = True) -> Any:
        words = _words(src, bits, scope, name)
        array = Tile(current().allocate("words", (bits // uint32.bits,), uint32, "local"))
        array[:] = 0
        with Guard(True if pred is None else pred):
            array[:] = words
        lanes = Vector(array[number] for number in range(bits // uint32.bits))
        return lanes if bits > uint32.bits else lanes[0]

    doc = f"Loads {bits} aligned bits of {scope} memory from the element `src` on, as uint32 lanes; 0 unless `pred`."
    return named(name, load, doc)


def _store(name: str, scope: str, bits: int) -> Callable[..., None]:
    def store(dst: Any, value: Any, pred: Any = True) -> None:
        words, count = _words(dst, bits, scope, name), bits // uint32.bits
        value = reinterpreted(value, VectorType(uint32, count) if count > 1 else uint32)
        with Guard(True if pred is None else pred):
            Tile.move_vector(words, value)

    return named(name, store, f"Stores {bits} aligned bits to {scope} memory from the element `dst` on, if `pred`.")


ldg32, ldg64, ldg128, ldg256 = (_load(f"ldg{bits}", "global", bits) for bits in (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = (_store(f"stg{bits}", "global", bits) for bits in (32, 64, 128, 256))
lds32, lds64, lds128 = (_load(f"lds{bits}", "shared", bits) for bits in (32, 64, 128))
sts32, sts64, sts128 = (_store(f"sts{bits}", "shared", bits) for bits in (32, 64, 128))
