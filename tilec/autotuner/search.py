"""A search, from its candidates to its result: look it up, or else schedule, rank, build, try and store."""

from __future__ import annotations

import functools
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilec.autotuner import keys, recipes
from tilec.autotuner import machine as machines
from tilec.autotuner.cases import Case, follows_addresses, parameter_types
from tilec.autotuner.entrants import Entrant, most_promising, standings
from tilec.autotuner.jobs import BUILDERS, Job, Jobs, Lane
from tilec.autotuner.recipes import Recipe, Scheduled, Unfit
from tilec.autotuner.report import Candidate, Progress, Tuning, reasons
from tilec.autotuner.results import CHECKS, Entry, Results
from tilec.autotuner.rounds import Rounds
from tilec.autotuner.settings import Settings
from tilec.autotuner.space import Config, Space, spelled
from tilec.autotuner.workers import Failure, reason_of
from tilec.errors import ArgumentError, DeviceError, TilecError, TilecWarning
from tilec.hardware.targets import Target
from tilec.measuring.tensors import SupplyError
from tilec.measuring.timers import SimulatorTimer
from tilec.runtime import variants
from tilec.toolchain import cache

_BUILD_TIMEOUT = 600  # seconds, at least
_BUILD_ROUNDS = 3
_CHANGED = "the program or its options differ from those that were tuned"
_MOST_SIMULATED_BYTES = 16 << 20  # that a kernel moves; more would take the simulator minutes


@dataclass(frozen=True)
class Subject:
    """What is tuned. `trace` gets a config and the target to use if the user named none."""

    name: str
    space: Space
    trace: Callable[[Config, Target], Recipe]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    call_inputs: Callable[[Config], Sequence[Any] | None] = lambda config: None
    source: str | None = None  # where one result serves several programs, what they have in common
    call: Mapping[str, Any] | None = None  # and what sets this one apart, if JSON can hold it
    # Traces the program of a stored `call`, or gives None if it cannot be made again.
    trace_as: Callable[[Any, Config, Target], Recipe | None] = lambda call, config, target: None


class Search:
    def __init__(self, subject: Subject, settings: Settings, bucket: Mapping[str, int] | None = None) -> None:
        self._subject, self._settings, self._bucket = subject, settings, bucket or {}
        self._started = time.monotonic()
        executor = settings.executor
        probe = machines.this_machine
        self._machine = executor.submit(probe, os.urandom(8).hex()).result() if executor else probe()
        self._entrants = [Entrant(config) for config in subject.space.configs]
        self._cases: dict[object, Case] = {}
        self._progress = Progress(subject.name, settings.progress)
        self._first_error: Exception | None = None
        first = next((each for each in self._entrants if self._trace(each)), None)
        if first is None or first.recipe is None or first.case is None:
            raise self._none_works()
        self._recipe, self._case = first.recipe, first.case
        self._rates = self._machine.rates(self._recipe.target)
        is_whole = settings.exhaustive or subject.space.is_list
        self._max_trials = len(self._entrants) if is_whole else min(int(settings.max_trials), len(self._entrants))

    def _trace(self, entrant: Entrant) -> bool:
        if entrant.recipe is None and entrant.failure is None:
            try:
                entrant.recipe = self._subject.trace(entrant.config, self._machine.target)
            except Exception as error:  # the user's own function may refuse a config in any way
                self._refuse(entrant, error)
                return False
            key = parameter_types(entrant.recipe.program)
            try:
                if key not in self._cases:
                    inputs = self._subject.call_inputs(entrant.config)
                    self._cases[key] = Case(entrant.recipe, self._settings, inputs, self._bucket)
                entrant.case = self._cases[key]
            except SupplyError:
                raise
            except ArgumentError as error:  # the user's inputs may fit other configs
                self._refuse(entrant, error)
        return entrant.failure is None

    def _refuse(self, entrant: Entrant, error: Exception) -> None:
        self._first_error = self._first_error or error
        entrant.fail(Failure(reason_of(error)))

    def _none_works(self) -> Exception:
        candidates = [each.as_candidate() for each in self._entrants if each.failure]
        if isinstance(self._first_error, ArgumentError) and len({each.reason for each in candidates}) == 1:
            return self._first_error  # the call is at fault, and no config
        problem = f"none of the {len(self._entrants)} configs of {self._subject.name} works"
        error = TilecError(problem, None, *reasons(candidates))
        error.__cause__ = self._first_error
        return error

    # Stored results

    @functools.cached_property
    def _key(self) -> dict[str, Any]:
        subject, recipe = self._subject, self._recipe
        is_exact = subject.source is None
        return {
            "function": subject.name,
            "arguments": spelled(subject.arguments),
            "parameters": list(parameter_types(recipe.program)) if is_exact else [],
            "sizes": self._case.whole_sizes if is_exact else dict(self._bucket),
            "card": self._machine.card,
            "target": recipe.target.name,
            "toolchain": {"tilec": sys.modules["tilec"].__version__, "nvcc": self._machine.nvcc},
            "program": subject.source or recipe.fingerprint,
            "annotations": recipe.annotations if is_exact else "",
            "space": cache.key_of(sorted(map(_text, subject.space.configs)))[:16],
        }

    @functools.cached_property
    def _results(self) -> Results:
        return Results(self._settings.results, self._key)

    @functools.cached_property
    def _entries(self) -> list[tuple[Entry, Path]]:
        entries = self._results.load() if self._machine.card or self._settings.results else []
        return [] if self._settings.fresh else entries

    def stored(self) -> Tuning | None:
        """Of a search at least as wide and as strict as this one would be. A file that was named says why not."""
        objections = []
        for entry, path in self._entries:
            if keys.differences(self._key, entry["key"], self._subject.source is None):
                continue
            winner = self._winner_of(entry)
            if isinstance(winner, str):
                objections.append(winner)
                continue
            best = entry["best"]
            others = [_as_candidate(trial) for trial in entry["trials"] if trial["config"] != best["config"]]
            first = Candidate(winner.config, "timed", best.get("ms"), is_finalist=True)
            return self._tuning([first, *others], "stored", ref_latency=best.get("ref_ms"), path=path)
        if self._settings.results is not None and not self._settings.fresh:
            if objections:
                why = min(objections, key=lambda each: each == _CHANGED)
            elif self._entries:
                why = keys.why_none_fits(self._key, [entry["key"] for entry, _ in self._entries])
            else:
                why = self._results.why_empty()
            warnings.warn(f"{self._results.path} has no tuning for {self._subject.name}: {why}", TilecWarning, 1)
        return None

    def _winner_of(self, entry: Entry) -> Entrant | str:
        """Or why it does not serve."""
        if not self._is_of_this_program(entry["key"]):
            return _CHANGED
        if not (best := entry.get("best")):
            return "its search was interrupted"
        wanted = _text(best["config"])
        if not (namesakes := [each for each in self._entrants if _text(each.config) == wanted]):
            raise self._results.damaged(f"the best config of {self._subject.name}, {wanted}, is not in its space")
        if not (winner := next((each for each in namesakes if self._is_unchanged(each, best)), None)):
            entry["trials"] = []
            return _CHANGED
        if (timed := entry["max_trials"]) < self._max_trials:
            return f"its search timed {timed} candidates, and this one times {self._max_trials}"
        if CHECKS.index(check := entry["checked_against"]) < CHECKS.index(self._settings.check):
            return f"its candidates were checked against {check!r}, and these are against {self._settings.check!r}"
        return winner

    def _is_of_this_program(self, key: keys.Key) -> bool:
        """A key has the digests of the candidate that came first, and the same space may come in another order."""
        if self._subject.source:
            return bool(key["program"] == self._subject.source)
        traced = (each.recipe for each in filter(self._trace, self._entrants))
        return any(each and each.is_described_by(key) for each in traced)

    def _is_unchanged(self, entrant: Entrant, best: Entry) -> bool:
        """Whether the entrant is the program that won. One that serves several calls is judged on the tuned call."""
        if not self._trace(entrant) or (recipe := entrant.recipe) is None:
            return False
        if self._subject.source:
            try:
                recipe = self._subject.trace_as(best.get("call"), entrant.config, self._machine.target)
            except Exception:  # the user's function took that call when it was tuned
                return False
        return recipe is None or recipe.is_described_by(best)

    def _resume(self) -> None:
        """What an interrupted or narrower search timed is not timed again, and what killed a worker is not run."""
        own = [entry for entry, _ in self._entries if keys.is_same(self._key, entry["key"])]
        earlier = {_text(trial["config"]): trial for entry in own for trial in entry["trials"]}
        for entrant in self._waiting() if earlier else ():
            trial = earlier.get(_text(entrant.config), {})
            entrant.ms = trial.get("ms")
            if trial.get("killed"):
                entrant.fail(Failure(trial.get("failure", "it killed its worker"), is_fatal=True))

    def _save(self, ref_ms: float | None = None) -> None:
        order = [each for each in standings(self._entrants) if each.ms is not None or each.status == "failed"]
        trials = [_as_stored(each) for each in order]
        best = None
        if order and order[0].is_finalist and (recipe := order[0].recipe):
            best = trials[0] | {"ref_ms": ref_ms and float(f"{ref_ms:.5g}")}
            best |= {"program": recipe.fingerprint, "annotations": recipe.annotations}
            if self._subject.call is not None:
                best["call"] = self._subject.call
        how = {"checked_against": self._settings.check, "max_trials": self._max_trials}
        self._results.save({"best": best, **how, "trials": trials})

    # The search itself

    def rank(self) -> Tuning:
        """By the cost model alone: nothing is built."""
        self._case.require_values(scalars_too=False)
        with Jobs(self._settings.executor) as jobs:
            self._schedule(jobs)
        return self._outcome("estimate")

    def run(self) -> Tuning:
        if stored := self.stored():
            return stored
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            advice = "Call the function once before the capture, with the same sizes."
            raise DeviceError("a kernel cannot be tuned while a CUDA graph is being captured", None, advice)
        self._case.require_values(scalars_too=True)
        obstacle = self._machine.why_not_timed(self._recipe.target)
        if obstacle is None and follows_addresses(self._recipe.program):
            obstacle = "it reaches memory through a table of addresses, which a trial cannot copy"
        with Jobs(self._settings.executor) as jobs:
            tuning = self._estimate(jobs, obstacle) if obstacle else self._time(jobs)
        self._progress.finish(tuning)
        return tuning

    def _waiting(self) -> list[Entrant]:
        return [each for each in self._entrants if each.status == "estimated"]

    def _jobs_for(
        self, function: Callable[..., Any], entrants: Sequence[Entrant], *more: Any
    ) -> Iterator[tuple[Entrant, Job]]:
        for each in filter(self._trace, entrants):
            assert each.case is not None
            args = each.recipe, each.case.sizes, self._rates, *more
            yield each, Job(function, args, max(self._settings.timeout, _BUILD_TIMEOUT))

    def _schedule(self, jobs: Jobs) -> None:
        digests: dict[Entrant, object] = {}
        count = len(self._entrants)
        traced = self._progress.over("tracing", self._jobs_for(recipes.schedule, self._entrants), count)
        for entrant, outcome in self._progress.over("scheduling", jobs.run(BUILDERS, traced), count):
            if isinstance(outcome, Scheduled):
                entrant.estimate, digests[entrant] = outcome
            elif isinstance(outcome, Unfit):
                entrant.status, entrant.failure = "unfit", Failure(outcome.reason)
            elif not outcome.is_fatal:  # if only the model has failed, the build will show it
                entrant.fail(outcome)
        seen = set()
        for entrant in () if self._subject.space.is_list else self._waiting():
            if (digest := digests.get(entrant, entrant)) in seen:
                entrant.status = "duplicate"
            seen.add(digest)

    def _shortlist(self, jobs: Jobs, count: int) -> list[Entrant]:
        """The most promising, built. A build that fails or spills makes room for the next."""
        for _ in range(_BUILD_ROUNDS):
            if not (unbuilt := [each for each in most_promising(self._waiting())[:count] if not each.built]):
                break
            work = self._jobs_for(recipes.build, unbuilt, cache.is_cache_enabled())
            # A source hook is the user's code, and so runs in the user's process.
            here = ((entrant, job.function(*job.args)) for entrant, job in work)
            outcomes = here if variants._source_hook else jobs.run(BUILDERS, work)
            for entrant, outcome in self._progress.over("building", outcomes, len(unbuilt)):
                if isinstance(outcome, Failure):
                    entrant.fail(Failure(outcome.reason))
                else:
                    entrant.built, entrant.estimate = outcome, outcome.estimate or entrant.estimate
        return most_promising(each for each in self._waiting() if each.built)[:count]

    def _time(self, jobs: Jobs) -> Tuning:
        machine = self._machine
        lane = Lane(machine.timer, machine.card, machines.gpus_named(machine.card) if jobs.is_local else None)
        jobs.warm_up(lane)
        self._schedule(jobs)
        self._resume()
        rounds = Rounds(jobs, lane, self._settings, is_timed=True)
        while self._waiting() and not any(each.is_finalist for each in self._entrants):
            shortlist = self._shortlist(jobs, self._max_trials)
            for _ in self._progress.over("timing", rounds.run(shortlist), len(shortlist)):
                self._save()
            rounds.final(shortlist)
        winner = standings(self._entrants)[0]
        if not winner.is_finalist or winner.case is None:
            self._results.save(None)
            raise self._none_works()
        self._save(ref_ms := winner.case.time_reference())
        return self._outcome("timed", ref_latency=ref_ms, path=self._results.path)

    def _estimate(self, jobs: Jobs, obstacle: str) -> Tuning:
        """The first of the ranking that builds, and that matches the reference in the simulator."""
        self._schedule(jobs)
        rounds = Rounds(jobs, Lane(SimulatorTimer), self._settings, is_timed=False)
        while self._machine.nvcc and self._waiting():
            best = min(self._waiting(), key=lambda each: each.expected_ms)
            if not best.built:
                self._shortlist(jobs, 1)
                continue
            if self._settings.check == "reference":
                is_small = best.estimate and best.estimate.l2_bytes <= _MOST_SIMULATED_BYTES
                if is_small and self._machine.has_torch and not follows_addresses(self._recipe.program):
                    list(rounds.run([best]))
                else:
                    obstacle += ", and it was not simulated for ref_prog"
            if not best.failure:
                break
        return self._outcome("estimate", note=obstacle)

    def _outcome(self, origin: str, **details: Any) -> Tuning:
        candidates = [each.as_candidate() for each in standings(self._entrants)]
        if candidates[0].status not in ("timed", "estimated"):
            raise self._none_works()
        return self._tuning(candidates, origin, **details)

    def _tuning(self, candidates: Sequence[Candidate], origin: Any, **details: Any) -> Tuning:
        card, seconds = None if origin == "estimate" else self._machine.card, time.monotonic() - self._started
        target, sizes = self._recipe.target.name, self._case.whole_sizes
        return Tuning(self._subject.name, candidates, origin, target, card, sizes, seconds, **details)


def _text(config: Config) -> str:
    return json.dumps(spelled(config), sort_keys=True)


def _as_stored(entrant: Entrant) -> dict[str, Any]:
    trial = {"config": spelled(entrant.config)}
    if entrant.failure:
        return trial | {"failure": entrant.failure.reason, "killed": entrant.failure.is_fatal}
    return trial | {"ms": float(f"{entrant.ms:.5g}")}


def _as_candidate(trial: Mapping[str, Any]) -> Candidate:
    status: Any = "failed" if "failure" in trial else "timed"
    return Candidate(trial["config"], status, trial.get("ms"), reason=trial.get("failure"))
