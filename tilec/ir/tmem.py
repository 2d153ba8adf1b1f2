"""The statements that concern tensor memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from tilec.hardware.tcgen05 import Form, Scaling
from tilec.hardware.tmem import Transfer
from tilec.ir.buffer import Access, Region
from tilec.ir.expr import ZERO, Expr, Load, Var
from tilec.ir.scheduled import Instruction, SelfOrdered
from tilec.ir.stmt import Block, Gemm, Stmt, accesses, walk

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
    """The first warp gives the block's columns back. All who used them must have met since.

    With a `counter`, each warp runs this once on its own, and the last to come gives them back.
    """

    columns: int
    blocks_in_group: int
    counter: Load | None = None


@dataclass(frozen=True, eq=False)
class ReleaseTile(Instruction):
    """The program is done with a tile, whose columns others may have from here on."""

    tile: Region

    def accesses(self) -> Iterator[Access]:
        yield Access(self.tile.buffer, "read")


@dataclass(frozen=True, eq=False)
class ReuseColumns(Instruction):
    """A tile's life begins in columns that others have used. It is no code, but says where to wait for those."""

    tile: Region

    def accesses(self) -> Iterator[Access]:
        yield Access(self.tile.buffer, "write")


@dataclass(frozen=True, eq=False)
class TmemGemm(Gemm):
    """A GEMM into the program's own tensor memory. One thread issues it, and commits to `barrier` if there is one.

    On a pair of blocks the even one issues it for both, `b` is a block's half, and the commit arrives in both.
    Selection gives it a `form`, and if it `waits`, an mbarrier of its own with each thread's `phase` of that.
    """

    by_hand: bool = True
    barrier: Load | None = None
    waits: bool = False
    blocks_in_group: int = 1
    scaling: Scaling | None = None
    scales: tuple[Region, ...] = ()  # A's and B's, like `granularities`
    granularities: tuple[int, ...] = ()
    k_start: Expr = ZERO
    form: Form | None = None
    done: Load | None = None
    phase: Load | None = None

    def accesses(self) -> Iterator[Access]:
        for access in super().accesses():
            yield replace(access, async_proxy=True) if access.buffer.scope == "tmem" else access
        yield from (Access(scales.buffer, "read", async_proxy=True) for scales in self.scales)
        if self.phase is not None:
            yield Access(self.phase.buffer, "write", ())


@dataclass(frozen=True, eq=False)
class BlackwellGemm(Gemm):
    """A plain GEMM into a fragment, for which the program has named tcgen05."""


@dataclass(frozen=True, eq=False)
class Issued(Instruction):
    """One thread issues it to the tensor cores: the even block's, if it is for a pair of blocks."""

    blocks_in_group: int = field(default=1, kw_only=True)

    @property
    def by_hand(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class TmemCommit(Issued):
    """Arrives once, in each of its blocks, when the issuing thread's MMAs and copies so far are over."""

    barrier: Load


@dataclass(frozen=True, eq=False)
class ScaleCopy(Issued):
    """Copies each 512 bytes of a dense part of a shared tile to 4 columns, alike in each warp's lanes."""

    src: Region
    dst: Region

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.src.buffer, "read", async_proxy=True)
        yield Access(self.dst.buffer, "write", async_proxy=True)


@dataclass(frozen=True, eq=False)
class Tcgen05Atom(Issued):
    """One tcgen05.mma. An operand in shared memory is a descriptor, and the bytes by which it is moved.

    The schedule traces the descriptors back to their `tiles`.
    """

    form: Form
    a: Load | Region
    a_offset: Expr
    b: Load
    b_offset: Expr
    c: Region
    descriptor: Expr
    accumulates: Expr
    tiles: tuple[Region, ...] = ()

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        read = (*self.tiles, self.c, *([self.a] if isinstance(self.a, Region) else []))
        yield from (Access(tile.buffer, "read", async_proxy=True) for tile in read)
        yield Access(self.c.buffer, "write", async_proxy=True)


@dataclass(frozen=True, eq=False)
class ByIssuer(SelfOrdered):
    """The work of the one warp that issues tcgen05.mma: an added warp, or else the program's first."""


def is_tcgen05(stmt: Stmt) -> TypeGuard[Gemm]:
    return isinstance(stmt, Gemm) and stmt.plan is not None and stmt.plan.emitter == "tcgen05"


def uses_tensor_memory(block: Block) -> bool:
    return any(access.buffer.scope == "tmem" for access in accesses(block))


def cta_group(block: Block) -> int:
    """The blocks that run a kernel's tcgen05 instructions together. It is the same for all of them."""
    by_hand = (stmt.blocks_in_group for stmt in walk(block) if isinstance(stmt, TmemGemm | Issued))
    planned = (stmt.plan.blocks for stmt in walk(block) if isinstance(stmt, Gemm) and stmt.plan)
    return max((*by_hand, *planned), default=1)


def is_left_running(stmt: Stmt) -> bool:
    """Whether only a wait of the program's own ends this statement's work."""
    return stmt.by_hand and not (isinstance(stmt, TmemGemm) and stmt.waits)
