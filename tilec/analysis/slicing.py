"""Cuts a block down to some of its statements and what they need."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.ir.stmt import LOOPS, Block, For, Forever, Jump, Let, Parallel, Stmt, Store, accesses, walk, walk_paths


def needs(stmt: Stmt) -> Iterator[Var | Buffer]:
    """The variables and the per-thread arrays that a statement uses, without the statements inside it."""
    for expr in stmt.expressions():
        yield from expr.variables
    for access in stmt.accesses():
        if access.buffer.scope == "local" and access.mode == "read":
            yield access.buffer.root
        for expr in access.buffer.geometry:
            yield from expr.variables


def backward_slice(block: Block, is_root: Callable[[Stmt], bool]) -> Block:
    """The roots, the bindings and local stores that feed them, and the control flow around all these."""
    paths = dict(walk_paths(block))
    kept: set[Stmt] = set()
    needed: set[Var | Buffer] = set()

    def is_wanted(stmt: Stmt) -> bool:
        if isinstance(stmt, Jump) and stmt.kind != "return":
            loops = [parent for parent in paths[stmt] if isinstance(parent, LOOPS)]
            return not loops or loops[-1] in kept
        if isinstance(stmt, Store) and stmt.place.buffer.root in needed:
            return True
        return (isinstance(stmt, Let) and stmt.var in needed) or is_root(stmt)

    while found := [stmt for stmt in paths if stmt not in kept and is_wanted(stmt)]:
        for stmt in found:
            for new in {*paths[stmt], *(walk([stmt]) if isinstance(stmt, Parallel) else [stmt])} - kept:
                kept.add(new)
                needed.update(needs(new))

    def prune(block: Block) -> Block:
        return tuple(stmt.map_blocks(prune) for stmt in block if stmt in kept)

    return prune(block)


def without_dead_code(block: Block) -> Block:
    def has_effect(stmt: Stmt) -> bool:
        is_private = isinstance(stmt, Let) or (isinstance(stmt, Store) and stmt.place.buffer.root.scope == "local")
        return not (is_private or stmt.blocks) and not (isinstance(stmt, Jump) and stmt.kind != "return")

    addressed = {
        a.buffer.root for s in walk(block) if not isinstance(s, Store) for a in s.accesses() if a.mode != "read"
    }
    return backward_slice(block, lambda s: has_effect(s) or (isinstance(s, Store) and s.place.buffer.root in addressed))


def binds_geometry(block: Block) -> bool:
    """Whether a block binds the address or a size of a tensor that it uses. Such a scalar cannot get another name."""
    bound = {var for stmt in block if not stmt.blocks for var in stmt.binds}
    return any(not bound.isdisjoint(expr.variables) for access in accesses(block) for expr in access.buffer.geometry)


def is_return(stmt: Stmt) -> bool:
    return isinstance(stmt, Jump) and stmt.kind == "return"


def may_wait(stmt: Stmt) -> bool:
    """Whether it is a loop that ends when something has happened."""
    return isinstance(stmt, Forever) or (isinstance(stmt, For) and any(isinstance(x, Jump) for x in walk(stmt.body)))


def escapes(block: Block) -> bool:
    """Whether a jump can leave this block."""
    return any(
        isinstance(stmt, Jump) and (stmt.kind == "return" or not any(isinstance(p, LOOPS) for p in parents))
        for stmt, parents in walk_paths(block)
    )
