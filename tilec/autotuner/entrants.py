"""Candidates on their way through a search, and the order in which the cost model puts them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tilec.autotuner.cases import Case
from tilec.autotuner.estimates import Estimate
from tilec.autotuner.recipes import Built, Recipe
from tilec.autotuner.report import Candidate, Status
from tilec.autotuner.space import Config
from tilec.autotuner.workers import Failure

# Candidates that cut the work into the same tiles share the model's error, so each further one is worth less.
_SIBLING_HANDICAP = 0.015
_SPILL_BYTES_TO_DOUBLE = 600
_SERIALISED_WGMMA = 1.2
_STATUSES = ("timed", "estimated", "failed", "unfit", "duplicate")


@dataclass(eq=False)
class Entrant:
    config: Config
    recipe: Recipe | None = None
    case: Case | None = None
    status: Status = "estimated"
    estimate: Estimate | None = None
    built: Built | None = None
    ms: float | None = None
    failure: Failure | None = None
    is_finalist: bool = False

    def fail(self, failure: Failure) -> None:
        self.status, self.failure, self.ms = "failed", failure, None

    @property
    def kernel(self) -> bytes:
        assert self.built is not None
        return self.built.kernel

    @property
    def expected_ms(self) -> float:
        """The estimate, with what ptxas has said since."""
        if self.estimate is None:
            return math.inf
        if self.built is None:
            return self.estimate.ms
        spills = 1 + self.built.spill_bytes / _SPILL_BYTES_TO_DOUBLE
        return self.estimate.ms * spills * (_SERIALISED_WGMMA if self.built.is_serialised else 1)

    def as_candidate(self) -> Candidate:
        reason = self.failure.reason if self.failure else None
        return Candidate(self.config, self.status, self.ms, self.estimate, reason, self.is_finalist)


def most_promising(entrants: Iterable[Entrant]) -> list[Entrant]:
    siblings: Counter[object] = Counter()
    scores = {}
    for entrant in sorted(entrants, key=lambda each: each.expected_ms):
        loads = entrant.estimate._workloads if entrant.estimate else ()
        tiling = tuple((load.tiles, load.warpgroups, load.loop.tensor, round(load.loop.special)) for load in loads)
        scores[entrant] = entrant.expected_ms * (1 + _SIBLING_HANDICAP * siblings[tiling])
        siblings[tiling] += 1
    return sorted(scores, key=scores.__getitem__)


def standings(entrants: Iterable[Entrant]) -> list[Entrant]:
    """A finalist's time is the better measured, so it is not compared with the others'."""
    return sorted(entrants, key=lambda x: (_STATUSES.index(x.status), not x.is_finalist, x.ms or x.expected_ms))
