"""What the passes share while one kernel is compiled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilec.errors import Loc, Remarks
from tilec.hardware.targets import VECTOR_BYTES, WARP, Target
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Load, Var, as_expr, as_int, cast
from tilec.ir.journal import WHOLE, Journal
from tilec.ir.program import Kernel
from tilec.ir.stmt import Block, OnThreads, Stmt, walk_paths
from tilec.layout.fragment import FragmentLayout
from tilec.layout.shared import SharedLayout
from tilec.layout.tmem import TmemLayout
from tilec.options import DECISIONS, Options

TEAMS = 2  # warpgroups that take alternate tiles


class Threads(NamedTuple):
    first: int
    size: int

    @property
    def end(self) -> int:
        return self.first + self.size

    def contains(self, other: Threads) -> bool:
        return self.first <= other.first and other.end <= self.end

    def overlaps(self, other: Threads) -> bool:
        return self.first < other.end and other.first < self.end

    def are_whole(self, unit: int = WARP) -> bool:
        """Whether these threads are whole warps, or whole groups of `unit`."""
        return self.first % unit == 0 and self.size % unit == 0

    def __str__(self) -> str:
        return f"threads {self.first} to {self.end - 1}"


@dataclass
class Context:
    """A compilation's inputs, the layouts of its buffers, and its remarks. Passes pass on their decisions in the IR."""

    kernel: Kernel
    target: Target
    options: Options
    remarks: Remarks
    alignments: Mapping[Buffer, int]  # in bytes, of the parameters that fall short of 16
    refined: Mapping[Var, Expr]  # each size of which the facts say more, as a variable that knows it
    fragments: dict[Buffer, FragmentLayout] = field(default_factory=dict)
    tiles: dict[Buffer, SharedLayout] = field(default_factory=dict)
    tmem: dict[Buffer, TmemLayout] = field(default_factory=dict)
    columns: dict[Buffer, range] = field(default_factory=dict)  # of tensor memory, once shared out or planned
    panels: dict[Buffer, set[int]] = field(default_factory=dict)  # the swizzles that a tile's GEMMs can address
    scratch: list[Buffer] = field(default_factory=list)  # global buffers that the launch must allocate
    mapped: set[Buffer] = field(default_factory=set)  # made from pointers, and loaded before any store through one
    own_rings: list[Buffer] = field(default_factory=list)  # tiles that the program orders itself, given their stages
    counters: list[Load] = field(default_factory=list)  # scalars of the schedule's, which are 0 at launch
    teams: int = 1  # how often the block has the program's threads, each time for a tile of their own
    journal: Journal | None = None
    _registers: dict[Buffer, Buffer] = field(default_factory=dict)

    def run(self, passes: Iterable[Callable[[Block, Context], Block]], body: Block, role: str = WHOLE) -> Block:
        for step in passes:
            body = step(body, self)
            self.note_pass(step.__name__, {role: body})
        return body

    def note_pass(self, name: str, roles: Mapping[str, Block]) -> None:
        if self.journal:
            self.journal.after(name, roles, {**self.tiles, **self.fragments, **self.tmem})

    def note_layout(self, buffer: Buffer, loc: Loc, reason: str) -> None:
        """Says which line decided a layout. Without this, `explain` names the pass that did."""
        if self.journal:
            self.journal.origins.setdefault(buffer, (loc, reason))

    def decide(
        self, option: str, loc: Loc, benefit: str, obstacle: str | None = None, doubt: str | None = None
    ) -> bool:
        """Settles a transformation, with a remark. An obstacle makes it illegal; a doubt says it would not pay."""
        forced = getattr(self.options, option)
        reason = "it is switched off" if forced is False else obstacle or (None if forced else doubt)
        if self.journal and doubt and not obstacle and forced is None:
            self.journal.doubted.add(option)
        if reason:
            self.remarks.declined(option, loc, reason)
        else:
            self.remarks.applied(option, loc, benefit)
        return not reason

    @property
    def decisions(self) -> frozenset[str]:
        """The options of the decisions that were taken."""
        return frozenset(x.topic for x in self.remarks if x.verdict == "applied" and x.topic in DECISIONS)

    @property
    def is_last_wave(self) -> bool:
        """Whether this is the second of a kernel's two launches."""
        return self.kernel.parts > 1 and "split_last_wave" in self.decisions

    def silent(self) -> Context:
        """For trying something out: its remarks are dropped."""
        return replace(self, remarks=Remarks())

    @property
    def block(self) -> Threads:
        return Threads(0, self.kernel.threads)

    @property
    def consumers(self) -> Threads:
        """The program's threads, in all teams."""
        return Threads(0, self.kernel.threads * self.teams)

    @property
    def tmem_parts(self) -> int:
        """The equal shares of tensor memory, in each of which every tile has the same columns."""
        return max((layout.parts for layout in self.tmem.values()), default=1)

    @property
    def issuers(self) -> int:
        """The warps that issue tcgen05.mma, each for its own part of the rows."""
        return self.tmem_parts if "split_rows" in self.decisions else 1

    def threads_of(self, parents: Iterable[Stmt]) -> Threads:
        ranges = [Threads(parent.first, parent.count) for parent in parents if isinstance(parent, OnThreads)]
        return ranges[-1] if ranges else self.block

    def walk(self, block: Iterable[Stmt]) -> Iterator[tuple[Stmt, tuple[Stmt, ...], Threads]]:
        return ((stmt, parents, self.threads_of(parents)) for stmt, parents in walk_paths(block))

    def fragment_layout(self, fragment: Buffer, threads: int) -> FragmentLayout | None:
        """A fragment that every thread holds whole serves any range of threads."""
        layout = self.fragments.get(fragment)
        if layout is not None and layout.threads != threads:
            assert layout.replicas == layout.threads
            return FragmentLayout.of(layout.shape, [(threads, 0, 0)], layout.register_digits, layout.origin)
        return layout

    def registers_of(self, fragment: Buffer) -> Buffer:
        """The view of a fragment that one thread has: its registers, in order."""
        if fragment not in self._registers:
            count = as_expr(self.fragments[fragment].registers)
            self._registers[fragment] = Buffer(fragment.name, (count,), fragment.dtype, "local", base=fragment)
        return self._registers[fragment]

    def memory(self, buffer: Buffer) -> Buffer | None:
        """Equal for buffers that may overlap: None stands for all that raw pointers and aliases can reach."""
        root = buffer.root
        is_raw = root.address is not None and root not in self.mapped
        return None if is_raw or root in self.kernel.may_alias else root

    def is_constant(self, buffer: Buffer) -> bool:
        """Whether it is a tensor that nothing writes while the kernel runs, as far as the kernel may notice."""
        if buffer.scope != "global" or self.kernel.orders_outside:
            return False
        return self.memory(buffer) not in map(self.memory, self.kernel.stored)

    def multiple(self, expr: Expr) -> int:
        return expr.substitute(self.refined).multiple

    def least(self, expr: Expr) -> float:
        return expr.substitute(self.refined).lo

    def base_alignment(self, tensor: Buffer) -> int:
        if tensor.root.address is not None:
            return math.gcd(max(tensor.root.address.multiple, tensor.dtype.bytes), VECTOR_BYTES)
        return self.alignments.get(tensor.root, VECTOR_BYTES)

    def row_run(self, buffer: Buffer) -> int:
        """The widest vector that every row of a buffer allows, in elements. Hardware swizzles keep 16 bytes whole."""
        run = VECTOR_BYTES // buffer.dtype.bytes
        if buffer.scope == "shared":
            layout = self.tiles.get(buffer.root)
            if layout is not None and not layout.is_row_major:
                run = max(1, min(run, layout.run * layout.itemsize // buffer.dtype.bytes))
            return math.gcd(run, buffer.extents[-1]) if len(buffer.shape) > 1 else run
        if as_int(buffer.steps[-1]) != 1:
            return 1
        pitches = (step for step, extent in zip(buffer.steps[:-1], buffer.shape, strict=False) if as_int(extent) != 1)
        return math.gcd(run, max(1, self.base_alignment(buffer) // buffer.dtype.bytes), *map(self.multiple, pitches))

    def run_length(self, element: Load, var: Var, extent: int) -> int:
        """How many values of `var`, which counts to `extent`, can be one aligned access, in or out as a whole."""
        if not element.args or any(var in expr.variables for expr in element.buffer.geometry):
            return 1
        run, length = math.gcd(self.row_run(element.buffer), extent), element.buffer.shape[-1]
        while run > 1:
            vector, lane = Var.counter("vector", extent // run), Var.counter("lane", run)
            *outer, last = (index.substitute({var: cast(vector * run + lane, var.dtype)}) for index in element.args)
            start = last - lane
            is_vector = all(lane not in x.variables for x in (*outer, start)) and self.multiple(start) % run == 0
            is_whole = element.buffer.scope != "global" or self.multiple(length) % run == 0 or (length - last).lo > 0
            if is_vector and is_whole:
                break
            run //= 2
        return run
