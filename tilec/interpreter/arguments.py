"""Matches arguments to a program's parameters."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.errors import ArgumentError
from tilec.interpreter.arithmetic import Value, convert
from tilec.interpreter.lanes import Lanes, evaluate
from tilec.interpreter.memory import GlobalMemory, unwritten
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Var
from tilec.ir.program import Program


def bind_arguments(
    program: Program, args: Sequence[Any], sizes: Mapping[Var, int], memory: GlobalMemory
) -> dict[Var, Value]:
    """Enters the tensors and fresh scratch buffers in `memory`, and returns the value of each scalar and size."""
    if len(args) != len(program.params):
        names = ", ".join(param.name for param in program.params)
        raise ArgumentError(f"`{program.name}` takes {len(program.params)} arguments ({names}), not {len(args)}")
    values = {var: _scalar(var, size) for var, size in sizes.items()}
    arrays: dict[Buffer, NDArray[Any]] = {}
    for param, arg in zip(program.params, args, strict=True):
        if isinstance(param, Var):
            if param in program.pointers and (arg is None or isinstance(arg, np.ndarray)):
                arg = 0 if arg is None else memory.add(arg).origin
            values[param] = _scalar(param, arg)
        elif arg is not None:
            if not isinstance(arg, np.ndarray) or arg.dtype != param.dtype.as_numpy() or arg.ndim != len(param.shape):
                given = f"{arg.dtype} of rank {arg.ndim}" if isinstance(arg, np.ndarray) else type(arg).__name__
                wanted = f"a numpy array of {param.dtype} and rank {len(param.shape)}"
                raise ArgumentError(f"`{param.name}` must be {wanted}, not {given}", param.loc)
            arrays[param] = memory.add(arg, param).array
    _solve_sizes(arrays, values)
    if missing := [size.name for size in program.sizes if size not in values]:
        raise ArgumentError(f"the arguments do not determine the size `{missing[0]}`", program.loc)
    host = Lanes.one(values)
    for buffer, array in arrays.items():
        _check_geometry(buffer, array, host)
    for condition, text, loc in program.requirements:
        if not evaluate(condition, host):
            raise ArgumentError(f"the arguments break a requirement: {text}", loc)
    for buffer in program.scratch:
        memory.add(unwritten([int(evaluate(extent, host)) for extent in buffer.shape], buffer.dtype), buffer)
    return values


def _scalar(var: Var, arg: object) -> Value:
    if var.dtype.is_float and isinstance(arg, numbers.Real | np.generic):
        return convert(np.float64(arg), var.dtype)
    if isinstance(arg, int | np.integer | np.bool_) and var.dtype.lowest <= int(arg) <= var.dtype.highest:
        return var.dtype.as_numpy().type(arg)
    raise ArgumentError(f"`{var.name}` must be a scalar that {var.dtype} can hold, not {arg!r}")


def _solve_sizes(arrays: Mapping[Buffer, NDArray[Any]], values: dict[Var, Value]) -> None:
    """Takes each size from an extent or a stride in which it is the only unknown, and which is linear in it."""
    extents: list[tuple[Expr, int]] = []
    strides: list[tuple[bool, Expr, int]] = []
    for buffer, array in arrays.items():
        extents += zip(buffer.shape, array.shape, strict=True)
        for stride, nbytes, extent in zip(buffer.strides or (), array.strides, array.shape, strict=False):
            strides.append((extent <= 1 or not array.size, stride, nbytes // array.itemsize))
    # A stride along which nothing steps is arbitrary, so it is the last resort.
    equations = extents + [(stride, given) for _, stride, given in sorted(strides, key=lambda entry: entry[0])]
    for _ in equations:
        for expr, given in equations:
            if len(unknown := expr.variables - values.keys()) == 1:
                [size] = unknown
                one, two, far = (int(evaluate(expr, Lanes.one({**values, size: _scalar(size, n)}))) for n in (1, 2, 99))
                if one != two and far == one + 98 * (two - one):
                    values[size] = _scalar(size, 1 + (given - one) // (two - one))
                    break


def _check_geometry(buffer: Buffer, array: NDArray[Any], host: Lanes) -> None:
    shape = tuple(int(evaluate(extent, host)) for extent in buffer.shape)
    if array.shape != shape:
        raise ArgumentError(f"`{buffer.name}` must have shape {shape}, not {array.shape}", buffer.loc)
    if buffer.strides is None:
        wanted = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    else:
        wanted = tuple(int(evaluate(stride, host)) for stride in buffer.strides)
    sides = zip(shape, wanted, array.strides, strict=True)
    if array.size and any(extent > 1 and stride * array.itemsize != nbytes for extent, stride, nbytes in sides):
        given = tuple(nbytes // array.itemsize for nbytes in array.strides)
        raise ArgumentError(f"`{buffer.name}` must have strides {wanted}, not {given}", buffer.loc)
