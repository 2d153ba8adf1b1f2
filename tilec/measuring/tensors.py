"""Small operations on numpy arrays and torch tensors, which checking and timing share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.errors import ArgumentError
from tilec.runtime.arrays import is_torch, reach


class SupplyError(ArgumentError, ValueError):
    """An input cannot be made up. It is a ValueError too, which is what TileLang programs catch."""


def require_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise SupplyError("profiling needs torch", None, "Install it with: pip install 'tilec[torch]'") from None
    return torch


def poison_byte(is_float: bool) -> int:
    """Fills an output before a check: a NaN that no arithmetic gives, an unlikely integer, or no valid bool."""
    return 0xFF if is_float else 0xA5


def bits_of(tensor: Any) -> Any:
    """A view as integers of the same width."""
    return tensor.view(getattr(require_torch(), f"int{8 * tensor.element_size()}"))


def span_of(array: NDArray[Any]) -> NDArray[Any]:
    """All its memory from the first element to the last, as one row."""
    bits = array.view(f"u{array.itemsize}")
    flat = np.lib.stride_tricks.as_strided(bits, (reach(array.shape, strides_of(array)),), (array.itemsize,))
    return flat.view(array.dtype)


def strides_of(array: NDArray[Any]) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


def strided_copy(tensor: Any) -> Any:
    """A copy with the same strides, which a kernel may insist on."""
    if tensor is None or isinstance(tensor, int):
        return tensor
    if is_torch(tensor):
        span = tensor.detach().as_strided([reach(tensor.shape, tensor.stride())], [1])
        return span.clone().as_strided(tensor.shape, tensor.stride())
    if isinstance(tensor, np.ndarray) and not tensor.flags.c_contiguous and min(tensor.strides) >= 0:
        return np.ndarray(tensor.shape, tensor.dtype, span_of(tensor).view(np.uint8).copy(), strides=tensor.strides)
    return tensor.copy()


def listed(result: Any) -> list[Any]:
    """What a kernel or a reference returns, as a list."""
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
