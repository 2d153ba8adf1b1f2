"""The custom ops behind `matmul` and `gated_matmul`, on tensors of [batch, rows, columns]."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.ops.blocks import Family
from tilec.ops.kernels.epilogue_backward import epilogue_backward
from tilec.ops.kernels.gated_matmul import gated_matmul
from tilec.ops.kernels.keeping import keeps_float32
from tilec.ops.kernels.matmul import matmul
from tilec.ops.matmul_blocks import (
    GATED_ROWS,
    MATMUL_ROWS,
    deep_configs,
    families,
    gated_configs,
    is_deep,
    matmul_configs,
)
from tilec.ops.operands import loadable_bias, product_type, skew, stored, with_aligned_rows, with_some_depth
from tilec.ops.recording import record
from tilec.ops.replaying import replay
from tilec.ops.results import complete, result_type
from tilec.ops.tensors import described, dtype_name, require, require_order
from tilec.ops.transforms import bilinear, refuse_tangents

MATMUL, GATED = families(matmul, matmul_configs, MATMUL_ROWS), families(gated_matmul, gated_configs, GATED_ROWS)
DEEP = families(matmul, deep_configs, MATMUL_ROWS)
BACKWARD = Family(epilogue_backward, lambda *_: [{}])
_KEEPING_FLOAT32 = record(torch.abs, 1, 0, [])  # a cheap epilogue whose input is kept unrounded


@torch.library.custom_op("tilec::matmul", mutates_args=())
def forward(
    a: Tensor, b: Tensor, bias: Tensor | None, captured: Sequence[Tensor], epilogue: str, rows: int, keeps: bool,
    deterministic: bool, wide: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and if `keeps`, what the epilogue was given. The epilogue counts within each `rows` rows.

    An operand with a batch of one serves the other's whole batch. If `wide`, the result is float32.
    """
    out, kept = _outputs(a, b, bias, captured, epilogue, rows, keeps, deterministic, wide)
    _multiply(out, kept if keeps else None, a, b, bias, captured, epilogue, rows)
    return out, kept


def _multiply(
    out: Tensor, kept: Tensor | None, a: Tensor, b: Tensor, bias: Tensor | None, captured: Sequence[Tensor],
    epilogue: str, rows: int, *_: Any,
) -> None:  # fmt: skip
    if out.numel():
        batch, m, n = out.shape
        keeps, wide = kept is not None, out.dtype != a.dtype
        if a.shape[0] != b.shape[0]:
            a, b = a.expand(batch, -1, -1), b.expand(batch, -1, -1)
        a, b = with_some_depth(a, b)
        k = a.shape[2]
        (a, a_is_km), (b, b_is_nk), (bias, kind) = stored(a), stored(b), loadable_bias(bias)
        Kind = product_type(max(m, n), batch, a, b, bias, *captured)
        product = Kind(dtype_name(a), a_is_km, b_is_nk, batch > 1, kind, epilogue, described(captured), keeps, wide)
        work = {"M": m, "N": n, "K": k, "batch": batch, "skew": skew(a) | skew(b)}
        family = (DEEP if is_deep(batch, m, n, k) else MATMUL)(m)
        family((product,), work, a, b, bias, out, kept, rows, *captured)


def _shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, int, int]:
    return (b if a[0] == 1 else a)[0], a[1], b[2]


@forward.register_fake
def _outputs(
    a: Tensor, b: Tensor, bias: Tensor | None, captured: Sequence[Tensor], epilogue: str, rows: int, keeps: bool,
    deterministic: bool, wide: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shape = _shape(a.shape, b.shape)
    return a.new_empty(shape, dtype=result_type(a, wide)), empty_kept(a, shape, epilogue, keeps)


def empty_kept(a: Tensor, shape: tuple[int, ...], epilogue: str, keeps: bool) -> Tensor:
    if not keeps:
        return a.new_empty((0,))
    return a.new_empty(shape, dtype=torch.float32 if keeps_float32(epilogue, dtype_name(a)) else a.dtype)


@torch.library.custom_op("tilec::gated_matmul", mutates_args=())
def gated(
    a: Tensor, gate: Tensor, up: Tensor, captured: Sequence[Tensor], activation: str, keeps: bool, deterministic: bool,
    wide: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """For a batch of one. The result, and if `keeps`, the two products."""
    out, *kept = _gated_outputs(a, gate, up, captured, activation, keeps, deterministic, wide)
    _gate(out, kept if keeps else (), a, gate, up, captured, activation)
    return out, kept[0], kept[1]


def _gate(
    out: Tensor, kept: Sequence[Tensor], a: Tensor, gate: Tensor, up: Tensor, captured: Sequence[Tensor],
    activation: str, *_: Any,
) -> None:  # fmt: skip
    if out.numel():
        keeps, wide = bool(kept), out.dtype != a.dtype
        (_, up), (a, gate) = with_some_depth(a, up), with_some_depth(a, gate)
        (_, m, n), k = out.shape, a.shape[2]
        (a, a_is_km), (gate, b_is_nk) = stored(a), stored(gate)
        up = with_aligned_rows(up.mT if b_is_nk else up)
        Kind = product_type(m, 1, a, gate, up, *captured)
        product = Kind(dtype_name(a), a_is_km, b_is_nk, False, None, activation, described(captured), keeps, wide)
        work = {"M": m, "N": n, "K": k, "skew": skew(a) | skew(gate)}
        GATED(m)((product,), work, a, gate, up, out, *(kept or (None, None)), *captured)


@gated.register_fake
def _gated_outputs(
    a: Tensor, gate: Tensor, up: Tensor, captured: Sequence[Tensor], activation: str, keeps: bool, deterministic: bool,
    wide: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    shape = _shape(a.shape, gate.shape)
    out = a.new_empty(shape, dtype=result_type(a, wide))
    return out, empty_kept(a, shape, activation, keeps), a.new_empty(shape if keeps else (0,))


@torch.library.custom_op("tilec::epilogue_backward", mutates_args=())
def backward(
    d_out: Tensor, kept: Tensor, up: Tensor | None, captured: Sequence[Tensor], learned: Sequence[int], epilogue: str,
    rows: int, deterministic: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients of `kept` and `up`, and in float32 those of the captured tensors that `learned` numbers."""
    require_order(deterministic, learned)
    gradients: list[Tensor] = _gradients(d_out, kept, up, captured, learned)
    d_kept, d_up, *sums = gradients
    for each in sums:
        each.zero_()
    if kept.numel():
        Kind = product_type(kept.shape[2], 1, *captured, *sums)
        product = Kind(dtype_name(d_out), epilogue=epilogue, captured=described(captured))
        tensors = d_out, kept, up, d_kept, None if up is None else d_up
        matrices = (None if tensor is None else tensor.contiguous().flatten(0, 1) for tensor in tensors)
        BACKWARD((product, up is not None, tuple(learned)), {}, *matrices, rows, *captured, *sums)
    return gradients


@backward.register_fake
def _gradients(
    d_out: Tensor, kept: Tensor, up: Tensor | None, captured: Sequence[Tensor], learned: Sequence[int], *_: Any
) -> list[Tensor]:
    sums = (kept.new_empty(captured[slot].shape, dtype=torch.float32) for slot in learned)
    return [d_out.new_empty(kept.shape), d_out.new_empty((0,) if up is None else kept.shape), *sums]


def _differentiable_backward(
    d_out: Tensor, kept: Tensor, up: Tensor | None, captured: Sequence[Tensor], learned: Sequence[int], epilogue: str,
    rows: int, deterministic: bool,
) -> list[Tensor]:  # fmt: skip
    """`backward` in torch's operators, for a second derivative."""
    require_order(deterministic, learned)
    is_gated = up is not None
    # With a node of its own, each gets only the gradient that reaches it through the epilogue.
    kept, up, *captured = (x.view_as(x) for x in (kept, kept if up is None else up, *captured))
    inputs = [kept, up, *(captured[slot] for slot in learned)]
    out = replay(epilogue, captured, kept, rows)
    out = out * up if is_gated else out
    if not out.requires_grad:
        return [torch.zeros_like(x, dtype=d_out.dtype) for x in inputs]
    d_kept, d_up, *sums = torch.autograd.grad(out, inputs, d_out.float(), create_graph=True, materialize_grads=True)
    return [d_kept.to(d_out.dtype), d_up, *sums]


def _through_epilogue(
    ctx: Any, d_out: Tensor | None, kept: Tensor, up: Tensor | None, captured: Sequence[Tensor]
) -> tuple[Tensor | None, Tensor | None, list[Tensor | None]]:
    if d_out is None:
        return None, None, [None] * len(captured)
    advice = "Trace or export it with gradients enabled."
    require(kept.dim() == 3, "this product was traced without gradients, and kept nothing for them", advice)
    differentiate = _differentiable_backward if torch.is_grad_enabled() else backward
    d_kept, d_up, *sums = differentiate(d_out, kept, up, captured, ctx.learned, *ctx.settings)
    by_slot = dict(zip(ctx.learned, sums, strict=True))
    return d_kept, d_up, [by_slot[slot].to(x.dtype) if slot in by_slot else None for slot, x in enumerate(captured)]


def _product_like(like: Tensor, a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
    """a @ b + addend, stored by columns if `like` is, which spares autograd a copy."""
    if like.shape[0] == 1 and a.shape[0] != 1:  # the batch joins K, so that the sum over it is rounded once
        a, b = a.transpose(0, 1).flatten(1)[None], b.flatten(0, 1)[None]
    if like.stride(1) == 1 and like.stride(2) != 1:
        return forward(b.mT, a.mT, None if addend is None else addend.mT, [], "", 1, False, False)[0].mT
    return forward(a, b, addend, [], "", 1, False, False)[0]


def _narrowed(d_out: Tensor | None, operand: Tensor) -> Tensor | None:
    """The gradient of a float32 result is an operand of the next products."""
    return None if d_out is None else d_out.to(operand.dtype)


def _no_more(ctx: Any) -> list[None]:
    """The gradients of the settings. The dispatcher leaves out one that has its default."""
    return [None for _ in ctx.needs_input_grad[4:]]


def _joined(d_kept: Tensor | None, direct: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A second derivative sends a gradient straight to what was kept."""
    if direct is None:
        return d_kept
    return (direct if d_kept is None else d_kept + direct).to(dtype)


def _note(ctx: Any, kept: Sequence[Tensor], captured: Sequence[Tensor], *settings: Any) -> None:
    ctx.mark_non_differentiable(*(tensor for tensor in kept if tensor.dim() != 3))
    ctx.set_materialize_grads(False)
    ctx.learned, ctx.settings = [slot for slot, tensor in enumerate(captured) if tensor.requires_grad], settings


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, bias, captured, epilogue, rows, _, deterministic, _ = inputs
    ctx.save_for_backward(a, b, output[1], *captured)
    ctx.bias = None if bias is None else (bias.dtype, bias.dim())
    _note(ctx, output[1:], captured, epilogue, rows, deterministic)


def _differentiate(ctx: Any, d_out: Tensor | None, d_kept: Tensor | None) -> tuple[Any, ...]:
    a, b, kept, *captured = ctx.saved_tensors
    d_a = d_b = d_bias = None
    d_captured: list[Tensor | None] = [None] * len(captured)
    d_out = _narrowed(d_out, a)
    if ctx.settings[0]:
        d_out, _, d_captured = _through_epilogue(ctx, d_out, kept, None, captured)
    d_out = _joined(d_out, d_kept, a.dtype)
    if d_out is not None:
        d_a = _product_like(a, d_out, b.mT) if ctx.needs_input_grad[0] else None
        d_b = _product_like(b, a.mT, d_out) if ctx.needs_input_grad[1] else None
        if ctx.needs_input_grad[2]:
            d_bias = (d_out.sum((0, 1), dtype=torch.float32) if ctx.bias[1] == 1 else d_out).to(ctx.bias[0])
    return d_a, d_b, d_bias, d_captured, *_no_more(ctx)


def _remember_gated(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    a, gate, up, captured, activation, _, deterministic, _ = inputs
    ctx.save_for_backward(a, gate, up, *output[1:], *captured)
    _note(ctx, output[1:], captured, activation, 1, deterministic)


def _differentiate_gated(ctx: Any, d_out: Tensor | None, *d_kept: Tensor | None) -> tuple[Any, ...]:
    a, gate, up, kept_gate, kept_up, *captured = ctx.saved_tensors
    of_gate, of_up, d_captured = _through_epilogue(ctx, _narrowed(d_out, a), kept_gate, kept_up, captured)
    of_gate, of_up = _joined(of_gate, d_kept[0], a.dtype), _joined(of_up, d_kept[1], a.dtype)
    d_a = d_gate = d_up = None
    if of_up is not None:
        d_a = _product_like(a, of_up, up.mT) if ctx.needs_input_grad[0] else None
        d_up = _product_like(up, a.mT, of_up) if ctx.needs_input_grad[2] else None
    if of_gate is not None:
        d_a = _product_like(a, of_gate, gate.mT, d_a) if ctx.needs_input_grad[0] else None
        d_gate = _product_like(gate, a.mT, of_gate) if ctx.needs_input_grad[1] else None
    return d_a, d_gate, d_up, d_captured, *_no_more(ctx)


def _unrounded(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in float32."""
    kept: Tensor = forward(a, b, None, [], _KEEPING_FLOAT32, 1, True, False)[1]
    return kept


def _differentiate_unrounded(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    d_out = d_out.to(a.dtype)
    d_a = unrounded(d_out, b.mT).to(a.dtype) if ctx.needs_input_grad[0] else None
    return d_a, unrounded(a.mT, d_out).to(b.dtype) if ctx.needs_input_grad[1] else None


def _unrounded_at_once(count: int, dims: Sequence[int | None], a: Tensor, b: Tensor) -> tuple[Tensor, int]:
    """For `vmap`. Its batch joins the rows if all of it has the same `b`, and otherwise the product's own batch."""
    if dims[0] is not None and dims[1] is None:
        a = a.movedim(dims[0], 1)
        return unrounded(a.flatten(1, 2), b).unflatten(1, a.shape[1:3]), 1
    a, b = (
        x.expand(count, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in zip((a, b), dims, strict=True)
    )
    return unrounded(a.flatten(0, 1), b.flatten(0, 1)).unflatten(0, a.shape[:2]), 0


def _operations(a: Sequence[int], b: Sequence[int], *_: Any) -> int:
    return 2 * math.prod(_shape(a, b)) * a[2]


unrounded = bilinear(_unrounded, _differentiate_unrounded, _unrounded_at_once)
forward_out = complete(
    forward, lambda out, a, b, *rest: _multiply(out.view(_shape(a.shape, b.shape)), None, a, b, *rest), _operations
)
gated_out = complete(
    gated,
    lambda out, a, gate, *rest: _gate(out.view(_shape(a.shape, gate.shape)), (), a, gate, *rest),
    lambda *shapes: 2 * _operations(*shapes),
)
for _op in (forward, gated, backward):
    refuse_tangents(_op)
forward.register_autograd(_differentiate, setup_context=_remember)
gated.register_autograd(_differentiate_gated, setup_context=_remember_gated)
