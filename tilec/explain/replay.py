"""Compiles a built kernel again with a journal, and prints its IR as any pass left it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tilec.backends.lowering import Lowered
from tilec.compiler import compile_program
from tilec.errors import ArgumentError, did_you_mean
from tilec.explain.plans import format_plan
from tilec.hardware.targets import Target
from tilec.ir.context import Context
from tilec.ir.journal import WHOLE, Journal, Snapshot
from tilec.ir.launch import Compiled
from tilec.ir.printer import format_program
from tilec.ir.program import Kernel, Program
from tilec.ir.stmt import Block, Stmt
from tilec.options import Options
from tilec.plan import Plan

STAGES = ("ir", "plan", "scheduled", "cuda", "ptx", "sass")
_SPLIT_GRID = "plan_grid"  # from this pass on, the grid is the schedule's


@dataclass(frozen=True, eq=False)
class Role(Stmt):
    """Only for printing."""

    name: str
    body: Block
    block_fields = ("body",)


@dataclass(frozen=True)
class Watched:
    plan: Plan
    lowered: Lowered
    context: Context
    journal: Journal


class Replay:
    """The compiler is a pure function, so the same program and options take the same way again."""

    def __init__(self, program: Program, target: Target, options: Options) -> None:
        self.program, self.target, self.options = program, target, options
        self.kernels: list[Watched] = []
        self.compiled: Compiled = compile_program(program, target, options, watch=self._watch)

    def _watch(self, plan: Plan, lowered: Lowered, context: Context) -> Lowered:
        assert context.journal is not None
        self.kernels.append(Watched(plan, lowered, context, context.journal))
        return lowered

    @property
    def passes(self) -> list[str]:
        return list(dict.fromkeys(snapshot.name for each in self.kernels for snapshot in each.journal.snapshots))

    def plans(self) -> str:
        return "\n".join(format_plan(each.context.kernel.name, each.plan) for each in self.kernels)

    def ir_after(self, name: str) -> str:
        """`name` is a pass, or "scheduled" for the last."""
        if name != "scheduled" and name not in self.passes:
            raise unknown_stage(name, self.passes)
        kernels = []
        for each in self.kernels:
            names = [snapshot.name for snapshot in each.journal.snapshots]
            position = max((at for at, other in enumerate(names) if other == name), default=len(names) - 1)
            kernel = _kernel_after(each.journal.snapshots[position], each.context.kernel)
            if _SPLIT_GRID in names[: position + 1]:
                launched = (*each.plan.work.indices, *kernel.block[len(each.plan.work.indices) :])
                kernel = replace(kernel, grid=each.plan.work.grid, block=launched, threads=each.plan.threads)  # type: ignore[arg-type]
            kernels.append(kernel)
        return format_program(replace(self.program, kernels=tuple(kernels))) + "\n"


def _kernel_after(snapshot: Snapshot, kernel: Kernel) -> Kernel:
    roles = {name: block for name, block in snapshot.roles.items() if block}
    if WHOLE in roles or len(roles) < 2:
        body = next(iter(roles.values()), ())
    else:
        body = tuple(Role(name, block, loc=kernel.loc) for name, block in roles.items())
    known: dict[Any, Any] = {buffer: (layout, buffer.loc) for buffer, layout in snapshot.layouts.items()}
    return replace(kernel, body=body, layouts={**kernel.layouts, **known})


def unknown_stage(name: str, passes: Iterable[str]) -> ArgumentError:
    passes = list(passes)
    advice = did_you_mean(name, [*STAGES, *passes]) or f"The passes are {', '.join(passes)}."
    return ArgumentError(
        f"there is no stage or pass named {name!r}", None, advice, f"The stages are {', '.join(STAGES)}."
    )
