"""`attention` as an attention implementation of Hugging Face transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilec.ops.attending import attention
from tilec.ops.tensors import require


def register_with_transformers(name: str = "tilec") -> str:
    """After this, a model takes `attn_implementation=name`. Returns the name."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(name, sdpa_mask)  # without one, padding would silently be attended to
    return name


def _attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None,
    dropout: float = 0.0, scaling: float | None = None, is_causal: bool | None = None, softcap: float | None = None,
    s_aux: Tensor | None = None, position_bias: Tensor | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """The mask, where there is one, holds all of causality, windows, packing and padding."""
    advice = 'Use attn_implementation="eager".'
    require(not others.get("output_attentions"), "tilec's attention does not return its weights", advice)
    require(others.get("head_mask") is None, "tilec's attention takes no head_mask", advice)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    mask = None if attention_mask is None else attention_mask[..., : key.shape[2]]
    bias = None if position_bias is None else position_bias.expand(*query.shape[:3], key.shape[2])

    def score_mod(score: Any, n: Any, h: Any, i: Any, j: Any) -> Any:
        score = score if softcap is None else softcap * torch.tanh(score / softcap)
        return score if bias is None else score + bias[n, h, i, j]

    out = attention(
        query, key, value, mask, dropout, bool(query.shape[2] > 1 and mask is None and is_causal), scale=scaling,
        enable_gqa=True, sinks=s_aux, score_mod=None if softcap is None and bias is None else score_mod,
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), None
