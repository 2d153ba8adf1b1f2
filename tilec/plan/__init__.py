"""The finished schedule of one kernel, as data: its work, its roles, and the stage and order of each loop's operations.

The backend, the cost model, `explain` and `tilec show --stage plan` all read this. The loops are read from the roles'
own statements, so they cannot disagree with the code.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tilec.analysis.dependence import Unit, unit_of
from tilec.errors import Loc, Remark
from tilec.hardware.registers import RegisterPlan
from tilec.ir.context import Threads
from tilec.ir.explicit import CpAsync, MmaAtom, TmaCopy, WaitGroups, WgmmaAtom
from tilec.ir.expr import Expr, Var
from tilec.ir.scheduled import Channel, TensorCopy, Wait, channels_of
from tilec.ir.stmt import LOOPS, TILE_OPS, Block, For, Forever, Parallel, Queue, Stmt, walk, walk_paths
from tilec.ir.tmem import Tcgen05Atom, TmemMove, is_tcgen05
from tilec.plan.order import Order
from tilec.plan.storage import Storage

RoleName = Literal["consumer", "producer", "issuer"]
# A block takes one tile; or it is persistent, and takes every n-th, draws each from a counter, or cancels the block
# that would have had it.
Dealing = Literal["one each", "strided", "counter", "launch control"]
_OPERATIONS = (*TILE_OPS, TensorCopy, TmaCopy, CpAsync, MmaAtom, WgmmaAtom, Tcgen05Atom, TmemMove)


@dataclass(frozen=True)
class Work:
    """How the tiles of the program's grid are dealt to the blocks of the launch."""

    grid: tuple[Expr, Expr, Expr]  # of the launch
    cluster: tuple[int, int, int]
    indices: tuple[Var, ...]  # the hardware's block indices
    blocks: Var  # their number along x
    order: Order
    dealing: Dealing
    cluster_sides: tuple[int, ...]  # of the box of the program's grid that the compiler has made a cluster
    team: Var | None = None  # where two warpgroups take alternate tiles, the one that a thread belongs to

    @property
    def is_persistent(self) -> bool:
        return self.dealing != "one each"


@dataclass(frozen=True)
class Operation:
    """One tile operation of a loop. Stage s works on the iteration that stage 0 had s iterations ago."""

    stmt: Stmt
    unit: Unit
    stage: int


@dataclass(frozen=True)
class Drain:
    """A wait that leaves at most `pending` groups of a queue in flight."""

    queue: Queue
    pending: int
    loc: Loc  # of the statement that needs it


@dataclass(frozen=True)
class Loop:
    """The operations and waits of one loop, without those of the loops inside it, in the order in which they issue."""

    stmt: For | Forever
    parents: tuple[Stmt, ...]
    steps: tuple[Operation | Drain, ...]

    @property
    def loc(self) -> Loc:
        return self.stmt.loc

    @property
    def operations(self) -> list[Operation]:
        return [step for step in self.steps if isinstance(step, Operation)]

    @property
    def stages(self) -> int:
        return 1 + max(operation.stage for operation in self.operations)

    def pending(self, queue: Queue) -> list[int]:
        """What each of the loop's waits for this queue leaves in flight."""
        return [step.pending for step in self.steps if isinstance(step, Drain) and step.queue == queue]


@dataclass(frozen=True)
class Role:
    """Warps that run code of their own. The consumers are the program's threads, and the compiler adds the others."""

    name: RoleName
    threads: Threads
    registers: int | None  # of each thread, where the roles do not share them evenly
    body: Block

    @property
    def channels(self) -> list[Channel]:
        return channels_of(self.body)

    @property
    def loops(self) -> list[Loop]:
        """Those that hold tile operations themselves, in program order."""
        loops = []
        for stmt, parents in walk_paths(self.body):
            if isinstance(stmt, LOOPS) and not any(isinstance(parent, Parallel) for parent in parents):
                entries = list(_with_lags(stmt.body, 0))
                if lags := [lag for inner, lag in entries if isinstance(inner, _OPERATIONS)]:
                    loops.append(Loop(stmt, parents, tuple(_step(inner, lag - min(lags)) for inner, lag in entries)))
        return loops


@dataclass(frozen=True)
class Plan:
    work: Work
    threads: int  # of a launched block, with the added warps
    roles: tuple[Role, ...]  # the consumers first
    storage: Storage
    registers: RegisterPlan
    dependent_launch: bool
    cooperative: bool
    decisions: frozenset[str]  # the options of those that were taken
    pipelining: tuple[Remark, ...] = ()  # why each loop of GEMMs has the stages that it has

    def body_of(self, name: RoleName) -> Block:
        """Empty if the kernel has no such role."""
        return next((role.body for role in self.roles if role.name == name), ())

    @property
    def is_paired(self) -> bool:
        """Whether the even block's issuer runs the MMAs of two blocks."""
        return any(channel.is_paired for channel in channels_of(self.issuer))

    @property
    def has_epilogue_role(self) -> bool:
        """Whether the program's threads stay out of the loops of GEMMs, and so only run what follows those."""
        issuing = {s.var for s in walk(self.issuer) if isinstance(s, For) and any(map(is_tcgen05, s.body))}
        return bool(issuing) and issuing.isdisjoint(s.var for s in walk(self.consumer) if isinstance(s, For))

    @property
    def consumer(self) -> Block:
        return self.body_of("consumer")

    @property
    def producer(self) -> Block:
        return self.body_of("producer")

    @property
    def issuer(self) -> Block:
        """Of tcgen05.mma, if that has a warp of its own."""
        return self.body_of("issuer")


def _with_lags(block: Block, lag: int) -> Iterator[tuple[Stmt, int]]:
    """The operations and waits outside the block's loops, each with the iterations by which it lags."""
    for stmt in block:
        if isinstance(stmt, (*_OPERATIONS, Wait, WaitGroups)):
            yield stmt, lag + stmt.lag
        elif not isinstance(stmt, LOOPS):
            for inner in stmt.blocks:
                yield from _with_lags(inner, lag + stmt.lag)


def _step(stmt: Stmt, stage: int) -> Operation | Drain:
    if isinstance(stmt, Wait | WaitGroups):
        return Drain(stmt.on, stmt.pending, stmt.loc)
    return Operation(stmt, unit_of(stmt), stage)
