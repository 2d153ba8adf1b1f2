"""Lowers the atoms that a program issues itself, to the instructions that T.gemm uses."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilec.backends import descriptors, library, mma, wgmma
from tilec.backends.addresses import registers_of
from tilec.backends.calls import engine_pointer, pointer, run
from tilec.backends.loops import lower_parallel
from tilec.backends.matrices import matrix_instruction
from tilec.backends.state import Site, lower_instruction, unrolled
from tilec.errors import Loc
from tilec.hardware.mma import MMA_N
from tilec.hardware.targets import WARP
from tilec.ir import explicit as ir
from tilec.ir.buffer import Buffer, Region
from tilec.ir.context import Context, Threads
from tilec.ir.expr import ZERO, Expr, Load, Var
from tilec.ir.stmt import Block, Let, Stmt, parallel, store

WORD = 4  # bytes


def register(operand: Region, number: Expr, context: Context) -> Load:
    return registers_of(operand.buffer, context)[number,]


@lower_instruction.register
def _role_warp(stmt: ir.RoleWarp, site: Site, _: Any) -> Block:
    return (Let(stmt.result, site.warp, loc=stmt.loc),)


@lower_instruction.register
def _move_atoms(stmt: ir.MoveAtoms, site: Site, _: Any) -> Block:
    context, layout, loc, array = site.context, stmt.layout, stmt.loc, stmt.registers.buffer
    held = Buffer.new(f"{array.name}_atoms", layout.shape, array.dtype, "fragment", loc)
    context.fragments[held] = layout

    def element(at: tuple[Var, ...]) -> list[Stmt]:
        place = stmt.matrix.at(at)
        if stmt.atom_shape is not None:
            (row, column), (rows, columns) = at, stmt.atom_shape
            place = stmt.matrix.at((row // rows, column // columns, row % rows, column % columns))
        return [store(place, held[at], loc) if stmt.is_store else store(held[at], place, loc)]

    emitter = replace(site, threads=Threads(0, layout.threads), warp=stmt.warp % (layout.threads // WARP))
    moved = lower_parallel(replace(parallel(layout.shape, element, loc), layout=layout), emitter)
    own, theirs = register(held.whole(), ZERO, context), register(stmt.registers, stmt.first, context)
    if stmt.is_store:
        return *_copy_registers(own, theirs, layout.registers, loc), *moved
    return *moved, *_copy_registers(theirs, own, layout.registers, loc)


def _copy_registers(dst: Load, src: Load, count: int, loc: Loc) -> Block:
    """Narrow elements move as the words that they are packed in."""
    per_word = max(1, WORD // dst.dtype.bytes)

    def one(number: Expr) -> Block:
        to, source = (side.buffer[side.args[0] + number * per_word,] for side in (dst, src))
        if per_word == 1:
            return (store(to, source, loc),)
        return (run(library.COPY_VECTOR(pointer(to), pointer(source), template=library.VECTOR_TYPES[WORD]), loc),)

    return unrolled("r", count // per_word, one, loc)


@lower_instruction.register
def _mma_atom(stmt: ir.MmaAtom, site: Site, _: Any) -> Block:
    atom, context = stmt.atom, site.context
    instruction = mma.instruction(atom, stmt.a.buffer.dtype, stmt.b.buffer.dtype, stmt.c.buffer.dtype)
    return tuple(
        run(
            instruction(
                pointer(register(stmt.c, stmt.c_first + column * atom.m // WARP, context)),
                pointer(register(stmt.a, stmt.a_first, context)),
                pointer(register(stmt.b, stmt.b_first + column * atom.k // WARP, context)),
            ),
            stmt.loc,
        )
        for column in range(0, stmt.columns, MMA_N)
    )


@lower_instruction.register
def _load_matrices(stmt: ir.LoadMatrices, site: Site, _: Any) -> Block:
    instruction = matrix_instruction(False, stmt.count, stmt.transposed)
    return (run(instruction(pointer(stmt.dst), pointer(stmt.row)), stmt.loc),)


@lower_instruction.register
def _set_descriptor(stmt: ir.SetDescriptor, site: Site, _: Any) -> Block:
    corner = engine_pointer(stmt.tile.at(()))
    value = descriptors.descriptor(corner, stmt.panel, stmt.leading, stmt.stride, stmt.reader)
    return (store(stmt.place, value, stmt.loc),)


@lower_instruction.register
def _move_descriptor(stmt: ir.MoveDescriptor, site: Site, _: Any) -> Block:
    return (store(stmt.descriptor, descriptors.moved(stmt.descriptor, stmt.nbytes), stmt.loc),)


@lower_instruction.register
def _wgmma_atom(stmt: ir.WgmmaAtom, site: Site, _: Any) -> Block:
    if isinstance(stmt.a, Region):
        a = pointer(register(stmt.a, stmt.a_offset, site.context))
    else:
        a = descriptors.moved(stmt.a, stmt.a_offset)
    result = pointer(register(stmt.c, stmt.c_first, site.context))
    return (
        run(
            wgmma.instruction(stmt.form)(result, a, descriptors.moved(stmt.b, stmt.b_offset), stmt.accumulates),
            stmt.loc,
        ),
    )


@lower_instruction.register
def _wgmma_fence(stmt: ir.WgmmaFence, site: Site, _: Any) -> Block:
    return (run(library.WGMMA_FENCE(), stmt.loc),)


@lower_instruction.register
def _pin_registers(stmt: ir.PinRegisters, site: Site, _: Any) -> Block:
    array = stmt.registers.buffer
    is_used = array.scope == "local" or array in site.context.fragments
    return (wgmma.pin(array, site.context, stmt.loc),) if is_used else ()
