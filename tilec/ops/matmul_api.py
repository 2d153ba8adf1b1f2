"""`matmul` and `gated_matmul`: they check a call, and put it in the terms of the custom ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilec.ops import matmul_op
from tilec.ops.operands import checked_bias, require_one_device
from tilec.ops.recording import record
from tilec.ops.replaying import replay
from tilec.ops.results import is_wide, needs_gradient, prepare_out, result_type
from tilec.ops.shortcuts import operator_with_shortcuts, with_shortcuts
from tilec.ops.tensors import aligned_sizes, autocast, broadcast, require, require_halves, require_tensors
from tilec.ops.transforms import is_transformed

_SILU = record(torch.nn.functional.silu, 1, 0, [])
_forward, _gated = map(operator_with_shortcuts, (matmul_op.forward, matmul_op.gated))


@with_shortcuts
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    epilogue: Callable[..., Any] | None = None,
    *,
    deterministic: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`epilogue(torch.matmul(a, b) + bias, row, column)` on float16 or bfloat16, summed in float32 and rounded once.

    An operand is read in place if its rows or its columns are contiguous and start at multiples of 16 bytes; any other
    is copied. M, N and K may be up to 2^29. Where the tiles are too few to fill the card, up to 32 blocks share each
    one's K, and a second kernel adds their parts in a fixed order.

    Gradients reach `a`, `b`, the bias and the tensors that the epilogue reads. The epilogue's input is then stored: in
    the result's type if it bends only at zero, and otherwise in float32, since rounding could move it across a kink.
    The gradient of one matrix that serves a whole batch is summed in float32. Under any other broadcast, or
    `torch.func`, its terms are rounded first.

    Args:
        bias: A float tensor that broadcasts to the result: a vector, or a whole residual.
        epilogue: A Python function of one element. Its row and column count within each matrix of a batch.
        deterministic: Refuses a gradient for a tensor that the epilogue reads, the only sum whose order varies.
            `torch.use_deterministic_algorithms(True)` does the same.
        out_dtype: `torch.float32` returns the sums unrounded. Their gradient is rounded to the operands' type.
        out: Is written and returned; an empty one is resized. It may have any strides and overlap any argument, but is
            written directly only if it is contiguous, aligned and apart. As in torch, autocast skips such a call, and
            it has no derivative.
    """
    require_tensors(a=a, b=b, bias=bias, out=out)
    if out is None:
        a, b = autocast(a), autocast(b)
    require_halves("matmul", {"a": a, "b": b})
    require_one_device("matmul", a, b, bias)
    require(a.dim() > 0 and b.dim() > 0, "a and b need at least one dimension each")
    left, right = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    require_same_depth(left, right)
    sides = aligned_sizes(left.shape[:-2], right.shape[:-2])
    require(all(x == y or x == 1 or y == 1 for x, y in sides), "the batch dimensions of a and b do not broadcast")
    outer, (m, k), n = broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2:], right.shape[-1]
    batch, shape = math.prod(outer), (*outer, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))
    if math.prod(right.shape[:-2]) == 1:  # one matrix serves the batch, whose rows are stacked
        left, right = left.reshape(1, batch * m, k), right.reshape(1, k, n)
    elif math.prod(left.shape[:-2]) == 1 and not is_transformed():
        left, right = left.reshape(1, m, k), right.reshape(batch, k, n)
    else:
        left, right = left.expand(*outer, m, k).reshape(batch, m, k), right.expand(*outer, k, n).reshape(batch, k, n)
    bias = checked_bias(bias, shape, (right.shape[0], left.shape[1], n))
    captured: list[Tensor] = []
    text = record(epilogue, 1, 2, captured, a.device)
    keeps, wide = epilogue is not None and needs_gradient(a, b, bias, *captured), is_wide(out_dtype, a)
    captured = [tensor.to(a.device) for tensor in captured]
    if out is not None:
        prepare_out(out, shape, result_type(a, wide), a, b, bias, *captured)
        matmul_op.forward_out(out, left, right, bias, captured, text, m, keeps, deterministic, wide)
        return out
    if is_transformed():
        total = finished_by_torch(matmul_op.unrounded(left, right), bias, text, captured, m)
        return total.to(result_type(a, wide)).reshape(shape)
    result: Tensor = _forward(left, right, bias, captured, text, m, keeps, deterministic, wide)[0]
    return result.view(shape)


@with_shortcuts
def gated_matmul(
    a: Tensor, gate: Tensor, up: Tensor, activation: Callable[..., Any] | None = None, *, deterministic: bool = False,
    out_dtype: torch.dtype | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`activation(a @ gate) * (a @ up)` for two weights of [K, N]. The activation is SiLU unless another is given.

    `a` is [..., K], and the activation a Python function of one value. The keywords are those of `matmul`.
    """
    require_tensors(a=a, gate=gate, up=up, out=out)
    if out is None:
        a, gate, up = autocast(a), autocast(gate), autocast(up)
    require_halves("gated_matmul", {"a": a, "gate": gate, "up": up})
    require_one_device("gated_matmul", a, gate, up)
    require(a.dim() > 0 and gate.dim() == 2 and gate.shape == up.shape, "gate and up must be matrices of one shape")
    require_same_depth(a, gate)
    captured: list[Tensor] = []
    text = recorded_activation(activation, captured, a.device)
    keeps, rows = needs_gradient(a, gate, up, *captured), a.reshape(1, math.prod(a.shape[:-1]), a.shape[-1])
    captured = [tensor.to(a.device) for tensor in captured]
    shape, wide = (*a.shape[:-1], gate.shape[1]), is_wide(out_dtype, a)
    if out is not None:
        prepare_out(out, shape, result_type(a, wide), a, gate, up, *captured)
        matmul_op.gated_out(out, rows, gate[None], up[None], captured, text, keeps, deterministic, wide)
        return out
    if is_transformed():
        of_gate, of_up = matmul_op.unrounded(rows, gate[None]), matmul_op.unrounded(rows, up[None])
        return (replay(text, captured, of_gate, 1) * of_up).to(result_type(a, wide)).reshape(shape)
    result: Tensor = _gated(rows, gate[None], up[None], captured, text, keeps, deterministic, wide)[0]
    return result.view(shape)


def recorded_activation(activation: Callable[..., Any] | None, captured: list[Tensor], device: torch.device) -> str:
    return _SILU if activation is None else record(activation, 1, 0, captured, device)


def finished_by_torch(total: Tensor, bias: Tensor | None, epilogue: str, captured: list[Tensor], rows: int) -> Tensor:
    """The bias and the epilogue in torch's own operators, which have every derivative."""
    total = total if bias is None else total + bias
    return replay(epilogue, captured, total, rows) if epilogue else total


def require_same_depth(a: Tensor, b: Tensor) -> None:
    if a.shape[-1] != b.shape[-2]:
        problem = f"rows of {a.shape[-1]} elements cannot be multiplied by columns of {b.shape[-2]}"
        require(False, problem, "Pass a linear layer's weight as `weight.T`.")
