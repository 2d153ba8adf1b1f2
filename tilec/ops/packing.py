"""`pack_weight`, which puts quantised weights in the order of `kernels/packed.py`, and what it returns."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilec.math import cdiv
from tilec.ops.blocks import Family
from tilec.ops.kernels.dequantize import dequantize
from tilec.ops.kernels.packed import FORMATS, PANEL_ROWS, Coding, Format, place
from tilec.ops.microscaled import SCALES, unswizzled
from tilec.ops.operands import product_type, require_one_device
from tilec.ops.tensors import HALVES, broadcasts_to, dtype_name, require, require_tensors

DEQUANTIZE = Family(dequantize, lambda *_: [{}])
_CODE_TYPES = {
    "int4": (torch.uint8,),
    "int8": (torch.int8,),
    "mxfp4": (torch.float4_e2m1fn_x2, torch.uint8),
    "nvfp4": (torch.float4_e2m1fn_x2, torch.uint8),
    "mxfp8": (torch.float8_e4m3fn,),
    "float8_e4m3fn": (torch.float8_e4m3fn,),
    "float8_e5m2": (torch.float8_e5m2,),
}
_DECODED_AS = {"nvfp4": "mxfp4", "mxfp8": "float8_e4m3fn"}  # only their scales differ
_SCALE_TYPES = {"mxfp4": torch.float8_e8m0fnu, "mxfp8": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}
_LEAST_GROUP = 16


class PackedWeight(torch.nn.Module):
    """What `pack_weight` returns. Its tensors are buffers, so a model that holds it moves and saves them.

    `shape` is the weight's, [N, K] or [groups, N, K].
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None

    def __init__(
        self, format: str, shape: Sequence[int], group: int, codes: Tensor, scales: Tensor, zeros: Tensor | None
    ) -> None:
        super().__init__()
        self.format, self.shape, self.group = format, tuple(shape), group
        for name, tensor in (("codes", codes), ("scales", scales), ("zeros", zeros)):
            self.register_buffer(name, tensor)

    def extra_repr(self) -> str:
        return f"{self.format}, shape={self.shape}, group_size={self.group or self.shape[-1]}"

    def parts(self) -> tuple[Tensor, Tensor, Tensor | None, str, int, int]:
        """As the custom ops take it."""
        return (
            self.codes,
            self.scales,
            self.zeros,
            _DECODED_AS.get(self.format, self.format),
            self.group,
            self.shape[-2],
        )

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The weights, each rounded to float16 or bfloat16."""
        require(dtype in HALVES, "weights are dequantised to float16 or bfloat16")
        weights: Tensor = dequantized(*self.parts(), self.shape[-1], dtype)
        return weights.view(self.shape)


def pack_weight(
    codes: Tensor, scales: Tensor, zeros: Tensor | None = None, *, format: str, group_size: int | None = None,
    swizzled: bool = False, tensor_scale: Tensor | None = None,
) -> PackedWeight:  # fmt: skip
    """Prepares a quantised weight of [N, K] or [groups, N, K] for `quantized_matmul`, once. It does not quantise.

    A weight is `code * scale`, and in "int4" `(code - zero) * scale`. The packed order is the same on every card.

    Args:
        codes: Finite values of the format's own type. 4-bit codes come two to a byte, the low half first, in uint8 or
            float4_e2m1fn_x2. Those of "int4" run from 0 to 15.
        scales: [..., N, K / group_size], or one element. Those of "mxfp4" and "mxfp8" are float8_e8m0fnu, and those of
            "nvfp4" float8_e4m3fn, or the bytes in uint8. They are stored as bfloat16.
        zeros: For "int4", integers from 0 to 15 that broadcast like the scales. They default to 8.
        format: "int4", "mxfp4", "nvfp4", "mxfp8", "int8", "float8_e4m3fn" or "float8_e5m2".
        group_size: So many codes along K share a scale: a whole row, or a power of two from 16 up. It is needed only if
            it does not divide K.
        swizzled: The 8-bit scales are in the order that `torch._scaled_mm` takes.
        tensor_scale: One float for each matrix. Its scales are multiplied by it, and then stored as float32.
    """
    require_tensors(codes=codes, scales=scales, zeros=zeros, tensor_scale=tensor_scale)
    require(format in _CODE_TYPES, f"the format must be one of {', '.join(_CODE_TYPES)}, not {format!r}")
    require_one_device("pack_weight", codes, scales, zeros, tensor_scale)
    types, stored = _CODE_TYPES[format], FORMATS[_DECODED_AS.get(format, format)]
    require(codes.dtype in types, f"{format} codes must be {' or '.join(map(str, types))}, not {codes.dtype}")
    require(codes.dim() in (2, 3) and codes.numel() > 0, "codes must be a matrix or a stack of them, and not empty")
    unsigned = _unsigned(codes.detach(), stored)
    *outer, k = unsigned.shape

    require(not swizzled or format in _SCALE_TYPES, f"only the scales of {', '.join(_SCALE_TYPES)} come swizzled")
    if narrow := _SCALE_TYPES.get(format):
        wanted = f"{format} scales must be {str(narrow).removeprefix('torch.')} or uint8"
        require(scales.dtype in (narrow, torch.uint8), wanted)
        if swizzled:
            group_size = group_size or SCALES[narrow]
            scales = unswizzled(scales, outer, cdiv(k, group_size))
        scales = scales.view(narrow).to(torch.bfloat16).abs()  # exact, and ready to multiply by
    require(scales.dtype in (*HALVES, torch.float32), "scales must be float16, bfloat16 or float32")
    if tensor_scale is not None:
        is_one_each = tensor_scale.numel() in (1, math.prod(outer[:-1])) and tensor_scale.is_floating_point()
        require(is_one_each, "tensor_scale must have one float, or one for each matrix")
        scales = scales.float() * tensor_scale.float().reshape([-1, 1, 1] if tensor_scale.numel() > 1 else [])
    if group_size is None:
        count = scales.shape[-1] if scales.numel() > 1 else 1
        require(k % count == 0, f"{count} scales do not divide a row of {k} codes", "Pass `group_size`.")
        group_size = k // count
    is_usual = group_size >= _LEAST_GROUP and group_size.bit_count() == 1
    require(is_usual or group_size >= k, f"a group must be a whole row, or a power of two from 16 up, not {group_size}")
    shape = *outer, cdiv(k, group_size)
    if zeros is not None:
        require(format == "int4", f"{format} has no zero points")
        is_integer = not (zeros.is_floating_point() or zeros.is_complex())
        require(is_integer and bool(((zeros >= 0) & (zeros < 16)).all()), "zeros must be integers from 0 to 15")
        zeros = _table("zeros", zeros.to(torch.uint8), shape)
    group = group_size if group_size < k else 0
    words = _panels(unsigned.reshape(-1, outer[-1], k), stored)
    return PackedWeight(format, unsigned.shape, group, words, _table("scales", scales.detach(), shape), zeros)


def _unsigned(codes: Tensor, format: Format) -> Tensor:
    """A byte for each code."""
    bits = codes.view(torch.uint8)
    if format.bits == 4:
        return torch.stack([bits & 15, bits >> 4], -1).flatten(-2)
    if not format.exponent_bits:
        return bits ^ 128
    require(bool(codes.half().isfinite().all()), "the codes must be finite", "Clamp the weights before the cast.")
    return bits


def _panels(codes: Tensor, format: Format) -> Tensor:
    _, n, k = codes.shape
    padded = F.pad(codes, (0, -k % format.depth, 0, -n % PANEL_ROWS))
    panels = padded.unflatten(2, (-1, format.depth)).unflatten(1, (-1, PANEL_ROWS)).permute(0, 3, 1, 2, 4).flatten(3)
    word, shift = place(format, torch.arange(PANEL_ROWS)[:, None], torch.arange(format.depth))
    ordered = panels[..., (word * 32 + shift).flatten().argsort()]
    if format.bits == 4:
        ordered = ordered[..., ::2] | ordered[..., 1::2] << 4
    return ordered.contiguous().view(torch.int32)


def _table(name: str, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As [groups, K / group, N], with rows that TMA can load."""
    fits = broadcasts_to(values, shape) and (values.numel() == 1 or values.dim() == len(shape))
    require(fits, f"{name} must have one element or the shape {shape}, not {tuple(values.shape)}")
    table = values.expand(shape).reshape(-1, *shape[-2:]).mT
    return F.pad(table, (0, -shape[-2] % PANEL_ROWS)).contiguous()


def coded(scales: Tensor, zeros: Tensor | None, format: str, group: int) -> tuple[Coding, list[Tensor]]:
    """What a kernel is built for, and the tables that it takes."""
    return Coding(format, group, dtype_name(scales), zeros is not None), [scales] if zeros is None else [scales, zeros]


@torch.library.custom_op("tilec::dequantize", mutates_args=())
def dequantized(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, format: str, group: int, n: int, k: int, dtype: torch.dtype
) -> Tensor:
    """[groups, N, K]."""
    out = _weights(codes, scales, zeros, format, group, n, k, dtype)
    coding, tables = coded(scales, zeros, format, group)
    DEQUANTIZE((product_type(n, codes.shape[0])(dtype_name(out), coding=coding),), {}, codes, out, *tables)
    return out


@dequantized.register_fake
def _weights(codes: Tensor, *others: Any) -> Tensor:
    *_, n, k, dtype = others
    return codes.new_empty((codes.shape[0], n, k), dtype=dtype)
