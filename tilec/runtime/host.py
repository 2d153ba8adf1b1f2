"""Running on arrays in host memory, in the simulator or in the interpreter."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tilec.dtypes import DType
from tilec.errors import ArgumentError
from tilec.hardware.tensor_maps import Im2colArguments
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.ir.launch import Launch, TensorMapSpec
from tilec.runtime.arrays import HOST, Array, as_torch, describe, device_of, is_tensor, is_torch, reach
from tilec.runtime.plan import MapArgument, Plan, Step
from tilec.runtime.signature import Signature
from tilec.runtime.variants import Builds, Variant

if TYPE_CHECKING:
    from tilec.sim import Module, Report

_ALIGNMENT = 256  # as on a GPU


class HostCall:
    """Checked arguments as numpy arrays, with the outputs and the scratch tensors allocated and poisoned."""

    def __init__(self, signature: Signature, args: Sequence[object], memory: Sequence[object]) -> None:
        if signature.device(args) not in (HOST, None):
            advice = "Pass numpy arrays or CPU tensors."
            raise ArgumentError("the simulator and the interpreter cannot reach GPU memory", None, advice)
        self._signature, self._from_torch = signature, any(map(is_torch, args))
        self._call = call = signature.bind(args, _describe)
        self._arrays: dict[Buffer, NDArray[Any]] = {buffer: array.owner for buffer, array in call.arrays.items()}
        for buffer in signature.allocated:
            self._arrays[buffer] = poisoned(*signature.geometry(buffer, call.values), buffer.dtype)
        extra = [_describe(tensor, f"memory[{i}]") for i, tensor in enumerate(memory)]
        self._memory = [array.owner for array in (*extra, *call.pointees.values())]

    def result(self) -> Any:
        arrays = [(self._arrays[buffer], buffer.passed_as) for buffer in self._signature.outputs]
        return self._signature.result([as_torch(*pair) if self._from_torch else pair[0] for pair in arrays])

    def simulate(self, variants: Builds, resident_blocks: int | None, options: Mapping[str, Any]) -> Report:
        from tilec import sim

        if resident_blocks is not None and not (isinstance(resident_blocks, int) and resident_blocks > 0):
            raise ArgumentError(f"resident_blocks must be a positive integer, not {resident_blocks!r}")

        def in_whole_clusters(_: Variant, launch: Launch) -> int | None:
            size = math.prod(launch.cluster)
            return resident_blocks and max(size, resident_blocks // size * size)

        addresses = {buffer: array.__array_interface__["data"][0] for buffer, array in self._arrays.items()}
        variant, steps = Plan(self._signature, variants, self._call).steps(addresses, in_whole_clusters)
        total = sim.Report()
        for step in steps:
            room = in_whole_clusters(variant, step.launch)
            resident = {"resident_clusters": room // math.prod(step.launch.cluster)} if room else {}
            report = self._simulate_step(_parse(variant.binary.ptx_with_paths), step, {**options, **resident})
            total.instructions += report.instructions
            total.warnings += report.warnings
            total.forms |= report.forms
            for loc, traffic in report.lines.items():
                total.lines.setdefault(loc, sim.Traffic()).add(traffic)
        return total

    def _simulate_step(self, module: Module, step: Step, options: Mapping[str, Any]) -> Report:
        from tilec import sim

        arrays = self._arrays | {buffer: poisoned(*geometry, buffer.dtype) for buffer, geometry in step.scratch.items()}
        args: list[sim.Argument] = []
        for arg in step.args:
            if isinstance(arg, MapArgument):
                fields = arg.fields
                tensor_map = sim.TensorMap(
                    arrays[arg.buffer], dtype=fields.dtype, dims=fields.dims, strides=fields.strides,
                    box=fields.box, swizzle=fields.swizzle, l2=fields.l2, element_strides=fields.element_strides,
                    corners=fields.corners if isinstance(fields, Im2colArguments) else (),
                )  # fmt: skip
                args.append(tensor_map)
            elif isinstance(arg, Var):
                args.append(0)  # simulated launches never overlap, so one counter serves
            else:
                args.append(arg if isinstance(arg, bytes) else arrays.get(arg))
        launch = step.launch
        return sim.run_ptx(
            module, args, grid=step.grid, block=launch.threads, entry=launch.entry, shared_bytes=launch.shared_bytes,
            names=[arg.tensor.name if isinstance(arg, TensorMapSpec) else arg.name for arg in launch.args],
            shared_buffers=[sim.SharedBuffer(span.name, span.offset, span.nbytes) for span in launch.shared_spans],
            cluster=launch.cluster, cooperative=launch.cooperative, dependent_launch=launch.dependent_launch,
            fenced_reads=True, memory=self._memory, **options,
        )  # fmt: skip

    def interpret(self, options: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        from tilec.interpreter import interpret

        program, values = self._signature.program, self._call.values
        args = [values[param] if isinstance(param, Var) else self._arrays.get(param) for param in program.params]
        sizes = {size: int(values[size]) for size in program.sizes if size in values}
        return interpret(program, args, memory=self._memory, sizes=sizes, **options)


def _describe(value: object, name: str) -> Array:
    if not is_tensor(value) or device_of(value, name) != HOST:
        raise ArgumentError(f"`{name}` must be a numpy array or a CPU tensor")
    return describe(value, name, HOST, None)


@functools.lru_cache(maxsize=32)
def _parse(ptx: str) -> Module:
    from tilec import sim

    return sim.parse(ptx)


def poisoned(shape: Sequence[int], strides: Sequence[int], dtype: DType) -> NDArray[Any]:
    """An array whose elements show if nothing writes them: NaN, or an unlikely integer."""
    fill = 0xFF if dtype.is_float else 0x01 if dtype.kind == "bool" else 0xA5
    raw = np.full(reach(shape, strides) * dtype.bytes + _ALIGNMENT, fill, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype.as_numpy(), raw, start, [stride * dtype.bytes for stride in strides])
