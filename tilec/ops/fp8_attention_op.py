"""The custom op behind `attention` on 8-bit floats. It runs the same kernels, and has no derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilec.ops.attention_op import count_scores, empty_outputs, fill
from tilec.ops.tensors import HALVES, require
from tilec.ops.transforms import in_turn, refuse_tangents


@torch.library.custom_op("tilec::fp8_attention", mutates_args=())
def attend(
    q: Tensor, k: Tensor, v: Tensor, scales: Sequence[Tensor], sinks: Tensor | None, captured: Sequence[Tensor],
    query_starts: Tensor | None, key_starts: Tensor | None, scale: float, window: int, most_queries: int,
    most_keys: int, causal: bool, align_ends: bool, score_mod: str, mask_mod: str, out_dtype: torch.dtype | None,
    states: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`scales` are three vectors, of one element or of one for each head of the keys."""
    out, parts = _outputs(q, k, v, out_dtype, states)
    settings = scale, 0.0, window, most_queries, most_keys, causal, align_ends, score_mod, mask_mod
    columns = [each.contiguous().unsqueeze(1) for each in scales]
    fill(out, parts, q, k, v, sinks, captured, query_starts, key_starts, None, *settings, states, columns)
    return out, parts


@attend.register_fake
def _outputs(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    dtype = rest[-2] or torch.bfloat16
    require(dtype in (*HALVES, torch.float32), f"out_dtype must be float16, bfloat16 or float32, not {dtype}")
    return empty_outputs(q, v, dtype)


@register_flop_formula(torch.ops.tilec.fp8_attention, get_raw=True)
def _operations(q: Tensor, k: Tensor, v: Tensor, *rest: Any, out_val: Any) -> int:
    return int(2 * count_scores(q, k, *rest[3:5], *rest[7:9]) * (q.shape[3] + v.shape[3]))


refuse_tangents(attend)
attend.register_vmap(lambda info, dims, *args: in_turn(attend, info.batch_size, dims, *args))
