"""A kernel function loaded on one card: how many of its blocks fit, and which tile counter a launch gets."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilec.errors import ResourceError
from tilec.ir.launch import TILE_COUNTERS, Launch
from tilec.runtime import driver

NO_COUNTER = -1
_NEVER_CAPTURED = (0, 1)  # the two handles of the legacy default stream
_PER_THREAD_STREAM = 2  # one handle for many streams


class Function:
    """It is never unloaded, since a CUDA graph may hold it. Its module, and so its counters, are its own."""

    def __init__(self, card: driver.Device, cubin: bytes, entry: str, shared_bytes: int) -> None:
        cuda = driver.bindings()
        self._card, self._is_capturing = card, cuda.cuStreamIsCapturing
        with self._beside_capture():
            self.handle = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", cubin), entry.encode())
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", self.handle, limit, shared_bytes)
        self._resident: dict[object, int] = {}
        self._unused_slots = itertools.count()
        self._slots = {_PER_THREAD_STREAM: NO_COUNTER}

    @contextmanager
    def _beside_capture(self) -> Iterator[None]:
        """Loading allocates, which a graph capture in progress would otherwise take as a breach."""
        relaxed = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self._card.current():
            mode = driver.call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                driver.call("cuThreadExchangeStreamCaptureMode", mode)

    def resident_blocks(self, launch: Launch) -> int:
        key = launch.threads, launch.cluster
        if key not in self._resident:
            with self._beside_capture():
                self._resident[key] = self._count_resident(launch)
        return self._resident[key]

    def _count_resident(self, launch: Launch) -> int:
        size = math.prod(launch.cluster)
        if size > 1:
            config = _config(launch, launch.cluster, 0, [_cluster_attribute(launch)])
            blocks = size * int(driver.call("cuOccupancyMaxActiveClusters", self.handle, config))
        else:
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            each = int(driver.call(query, self.handle, launch.threads, launch.shared_bytes))
            blocks = each * self._card.multiprocessors
        if not blocks:
            unit = f"cluster of {size} blocks" if size > 1 else "block"
            needs = f"{launch.threads} threads and {launch.shared_bytes:,} bytes of shared memory"
            raise ResourceError(f"{self._card.name} has no room for one {unit} with {needs}", launch.loc)
        return blocks

    def counter_slot(self, stream: int) -> int:
        """Launches on one stream follow each other and can share a counter. A graph may be replayed on any stream."""
        if stream not in _NEVER_CAPTURED:
            status, capturing = self._is_capturing(stream)
            if status:  # the thread may have no context
                with self._card.current():
                    capturing = driver.call("cuStreamIsCapturing", stream)
            if capturing:
                return self._fresh_slot()
        slot = self._slots.get(stream)
        return self._slots.setdefault(stream, self._fresh_slot()) if slot is None else slot

    def _fresh_slot(self) -> int:
        slot = next(self._unused_slots)
        return slot if slot < TILE_COUNTERS else NO_COUNTER


load_function = functools.cache(Function)


def launch_config(launch: Launch, grid: Sequence[int], stream: int) -> Any:
    attributes = []
    if math.prod(launch.cluster) > 1:
        attributes.append(_cluster_attribute(launch))
    if launch.cooperative:
        attributes.append(_attribute("COOPERATIVE"))
        attributes[-1].value.cooperative = 1
    elif launch.dependent_launch:  # beside its predecessor, a cooperative grid might not fit
        attributes.append(_attribute("PROGRAMMATIC_STREAM_SERIALIZATION"))
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    return _config(launch, grid, stream, attributes)


def _config(launch: Launch, grid: Sequence[int], stream: int, attributes: list[Any]) -> Any:
    cuda = driver.bindings()
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes, config.hStream = launch.shared_bytes, cuda.CUstream(stream)
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _attribute(name: str) -> Any:
    cuda = driver.bindings()
    attribute = cuda.CUlaunchAttribute()
    attribute.id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute


def _cluster_attribute(launch: Launch) -> Any:
    attribute = _attribute("CLUSTER_DIMENSION")
    extents = attribute.value.clusterDim
    extents.x, extents.y, extents.z = launch.cluster
    return attribute
