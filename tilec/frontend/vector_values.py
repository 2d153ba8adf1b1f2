"""Short vectors, such as `bfloat16x2`. They exist only while tracing: the IR sees their lanes, one by one."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.frontend.buffers import Slice, Tile
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import error
from tilec.frontend.scalar import Scalar, convert, is_scalar, static_int, to_expr, unify, wrap
from tilec.ir.expr import Expr, cast, op, reinterpret

_NAME = re.compile(r"(\w+)x(2|4|8|16|32)")


class VectorType(str):
    """It equals its name. Calling it makes a vector of so many values, or of one for every lane."""

    element: DType
    lanes: int

    def __new__(cls, element: DType, lanes: int) -> VectorType:
        self = super().__new__(cls, f"{element}x{lanes}")
        self.element, self.lanes = element, lanes
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return vector_type, (str(self),)

    @property
    def bits(self) -> int:
        """Of one lane."""
        return self.element.bits

    def __call__(self, *values: Any) -> Vector:
        lanes = values if len(values) != 1 else lanes_of(values[0], self.lanes)
        if len(lanes) != self.lanes:
            raise error(f"T.{self} takes {self.lanes} values, not {len(lanes)}")
        return Vector(convert(value, self.element) for value in lanes)


def vector_type(spec: Any) -> VectorType | None:
    found = _NAME.fullmatch(spec) if isinstance(spec, str) else None
    element = dtypes.lookup(found[1]) if found else None
    return VectorType(element, int(found[2])) if found and element else None


def _operator(function: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[[Vector, Any], Vector]:
    return lambda self, other: lanewise(function, other, self) if swapped else lanewise(function, self, other)


class Vector:
    def __init__(self, values: Iterable[Any]) -> None:
        lanes = unify(*values)
        self.lanes = tuple(
            Scalar(current().let(lane, "lane") if lane.args or lane.reads_memory else lane) for lane in lanes
        )
        self.dtype = VectorType(lanes[0].dtype, len(lanes))

    def __repr__(self) -> str:
        return f"a vector of {self.dtype}"

    def __iter__(self) -> Iterator[Scalar]:
        return iter(self.lanes)

    def __getitem__(self, lane: Any) -> Scalar:
        if (number := static_int(lane, "a lane")) not in range(len(self.lanes)):
            raise error(f"{self!r} has no lane {number}")
        return self.lanes[number]

    def __bool__(self, *_: Any) -> bool:
        raise error(f"{self!r} is used here as if it were one value", "Take a lane with T.extract_lane.")

    __eq__ = __ne__ = __bool__

    def astype(self, dtype: Any) -> Vector:
        if (target := vector_type(dtype)) is None:
            raise error(f"{self!r} can be converted only to a vector, not to {dtype}", "T.reinterpret keeps the bits.")
        return target(self)

    def in_registers(self) -> Slice:
        """As a local array, from which a copy makes wide stores."""
        array = Tile(current().allocate("lanes", (len(self.lanes),), self.dtype.element, "local"))
        for number, value in enumerate(self.lanes):
            array[number] = value
        return array.whole()

    def __neg__(self) -> Vector:
        return lanewise(operator.neg, self)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __and__, __or__, __xor__ = _operator(operator.and_), _operator(operator.or_), _operator(operator.xor)
    __lshift__, __rshift__ = _operator(operator.lshift), _operator(operator.rshift)


def as_vector(value: Any) -> Vector:
    """A slice of one dimension is read by wide loads."""
    if isinstance(value, Vector):
        return value
    if not isinstance(value, Slice) or len(value.axes) != 1:
        raise error(f"a vector or a slice of one dimension is needed here, not `{value!r}`")
    length = static_int(value.extents[value.axes[0]], "the length of a vector", least=2)
    array = Tile(current().allocate("lanes", (length,), value.dtype, "local"))
    Tile.move_vector(array.whole(), value)
    return Vector(array[number] for number in range(length))


def lanes_of(value: Any, count: int) -> tuple[Any, ...]:
    """A scalar stands for every lane."""
    lanes = (value,) * count if is_scalar(value) else as_vector(value).lanes
    if len(lanes) != count:
        raise error(f"{count} lanes are needed here, but `{value!r}` has {len(lanes)}")
    return lanes


def lanewise(function: Callable[..., Any], *values: Any) -> Vector:
    operands = [value if is_scalar(value) else as_vector(value) for value in values]
    counts = [len(value.lanes) for value in operands if isinstance(value, Vector)]
    if not counts:
        raise error(f"a vector is needed here, not the one value `{values[0]!r}`")
    return Vector(map(function, *(lanes_of(value, counts[0]) for value in operands)))


def reinterpreted(value: Any, target: DType | VectorType) -> Any:
    """The same bits in other lanes, the first lane lowest."""
    lanes = [to_expr(lane) for lane in ([value] if is_scalar(value) else as_vector(value))]
    element = target.element if isinstance(target, VectorType) else target
    narrow, wide = dtypes.unsigned(lanes[0].dtype.bits), dtypes.unsigned(element.bits)
    if narrow.bits * len(lanes) != element.bits * target.lanes:
        raise error(f"`{value!r}` has {narrow.bits * len(lanes)} bits, and cannot be read as {target}")

    def bits_from(first: int) -> Expr:
        number, shift = divmod(first, narrow.bits)
        word = reinterpret(lanes[number], narrow)
        word = cast(op("shr", word, shift) if shift else word, wide)
        for extra in range(1, wide.bits // narrow.bits):
            more = cast(reinterpret(lanes[number + extra], narrow), wide)
            word = op("or", word, op("shl", more, extra * narrow.bits))
        return reinterpret(word, element)

    results = [bits_from(lane * element.bits) for lane in range(target.lanes)]
    return Vector(results) if isinstance(target, VectorType) else Scalar(results[0])


class VectorTile(Tile):
    """A buffer of vectors. Its lanes are one more dimension, which tile operations and views see."""

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(wrap, self.source.shape[:-1]))

    @property
    def dtype(self) -> Any:
        return VectorType(self.source.dtype, static_int(self.source.shape[-1], "a vector's lanes"))

    def _lanes(self, key: Any) -> Any:
        return super().__getitem__((*(key if isinstance(key, tuple) else (key,)), slice(None)))

    def __getitem__(self, key: Any) -> Any:
        box = self._lanes(key)
        return as_vector(box) if sum(box.is_sliced) == 1 else box

    def __setitem__(self, key: Any, value: Any) -> None:
        Tile.move_vector(self._lanes(key), value)
