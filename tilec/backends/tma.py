"""Lowers tensor copies to TMA instructions, with tensor maps derived from the tile's layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilec.backends import library
from tilec.backends.calls import Helper, engine_pointer, helper, pointer, run
from tilec.backends.state import Site, unrolled
from tilec.dtypes import bool_, int32, uint64
from tilec.hardware import tma
from tilec.hardware.targets import Feature
from tilec.ir.context import Context
from tilec.ir.expr import Expr, Load, Var, cast, eq, op
from tilec.ir.launch import TensorMapSpec
from tilec.ir.scheduled import PrefetchBox, TensorCopy
from tilec.ir.stmt import Atomic, Block, Store, guarded, walk, written
from tilec.layout.shared import CHUNK

_LOAD_MODES = {"load": "", "gather4": ".tile::gather4", "im2col": ".im2col"}
_MAP_AT = helper(
    "DEVICE const TensorMap& tensor_map_at(const void* address) { return *(const TensorMap*)address; }\n"
    "DEVICE const TensorMap& tensor_map_at(long long address) { return *(const TensorMap*)address; }",
    library.TENSOR_MAP,
)
_GLOBAL_PROXY_FENCE = helper("""
    // Orders TMA after the threads' accesses to global memory that this thread has seen.
    DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
""")


def lower_tensor_copy(copy: TensorCopy, site: Site) -> Block:
    """A load already runs in one thread. A store is issued by one of its threads, which later waits for it."""
    if copy.channel:
        barriers = copy.channel.landed or copy.channel.full
        barrier = barriers[copy.channel.stage[()],]
        whole = issue_boxes(copy, site, barrier, copy.channel.is_paired)
        if copy.trimmed_if is None:
            return whole
        return guarded(copy.trimmed_if, issue_boxes(copy.trimmed, site, barrier), copy.loc, whole)
    if copy.by_each_warp:
        copy = copy.map_operands(lambda expr: expr.substitute({site.context.kernel.thread: site.thread}))
    is_leader = library.ELECT(dtype=bool_) if copy.by_each_warp else eq(site.thread, 0)
    issue = (*fence_for(copy, site.context), *issue_boxes(copy, site, None), run(library.TMA_COMMIT(), copy.loc))
    return guarded(is_leader, issue, copy.loc)


def lower_prefetch(prefetch: PrefetchBox, site: Site) -> Block:
    copy = replace(prefetch.load, tensor=prefetch.tensor)
    tensor_map, instruction = tensor_map_of(copy, site), _prefetch_instruction(len(copy.tensor.extents))
    return _for_each_box(copy, lambda at, _: instruction(tensor_map, *map(_coordinate, at[::-1])))


def fence_for(copy: TensorCopy, context: Context, is_by_hand: bool = False) -> Block:
    """A proxy fence, if threads may have touched the tensor: other blocks' before an acquire, or this kernel's own.

    The compiler's own copies are made only where no thread of the kernel touches the tensor.
    """
    tensor, kernel = copy.tensor.buffer, context.kernel
    is_needed = kernel.outside_acquire is not None
    if is_by_hand and not is_needed and tensor.root.address is None:
        stored = written(stmt for stmt in walk(kernel.body) if isinstance(stmt, Store | Atomic))
        is_needed = context.memory(tensor) in map(context.memory, stored)
    return (run(_GLOBAL_PROXY_FENCE(), copy.loc),) if is_needed else ()


def tensor_map_of(copy: TensorCopy, site: Site) -> Var:
    """The parameter through which the launch passes the copy's map."""
    tensor, layout = copy.tensor.buffer, site.context.tiles[copy.tile.buffer]
    sizes = {dim: size for (dim, _), size in zip(copy.pairs, copy.box, strict=True)}
    spec = TensorMapSpec(
        tensor.root,
        tma.SUM_CODES[tensor.dtype.storage] if copy.adds else tma.DTYPE_CODES[tensor.dtype.bytes],
        tensor.shape[::-1],
        tuple(step * tensor.dtype.bytes for step in tensor.steps[-2::-1]),
        tuple(sizes.get(dim, 1) for dim in reversed(range(len(tensor.shape)))),
        tma.SWIZZLE_CODES[layout.panel] if layout.chunk == CHUNK else tma.WIDE_CHUNK_SWIZZLE,
        tma.L2_PROMOTION_128_BYTES,
        copy.im2col,
    )
    return site.tensor_maps.setdefault(spec, Var(f"{tensor.name}_map", uint64))


def issue_boxes(
    copy: TensorCopy, site: Site, barrier: Load | None, for_pair: bool = False, rows: Sequence[Expr] = ()
) -> Block:
    """One thread's instructions: loads that complete on `barrier`, or without one, stores.

    A load `for_pair` completes on that barrier in the even block. With `rows`, the copy of one row gathers those.
    """
    tensor_map = tensor_map_of(copy, site) if copy.map_address is None else _MAP_AT(copy.map_address, dtype=uint64)
    # Without fast multicast, ptxas makes a call of any load that may reach another block, and then ignores setmaxnreg.
    space = "cluster" if copy.multicast is not None or site.context.target.has(Feature.FAST_MULTICAST) else "cta"
    rank, kind = len(copy.tensor.extents), "load" if barrier is not None else "add" if copy.adds else "store"
    kind, space = ("gather4", "cta") if rows else ("im2col" if copy.im2col else kind, space)
    instruction = _instruction(kind, rank, copy.eviction, copy.multicast is not None, space, for_pair)
    signals = [pointer(barrier), *([] if copy.multicast is None else [copy.multicast])] if barrier is not None else []

    def issue(in_tensor: list[Expr], in_tile: list[Expr]) -> Expr:
        coordinates = (in_tensor[-1], *rows) if rows else in_tensor[::-1]
        place = *map(_coordinate, coordinates), *copy.taps
        return instruction(engine_pointer(copy.tile.buffer[in_tile]), tensor_map, *signals, *place)

    return _for_each_box(copy, issue)


def _for_each_box(copy: TensorCopy, call: Callable[[list[Expr], list[Expr]], Expr]) -> Block:
    """`call` takes a box's corners, in the tensor and in the tile."""

    def boxes(depth: int, in_tensor: list[Expr], in_tile: list[Expr]) -> Block:
        if depth == len(copy.pairs):
            return (run(call(in_tensor, in_tile), copy.loc),)
        (outer, inner), size = copy.dimensions[depth], copy.box[depth]

        def one(number: Expr) -> Block:
            return boxes(depth + 1, _moved(in_tensor, outer, number * size), _moved(in_tile, inner, number * size))

        return unrolled("box", copy.tensor.extents[outer] // size, one, copy.loc)

    return boxes(0, list(copy.tensor.start), list(copy.tile.start))


def _moved(indices: list[Expr], dim: int, distance: Expr) -> list[Expr]:
    return [index + distance if d == dim else index for d, index in enumerate(indices)]


def _coordinate(index: Expr) -> Expr:
    if index.dtype is not int32:  # far outside the tensor must not wrap around to inside
        index = op("max", op("min", index, tma.MAX_EXTENT), -tma.MAX_EXTENT)
    return cast(index, int32)


@functools.cache
def _instruction(kind: str, rank: int, eviction: str, is_multicast: bool, space: str, for_pair: bool) -> Helper:
    is_load, adds, gathers = kind in _LOAD_MODES, kind == "add", kind == "gather4"
    coordinates = ("x", "y0", "y1", "y2", "y3") if gathers else "xyzwv"[:rank]
    operands = {"void* tile": '"r"(shared_address(tile))', "const TensorMap& map": '"l"(&map)'}
    if is_load:
        operands["void* barrier"] = f'"r"(shared_address(barrier){f" & ~{tma.ODD_BLOCK:#x}u" if for_pair else ""})'
    if is_multicast:
        operands["unsigned short blocks"] = '"h"(blocks)'
    box = f"[%1, {library.operand_list(len(operands), len(coordinates))}]"
    operands |= {f"int {name}": f'"r"({name})' for name in coordinates}
    policy = tma.EVICTION_POLICIES.get(eviction)
    modifiers = (
        (".multicast::cluster" if is_multicast else "")
        + (".cta_group::2" if for_pair else "")
        + (".L2::cache_hint" if policy else "")
    )
    extras = (", %3" if is_multicast else "") + (f", {policy:#x}" if policy else "")
    if kind == "im2col":
        extras = f", {library.operand_list(len(operands), 2)}{extras}"
        operands |= {f"unsigned short {name}": f'"h"({name})' for name in ("tap_x", "tap_y")}
    if is_load:
        route = f"shared::{space}.global{_LOAD_MODES[kind]}"
        instruction = f"{route}.mbarrier::complete_tx::bytes{modifiers} [%0], {box}, [%2]{extras};"
    else:
        instruction = f"global.shared::cta{'.add' if adds else ''}.bulk_group{modifiers} {box}, [%0]{extras};"
    name = f"tma_{kind}{'_multicast' if is_multicast else ''}_{rank}d" + (f"_{eviction}" if policy else "")
    if for_pair:
        name += "_for_pair"
    return helper(
        f"""
        DEVICE void {name}({", ".join(operands)}) {{
          asm volatile("cp{".reduce" if adds else ""}.async.bulk.tensor.{rank}d.{instruction}"
                       :: {", ".join(operands.values())} : "memory");
        }}""",
        library.SHARED_ADDRESS,
        library.TENSOR_MAP,
    )


@functools.cache
def _prefetch_instruction(rank: int) -> Helper:
    coordinates = "xyzwv"[:rank]
    return helper(
        f"""
        DEVICE void tma_prefetch_{rank}d(const TensorMap& map, {", ".join(f"int {name}" for name in coordinates)}) {{
          asm volatile("cp.async.bulk.prefetch.tensor.{rank}d.L2.global [%0, {library.operand_list(1, rank)}];"
                       :: "l"(&map), {", ".join(f'"r"({name})' for name in coordinates)});
        }}""",
        library.TENSOR_MAP,
    )
