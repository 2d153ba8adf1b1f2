"""`decode_attention`, and the custom op of its plainest calls: one query for each sequence, over 16-bit caches."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilec.ops import paged_op
from tilec.ops.attention_api import (
    capped,
    check_heads,
    checked_scale,
    checked_sinks,
    checked_window,
    for_any_scale,
    longest,
)
from tilec.ops.attention_launches import decode_block, splits_for
from tilec.ops.blocks import Family
from tilec.ops.kernels.decode import decode
from tilec.ops.kernels.scores import LSE, Variant
from tilec.ops.recording import record
from tilec.ops.results import is_wide, prepare_out, result_type
from tilec.ops.shortcuts import with_shortcuts
from tilec.ops.tables import as_table, refusing_bad_tables
from tilec.ops.tensors import (
    EIGHTS,
    autocast,
    dtype_name,
    is_vast,
    require,
    require_halves,
    require_tensors,
    with_whole_rows,
)
from tilec.ops.transforms import in_turn, refuse_tangents

DECODE = Family(decode, lambda target, variant, *_: [decode_block(target, variant)])


@with_shortcuts
def decode_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    query_starts: Tensor | None = None,
    max_query_len: int | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    """Causal attention of each sequence's last tokens, over caches of [pages, page size, heads, dim].

    The query is [batch, heads, dim] or [batch, queries, heads, dim]; with `query_starts`, [tokens, heads, dim].
    Key t of sequence n is row `t % page size` of page `page_table[n, t // page size]`, for t below `lengths[n]`.

    The caches must already hold the new tokens. What lies beyond a length, or before the window, may be anything. They
    may have any outer strides, and may both be 8-bit floats, which are widened to the query's type. Pages of a multiple
    of 8 rows are loaded by TMA. For MLA, pass the latent cache of 576 as the keys, and `cache[..., :512]` as the
    values.

    Up to 16 queries a sequence share their keys among enough blocks to fill the GPU; more run the kernel of
    `attention`. The result has the same bits on every run, and no gradient. Other keywords and the heads' sizes are as
    there.

    Args:
        key_scale: With `value_scale`, tensors of one element, or of one for each key head, that multiply the caches.
        out: Receives the output. It does not go with `return_lse`.
    """
    require_tensors(
        query=query, key_cache=key_cache, value_cache=value_cache, page_table=page_table, lengths=lengths,
        query_starts=query_starts, key_scale=key_scale, value_scale=value_scale, out=out,
    )  # fmt: skip
    query = autocast(query) if out is None else query
    is_fp8 = key_cache.dtype in EIGHTS and value_cache.dtype == key_cache.dtype
    caches = {} if is_fp8 else {"key_cache": key_cache, "value_cache": value_cache}
    require_halves("decode_attention", {"query": query, **caches})
    ranks = key_cache.dim(), value_cache.dim(), page_table.dim(), lengths.dim()
    require(ranks == (4, 4, 2, 1), "the caches, page_table and lengths must have 4, 4, 2 and 1 dimensions")
    require(query.dim() in (3, 4), "query must have 3 or 4 dimensions")
    require(key_cache.shape[0] == value_cache.shape[0], "the two caches must have the same pages")
    (heads, dim), (_, page_size, kv_heads, value_dim) = query.shape[-2:], value_cache.shape
    check_heads(heads, key_cache.transpose(1, 2).shape[1:], value_cache.transpose(1, 2).shape[1:], dim)
    require(page_size > 0, "a page must hold at least one key")
    if query_starts is None:
        require(max_query_len is None, "max_query_len goes with query_starts")
        q, batch, most = query if query.dim() == 4 else query[:, None], query.shape[0], 0
    else:
        require(query.dim() == 3, "packed queries must be [tokens, heads, dim]")
        require(query_starts.dim() == 1 and query_starts.shape[0] > 0, "query_starts must be a vector, and not empty")
        query_starts = as_table("query_starts", query_starts)
        q, batch, most = query[None], query_starts.shape[0] - 1, longest(query_starts, max_query_len)
        query_starts = query_starts.to(q.device)
    require(batch == page_table.shape[0] == lengths.shape[0], "query, page_table and lengths differ in batch")
    scale = dim**-0.5 if scale is None else scale
    tables = as_table("page_table", page_table).to(q.device), as_table("lengths", lengths).to(q.device)
    sinks, window, wide = checked_sinks(sinks, heads), checked_window(window), is_wide(out_dtype, q)
    extras = softcap, query_starts, key_scale, value_scale, out
    if query.dim() == 3 and max(dim, value_dim) <= 256 and not (is_fp8 or wide) and all(x is None for x in extras):
        result, lse = forward(query, key_cache, value_cache, *tables, sinks, scale, window)
        return (result, lse) if return_lse else result

    score_mod = capped(softcap, None)
    captured: list[Tensor] = []
    if key_scale is not None:
        key_scale = checked_scale("key_scale", key_scale, kv_heads, q.device).expand(kv_heads)
        score_mod = functools.partial(_scaled, key_scale, heads // kv_heads, score_mod)
    if value_scale is not None:
        value_scale = checked_scale("value_scale", value_scale, kv_heads, q.device).expand(kv_heads)
    text = record(for_any_scale(scale, score_mod), 1, 4, captured, q.device)
    tensors = q, key_cache, value_cache, *tables, query_starts, sinks, value_scale, captured
    args = *tensors, scale, window, most, text, wide
    shape = *query.shape[:-1], value_dim
    if out is not None:
        require(not return_lse, "`out` does not go with return_lse")
        prepare_out(out, shape, result_type(q, wide), q, key_cache, value_cache, sinks, value_scale, *captured)
        paged_op.forward_out(out, *args)
        return out
    result, parts = paged_op.forward(*args)
    if return_lse:
        return result.view(shape), parts[..., LSE].mT.contiguous().view(shape[:-1])
    return result.view(shape)


def _scaled(factors: Tensor, group: int, score_mod: Any, score: Any, n: Any, h: Any, i: Any, j: Any) -> Any:
    score = score * factors[h // group]
    return score if score_mod is None else score_mod(score, n, h, i, j)


@torch.library.custom_op("tilec::decode_attention", mutates_args=())
def forward(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, sinks: Tensor | None, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    (batch, heads, dim), (_, page_size, kv_heads, value_dim) = q.shape, v.shape
    out, lse = _outputs(q, k, v)
    if lse.numel():
        q, k, v = map(with_whole_rows, (q, k, v))
        variant = Variant(
            heads, kv_heads, dim, value_dim, dtype_name(q), windowed=window > 0, sinks=sinks is not None,
            vast=is_vast((q, k, v), batch),
        )  # fmt: skip
        splits = splits_for(q.device, batch * kv_heads, min(table.shape[1] * page_size, window or 2**31))
        tables = (None if tensor is None else tensor.contiguous() for tensor in (table, lengths, sinks))
        fixed = variant, page_size, (dtype_name(table), dtype_name(lengths))
        with refusing_bad_tables():
            DECODE(fixed, {}, q, k, v, *tables, out, lse, scale, window, splits)
    return out, lse


@forward.register_fake
def _outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:2], v.shape[3])), q.new_empty(q.shape[:2], dtype=torch.float32)


@register_flop_formula(torch.ops.tilec.decode_attention, get_raw=True)
def _operations(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, *_: Any, out_val: Any) -> int:
    return paged_op.operations(q[:, None], k, v, table, lengths, None)


refuse_tangents(forward)
forward.register_vmap(lambda info, dims, *args: in_turn(forward, info.batch_size, dims, *args))
