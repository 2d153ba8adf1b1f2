"""The custom op of attention over paged caches, for queries of [batch, queries, heads, dim]."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilec.ops.attention_launches import Call, as_column, attend
from tilec.ops.blocks import Family
from tilec.ops.kernels.scores import LONGEST, PARTS, Paging, Variant
from tilec.ops.kernels.tables import check_page_table
from tilec.ops.results import out_form, result_type
from tilec.ops.tables import known_values, refusing_bad_tables, require_starts
from tilec.ops.tensors import described, dtype_name, is_vast, require, with_whole_rows
from tilec.ops.transforms import in_turn, refuse_tangents

CHECK_PAGES = Family(check_page_table, lambda *_: [{}])


@torch.library.custom_op("tilec::paged_attention", mutates_args=())
def forward(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, query_starts: Tensor | None, sinks: Tensor | None,
    value_scales: Tensor | None, captured: Sequence[Tensor], scale: float, window: int, most_queries: int,
    score_mod: str, wide: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and `Parts` of [batch, heads, queries, PARTS]. The score_mod must hide no key."""
    out = _outputs(q, k, v, wide)[0]
    rest = query_starts, sinks, value_scales, captured, scale, window, most_queries, score_mod, wide
    return out, _fill(out, q, k, v, table, lengths, *rest)


def _fill(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, query_starts: Tensor | None,
    sinks: Tensor | None, value_scales: Tensor | None, captured: Sequence[Tensor], scale: float, window: int,
    most_queries: int, score_mod: str, wide: bool,
) -> Tensor:  # fmt: skip
    (_, queries, heads, dim), (pages, page_size, kv_heads, value_dim) = q.shape, v.shape
    sequences, keys, parts = table.shape[0], table.shape[1] * page_size, _empty_parts(q)
    require(max(sequences, heads, queries, keys) <= LONGEST, "attention takes at most 2^29 sequences, heads or tokens")
    if query_starts is not None:
        require_starts(query_starts, queries, most_queries := min(most_queries, queries))
        queries = most_queries
        # For the tokens outside all sequences.
        out.zero_()
        parts.fill_(-torch.inf)
    if not (sequences and queries and heads):
        return parts
    out = out.view(*q.shape[:3], value_dim)
    tensors = with_whole_rows(q).transpose(1, 2), with_whole_rows(k), with_whole_rows(v), out.transpose(1, 2)
    paging = Paging(page_size, dtype_name(k), (dtype_name(table), dtype_name(lengths)), value_scales is not None)
    variant = Variant(
        heads, kv_heads, dim, value_dim, dtype_name(q), causal=True, windowed=window > 0, align_ends=True,
        packed=query_starts is not None, sinks=sinks is not None, score_mod=score_mod, captured=described(captured),
        vast=is_vast(tensors, heads, sequences), hides=True, paging=paging, wide=wide,
    )  # fmt: skip
    starts = as_column(query_starts), None
    tables = table.contiguous().unsqueeze(2), lengths.contiguous().unsqueeze(1)
    with refusing_bad_tables():
        CHECK_PAGES((variant,), {}, *tables, starts[0], sequences, queries, window, pages)
    call = Call(variant, sequences, queries, keys, starts, scale, window, captured)
    attend(call, tensors, parts, sinks, tables=(*tables, None if value_scales is None else value_scales.contiguous()))
    return parts


def _empty_parts(q: Tensor) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], PARTS), dtype=torch.float32)


@forward.register_fake
def _outputs(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:3], v.shape[3]), dtype=result_type(q, rest[-1])), _empty_parts(q)


def operations(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, query_starts: Tensor | None, *_: Any, **__: Any
) -> int:
    """As torch counts them: each query with all the keys of its sequence."""
    keys = known_values(lengths, table.shape[1] * k.shape[1])
    queries = [q.shape[1]] * len(keys)
    if query_starts is not None:
        queries = known_values(query_starts.diff(), q.shape[1] // max(len(keys), 1))
    return int(2 * sum(map(operator.mul, queries, keys)) * q.shape[2] * (q.shape[3] + v.shape[3]))


forward_out = out_form(forward, _fill)
register_flop_formula(torch.ops.tilec.paged_attention, get_raw=True)(operations)
register_flop_formula(torch.ops.tilec.paged_attention_out, get_raw=True)(lambda _, *args, out_val: operations(*args))
refuse_tangents(forward)
forward.register_vmap(lambda info, dims, *args: in_turn(forward, info.batch_size, dims, *args))
