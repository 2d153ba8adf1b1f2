"""Moves 8 x 16-byte matrices between shared memory and registers, where a loop's indices have that pattern."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tilec.backends import library
from tilec.backends.calls import Helper, helper, pointer, run
from tilec.backends.state import Site, unrolled
from tilec.backends.vectors import vectorise
from tilec.hardware.targets import WARP, Feature
from tilec.ir.buffer import Buffer
from tilec.ir.expr import ZERO, Expr, Load, Var, is_op
from tilec.ir.stmt import Block, Parallel, Store, reads_of
from tilec.layout.shared import CHUNK

WORD = 4  # bytes


def lower_as_matrices(loop: Parallel, body_at: Callable[[Expr, Expr], Block], site: Site) -> Block | None:
    assert loop.layout is not None
    stmt, loc = loop.body[0] if loop.body else None, loop.loc
    if len(loop.body) != 1 or not isinstance(stmt, Store) or not site.threads.are_whole():
        return None
    is_store = stmt.place.buffer.scope == "shared"
    tile = _shared_side(stmt, is_store)
    if tile is None or tile.dtype.bytes > WORD or (is_store and not site.context.target.has(Feature.STMATRIX)):
        return None
    per_word = WORD // tile.dtype.bytes
    if loop.layout.registers % per_word or site.context.row_run(tile.buffer) * tile.dtype.bytes != CHUNK:
        return None

    # A matrix is one register of a warp: eight rows of four lanes.
    words = loop.layout.registers // per_word
    row, column = Var.counter("row", 8), Var.counter("column", 4)
    word, part = Var.counter("word", words), Var.counter("part", per_word)
    within = part if per_word > 1 else ZERO
    generic = body_at(site.warp * WARP + row * 4 + column, word * per_word + within)
    if (
        len(generic) != 1
        or not isinstance(generic[0], Store)
        or (element := _shared_side(generic[0], is_store)) is None
    ):
        return None

    def runs_along(position: Expr) -> bool:
        *outer, start = *element.args[:-1], element.args[-1] - position
        # A ring's stage is a scalar of each thread. Anything else that is loaded may differ from lane to lane.
        is_still = all(
            index.variables.isdisjoint(position.variables) and not any(read.buffer.shape for read in reads_of(index))
            for index in (*outer, start)
        )
        return is_still and site.context.multiple(start) * tile.dtype.bytes % CHUNK == 0

    lane, zero = site.lane, site.lane * 0
    if runs_along(column * per_word + within):
        transposed, row_start = False, {row: lane % 8, column: zero, part: zero}
    elif per_word == 2 and runs_along(row):
        transposed, row_start = True, {row: zero, column: lane % 8 // 2, part: lane % 2}
    else:
        return None
    count = math.gcd(words, 4)
    instruction, size = matrix_instruction(is_store, count, transposed), count * per_word

    def group(number: Expr) -> Block:
        values = {**row_start, word: number * count + lane // 8 % count}
        address = pointer(Load(element.buffer, [index.substitute(values) for index in element.args]))
        v, array = Var.counter("v", size), Buffer.new(f"{tile.buffer.name}_matrices", (size,), tile.dtype, "local")
        (own,) = body_at(site.thread, number * size + v)
        assert isinstance(own, Store)
        if is_store:
            fill = vectorise((Store(array[v,], own.value, loc=loc),), v, size, site, loc)
            return *fill, run(instruction(address, pointer(array[0,])), loc)
        first = own.place.args[0] - v
        if isinstance(own.value, Load) and v not in first.variables and first.multiple % per_word == 0:
            return (run(instruction(pointer(own.place.buffer[first,]), address), loc),)
        value = array[v,] if isinstance(own.value, Load) else own.value.with_args([array[v,]])
        return run(instruction(pointer(array[0,]), address), loc), *vectorise(
            (Store(own.place, value, loc=loc),), v, size, site, loc
        )

    return unrolled("r", words // count, group, loc)


def _shared_side(stmt: Store, is_store: bool) -> Load | None:
    if is_store:
        return stmt.place if stmt.place.args else None
    source = stmt.value.args[0] if is_op(stmt.value, "cast") else stmt.value
    fills_registers = stmt.place.buffer.root.scope == "fragment"
    return (
        source
        if fills_registers and isinstance(source, Load) and source.buffer.scope == "shared" and source.args
        else None
    )


@functools.cache
def matrix_instruction(is_store: bool, count: int, transposed: bool) -> Helper:
    name = f"{'st' if is_store else 'ld'}matrix_x{count}{'_transposed' if transposed else ''}"
    opcode = f"{name[:8]}.sync.aligned.m8n8.x{count}{'.trans' if transposed else ''}.shared.b16"
    if is_store:
        source = f"""
        DEVICE void {name}(void* row, const void* from) {{
          const unsigned* words = (const unsigned*)from;
          asm volatile("{opcode} [%0], {library.operand_list(1, count)};"
                       :: "r"(shared_address(row)), {library.constraints("r", "words", count)} : "memory");
        }}"""
    else:
        source = f"""
        DEVICE void {name}(void* to, const void* row) {{
          unsigned* words = (unsigned*)to;
          asm volatile("{opcode} {library.operand_list(0, count)}, [%{count}];"
                       : {library.constraints("=r", "words", count)} : "r"(shared_address(row)) : "memory");
        }}"""
    return helper(source, library.SHARED_ADDRESS)
