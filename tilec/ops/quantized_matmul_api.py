"""`quantized_matmul`, and its custom op. The kernels are those of `matmul` and `grouped_matmul`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.ops import matmul_op
from tilec.ops.grouped_matmul_api import as_ends, by_rows, grouped_matmul, require_ends
from tilec.ops.kernels.grouped_matmul import grouped_rows
from tilec.ops.kernels.matmul import matmul as factory
from tilec.ops.matmul_api import finished_by_torch, matmul
from tilec.ops.matmul_blocks import PACKED_GROUPED_ROWS, PACKED_ROWS, families, packed_configs, packed_grouped_configs
from tilec.ops.operands import checked_bias, loadable_bias, product_type, require_one_device, with_aligned_rows
from tilec.ops.packing import PackedWeight, coded, dequantized
from tilec.ops.recording import record
from tilec.ops.results import complete, is_wide, needs_gradient, prepare_out, result_type
from tilec.ops.shortcuts import operator_with_shortcuts, with_shortcuts
from tilec.ops.tensors import autocast, described, dtype_name, require, require_halves, require_tensors
from tilec.ops.transforms import is_transformed, refuse_tangents

DENSE = families(factory, packed_configs, PACKED_ROWS)
GROUPED = families(grouped_rows, packed_grouped_configs, PACKED_GROUPED_ROWS)


def quantized_matmul(
    a: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    epilogue: Callable[..., Any] | None = None,
    *,
    offsets: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`matmul(a, weight.dequantize().T, bias, epilogue)` for a weight from `pack_weight`, which stays packed.

    With `offsets` and a weight of [groups, N, K], it is `grouped_matmul` on the rows of `a`.

    It then takes no bias or epilogue. `a` is float16 or bfloat16, and each weight is rounded to that type; a scale for
    a whole row multiplies the float32 sum instead. Scales by group of any other type double the instructions that
    decode.

    Gradients reach `a`, the bias and the tensors that the epilogue reads, but not the scales. The backward pass writes
    the weights out in 16 bits for one product, and so does every call under `torch.func`.
    """
    require(isinstance(weight, PackedWeight), "`weight` must be what `pack_weight` returns")
    return _multiply(a, weight.parts(), weight.shape, bias, epilogue, offsets, out_dtype, out)


@with_shortcuts
def _multiply(
    a: Tensor, parts: tuple[Any, ...], weight_shape: tuple[int, ...], bias: Tensor | None,
    epilogue: Callable[..., Any] | None, offsets: Tensor | None, out_dtype: torch.dtype | None, out: Tensor | None,
) -> Tensor:  # fmt: skip
    require_tensors(a=a, bias=bias, offsets=offsets, out=out)
    a = autocast(a) if out is None else a
    require_halves("quantized_matmul", {"a": a})
    *groups, n, k = weight_shape
    require_one_device("quantized_matmul", a, parts[0], bias, offsets)
    require(a.dim() > 0 and a.shape[-1] == k, f"the rows of `a` must have {k} elements, as the weight's do")
    ends = None
    if groups or offsets is not None:
        require(bool(groups) and a.dim() == 2, "offsets go with a matrix `a` and a weight of [groups, N, K]")
        require(bias is None and epilogue is None, "a grouped product takes no bias and no epilogue")
        ends = as_ends(offsets, groups[0])
    if is_transformed() and out is None:
        plain = dequantized(*parts, k, a.dtype).view(weight_shape).mT
        if groups:
            return grouped_matmul(a, plain, ends, out_dtype=out_dtype)
        return matmul(a, plain, bias, epilogue, out_dtype=out_dtype)

    shape, m, rows = (*a.shape[:-1], n), math.prod(a.shape[:-1]), a.shape[-2] if a.dim() > 1 else 1
    captured: list[Tensor] = []
    text, bias = record(epilogue, 1, 2, captured, a.device), checked_bias(bias, shape, (1, m, n))
    captured = [tensor.to(a.device) for tensor in captured]
    operands, wide = (a.reshape(m, k), *parts, ends), is_wide(out_dtype, a)
    if out is not None:
        prepare_out(out, shape, result_type(a, wide), a, bias, *captured)
        _forward_out(out, *operands, bias, captured, text, rows, wide)
        return out
    if needs_gradient(bias, *captured, a if text else None):
        total = _forward(*operands, None, [], "", rows, True)[None]
        return finished_by_torch(total, bias, text, captured, rows).to(result_type(a, wide)).reshape(shape)
    result: Tensor = _forward(*operands, bias, captured, text, rows, wide)
    return result.view(shape)


@torch.library.custom_op("tilec::quantized_matmul", mutates_args=())
def forward(
    a: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, format: str, group: int, n: int,
    ends: Tensor | None, bias: Tensor | None, captured: Sequence[Tensor], epilogue: str, rows: int, wide: bool,
) -> Tensor:  # fmt: skip
    """Of a matrix. The epilogue counts within each `rows` rows."""
    args = a, codes, scales, zeros, format, group, n, ends, bias, captured, epilogue, rows, wide
    _fill(out := _output(*args), *args)
    return out


@forward.register_fake
def _output(a: Tensor, *others: Any) -> Tensor:
    return a.new_empty((a.shape[0], others[5]), dtype=result_type(a, others[-1]))


def _fill(
    out: Tensor, a: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, format: str, group: int, n: int,
    ends: Tensor | None, bias: Tensor | None, captured: Sequence[Tensor], epilogue: str, rows: int, wide: bool,
) -> None:  # fmt: skip
    (m, k), count = a.shape, codes.shape[0]
    if ends is not None:
        require_ends(ends, m, m > 0)
    if not m:
        return
    a, (bias, kind), (coding, tables) = (
        with_aligned_rows(a[None]),
        loadable_bias(bias),
        coded(scales, zeros, format, group),
    )
    Kind = product_type(max(m, n), count, a, bias, *captured)
    product = Kind(dtype_name(a), bias=kind, epilogue=epilogue, captured=described(captured), wide=wide, coding=coding)
    if ends is None:
        DENSE(m)(
            (product,), {"M": m, "N": n, "K": k}, a, codes, bias, out.view(1, m, n), None, rows, *tables, *captured
        )
    else:
        GROUPED(m // count)((product,), {}, a, codes, ends.contiguous(), out, *tables)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, codes, scales, zeros, format, group, n, ends, bias, captured, epilogue, *_ = inputs
    ctx.save_for_backward(codes, scales, zeros, ends)
    ctx.settings, ctx.captured = (format, group, n, a.shape[1], a.dtype), len(captured)
    ctx.is_linear = not (epilogue or scales.requires_grad or (bias is not None and bias.requires_grad))


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    """The weights are written out for this one product, and are not kept from the forward pass."""
    advice = "Trace or export it with gradients enabled. The scales cannot learn."
    require(ctx.is_linear, "this quantised product has a gradient for `a` alone, and without an epilogue", advice)
    *packed, ends = ctx.saved_tensors
    weights = dequantized(*packed, *ctx.settings)
    d_out = d_out.to(weights.dtype)
    if ends is None:
        d_a = matmul_op.forward(d_out[None], weights, None, [], "", 1, False, False)[0][0]
    else:
        d_a = by_rows(d_out, weights, ends)
    return d_a, *[None] * 8, [None] * ctx.captured, None, None, None


forward.register_autograd(_differentiate, setup_context=_remember)
refuse_tangents(forward)
_forward = operator_with_shortcuts(forward)
_forward_out = complete(forward, _fill, lambda a, *others: 2 * math.prod(a) * others[5])
