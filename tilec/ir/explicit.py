"""The statements with which a program takes over its schedule: atoms, mbarriers, and copies that it waits for itself.

An operand in registers is a whole fragment or local array, and the number of the first register that is used.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tilec.dtypes import DType
from tilec.hardware.mma import Atom
from tilec.ir.buffer import Access, Buffer, Region
from tilec.ir.expr import TRUE, Expr, Load, Var
from tilec.ir.scheduled import Instruction
from tilec.ir.stmt import Atomic, Barrier, Block, Collective, Extern, Parallel, Queue, Stmt, copy, reads_of, walk
from tilec.layout.fragment import FragmentLayout

SMALLEST_BUDGET, LARGEST_BUDGET = 24, 256  # registers of a thread
Reader = Literal["wgmma", "tcgen05"]  # of a matrix descriptor


@dataclass(frozen=True, eq=False)
class MbarrierOp(Instruction):
    """`value` is the parity to wait for, or the bytes to expect. Each thread that runs it does it, unless `elected`."""

    kind: Literal["wait", "arrive", "expect", "arrive_expect", "arrive_after_copies"]
    barrier: Load
    value: Expr | None = None
    rank: Expr | None = None  # of the block that has the barrier, if that may be another
    elected: bool = False
    cluster_scope: bool = False  # it orders stores to other blocks' tiles too

    @property
    def acquires(self) -> bool:
        return self.kind == "wait"

    @property
    def releases(self) -> bool:
        return self.kind not in ("wait", "expect")


@dataclass(frozen=True, eq=False)
class NamedArrive(Instruction):
    """Counts these threads at a named barrier, without waiting."""

    number: Expr
    count: Expr

    @property
    def releases(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class ClusterBarrier(Instruction):
    kind: Literal["arrive", "arrive_relaxed", "wait", "sync"]
    joins_parts: bool = False  # it is split-K's, and the program has no schedule of its own

    @property
    def acquires(self) -> bool:
        return self.kind in ("wait", "sync")

    @property
    def releases(self) -> bool:
        return self.kind != "wait"


@dataclass(frozen=True, eq=False)
class GridBarrier(Instruction):
    """Synchronises all threads of the launch."""

    @property
    def acquires(self) -> bool:
        return True

    @property
    def releases(self) -> bool:
        return True


SIGNAL = 32  # what one block adds to a semaphore: at least 1 for each of its warps


@dataclass(frozen=True, eq=False)
class Semaphore(Instruction):
    """Waits until `counter` has had so many `signals`, or with none, signals it.

    It orders only the accesses to `tensor`. So unlike an acquire or a release, it lets all others move across.
    """

    counter: Load
    tensor: Buffer
    signals: Expr | None
    place_field = "counter"

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.counter.buffer, "atomic", self.counter.args, update="add")
        yield Access(self.tensor, "atomic", update="add")


@dataclass(frozen=True, eq=False)
class DependentLaunch(Instruction):
    """Lets the next kernel start, or waits until the previous one has ended."""

    kind: Literal["trigger", "wait"]

    @property
    def acquires(self) -> bool:
        return self.kind == "wait"

    @property
    def reaches_outside(self) -> bool:
        return self.acquires


@dataclass(frozen=True, eq=False)
class RegisterBudget(Instruction):
    count: int
    grows: bool


@dataclass(frozen=True, eq=False)
class TmaCopy(Instruction):
    """A load that adds its bytes to `barrier`, or else a store, which commits a group. One thread of each `scope`
    issues it, or one of all that run it. The lowest block of `multicast` loads for all in that mask.
    """

    tensor: Region
    tile: Region
    barrier: Load | None
    eviction: Literal["evict_normal", "evict_first", "evict_last"] = "evict_normal"
    multicast: Expr | None = None
    scope: int | None = None
    map_address: Expr | None = None  # of a tensor map in global memory, where the launch passes none
    for_pair: bool = False  # the bytes of both blocks of a pair arrive on the even one's barrier

    @property
    def by_hand(self) -> bool:
        return True

    @property
    def queue(self) -> Queue | None:
        return "tma_store" if self.barrier is None else None

    def as_loop(self, tensor: Region) -> Parallel:
        """The plain copy between the tile and this part of the tensor."""
        return copy(self.tile, tensor, self.loc) if self.barrier is None else copy(tensor, self.tile, self.loc)

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.tensor.buffer, "write" if self.barrier is None else "read", async_proxy=True)
        yield Access(self.tile.buffer, "read" if self.barrier is None else "write", async_proxy=True)


@dataclass(frozen=True, eq=False)
class CpAsync(Instruction):
    """One thread's cp.async, which writes zeros where `condition` fails."""

    dst: Load
    src: Load
    nbytes: int
    condition: Expr = TRUE

    @property
    def by_hand(self) -> bool:
        return True

    @property
    def queue(self) -> Queue | None:
        return "cp_async"

    def accesses(self) -> Iterator[Access]:
        for expr in (*self.dst.args, *self.src.args, self.condition):
            yield from reads_of(expr)
        yield Access(self.src.buffer, "read")
        yield Access(self.dst.buffer, "write")


@dataclass(frozen=True, eq=False)
class RemoteCopy(Instruction):
    """The threads store a part of one of their tiles into a tile of the block `rank`."""

    src: Region
    dst: Region
    rank: Expr

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.src.buffer, "read")
        yield Access(self.dst.buffer, "write")


@dataclass(frozen=True, eq=False)
class CommitGroup(Instruction):
    on: Literal["gemm", "cp_async"]


@dataclass(frozen=True, eq=False)
class WaitGroups(Instruction):
    """The program's own wait. The schedule adds the effects of the work that may end here."""

    on: Queue
    pending: int
    reads_only: bool = False
    completed: tuple[Access, ...] = ()

    def accesses(self) -> Iterator[Access]:
        yield from self.completed


@dataclass(frozen=True, eq=False)
class EpilogueStart(Instruction):
    """All work on the tiles that are used only before this is over."""


@dataclass(frozen=True, eq=False)
class WgmmaFence(Instruction):
    """Orders a thread's accesses to registers before the wgmmas that follow."""


@dataclass(frozen=True, eq=False)
class PinRegisters(Instruction):
    """Keeps nvcc from moving accesses to these registers across this point."""

    registers: Region


@dataclass(frozen=True, eq=False)
class RoleWarp(Instruction):
    """Binds the warp's number, counted from the first of the range of threads that runs this."""

    result: Var
    binding_fields = ("result",)


@dataclass(frozen=True, eq=False)
class MoveAtoms(Instruction):
    """Loads or stores what one warp holds of a matrix in `layout`, converting it.

    With `atom_shape`, the matrix is stored as [atom row, atom column, row, column].
    """

    matrix: Region
    registers: Region
    first: Expr
    layout: FragmentLayout
    warp: Expr
    is_store: bool = False
    atom_shape: tuple[int, int] | None = None

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.matrix.buffer, "write" if self.is_store else "read")
        yield Access(self.registers.buffer, "read" if self.is_store else "write")


@dataclass(frozen=True, eq=False)
class MmaAtom(Instruction):
    """One warp's mma.sync, for each 8 of `columns`."""

    atom: Atom
    columns: int
    a: Region
    a_first: Expr
    b: Region
    b_first: Expr
    c: Region
    c_first: Expr

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield from (Access(operand.buffer, "read") for operand in (self.a, self.b, self.c))
        yield Access(self.c.buffer, "write")


@dataclass(frozen=True, eq=False)
class LoadMatrices(Instruction):
    """One warp's ldmatrix of `count` matrices into a local array from `dst`. Each lane names one of their rows."""

    dst: Load
    row: Load
    count: int
    transposed: bool

    def accesses(self) -> Iterator[Access]:
        for index in (*self.dst.args, *self.row.args):
            yield from reads_of(index)
        yield Access(self.row.buffer, "read")
        yield Access(self.dst.buffer, "write")


@dataclass(frozen=True, eq=False)
class SetDescriptor(Instruction):
    """Points a matrix descriptor at the corner of `tile`. The offsets are in bytes, and `panel` is the swizzle's span.

    Unless `is_raw`, the fields were derived from the tile's layout.
    """

    place: Load
    tile: Region
    panel: int
    leading: int
    stride: int
    is_raw: bool = False
    reader: Reader = "wgmma"
    place_field = "place"

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.place.buffer, "write", ())


@dataclass(frozen=True, eq=False)
class MoveDescriptor(Instruction):
    descriptor: Load
    nbytes: Expr

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.descriptor.buffer, "write", ())


@dataclass(frozen=True, slots=True)
class WgmmaForm:
    """All that the instruction's text depends on. `a_mn_major` is None for an A in registers."""

    atom: Atom
    columns: int
    a: DType
    b: DType
    accumulator: DType
    a_mn_major: bool | None
    b_mn_major: bool
    scale_a: int = 1
    scale_b: int = 1


@dataclass(frozen=True, eq=False)
class WgmmaAtom(Instruction):
    """One warpgroup's wgmma. An operand in shared memory is a descriptor, and the bytes by which it is moved.

    The schedule traces the descriptors back to their `tiles`.
    """

    form: WgmmaForm
    a: Load | Region
    a_offset: Expr
    b: Load
    b_offset: Expr
    c: Region
    c_first: Expr
    accumulates: Expr
    tiles: tuple[Region, ...] = ()

    @property
    def by_hand(self) -> bool:
        return True

    @property
    def queue(self) -> Queue | None:
        return "gemm"

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield from (Access(tile.buffer, "read", async_proxy=True) for tile in self.tiles)
        if isinstance(self.a, Region):
            yield Access(self.a.buffer, "read")
        yield Access(self.c.buffer, "read")
        yield Access(self.c.buffer, "write")


# These name registers by number, so the layout of a fragment that they use shows in the results.
ATOMS = (MoveAtoms, MmaAtom, WgmmaAtom)


def atom_fragments(block: Block) -> set[Buffer]:
    atoms = (stmt for stmt in walk(block) if isinstance(stmt, ATOMS))
    return {access.buffer for atom in atoms for access in atom.accesses() if _is_operand(access)}


def _is_operand(access: Access) -> bool:
    return access.buffer.scope == "fragment" and access.indices is None


def joins_parts(stmt: Stmt) -> bool:
    """Whether it is the barrier that the compiler puts after a split loop."""
    return isinstance(stmt, ClusterBarrier) and stmt.joins_parts


def awaits_last_kernel(stmt: Stmt) -> bool:
    return isinstance(stmt, DependentLaunch) and stmt.kind == "wait"


def is_signal(stmt: Stmt) -> bool:
    """Whether it is a release through one of the hardware's barriers, and not through memory."""
    return stmt.releases and not isinstance(stmt, Atomic | Extern)


def is_meeting(stmt: Stmt) -> bool:
    """Whether threads wait here for each other, so that one of them can then signal for all."""
    return isinstance(stmt, Barrier) or (isinstance(stmt, Collective) and stmt.name.startswith(("sync_warp", "block_")))


def orders_roles(block: Block) -> bool:
    """Whether the program has means of its own to order one range of threads with another."""
    return any(
        isinstance(stmt, MbarrierOp | NamedArrive)
        or (isinstance(stmt, Barrier) and (stmt.count is not None or stmt.whole_block))
        for stmt in walk(block)
    )
