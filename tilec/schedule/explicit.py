"""The parts of the schedule that a program takes over."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.ir.context import Context
from tilec.ir.stmt import Barrier, Block, Collective, Extern, Jump, walk
from tilec.schedule.registers import RegisterPlan


@dataclass(frozen=True, slots=True)
class Demands:
    """What the program's own statements ask of its launch."""

    registers: RegisterPlan | None = None
    dependent_launch: bool = False
    cooperative: bool = False


def resolve_explicit(body: Block, context: Context) -> Block:
    return body


def demands_of(body: Block, context: Context) -> Demands:
    return Demands()


def synchronises_by_hand(body: Block, context: Context) -> str | None:
    """Why the compiler may add no roles, persistence or clusters to this kernel, and overlay none of its tiles."""
    if not context.options.insert_barriers:
        return "the program places its own barriers"
    for stmt in walk(body):
        counts_threads = (
            (isinstance(stmt, Barrier) and stmt.number is not None)
            or (isinstance(stmt, Collective) and stmt.name.startswith("block_"))
            or (isinstance(stmt, Extern) and any("__syncthreads" in text for text in context.kernel.prelude))
        )
        if counts_threads or (isinstance(stmt, Jump) and stmt.kind == "return"):
            return f"line {stmt.loc.line} synchronises or ends the block's threads by hand"
    return None
