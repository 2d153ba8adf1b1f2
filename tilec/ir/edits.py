"""Changes to many statements of a tree, gathered first and made at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr
from tilec.ir.stmt import Block, Stmt, redirect


class Edits:
    def __init__(self) -> None:
        self.before: defaultdict[Stmt, list[Stmt]] = defaultdict(list)
        self.after: defaultdict[Stmt, list[Stmt]] = defaultdict(list)
        self.replaced: dict[Stmt, Sequence[Stmt]] = {}
        self._renames: defaultdict[Stmt, list[tuple[Buffer, Buffer, tuple[Expr, ...], bool]]] = defaultdict(list)

    def rename(self, stmt: Stmt, old: Buffer, new: Buffer, prefix: tuple[Expr, ...] = (), inside: bool = True) -> None:
        """Redirects a statement's accesses, and if `inside`, those of the statements in it."""
        self._renames[stmt].append((old, new, prefix, inside))

    def apply(self, block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            new = self.replaced[stmt] if stmt in self.replaced else [stmt.map_blocks(self.apply)]
            for old, buffer, prefix, inside in self._renames.get(stmt, ()):
                if inside:
                    new = redirect(new, {old: buffer}, prefix)
                else:
                    (head,) = redirect([new[0].map_blocks(lambda _: ())], {old: buffer}, prefix)
                    new = [replace(head, **{name: getattr(new[0], name) for name in head.block_fields})]
            result += [*self.before.get(stmt, ()), *new, *self.after.get(stmt, ())]
        return tuple(result)
