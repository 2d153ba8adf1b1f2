"""The statements that concern tensor memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeGuard

from tilec.hardware.tmem import Transfer
from tilec.ir.buffer import Access, Region
from tilec.ir.expr import Var
from tilec.ir.scheduled import Instruction, SelfOrdered
from tilec.ir.stmt import Gemm, Stmt

TMEM_BASE = Var("tensor_memory", lo=0)  # the address of the block's allocation


@dataclass(frozen=True, eq=False)
class TmemMove(Instruction):
    """Loads or stores a whole fragment, which has the transfer's layout. It is over when it returns."""

    tile: Region
    fragment: Region
    transfer: Transfer
    is_store: bool = False
    is_last: bool = False  # nothing reads the tile's value after this load

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.tile.buffer, "write" if self.is_store else "read")
        yield Access(self.fragment.buffer, "read" if self.is_store else "write")


@dataclass(frozen=True, eq=False)
class TmemFence(Instruction):
    """Orders this thread's tcgen05 instructions with a synchronisation that follows, or that went before."""

    is_before: bool


@dataclass(frozen=True, eq=False)
class FreeTmem(Instruction):
    """The first warp gives the block's columns back. All who used them must have met since."""

    columns: int


@dataclass(frozen=True, eq=False)
class ByIssuer(SelfOrdered):
    """The work of the one warp that issues tcgen05.mma: an added warp, or else the program's first."""


def is_tcgen05(stmt: Stmt) -> TypeGuard[Gemm]:
    return isinstance(stmt, Gemm) and stmt.plan is not None and stmt.plan.emitter == "tcgen05"
