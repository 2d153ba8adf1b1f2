"""The digests by which a stored result knows its program. A change to what they cover makes every stored one miss."""

from __future__ import annotations

import dataclasses
import hashlib

import numpy as np

from tilec.frontend.persistent import TOO_MANY_TILES
from tilec.ir import stmt as ir
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, as_int, is_op, op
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
        return (stmt.map_operands(_with_plain_ceildiv),)

    def kernel(each: Kernel) -> Kernel:
        x, y, z = map(_with_plain_ceildiv, each.grid)
        return dataclasses.replace(each, grid=(x, y, z), body=ir.transform(each.body, statement))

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
