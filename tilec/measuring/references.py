"""Calls a user's reference function, whether it is written for numpy or for torch."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tilec.dtypes import BY_NAME
from tilec.errors import ArgumentError
from tilec.measuring.inputs import Inputs
from tilec.measuring.tensors import listed, require_torch
from tilec.runtime.arrays import HOST, as_torch, describe, is_torch
from tilec.runtime.host import poisoned


def by_reference(ref: Callable[..., Any], made: Inputs) -> dict[str, Any]:
    """Each of the kernel's results as the reference has it, or None where that leaves it open."""
    signature, results = made.signature, made.results
    arrays = dict(zip(signature.inputs, made.args, strict=True))
    arrays |= {out: poisoned(*signature.geometry(out, made.values), out.dtype) for out in signature.outputs}
    convert = _for_torch if _uses_torch(ref) else _for_numpy
    args = {param: convert(arrays[param]) for param in signature.program.params}
    read = [param for param in signature.inputs if not made.is_output(param)]
    choices = (read, signature.inputs, signature.program.params)
    taken = next((params for params in choices if _takes(ref, len(params))), None)
    if taken is None:
        ways = dict.fromkeys(f"({', '.join(param.name for param in params)})" for params in choices)
        raise ArgumentError(f"the reference takes {inspect.signature(ref)}, and must take {' or '.join(ways)}")
    returned = ref(*(args[param] for param in taken))
    if returned is None and all(param in taken for param in results):
        returned = [args[param] for param in results]
    values = listed(returned)
    if len(values) != len(results) or all(value is None for value in values):
        names = ", ".join(param.name for param in results)
        given = sum(value is not None for value in values)
        raise ArgumentError(f"the reference returns {given} tensors, and the kernel writes {len(results)}: {names}")
    return {param.name: _as_array(value, param.name) for param, value in zip(results, values, strict=True)}


def _takes(ref: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(ref).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in function, which tells nothing
        return True
    return True


def _uses_torch(ref: Callable[..., Any]) -> bool:
    """The library that the function itself names; or else torch, if its file imports that."""
    function = inspect.unwrap(getattr(ref, "func", ref))
    function = getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType):
        return "torch" in sys.modules and (
            _library(function) == "torch" or isinstance(function, sys.modules["torch"].nn.Module)
        )
    seen = inspect.getclosurevars(function)
    named = {*map(_library, (*seen.globals.values(), *seen.nonlocals.values())), *seen.unbound}
    if not named & {"torch", "numpy", "astype"}:
        named = set(map(_library, function.__globals__.values()))
    return "torch" in named


def _library(value: object) -> str:
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0]


def _for_numpy(value: Any) -> Any:
    """numpy computes badly or not at all in the narrow floats."""
    if not isinstance(value, np.ndarray):
        return value
    dtype = BY_NAME[str(value.dtype)]
    with np.errstate(invalid="ignore"):
        return value.astype(np.float32 if dtype.is_float and dtype.bits < 32 else value.dtype)


def _for_torch(value: Any) -> Any:
    require_torch()
    return as_torch(value.copy(), BY_NAME[str(value.dtype)]) if isinstance(value, np.ndarray) else value


def _as_array(value: Any, name: str) -> Any:
    if is_torch(value):
        return describe(value.cpu(), name, HOST, None).owner
    if value is not None and not isinstance(value, np.ndarray | np.generic | int | float):
        raise ArgumentError(f"the reference gives `{name}` as a {type(value).__name__}, which is no tensor")
    return value
