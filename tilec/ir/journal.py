"""What the compiler did to one kernel, kept only where someone asks to see it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilec.errors import Loc
from tilec.ir.buffer import Buffer
from tilec.ir.stmt import Block, Stmt

WHOLE = ""  # in place of a role's name, until the program is split into roles


@dataclass(frozen=True)
class Snapshot:
    """The kernel after a pass."""

    name: str
    roles: Mapping[str, Block]
    layouts: Mapping[Buffer, object]


@dataclass(frozen=True)
class SlowPath:
    """All the waste of one kind, such as bank conflicts, told by its worst line."""

    topic: str
    loc: Loc
    message: str
    advice: str
    share: float  # of the block's time


@dataclass
class Journal:
    snapshots: list[Snapshot] = field(default_factory=list)
    origins: dict[Buffer, tuple[Loc, str]] = field(default_factory=dict)  # the line that decided a layout, and why
    lowered: dict[Stmt, Block] = field(default_factory=dict)  # what each scheduled statement became
    doubted: set[str] = field(default_factory=set)  # the decisions that are legal, but that a rule spoke against
    slow_paths: list[SlowPath] = field(default_factory=list)  # also those too small for a warning

    def after(self, name: str, roles: Mapping[str, Block], layouts: Mapping[Buffer, object]) -> None:
        """A role that the pass did not name stays as it was."""
        earlier = self.snapshots[-1].roles if self.snapshots else {}
        kept = {role: block for role, block in earlier.items() if role != WHOLE}
        self.snapshots.append(Snapshot(name, {**kept, **roles}, layouts))
