"""One description for the tensors of every library."""

from __future__ import annotations

import ctypes
import math
import operator
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec.dtypes import DType, lookup, lookup_coded
from tilec.errors import ArgumentError

HOST = -1
_ANY_ADDRESS = 256  # aligned, and not null
_DLPACK_HOST_KINDS = (1, 3)  # plain and pinned
_DLPACK_GPU_KINDS = (2, 13)  # device and managed
_DLPACK_NAMES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    6: "bool",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
    14: "float8_e8m0fnu",
}
_DLPACK_DEFAULT_STREAM = 1  # the protocol's number for stream 0


@dataclass(slots=True)
class Array:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: int  # a GPU's number, or HOST
    owner: Any  # keeps the memory alive; on the host, a numpy array over it

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def element_bytes(self) -> int:
        """Read from the type's name, since a tensor that is passed as a pointer may be of any."""
        bits = re.search(r"\d+", self.dtype)
        return max(int(bits[0]) // 8, 1) if bits else 1


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first to the last, gaps included."""
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def is_torch(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_cupy(value: object) -> bool:
    return (cupy := sys.modules.get("cupy")) is not None and isinstance(value, cupy.ndarray)


def is_jax(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_traced(value: object) -> bool:
    """Whether it stands for a JAX array whose values are yet to come."""
    return is_jax(value) and isinstance(value, sys.modules["jax"].core.Tracer)


def is_tensor(value: object) -> bool:
    return isinstance(value, Array) or hasattr(value, "__dlpack_device__") or is_jax(value)


def outline(value: Any) -> Array:
    """A row-major, aligned tensor of the same shape and type, with no memory."""
    return Array(_ANY_ADDRESS, tuple(value.shape), row_major(value.shape), str(value.dtype), 0, None)


def device_of(value: Any, name: str) -> int:
    if isinstance(value, Array):
        return value.device
    if isinstance(value, np.ndarray):
        return HOST
    if is_traced(value):
        return HOST if sys.modules["jax"].default_backend() == "cpu" else 0
    if is_torch(value):
        if value.is_cuda or value.is_cpu:
            return int(value.get_device())
        where = str(value.device)
    else:
        kind, index = value.__dlpack_device__()
        if kind in _DLPACK_HOST_KINDS or kind in _DLPACK_GPU_KINDS:
            return HOST if kind in _DLPACK_HOST_KINDS else int(index)
        where = f"a device of DLPack type {int(kind)}"
    raise ArgumentError(f"`{name}` is on {where}; a kernel runs on CUDA devices, or simulated on the CPU")


def describe(value: Any, name: str, device: int, stream: int | None) -> Array:
    """`stream` is where the kernel will run; None says that it is the current one of the tensor's own library."""
    if isinstance(value, Array):
        return value
    if is_traced(value):
        return outline(value)
    try:
        if is_torch(value):
            require_storage(value, name)
        if device == HOST:
            array = _as_numpy(value)
            return _from_numpy_like(array, array.__array_interface__["data"][0], device, name)
        if is_torch(value):
            dtype = str(value.dtype).removeprefix("torch.")
            return Array(value.data_ptr(), tuple(value.shape), value.stride(), dtype, device, value)
        if stream is None:
            return _from_numpy_like(value, value.data.ptr, device, name)
        return _from_capsule(value.__dlpack__(stream=stream or _DLPACK_DEFAULT_STREAM), device)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"the memory of `{name}` cannot be reached: {error}") from None


def require_storage(tensor: Any, name: str) -> None:
    """torch lets a storage be freed or shrunk under its views, as sharded training does with parameters."""
    if elements := reach(tensor.shape, tensor.stride()):
        needed, held = (tensor.storage_offset() + elements) * tensor.element_size(), tensor.untyped_storage().nbytes()
        if held < needed:
            problem = f"`{name}` needs {needed:,} bytes of its storage, which has only {held:,}"
            raise ArgumentError(problem, None, "The storage was freed or resized. Restore it before the call.")


def _from_numpy_like(array: Any, address: int, device: int, name: str) -> Array:
    size = array.itemsize
    if any(stride % size for stride, n in zip(array.strides, array.shape, strict=True) if n > 1):
        raise ArgumentError(f"the strides of `{name}`, {array.strides} bytes, are not whole elements of {size} bytes")
    strides = tuple(stride // max(size, 1) for stride in array.strides)
    return Array(address, array.shape, strides, str(array.dtype), device, array)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    if not is_torch(value):
        return np.from_dlpack(value)
    if lookup_coded(value.dtype):
        return value.detach().view(sys.modules["torch"].uint8).numpy()
    if (dtype := lookup(value.dtype)) is None:
        return value.detach().numpy()
    return value.detach().view(getattr(sys.modules["torch"], f"int{dtype.bits}")).numpy().view(dtype.as_numpy())


def as_torch(array: Any, dtype: DType) -> Any:
    """A CPU tensor over a numpy array's memory, also for the types that torch does not take from numpy."""
    return sys.modules["torch"].from_numpy(array.view(f"int{8 * dtype.bytes}")).view(dtype.as_torch())


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )  # fmt: skip


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _from_capsule(capsule: object, device: int) -> Array:
    """The capsule is only read, not consumed, so it still frees the tensor when it goes."""
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape = tuple(tensor.shape[dim] for dim in range(tensor.ndim))
    strides = tuple(tensor.strides[dim] for dim in range(tensor.ndim)) if tensor.strides else row_major(shape)
    dtype = _DLPACK_NAMES.get(tensor.code, f"DLPack type {tensor.code}").format(tensor.bits)
    if tensor.lanes != 1:
        dtype += f"x{tensor.lanes}"
    return Array(tensor.data + tensor.byte_offset, shape, strides, dtype, device, capsule)
