"""Counts bank conflicts from the addresses that the emitted code computes, for many warps and loop iterations."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilec.backends import library
from tilec.backends.addresses import offset_of
from tilec.backends.calls import Call
from tilec.errors import Loc
from tilec.explain.facts import SharedAccess
from tilec.explain.opcodes import shared_widths
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.evaluate import evaluate, is_enumerable
from tilec.ir.expr import Expr, Load, Var, conjuncts, is_op, negate
from tilec.ir.stmt import Block, For, If, Let, Stmt, Store
from tilec.layout.banks import wavefronts
from tilec.layout.shared import CHUNK
from tilec.math import cdiv
from tilec.plan import Plan

SAMPLES = 256  # each is a warp, with an iteration of every loop
_MOST_ITERATIONS = 64  # sampled of a loop
_VECTOR_BYTES = {name: nbytes for nbytes, name in library.VECTOR_TYPES.items()}
_LANES = np.arange(WARP)

Widths = dict[tuple[str, int, str], int]  # bytes, by file, line and mode
Mask = NDArray[np.bool_]  # [sample, lane]


def shared_accesses(
    body: Block, plan: Plan, context: Context, names: Mapping[Buffer, str], ptx: str
) -> list[SharedAccess]:
    """Where the PTX of a line has only wider accesses than its CUDA, nvcc has merged neighbours, and those count."""
    walker = _Walker(plan, context, names, {})
    walker.block(body, walker.threads < plan.threads)
    built = {line: min(widths) for line, widths in shared_widths(ptx).items()}
    if merged := {line: built[line] for line, widest in walker.widest.items() if built.get(line, 0) > widest}:
        walker = _Walker(plan, context, names, merged)
        walker.block(body, walker.threads < plan.threads)
    return sorted(walker.found.values(), key=lambda access: (access.loc.file, access.loc.line))


class _Walker:
    """A value is an array that broadcasts to [sample, lane], or None if it may differ between lanes in unknown ways."""

    def __init__(self, plan: Plan, context: Context, names: Mapping[Buffer, str], merged: Widths) -> None:
        self.context, self.spans, self.names, self.merged = context, plan.storage.spans, names, merged
        self.widest: Widths = {}
        self.random = np.random.default_rng(0)
        self.threads = np.arange(SAMPLES)[:, None] % cdiv(plan.threads, WARP) * WARP + _LANES
        self.values: dict[Var | Buffer, Any] = {}
        self.found: dict[tuple[Loc, str, str, str], SharedAccess] = {}

    def block(self, block: Block, mask: Mask) -> None:
        for stmt in block:
            for expr in stmt.expressions():
                self.search(expr, mask, stmt.loc)
            self.statement(stmt, mask)

    def statement(self, stmt: Stmt, mask: Mask) -> None:
        match stmt:
            case Let():
                self.values[stmt.var] = self.value(stmt.value)
            case Store(place=place) if place.buffer.scope == "local" and not place.args:
                old, new = self.values.get(place.buffer, 0), self.value(stmt.value)
                self.values[place.buffer] = None if old is None or new is None else np.where(mask, new, old)
            case Store(place=place):
                self.note(place, "write", f"{place.dtype.bytes}-byte store", place.dtype.bytes, mask, stmt.loc)
            case If():
                self.block(stmt.then, self.narrowed(mask, stmt.condition))
                self.block(stmt.otherwise, self.narrowed(mask, negate(stmt.condition)))
            case For():
                extent = self.value(stmt.extent)
                iterations = (
                    _MOST_ITERATIONS
                    if extent is None
                    else np.clip(np.max(np.atleast_2d(extent), 1), 1, _MOST_ITERATIONS)
                )
                self.values[stmt.var] = self.random.integers(iterations, size=SAMPLES)[:, None]
                self.block(stmt.body, mask)
            case _:
                self.values.update(dict.fromkeys(stmt.binds))
                for inner in stmt.blocks:
                    self.block(inner, mask)

    def narrowed(self, mask: Mask, condition: Expr) -> Mask:
        """A test that no sample passes is ignored: some block or iteration that was not sampled may pass it."""
        for test in conjuncts(condition):
            if (value := self.value(test)) is not None and (narrower := mask & value).any():
                mask = narrower
        return mask

    def value(self, expr: Expr) -> Any:
        known: dict[Var, Any] = {}

        def as_variable(node: Expr) -> Expr:
            if isinstance(node, Var):
                variable, value = node, self.values.get(node, np.int64(_some_value(node)))
            elif isinstance(node, Load | Call):
                operands = [evaluate(arg, known) if is_enumerable(arg, known) else None for arg in node.args]
                variable, value = Var("value", node.dtype), self.result(node, operands)
            else:
                return node
            if value is not None:
                known[variable] = value
            return variable

        plain = expr.rewrite(as_variable)
        return evaluate(plain, known) if is_enumerable(plain, known) else None

    def result(self, node: Load | Call, operands: list[Any]) -> Any:
        """What all lanes fetch alike moves all their addresses alike, so any value will do."""
        if isinstance(node, Call) and node.helper in (library.THREAD_INDEX, library.THREAD_INDEX_AGAIN):
            return self.threads
        if isinstance(node, Call) and node.helper is library.ELECT:
            return _LANES == 0
        if isinstance(node, Call) and node.helper is library.UNIFORM and operands[0] is not None:
            return operands[0]
        if isinstance(node, Load) and node.buffer.scope == "local":
            return None if node.args else self.values.get(node.buffer)
        is_uniform = all(x is not None and not np.ptp(np.atleast_1d(x).astype(int), axis=-1).any() for x in operands)
        return np.zeros((), bool if node.dtype == "bool" else np.int64) if is_uniform else None

    def search(self, expr: Expr, mask: Mask, loc: Loc) -> None:
        if not expr.reads_memory:
            return
        if isinstance(expr, Load):
            self.note(expr, "read", f"{expr.dtype.bytes}-byte load", expr.dtype.bytes, mask, loc)
        elif isinstance(expr, Call):
            for element, mode, instruction, nbytes, lanes in _accesses_of(expr):
                self.note(element, mode, instruction, nbytes, mask & (lanes > _LANES), loc)
        if is_op(expr, "select"):
            test, *sides = expr.args
            self.search(test, mask, loc)
            for side, condition in zip(sides, (test, negate(test)), strict=True):
                self.search(side, self.narrowed(mask, condition) if side.reads_memory else mask, loc)
        else:
            for arg in expr.args[0].args if is_op(expr, "address") else expr.args:
                self.search(arg, mask, loc)

    def note(self, element: Load, mode: str, instruction: str, nbytes: int, mask: Mask, loc: Loc) -> None:
        tile = element.buffer.root
        if tile not in self.spans or not mask.any():
            return
        line, alignment = (loc.file, loc.line, mode), 1
        self.widest[line] = max(self.widest.get(line, 0), nbytes)
        if line in self.merged:
            nbytes = alignment = self.merged[line]
            instruction = f"{nbytes}-byte {'load' if mode == 'read' else 'store'}, merged by nvcc"
        key, taken, ideal, ways = (loc, self.names[tile], mode, instruction), None, None, None
        if (offsets := self.value(offset_of(element, self.context))) is not None:
            starts = (self.spans[tile].start + offsets * element.dtype.bytes) // alignment * alignment
            addresses = np.where(mask, starts, -1)[mask.any(1)]
            counts = (wavefronts(warp, nbytes) for warp in np.unique(addresses, axis=0))
            taken, ideal = max(counts, key=lambda count: (count[0] / max(count[1], 1), count[0]))
            ways = cdiv(taken, max(ideal, 1))
        if key not in self.found or (ways or math.inf) > (self.found[key].ways or math.inf):
            self.found[key] = SharedAccess(*key, taken, ideal, ways)


def _some_value(var: Var) -> int:
    """For a size or a scalar that a launch passes."""
    return int(min(max(var.lo, _MOST_ITERATIONS * WARP), var.hi)) if not var.dtype.is_float else 0


def _accesses_of(call: Call) -> Iterator[tuple[Load, str, str, int, int]]:
    """(element, mode, instruction, bytes, lanes). Barriers, TMA and descriptors do not go through the banks by lane."""
    name, template = call.helper.name, call.template.strip("<>")
    for position, arg in enumerate(call.args):
        if not (is_op(arg, "address") and isinstance(element := arg.args[0], Load)):
            continue
        if match := re.fullmatch(r"(ld|st)matrix_x(\d)(_transposed)?", name):
            instruction = f"{match[1]}matrix.x{match[2]}{'.trans' if match[3] else ''}"
            yield element, "read" if match[1] == "ld" else "write", instruction, CHUNK, 8 * int(match[2])
        elif call.helper is library.CP_ASYNC:
            yield element, "write", f"{template}-byte cp.async", int(template), WARP
        elif nbytes := _VECTOR_BYTES.get(template):
            is_write = not any(is_op(earlier, "address") for earlier in call.args[:position])
            mode, noun = ("write", "store") if is_write else ("read", "load")
            yield element, mode, f"{nbytes}-byte {noun}", nbytes, WARP
        elif re.match(r"(atom|red|ld|st)_shared|compare_and_swap", name):
            yield element, "atomic", f"{element.dtype.bytes}-byte atomic", element.dtype.bytes, WARP
