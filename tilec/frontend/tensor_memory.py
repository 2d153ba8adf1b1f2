"""Tensor memory, and the tcgen05 instructions that a program issues and waits for itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilec import dtypes
from tilec.frontend.asynchronous import Descriptor, new_descriptor
from tilec.frontend.barriers import as_int32, as_mbarrier, issue
from tilec.frontend.buffers import Tile, as_buffer, as_slice
from tilec.frontend.builder import current
from tilec.frontend.copies import over
from tilec.frontend.diagnostics import choice, error, here, operation
from tilec.frontend.gemm import blocks_for, check_sum_types, checked_gemm, gemm_into_tmem, refuse_in_parallel
from tilec.frontend.memory import allocate
from tilec.frontend.scalar import static_int
from tilec.hardware import tcgen05
from tilec.hardware.targets import WARP
from tilec.hardware.tcgen05 import SCALE_COLUMNS, SCALED_ROWS, SCALES_IN_CELL, Scaling
from tilec.ir.buffer import Region, flatten, unflatten
from tilec.ir.expr import Expr, Load, as_expr, as_int
from tilec.ir.stmt import Barrier, WarpPolicy, store
from tilec.ir.tmem import BlackwellGemm, ReleaseTile, ScaleCopy, TmemCommit, TmemFence, TmemGemm
from tilec.layout.shared import CHUNK, SharedLayout
from tilec.layout.tmem import CELL, LANES

__all__ = [
    "alloc_tcgen05_smem_desc", "alloc_tmem", "deallocate_tmem", "tcgen05_after_thread_sync",
    "tcgen05_before_thread_sync", "tcgen05_cp_warpx4", "tcgen05_gemm", "tcgen05_gemm_blockscaled",
    "tcgen05_mma_arrive", "tcgen05_sf_warp_transpose",
]  # fmt: skip

_SCALE_BLOCK = SCALED_ROWS * CELL  # bytes that one copy moves


@operation
def alloc_tmem(shape: Any, dtype: Any) -> Tile:
    """A tile in the block's tensor memory. Its last two dimensions are rows and columns.

    Elements have up to 32 bits, and leading dimensions take further columns. Without an annotation the tile gets the
    layout that its GEMMs need. An annotated layout gives (lane, column), with columns counted in elements.
    """
    tile = allocate(shape, dtype, "tmem")
    if len(tile.shape) < 2:
        raise error(f"a tile in tensor memory has rows and columns, unlike the shape {list(tile.shape)}")
    if tile.dtype.bytes > CELL:
        raise error(f"tensor memory has cells of 32 bits, which do not hold {tile.dtype}", "Use T.alloc_shared.")
    return Tile(tile)


@operation
def deallocate_tmem(tmem: Any) -> None:
    """Says that the block is done with a tile, so that its columns can serve others.

    Outside all branches and loops the block meets here, and once all tiles are freed the SM gets them back. Elsewhere
    it changes nothing.
    """
    tile = as_buffer(tmem, "what T.deallocate_tmem frees")
    if tile.scope != "tmem" or tile.base is not None:
        raise error(f"T.deallocate_tmem frees what T.alloc_tmem gave, and `{tile}` is not that")
    issue("T.deallocate_tmem", ReleaseTile(tile.whole(), loc=here()))


@operation
def alloc_tcgen05_smem_desc(dtype: Any = "uint64") -> Descriptor:
    """A matrix descriptor, for the tcgen05 emitter to fill."""
    return new_descriptor(dtype, "tcgen05")


@operation
def tcgen05_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: WarpPolicy = WarpPolicy.Square,
    clear_accum: Any = False,
    *,
    mbar: Any = None,
    use_2cta: bool = False,
) -> None:
    """Issues T.gemm into tensor memory, and does not wait. `mbar` gets one arrival when it is over.

    With `use_2cta`, the even block of a pair issues it for both, and each holds half of B's N.
    Into a fragment, and with no `mbar` to wait on, it is T.gemm.

    B is in shared memory, and A there or in tensor memory with K last. K is a multiple of 32 bytes. The sums are
    float32; or float16, for float16 and 8-bit floats; or int32, for 8-bit integers, which sm_103a lacks.

    M is a multiple of 64, or of 32 if N is one of 64. N is a multiple of 8; of 16 for integers, for an 8-bit B with N
    last, and for 128 rows of an A in tensor memory. On a pair N is at most 256, in twice those steps, and an A in
    tensor memory needs 128 rows. A 32-bit tile with M or N last needs rows in multiples of 128 bytes, and no
    annotation.
    """
    if as_slice(C, "operand C of T.tcgen05_gemm").source.scope == "fragment" and mbar is None and use_2cta is False:
        current().emit(BlackwellGemm(**vars(checked_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum))))
        return
    gemm = gemm_into_tmem("T.tcgen05_gemm", A, B, C, transpose_A, transpose_B, policy, clear_accum, mbar, use_2cta)
    check_sum_types(gemm, "T.tcgen05_gemm")
    current().emit(gemm)


@operation
def tcgen05_mma_arrive(mbar: Any, arrive_2cta: bool = False) -> None:
    """Arrives once, here or in both blocks of a pair, when all that these threads have issued so far is over."""
    blocks = blocks_for(arrive_2cta, "arrive_2cta")
    issue("T.tcgen05_mma_arrive", TmemCommit(as_mbarrier(mbar), blocks_in_group=blocks, loc=here()))


@operation
def tcgen05_before_thread_sync() -> None:
    """Orders this thread's tcgen05 instructions before the barrier or the arrival that follows."""
    issue("a tcgen05 fence", TmemFence(True, loc=here()))


@operation
def tcgen05_after_thread_sync() -> None:
    """Orders this thread's next tcgen05 instructions after the barrier or the wait that went before."""
    issue("a tcgen05 fence", TmemFence(False, loc=here()))


@operation
def tcgen05_gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA_tmem: Any,
    SFB_tmem: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: Any = False,
    wg_wait: int = 0,
    mbar: Any = None,
    *,
    k_start: Any,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    use_2cta: bool = False,
    sf_dtype: Any = tcgen05.E8M0,
) -> None:
    """As `tcgen05_gemm`, with a scale for each so many elements along K. It never waits.

    The operands are 8-bit floats, or float4_e2m1fn, or its bytes as uint8. `k_start` is their place in the whole of K.

    M is a multiple of 128, and C is float32. A 4-bit operand has K last, and cannot meet an 8-bit one. `k_start` and
    the granularities count values. MXFP8 has e8m0 scales for multiples of 32, MXFP4 for 32 or 16, and NVFP4 e4m3 scales
    for 16.

    A uint32 holds four scales of one row, and the value at `k` takes byte `(k_start + k) // granularity % 4`. The words
    of 128 rows take 4 columns. If K runs past byte 3, the next words lie in the next columns of the scales' slice. On a
    pair, each block has the scales of its own rows of A and of all N.
    """
    what = "T.tcgen05_gemm_blockscaled"
    choice("wg_wait", static_int(wg_wait, "wg_wait"), (0, -1))
    A, B = (x.as_bytes(what) if (x := as_slice(y, "an operand")).dtype.startswith("float4") else y for y in (A, B))
    gemm = gemm_into_tmem(what, A, B, C, transpose_A, transpose_B, WarpPolicy.Square, clear_accum, mbar, use_2cta)
    granularities = tuple(static_int(n, "a granularity", least=1) for n in (sf_a_granularity_k, sf_b_granularity_k))
    scaling = _scaling(gemm, granularities, str(dtypes.lookup(sf_dtype) or sf_dtype).removeprefix("torch."))
    first = current().snapshot(as_int32(k_start, "k_start"), "k_start")
    if first.hi < 0 or (as_int(first) or 0) % scaling.depth:
        raise error(f"k_start is {first!r}, and an instruction starts at a multiple of {scaling.depth} from 0")
    scales = tuple(_scales(tile, rows) for tile, rows in zip((SFA_tmem, SFB_tmem), gemm.mnk, strict=False))
    current().emit(replace(gemm, scaling=scaling, scales=scales, granularities=granularities, k_start=first))


def _scaling(gemm: TmemGemm, granularities: Sequence[int], dtype: str) -> Scaling:
    a, b, c = (operand.buffer for operand in (gemm.a, gemm.b, gemm.c))
    offered = [one for one in tcgen05.SCALINGS if None not in (one.kind.code(a.dtype), one.kind.code(b.dtype))]
    if not offered or c.dtype is not dtypes.float32:
        raise error(
            f"no block-scaled instruction multiplies {a.dtype} by {b.dtype} into {c.dtype}",
            "Both operands are 8-bit floats, or float4_e2m1fn, or its bytes as uint8. The accumulator is float32.",
        )
    if a.dtype is tcgen05.PACKED_E2M1 and (gemm.transpose_a or not gemm.transpose_b):
        raise error("K must be the last dimension of 4-bit operands", "Store A as [M, K / 2] and B as [N, K / 2].")
    for scaling in offered:
        if scaling.dtype == dtype and all(map(scaling.takes, granularities)):
            return scaling
    ways = (
        f"{one.dtype} for each {one.block}" + (" or a multiple of it" if one.takes(2 * one.block) else "")
        for one in offered
    )
    raise error(
        f"operands of {a.dtype} cannot have scales of {dtype} for each {granularities[0]} and {granularities[1]}",
        f"sf_dtype and the granularities may be: {'; '.join(ways)}.",
    )


def _in_cells(value: Any, what: str) -> Region:
    region = as_slice(value, what).region(what)
    tile = region.buffer
    if tile.scope != "tmem" or tile.dtype.bytes != CELL or math.prod(region.extents[:-1]) != LANES:
        raise error(
            f"{what} must be {LANES} rows of 32-bit elements in tensor memory, unlike `{region!r}`",
            f'Use T.alloc_tmem(({LANES}, columns), "uint32").',
        )
    return region


def _scales(value: Any, rows: int) -> Region:
    region = _in_cells(value, "the scales of a GEMM")
    if region.extents[-1] < (needed := tcgen05.scale_columns(rows)):
        raise error(f"the scales of {rows} rows take {needed} columns, but `{region!r}` has {region.extents[-1]}")
    return region


def _scale_blocks(value: Any, what: str) -> tuple[Region, int]:
    """A dense part of a shared tile, and how many times it holds four scales for each of 128 rows."""
    region = as_slice(value, f"the tile of {what}").region(what)
    tile, extents = region.buffer, region.extents
    outermost = next((dim for dim, extent in enumerate(extents) if extent > 1), 0)
    blocks, rest = divmod(math.prod(extents) * tile.dtype.bytes, _SCALE_BLOCK)
    if tile.scope != "shared" or rest or extents[outermost + 1 :] != tile.extents[outermost + 1 :]:
        raise error(
            f"{what} takes a multiple of {_SCALE_BLOCK} bytes that lie together in a shared tile, unlike `{region!r}`",
            f"That is one uint32, of {SCALES_IN_CELL} scales, for each of {SCALED_ROWS} rows.",
        )
    return region, blocks


@operation
def tcgen05_sf_warp_transpose(smem: Any) -> None:
    """Puts words of scales, one for each row, into the order that `tcgen05_cp_warpx4` reads.

    In each 128 words, word `32 * a + b` moves to `4 * b + a`.
    """
    what, builder, loc = "T.tcgen05_sf_warp_transpose", current(), here()
    refuse_in_parallel(what)
    region, blocks = _scale_blocks(smem, what)
    if region.buffer.dtype.bytes != CELL:
        raise error(f"{what} moves words of 32 bits, and `{region.buffer}` is {region.buffer.dtype}", "Use T.view.")
    shape = blocks, WARP, SCALED_ROWS // WARP
    held, extents = builder.allocate("words", shape, region.buffer.dtype, "fragment"), tuple(map(as_expr, shape))

    def word(block: Expr, number: Expr) -> Load:
        return region.at(unflatten(block * SCALED_ROWS + number, region.extents))

    over(extents, (), lambda at: [store(held[at], word(at[0], at[2] * WARP + at[1]), loc)])
    builder.emit(Barrier(loc=loc))
    over(extents, (), lambda at: [store(word(at[0], flatten(at[1:], shape[1:])), held[at], loc)])


@operation
def tcgen05_cp_warpx4(smem: Any, tmem: Any, tmem_col_offset: Any = 0, *, use_2cta: bool = False) -> None:
    """Issues the copy of each 128 words of scales to 4 columns. The GEMMs that are issued next see them."""
    what = "T.tcgen05_cp_warpx4"
    (source, blocks), target = _scale_blocks(smem, what), _in_cells(tmem, f"the destination of {what}")
    tile, columns = source.buffer, blocks * SCALE_COLUMNS
    if (flatten(source.start, tile.extents) * tile.dtype.bytes).multiple % CHUNK:
        raise error(f"`{source!r}` is not known to start at a multiple of {CHUNK} bytes, as a descriptor must")
    offset = current().snapshot(as_int32(tmem_col_offset, "tmem_col_offset"), "column")
    if offset.hi < 0 or max(offset.lo, 0) + columns > target.extents[-1]:
        raise error(f"`{source!r}` fills {columns} columns from {offset!r}, and `{target!r}` has {target.extents[-1]}")
    current().kernel().layouts.setdefault(tile.root, (SharedLayout(tile.root.extents, tile.root.dtype.bytes), here()))
    target = Region(target.buffer, (*target.start[:-1], target.start[-1] + offset), (*target.extents[:-1], columns))
    issue(what, ScaleCopy(source, target, blocks_in_group=blocks_for(use_2cta, "use_2cta"), loc=here()))
