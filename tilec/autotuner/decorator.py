"""The `autotune` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any

from tilec.autotuner.search import Choice, Config, Settings, checked_configs, search
from tilec.errors import ProgramError
from tilec.runtime.api import JITKernel
from tilec.runtime.arrays import device_of, is_tensor
from tilec.runtime.jit import JITFunction
from tilec.runtime.supply import TensorSupplyType

Configs = Sequence[Mapping[str, Any]] | Callable[..., Sequence[Mapping[str, Any]]]


class TunedFunction:
    """Called like the jit function below it, which gets the best config's values for the tuned parameters."""

    def __init__(self, function: JITFunction, configs: Configs, settings: Settings, unkeyed: Iterable[str]) -> None:
        functools.update_wrapper(self, function.func, updated=())
        self._function, self._settings, self._unkeyed = function, settings, frozenset(unkeyed)
        self._name = getattr(function.func, "__name__", repr(function.func))
        parameters = function.signature.parameters
        self._positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if unknown := sorted(self._unkeyed - parameters.keys()):
            raise ProgramError(f"do_not_specialize names {unknown[0]!r}, which is no parameter of {self._name}")
        self._configs = configs if callable(configs) else checked_configs(configs, self._name, list(parameters))
        self._tuner_cache: dict[Hashable, tuple[Choice, JITFunction]] = {}

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        choice, function = self._choose(args, kwargs)
        result = function(*args, **kwargs, **_parameters_of(choice.config))
        return choice.label(result) if function.is_factory else result

    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The best kernel for these arguments, with its `config`, `latency` and `ref_latency`."""
        choice, function = self._choose(args, kwargs)
        return choice.label(function.compile(*args, **kwargs, **_parameters_of(choice.config)))

    def get_tir(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.compile(*args, **kwargs).prim_func

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Choice, JITFunction]:
        key = self._key(args, kwargs)
        if key not in self._tuner_cache:
            self._tuner_cache[key] = self._tune(args, kwargs)
        return self._tuner_cache[key]

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """The compile-time arguments, which of them were given, and what kind of tensors come with them."""
        named = self._positional[: len(args)]
        given = frozenset([*named, *kwargs])
        if self._unkeyed:
            args = (
                *(None if n in self._unkeyed else a for n, a in zip(named, args, strict=False)),
                *args[len(named) :],
            )
            kwargs = {name: None if name in self._unkeyed else value for name, value in kwargs.items()}
        runtime, compile_time = self._function._arguments(args, kwargs)
        tensors = ((tuple(x.shape), str(x.dtype), device_of(x, "a tensor")) for x in runtime if is_tensor(x))
        return compile_time, given, *tensors

    def _tune(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Choice, JITFunction]:
        plain = self._function
        listed = self._configs(*args, **kwargs) if callable(self._configs) else self._configs
        configs = checked_configs(listed, self._name, list(plain.signature.parameters))
        given = {*self._positional[: len(args)], *kwargs}
        if any(name in given for config in configs for name in config):
            return Choice({}), plain
        functions = [
            plain.with_options(pass_configs=c["pass_configs"]) if "pass_configs" in c else plain for c in configs
        ]

        def build(config: Config) -> JITKernel:
            return functions[configs.index(config)].compile(*args, **kwargs, **_parameters_of(config))

        runtime = plain.runtime_args(*args, **kwargs)
        choice, _ = search(configs, build, self._settings, runtime if any(map(is_tensor, runtime)) else None)
        return choice, functions[configs.index(choice.config)]


def _parameters_of(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != "pass_configs"}


def autotune(
    func: object = None,
    *,
    configs: Configs | None = None,
    warmup: float = 25,
    rep: float = 100,
    timeout: float = 100,
    supply_type: TensorSupplyType = TensorSupplyType.Auto,
    ref_prog: Callable[..., Any] | None = None,
    supply_prog: Callable[[list[Any]], Sequence[Any]] | None = None,
    rtol: float = 0.01,
    atol: float = 0.01,
    max_mismatched_ratio: float = 0.01,
    skip_check: bool = False,
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None,
    cache_input_tensors: bool = False,
    do_not_specialize: Iterable[str] | None = None,
    early_stop: bool = False,
    early_stop_factor: float = 2.0,
) -> Callable[[JITFunction], TunedFunction]:
    """Above `tilec.jit`: the first call with new arguments times every config, and later calls use the fastest.

    If the caller passes any tuned parameter, nothing is tuned.

    Args:
        configs: Dicts that set the function's parameters, and perhaps "pass_configs"; or a function of the call's
            arguments that returns them.
        warmup: Milliseconds of warming up for each config; `rep` is those of measuring.
        timeout: Seconds within which a config's first runs must end.
        ref_prog: What each config must match, by `rtol`, `atol` and `max_mismatched_ratio`, or by `manual_check_prog`.
        supply_prog: Makes the inputs from the kernel's input `params`, unless `set_autotune_inputs` gives them.
        cache_input_tensors: Makes the inputs once for all configs that have the same parameters.
        do_not_specialize: Arguments whose change does not call for tuning again.
        early_stop: Spends no more time on a config that starts `early_stop_factor` times slower than the best.
    """
    if func is not None or configs is None:
        raise ProgramError("autotune needs its configs, by keyword", None, "Write @autotune(configs=[{...}, ...]).")
    settings = Settings(
        warmup, rep, timeout, supply_type, ref_prog, supply_prog, rtol, atol, max_mismatched_ratio, skip_check,
        manual_check_prog, cache_input_tensors, early_stop, early_stop_factor,
    )  # fmt: skip

    def decorate(function: JITFunction) -> TunedFunction:
        if not isinstance(function, JITFunction):
            raise ProgramError(f"autotune goes above @tilec.jit, but decorates {function!r}")
        return TunedFunction(function, configs, settings, do_not_specialize or ())

    return decorate
