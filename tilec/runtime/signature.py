"""A kernel's parameters, and the checks that every call passes before anything runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilec.dtypes import DType
from tilec.errors import ArgumentError, ProgramError
from tilec.ir import stmt
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Load, Var
from tilec.ir.launch import Requirement
from tilec.ir.program import Program
from tilec.runtime.arrays import HOST, Array, device_of, is_tensor, is_traced, row_major
from tilec.runtime.formulas import Number, Solver, bare_variable, evaluate, evaluate_all, show, solver_for

Describe = Callable[[Any, str], Array]


@dataclass(frozen=True, slots=True)
class Call:
    """Arguments that fit. A tensor passed as None is not among `arrays`."""

    values: Mapping[Var, Number]
    arrays: Mapping[Buffer, Array]
    pointees: Mapping[Var, Array]  # tensors that were passed as raw pointers

    def without_owners(self) -> Call:
        """One that keeps no memory alive."""
        arrays = {param: replace(array, owner=None) for param, array in self.arrays.items()}
        return Call(self.values, arrays, {param: replace(array, owner=None) for param, array in self.pointees.items()})


class _Measure(NamedTuple):
    """An extent or a stride: what the program declares, and what the argument has."""

    formula: Expr
    actual: int
    buffer: Buffer
    binding: bool  # a stride does not matter in an empty tensor, or along an extent of 1


class Effects(NamedTuple):
    touched: Set[Buffer]
    written: Set[Buffer]
    written_through: Set[Var]  # pointers
    pointees: Mapping[
        Var, Buffer
    ]  # the tensor at a pointer, if the program makes just one, and a launch knows its size


class Signature:
    def __init__(self, program: Program, out_idx: object, effects: Effects | None = None) -> None:
        """`effects` stands in for the kernels of a program that has none, as in an export."""
        self.program = program
        self.out_idx = _output_positions(program, out_idx)
        self.inputs = tuple(param for position, param in enumerate(program.params) if position not in self.out_idx)
        self.outputs = tuple(p for position in self.out_idx if isinstance(p := program.params[position], Buffer))
        self.allocated = (*self.outputs, *program.scratch)
        self.touched, self.written, written_through, self.pointees = effects or _effects(program)
        self.changed = tuple(x for x in program.params if x in self.written or x in written_through)
        """The parameters whose memory a call may write."""
        self._solvers: dict[object, Solver] = {}

    def error(self, message: str, *notes: str) -> ArgumentError:
        return ArgumentError(f"{self.program.name}: {message}", self.program.loc, *notes)

    def require_count(self, args: Sequence[object]) -> None:
        if len(args) != len(self.inputs):
            names = ", ".join(param.name for param in self.inputs)
            returned = ", ".join(f"`{output.name}`" for output in self.outputs)
            notes = [f"It allocates and returns {returned}; leave that out of the call."] if returned else []
            raise self.error(f"takes {len(self.inputs)} arguments ({names}), but got {len(args)}", *notes)

    def device(self, args: Sequence[object]) -> int | None:
        """Where all the tensors are; None if there are none."""
        self.require_count(args)
        places: dict[int, str] = {}
        for param, arg in zip(self.inputs, args, strict=True):
            if (isinstance(param, Buffer) or param in self.program.pointers) and is_tensor(arg):
                places.setdefault(device_of(arg, param.name), param.name)
        if len(places) > 1:
            told = [f"`{name}` is on {'the CPU' if at == HOST else f'cuda:{at}'}" for at, name in places.items()]
            raise self.error(f"all tensors must be on one device, but {' and '.join(told)}")
        return next(iter(places), None)

    def bind(self, args: Sequence[Any], describe: Describe) -> Call:
        values: dict[Var, Number] = {}
        arrays: dict[Buffer, Array] = {}
        pointees: dict[Var, Array] = {}
        for param, arg in zip(self.inputs, args, strict=True):
            if isinstance(param, Buffer):
                if arg is not None or param in self.touched:
                    arrays[param] = self._tensor(param, arg, describe)
            elif param in self.program.pointers and is_tensor(arg):
                pointees[param] = describe(arg, param.name)
                values[param] = pointees[param].address
            elif not is_traced(arg):
                values[param] = self._scalar(param, arg)
        measures = [measure for buffer, array in arrays.items() for measure in _measures(buffer, array)]
        sources = self._solve(measures, values)
        # A size that has no whole value spoils others: blame the tensor with the fewest sizes, where it came from.
        for buffer in sorted(arrays, key=lambda buffer: sum(len(extent.variables) for extent in buffer.shape)):
            self._check_geometry(buffer, arrays[buffer], values, sources)
        self._check_values(values, sources)
        return Call(values, arrays, pointees)

    def sizes(self, arrays: Mapping[Buffer, Array], scalars: Mapping[Var, Any]) -> dict[Var, Any]:
        """The scalars, and the sizes that the arrays imply. Nothing is checked, so the numbers may be symbolic."""
        values = dict(scalars)
        self._solve([measure for buffer, array in arrays.items() for measure in _measures(buffer, array)], values)
        return values

    def geometry(self, buffer: Buffer, values: Mapping[Var, Number]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides of a tensor to allocate."""
        shape = evaluate_all(buffer.shape, values)
        strides = row_major(shape) if buffer.strides is None else evaluate_all(buffer.strides, values)
        if any(number < 0 for number in (*shape, *strides)):
            raise self.error(f"with these arguments `{buffer.name}` would have shape {shape} and strides {strides}")
        return shape, strides

    def result(self, tensors: Sequence[Any]) -> Any:
        """What a call returns, given the tensors of `allocated`."""
        count = len(self.outputs)
        return None if count == 0 else tensors[0] if count == 1 else list(tensors[:count])

    def require_type(self, param: Buffer, dtype: str, shape: tuple[int, ...]) -> None:
        accepted = param.coded.spellings if param.coded else (param.dtype.storage,)
        if dtype not in accepted:
            raise self.error(f"`{param.name}` must have dtype {' or '.join(accepted)}, but has {dtype}")
        if len(shape) != len(param.shape):
            raise self.error(f"`{param.name}` must have rank {len(param.shape)}, {_show(param.shape)}, but is {shape}")

    def _tensor(self, param: Buffer, arg: object, describe: Describe) -> Array:
        name = f"`{param.name}`"
        if not is_tensor(arg):
            given = "None; only a tensor that the kernel never touches may be" if arg is None else type(arg).__name__
            raise self.error(f"{name} must be a tensor, but is {given}")
        array = describe(arg, param.name)
        self.require_type(param, array.dtype, array.shape)
        if param.coded is not None:
            owner = array.owner.view("uint8") if array.device == HOST else array.owner
            array = replace(array, dtype="uint8", owner=owner)
        if array.address % param.dtype.bytes:
            raise self.error(f"{name} lies at {array.address:#x}, which is not aligned for {param.dtype}")
        if array.device == HOST and param in self.written and not array.owner.flags.writeable:
            raise self.error(f"{name} is read-only, and the kernel writes it")
        return array

    def _scalar(self, param: Var, arg: Any) -> Number:
        dtype: DType = param.dtype
        if arg is None and param in self.program.pointers:
            return 0
        try:
            if dtype.is_float and not isinstance(arg, str | bytes):
                return dtype.nearest(float(arg))
            value = operator.index(bool(arg) if getattr(arg, "dtype", None) == "bool" else arg)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            wanted = "a tensor or an address" if param in self.program.pointers else f"a number of type {dtype}"
            given = repr(arg) if isinstance(arg, int | float) else type(arg).__name__
            raise self.error(f"`{param.name}` must be {wanted}, but is {given}") from None
        return int(value)

    def _solve(self, measures: Sequence[_Measure], values: dict[Var, Number]) -> dict[Var, str]:
        """Adds the sizes to `values`, and returns the tensor that each was read from."""
        sources: dict[Var, str] = {}
        for group in ([measure for measure in measures if measure.binding], measures):
            for measure in group:
                if (size := bare_variable(measure.formula)) and size not in values:
                    values[size], sources[size] = measure.actual, measure.buffer.name
            if unsolved := [measure for measure in group if not measure.formula.variables.issubset(values)]:
                formulas, known = tuple(measure.formula for measure in unsolved), frozenset(values)
                if (formulas, known) not in self._solvers:
                    self._solvers[formulas, known] = solver_for(formulas, known)
                for size, value in self._solvers[formulas, known]([m.actual for m in unsolved], values).items():
                    values[size] = value
                    sources[size] = next(m.buffer.name for m in unsolved if size in m.formula.variables)
        return sources

    def _check_geometry(
        self, buffer: Buffer, array: Array, values: Mapping[Var, Number], sources: Mapping[Var, str]
    ) -> None:
        name = f"`{buffer.name}`"
        shape = evaluate_all(buffer.shape, values)
        if shape != array.shape:
            notes = _derivation(buffer.shape, values, sources)
            notes += [f"The last dimension counts bytes, each of two {buffer.coded}."] * (buffer.codes_per_byte - 1)
            raise self.error(f"{name} must have shape {shape}, but has {array.shape}", *notes)
        strides = row_major(shape) if buffer.strides is None else evaluate_all(buffer.strides, values)
        if strides == array.strides or array.is_empty:
            return
        if any(n > 1 and wanted != given for n, wanted, given in zip(shape, strides, array.strides, strict=True)):
            advice = ["Pass a contiguous copy, or declare it with T.StridedTensor."]
            notes = advice if buffer.strides is None else _derivation(buffer.strides, values, sources)
            raise self.error(f"{name} must have strides {strides}, but has {array.strides}", *notes)

    def _check_values(self, values: Mapping[Var, Number], sources: Mapping[Var, str]) -> None:
        for variable, value in values.items():
            if variable.dtype.is_float:
                continue
            lo, hi = max(variable.lo, variable.dtype.lowest), min(variable.hi, variable.dtype.highest)
            if not lo <= value <= hi or value % variable.multiple:
                origin = f" (from `{sources[variable]}`)" if variable in sources else ""
                step = f", in steps of {variable.multiple}" if variable.multiple > 1 else ""
                advice = ['Declare it as "int64".'] if value > hi == 2**31 - 1 else []
                raise self.error(f"`{variable.name}` is {value}{origin}, outside {lo} to {hi}{step}", *advice)
        self.require(self.program.requirements, values)

    def require(self, requirements: Sequence[Requirement], values: Mapping[Var, Number]) -> None:
        for condition, message, loc in requirements:
            if condition.variables.issubset(values) and not evaluate(condition, values):
                told = ", ".join(f"{v.name} = {value}" for v, value in values.items() if v in condition.variables)
                raise ArgumentError(f"{self.program.name}: {message}", loc, f"This call has {told}.")


def _measures(buffer: Buffer, array: Array) -> Iterator[_Measure]:
    (formulas, steps), shape, strides = buffer.declared, array.shape, array.strides
    if buffer.codes_per_byte == 2:
        shape, strides = (*shape[:-1], shape[-1] * 2), (*(stride * 2 for stride in strides[:-1]), strides[-1])
    for formula, extent in zip(formulas, shape, strict=True):
        if formula.variables:
            yield _Measure(formula, extent, buffer, True)
    for formula, stride, extent in zip(steps or (), strides, shape, strict=False):
        if formula.variables:
            binding = extent > 1 and not array.is_empty
            yield _Measure(formula, stride if binding else abs(stride), buffer, binding)


def _show(formulas: Sequence[Expr]) -> str:
    return f"({', '.join(map(show, formulas))}{',' if len(formulas) == 1 else ''})"


def _derivation(formulas: Sequence[Expr], values: Mapping[Var, Number], sources: Mapping[Var, str]) -> list[str]:
    told = [
        f"{variable.name} = {value}" + (f" from `{sources[variable]}`" if variable in sources else "")
        for variable, value in values.items()
        if any(variable in formula.variables for formula in formulas)
    ]
    return [f"It is declared as {_show(formulas)}, and this call has {', '.join(told)}."] if told else []


def _touched(program: Program) -> set[Buffer]:
    buffers = {access.buffer.root for kernel in program.kernels for access in stmt.accesses(kernel.body)}
    addresses = [node for buffer in buffers if buffer.address for node in buffer.address.walk()]
    return buffers | {node.buffer.root for node in addresses if isinstance(node, Load)}


def _effects(program: Program) -> Effects:
    """An address that the kernel computes may come from any of the pointers."""
    buffers = {buffer for kernel in program.kernels for buffer in stmt.written(kernel.body)}
    sources = {variable for buffer in buffers if buffer.address is not None for variable in buffer.address.variables}
    is_known = sources <= {*program.params, *program.sizes}
    written_through = program.pointers & sources if is_known else program.pointers
    touched = _touched(program)
    return Effects(touched, buffers, written_through, _pointees(program, touched))


def _pointees(program: Program, touched: Set[Buffer]) -> dict[Var, Buffer]:
    known = {*program.params, *program.sizes}
    statements = (each for kernel in program.kernels for each in stmt.walk(kernel.body)) if program.pointers else ()
    named = {variable for each in statements if isinstance(each, stmt.Let) for variable in each.value.variables}
    pointees = {}
    for pointer in program.pointers - named:
        made = [buffer for buffer in touched if buffer.address is not None and pointer in buffer.address.variables]
        if len(made) == 1 and made[0].address is pointer and all(x.variables <= known for x in made[0].geometry):
            pointees[pointer] = made[0]
    return pointees


def _output_positions(program: Program, out_idx: Any) -> tuple[int, ...]:
    if out_idx is None:
        return program.outputs
    count = len(program.params)
    try:
        given = [operator.index(i) for i in (out_idx if isinstance(out_idx, list | tuple | range) else [out_idx])]
    except TypeError:
        raise ProgramError(f"out_idx must be an int or a list of ints, not {out_idx!r}", program.loc) from None
    for index in given:
        if not -count <= index < count:
            raise ProgramError(f"out_idx has {index}, but {program.name} has {count} parameters", program.loc)
        if not isinstance(param := program.params[index], Buffer):
            raise ProgramError(f"out_idx has {index}, but `{param.name}` is not a tensor", program.loc)
    positions = tuple(index % count for index in given)
    if len(set(positions)) < len(positions):
        raise ProgramError(f"out_idx names a parameter twice: {out_idx}", program.loc)
    if program.outputs:
        message = f"out_idx={out_idx} conflicts with the outputs that {program.name} declares with T.empty"
        raise ProgramError(message, program.loc, "Leave out_idx out.")
    return positions
