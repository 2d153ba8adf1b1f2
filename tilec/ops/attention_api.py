"""`attention`: checks a call, and puts it in the terms of the custom op."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilec.ops import attention_op, fp8_attention_op
from tilec.ops.attention_transforms import attend_transformed
from tilec.ops.kernels.scores import LSE
from tilec.ops.masks import and_mask, causal_diagonal, from_block_mask, is_block_mask, plus_mask
from tilec.ops.recording import record
from tilec.ops.results import is_wide
from tilec.ops.seeds import new_seed
from tilec.ops.shortcuts import with_shortcuts
from tilec.ops.tables import as_table
from tilec.ops.tensors import EIGHTS, autocast, broadcast, broadcasts_to, require, require_halves, require_tensors
from tilec.ops.transforms import is_transformed

WIDEST_KEY, WIDEST_VALUE = 576, 512
_WIDEST_WINDOW = 2**30  # positions and windows add up within 32 bits
_USUAL_SCALES = 2.0**-60, 2.0**60


@with_shortcuts
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    align_ends: bool = False,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    max_query_len: int | None = None,
    max_key_len: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """As torch's `scaled_dot_product_attention`, on tensors of [..., heads, positions, dim] with any strides.

    They are float16, bfloat16 or 8-bit floats. A head has up to 576 dimensions (512 in sm_120a's backward pass), and
    the value's up to 512. There may be up to 2^29 sequences, heads and positions. A row that sees no key gives zeros.

    Gradients reach the query, key and value, the sinks, a float `attn_mask`, and the tensors that `score_mod` reads.
    The last two take an atomic for each score, which is slow. The scores' gradients pass through the tensors' own type:
    in float16 they can overflow, and with a `dropout_p` above 0.99 the share from the log-sum-exp can underflow. As in
    torch's fused kernels, the weighted sum of the values is divided last, and so must fit float32.

    8-bit attention has no dropout and no gradient. Where the tensor cores take 8 bits, it rounds the weights to e4m3.

    Args:
        attn_mask: Bools; floats that are added; `causal_upper_left` or `causal_lower_right`; or FlexAttention's
            `BlockMask`. Other subclasses are refused. Unlike torch's, it may come with `is_causal`.
        dropout_p: Other weights are dropped than by torch's kernel, but a recomputation drops the same ones.
        window: A query sees only the keys less than this far from it.
        align_ends: For `is_causal` and `window`, the last query lies on the last key, and not the first on the first.
        query_starts: Packs sequences into one batch: sequence n runs from `starts[n]` to `starts[n + 1]`. Positions
            outside all sequences give zeros, and get gradients of zero. `key_starts` defaults to it.
        max_query_len: With `max_key_len`, bounds on their lengths. Without them the host waits for the device, which
            `torch.compile` and graphs cannot do.
        sinks: For each head, a score that takes part in the softmax and has no value.
        softcap: Each scaled score becomes `softcap * tanh(score / softcap)`, before `score_mod`.
        score_mod: `score_mod(score, n, h, i, j)` changes each scaled score, before `attn_mask` is added. Positions
            count from the start of a packed sequence.
        mask_mod: `mask_mod(n, h, i, j)` says whether query i sees key j.
        query_scale: With `key_scale` and `value_scale`, the factors of 8-bit tensors: one element, or one for each head
            of the keys. If the product of the first two is negative, that head's results are NaN.
        return_lse: Also returns each row's log-sum-exp, in float32.
        deterministic: The backward pass gives the same bits on every run, as the forward pass always does. It refuses
            gradients that need atomics. `torch.use_deterministic_algorithms(True)` does the same.
        out_dtype: `torch.float32` leaves the output unrounded. 8-bit tensors give bfloat16, or float16 if asked.
    """
    block_mask = attn_mask if is_block_mask(attn_mask) else None
    attn_mask = attn_mask if block_mask is None else None
    scales = {"query_scale": query_scale, "key_scale": key_scale, "value_scale": value_scale}
    require_tensors(
        query=query, key=key, value=value, attn_mask=attn_mask, query_starts=query_starts, key_starts=key_starts,
        **scales,
    )  # fmt: skip
    is_scaled = query_scale is not None or key_scale is not None or value_scale is not None
    if not is_scaled:
        query, key, value = autocast(query), autocast(key), autocast(value)
    is_fp8 = query.dtype in EIGHTS and query.dtype == key.dtype == value.dtype
    if not is_fp8:
        require(not is_scaled, "the scales go with a query, key and value of one 8-bit float type")
        require_halves("attention", {"query": query, "key": key, "value": value})
    require(query.dim() >= 2 and key.dim() == query.dim() == value.dim(), "query, key and value need one rank, from 2")
    outer = broadcast(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    q, k, v = _batched(query, outer), _batched(key, outer), _batched(value, outer)
    check_heads(q.shape[1], k.shape[1:], v.shape[1:], q.shape[3])
    if k.shape[1] != q.shape[1] and k.shape[1] != 1:
        require(enable_gqa, "query and key have different numbers of heads", "Pass enable_gqa=True.")
    require(0 <= dropout_p <= 1, "dropout_p must be from 0 to 1")

    most_queries = most_keys = 0
    if query_starts is not None:
        key_starts = query_starts if key_starts is None else key_starts
        require(q.shape[0] == 1, "packed sequences come as one batch", "Pass tensors of [heads, tokens, dim].")
        is_table = query_starts.dim() == 1 and query_starts.shape[0] > 0 and key_starts.shape == query_starts.shape
        require(is_table, "the starts must be two equally long vectors")
        require(attn_mask is None and block_mask is None, "packed sequences take no attn_mask", "Use mask_mod.")
        is_shared = key_starts is query_starts
        query_starts = as_table("query_starts", query_starts)
        key_starts = query_starts if is_shared else as_table("key_starts", key_starts)
        most_queries = longest(query_starts, max_query_len)
        most_keys = most_queries if is_shared and max_key_len is None else longest(key_starts, max_key_len)
        query_starts = query_starts.to(q.device)
        key_starts = query_starts if is_shared else key_starts.to(q.device)
    else:
        is_unused = key_starts is None and max_query_len is None and max_key_len is None
        require(is_unused, "key_starts, max_query_len and max_key_len go with query_starts")

    scale = q.shape[3] ** -0.5 if scale is None else scale
    score_mod, states = capped(softcap, score_mod), None
    if block_mask is not None:
        mask_mod, states = from_block_mask(block_mask, mask_mod, (*q.shape[:3], k.shape[2]), q.device)
    diagonal = None if attn_mask is None else causal_diagonal(attn_mask, q.shape[2], k.shape[2])
    if diagonal is not None:
        if (is_causal or window is not None) and diagonal != (k.shape[2] - q.shape[2] if align_ends else 0):
            attn_mask = q.new_ones((q.shape[2], k.shape[2]), dtype=torch.bool).tril(diagonal)
        else:
            attn_mask, is_causal, align_ends = None, True, bool(diagonal != 0)
    if attn_mask is not None:
        require(attn_mask.layout == torch.strided and not attn_mask.is_nested, "attn_mask must be a dense tensor")
        shape = (*outer, *query.shape[-3:-1], k.shape[2])
        fits = broadcasts_to(attn_mask, shape)
        require(fits, "attn_mask must broadcast to the scores, which are [..., heads, queries, keys]")
        is_typed = attn_mask.dtype == torch.bool or attn_mask.is_floating_point()
        require(is_typed, "attn_mask must be bool, or a float that is added to the scores", "Pass attn_mask.bool().")
        mask = _batched(attn_mask[None, None] if attn_mask.dim() < 2 else attn_mask, outer, keeps_one=True)
        if mask.dtype == torch.bool:
            mask_mod = functools.partial(and_mask, mask, mask_mod)
        else:
            score_mod = functools.partial(plus_mask, mask, score_mod)
    score_mod = for_any_scale(scale, score_mod)
    captured: list[Tensor] = []
    score_text, mask_text = record(score_mod, 1, 4, captured, q.device), record(mask_mod, 0, 4, captured, q.device)
    sinks, captured = checked_sinks(sinks, q.shape[1]), [tensor.to(q.device) for tensor in captured]
    settings = checked_window(window), most_queries, most_keys, is_causal, align_ends, score_text, mask_text
    if is_fp8:
        require(not dropout_p, "8-bit attention has no dropout")
        factors = [checked_scale(name, factor, k.shape[1], q.device) for name, factor in scales.items()]
        out, parts = fp8_attention_op.attend(
            q, k, v, factors, sinks, captured, query_starts, key_starts, scale, *settings, out_dtype, states
        )
    else:
        seed = new_seed(q.device) if dropout_p else None
        out, parts = (attend_transformed if is_transformed() else attention_op.attend)(
            q, k, v, sinks, captured, query_starts, key_starts, seed, scale, dropout_p, *settings, deterministic,
            is_wide(out_dtype, q), states,
        )  # fmt: skip
    rows = (*outer, *query.shape[-3:-1])
    out = out.view(*rows, v.shape[3])
    return (out, parts[..., LSE].contiguous().view(rows)) if return_lse else out


def check_heads(heads: int, key: torch.Size, value: torch.Size, dim: int) -> None:
    """`key` and `value` are shapes of [heads, positions, dim]."""
    require(key[:2] == value[:2], "key and value must have the same heads and positions")
    require(key[2] == dim, "query and key must have the same last dimension")
    fits = 0 < dim <= WIDEST_KEY and 0 < value[2] <= WIDEST_VALUE
    require(fits, f"a head has from 1 to {WIDEST_KEY} dimensions, and a value's at most {WIDEST_VALUE}")
    require(key[0] > 0 and heads % key[0] == 0, "the query's heads must be a multiple of the key's")


def checked_sinks(sinks: Tensor | None, heads: int) -> Tensor | None:
    require_tensors(sinks=sinks)
    require(sinks is None or sinks.shape == (heads,), "sinks must have one value for each of the query's heads")
    return None if sinks is None else sinks.float()


def checked_scale(name: str, scale: Tensor | None, kv_heads: int, device: torch.device) -> Tensor:
    """As a vector of float32."""
    if scale is None:
        return torch.ones(1, dtype=torch.float32, device=device)
    fits = scale.is_floating_point() and (scale.numel() == 1 or scale.shape == (kv_heads,))
    require(fits, f"{name} must be a float tensor with one element, or one for each head of the keys")
    return scale.to(device, torch.float32).reshape(-1)


def checked_window(window: int | None) -> int:
    require(not isinstance(window, (tuple, list)), "window is one number", "For a one-sided one, add is_causal=True.")
    require(window is None or window > 0, "window must be at least 1", "Leave it out for no window.")
    return 0 if window is None else min(window, _WIDEST_WINDOW)


def capped(softcap: float | None, score_mod: Callable[..., Any] | None) -> Callable[..., Any] | None:
    if softcap is None:
        return score_mod
    require(0 < softcap < math.inf, "softcap must be positive and finite", "Leave it out for no cap.")
    return functools.partial(_capped, softcap, score_mod or _unchanged)


def for_any_scale(scale: float, score_mod: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """With no score_mod, a kernel takes the largest score before scaling, and folds the scale into other factors."""
    return _unchanged if score_mod is None and not _USUAL_SCALES[0] < scale < _USUAL_SCALES[1] else score_mod


def _batched(tensor: Tensor, outer: torch.Size, keeps_one: bool = False) -> Tensor:
    """As [batch, heads, positions, dim]."""
    tensor = tensor[None] if tensor.dim() == 2 else tensor
    if keeps_one and tensor.shape[:-3].numel() == 1:
        return tensor.reshape(1, *tensor.shape[-3:])
    tensor = tensor.expand(*outer, *tensor.shape[-3:])
    return tensor[None] if tensor.dim() == 3 else tensor.flatten(0, -4)


def longest(starts: Tensor, given: int | None) -> int:
    """A bound that is too low would leave rows out, so the device checks it, along with the table."""
    if given is None:
        return starts.diff(prepend=starts[:1]).max().item()  # type: ignore[no-any-return]
    require(given >= 0, "max_query_len and max_key_len must not be negative")
    return given


def _capped(cap: float, score_mod: Callable[..., Any], score: Any, *place: Any) -> Any:
    return score_mod(cap * torch.tanh(score / cap), *place)


def _unchanged(score: Any, *place: Any) -> Any:
    return score
