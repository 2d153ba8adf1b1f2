"""Checks the rules that the IR's types cannot express. A failure is a fault in the frontend or in a pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from tilec.dtypes import bool_, int32, int64
from tilec.errors import Loc, TilecError
from tilec.ir import stmt as ir
from tilec.ir.buffer import Buffer, Region
from tilec.ir.expr import ARITY, Expr, Load, Op, Var, as_int
from tilec.ir.program import Program
from tilec.ir.scaled import RIGHT, ScaledGemm
from tilec.ir.tmem import cta_group


class MalformedIR(TilecError):
    """tilec built IR that breaks its own rules."""

    def __init__(self, rule: str, loc: Loc) -> None:
        super().__init__(f"malformed IR: {rule}", loc, "This is a fault in tilec; please report it.")


def verify(program: Program) -> None:
    host = _Scope(
        frozenset(program.sizes) | {param for param in program.params if isinstance(param, Var)},
        frozenset(program.scratch) | {param for param in program.params if isinstance(param, Buffer)},
        program.loc,
    )
    for tensor in (*program.params, *program.scratch):
        if isinstance(tensor, Buffer):
            host.require(tensor.scope == "global", f"`{tensor.name}` is passed to the kernels, but is {tensor.scope}")
            host.buffer(tensor)
    for condition, _, _ in program.requirements:
        host.condition(condition)
    for kernel in program.kernels:
        scope = dataclasses.replace(host, loc=kernel.loc)
        scope.integers(kernel.grid, "an extent of the grid", reads_memory=False)
        scope.binding((*kernel.block, kernel.thread)).block(kernel.body)


def verify_block(block: ir.Block, variables: frozenset[Var], tensors: frozenset[Buffer], loc: Loc) -> None:
    """For the statements that passes make, which may rest on inferred layouts."""
    _Scope(variables, tensors, loc, has_layouts=True).block(block)


@dataclasses.dataclass(frozen=True, slots=True)
class _Scope:
    variables: frozenset[Var]
    tensors: frozenset[Buffer]
    loc: Loc
    in_loop: bool = False
    in_parallel: bool = False
    has_layouts: bool = False

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise MalformedIR(otherwise, self.loc)

    def binding(self, variables: Sequence[Var]) -> _Scope:
        for var in variables:
            self.require(var not in self.variables, f"`{var.name}` is bound again inside its own scope")
        return dataclasses.replace(self, variables=self.variables.union(variables))

    def block(self, block: Iterable[ir.Stmt]) -> None:
        scope = self
        for stmt in block:
            scope = dataclasses.replace(scope, loc=stmt.loc)
            scope.statement(stmt)
            inner = scope.binding(stmt.binds)
            if isinstance(stmt, (*ir.LOOPS, ir.Parallel)):
                parallel = isinstance(stmt, ir.Parallel)
                inner = dataclasses.replace(inner, in_loop=not parallel, in_parallel=parallel or scope.in_parallel)
            for body in stmt.blocks:
                inner.block(body)
            scope = scope if stmt.blocks else inner

    def statement(self, stmt: ir.Stmt) -> None:
        kind = type(stmt).__name__
        self.require(not (self.in_parallel and isinstance(stmt, ir.TILE_OPS)), f"a {kind} stands inside a Parallel")
        for expr in stmt.expressions():
            self.expr(expr)
        for field in dataclasses.fields(stmt):
            if isinstance(region := getattr(stmt, field.name), Region):
                self.element(region.buffer, region.start)
                self.require(len(region.extents) == len(region.start), f"a region of `{region.buffer}` has two ranks")
        match stmt:
            case ir.Let():
                self.same_type(stmt.var, stmt.value)
            case ir.Store():
                self.expr(stmt.place)
                self.same_type(stmt.place, stmt.value)
            case ir.Atomic():
                self.expr(stmt.place)
                self.require(stmt.place.buffer.scope in ("global", "shared"), f"an atomic on `{stmt.place!r}`")
                self.same_type(stmt.place, stmt.place if stmt.kind == "load" else stmt.value)
                self.same_type(stmt.result or stmt.place, stmt.place)
            case ir.If() | ir.Assert():
                self.condition(stmt.condition)
            case ir.For():
                self.integers([stmt.extent], "the extent of a loop", reads_memory=False)
            case ir.Parallel():
                self.integers(stmt.extents, "the extent of a loop", reads_memory=False)
                self.require(len(stmt.vars) == len(stmt.extents), "a Parallel needs one variable for each extent")
            case ir.Jump():
                self.require(self.in_loop or stmt.kind == "return", f"`{stmt.kind}` stands outside a serial loop")
            case ir.Gemm():
                self.gemm(stmt)
            case ir.Reduce() | ir.Scan():
                extents = stmt.src.extents
                self.require(0 <= stmt.dim < len(extents), f"`{stmt.src!r}` has no dimension {stmt.dim}")
                kept = [n for dim, n in enumerate(extents) if n != 1 and (dim != stmt.dim or kind == "Scan")]
                fits = kept == [n for n in stmt.dst.extents if n != 1]
                # A reduction that spans warps keeps a row of results for each, until they are combined.
                fits = fits or (
                    self.has_layouts and kind == "Reduce" and kept == [n for n in stmt.dst.extents[1:] if n != 1]
                )
                self.require(fits, f"a {kind} of {extents} along {stmt.dim} does not give {stmt.dst.extents}")

    def gemm(self, gemm: ir.Gemm) -> None:
        self.condition(gemm.clear)
        for operand in (gemm.a, gemm.b, gemm.c):
            is_matrix = len(operand.extents) >= 2 and set(operand.extents[:-2]) <= {1}
            self.require(is_matrix, f"`{operand!r}` is no matrix")
            self.require(operand.buffer.scope in ("shared", "fragment", "tmem"), f"`{operand!r}` is no tile")
        m, n, k = gemm.mnk
        n //= cta_group((gemm,))
        kept = k // gemm.sparsity
        k = gemm.depth // gemm.encodings[RIGHT].packing if isinstance(gemm, ScaledGemm) else k
        wanted = (kept, m) if gemm.transpose_a else (m, kept), (n, k) if gemm.transpose_b else (k, n)
        given = gemm.a.extents[-2:], gemm.b.extents[-2:]
        self.require(given == wanted, f"a Gemm into {(m, n)} has operands of {given[0]} and {given[1]}")

    def same_type(self, target: Expr, value: Expr) -> None:
        self.require(target.dtype is value.dtype, f"`{target!r}` is {target.dtype}, but is given a {value.dtype}")

    def condition(self, expr: Expr) -> None:
        self.expr(expr)
        self.require(expr.dtype is bool_, f"the condition `{expr!r}` is {expr.dtype}")

    def integers(self, exprs: Iterable[Expr], what: str, reads_memory: bool) -> None:
        for expr in exprs:
            self.expr(expr)
            self.require(expr.dtype in (int32, int64), f"{what}, `{expr!r}`, is {expr.dtype}")
            self.require(reads_memory or not expr.reads_memory, f"{what}, `{expr!r}`, reads memory")

    def expr(self, expr: Expr) -> None:
        if isinstance(expr, Load):
            self.element(expr.buffer, expr.args)
            return
        if isinstance(expr, Var):
            self.require(expr in self.variables, f"`{expr.name}` is used where it is not bound")
        elif isinstance(expr, Op) and expr.name in ARITY:
            fits = len(expr.args) == ARITY[expr.name] and len({arg.dtype for arg in expr.args}) == 1
            self.require(fits, f"{expr.name} has operands of {', '.join(arg.dtype for arg in expr.args)}")
        elif isinstance(expr, Op) and expr.name == "select":
            self.require(expr.args[0].dtype is bool_, f"the condition `{expr.args[0]!r}` is {expr.args[0].dtype}")
        elif isinstance(expr, Op) and expr.name == "reinterpret":
            self.require(expr.dtype.bits == expr.args[0].dtype.bits, f"`{expr!r}` changes the number of bits")
        for arg in expr.args:
            self.expr(arg)

    def element(self, buffer: Buffer, indices: Sequence[Expr]) -> None:
        rank = len(buffer.shape)
        self.require(len(indices) == rank, f"`{buffer.name}` has rank {rank}, but {len(indices)} indices")
        self.integers(indices, f"an index of `{buffer.name}`", reads_memory=True)
        self.buffer(buffer)

    def buffer(self, buffer: Buffer) -> None:
        name, root = f"`{buffer.name}`", buffer.root
        # One thread's registers of a fragment are a view too.
        if self.has_layouts and (buffer.scope, root.scope) == ("local", "fragment"):
            return
        self.require(root.base is None and root.scope == buffer.scope, f"{name} views a view, or another scope")
        if buffer.scope == "global":
            address = buffer.address or root.address
            self.require(root in self.tensors or address is not None, f"{name} has no memory")
            geometry = (*buffer.shape, *(buffer.strides or ()), *([] if address is None else [address]))
            self.integers(geometry, f"an extent, a stride or the address of {name}", reads_memory=False)
        else:
            self.require(all(as_int(extent) is not None for extent in buffer.shape), f"{name} has a run-time extent")
            bits = buffer.size * buffer.dtype.bits
            self.require(bits == root.size * root.dtype.bits, f"{name} has another size than `{root.name}`")
