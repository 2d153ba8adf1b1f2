"""The library that lends a GPU call its stream, and the memory of its outputs."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tilec.dtypes import BY_NAME, DType
from tilec.runtime import memory
from tilec.runtime.arrays import Array, is_cupy, is_torch, reach

Shape = tuple[int, ...]


class Framework(Protocol):
    def stream(self, device: int) -> int:
        """The handle of the calling thread's current stream."""

    def allocator(self, shape: Shape, strides: Shape, dtype: DType, device: int) -> Callable[[], Any]:
        """A function that makes one such tensor, uninitialised."""

    def address(self, tensor: Any) -> int: ...


class Torch:
    def stream(self, device: int) -> int:
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device))

    def allocator(self, shape: Shape, strides: Shape, dtype: DType, device: int) -> Callable[[], Any]:
        torch = sys.modules["torch"]
        place = torch.device("cuda", device)
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype.as_torch(), device=place)

    def address(self, tensor: Any) -> int:
        return int(tensor.data_ptr())


class CuPy:
    def stream(self, device: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)

    def allocator(self, shape: Shape, strides: Shape, dtype: DType, device: int) -> Callable[[], Any]:
        cupy = sys.modules["cupy"]

        def allocate() -> Any:
            with cupy.cuda.Device(device):
                storage = cupy.cuda.alloc(reach(shape, strides) * dtype.bytes)
                return cupy.ndarray(shape, dtype.as_numpy(), storage, tuple(n * dtype.bytes for n in strides))

        return allocate

    def address(self, tensor: Any) -> int:
        return int(tensor.data.ptr)


class Driver:
    def stream(self, device: int) -> int:
        return 0

    def allocator(self, shape: Shape, strides: Shape, dtype: DType, device: int) -> Callable[[], Any]:
        return functools.partial(memory.allocate, shape, strides, BY_NAME[str(dtype.as_numpy())], device)

    def address(self, tensor: Any) -> int:
        return int(tensor.address)


TORCH, CUPY, DRIVER = Torch(), CuPy(), Driver()


def framework_for(args: Sequence[object], returns_tensors: bool) -> Framework:
    """That of the arguments. Tensors of any other library, or none at all, borrow torch where it can serve."""
    if any(map(is_torch, args)):
        return TORCH
    if any(map(is_cupy, args)):
        return CUPY
    if any(isinstance(arg, Array) for arg in args):
        return DRIVER
    if (returns_tensors or "torch" in sys.modules) and importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        if torch.cuda.is_available():
            torch.cuda.init()
            return TORCH
    return DRIVER
