"""Whole programs and their kernels."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tilec.errors import Loc
from tilec.ir.buffer import Buffer
from tilec.ir.explicit import DependentLaunch
from tilec.ir.expr import Expr, Var
from tilec.ir.stmt import Block, Stmt, walk, written
from tilec.layout.fragment import FragmentLayout
from tilec.layout.shared import SharedLayout
from tilec.layout.tmem import TmemLayout


@dataclass(frozen=True, slots=True)
class BlockOrder:
    """Blocks walk panels that are `panel` values of y high ("row") or of x wide ("column")."""

    panel: int
    order: Literal["row", "column"]
    loc: Loc


@dataclass(frozen=True, slots=True)
class Mbarriers:
    """The arrivals that end a phase, for each of an array of mbarriers."""

    counts: tuple[int, ...]
    loc: Loc
    for_cluster: bool = False


@dataclass(frozen=True, slots=True)
class RoleRegisters:
    """The budgets for a producer that the compiler adds, and for the other threads. With neither, none change hands."""

    producer: int | None
    consumer: int | None
    loc: Loc


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. Threads are numbered flat by `thread`; a block of several dimensions derives its own from that.

    A buffer exists for the whole kernel, from wherever it was allocated. Its contents start undefined.
    """

    name: str
    grid: tuple[Expr, Expr, Expr]
    block: tuple[Var, Var, Var]
    threads: int
    thread: Var
    body: Block
    loc: Loc
    # What the user annotated, and the line of each annotation.
    layouts: Mapping[Buffer, tuple[SharedLayout | FragmentLayout | TmemLayout, Loc]] = field(default_factory=dict)
    safe_values: Mapping[Buffer, Expr] = field(default_factory=dict)
    block_order: BlockOrder | None = None
    min_blocks_per_sm: int | None = None
    may_alias: frozenset[Buffer] = frozenset()
    weights: frozenset[Buffer] = frozenset()  # which the preceding kernel is not expected to write
    cluster: tuple[int, int, int] = (1, 1, 1)
    parts: int = 1  # with split-K, so many neighbours along x share a tile, as a cluster of the compiler's
    mbarriers: Mapping[Buffer, Mbarriers] = field(default_factory=dict)
    role_registers: RoleRegisters | None = None
    prelude: tuple[str, ...] = ()
    sized_tiles: Mapping[Buffer, tuple[Expr, ...]] = field(default_factory=dict)  # their run-time shapes
    assumptions: tuple[Expr, ...] = ()  # each holds wherever its variables have values, and reads no memory

    @functools.cached_property
    def stored(self) -> frozenset[Buffer]:
        """The tensors that it writes."""
        return frozenset(buffer for buffer in written(self.body) if buffer.scope == "global")

    @functools.cached_property
    def orders_outside(self) -> bool:
        """Whether it has the means to share its tensors with other kernels while it runs."""
        return any(stmt.reaches_outside for stmt in walk(self.body))

    @functools.cached_property
    def outside_acquire(self) -> Stmt | None:
        """A statement after which any tensor may hold what a block that is still running has stored."""
        acquires = (stmt for stmt in walk(self.body) if stmt.acquires and stmt.reaches_outside)
        return next((stmt for stmt in acquires if not isinstance(stmt, DependentLaunch)), None)


@dataclass(frozen=True, eq=False)
class Program:
    """A traced function. A parameter is a global buffer, or a scalar; a raw pointer is an int64 scalar in `pointers`.

    `sizes` are the other free variables: a launch solves them from its tensors' shapes and strides.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    kernels: tuple[Kernel, ...]
    loc: Loc
    sizes: tuple[Var, ...] = ()
    pointers: frozenset[Var] = frozenset()
    scratch: tuple[Buffer, ...] = ()  # global buffers that each call allocates
    outputs: tuple[int, ...] = ()  # the parameters that an eager function returns, in order
    requirements: tuple[tuple[Expr, str, Loc], ...] = ()  # conditions on sizes and scalars that a launch checks
    pass_configs: Mapping[str, object] = field(default_factory=dict)
    compile_flags: tuple[str, ...] = ()
