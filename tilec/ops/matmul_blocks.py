"""The block shapes among which the matrix products choose.

Each table goes by the most rows that its lists are tried for. A list costs time when it is first used, and so is short.

The lists for `a` by rows and `b` by columns are those with which the cost model chose best on an H200, over the shapes
of benchmarks/gemm.py and layers of the models in benchmarks/ops_matmul.py, drawn with other seeds than that
benchmark's. The block whose warpgroups take alternate tiles, and the other lists, were chosen by hand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from tilec.hardware.mma import WGMMA_M
from tilec.hardware.targets import RESERVED_SHARED, WARP, Feature, Target
from tilec.math import cdiv, round_up
from tilec.ops.blocks import Config, Family
from tilec.ops.kernels.packed import FORMATS
from tilec.ops.kernels.product import Product
from tilec.ops.kernels.scaled_matmul import Scaling
from tilec.selection.epilogue_inputs import STORE_BYTES

_FEWEST_ROWS = 16
_MOST_STAGES = 8
_STORE_BYTES = 2 * STORE_BYTES  # a warp's two buffers for its stores
_TABLE_BYTES = 5  # a scale and a zero point, at most


class Block(NamedTuple):
    rows: int
    columns: int
    depth: int = 64
    threads: int = 128
    parts: int = 1
    pairs: bool = False  # of blocks, which share their loads
    turns: bool = False  # the warpgroups take them
    teams: bool = False  # the warpgroups take alternate tiles


Table = Mapping[float, Sequence[Block]]
_TEAMS = Block(128, 128, teams=True)

# fmt: off
# These two are the blocks with which the cost model did best on an H200.
_LINEAR: Table = {
    16: [Block(16, 64, 128, parts=2), Block(16, 64, 128, parts=4), Block(16, 80, 128), Block(16, 96, 128),
         Block(16, 112, 128), Block(16, 128, 128, parts=3)],
    32: [Block(32, 64, 128), Block(32, 64, 128, parts=2), Block(32, 64, 128, parts=4), Block(32, 80, 128),
         Block(32, 112, 128), Block(32, 128, 128, parts=3)],
    48: [Block(48, 64, 128, parts=2), Block(48, 64, 128, parts=4), Block(48, 128, 128), Block(48, 128, 128, parts=2)],
    64: [Block(32, 64, 128, parts=2), Block(48, 64, 128, pairs=True), Block(64, 64, 128, parts=2), Block(64, 128),
         Block(64, 128, parts=2), Block(64, 128, parts=3)],
    96: [Block(32, 64, 128), Block(48, 64, 128, pairs=True), Block(48, 128, pairs=True), Block(64, 80, 128),
         Block(64, 224, pairs=True), Block(96, 128, 64, 256, parts=3)],
    128: [Block(48, 64, 128), Block(64, 64, 128), Block(64, 80, 128), Block(64, 128, pairs=True),
          Block(64, 128, parts=2), Block(64, 160, pairs=True), Block(64, 160, parts=2), Block(64, 224, pairs=True),
          Block(96, 128, 64, 256, parts=4), Block(128, 208, 64, 256)],
    192: [Block(48, 64, 128), Block(64, 128), Block(64, 192), Block(64, 224), Block(96, 64, 128),
          Block(96, 128, 64, 256), Block(96, 128, 64, 256, parts=4), Block(160, 128, 64, 256),
          Block(160, 128, 64, 256, parts=3), Block(192, 128, 64, 384), Block(160, 64)],
    256: [Block(64, 64, 128), Block(64, 96, 128), Block(64, 128, pairs=True), Block(64, 128, parts=4),
          Block(64, 160, pairs=True), Block(128, 96, 64, 256), Block(128, 128, 64, 256), Block(128, 144, 64, 256),
          Block(128, 160, 64, 256), Block(128, 224, 64, 256), Block(128, 256, 64, 256, pairs=True)],
    512: [Block(64, 128), Block(64, 128, parts=4), Block(64, 160), Block(64, 256), Block(96, 128, 64, 256),
          Block(96, 128, 64, 256, parts=2), Block(128, 112, 64, 256), Block(128, 128, 64, 256),
          Block(128, 144, 64, 256), Block(128, 192, 64, 256), Block(128, 256, 64, 256), Block(160, 128, 64, 256),
          Block(160, 128, 64, 256, parts=3), Block(64, 64, 128)],
    1024: [Block(64, 128), Block(64, 128, parts=4), Block(64, 192), Block(128, 128, 64, 256), Block(128, 144, 64, 256),
           Block(128, 160, 64, 256), Block(128, 192, 64, 256, pairs=True), Block(128, 224, 64, 256),
           Block(128, 256, 64, 256), Block(192, 128, 64, 384), Block(192, 192, 64, 384),
           Block(256, 160, 64, 256, pairs=True), Block(128, 208, 64, 256), _TEAMS],
    inf: [Block(128, 64, 128, 256), Block(128, 128, 64, 256), Block(128, 160, 64, 256), Block(128, 192, 64, 256),
          Block(128, 208, 64, 256), Block(128, 224, 64, 256), Block(128, 232, 64, 256, pairs=True),
          Block(128, 256, 64, 256), Block(128, 256, 64, 256, pairs=True), Block(192, 112, 64, 384),
          Block(192, 192, 64, 384), _TEAMS],
}
_SCALED: Table = {
    16: [Block(16, 64, 512)],
    32: [Block(32, 64, 512)],
    64: [Block(64, 32, 512), Block(64, 64, 512)],
    256: [Block(64, 32, 512), Block(64, 64, 512), Block(128, 64, 256, 256, turns=True),
          Block(128, 128, 256, 256, turns=True)],
    inf: [Block(128, 128, 256, 256, turns=True), Block(128, 256, 128, 256, pairs=True)],
}
# A tile whose last dimension is not K is loaded in panels of 64.
_TRANSPOSED: Table = {
    16: [Block(16, 64, 256), Block(16, 128, 128), Block(16, 64, 128, parts=4), Block(16, 128, 128, parts=3)],
    32: [Block(32, 64, 128), Block(32, 128, 128), Block(32, 128, 128, parts=2), Block(32, 128, 128, parts=4)],
    256: [Block(64, 64, 128), Block(64, 128), Block(64, 256), Block(64, 128, parts=4), Block(128, 128, 64, 256),
          Block(128, 256, 64, 256), Block(64, 192), Block(192, 192, 64, 384)],
    inf: [Block(64, 128), Block(64, 128, parts=4), Block(128, 64, 128, 256), Block(128, 128, 64, 256),
          Block(128, 192, 64, 256), Block(128, 256, 64, 256), Block(128, 256, 64, 256, pairs=True), _TEAMS],
}
_GATED: Table = {  # the columns of both weights together
    16: [Block(16, 64, 256), Block(16, 128, 128), Block(16, 256)],
    32: [Block(32, 128, 128), Block(32, 256)],
    256: [Block(64, 64, 128), Block(64, 128), Block(64, 256), Block(128, 128, 64, 256), Block(128, 256, 64, 256)],
    inf: [Block(64, 128), Block(128, 128, 64, 256), Block(128, 256, 64, 256), Block(128, 256, 64, 256, pairs=True)],
}
_GROUPED: Table = {32: [Block(64, 256)], inf: [Block(128, 256, 64, 256)]}  # by the rows of an average group
# These join the others where `is_deep` holds.
_DEEP = [
    Block(16, 64, 256, parts=16), Block(16, 64, 256, parts=32), Block(64, 128, parts=8), Block(64, 128, parts=16),
    Block(128, 128, 64, 256, parts=16), *(Block(64, 64, 128, parts=parts) for parts in (2, 4, 8, 16, 32)),
]
_DEEP_AND_TALL = [Block(128, 64, 128, 256, parts) for parts in (4, 8, 11)]  # TMA is slow on rows beyond `a`
# With packed weights, two warpgroups or more take turns to decode and to multiply.
_PACKED: Table = {
    **{rows: [*(Block(rows, 128, 256, 256, parts) for parts in (1, 2, 3, 4, 8)), Block(rows, 256, 128, 512, parts=4)]
       for rows in (8, 16, 32)},
    64: [Block(64, 128, 128, 256, parts) for parts in (1, 2, 3, 4)],
    128: [Block(rows, 128, 128, 256, parts) for rows in (64, 128) for parts in (1, 2, 4)],
    512: [Block(32, 128, 256, 256), Block(64, 128, 128, 256), Block(96, 128, 128, 256),
          *(Block(128, 128, 128, 256, parts) for parts in (1, 2, 3)), Block(192, 128, 64, 256),
          Block(256, 128, 64, 256), Block(256, 128, 64, 256, parts=2)],
    inf: [Block(64, 128, 128, 256), Block(128, 128, 128, 256), Block(128, 128, 128, 256, parts=2),
          Block(160, 128, 128, 256), Block(192, 128, 64, 256), Block(224, 128, 64, 256),
          Block(256, 128, 64, 256, pairs=True)],
}
_PACKED_GROUPED: Table = {
    8: [Block(16, 128, 256, 256)], 32: [Block(48, 128, 128, 256)], inf: [Block(128, 128, 128, 256)],
}
# These are for other cards.
_BLACKWELL: Table = {
    16: [Block(16, 64, 256), Block(16, 128, 128), Block(16, 128, 128, parts=4)],
    256: [Block(64, 64, 128), Block(128, 128), Block(128, 256, 64, 256), Block(128, 128, parts=4)],
    inf: [Block(128, 64), Block(128, 64, parts=4), Block(128, 128), Block(128, 256, 64, 256),
          Block(128, 256, 64, 256, pairs=True)],
}
_OTHERS: Table = {
    16: [Block(16, 64, 128), Block(16, 128), Block(16, 64, 128, parts=4)],
    256: [Block(64, 64), Block(64, 128), Block(64, 64, parts=4), Block(128, 128, 32)],
    inf: [Block(64, 64), Block(64, 64, parts=4), Block(128, 128, 32), Block(128, 256, 32, 256)],
}
_OTHERS_SCALED: Table = {16: [Block(16, 64, 128)], inf: [Block(64, 64, 128), Block(128, 128, 128, 256)]}
_OTHERS_GROUPED: Table = {32: [Block(32, 128)], inf: [Block(128, 128, 32)]}
_OTHERS_PACKED: Table = {
    16: [Block(16, 128, 128), Block(16, 128, 128, parts=4)],
    64: [Block(64, 128), Block(64, 128, parts=4)],
    inf: [Block(128, 128, 64, 256)],
}
# fmt: on
MATMUL_ROWS = sorted({*_LINEAR, *_TRANSPOSED, *_BLACKWELL, *_OTHERS})
GATED_ROWS, SCALED_ROWS = sorted({*_GATED, *_OTHERS}), sorted({*_SCALED, *_OTHERS_SCALED})
GROUPED_ROWS = sorted(_GROUPED)
PACKED_ROWS, PACKED_GROUPED_ROWS = sorted({*_PACKED, *_OTHERS_PACKED}), sorted(_PACKED_GROUPED)


def rounded(size: int, steps: int = 32) -> int:
    """To so many steps in an octave, which is finely, since one tile more may be one wave more.

    >>> [rounded(size) for size in (0, 1, 17, 3000, 4100, 11008)]
    [0, 1, 32, 3008, 4224, 11008]
    """
    step = max(_FEWEST_ROWS, (1 << size.bit_length()) // (2 * steps))
    return size if size < step else round_up(size, step)


# N seldom changes, and the blocks' widths are not round.
_ROUNDINGS: Mapping[str, Callable[[int], int]] = {
    "M": rounded,
    "N": functools.partial(rounded, steps=128),
    "K": rounded,
}


def families(
    factory: Callable[..., Any], configs: Callable[..., Sequence[Config]], bounds: Sequence[float]
) -> Callable[[int], Family]:
    """The family for a product of so many rows."""
    by_rows = {most: Family(factory, functools.partial(configs, most), _ROUNDINGS) for most in bounds}
    return lambda rows: next(family for most, family in by_rows.items() if rows <= most)


def _listed(table: Table, rows: float) -> Sequence[Block]:
    return next(blocks for most, blocks in table.items() if rows <= most)


def blocks_for(rows: float, target: Target, product: Product) -> Sequence[Block]:
    if target.has(Feature.WGMMA):
        return _listed(_LINEAR if product.b_is_nk and not product.a_is_km else _TRANSPOSED, rows)
    return _listed(_BLACKWELL if target.has(Feature.TCGEN05) else _OTHERS, rows)


def _stages(target: Target, stage_bytes: int, other_bytes: int) -> int:
    """As many as fit."""
    stages = (target.shared_bytes - 3 * RESERVED_SHARED - other_bytes) // stage_bytes
    return max(2, min(stages, _MOST_STAGES if target.has(Feature.TMA) else 4))


def config_of(block: Block, target: Target, item_bytes: int = 2) -> dict[str, Any]:
    """A program with run-time sizes cannot tell whether pairs or teams pay, so each block says it."""
    stage_bytes = (block.rows + block.columns) * block.depth * item_bytes
    sharing = ("multicast", "block_pairs") if target.has(Feature.TCGEN05) else ("multicast",)
    return {
        "block_M": block.rows,
        "block_N": block.columns,
        "block_K": block.depth,
        "stages": _stages(target, stage_bytes, (1 + block.teams) * block.threads // WARP * _STORE_BYTES),
        "threads": block.threads,
        "pass_configs": {f"tilec.{name}": block.pairs for name in sharing} | {"tilec.alternate_tiles": block.teams},
    }


def matmul_config(block: Block, target: Target) -> Config:
    config = config_of(block, target)
    config["pass_configs"]["tilec.tile_counter"] = False  # parts differ by one step at most
    return config | {"parts": block.parts, "starts_early": target.has(Feature.TMA)}


def matmul_configs(rows: float, target: Target, product: Product) -> list[Config]:
    return [matmul_config(block, target) for block in blocks_for(rows, target, product)]


def is_deep(batch: int, m: int, n: int, k: int) -> bool:
    """Whether a narrow result has so few tiles, and so long a K, that the usual lists may leave most of the card idle.

    >>> is_deep(1, 256, 256, 16384), is_deep(1, 2048, 16, 4096), is_deep(1, 8, 1024, 14336)
    (True, True, False)
    """
    return k >= max(16 * n, 2048) and batch * cdiv(m, 64) * cdiv(n, 128) <= 72


def deep_configs(rows: float, target: Target, product: Product) -> list[Config]:
    blocks = dict.fromkeys([*blocks_for(rows, target, product), *_DEEP, *(_DEEP_AND_TALL if rows > 96 else ())])
    return [matmul_config(block, target) for block in blocks]


def gated_configs(rows: float, target: Target, product: Product) -> list[Config]:
    blocks = _listed(_GATED, rows) if target.has(Feature.WGMMA) else blocks_for(rows, target, product)
    return [config_of(block, target) | {"block_N": block.columns // 2} for block in blocks if block.parts == 1]


def scaled_config(block: Block, target: Target) -> Config:
    config = config_of(block, target, item_bytes=1)
    config["pass_configs"] |= {"tilec.take_turns": block.turns, "tilec.swap_operands": block.rows % WGMMA_M != 0}
    return config


def scaled_configs(rows: float, target: Target, product: Product, scaling: Scaling) -> list[Config]:
    return [scaled_config(x, target) for x in _listed(_SCALED if target.has(Feature.WGMMA) else _OTHERS_SCALED, rows)]


def _for_packed(config: Config, target: Target, product: Product, result_bytes: int) -> Config:
    """The codes leave room for more stages. They are decoded into registers, unless tcgen05 is to read them."""
    assert product.coding is not None
    rows, columns, depth = config["block_M"], config["block_N"], config["block_K"]
    holds_b = not (target.has(Feature.TCGEN05) and rows >= WGMMA_M)
    tables = cdiv(depth, product.coding.group) * _TABLE_BYTES if product.coding.group else 0
    stage_bytes = rows * depth * 2 + columns * (depth * FORMATS[product.coding.format].bits // 8 + tables)
    stages = _stages(target, stage_bytes, result_bytes + (0 if holds_b else columns * depth * 2))
    # The compiler would leave few rows to mma.sync, which loads all of `a` again for every warp.
    pass_configs = {**config["pass_configs"], "tilec.register_operands": True}
    if product.coding.format == "int4" and depth == 64 and target.has(Feature.WGMMA):
        pass_configs["tilec.rotate"] = False  # the other warpgroup hides so little decoding, 4% better on an H200
    return {**config, "stages": stages, "holds_b": holds_b, "pass_configs": pass_configs}


def packed_config(block: Block, target: Target, product: Product) -> Config:
    is_staged = block.parts == 1 and product.stages_result(block.rows)
    return _for_packed(matmul_config(block, target), target, product, is_staged * block.rows * block.columns * 2)


def packed_configs(rows: float, target: Target, product: Product) -> list[Config]:
    table = _PACKED if target.has(Feature.WGMMA) else _OTHERS_PACKED
    return [packed_config(block, target, product) for block in _listed(table, rows)]


def packed_grouped_configs(rows: float, target: Target, product: Product) -> list[Config]:
    block = _listed(_PACKED_GROUPED if target.has(Feature.WGMMA) else _OTHERS_PACKED, rows)[0]
    return [_for_packed(_listing(_grouped_config(block, target), target), target, product, 0)]


def _grouped_config(block: Block, target: Target) -> Config:
    config = config_of(block, target)
    # A plain clear runs while the tile's bounds are loaded. A folded one must wait for them.
    config["pass_configs"]["tilec.fold_clears"] = False
    return config


def _listing(config: Config, target: Target) -> Config:
    return {**config, "starts_early": target.has(Feature.TMA)}


def grouped_configs(rows: float, target: Target, product: Product) -> list[Config]:
    """One each, since the cost model does not know the groups' sizes."""
    table = _GROUPED if target.has(Feature.WGMMA) or target.has(Feature.TCGEN05) else _OTHERS_GROUPED
    return [_grouped_config(block, target) for block in _listed(table, rows)]


def gathering_configs(rows: float, target: Target, product: Product) -> list[Config]:
    """For two weights. Only the tiles after the last group are shorter, so a block may stay and take them by stride."""
    return [
        {**x, "block_N": x["block_N"] // 2, "pass_configs": {**x["pass_configs"], "tilec.persistent": True}}
        for x in listing_configs(rows, target, product)
    ]


def listing_configs(rows: float, target: Target, product: Product) -> list[Config]:
    return [_listing(config, target) for config in grouped_configs(rows, target, product)]
