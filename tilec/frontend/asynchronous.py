"""Copies and GEMMs that the program waits for itself, copies within a cluster, and matrix descriptors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from tilec.dtypes import Coded, int32, uint64
from tilec.frontend.barriers import alloc_barrier, as_int32, as_mbarrier, as_rank, issue
from tilec.frontend.buffers import ONE, Address, Slice, Tile, as_place, as_slice
from tilec.frontend.builder import current
from tilec.frontend.copies import EVICTION, over, paired
from tilec.frontend.diagnostics import choice, error, here, hints, operation
from tilec.frontend.gemm import checked_gemm
from tilec.frontend.loops import optional_count
from tilec.frontend.memory import allocate
from tilec.frontend.scalar import condition, static_bool, static_int
from tilec.hardware.mma import WGMMA_SWIZZLE_CODES
from tilec.ir import explicit as ir
from tilec.ir.buffer import PRIVATE_SCOPES, Buffer, Region
from tilec.ir.expr import TRUE, ZERO, Expr, Load, as_int
from tilec.ir.stmt import Barrier, Queue, Store, WarpPolicy, store
from tilec.layout.shared import CHUNK

__all__ = [
    "alloc_wgmma_desc", "async_copy", "copy_cluster",
    "increase_descriptor_offset", "initialize_wgmma_descriptor",
    "ptx_commit_group", "ptx_cp_async", "ptx_wait_group", "tma_copy", "tma_store_wait", "wait_wgmma",
    "warpgroup_arrive", "warpgroup_commit_batch", "warpgroup_fence_operand", "warpgroup_wait", "wgmma_gemm",
]  # fmt: skip

_CP_ASYNC_BYTES = (4, 8, 16)
_DESCRIPTOR_FIELD = 1 << 14  # offsets lie below this, in units of 16 bytes


def _boxes(src: Any, dst: Any, what: str, *directions: tuple[str, str]) -> tuple[Region, Region]:
    """The two sides of a copy that moves bits, with the extents of its tile."""
    source, target, _ = paired(src, dst, what)
    if (source.source.scope, target.source.scope) not in directions:
        ways = ", or ".join(f"from {one} to {other} memory" for one, other in directions)
        raise error(f"{what} copies {ways}, not from {source.source.scope} to {target.source.scope}", "Use T.copy.")
    if source.dtype.storage is not target.dtype.storage:
        raise error(f"{what} cannot convert {source.dtype} to {target.dtype}", "Use T.copy.")
    source, target = source.as_bytes(what), target.as_bytes(what)
    tile = source if source.source.scope == "shared" else target

    def region(box: Slice) -> Region:
        extents = dict(zip(box.axes, (tile.extents[dim] for dim in tile.axes), strict=True))
        return dataclasses.replace(box, extents=tuple(extents.get(d, ONE) for d in range(len(box.start)))).region(what)

    return region(source), region(target)


def _mask(cluster_mask: Any) -> Expr | None:
    if cluster_mask is None or as_int(mask := as_int32(cluster_mask, "cluster_mask")) == 0:
        return None
    if mask.lo >= 1 << (blocks := math.prod(current().kernel().cluster)) or mask.hi < 0:
        raise error(f"cluster_mask is {mask!r}, but the cluster has only blocks 0 to {blocks - 1}")
    return mask


def _wait(on: Queue, count: Any, what: str, reads_only: bool = False) -> None:
    issue(what, ir.WaitGroups(on, static_int(count, "the groups left in flight", least=0), reads_only, loc=here()))


@operation
def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: Any = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """One thread issues a TMA copy. A load adds its bytes to `barrier`, and neither arrives nor waits.

    The thread is the role's first, or the first of each `leader_scope_threads`. A store is one group, for
    `tma_store_wait`. With `cluster_mask`, the mask's lowest block loads for all in it, and blocks outside it load their
    own.
    """
    hints("tma_copy", annotations)
    source, target = _boxes(src, dst, "T.tma_copy", ("global", "shared"), ("shared", "global"))
    is_load, mask = source.buffer.scope == "global", _mask(cluster_mask)
    if is_load and barrier is None:
        raise error("a TMA load needs `barrier=`, which its bytes arrive on", "See T.alloc_barrier.")
    if not is_load and (barrier is not None or mask is not None):
        raise error("a TMA store takes no barrier and no cluster_mask", "T.tma_store_wait waits for it.")
    statement = ir.TmaCopy(
        source if is_load else target,
        target if is_load else source,
        as_mbarrier(barrier) if is_load else None,
        choice("eviction_policy", eviction_policy, EVICTION) or "evict_normal",
        mask,
        optional_count(leader_scope_threads, "leader_scope_threads"),
        loc=here(),
    )
    issue("T.tma_copy", statement)


@operation
def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Waits until at most `count` TMA stores are in flight. With `read`, only until they have read their tiles."""
    _wait("tma_store", count, "T.tma_store_wait", static_bool(read, "`read`"))


@operation
def async_copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """Starts a load by cp.async, and commits it as one group."""
    width = hints("async_copy", annotations, "coalesced_width").get("coalesced_width", coalesced_width)
    _boxes(src, dst, "T.async_copy", ("global", "shared"))
    issue("T.async_copy")
    source, target, extents = paired(src, dst, "T.async_copy")
    if isinstance(source.dtype, Coded):
        source, target, extents = paired(
            source.as_bytes("T.async_copy"), target.as_bytes("T.async_copy"), "T.async_copy"
        )
    over(
        extents, (), lambda at: [store(target.at(at), source.at(at), here())],
        max_vector=optional_count(width, "coalesced_width"), layout=loop_layout, asynchronous=True, by_hand=True,
    )  # fmt: skip


@operation
def ptx_cp_async(dst_ptr: Any, src_ptr: Any, num_elems: int, predicate: Any = None) -> None:
    """This thread starts to copy 4, 8 or 16 bytes. Where the predicate fails it writes zeros."""
    dst, src = as_place(dst_ptr, "the destination of T.ptx_cp_async"), as_place(src_ptr, "its source")
    if (src.buffer.scope, dst.buffer.scope) != ("global", "shared") or src.dtype.bits != dst.dtype.bits:
        raise error("T.ptx_cp_async copies from a global tensor to a shared tile with elements of the same size")
    count = static_int(num_elems, "num_elems")
    if (nbytes := count * dst.dtype.bytes) not in _CP_ASYNC_BYTES:
        raise error(f"cp.async moves 4, 8 or 16 bytes, but {count} elements of {dst.dtype} are {nbytes}")
    current().emit(ir.CpAsync(dst, src, nbytes, TRUE if predicate is None else condition(predicate), loc=here()))


@operation
def ptx_commit_group() -> None:
    """Closes a group of this thread's cp.async copies."""
    issue("T.ptx_commit_group", ir.CommitGroup("cp_async", loc=here()))


@operation
def ptx_wait_group(num: int) -> None:
    """Waits until at most `num` groups of cp.async copies are in flight."""
    _wait("cp_async", num, "T.ptx_wait_group")


@operation
def copy_cluster(
    src: Any, dst: Any, *, dst_block: Any = None, cluster_mask: Any = None, remote_barrier: Any = None
) -> None:
    """Copies a tile between the blocks of a cluster, or loads one by multicast.

    With `dst_block`, it stores the tile into that block, and then arrives once on its `remote_barrier`. With
    `cluster_mask`, it loads the tile and waits: the mask's lowest block loads for all in it, and blocks outside it load
    their own.
    """
    if dst_block is None:
        if remote_barrier is not None or cluster_mask is None:
            raise error("T.copy_cluster takes `dst_block`, with `remote_barrier` if any, or else `cluster_mask`")
        _multicast(*_boxes(src, dst, "T.copy_cluster with cluster_mask", ("global", "shared")), _mask(cluster_mask))
        return
    if cluster_mask is not None:
        raise error("T.copy_cluster takes `dst_block` or `cluster_mask`, not both")
    source, target = _boxes(src, dst, "T.copy_cluster with dst_block", ("shared", "shared"))
    rank, loc = current().snapshot(as_rank(dst_block, "dst_block")), here()
    issue("T.copy_cluster", ir.RemoteCopy(source, target, rank, loc=loc))
    if remote_barrier is not None:
        arrival = ir.MbarrierOp("arrive", as_mbarrier(remote_barrier), rank=rank, elected=True, loc=loc)
        issue("T.copy_cluster", Barrier(loc=loc), arrival)


def _multicast(tensor: Region, tile: Region, mask: Expr | None) -> None:
    builder, loc = current(), here()
    landed, phase = as_mbarrier(alloc_barrier(1)), Load(builder.allocate("phase", (), int32, "local"))
    builder.christen(landed.buffer, f"{tile.buffer.name}_landed")
    builder.kernel().entry.append(store(phase, 0, loc))
    issue(
        "T.copy_cluster",
        ir.TmaCopy(tensor, tile, landed, multicast=mask, loc=loc),
        ir.MbarrierOp("arrive", landed, elected=True, loc=loc),
        ir.MbarrierOp("wait", landed, phase, loc=loc),
        Store(phase, phase ^ 1, loc=loc),
        Barrier(loc=loc),  # no thread may fall two phases behind
    )


@operation
def wgmma_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: WarpPolicy = WarpPolicy.Square,
    clear_accum: Any = False,
) -> None:
    """Issues T.gemm as one group of wgmmas, and does not wait for it."""
    statement = checked_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    current().emit(dataclasses.replace(statement, by_hand=True))


@operation
def wait_wgmma(id: int) -> None:
    """Waits until at most this many groups of wgmmas are in flight."""
    _wait("gemm", id, "T.wait_wgmma")


@operation
def warpgroup_wait(num_mma: int) -> None:
    """The same as `wait_wgmma`."""
    _wait("gemm", num_mma, "T.warpgroup_wait")


@operation
def warpgroup_arrive() -> None:
    """The fence that comes before a group of wgmma atoms."""
    issue("T.warpgroup_arrive", ir.WgmmaFence(loc=here()))


@operation
def warpgroup_commit_batch() -> None:
    """Closes a group of wgmma atoms."""
    issue("T.warpgroup_commit_batch", ir.CommitGroup("gemm", loc=here()))


@operation
def warpgroup_fence_operand(buffer: Any, offset: Any = 0, num_regs: Any = None, dtype: Any = None) -> None:
    """Keeps accesses to these registers on their side of this line. It always covers the whole buffer."""
    array = buffer.place.buffer if isinstance(buffer, Address) else as_slice(buffer, "what is fenced").source
    if array.scope not in PRIVATE_SCOPES:
        raise error(f"only registers can be fenced, and `{array}` is {array.scope}")
    issue("T.warpgroup_fence_operand", ir.PinRegisters(array.root.whole(), loc=here()))


class Descriptor(Tile):
    """A matrix descriptor in each thread. `skew` is how far into its panel the matrix starts, in bytes."""

    def __init__(self, source: Buffer, reader: ir.Reader) -> None:
        super().__init__(source)
        self.reader = reader
        self.skew: Expr | None = None


def new_descriptor(dtype: Any, reader: ir.Reader) -> Descriptor:
    choice("the type of a descriptor", dtype, ("uint64",))
    return Descriptor(allocate((), uint64, "local"), reader)


def as_descriptor(value: Any, reader: ir.Reader | None = None) -> Descriptor:
    if not isinstance(value, Descriptor) or reader not in (None, value.reader):
        maker = "T.alloc_tcgen05_smem_desc" if reader == "tcgen05" else "T.alloc_wgmma_desc"
        raise error(f"`{value!r}` is not a descriptor from {maker}")
    return value


def set_descriptor(descriptor: Any, tile: Region, panel: int, leading: Any, stride: Any, is_raw: bool) -> None:
    """The offsets are in units of 16 bytes."""
    skew = ZERO if is_raw else as_int32(tile.start[-1] * tile.buffer.dtype.bytes % panel, "a column")
    if as_descriptor(descriptor).skew not in (None, skew):
        raise error(f"`{descriptor}` was set to another place within a panel before", "Use a descriptor for each.")
    descriptor.skew = skew
    offsets = [static_int(offset, "a descriptor's offset", least=0) for offset in (leading, stride)]
    if max(offsets) >= _DESCRIPTOR_FIELD:
        raise error(f"a descriptor's offsets count 16 bytes and lie below {_DESCRIPTOR_FIELD}, unlike {max(offsets)}")
    place, (leading, stride) = Load(as_descriptor(descriptor).source), (offset * CHUNK for offset in offsets)
    issue("a descriptor", ir.SetDescriptor(place, tile, panel, leading, stride, is_raw, descriptor.reader, loc=here()))


@operation
def alloc_wgmma_desc(dtype: Any = "uint64") -> Descriptor:
    """A matrix descriptor, for an emitter or `initialize_wgmma_descriptor` to fill."""
    return new_descriptor(dtype, "wgmma")


@operation
def initialize_wgmma_descriptor(
    descriptor: Any,
    start_address: Any,
    layout_type_: int = 0,
    leading_byte_offset: int = 0,
    stride_byte_offset: int = 0,
) -> None:
    """Fills a descriptor with raw fields. The swizzle is 0 for none, or 1, 2, 3 for 128, 64, 32 bytes.

    The offsets are in units of 16 bytes. The address is taken as it is before swizzling.
    """
    start, code = as_place(start_address, "a descriptor's address"), static_int(layout_type_, "the swizzle mode")
    panels = {number: panel for panel, number in WGMMA_SWIZZLE_CODES.items()}
    if start.buffer.scope != "shared" or code not in panels:
        raise error(
            f"a descriptor takes a place in a shared tile and a swizzle mode of 0 to 3, not `{start!r}`, {code}"
        )
    corner = Region(start.buffer, start.args, (1,) * len(start.args))
    set_descriptor(descriptor, corner, panels[code], leading_byte_offset, stride_byte_offset, is_raw=True)


@operation
def increase_descriptor_offset(descriptor: Any, offset: Any) -> None:
    """Moves a descriptor's address by `offset` bytes, a multiple of 16."""
    nbytes = as_int32(offset, "`offset`")
    if (as_int(nbytes) or 0) % CHUNK:
        raise error(f"a descriptor moves by multiples of {CHUNK} bytes, not by {nbytes!r}")
    issue("a descriptor", ir.MoveDescriptor(Load(as_descriptor(descriptor).source), nbytes, loc=here()))
