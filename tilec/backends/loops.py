"""Lowers a parallel loop to each thread's own iterations, with fragments indexed by register."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from tilec.backends.addresses import is_inside
from tilec.backends.decoding import decode_by_tables
from tilec.backends.digits import RegisterDigits
from tilec.backends.divisions import may_divide_by_zero
from tilec.backends.matrices import lower_as_matrices
from tilec.backends.preloads import Preloader, spare_registers
from tilec.backends.shuffles import lower_as_shuffles
from tilec.backends.state import Site, lower_instruction, unrolled
from tilec.backends.transposed import lower_as_transposed_bytes
from tilec.backends.vectors import WIDEST, lower_vectorised, vectorise
from tilec.inference.uses import fragment_uses, registers_used, table_lookup
from tilec.ir.explicit import CpAsync
from tilec.ir.expr import TRUE, Expr, Load, Var, all_of, cast, conjuncts, eq, le, lt
from tilec.ir.stmt import (
    Atomic,
    Block,
    Extern,
    For,
    If,
    Let,
    Parallel,
    Print,
    Stmt,
    Store,
    guarded,
    read,
    reads_of,
    substitute,
    touched,
    transform,
    walk,
    written,
)

MOST_UNROLLED = 32  # iterations of a loop that names no registers
_Body = Callable[[Expr, Expr], Block]  # of a thread, and of a register of the layout


def lower_parallel(loop: Parallel, site: Site) -> Block:
    layout, loc = loop.layout, loop.loc
    assert layout is not None
    if (shuffles := lower_as_shuffles(loop, site)) is not None:
        return shuffles
    if (transposed := lower_as_transposed_bytes(loop, site)) is not None:
        return transposed
    body_at = _thread_body(loop, site)
    if (matrices := lower_as_matrices(loop, body_at, site)) is not None:
        return matrices
    first = layout.register_digits[0] if layout.register_digits else None
    width = math.gcd(first.extent, WIDEST) if first and first.step == 1 else 1
    iterations = layout.registers // width

    is_unrolled = iterations <= MOST_UNROLLED or any(buffer.scope == "fragment" for buffer in touched([loop]))
    loads: Block = ()
    if is_unrolled and any(buffer.dtype.bits == 8 and buffer.dtype.is_integer for buffer in read([loop])):
        loads, body_at = _decoded(loop, body_at, site)
    if is_unrolled and any(buffer.scope in ("global", "shared") for buffer in read([loop])):
        preloads, body_at = _preloaded(loop, body_at, site, iterations)
        loads += preloads

    def inner(stmt: Stmt) -> Block:
        if isinstance(stmt, CpAsync):
            return lower_instruction(stmt, site, lambda block, _: block)
        return lower_vectorised(stmt, site) if isinstance(stmt, For) and stmt.kind == "vectorized" else (stmt,)

    def vector(first: Expr) -> Block:
        lane = Var.counter("v", width)
        block = vectorise(body_at(site.thread, first + lane), lane, width, site, loc, loop.asynchronous)
        return transform(block, inner)

    if is_unrolled:
        grouped = _by_common_tests(loop, body_at, site, width, vector) if iterations > 1 else None
        return *loads, *(grouped or unrolled("r", iterations, lambda number: vector(number * width), loc))
    (rolled,) = unrolled("r", iterations, lambda number: vector(number * width), loc, "serial")
    assert isinstance(rolled, For)
    return (replace(rolled, unroll_factor=8),)


def _decoded(loop: Parallel, body_at: _Body, site: Site) -> tuple[Block, _Body]:
    """The lookups that run before all iterations, and the body that uses them."""
    assert loop.layout is not None
    register = Var.counter("register", loop.layout.registers)
    plain = body_at(site.thread, register)
    lookups, body = decode_by_tables(plain, register, site, loop.loc)
    return lookups, body_at if body is plain else lambda _, number: substitute(body, {register: number})


def _preloaded(loop: Parallel, body_at: _Body, site: Site, iterations: int) -> tuple[Block, _Body]:
    """The loads that run before all iterations, and the body that uses them."""
    assert loop.layout is not None
    register = Var.counter("register", loop.layout.registers)
    spare = spare_registers(loop, site) if iterations > 1 else 0
    preloader = Preloader(body_at(site.thread, register), register, site, loop.loc, spare, loop.asynchronous)
    if not preloader.arrays:
        return (), body_at
    return tuple(preloader.loads), lambda _, number: substitute(preloader.body, {register: number})


def _by_common_tests(loop: Parallel, body_at: _Body, site: Site, width: int, vector: Callable[[Expr], Block]) -> Block:
    """Runs together the atomics or scattered stores that pass the same tests. ptxas would branch around each by itself.

    Legal since iterations may run in any order. Each keeps its own tests, which the common ones then make needless.
    """
    assert loop.layout is not None
    if not any(buffer.scope == "global" for buffer in written([loop])):
        return ()
    register = Var.counter("register", loop.layout.registers)
    digits = RegisterDigits(register)
    lanes = digits.used_by(register % width)
    has_atomics = any(isinstance(stmt, Atomic) for stmt in walk(loop.body))
    body = body_at(site.thread, register)
    changed = written(body)
    common: list[Expr] = []
    outer: set[int] = set()
    for test in _needed_for_effects(body):
        is_steady = all(x.buffer.scope == "local" and x.buffer.root not in changed for x in reads_of(test))
        used = outer | digits.used_by(test)
        is_shared = used.isdisjoint(lanes) and (not used or digits.count(used | lanes) * 4 <= loop.layout.registers)
        if (
            is_steady
            and is_shared
            and (has_atomics or test.reads_memory)
            and not may_divide_by_zero(test, site.context)
        ):
            common.append(test)
            outer = used
    inner = digits.all - outer - lanes

    def group(number: Expr) -> Block:
        first = digits.register_at(outer, number)
        members = unrolled("r", digits.count(inner), lambda r: vector(first + digits.register_at(inner, r)), loop.loc)
        return guarded(all_of(common).substitute({register: first}), members, loop.loc)

    return unrolled("group", digits.count(outer), group, loop.loc) if all_of(common) != TRUE else ()


def _needed_for_effects(body: Block) -> list[Expr]:
    """Conditions without which the body does nothing, in terms of none of its own variables."""
    *bindings, last = body or (None,)
    if not all(isinstance(stmt, Let) for stmt in bindings):
        return []
    tests: list[Expr] = []
    if isinstance(last, If) and not last.otherwise:
        tests = [*conjuncts(last.condition), *_needed_for_effects(last.then)]
    elif isinstance(last, Store | Atomic):
        tests = conjuncts(is_inside(last.place))
    for binding in reversed(bindings):
        assert isinstance(binding, Let)
        tests = [test.substitute({binding.var: binding.value}) for test in tests if test.size < 100]
    return tests


def _thread_body(loop: Parallel, site: Site) -> _Body:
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
