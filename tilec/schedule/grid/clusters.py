"""Joins neighbouring blocks into clusters, in which each loads a part of a tile for all that need it.

A cluster is a box of the grid. Legal where a load's address is equal along some of the box's axes, and all that decides
whether its channel moves is equal along all of them. If the box overhangs the grid, the spare blocks repeat their
neighbours' work, which must then be harmless.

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
+   tma A to a, a part for 2 blocks
    commit a
    wait a
    wgmma acc += a @ a, from 0 if k == 0
    if 0 < k:
      release a
    advance a
  release a
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilec.analysis.by_hand import waits_for_other_blocks
from tilec.analysis.uniformity import Taint
from tilec.cost.rates import FITTED, rates_of
from tilec.cost.requests import fetch_cycles, filled_sms, row_alignment
from tilec.hardware import tma
from tilec.hardware.targets import Feature
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Var, as_expr, as_int, cast, linear, op
from tilec.ir.scheduled import ChannelOp, TensorCopy, channels_of, has_wide_producer, narrowing_options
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
from tilec.math import cdiv, round_up
from tilec.options import CLUSTER_SIZES
from tilec.schedule.channels import with_channel

BUSY_FLOPS_A_BYTE = 80  # a loop that computes more than this for each byte loaded does not wait for L2
LEAST_SAVING = 0.15  # of the bytes loaded
# A single wave repays the slower launch of a cluster only if its loop is starved, and has more than a few iterations.
STARVED_FLOPS_A_BYTE = 48
FEW_ITERATIONS = 32
LEAST_GAIN = 0.07  # of the estimated time, for each doubling of a cluster
LARGEST_FORMULA = 50  # nodes
_NOTHING_SHARED = "no two neighbouring blocks load the same tile; give blocks that share one adjacent indices"
Parts = Mapping[TensorCopy, TensorCopy]  # for each shared load, the part that one block makes


@dataclass(frozen=True)
class Cluster:
    """For each axis of the grid that it spans, a block's place along that. Its rank counts the first axis fastest."""

    places: Mapping[int, Var]

    @staticmethod
    def of(sides: Mapping[int, int]) -> Cluster:
        names = {axis: f"rank_{'xyz'[axis]}" if len(sides) > 1 else "rank" for axis in sides}
        return Cluster({axis: Var.counter(names[axis], side) for axis, side in sides.items()})

    @property
    def sides(self) -> dict[int, int]:
        return {axis: _side(place) for axis, place in self.places.items()}

    @property
    def size(self) -> int:
        return math.prod(self.sides.values())

    def stride(self, axis: int) -> int:
        return math.prod(side for each, side in self.sides.items() if each < axis)

    def mask(self, axes: Sequence[int]) -> Expr:
        """The ranks of the blocks that differ from this one only along `axes`."""
        steps = (range(0, self.sides[axis] * self.stride(axis), self.stride(axis)) for axis in axes)
        first = linear((place, self.stride(axis)) for axis, place in self.places.items() if axis not in axes)
        return op("shl", sum(1 << sum(offsets) for offsets in itertools.product(*steps)), first)


class Neighbours:
    """What is the same in the blocks of a cluster that differ in one block index. `rank` is their place along it."""

    def __init__(self, body: Block, index: Var, rank: Var) -> None:
        paired = _in_terms_of_clusters(body, index, rank)
        self._twins = dict(zip(walk(body), walk(paired), strict=True))
        self._taint = Taint(paired, [rank, index], lambda buffer: False)

    def agree_on(self, stmt: Stmt) -> bool:
        """Whether all give it the same operands."""
        return not self._taint.in_operands(self._twins[stmt])

    def keep_step(self, stmt: Stmt) -> bool:
        """Whether all run it equally often."""
        return not self._taint.controls(self._twins[stmt])


def form_clusters(body: Block, context: Context) -> tuple[Block, Cluster | None]:
    loads = {stmt: parents for stmt, parents in walk_paths(body) if isinstance(stmt, TensorCopy) and stmt.channel}
    looped = {
        load: loops[-1] for load, parents in loads.items() if (loops := [p for p in parents if isinstance(p, For)])
    }
    if not looped:
        return body, None
    size = context.options.cluster_size or 2
    choices = [(cluster, _parts(body, list(looped), cluster, context)) for cluster in _boxes(size, context)]
    cluster, parts = max(choices, key=lambda choice: _saved_bytes(choice[1]), default=(Cluster.of({0: size}), {}))
    if relief := _relief_for_tma(looped, body, context):
        cluster, parts = relief
    obstacle = cluster_obstacle(body, cluster, context) if parts else waits_for_other_blocks(context) or _NOTHING_SHARED
    if not choices and size > 2:
        obstacle = f"the grid has no room for a cluster of {size} blocks"
    if not context.target.has(Feature.FAST_MULTICAST):
        obstacle = f"on {context.target} a multicast is a call, across which no registers can change hands"
    doubt = None if relief or context.options.cluster_size else _doubt(looped, parts, cluster, body, context)
    if not context.decide("multicast", next(iter(looped.values())).loc, _benefit(cluster, parts), obstacle, doubt):
        return body, None
    body = replace_statements(body, {load: [part] for load, part in parts.items()})
    for channel in dict.fromkeys(load.channel for load in parts if load.channel):
        body = with_channel(body, channel, replace(channel, blocks=cluster.size))
    return body, cluster


def _relief_for_tma(looped: dict[TensorCopy, For], body: Block, context: Context) -> tuple[Cluster, Parts] | None:
    """Rows that straddle cache lines may keep TMA busier than the tensor cores, and then larger clusters can pay.

    Those leave SMs unused, so this needs a grid and loops of known size.
    """
    sizes = *context.kernel.grid, *(loop.extent for loop in looped.values())
    is_open = context.options.multicast is not False and not context.options.cluster_size
    if not is_open or not context.target.has(Feature.WGMMA) or None in map(as_int, sizes):
        return None
    if all(row_alignment(load.tensor.buffer) == LINE for load in looped):
        return None
    best, least = None, _cycles(looped, {}, Cluster({}), context)
    for size in CLUSTER_SIZES:
        legal = (cluster for cluster in _boxes(size, context) if not cluster_obstacle(body, cluster, context))
        choices = [(cluster, parts) for cluster in legal if (parts := _parts(body, list(looped), cluster, context))]
        times = [(_cycles(looped, parts, cluster, context), -_saved_bytes(parts)) for cluster, parts in choices]
        if times and min(times)[0] < (1 - LEAST_GAIN) * least:
            best, least = choices[times.index(min(times))], min(times)[0]
    return best


def _cycles(looped: dict[TensorCopy, For], parts: Parts, cluster: Cluster, context: Context) -> float:
    """Of the launch, if each loop runs at the pace of its loads or of its GEMMs."""
    rates, tile = rates_of(context.target), 0.0
    for loop in dict.fromkeys(looped.values()):
        loads = [load for load in looped if looped[load] is loop]
        fetching = sum(fetch_cycles(parts.get(x, x).nbytes, row_alignment(x.tensor.buffer)) for x in loads)
        landing = sum(load.nbytes for load in loads) / FITTED.port
        products = sum(math.prod(x.mnk) * x.a.buffer.dtype.bytes for x in walk(loop.body) if isinstance(x, Gemm))
        tile += loop.extent.hi * max(fetching, landing, products / rates.tensor["wgmma"])
    blocks = math.prod(round_up(int(x.hi), cluster.sides.get(axis, 1)) for axis, x in enumerate(context.kernel.grid))
    return FITTED.launch + FITTED.cluster * bool(parts) + tile * cdiv(blocks, filled_sms(rates.sms, cluster.size))


def _boxes(size: int, context: Context) -> Iterator[Cluster]:
    """The clusters of this many blocks that fit in the grid."""
    divisors = [n for n in range(size, 0, -1) if size % n == 0]
    for sides in itertools.product(divisors, repeat=3):
        if math.prod(sides) == size and all(n <= max(x.hi, 1) for n, x in zip(sides, context.kernel.grid, strict=True)):
            yield Cluster.of({axis: side for axis, side in enumerate(sides) if side > 1})


def _parts(body: Block, loads: list[TensorCopy], cluster: Cluster, context: Context) -> Parts:
    along = {axis: Neighbours(body, context.kernel.block[axis], place) for axis, place in cluster.places.items()}
    acquires = (stmt for stmt in walk(body) if isinstance(stmt, ChannelOp) and stmt.kind == "acquire")
    out_of_step = {stmt.channel for stmt in acquires if not all(each.keep_step(stmt) for each in along.values())}
    sharing = {x: [axis for axis in along if along[axis].agree_on(x)] for x in loads if x.channel not in out_of_step}
    return {load: part for load, axes in sharing.items() if axes and (part := _part(load, cluster, axes, context))}


def _saved_bytes(parts: Parts) -> int:
    return sum(load.nbytes - part.nbytes for load, part in parts.items())


def _benefit(cluster: Cluster, parts: Parts) -> str:
    shares = {f"`{load.tile.buffer.name}`": part.receivers for load, part in parts.items()}
    axes = " and ".join("xyz"[axis] for axis in cluster.places)
    if cluster.size == 2:
        return f"pairs of blocks along {axes} each load half of {' and '.join(shares)} for both"
    loaded = " and ".join(f"1/{blocks} of {name}" for name, blocks in shares.items())
    return f"clusters of {' x '.join(map(str, cluster.sides.values()))} blocks along {axes} each load {loaded}"


def _side(place: Var) -> int:
    return int(place.hi) + 1


def _in_terms_of_clusters(body: Block, index: Var, rank: Var) -> Block:
    """The same statements with `side * cluster + rank` for a block index. The rank drops out of what is shared."""
    cluster = Var("cluster", index.dtype, 0, index.hi if math.isinf(index.hi) else index.hi // _side(rank))
    formulas: dict[Var, Expr] = {index: cluster * _side(rank) + cast(rank, index.dtype)}

    def visit(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            stmt = stmt.map_operands(lambda expr: expr.substitute(formulas))
            is_formula = isinstance(stmt, Let) and not stmt.value.reads_memory and stmt.value.size <= LARGEST_FORMULA
            if isinstance(stmt, Let) and is_formula and rank in stmt.value.variables:
                formulas[stmt.var] = stmt.value
            yield stmt.map_blocks(visit)

    return tuple(visit(body))


def _part(load: TensorCopy, cluster: Cluster, axes: list[int], context: Context) -> TensorCopy | None:
    """One block's rows of a tile that the blocks along `axes` share."""
    rank: Expr = as_expr(0)
    blocks = 1
    for axis in axes:
        rank, blocks = rank + cluster.places[axis] * blocks, blocks * cluster.sides[axis]
    outer, inner = load.dimensions[0]
    rows = load.tensor.extents[outer] // blocks
    if len(load.pairs) < 2 or load.tensor.extents[outer] % blocks or load.tensor.buffer.root.address is not None:
        return None
    if load.im2col or load.tile.extents[inner] != load.tensor.extents[outer]:  # its rows come from several dimensions
        return None
    box = math.gcd(rows, load.box[0])
    layout = context.tiles[load.tile.buffer]
    any_box = load.tile.part(inner, Var.counter("box", blocks * rows // box) * box, box)
    corner = layout.offset(any_box.start, swizzled=False)
    if corner.multiple * layout.itemsize % tma.SHARED_ALIGNMENT:
        return None
    tensor, tile = load.tensor.part(outer, rank * rows, rows), load.tile.part(inner, rank * rows, rows)
    mask = cluster.mask(axes)
    return replace(load, tensor=tensor, tile=tile, box=(box, *load.box[1:]), multicast=mask, receivers=blocks)


def _overhung_axes(cluster: Cluster, context: Context) -> list[int]:
    return [axis for axis, side in cluster.sides.items() if context.kernel.grid[axis].multiple % side]


def cluster_obstacle(body: Block, cluster: Cluster, context: Context) -> str | None:
    if reason := waits_for_other_blocks(context):
        return reason
    if context.options.max_sms is not None and context.options.max_sms < cluster.size:
        return "max_sms leaves no room for a cluster"
    if not (overhung := _overhung_axes(cluster, context)):
        return None
    stored = {context.memory(buffer) for buffer in written(body) if buffer.scope == "global"}
    reads_own_results = any(context.memory(buffer) in stored for buffer in read(body) if buffer.scope == "global")
    reads_own_results |= bool(context.mapped) and None in stored
    if (
        reads_own_results
        or _may_store_twice(context)
        or any(isinstance(stmt, Atomic | Print | Extern) for stmt in walk(body))
    ):
        ragged = "odd" if (side := cluster.sides[overhung[0]]) == 2 else f"no multiple of {side}"
        return f"the grid may be {ragged} along {'xyz'[overhung[0]]}, and a block's work cannot be done twice"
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
    return row_alignment(load.tensor.buffer, context.multiple) < LINE


def _bytes_inside(load: TensorCopy) -> float:
    """A tile may be taller than its whole tensor, and `trim_boxes` then leaves out the rest."""
    dim = load.pairs[0][0]
    return load.nbytes * (1 if load.im2col else min(load.tensor.buffer.shape[dim].hi / load.tensor.extents[dim], 1))


def _doubt(looped: dict[TensorCopy, For], parts: Parts, cluster: Cluster, body: Block, context: Context) -> str | None:
    loops = list(dict.fromkeys(looped.values()))
    flops = sum(2 * math.prod(stmt.mnk) for stmt in walk(loops) if isinstance(stmt, Gemm))
    fetched = sum(load.nbytes * (1 + _straddles_lines(load, context)) for load in looped)
    if flops > BUSY_FLOPS_A_BYTE * fetched:
        return f"the loop does {flops // fetched} operations for each byte that it loads, so L2 keeps up"
    saved = sum(_bytes_inside(load) * (1 - 1 / part.receivers) for load, part in parts.items())
    if saved < LEAST_SAVING * sum(map(_bytes_inside, looped)):
        return "it would save few of the bytes loaded"
    is_brief = flops > STARVED_FLOPS_A_BYTE * fetched or all(loop.extent.hi <= FEW_ITERATIONS for loop in loops)
    return cluster_doubt(loops, cluster, is_brief, body, context)


def cluster_doubt(loops: list[For], cluster: Cluster, is_brief: bool, body: Block, context: Context) -> str | None:
    """What speaks against clusters, whatever their `loops` would share."""
    grid = context.kernel.grid
    if short := [axis for axis in _overhung_axes(cluster, context) if grid[axis].lo < 16]:
        return f"the grid may be odd and short along {'xyz'[short[0]]}, so too many blocks would be spare"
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
    if has_wide_producer(body):
        return f"the producer's four warps would each need the answer; with {narrowing_options(body)} one thread asks"
    return None if channels_of(body) else "there is no producer"
