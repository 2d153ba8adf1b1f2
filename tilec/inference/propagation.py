"""Spreads the given layouts through loops and reductions. What they do not reach gets a coalesced default."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace

from tilec.analysis.moves import move_of
from tilec.inference.transfer import fragment_layout_from, loop_layout_from
from tilec.inference.uses import Use, fragment_uses, registers_used
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Load
from tilec.ir.stmt import Block, Parallel, Reduce, accesses, replace_statements, touched
from tilec.layout.fragment import FragmentLayout, coalesced


@dataclass(eq=False)
class _Loop:
    stmt: Parallel
    threads: int
    uses: list[Use]  # writes first, then larger fragments first
    tried: set[Use] = field(default_factory=set)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.stmt.shape)

    @functools.cached_property
    def fragments(self) -> set[Buffer]:
        return {use.buffer for use in self.uses}

    @functools.cached_property
    def broadcast(self) -> set[Buffer]:
        """The fragments that have fewer elements than the loop has iterations."""
        return {use.buffer for use in self.uses if use.buffer.size < self.size}

    @functools.cached_property
    def urgency(self) -> tuple[int, bool, bool]:
        """The first to get a default layout are large loops, and those on which coalescing depends."""
        scopes = {buffer.scope for buffer in touched([self.stmt])}
        return self.size, "global" in scopes, "shared" in scopes


def propagate_layouts(body: Block, context: Context) -> Block:
    reductions = [(stmt, threads.size) for stmt, _, threads in context.walk(body) if isinstance(stmt, Reduce)]
    derived = {reduce.dst.buffer for reduce, _ in reductions}
    waiting = [
        _Loop(stmt, threads.size, sorted(fragment_uses(stmt, parents), key=lambda u: (not u.is_write, -u.buffer.size)))
        for stmt, parents, threads in context.walk(body)
        if isinstance(stmt, Parallel)
    ]
    waiting.sort(key=lambda loop: -loop.size)
    # A loop without fragments neither follows another's layout nor leads to one.
    layouts = {
        loop.stmt: _given_layout(loop) or default_layout(loop.stmt, loop.threads, context)
        for loop in waiting
        if not loop.uses
    }
    waiting = [loop for loop in waiting if loop.uses]

    def derive_reductions() -> None:
        for reduce, threads in reductions:
            if reduce.dst.buffer in context.fragments:
                continue
            if (source := context.fragment_layout(reduce.src.buffer, threads)) is not None:
                context.fragments[reduce.dst.buffer] = source.without(reduce.dim)
                reason = f"this reduction leaves each result with the threads that hold `{reduce.src.buffer.name}`"
                context.note_layout(reduce.dst.buffer, reduce.loc, reason)

    while waiting:
        derive_reductions()
        loop, layout, origin = _next_determined(waiting, context) or _next_default(waiting, context)
        waiting.remove(loop)
        layouts[loop.stmt] = layout
        for use in loop.uses:
            is_open = use.buffer not in context.fragments and use.buffer not in derived
            if is_open and (held := fragment_layout_from(use, loop.stmt, layout)):
                context.fragments[use.buffer] = held
                context.note_layout(use.buffer, loop.stmt.loc, f"this line uses it {origin}")
    for stmt, _, threads in context.walk(body):
        for fragment in touched([stmt]) if isinstance(stmt, Parallel | Reduce) else ():
            if fragment.scope == "fragment" and fragment not in context.fragments and fragment not in derived:
                context.fragments[fragment] = coalesced(fragment.extents, threads.size)
                context.note_layout(fragment, stmt.loc, "no use asks for a layout, so it is spread evenly")
    derive_reductions()
    return replace_statements(body, {stmt: [replace(stmt, layout=layout)] for stmt, layout in layouts.items()})


def _given_layout(loop: _Loop) -> FragmentLayout | None:
    given = loop.stmt.layout and loop.stmt.layout.over(loop.threads)
    return given if given is not None and given.covers_shape else None


def _next_determined(waiting: list[_Loop], context: Context) -> tuple[_Loop, FragmentLayout, str] | None:
    for loop in waiting:
        if loop.stmt.layout and (given := _given_layout(loop)):
            return loop, given, "in the layout that the loop was given"
    # A larger loop that broadcasts a fragment decides its layout; a smaller one would leave out the replicas.
    settled = context.fragments.keys()
    least = next((loop.size for loop in waiting if loop.broadcast and not loop.broadcast <= settled), 0)
    for loop in waiting:
        if settled.isdisjoint(loop.fragments):
            continue
        fixes_a_large_one = any(use.buffer.size >= least and use.buffer not in context.fragments for use in loop.uses)
        if loop.size < least and not fixes_a_large_one:
            continue
        if found := _layout_from_fragments(loop, context):
            return loop, found[0], f"beside `{found[1].name}`, whose layout it follows"
    return None


def _layout_from_fragments(loop: _Loop, context: Context) -> tuple[FragmentLayout, Buffer] | None:
    known = {use: held for use in loop.uses if (held := context.fragment_layout(use.buffer, loop.threads))}
    best: tuple[int, FragmentLayout, Buffer] | None = None
    for use, held in known.items():
        if use in loop.tried or (held.replicas == held.threads and not use.is_write):
            continue
        loop.tried.add(use)
        if (layout := loop_layout_from(use, loop.stmt, held)) is not None:
            clashes: set[Buffer] = {u.buffer for u in known if registers_used(u, loop.stmt, layout, known[u]) is None}
            cost = sum(fragment.size for fragment in clashes)
            if not clashes:
                return layout, use.buffer
            if use.buffer not in clashes and (best is None or cost < best[0]):
                best = cost, layout, use.buffer
    return best[1:] if best else None


def _next_default(waiting: list[_Loop], context: Context) -> tuple[_Loop, FragmentLayout, str]:
    loop = max(waiting, key=lambda loop: loop.urgency)
    origin = "with neighbouring threads on neighbouring elements, as nothing else asks for a layout"
    return loop, default_layout(loop.stmt, loop.threads, context), origin


def default_layout(loop: Parallel, threads: int, context: Context) -> FragmentLayout:
    """Neighbouring threads take neighbouring vectors of the first global access, or else of a shared one."""
    memory = [
        Load(a.buffer, a.indices) for a in accesses(loop.body) if a.indices and a.buffer.scope in ("global", "shared")
    ]
    votes = [
        sum(
            (1000 if element.buffer.scope == "global" else 1) for element in memory if var in element.args[-1].variables
        )
        * (extent > 1)
        for var, extent in zip(loop.vars, loop.shape, strict=True)
    ]
    order = sorted(range(len(loop.vars)), key=lambda dim: (-votes[dim], -dim))
    if not order:
        return coalesced((), threads)
    var, extent = loop.vars[order[0]], loop.shape[order[0]]
    vector = max((context.run_length(element, var, extent) for element in memory), default=1)
    if loop.max_vector:
        vector = math.gcd(vector, loop.max_vector)
    if move_of(loop.body) is None or any(buffer.scope == "fragment" for buffer in touched([loop])):
        while vector > 1 and math.prod(loop.shape) < vector * threads:  # arithmetic is better spread over all threads
            vector //= 2
    return coalesced(loop.shape, threads, vector, order)
