"""Which threads run which statements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tilec.explain.facts import Role
from tilec.hardware.targets import WARP
from tilec.ir.context import Context, Threads
from tilec.ir.explicit import RegisterBudget
from tilec.ir.stmt import Block, OnThreads, Stmt, walk, walk_paths
from tilec.plan import Plan

_OWN = "consumer"  # the schedule's name for the program's own threads


class Roles:
    """The roles that the schedule formed, and the ranges of whole warps that the program sets apart itself."""

    def __init__(self, plan: Plan, context: Context) -> None:
        assert context.journal is not None
        self._blocks: Mapping[str, Block] = {
            r: block for r, block in context.journal.snapshots[-1].roles.items() if block
        }
        self._context = context
        added = [name for name in self._blocks if name != _OWN]
        self._own = _OWN if added else "all threads"
        self.all = [Role(self._own, *context.consumers, plan.registers.consumer)]
        budgets: dict[Threads, int | None] = {}
        for stmt, parents in walk_paths(self._blocks.get(_OWN, ())):
            if isinstance(stmt, OnThreads) and self._range((*parents, stmt)) == (stmt.first, stmt.count):
                counts = [inner.count for inner in walk(stmt.body) if isinstance(inner, RegisterBudget)]
                threads = Threads(stmt.first, stmt.count)
                budgets[threads] = counts[-1] if counts else budgets.get(threads)
        self.all += [Role(str(threads), *threads, budgets[threads]) for threads in sorted(budgets)]
        for number, name in enumerate(added):
            size = next(role.threads.size for role in plan.roles if role.name == name)
            self.all.append(Role(name, context.consumers.end + number * WARP, size, plan.registers.producer))

    def statements(self) -> Iterator[tuple[Stmt, str]]:
        for name, block in self._blocks.items():
            for stmt, parents in walk_paths(block):
                yield stmt, name if name != _OWN else str(self._range(parents) or self._own)

    def of_warp(self, warp: int) -> Role | None:
        """The narrowest. Some warps are launched only to give up their registers."""
        holders = [role for role in self.all if 0 <= warp * WARP - role.first_thread < role.threads]
        return min(holders, key=lambda role: role.threads, default=None)

    def _range(self, path: tuple[Stmt, ...]) -> Threads | None:
        ranges = (Threads(stmt.first, stmt.count) for stmt in path if isinstance(stmt, OnThreads))
        return next((threads for threads in ranges if threads.are_whole() and threads != self._context.block), None)
