"""The CUDA driver, through cuda-python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilec.errors import DeviceError
from tilec.hardware.tensor_maps import MAP_BYTES, Im2colArguments, MapArguments, mended
from tilec.toolchain.tools import DRIVER_LIBRARY

_OLDEST_CUDA = 12000
_ON_THE_HOST = "Without a GPU, pass numpy arrays or CPU tensors: the kernel then runs in the simulator."
_NEWER_DRIVER = "CUDA 13 needs NVIDIA's driver 580 or later; with an older one, use nvcc 12 and cuda-bindings 12."
_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "No GPU is visible: see CUDA_VISIBLE_DEVICES and nvidia-smi.",
    "CUDA_ERROR_INVALID_IMAGE": _NEWER_DRIVER,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _NEWER_DRIVER,
    **dict.fromkeys(
        (f"CUDA_ERROR_{fault}" for fault in ("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "ILLEGAL_INSTRUCTION", "ASSERT")),
        "An earlier kernel faulted, and this process cannot use the GPU again. kernel.simulate(...) names the line.",
    ),
}


@functools.cache
def _start() -> tuple[Any, DeviceError | None]:
    try:
        ctypes.CDLL(DRIVER_LIBRARY)  # much quicker than importing the bindings to learn that it is missing
    except OSError as error:
        searched = (
            f"Searched the system's libraries and LD_LIBRARY_PATH ({os.environ.get('LD_LIBRARY_PATH', 'unset')})."
        )
        return None, DeviceError(f"NVIDIA's driver was not found: {error}", None, searched, _NEWER_DRIVER)
    module = importlib.import_module("cuda.bindings.driver")
    try:
        (status,) = module.cuInit(0)
    except RuntimeError as error:
        return None, DeviceError(f"NVIDIA's driver could not be loaded: {error}", None, _NEWER_DRIVER)
    return (None, failure("cuInit", status)) if status else (module, None)


def is_available() -> bool:
    return _start()[1] is None


def bindings() -> Any:
    """`cuda.bindings.driver`, initialised."""
    module, problem = _start()
    if problem:
        raise DeviceError(problem.message, None, *problem.notes, _ON_THE_HOST)
    return module


@functools.cache
def kernel_launcher() -> Callable[..., int]:
    """cuLaunchKernelEx itself, on pointers. The bindings would convert its arguments again at each launch."""
    cuda, address, name = bindings(), ctypes.c_void_p(), b"cuLaunchKernelEx"
    find = ctypes.CDLL(DRIVER_LIBRARY).cuGetProcAddress_v2
    status = find(name, ctypes.byref(address), _OLDEST_CUDA, ctypes.c_uint64(0), None)
    if status or not address.value:
        raise failure("finding cuLaunchKernelEx", cuda.CUresult(status or cuda.CUresult.CUDA_ERROR_NOT_FOUND))
    return ctypes.CFUNCTYPE(ctypes.c_int)(address.value)  # with no prototype, ctypes checks no argument


def failure(action: str, status: Any) -> DeviceError:
    advice = [_ADVICE[status.name]] if status.name in _ADVICE else []
    return DeviceError(f"{action} failed with {status.name} ({int(status)})", None, *advice)


def call(name: str, *args: object) -> Any:
    """Calls a driver function, and returns its result if it has one."""
    status, *results = getattr(bindings(), name)(*args)
    if status:
        raise failure(name, status)
    return results[0] if results else None


@dataclass(frozen=True, eq=False)
class Device:
    index: int
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most that one block can ask for
    multiprocessors: int
    handle: Any

    @property
    def arch(self) -> str:
        major, minor = self.capability
        return f"sm_{major}{minor}" + ("a" if major >= 9 else "")

    @functools.cached_property
    def _context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self.handle)  # the one that torch and CuPy use

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the calling thread's device, for a while."""
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            bindings().cuCtxPopCurrent()


@functools.cache
def device(index: int) -> Device:
    handle = call("cuDeviceGet", index)

    def attribute(name: str) -> int:
        key = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, handle))

    return Device(
        index,
        call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(),
        (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        attribute("MULTIPROCESSOR_COUNT"),
        handle,
    )


def current_device() -> Device:
    """The device that this thread works on, or else the first."""
    return device(int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0)


def encode_tensor_map(card: Device, given: MapArguments) -> bytes:
    return map_encoder(card, replace(given, address=0))(given.address)


@functools.lru_cache(maxsize=1024)
def map_encoder(card: Device, fields: MapArguments) -> Callable[[int], bytes]:
    """From an address to the map with these other fields. Converting them costs more than the driver's own work."""
    cuda = bindings()
    dtype = cuda.CUtensorMapDataType(fields.dtype)
    name = "cuTensorMapEncodeTiled"
    box: list[Any] = [[cuda.cuuint32_t(n) for n in fields.box]]
    if isinstance(fields, Im2colArguments):
        name, box = "cuTensorMapEncodeIm2col", [list(fields.corners[:2]), list(fields.corners[2:]), *fields.box[:2]]
    rest = (
        [cuda.cuuint64_t(n) for n in fields.dims],
        [cuda.cuuint64_t(n) for n in fields.strides or (0,)],  # an empty list would arrive as a null pointer
        *box,
        [cuda.cuuint32_t(n) for n in fields.element_strides],
        cuda.CUtensorMapInterleave(fields.interleave),
        cuda.CUtensorMapSwizzle(fields.swizzle),
        cuda.CUtensorMapL2promotion(fields.l2),
        cuda.CUtensorMapFloatOOBfill(fields.oob_fill),
    )

    @functools.lru_cache(maxsize=128)
    def encode(address: int) -> bytes:
        with card.current():
            status, encoded = getattr(cuda, name)(dtype, fields.rank, address, *rest)
        if status:
            raise failure(f"{name} with {replace(fields, address=address)}", status)
        return mended(ctypes.string_at(encoded.getPtr(), MAP_BYTES), fields, card.capability[0])

    return encode
