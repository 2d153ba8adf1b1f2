"""Element types."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from tilec.errors import ProgramError

Kind = Literal["bool", "int", "uint", "float"]


class DType(str):
    """An element type. It equals its name, and calling it converts a value."""

    kind: Kind
    bits: int
    mantissa: int  # stored fraction bits of a float type
    lanes = 1
    # The frontend supplies this, since a converted value is one of its objects.
    converter: ClassVar[Callable[[Any, DType], Any]]

    def __new__(cls, name: str, kind: Kind, bits: int, mantissa: int = 0) -> DType:
        self = super().__new__(cls, name)
        self.kind, self.bits, self.mantissa = kind, bits, mantissa
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return lookup, (str(self),)

    def __call__(self, value: Any = None) -> Any:
        if value is None:
            raise ProgramError(
                f"T.{self}() needs a value to convert", None, f'For a variable, use T.alloc_var("{self}").'
            )
        return DType.converter(value, self)

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def itemsize(self) -> int:
        return self.bytes

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def storage(self) -> DType:
        """The type that holds this one in memory."""
        return float32 if self is tfloat32 else self

    @cached_property
    def highest(self) -> int | float:
        """The largest finite value."""
        if self.is_float:
            # e4m3 has no infinity: it spends its top exponent on numbers, and one code on NaN.
            return 448.0 if self is float8_e4m3fn else math.ldexp(2 - 2.0**-self.mantissa, self._bias)
        return 1 if self.kind == "bool" else (1 << self.bits - (self.kind == "int")) - 1

    @cached_property
    def lowest(self) -> int | float:
        return -self.highest if self.is_float else -self.highest - 1 if self.kind == "int" else 0

    @property
    def _bias(self) -> int:
        return (1 << self.bits - self.mantissa - 2) - 1

    def nearest(self, value: int | float) -> int | float:
        """`value` as this type holds it: integers truncate and wrap, floats round to even, and fp8 saturates.

        >>> bfloat16.nearest(257), int8.nearest(200), float8_e4m3fn.nearest(1e9), float16.nearest(1e9)
        (256.0, -56, 448.0, inf)
        """
        if self.kind == "bool":
            return bool(value)
        if self.is_integer:
            if isinstance(value, float):
                value = 0 if math.isnan(value) else min(max(value, self.lowest), self.highest)
            return (int(value) - int(self.lowest)) % (1 << self.bits) + int(self.lowest)
        if value == 0 or math.isnan(value):
            return float(value)
        beyond = math.copysign(self.highest if self.bits == 8 else math.inf, value)
        if math.isinf(value):
            return beyond
        unit = max(math.frexp(value)[1] - 1, 1 - self._bias) - self.mantissa
        rounded = math.ldexp(_round_scaled(value, unit), unit)
        return math.copysign(rounded, value) if abs(rounded) <= self.highest else beyond

    def to_bits(self, value: float) -> int:
        """The bits of a value that this float type holds exactly."""
        if math.isnan(value):
            return (1 << self.bits - 1) - 1
        sign = int(math.copysign(1, value) < 0) << self.bits - 1
        if math.isinf(value):
            return sign | 2 * self._bias + 1 << self.mantissa
        exponent = max(math.frexp(value)[1] - 1, 1 - self._bias) if value else 1 - self._bias
        fraction = int(math.ldexp(abs(value), self.mantissa - exponent))
        return sign | (exponent + self._bias - 1 << self.mantissa) + fraction

    def as_numpy(self) -> np.dtype[Any]:
        if self is bfloat16 or (self.is_float and self.bits == 8):
            importlib.import_module("ml_dtypes")  # registers these names; slow to import, so only now
        return np.dtype(str(self.storage))

    def as_torch(self) -> Any:
        return getattr(importlib.import_module("torch"), self.storage)


class Coded(DType):
    """A type that only memory holds: each element is a code, and is read as a number of the type `read_as`."""

    read_as: DType
    _highest: int | float

    def __new__(cls, name: str, kind: Kind, bits: int, read_as: DType, highest: float, lanes: int = 1) -> Coded:
        self = str.__new__(cls, name)
        self.kind, self.bits, self.read_as, self._highest, self.lanes = kind, bits, read_as, highest, lanes
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return lookup_coded, (str(self),)

    @property
    def bytes(self) -> int:
        return 1

    @cached_property
    def highest(self) -> int | float:
        return self._highest

    @cached_property
    def lowest(self) -> int | float:
        return 2.0**-127 if self is float8_e8m0fnu else super().lowest

    @property
    def spellings(self) -> tuple[str, ...]:
        """The types of the arrays that may hold it. Torch's outputs have the first, and all others are uint8."""
        own = "float4_e2m1fn_x2" if self.startswith("float4") else str(self) if self.bits == 8 else str(self.read_as)
        return tuple(dict.fromkeys((own, "uint8", "int8")))

    def as_numpy(self) -> np.dtype[Any]:
        return np.dtype("uint8")

    def as_torch(self) -> Any:
        return getattr(importlib.import_module("torch"), self.spellings[0])


def _round_scaled(value: int | float, unit: int) -> int:
    """value / 2**unit to the nearest even integer, exact for integers beyond 2**53 too."""
    if isinstance(value, float) or unit <= 0:
        return round(math.ldexp(value, -unit))
    quotient, rest = divmod(value, 1 << unit)
    return quotient + (2 * rest + quotient % 2 > 1 << unit)


bool_ = DType("bool", "bool", 8)
int8, int16, int32, int64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
float8_e4m3fn = DType("float8_e4m3fn", "float", 8, 3)
float8_e5m2 = DType("float8_e5m2", "float", 8, 2)
float16 = DType("float16", "float", 16, 10)
bfloat16 = DType("bfloat16", "float", 16, 7)
float32 = DType("float32", "float", 32, 23)
tfloat32 = DType("tfloat32", "float", 32, 23)
float64 = DType("float64", "float", 64, 52)

BY_NAME: dict[str, DType] = {str(value): value for value in list(globals().values()) if isinstance(value, DType)}
BY_NAME.update(
    float=float32, half=float16, double=float64, float8_e4m3=float8_e4m3fn,
    int=int32, uint=uint32, long=int64, short=int16,
)  # fmt: skip


float4_e2m1fn = Coded("float4_e2m1fn", "float", 4, float32, 6.0)
float4_e2m1fnx2 = Coded("float4_e2m1fnx2", "float", 4, uint8, 6.0, lanes=2)
float8_e8m0fnu = Coded("float8_e8m0fnu", "float", 8, float32, 2.0**127)
int4, uint4 = Coded("int4", "int", 4, int8, 7), Coded("uint4", "uint", 4, uint8, 15)
CODED = {str(value): value for value in list(globals().values()) if isinstance(value, Coded)}
CODED.update(float4_e2m1fn_x2=float4_e2m1fnx2)


def lookup_coded(spec: object) -> Coded | None:
    return CODED.get(str(spec).removeprefix("torch."))


def lookup(spec: object) -> DType | None:
    """The type meant by a name, a torch or numpy dtype, or Python's int, float or bool."""
    if isinstance(spec, type):
        spec = spec.__name__
    return BY_NAME.get(str(spec).removeprefix("torch."))


def unsigned(bits: int) -> DType:
    return BY_NAME[f"uint{bits}"]
