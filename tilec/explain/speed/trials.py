"""Findings with a known cure: it schedules the program again with one thing changed, and prices the difference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from tilec.errors import Loc, Remark, ResourceError
from tilec.explain.speed.facts import Finding
from tilec.explain.speed.model import Priced, remarks_of, replanned, total_cycles
from tilec.explain.terms import with_term
from tilec.ir.program import Program
from tilec.ir.stmt import For, Stmt, transform, walk
from tilec.options import DECISIONS, Options

LEAST_GAIN = 0.03  # below this, the model's own errors are larger
_UNSEEN = 0.005
_FOR_CORRECTNESS = ("insert_barriers", "insert_fences")
_ON_BY_DEFAULT = [
    field.name for field in fields(Options) if field.default is True and field.name not in _FOR_CORRECTNESS
]
_SWITCHES = (*DECISIONS, *_ON_BY_DEFAULT, "max_sms")
_MORE_STAGES = 3  # than the program has, at the most


class Trials:
    def __init__(self, program: Program, launches: Sequence[Priced], built: Options, remarks: Sequence[Remark]) -> None:
        self._program, self._launches, self._built, self._remarks = program, launches, built, remarks
        self._cycles = total_cycles(launches)
        self.symptoms: set[Remark] = set()
        """The warnings that would go with one of the user's switches."""

    def switches(self, asked: Options) -> Iterator[Finding]:
        """Where the user overrules the compiler, whose rules come from a card and count where the model is blind."""
        for name in _SWITCHES:
            value, default = getattr(asked, name), getattr(Options(), name)
            if value == default or not (other := self._with({name: default})):
                continue
            gain, remarks = self._gain(other), remarks_of(other)
            taken = next((x for x in remarks if (x.verdict, x.topic) == ("applied", name) and value is False), None)
            if gain >= (-LEAST_GAIN if taken else LEAST_GAIN):
                warned = {(remark.topic, remark.loc) for remark in remarks if remark.verdict == "slow"}
                slow = {
                    remark for launch in self._launches for remark in launch.context.remarks if remark.verdict == "slow"
                }
                self.symptoms |= {remark for remark in slow if (remark.topic, remark.loc) not in warned}
                effect = taken or next((x for x in remarks if x.verdict == "applied" and x not in self._remarks), None)
                cause = f"{with_term(name)} is {'switched off' if value is False else f'set to {value}'}"
                cause += f". By default, {_told(effect)}" if effect else ""
                loc = effect.loc if effect else self._home
                advice = f"{'Leave out' if gain >= LEAST_GAIN else 'Time the kernel without'} {name}={value}"
                yield Finding(name, loc, cause, advice, gain if gain >= _UNSEEN else None)

    def steps_back(self, asked: Options) -> Iterator[Finding]:
        given_up = [
            name for name in _SWITCHES if getattr(self._built, name) is False and getattr(asked, name) is not False
        ]
        other = self._with({name: getattr(asked, name) for name in given_up}) if given_up else None
        if other and (gain := self._gain(other)) >= LEAST_GAIN:
            names = " and ".join(map(with_term, given_up))
            cause = f"{names} had to be switched off, since ptxas spilled or serialised wgmmas"
            yield Finding("step back", self._home, cause, "Use smaller tiles, or more threads for them", gain)

    def doubts(self) -> Iterator[Finding]:
        """Decisions that a rule has declined, and for which the model speaks."""
        doubted = {name for launch in self._launches for name in launch.journal.doubted}
        declined = {x.topic: x for x in self._remarks if x.verdict == "declined" and x.topic in doubted}
        for name, remark in declined.items():
            other = self._with({name: True})
            # The model credits an early start to every launch, and cannot see the crowding that the rule has measured.
            if other and _starts_early(other) != _starts_early(self._launches):
                continue
            if gain := self._safe_gain(other):
                cause = f"the cost model favours {with_term(name)}, which a rule declined: {remark.message}"
                yield Finding(name, remark.loc, cause, f"Time the kernel with {name}=True", gain)

    def fast_math(self) -> Iterator[Finding]:
        slowest = max(self._launches, key=lambda launch: launch.load.loop.special + launch.load.edge.special)
        has_any = slowest.load.loop.special + slowest.load.edge.special
        if has_any and not self._built.fast_math and (gain := self._safe_gain(self._with({"fast_math": True}))):
            leaves = (stmt for stmt in walk(slowest.context.kernel.body) if not isinstance(stmt, For))
            loc = max(leaves, key=lambda stmt: slowest.amounts(stmt)["special"]).loc
            cause = "exponentials, roots and divisions are computed to full precision"
            yield Finding("fast_math", loc, cause, "Pass fast_math=True, if approximations will do", gain)

    def stages(self) -> Iterator[Finding]:
        """Each pipelined loop, deeper for as long as that pays, or else one stage shallower."""
        loops = {
            s.loc: s.stages for k in self._program.kernels for s in walk(k.body) if isinstance(s, For) and s.stages
        }
        for loc, stages in loops.items():
            best, gain = stages, 0.0
            for deeper in range(stages + 1, stages + _MORE_STAGES + 1):
                if (more := self._safe_gain(self._with_stages(loc, deeper))) < gain + LEAST_GAIN:
                    break
                best, gain = deeper, more
            cause = f"num_stages={stages} is too shallow a pipeline to hide the loads"
            if not gain and stages > 2:
                best, gain = stages - 1, self._safe_gain(self._with_stages(loc, stages - 1))
                cause = (
                    f"num_stages={stages} takes shared memory that would serve better otherwise, as for a second block"
                )
            if gain:
                yield Finding("num_stages", loc, cause, f"Use num_stages={best}", gain)

    @property
    def _home(self) -> Loc:
        return self._launches[0].context.kernel.loc

    def _with(self, changes: Mapping[str, Any], program: Program | None = None) -> list[Priced] | None:
        options, target = replace(self._built, **changes), self._launches[0].context.target
        try:
            return replanned(program or self._program, target, options, self._launches)
        except ResourceError:
            return None

    def _with_stages(self, loc: Loc, stages: int) -> list[Priced] | None:
        def restaged(stmt: Stmt) -> list[Stmt]:
            return [replace(stmt, stages=stages) if isinstance(stmt, For) and stmt.stages and stmt.loc == loc else stmt]

        kernels = tuple(replace(kernel, body=transform(kernel.body, restaged)) for kernel in self._program.kernels)
        return self._with({}, replace(self._program, kernels=kernels))

    def _gain(self, other: Sequence[Priced]) -> float:
        return 1 - total_cycles(other) / self._cycles

    def _safe_gain(self, other: Sequence[Priced] | None) -> float:
        """0 unless it is worth a try: large enough, and unlikely to spill."""
        if other is None:
            return 0
        pairs = zip(self._launches, other, strict=True)
        spills = any(new.load.spare_registers < min(old.load.spare_registers, 0) for old, new in pairs)
        return gain if not spills and (gain := self._gain(other)) >= LEAST_GAIN else 0


def _starts_early(launches: Sequence[Priced]) -> list[bool]:
    return [launch.plan.dependent_launch for launch in launches]


def _told(remark: Remark) -> str:
    return f"the GEMM runs as {remark.message}" if remark.topic == "gemm" else remark.message
