"""`attention` as an attention implementation of Hugging Face transformers. It means what the model's eager one does."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from tilec.ops.attention_api import attention
from tilec.ops.hugging_face_experts import register_experts
from tilec.ops.model_masks import LazyMask, make_mask
from tilec.ops.results import needs_gradient
from tilec.ops.tensors import require

_ADVICE = 'Use attn_implementation="eager".'
# Models hand their own keywords down to every layer. These say nothing about attention that the mask does not.
_WITHOUT_EFFECT = frozenset((
    "sliding_window", "position_ids", "cache_position", "seq_idx", "max_length_q", "max_length_k", "use_cache",
    "return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep", "labels", "shift_labels",
    "num_items_in_batch", "token_type_ids", "mm_token_type_ids", "interpolate_pos_encoding", "past_key_values",
    "pixel_values", "pixel_values_videos", "image_sizes", "grid_thw", "image_grid_thw", "video_grid_thw",
    "second_per_grid_ts", "input_ids", "inputs_embeds", "position_embeddings", "max_seqlen",
))  # fmt: skip
_LEAST_HALF = torch.finfo(torch.float16).min
_ABSORBING = -1e30  # adding a score to it in float32 changes nothing


def register_with_transformers(name: str = "tilec", *, continuous_batching: bool = False) -> str:
    """After this, a model takes `attn_implementation=name` and `experts_implementation=name`. Returns the name.

    Continuous batching takes only transformers' own names. With `continuous_batching`, "paged|eager" is tilec's.

    Of the keywords that a layer passes, it honours `scaling`, `dropout`, `softcap`, `position_bias`, `deterministic`,
    the sinks `s_aux` and `sinks`, and `indices`. `sliding_window` and the model's own inputs have no effect, as on
    eager attention. It refuses:

    - `cu_seq_lens_q` and `cu_seq_lens_k`, unless the mask keeps the sequences apart;
    - `is_causal=True` with no mask, since eager and sdpa differ there;
    - `output_attentions`, which Falcon and BridgeTower do not pass on, so that they return None for the weights;
    - heads that are too wide for `attention`, and any other keyword that is not None.

    Experts with a gate and an activation run as `experts`. With biases, a gate function or a norm of their own, or no
    gate, they run as two grouped products around the model's own code. Experts that take further arguments are refused.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    is_plain = not any(word in name for word in ("flash", "sdpa", "flex_attention", "eager", "/", "|"))
    require(is_plain, f"transformers would take {name!r} for one of its own implementations", "Choose another name.")
    register_experts(name)
    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(name, make_mask)
    if continuous_batching:
        AttentionInterface.register("paged|eager", _attend_in_batch)
    return name


def _attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None,
    dropout: float = 0.0, scaling: float | None = None, *, is_causal: bool | None = None, softcap: float | None = None,
    s_aux: Tensor | None = None, sinks: Tensor | None = None, position_bias: Tensor | None = None,
    indices: Tensor | None = None, cu_seq_lens_q: Tensor | None = None, cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None, deterministic: bool | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """The mask holds all of causality, windows, packing and padding. Without one, every query sees every key."""
    wants_weights = output_attentions or _collects_weights()
    require(not wants_weights, "tilec's attention does not return its weights for `output_attentions`", _ADVICE)
    for name, given in others.items():
        require(given is None or name in _WITHOUT_EFFECT, f"tilec's attention does not take `{name}`", _ADVICE)
    queries, keys = query.shape[2], key.shape[2]
    if attention_mask is None and queries > 1:
        _refuse_causality_without_mask(module, is_causal)

    mask = attention_mask
    shift = window = blind = None
    dropout, has_sink = dropout if module.training else 0.0, s_aux is not None or sinks is not None
    if isinstance(mask, LazyMask):
        is_as_made = mask.elements is None and mask.shape[2:] == (queries, keys) and indices is None
        # In eager, gradients flow through the scores of a query that sees no key, and `_as_blind` has only the plain.
        is_plain = has_sink or (softcap is None and position_bias is None and not dropout)
        if is_as_made and (mask.blind is None or is_plain or not torch.is_grad_enabled()):
            shift, window, blind, mask = mask.shift, mask.window, mask.blind, mask.visible
        else:
            mask = mask.dense()
    # Such a query weighs all keys alike, unless a sink takes all the weight.
    mean = None if blind is None or has_sink else _as_blind(query, key, value, scaling)
    if mask is None or mask.shape[-2] == 1:
        _refuse_packing(query.shape[0], cu_seq_lens_q=cu_seq_lens_q, cu_seq_lens_k=cu_seq_lens_k)
    if indices is not None:
        mask = _only_selected(mask, indices, keys, query.dtype)
    bias = None if position_bias is None else position_bias.expand(*query.shape[:3], keys)
    if shift is not None and shift + queries < keys:  # the rest of a static cache is empty
        keys = shift + queries
        key, value = key[:, :, :keys], value[:, :, :keys]
    mask = mask[..., :keys] if mask is not None and mask.shape[-1] > keys else mask
    is_causal = shift is not None and queries > 1

    # Eager adds float16's least value in float16, where it swallows the score. In float32 it would not.
    half_mask = None
    if mask is not None and mask.dtype == torch.float16:
        half_mask, mask = mask.expand(*query.shape[:3], keys), None

    def score_mod(score: Any, n: Any, h: Any, i: Any, j: Any) -> Any:
        if bias is not None:
            score = score + bias[n, h, i, j]
        if half_mask is not None:
            added = half_mask[n, h, i, j].to(torch.float32)
            score = score + torch.where(added == _LEAST_HALF, _ABSORBING, added)
        return score

    result = attention(
        query, key, value, mask, dropout, is_causal, scale=scaling, enable_gqa=True, window=window,
        align_ends=(is_causal or window is not None) and shift != 0, sinks=s_aux, softcap=softcap,
        score_mod=None if bias is None and half_mask is None else score_mod, return_lse=sinks is not None,
        deterministic=bool(deterministic),
    )  # fmt: skip
    out, lse = (result, None) if sinks is None else result
    if mean is not None:
        out = torch.where(blind, mean.to(out.dtype), out)
    if sinks is not None and lse is not None:
        require(sinks.shape == (*lse.shape, 1), "`sinks` must be [batch, heads, queries, 1]", _ADVICE)
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _as_blind(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """What eager gives a query that sees no key: the values' mean, with the gradient of a softmax of equal scores.

    To first order that softmax adds the query times the covariance of the keys and values.
    """
    group, mean = query.shape[1] // value.shape[1], value.mean(2, keepdim=True)
    if not needs_gradient(query, key):
        return mean.repeat_interleave(group, 1)
    root = key.shape[2] ** -0.5  # applied twice, so that float16 holds what lies between
    scale = query.shape[3] ** -0.5 if scale is None else scale
    covariance = key.mT @ ((value - mean).detach() * root) * (root * scale)
    change = query @ covariance.repeat_interleave(group, 1)
    return mean.repeat_interleave(group, 1) + (change - change.detach())


def _attend_in_batch(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor,
    scaling: float | None = None, **keywords: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """For continuous batching, which packs the requests' new tokens, and gathers their keys from its cache."""
    if "cu_seq_lens_q" not in keywords:  # as in the pass from which it learns the cache's shapes
        return _attend(module, query, key, value, attention_mask, scaling=scaling, **keywords)
    require(keywords.get("position_bias") is None, "tilec's continuous batching does not take `position_bias`")
    query_starts, key_starts = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]

    def shows(n: Any, h: Any, i: Any, j: Any) -> Any:
        return attention_mask[0, 0, query_starts[n] + i, key_starts[n] + j] == 0

    # Not every layer passes its window on, but the mask has it. Otherwise the mask says no more than the tables.
    may_slide = getattr(module.config, "sliding_window", None) is not None
    out = attention(
        query, key, value, is_causal=True, scale=scaling, enable_gqa=True, align_ends=True, query_starts=query_starts,
        key_starts=key_starts, max_query_len=int(keywords["max_length_q"]), max_key_len=int(keywords["max_length_k"]),
        sinks=keywords.get("s_aux"), softcap=keywords.get("softcap"), mask_mod=shows if may_slide else None,
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), None


def _collects_weights() -> bool:
    """Many models keep `output_attentions` from their layers, and collect the weights with hooks."""
    capturing = sys.modules.get("transformers.utils.output_capturing")  # loaded by every model that does
    if capturing is None or (torch.compiler.is_compiling() and not capturing._active_collector.compiling):
        return False  # a layer that is compiled alone cannot read a context variable
    collected = capturing._active_collector.get()
    return any(name.endswith("attentions") for name in collected or ())


def _refuse_causality_without_mask(module: torch.nn.Module, is_causal: bool | None) -> None:
    """The eager functions of transformers' own layers never read `module.is_causal`. Other people's may."""
    if is_causal is None and not type(module).__module__.startswith("transformers.models."):
        is_causal = getattr(module, "is_causal", False)
    problem = "`is_causal` is set and the model passes no mask, so its eager and sdpa attention may differ"
    require(not is_causal, problem, "Make the mask with transformers.masking_utils.create_causal_mask.", _ADVICE)


def _refuse_packing(batch: int, **tables: Tensor | None) -> None:
    for name, starts in tables.items():
        require(
            starts is None or starts.shape[0] - 1 <= batch,
            f"`{name}` marks packed sequences, and the model's mask does not keep them apart",
            "Pass position_ids that restart with each sequence, use_cache=False, and no attention_mask.",
        )


def _only_selected(mask: Tensor | None, indices: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """`indices` are each query's keys, as [batch, queries, count] or with heads. One out of range selects nothing."""
    indices = indices[:, None] if indices.dim() == 3 else indices
    places = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    selected = places.new_zeros((*places.shape[:-1], keys + 1), dtype=torch.bool).scatter_(-1, places, True)[..., :keys]
    if mask is not None and mask.dtype == torch.bool:
        return mask[..., :keys] & selected
    added = selected.new_zeros((), dtype=dtype) if mask is None else mask[..., :keys]
    return torch.where(selected, added, torch.finfo(added.dtype).min)
