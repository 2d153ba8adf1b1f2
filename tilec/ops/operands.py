"""Puts the tensors of a matrix product in the forms that its kernels take, without a copy where that can be."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tilec.hardware.targets import MAX_GRID, VECTOR_BYTES
from tilec.math import round_up
from tilec.ops.kernels.product import HugeProduct, Product
from tilec.ops.tensors import broadcasts_to, dtype_name, require

_LINE_BYTES = 128
_SMALLEST_TILE = 32  # along a size that is long enough to matter here
_MOST_PARTS = 4


def stored(matrices: Tensor) -> tuple[Tensor, bool]:
    """[batch, rows, columns] or its transpose, whichever has contiguous rows; and whether it is the transpose."""
    is_transposed = matrices.stride(1) == 1 and (matrices.stride(2) != 1 or matrices.shape[2] == 1)
    return with_aligned_rows(matrices.mT if is_transposed else matrices), is_transposed


def with_aligned_rows(matrices: Tensor) -> Tensor:
    """As TMA can load them. A copy with padded rows costs less than loading them by any other means."""
    matrices = matrices[:1] if matrices.stride(0) == 0 else matrices
    (count, rows, columns), (stride, pitch, step) = matrices.shape, matrices.stride()
    unit = VECTOR_BYTES // matrices.element_size()
    padded = round_up(columns, unit)
    pitch = pitch if rows > 1 else padded
    stride = stride if count > 1 else padded
    if (
        (step == 1 or columns == 1)
        and pitch
        and not (pitch % unit or stride % unit or matrices.data_ptr() % VECTOR_BYTES)
    ):
        strides = stride, pitch, 1
        return matrices if matrices.stride() == strides else matrices.as_strided(matrices.shape, strides)
    return with_aligned_rows(matrices.new_empty((count, rows, padded))[..., :columns].copy_(matrices))


def product_type(size: int, layers: int, *tensors: Tensor | None) -> type[Product]:
    """Huge if the tiles along `size`, or so many layers of them, might overfill a grid, or a stride needs 64 bits."""
    if size // _SMALLEST_TILE + layers * _MOST_PARTS > MAX_GRID[1]:
        return HugeProduct
    for tensor in tensors:
        if tensor is not None and max((0, *tensor.stride(), *tensor.shape)) >= 2**31:
            return HugeProduct
    return Product


def skew(matrices: Tensor) -> int:
    """The bytes to which its rows are aligned, or 0 if to whole cache lines. The best block shape depends on it."""
    return math.gcd(matrices.stride(1) * matrices.element_size(), _LINE_BYTES) % _LINE_BYTES


def with_some_depth(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Zeros stand for operands whose K is 0."""
    if a.shape[-1]:
        return a, b
    return a.new_zeros((*a.shape[:-1], VECTOR_BYTES)), b.new_zeros((*b.shape[:-2], VECTOR_BYTES, b.shape[-1]))


def checked_bias(bias: Tensor | None, shape: tuple[int, ...], stacked: tuple[int, int, int]) -> Tensor | None:
    """A bias for a result of this shape, as [N] if that will do, and otherwise in the shape `stacked`."""
    if bias is None:
        return None
    fits = broadcasts_to(bias, shape)
    require(fits and bias.is_floating_point(), "bias must be a float tensor that broadcasts to the result")
    if (bias.dim() == 1 and len(shape) > 0 and shape[-1] == stacked[2]) or bias.dim() == 0:
        return bias.expand(stacked[2])
    return bias.expand(shape).reshape(stacked)


def loadable_bias(bias: Tensor | None) -> tuple[Tensor | None, tuple[str, int] | None]:
    """The bias with contiguous rows, and its description."""
    if bias is None:
        return None, None
    is_whole = bias.stride(-1) == 1
    return bias if is_whole else bias.clone(memory_format=torch.contiguous_format), (dtype_name(bias), bias.dim())


def require_one_device(operation: str, *tensors: Tensor | None) -> None:
    devices = [tensor.device for tensor in tensors if tensor is not None]
    require(all(device == devices[0] for device in devices), f"{operation} takes tensors on one device")
