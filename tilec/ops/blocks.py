"""Picks the block shape of a ready kernel for each call: a stored tuning result, or else the cost model's choice."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilec.autotuner import CostModel, autotune
from tilec.autotuner.cases import bind
from tilec.autotuner.estimates import variables_of
from tilec.errors import PerformanceWarning, Remark, ResourceError
from tilec.hardware.targets import Target
from tilec.math import round_up
from tilec.runtime import driver
from tilec.runtime.api import JITKernel
from tilec.runtime.configs import make_options
from tilec.runtime.jit import jit
from tilec.runtime.signature import Signature
from tilec.runtime.targets import parse_target, target_of
from tilec.runtime.variants import Variants

Config = Mapping[str, Any]  # keywords of a factory, and perhaps "pass_configs"
_STEPS_IN_AN_OCTAVE = 4


@dataclass(frozen=True)
class _Options:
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

    def _build_hopeful(self) -> None:
        pass

    def _announce(self, remarks: tuple[Remark, ...]) -> None:
        """A warning of a slow path would name a line that the user never wrote."""
        super()._announce(tuple(remark for remark in remarks if remark.verdict != "slow"))


@dataclass
class _Candidate:
    config: Config
    program: Any
    model: CostModel | None  # none where there is no choice
    kernel: JITKernel | None = None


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
    _chosen: dict[Hashable, JITKernel] = field(default_factory=dict)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def __call__(self, fixed: tuple[Hashable, ...], work: Mapping[str, int], *args: Any) -> None:
        """Runs the best kernel on `args`, the first of which is a tensor.

        `fixed` are the factory's first arguments. `work` has the sizes and scalars that the choice depends on.
        """
        key = fixed, args[0].device, _options, *[self._rounded(name, size) for name, size in work.items()]
        if (kernel := self._chosen.get(key)) is None:
            with self._lock, warnings.catch_warnings():
                warnings.simplefilter("ignore", PerformanceWarning)  # they would name lines that the user never wrote
                kernel = self._chosen[key] = self._choose(fixed, work, args)
        kernel(*args)

    def _rounded(self, name: str, size: int) -> int:
        return self.roundings.get(name, bucket)(size)

    def candidates(self, fixed: tuple[Hashable, ...], target: Target) -> list[_Candidate]:
        if (fixed, target) not in self._candidates:
            fitting, refusal = [], None
            configs = self.configs(target, *fixed)
            for config in configs:
                program = self.factory(*fixed, **{name: x for name, x in config.items() if name != "pass_configs"})
                try:
                    model = CostModel(program, target, config.get("pass_configs")) if configs[1:] else None
                    fitting.append(_Candidate(config, program, model))
                except ResourceError as error:
                    refusal = error
            if refusal and not fitting:
                raise refusal
            self._candidates[fixed, target] = fitting
        return self._candidates[fixed, target]

    def _choose(self, fixed: tuple[Hashable, ...], work: Mapping[str, int], args: Sequence[Any]) -> JITKernel:
        target = target_for(args[0].device)
        candidates = self.candidates(fixed, target)
        best = candidates[0]
        if candidates[1:]:
            program = best.program.program
            values = {var.name: value for var, value in bind(Signature(program, None), args).values.items()}
            rounded = {var.name: self._rounded(var.name, work.get(var.name, 0)) for var in variables_of(program)}
            sizes = {name: rounded[name] if name in work else x for name, x in values.items() if isinstance(x, int)}
            stored = self._tuned(fixed, candidates, target, rounded, args)

            def time_of(candidate: _Candidate) -> float:
                assert candidate.model is not None
                return candidate.model.estimate(**sizes).ms * (1 - self.margin * (candidate is candidates[0]))

            best = stored or min(candidates, key=time_of)
        if best.kernel is None:
            program = best.program.program
            options = make_options(program, best.config.get("pass_configs"), None)
            variants = _VariantsOnDemand(program, target, options, strict=False)
            best.kernel = JITKernel(best.program, Signature(program, None), variants)
        return best.kernel

    def _tuned(
        self, fixed: tuple[Hashable, ...], candidates: list[_Candidate], target: Target, sizes: Mapping[str, int],
        args: Sequence[Any],
    ) -> _Candidate | None:  # fmt: skip
        configs = [dict(each.config) for each in candidates]
        tuner = autotune(configs=configs, sizes=sizes, supply_prog=lambda _: args, results=_options.results)
        function = tuner(jit(self.factory, target=target))
        tuning = function.compile(*fixed).tuning if _options.tune else function.lookup(*fixed)
        return None if tuning is None else candidates[configs.index(tuning.config)]
