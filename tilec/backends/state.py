"""What the parts of the lowering share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from tilec.errors import Loc
from tilec.hardware.targets import WARP
from tilec.ir.context import Context, Threads
from tilec.ir.expr import ZERO, Expr, Var, as_expr
from tilec.ir.launch import TensorMapSpec
from tilec.ir.scheduled import Instruction
from tilec.ir.stmt import Block, For, Gemm, Stmt


@dataclass(frozen=True)
class Site:
    """Where a statement stands: which threads run it, and inside which statements."""

    context: Context
    threads: Threads
    warp: Expr  # counted from the first of `threads`, if they are whole warps
    lane: Var
    parents: tuple[Stmt, ...] = ()
    tensor_maps: dict[TensorMapSpec, Var] = field(default_factory=dict)

    @property
    def thread(self) -> Expr:
        """Counted from the first of `threads`."""
        return (
            self.warp * WARP + self.lane
            if self.threads.are_whole()
            else self.context.kernel.thread - self.threads.first
        )

    def inside(self, stmt: Stmt) -> Site:
        return replace(self, parents=(*self.parents, stmt))


class Emitter(Protocol):
    """Lowers a GEMM whose plan names it. Its operands have the layouts that `hardware.mma` prescribes."""

    def __call__(self, gemm: Gemm, site: Site) -> Block: ...


@functools.singledispatch
def lower_instruction(stmt: Instruction, site: Site, lower_block: Callable[[Block, Site], Block]) -> Block:
    """Each kind of `Instruction` registers its own lowering."""
    raise AssertionError(f"nothing lowers {type(stmt).__name__}")


def unrolled(
    name: str,
    extent: int,
    body: Callable[[Expr], Iterable[Stmt]],
    loc: Loc,
    kind: Literal["serial", "unrolled"] = "unrolled",
) -> Block:
    """A loop, or its body alone if it has one iteration."""
    if extent == 1:
        return tuple(body(ZERO))
    var = Var.counter(name, extent)
    return (For(var, as_expr(extent), tuple(body(var)), kind, loc=loc),)
