"""Settles the layouts that a kernel gives its fragments.

Mostly a layout changes only speed, and one without a regular pattern is dropped. But an atom names registers by
number. Its fragment then lives in a stand-in of [thread, register], which is copied for the other statements.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator

from tilec.errors import Loc, ProgramError, TilecWarning
from tilec.frontend.annotate import symbolic
from tilec.frontend.builder import KernelDraft
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Buffer
from tilec.ir.explicit import ATOMS, PinRegisters, atom_fragments
from tilec.ir.expr import Load, Var
from tilec.ir.stmt import TILE_OPS, Block, Stmt, accesses, parallel, store
from tilec.layout import Fragment
from tilec.layout.fragment import FragmentLayout
from tilec.math import round_up


def settle_fragments(body: Block, draft: KernelDraft) -> Block:
    exposed = atom_fragments(body)
    for fragment, (layout, loc) in draft.fragments.items():
        try:
            regular = layout.regular()
            stand_in = _StandIn(fragment, layout, loc, draft) if regular is None and fragment in exposed else None
        except ProgramError as refusal:
            raise ProgramError(refusal.message, loc, *refusal.notes) from None
        if regular is not None:
            draft.layouts[fragment] = regular, loc
        elif stand_in is not None:
            body = stand_in.rewritten(body)
        else:
            message = f"the layout of `{fragment}` is not used: it is not a regular pattern"
            warnings.warn_explicit(message, TilecWarning, loc.file, loc.line)
    return body


class _StandIn:
    def __init__(self, fragment: Buffer, layout: Fragment, loc: Loc, draft: KernelDraft) -> None:
        self.fragment, self.layout = fragment, layout
        threads, registers = round_up(layout.get_thread_size(), WARP), math.prod(layout.get_output_shape())
        self.held = Buffer.new(fragment.name, (threads, registers), fragment.dtype, "fragment", fragment.loc)
        draft.layouts[self.held] = FragmentLayout.of((threads, registers), [(threads, 0, 1)], [(registers, 1, 1)]), loc
        self._places(tuple(Var.counter("i", extent) for extent in fragment.extents))  # fails now, if it is going to

    def _places(self, at: tuple[Var, ...]) -> list[Load]:
        return [self.held[symbolic(self.layout.place_of(replica), at)] for replica in range(self.layout.replicate_size)]

    def rewritten(self, block: Block) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt))

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        fragment, loc = self.fragment, stmt.loc
        if isinstance(stmt, (*ATOMS, PinRegisters)):
            yield stmt.map_operands(lambda e: e, lambda r: self.held.whole() if r.buffer is fragment else r)
            return
        is_leaf = isinstance(stmt, TILE_OPS)
        modes = {a.mode for a in (accesses([stmt]) if is_leaf else stmt.accesses()) if a.buffer.root is fragment}
        if modes:
            yield parallel(fragment.shape, lambda at: [store(fragment[at], self._places(at)[0], loc)], loc)
        yield stmt if is_leaf else stmt.map_blocks(self.rewritten)
        if modes - {"read"}:
            yield parallel(fragment.shape, lambda at: [store(to, fragment[at], loc) for to in self._places(at)], loc)
