"""Tensors on their way to a worker. The user's own are only ever read."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.dtypes import BY_NAME, DType, lookup
from tilec.errors import ArgumentError
from tilec.hardware.targets import VECTOR_BYTES
from tilec.measuring.inputs import TensorSupplyType, make_tensor
from tilec.measuring.tensors import poison_byte, require_torch
from tilec.runtime import memory
from tilec.runtime.arrays import HOST, describe, device_of, is_torch, reach, row_major


@dataclass(frozen=True, eq=False)
class Packed:
    """A tensor's geometry, with its bytes or with how to make them up. One with neither is an output."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    skew: int = 0  # bytes by which it is misaligned, which a kernel's variant depends on
    content: NDArray[np.uint8] | TensorSupplyType | None = None

    @property
    def nbytes(self) -> int:
        return reach(self.shape, self.strides) * self.dtype.bytes

    def raw(self, device: str) -> Any:
        """Its bytes, as a new torch tensor. An output's are poisoned."""
        torch = require_torch()
        raw = torch.full((self.skew + self.nbytes,), poison_byte(self.dtype.is_float), dtype=torch.uint8, device=device)
        if isinstance(self.content, TensorSupplyType) and self.nbytes:
            made = make_tensor([self.nbytes // self.dtype.bytes], self.dtype, self.content)
            raw[self.skew :] = made.view(torch.uint8)
        elif isinstance(self.content, np.ndarray):
            raw[self.skew :] = torch.from_numpy(self.content)
        return raw

    def over(self, raw: Any) -> Any:
        return raw[self.skew :].view(self.dtype.as_torch()).as_strided(self.shape, self.strides)

    def tensor(self, device: str) -> Any:
        return self.over(self.raw(device))


def pack(tensor: Any, name: str) -> Packed:
    """A copy in host memory of any library's tensor."""
    device = device_of(tensor, name)
    if is_torch(tensor):
        if (dtype := lookup(tensor.dtype)) is None:
            raise ArgumentError(f"{name} has dtype {tensor.dtype}, which tilec does not know")
        span = tensor.detach().as_strided([reach(tensor.shape, tensor.stride())], [1])
        content = span.to("cpu", copy=True).view(sys.modules["torch"].uint8).numpy()
        return Packed(tuple(tensor.shape), tensor.stride(), dtype, tensor.data_ptr() % VECTOR_BYTES, content)
    array = describe(tensor, name, device, 0)
    values = array.owner if device == HOST else memory.download(array)
    strides = array.strides if min(array.strides, default=0) >= 0 else row_major(array.shape)
    flat = np.zeros(reach(array.shape, strides), values.dtype)
    np.ndarray(array.shape, flat.dtype, flat, strides=[step * flat.itemsize for step in strides])[...] = values
    return Packed(array.shape, strides, BY_NAME[array.dtype], array.address % VECTOR_BYTES, flat.view(np.uint8))
