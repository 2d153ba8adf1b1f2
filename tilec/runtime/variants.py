"""Compiles and builds a program for each set of facts that its calls bring, stepping back from slow builds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from tilec.errors import (
    DeviceError,
    PerformanceError,
    PerformanceWarning,
    Remark,
    ResourceError,
    TilecError,
    TilecWarning,
    ToolchainError,
)
from tilec.hardware.targets import Target
from tilec.ir.expr import Var
from tilec.ir.launch import Compiled
from tilec.ir.program import Program
from tilec.options import Facts, Options
from tilec.runtime.aliasing.overlaps import Overlap
from tilec.runtime.aliasing.verdicts import needs_variant
from tilec.runtime.driver import Device
from tilec.toolchain import tools
from tilec.toolchain.nvcc import Binary, CrashError, build
from tilec.toolchain.tools import MissingToolError

HOPEFUL = Facts()
_TOO_FEW_REGISTERS = "Insufficient registers"  # ptxas gives up, where otherwise it would spill
_MANY_BYTES = 1024  # stands for the spills of a build that has far too few registers
# Lower levels, and -O1, would leave fragments in local memory. Given to ptxas too, this one would cost setmaxnreg.
_FEWER_PASSES = "-Xcicc=--Ofast-compile=min"
_UNSET_ACCUMULATOR = "defining accumulator registers"  # two reasons why ptxas serialises wgmmas
_MOVED_OPERAND = "defining input registers"
SourceHook = Callable[[str, Target], str]
_source_hook: SourceHook | None = None
_warning_registry: dict[Any, Any] = {}


def set_source_hook(hook: SourceHook | None) -> None:
    """From now on `hook(source, target)` gives the source to build."""
    global _source_hook
    _source_hook = hook


@dataclass(frozen=True, eq=False)
class Variant:
    options: Options
    compiled: Compiled
    binary: Binary

    @property
    def shortfall(self) -> str | None:
        """Why this build must never be launched, if so."""
        for launch in self.compiled.launches:
            given = self.binary.usage[launch.entry].registers
            if launch.registers and given < launch.registers:
                return (
                    f"ptxas gave {launch.entry} {given} registers a thread, and its warps share out {launch.registers}"
                )
        return None

    def losses(self) -> Iterator[Remark]:
        for launch in self.compiled.launches:
            if (usage := self.binary.usage.get(launch.entry)) is None:  # an export keeps no report
                continue
            if usage.spill_bytes:
                message = (
                    f"each thread spills {usage.spill_bytes:,} bytes of registers to local memory; "
                    "use smaller fragments or more threads"
                )
                yield Remark("slow", "spills", launch.loc, message)
            for loss in usage.losses:
                yield Remark("slow", "ptxas", launch.loc, loss)

    @property
    def complaint(self) -> str:
        return self.shortfall or next(self.losses()).message.partition(";")[0]

    @property
    def badness(self) -> tuple[bool, int, int]:
        usages = self.binary.usage.values()
        return bool(self.shortfall), sum(len(u.losses) for u in usages), sum(u.spill_bytes for u in usages)


class Builds(Protocol):
    """What running a kernel needs of its variants, be they compiled on demand or read from an export."""

    target: Target

    def __hash__(self) -> int: ...

    @property
    def hopeful(self) -> Compiled: ...

    @property
    def hoped_divisors(self) -> tuple[tuple[Var, int], ...]:
        """Those of `hopeful`, which need not be compiled to tell."""

    def get(self, facts: Facts) -> Variant: ...

    def needs_variant(self, overlap: Overlap) -> bool:
        """Whether the overlap belongs among the facts. Raises if no variant can give the serial result."""

    def cubin_for(self, variant: Variant, card: Device) -> bytes: ...

    def arch_for(self, card: Device) -> str:
        """What that cubin is built for."""


def require_shared_memory(variant: Variant, card: Device, advice: str) -> None:
    for launch in variant.compiled.launches:
        if launch.shared_bytes > card.shared_bytes:
            message = (
                f"the kernel needs {launch.shared_bytes:,} bytes of shared memory; "
                f"a block on {card.name} may have {card.shared_bytes:,}"
            )
            raise ResourceError(message, launch.loc, advice)


class Variants:
    """The builds of one program for one target."""

    def __init__(self, program: Program, target: Target, options: Options, strict: bool) -> None:
        self.program, self.target, self.options, self.strict = program, target, options, strict
        self.remarks: dict[Remark, None] = {}
        self._hook = _source_hook
        self._lock = threading.RLock()
        self._compiled: dict[tuple[Options, Facts], Compiled] = {}
        self._built: dict[Facts, Variant] = {}
        self._rebuilt: dict[tuple[Variant, str], Binary] = {}
        self._build_hopeful()
        self.hopeful_remarks = tuple(self.remarks)

    def _build_hopeful(self) -> None:
        try:
            self.get(HOPEFUL)
        except MissingToolError:
            if self.strict:
                raise
            self._announce(self.hopeful.remarks)  # the source and the interpreter serve; a launch will raise again

    @functools.cached_property
    def hoped_divisors(self) -> tuple[tuple[Var, int], ...]:
        from tilec.compiler import hoped_divisors

        return hoped_divisors(self.program)

    @property
    def hopeful_build(self) -> Variant | None:
        """None without nvcc."""
        return self._built.get(HOPEFUL)

    @property
    def hopeful(self) -> Compiled:
        built = self._built.get(HOPEFUL)
        return built.compiled if built else self._compile(self.options, HOPEFUL)

    def get(self, facts: Facts) -> Variant:
        if variant := self._built.get(facts):
            return variant
        with self._lock:
            if facts not in self._built:
                variant, remarks = self._best_attempt(facts)
                # The compiler doubts threads that may meet in an overlap. The launcher has shown that they do not.
                own = (x for x in variant.compiled.remarks if not (facts.overlaps and x.verdict == "suspect"))
                if not any(usage.stack_bytes for usage in variant.binary.usage.values()):
                    own = (x for x in own if x.topic != "stack")  # ptxas has kept the arrays in registers after all
                self._announce((*own, *remarks, *variant.losses()))
                self._built[facts] = variant
            return self._built[facts]

    def needs_variant(self, overlap: Overlap) -> bool:
        return needs_variant(self.program, overlap, self.options.insert_barriers)

    @property
    def built(self) -> list[Facts]:
        return list(self._built)

    def unannounced(self, facts: Facts) -> Variant:
        """For an export, which holds variants that no call has asked for: their slow paths concern nobody yet."""
        with self._lock:
            return self._built.get(facts) or self._best_attempt(facts)[0]

    def translated(self, facts: Facts) -> Compiled:
        return self._compile(self.options, facts)

    def arch_for(self, card: Device) -> str:
        return card.arch

    def cubin_for(self, variant: Variant, card: Device) -> bytes:
        """On another card than the target, the same source is built for that card."""
        advice = f"It was compiled for {self.target}. Leave out `target` to compile for the GPU at hand."
        require_shared_memory(variant, card, advice)
        if card.arch == self.target.name:
            return variant.binary.cubin
        with self._lock:
            if (variant, card.arch) not in self._rebuilt:
                refusal = f"{card.name} ({card.arch}) cannot run this kernel"
                try:
                    binary = build(variant.compiled.source, card.arch, variant.compiled.flags)
                except ToolchainError as error:
                    raise DeviceError(refusal, self.program.loc, advice, *error.notes[:1]) from error
                rebuilt = dataclasses.replace(variant, binary=binary)
                if rebuilt.shortfall:
                    raise DeviceError(f"{refusal}: {rebuilt.shortfall}", self.program.loc, advice)
                self._announce(tuple(rebuilt.losses()))
                self._rebuilt[variant, card.arch] = binary
            return self._rebuilt[variant, card.arch].cubin

    def _best_attempt(self, facts: Facts) -> tuple[Variant, list[Remark]]:
        attempts = [self._attempt(self.options, facts)]
        with contextlib.suppress(ResourceError):
            while any((last := attempts[-1]).badness):
                spill_bytes = _MANY_BYTES if last.shortfall else last.badness[-1]
                options = _with_workaround(last) or self._next_best(last.options, facts, spill_bytes)
                if options is None or any(options == attempt.options for attempt in attempts):
                    break
                attempts.append(self._attempt(options, facts))
            if len(attempts) > 2 and not any(attempts[-1].badness):  # the last step may be all that was needed
                alone = dataclasses.replace(self.options, **_changes(attempts[-2].options, attempts[-1].options))
                if all(alone != x.options for x in attempts) and not any(
                    (direct := self._attempt(alone, facts)).badness
                ):
                    attempts[1:] = [direct]
        best = min(attempts, key=lambda attempt: attempt.badness)
        if best.shortfall:
            advice = 'Drop flags that limit registers, or pass pass_configs={"tilec.warp_specialize": False}.'
            raise ResourceError(f"the kernel would wait forever: {best.shortfall}", self.program.loc, advice)
        steps = itertools.pairwise(attempts[: attempts.index(best) + 1])
        return best, [self._step_back_remark(old.options, new.options, old.complaint) for old, new in steps]

    def _next_best(self, options: Options, facts: Facts, spill_bytes: int) -> Options | None:
        from tilec.ranking import ranked_candidates

        return next(ranked_candidates(self.program, self.target, options, facts, spill_bytes), None)

    def _step_back_remark(self, abandoned: Options, options: Options, cause: str) -> Remark:
        changes = ", ".join(f"{name}={value}" for name, value in _changes(abandoned, options).items())
        return Remark("declined", "step back", self.program.loc, f"compiled again with {changes}, because {cause}")

    def _attempt(self, options: Options, facts: Facts) -> Variant:
        compiled = self._compile(options, facts)
        try:
            binary = build(compiled.source, self.target.name, compiled.flags)
        except CrashError:
            if _FEWER_PASSES in options.compile_flags or _is_nvcc_before_12_9():  # which brought that flag
                raise
            gentler = dataclasses.replace(options, compile_flags=(*options.compile_flags, _FEWER_PASSES))
            self._announce((self._step_back_remark(options, gentler, "nvcc crashed"),))
            return self._attempt(gentler, facts)
        except ToolchainError as error:
            if not any(_TOO_FEW_REGISTERS in note for note in error.notes):
                raise
            # A producer lowers the registers that a thread starts with, and mma.sync needs few at once.
            last_resort: dict[str, Any] = {"warp_specialize" if options.warp_specialize else "wgmma": False}
            fallback = self._next_best(options, facts, _MANY_BYTES) or dataclasses.replace(options, **last_resort)
            if fallback == options:
                raise
            self._announce((self._step_back_remark(options, fallback, "one instruction needs more registers"),))
            return self._attempt(fallback, facts)
        for launch in compiled.launches:
            if launch.entry not in binary.usage:
                raise ToolchainError(f"the build holds no kernel named {launch.entry}", launch.loc)
        return Variant(options, compiled, binary)

    def _compile(self, options: Options, facts: Facts) -> Compiled:
        if (options, facts) not in self._compiled:
            compiled = self._translate(options, facts)
            if self._hook:
                compiled = dataclasses.replace(compiled, source=self._hook(compiled.source, self.target))
            self._compiled[options, facts] = compiled
        return self._compiled[options, facts]

    def _translate(self, options: Options, facts: Facts) -> Compiled:
        return _compile_program(self.program, self.target, options, facts)

    def _announce(self, remarks: tuple[Remark, ...]) -> None:
        slow = [remark for remark in remarks if remark.verdict == "slow"]
        if self.strict and slow:
            advice = "Without strict=True this is a warning."
            raise PerformanceError(f"{slow[0].topic}: {slow[0].message}", slow[0].loc, *map(str, slow[1:]), advice)
        for remark in remarks:
            if remark not in self.remarks and remark.verdict in ("slow", "suspect"):
                category = PerformanceWarning if remark.verdict == "slow" else TilecWarning
                text = f"{remark.topic}: {remark.message}"
                warnings.warn_explicit(text, category, remark.loc.file, remark.loc.line, registry=_warning_registry)
            self.remarks[remark] = None


def _is_nvcc_before_12_9() -> bool:
    return tools.release(tools.find("nvcc")) < (12, 9)


def _with_workaround(variant: Variant) -> Options | None:
    """For wgmmas that ptxas serialises needlessly. It costs less than giving up a decision."""
    options, complaints = variant.options, " ".join(loss.message for loss in variant.losses())
    # ptxas 12.8 does so if an accumulator enters a loop unset, even though the first wgmma ignores it.
    if _UNSET_ACCUMULATOR in complaints and options.fold_clears is None and _is_nvcc_before_12_9():
        return dataclasses.replace(options, fold_clears=False)
    if _MOVED_OPERAND in complaints and not options.anchor_operands:
        return dataclasses.replace(options, anchor_operands=True)
    return None


def _changes(old: Options, new: Options) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(new).items() if value != getattr(old, name)}


def _compile_program(program: Program, target: Target, options: Options, facts: Facts) -> Compiled:
    from tilec.compiler import compile_program

    try:
        return compile_program(program, target, options, facts)
    except TilecError:
        raise
    except Exception as error:
        message = f"internal error while compiling {program.name} for {target}: {type(error).__name__}: {error}"
        advice = "This is a bug in tilec, not in your program. Please report it, with the program and this traceback."
        raise TilecError(message, program.loc, advice) from error
