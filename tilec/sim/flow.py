"""Basic blocks, and the order among them that makes a diverged warp come together again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from tilec.sim.machine import Step
from tilec.sim.syntax import Instruction


@dataclass(eq=False, slots=True)
class BasicBlock:
    """Steps, then a choice among `successors`; with none, the lanes exit.

    With `condition`, a predicate's slot, true lanes go to the first of two. With `selector`, a register picks one.
    """

    steps: list[Step] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)  # one for each step
    size: int = 0  # in PTX instructions
    writes: set[int] = field(default_factory=set)
    successors: list[BasicBlock] = field(default_factory=list)
    condition: int | None = None
    selector: int | None = None
    rank: int = 0
    rank_on_repeat: int = (
        0  # of a loop's head when reached again: after the whole loop, so that iterations stay in step
    )


def rank_blocks(start: BasicBlock) -> None:
    """Numbers the blocks so that every edge but a loop's back edge rises, and a loop comes before what follows it.

    Running the lanes with the lowest rank first then joins them at the first block that they all reach.
    """
    ranks = count()

    def number(roots: list[BasicBlock], within: set[BasicBlock] | None) -> None:
        for component in reversed(list(_components(roots, within))):
            head = component[0]
            head.rank = next(ranks)
            if len(component) > 1:
                number(head.successors, set(component[1:]))
            head.rank_on_repeat = next(ranks)

    number([start], None)


def _components(roots: list[BasicBlock], within: set[BasicBlock] | None) -> Iterator[list[BasicBlock]]:
    """Tarjan's strongly connected components, last first, each beginning with the block by which it was entered."""
    lowest: dict[BasicBlock, float] = {}
    pending: list[BasicBlock] = []
    path: list[tuple[BasicBlock | None, int, Iterator[BasicBlock]]] = [(None, 0, iter(roots))]
    while path:
        block, depth, successors = path[-1]
        for successor in successors:
            if successor not in lowest and (within is None or successor in within):
                lowest[successor] = len(pending)
                path.append((successor, len(pending), iter(successor.successors)))
                pending.append(successor)
                break
        else:
            path.pop()
            if block is None:
                return
            lowest[block] = min([lowest[block], *(lowest[s] for s in block.successors if s in lowest)])
            if lowest[block] == depth:
                component = pending[depth:]
                del pending[depth:]
                lowest.update(dict.fromkeys(component, float("inf")))
                yield component
