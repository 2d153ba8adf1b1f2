"""Moves between registers, and between address spaces."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilec.sim.decode import Op, lanewise, translates
from tilec.sim.lanes import UNSIGNED, blend, spread
from tilec.sim.machine import Step, Strand
from tilec.sim.memory import OFFSET_MASK, RANK_SHIFT, WINDOW_SHIFT, WINDOWS, address_of, as_pieces
from tilec.sim.owned import Owned
from tilec.sim.syntax import TYPE_BITS, Operand

# Clocks advance with the instructions run. Each name's value is the shift of the part that it reads.
_CLOCKS = {"%clock": 0, "%clock64": 0, "%clock_hi": 32, "%globaltimer": 0, "%globaltimer_lo": 0, "%globaltimer_hi": 32}


@translates("mov")
def _move(op: Op) -> Step:
    (kind,), (target, source) = op.types, op.operands
    if kind == "b128":
        return _move_halves(op)
    if isinstance(source, tuple) and len(source) > 1:
        return _pack(op, TYPE_BITS[kind])
    if isinstance(target, tuple) and len(target) > 1:
        return _unpack(op, TYPE_BITS[kind])
    (d,), ones = op.targets(target), (1 << TYPE_BITS[kind]) - 1
    if isinstance(source, str) and source in _CLOCKS:
        shift = _CLOCKS[source]
        return lambda strand: strand.registers.__setitem__(d, strand.warp.launch.instructions >> shift & ones)
    (a,) = op.sources(source, kind)
    if op.bits(a) != op.bits(d):
        return lanewise(op, lambda value: value, [kind], kind)

    def step(strand: Strand) -> None:
        registers = strand.registers
        value = registers[d] = registers[a]
        if value.__class__ is Owned:  # ptxas gives both names one register, so this is no access
            value.owner.slots.add(d)

    return step


def halves(op: Op, operand: Operand) -> list[int]:
    """The slots of a 128-bit value: a register of that size is kept as two of 64 bits."""
    if isinstance(operand, tuple) and len(operand) == 2:
        return op.sources(operand, "b64")
    if not isinstance(operand, str) or (variable := op.variable(operand)) is None:
        raise op.unsupported("with such operands")
    return [op.storage.slot((variable, half), 64) for half in range(2)]


def _move_halves(op: Op) -> Step:
    targets, sources = (halves(op, operand) for operand in op.operands)
    op.written += targets

    def step(strand: Strand) -> None:
        for d, a in zip(targets, sources, strict=True):
            strand.registers[d] = strand.registers[a]

    return step


def _pack(op: Op, bits: int) -> Step:
    part = bits // len(op.operands[1])  # type: ignore[arg-type]
    d, parts, unsigned = op.target(op.operands[0]), op.sources(op.operands[1], f"b{part}"), UNSIGNED[bits]

    def step(strand: Strand) -> None:
        registers = strand.registers
        values = [registers[slot] for slot in parts]
        packed = 0
        for value in reversed(values):
            if value.__class__ is not int:
                registers[d] = as_pieces(values, part).view(unsigned)
                return
            packed = packed << part | value
        registers[d] = packed

    return step


def _unpack(op: Op, bits: int) -> Step:
    count = len(op.operands[0])  # type: ignore[arg-type]
    part = bits // count
    parts, a, unsigned = op.targets(op.operands[0], part), op.source(op.operands[1], op.types[0]), UNSIGNED[part]

    def step(strand: Strand) -> None:
        registers = strand.registers
        value = registers[a]
        if value.__class__ is int:
            for index, slot in enumerate(parts):
                registers[slot] = value >> index * part & (1 << part) - 1
        else:
            for slot, row in zip(parts, value.view(unsigned).reshape(-1, count).T.copy(), strict=True):
                registers[slot] = row

    return step


@translates("selp")
def _select(op: Op) -> Step:
    (kind,), (p, flip) = op.types, op.predicate(op.operands[3])
    d, a, b = op.target(op.operands[0]), op.source(op.operands[1], kind), op.source(op.operands[2], kind)
    bits = TYPE_BITS[kind]

    def step(strand: Strand) -> None:
        registers = strand.registers
        mask = (registers[p] ^ flip) & strand.mask
        if mask and mask != strand.mask:
            registers[d] = blend(mask, registers[a], registers[b], bits)
        else:
            value = registers[d] = registers[a if mask else b]
            if value.__class__ is Owned:
                value.owner.slots.add(d)

    return step


def _offset_by(op: Op, distance: Callable[[Strand], int]) -> Step:
    bits = TYPE_BITS[op.types[0]]
    d, a = op.target(op.operands[0]), op.source(op.operands[1], op.types[0])

    def step(strand: Strand) -> None:
        result = strand.registers[a] + distance(strand) % (1 << bits)
        strand.registers[d] = result % (1 << bits) if result.__class__ is int else result

    return step


@translates("cvta")
def _convert_address(op: Op) -> Step:
    sign, space = -1 if op.take("to") else 1, op.space().partition(":")[0]
    if space == "param":
        return _offset_by(op, lambda strand: sign * address_of(strand.warp.launch.parameters))
    window = WINDOWS.get(space, 0)
    return _offset_by(op, lambda strand: sign * window)


@translates("isspacep")
def _is_in_space(op: Op) -> Step:
    window = WINDOWS.get(op.space().partition(":")[0], 0) >> WINDOW_SHIFT
    return lanewise(op, lambda address: address >> WINDOW_SHIFT == window, ["u64"], "pred")


@translates("mapa")
def _map_to_block(op: Op) -> Step:
    op.space()
    (kind,), bits = op.types, TYPE_BITS[op.types[0]]
    d, a, b = op.target(op.operands[0]), op.source(op.operands[1], kind), op.source(op.operands[2])
    keep = (1 << bits) - 1 ^ 0xFFFFFFFF ^ OFFSET_MASK

    def step(strand: Strand) -> None:
        address, rank = strand.registers[a], strand.registers[b]
        if rank.__class__ is not int:
            rank = spread(rank, bits)
        strand.registers[d] = address & keep | (rank & 0xFF) << RANK_SHIFT

    return step


@translates("getctarank")
def _block_of_address(op: Op) -> Step:
    op.space()
    return lanewise(op, lambda address: (address >> RANK_SHIFT & 0xFF).astype(np.uint32), op.types, "u32")


@translates("createpolicy")
def _cache_policy(op: Op) -> Step:
    op.modifiers.clear()
    d = op.target(op.operands[0])
    return lambda strand: strand.registers.__setitem__(d, 0)
