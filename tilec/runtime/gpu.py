"""Launching on a GPU. Nothing here synchronises or asks the driver for memory, so a graph capture may be running."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.ir.launch import COUNTER_SLOT, Launch
from tilec.runtime import driver
from tilec.runtime.arrays import require_storage
from tilec.runtime.frameworks import Framework
from tilec.runtime.functions import Function, launch_config, load_function
from tilec.runtime.plan import Geometry, MapArgument, Plan, Step, scalar_bytes
from tilec.runtime.variants import Builds, Variant
from tilec.toolchain.file_names import cubin_with_paths

_MOST_PREPARED = 1024

# The first three arguments of `driver.kernel_launcher`, then the objects that own the memory behind them.
Prepared = tuple[Any, Any, Any, object]
Key = tuple[int, ...]
Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class _Queued:
    """A step on one stream, with all that does not depend on addresses."""

    step: Step
    function: Function
    stream: int
    config: Any
    encoders: Sequence[Callable[[int], bytes] | None]  # for each argument that is a tensor map
    takes_counter: bool
    allocators: Sequence[Callable[[], Any]]


class _Bound(NamedTuple):
    """One with its tensors, which lacks only a counter and scratch memory."""

    queued: _Queued
    addresses: Mapping[Buffer, int]
    prepared: dict[Key, Prepared]  # by counter slot and scratch addresses


class GpuPlan:
    """A plan on one card. It keeps the driver's arguments for each stream and set of addresses that it has seen.

    What it keeps is never changed, so threads share it without a lock.
    """

    def __init__(self, plan: Plan, variants: Builds, framework: Framework, device: int) -> None:
        self._plan, self._variants, self._framework, self._card = plan, variants, framework, driver.device(device)
        signature = plan.signature
        self._buffers = [*(param for param in signature.inputs if isinstance(param, Buffer)), *signature.allocated]
        self._tensors = [
            (at, x, plan.reaches[x])
            for at, x in enumerate(signature.inputs)
            if isinstance(x, Buffer) and x in signature.touched
        ]
        self.device, self._launch_kernel = device, driver.kernel_launcher()
        self.allocators = self._allocators(plan.geometries)
        self.prepared: dict[Key, tuple[Prepared, ...]] = {}
        self._unfinished: dict[Key, list[_Bound]] = {}
        self._queued: dict[tuple[Variant, int], list[_Queued]] = {}

    def run(self, key: Key) -> None:
        """`key` is the stream, then the addresses of the tensors passed and of those allocated."""
        with self._card.current():
            self.launch(key)

    def launch(self, key: Key) -> None:
        """As `run`, and quicker where the card is already the thread's own."""
        for config, function, parameters, _ in self.prepared.get(key) or self.prepare(key):
            if self._launch_kernel(config, function, parameters, None):
                self.retry(config, function, parameters)

    def prepare(self, key: Key, unchecked: Sequence[Any] = ()) -> Iterable[Prepared]:
        """Launches that take a counter or scratch memory never enter `prepared`, and so come here on every call.

        `unchecked` are the arguments of a call that found this plan by its layout. Its key ends with the sizes of their
        storages.
        """
        if bound := self._unfinished.get(key):
            return self._finish(bound)
        for position, buffer, elements in self._tensors if unchecked else ():
            tensor = unchecked[position]
            if (tensor.storage_offset() + elements) * buffer.dtype.bytes > tensor.untyped_storage().nbytes():
                require_storage(tensor, buffer.name)
        addresses = dict(zip(self._buffers, key[1:], strict=False))
        variant, steps = self._plan.steps(addresses, self._resident_blocks)
        place = variant, key[0]
        if (queued := self._queued.get(place)) is None:
            queued = _keep(self._queued, place, [self._queue(variant, step, key[0]) for step in steps])
        bound = [_Bound(each, addresses, {}) for each in queued]
        if any(each.takes_counter or each.allocators for each in queued):
            return self._finish(_keep(self._unfinished, key, bound))
        return _keep(self.prepared, key, tuple(self._finish(bound)))

    def retry(self, config: Any, function: Any, parameters: Any) -> None:
        """The driver refuses a launch if the thread has no context, or another device's. Asking first costs more."""
        with self._card.current():
            if status := self._launch_kernel(config, function, parameters, None):
                raise driver.failure("cuLaunchKernelEx", driver.bindings().CUresult(status))

    def _finish(self, steps: Sequence[_Bound]) -> Iterator[Prepared]:
        """A generator, so that scratch memory lives until its launch is on the stream."""
        for queued, addresses, prepared in steps:
            key: Key = (queued.function.counter_slot(queued.stream) if queued.takes_counter else 0,)
            if queued.allocators:
                scratch = [allocate() for allocate in queued.allocators]
                key += tuple(map(self._framework.address, scratch))
            yield prepared.get(key) or _keep(prepared, key, _arguments(queued, addresses, key[0], key[1:]))

    def _queue(self, variant: Variant, step: Step, stream: int) -> _Queued:
        return _Queued(
            step, self._function(variant, step.launch), stream, launch_config(step.launch, step.grid, stream),
            [driver.map_encoder(self._card, x.fields) if isinstance(x, MapArgument) else None for x in step.args],
            any(arg is COUNTER_SLOT for arg in step.args), self._allocators(step.scratch),
        )  # fmt: skip

    def _allocators(self, geometries: Mapping[Buffer, Geometry]) -> tuple[Callable[[], Any], ...]:
        allocator = self._framework.allocator
        return tuple(allocator(*geometry, buffer.passed_as, self.device) for buffer, geometry in geometries.items())

    def _function(self, variant: Variant, launch: Launch) -> Function:
        cubin = self._variants.cubin_for(variant, self._card)
        return load_function(self._card, _for_profilers(cubin, variant), launch.entry, launch.shared_bytes)

    def _resident_blocks(self, variant: Variant, launch: Launch) -> int:
        return self._function(variant, launch).resident_blocks(launch)


def _arguments(queued: _Queued, addresses: Mapping[Buffer, int], slot: int, scratch: Sequence[int]) -> Prepared:
    if scratch:
        addresses = {**addresses, **dict(zip(queued.step.scratch, scratch, strict=True))}
    values = []
    for arg, encode in zip(queued.step.args, queued.encoders, strict=True):
        if isinstance(arg, bytes):
            values.append(arg)
        elif isinstance(arg, MapArgument):
            assert encode is not None
            values.append(encode(addresses[arg.buffer]))
        elif isinstance(arg, Var):
            values.append(scalar_bytes(slot, arg.dtype))
        else:
            values.append(addresses[arg].to_bytes(8, "little"))
    pointers = _pointers_to(values)
    convert = ctypes.c_void_p.from_param  # which a call would otherwise do each time
    config, function = convert(queued.config.getPtr()), convert(int(queued.function.handle))
    return config, function, ctypes.byref(pointers), queued


@functools.lru_cache(maxsize=256)
def _for_profilers(cubin: bytes, variant: Variant) -> bytes:
    return cubin_with_paths(cubin, variant.binary.paths)


def _keep(cache: dict[Any, Value], key: object, value: Value) -> Value:
    if len(cache) >= _MOST_PREPARED:
        cache.clear()
    cache[key] = value
    return value


def _pointers_to(values: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    """The array holds on to the values. The driver copies each at launch, by the size of its parameter."""
    return (ctypes.c_char_p * (len(values) + 1))(*values)
