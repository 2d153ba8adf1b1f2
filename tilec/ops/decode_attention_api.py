"""`decode_attention`, and its custom op."""

from typing import Any

import torch
from torch import Tensor

from tilec.hardware.targets import Target
from tilec.ops.attention_api import check_heads, checked_sinks, checked_window
from tilec.ops.blocks import Config, Family, processors
from tilec.ops.kernels.decode import decode
from tilec.ops.kernels.scores import Variant
from tilec.ops.shortcuts import with_shortcuts
from tilec.ops.tables import as_table, refusing_bad_tables
from tilec.ops.tensors import autocast, dtype_name, is_vast, require, require_halves, require_tensors, with_whole_rows
from tilec.ops.transforms import refuse_tangents

_BLOCKS_PER_SM = 2
_FEWEST_KEYS = 256  # for one block


def _configs(target: Target, variant: Variant, page_size: int, index_types: tuple[str, str]) -> list[Config]:
    """As many stages as leave room for two blocks on an SM."""
    block_n = 64 if sum(variant.tile_dims) <= 256 else 32
    room = target.shared_bytes // _BLOCKS_PER_SM - (12 << 10)
    return [{"block_N": block_n, "stages": max(2, min(4, room // (2 * block_n * sum(variant.tile_dims))))}]


DECODE = Family(decode, _configs)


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
    return_lse: bool = False,
) -> Any:
    """Attention of one token for each sequence, [batch, heads, dim], over caches of [pages, page size, heads, dim].

    Key t of sequence n is row `t % page size` of page `page_table[n, t // page size]`, for t below `lengths[n]`.
    """
    require_tensors(query=query, key_cache=key_cache, value_cache=value_cache, page_table=page_table, lengths=lengths)
    query = autocast(query)
    require_halves("decode_attention", {"query": query, "key_cache": key_cache, "value_cache": value_cache})
    ranks = query.dim(), key_cache.dim(), value_cache.dim(), page_table.dim(), lengths.dim()
    require(ranks == (3, 4, 4, 2, 1), "query, the caches, page_table and lengths must have 3, 4, 4, 2 and 1 dimensions")
    require(key_cache.shape[0] == value_cache.shape[0], "the two caches must have the same pages")
    check_heads(
        query.shape[1], key_cache.transpose(1, 2).shape[1:], value_cache.transpose(1, 2).shape[1:], query.shape[2]
    )
    require(query.shape[0] == page_table.shape[0] == lengths.shape[0], "query, page_table and lengths differ in batch")
    require(key_cache.shape[1] > 0, "a page must hold at least one key")
    scale = query.shape[2] ** -0.5 if scale is None else scale
    tables = as_table("page_table", page_table).to(query.device), as_table("lengths", lengths).to(query.device)
    sinks = checked_sinks(sinks, query.shape[1])
    out, lse = forward(query, key_cache, value_cache, *tables, sinks, scale, checked_window(window))
    return (out, lse) if return_lse else out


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
        most_keys = min(table.shape[1] * page_size, window or 2**31)
        splits = max(1, min(_BLOCKS_PER_SM * processors(q.device) // (batch * kv_heads), most_keys // _FEWEST_KEYS))
        tables = (None if tensor is None else tensor.contiguous() for tensor in (table, lengths, sinks))
        fixed = variant, page_size, (dtype_name(table), dtype_name(lengths))
        with refusing_bad_tables():
            DECODE(fixed, {}, q, k, v, *tables, out, lse, scale, window, splits)
    return out, lse


@forward.register_fake
def _outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:2], v.shape[3])), q.new_empty(q.shape[:2], dtype=torch.float32)


refuse_tangents(forward)
