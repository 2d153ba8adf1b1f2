"""`copy` and `pickle` of kernels and jit functions, which a model may hold among its attributes."""

from __future__ import annotations

import abc
import copy
import copyreg
import functools
import importlib
import pickle
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, cast

import tilec
from tilec.errors import TilecError
from tilec.frontend import PrimFunc
from tilec.runtime import shipping

if TYPE_CHECKING:
    from tilec.runtime.signature import Signature
    from tilec.runtime.variants import Builds


class Shared:
    """Code, which a deep copy shares with its original as it does a Python function."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


class Kernel(Shared):
    """A pickle holds its program and its builds, and nothing that belongs to this process or its cards."""

    _signature: Signature
    _variants: Builds

    @abc.abstractmethod
    def _set_up(self, signature: Signature, variants: Builds) -> None:
        """Starts the state that belongs to this process."""

    def __copy__(self) -> Self:
        return cast(Self, _kernel((type(self), self._signature, self._variants, self._labels())))

    def __reduce__(self) -> tuple[Any, ...]:
        signature = copy.copy(self._signature)
        signature._solvers = {}  # generated functions
        return _reduced((type(self), signature, self._variants, self._labels()), _kernel)

    def _labels(self) -> dict[str, Any]:
        """The attributes that a pickle holds besides."""
        return {}


def _reduced(value: object, rebuild: Callable[[Any], object]) -> tuple[Any, ...]:
    """A result for `__reduce__` that unpickles as `rebuild(value)`. The value may hold IR, which releases change."""
    return _unpickled, (tilec.__version__, shipping.dumps((rebuild, value)))


def _unpickled(version: str, payload: bytes) -> object:
    if version != tilec.__version__:
        problem = f"this kernel was pickled by tilec {version}, and this is tilec {tilec.__version__}"
        raise TilecError(problem, None, "Load it with that release. kernel.export(path) writes what later ones open.")
    rebuild, value = pickle.loads(payload)
    return rebuild(value)


def _kernel(parts: tuple[Any, ...]) -> object:
    kind, signature, variants, labels = parts
    kernel = object.__new__(kind)
    kernel._set_up(signature, variants)
    vars(kernel).update(labels)
    return kernel


copyreg.pickle(PrimFunc, lambda func: _reduced(func.program, PrimFunc))


class ByName:
    """Unpickles as a function of a module, also one that decorators have replaced there, where pickle misses it."""

    def __init__(self, *path: Any) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _decorated, self._path


def name_of(function: Callable[..., Any]) -> ByName | None:
    """If its module holds it, or a decorator's result that wraps it."""
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
    held: Any = sys.modules.get(module or "")
    for part in name.split("."):
        held = getattr(held, part, None)
    depth = 0
    while held is not None and held is not function:
        held = getattr(held, "__wrapped__", None)
        depth += 1
    return None if held is None else ByName(module, name, depth)


def _decorated(module: str, name: str, depth: int) -> Any:
    return functools.reduce(getattr, [*name.split("."), *["__wrapped__"] * depth], importlib.import_module(module))
