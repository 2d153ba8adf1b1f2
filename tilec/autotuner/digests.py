"""The digests by which a stored result knows its program. A change to what they cover makes every stored one miss."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable

import numpy as np

from tilec.dtypes import int32, int64
from tilec.frontend.persistent import TOO_MANY_TILES
from tilec.frontend.spans import with_plain_spans
from tilec.ir import stmt as ir
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Const, Expr, Op, Sum, Var, as_int, cast, is_op, linear, op
from tilec.ir.printer import format_expr, format_program
from tilec.ir.program import Kernel, Program
from tilec.options import Options
from tilec.toolchain import cache


def fingerprint(program: Program, options: Options) -> str:
    """Changes with the program and its options, and not with its file, its lines, its process or its CUDA."""
    usual = Options()
    parts: list[object] = [format_program(program)]
    parts += [(k, v) for k, v in sorted(dataclasses.asdict(options).items()) if v != getattr(usual, k)]
    for kernel in program.kernels:
        order = kernel.block_order and (kernel.block_order.panel, kernel.block_order.order)
        parts += [order, kernel.min_blocks_per_sm, kernel.cluster, kernel.prelude]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def of_annotations(program: Program) -> str:
    """Of what the program says and its printed form leaves out."""
    parts: list[object] = [(x.name, str(x.coded)) for x in program.params if isinstance(x, Buffer) and x.coded]
    for kernel in program.kernels:
        registers = kernel.role_registers
        parts += [
            sorted((buffer.name, format_expr(value)) for buffer, value in kernel.safe_values.items()),
            sorted(buffer.name for buffer in kernel.may_alias),
            sorted((buffer.name, each.counts, each.for_cluster) for buffer, each in kernel.mbarriers.items()),
            registers and (registers.producer, registers.consumer),
            sorted((buffer.name, _table_of(layout)) for buffer, (layout, _) in kernel.layouts.items()),
        ]
    return cache.key_of(parts)[:16]


def _table_of(layout: object) -> list[int]:
    """Where the user's function puts each element. Other layouts are printed in full."""
    values = getattr(layout, "values", None)
    return [] if values is None else np.ravel(values).tolist()


def unguarded(program: Program) -> Program:
    """As the results that have no `annotations` digest it: with no guards against overflow, and no flags marked."""

    def statement(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.Assert) and stmt.message.startswith(TOO_MANY_TILES):
            return ()
        if isinstance(stmt, ir.Atomic):
            stmt = dataclasses.replace(stmt, is_flag=False)
        elif isinstance(stmt, ir.Extern):
            stmt = dataclasses.replace(stmt, may_fence=False)
        return (stmt.map_operands(lambda expr: with_plain_spans(_with_plain_ceildiv(expr))),)

    def kernel(each: Kernel) -> Kernel:
        x, y, z = map(_with_plain_ceildiv, each.grid)
        return dataclasses.replace(each, grid=(x, y, z), body=_with_narrow_spans(ir.transform(each.body, statement)))

    requirements = tuple(each for each in program.requirements if not each[1].startswith(TOO_MANY_TILES))
    return dataclasses.replace(program, kernels=tuple(map(kernel, program.kernels)), requirements=requirements)


def _with_plain_ceildiv(expr: Expr) -> Expr:
    """Turns `a // b + (a % b != 0)` into `(a + b - 1) // b`."""

    def rule(node: Expr) -> Expr:
        if not (is_op(node, "cast") and node.dtype.is_integer and is_op(test := node.args[0], "ne")):
            return node
        if not is_op(test.args[0], "floormod") or as_int(test.args[1]) != 0:
            return node
        a, b = test.args[0].args
        return op("floordiv", a + (b - 1), b) - op("floordiv", a, b)

    return expr.rewrite(rule)


def _with_narrow_spans(body: ir.Block) -> ir.Block:
    """Counts in 32 bits again where `span_of` has widened the bounds of a loop or a slice."""
    twins: dict[Expr, Var] = {}

    def narrow(expr: Expr) -> Expr | None:
        """None if the value needs its 64 bits."""
        if expr.dtype is not int64 or expr in twins:
            return twins.get(expr) or renamed(expr)
        if isinstance(expr, Const):
            return cast(expr, int32) if abs(expr.value) <= int32.highest else None
        args = [arg for arg in map(narrow, expr.args) if arg is not None]
        if len(args) < len(expr.args) or not isinstance(expr, Sum | Op) or is_op(expr, "address"):
            return None
        if isinstance(expr, Sum):
            return linear(zip(args, expr.factors, strict=True), expr.offset)
        return expr.with_args(args) if not is_op(expr, "cast") else args[0] if args[0].dtype is int32 else None

    def renamed(expr: Expr) -> Expr:
        if expr.variables.isdisjoint(twins):
            return expr
        return (is_widened(expr) and narrow(expr)) or expr.with_args([renamed(arg) for arg in expr.args])

    def is_widened(expr: Expr) -> bool:
        """As against a value that the program itself converts to int64."""
        return expr in twins or (expr.dtype is int64 and isinstance(expr, Sum | Op) and any(map(is_widened, expr.args)))

    def bound(var: Var, value: Expr, make: Callable[[str, Expr], Var]) -> tuple[Var, Expr]:
        if var.dtype is int64 and (narrowed := narrow(value)) is not None:
            return twins.setdefault(var, make(var.name, narrowed)), narrowed
        return var, value

    def statement(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Let) and stmt.var.name in ("span", "extent"):
            var, value = bound(stmt.var, stmt.value, Var.like)
            stmt = dataclasses.replace(stmt, var=var, value=value)
        elif isinstance(stmt, ir.For):
            var, extent = bound(stmt.var, stmt.extent, Var.counter)
            stmt = dataclasses.replace(stmt, var=var, extent=extent)
        elif isinstance(stmt, ir.Parallel):
            counters, extents = zip(
                *(bound(*x, Var.counter) for x in zip(stmt.vars, stmt.extents, strict=True)), strict=True
            )
            stmt = dataclasses.replace(stmt, vars=counters, extents=extents)
        return stmt.map_operands(renamed).map_blocks(lambda block: tuple(map(statement, block)))

    return tuple(map(statement, body))
