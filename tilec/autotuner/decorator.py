"""The `autotune` decorator."""

from __future__ import annotations

import ast
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from types import MethodType
from typing import Any

from tilec.autotuner.buckets import Bucket, BucketedKernel, Buckets
from tilec.autotuner.cases import parameter_types
from tilec.autotuner.names import unknown_name
from tilec.autotuner.recipes import Recipe
from tilec.autotuner.report import Tuning
from tilec.autotuner.search import Search, Subject
from tilec.autotuner.settings import Settings
from tilec.autotuner.space import Config, Configs, Filter, Space, parameters_of, space_of, spelled
from tilec.errors import ProgramError
from tilec.frontend.untraced import untraced
from tilec.hardware.targets import Target
from tilec.measuring.inputs import TensorSupplyType
from tilec.runtime import copying
from tilec.runtime.api import JITKernel
from tilec.runtime.arrays import device_of, is_tensor
from tilec.runtime.dynamo import untraced_call
from tilec.runtime.guards.memo import Memo
from tilec.runtime.jit import JITFunction
from tilec.runtime.targets import parse_target
from tilec.toolchain import cache

Args = tuple[Any, ...]
Keywords = dict[str, Any]
Key = tuple[Any, ...]


class _Winner:
    """The jit function with one config's options. Without a tuning, the caller gave the parameters."""

    def __init__(self, function: JITFunction, tuning: Tuning | None) -> None:
        self.function, self.tuning, self.parameters = function, tuning, parameters_of(tuning.config if tuning else {})

    def compile(self, args: Args, kwargs: Keywords) -> JITKernel:
        return labelled(self.function.compile(*args, **kwargs, **self.parameters), self.tuning)


def labelled(kernel: JITKernel, tuning: Tuning | None) -> JITKernel:
    kernel.tuning, kernel.config = tuning, tuning.config if tuning else {}
    kernel.latency, kernel.ref_latency = (tuning.latency, tuning.ref_latency) if tuning else (None, None)
    return kernel


class TunedFunction(copying.Shared):
    """Called like the jit function below it, which gets the best config's values for the tuned parameters."""

    def __init__(
        self,
        function: JITFunction,
        configs: Configs | Callable[..., Configs],
        settings: Settings,
        where: Filter | None = None,
        unkeyed: Iterable[str] = (),
    ) -> None:
        functools.update_wrapper(self, function.func, updated=())
        self.jit_function, self._settings, self._where, self._unkeyed = function, settings, where, frozenset(unkeyed)
        self._name = getattr(function.func, "__name__", type(function.func).__name__)
        parameters = function.signature.parameters
        self._positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        for name in sorted(self._unkeyed - parameters.keys()):
            raise unknown_name(
                f"do_not_specialize names {name!r}, which is no parameter of {self._name}", name, parameters
            )
        self._configs = configs if callable(configs) else space_of(configs, self._name, function.signature)
        self._buckets = Buckets(settings.buckets)
        self._tuner_cache: dict[Hashable, dict[Bucket, _Winner]] = {}
        self._by_program: dict[tuple[Hashable, tuple[str, ...]], dict[Bucket, _Winner]] = {}
        self._bucketed: dict[tuple[JITKernel, ...], BucketedKernel] = {}
        self._picks: dict[Hashable, _Winner] = {}
        # A search also runs the reference, whose reads do not count. The winner's own function watches the tensors.
        self._surroundings: Memo[None] = Memo(function.func, watches_tensors=False)

    def __repr__(self) -> str:
        return f"<tuned {repr(self.jit_function)[1:]}"

    def __reduce__(self) -> tuple[Any, ...]:
        """By name if it has one, as its settings may hold lambdas. The stored results spare a second search."""
        if (name := copying.name_of(self)) is not None:
            return name.__reduce__()
        configs = self._configs.configs if isinstance(self._configs, Space) else self._configs
        arguments = self.jit_function, configs, self._settings, self._where, self._unkeyed
        return type(self), arguments, {"_configs": self._configs}

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    @untraced_call
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("__return_kernel", False):
            return self.compile(*args, **kwargs)
        key, winners = self._winners(args, kwargs)
        if self.jit_function.is_factory:
            return self._kernel(winners, args, kwargs)
        winner = winners.get(()) or self._picks.get(key)
        if winner is None:
            kernel, first = self._kernel(winners, args, kwargs), next(iter(winners.values()))
            assert isinstance(kernel, BucketedKernel)
            chosen = kernel.select(*first.function.runtime_args(*args, **kwargs, **first.parameters))
            winner = next(winners[bucket] for bucket, each in kernel.kernels.items() if each is chosen)
            if all(map(is_tensor, self.jit_function._arguments(args, kwargs)[0])):  # the key holds no scalars
                self._picks[key] = winner
        return winner.function(*args, **kwargs, **winner.parameters)

    @untraced
    def compile(self, /, *args: Any, **kwargs: Any) -> Any:
        """The best kernel for these arguments, with its `config`, `latency`, `ref_latency` and `tuning`."""
        return self._kernel(self._winners(args, kwargs)[1], args, kwargs)

    def get_tir(self, /, *args: Any, **kwargs: Any) -> Any:
        """The best kernel's traced program; with buckets, the last bucket's."""
        winner = list(self._winners(args, kwargs)[1].values())[-1]
        return winner.function.get_tir(*args, **kwargs, **winner.parameters)

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        """The best kernel's CUDA; with buckets, the last bucket's."""
        return list(self._winners(args, kwargs)[1].values())[-1].compile(args, kwargs).get_kernel_source()

    def rank(self, /, *args: Any, **kwargs: Any) -> Tuning:
        """The candidates in the cost model's order. Nothing is built or timed."""
        return self._search(args, kwargs).rank()

    def lookup(self, /, *args: Any, **kwargs: Any) -> Tuning | None:
        """The stored result for these arguments on this card, if there is one. Nothing is built or timed."""
        return self._search(args, kwargs).stored()

    def with_settings(self, **settings: Any) -> TunedFunction:
        """The same function with some of `autotune`'s keywords changed, such as `sizes`, `results` or `executor`."""
        refuse_unknown(settings, [each.name for each in dataclasses.fields(Settings)])
        changed = copy.copy(self)
        changed._settings = dataclasses.replace(self._settings, **settings)
        changed._buckets = Buckets(changed._settings.buckets)
        changed._tuner_cache, changed._by_program, changed._bucketed, changed._picks = {}, {}, {}, {}
        return changed

    def _search(self, args: Args, kwargs: Keywords) -> Search:
        """With buckets, for the one that `sizes` falls in."""
        if (subject := self._subject(args, kwargs)) is None:
            raise ProgramError(f"this call of {self._name} sets a tuned parameter, so there is nothing to tune")
        sizes, names = self._settings.sizes, self._buckets.names
        if missing := [name for name in names if name not in sizes]:
            advice = f'Use .with_settings(sizes={{"{missing[0]}": ...}}).'
            raise ProgramError(f"{self._name} is tuned in buckets of `{missing[0]}`; say which is meant", None, advice)
        return Search(subject, self._settings, self._buckets.sizes(self._buckets.of([int(sizes[x]) for x in names])))

    def _kernel(self, winners: Mapping[Bucket, _Winner], args: Args, kwargs: Keywords) -> JITKernel | BucketedKernel:
        kernels = {bucket: winner.compile(args, kwargs) for bucket, winner in winners.items()}
        if () in kernels:
            return kernels[()]
        if (key := tuple(kernels.values())) not in self._bucketed:
            self._bucketed[key] = BucketedKernel(self._buckets, kernels)
        return self._bucketed[key]

    def _winners(self, args: Args, kwargs: Keywords) -> tuple[Hashable, dict[Bucket, _Winner]]:
        key = self._key(args, kwargs)
        if (winners := self._tuner_cache.get(key)) is None:
            with self._surroundings.tracing(key[0]):
                winners = self._tune(args, kwargs, key)
            self._tuner_cache[self._key(args, kwargs)] = winners  # tracing may have shown the function to be eager
        return key, winners

    def _key(self, args: Args, kwargs: Keywords) -> Key:
        """The compile-time arguments with all else that tracing reads, which of them were given, and the tensors."""
        named = self._positional[: len(args)]
        given = frozenset([*named, *kwargs])
        if self._unkeyed:
            args = (
                *(None if n in self._unkeyed else a for n, a in zip(named, args, strict=False)),
                *args[len(named) :],
            )
            kwargs = {name: None if name in self._unkeyed else value for name, value in kwargs.items()}
        runtime, compile_time = self.jit_function._arguments(args, kwargs)
        tensors = ((tuple(x.shape), str(x.dtype), device_of(x, "a tensor")) for x in runtime if is_tensor(x))
        return self._surroundings.find(compile_time), given, *tensors

    def _tune(self, args: Args, kwargs: Keywords, key: Key) -> dict[Bucket, _Winner]:
        if (subject := self._subject(args, kwargs)) is None:
            return {(): _Winner(self.jit_function, None)}
        for (earlier, types), winners in self._by_program.items():
            if earlier == key[0] and types == self._types(winners, args, kwargs):
                return winners  # only a dynamic size differs
        tunings = {b: Search(subject, self._settings, self._buckets.sizes(b)).run() for b in self._buckets.all()}
        winners = {bucket: self._winner(tuning) for bucket, tuning in tunings.items()}
        if self._buckets.names:
            self._by_program[self._key(args, kwargs)[0], self._types(winners, args, kwargs)] = winners
        return winners

    def _types(self, winners: Mapping[Bucket, _Winner], args: Args, kwargs: Keywords) -> tuple[str, ...]:
        first = next(iter(winners.values()))
        return parameter_types(first.function.get_tir(*args, **kwargs, **first.parameters).program)

    def _winner(self, tuning: Tuning) -> _Winner:
        """Its own copy of the function, so that no other tuning's kernel gets this one's labels."""
        changes: Keywords = {"pass_configs": tuning.config.get("pass_configs")}
        if parse_target(self.jit_function._options["target"]).name != tuning.target:  # the executor's card is another
            changes["target"] = tuning.target
        return _Winner(self.jit_function.with_options(**changes), tuning)

    def _subject(self, args: Args, kwargs: Keywords) -> Subject | None:
        function, configs = self.jit_function, self._configs
        space = (
            configs
            if isinstance(configs, Space)
            else space_of(configs(*args, **kwargs), self._name, function.signature)
        )
        tuned = space.tuned
        if tuned & {*self._positional[: len(args)], *kwargs}:
            return None
        scratch = function.with_options()  # forgets the losers' programs with the search

        def trace(config: Config, target: Target) -> Recipe:
            func = scratch.get_tir(*args, **kwargs, **parameters_of(config))
            if function.is_factory and not scratch.is_factory:
                function.get_tir(*args, **kwargs, **parameters_of(config))
            pass_configs = {**(function._options["pass_configs"] or {}), **(config.get("pass_configs") or {})}
            return Recipe.of(func, {**function._options, "pass_configs": pass_configs}, target)

        def call_inputs(config: Config) -> Sequence[Any] | None:
            return scratch.runtime_args(*args, **kwargs, **parameters_of(config)) or None

        known = function.compile_time_arguments(*args, **kwargs)
        keyed = {
            name: value for name, value in known.items() if name not in tuned | self._unkeyed and not is_tensor(value)
        }
        subject = Subject(self._name, space.where(self._where, {**kwargs, **known}), trace, keyed, call_inputs)
        if self._unkeyed and (definition := function._definition):
            source = cache.key_of([ast.unparse(line) for line in definition.node.body])[:16]
            return self._serving_many(subject, source, args, kwargs)
        return subject

    def _serving_many(self, subject: Subject, source: str, args: Args, kwargs: Keywords) -> Subject:
        """The source does not show a changed global or macro. The program of the call that was tuned does."""
        known = self.jit_function.compile_time_arguments(*args, **kwargs)
        free = {name: value for name, value in known.items() if name in self._unkeyed}
        tensors = [[list(x.shape), str(x.dtype)] for x in self.jit_function._arguments(args, kwargs)[0] if is_tensor(x)]
        is_literal = all(type(value) is type(spelled(value)) and value == spelled(value) for value in free.values())
        this_call = {"arguments": spelled(free), "tensors": tensors, "is_literal": is_literal}

        def trace_as(call: Any, config: Config, target: Target) -> Recipe | None:
            if call == this_call:
                return subject.trace(config, target)
            if call is None or call["tensors"] != tensors or not call["is_literal"]:
                return None
            values, named = dict(call["arguments"]), self._positional[: len(args)]
            leading = [values.pop(name, arg) for name, arg in zip(named, args, strict=False)]
            then = self._subject((*leading, *args[len(named) :]), kwargs | values)
            return then.trace(config, target) if then else None

        return dataclasses.replace(subject, source=source, call=this_call, trace_as=trace_as)


def refuse_unknown(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise unknown_name(f"unknown option {name!r}", name, known)


def autotune(
    func: object = None,
    *,
    configs: Configs | Callable[..., Configs] | None = None,
    where: Filter | None = None,
    warmup: float = 25,
    rep: float = 100,
    timeout: float = 100,
    supply_type: TensorSupplyType = TensorSupplyType.Auto,
    ref_prog: Callable[..., Any] | None = None,
    supply_prog: Callable[[list[Any]], Sequence[Any]] | None = None,
    rtol: float = 0.01,
    atol: float | None = None,
    max_mismatched_ratio: float = 0.01,
    skip_check: bool = False,
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None,
    cache_input_tensors: bool = False,
    do_not_specialize: Iterable[str] | None = None,
    early_stop: bool = False,
    early_stop_factor: float = 2.0,
    backend: str | None = None,
    exhaustive: bool = False,
    max_trials: int = 16,
    sizes: Mapping[str, int | float] | None = None,
    buckets: Mapping[str, Sequence[int]] | None = None,
    results: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    executor: Executor | None = None,
    progress: bool | None = None,
    **values: Iterable[Any],
) -> Callable[[JITFunction], TunedFunction]:
    """Above `tilec.jit`: the first call with new arguments finds the fastest config, and later calls use it.

    If the caller passes any tuned parameter, nothing is tuned. Without a GPU, the cost model chooses.

    Args:
        values: A space: the values of each parameter or option of the schedule, as in `block_M=[64, 128]`.
        configs: A space as a dict; or a list of dicts, all of which are timed; or a function of the call's arguments
            that returns either.
        where: Keeps the candidates for which it is true. It gets the parameters that it names.
        max_trials: How many of a space's candidates are timed, unless `exhaustive`.
        warmup: Milliseconds of warming up for each finalist; `rep` is those of measuring.
        skip_check: Accepts any result.
        timeout: Seconds after which a trial is killed.
        ref_prog: What each config must match, by `rtol`, `atol` and `max_mismatched_ratio`, or by `manual_check_prog`.
            Without it, they must match each other, with an `rtol` of at least 4 ulp of the kernel's narrowest type. It
            gets copies of the inputs, and returns the outputs, writes them in place, or both. If it does both, a change
            in place counts as scratch work only if every candidate differs in most of that argument.
        manual_check_prog: Takes two lists of outputs, and raises on a mismatch.
        atol: By default 0.01 against `ref_prog`, and between candidates `rtol` times the result's typical size.
        supply_prog: Makes the inputs from the kernel's input `params`, unless `set_autotune_inputs` gives them.
        cache_input_tensors: Has no effect: configs that have the same parameters always share their inputs.
        sizes: The dynamic sizes and scalars for inputs that are made up.
        buckets: For a dynamic size, the upper bounds of the ranges that each get their own kernel.
        do_not_specialize: Arguments whose change does not call for tuning again.
        early_stop: Spends no more time on a config that starts `early_stop_factor` times slower than the best.
        backend: Times with this backend of `do_bench`, in place of rotating graphs.
        results: The JSON file that keeps the results; by default one in the cache. `fresh` ignores what it holds.
        executor: Spreads the work, for instance over a Dask cluster.
        progress: Whether to show the bar and the table. By default they show in a terminal and in a notebook.
            Without them, failed candidates are logged.
    """
    if func is not None or (configs is None and not values):
        advice = "Write @autotune(block_M=[64, 128], ...) or @autotune(configs=[{...}, ...])."
        raise ProgramError("autotune needs its configs, by keyword", None, advice)
    if configs is not None and not isinstance(configs, Mapping):
        refuse_unknown(
            values, ["configs", "where", "do_not_specialize", *(x.name for x in dataclasses.fields(Settings))]
        )
    space = {**(configs or {}), **values} if configs is None or isinstance(configs, Mapping) else configs
    settings = Settings(
        warmup, rep, timeout, supply_type, ref_prog, supply_prog, rtol, atol, max_mismatched_ratio, skip_check,
        manual_check_prog, cache_input_tensors, early_stop, early_stop_factor, backend, exhaustive, max_trials,
        sizes or {}, buckets or {}, results, fresh, executor, progress,
    )  # fmt: skip

    def decorate(function: JITFunction) -> TunedFunction:
        if not isinstance(function, JITFunction):
            raise ProgramError(f"autotune goes above @tilec.jit, but decorates {function!r}")
        unkeyed = [do_not_specialize] if isinstance(do_not_specialize, str) else do_not_specialize or ()
        return TunedFunction(function, space, settings, where, unkeyed)

    return decorate
