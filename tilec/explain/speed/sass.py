"""Reads a cubin's instructions with their source lines and live registers, and finds its loops."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilec.errors import ToolchainError
from tilec.hardware.targets import MAX_REGISTERS
from tilec.math import round_up
from tilec.toolchain import file_names, nvcc
from tilec.toolchain.tools import MissingToolError

Place = tuple[str, int]
_WIDEST_OPERAND = 4  # registers, aligned, of which the first is named; but for an MMA's, which others name too
_SECTION = re.compile(r"^\s*\.section\s+\.text\.([^,\s]+).*", re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
_LIVE = re.compile(r"^\s*/\*([0-9a-f]+)\*/.*// \|\s*(\d*)", re.MULTILINE)
_LABEL = re.compile(r"\.L_x_\d+")
_OUTERMOST_FRAME = re.compile(r'\s*//## File "([^"]*)", line (\d+)$')
# The first that matches the start of an opcode.
_UNITS = {
    "tensor core": r"\w*MMA",
    "TMA": r"UTMA(LDG|STG|REDG|PF)|UBLK",
    "tensor memory": r"LDTM|STTM|UTCCP",
    "barrier": r"SYNCS|BAR|WARPGROUP|WARPSYNC|DEPBAR|LDGDEPBAR|MEMBAR|FENCE|UTCBAR|UCGABAR|UTMA|ARRIVES|CCTL|ERRBAR",
    "shuffle": r"SHFL|VOTE|C?REDUX|MATCH",
    "shared memory": r"LDS|STS|ATOMS",
    "local memory": r"LDL|STL",
    "global memory": r"LDG|STG|ATOM|RED|LD\b|ST\b",
    "SFU": r"MUFU",
    "conversion": r"[FI]2[FI]|FRND",
    "move": r"MOV|IMAD\.MOV|CS2R|S2U?R|R2UR|LDC",
    "float": r"F(?!LO)|H[A-Z]+2|D(ADD|MUL|FMA|SETP|MNMX)",
    "uniform": r"U",
    "branch": r"BR[AX]|BSSY|BSYNC|BREAK|CALL|RET|EXIT|NOP|YIELD|ELECT|NANOSLEEP|ENDCOLLECTIVE",
    "integer": r"",
}


@functools.cache
def unit_of(opcode: str) -> str:
    """
    >>> [unit_of(opcode) for opcode in ("HGMMA.64x128x16.F32", "HFMA2.MMA", "LDGSTS.E.128", "IMAD.MOV.U32", "IMAD")]
    ['tensor core', 'float', 'global memory', 'move', 'integer']
    """
    return next(unit for unit, pattern in _UNITS.items() if re.match(pattern, opcode))


class Instruction(NamedTuple):
    opcode: str
    place: Place | None
    live_registers: int
    registers_reached: int  # one past the highest that it may touch
    successors: tuple[int, ...]

    @property
    def unit(self) -> str:
        return unit_of(self.opcode)


class Loop(NamedTuple):
    """By the positions of instructions."""

    head: int
    latch: int  # the last branch back to the head
    body: frozenset[int]


@dataclass(frozen=True)
class Function:
    instructions: tuple[Instruction, ...]

    @functools.cached_property
    def _predecessors(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.instructions]
        for at, instruction in enumerate(self.instructions):
            for successor in instruction.successors:
                found[successor].append(at)
        return found

    @functools.cached_property
    def dominators(self) -> dict[int, int]:
        """For each instruction that can be reached, a bit mask of those that lie on every path to it."""
        masks, is_settled = {0: 1}, False
        while not is_settled:
            is_settled = True
            for at in range(1, len(self.instructions)):
                if known := [masks[other] for other in self._predecessors[at] if other in masks]:
                    mask = functools.reduce(int.__and__, known) | 1 << at
                    is_settled &= masks.get(at) == mask
                    masks[at] = mask
        return masks

    def dominates(self, first: int, second: int) -> bool:
        return bool(self.dominators.get(second, 0) >> first & 1)

    def of(self, loop: Loop) -> list[Instruction]:
        return [self.instructions[at] for at in sorted(loop.body)]

    def loops(self) -> Iterator[Loop]:
        """The natural loops, less what ptxas has moved out of line, such as the retries of a wait."""
        edges = ((head, at) for at in self.dominators for head in self.instructions[at].successors)
        back = sorted(edge for edge in edges if self.dominates(*edge))
        for head, group in itertools.groupby(back, lambda edge: edge[0]):
            latches = [latch for _, latch in group]
            body, waiting = {head}, list(latches)
            while waiting:
                if (at := waiting.pop()) not in body and at in self.dominators:
                    body.add(at)
                    waiting += self._predecessors[at]
            end = next(at for at in itertools.count(head) if at + 1 not in body and at >= min(latches))
            latch = max(at for at in latches if at <= end)
            yield Loop(head, latch, frozenset(at for at in body if at <= end))


def read_functions(binary: nvcc.Binary) -> dict[str, Function]:
    """By entry. Empty without nvdisasm."""
    try:
        located = _sections(nvcc.listing(binary.cubin, "--print-line-info-inline"))
    except MissingToolError:
        return {}
    try:  # it gives only one of the two at a time
        counted = _sections(nvcc.listing(binary.cubin, "--life-range-mode=count"))
    except ToolchainError:  # nvdisasm 13 has no live ranges for CUDA 12's cubins before sm_100
        counted = {}
    return {name: _function(text, counted.get(name, ""), binary.paths) for name, text in located.items()}


def _sections(listing: str) -> dict[str, str]:
    _, *parts = _SECTION.split(listing)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _function(text: str, counted: str, paths: file_names.Paths) -> Function:
    live = {address: int(count or 0) for address, count in _LIVE.findall(counted)}
    labels: dict[str, int] = {}
    found: list[tuple[re.Match[str], Place | None]] = []
    place = None
    for line in text.splitlines():
        if frame := _OUTERMOST_FRAME.match(line):
            place = (file_names.path_of(frame[1], paths), int(frame[2])) if frame[1] in paths else None
        elif label := _LABEL.match(line):
            labels[label[0]] = len(found)
        elif match := _INSTRUCTION.match(line):
            found.append((match, place))
    instructions = []
    for at, (match, place) in enumerate(found):
        address, guard, opcode, operands = match.groups()
        # BRA.DIV leaves only when a warp has diverged, for a slow copy of the code that follows.
        jumps = opcode.startswith(("BRA", "BRX")) and ".DIV" not in opcode
        targets = [labels[name] for name in _LABEL.findall(operands)] if jumps else []
        is_conditional = guard or (opcode.startswith("BRA") and "," in operands)
        if is_conditional or not (jumps or opcode.startswith(("EXIT", "RET", "BPT"))):
            targets.append(at + 1)
        successors = tuple(target for target in targets if target < len(found))
        highest = max(map(int, re.findall(r"\bR(\d+)", operands)), default=0)
        reached = round_up(highest + 1, _WIDEST_OPERAND)
        instructions.append(Instruction(opcode, place, live.get(address, MAX_REGISTERS), reached, successors))
    return Function(tuple(instructions))
