"""Launching on a GPU. Nothing here synchronises or asks the driver for memory, so a graph capture may be running."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from tilec.ir.buffer import Buffer
from tilec.runtime import driver
from tilec.runtime.frameworks import Framework
from tilec.runtime.plan import MapArgument, Plan, Step
from tilec.runtime.variants import Variant, Variants

_MOST_PREPARED = 1024

# The first three arguments of cuLaunchKernelEx, then the objects that own the memory behind them.
Prepared = tuple[Any, Any, int, object]


class GpuPlan:
    """A plan on one card. It keeps the driver's arguments for each stream and set of addresses that it has seen.

    What it keeps is never changed, so threads share it without a lock.
    """

    def __init__(self, plan: Plan, variants: Variants, framework: Framework, device: int) -> None:
        self._plan, self._variants, self._card = plan, variants, driver.device(device)
        signature = plan.signature
        self._buffers = [*(param for param in signature.inputs if isinstance(param, Buffer)), *signature.allocated]
        self.device = device
        self.allocators = tuple(
            framework.allocator(shape, strides, buffer.dtype, device)
            for buffer, (shape, strides) in plan.geometries.items()
        )
        self.prepared: dict[tuple[int, ...], tuple[Prepared, ...]] = {}

    def run(self, key: tuple[int, ...]) -> None:
        """`key` is the stream, then the addresses of the tensors passed and of those allocated."""
        with self._card.current():
            for launch in self.prepared.get(key) or self.prepare(key):
                driver.call("cuLaunchKernelEx", *launch[:3], 0)

    def prepare(self, key: tuple[int, ...]) -> tuple[Prepared, ...]:
        addresses = dict(zip(self._buffers, key[1:], strict=True))
        variant, steps = self._plan.steps(addresses)
        launches = tuple(self._prepare_step(variant, step, addresses, key[0]) for step in steps)
        if len(self.prepared) >= _MOST_PREPARED:
            self.prepared.clear()
        self.prepared[key] = launches
        return launches

    def retry(self, config: Any, function: Any, parameters: int) -> None:
        """The driver refuses a launch if the thread has no context, or another device's. Asking first costs more."""
        with self._card.current():
            driver.call("cuLaunchKernelEx", config, function, parameters, 0)

    def _prepare_step(self, variant: Variant, step: Step, addresses: Mapping[Buffer, int], stream: int) -> Prepared:
        cubin = self._variants.cubin_for(variant, self._card)
        function = driver.load_function(self._card, cubin, step.launch.entry, step.launch.shared_bytes)
        values = []
        for arg in step.args:
            if isinstance(arg, MapArgument):
                values.append(driver.encode_tensor_map(self._card, addresses[arg.buffer], arg.fields))
            else:
                values.append(arg if isinstance(arg, bytes) else addresses[arg].to_bytes(8, "little"))
        pointers = _pointers_to(values)
        return _config(step, stream), function, ctypes.addressof(pointers), pointers


def _pointers_to(values: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    """The array holds on to the values. The driver copies each at launch, by the size of its parameter."""
    return (ctypes.c_char_p * (len(values) + 1))(*values)


def _config(step: Step, stream: int) -> Any:
    cuda = driver.bindings()
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = step.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = step.launch.threads, 1, 1
    config.sharedMemBytes, config.hStream = step.launch.shared_bytes, cuda.CUstream(stream)
    if step.launch.dependent_launch:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config
