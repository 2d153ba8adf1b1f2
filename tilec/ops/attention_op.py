"""The custom ops behind `attention`, on tensors of [batch, heads, positions, dim]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.hardware.targets import Feature, Target
from tilec.math import cdiv
from tilec.ops.blocks import Config, Family, is_dry_run
from tilec.ops.kernels.attention import attention
from tilec.ops.kernels.attention_backward import attention_backward
from tilec.ops.kernels.mending import mending
from tilec.ops.kernels.scores import LONGEST, LSE, PARTS, SINK_WEIGHT, WHOLE, Variant
from tilec.ops.kernels.weights import PADDING, PLANES
from tilec.ops.shortcuts import operator_with_shortcuts
from tilec.ops.tables import require_starts
from tilec.ops.tensors import described, dtype_name, empty_alike, is_vast, require, require_order, with_whole_rows
from tilec.ops.transforms import refuse_tangents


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
MENDING = Family(mending, lambda target, variant, is_backward: [{"starts_early": target.has(Feature.TMA)}])


def _variant(
    tensors: Sequence[Tensor], sequences: int, packed: bool, sinks: bool, captured: Sequence[Tensor], rate: float,
    window: int, causal: bool, align_ends: bool, score_mod: str, mask_mod: str,
) -> Variant:  # fmt: skip
    q, _, v = tensors[:3]
    _, heads, queries, dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    require(max(sequences, heads, queries, keys) <= LONGEST, "attention takes at most 2^29 sequences, heads or tokens")
    vast = is_vast((*tensors, *captured), heads, sequences) or any(tensor.numel() >= 2**31 for tensor in captured)
    hides = packed or causal or window > 0 or bool(score_mod or mask_mod)
    return Variant(
        heads, kv_heads, dim, value_dim, dtype_name(q), causal, window > 0, align_ends, packed,
        not packed and keys % WHOLE == 0, sinks, rate > 0, score_mod, mask_mod, described(captured), vast, hides,
    )  # fmt: skip


def _dropout(rate: float) -> tuple[int, float]:
    """The share of 2^31 that is dropped, and the gain of what is kept."""
    return round(rate * 2**31), 1 / (1 - rate) if rate < 1 else 1.0


def _narrowed(query_starts: Tensor | None, key_starts: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(
        None if starts is None else starts.int().contiguous().unsqueeze(1) for starts in (query_starts, key_starts)
    )


def _may_be_spoiled(variant: Variant, results: Sequence[Tensor]) -> bool:
    """Whether NaN at a hidden position may have reached the results. Only on the CPU is it free to look."""
    return variant.hides and (is_dry_run() or any(x.is_cuda or not x.isfinite().all() for x in results))


@torch.library.custom_op("tilec::attention", mutates_args=())
def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, captured: Sequence[Tensor], query_starts: Tensor | None,
    key_starts: Tensor | None, seed: Tensor | None, scale: float, rate: float, window: int, most_queries: int,
    most_keys: int, causal: bool, align_ends: bool, score_mod: str, mask_mod: str, deterministic: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the `Parts` of each row, of which only the log-sum-exp may be differentiated."""
    out, parts = _outputs(q, k, v)
    sequences = q.shape[0]
    most_queries, most_keys = min(most_queries, q.shape[2]), min(most_keys, k.shape[2])
    if query_starts is not None and key_starts is not None:
        sequences = query_starts.shape[0] - 1
        require_starts(query_starts, q.shape[2], most_queries)
        if key_starts is not query_starts or (k.shape[2], most_keys) != (q.shape[2], most_queries):
            require_starts(key_starts, k.shape[2], most_keys)
        # For the tokens outside all sequences.
        out.zero_()
        parts.fill_(-torch.inf)
    if parts.numel():
        tensors = *map(with_whole_rows, (q, k, v)), out
        variant = _variant(
            tensors, sequences, query_starts is not None, sinks is not None, captured, rate, window, causal, align_ends,
            score_mod, mask_mod,
        )  # fmt: skip
        work = {
            "batch": q.shape[0],
            "queries": q.shape[2],
            "keys": k.shape[2],
            "window": window,
            "longest": most_queries,
        }
        tables = _narrowed(query_starts, key_starts)
        sinks = None if sinks is None else sinks.contiguous()
        settings = seed, scale, *_dropout(rate), window, most_queries
        FORWARD((variant,), work, *tensors, parts, *tables, sinks, *settings, *captured)
        if _may_be_spoiled(variant, [out]):
            MENDING((variant, False), {}, *tensors, *tables, *settings, most_keys, parts, *captured)
    return out, parts


@forward.register_fake
def _outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_alike(q, v.shape[3]), q.new_empty((*q.shape[:3], PARTS), dtype=torch.float32)


@torch.library.custom_op("tilec::attention_backward", mutates_args=())
def backward(
    q: Tensor, k: Tensor, v: Tensor, captured: Sequence[Tensor], learned: Sequence[int], out: Tensor, d_out: Tensor,
    parts: Tensor, d_parts: Tensor, query_starts: Tensor | None, key_starts: Tensor | None, seed: Tensor | None,
    scale: float, rate: float, window: int, most_queries: int, most_keys: int, causal: bool, align_ends: bool,
    score_mod: str, mask_mod: str, deterministic: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients of q, k and v, and in float32 those of the captured tensors that `learned` numbers."""
    deterministic = require_order(deterministic, learned, "a captured tensor or of attn_mask")
    gradients: list[Tensor] = _gradients(q, k, v, captured, learned)
    is_empty = not (parts.numel() and k.numel())
    for gradient in gradients[0 if query_starts is not None or is_empty else 3 :]:
        gradient.zero_()
    if is_empty:
        return gradients

    sequences, pads = q.shape[0], cdiv(q.shape[2], PADDING)
    most_queries, most_keys = min(most_queries, q.shape[2]), min(most_keys, k.shape[2])
    if query_starts is not None:
        sequences = query_starts.shape[0] - 1
        pads += sequences
    q, k, v, out, d_out = map(with_whole_rows, (q, k, v, out, d_out))
    results, sums = gradients[:3], gradients[3:]
    variant = _variant(
        (q, k, v, out, d_out, *gradients), sequences, query_starts is not None, False, captured, rate, window, causal,
        align_ends, score_mod, mask_mod,
    )  # fmt: skip
    stats = parts.new_empty((*q.shape[:2], pads, PLANES, PADDING))
    cut, gain = _dropout(rate)
    settings = *_narrowed(query_starts, key_starts), seed, scale, cut, gain, window, most_queries, most_keys
    shifted = parts.new_zeros(1, dtype=torch.int32)
    spoiled = parts.new_empty(1, dtype=torch.int32) if variant.hides else None
    tensors = q, k, v, out, d_out, *results, stats, parts.contiguous(), d_parts.contiguous(), shifted, spoiled
    BACKWARD((variant, deterministic, tuple(learned)), {}, *tensors, *settings, *captured, *sums)
    if _may_be_spoiled(variant, results):
        MENDING((variant, True), {}, q, k, v, d_out, *settings, spoiled, stats, *results, *captured)
    if rate:
        for gradient in sums:
            gradient.mul_(gain)
    return gradients


@backward.register_fake
def _gradients(
    q: Tensor, k: Tensor, v: Tensor, captured: Sequence[Tensor], learned: Sequence[int], *_: Any
) -> list[Tensor]:
    sums = (q.new_empty(captured[slot].shape, dtype=torch.float32) for slot in learned)
    return [*(empty_alike(tensor, tensor.shape[3]) for tensor in (q, k, v)), *sums]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, _, captured, *rest = inputs
    ctx.save_for_backward(q, k, v, *output, *rest[:3], *captured)
    ctx.settings = rest[3:]
    ctx.learned = [slot for slot, tensor in enumerate(captured) if tensor.requires_grad]


def _differentiate(ctx: Any, d_out: Tensor, d_parts: Tensor) -> tuple[Any, ...]:
    q, k, v, out, parts, query_starts, key_starts, seed, *captured = ctx.saved_tensors
    d_q, d_k, d_v, *sums = _backward(
        q, k, v, captured, ctx.learned, out, d_out, parts, d_parts, query_starts, key_starts, seed, *ctx.settings
    )
    d_sinks = None
    if ctx.needs_input_grad[3]:
        weights = parts[..., SINK_WEIGHT].clamp_min(0)  # outside all sequences it is minus infinity
        d_sinks = _product(weights, d_parts[..., LSE] - _product(out.float(), d_out).sum(-1)).sum((0, 2))
    by_slot = dict(zip(ctx.learned, sums, strict=True))
    d_captured = [by_slot[slot].to(x.dtype) if slot in by_slot else None for slot, x in enumerate(captured)]
    return d_q, d_k, d_v, d_sinks, d_captured, *[None] * (3 + len(ctx.settings))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In which 0 hides whatever padding holds."""
    return torch.where((a == 0) | (b == 0), 0, a * b)


forward.register_autograd(_differentiate, setup_context=_remember)
refuse_tangents(forward)
refuse_tangents(backward)
attend, _backward = map(operator_with_shortcuts, (forward, backward))
