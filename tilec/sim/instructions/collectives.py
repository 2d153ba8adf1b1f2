"""What the lanes of a warp do together: shuffles, votes, matches, reductions and elections."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, reduce

import numpy as np

from tilec.sim.decode import Op, translates
from tilec.sim.faults import ProtocolError
from tilec.sim.formats import F32, larger, smaller
from tilec.sim.instructions.integer import LOGIC
from tilec.sim.lanes import (
    ALL_LANES,
    LANES,
    WARP,
    Array,
    Value,
    blend,
    first_lane,
    in_lane,
    indices_of,
    lanes_of,
    mask_of,
    name_lanes,
    signed,
    spread,
)
from tilec.sim.machine import Step, Strand, Wait


def teams(strand: Strand, members: Value) -> dict[int, int]:
    """Each member mask that the active lanes name, with the lanes that name it."""
    named: dict[int, int] = {}
    if members.__class__ is int:
        named[members] = strand.mask
    else:
        for lane in lanes_of(strand.mask):
            mask = members.item(lane)
            named[mask] = named.get(mask, 0) | 1 << lane
    for mask, lanes in named.items():
        if lanes & ~mask:
            raise ProtocolError(f"the member mask {mask:#010x} leaves out {name_lanes(lanes & ~mask)}, which run it")
    return named


def _collective(op: Op, compute: Callable[[list[Value], int], tuple[Value, int]]) -> Step:
    """`d|p = compute(registers, team)` for each team, once all the lanes that the last operand names are here."""
    op.ignore("sync")
    (d, p), members = op.target_pair(op.operands[0]), op.source(op.operands[-1])
    bits = op.bits(d)

    def step(strand: Strand) -> Wait | None:
        registers = strand.registers
        named = teams(strand, registers[members])
        if wait := strand.gather(reduce(operator.or_, named)):
            return wait
        results = [(lanes, *compute(registers, mask & strand.mask)) for mask, lanes in named.items()]
        _, registers[d], registers[p] = results[0]
        for lanes, value, flags in results[1:]:
            registers[d], registers[p] = blend(lanes, value, registers[d], bits), blend(lanes, flags, registers[p], 1)
        return None

    return step


def _shuffle_sources(mode: str, b: Value, c: Value) -> tuple[Array, int]:
    """The lane from which each lane reads, and the mask of those whose source is in range."""
    b, c = spread(b, 32).astype(np.intp) & 31, spread(c, 32).astype(np.intp)
    segment = c >> 8 & 31
    bound = LANES & segment | c & 31 & ~segment
    source = {"up": LANES - b, "down": LANES + b, "bfly": LANES ^ b, "idx": LANES & segment | b & ~segment}[mode]
    valid = source >= bound if mode == "up" else source <= bound
    return np.where(valid, source, LANES), mask_of(valid)


_uniform_shuffle_sources = lru_cache(maxsize=1024)(_shuffle_sources)


@translates("shfl", blocking=True)
def _shuffle(op: Op) -> Step:
    mode, (a, b, c) = op.take("up", "down", "bfly", "idx"), map(op.source, op.operands[1:4])

    def compute(registers: list[Value], team: int) -> tuple[Value, int]:
        value, uniform = registers[a], registers[b].__class__ is registers[c].__class__ is int
        sources, valid = (_uniform_shuffle_sources if uniform else _shuffle_sources)(mode, registers[b], registers[c])
        if team != ALL_LANES:
            value = blend(team, value, ALL_LANES, 32)  # what a lane outside the team gives is not defined
        if value.__class__ is int:
            return value, valid
        if uniform and mode == "idx" and registers[c] == 31:
            return value.item(registers[b] & 31), valid
        return value.take(sources), valid

    return _collective(op, compute)


@translates("vote", blocking=True)
def _vote(op: Op) -> Step:
    verdicts: dict[str, Callable[[int, int], int]] = {
        "all": lambda yes, team: ALL_LANES * (yes == team),
        "any": lambda yes, team: ALL_LANES * (yes != 0),
        "uni": lambda yes, team: ALL_LANES * (yes in (0, team)),
        "ballot": lambda yes, team: yes,
    }
    verdict, (p, flip) = verdicts[op.take(*verdicts)], op.predicate(op.operands[1])
    return _collective(op, lambda registers, team: (verdict((registers[p] ^ flip) & team, team), 0))


@translates("match", blocking=True)
def _match(op: Op) -> Step:
    wants_all, a = op.take("any", "all") == "all", op.source(op.operands[1], op.types[0])

    def compute(registers: list[Value], team: int) -> tuple[Value, int]:
        values = spread(registers[a], 64)
        peers = (((values[:, None] == values) << LANES).sum(axis=1) & team).astype(np.uint32)
        agree = int(peers[first_lane(team)]) == team
        return team * agree if wants_all else peers, ALL_LANES * agree

    return _collective(op, compute)


@translates("redux", blocking=True)
def _reduce(op: Op) -> Step:
    functions: dict[str, Callable[[int, int], int]] = {"add": operator.add, "min": min, "max": max, **LOGIC}
    (kind,), name, a = op.types, op.take(*functions), op.source(op.operands[1], op.types[0])
    magnitudes, keeps_nan = op.take("abs"), op.take("NaN")

    def of_integers(registers: list[Value], team: int) -> tuple[Value, int]:
        values = [in_lane(registers[a], lane) for lane in lanes_of(team)]
        return reduce(functions[name], [signed(v, 32) for v in values] if kind == "s32" else values) & ALL_LANES, 0

    def of_floats(registers: list[Value], team: int) -> tuple[Value, int]:
        values = F32.decode(spread(registers[a], 32)[indices_of(team), None])
        result = reduce(smaller if name == "min" else larger, np.abs(values) if magnitudes else values)
        return F32.encode(result * np.nan if keeps_nan and np.isnan(values).any() else result).item(), 0

    return _collective(op, of_floats if kind == "f32" else of_integers)


@translates("elect", blocking=True)
def _elect(op: Op) -> Step:
    return _collective(op, lambda registers, team: (first_lane(team), team & -team))


@translates("activemask")
def _active_mask(op: Op) -> Step:
    d = op.target(op.operands[0])
    return lambda strand: strand.registers.__setitem__(d, strand.mask)


@translates("movmatrix", blocking=True)
def _transpose(op: Op) -> Step:
    op.ignore("sync", "aligned", "m8n8", "trans")
    d, a = op.target(op.operands[0]), op.source(op.operands[1])

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        matrix = spread(strand.registers[a], 32).view(np.uint16).reshape(8, 8)
        strand.registers[d] = matrix.T.reshape(2 * WARP).view(np.uint32)
        return None

    return step
