"""Lowers a parallel loop to each thread's own iterations, with fragments indexed by register."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from tilec.backends.addresses import is_inside
from tilec.backends.matrices import lower_as_matrices
from tilec.backends.shuffles import lower_as_shuffles
from tilec.backends.state import Site, lower_instruction, unrolled
from tilec.backends.vectors import WIDEST, vectorise
from tilec.inference.uses import fragment_uses, registers_used, table_lookup
from tilec.ir.explicit import CpAsync
from tilec.ir.expr import TRUE, Expr, Load, Var, all_of, cast, conjuncts, eq, le, lt
from tilec.ir.stmt import (
    Atomic,
    Block,
    Extern,
    For,
    Parallel,
    Print,
    Stmt,
    Store,
    guarded,
    substitute,
    touched,
    transform,
    written,
)

MOST_UNROLLED = 32  # iterations of a loop that names no registers


def lower_parallel(loop: Parallel, site: Site) -> Block:
    layout, loc = loop.layout, loop.loc
    assert layout is not None
    if (shuffles := lower_as_shuffles(loop, site)) is not None:
        return shuffles
    body_at = _thread_body(loop, site)
    if (matrices := lower_as_matrices(loop, body_at, site)) is not None:
        return matrices
    first = layout.register_digits[0] if layout.register_digits else None
    width = math.gcd(first.extent, WIDEST) if first and first.step == 1 else 1
    iterations = layout.registers // width

    def vector(iteration: Expr) -> Block:
        lane = Var.counter("v", width)
        block = vectorise(body_at(site.thread, iteration * width + lane), lane, width, site, loc, loop.asynchronous)
        return transform(
            block, lambda s: lower_instruction(s, site, lambda inner, _: inner) if isinstance(s, CpAsync) else [s]
        )

    if iterations <= MOST_UNROLLED or any(buffer.scope == "fragment" for buffer in touched([loop])):
        lowered = unrolled("r", iterations, vector, loc)
        return guarded(_common_bounds(loop, body_at, site), lowered, loc)
    (rolled,) = unrolled("r", iterations, vector, loc, "serial")
    assert isinstance(rolled, For)
    return (replace(rolled, unroll_factor=8),)


def _common_bounds(loop: Parallel, body_at: Callable[[Expr, Expr], Block], site: Site) -> Expr:
    """The bounds tests that all of a thread's atomics share. ptxas would branch around each atomic by itself."""
    if not (len(loop.body) == 1 and isinstance(loop.body[0], Atomic) and loop.layout and loop.layout.registers > 1):
        return TRUE
    register = Var.counter("register", loop.layout.registers)
    match body_at(site.thread, register):
        case (Atomic(place=place),):
            tests = conjuncts(is_inside(place))
            return all_of(test for test in tests if register not in test.variables and not test.reads_memory)
    return TRUE


def _thread_body(loop: Parallel, site: Site) -> Callable[[Expr, Expr], Block]:
    """The loop's body as a function of the thread and of the register of its layout."""
    layout, context = loop.layout, site.context
    assert layout is not None
    places = {}
    for use in fragment_uses(loop, site.parents):
        held = context.fragment_layout(use.buffer, site.threads.size)
        table = None if held is None else registers_used(use, loop, layout, held)
        assert table is not None and use.counters is not None, use
        places[use.stmt, Load(use.buffer, use.indices)] = table, use.counters
    writes_registers = any(buffer.scope == "fragment" for buffer in written([loop]))
    overhangs = layout.overhangs

    def body_at(thread: Expr, register: Expr) -> Block:
        def by_register(stmt: Stmt) -> Stmt:
            def rule(expr: Expr) -> Expr:
                if not isinstance(expr, Load) or expr.buffer.scope != "fragment":
                    return expr
                table, counters = places[stmt, expr]
                position, stride = register, layout.registers
                for var, extent in counters.items():
                    position, stride = position + cast(var, register.dtype) * stride, stride * extent
                return context.registers_of(expr.buffer)[table_lookup(table, position),]

            return stmt.map_operands(lambda expr: expr.rewrite(rule)).map_blocks(lambda block: map(by_register, block))

        indices = [var * 0 + index for var, index in zip(loop.vars, layout.element(thread, register), strict=True)]
        body = substitute(map(by_register, loop.body), dict(zip(loop.vars, indices, strict=True)))
        is_owner = all_of(eq(digit, 0) for digit in layout.replica_digits(thread))
        if writes_registers and is_owner != TRUE:
            body, is_owner = transform(body, lambda stmt: _by_owner(stmt, is_owner)), TRUE
        inside = [test for index, n in zip(indices, loop.shape, strict=True) for test in (le(0, index), lt(index, n))]
        return guarded(all_of([is_owner, *(inside if overhangs else [])]), body, loop.loc)

    return body_at


def _by_owner(stmt: Stmt, is_owner: Expr) -> Block:
    """Every replica keeps its registers up to date, but only the first changes anything else."""
    is_shared_effect = isinstance(stmt, Atomic | Print | Extern | CpAsync) or (
        isinstance(stmt, Store) and stmt.place.buffer.scope != "local"
    )
    return guarded(is_owner, [stmt], stmt.loc) if is_shared_effect and not stmt.binds else (stmt,)
