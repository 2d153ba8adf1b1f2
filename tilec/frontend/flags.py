"""Finds the statements that order memory although the program does not say so with a `memory_order`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from tilec.analysis.slicing import may_wait
from tilec.ir.stmt import Atomic, Block, Extern, Stmt, accesses, replace_statements, walk, walk_paths

# The words of CUDA and PTX with which a function can fence, poll or signal. `asm volatile (` is none of them.
_ORDERING_WORDS = re.compile(
    r"threadfence|membar|fence\.(?!proxy|sync)|acquire|release|acq_rel|seq_cst|atomic|\batom\.|\bred\.|volatile\b(?!\s*\()"
    r"|griddepcontrol|GridDependency|__syncthreads|\bbar(rier)?\.|mbarrier"
)


def mark_flags(body: Block, prelude: Sequence[str]) -> Block:
    """Marks the atomics on a buffer that a loop polls, and the calls of functions that may fence."""
    polled = {
        stmt.place.buffer.root
        for stmt, parents in walk_paths(body)
        if isinstance(stmt, Atomic) and stmt.result and stmt.kind != "load" and any(map(may_wait, parents))
    }
    polled |= {stmt.place.buffer.root for stmt in walk(body) if isinstance(stmt, Atomic) and stmt.is_flag}
    marked: dict[Stmt, list[Stmt]] = {}
    for stmt in walk(body):
        if isinstance(stmt, Atomic) and stmt.place.buffer.root in polled:
            marked[stmt] = [replace(stmt, is_flag=True)]
        elif isinstance(stmt, Extern) and _may_fence(stmt, prelude):
            marked[stmt] = [replace(stmt, may_fence=True)]
    return replace_statements(body, marked) if marked else body


def _may_fence(call: Extern, prelude: Sequence[str]) -> bool:
    """A function whose source is not at hand can do anything with a tensor's address."""
    if _ORDERING_WORDS.search(call.name):
        return True
    name = call.name.partition("<")[0].rpartition("::")[2]
    if any(name in text for text in prelude):
        return any(_ORDERING_WORDS.search(text) for text in prelude)
    return any(access.buffer.scope == "global" and access.indices is None for access in accesses([call]))
