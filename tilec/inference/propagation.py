"""Spreads known layouts through loops and reductions. What they do not reach starts from a coalesced default."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tilec.analysis.moves import move_of
from tilec.errors import Loc
from tilec.inference.transfer import fragment_layout_from, loop_layout_from
from tilec.inference.uses import Use, fragment_uses, registers_used
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Load
from tilec.ir.stmt import Block, Parallel, Reduce, Scan, Stmt, accesses, touched
from tilec.layout.fragment import FragmentLayout, coalesced


@dataclass(eq=False)
class Node:
    """A parallel loop, a reduction or a scan, where it stands."""

    stmt: Parallel | Reduce | Scan
    parents: tuple[Stmt, ...]
    threads: Threads

    @functools.cached_property
    def fragments(self) -> list[Buffer]:
        return [buffer for buffer in touched([self.stmt]) if buffer.scope == "fragment"]


@dataclass(eq=False)
class Loop(Node):
    """Remembers its answers, since a search asks the same questions many times."""

    stmt: Parallel

    def __post_init__(self) -> None:
        self.size = math.prod(self.stmt.shape)
        self.uses = sorted(fragment_uses(self.stmt, self.parents), key=lambda use: (not use.is_write, -use.buffer.size))
        self.broadcast = {use.buffer for use in self.uses if use.buffer.size < self.size}
        self.layout_from = functools.cache(lambda use, held: loop_layout_from(use, self.stmt, held))
        self.held_in = functools.cache(lambda use, layout: fragment_layout_from(use, self.stmt, layout))
        self.registers_used = functools.cache(lambda use, layout, held: registers_used(use, self.stmt, layout, held))

    @functools.cached_property
    def urgency(self) -> tuple[int, bool, bool]:
        """The first to get a default layout are large loops, and those on which coalescing depends."""
        scopes = {buffer.scope for buffer in touched([self.stmt])}
        return self.size, "global" in scopes, "shared" in scopes

    @functools.cached_property
    def given(self) -> FragmentLayout | None:
        given = self.stmt.layout and self.stmt.layout.over(self.threads.size)
        return given if given is not None and given.covers_shape else None

    @functools.cached_property
    def memory(self) -> list[Load]:
        elements = (access for access in accesses(self.stmt.body) if access.buffer.scope in ("global", "shared"))
        return [Load(access.buffer, access.indices) for access in elements if access.indices]

    @functools.cached_property
    def order(self) -> list[int]:
        """Its dimensions, from the one along which its global accesses are contiguous, or else its shared ones."""

        def votes(dim: int) -> int:
            along = (element for element in self.memory if self.stmt.vars[dim] in element.args[-1].variables)
            return sum(1000 if x.buffer.scope == "global" else 1 for x in along) if self.stmt.shape[dim] > 1 else 0

        return sorted(range(len(self.stmt.vars)), key=lambda dim: (-votes(dim), -dim))

    def widest_vector(self, dim: int, context: Context) -> int:
        var, extent = self.stmt.vars[dim], self.stmt.shape[dim]
        vector = max((context.run_length(element, var, extent) for element in self.memory), default=1)
        return math.gcd(vector, self.stmt.max_vector or vector)

    def default_layout(self, context: Context) -> FragmentLayout:
        """Neighbouring threads take neighbouring vectors."""
        if not self.order:
            return coalesced((), self.threads.size)
        vector = self.widest_vector(self.order[0], context)
        if self.uses or move_of(self.stmt.body) is None:
            while vector > 1 and self.size < vector * self.threads.size:  # arithmetic is better spread over all threads
                vector //= 2
        return coalesced(self.stmt.shape, self.threads.size, vector, self.order)

    def for_wide_accesses(self, layout: FragmentLayout, context: Context) -> FragmentLayout:
        """The same iterations in each thread, those that are neighbours in memory first."""
        if not self.memory or not layout.register_digits:
            return layout
        first = layout.register_digits[0]
        reordered = layout.along(self.order[0])
        if reordered == layout or reordered.register_digits[0].step != 1:
            return layout
        if first.step == 1 and first.dim == self.order[0]:
            return layout
        return reordered if self.widest_vector(self.order[0], context) > 1 else layout


def nodes_of(body: Block, context: Context) -> list[Node]:
    return [
        Loop(stmt, parents, threads) if isinstance(stmt, Parallel) else Node(stmt, parents, threads)
        for stmt, parents, threads in context.walk(body)
        if isinstance(stmt, Parallel | Reduce | Scan)
    ]


@dataclass
class Assignment:
    """A layout for every loop and fragment. `context` is a copy that holds those of the fragments."""

    context: Context
    loops: dict[Loop, FragmentLayout] = field(default_factory=dict)
    seeds: list[Loop] = field(default_factory=list)  # the loops that nothing determined
    origins: dict[Buffer, tuple[Loc, str]] = field(default_factory=dict)

    def held(self, fragment: Buffer, node: Node) -> FragmentLayout | None:
        return self.context.fragment_layout(fragment, node.threads.size)

    def give(self, fragment: Buffer, layout: FragmentLayout, loc: Loc, reason: str) -> None:
        self.context.fragments[fragment] = layout
        self.origins[fragment] = loc, reason


def propagate(nodes: Iterable[Node], pins: Mapping[Loop, FragmentLayout], context: Context) -> Assignment:
    """Starts from the layouts that `context` holds, and from those that the program or `pins` give to loops."""
    nodes = list(nodes)
    result = Assignment(replace(context, fragments=dict(context.fragments)))
    settled = result.context.fragments
    reductions = [(node.stmt, node) for node in nodes if isinstance(node.stmt, Reduce)]
    derived = {reduce.dst.buffer for reduce, _ in reductions}
    waiting = sorted((node for node in nodes if isinstance(node, Loop)), key=lambda loop: -loop.size)
    fruitless: set[Use] = set()

    def derive_reductions() -> None:
        for reduce, node in reductions:
            if reduce.dst.buffer not in settled and (source := result.held(reduce.src.buffer, node)) is not None:
                reason = f"this reduction leaves each result with the threads that hold `{reduce.src.buffer.name}`"
                result.give(reduce.dst.buffer, source.without(reduce.dim), reduce.loc, reason)

    while waiting:
        derive_reductions()
        choice = _next_given(waiting, pins) or _next_determined(waiting, fruitless, result)
        loop, layout, origin = choice or _next_default(waiting, result)
        waiting.remove(loop)
        result.loops[loop] = layout
        for use in loop.uses:
            if use.buffer not in settled and use.buffer not in derived and (held := loop.held_in(use, layout)):
                result.give(use.buffer, held, loop.stmt.loc, f"this line uses it {origin}")
    for node in nodes:
        for fragment in node.fragments:
            if fragment not in settled and fragment not in derived:
                reason = "no use asks for a layout, so it is spread evenly"
                result.give(fragment, coalesced(fragment.extents, node.threads.size), node.stmt.loc, reason)
    derive_reductions()
    return result


_Choice = tuple[Loop, FragmentLayout, str]


def _next_given(waiting: list[Loop], pins: Mapping[Loop, FragmentLayout]) -> _Choice | None:
    for loop in waiting:
        if loop.given:
            return loop, loop.given, "in the layout that the loop was given"
    for loop in pins:
        if loop in waiting:
            return loop, pins[loop], "in the layout that costs least over all the lines that depend on it"
    return None


def _next_determined(waiting: list[Loop], fruitless: set[Use], known: Assignment) -> _Choice | None:
    # A larger loop that broadcasts a fragment decides its layout; a smaller one would leave out the replicas.
    settled = known.context.fragments.keys()
    least = next((loop.size for loop in waiting if loop.broadcast and not loop.broadcast <= settled), 0)
    for loop in waiting:
        if settled.isdisjoint(loop.fragments):
            continue
        fixes_a_large_one = any(use.buffer.size >= least and use.buffer not in settled for use in loop.uses)
        if loop.size < least and not fixes_a_large_one:
            continue
        if found := _layout_from_fragments(loop, fruitless, known):
            layout = loop.for_wide_accesses(found[0], known.context)
            return loop, layout, f"beside `{found[1].name}`, whose layout it follows"
    return None


def _layout_from_fragments(loop: Loop, fruitless: set[Use], known: Assignment) -> tuple[FragmentLayout, Buffer] | None:
    """Where its fragments disagree, the loop follows those with the most bytes, so that the narrow ones travel."""
    held = {use: layout for use in loop.uses if (layout := known.held(use.buffer, loop))}
    best: tuple[int, FragmentLayout, Buffer] | None = None
    for use, own in held.items():
        if use in fruitless or (own.replicas == own.threads and not use.is_write):
            continue
        fruitless.add(use)
        if (layout := loop.layout_from(use, own)) is not None:
            clashes = {other.buffer for other in held if loop.registers_used(other, layout, held[other]) is None}
            cost = sum(fragment.size * fragment.dtype.bytes for fragment in clashes)
            if not clashes:
                return layout, use.buffer
            if use.buffer not in clashes and (best is None or cost < best[0]):
                best = cost, layout, use.buffer
    return best[1:] if best else None


def _next_default(waiting: list[Loop], known: Assignment) -> _Choice:
    loop = max(waiting, key=lambda loop: loop.urgency)
    known.seeds.append(loop)
    origin = "with neighbouring threads on neighbouring elements, as nothing else asks for a layout"
    return loop, loop.default_layout(known.context), origin
