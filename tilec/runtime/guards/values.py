"""Python values as keys, which tell apart all that a program could."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import math
import struct
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tilec.dtypes import DType
from tilec.frontend.scalar import Scalar
from tilec.runtime.arrays import is_tensor, is_torch
from tilec.runtime.guards.objects import is_library_class

PLAIN = frozenset({int, str, DType, type(None)})
"""The types whose values are their own keys."""
ATOMS = PLAIN | {bool, float, complex, bytes, range}
"""The types whose values never change, and hold no others."""

_LARGEST_TABLE = 4096  # elements; a larger one is keyed by its identity, and guarded
_LARGEST_COPY = 1 << 18  # bytes
_float_bytes = struct.Struct("d").pack


class Identity:
    """Keys a cache by which object this is, and keeps it alive so that no other gets its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def frozen(value: Any) -> Hashable:
    """A key that tells apart what Python finds equal, such as 1, 1.0 and True, or 0.0 and -0.0."""
    try:
        return _frozen(value)
    except RecursionError:  # it holds itself
        return Identity(value)


def _frozen(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind in PLAIN:
        return value  # type: ignore[no-any-return]
    if kind is bool:
        return kind, value
    if kind is float:
        return kind, _float_bytes(value)
    if kind is tuple or kind is list:
        return kind, *map(_frozen, value)
    if kind is dict:
        return kind, *map(_frozen, value), *map(_frozen, value.values())
    if isinstance(value, Scalar):
        return value.expr
    if is_tensor(value):  # a table of sizes, say, which may be changed in place
        is_small = hasattr(value, "tolist") and math.prod(value.shape) <= _LARGEST_TABLE
        return (kind, outline_of(value), contents_of(value)) if is_small else Identity(value)
    if isinstance(value, enum.Enum):
        return kind, value
    is_dataclass = dataclasses.is_dataclass(kind)
    if kind.__eq__ is object.__eq__ and kind.__hash__ is not None and not is_dataclass:
        return value  # type: ignore[no-any-return]
    own = None if is_library_class(kind) else _frozen(object.__getstate__(value))
    if is_dataclass:
        return kind, own or tuple(_frozen(getattr(value, part.name, None)) for part in dataclasses.fields(value))
    if isinstance(value, float | complex | np.inexact):
        return kind, own, np.asarray(value).tobytes()
    if isinstance(value, tuple | list):
        return kind, own, *map(_frozen, value)
    if isinstance(value, Mapping):
        return kind, own, *((_frozen(key), _frozen(item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return kind, own, frozenset(map(_frozen, value))
    if isinstance(value, Hashable):
        return kind, own, value
    return (kind, own or _frozen(vars(value))) if hasattr(value, "__dict__") else Identity(value)


def outline_of(table: Any) -> Hashable:
    """All that a program can learn of a tensor without reading it."""
    if is_torch(table):
        strides = table.stride() if table.layout is sys.modules["torch"].strided else None
        return table.shape, table.dtype, table.device, strides, table.requires_grad
    return getattr(table, "shape", None), getattr(table, "dtype", None), getattr(table, "strides", None)


def contents_of(table: Any) -> Hashable:
    if is_torch(table):
        if table.is_meta:
            return None
        flat = table.detach().to_dense().resolve_conj().resolve_neg().cpu().flatten()
        dense = flat.new_empty(flat.shape).copy_(flat)  # one element may have any stride
        return _shortened(dense.view(sys.modules["torch"].uint8).numpy().tobytes())
    array = table if hasattr(table, "tobytes") else np.asarray(table)
    is_of_objects = isinstance(array, np.ndarray) and array.dtype.hasobject
    return frozen(array.tolist()) if is_of_objects else _shortened(array.tobytes())


def _shortened(contents: bytes) -> bytes:
    """Comparing is quicker than hashing, but a copy is kept for each set of arguments and each earlier state."""
    return hashlib.sha256(contents).digest() if len(contents) > _LARGEST_COPY else contents
