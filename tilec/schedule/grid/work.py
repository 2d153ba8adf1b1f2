"""Maps the program's grid onto a launch: a block for each tile, or persistent blocks that each take many.

Persistence is legal since blocks are independent, unless the program synchronises by hand. Channels keep their
positions from tile to tile, so the next tile's loads run under this one's epilogue.

>>> from tests.passes import show
>>> show("plan_grid", "I[bx * 128 + tx] = 1", grid=32, max_sms=4)
+ for round in range((blocks + 31 - block_x) // blocks):
+   number = block_x + round * blocks
+   bx = number
    I[bx * 128 + thread] = 1
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace

from tilec.analysis.by_hand import forbids_persistence
from tilec.analysis.slicing import without_dead_code
from tilec.analysis.uniformity import Taint
from tilec.dtypes import int32, int64
from tilec.errors import ResourceError
from tilec.hardware.targets import MAX_GRID, Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import FALSE, Expr, Var, as_expr, as_int, cast, ceildiv, le, lt, op, select
from tilec.ir.launch import COUNTER_SLOT, RESIDENT_BLOCKS
from tilec.ir.scheduled import (
    CancelLaunch,
    ChannelOp,
    DrawTile,
    WarpStore,
    cancelled_block,
    has_wide_producer,
    narrowing_options,
    warp_uniform,
)
from tilec.ir.stmt import Block, For, Forever, If, Jump, Let, Stmt, guarded, store, walk
from tilec.layout.shared import SharedLayout
from tilec.plan import Dealing, Work
from tilec.plan.order import Order, Panels, RowMajor
from tilec.schedule.channels import new_channel
from tilec.schedule.grid.clusters import Cluster, launch_control_obstacle
from tilec.schedule.grid.order import choose_order
from tilec.schedule.grid.rings import deepen_rings
from tilec.schedule.grid.teams import require_use_for_teams
from tilec.schedule.memory.registers import may_share_sm
from tilec.schedule.memory.shared import plan_storage
from tilec.schedule.pipelining.tiles import defer_stores

ONE = as_expr(1)
ANSWER_BYTES = 16  # of launch control
MOST_TILES = 2**31 - 2**20  # which leaves room to count past the last by a launch's blocks
_TEAMS_STRIDE = "warpgroups that take alternate tiles must know each other's; alternate_tiles=False would allow it"


@dataclass
class Grid:
    """The launch, and each role's code for one launched block."""

    extents: tuple[Expr, Expr, Expr]
    cluster: tuple[int, int, int]
    producer: Block
    consumer: Block
    # The hardware's block indices, and its number of blocks along x.
    indices: tuple[Var, ...] = field(default_factory=lambda: tuple(Var(f"block_{axis}", lo=0) for axis in "xyz"))
    blocks: Var = field(default_factory=lambda: Var("blocks", lo=1))
    order: Order = field(default_factory=RowMajor)
    dealing: Dealing = "one each"
    cluster_sides: tuple[int, ...] = (1, 1, 1)
    round: Var | None = None  # counts a block's tiles, if it takes every n-th

    @property
    def work(self) -> Work:
        return Work(self.extents, self.cluster, self.indices, self.blocks, self.order, self.dealing, self.cluster_sides)


def plan_grid(producer: Block, consumer: Block, cluster: Cluster | None, context: Context) -> Grid:
    kernel = context.kernel
    size = cluster.size if cluster else kernel.parts
    grid = Grid(kernel.grid, (size, 1, 1) if size > 1 else kernel.cluster, producer, consumer)
    grid.order = order = choose_order(producer, context) if _least_blocks(context) < MOST_TILES else RowMajor()
    is_persistent = _becomes_persistent(producer, consumer, context)
    if context.teams > 1:
        require_use_for_teams(producer, is_persistent, context)
    if not is_persistent and not cluster and order == RowMajor():
        bindings = [
            Let(var, cast(index, var.dtype), loc=kernel.loc)
            for var, index in zip(kernel.block, grid.indices, strict=True)
        ]
        grid.producer, grid.consumer = (_bound(bindings, role) for role in (producer, consumer))
        return grid

    # From here on the grid is counted in clusters, and the launch is a line.
    extents = [op("max", cast(extent, int32), 0) for extent in kernel.grid]
    if cluster:
        grid.cluster_sides = tuple(cluster.sides.get(axis, 1) for axis in range(3))
        extents = [ceildiv(extent, side) for extent, side in zip(extents, grid.cluster_sides, strict=True)]
    tiles = _Tiles(extents, order, cluster, grid.indices[0], context)
    if is_persistent:
        _persist(grid, tiles, context)
    else:
        grid.extents = (tiles.count * size, ONE, ONE)
        grid.producer, grid.consumer = (tiles.bound(grid.indices[0] // size, role) for role in (producer, consumer))
    grid.extents = _unless_too_many(grid.extents, order, context)
    if tiles.constants:
        constants = [Let(var, value, loc=kernel.loc) for value, var in tiles.constants.items()]
        grid.producer, grid.consumer = (_bound(constants, role) for role in (grid.producer, grid.consumer))
    return grid


def _unless_too_many(launched: tuple[Expr, Expr, Expr], order: Order, context: Context) -> tuple[Expr, Expr, Expr]:
    """Tiles are numbered in 32 bits, and the program's indices rely on a GPU's limits for each axis.

    A grid beyond either is passed on as it is, or as one line, which every launcher then refuses.
    """
    x, y, z = (op("max", cast(extent, int64), 0) for extent in context.kernel.grid)
    own = [x, y, z]
    if isinstance(order, Panels):  # its numbers run to the end of a whole panel
        own[1 - order.across] = op("max", own[1 - order.across], order.height)
    is_tall = op("or", lt(MAX_GRID[1], y), lt(MAX_GRID[2], z))
    is_long = op("or", le(MOST_TILES, x), le(MOST_TILES, own[0] * own[1] * own[2]))
    if is_tall == is_long == FALSE:
        return launched
    line = select(is_long, op("max", x * y * z, MAX_GRID[0] + 1), launched[0])
    return select(is_tall, x, line), select(is_tall, y, 1), select(is_tall, z, 1)


def _persist(grid: Grid, tiles: _Tiles, context: Context) -> None:
    kernel, cluster, size = context.kernel, tiles.cluster, tiles.blocks
    grid.producer, grid.consumer = deepen_rings(grid.producer, grid.consumer, context)
    before, grid.consumer, after = defer_stores(grid.consumer, context)
    limit = context.options.max_sms
    resident = op("max", (op("min", RESIDENT_BLOCKS, limit) if limit else RESIDENT_BLOCKS) // size, 1)
    if _cancels_launches(grid.producer, context):
        grid.dealing = "launch control"
        grid.extents = (tiles.count * size, ONE, ONE)
        _loop_by_launch_control(grid, tiles, context)
    elif _draws_tiles(grid.producer, cluster, context):
        grid.dealing = "counter"
        grid.extents = (op("min", tiles.count, resident), ONE, ONE)
        _loop_by_counter(grid, tiles, context)
    else:  # the fewest blocks that need no more rounds, which leaves them more of the power and of L2
        grid.dealing = "strided"
        grid.extents = (ceildiv(tiles.count, op("max", ceildiv(tiles.count, resident), 1)) * size, ONE, ONE)
        first, stride = grid.indices[0] // size, grid.blocks // size
        grid.round = turn = Var.counter("round", iterations := ceildiv(tiles.count - first, stride))
        grid.producer, grid.consumer = (
            (For(turn, iterations, tiles.bound(first + turn * stride, role), unroll_factor=1, loc=kernel.loc),)
            if role
            else ()
            for role in (grid.producer, grid.consumer)
        )
    grid.consumer = (*before, *grid.consumer, *after)


def _bound(bindings: list[Let], role: Block) -> Block:
    return without_dead_code((*bindings, *role)) if role else ()


@dataclass
class _Tiles:
    extents: list[Expr]
    order: Order
    cluster: Cluster | None
    block: Var
    context: Context
    constants: dict[Expr, Var] = field(default_factory=dict)  # what the order needs that is the same for every tile

    @property
    def blocks(self) -> int:
        """That take one number together."""
        return self.cluster.size if self.cluster else 1

    @property
    def count(self) -> Expr:
        return self.extents[0] * self.extents[1] * self.extents[2]

    def bound(self, number: Expr, role: Block) -> Block:
        """A role's code for the tile of this number."""
        kernel, bindings = self.context.kernel, list[Let]()

        def named(name: str, value: Expr) -> Expr:
            if value.lo == value.hi:
                return as_expr(int(value.lo))
            if value.variables.isdisjoint(binding.var for binding in bindings):
                return self.constants.setdefault(value, Var.like(name, value))
            bindings.append(Let(var := Var.like(name, value), value, loc=kernel.loc))
            return var

        bindings.append(Let(tile := Var.counter("number", self.count), number, loc=kernel.loc))
        indices = self.order.indices(tile, self.extents, named)
        if self.cluster:
            for axis, side in self.cluster.sides.items():
                place = self.cluster.places[axis]
                bindings.append(Let(place, self.block // self.cluster.stride(axis) % side, loc=kernel.loc))
                indices[axis] = indices[axis] * side + place
                if kernel.grid[axis].multiple % side:
                    indices[axis] = op("min", indices[axis], kernel.grid[axis] - 1)
        bindings += [
            Let(var, cast(at, var.dtype), loc=kernel.loc) for var, at in zip(kernel.block, indices, strict=True)
        ]
        return _bound(bindings, role)


def _least_blocks(context: Context) -> float:
    return math.prod(max(extent.lo, 0) for extent in context.kernel.grid)


def _becomes_persistent(producer: Block, consumer: Block, context: Context) -> bool:
    kernel, limit = context.kernel, context.options.max_sms
    if not producer and not limit and context.options.persistent is None:
        return False
    obstacle = forbids_persistence(consumer, context)
    if _least_blocks(context) >= MOST_TILES:
        obstacle = "the grid's blocks are too many to number in 32 bits"
    doubt = None
    has_warp_stores = any(isinstance(stmt, WarpStore) for stmt in walk(consumer))
    try:
        storage = plan_storage((Forever(consumer, loc=kernel.loc),), context.silent())
        if may_share_sm(consumer, storage.nbytes, context) and not has_warp_stores and not limit:
            doubt = "two blocks share each SM, so that one's loop already covers the other's epilogue"
    except ResourceError:
        obstacle = obstacle or "its tiles fit in shared memory only by lying over each other"
    if has_wide_producer(producer) and _is_uneven(producer, context) and not limit:
        doubt = "its tiles differ in length, and a producer of four warps cannot draw them from a counter"
    fits_one_wave = math.prod(extent.hi for extent in kernel.grid) <= (limit or context.target.sms)
    doubt = "all blocks run at once anyway" if fits_one_wave else doubt
    doubt = None if context.teams > 1 else doubt
    is_taken = context.decide(
        "persistent", kernel.loc, "each block stays, and takes one tile after another", obstacle, doubt
    )
    if limit and not is_taken and not fits_one_wave:
        context.remarks.slow("max_sms", kernel.loc, "only a persistent kernel can be held to max_sms, and this is none")
    return is_taken


def _is_uneven(producer: Block, context: Context) -> bool:
    """Whether some tiles may be longer than others."""
    taint = Taint(producer, context.kernel.block, lambda buffer: False)
    return any(taint.steers(stmt) for stmt in walk(producer) if isinstance(stmt, For | Forever | If))


def _cancels_launches(producer: Block, context: Context) -> bool:
    if not context.target.has(Feature.LAUNCH_CONTROL):
        return False
    obstacle = _TEAMS_STRIDE if context.teams > 1 else launch_control_obstacle(producer, context)
    doubt = "the tile counter is forced" if context.options.tile_counter else None
    benefit = "the whole grid is launched, and running blocks cancel those that wait and take their tiles"
    return context.decide("launch_control", context.kernel.loc, benefit, obstacle, doubt)


def _loop_by_launch_control(grid: Grid, tiles: _Tiles, context: Context) -> None:
    """Once it has issued a tile's loads, the producer asks for the next. Each role of the cluster reads the answer."""
    loc, size = context.kernel.loc, tiles.blocks
    answer = Buffer.new("next_tile", (ANSWER_BYTES // int32.bytes,), int32, "shared", loc)
    context.tiles[answer] = SharedLayout(answer.extents, int32.bytes, aligned_to=ANSWER_BYTES)
    channel = replace(new_channel([answer], 2, context), blocks=size, has_answers=True)
    step = functools.partial(ChannelOp, channel=channel, loc=loc)
    block, cancelled = Var("cancelled", lo=-1), cancelled_block(channel.tiles[0][channel.stage[()], 0])
    own = Buffer.new("own_block", (), int32, "local", loc)[()]

    def looped(role: Block, *exchange: Stmt) -> Block:
        first = Var("first_block", lo=0)
        leave = guarded(lt(block, 0), [Jump("break", loc=loc)], loc)
        body = Let(first, own, loc=loc), *tiles.bound(first // size, role), *exchange, *leave, store(own, block, loc)
        return store(own, grid.indices[0], loc), Forever(body, loc=loc)

    ask = step("acquire", nbytes=ANSWER_BYTES), CancelLaunch(channel, loc=loc)
    grid.producer = looped(grid.producer, *ask, Let(block, cancelled, loc=loc), step("commit"))
    receive = step("wait"), Let(block, warp_uniform(cancelled), loc=loc), step("advance"), step("release")
    grid.consumer = looped(grid.consumer, *receive)


def _draws_tiles(producer: Block, cluster: Cluster | None, context: Context) -> bool:
    obstacle = None if producer else "there is no producer"
    if cluster:
        decision = "block_pairs" if "block_pairs" in context.decisions else "multicast"
        obstacle = f"the blocks of a cluster take their tiles together; with {decision}=False each draws its own"
    elif context.teams > 1:
        obstacle = _TEAMS_STRIDE
    elif has_wide_producer(producer):
        obstacle = "the producer's four warps would each need the number"
        obstacle += f"; with {narrowing_options(producer)} one thread draws"
    is_uneven = _is_uneven(producer, context)
    benefit = "blocks draw their tiles from a counter, so that short and long ones even out"
    return context.decide(
        "tile_counter", context.kernel.loc, benefit, obstacle, None if is_uneven else "all tiles are equally long"
    )


def _loop_by_counter(grid: Grid, tiles: _Tiles, context: Context) -> None:
    """The producer draws each number and sends it on, and one beyond the last ends both roles."""
    kernel, loc = context.kernel, context.kernel.loc
    number, drawn = Var("tile_number", lo=0), Var("drawn", lo=0)
    # Dividing by a run-time size is slow, so the producer, which runs ahead, does it for all.
    divides = any(as_int(extent) is None for extent in tiles.extents)
    if divides:
        reason = "the grid's size is known only at launch: each tile's indices are divided out and sent by the producer"
        context.remarks.declined("constant grid", loc, reason)
    sent = (number, *kernel.block) if divides else (number,)
    mailbox = Buffer.new("next_tile", (len(sent),), int32, "shared", loc)
    context.tiles[mailbox] = SharedLayout(mailbox.extents, int32.bytes)
    channel = new_channel([mailbox], 2, context)
    slots = {var: channel.tiles[0][channel.stage[()], as_expr(at)] for at, var in enumerate(sent)}
    own = Buffer.new("own_tile", (), int32, "local", loc)[()]
    leave = guarded(le(tiles.count, number), [Jump("break", loc=loc)], loc)
    step = functools.partial(ChannelOp, channel=channel, loc=loc)

    draw = If(le(0, COUNTER_SLOT), (DrawTile(drawn, tiles.count, loc=loc), store(own, drawn, loc)), loc=loc)
    send = (step("reserve"), *(store(slot, var, loc) for var, slot in slots.items()), step("publish"), *leave)
    work = tiles.bound(number, (*send, *grid.producer)) if divides else (*send, *tiles.bound(number, grid.producer))
    grid.producer = (
        store(own, grid.indices[0], loc),
        Forever((Let(number, own, loc=loc), *work, draw, store(own, own + grid.blocks, loc)), loc=loc),
    )
    reads = (Let(var, cast(warp_uniform(slot), var.dtype), loc=loc) for var, slot in slots.items())
    receive = (step("wait"), *reads, step("advance"), step("release"), *leave)
    grid.consumer = (Forever((*receive, *(grid.consumer if divides else tiles.bound(number, grid.consumer))), loc=loc),)
