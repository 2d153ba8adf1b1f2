"""The block shapes among which the matrix products choose."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilec.hardware.targets import RESERVED_SHARED, WARP, Feature, Target
from tilec.ops.blocks import Config, Family
from tilec.ops.kernels.product import Product
from tilec.ops.kernels.scaled_matmul import GROUP, Scaling

_FEWEST_ROWS = 16
_MOST_STAGES = 8
_STORE_BYTES = 4096  # a warp's buffers for its stores
_PANEL = 64  # columns of a tile that is stored [K, N] come in multiples of this, or in one power of two
_STEPS_IN_AN_OCTAVE = 32


class Block(NamedTuple):
    rows: int
    columns: int
    depth: int = 64
    threads: int = 128
    parts: int = 1
    pairs: bool = False  # of blocks, which share their loads


# By the most rows that they are tried for. Every list costs time when it is first used, and so is short.
Blocks = Mapping[float, Sequence[Block]]
_ANY = float("inf")
MOST_ROWS = 16, 256, _ANY
_HOPPER: Blocks = {
    16: [Block(16, 32, 256), Block(16, 128, 128), Block(16, 128, 128, parts=4)],
    256: [Block(64, 64, 128), Block(64, 128), Block(128, 128, 64, 256)],
    _ANY: [Block(128, 256, 64, 256), Block(128, 128, 64, 256), Block(64, 128), Block(64, 128, parts=4)],
}
_BLACKWELL: Blocks = {
    16: [Block(16, 32, 256), Block(16, 128, 128), Block(16, 128, 128, parts=4)],
    256: [Block(64, 64, 128), Block(128, 128), Block(128, 256), Block(128, 128, parts=4)],
    _ANY: [Block(128, 256, 64, 256, pairs=True), Block(128, 256, 64, 256), Block(128, 128), Block(128, 64, parts=4)],
}
_OTHERS: Blocks = {
    16: [Block(16, 32, 256), Block(16, 128), Block(16, 64, 128, parts=4)],
    256: [Block(64, 64), Block(64, 128), Block(128, 128, 32), Block(64, 64, parts=4)],
    _ANY: [Block(128, 256, 32, 256), Block(128, 128, 32), Block(64, 64), Block(64, 64, parts=4)],
}


def rounded(size: int) -> int:
    """Finely, since one tile more may be one wave more.

    >>> [rounded(size) for size in (0, 1, 17, 3000, 4100, 11008)]
    [0, 1, 32, 3008, 4224, 11008]
    """
    step = max(_FEWEST_ROWS, (1 << size.bit_length()) // (2 * _STEPS_IN_AN_OCTAVE))
    return size if size < step else -(-size // step) * step


def families(factory: Callable[..., Any], configs: Callable[..., Sequence[Config]]) -> Callable[[int], Family]:
    """The family for a product of so many rows."""
    by_rows = {most: Family(factory, functools.partial(configs, most), rounded) for most in MOST_ROWS}
    return lambda rows: next(family for most, family in by_rows.items() if rows <= most)


def blocks_for(most: float, target: Target, product: Product) -> list[Block]:
    table = _HOPPER if target.has(Feature.WGMMA) else _BLACKWELL if target.has(Feature.TCGEN05) else _OTHERS
    return [x for x in table[most] if product.b_is_nk or x.columns % _PANEL == 0 or _PANEL % x.columns == 0]


def config_of(block: Block, target: Target, item_bytes: int = 2) -> dict[str, Any]:
    """As many stages as fit. A program with run-time sizes cannot tell whether pairs pay, so each block says it."""
    room = target.shared_bytes - 3 * RESERVED_SHARED - block.threads // WARP * _STORE_BYTES
    stages = room // ((block.rows + block.columns) * block.depth * item_bytes)
    return {
        "block_M": block.rows,
        "block_N": block.columns,
        "block_K": block.depth,
        "stages": max(2, min(stages, _MOST_STAGES if target.has(Feature.TMA) else 4)),
        "threads": block.threads,
        "pass_configs": {"tilec.multicast": block.pairs},
    }


def matmul_config(block: Block, target: Target) -> Config:
    config = config_of(block, target)
    config["pass_configs"]["tilec.tile_counter"] = False  # parts differ by one step at most
    return config | {"parts": block.parts, "starts_early": target.has(Feature.TMA)}


def matmul_configs(most: float, target: Target, product: Product) -> list[Config]:
    return [matmul_config(block, target) for block in blocks_for(most, target, product)]


def gated_configs(most: float, target: Target, product: Product) -> list[Config]:
    """Each weight takes half of a block's columns."""
    blocks = (x for x in blocks_for(most, target, product) if x.parts == 1 and x.columns in (32, 64, 128, 256))
    return [config_of(block, target) | {"block_N": block.columns // 2} for block in blocks]


def scaled_config(block: Block, target: Target) -> Config:
    config = config_of(block._replace(depth=GROUP), target, item_bytes=1)
    del config["block_K"]
    return config


def scaled_configs(most: float, target: Target, product: Product, scaling: Scaling) -> list[Config]:
    blocks = [Block(64, 64), Block(64, 128)] + [Block(128, 128, threads=256)] * (most > 16)
    if target.has(Feature.WGMMA) and most == _ANY:
        blocks += [Block(128, 256, threads=256)]
    return [scaled_config(block, target) for block in blocks]


def grouped_configs(most: float, target: Target, product: Product) -> list[Config]:
    """One each, by the rows of an average group: the cost model does not know the groups' sizes."""
    if not (target.has(Feature.WGMMA) or target.has(Feature.TCGEN05)):
        return [config_of({16: Block(32, 128), 256: Block(64, 128), _ANY: Block(128, 128, 32)}[most], target)]
    return [config_of(Block(64, 256) if most == 16 else Block(128, 256, 64, 256), target)]
