"""Builds every candidate, checks it, times it, and picks one."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilec.autotuner.inputs import chosen_inputs
from tilec.errors import DeviceError, ProgramError, TilecError
from tilec.runtime import driver, timing
from tilec.runtime.api import JITKernel, in_parallel
from tilec.runtime.arrays import HOST
from tilec.runtime.profiler import private_arguments
from tilec.runtime.supply import TensorSupplyType, make_inputs

Config = dict[str, Any]
_log = logging.getLogger("tilec")
_INPUT_ADVICE = "Give real inputs with `with set_autotune_inputs(...):`, or pass supply_prog."


@dataclass(frozen=True)
class Settings:
    """How candidates are checked and timed. See `autotune`."""

    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[[list[Any]], Sequence[Any]] | None = None
    rtol: float = 0.01
    atol: float = 0.01
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    cache_input_tensors: bool = False
    early_stop: bool = False
    early_stop_factor: float = 2.0
    backend: str = "event"


@dataclass(frozen=True)
class Choice:
    """Times are in milliseconds, and None where nothing was timed."""

    config: Config
    latency: float | None = None
    ref_latency: float | None = None

    def label(self, kernel: JITKernel) -> JITKernel:
        kernel.config, kernel.latency, kernel.ref_latency = dict(self.config), self.latency, self.ref_latency
        return kernel


def checked_configs(configs: object, name: str, parameters: Sequence[str]) -> list[Config]:
    if not isinstance(configs, list | tuple) or not configs or not all(isinstance(c, Mapping) for c in configs):
        raise ProgramError(f"the configs of {name} must be a list of one or more dicts, not {configs!r}")
    for config in configs:
        if unknown := [key for key in config if key not in (*parameters, "pass_configs")]:
            advice = f'A config may set {", ".join(parameters)} and "pass_configs".'
            raise ProgramError(f"a config sets {unknown[0]!r}, which is no parameter of {name}", None, advice)
    return [dict(config) for config in configs]


def search(
    configs: Sequence[Config],
    build: Callable[[Config], JITKernel],
    settings: Settings,
    call_inputs: Sequence[Any] | None = None,
) -> tuple[Choice, JITKernel]:
    """`call_inputs` are the run-time arguments of the call that started the search, if it has any."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        advice = "Call the function once before the capture, with the same sizes."
        raise DeviceError("a kernel cannot be tuned while a CUDA graph is being captured", None, advice)

    def try_build(config: Config) -> JITKernel | Exception:
        try:
            return build(config)
        except Exception as error:  # the user's own function may refuse a config in any way
            return error

    trials = _Trials(settings, call_inputs)
    failures: list[tuple[Config, Exception]] = []
    best: tuple[float, Config, JITKernel] | None = None
    for config, kernel in zip(configs, in_parallel(try_build, configs), strict=True):
        outcome = kernel if isinstance(kernel, Exception) else trials.run(kernel, best[0] if best else math.inf)
        if isinstance(outcome, Exception):
            failures.append((config, outcome))
            _log.warning("tilec: autotune drops %s: %s", config, _reason(outcome))
            continue
        assert isinstance(kernel, JITKernel)
        if outcome is None:
            _log.warning("tilec: nothing can be timed off the GPU, so autotune takes the first that works: %s", config)
            return Choice(config), kernel
        _log.info("tilec: autotune times %s at %.4f ms", config, outcome)
        if best is None or outcome < best[0]:
            best = outcome, config, kernel
    if best is None:
        reasons = [f"{config}: {_reason(error)}" for config, error in failures]
        raise TilecError(f"none of the {len(configs)} configs works", None, *reasons) from failures[0][1]
    latency, config, kernel = best
    return Choice(config, latency, trials.time_reference(kernel)), kernel


def _reason(error: Exception) -> str:
    text = error.message if isinstance(error, TilecError) else str(error)
    where = f" ({error.loc})" if isinstance(error, TilecError) and error.loc else ""
    return f"{type(error).__name__}: {text}{where}"


class _Trials:
    def __init__(self, settings: Settings, call_inputs: Sequence[Any] | None) -> None:
        self._settings, self._call_inputs = settings, call_inputs
        self._made: tuple[object, Sequence[Any]] | None = None

    def _inputs(self, kernel: JITKernel) -> Sequence[Any]:
        settings = self._settings
        if (chosen := chosen_inputs.get()) is not None:
            return chosen
        if settings.supply_prog is None and self._call_inputs is not None:
            return self._call_inputs
        params = [param for position, param in enumerate(kernel.params) if position not in kernel.out_idx]
        if self._made is None or self._made[0] != params or not settings.cache_input_tensors:
            supply = settings.supply_prog
            made = supply(params) if supply else make_inputs(kernel._signature, settings.supply_type, {}, _INPUT_ADVICE)
            self._made = params, made
        return self._made[1]

    def run(self, kernel: JITKernel, best: float) -> float | Exception | None:
        """The candidate's time, why it is dropped, or None if it works and runs in the simulator."""
        settings, inputs = self._settings, self._inputs(kernel)
        try:
            started = time.monotonic()
            if settings.ref_prog and not settings.skip_check:
                self._check(kernel, settings.ref_prog, inputs)
            args = private_arguments(kernel, inputs)
            if not _runs_on_gpu(kernel, args):
                return None
            rough = float(timing.do_bench(lambda: kernel(*args), _n_warmup=1, _n_repeat=3, return_mode="min"))
            if (seconds := time.monotonic() - started) > settings.timeout:
                return TimeoutError(f"its first runs took {seconds:.3g} s, and the timeout is {settings.timeout} s")
            if settings.early_stop and rough > settings.early_stop_factor * best:
                return rough
            return self._time(lambda: kernel(*args))
        except (TilecError, AssertionError) as error:
            return error

    def _check(self, kernel: JITKernel, reference: Callable[..., Any], inputs: Sequence[Any]) -> None:
        settings, profiler = self._settings, kernel.get_profiler()
        if settings.manual_check_prog:
            profiler.manual_assert_close(reference, inputs, settings.manual_check_prog)
        else:
            profiler.assert_allclose(reference, inputs, settings.atol, settings.rtol, settings.max_mismatched_ratio)

    def time_reference(self, kernel: JITKernel) -> float | None:
        if (reference := self._settings.ref_prog) is None:
            return None
        args = private_arguments(kernel, self._inputs(kernel))
        return self._time(lambda: reference(*args))

    def _time(self, work: Callable[[], object]) -> float:
        settings = self._settings
        return float(timing.do_bench(work, settings.warmup, settings.rep, backend=settings.backend))


def _runs_on_gpu(kernel: JITKernel, args: Sequence[Any]) -> bool:
    device = kernel._signature.device(args)
    return driver.is_available() if device is None else device != HOST
