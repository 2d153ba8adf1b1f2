"""The finished schedule of one kernel, as data: its work, its roles, and the stage and order of each loop's operations.

The backend, the cost model, `explain` and `tilec show --stage plan` all read this. The loops are read from the roles'
own statements, so they cannot disagree with the code.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tilec.analysis.dependence import Unit, unit_of
from tilec.errors import Loc
from tilec.hardware.registers import RegisterPlan
from tilec.ir.context import Threads
from tilec.ir.explicit import CpAsync, MmaAtom, TmaCopy, WaitGroups, WgmmaAtom
from tilec.ir.expr import Expr, Var
from tilec.ir.scheduled import Channel, TensorCopy, Wait
from tilec.ir.stmt import LOOPS, TILE_OPS, Block, Parallel, Queue, Stmt, walk_paths
from tilec.ir.tmem import Tcgen05Atom, TmemMove
from tilec.schedule.block_order import Order
from tilec.schedule.storage import Storage, channels_of

RoleName = Literal["consumer", "producer", "issuer"]
# A block takes one tile; or it is persistent, and takes every n-th or draws each from a counter.
Dealing = Literal["one each", "strided", "counter"]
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


@dataclass(frozen=True)
class Loop:
    """The operations and waits of one loop, without those of the loops inside it, in the order in which they issue."""

    loc: Loc
    steps: tuple[Operation | Drain, ...]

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
        found: dict[Stmt, list[tuple[Stmt, int]]] = {}
        for stmt, loop, lag in _in_loops(self.body):
            found.setdefault(loop, []).append((stmt, lag))
        loops = []
        for loop, entries in found.items():
            if lags := [lag for stmt, lag in entries if isinstance(stmt, _OPERATIONS)]:
                loops.append(Loop(loop.loc, tuple(_step(stmt, lag - min(lags)) for stmt, lag in entries)))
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

    def body_of(self, name: RoleName) -> Block:
        """Empty if the kernel has no such role."""
        return next((role.body for role in self.roles if role.name == name), ())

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


def _in_loops(body: Block) -> Iterator[tuple[Stmt, Stmt, int]]:
    """Each operation and wait, with the innermost loop around it and the iterations by which it lags in that."""
    for stmt, parents in walk_paths(body):
        if not isinstance(stmt, (*_OPERATIONS, Wait, WaitGroups)) or any(isinstance(p, Parallel) for p in parents):
            continue
        depths = [depth for depth, parent in enumerate(parents) if isinstance(parent, LOOPS)]
        if depths:
            yield stmt, parents[depths[-1]], sum(each.lag for each in (*parents[depths[-1] + 1 :], stmt))


def _step(stmt: Stmt, stage: int) -> Operation | Drain:
    if isinstance(stmt, Wait | WaitGroups):
        return Drain(stmt.on, stmt.pending)
    return Operation(stmt, unit_of(stmt), stage)
