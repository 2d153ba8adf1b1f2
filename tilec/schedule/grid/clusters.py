"""Pairs neighbouring blocks into clusters, in which each loads half of a tile that both need.

Legal where a load's address, and all that decides whether its channel moves, are equal in two neighbouring blocks. If
the grid is odd that way, the spare block repeats its partner's work, which must then be harmless.

>>> from tests.passes import show
>>> show("form_clusters", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=3):
...     T.copy(A[0, k * 64], a)
...     T.gemm(a, a, acc)
... ''', grid=2, multicast=True)
  for k in range(8):
    acquire a
-   tma A to a
+   tma A to a, half for both blocks
    commit a
    wait a
    wgmma acc += a @ a, from 0 if k == 0
    if 0 < k:
      release a
    advance a
  release a
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilec.analysis.by_hand import waits_for_other_blocks
from tilec.analysis.uniformity import Taint
from tilec.hardware import tma
from tilec.hardware.targets import Feature
from tilec.ir.buffer import Region
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Var, as_expr, cast
from tilec.ir.scheduled import ChannelOp, TensorCopy, channels_of, has_gathers
from tilec.ir.stmt import (
    LOOPS,
    Atomic,
    Block,
    Extern,
    For,
    Gemm,
    Let,
    Print,
    Stmt,
    Store,
    read,
    replace_statements,
    walk,
    walk_paths,
    written,
)
from tilec.layout.shared import LINE
from tilec.schedule.channels import with_channel

BLOCKS = 2
BUSY_FLOPS_A_BYTE = 80  # a loop that computes more than this for each byte loaded does not wait for L2
LEAST_SAVING = 0.15  # of the bytes loaded
# A single wave repays the slower launch of a cluster only if its loop is starved, and has more than a few iterations.
STARVED_FLOPS_A_BYTE = 48
FEW_ITERATIONS = 32
LARGEST_FORMULA = 50  # nodes
_NOTHING_SHARED = "no two neighbouring blocks load the same tile; give blocks that share one adjacent indices"


@dataclass(frozen=True)
class Cluster:
    axis: int
    rank: Var


class Neighbours:
    """What is the same in blocks 2i and 2i + 1 along one block index."""

    def __init__(self, body: Block, index: Var, rank: Var) -> None:
        paired = _in_terms_of_pairs(body, index, rank)
        self._twins = dict(zip(walk(body), walk(paired), strict=True))
        self._taint = Taint(paired, [rank, index], lambda buffer: False)

    def agree_on(self, stmt: Stmt) -> bool:
        """Whether both give it the same operands."""
        return not self._taint.in_operands(self._twins[stmt])

    def keep_step(self, stmt: Stmt) -> bool:
        """Whether both run it equally often."""
        return not self._taint.controls(self._twins[stmt])


def form_clusters(body: Block, context: Context) -> tuple[Block, Cluster | None]:
    loads = {stmt: parents for stmt, parents in walk_paths(body) if isinstance(stmt, TensorCopy) and stmt.channel}
    looped = {
        load: loops[-1] for load, parents in loads.items() if (loops := [p for p in parents if isinstance(p, For)])
    }
    if not looped:
        return body, None
    rank = Var.counter("rank", BLOCKS)
    choices = {axis: _halves(body, list(looped), axis, rank, context) for axis in range(3)}
    axis = max(choices, key=lambda axis: sum(load.nbytes for load in choices[axis]))
    halves, loop = choices[axis], next(iter(looped.values()))
    obstacle = cluster_obstacle(body, axis, context) if halves else waits_for_other_blocks(context) or _NOTHING_SHARED
    if not context.target.has(Feature.FAST_MULTICAST):
        obstacle = f"on {context.target} a multicast is a call, across which no registers can change hands"
    names = " and ".join(dict.fromkeys(f"`{load.tile.buffer.name}`" for load in halves))
    benefit = f"pairs of blocks along {'xyz'[axis]} each load half of {names} for both"
    doubt = _doubt(looped, list(halves), axis, body, context)
    if not context.decide("multicast", loop.loc, benefit, obstacle, doubt):
        return body, None
    body = replace_statements(body, {load: [half] for load, half in halves.items()})
    for channel in dict.fromkeys(load.channel for load in halves if load.channel):
        body = with_channel(body, channel, replace(channel, blocks=BLOCKS))
    return body, Cluster(axis, rank)


def _halves(
    body: Block, loads: list[TensorCopy], axis: int, rank: Var, context: Context
) -> dict[TensorCopy, TensorCopy]:
    if context.kernel.grid[axis].hi < BLOCKS:
        return {}
    neighbours = Neighbours(body, context.kernel.block[axis], rank)
    acquires = (stmt for stmt in walk(body) if isinstance(stmt, ChannelOp) and stmt.kind == "acquire")
    out_of_step = {stmt.channel for stmt in acquires if not neighbours.keep_step(stmt)}
    shared = [load for load in loads if load.channel not in out_of_step and neighbours.agree_on(load)]
    return {load: half for load in shared if (half := _half(load, rank, context))}


def _in_terms_of_pairs(body: Block, index: Var, rank: Var) -> Block:
    """The same statements with `2 * pair + rank` for a block index. The rank drops out of what neighbours share."""
    pair = Var("pair", index.dtype, 0, index.hi if math.isinf(index.hi) else index.hi // BLOCKS)
    formulas: dict[Var, Expr] = {index: pair * BLOCKS + cast(rank, index.dtype)}

    def visit(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            stmt = stmt.map_operands(lambda expr: expr.substitute(formulas))
            is_formula = isinstance(stmt, Let) and not stmt.value.reads_memory and stmt.value.size <= LARGEST_FORMULA
            if isinstance(stmt, Let) and is_formula and rank in stmt.value.variables:
                formulas[stmt.var] = stmt.value
            yield stmt.map_blocks(visit)

    return tuple(visit(body))


def _half(load: TensorCopy, rank: Var, context: Context) -> TensorCopy | None:
    outer, inner = load.pairs[0]
    inner += len(load.tile.extents) - 1 - load.pairs[-1][1]
    rows = load.tensor.extents[outer] // BLOCKS
    if len(load.pairs) < 2 or load.tensor.extents[outer] % BLOCKS or load.tensor.buffer.root.address is not None:
        return None
    if load.tile.extents[inner] != load.tensor.extents[outer]:  # the tile's rows come from several dimensions
        return None
    box = math.gcd(rows, load.box[0])

    def part(region: Region, dim: int, shift: Expr) -> Region:
        start = tuple(at + shift if d == dim else at for d, at in enumerate(region.start))
        return Region(region.buffer, start, tuple(rows if d == dim else n for d, n in enumerate(region.extents)))

    layout = context.tiles[load.tile.buffer]
    corner = layout.offset(part(load.tile, inner, Var.counter("box", BLOCKS * rows // box) * box).start, swizzled=False)
    if corner.multiple * layout.itemsize % tma.SHARED_ALIGNMENT:
        return None
    tensor, tile = part(load.tensor, outer, rank * rows), part(load.tile, inner, rank * rows)
    return replace(load, tensor=tensor, tile=tile, box=(box, *load.box[1:]), multicast=as_expr((1 << BLOCKS) - 1))


def cluster_obstacle(body: Block, axis: int, context: Context) -> str | None:
    if reason := waits_for_other_blocks(context):
        return reason
    if context.options.max_sms is not None and context.options.max_sms < BLOCKS:
        return "max_sms leaves no room for a cluster"
    if context.kernel.grid[axis].multiple % BLOCKS == 0:
        return None
    stored = {context.memory(buffer) for buffer in written(body) if buffer.scope == "global"}
    reads_own_results = any(context.memory(buffer) in stored for buffer in read(body) if buffer.scope == "global")
    reads_own_results |= bool(context.mapped) and None in stored
    if (
        reads_own_results
        or _may_store_twice(context)
        or any(isinstance(stmt, Atomic | Print | Extern) for stmt in walk(body))
    ):
        return f"the grid may be odd along {'xyz'[axis]}, and a block's work cannot be done twice"
    return None


def _may_store_twice(context: Context) -> bool:
    """Two blocks that both did so would store different values to one place, in no order."""
    stores = [
        (context.memory(stmt.place.buffer), any(isinstance(parent, LOOPS) for parent in parents))
        for stmt, parents in walk_paths(context.kernel.body)
        if isinstance(stmt, Store) and stmt.place.buffer.scope == "global"
    ]
    return any(in_loop for _, in_loop in stores) or len(set(stores)) < len(stores)


def _straddles_lines(load: TensorCopy, context: Context) -> bool:
    """Rows that start anywhere in a cache line fetch up to twice their bytes."""
    tensor = load.tensor.buffer
    return any(context.multiple(step) * tensor.dtype.bytes % LINE for step in tensor.steps[:-1])


def _doubt(
    looped: dict[TensorCopy, For], shared: list[TensorCopy], axis: int, body: Block, context: Context
) -> str | None:
    loops = list(dict.fromkeys(looped.values()))
    loaded = sum(load.nbytes for load in looped)
    flops = sum(2 * math.prod(stmt.mnk) for stmt in walk(loops) if isinstance(stmt, Gemm))
    fetched = sum(load.nbytes * (1 + _straddles_lines(load, context)) for load in looped)
    if flops > BUSY_FLOPS_A_BYTE * fetched:
        return f"the loop does {flops // fetched} operations for each byte that it loads, so L2 keeps up"
    if sum(load.nbytes for load in shared) / BLOCKS < LEAST_SAVING * loaded:
        return "it would save few of the bytes loaded"
    is_brief = flops > STARVED_FLOPS_A_BYTE * fetched or all(loop.extent.hi <= FEW_ITERATIONS for loop in loops)
    return cluster_doubt(loops, axis, is_brief, body, context)


def cluster_doubt(loops: list[For], axis: int, is_brief: bool, body: Block, context: Context) -> str | None:
    """What speaks against clusters, whatever their `loops` would share."""
    grid = context.kernel.grid
    if grid[axis].multiple % BLOCKS and grid[axis].lo < 16:
        return f"the grid may be odd and short along {'xyz'[axis]}, so too many blocks would be spare"
    if math.prod(extent.hi for extent in grid) <= context.target.sms and is_brief:
        return "a single wave of this loop would not repay a cluster's slower launch"
    evens_out = context.options.launch_control is not False and not launch_control_obstacle(body, context)
    if not evens_out and any(map(Taint(body, context.kernel.block, lambda buffer: False).steers, loops)):
        return "the tiles differ in length, and the blocks of a cluster cannot draw them from a counter"
    return None


def launch_control_obstacle(body: Block, context: Context) -> str | None:
    """Why persistent blocks, or clusters, could not take their tiles by cancelling the launch of others."""
    if not context.target.has(Feature.LAUNCH_CONTROL):
        return f"{context.target} has no cluster launch control"
    if context.options.max_sms:
        return "it launches the whole grid, which max_sms forbids"
    if has_gathers(body):
        return "the producer's four warps would each need the answer; with producer_gathers=False one thread asks"
    return None if channels_of(body) else "there is no producer"
