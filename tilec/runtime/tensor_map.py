"""`TensorMap`: a TMA descriptor that can be built, checked and read."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tilec.dtypes import lookup
from tilec.errors import ArgumentError
from tilec.hardware import tensor_maps, tma
from tilec.hardware.tensor_maps import (
    ELEMENT_TYPES,
    INTERLEAVES,
    L2_PROMOTIONS,
    MAP_BYTES,
    SWIZZLES,
    Finding,
    MapArguments,
)
from tilec.runtime import driver
from tilec.runtime.arrays import describe, device_of, is_tensor

_FIELDS = (
    "dtype", "address", "shape", "strides", "box", "element_strides", "interleave", "swizzle", "l2_promotion",
    "nan_fill",
)  # fmt: skip
_BUILDERS_NAMES = {"dims": "shape", "oob_fill": "nan_fill", "l2": "l2_promotion"}
_ROW = 16  # bytes on a line of a dump


class TensorMap:
    """A tiled tensor map of `tensor`. Its axes run in the tensor's own order, and `bytes(map)` is the descriptor.

    Args:
        box: The elements that one copy moves along each axis.
        swizzle: 32, 64 or 128 bytes, or None.
        element_strides: The step along each axis; by default 1.
        l2_promotion: 64, 128 or 256 bytes, or None.
        nan_fill: Whether a load gives NaN outside the tensor, and not zero.
    """

    def __init__(
        self,
        tensor: Any,
        box: Sequence[int],
        swizzle: int | None = None,
        *,
        element_strides: Sequence[int] | None = None,
        l2_promotion: int | None = None,
        nan_fill: bool = False,
    ) -> None:
        if not is_tensor(tensor):
            raise ArgumentError(f"a tensor map describes a tensor, not {type(tensor).__name__}")
        array = describe(tensor, "tensor", device_of(tensor, "tensor"), 0)
        if (dtype := lookup(array.dtype)) is None:
            raise ArgumentError(f"no tensor map holds elements of type {array.dtype}")
        rank = len(array.shape)
        sides = _integers("box", box)
        steps = (1,) * rank if element_strides is None else _integers("element_strides", element_strides)
        for field, values in (("box", sides), ("element_strides", steps)):
            if len(values) != rank:
                raise ArgumentError(f"{field}: {values} needs an entry for each axis of the shape {array.shape}")
        if rank and array.strides[-1] != 1 and array.shape[-1] > 1:
            message = f"strides: the last axis must be contiguous, but they are {array.strides} elements"
            raise ArgumentError(message, None, "Describe the tensor with its axes in the order of memory.")
        # A copy only moves bits, so an unsigned type stands in for one that the driver lacks.
        code = next((n for n, known in enumerate(ELEMENT_TYPES) if known.name == dtype), tma.DTYPE_CODES[dtype.bytes])
        strides = tuple(stride * dtype.bytes for stride in array.strides[-2::-1])
        modes = 0, _code("swizzle", swizzle, SWIZZLES), _code("l2_promotion", l2_promotion, L2_PROMOTIONS)
        axes = array.shape[::-1], strides, sides[::-1], steps[::-1]
        arguments = MapArguments(code, rank, array.address, *axes, *modes, int(bool(nan_fill)))
        _require_accepted(arguments, _BUILDERS_NAMES, f"The tensor has shape {array.shape}, and the box is {sides}.")
        self._hold(_encoded(arguments))
        self._owner = array.owner

    def _hold(self, raw: bytes) -> TensorMap:
        self._raw, self._arguments = raw, tensor_maps.decode(raw)
        self.name: str | None = None
        """In `kernel.tensor_maps`, the tensor that it describes."""
        return self

    @classmethod
    def from_bytes(cls, data: Any) -> TensorMap:
        """Decodes 128 bytes that were made elsewhere."""
        try:
            raw = bytes(memoryview(data))
        except TypeError:
            raise ArgumentError(f"a tensor map is read from bytes, not from {type(data).__name__}") from None
        if len(raw) != MAP_BYTES:
            raise ArgumentError(f"a tensor map has {MAP_BYTES} bytes, not {len(raw)}")
        decoded = cls.__new__(cls)._hold(raw)
        if decoded._arguments.dtype < 0 or decoded.rank > tma.MAX_RANK or decoded._arguments.interleave == 3:
            message = (
                f"these bytes are no tiled tensor map: {raw[8:12].hex(' ')} at byte 8 names no known type and rank"
            )
            raise ArgumentError(message)
        return decoded

    @classmethod
    def from_arguments(cls, *args: Any, **kwargs: Any) -> TensorMap:
        """Encodes the arguments that `check` takes."""
        arguments = _raw_arguments(*args, **kwargs)
        _require_accepted(arguments, {})
        return cls.__new__(cls)._hold(_encoded(arguments.as_read()))

    @staticmethod
    def check(
        dtype: int,
        rank: int,
        address: int,
        dims: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        element_strides: Sequence[int] | None = None,
        interleave: int = 0,
        swizzle: int = 0,
        l2: int = 0,
        oob_fill: int = 0,
    ) -> list[Finding]:
        """What is wrong with a call of cuTensorMapEncodeTiled. These are its own arguments, innermost axis first."""
        modes = interleave, swizzle, l2, oob_fill
        return tensor_maps.findings(_raw_arguments(dtype, rank, address, dims, strides, box, element_strides, *modes))

    @property
    def arguments(self) -> dict[str, Any]:
        """The driver's arguments, by the names of `check`."""
        return dataclasses.asdict(self._arguments)

    @property
    def dtype(self) -> str:
        """The element type."""
        return self._arguments.element.name

    @property
    def rank(self) -> int:
        """The number of axes."""
        return self._arguments.rank

    @property
    def address(self) -> int:
        """The tensor's address."""
        return self._arguments.address

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents, outermost axis first."""
        return self._arguments.dims[::-1]

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, for every axis."""
        return *self._arguments.strides[::-1], self._arguments.element.size

    @property
    def box(self) -> tuple[int, ...]:
        """The elements that one copy moves along each axis."""
        return self._arguments.box[::-1]

    @property
    def element_strides(self) -> tuple[int, ...]:
        """The step along each axis."""
        return self._arguments.element_strides[::-1]

    @property
    def interleave(self) -> int | None:
        """In bytes, or None."""
        return INTERLEAVES[self._arguments.interleave]

    @property
    def swizzle(self) -> int | None:
        """In bytes, or None."""
        return SWIZZLES[self._arguments.swizzle]

    @property
    def l2_promotion(self) -> int | None:
        """In bytes, or None."""
        return L2_PROMOTIONS[self._arguments.l2]

    @property
    def nan_fill(self) -> bool:
        """Whether an out-of-bounds load gives NaN, and not zero."""
        return bool(self._arguments.oob_fill)

    def __bytes__(self) -> bytes:
        return self._raw

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorMap) and self._raw == other._raw

    def __hash__(self) -> int:
        return hash(self._raw)

    def __repr__(self) -> str:
        return f"<tensor map of {self.name or 'a tensor'}: {self.dtype}{list(self.shape)}, box {list(self.box)}>"

    def hexdump(self) -> str:
        """The 128 bytes, sixteen to a line after their offset."""
        return _Text("\n".join(f"{at:02x}  {self._raw[at : at + _ROW].hex(' ')}" for at in range(0, MAP_BYTES, _ROW)))

    def describe(self) -> str:
        """The fields, outermost axis first, and then what `check` finds in them."""
        values = {field: str(getattr(self, field)) for field in _FIELDS} | {"address": f"{self.address:#x}"}
        for field in ("strides", "interleave", "swizzle", "l2_promotion"):
            if getattr(self, field):
                values[field] += " bytes"
        lines = [f"{field:<17}{value}" for field, value in values.items()]
        return _Text("\n".join([*lines, *map(str, tensor_maps.findings(self._arguments))]))

    def diff(self, other: TensorMap) -> dict[str, tuple[Any, Any]]:
        """Each field that differs, with this map's value and the other's. If none does, the bytes that do."""
        other = other if isinstance(other, TensorMap) else self.from_bytes(other)
        pairs = {field: (getattr(self, field), getattr(other, field)) for field in _FIELDS}
        if self._arguments == other._arguments:
            pairs = {f"byte {at}": pair for at, pair in enumerate(zip(self._raw, other._raw, strict=True))}
        return {field: (mine, theirs) for field, (mine, theirs) in pairs.items() if mine != theirs}


class _Text(str):
    """Shows its lines at a prompt, without `print`."""

    __repr__ = str.__str__


def _integers(field: str, values: Iterable[Any]) -> tuple[int, ...]:
    try:
        return tuple(map(_integer, values))
    except TypeError:
        raise ArgumentError(f"{field}: a sequence of integers is needed, not {values!r}") from None


def _integer(value: Any) -> int:
    """cuda-python's enums and integer types convert with `int`, and those of ctypes have a `value`."""
    if type(value).__module__.startswith("cuda."):
        return int(value)
    return operator.index(getattr(value, "value", value))


def _raw_arguments(
    dtype: int,
    rank: int,
    address: int,
    dims: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int] | None = None,
    interleave: int = 0,
    swizzle: int = 0,
    l2: int = 0,
    oob_fill: int = 0,
) -> MapArguments:
    dtype, rank, address = _integers("dtype, rank and address", (dtype, rank, address))
    modes = _integers("interleave, swizzle, l2 and oob_fill", (interleave, swizzle, l2, oob_fill))
    steps = (1,) * min(rank, tma.MAX_RANK) if element_strides is None else _integers("element_strides", element_strides)
    arrays = _integers("dims", dims), _integers("strides", strides), _integers("box", box), steps
    return MapArguments(dtype, rank, address, *arrays, *modes)


def _code(field: str, nbytes: int | None, choices: tuple[int | None, ...]) -> int:
    if (nbytes or None) not in choices:
        raise ArgumentError(f"{field}: it is None or one of {choices[1:]} bytes, not {nbytes!r}")
    return choices.index(nbytes or None)


def _require_accepted(arguments: MapArguments, names: dict[str, str], *notes: str) -> None:
    broken = [f"{names.get(f.field, f.field)}: {f.message}" for f in tensor_maps.findings(arguments) if f.refused]
    if broken:
        raise ArgumentError(f"the driver would refuse this tensor map; {broken[0]}", None, *broken[1:], *notes)


def _encoded(arguments: MapArguments) -> bytes:
    if driver.is_available():
        return driver.encode_tensor_map(driver.current_device(), arguments)
    return tensor_maps.encode(arguments)
