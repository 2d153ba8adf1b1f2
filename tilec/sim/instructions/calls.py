"""Passing values to and from device functions, and the two that the driver provides: printf and assert."""

from __future__ import annotations

import re
import struct
import sys
from collections.abc import Sequence

import numpy as np

from tilec.sim.decode import Op
from tilec.sim.faults import TrapError, UnsupportedError
from tilec.sim.lanes import first_lane, indices_of, lanes_of
from tilec.sim.machine import Step, Strand, Warp
from tilec.sim.memory import read_lane_bytes
from tilec.sim.syntax import Operand, Variable

_CONVERSION = re.compile(r"%([-+ #0]*)(\d*|\*)(\.\d*|\.\*)?(hh|h|ll|l|z)?([a-zA-Z%])")


def split_call(op: Op) -> tuple[str, list[Variable], list[Variable]]:
    """The callee, results and arguments of `call (results), name, (arguments)`."""
    operands: list[Operand] = [*op.operands] if isinstance(op.operands[0], tuple) else [(), *op.operands]
    results, name, arguments = [*operands, ()][:3]

    def parameters(operand: Operand) -> list[Variable]:
        found = [op.variable(part) for part in operand] if isinstance(operand, tuple) else [None]
        if not all(variable and variable.space == "param" for variable in found):
            raise op.unsupported("with values that are not .param variables")
        return [variable for variable in found if variable]

    if op.variable(str(name)):
        raise op.unsupported("through a pointer")
    return str(name), parameters(results), parameters(arguments)


def pass_values(op: Op, sources: Sequence[Variable], targets: Sequence[Variable]) -> Step:
    offset = op.storage.offset
    moves = [(offset(source), offset(target), target.nbytes) for source, target in zip(sources, targets, strict=False)]

    def step(strand: Strand) -> None:
        lanes = indices_of(strand.mask)
        for source, target, nbytes in moves:
            rows = strand.warp.local_rows
            rows[lanes, target : target + nbytes] = rows[lanes, source : source + nbytes]

    return step


def external(op: Op, name: str, results: Sequence[Variable], arguments: Sequence[Variable]) -> Step:
    places = [(op.storage.offset(variable), variable.nbytes) for variable in arguments]
    returned = [op.storage.offset(variable) for variable in results]

    def values(warp: Warp, lane: int) -> list[int]:
        return [int.from_bytes(warp.local_rows[lane, at : at + nbytes].tobytes(), "little") for at, nbytes in places]

    def print_lines(strand: Strand) -> None:
        warp = strand.warp
        for lane in lanes_of(strand.mask):
            text, count = _format(warp, lane, *values(warp, lane))
            sys.stdout.write(text)
            for at in returned:
                warp.local_rows[lane, at : at + 4] = np.array([count], np.uint32).view(np.uint8)

    def fail(strand: Strand) -> None:
        warp, lane = strand.warp, first_lane(strand.mask)
        raise TrapError(
            f"assertion failed in thread {32 * warp.index + lane}: {_string(warp, lane, values(warp, lane)[0])}"
        )

    if name not in ("vprintf", "__assertfail"):
        raise op.unsupported(f"the PTX does not define the function `{name}`")
    return print_lines if name == "vprintf" else fail


def _string(warp: Warp, lane: int, address: int) -> str:
    text = bytearray()
    while (character := read_lane_bytes(warp, lane, address + len(text), 1)).strip(b"\0"):
        text += character
    return text.decode(errors="replace")


def _format(warp: Warp, lane: int, template: int, arguments: int) -> tuple[str, int]:
    """C's printf, and the number of arguments that it took. Each lies at a multiple of its size."""
    offset = count = 0

    def take(code: str) -> int | float:
        nonlocal offset, count
        size = struct.calcsize(code)
        offset, count = offset + -offset % size + size, count + 1
        value: int | float = struct.unpack(code, read_lane_bytes(warp, lane, arguments + offset - size, size))[0]
        return value

    def convert(match: re.Match[str]) -> str:
        flags, width, precision, length, letter = (part or "" for part in match.groups())
        if letter == "%":
            return "%"
        spec = "%" + flags + re.sub(r"\*", lambda _: str(take("i")), width + precision)
        if letter in "eEfFgG":
            return (spec + letter) % take("d")
        if letter == "s":
            return (spec + "s") % _string(warp, lane, int(take("Q")))
        if letter == "p":
            return (spec + "s") % hex(int(take("Q")))
        if letter not in "diuoxXc":
            raise UnsupportedError(f"the simulator's printf has no `{match[0]}`")
        code = "q" if length in ("l", "ll", "z") else "i"
        return (spec + letter) % take(code if letter in "di" else code.upper())

    text = _CONVERSION.sub(convert, _string(warp, lane, template))
    return text, count
