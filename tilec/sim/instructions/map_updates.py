"""Tensor maps that a kernel rewrites: tensormap.replace, and the fences without which TMA keeps the old map."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tilec.sim.decode import SCOPES, Op, translates
from tilec.sim.faults import AccessError, RaceError
from tilec.sim.instructions.loads import observe
from tilec.sim.lanes import ALL_LANES, LANES, Array, first_lane, in_lane, indices_of, lanes_of
from tilec.sim.machine import Step, Strand, Wait, Warp
from tilec.sim.memory import Access, address_of, locate
from tilec.sim.races import Actor, Kind, mention
from tilec.sim.syntax import Instruction
from tilec.sim.tensormap import FIELDS, MAP_BYTES, replaced_bits

_WORD_OFFSETS = LANES.astype(np.uint64) * 4


@dataclass(frozen=True, slots=True)
class _Fence:
    threads: Array  # the agents that ran it
    serial: int
    covers: Array  # for each agent, up to which serial it passes writes on


@dataclass(slots=True)
class _Fences:
    """A block's."""

    releases: list[_Fence] = field(default_factory=list)
    acquires: dict[int, list[_Fence]] = field(default_factory=dict)  # by the map's address


def _fence(warp: Warp, instruction: Instruction, mask: int, covers: Array) -> _Fence:
    return _Fence(warp.clock.base + indices_of(mask), warp.clock.timeline.stamp(instruction, warp), covers)


def _covered(fences: list[_Fence], known: Array) -> Array:
    """What those fences pass on that are ordered before a thread with this knowledge."""
    covers, heard = np.zeros_like(known), set[bytes]()
    for fence in reversed(fences):
        if (who := fence.threads.tobytes()) not in heard and known[fence.threads].max() >= fence.serial:
            heard.add(who)  # their earlier fences cover less
            np.maximum(covers, fence.covers, out=covers)
    return covers


def _released(warp: Warp, known: Array) -> Array:
    return _covered([fence for block in warp.block.cluster.blocks for fence in block.unit(_Fences).releases], known)


def _release(warp: Warp, instruction: Instruction, mask: int) -> None:
    warp.block.unit(_Fences).releases.append(_fence(warp, instruction, mask, warp.clock.seen_by(mask)[0]))


def _whole_map(warp: Warp, space: str, address: int) -> Access:
    if address % MAP_BYTES:
        raise AccessError(f"misaligned: a tensor map that is changed lies at {address:#x}, which is off 128 bytes")
    return locate(warp, space, _WORD_OFFSETS + np.uint64(address), 0, 4, ALL_LANES)[0]


def _write(warp: Warp, instruction: Instruction, access: Access, words: Array) -> None:
    access.require_writable()
    observe(warp, instruction, access, Kind.WRITE, words)
    access.write(words)


@translates("tensormap.replace")
def _replace(op: Op) -> Step:
    op.ignore("tile", "b1024")
    name, space, (slot, offset) = op.take(*FIELDS), op.space(), op.address(op.operands[0])
    if not name:
        raise op.unsupported("for this field")
    dim = op.immediate(op.operands[1]) if len(op.operands) == 3 else 0
    source, instruction = op.source(op.operands[-1], op.types[-1]), op.instruction

    def step(strand: Strand) -> None:
        warp = strand.warp
        for lane in lanes_of(strand.mask):
            address = in_lane(strand.registers[slot], lane) + offset
            _whole_map(warp, space, address)
            for word, mask, bits in replaced_bits(name, dim, in_lane(strand.registers[source], lane)):
                (access,) = locate(warp, space, address, 4 * word, 4, 1 << lane)
                _write(warp, instruction, access, access.read() & np.uint32(mask ^ 0xFFFFFFFF) | np.uint32(bits))

    return step


def _size_is_a_maps(op: Op) -> None:
    if op.immediate(op.operands[-1]) != MAP_BYTES:
        raise op.unsupported(f"with a size other than {MAP_BYTES}")


@translates("tensormap.cp_fenceproxy", blocking=True)
def _publish(op: Op) -> Step:
    op.ignore("global", "shared::cta", "tensormap::generic", "release", "sync", "aligned", *SCOPES)
    _size_is_a_maps(op)
    places, instruction = [op.address(operand) for operand in op.operands[:2]], op.instruction

    def step(strand: Strand) -> Wait | None:
        if wait := strand.gather():
            return wait
        strand.require_whole_warp()
        warp = strand.warp
        to, origin = (in_lane(strand.registers[slot], first_lane(strand.mask)) + offset for slot, offset in places)
        copy = _whole_map(warp, "shared", origin)
        observe(warp, instruction, copy, Kind.READ)
        _write(warp, instruction, _whole_map(warp, "global", to), copy.read())
        warp.clock.sync(ALL_LANES)
        _release(warp, instruction, ALL_LANES)
        return None

    return step


@translates("fence.proxy.tensormap::generic")
def _proxy_fence(op: Op) -> Step:
    op.ignore(*SCOPES)
    instruction = op.instruction
    if op.take("release", "acquire") == "release":
        return lambda strand: _release(strand.warp, instruction, strand.mask)
    _size_is_a_maps(op)
    slot, offset = op.address(op.operands[0])

    def step(strand: Strand) -> None:
        warp, mask = strand.warp, strand.mask
        fence = _fence(warp, instruction, mask, _released(warp, warp.clock.seen_by(mask)[0]))
        for address in {in_lane(strand.registers[slot], lane) + offset for lane in lanes_of(mask)}:
            warp.block.unit(_Fences).acquires.setdefault(address, []).append(fence)

    return step


def use_map(address: int, lane: int, actor: Actor) -> None:
    """Checks that a copy sees all that the cluster has written to its map, and keeps the map until the copy is over."""
    warp = actor.warp
    parameters = warp.launch.parameters
    if 0 <= address - address_of(parameters) < len(parameters):
        return
    (access,) = locate(warp, "generic", _WORD_OFFSETS + np.uint64(address), 0, 4, ALL_LANES)
    if access.memory.block is not None:
        raise AccessError(
            "a copy's tensor map lies in shared memory; only tensormap.cp_fenceproxy reads one from there"
        )
    if shadow := warp.block.cluster.shadow(access.memory):
        known = actor.clock[0]
        acquired = _covered(warp.block.unit(_Fences).acquires.get(address, []), known)
        for serial, agent in shadow.last_writes(access):
            if serial > acquired[agent]:
                raise _stale(access, warp, lane, serial, serial <= _released(warp, known)[agent])
        shadow.enter(access, actor, Kind.MAP)
    if history := warp.launch.history(access.memory):
        history.visit(access, actor, Kind.MAP)


def _stale(access: Access, warp: Warp, lane: int, serial: int, is_released: bool) -> RaceError:
    write, writer = warp.clock.timeline.author(serial)
    advice = (
        "The issuing thread must run fence.proxy.tensormap::generic.acquire on the map, after the writer's release."
        if is_released
        else "The writer must run fence.proxy.tensormap::generic.release, and then a barrier if another thread copies."
    )
    return RaceError(
        f"missing tensor map fence: lane {lane} of {warp} may copy through the old map at "
        f"{access.memory.describe(access.origin + access.pattern.start)}, which {writer} has changed",
        None,
        *mention("The change is", write),
        advice,
    )
