"""What the parts of the lowering share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from tilec.analysis.effects import Effects
from tilec.errors import Loc
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.expr import ZERO, Expr, Load, Var, as_expr
from tilec.ir.launch import TensorMapSpec
from tilec.ir.scheduled import Instruction
from tilec.ir.stmt import Block, For, Forever, Gemm, Stmt, walk


class Preheader:
    """The loads that have left a loop, and run just before it."""

    def __init__(self, loop: For | Forever, context: Context) -> None:
        self.loop, self._context = loop, context
        self.statements: list[Stmt] = []
        self.arrays: dict[Load, Buffer] = {}
        self.held = 0  # registers, for all that has left this loop or one around it

    @functools.cached_property
    def bound(self) -> set[Var]:
        return {var for stmt in walk([self.loop]) for var in stmt.binds}

    @functools.cached_property
    def effects(self) -> Effects:
        return Effects([self.loop], self._context)


@dataclass(frozen=True)
class Site:
    """Where a statement stands: which threads run it, and inside which statements."""

    context: Context
    threads: Threads
    warp: Expr  # counted from the first of `threads`, if they are whole warps
    lane: Var
    parents: tuple[Stmt, ...] = ()
    tensor_maps: dict[TensorMapSpec, Var] = field(default_factory=dict)
    free_registers: Callable[[Stmt], int] = lambda _: 0  # of each thread, while a scheduled statement runs
    preheaders: tuple[Preheader, ...] = ()  # of the loops that a load may leave, outermost first
    before_waits: list[Stmt] | None = None  # takes the loads that may run before the waits which precede the statement
    team: Var | None = None  # if the block has two
    part: Var | None = None  # of the accumulators' rows, if each has an issuer of its own

    @property
    def thread(self) -> Expr:
        """Counted from the first of `threads`."""
        return (
            self.warp * WARP + self.lane
            if self.threads.are_whole()
            else self.context.kernel.thread - self.threads.first
        )

    def inside(self, stmt: Stmt) -> Site:
        return replace(self, parents=(*self.parents, stmt))


class Emitter(Protocol):
    """Lowers a GEMM whose plan names it. Its operands have the layouts that `hardware.mma` prescribes."""

    def __call__(self, gemm: Gemm, site: Site) -> Block: ...


@functools.singledispatch
def lower_instruction(stmt: Instruction, site: Site, lower_block: Callable[[Block, Site], Block]) -> Block:
    """Each kind of `Instruction` registers its own lowering."""
    raise AssertionError(f"nothing lowers {type(stmt).__name__}")


def unrolled(
    name: str,
    extent: int,
    body: Callable[[Expr], Iterable[Stmt]],
    loc: Loc,
    kind: Literal["serial", "unrolled"] = "unrolled",
) -> Block:
    """A loop, or its body alone if it has one iteration."""
    if extent == 1:
        return tuple(body(ZERO))
    var = Var.counter(name, extent)
    return (For(var, as_expr(extent), tuple(body(var)), kind, loc=loc),)
