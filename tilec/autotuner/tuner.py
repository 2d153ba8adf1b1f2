"""Tuning step by step, without a decorator."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tilec.autotuner.search import Config, Settings, checked_configs, search
from tilec.errors import ProgramError
from tilec.runtime.api import JITKernel, compile
from tilec.runtime.targets import parse_target


@dataclass(frozen=True)
class AutotuneResult:
    kernel: JITKernel
    config: Config
    latency: float | None
    ref_latency: float | None

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()

    @property
    def func(self) -> Any:
        return self.kernel.prim_func


class AutoTuner:
    """`AutoTuner.from_kernel(factory, configs).set_compile_args(...).set_profile_args(...).run()`"""

    def __init__(self, fn: Callable[..., Any], configs: Sequence[Mapping[str, Any]]) -> None:
        self._factory = fn
        name = getattr(fn, "__name__", repr(fn))
        self._configs = checked_configs(configs, name, list(inspect.signature(fn).parameters))
        self._compile_args: dict[str, Any] = {}
        self._settings = Settings()

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Sequence[Mapping[str, Any]]) -> Self:
        """`kernel(**config)` returns a `T.prim_func`, or a kernel that is compiled already."""
        return cls(kernel, configs)

    def set_compile_args(
        self, out_idx: int | Sequence[int] | None = None, target: object = None, **others: Any
    ) -> Self:
        """Takes the options of `tilec.compile`."""
        _refuse_unknown(others, list(inspect.signature(compile).parameters)[1:])
        self._compile_args = {"out_idx": out_idx, "target": target, **others}
        return self

    def set_profile_args(self, **settings: Any) -> Self:
        """Takes the options of `autotune` that concern checking and timing, and `backend` as in `do_bench`."""
        _refuse_unknown(settings, [field.name for field in dataclasses.fields(Settings)])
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
        """The keywords on grouping are accepted for TileLang's sake: configs are always built side by side."""
        budgets: dict[str, Any] = {"warmup": warmup, "rep": rep, "timeout": timeout}
        settings = dataclasses.replace(self._settings, **{k: v for k, v in budgets.items() if v is not None})
        options: dict[str, Any] = {**self._compile_args, "target": parse_target(self._compile_args.get("target"))}

        def build(config: Config) -> JITKernel:
            made = self._factory(**{key: value for key, value in config.items() if key != "pass_configs"})
            if isinstance(made, JITKernel):
                if "pass_configs" in config:
                    raise ProgramError("a config has pass_configs, but the function returns a compiled kernel")
                return made
            pass_configs = {**(options.get("pass_configs") or {}), **(config.get("pass_configs") or {})}
            merged: dict[str, Any] = {**options, "pass_configs": pass_configs}
            return compile(made, **merged)

        choice, kernel = search(self._configs, build, settings)
        return AutotuneResult(choice.label(kernel), choice.config, choice.latency, choice.ref_latency)


def _refuse_unknown(given: Mapping[str, Any], known: Sequence[str]) -> None:
    if unknown := [key for key in given if key not in known]:
        raise ProgramError(f"unknown option {unknown[0]!r}", None, f"The options are {', '.join(known)}.")
