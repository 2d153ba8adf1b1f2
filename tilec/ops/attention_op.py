"""The custom ops behind `attention`, on tensors of [batch, heads, positions, dim]."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilec.math import cdiv
from tilec.ops import attention_launches
from tilec.ops.attention_launches import BACKWARD, MENDING, Call, as_column, lists_for, may_be_spoiled
from tilec.ops.kernels.attention_backward import walks_twice
from tilec.ops.kernels.scores import LONGEST, LSE, PARTS, SINK_WEIGHT, WHOLE, Variant
from tilec.ops.kernels.weights import PADDING, PLANES
from tilec.ops.shortcuts import operator_with_shortcuts
from tilec.ops.tables import known_values, require_starts
from tilec.ops.tensors import (
    EIGHTS,
    described,
    dtype_name,
    empty_alike,
    is_vast,
    require,
    require_order,
    with_whole_rows,
)
from tilec.ops.transforms import refuse_tangents


def _variant(
    tensors: Sequence[Tensor], sequences: int, packed: bool, sinks: bool, captured: Sequence[Tensor], rate: float,
    window: int, causal: bool, align_ends: bool, score_mod: str, mask_mod: str,
) -> Variant:  # fmt: skip
    q, _, v, out = tensors[:4]
    eights, wide = dtype_name(q) if q.dtype in EIGHTS else None, out.dtype == torch.float32
    dtype = dtype_name(q) if not eights else "bfloat16" if wide else dtype_name(out)
    _, heads, queries, dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    require(max(sequences, heads, queries, keys) <= LONGEST, "attention takes at most 2^29 sequences, heads or tokens")
    vast = is_vast((*tensors, *captured), heads, sequences) or any(tensor.numel() >= 2**31 for tensor in captured)
    hides = packed or causal or window > 0 or bool(score_mod or mask_mod)
    return Variant(
        heads, kv_heads, dim, value_dim, dtype, causal, window > 0, align_ends, packed,
        not packed and keys % WHOLE == 0, sinks, rate > 0, score_mod, mask_mod, described(captured), vast, hides,
        wide=wide, eights=eights,
    )  # fmt: skip


def _dropout(rate: float) -> tuple[int, float]:
    """The share of 2^31 that is dropped, and the gain of what is kept."""
    return round(rate * 2**31), 1 / (1 - rate) if rate < 1 else 1.0


def _call(
    variant: Variant, q: Tensor, k: Tensor, starts: Sequence[Tensor | None], most: tuple[int, int], *rest: Any
) -> Call:
    if starts[0] is None:
        return Call(variant, q.shape[0], q.shape[2], k.shape[2], starts, *rest)
    return Call(variant, starts[0].shape[0] - 1, *most, list(map(as_column, starts)), *rest)


@torch.library.custom_op("tilec::attention", mutates_args=())
def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, captured: Sequence[Tensor], query_starts: Tensor | None,
    key_starts: Tensor | None, seed: Tensor | None, scale: float, rate: float, window: int, most_queries: int,
    most_keys: int, causal: bool, align_ends: bool, score_mod: str, mask_mod: str, deterministic: bool,
    wide: bool = False, states: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the `Parts` of each row, of which only the log-sum-exp may be differentiated.

    If `wide`, the output is float32. `states` tells what the mask_mod shows of each block, if the caller knows.
    """
    out, parts = empty_outputs(q, v, torch.float32 if wide else q.dtype)
    settings = scale, rate, window, most_queries, most_keys, causal, align_ends, score_mod, mask_mod
    fill(out, parts, q, k, v, sinks, captured, query_starts, key_starts, seed, *settings, states)
    return out, parts


def fill(
    out: Tensor, parts: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, captured: Sequence[Tensor],
    query_starts: Tensor | None, key_starts: Tensor | None, seed: Tensor | None, scale: float, rate: float, window: int,
    most_queries: int, most_keys: int, causal: bool, align_ends: bool, score_mod: str, mask_mod: str,
    states: Tensor | None, scales: Sequence[Tensor] = (),
) -> None:  # fmt: skip
    """`scales` are those of 8-bit queries, keys and values."""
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
        call = _call(variant, q, k, (query_starts, key_starts), (most_queries, most_keys), scale, window, captured)
        attention_launches.attend(
            call, tensors, parts, sinks, tables=scales, states=states, seed=seed, dropout=_dropout(rate)
        )


def empty_outputs(q: Tensor, v: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    out = empty_alike(q, v.shape[3], dtype)
    return out, q.new_empty((*q.shape[:3], PARTS), dtype=torch.float32)


@forward.register_fake
def _outputs(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_outputs(q, v, torch.float32 if any(rest[15:16]) else q.dtype)


@torch.library.custom_op("tilec::attention_backward", mutates_args=())
def backward(
    q: Tensor, k: Tensor, v: Tensor, captured: Sequence[Tensor], learned: Sequence[int], out: Tensor, d_out: Tensor,
    parts: Tensor, d_parts: Tensor, query_starts: Tensor | None, key_starts: Tensor | None, seed: Tensor | None,
    scale: float, rate: float, window: int, most_queries: int, most_keys: int, causal: bool, align_ends: bool,
    score_mod: str, mask_mod: str, deterministic: bool, states: Tensor | None = None,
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
    q, k, v, out, d_out = (with_whole_rows(x.to(q.dtype)) for x in (q, k, v, out, d_out))
    results, sums = gradients[:3], gradients[3:]
    variant = _variant(
        (q, k, v, out, d_out, *gradients), sequences, query_starts is not None, False, captured, rate, window, causal,
        align_ends, score_mod, mask_mod,
    )  # fmt: skip
    stats = parts.new_empty((*q.shape[:2], pads, PLANES, PADDING))
    cut, gain = _dropout(rate)
    call = _call(variant, q, k, (query_starts, key_starts), (most_queries, most_keys), scale, window, captured)
    twice = walks_twice(dataclasses.replace(variant, listed=True), deterministic)
    lists = lists_for(call, states, q, by_keys=[True, False] if twice else [True])
    settings = *call.starts, seed, scale, cut, gain, window, most_queries, most_keys
    shifted = parts.new_zeros(1, dtype=torch.int32)
    spoiled = parts.new_empty(1, dtype=torch.int32) if variant.hides else None
    tensors = q, k, v, out, d_out, *results, stats, parts.contiguous(), d_parts.contiguous(), shifted, spoiled
    listed = dataclasses.replace(variant, listed=bool(lists))
    BACKWARD((listed, deterministic, tuple(learned)), {}, *tensors, *settings, *lists, *captured, *sums)
    if may_be_spoiled(variant, results):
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


def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, _, captured, query_starts, key_starts, seed, *ctx.settings, _, states = inputs
    ctx.save_for_backward(q, k, v, *output, query_starts, key_starts, seed, states, *captured)
    ctx.learned = [slot for slot, tensor in enumerate(captured) if tensor.requires_grad]


def differentiate(ctx: Any, d_out: Tensor, d_parts: Tensor, backward: Any = None) -> tuple[Any, ...]:
    """`backward` takes the place of that operator."""
    q, k, v, out, parts, query_starts, key_starts, seed, states, *captured = ctx.saved_tensors
    d_q, d_k, d_v, *sums = (backward or _backward)(
        q, k, v, captured, ctx.learned, out, d_out, parts, d_parts, query_starts, key_starts, seed, *ctx.settings,
        states,
    )  # fmt: skip
    d_sinks = None
    if ctx.needs_input_grad[3]:
        weights = parts[..., SINK_WEIGHT].clamp_min(0)  # outside all sequences it is minus infinity
        d_sinks = _product(weights, d_parts[..., LSE] - _product(out.float(), d_out).sum(-1)).sum((0, 2))
    by_slot = dict(zip(ctx.learned, sums, strict=True))
    d_captured = [by_slot[slot].to(x.dtype) if slot in by_slot else None for slot, x in enumerate(captured)]
    return d_q, d_k, d_v, d_sinks, d_captured, *[None] * len(ctx.needs_input_grad[5:])


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In which 0 hides whatever padding holds."""
    return torch.where((a == 0) | (b == 0), 0, a * b)


def count_scores(q: Tensor, k: Tensor, query_starts: Tensor | None, key_starts: Tensor | None, *most: int) -> int:
    """As torch counts them: whatever a mask hides. Under tracing, all packed sequences count as the longest."""
    if query_starts is None or key_starts is None:
        return int(q.shape[:3].numel() * k.shape[2])
    sides = zip((query_starts, key_starts), most, strict=True)
    lengths = (known_values(starts.diff(), longest) for starts, longest in sides)
    return int(q.shape[1] * sum(map(operator.mul, *lengths)))


@register_flop_formula(torch.ops.tilec.attention, get_raw=True)
def _operations(q: Tensor, k: Tensor, v: Tensor, *rest: Any, out_val: Any) -> int:
    return int(2 * count_scores(q, k, *rest[2:4], *rest[8:10]) * (q.shape[3] + v.shape[3]))


@register_flop_formula(torch.ops.tilec.attention_backward, get_raw=True)
def _backward_operations(q: Tensor, k: Tensor, v: Tensor, *rest: Any, out_val: Any) -> int:
    return int(2 * count_scores(q, k, *rest[6:8], *rest[12:14]) * (3 * q.shape[3] + 2 * v.shape[3]))


forward.register_autograd(differentiate, setup_context=remember)
refuse_tangents(forward)
refuse_tangents(backward)
attend, _backward = map(operator_with_shortcuts, (forward, backward))
