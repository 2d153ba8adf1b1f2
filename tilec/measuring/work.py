"""Counts the arithmetic and the bytes of one call, from the program as it is written."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilec.ir.buffer import Buffer
from tilec.ir.evaluate import evaluate, grid, is_enumerable
from tilec.ir.expr import Expr, Var
from tilec.ir.program import Program
from tilec.ir.stmt import Block, For, Forever, Gemm, If, Jump, Let, Stmt, walk
from tilec.measuring.inputs import Inputs
from tilec.runtime.formulas import evaluate_all

_MOST_ITERATIONS = 1 << 14  # of a loop whose iterations differ


class _Unknown(Exception):
    """A branch or a trip count depends on something that has no value here."""


def bytes_moved(made: Inputs) -> int:
    """Each tensor that the kernel uses, once; twice if it is both read and written."""
    signature = made.signature
    tensors = (param for param in signature.program.params if isinstance(param, Buffer))
    return sum(
        math.prod(signature.geometry(tensor, made.values)[0])
        * tensor.dtype.bytes
        * (made.is_read(tensor) + (tensor in signature.written))
        for tensor in tensors
    )


def gemm_flops(program: Program, sizes: Mapping[Var, Any]) -> int | None:
    """Two for each multiply-add of each T.gemm that runs, in whole tiles. None if the tensors' data decides that."""
    total = 0
    for kernel in program.kernels:
        extents = [max(extent, 0) for extent in evaluate_all(kernel.grid, sizes)]
        counter = _Counter(extents)
        try:
            counter.block(kernel.body, {**sizes, **grid(kernel.block, extents)}, np.int64(1))
        except _Unknown:
            return None
        total += counter.flops
    return total


class _Counter:
    """`runs` is how often a statement runs in each block of the grid."""

    def __init__(self, extents: list[int]) -> None:
        self.extents, self.flops = extents, 0
        self.skipped: Any = 0  # the runs that have met a `continue`

    def block(self, block: Block, values: dict[Var, Any], runs: Any) -> Any:
        """Returns the runs that reach its end."""
        for stmt in block:
            if isinstance(stmt, Let) and is_enumerable(stmt.value, values):
                values[stmt.var] = evaluate(stmt.value, values)
            elif _matters(stmt):
                runs = self.statement(stmt, values, runs)
        return runs

    def statement(self, stmt: Stmt, values: dict[Var, Any], runs: Any) -> Any:
        match stmt:
            case Gemm():
                self.flops += 2 * math.prod(stmt.mnk[:2]) * stmt.depth * int(np.broadcast_to(runs, self.extents).sum())
            case If():
                taken = _value(stmt.condition, values)
                return self.block(stmt.then, dict(values), runs * taken) + self.block(
                    stmt.otherwise, dict(values), runs * ~taken
                )
            case For():
                self.loop(stmt, values, runs)
            case Jump(kind="continue" | "break"):
                self.skipped = self.skipped + runs * (stmt.kind == "continue")
                return runs * 0
            case Jump() | Forever():
                raise _Unknown
            case _:
                for inner in stmt.blocks:
                    self.block(inner, dict(values), runs)
        return runs

    def loop(self, loop: For, values: dict[Var, Any], runs: Any) -> None:
        iterations, before, skipped = np.maximum(_value(loop.extent, values), 0), self.flops, self.skipped
        try:
            if any(isinstance(stmt, Jump) for stmt in walk(loop.body)):
                raise _Unknown
            self.block(loop.body, dict(values), runs * iterations)  # all at once, if no iteration differs from another
        except _Unknown:
            if np.max(iterations, initial=0) > _MOST_ITERATIONS:
                raise
            self.flops = before
            for iteration in range(np.max(iterations, initial=0)):
                self.skipped = 0
                runs = self.block(loop.body, {**values, loop.var: np.int64(iteration)}, runs * (iteration < iterations))
                runs = runs + self.skipped
        self.skipped = skipped


def _matters(stmt: Stmt) -> bool:
    """Whether it holds a GEMM, or a jump that leaves it."""
    if any(isinstance(inner, Gemm) for inner in walk([stmt])):
        return True
    return isinstance(stmt, Jump) or (isinstance(stmt, If) and any(map(_matters, (*stmt.then, *stmt.otherwise))))


def _value(expr: Expr, values: Mapping[Var, Any]) -> Any:
    if not is_enumerable(expr, values):
        raise _Unknown
    return np.asarray(evaluate(expr, values))
