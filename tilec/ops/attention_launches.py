"""Which of attention's kernels a call runs, and in which block shapes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilec.hardware.targets import Feature, Target
from tilec.math import cdiv, round_up
from tilec.ops.blocks import Config, Family, is_dry_run, processors
from tilec.ops.kernels.attention import attention
from tilec.ops.kernels.attention_backward import attention_backward
from tilec.ops.kernels.mask_lists import listing, survey
from tilec.ops.kernels.mending import mending
from tilec.ops.kernels.scores import BLOCK, Variant
from tilec.ops.kernels.split_attention import split_attention
from tilec.ops.kernels.steps import depends_on, steps_of

FEWEST_KEYS = 256  # for one of the blocks that share a sequence's
FEWEST_LISTED_KEYS = 512  # with fewer, the two launches that make lists would cost what they spare
_BLOCKS_PER_SM = 2
_MORE_SPLITS = 6
_FEW_SPLITS = 16  # the kernel that joins them takes no longer for so many
# Of starting a block and joining its result, in units of FEWEST_KEYS, on an H200. Long neighbours hide most of it.
_SPLIT_COST, _HIDDEN_SPLIT_COST, _LONG = 3.5, 0.2, 3
_MOST_SPLIT_QUERIES = 16


def _forward_configs(target: Target, variant: Variant) -> list[Config]:
    widest, is_plain = max(variant.tile_dims), not (variant.score_mod or variant.mask_mod or variant.dropout)
    if widest > 256:  # the output's tile fills the registers of two warpgroups
        blocks = [(64, 32, 2, 256) if target.shared_bytes > 200 << 10 else (32, 16, 1, 256)]
    elif not target.has(Feature.WGMMA) and not target.has(Feature.TCGEN05):
        blocks = [(128, 64, 2, 256), (64, 32, 2, 128)] if widest <= 128 else [(64, 32, 2, 128), (64, 32, 1, 128)]
    elif variant.tile_dims[1] > 128:
        blocks = [(128, 64, 2, 256), (64, 64, 2, 128)]
    elif widest > 128:
        blocks = [(128, 64 if variant.listed else 96, 2, 256), (64, 64, 2, 128)]
    else:
        blocks = [(128, 128, 3 if variant.eights and widest <= 64 else 2, 256), (64, 64, 2, 128)]
        if is_plain and not variant.paging and target.has(Feature.TCGEN05):  # a tile of queries for each warpgroup
            blocks.append((256, 128, 2, 256))
        elif is_plain and not (variant.paging or variant.eights) and widest <= 64:
            blocks.insert(0, (192, 128, 2, 384))
    in_fp8 = {"in_fp8": True} if variant.eights and target.has(Feature.MMA_FP8) and widest <= 256 else {}
    return [dict(zip(("block_M", "block_N", "stages", "threads"), block, strict=True)) | in_fp8 for block in blocks]


def _backward_configs(target: Target, variant: Variant, deterministic: bool, learned: Sequence[int]) -> list[Config]:
    """One each: the registers leave little choice."""
    widest, is_roomy = max(variant.tile_dims), target.shared_bytes > 200 << 10
    if widest > 256:
        block, second = (32, 16, 1, 256), (32, 16)
    elif widest > 128:
        block, second = ((64, 64, 2, 256), (128, 32)) if is_roomy else ((32, 16, 1, 256), (64, 16))
    elif not is_roomy:
        block, second = (64, 32, 2, 128), (64, 32)
    else:
        queries = 32 if variant.score_mod or variant.dropout else 64
        block, second = (128, queries, 2, 256), (128, queries)
    config = dict(zip(("block_keys", "block_queries", "stages", "threads"), block, strict=True))
    pass_configs = {"tilec.lean_producer": target.has(Feature.WGMMA) and widest > 96}
    return [{**config, "second_block": second, "pass_configs": pass_configs}]


def decode_block(target: Target, variant: Variant) -> dict[str, int]:
    """Few stages leave room for a third block on an SM, which evens out the SMs' shares."""
    block_n = 64 if sum(variant.tile_dims) <= 256 else 32
    if sum(variant.tile_dims) <= 128 and target.has(Feature.WGMMA):
        block_n = 128
    room = target.shared_bytes // 3 - (8 << 10)
    return {"block_N": block_n, "stages": max(2, min(3, room // (2 * block_n * sum(variant.tile_dims))))}


def _split_configs(target: Target, variant: Variant, most: int) -> list[Config]:
    """Up to 64 rows, with so many threads that each holds at most 128 sums."""
    config, rows = decode_block(target, variant), min(round_up(variant.heads // variant.kv_heads * most, 16), 64)
    if sum(variant.tile_dims) > 512 and target.shared_bytes < 200 << 10:
        config, rows = config | {"block_N": 16, "stages": 2 if target.shared_bytes > 160 << 10 else 1}, min(rows, 32)
    threads = 256 if rows * variant.tile_dims[1] > 128 * 128 else 128
    return [config | {"block_M": rows, "threads": threads}]


FORWARD, BACKWARD = Family(attention, _forward_configs, margin=0.1), Family(attention_backward, _backward_configs)
MENDING = Family(mending, lambda target, variant, is_backward: [{"starts_early": target.has(Feature.TMA)}])


# The cost model cannot read a list or a cache's lengths. It would take the walk for short, and choose small tiles.
TALL_FORWARD = Family(attention, _forward_configs, margin=1)
SPLIT = Family(split_attention, _split_configs)
SURVEY, LISTING = Family(survey, lambda *_: [{}]), Family(listing, lambda *_: [{}])


class Call(NamedTuple):
    """What the kernels take besides the queries, keys and values, and their results."""

    variant: Variant
    sequences: int
    queries: int  # the most that a sequence has
    keys: int
    starts: Sequence[Tensor | None]  # of the queries and of the keys, as columns of int32
    scale: float
    window: int
    captured: Sequence[Tensor]


def as_column(starts: Tensor | None) -> Tensor | None:
    return None if starts is None else starts.int().contiguous().unsqueeze(1)


def may_be_spoiled(variant: Variant, results: Sequence[Tensor]) -> bool:
    """Whether NaN at a hidden position may have reached the results. Only on the CPU is it free to look."""
    return variant.hides and (is_dry_run() or any(x.is_cuda or not x.isfinite().all() for x in results))


def splits_for(device: torch.device, blocks: int, keys: int) -> int:
    """Among how many blocks to share the keys, if one share of all sequences takes `blocks`."""
    sms, halves = processors(device), 2 * keys // FEWEST_KEYS
    if 0 < halves <= _FEW_SPLITS and blocks * halves <= sms:  # shorter shares still get an SM each
        return halves
    return _best_splits(sms, blocks, keys // FEWEST_KEYS)


@functools.lru_cache(maxsize=1024)
def _best_splits(sms: int, blocks: int, most: int) -> int:
    """Enough to fill the GPU, or a few more if that evens out the SMs' shares. A split has at least FEWEST_KEYS.

    >>> [_best_splits(132, blocks, 18) for blocks in (8, 128, 264, 315)]
    [16, 1, 1, 5]
    """

    def busiest(splits: int) -> float:
        length = most / splits
        return cdiv(blocks * splits, sms) * (length + (_SPLIT_COST if length < _LONG else _HIDDEN_SPLIT_COST))

    filling = max(1, min(_BLOCKS_PER_SM * sms // blocks, most))
    fewer = [sms // blocks] if 0 < sms // blocks < filling else []
    return min((filling, *fewer, *range(filling + 1, min(filling + _MORE_SPLITS, most) + 1)), key=busiest)


def attend(
    call: Call, tensors: Sequence[Tensor], parts: Tensor, sinks: Tensor | None, *, tables: Sequence[Tensor | None] = (),
    states: Tensor | None = None, seed: Tensor | None = None, dropout: tuple[int, float] = (0, 1.0),
) -> None:  # fmt: skip
    """The forward pass. `tensors` are the queries, keys, values and output; `tables` those of `table_types`."""
    variant, q = call.variant, tensors[0]
    sinks = None if sinks is None else sinks.contiguous()
    longest, most_keys = (call.queries, call.keys) if variant.packed else (0, 0)
    settings = seed, call.scale, *dropout, call.window, longest
    if variant.paging:
        is_split = call.queries <= _MOST_SPLIT_QUERIES
    else:
        is_split = call.queries == 1 and call.keys >= FEWEST_KEYS and not variant.dropout
    if is_split:
        most = 1 << (call.queries - 1).bit_length()
        blocks = call.sequences * variant.kv_heads * cdiv(variant.heads // variant.kv_heads * most, 64)
        splits = splits_for(q.device, blocks, min(call.keys, call.window or call.keys))
        own = call.scale, call.window, splits
        fixed = dataclasses.replace(variant, whole_keys=False), most  # a growing cache needs no second kernel
        SPLIT(fixed, {}, *tensors, parts, *call.starts, sinks, *own, *tables, *call.captured)
        if most == 1 and (variant.paging or not (variant.mask_mod or variant.score_mod)):
            return  # it has cleared the values that its query does not see
        variant = fixed[0]
    else:
        work = {
            "batch": q.shape[0],
            "queries": q.shape[2],
            "keys": 0 if variant.paging else tensors[1].shape[2],
            "window": call.window,
        }
        lists = lists_for(call, states, q, by_keys=[False])
        listed = dataclasses.replace(variant, listed=bool(lists))
        arguments = *tensors, parts, *call.starts, sinks, *settings, *tables, *lists, *call.captured
        family = TALL_FORWARD if (lists or variant.paging) and call.queries > 64 else FORWARD
        family((listed,), work | {"longest": longest}, *arguments)
    if may_be_spoiled(variant, tensors[3:]):
        MENDING((variant, False), {}, *tensors, *call.starts, *settings, most_keys, parts, *tables, *call.captured)


def lists_for(call: Call, states: Tensor | None, like: Tensor, by_keys: Sequence[bool]) -> list[Tensor]:
    """Lists by blocks of keys or of queries; none if the call should walk all tiles. `states` spares the survey."""
    variant = call.variant
    if not variant.mask_mod or call.keys < FEWEST_LISTED_KEYS or not call.sequences:
        return []
    if states is None:
        steps = steps_of(variant.mask_mod)
        sequences = call.sequences if variant.packed or depends_on(steps, 0) else 1
        heads = variant.heads if depends_on(steps, 1) else 1
        shape = sequences, heads, cdiv(call.queries, BLOCK), cdiv(call.keys, BLOCK)
        states = like.new_empty(shape, dtype=torch.int8)
        SURVEY((variant,), {}, states.unsqueeze(4), *call.starts, call.queries, call.keys, call.window, *call.captured)
    lists = []
    for is_by_keys in by_keys:
        count, length = states.shape[:1:-1] if is_by_keys else states.shape[2:]
        lists.append(like.new_empty((*states.shape[:2], count, 1 + length, 1), dtype=torch.int32))
        LISTING((is_by_keys,), {}, states.contiguous().unsqueeze(4), lists[-1])
    return lists
