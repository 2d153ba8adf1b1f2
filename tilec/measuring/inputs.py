"""Made-up arguments, for `check`, `bench`, `profile`, the tuner and TileLang's profiler.

A check must run without torch, so it gets numpy arrays. The tuner and the profiler draw theirs on the GPU, with torch.
"""

from __future__ import annotations

import contextlib
import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.dtypes import DType, float8_e8m0fnu
from tilec.errors import ArgumentError, did_you_mean
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.ir.program import Program
from tilec.ir.stmt import Atomic, walk
from tilec.measuring.tensors import SupplyError, require_torch, strided_copy
from tilec.runtime.arrays import HOST, describe, is_torch, reach
from tilec.runtime.formulas import bare_variable
from tilec.runtime.host import poisoned
from tilec.runtime.kernel import JITKernel
from tilec.runtime.signature import Signature


class TensorSupplyType(enum.Enum):
    """The distribution of generated inputs, as in TileLang."""

    Integer = 1
    """-2 to 2, or 0 to 2 if unsigned."""
    Uniform = 2
    """-1 to 1."""
    Normal = 3
    """Mean -1 and deviation 1, as in TileLang."""
    Randn = 4
    """Standard normal."""
    Zero = 5
    """All zeros."""
    One = 6
    """All ones."""
    Auto = 7
    """`Uniform` for floats, and `Integer` for the rest."""


def _integers(dtype: DType) -> tuple[int, int]:
    """The bounds of random integers, the upper one excluded. They are small, so that their sums are exact."""
    return int(max(dtype.lowest, -2)), int(min(dtype.highest, 2)) + 1


def _random_array(shape: Sequence[int], dtype: DType, random: np.random.Generator) -> NDArray[Any]:
    """Distributed as `TensorSupplyType.Auto`."""
    return random.random(shape, np.float32) * 2 - 1 if dtype.is_float else random.integers(*_integers(dtype), shape)


def random_scales(shape: Sequence[int], random: np.random.Generator) -> NDArray[np.uint8]:
    """The e8m0 codes of 1/2, 1 and 2. Small codes would make zero of every product, and any kernel would pass."""
    return random.integers(126, 129, shape, np.uint8)


def make_tensor(shape: Sequence[int], dtype: DType, supply: TensorSupplyType) -> Any:
    """On the current GPU, or without one on the CPU."""
    torch = require_torch()
    values = torch.empty(tuple(shape), dtype=torch.float32, device="cuda" if torch.cuda.is_available() else "cpu")
    if supply in (TensorSupplyType.Zero, TensorSupplyType.One):
        values.fill_(supply is TensorSupplyType.One)
    elif supply is TensorSupplyType.Integer or not dtype.is_float:
        values.random_(*_integers(dtype))
    elif supply in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        values.normal_(-1.0 if supply is TensorSupplyType.Normal else 0.0)
    else:
        values.uniform_(-1, 1)
    return values.to(dtype.as_torch())


def variables_needed(signature: Signature) -> list[Var]:
    """The dynamic sizes and the scalars, which cannot be made up."""
    return [*signature.program.sizes, *(param for param in signature.inputs if isinstance(param, Var))]


def require_values(program: Program, needed: Iterable[Var], known: Mapping[str, Any], advice: str) -> None:
    """`advice` may hold NAME, which stands for the first that is missing."""
    if missing := [variable.name for variable in needed if variable.name not in known]:
        problem = f"{program.name}: no value is known for {', '.join(f'`{name}`' for name in missing)}"
        raise SupplyError(problem, program.loc, advice.replace("NAME", missing[0]))


def make_tensors(signature: Signature, supply: TensorSupplyType, sizes: Mapping[str, Any], advice: str) -> list[Any]:
    """A call's arguments, in torch. `sizes` gives the dynamic sizes and the scalars by name."""
    needed = variables_needed(signature)
    require_values(signature.program, needed, sizes, advice)
    values = {variable: sizes[variable.name] for variable in needed}
    inputs = []
    for param in signature.inputs:
        if isinstance(param, Var):
            inputs.append(values[param])
            continue
        shape, strides = signature.geometry(param, values)
        inputs.append(make_tensor([reach(shape, strides)], param.dtype, supply).as_strided(shape, strides))
    return inputs


def require_kernel(kernel: object, function: str) -> JITKernel:
    if not isinstance(kernel, JITKernel):
        advice = "Pass what `tilec.compile(program)` or `function.compile(...)` returns."
        raise ArgumentError(f"{function} takes a compiled kernel, not {kernel!r}", None, advice)
    return kernel


class Inputs:
    """A call's arguments, in numpy.

    Floats lie between -1 and 1, and integers between -2 and 2. What the kernel only writes is poisoned.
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
            problem = f"{program.name} has no input, scalar or dynamic size named `{name}`"
            advice = f"It has {', '.join(names) or 'none'}."
            raise ArgumentError(problem, program.loc, did_you_mean(name, names), advice)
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
        return [strided_copy(arg) if param in changed else arg for param, arg in sides]

    def _scalars(self) -> dict[Var, Any]:
        program, given = self.signature.program, dict(self._given)
        for param in self.signature.inputs:
            if isinstance(param, Buffer) and param.name in given:
                sizes = zip(map(bare_variable, param.shape), np.shape(given[param.name]), strict=False)
                given = {size.name: extent for size, extent in sizes if size} | given
        needed = variables_needed(self.signature)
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
        array = poisoned(shape, strides, param.dtype)
        if param.name in self._given:
            if (values := np.asarray(self._given[param.name])).shape != shape:
                raise ArgumentError(
                    f"`{param.name}` must have shape {shape}, but is given with {values.shape}", param.loc
                )
            array[...] = values
        elif self.is_output(param) and "atomic" in self._modes[param]:
            array[...] = 0
        elif not self.is_output(param):
            is_scale = param.coded is float8_e8m0fnu
            array[...] = random_scales(shape, random) if is_scale else _random_array(shape, param.dtype, random)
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
