"""Puts an `attn_mask` in the terms of the kernels: as causality, a `mask_mod` or a `score_mod`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilec.math import cdiv
from tilec.ops.kernels.mask_lists import EMPTY, FULL, PARTIAL
from tilec.ops.kernels.scores import BLOCK, HIDING
from tilec.ops.tensors import broadcasts_to, require

_FLEX = "torch.nn.attention.flex_attention"


def causal_diagonal(mask: Tensor, queries: int, keys: int) -> int | None:
    """For one of torch's causal bias objects, the last key that the first query sees. None for a tensor of values.

    Any other subclass with a meaning of its own is refused, since what its memory holds need not be the mask.
    """
    if type(mask) is Tensor:
        return None
    from torch.nn.attention.bias import CausalBias, CausalVariant  # which takes a second to import

    if isinstance(mask, CausalBias):
        advice = "Pass what causal_upper_left or causal_lower_right returned."
        require(hasattr(mask, "variant"), "attn_mask was computed from a causal bias, which holds no values", advice)
        fits = mask.seq_len_q == queries and mask.seq_len_kv == keys
        require(fits, "attn_mask is a causal bias for other numbers of queries and keys")
        return 0 if mask.variant == CausalVariant.UPPER_LEFT else keys - queries
    if not isinstance(mask, torch.nn.Parameter):
        handler = type(mask).__torch_function__
        is_inherited = getattr(handler, "__func__", None) is Tensor.__torch_function__.__func__
        is_plain = is_inherited or handler is torch.nn.Parameter.__torch_function__
        problem = f"attn_mask is a {type(mask).__name__}, which gives torch's functions a meaning of its own"
        require(is_plain, problem, "Pass a plain tensor, or a mask_mod.")
    return None


def is_block_mask(mask: object) -> bool:
    """Whoever has one has imported its module, which takes seconds."""
    if mask is None or isinstance(mask, Tensor) or _FLEX not in sys.modules:
        return False
    return isinstance(mask, sys.modules[_FLEX].BlockMask)


def from_block_mask(
    mask: Any, mask_mod: Callable[..., Any] | None, shape: tuple[int, ...], device: torch.device
) -> tuple[Callable[..., Any], Tensor | None]:
    """FlexAttention's `BlockMask`, for scores of this shape, as a mask_mod; and its blocks' states, if they can serve.

    As there, a block that is not listed is hidden, and a full one is seen, whatever the mask's own function says.
    """
    require(tuple(mask.seq_lengths) == shape[2:], "attn_mask is a BlockMask for other numbers of queries and keys")
    counts, (height, width) = mask.kv_num_blocks, mask.BLOCK_SIZE
    rows, columns = cdiv(shape[2], height), cdiv(shape[3], width)
    fits = counts.dim() == 3 and counts.shape[2] == rows and broadcasts_to(counts[..., 0], shape[:2])
    require(fits, "a BlockMask must have the query's batch and heads, or 1 for either")
    states = counts.new_full((*counts.shape, columns + 1), EMPTY, dtype=torch.int8)
    kinds = (PARTIAL, counts, mask.kv_indices), (FULL, mask.full_kv_num_blocks, mask.full_kv_indices)
    for state, count, blocks in kinds:
        if count is not None:
            is_listed = torch.arange(blocks.shape[3], device=blocks.device) < count[..., None]
            is_listed = is_listed & (blocks >= 0) & (blocks < columns)
            states = states.scatter(3, torch.where(is_listed, blocks, columns).long(), state)
    states = states[..., :columns].to(device)

    def shows(n: Any, h: Any, i: Any, j: Any) -> Any:
        state = _element(states, (n, h, i // height, j // width))
        is_seen = (state == FULL) | ((state == PARTIAL) & mask.mask_mod(n, h, i, j))
        return is_seen if mask_mod is None else is_seen.logical_and(mask_mod(n, h, i, j))

    return shows, states if mask_mod is None and height == width == BLOCK else None


def and_mask(mask: Tensor, mask_mod: Callable[..., Any] | None, *place: Any) -> Any:
    return _element(mask, place) if mask_mod is None else _element(mask, place).logical_and(mask_mod(*place))


def plus_mask(mask: Tensor, score_mod: Callable[..., Any] | None, score: Any, *place: Any) -> Any:
    """A bias that hides a key hides it whatever it holds, though NaN plus minus infinity is NaN."""
    score = score if score_mod is None else score_mod(score, *place)
    bias = _element(mask, place)
    finite = torch.where(abs(score) < torch.inf, score, 0.0)
    return torch.where(bias < HIDING, finite, score) + bias


def _element(mask: Tensor, place: tuple[Any, ...]) -> Any:
    return mask[tuple([index * 0 if extent == 1 else index for index, extent in zip(place, mask.shape, strict=True)])]
