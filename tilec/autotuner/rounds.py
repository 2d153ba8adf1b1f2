"""The trials of built candidates: each alone, then a vote on which are right, then the finalists in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tilec.autotuner.cases import Case
from tilec.autotuner.entrants import Entrant
from tilec.autotuner.jobs import Job, Jobs, Lane, Parcel
from tilec.autotuner.report import in_words
from tilec.autotuner.settings import Settings
from tilec.autotuner.tensors import Packed
from tilec.autotuner.trials import Bench, Verdict
from tilec.autotuner.workers import Failure, reason_of
from tilec.errors import TilecError
from tilec.measuring.timers import Budget
from tilec.runtime.arrays import HOST, describe, is_torch

_FINALISTS = 5
_FINALISTS_WITHIN = 1.1  # of the best time
_FIRST_SHARE = 0.15  # of `rep`, for a candidate's own trial
_MOST_CAMPS = 4


class Rounds:
    def __init__(self, jobs: Jobs, lane: Lane, settings: Settings, is_timed: bool) -> None:
        self._jobs, self._lane, self._settings = jobs, lane, settings
        self._first = Budget(0, settings.rep * _FIRST_SHARE, settings.backend) if is_timed else None
        self._last: tuple[Case, Parcel] | None = None

    def _parcel(self, case: Case) -> Parcel:
        if self._last is None or self._last[0] is not case:
            assert self._lane.timer is not None
            self._last = case, self._jobs.parcel(case.bench(self._lane.timer))
        return self._last[1]

    def run(self, entrants: Sequence[Entrant]) -> Iterator[Entrant]:
        """Yields each when its trial ends. One that has a time already is only checked."""
        for case, members in _by_case(entrants):
            peer, dissenters = None, list[Entrant]()
            while members and peer is None and self._settings.check == "each other":
                first = members.pop(0)
                yield from self._trials(case, [first], None, dissenters.append)
                peer = None if first.failure else first
            yield from self._trials(case, members, peer, dissenters.append)
            if peer and dissenters:
                agreeing = [each for each in (peer, *members) if not each.failure and each not in dissenters]
                self._vote(case, agreeing, dissenters)
            elif dissenters:
                self._hold_to_reference(case, members, dissenters)

    def _hold_to_reference(self, case: Case, entrants: Sequence[Entrant], dissenters: Sequence[Entrant]) -> None:
        """What the reference left in an argument was no mere scratch if some candidate leaves the same."""
        if any(not each.failure and each not in dissenters for each in entrants):
            for each in dissenters:
                each.fail(Failure("it leaves other values in an argument than the reference does"))

    def _trials(
        self, case: Case, entrants: Sequence[Entrant], peer: Entrant | None, dissent: Callable[[Entrant], None]
    ) -> Iterator[Entrant]:
        settings = self._settings
        by_hand = settings.manual_check_prog if settings.check == "reference" else None
        jobs = []
        for each in entrants:
            args = each.kernel, peer and peer.kernel, self._first if each.ms is None else None, by_hand is not None
            jobs.append((each, Job(Bench.trial, args, settings.timeout)))
        for entrant, outcome in self._jobs.run(self._lane, jobs, self._parcel(case)) if jobs else ():
            if by_hand and isinstance(outcome, Verdict):
                expected = case.reference.results
                try:
                    by_hand([_like(each, expected) for each in outcome.results], expected)
                except Exception as error:  # the user's check may object in any way
                    outcome = Failure(f"manual_check_prog rejects it: {reason_of(error)}")
            if isinstance(outcome, Failure):
                entrant.fail(outcome)
            elif self._first:
                entrant.status, entrant.ms = "timed", outcome.ms or entrant.ms
                if outcome.disagreement:
                    dissent(entrant)
            yield entrant

    def _vote(self, case: Case, agreeing: list[Entrant], dissenters: list[Entrant]) -> None:
        """The largest camp of candidates that agree with each other is taken to be right."""
        camps, rest = [agreeing], dissenters
        while rest and max(map(len, camps)) <= len(rest) and len(camps) < _MOST_CAMPS:
            (leader, *others), rest = rest, []
            checked = list(self._trials(case, others, leader, rest.append))
            camps.append([leader, *(each for each in checked if not each.failure and each not in rest)])
        majority, *minorities = sorted(camps, key=len, reverse=True)
        outvoted = [each for camp in (*minorities, rest) for each in camp]
        jobs = [
            (x, Job(Bench.trial, (x.kernel, majority[0].kernel, None, False), self._settings.timeout)) for x in outvoted
        ]
        outcomes = dict(self._jobs.run(self._lane, jobs, self._parcel(case)))
        differences = {
            each: outcome.reason if isinstance(outcome, Failure) else outcome.disagreement or "not on every run"
            for each, outcome in outcomes.items()
        }
        # Those that leave out the same elements agree, which does not make them right.
        rivals = [each for each, outcome in outcomes.items() if isinstance(outcome, Verdict) and outcome.writes_more]
        if minorities and len(minorities[0]) == len(majority):
            rivals.append(minorities[0][0])
        if rivals:
            ours, theirs = rivals[0], majority[0]
            raise TilecError(
                "the candidates give different results, and no majority says which are right", None,
                f"{in_words(ours.config)} against {in_words(theirs.config)}: {differences[ours]}",
                "Give ref_prog; or a wider rtol or atol; or skip_check=True if the results may differ.",
            )  # fmt: skip
        for each, difference in differences.items():
            each.fail(Failure(f"it differs from {len(majority)} candidates that agree: {difference}"))

    def final(self, entrants: Sequence[Entrant]) -> None:
        """Times the fastest few again, in turn, so that the card's drift treats them alike."""
        while timed := sorted((each for each in entrants if each.ms is not None), key=lambda each: each.ms or 0):
            limit = (timed[0].ms or 0) * _FINALISTS_WITHIN
            for case, members in _by_case([each for each in timed[:_FINALISTS] if (each.ms or 0) <= limit]):
                if self._race(case, members) and len(members) > 1:  # one of them fails only now and then
                    for each in members:
                        self._race(case, [each])
            if any(each.is_finalist for each in timed):
                return

    def _race(self, case: Case, entrants: Sequence[Entrant]) -> Failure | None:
        settings = self._settings
        budget = Budget(settings.warmup, settings.rep, settings.backend)
        seconds = len(entrants) * (settings.timeout + (settings.warmup + settings.rep) / 1e3)
        job = Job(Bench.final, ([each.kernel for each in entrants], budget), seconds)
        outcome = self._jobs.one(self._lane, job, self._parcel(case))
        if isinstance(outcome, Failure):
            if len(entrants) == 1:
                entrants[0].fail(outcome)
            return outcome
        for entrant, ms in zip(entrants, outcome, strict=True):
            entrant.ms, entrant.is_finalist = ms, True
        return None


def _by_case(entrants: Sequence[Entrant]) -> list[tuple[Case, list[Entrant]]]:
    cases = dict.fromkeys(each.case for each in entrants if each.case)
    return [(case, [each for each in entrants if each.case is case]) for case in cases]


def _like(result: Packed, expected: Sequence[object]) -> object:
    """As the kind of tensor that the reference returns."""
    model = next((each for each in expected if each is not None), None)
    if model is None or is_torch(model):
        return result.tensor(getattr(model, "device", "cpu"))
    return describe(result.tensor("cpu"), "a result", HOST, None).owner
