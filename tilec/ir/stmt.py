"""The statements that a program is written in. Each has a source line, and declares its effects.

A statement outside a `Parallel` runs in every thread. All indices are int32 or int64. An access to a global buffer
outside its shape is legal: a load gives the buffer's safe value, and a store or an atomic is dropped.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from tilec.errors import Loc
from tilec.ir.buffer import Access, Buffer, Region
from tilec.ir.expr import FALSE, TRUE, Const, Expr, Load, Op, Var, as_expr, as_int, cast
from tilec.layout.fragment import FragmentLayout

# Asynchronous work that completes in order, and is waited for by counting the groups left in flight.
Queue = Literal["gemm", "cp_async", "tma_store"]


@dataclass(frozen=True, eq=False)
class Stmt:
    """Equal only to itself. Fields that hold expressions, regions or blocks are found by their values and names."""

    loc: Loc = field(kw_only=True)
    # In a software-pipelined loop, how many iterations it runs behind the rest of its block; or, if negative, ahead.
    lag: int = field(kw_only=True, default=0)
    block_fields: ClassVar[tuple[str, ...]] = ()
    # Fields whose `Var`s the statement binds, and a field whose `Load` names a place to write, not a value to read.
    binding_fields: ClassVar[tuple[str, ...]] = ()
    place_field: ClassVar[str] = ""

    @property
    def blocks(self) -> list[Block]:
        return [getattr(self, name) for name in self.block_fields]

    @property
    def binds(self) -> list[Var]:
        return [x for name in self.binding_fields for x in _leaves(getattr(self, name)) if isinstance(x, Var)]

    @property
    def queue(self) -> Queue | None:
        """Where the statement is still in flight when it returns."""
        return None

    @property
    def by_hand(self) -> bool:
        """Whether it is asynchronous work for which the program waits itself."""
        return False

    @property
    def acquires(self) -> bool:
        """Whether what follows may see new stores by threads other than those that run it. See `analysis.effects`."""
        return False

    @property
    def releases(self) -> bool:
        """Whether such threads may take it to mean that all accesses before it are done."""
        return False

    @property
    def reaches_outside(self) -> bool:
        """Whether the threads that it acquires from or releases to may be those of any block or kernel."""
        return False

    @classmethod
    @functools.cache
    def _operand_fields(cls) -> tuple[str, ...]:
        skipped = {"loc", "lag", *cls.block_fields, *cls.binding_fields}
        return tuple(f.name for f in dataclasses.fields(cls) if f.name not in skipped)

    def expressions(self) -> Iterator[Expr]:
        """What this statement evaluates, without the statements inside it."""
        return iter(self._expressions)

    @functools.cached_property
    def _expressions(self) -> tuple[Expr, ...]:
        found: list[Expr] = []
        for name in self._operand_fields():
            for leaf in _leaves(getattr(self, name)):
                if isinstance(leaf, Region):
                    found += leaf.start
                elif isinstance(leaf, Expr):
                    found += leaf.args if name == self.place_field else (leaf,)
        return tuple(found)

    def accesses(self) -> Iterator[Access]:
        """The effects of this statement, without the statements inside it."""
        for expr in self.expressions():
            yield from reads_of(expr)

    @functools.cached_property
    def _accesses(self) -> tuple[Access, ...]:
        return tuple(self.accesses())

    def elements(self) -> Iterator[Load]:
        """Every element that this statement names, whether to read it, to write it or for its address."""
        if self.place_field:
            yield getattr(self, self.place_field)
        for expr in self.expressions():
            yield from (node for node in (expr.walk() if expr.reads_memory else ()) if isinstance(node, Load))

    def map_blocks(self, change: Callable[[Block], Iterable[Stmt]]) -> Self:
        if not self.block_fields:
            return self
        blocks: dict[str, Any] = {name: tuple(change(getattr(self, name))) for name in self.block_fields}
        return dataclasses.replace(self, **blocks)

    def map_operands(
        self, on_expr: Callable[[Expr], Expr], on_region: Callable[[Region], Region] | None = None
    ) -> Self:
        """Changes this statement's own expressions, the `Load`s that name its places included, and its regions."""

        def visit(value: Any) -> Any:
            if isinstance(value, Region):
                region = Region(value.buffer, tuple(map(on_expr, value.start)), value.extents)
                return on_region(region) if on_region else region
            if isinstance(value, tuple):
                return tuple(map(visit, value))
            return on_expr(value) if isinstance(value, Expr) else value

        return dataclasses.replace(self, **{name: visit(getattr(self, name)) for name in self._operand_fields()})


Block = tuple[Stmt, ...]


def _leaves(value: object) -> Iterable[object]:
    return value if isinstance(value, tuple) else (value,)


def reads_of(expr: Expr) -> Iterator[Access]:
    stack = [expr]
    while stack:
        if not (node := stack.pop()).reads_memory:
            continue
        if isinstance(node, Op) and node.name == "address" and isinstance(element := node.args[0], Load):
            yield Access(element.buffer, "write" if "w" in node.mode else "read")
            node = element
        elif isinstance(node, Load):
            yield Access(node.buffer, "read", node.args)
        stack += node.args[::-1]


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    """Binds `var` for the rest of the block."""

    var: Var
    value: Expr
    binding_fields = ("var",)


@dataclass(frozen=True, eq=False)
class Draw(Let):
    """Binds a random number. Each thread has its own, so threads that repeat an iteration would not agree."""


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """`value` has the buffer's type."""

    place: Load
    value: Expr
    place_field = "place"

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.place.buffer, "write", self.place.args)


@dataclass(frozen=True, eq=False)
class Atomic(Stmt):
    """On global or shared memory. `result` receives the old value; "load" ignores `value`.

    A "store" with a `mask` sets only those bits of a byte, whose other bits may be another thread's to store.
    An atomic on a flag, which the program loads, stores or polls atomically, keeps its place even if it is relaxed.
    """

    kind: Literal["add", "max", "min", "or", "load", "store"]
    place: Load
    value: Expr
    order: Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"] = "relaxed"
    result: Var | None = None
    mask: Expr | None = None
    is_flag: bool = False
    binding_fields = ("result",)
    place_field = "place"

    @property
    def acquires(self) -> bool:
        is_polled = self.is_flag and self.result is not None
        return is_polled or (self.kind != "store" and self.order in ("acquire", "acq_rel", "seq_cst"))

    @property
    def releases(self) -> bool:
        return self.kind != "load" and (self.is_flag or self.order in ("release", "acq_rel", "seq_cst"))

    @property
    def reaches_outside(self) -> bool:
        return self.place.buffer.scope == "global" and (self.acquires or self.releases)

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.place.buffer, "atomic" if self.mask is None else "write", self.place.args, update=self.kind)


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()
    block_fields = ("then", "otherwise")


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """`var` counts from 0 to below `extent`, which reads no memory and may be negative.

    `stages` above 0 asks for the loop's copies to start early. A "vectorized" loop's iterations are independent.
    """

    var: Var
    extent: Expr
    body: Block
    kind: Literal["serial", "unrolled", "vectorized"] = "serial"
    stages: int = 0
    unroll_factor: int | None = None
    is_scheduled: bool = False  # the software pipeliner has put each statement of the body in its place
    block_fields = ("body",)
    binding_fields = ("var",)


@dataclass(frozen=True, eq=False)
class Forever(Stmt):
    """Repeats until a `Jump`: a while loop, whose test is the first thing in its body."""

    body: Block
    block_fields = ("body",)


@dataclass(frozen=True, eq=False)
class Jump(Stmt):
    """ "break" and "continue" refer to the innermost `For` or `Forever`, with no `Parallel` between."""

    kind: Literal["break", "continue", "return"]


@dataclass(frozen=True, eq=False)
class Parallel(Stmt):
    """Independent iterations, shared among the threads. Copies and fills are such loops too.

    The body holds thread-level statements only. `extents` read no memory. `layout` says which thread runs which
    iteration; inference supplies it, if the user has not.
    """

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    layout: FragmentLayout | None = None
    allow_tma: bool = True
    eviction: Literal["evict_normal", "evict_first", "evict_last"] = "evict_normal"
    max_vector: int | None = None  # elements
    asynchronous: bool = False  # a copy by cp.async
    by_hand: bool = False
    block_fields = ("body",)
    binding_fields = ("vars",)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents, once they are all static."""
        shape = tuple(n for extent in self.extents if (n := as_int(extent)) is not None)
        assert len(shape) == len(self.extents)
        return shape

    @property
    def queue(self) -> Queue | None:
        return "cp_async" if self.asynchronous else None


class WarpPolicy(enum.IntEnum):
    """A hint for how warps divide an accumulator: `Square`, `FullRow` (each has whole rows) or `FullCol`."""

    Square = 0
    FullRow = 1
    FullCol = 2


@dataclass(frozen=True, slots=True)
class GemmPlan:
    """The emitter of a GEMM, and the warps that issue it, along M and N."""

    emitter: Literal["mma", "wgmma", "tcgen05"]
    warps_m: int = 1
    warps_n: int = 1
    paired: tuple[bool, bool] = (False, False)  # along M and N; see `Atom.accumulator`
    blocks: int = 1  # that run each tcgen05.mma together; on a pair, `b` is a block's half
    is_stacked: bool = False  # see `TmemLayout`
    parts: int = 1  # of the rows, each with a warpgroup and a share of tensor memory to itself


@dataclass(frozen=True, eq=False)
class Gemm(Stmt):
    """c = (0 if clear else c) + op(a) @ op(b), over the last two dimensions of each region; the others have extent 1.

    `a` is [M, K], or [K, M] if transposed; `b` is [K, N], or [N, K] if transposed. Operands are shared tiles or
    fragments. float32 operands lose their low 13 bits.

    With `metadata`, A is sparse and `a` holds the kept half of its columns. The metadata is a fragment of uint16 with M
    rows, in which each 4 bits give the positions of the kept elements of one of `hardware.mma.SPARSE_GROUPS`.
    """

    a: Region
    b: Region
    c: Region
    transpose_a: bool = False
    transpose_b: bool = False
    clear: Expr = FALSE
    policy: WarpPolicy = WarpPolicy.Square
    plan: GemmPlan | None = None
    by_hand: bool = False
    transpose_c: bool = False  # `c` is [N, M]; only the compiler sets this
    metadata: Region | None = None
    is_compensated: bool = False  # other GEMMs add what this one's float32 operands lose

    @property
    def sparsity(self) -> int:
        """K, over the columns that `a` holds."""
        return 1 if self.metadata is None else 2

    @property
    def register_operands(self) -> list[Buffer]:
        """The fragments that a wgmma reads until it is over."""
        return [x.buffer.root for x in (self.a, self.metadata) if x is not None and x.buffer.scope == "fragment"]

    @property
    def mnk(self) -> tuple[int, int, int]:
        m, n = self.c.extents[:-3:-1] if self.transpose_c else self.c.extents[-2:]
        return m, n, self.a.extents[-2 if self.transpose_a else -1] * self.sparsity

    @property
    def depth(self) -> int:
        """The products in each sum."""
        return self.mnk[2]

    @property
    def is_asynchronous(self) -> bool:
        """Whether the tensor cores read its tiles by themselves, after it has returned."""
        return self.plan is not None and self.plan.emitter != "mma"

    @property
    def queue(self) -> Queue | None:
        return "gemm" if self.plan and self.plan.emitter == "wgmma" else None

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        for operand in (self.a, self.b):
            yield Access(operand.buffer, "read", async_proxy=self.is_asynchronous)
        if self.metadata is not None:
            yield Access(self.metadata.buffer, "read", async_proxy=self.is_asynchronous)
        if self.clear != TRUE:
            yield Access(self.c.buffer, "read")
        yield Access(self.c.buffer, "write")


ReduceKind = Literal["sum", "max", "min", "abssum", "absmax", "bitand", "bitor", "bitxor"]


@dataclass(frozen=True, eq=False)
class Reduce(Stmt):
    """Reduces dimension `dim` of `src`. `dst` has the other extents in order, give or take extents of 1.

    Each side is shared or a fragment. Elements are converted to dst's type first; 8- and 16-bit floats are then
    combined in float32. Unless `clear`, the result is combined with what `dst` holds.
    """

    kind: ReduceKind
    src: Region
    dst: Region
    dim: int
    clear: bool = True
    nan_propagate: bool = False
    across_lanes: bool = True  # cleared by the compiler where it joins the lanes' results later

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.src.buffer, "read")
        if not self.clear:
            yield Access(self.dst.buffer, "read")
        yield Access(self.dst.buffer, "write")


@dataclass(frozen=True, eq=False)
class Scan(Stmt):
    """An inclusive scan along dimension `dim` of `src`. `dst` has the same extents, give or take extents of 1.

    After `split_warp_scans`, it starts afresh wherever a line passes from one warp to another.
    """

    kind: Literal["sum", "max"]
    src: Region
    dst: Region
    dim: int
    reverse: bool = False

    def accesses(self) -> Iterator[Access]:
        yield from super().accesses()
        yield Access(self.src.buffer, "read")
        yield Access(self.dst.buffer, "write")


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """Synchronises the threads that run it, or `count` threads on the named barrier `number`."""

    number: Expr | None = None
    count: Expr | None = None
    whole_block: bool = False  # it waits for the other roles too, at their own barriers of this number

    @property
    def acquires(self) -> bool:
        return self.number is not None or self.whole_block

    @property
    def releases(self) -> bool:
        return self.acquires


@dataclass(frozen=True, eq=False)
class Collective(Stmt):
    """A function of several threads' values. Masks are uint32, and so are the results of ballots and matches.

    shfl_idx, shfl_xor, shfl_up, shfl_down: (mask, value, lane or delta, width)
    any, all, ballot: (mask, condition)      match_any, match_all: (mask, value)
    sync_warp: (mask,)      activemask: ()      block_count, block_and, block_or: (condition,)
    redux_add, _max, _min, _and, _or and _xor: (mask, value), on 32-bit integers; only the compiler makes these
    The results of any, all and the block's functions are int32.
    """

    name: str
    args: tuple[Expr, ...]
    result: Var | None = None
    binding_fields = ("result",)


@dataclass(frozen=True, eq=False)
class Extern(Stmt):
    """Calls a device function of the kernel's prelude. It accesses what its "address" arguments state."""

    name: str
    args: tuple[Expr, ...]
    result: Var | None = None
    may_fence: bool = False
    binding_fields = ("result",)

    @property
    def acquires(self) -> bool:
        return self.may_fence

    @property
    def releases(self) -> bool:
        return self.may_fence

    @property
    def reaches_outside(self) -> bool:
        return self.may_fence


@dataclass(frozen=True, eq=False)
class Print(Stmt):
    """Prints plain text and values, in order, and ends the line."""

    parts: tuple[str | Expr, ...]


@dataclass(frozen=True, eq=False)
class Assert(Stmt):
    condition: Expr
    message: str


@dataclass(frozen=True, eq=False)
class OnThreads(Stmt):
    """Runs its body on `count` threads from `first`. Tile operations and barriers inside belong to those alone."""

    first: int
    count: int
    body: Block
    block_fields = ("body",)


LOOPS = (For, Forever)
TILE_OPS = (Parallel, Gemm, Reduce, Scan)


def walk(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, outer ones first, in program order."""
    for stmt in block:
        yield stmt
        for name in stmt.block_fields:
            yield from walk(getattr(stmt, name))


def walk_paths(block: Iterable[Stmt], parents: tuple[Stmt, ...] = ()) -> Iterator[tuple[Stmt, tuple[Stmt, ...]]]:
    """As `walk`, with the statements that enclose each, outermost first."""
    for stmt in block:
        yield stmt, parents
        for name in stmt.block_fields:
            yield from walk_paths(getattr(stmt, name), (*parents, stmt))


def transform(block: Iterable[Stmt], rule: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """Replaces each statement by what `rule` makes of it, inner statements first."""
    return tuple(new for stmt in block for new in rule(stmt.map_blocks(lambda inner: transform(inner, rule))))


def replace_statements(block: Iterable[Stmt], replacements: Mapping[Stmt, Sequence[Stmt]]) -> Block:
    """Replaces the given statements. One that its own replacement holds again is still searched inside."""
    return tuple(
        new.map_blocks(lambda inner: replace_statements(inner, replacements)) if new is stmt else new
        for stmt in block
        for new in replacements.get(stmt, (stmt,))
    )


def substitute(block: Iterable[Stmt], values: Mapping[Var, Expr]) -> Block:
    def rule(stmt: Stmt) -> Block:
        stmt = stmt.map_operands(lambda expr: expr.substitute(values))
        return guarded(stmt.condition, stmt.then, stmt.loc, stmt.otherwise) if isinstance(stmt, If) else (stmt,)

    return transform(block, rule)


def rebound(block: Block) -> Block:
    """A copy of a block that can stand beside the original: the scalars that it binds for its own rest are new."""
    twins = {var: Var.like(var.name, var) for stmt in block if not stmt.blocks for var in stmt.binds}

    def binding(stmt: Stmt) -> Stmt:
        fields: dict[str, Any] = {name: twins.get(getattr(stmt, name)) for name in stmt.binding_fields}
        return stmt if stmt.blocks else dataclasses.replace(stmt, **fields)

    return substitute(map(binding, block), twins)


def redirect(block: Iterable[Stmt], buffers: Mapping[Buffer, Buffer], prefix: tuple[Expr, ...] = ()) -> Block:
    """Turns accesses to each buffer into accesses to its partner, which has leading indices `prefix` besides."""

    def element(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer in buffers:
            return Load(buffers[expr.buffer], (*prefix, *expr.args))
        return expr

    def region(old: Region) -> Region:
        if old.buffer not in buffers:
            return old
        return Region(buffers[old.buffer], (*prefix, *old.start), (1,) * len(prefix) + old.extents)

    return transform(block, lambda stmt: [stmt.map_operands(lambda expr: expr.rewrite(element), region)])


def accesses(block: Iterable[Stmt]) -> Iterator[Access]:
    return (access for stmt in walk(block) for access in stmt._accesses)


def touched(block: Iterable[Stmt]) -> dict[Buffer, None]:
    """The root buffers that a block accesses, in order of appearance."""
    return dict.fromkeys(access.buffer.root for access in accesses(block))


def written(block: Iterable[Stmt]) -> set[Buffer]:
    return {access.buffer.root for access in accesses(block) if access.mode != "read"}


def read(block: Iterable[Stmt]) -> set[Buffer]:
    return {access.buffer.root for access in accesses(block) if access.mode != "write"}


def guarded(condition: Expr, then: Iterable[Stmt], loc: Loc, otherwise: Iterable[Stmt] = ()) -> Block:
    """An `If`, unless the condition is a constant."""
    if isinstance(condition, Const):
        return tuple(then if condition.value else otherwise)
    return (If(condition, tuple(then), tuple(otherwise), loc=loc),)


def store(place: Load, value: Expr | int | float, loc: Loc) -> Store:
    return Store(place, cast(value, place.dtype), loc=loc)


def parallel(shape: Sequence[Expr | int], body: Callable[[tuple[Var, ...]], Iterable[Stmt]], loc: Loc) -> Parallel:
    indices = tuple(Var.counter("ijklmn"[dim % 6], extent) for dim, extent in enumerate(shape))
    return Parallel(indices, tuple(map(as_expr, shape)), tuple(body(indices)), loc=loc)


def cleared(buffer: Buffer, loc: Loc) -> Parallel:
    return parallel(buffer.shape, lambda at: [store(buffer[at], 0, loc)], loc)


def copy(src: Region, dst: Region, loc: Loc) -> Parallel:
    """A converting copy between regions whose extents agree, give or take extents of 1."""
    shape = [n for n in src.extents if n != 1]
    return parallel(shape, lambda at: [store(squeezed(dst, at), squeezed(src, at), loc)], loc)


def squeezed(region: Region, indices: Sequence[Expr]) -> Load:
    """The element of `region` with these indices in its dimensions of extent other than 1."""
    remaining = iter(indices)
    return region.at([0 if extent == 1 else next(remaining) for extent in region.extents])
