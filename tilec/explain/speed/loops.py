"""Ties the machine code to the program: its innermost loops to Python's, and its instructions to the roles."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from tilec.errors import Loc
from tilec.explain.facts import KernelFacts
from tilec.explain.opcodes import assembly_of, calls_in
from tilec.explain.replay import Watched
from tilec.explain.speed.facts import HotLoop, LineCount
from tilec.explain.speed.sass import Function, Instruction, Loop, Place
from tilec.ir.expr import as_int
from tilec.ir.stmt import LOOPS, For, Stmt, walk, walk_paths

_LONGEST_SPIN = 12  # instructions of a loop that only polls
_WORK = ("tensor core", "TMA", "global memory", "float", "SFU")  # which nvcc does not share out between roles
# Instructions that ptxas neither merges nor splits, in SASS and in PTX. Their number tells how far it has unrolled.
_ANCHORS = {r"\w*MMA": r"mma|wgmma\.mma_async|tcgen05\.mma", "UTMALDG": r"cp\.async\.bulk\.tensor\.\dd\.shared"}


def hot_loops(code: Function, kernel: KernelFacts, watched: Watched) -> tuple[HotLoop, ...]:
    """Where nvcc has made several loops of one, as for the remainder of an unrolled one, the longest."""
    statements = list(walk(watched.lowered.body))
    locs = {_place(stmt.loc): stmt.loc for stmt in reversed(statements)}
    written: list[Stmt] = [stmt for stmt in statements if isinstance(stmt, LOOPS) and not _is_unrolled(stmt)]
    working = [loop for loop in code.loops() if not _spins(code, loop)]
    roles, peaks = _roles(code, kernel), live_registers(code, kernel)

    def counted(loop: Loop, source: Stmt | None) -> HotLoop:
        instructions = code.of(loop)
        by_line: defaultdict[Loc | None, list[Instruction]] = defaultdict(list)
        for instruction in instructions:
            by_line[locs.get(instruction.place) if instruction.place else None].append(instruction)
        role, live = roles.get(loop.head, kernel.roles[0].name), max(x.live_registers for x in instructions)
        lines = sorted(by_line, key=lambda loc: loc.line if loc else math.inf)
        return HotLoop(
            loc=source.loc if source else kernel.loc,
            role=role,
            unrolled=_unrolled(instructions, source) if source else 1,
            instructions=len(instructions),
            conditional=sum(not code.dominates(at, loop.latch) for at in loop.body),
            live_registers=min(live, peaks.get(role, live)),
            units=_units(instructions),
            lines=tuple(LineCount(loc, _units(by_line[loc])) for loc in lines),
            is_whole_kernel=source is None,
        )

    if not working:
        last = max((at for at in code.dominators if code.instructions[at].opcode == "EXIT"), default=0)
        return (counted(Loop(0, last, frozenset(at for at in code.dominators if at <= last)), None),)
    found: dict[tuple[str, Loc], HotLoop] = {}
    for loop in sorted(working, key=lambda loop: len(loop.body)):
        is_innermost = not any(other is not loop and other.head in loop.body for other in working)
        if is_innermost and (source := _source_of(code.of(loop), written)):
            hot = counted(loop, source)
            found[hot.role, hot.loc] = hot
    order = [role.name for role in kernel.roles]
    return tuple(sorted(found.values(), key=lambda loop: (order.index(loop.role), loop.loc.line)))


def live_registers(code: Function, kernel: KernelFacts) -> dict[str, int]:
    """To nvdisasm an accumulator that starts unset is live from the entry on, even in a role that never reaches it."""
    own: defaultdict[str, list[Instruction]] = defaultdict(list)
    for at, role in _roles(code, kernel).items():
        own[role].append(code.instructions[at])
    return {
        role: min(max(x.live_registers for x in part), max(x.registers_reached for x in part))
        for role, part in own.items()
    }


def _place(loc: Loc) -> Place:
    return loc.file, loc.line


def _units(instructions: Iterable[Instruction]) -> dict[str, int]:
    return dict(Counter(instruction.unit for instruction in instructions).most_common())


def _is_unrolled(stmt: Stmt) -> bool:
    return (
        isinstance(stmt, For) and stmt.kind != "serial" and not stmt.unroll_factor and as_int(stmt.extent) is not None
    )


def _spins(code: Function, loop: Loop) -> bool:
    return len(loop.body) <= _LONGEST_SPIN and not any(x.unit in (*_WORK, "shared memory") for x in code.of(loop))


def _source_of(instructions: list[Instruction], loops: list[Stmt]) -> Stmt | None:
    """The loop whose own lines, without those of the loops inside it, have the most of these instructions."""
    counts = Counter(instruction.place for instruction in instructions)

    def score(loop: Stmt) -> int:
        own = (stmt for stmt, parents in walk_paths(loop.blocks[0]) if not any(x in loops for x in (stmt, *parents)))
        return sum(counts[place] for place in {_place(stmt.loc) for stmt in (loop, *own)})

    # A peeled iteration gives the outer loop the same lines, so an innermost one counts double.
    return max(loops, key=lambda loop: score(loop) * (1 if set(walk(loop.blocks[0])) & set(loops) else 2), default=None)


def _unrolled(instructions: list[Instruction], loop: Stmt) -> int | None:
    for in_sass, in_ptx in _ANCHORS.items():
        expected = 0
        for stmt, parents in walk_paths(loop.blocks[0]):
            if not stmt.blocks:
                repeats = math.prod(as_int(parent.extent) or 1 for parent in parents if isinstance(parent, For))
                opcodes = (opcode for call in calls_in((stmt,)) for opcode in assembly_of(call))
                expected += repeats * sum(bool(re.match(in_ptx, opcode)) for opcode in opcodes)
        present = sum(bool(re.match(in_sass, instruction.opcode)) for instruction in instructions)
        if expected and present and present % expected == 0:
            return present // expected
    return None


def _roles(code: Function, kernel: KernelFacts) -> dict[int, str]:
    """Each role's code lies behind a branch of its own. So an instruction is a role's if all the work behind one of
    its dominators is, and the line of a GEMM, copy or loop tells whose work that is.
    """
    if len(kernel.roles) == 1:
        return dict.fromkeys(code.dominators, kernel.roles[0].name)
    doers: defaultdict[tuple[Place | None, bool], set[str]] = defaultdict(set)
    for op in kernel.operations:
        doers[_place(op.loc), "mma" in op.method].add(op.role)
    leading_to: defaultdict[str, int] = defaultdict(int)  # masks of the dominators of each role's work
    for at, mask in code.dominators.items():
        instruction = code.instructions[at]
        roles = doers[instruction.place, instruction.unit == "tensor core"]
        if instruction.unit in _WORK and len(roles) == 1:
            leading_to[next(iter(roles))] |= mask
    found: dict[int, str] = {}
    for role, own in leading_to.items():
        others = functools.reduce(int.__or__, (mask for other, mask in leading_to.items() if other != role), 0)
        found |= {at: role for at, mask in code.dominators.items() if mask & own & ~others}
    return found
