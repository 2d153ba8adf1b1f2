"""The fallback of a sparse GEMM that no sparse instruction fits: its left operand is spread out to a dense one."""

from __future__ import annotations

from dataclasses import replace

from tilec.dtypes import int32
from tilec.hardware.mma import SPARSE_GROUPS, Atom
from tilec.ir.buffer import Buffer
from tilec.ir.context import Threads
from tilec.ir.expr import Expr, Var, cast, const, eq, op, select
from tilec.ir.stmt import Gemm, Stmt, parallel, store


def sparse_obstacle(gemm: Gemm, atom: Atom, threads: Threads) -> str | None:
    """A part of an instruction would have no valid metadata."""
    m, _, k = gemm.mnk
    if not threads.are_whole():
        return f"{threads} are not whole warps"
    if m % atom.m or k % (2 * atom.k):
        return f"a sparse instruction takes M by {atom.m} and K by {2 * atom.k}, and here they are {m} and {k}"
    return None


def as_dense(gemm: Gemm) -> tuple[Stmt, Gemm]:
    """The loop that fills the dense operand, and the GEMM that reads it."""
    (m, _, k), dtype, metadata = gemm.mnk, gemm.a.buffer.dtype, gemm.metadata
    assert metadata is not None
    kept, group = SPARSE_GROUPS[dtype]
    dense = Buffer.new(f"{gemm.a.buffer.name}_dense", (m, k), dtype, "shared", gemm.loc)

    def element(at: tuple[Var, ...]) -> list[Stmt]:
        row, number = at[0], at[1] // group
        bits = op("shr", cast(metadata.at((row, number // 4)), int32), number % 4 * 4)
        value: Expr = const(0, dtype)
        for slot in range(kept):
            position = op("and", op("shr", bits, 2 * slot), 3) // (4 // group)
            column = number * kept + slot
            packed = gemm.a.at((column, row) if gemm.transpose_a else (row, column))
            value = select(eq(position, at[1] % group), packed, value)
        return [store(dense[at], value, gemm.loc)]

    return parallel((m, k), element, gemm.loc), replace(gemm, a=dense.whole(), transpose_a=False, metadata=None)
