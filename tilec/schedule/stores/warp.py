"""Stores a GEMM's result warp by warp: stmatrix into a small buffer of the warp's own, then TMA.

No warp waits for another, and a staging tile that the result only passes through is not needed at all. Legal where
TMA can store the box, and no other statement touches the tensor. An atomic sum of such a result goes the same way, if
nothing can tell when it lands.

>>> from tests.passes import show
>>> show("store_by_warps", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[bx * 64, k * 64], a)
...     T.gemm(a, a, acc)
... T.copy(acc, C[bx * 64, 0])
... ''')
  for k in range(8):
    acquire a
    tma A to a
    commit a
    wait a
    wgmma acc += a @ a, from 0 if k == 0
    advance a
    release a
- parallel C[bx * 64 + i, j] = acc[i, j]
+ parallel C_tile[i, j] = acc[i, j]
+ warp store
+ warp store
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilec.analysis.effects import Effects, releases_after
from tilec.analysis.moves import only_store, only_sum
from tilec.analysis.versions import find_versions
from tilec.dtypes import int32, uint32
from tilec.hardware.mma import ATOMS, MMA_N
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Access, Buffer, Region
from tilec.ir.context import Context
from tilec.ir.edits import Edits
from tilec.ir.expr import TRUE, Expr, Load, Var, const
from tilec.ir.scheduled import ProxyFence, TensorCopy, Wait, WarpStore, channels_of
from tilec.ir.stmt import (
    LOOPS,
    Barrier,
    Block,
    Collective,
    Let,
    Parallel,
    Stmt,
    Store,
    guarded,
    parallel,
    store,
)
from tilec.layout.fragment import FragmentLayout
from tilec.layout.shared import SharedLayout
from tilec.schedule.memory.shared import spare_shared_bytes
from tilec.schedule.stores.lanes import copied_by_lanes
from tilec.schedule.stores.tma import other_user, sum_obstacle
from tilec.selection.copies import corner_test, tensor_copy

ROWS = 16  # of a warp's piece
PIECE_WIDTHS = (128, 64, 32)  # bytes
ATOM = ATOMS[0].accumulator(ROWS, MMA_N, 1, 1)


class _Share(NamedTuple):
    """What the first warp holds: 16 rows from each of `tops`, and so many columns."""

    tops: list[int]
    columns: int


@dataclass(frozen=True)
class _Result:
    """A loop in an accumulator's layout, and the loop that stores its values to a tensor; they may be one."""

    source: Parallel
    sink: Parallel
    share: _Share
    in_loop: bool


Rings = dict[Hashable, tuple[Buffer, Load]]  # for each kind of piece, the warps' buffers and whose turn it is


def store_by_warps(body: Block, context: Context, earlier: Rings | None = None) -> Block:
    """Where there is no room for more buffers, a store uses those in `earlier`, to which this call adds its own."""
    if not channels_of(body):
        return body
    done: set[Buffer] = set()
    rings: Rings = {}
    while result := next((r for r in _results(body, context) if _tensor(r.sink) not in done), None):
        done.add(_tensor(result.sink))
        body = _stored_by_warps(result, rings, earlier or {}, body, context)
    if earlier is not None:
        earlier |= rings
    return body


def suits_warp_stores(loop: Parallel) -> bool:
    """Whether the loop runs in an accumulator's layout."""
    return _share_of(loop.layout) is not None


def _store_of(loop: Parallel) -> Store | None:
    """For a sum, the store of what it adds."""
    return only_sum(loop.body) or only_store(loop.body)


def _tensor(sink: Parallel) -> Buffer:
    stmt = _store_of(sink)
    assert stmt is not None
    return stmt.place.buffer.root


def _results(body: Block, context: Context) -> list[_Result]:
    results = []
    for sink, parents, threads in context.walk(body):
        stmt = _store_of(sink) if isinstance(sink, Parallel) and len(sink.vars) == 2 else None
        if not isinstance(sink, Parallel) or stmt is None or stmt.place.buffer.scope != "global":
            continue
        source = _staged_by(sink, body) or sink
        if threads == context.block and (share := _share_of(source.layout)):
            results.append(_Result(source, sink, share, any(isinstance(parent, LOOPS) for parent in parents)))
    return results


def _share_of(layout: FragmentLayout | None) -> _Share | None:
    """If each warp holds whole 16 x 8 atoms of an accumulator, in bands of adjacent columns."""
    if layout is None or layout.thread_digits[:2] != ATOM.thread_digits or len(layout.shape) != 2:
        return None
    held = set(map(tuple, layout.elements[0].tolist()))
    tops, columns = sorted({row // ROWS * ROWS for row, _ in held}), max(column for _, column in held) // MMA_N + 1
    atoms = {(top + i, n * MMA_N + j) for top in tops for n in range(columns) for i, j in ATOM.elements[0].tolist()}
    return _Share(tops, columns * MMA_N) if held == atoms and layout.replicas == 1 else None


def _corner(layout: FragmentLayout, warp: Expr) -> tuple[Expr, ...]:
    """How far a warp's share lies from the first warp's. A thread's first register need not hold its first element."""
    return tuple(index - first for index, first in zip(layout.element(warp * WARP, 0), layout.origin, strict=True))


def _staged_by(sink: Parallel, body: Block) -> Parallel | None:
    """The loop that fills the tile which `sink` copies out, if the tile does nothing else."""
    copy = _store_of(sink)
    if copy is None or not isinstance(staged := copy.value, Load):
        return None
    if staged.buffer.scope != "shared" or staged.args != sink.vars:
        return None
    versions = find_versions(staged.buffer.root, body)
    version = None if isinstance(versions, str) else next((s for s in versions if s.users == [sink]), None)
    if version is None or len(version.fills) != 1 or not version.filled.all():
        return None
    (fill,) = version.fills
    between = version.block[version.block.index(fill) + 1 : version.block.index(sink)]
    stmt = only_store(fill.body)
    is_plain = stmt is not None and stmt.place.args == fill.vars and fill.shape == sink.shape
    return fill if is_plain and all(isinstance(other, Let) for other in between) else None


def _stored_by_warps(result: _Result, rings: Rings, earlier: Rings, body: Block, context: Context) -> Block:
    source, sink, (tops, share), loc = result.source, result.sink, result.share, result.sink.loc
    value, target = _store_of(source), _store_of(sink)
    assert value is not None and target is not None and source.layout is not None
    tensor, (rows, columns), size = target.place.buffer, source.shape, target.place.dtype.bytes
    held, warps = source.layout, source.layout.threads // WARP
    adds = only_sum(sink.body) is not None  # then no two pieces may overlap
    fitting = (n for n in PIECE_WIDTHS if n <= share * size and not (adds and share * size % n))
    width = next(fitting, PIECE_WIDTHS[-1]) // size

    removed = Edits()
    removed.replaced.update({source: [], sink: []})
    kind = tensor.dtype, width  # stores of one kind take turns in the same buffers
    room = spare_shared_bytes(removed.apply(body), context) // (context.teams * warps * ROWS * width * size)
    if room < 1 and kind in earlier:
        rings.setdefault(kind, earlier[kind])
    buffers = rings[kind][0].extents[0] // warps if kind in rings else min(2, room)
    # The lanes' stores keep no order with TMA's, so they may stand in for it only where nothing is stored twice.
    box = _box_of(sink, target.place, context, tests_corner=not (adds or result.in_loop))
    obstacle = box if isinstance(box, str) else other_user(tensor, [sink], body, context)
    if context.memory(tensor) in Effects([value], context).reads:
        obstacle = f"the loop also reads `{tensor.name}`; T.atomic_add of the result would become TMA's own sum"
    elif sink.vars[0] in target.place.args[-1].variables and sink.vars[1] not in target.place.args[-1].variables:
        obstacle = "it transposes, which TMA cannot; swap the GEMM's operands, to compute the transposed product"
    elif source.layout.overhangs or width > share or share * size % 16 or width % MMA_N or (adds and share % width):
        obstacle = obstacle or f"the warps' shares of {rows} x {columns} do not divide into pieces"
    elif adds and (reason := sum_obstacle(tensor, body)):
        obstacle = obstacle or reason
    elif buffers < 1:
        obstacle = obstacle or "no shared memory is left for the warps' buffers"
    verb = "adds" if adds else "stores"
    benefit = f"each warp {verb} its own {ROWS} x {width} pieces by TMA, through {buffers} small buffers"
    if not context.decide("warp_stores", loc, benefit, obstacle):
        return body
    assert isinstance(box, TensorCopy)

    packed = Buffer.new(f"{tensor.name}_tile", source.shape, tensor.dtype, "fragment", loc)
    context.fragments[packed] = source.layout
    if kind not in rings:
        staging = Buffer.new(f"{tensor.name}_pieces", (warps * buffers, ROWS, width), tensor.dtype, "shared", loc)
        context.tiles[staging] = SharedLayout(staging.extents, size, width * size)
        context.counters.append(Buffer.new(f"{tensor.name}_buffer", (), int32, "local", loc)[()])
        rings[kind] = staging, context.counters[-1]
    staging, turn = rings[kind]
    thread = [(4, 2, 2), (8, 1, 1), (warps, 0, 1)]
    layout = FragmentLayout.of((warps, ROWS, width), thread, [(2, 2, 1), (2, 1, 8), (width // MMA_N, 2, MMA_N)])
    sync_warp = Collective("sync_warp", (const(-1, uint32),), loc=loc)

    def piece(top: int, left: int, slot: Expr) -> tuple[Stmt, Block]:
        """Its loop into the buffer, and its copy out."""

        def stage(at: tuple[Var, ...]) -> list[Stmt]:
            warp, i, j = at
            row, column = _corner(held, warp)
            element = packed[row + top + i, column + left + j]
            return [store(staging[warp * buffers + slot, i, j], element, loc)]

        warp, corner = context.kernel.thread // WARP, list(box.tensor.start)
        (row_dim, _), (column_dim, _) = box.pairs
        row, column = _corner(held, warp)
        corner[row_dim] += row + top
        corner[column_dim] += column + left
        extents = tuple({row_dim: ROWS, column_dim: width}.get(dim, 1) for dim in range(len(corner)))
        copy = replace(
            box,
            tensor=Region(tensor, tuple(corner), extents),
            tile=Region(staging, (warp * buffers + slot, const(0, int32), const(0, int32)), (1, ROWS, width)),
            pairs=((row_dim, 1), (column_dim, 2)),
            box=(ROWS, width),
            by_each_warp=True,
            adds=adds,
        )
        is_legal = TRUE if corner_test(box, context) == TRUE else corner_test(copy, context)
        by_lanes = () if is_legal == TRUE else copied_by_lanes(copy, context)
        return replace(parallel(layout.shape, stage, loc), layout=layout), guarded(is_legal, [copy], loc, by_lanes)

    def batch(corners: list[tuple[int, int]]) -> Stmt:
        loops, copies = zip(*(piece(*corner, turn ^ 1 if n else turn) for n, corner in enumerate(corners)), strict=True)
        # In the program's own loop a later iteration may store to the same place, and must land later.
        follows_an_iteration = result.in_loop and corners[0] == (0, 0) and not adds
        # Only boxes on a grid of their own size are sure to give each place to the same warp again.
        is_on_grid = all(
            box.tensor.start[dim].multiple % n == 0 for (dim, _), n in zip(box.pairs, source.shape, strict=True)
        )
        steps = (
            Wait(
                "tma_store",
                0 if follows_an_iteration else buffers - len(corners),
                reads_only=not follows_an_iteration,
                loc=loc,
            ),
            Barrier(loc=loc) if follows_an_iteration and not is_on_grid else replace(sync_warp),
            *loops,
            ProxyFence(loc=loc),
            replace(sync_warp),
            *itertools.chain.from_iterable(copies),
            *([store(turn, turn ^ 1, loc)] if buffers > len(corners) else []),
        )
        own = [left for _, left in corners]
        return WarpStore(steps, range(min(own), max(own) + width), loc=loc)

    lefts = [min(left, share - width) for left in range(0, share, width)]  # the last may overlap its neighbour
    places = [(top, left) for top in tops for left in lefts]
    # In a loop, pieces that all fit the buffers share one fence: the last iteration's have long been read.
    batches = [places] if adds and result.in_loop and len(places) <= buffers else [[place] for place in places]
    edits = Edits()
    edits.replaced[source] = []
    edits.replaced[sink] = [
        replace(source, body=(store(packed[source.vars], value.value, source.loc),)),
        *map(batch, batches),
    ]
    if sink in releases_after(body):  # each warp sees its own pieces land, and a barrier then shows them to the others
        landed = Wait("tma_store", 0, (Access(tensor, "write"),), loc=loc)
        edits.replaced[sink] = [*edits.replaced[sink], landed]
    return edits.apply(body)


def _box_of(sink: Parallel, place: Load, context: Context, tests_corner: bool) -> TensorCopy | str:
    """The tensor's side of the store, as that of a copy from a plain tile."""
    tile = Buffer.new(place.buffer.name, sink.shape, place.dtype, "shared")
    copy = replace(sink, body=(store(place, tile[sink.vars], sink.loc),))
    layouts = SharedLayout.candidates(tile.extents, place.dtype.bytes)
    attempts = [tensor_copy(copy, layout, context, tests_corner=tests_corner) for layout in layouts]
    return next((attempt for attempt in attempts if isinstance(attempt, TensorCopy)), attempts[0])
