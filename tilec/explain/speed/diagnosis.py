"""Puts the estimate, the findings and the machine code together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tilec.analysis.liveness import REGISTER_BYTES
from tilec.cost.counting import UNKNOWN_ITERATIONS
from tilec.cost.rates import SPILL_COST, rates_of
from tilec.cost.workload import LIKELY_SIZE
from tilec.errors import ArgumentError, Remark, did_you_mean
from tilec.explain.facts import KernelFacts
from tilec.explain.replay import Replay
from tilec.explain.speed.facts import Finding, KernelSpeed, Speed
from tilec.explain.speed.loops import hot_loops, live_registers
from tilec.explain.speed.model import Priced, total_cycles
from tilec.explain.speed.overheads import Overheads
from tilec.explain.speed.sass import read_functions
from tilec.explain.speed.timeline import timeline
from tilec.explain.speed.trials import LEAST_GAIN, Trials
from tilec.inference.slow_paths import LARGE_SHARE
from tilec.ir.expr import Var
from tilec.ir.program import Program
from tilec.ir.stmt import walk
from tilec.ir.tmem import Tcgen05Atom
from tilec.options import Options
from tilec.toolchain.nvcc import Binary

_ADVICE = {
    "ptxas": "Use smaller tiles, and leave an accumulator alone between its GEMMs",
    "prefetch": "Load aligned boxes of a tensor into a tile that serves one iteration",
    "conversion": "Index fragments alike in all their loops",
    "layout": "Leave out this T.annotate_layout",
    "wgmma": "Leave the operands' layouts to the compiler, or use smaller tiles",
    "gemm": "Run the GEMM on whole warps",
    "cp.async": "Copy aligned runs of 4, 8 or 16 bytes, without converting them",
    **dict.fromkeys(("producer", "tma", "tcgen05"), "Use smaller tiles or fewer stages"),
}


def run_time_values(program: Program, given: Mapping[str, int | float]) -> dict[Var, int | None]:
    """The dynamic sizes and the integer scalars. None where none is given."""
    variables = [x for x in (*program.sizes, *program.params) if isinstance(x, Var) and x not in program.pointers]
    names = [var.name for var in variables]
    for name in given.keys() - names:
        advice = did_you_mean(name, names) or f"It has {', '.join(names) or 'none'}."
        raise ArgumentError(f"`{name}` is no dynamic size or scalar of {program.name}", program.loc, advice)
    values = {var: given.get(var.name) for var in variables if var.dtype.is_integer}
    for var, value in values.items():
        if value is not None and not (hasattr(value, "__index__") and var.lo <= value <= var.hi):
            message = f"`{var.name}` must be an integer from {var.lo} to {var.hi}, not {value!r}"
            raise ArgumentError(message, program.loc)
    return {var: None if value is None else int(value) for var, value in values.items()}


def diagnose(
    replay: Replay,
    binary: Binary | None,
    kernels: Sequence[KernelFacts],
    remarks: Sequence[Remark],
    asked: Options,
    values: Mapping[Var, int | None],
) -> Speed:
    sizes = {var: int(min(LIKELY_SIZE, var.hi)) if value is None else value for var, value in values.items()}
    launches = [
        Priced(each.plan, each.context, sizes, at > 0, not facts.resources or facts.resources.stack_bytes > 0)
        for at, (each, facts) in enumerate(zip(replay.kernels, kernels, strict=True))
    ]
    spills = [_spill_cycles(launch, facts) for launch, facts in zip(launches, kernels, strict=True)]
    whole = total_cycles(launches) + sum(spills)
    findings = _ranked(replay, launches, remarks, asked, spills) if launches else []
    functions = read_functions(binary) if binary else {}
    details = []
    for watched, facts, launch in zip(replay.kernels, kernels, launches, strict=True):
        code = functions.get(facts.entry)
        loops, registers = (hot_loops(code, facts, watched), live_registers(code, facts)) if code else ((), {})
        details.append(KernelSpeed(facts.entry, loops, registers, timeline(launch)))
    longest = max(launches, key=lambda launch: launch.time().cycles, default=None)
    cycle = 1e3 / rates_of(replay.target).hertz
    assumed = [f"{var.name}={sizes[var]}" for var, value in values.items() if value is None]
    guessed = dict.fromkeys(loop.loc for launch in launches for loop in launch.guessed_loops)
    assumed += [f"at most {UNKNOWN_ITERATIONS} iterations of the loop at {loc}" for loc in guessed]
    atoms = (
        s
        for each in launches
        for s in walk(each.plan.consumer)
        if isinstance(s, Tcgen05Atom) and not each.amounts(s)["tensor"]
    )
    assumed += [f"no time for the tcgen05 instruction at {loc}" for loc in dict.fromkeys(atom.loc for atom in atoms)]
    return Speed(
        ms=whole * cycle,
        bound=longest.time().bound if longest else "launch",
        limit_ms=min(sum(max(launch.limits.values()) for launch in launches), whole) * cycle,
        limited_by=max(longest.limits, key=longest.limits.__getitem__) if longest else "memory",
        assumptions=tuple(assumed),
        findings=tuple(findings),
        kernels=tuple(details),
    )


def _spill_cycles(launch: Priced, facts: KernelFacts) -> float:
    """ptxas counts a value once for each place that spills it, which is taken to be twice."""
    registers = facts.resources.spill_bytes / (2 * REGISTER_BYTES) if facts.resources else 0
    return launch.time().cycles * SPILL_COST * registers


def _ranked(
    replay: Replay, launches: Sequence[Priced], remarks: Sequence[Remark], asked: Options, spills: Sequence[float]
) -> list[Finding]:
    """Faults and known cures by their gain, and then the upper bounds, which no change may reach."""
    whole = total_cycles(launches) + sum(spills)
    trials = Trials(replay.program, launches, replay.options, remarks)
    switches = list(trials.switches(asked))
    cures = [*trials.steps_back(asked), *trials.doubts(), *trials.fast_math(), *trials.stages()]
    warnings = [remark for remark in remarks if remark.verdict == "slow" and remark not in trials.symptoms]
    faults = list(_faults(launches, warnings, trials.symptoms, spills, whole))

    def weight(finding: Finding) -> float:
        """Warnings and switches count as large: the model sees only a part of them, and they are easy to be rid of."""
        return max(finding.gain or 0, LARGE_SHARE if finding.gain is None or finding in switches else 0)

    known = sorted([*switches, *faults, *cures], key=lambda finding: (-weight(finding), -(finding.gain or 0)))
    told = {finding.topic for finding in known}
    overheads = (finding for launch in launches for finding in Overheads(launch, whole).all())
    large = (finding for finding in overheads if weight(finding) >= LEAST_GAIN and finding.topic not in told)
    return [*known, *sorted(large, key=lambda finding: -weight(finding))]


def _faults(
    launches: Sequence[Priced], warnings: Sequence[Remark], symptoms: set[Remark], spills: Sequence[float], whole: float
) -> Iterator[Finding]:
    explained = {(remark.topic, remark.loc) for remark in symptoms}
    for launch, spilled in zip(launches, spills, strict=True):
        part = (launch.time().cycles - launch.launch_cycles()) / whole
        warned = {(remark.topic, remark.loc): remark for remark in warnings}
        for path in launch.slow_paths:
            place = path.topic, path.loc
            if place not in explained and (path.share * part >= LEAST_GAIN or place in warned):
                yield Finding(path.topic, path.loc, path.message, path.advice, path.share * part)
            explained.add(place)
        if remark := warned.get(("spills", launch.context.kernel.loc)):
            cause = remark.message.partition(";")[0]
            yield Finding("spills", remark.loc, cause, "Use smaller fragments or more threads", spilled / whole)
            explained.add((remark.topic, remark.loc))
    for remark in warnings:
        if (remark.topic, remark.loc) not in explained:
            advice = _ADVICE.get(remark.topic, "Change this line so that the reason no longer holds")
            yield Finding(remark.topic, remark.loc, remark.message, advice, None)
