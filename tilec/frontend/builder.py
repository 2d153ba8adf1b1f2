"""The program being traced: its open blocks, and what is visible in them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from tilec.dtypes import Coded, DType
from tilec.errors import Loc, ProgramError
from tilec.frontend import limits
from tilec.frontend.diagnostics import error, here
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Var
from tilec.ir.program import BlockOrder, Kernel, Mbarriers, RoleRegisters
from tilec.ir.stmt import Block, Jump, Let, ReduceKind, Stmt, walk
from tilec.layout import Fragment
from tilec.layout.fragment import FragmentLayout
from tilec.layout.shared import SharedLayout
from tilec.layout.tmem import TmemLayout

ScopeKind = Literal["host", "kernel", "loop", "parallel", "branch"]


class NotTracing(ProgramError):
    """An operation of the language was called from plain Python."""


@dataclass(eq=False)
class Scope:
    """A block that statements are added to."""

    kind: ScopeKind
    loc: Loc
    parent: Scope | None
    statements: list[Stmt] = field(default_factory=list)
    variables: list[Var] = field(default_factory=list)
    is_open: bool = True
    other_arm: Scope | None = None  # the `else` of a branch's first arm
    is_continued: bool = False
    owner: object = None  # the `T.If` whose arms may stand here
    condition: Expr | None = None  # under which it runs, if it is an arm of an `if` statement

    def lineage(self) -> Iterator[Scope]:
        """This scope, then those around it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


@dataclass(eq=False)
class KernelDraft:
    """What is known of the kernel being traced, besides its statements."""

    grid: tuple[Expr, Expr, Expr]
    block: tuple[Var, Var, Var]
    thread_extents: tuple[int, int, int]
    thread: Var
    entry: list[Stmt] = field(default_factory=list)
    buffers: set[Buffer] = field(default_factory=set)
    reducers: dict[Buffer, ReduceKind] = field(default_factory=dict)
    layouts: dict[Buffer, tuple[SharedLayout | FragmentLayout | TmemLayout, Loc]] = field(default_factory=dict)
    fragments: dict[Buffer, tuple[Fragment, Loc]] = field(default_factory=dict)  # as given; settled in the end
    mbarriers: dict[Buffer, Mbarriers] = field(default_factory=dict)
    cluster: tuple[int, int, int] = (1, 1, 1)
    role_registers: RoleRegisters | None = None
    # For a global tensor with a layout: where the element with given indices really lies.
    placements: dict[Buffer, Callable[[tuple[Expr, ...]], Expr]] = field(default_factory=dict)
    safe_values: dict[Buffer, Expr] = field(default_factory=dict)
    block_order: BlockOrder | None = None
    min_blocks_per_sm: int | None = None
    may_alias: set[Buffer] = field(default_factory=set)
    weights: set[Buffer] = field(default_factory=set)
    taken_apart: dict[tuple[Buffer, Buffer], Loc] = field(default_factory=dict)  # a line relies on these not to overlap
    prelude: list[str] = field(default_factory=list)
    sized_tiles: dict[Buffer, tuple[Expr, ...]] = field(default_factory=dict)
    padded_tiles: set[Buffer] = field(default_factory=set)  # whose rows have a run-time length
    all_reducer: Any = None  # from the latest `T.attr(..., "reduce_scope", ...)`
    random: Any = None  # the stream, once `T.rng_init` has started one
    assumptions: list[Expr] = field(default_factory=list)

    @property
    def threads(self) -> int:
        x, y, z = self.thread_extents
        return x * y * z


class Builder:
    def __init__(self, name: str, loc: Loc) -> None:
        self.name = name
        self.scope = Scope("host", loc, None)
        self.draft: KernelDraft | None = None
        self.kernels: list[Kernel] = []
        self.visible: set[Var] = set()
        self.tensors: set[Buffer] = set()  # the global buffers that every kernel may use
        self.params: dict[str, Buffer | Var] = {}
        self.pointers: set[Var] = set()
        self.outputs: list[Buffer] = []
        self.scratch: list[Buffer] = []
        self.requirements: list[tuple[Expr, str, Loc]] = []
        self.pass_configs: dict[str, object] = {}
        self.compile_flags: list[str] = []
        self.prelude: list[str] = []
        self.may_alias: set[Buffer] = set()
        self.unnamed: set[Var | Buffer] = set()  # these take the first name that the user gives them
        self.names: dict[Var, Expr] = {}  # what each `Let` binds
        self.statements = self.macro_depth = 0
        self.copies = 1  # that the open unrolled loops make of a line
        self.clock = 0  # advances whenever memory may have changed
        # An eager function's caller supplies these: the value of a `T.const`, and what to do at a kernel's start.
        self.constant: Callable[[str, DType], Any] | None = None
        self.before_kernel: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def add_parameter(self, name: str, param: Buffer | Var) -> None:
        self.params[name] = param
        if isinstance(param, Var):
            self.visible.add(param)
        else:
            self.tensors.add(param)
            self.visible.update(*(size.variables for size in (*param.shape, *(param.strides or ()))))

    def retype(self, pointer: Expr, tensor: Buffer) -> bool:
        """Makes a tensor of a pointer parameter, if `pointer` is one."""
        if not isinstance(pointer, Var) or pointer not in self.pointers:
            return False
        self.pointers.remove(pointer)
        self.visible.remove(pointer)
        self.add_parameter(pointer.name, tensor)
        return True

    def kernel(self, what: str = "this statement") -> KernelDraft:
        if self.draft is None:
            raise error(f"{what} must stand inside `with T.Kernel(...)`", "Code outside a kernel only computes sizes.")
        return self.draft

    @property
    def in_parallel(self) -> bool:
        return any(scope.kind == "parallel" for scope in self.scope.lineage())

    @property
    def in_control_flow(self) -> bool:
        return self.scope.kind not in ("host", "kernel")

    def open(self, kind: ScopeKind, variables: Iterable[Var] = ()) -> Scope:
        self.scope = Scope(kind, here(), self.scope, variables=list(variables))
        limits.NESTING.check(sum(scope.kind not in ("host", "kernel") for scope in self.scope.lineage()))
        self.visible.update(self.scope.variables)
        self.clock += kind in ("loop", "parallel")  # a later iteration sees what this one stores
        return self.scope

    def close(self) -> Block:
        scope = self.scope
        assert scope.parent is not None
        scope.is_open = False
        self.visible.difference_update(scope.variables)
        self.scope = scope.parent
        jumps = (at for at, stmt in enumerate(scope.statements) if isinstance(stmt, Jump))
        return tuple(scope.statements[: next(jumps, len(scope.statements)) + 1])

    def verify(self, *statements: Stmt) -> None:
        """Checks that the statements use only values and buffers that exist here."""
        draft = self.kernel()
        bound: set[Var] = set()
        for stmt in walk(statements):
            for expr in stmt.expressions():
                self.check(expr, bound)
            for access in stmt.accesses():
                self._check_buffer(access.buffer, draft)
            bound.update(stmt.binds)

    def emit(self, *statements: Stmt) -> None:
        """Checks and adds statements that were built whole."""
        self.verify(*statements)
        for stmt in statements:
            if not stmt.blocks:
                self.scope.variables += stmt.binds
                self.visible.update(stmt.binds)
        self.append(*statements)

    def append(self, *statements: Stmt) -> None:
        """Adds statements whose parts have been checked."""
        self.statements += len(statements)
        limits.STATEMENTS.check(self.statements)
        self.scope.statements += statements
        self.names.update((stmt.var, stmt.value) for stmt in statements if isinstance(stmt, Let))
        self.clock += not all(isinstance(stmt, Let) for stmt in statements)

    def check(self, expr: Expr, bound: Iterable[Var] = ()) -> None:
        if missing := (expr.variables - self.visible).difference(bound):
            raise error(
                f"`{min(var.name for var in missing)}` has no value here",
                "A value lasts to the end of its loop, branch or kernel; keep it longer in a T.alloc_var.",
                "A T.dynamic size must appear in the shape or strides of a tensor parameter.",
            )

    def _check_buffer(self, buffer: Buffer, draft: KernelDraft) -> None:
        if isinstance(buffer.dtype, Coded):
            raise error(
                f"this operation cannot take `{buffer}`, which holds {buffer.dtype}",
                f"T.copy it into a tile of another type, such as {buffer.dtype.read_as}; or T.view its bytes as uint8.",
            )
        root = buffer.root
        if root.address is not None:
            self.check(root.address)
        elif root not in draft.buffers and root not in self.tensors:
            raise error(
                f"`{buffer.name}` belongs to another kernel ({root.loc})",
                "Kernels share only the function's tensors and those from T.alloc_global.",
            )
        for size in (*buffer.shape, *(buffer.strides or ())):
            self.check(size)

    def snapshot(self, value: Expr, name: str = "value") -> Expr:
        """`value` as it is now, whatever is stored later."""
        return self.let(value, name) if value.reads_memory else value

    def let(self, value: Expr, name: str) -> Var:
        self.kernel("reading a tensor")
        var = Var.like(name, value)
        self.emit(Let(var, value, loc=here()))
        return var

    def result(self, name: str, dtype: DType) -> Var:
        """A variable for a statement's result."""
        var = Var(name, dtype)
        self.unnamed.add(var)
        return var

    def allocate(self, name: str, shape: Iterable[int], dtype: DType, scope: Any) -> Buffer:
        return self.own(Buffer.new(name, tuple(shape), dtype, scope, here()))

    def own(self, buffer: Buffer) -> Buffer:
        if buffer.scope != "shared":  # the target limits those, and says by how much
            limits.ELEMENTS.check(buffer.size)
        self.kernel("an allocation").buffers.add(buffer)
        return buffer

    def christen(self, thing: Var | Buffer, name: str) -> None:
        if thing in self.unnamed and name != "_":
            self.unnamed.remove(thing)
            object.__setattr__(thing, "name", name)

    def may_overlap(self, a: Buffer, b: Buffer) -> bool:
        """Whether two buffers may share memory: they have one root, or are declared to, or lie at raw addresses."""
        if a.root is b.root or a.scope != "global" or b.scope != "global":
            return a.root is b.root
        declared = self.may_alias | self.kernel().may_alias
        if all(root in declared or root.address is not None for root in (a.root, b.root)):
            return True
        self.kernel().taken_apart.setdefault((a.root, b.root), here())
        return False

    def is_known_at_launch(self, expr: Expr) -> bool:
        inner = (var for scope in self.scope.lineage() if scope.kind != "host" for var in scope.variables)
        return not expr.reads_memory and expr.variables.isdisjoint(inner)


class Moment:
    """The point of the program at which the user's code read memory.

    A load is an expression, and so runs with the statement that uses it. If memory may change in between, as in
    `A[0], A[1] = A[1], A[0]`, the load is bound to a variable back where it was written.
    """

    __slots__ = ("after", "builder", "clock", "scope")

    def __init__(self, builder: Builder) -> None:
        self.builder, self.scope, self.clock = builder, builder.scope, builder.clock
        self.after = self.scope.statements[-1] if self.scope.statements else None

    def value_of(self, expr: Expr) -> Expr:
        if self.clock == self.builder.clock or not expr.reads_memory:
            return expr
        if self.scope.kind == "host":
            raise error(f"`{expr!r}` is read outside the kernel", "Read it inside `with T.Kernel(...)`.")
        if not self.scope.is_open:
            raise error(
                f"`{expr!r}` was read in a block that has ended ({self.scope.loc})", "Keep it in a T.alloc_var."
            )
        var = Var.like("value", expr)
        position = 0 if self.after is None else self.scope.statements.index(self.after) + 1
        self.scope.statements.insert(position, Let(var, expr, loc=here()))
        self.scope.variables.append(var)
        self.builder.visible.add(var)
        return var


_CURRENT: ContextVar[Builder | None] = ContextVar("tilec builder", default=None)


def active() -> Builder | None:
    return _CURRENT.get()


def current() -> Builder:
    builder = _CURRENT.get()
    if builder is None:
        raise NotTracing(
            "this operation is used outside a tile program", here(), "Decorate the function with T.prim_func or jit."
        )
    return builder
