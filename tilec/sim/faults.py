"""The faults that the simulator reports."""

from __future__ import annotations

from typing import Self

from tilec.errors import Loc, SimulationError


class Fault(SimulationError):
    """Raised where it is found, and given its line and warp by whoever runs the instruction."""

    placed = False

    def at(self, loc: Loc | None, note: str) -> Self:
        if not self.placed:
            self.placed, self.loc, self.notes = True, loc, (note, *self.notes)
            self.args = (self.message, self.loc, *self.notes)
        return self


class RaceError(Fault):
    """Two accesses to the same memory or register conflict, and nothing orders them."""


class DeadlockError(Fault):
    """Every thread that is left waits for something that cannot happen."""


class AccessError(Fault):
    """An access is out of bounds, misaligned, or writes to a read-only array."""


class ProtocolError(Fault):
    """A barrier or a collective instruction is used against its rules."""


class ExitError(Fault):
    """A block exits with work in flight, or while its cluster still needs it."""


class TrapError(Fault):
    """The kernel ran `trap`, or a device assertion failed."""


class UnsupportedError(Fault):
    """The PTX has an instruction or a construct that the simulator does not know."""
