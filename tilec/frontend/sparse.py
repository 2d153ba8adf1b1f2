"""GEMMs whose left operand has structured sparsity: 2 of each 4 elements along K, or 1 of 2 in float32."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tilec.dtypes import uint8, uint16
from tilec.frontend.buffers import as_slice
from tilec.frontend.builder import current
from tilec.frontend.copies import over
from tilec.frontend.diagnostics import error, here, hints, operation
from tilec.frontend.gemm import check_gemm, unchecked_gemm
from tilec.frontend.scalar import static_bool
from tilec.hardware.mma import SPARSE_GROUPS, elements_described
from tilec.ir.buffer import Region
from tilec.ir.expr import Expr, cast, op
from tilec.ir.stmt import Gemm, Stmt, WarpPolicy, store

__all__ = ["gemm_sp", "gemm_sp_v2", "wgmma_gemm_sp"]

_WHAT = "T.gemm_sp"


def _check_metadata(gemm: Gemm, given: Region, transposed: bool) -> None:
    (m, _, k), dtype, operand = gemm.mnk, given.buffer.dtype, gemm.a.buffer.dtype
    if operand not in SPARSE_GROUPS:
        raise error(f"no sparse instruction multiplies {operand}", "Use T.gemm.")
    if not dtype.is_integer or dtype.bits not in (8, 16, 32) or given.buffer.scope in ("local", "tmem"):
        raise error(
            f"the metadata of {_WHAT} is a tile of 8-, 16- or 32-bit integers, "
            f"but `{given.buffer}` is a {given.buffer.scope} buffer of {dtype}"
        )
    reach = elements_described(operand, dtype.bits)
    if k % (unit := max(reach, elements_described(operand, 16))):
        raise error(f"with {dtype} metadata for {operand}, K must be a multiple of {unit}, and is {k}")
    wanted = (k // reach, m) if transposed else (m, k // reach)
    if given.extents != (1,) * (len(given.extents) - 2) + wanted:
        raise error(
            f"the metadata `{given!r}` has the extents {list(given.extents)}, but {_WHAT} needs {list(wanted)}",
            f"Each {dtype} describes {reach} of a row's {k} elements, and transpose_E is {transposed}.",
        )


def _in_registers(gemm: Gemm, given: Region, transposed: bool) -> Region:
    """The metadata in units of 16 bits, which is how the instructions share it out among the lanes."""
    m, _, k = gemm.mnk
    shape, bits = (m, k // elements_described(gemm.a.buffer.dtype, 16)), given.buffer.dtype.bits
    held = current().allocate(f"{given.buffer.name}_held", shape, uint16, "fragment")

    def unit(row: Expr, column: Expr) -> Expr:
        def element(number: Expr) -> Expr:
            return given.at((number, row) if transposed else (row, number))

        if bits == 8:
            low, high = (cast(cast(element(column * 2 + half), uint8), uint16) for half in (0, 1))
            return op("or", low, op("shl", high, 8))
        word = element(column // (bits // 16))
        return word if bits == 16 else op("shr", word, cast(column % 2 * 16, word.dtype))

    def body(at: Sequence[Expr]) -> list[Stmt]:
        return [store(held[at], unit(*at), here())]

    over(held.shape, [held], body)
    return held.whole()


@operation
def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: WarpPolicy = WarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """`T.gemm` with a sparse A, which keeps 2 of each 4 elements along K, or 1 of 2 in float32.

    It runs as sparse mma.sync or wgmma if M is a multiple of 16, and K of 64 bytes. Otherwise A is expanded for a dense
    GEMM, with a warning. It is complete when it returns, whatever `wg_wait` is: the next call would overwrite its
    metadata's registers.

    Args:
        A_sparse: The kept elements in order, [M, K / 2], of any type that `T.gemm` takes but float64.
        E: M rows of 8-, 16- or 32-bit integers, with four bits for each group, lowest first: the position of the first
            kept element, plus 4 times that of the second, which is greater. In float32, `0b0100` keeps the first
            element and `0b1110` the second.
    """
    hints("gemm_sp", annotations)
    statement = unchecked_gemm(A_sparse, B, C, transpose_A, transpose_B, policy, clear_accum, _WHAT)
    given, transposed = as_slice(E, f"the metadata of {_WHAT}").region(_WHAT), static_bool(transpose_E, "transpose_E")
    statement = dataclasses.replace(statement, metadata=given)
    check_gemm(statement, _WHAT)
    _check_metadata(statement, given, transposed)
    current().emit(dataclasses.replace(statement, metadata=_in_registers(statement, given, transposed)))


gemm_sp_v2 = wgmma_gemm_sp = gemm_sp
