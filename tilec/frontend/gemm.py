"""`T.gemm`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.frontend.buffers import Element, as_slice
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import error, here, hints, operation
from tilec.frontend.scalar import condition, static_bool, static_int
from tilec.ir.buffer import Region
from tilec.ir.explicit import WaitGroups
from tilec.ir.stmt import Gemm, WarpPolicy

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


def _matrix(value: Any, role: str, scopes: tuple[str, ...]) -> Region:
    if isinstance(value, Element):
        raise error(f"operand {role} of T.gemm is the single element `{value!r}`", "Give slices, as in S[stage, :, :].")
    box = as_slice(value, f"operand {role} of T.gemm")
    if box.source.scope not in scopes:
        way_out = "Allocate it with T.alloc_fragment." if role == "C" else "Copy it into a T.alloc_shared tile first."
        raise error(f"operand {role} of T.gemm cannot be the {box.source.scope} buffer `{box.source}`", way_out)
    region = box.region("T.gemm")
    if len(region.extents) < 2 or any(extent != 1 for extent in region.extents[:-2]) or 0 in region.extents:
        raise error(
            f"operand {role} of T.gemm must be a matrix in its last two dimensions, "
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


def _check_shapes(gemm: Gemm) -> None:
    m, k = gemm.a.extents[-2:][:: -1 if gemm.transpose_a else 1]
    depth, n = gemm.b.extents[-2:][:: -1 if gemm.transpose_b else 1]
    if k == depth and (m, n) == gemm.c.extents[-2:]:
        return
    roles = (
        (gemm.a, "[K, M]" if gemm.transpose_a else "[M, K]"),
        (gemm.b, "[N, K]" if gemm.transpose_b else "[K, N]"),
        (gemm.c, "[M, N]"),
    )
    shapes = ", ".join(f"`{region!r}` is {names} = {list(region.extents[-2:])}" for region, names in roles)
    if (k, m, depth) == (n, *gemm.c.extents[-2:]):
        way_out = f"They would fit with transpose_B={not gemm.transpose_b}."
    elif (m, k, n) == (depth, *gemm.c.extents[-2:]):
        way_out = f"They would fit with transpose_A={not gemm.transpose_a}."
    else:
        way_out = "Give M, N and K the same value wherever each appears."
    raise error(f"the shapes of T.gemm do not agree: {shapes}", way_out)


def checked_gemm(A: Any, B: Any, C: Any, transpose_A: Any, transpose_B: Any, policy: Any, clear_accum: Any) -> Gemm:
    refuse_in_parallel("T.gemm")
    if static_int(policy, "`policy`") not in list(WarpPolicy):
        raise error(f"{policy!r} is not a T.GemmWarpPolicy", "Use its Square, FullRow or FullCol.")
    a, b = _matrix(A, "A", ("shared", "fragment")), _matrix(B, "B", ("shared", "fragment"))
    c = _matrix(C, "C", ("fragment",))
    if c.buffer.root in (a.buffer.root, b.buffer.root):
        raise error(f"`{c.buffer}` is both an operand and the accumulator of T.gemm", "Copy the operand first.")
    transposes = static_bool(transpose_A, "transpose_A"), static_bool(transpose_B, "transpose_B")
    clear = current().snapshot(condition(clear_accum), "clear")
    statement = Gemm(a, b, c, *transposes, clear, WarpPolicy(int(policy)), loc=here())
    _check_shapes(statement)
    _check_types(a, b, c)
    return statement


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
) -> None:
    """C += op(A) @ op(B), or C = op(A) @ op(B) where `clear_accum` holds."""
    hints("gemm", annotations)
    if mbar is not None:
        raise error("`mbar` is for tcgen05, which is not supported in this version", "Leave it out.")
    pending = 0 if wg_wait is None else static_int(wg_wait, "wg_wait", least=-1)
    statement = checked_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    current().emit(dataclasses.replace(statement, by_hand=pending != 0))
    if pending > 0:
        current().emit(WaitGroups("gemm", pending, loc=here()))


gemm_v1 = gemm_v2 = gemm
