"""The custom ops behind `attention`, on tensors of [batch, heads, positions, dim]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.hardware.targets import Feature, Target
from tilec.ops.blocks import Config, Family
from tilec.ops.kernels.attention import attention
from tilec.ops.kernels.attention_backward import attention_backward
from tilec.ops.kernels.scores import WHOLE, Variant
from tilec.ops.tensors import described, dtype_name, empty_alike, require, with_whole_rows


def _forward_configs(target: Target, variant: Variant) -> list[Config]:
    widest, is_plain = max(variant.tile_dims), not (variant.score_mod or variant.mask_mod or variant.dropout)
    if not target.has(Feature.WGMMA) and not target.has(Feature.TCGEN05):
        blocks = [(128, 64, 2, 256), (64, 32, 2, 128)] if widest <= 128 else [(64, 32, 2, 128), (64, 32, 1, 128)]
    elif variant.tile_dims[1] > 128:
        blocks = [(128, 64, 2, 256), (64, 64, 2, 128)]
    elif widest > 128:
        blocks = [(128, 96, 2, 256), (64, 64, 2, 128)]
    else:
        three_groups = widest <= 64 and is_plain and target.has(Feature.WGMMA)
        blocks = [*[(192, 128, 2, 384)] * three_groups, (128, 128, 2, 256), (64, 64, 2, 128)]
    return [dict(zip(("block_M", "block_N", "stages", "threads"), block, strict=True)) for block in blocks]


def _backward_configs(target: Target, variant: Variant, deterministic: bool, learned: Sequence[int]) -> list[Config]:
    """One each: the registers leave little choice."""
    widest, is_roomy = max(variant.tile_dims), target.shared_bytes > 200 << 10
    if widest > 128:
        block = (64, 64, 1, 256) if is_roomy else (32, 16, 1, 256)
    elif not is_roomy:
        block = (64, 32, 2, 128)
    else:
        block = (128, 32 if variant.score_mod or variant.dropout else 64, 2, 256)
    config = dict(zip(("block_keys", "block_queries", "stages", "threads"), block, strict=True))
    return [{**config, "pass_configs": {"tilec.lean_producer": target.has(Feature.WGMMA) and widest > 96}}]


FORWARD, BACKWARD = Family(attention, _forward_configs, margin=0.1), Family(attention_backward, _backward_configs)


def _variant(
    q: Tensor, k: Tensor, v: Tensor, query_starts: Tensor | None, sinks: Tensor | None, captured: Sequence[Tensor],
    rate: float, window: int, causal: bool, align_ends: bool, score_mod: str, mask_mod: str,
) -> Variant:  # fmt: skip
    packed = query_starts is not None
    return Variant(
        q.shape[1], k.shape[1], q.shape[3], v.shape[3], dtype_name(q), causal, window > 0, align_ends, packed,
        not packed and k.shape[2] % WHOLE == 0, sinks is not None, rate > 0, score_mod, mask_mod, described(captured),
    )  # fmt: skip


@torch.library.custom_op("tilec::attention", mutates_args=())
def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, captured: Sequence[Tensor], query_starts: Tensor | None,
    key_starts: Tensor | None, seed: Tensor | None, scale: float, rate: float, window: int, most_queries: int,
    most_keys: int, causal: bool, align_ends: bool, score_mod: str, mask_mod: str, deterministic: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the log-sum-exp of each row."""
    out, lse = _outputs(q, k, v)
    if query_starts is not None:  # tokens beyond the last sequence
        out.zero_(), lse.fill_(-torch.inf)
    if lse.numel():
        variant = _variant(
            q, k, v, query_starts, sinks, captured, rate, window, causal, align_ends, score_mod, mask_mod
        )
        work = {
            "batch": q.shape[0],
            "queries": q.shape[2],
            "keys": k.shape[2],
            "window": window,
            "longest": most_queries,
        }
        tables = (None if table is None else table.contiguous() for table in (query_starts, key_starts, sinks))
        arguments = *map(with_whole_rows, (q, k, v)), out, lse, *tables, seed, scale, rate, window, most_queries
        FORWARD((variant,), work, *arguments, *captured)
    return out, lse


@forward.register_fake
def _outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_alike(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


@torch.library.custom_op("tilec::attention_backward", mutates_args=())
def backward(
    q: Tensor, k: Tensor, v: Tensor, captured: Sequence[Tensor], learned: Sequence[int], out: Tensor, d_out: Tensor,
    lse: Tensor, d_lse: Tensor, query_starts: Tensor | None, key_starts: Tensor | None, seed: Tensor | None,
    scale: float, rate: float, window: int, most_queries: int, most_keys: int, causal: bool, align_ends: bool,
    score_mod: str, mask_mod: str, deterministic: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients of q, k and v, and in float32 those of the captured tensors that `learned` numbers."""
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    problem = "the gradient of a captured tensor or of attn_mask is summed in no fixed order"
    require(not (deterministic and learned), problem, "Detach that tensor, or leave out `deterministic`.")
    gradients: list[Tensor] = _gradients(q, k, v, captured, learned)
    is_empty = not (lse.numel() and k.numel())
    for gradient in gradients[0 if query_starts is not None or is_empty else 3 :]:
        gradient.zero_()
    if not is_empty:
        variant = _variant(q, k, v, query_starts, None, captured, rate, window, causal, align_ends, score_mod, mask_mod)
        tables = (None if table is None else table.contiguous() for table in (lse, d_lse, query_starts, key_starts))
        tensors = *map(with_whole_rows, (q, k, v, out, d_out)), *gradients[:3], *tables, seed
        scalars = scale, rate, window, most_queries, most_keys
        BACKWARD((variant, deterministic, tuple(learned)), {}, *tensors, *scalars, *captured, *gradients[3:])
    return gradients


@backward.register_fake
def _gradients(
    q: Tensor, k: Tensor, v: Tensor, captured: Sequence[Tensor], learned: Sequence[int], *_: Any
) -> list[Tensor]:
    sums = (q.new_empty(captured[slot].shape, dtype=torch.float32) for slot in learned)
    return [*(empty_alike(tensor, tensor.shape[3]) for tensor in (q, k, v)), *sums]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sinks, captured, *rest = inputs
    ctx.save_for_backward(q, k, v, sinks, *output, *rest[:3], *captured)
    ctx.settings = rest[3:]
    ctx.learned = [slot for slot, tensor in enumerate(captured) if tensor.requires_grad]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
    q, k, v, sinks, out, lse, query_starts, key_starts, seed, *captured = ctx.saved_tensors
    d_q, d_k, d_v, *sums = backward(
        q, k, v, captured, ctx.learned, out, d_out, lse, d_lse, query_starts, key_starts, seed, *ctx.settings
    )
    d_sinks = None
    if ctx.needs_input_grad[3]:
        weights = torch.where(lse.isinf(), 0, (sinks[:, None] - lse).exp())
        d_sinks = (weights * (d_lse - (out.float() * d_out).sum(-1))).sum((0, 2))
    by_slot = dict(zip(ctx.learned, sums, strict=True))
    d_captured = [by_slot[slot].to(x.dtype) if slot in by_slot else None for slot, x in enumerate(captured)]
    return d_q, d_k, d_v, d_sinks, d_captured, *[None] * (3 + len(ctx.settings))


forward.register_autograd(_differentiate, setup_context=_remember)
