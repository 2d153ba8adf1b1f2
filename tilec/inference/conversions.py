"""Where a thread needs an element that another one holds, converts the fragment by shuffles or in shared memory.

>>> from tests.passes import show
>>> show("convert_clashes", '''
... T.gemm(a, b, s, clear_accum=True)
... T.gemm(a, b, acc, clear_accum=True)
... for i, j in T.Parallel(64, 64):
...     acc[i, j] += s[j, i]
... ''')
  wgmma s = a @ b
  wgmma acc = a @ b
- parallel acc[i, j] = acc[i, j] + s[j, i]
+ parallel s_shared[i, j] = s[i, j]
+ parallel acc[i, j] = acc[i, j] + s_shared[j, i]
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilec.analysis.effects import Effects
from tilec.analysis.moves import move_of, only_store
from tilec.inference.shuffles import Exchange, packed_for, plan_exchange
from tilec.inference.uses import Use, fragment_uses, registers_used
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.edits import Edits
from tilec.ir.explicit import ATOMS, WaitGroups
from tilec.ir.expr import TRUE, Expr, Load, Var, all_of, as_int, le, lt
from tilec.ir.stmt import (
    LOOPS,
    TILE_OPS,
    Atomic,
    Block,
    Draw,
    Extern,
    OnThreads,
    Parallel,
    Stmt,
    Store,
    guarded,
    parallel,
    read,
    store,
    touched,
    walk,
    written,
)
from tilec.layout.fragment import FragmentLayout


def convert_clashes(body: Block, context: Context) -> Block:
    statements = [entry for entry in context.walk(body) if not any(isinstance(p, Parallel) for p in entry[1])]
    holders = [(stmt, threads) for stmt, _, threads in statements if isinstance(stmt, (*TILE_OPS, *ATOMS))]
    homes = {buffer: threads for stmt, threads in holders for buffer in touched([stmt])}
    edits = Edits()
    mirrors: dict[tuple[Buffer, Stmt], Buffer] = {}
    for stmt, parents, threads in statements:
        for fragment in _clashing(stmt, parents, threads, context):
            is_written = fragment in written([stmt]) and isinstance(stmt, Parallel)
            depth = mirror_depth(parents, fragment)
            place = [*parents, stmt][depth]
            home, around = homes.get(fragment, threads), context.threads_of(parents[:depth])
            mirror = _in_registers(fragment, stmt, parents, threads, context) if home == around == threads else None
            if mirror is not None or (fragment, place) not in mirrors:
                if mirror is None:
                    mirror = mirrors[fragment, place] = _in_shared_memory(fragment, stmt, parents[:depth], context)
                box = _box_set_by(stmt, fragment) if is_written and mirror.scope == "shared" else None
                if not (box or (is_written and overwrites(stmt, fragment))):
                    edits.before[place].append(_transfer(fragment, mirror, home, around, stmt, context))
                if is_written:
                    edits.after[place].append(_transfer(mirror, fragment, home, around, stmt, context, box))
            edits.rename(stmt, fragment, mirror or mirrors[fragment, place], inside=isinstance(stmt, Parallel))
    return edits.apply(body)


def mirror_depth(parents: tuple[Stmt, ...], fragment: Buffer) -> int:
    """A mirror that is only read is made once, outside the loops that leave the fragment alone."""
    return next((n for n, parent in enumerate(parents) if _leaves_alone(parent, fragment)), len(parents))


def _in_shared_memory(fragment: Buffer, user: Stmt, parents: tuple[Stmt, ...], context: Context) -> Buffer:
    how_often = " on every iteration of the loop" if any(isinstance(parent, LOOPS) for parent in parents) else ""
    context.remarks.applied(
        "conversion",
        user.loc,
        f"this line uses elements of `{fragment.name}` that other threads hold, so its "
        f"{fragment.size * fragment.dtype.bytes:,} bytes pass through shared memory{how_often}",
    )
    return replace(fragment, name=f"{fragment.name}_shared", scope="shared")


def _in_registers(
    fragment: Buffer, user: Stmt, parents: tuple[Stmt, ...], threads: Threads, context: Context
) -> Buffer | None:
    """A mirror in the layout of the loop that uses it, if shuffles can fill or empty that."""
    held = context.fragments.get(fragment)
    if not isinstance(user, Parallel) or user.layout is None or held is None or held.threads != threads.size:
        return None
    uses = [use for use in fragment_uses(user, parents) if use.buffer is fragment]
    count = shuffles_between(fragment, held, user, user.layout, uses, threads)
    is_written = any(use.is_write for use in uses)
    if count is None or (is_written and user.layout.replicas > 1 and _sees_own_effects(user, context)):
        return None
    mirror = replace(fragment, name=f"{fragment.name}_moved")
    context.fragments[mirror] = packed_for(user.layout, held, fragment.dtype.bytes) if is_written else user.layout
    context.remarks.applied("conversion", user.loc, f"`{fragment.name}` changes layout by {count} shuffles a thread")
    return mirror


def shuffles_between(
    fragment: Buffer, held: FragmentLayout, loop: Parallel, layout: FragmentLayout, uses: list[Use], threads: Threads
) -> int | None:
    """The shuffles that let a loop in `layout` read a fragment, or set all of it. None if they cannot."""
    if not threads.are_whole() or any(use.indices != loop.vars for use in uses):
        return None
    itemsize = fragment.dtype.bytes
    if not any(use.is_write for use in uses):
        exchange = plan_exchange(held, layout, itemsize)
    elif overwrites(loop, fragment) and all(use.is_certain for use in uses) and len(written([loop])) == 1:
        exchange = plan_exchange(packed_for(layout, held, itemsize), held, itemsize)
    else:
        return None
    return None if exchange is None else len(exchange.shuffles)


def exchange_of(loop: Parallel, threads: Threads, context: Context) -> tuple[Buffer, Buffer, Exchange] | None:
    """The source, the target and the shuffles, if the loop is a copy that moves elements between threads."""
    move = move_of(loop.body)
    if move is None or move.condition != TRUE or not move.src.args == move.dst.args == loop.vars:
        return None
    source, target = (context.fragments.get(element.buffer) for element in (move.src, move.dst))
    if source is None or target is None or source == target or target != loop.layout:
        return None
    if source.threads != threads.size or source.shape != target.shape:
        return None
    use = next(use for use in fragment_uses(loop, ()) if not use.is_write)
    if registers_used(use, loop, target, source) is not None:
        return None
    exchange = plan_exchange(source, target, move.src.dtype.bytes)
    return None if exchange is None else (move.src.buffer, move.dst.buffer, exchange)


def _leaves_alone(stmt: Stmt, fragment: Buffer) -> bool:
    """A wgmma that the program issued earlier may end at any of its waits."""
    return fragment not in written([stmt]) and not any(isinstance(inner, WaitGroups) for inner in walk([stmt]))


def _clashing(stmt: Stmt, parents: tuple[Stmt, ...], threads: Threads, context: Context) -> list[Buffer]:
    if not isinstance(stmt, Parallel):
        loads = (node for expr in stmt.expressions() for node in expr.walk() if isinstance(node, Load))
        held = {load.buffer: context.fragments.get(load.buffer) for load in loads if load.buffer.scope == "fragment"}
        return [b for b, layout in held.items() if layout and layout != layout.replicated(b.extents, layout.threads)]
    assert stmt.layout is not None
    uses = fragment_uses(stmt, parents)
    clashing: dict[Buffer, None] = {}
    for use in uses:
        layout = context.fragment_layout(use.buffer, threads.size)
        assert layout is not None
        # Replicas that each ran such a loop would see each other's effects, so only one runs it.
        needs_one_owner = use.is_write and stmt.layout.replicas > 1 and _sees_own_effects(stmt, context)
        if needs_one_owner or registers_used(use, stmt, stmt.layout, layout) is None:
            clashing[use.buffer] = None
    updated = [use.buffer for use in uses if use.is_write]
    if stmt.layout.replicas > 1 and any(buffer in clashing for buffer in updated) and clashing.keys() & read([stmt]):
        clashing.update(dict.fromkeys(updated))
    return list(clashing)


def _sees_own_effects(loop: Parallel, context: Context) -> bool:
    effects = Effects([loop], context)
    in_memory = any(buffer.scope in ("global", "shared") and effects.may_change(buffer) for buffer in read([loop]))
    return in_memory or any(isinstance(stmt, Atomic | Extern | Draw) and stmt.binds for stmt in walk(loop.body))


def overwrites(loop: Stmt, fragment: Buffer) -> bool:
    if not isinstance(loop, Parallel) or fragment in read([loop]) or math.prod(loop.shape) != fragment.size:
        return False
    places: list[tuple[Expr, ...]] = [
        s.place.args for s in loop.body if isinstance(s, Store) and s.place.buffer is fragment
    ]
    return loop.vars in places


def _box_set_by(loop: Stmt, fragment: Buffer) -> list[range] | None:
    """The part of a fragment that a loop sets without reading any. Only that part needs to travel."""
    if not isinstance(loop, Parallel) or fragment in read([loop]) or (stmt := only_store(loop.body)) is None:
        return None
    unused, box = dict(zip(loop.vars, loop.shape, strict=True)), []
    for index in stmt.place.args:
        var = next((var for var in unused if var in index.variables), None)
        if (start := as_int(index if var is None else index - var)) is None:
            return None
        box.append(range(start, start + (1 if var is None else unused.pop(var))))
    return box


def _transfer(
    src: Buffer,
    dst: Buffer,
    home: Threads,
    around: Threads,
    cause: Stmt,
    context: Context,
    box: list[range] | None = None,
) -> Stmt:
    def element(at: tuple[Var, ...]) -> Block:
        bounds = (
            test for x, part in zip(at, box or (), strict=False) for test in (le(part.start, x), lt(x, part.stop))
        )
        return guarded(all_of(bounds), [store(dst[at], src[at], cause.loc)], cause.loc)

    layout = context.fragment_layout(dst if dst.scope == "fragment" else src, home.size)
    loop = replace(parallel(src.shape, element, cause.loc), layout=layout)
    return loop if home == around else OnThreads(*home, (loop,), loc=cause.loc)
