"""Pairs neighbouring blocks for tcgen05's `cta_group::2`: one MMA serves both, and each block holds half of B.

The even block's issuer runs every GEMM for the two. Both producers' loads count on its barriers, its commits arrive in
both blocks, and both blocks' threads hand their accumulators back to it. Legal where the two blocks run the same GEMMs
on the same B, and only TMA and the MMAs touch the operands in shared memory.

>>> from tests.passes import show
>>> show("pair_blocks", '''
... for k in T.Pipelined(4, num_stages=3):
...     T.copy(A[bx * 128, k * 64], a)
...     T.copy(B[0, k * 64], b)
...     T.gemm(a, b, acc, transpose_B=True, clear_accum=k == 0)
... ''', target="sm_100a", rows=128, grid=2, block_pairs=True)
  for k in range(4):
    acquire a_b
    tma A to a
    tma B to b
    commit a_b
    wait a_b
-   tcgen05 acc += a @ b, from 0 if k == 0
+   tcgen05 acc += a @ b, from 0 if k == 0, on a pair
    advance a_b
    release a_b
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tilec.hardware.tcgen05 import PAIR
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context
from tilec.ir.expr import ZERO, Expr, Var
from tilec.ir.scaled import RIGHT, ScaledGemm
from tilec.ir.scheduled import Channel, ChannelOp, TensorCopy, channel_of, channels_of
from tilec.ir.stmt import Block, For, Gemm, Stmt, replace_statements, walk
from tilec.ir.tmem import is_tcgen05
from tilec.layout.shared import CHUNK, SharedLayout
from tilec.layout.tmem import LANES
from tilec.schedule.channels import with_channel
from tilec.schedule.grid.clusters import (
    FEW_ITERATIONS,
    LEAST_SAVING,
    Cluster,
    Neighbours,
    cluster_doubt,
    cluster_obstacle,
)
from tilec.selection.copies import instruction_box
from tilec.selection.tcgen05 import form_of


def pair_blocks(body: Block, has_issuer: bool, context: Context) -> tuple[Block, Cluster | None]:
    gemms = [stmt for stmt in walk(body) if is_tcgen05(stmt) and not stmt.by_hand]
    if not gemms:
        return body, None
    operands = {tile for gemm in gemms for tile in _tiles_read(gemm)}
    channels = [channel for channel in channels_of(body) if not operands.isdisjoint(channel.tiles)]
    rank = Var.counter("rank", PAIR)
    obstacle = None if has_issuer else "no added warp issues the MMAs"
    obstacle = obstacle or _shape_obstacle(gemms) or _operand_obstacle(gemms, channels, body)
    axis = 0 if obstacle else _axis(gemms, channels, rank, body, context)
    if isinstance(axis, str):
        obstacle, axis = axis, 0
    trial = replace(context, tiles=dict(context.tiles))
    cluster = Cluster({axis: rank})
    paired = obstacle or cluster_obstacle(body, cluster, context) or _paired(gemms, channels, rank, body, trial)
    names = " and ".join(dict.fromkeys(f"`{gemm.b.buffer.name}`" for gemm in gemms))
    benefit = f"pairs of blocks along {'xyz'[axis]} run each MMA together, and each holds half of {names}"
    if isinstance(paired, str):
        context.decide("block_pairs", gemms[0].loc, benefit, paired)
    elif context.decide("block_pairs", gemms[0].loc, benefit, doubt=_doubt(body, cluster, context)):
        context.tiles.update(trial.tiles)
        return paired, cluster
    return body, None


def _tiles_read(gemm: Gemm) -> list[Buffer]:
    """Its operands and block scales. Each block has the scales of its own rows of A, and of all of B."""
    return [access.buffer for access in gemm.accesses() if access.async_proxy and access.buffer.scope == "shared"]


def _n_dimension(gemm: Gemm) -> int:
    """Of B's ring."""
    return len(gemm.b.extents) - (2 if gemm.transpose_b else 1)


def _shape_obstacle(gemms: list[Gemm]) -> str | None:
    for gemm in gemms:
        form, (m, n, _), where = form_of(gemm), gemm.mnk, f"the GEMM of line {gemm.loc.line}"
        assert form is not None
        if form.rows != LANES:  # a pair would fold the columns over the lanes, which gives the fragment another layout
            return f"{where} has {m} rows, and a pair needs a multiple of {LANES} in each block"
        if n not in (pair := replace(form, m=PAIR * LANES, blocks=PAIR)).widths:
            return f"{where} has {n} columns, and a pair takes up to {pair.widths[0]} in steps of {pair.n_step}"
    return None


def _operand_obstacle(gemms: list[Gemm], channels: list[Channel], body: Block) -> str | None:
    """The odd block's threads could not wait for a tile, since only the even block's barrier counts its bytes."""
    rings = [ring for channel in channels for ring in channel.tiles]
    for stmt in (s for s in walk(body) if s not in gemms and not (isinstance(s, TensorCopy) and s.channel)):
        if ring := next((access.buffer.root for access in stmt.accesses() if access.buffer.root in rings), None):
            return f"line {stmt.loc.line} uses `{ring.name}`, whose arrival only one block of a pair would see"
    for gemm in gemms:
        if own := next((tile for tile in _tiles_read(gemm) if tile not in rings), None):
            return f"the threads fill `{own.name}`, and a pair's operands in shared memory must come by TMA"
        tile, along = gemm.b.buffer, _n_dimension(gemm)
        is_cut_alike = all(_n_dimension(other) == along for other in gemms if other.b.buffer is tile)
        if not is_cut_alike or any(other.a.buffer is tile for other in gemms):
            return f"the GEMMs use `{tile.name}` in two ways, so no half of it serves them all"
        if gemm.b.extents[along] != tile.extents[along]:
            return f"the GEMM of line {gemm.loc.line} takes only some of the columns that `{tile.name}` holds"
    return None


def _axis(gemms: list[Gemm], channels: list[Channel], rank: Var, body: Block, context: Context) -> int | str:
    """That along which neighbours share every B and keep in step; or why there is none."""
    rights = {gemm.b.buffer for gemm in gemms}
    rights |= {gemm.scale_tile(RIGHT).buffer for gemm in gemms if isinstance(gemm, ScaledGemm)}
    loads = [stmt for stmt in walk(body) if isinstance(stmt, TensorCopy) and stmt.tile.buffer in rights]
    steps = [stmt for stmt in walk(body) if isinstance(stmt, ChannelOp) and stmt.channel in channels]
    reason = "no two neighbouring blocks load the same B; give blocks that share one adjacent indices"
    for axis in (axis for axis in range(3) if context.kernel.grid[axis].hi >= PAIR):
        neighbours = Neighbours(body, context.kernel.block[axis], rank)
        if all(map(neighbours.agree_on, loads)):
            apart = (s for s in (*gemms, *loads, *steps) if not (neighbours.keep_step(s) and neighbours.agree_on(s)))
            if (stmt := next(apart, None)) is None:
                return axis
            reason = f"neighbours along {'xyz'[axis]} share B, but do not run line {stmt.loc.line} alike"
    return reason


def _paired(gemms: list[Gemm], channels: list[Channel], rank: Var, body: Block, context: Context) -> Block | str:
    changes: dict[Stmt, list[Stmt]] = {}
    halves: dict[Buffer, Buffer] = {}
    for ring, along in {gemm.b.buffer: _n_dimension(gemm) for gemm in gemms}.items():
        loads = [stmt for stmt in walk(body) if isinstance(stmt, TensorCopy) and stmt.tile.buffer is ring]
        extents = tuple(n // PAIR if dim == along else n for dim, n in enumerate(ring.extents))
        halves[ring] = half = Buffer.new(ring.name, extents, ring.dtype, "shared", ring.loc)
        if (layout := _half_layout(context.tiles[ring], extents[1:])) is None:
            return f"no matrix descriptor can address half of `{ring.name}`"
        context.tiles[half] = layout
        for load in loads:
            if (part := _half_load(load, half, along, rank, layout)) is None:
                return f"the load of line {load.loc.line} does not divide into a half for each block"
            changes[load] = [part]
    for gemm in gemms:
        assert gemm.plan is not None
        b = _halved(gemm.b, _n_dimension(gemm), ZERO, halves[gemm.b.buffer])
        changes[gemm] = [replace(gemm, b=b, plan=replace(gemm.plan, blocks=PAIR))]
    body = replace_statements(body, changes)
    for channel in channels:
        tiles = tuple(halves.get(ring, ring) for ring in channel.tiles)
        body = with_channel(body, channel, replace(channel, is_paired=True, tiles=tiles))
    return _with_bytes_recounted(body)


def _halved(region: Region, dim: int, shift: Expr, buffer: Buffer) -> Region:
    start = tuple(at + shift if d == dim else at for d, at in enumerate(region.start))
    return Region(buffer, start, tuple(n // PAIR if d == dim else n for d, n in enumerate(region.extents)))


def _half_layout(whole: SharedLayout, shape: tuple[int, ...]) -> SharedLayout | None:
    """Halved rows may need narrower panels."""
    fitting = (
        x.panel for x in SharedLayout.candidates(shape, whole.itemsize) if x.panel and x.panel <= (whole.panel or 0)
    )
    panel = next(fitting, None)
    if panel is None or (whole.chunk != CHUNK and panel != whole.panel):
        return None
    return replace(whole, shape=shape, panel=panel)


def _half_load(load: TensorCopy, half: Buffer, along: int, rank: Var, layout: SharedLayout) -> TensorCopy | None:
    """The even block takes the first half of N."""
    shift = len(half.shape) - 1 - load.pairs[-1][1]  # `pairs` were made for the tile, before it became a ring
    dims, n = [inner + shift for _, inner in load.pairs], half.extents[along]
    if (
        len(set(dims)) < len(dims)
        or load.tile.extents[along] != PAIR * n
        or load.tensor.buffer.root.address is not None
    ):
        return None
    tensor = _halved(load.tensor, load.pairs[dims.index(along)][0], rank * n, load.tensor.buffer)
    tile = _halved(load.tile, along, ZERO, half)
    box = instruction_box(tile, dims, layout)
    return replace(load, tensor=tensor, tile=tile, box=box) if box else None


def _with_bytes_recounted(block: Block) -> Block:
    result = [stmt.map_blocks(_with_bytes_recounted) for stmt in block]
    for at, stmt in enumerate(result):
        if isinstance(stmt, ChannelOp) and stmt.kind == "acquire" and stmt.channel.is_paired:
            own = (later for later in result[at + 1 :] if channel_of(later) is stmt.channel)
            loads = itertools.takewhile(lambda later: isinstance(later, TensorCopy), own)
            result[at] = replace(stmt, nbytes=sum(load.nbytes for load in loads if isinstance(load, TensorCopy)))
    return tuple(result)


def _doubt(body: Block, cluster: Cluster, context: Context) -> str | None:
    if context.options.multicast or context.options.cluster_size:
        return "multicast is forced, and a pair has no tile that both blocks load whole"
    loops = [stmt for stmt in walk(body) if isinstance(stmt, For) and any(map(is_tcgen05, walk(stmt.body)))]
    if not loops:
        return "no loop of GEMMs would repay a cluster's slower launch"
    rights = {gemm.b.buffer for gemm in walk(loops) if is_tcgen05(gemm)}
    loads = [stmt for stmt in walk(loops) if isinstance(stmt, TensorCopy) and stmt.channel]
    if sum(x.nbytes for x in loads if x.tile.buffer in rights) / PAIR < LEAST_SAVING * sum(x.nbytes for x in loads):
        return "half of B is few of the bytes loaded"
    return cluster_doubt(loops, cluster, math.prod(loop.extent.hi for loop in loops) <= FEW_ITERATIONS, body, context)
