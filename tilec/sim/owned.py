"""Registers that an asynchronous instruction has yet to fill.

They hold `Owned` marks, on which any computation fails; the scheduler turns that failure into a report.
"""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, NoReturn

from tilec.sim.faults import RaceError
from tilec.sim.syntax import TYPE_BITS, Address, Instruction, Variable

if TYPE_CHECKING:
    from tilec.sim.machine import Strand, Warp


class Owned:
    """Stands in a register for one row of its owner's result."""

    __slots__ = ("index", "owner")
    __array_ufunc__ = None

    def __init__(self, owner: Owner, index: int) -> None:
        self.owner, self.index = owner, index

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a register in flight has no value")


class Owner(abc.ABC):
    def __init__(self, instruction: Instruction, slots: list[int]) -> None:
        self.instruction = instruction
        self.slots = set(slots)  # every register that a mark may have been moved to
        self.marks = tuple([Owned(self, index) for index in range(len(slots))])

    @abc.abstractmethod
    def used_early(self, warp: Warp) -> RaceError:
        """The report for a warp that touches one of these registers."""


def touched_in_flight(strand: Strand, instruction: Instruction) -> RaceError | None:
    """The report for an instruction that has failed, if that was because it used a register in flight."""
    storage = strand.warp.launch.kernel.registers
    for operand in instruction.operands:
        for name in (
            operand if isinstance(operand, tuple) else (operand.base if isinstance(operand, Address) else operand,)
        ):
            variable = instruction.scope.find(name)
            if isinstance(variable, Variable) and variable.space == "reg":
                value = strand.registers[storage.slot(variable, TYPE_BITS[variable.type])]
                if isinstance(value, Owned):
                    return value.owner.used_early(strand.warp)
    return None
