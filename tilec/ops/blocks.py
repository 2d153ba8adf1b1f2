"""Picks the block shape of a ready kernel for each call: a stored tuning result, or else the cost model's choice."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tilec.autotuner import CostModel, autotune
from tilec.autotuner.cases import bind
from tilec.autotuner.estimates import variables_of
from tilec.autotuner.results import was_ever_tuned
from tilec.errors import PerformanceWarning, Remark, ResourceError
from tilec.hardware.targets import Target
from tilec.ir.expr import Var
from tilec.ir.launch import Compiled
from tilec.math import round_up
from tilec.ops.stored import Value, stored
from tilec.options import Facts, Options
from tilec.runtime import driver
from tilec.runtime.api import JITKernel
from tilec.runtime.configs import make_options
from tilec.runtime.jit import jit
from tilec.runtime.signature import Signature
from tilec.runtime.targets import parse_target, target_of
from tilec.runtime.variants import Variants

Config = Mapping[str, Any]  # keywords of a factory, and perhaps "pass_configs"
_STEPS_IN_AN_OCTAVE = 4


class _Options(NamedTuple):
    target: Target | None = None
    tune: bool = False
    results: str | os.PathLike[str] | None = None


_options = _Options()  # not a context variable, since gradients are computed in other threads


@contextlib.contextmanager
def options(
    *, target: object = None, tune: bool = False, results: str | os.PathLike[str] | None = None
) -> Iterator[None]:
    """Changes how the ready kernels are built within the block, in every thread.

    Args:
        target: By default the tensors' GPU, or "sm_90a" in the simulator.
        tune: Times the block shapes of each new kind of call, and stores the winner for later processes.
        results: The JSON file of tuning results; by default one in the cache.
    """
    global _options
    outer, _options = _options, _Options(None if target is None else parse_target(target), tune, results)
    try:
        yield
    finally:
        _options = outer


def target_for(device: torch.device) -> Target:
    if _options.target is not None:
        return _options.target
    return target_of(driver.device(device.index)) if device.type == "cuda" else parse_target("sm_90a")


def processors(device: torch.device) -> int:
    return driver.device(device.index).multiprocessors if device.type == "cuda" else target_for(device).sms


def bucket(size: int) -> int:
    """Sizes that are rounded up alike share a choice.

    >>> [bucket(size) for size in (0, 7, 9, 1000, 1025)]
    [0, 7, 10, 1024, 1280]
    """
    step = max(1, (1 << max(size - 1, 1).bit_length() - 1) // _STEPS_IN_AN_OCTAVE)
    return round_up(size, step)


class _VariantsOnDemand(Variants):
    """Builds only what calls ask for. With an odd length, the variant for aligned sizes would never run."""

    def __init__(self, candidate: _Candidate) -> None:
        program = candidate.program.program
        options = make_options(program, candidate.config.get("pass_configs"), None)
        self._candidate = candidate
        super().__init__(program, candidate.target, options, strict=False)

    def _stored(self, key: object, compute: Callable[[], Value]) -> Value:
        each, program = self._candidate, self.program
        shared = *program.params, *program.sizes, *program.scratch
        return stored(each.factory, (each.fixed, each.config, each.target, key), compute, shared)

    @functools.cached_property
    def hoped_divisors(self) -> tuple[tuple[Var, int], ...]:
        return self._stored("divisors", lambda: super(_VariantsOnDemand, self).hoped_divisors)

    def _translate(self, options: Options, facts: Facts) -> Compiled:
        return self._stored((options, facts), functools.partial(super()._translate, options, facts))

    def _next_best(self, options: Options, facts: Facts, spill_bytes: int) -> Options | None:
        key = options, facts, spill_bytes
        return self._stored(key, functools.partial(super()._next_best, *key))

    def _build_hopeful(self) -> None:
        pass

    def _announce(self, remarks: tuple[Remark, ...]) -> None:
        """A warning of a slow path would name a line that the user never wrote."""
        super()._announce(tuple(remark for remark in remarks if remark.verdict != "slow"))


@dataclass
class _Candidate:
    factory: Callable[..., Any]
    fixed: tuple[Hashable, ...]
    config: Config
    target: Target
    model: CostModel | None = None  # none until there is a choice to make
    kernel: JITKernel | None = None

    @functools.cached_property
    def program(self) -> Any:
        return self.factory(*self.fixed, **{name: x for name, x in self.config.items() if name != "pass_configs"})


class Request(NamedTuple):
    """A call of a family."""

    family: Family
    fixed: tuple[Hashable, ...]
    work: Mapping[str, int]
    args: tuple[Any, ...]

    @property
    def kernel(self) -> JITKernel:
        return self.family.kernel_for(self.fixed, self.work, self.args)


class _DryRun(threading.local):
    note: Callable[[Request], None] | None = None


_dry_run = _DryRun()


@contextlib.contextmanager
def dry_run(note: Callable[[Request], None]) -> Iterator[None]:
    """Within it, this thread's calls of families go to `note`, and no kernel runs."""
    outer, _dry_run.note = _dry_run.note, note
    try:
        yield
    finally:
        _dry_run.note = outer


def is_dry_run() -> bool:
    return _dry_run.note is not None


@dataclass
class Family:
    """The kernels of one factory. All configs give the same parameters, so a call's arguments suit each of them.

    `configs(target, *fixed)` lists the block shapes worth trying. Those that do not fit the target are dropped.
    The first is kept unless another's estimate is better by the share `margin`.
    """

    factory: Callable[..., Any]
    configs: Callable[..., Sequence[Config]]
    roundings: Mapping[str, Callable[[int], int]] = field(default_factory=dict)  # for some sizes, in place of `bucket`
    margin: float = 0
    _candidates: dict[Hashable, list[_Candidate]] = field(default_factory=dict)
    _fitting: dict[Hashable, list[_Candidate]] = field(default_factory=dict)
    _chosen: dict[tuple[Any, ...], JITKernel] = field(default_factory=dict)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def __call__(self, fixed: tuple[Hashable, ...], work: Mapping[str, int], *args: Any) -> None:
        """Runs the best kernel on `args`, the first of which is a tensor.

        `fixed` are the factory's first arguments, and their `repr` must tell them apart. `work` has the sizes and
        scalars that the choice depends on.
        """
        if _dry_run.note:
            _dry_run.note(Request(self, fixed, work, args))
        else:
            self.kernel_for(fixed, work, args)(*args)

    def kernel_for(self, fixed: tuple[Hashable, ...], work: Mapping[str, int], args: Sequence[Any]) -> JITKernel:
        work = {name: self.roundings.get(name, bucket)(size) for name, size in work.items()}
        key = fixed, args[0].device, _options, *work.values()
        if (kernel := self._chosen.get(key)) is None:
            with self._lock, warnings.catch_warnings():
                warnings.simplefilter("ignore", PerformanceWarning)  # they would name lines that the user never wrote
                best = self._choose(fixed, work, args)
                if best.kernel is None:
                    signature = Signature(best.program.program, None)
                    best.kernel = JITKernel(best.program, signature, _VariantsOnDemand(best))
                kernel = self._chosen[key] = best.kernel
        return kernel

    def _listed(self, fixed: tuple[Hashable, ...], target: Target) -> list[_Candidate]:
        if (fixed, target) not in self._candidates:
            configs = self.configs(target, *fixed)
            self._candidates[fixed, target] = [_Candidate(self.factory, fixed, config, target) for config in configs]
        return self._candidates[fixed, target]

    def candidates(self, fixed: tuple[Hashable, ...], target: Target) -> list[_Candidate]:
        """Those that fit. To tell, each is scheduled, which is most of a first call's time."""
        if (fixed, target) not in self._fitting:
            listed, fitting, refusal = self._listed(fixed, target), [], None
            for each in listed:
                try:
                    if listed[1:]:
                        each.model = CostModel(each.program, target, each.config.get("pass_configs"))
                    fitting.append(each)
                except ResourceError as error:
                    refusal = error
            if refusal and not fitting:
                raise refusal
            self._fitting[fixed, target] = fitting
        return self._fitting[fixed, target]

    def _choose(self, fixed: tuple[Hashable, ...], work: Mapping[str, int], args: Sequence[Any]) -> _Candidate:
        target = target_for(args[0].device)
        listed = self._listed(fixed, target)
        if not listed[1:]:
            return listed[0]
        may_be_tuned = _options.tune or _options.results or was_ever_tuned(self.factory.__name__)
        if may_be_tuned and (tuned := self._tuned(fixed, self.candidates(fixed, target), work, args)):
            return tuned
        key = fixed, target, [each.config for each in listed], self.margin, work
        return listed[stored(self.factory, key, lambda: listed.index(self._fastest(fixed, target, work, args)))]

    def _fastest(
        self, fixed: tuple[Hashable, ...], target: Target, work: Mapping[str, int], args: Sequence[Any]
    ) -> _Candidate:
        candidates = self.candidates(fixed, target)
        values = bind(Signature(candidates[0].program.program, None), args).values
        sizes = {var.name: work.get(var.name, x) for var, x in values.items() if isinstance(x, int)}

        def time_of(candidate: _Candidate) -> float:
            assert candidate.model is not None
            return candidate.model.estimate(**sizes).ms * (1 - self.margin * (candidate is candidates[0]))

        return min(candidates, key=time_of)

    def _tuned(
        self, fixed: tuple[Hashable, ...], candidates: list[_Candidate], work: Mapping[str, int], args: Sequence[Any]
    ) -> _Candidate | None:
        if not candidates[1:]:
            return None
        configs = [dict(each.config) for each in candidates]
        sizes = {var.name: work.get(var.name, 0) for var in variables_of(candidates[0].program.program)}
        tuner = autotune(configs=configs, sizes=sizes, supply_prog=lambda _: args, results=_options.results)
        function = tuner(jit(self.factory, target=candidates[0].target))
        tuning = function.compile(*fixed).tuning if _options.tune else function.lookup(*fixed)
        return None if tuning is None else candidates[configs.index(tuning.config)]
