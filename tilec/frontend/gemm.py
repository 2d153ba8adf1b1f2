"""`T.gemm`, and the checks that its kin share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from tilec import dtypes
from tilec.dtypes import Coded, DType
from tilec.frontend.barriers import as_mbarrier
from tilec.frontend.block_scales import has_4_bit_floats, with_scales
from tilec.frontend.buffers import Element, Slice, Tile, as_slice
from tilec.frontend.builder import current
from tilec.frontend.copies import copy
from tilec.frontend.diagnostics import choice, error, here, hints, operation
from tilec.frontend.precise_gemm import emit_in_three_products
from tilec.frontend.scalar import condition, static_bool, static_int
from tilec.hardware import tcgen05
from tilec.ir.buffer import Region, Scope
from tilec.ir.explicit import WaitGroups
from tilec.ir.stmt import Gemm, WarpPolicy
from tilec.ir.tmem import TmemGemm

__all__ = ["GemmWarpPolicy", "gemm", "gemm_v1", "gemm_v2"]

GemmWarpPolicy = WarpPolicy

# The types that may meet as operands, and the accumulators that they may have.
_FAMILIES: list[tuple[tuple[DType, ...], tuple[DType, ...]]] = [
    ((dtypes.float16,), (dtypes.float32, dtypes.float16)),
    ((dtypes.bfloat16,), (dtypes.float32,)),
    ((dtypes.float8_e4m3fn, dtypes.float8_e5m2), (dtypes.float32,)),
    ((dtypes.float32,), (dtypes.float32,)),
    ((dtypes.int8, dtypes.uint8), (dtypes.int32,)),
    ((dtypes.float64,), (dtypes.float64,)),
]


def refuse_in_parallel(what: str) -> None:
    if current().in_parallel:
        raise error(f"{what} is the work of the whole block, and cannot stand inside T.Parallel", "Use T.serial.")


def _matrix(value: Any, role: str, scopes: tuple[str, ...], what: str = "T.gemm") -> Region:
    if isinstance(value, Element):
        raise error(f"operand {role} of {what} is the single element `{value!r}`", "Give slices, as in S[stage, :, :].")
    box = as_slice(value, f"operand {role} of {what}")
    if box.source.scope not in scopes:
        way_out = "Copy it into a T.alloc_shared tile first."
        if role == "C":
            way_out = f"Allocate it with T.alloc_{scopes[0]}" + (", or use T.gemm" if scopes[0] == "tmem" else "") + "."
        elif (role, box.source.scope) == ("A", "tmem"):
            way_out = "An A in tensor memory needs an accumulator from T.alloc_tmem."
        raise error(f"operand {role} of {what} cannot be the {box.source.scope} buffer `{box.source}`", way_out)
    region = box.region(what)
    if len(region.extents) < 2 or any(extent != 1 for extent in region.extents[:-2]) or 0 in region.extents:
        raise error(
            f"operand {role} of {what} must be a matrix in its last two dimensions, "
            f"but `{box!r}` has the extents {list(region.extents)}",
            "Index the leading dimensions, as in S[stage, :, :].",
        )
    return region


def _check_types(a: Region, b: Region, c: Region) -> None:
    x, y, total = (region.buffer.dtype.storage for region in (a, b, c))
    accumulators = next((results for inputs, results in _FAMILIES if x in inputs and y in inputs), None)
    if accumulators is None:
        raise error(
            f"T.gemm cannot multiply `{a.buffer}`, of {x}, by `{b.buffer}`, of {y}",
            "Both are float16, bfloat16, float32, float64, 8-bit floats or 8-bit integers; T.copy converts a tile.",
        )
    if total not in accumulators:
        raise error(
            f"T.gemm accumulates {x} in {' or '.join(accumulators)}, but `{c.buffer}` is {total}",
            f"Allocate it as {accumulators[0]}, and convert the result with T.copy.",
        )


def check_sum_types(gemm: TmemGemm, what: str) -> None:
    a, b, c = (operand.buffer for operand in (gemm.a, gemm.b, gemm.c))
    if (kind := tcgen05.kind_for(a.dtype, b.dtype)) is None:
        raise error(
            f"{what} into tensor memory cannot multiply `{a}`, of {a.dtype}, by `{b}`, of {b.dtype}",
            "Both are float16, bfloat16, float32, 8-bit floats or 8-bit integers; T.copy converts a tile.",
        )
    if c.dtype.storage not in kind.accumulators:
        raise error(
            f"{what} accumulates {a.dtype} in {' or '.join(kind.accumulators)}, but `{c}` is {c.dtype}",
            f"Allocate it as {kind.accumulators[0]}, and convert the result with T.copy.",
        )


def _check_shapes(gemm: Gemm, what: str = "T.gemm", blocks: int = 1) -> None:
    m, k = gemm.a.extents[-2:][:: -1 if gemm.transpose_a else 1]
    depth, n = gemm.b.extents[-2:][:: -1 if gemm.transpose_b else 1]
    k *= gemm.sparsity
    if k == depth and (m, n * blocks) == gemm.c.extents[-2:]:
        return
    kept = "K" if gemm.metadata is None else "K / 2"
    roles = (
        (gemm.a, f"[{kept}, M]" if gemm.transpose_a else f"[M, {kept}]"),
        (gemm.b, "[N, K]" if gemm.transpose_b else "[K, N]"),
        (gemm.c, "[M, N]"),
    )
    shapes = ", ".join(f"`{region!r}` is {names} = {list(region.extents[-2:])}" for region, names in roles)
    if blocks > 1:
        way_out = "On a pair, each block has its own M rows of A and C, all N columns of C, and N / 2 of B."
    elif (k, m, depth) == (n, *gemm.c.extents[-2:]):
        way_out = f"They would fit with transpose_B={not gemm.transpose_b}."
    elif (m, k, n) == (depth, *gemm.c.extents[-2:]):
        way_out = f"They would fit with transpose_A={not gemm.transpose_a}."
    else:
        way_out = "Give M, N and K the same value wherever each appears."
    raise error(f"the shapes of {what} do not agree: {shapes}", way_out)


def _policy(policy: Any) -> WarpPolicy:
    if static_int(policy, "`policy`") not in list(WarpPolicy):
        raise error(f"{policy!r} is not a T.GemmWarpPolicy", "Use its Square, FullRow or FullCol.")
    return WarpPolicy(int(policy))


def unchecked_gemm(
    A: Any, B: Any, C: Any, transpose_A: Any, transpose_B: Any, policy: Any, clear_accum: Any, what: str = "T.gemm"
) -> Gemm:
    """With all but its shapes and types checked."""
    refuse_in_parallel(what)
    a, b = _matrix(A, "A", ("shared", "fragment"), what), _matrix(B, "B", ("shared", "fragment"), what)
    c = _matrix(C, "C", ("fragment",), what)
    if c.buffer.root in (a.buffer.root, b.buffer.root):
        raise error(f"`{c.buffer}` is both an operand and the accumulator of {what}", "Copy the operand first.")
    transposes = static_bool(transpose_A, "transpose_A"), static_bool(transpose_B, "transpose_B")
    clear = current().snapshot(condition(clear_accum), "clear")
    return Gemm(a, b, c, *transposes, clear, _policy(policy), loc=here())


def check_gemm(gemm: Gemm, what: str = "T.gemm") -> None:
    _check_shapes(gemm, what)
    _check_types(gemm.a, gemm.b, gemm.c)


def checked_gemm(A: Any, B: Any, C: Any, transpose_A: Any, transpose_B: Any, policy: Any, clear_accum: Any) -> Gemm:
    statement = unchecked_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    check_gemm(statement)
    return statement


def blocks_for(is_pair: Any, what: str) -> int:
    """How many blocks run a tcgen05 instruction together."""
    if not static_bool(is_pair, what):
        return 1
    if (blocks := math.prod(current().kernel().cluster)) % tcgen05.PAIR:
        raise error(
            f"{what} needs clusters that are made of pairs of blocks, and this kernel's have {blocks}",
            "Use T.ClusterKernel(..., cluster_dims=2).",
        )
    return tcgen05.PAIR


def gemm_into_tmem(
    what: str, A: Any, B: Any, C: Any, transpose_A: Any, transpose_B: Any, policy: Any, clear: Any, mbar: Any, pair: Any
) -> TmemGemm:
    """With all but its types checked."""
    refuse_in_parallel(what)
    c = _matrix(C, "C", ("tmem",), what)
    a, b = _matrix(A, "A", ("shared", "tmem"), what), _matrix(B, "B", ("shared",), what)
    transposes = static_bool(transpose_A, "transpose_A"), static_bool(transpose_B, "transpose_B")
    if transposes[0] and a.buffer.scope == "tmem":
        raise error(f"tcgen05 transposes only what is in shared memory, and `{a.buffer}` is not", "Store it as [M, K].")
    if a == c:
        raise error(f"`{c.buffer}` is both an operand and the accumulator of {what}", "Copy the operand first.")
    statement = TmemGemm(
        a, b, c, *transposes, current().snapshot(condition(clear), "clear"), _policy(policy),
        barrier=None if mbar is None else as_mbarrier(mbar), blocks_in_group=blocks_for(pair, "use_2cta"), loc=here(),
    )  # fmt: skip
    _check_shapes(statement, what, statement.blocks_in_group)
    return statement


def _out_of_registers(operand: Any, is_usable: bool) -> Any:
    """tcgen05 reads no registers. An A with K last can go to tensor memory, and anything else to shared memory."""
    box = as_slice(operand, "an operand of T.gemm")
    if box.source.scope != "fragment" or isinstance(operand, Element):
        return operand
    scope: Scope = "tmem" if is_usable else "shared"
    tile = Tile(current().allocate(f"{box.source.name}_{scope}", box.region("T.gemm").extents, box.dtype, scope))
    copy(operand, tile)
    return tile


def _widened(operand: Any) -> Any:
    """No current tensor core multiplies 4-bit integers, so they are widened first."""
    if not isinstance(operand, Tile | Slice) or not isinstance(operand.dtype, Coded) or not operand.dtype.is_integer:
        return operand
    box = as_slice(operand, "an operand of T.gemm")
    if box.source.scope not in ("shared", "fragment"):
        return operand
    extents = box.region("T.gemm").extents
    tile = Tile(current().allocate(f"{box.source.name}_wide", extents, operand.dtype.read_as, box.source.scope))
    copy(operand, tile)
    return tile


@operation
def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: WarpPolicy = WarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int | None = 0,
    mbar: Any = None,
    annotations: Mapping[str, Any] | None = None,
    precision: str = "tf32",
    *,
    scale_A: Any = None,
    scale_B: Any = None,
) -> None:
    """C += op(A) @ op(B), or C = op(A) @ op(B) where `clear_accum` holds.

    float32 operands are cut to TF32, unless `precision` is "float32". If C is in tensor memory, `mbar` gets one arrival
    when it is over.

    `scale_A` and `scale_B` are tiles of [M, blocks] and [N, blocks], or `T.tiled_scales`. Each scale multiplies one
    block of a row's 8- or 4-bit floats along K.
    """
    hints("gemm", annotations)
    A, B = _widened(A), _widened(B)
    pending = 0 if wg_wait is None else static_int(wg_wait, "wg_wait", least=-1)
    in_tmem = as_slice(C, "operand C of T.gemm").source.scope == "tmem"
    is_precise = choice("`precision`", precision, ("tf32", "float32")) == "float32"
    is_precise = is_precise and as_slice(A, "operand A of T.gemm").dtype.storage is dtypes.float32
    if is_precise and (in_tmem or pending):
        problem = 'with precision="float32", T.gemm adds up its products in registers before it returns'
        raise error(problem, "Give it a fragment as C, and leave out `wg_wait`.")
    if scale_A is not None or scale_B is not None or has_4_bit_floats(A) or has_4_bit_floats(B):
        if in_tmem or pending or mbar is not None:
            raise error(
                "with scales or 4-bit floats, T.gemm adds into a fragment, and is over when it returns",
                "Leave out `wg_wait` and `mbar`. For a C in tensor memory, use T.tcgen05_gemm_blockscaled.",
            )
        declared = unchecked_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum)
        _check_shapes(declared)
        current().emit(with_scales(declared, (A, B), (scale_A, scale_B)))
        return
    if in_tmem:
        if pending > 0:
            raise error("tcgen05 has no groups to leave in flight", "Use wg_wait=-1, and wait for `mbar`.")
        A, B = _out_of_registers(A, not static_bool(transpose_A, "transpose_A")), _out_of_registers(B, False)
        issued = gemm_into_tmem("T.gemm", A, B, C, transpose_A, transpose_B, policy, clear_accum, mbar, False)
        check_sum_types(issued, "T.gemm")
        current().emit(dataclasses.replace(issued, waits=pending == 0))
        return
    if mbar is not None:
        raise error("`mbar` is for an accumulator from T.alloc_tmem", "Leave it out.")
    statement = checked_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    if is_precise:
        emit_in_three_products(statement)
        return
    current().emit(dataclasses.replace(statement, by_hand=pending != 0))
    if pending > 0:
        current().emit(WaitGroups("gemm", pending, loc=here()))


gemm_v1 = gemm_v2 = gemm
