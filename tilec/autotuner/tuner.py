"""Tuning step by step, without a decorator."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tilec.autotuner.buckets import BucketedKernel, Buckets
from tilec.autotuner.decorator import labelled, refuse_unknown
from tilec.autotuner.recipes import Recipe
from tilec.autotuner.report import Tuning
from tilec.autotuner.search import Search, Subject
from tilec.autotuner.settings import Settings
from tilec.autotuner.space import Config, Configs, Filter, parameters_of, space_of
from tilec.hardware.targets import Target
from tilec.runtime.api import JITKernel, compile, in_parallel
from tilec.runtime.jit import JITFunction


@dataclass(frozen=True)
class AutotuneResult:
    """The winner: its `kernel`, `config`, `latency` and `ref_latency` in milliseconds, and the report `tuning`.

    With buckets, `kernel` is a `BucketedKernel`, and the rest describes the last bucket.
    """

    kernel: Any
    config: Config
    latency: float | None
    ref_latency: float | None
    tuning: Tuning | None = None

    @property
    def _last(self) -> JITKernel:
        return list(self.kernel.kernels.values())[-1] if isinstance(self.kernel, BucketedKernel) else self.kernel

    @property
    def libcode(self) -> str:
        """The winner's CUDA source."""
        return self._last.get_kernel_source()

    @property
    def func(self) -> Any:
        """The winner's program."""
        return self._last.prim_func


class AutoTuner:
    """Tunes without a decorator.

    Use it as `AutoTuner.from_kernel(factory, configs).set_compile_args(...).set_profile_args(...).run()`.
    """

    def __init__(self, fn: Callable[..., Any], configs: Configs, where: Filter | None = None) -> None:
        self._factory, self._name = fn, getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        self._space = space_of(configs, self._name, inspect.signature(fn)).where(where, getattr(fn, "keywords", {}))
        self._compile_args: dict[str, Any] = {}
        self._settings = Settings()
        self._compiled: dict[int, Any] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs, where: Filter | None = None) -> Self:
        """`kernel(**config)` returns a `T.prim_func`, or a kernel that is compiled already."""
        return cls(kernel, configs, where)

    def set_compile_args(
        self, out_idx: int | Sequence[int] | None = None, target: object = None, **others: Any
    ) -> Self:
        """Takes the options of `tilec.compile`."""
        refuse_unknown(others, list(inspect.signature(compile).parameters)[1:])
        self._compile_args = {"out_idx": out_idx, "target": target, **others}
        return self

    def set_profile_args(self, **settings: Any) -> Self:
        """Takes the options of `autotune`."""
        refuse_unknown(settings, [field.name for field in dataclasses.fields(Settings)])
        self._settings = dataclasses.replace(self._settings, **settings)
        return self

    def run(
        self,
        warmup: float | None = None,
        rep: float | None = None,
        timeout: float | None = None,
        *,
        enable_grouped_compile: bool = False,
        group_compile_size: int = 2,
    ) -> AutotuneResult:
        """Searches, and returns an `AutotuneResult`. The keywords on grouping have no effect."""
        budgets: dict[str, Any] = {"warmup": warmup, "rep": rep, "timeout": timeout}
        settings = dataclasses.replace(self._settings, **{k: v for k, v in budgets.items() if v is not None})
        subject, buckets, kernels = Subject(self._name, self._space, self._recipe), Buckets(settings.buckets), {}
        for bucket in buckets.all():
            tuning = Search(subject, settings, buckets.sizes(bucket)).run()
            func, keywords = self._traced(tuning.config)
            kernels[bucket] = labelled(compile(func, **{**keywords, "target": tuning.target}), tuning)
        kernel = BucketedKernel(buckets, kernels) if buckets.names else kernels[()]
        return AutotuneResult(kernel, tuning.config, tuning.latency, tuning.ref_latency, tuning)

    def _traced(self, config: Config) -> tuple[Any, Mapping[str, Any]]:
        """The program, and the keywords with which to compile it."""
        factory, keywords = self._factory, self._compile_args
        if isinstance(factory, JITFunction):
            made, keywords = factory.get_tir(**parameters_of(config)), factory._compile_options()
        elif isinstance(made := self._call(config), JITKernel):
            self._compile_the_rest()
            keywords, made = made._keywords, made.prim_func
        pass_configs = {**(keywords.get("pass_configs") or {}), **(config.get("pass_configs") or {})}
        return made, {**keywords, "pass_configs": pass_configs}

    def _recipe(self, config: Config, target: Target) -> Recipe:
        return Recipe.of(*self._traced(config), target)

    def _call(self, config: Config) -> Any:
        return self._compiled.get(id(config)) or self._factory(**parameters_of(config))

    def _compile_the_rest(self) -> None:
        """A function that compiles its own kernels would do so one by one."""

        def attempt(config: Config) -> Any:
            with contextlib.suppress(Exception):  # the search meets it again, and reports it
                return self._call(config)

        if not self._compiled:
            configs = self._space.configs
            self._compiled = dict(zip(map(id, configs), in_parallel(attempt, configs), strict=True))
