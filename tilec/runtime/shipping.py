"""Turns traced programs and built kernels into bytes, for other processes.

None of the user's Python travels, so it does not matter where a kernel was defined, or what it closes over.
"""

from __future__ import annotations

import dataclasses
import importlib
import io
import pickle
import threading
from collections.abc import Sequence
from typing import Any

from tilec.frontend import PrimFunc
from tilec.frontend.layouts import pinned
from tilec.ir import launch, map_updates
from tilec.ir.expr import Const, Load, Op, Sum, Var
from tilec.layout.shared import SharedLayout
from tilec.layout.tmem import TmemLayout

# The compiler and the runtime know these by their identity.
_UNIQUE = {
    value: (module.__name__, name)
    for module in (launch, map_updates)
    for name, value in vars(module).items()
    if isinstance(value, Var)
}
_LOCK = type(threading.RLock())


def dumps(value: object, shared: Sequence[object] = ()) -> bytes:
    """The `shared` objects stay behind, and `loads` puts its own in their places."""
    file, places = io.BytesIO(), {id(each): place for place, each in enumerate(shared)}
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    if shared:
        pickler.persistent_id = lambda each: places.get(id(each))  # type: ignore[method-assign]
    pickler.dump(value)
    return file.getvalue()


def loads(payload: bytes, shared: Sequence[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return shared[place]

    return Unpickler(io.BytesIO(payload)).load()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Expressions are built anew, since their hashes hold addresses."""
        match value:
            case Var() if value in _UNIQUE:
                return _attribute, _UNIQUE[value]
            case Var():
                return Var, (value.name, value.dtype, value.lo, value.hi, value.multiple)
            case Const():
                return Const, (value.value, value.dtype)
            case Sum():
                return Sum, (dict(zip(value.args, value.factors, strict=True)), value.offset, value.dtype)
            case Op():
                return Op, (value.name, value.args, value.dtype, value.mode)
            case Load():
                return Load, (value.buffer, value.args)
            case PrimFunc():  # in this pickle, where it shares its tensors with the rest
                return PrimFunc, (value.program,)
            case SharedLayout() | TmemLayout() if (traced := pinned(value)) is not value:
                return type(value), tuple(getattr(traced, part.name) for part in dataclasses.fields(traced))
        return (threading.RLock, ()) if isinstance(value, _LOCK) else NotImplemented


def _attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
