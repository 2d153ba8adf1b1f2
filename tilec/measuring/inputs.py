"""Made-up arguments, as numpy arrays."""

from __future__ import annotations

import contextlib
import difflib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.errors import ArgumentError
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.ir.stmt import Atomic, walk
from tilec.runtime.arrays import HOST, describe, is_torch, reach
from tilec.runtime.formulas import bare_variable
from tilec.runtime.host import poisoned
from tilec.runtime.kernel import JITKernel
from tilec.runtime.signature import Signature


def require_kernel(kernel: object, function: str) -> JITKernel:
    if not isinstance(kernel, JITKernel):
        advice = "Pass what `tilec.compile(program)` or `function.compile(...)` returns."
        raise ArgumentError(f"{function} takes a compiled kernel, not {kernel!r}", None, advice)
    return kernel


class Inputs:
    """Floats lie between -1 and 1, and integers between -2 and 2. What the kernel only writes is poisoned.

    `given` has, by name, the dynamic sizes, the scalars, and any tensor that must not be random.
    """

    def __init__(self, signature: Signature, given: Mapping[str, Any], seed: int = 0) -> None:
        self.signature, program = signature, signature.program
        self._modes: defaultdict[Buffer, set[str]] = defaultdict(set)
        for stmt in (stmt for kernel in program.kernels for stmt in walk(kernel.body)):
            for access in stmt.accesses():
                is_sum = access.mode == "atomic" and isinstance(stmt, Atomic) and stmt.kind != "load"
                self._modes[access.buffer.root].add("atomic" if is_sum else access.mode.replace("atomic", "read"))
        names = [each.name for each in (*signature.inputs, *program.sizes)]
        for name in given.keys() - names:
            advice = [f"Did you mean {close}?" for close in difflib.get_close_matches(str(name), names, 1)]
            problem = f"{program.name} has no input, scalar or dynamic size named `{name}`"
            raise ArgumentError(problem, program.loc, *advice, f"It has {', '.join(names) or 'none'}.")
        self._given = {name: _on_host(value, name) for name, value in given.items()}
        self.values = self._scalars()
        random = np.random.default_rng(seed)
        self.args = [self._argument(param, random) for param in signature.inputs]

    @property
    def results(self) -> list[Buffer | Var]:
        """The parameters that the kernel may write. A tensor behind a pointer counts, as nothing tells."""
        signature = self.signature
        pointed = {param for param in signature.program.pointers if isinstance(self._given[param.name], np.ndarray)}
        changed = {*signature.written, *signature.outputs, *pointed}
        return [param for param in signature.program.params if param in changed]

    def is_read(self, tensor: Buffer) -> bool:
        return "read" in self._modes[tensor]

    def is_output(self, param: Buffer | Var) -> bool:
        """Whether the kernel writes it, and makes no use of what it held."""
        return isinstance(param, Buffer) and param in self.signature.written and not self.is_read(param)

    def fresh(self) -> list[Any]:
        """The arguments, with copies of what the kernel may write."""
        sides, changed = zip(self.signature.inputs, self.args, strict=True), self.results
        return [_copy(arg) if param in changed else arg for param, arg in sides]

    def _scalars(self) -> dict[Var, Any]:
        program, given = self.signature.program, dict(self._given)
        for param in self.signature.inputs:
            if isinstance(param, Buffer) and param.name in given:
                sizes = zip(map(bare_variable, param.shape), np.shape(given[param.name]), strict=False)
                given = {size.name: extent for size, extent in sizes if size} | given
        needed = [*program.sizes, *(param for param in self.signature.inputs if isinstance(param, Var))]
        if missing := [variable for variable in needed if variable.name not in given]:
            plain = " ".join(f"{variable.name}=..." for variable in missing if variable not in program.pointers)
            advice = [f"Add {plain} to the command line, or to `inputs` in Python."] if plain else []
            if program.pointers.intersection(missing):
                advice.append("A pointer needs a tensor: give it by --inputs.")
            problem = f"{program.name} cannot run without {', '.join(f'`{variable.name}`' for variable in missing)}"
            raise ArgumentError(problem, program.loc, *advice)
        for size in program.sizes:
            if not isinstance(value := given[size.name], int | np.integer) or value < 0:
                raise ArgumentError(f"the size `{size.name}` must be a whole number from 0 up, not {value!r}")
        scalars = (variable for variable in needed if variable not in program.pointers)
        return {variable: self.signature._scalar(variable, given[variable.name]) for variable in scalars}

    def _argument(self, param: Buffer | Var, random: np.random.Generator) -> Any:
        if isinstance(param, Var):
            return self._given[param.name]
        shape, strides = self.signature.geometry(param, self.values)
        array, dtype = poisoned(shape, strides, param.dtype), param.dtype
        if param.name in self._given:
            if (values := np.asarray(self._given[param.name])).shape != shape:
                raise ArgumentError(
                    f"`{param.name}` must have shape {shape}, but is given with {values.shape}", param.loc
                )
            array[...] = values
        elif self.is_output(param) and "atomic" in self._modes[param]:
            array[...] = 0
        elif dtype.is_float and not self.is_output(param):
            array[...] = random.random(shape, np.float32) * 2 - 1
        elif not self.is_output(param):
            array[...] = random.integers(int(max(dtype.lowest, -2)), int(min(dtype.highest, 2)) + 1, shape)
        return array


def _on_host(value: Any, name: str) -> Any:
    if is_torch(value):
        return describe(value.cpu(), name, HOST, None).owner
    if not isinstance(value, list | tuple | np.ndarray):
        return value
    with contextlib.suppress(ValueError):
        if (array := np.asarray(value)).dtype.kind not in "OSU":
            return array
    raise ArgumentError(f"`{name}` is given as something other than a regular array of numbers")


def span_of(array: NDArray[Any]) -> NDArray[Any]:
    """All its memory from the first element to the last, as one row."""
    bits = array.view(f"u{array.itemsize}")
    flat = np.lib.stride_tricks.as_strided(bits, (reach(array.shape, strides_of(array)),), (array.itemsize,))
    return flat.view(array.dtype)


def strides_of(array: NDArray[Any]) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


def _copy(array: NDArray[Any]) -> NDArray[Any]:
    return np.ndarray(array.shape, array.dtype, span_of(array).view(np.uint8).copy(), strides=array.strides)
