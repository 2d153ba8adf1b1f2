"""Finds the boxes of tensor memory that a parallel loop reads and writes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilec.analysis.moves import only_store
from tilec.dtypes import int32
from tilec.errors import ProgramError
from tilec.ir.buffer import Buffer, Region
from tilec.ir.expr import ZERO, Expr, Load, as_int, cast, linear, terms_of
from tilec.ir.stmt import Jump, Parallel, Store, reads_of, walk, written


@dataclass(eq=False)
class Box:
    """From `low` to `high`, both included, counted from a `corner` that is the same in every iteration."""

    tile: Buffer
    corner: tuple[Expr, ...]
    low: list[int]
    high: list[int]
    elements: dict[Load, tuple[Expr, ...]]  # with their indices from the corner
    is_read: bool = False
    is_written: bool = False
    is_covered: bool = False  # the loop is sure to write all of it

    @property
    def region(self) -> Region:
        start = tuple(at + low for at, low in zip(self.corner, self.low, strict=True))
        return Region(self.tile, start, tuple(high - low + 1 for low, high in zip(self.low, self.high, strict=True)))

    def may_overlap(self, other: Box) -> bool:
        if self.tile is not other.tile:
            return self.tile.root is other.tile.root
        sides = zip(self.corner, self.low, self.high, other.corner, other.low, other.high, strict=True)
        return not any(
            (a + a_high - b).hi < b_low or (b + b_high - a).hi < a_low for a, a_low, a_high, b, b_low, b_high in sides
        )


def boxes_of(loop: Parallel) -> list[Box]:
    boxes: list[Box] = []
    for stmt in walk(loop.body):
        for access in (access for access in stmt.accesses() if access.buffer.scope == "tmem"):
            if access.indices is None:
                problem = f"`{access.buffer.name}` is in tensor memory, which has no addresses"
                raise ProgramError(problem, stmt.loc, "Copy it to a shared tile.")
            box = _box(Load(access.buffer, access.indices), loop)
            box.is_read, box.is_written = access.mode == "read", access.mode != "read"
            while same := next(
                (o for o in boxes if (o.tile, o.corner) == (box.tile, box.corner) and o.may_overlap(box)), None
            ):
                boxes.remove(same)
                box = _joined(same, box)
            if any(other.is_written and other.may_overlap(box) for other in boxes):
                raise ProgramError(
                    f"this line may use elements of `{box.tile.name}` that the loop has written through other indices",
                    stmt.loc,
                    "Use a loop for each.",
                )
            boxes.append(box)
    for box in boxes:
        box.is_covered = box.is_written and _covers(loop, box)
    return boxes


def _box(element: Load, loop: Parallel) -> Box:
    inner, changed = {var for stmt in walk([loop]) for var in stmt.binds}, written([loop])

    def moves(term: Expr) -> bool:
        return not inner.isdisjoint(term.variables) or any(access.buffer.root in changed for access in reads_of(term))

    sides: list[tuple[Expr, Expr, int, int]] = []
    for index, size in zip(element.args, element.buffer.extents, strict=True):
        terms, offset = terms_of(index)
        part = linear(((term, k) for term, k in terms.items() if moves(term)), offset, index.dtype)
        if as_int(index - part) == 0 or math.isinf(part.hi - part.lo):
            sides.append((ZERO, index, int(max(index.lo, 0)), int(min(index.hi, size - 1))))
        else:
            sides.append((cast(index - part, int32), part, int(part.lo), int(part.hi)))
    corner, parts, low, high = zip(*sides, strict=True)
    return Box(element.buffer, corner, list(low), list(high), {element: parts})


def _joined(a: Box, b: Box) -> Box:
    low, high = list(map(min, a.low, b.low)), list(map(max, a.high, b.high))
    return Box(
        a.tile, a.corner, low, high, a.elements | b.elements, a.is_read or b.is_read, a.is_written or b.is_written
    )


def _covers(loop: Parallel, box: Box) -> bool:
    """By one store that always runs, each of whose indices counts through the box with a variable of its own."""
    if any(isinstance(stmt, Jump) for stmt in walk(loop.body)):
        return False
    for stmt in (*loop.body, only_store(loop.body)):
        if isinstance(stmt, Store) and stmt.place in box.elements:
            counts = [part - low for part, low in zip(box.elements[stmt.place], box.low, strict=True)]
            extents = [n for var, n in zip(loop.vars, loop.shape, strict=True) if var in counts]
            if math.prod(extents) == math.prod(box.region.extents):
                return True
    return False
