"""One candidate's trial, inside a worker: run it on copies, check what it wrote, and time it.

The timer replays a CUDA graph of about 2 ms that rotates through up to 1 GB of copies, and takes the median. A first
trial gets 15% of `rep`; then up to five finalists, within 10% of the best, are interleaved on one GPU.
"""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilec.autotuner.tensors import Packed, pack
from tilec.autotuner.workers import Failure, reason_of
from tilec.errors import ArgumentError, ResourceError, SimulationError
from tilec.measuring.comparison import Tolerance, compare
from tilec.measuring.tensors import bits_of, require_torch
from tilec.measuring.timers import Budget, Timer
from tilec.runtime.kernel import JITKernel


@dataclass(frozen=True)
class Verdict:
    ms: float | None = None
    disagreement: str | None = None  # with the peer, or with the reference on a doubtful argument
    writes_more: bool = False  # than the peer
    results: Sequence[Packed] = ()


@dataclass(eq=False)
class Bench:
    """All that the trials of candidates with the same parameters share. `params` include the outputs."""

    timer: type[Timer]
    names: Sequence[str]
    params: Sequence[Any]
    written: Sequence[int]  # these three are positions in `params`
    updated: Sequence[int]  # written and read
    compared: Sequence[int]
    expected: Sequence[Packed | None] | None  # for each of `compared`
    doubtful: Sequence[int]  # arguments that the reference changed, perhaps only as its scratch space
    tolerance: Tolerance | None  # None checks nothing
    give_up_factor: float | None

    def __post_init__(self) -> None:
        self._sets: list[tuple[dict[Packed, Any], list[Any]]] = []
        self._peer: tuple[bytes, list[Any]] | None = None
        self._best = math.inf

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._originals)

    @property
    def are_updated(self) -> bool:
        return bool(self.updated)

    @functools.cached_property
    def _timer(self) -> Timer:
        return self.timer()

    @functools.cached_property
    def _originals(self) -> dict[Packed, Any]:
        require_torch().manual_seed(0)
        return {x: x.raw(self.timer.device) for x in dict.fromkeys(p for p in self.params if isinstance(p, Packed))}

    @functools.cached_property
    def _expected(self) -> list[Any]:
        return [each and each.tensor(self.timer.device) for each in self.expected or ()]

    def sets(self, count: int) -> list[list[Any]]:
        while len(self._sets) < count:
            raws = {packed: raw.clone() for packed, raw in self._originals.items()}
            self._sets.append((raws, [p.over(raws[p]) if isinstance(p, Packed) else p for p in self.params]))
        return [args for _, args in self._sets]

    def restore(self) -> None:
        for raws, _ in self._sets:
            for packed in (self.params[position] for position in self.updated):
                raws[packed].copy_(self._originals[packed])

    def _results(self, kernel: JITKernel) -> list[Any]:
        args, raws = self.sets(1)[0], self._sets[0][0]
        for packed in (self.params[position] for position in self.written):
            raws[packed].copy_(self._originals[packed])
        self._timer.run(kernel, args)
        return [args[position] for position in self.compared]

    def trial(
        self, built: bytes, peer: bytes | None, budget: Budget | None, returns_results: bool
    ) -> Verdict | Failure:
        """A wrong answer harms nothing, so only an exception that leaves here costs the worker its life."""
        if peer is not None and (self._peer is None or self._peer[0] != peer):
            self._peer = peer, [_exact_copy(result) for result in self._results(pickle.loads(peer))]
        kernel = pickle.loads(built)
        try:
            results = self._results(kernel)
        except (ArgumentError, ResourceError, SimulationError) as error:
            return Failure(reason_of(error))
        if fault := self.tolerance and self._fault(results, self.tolerance):
            return Failure(fault)
        verdict = Verdict(results=[pack(result, "a result") for result in results] if returns_results else ())
        if peer is not None and self._peer and self.tolerance:
            if disagreement := self._disagreement(results, self._peer[1], self.tolerance):
                writes_more = self._writes_more(results, self._peer[1])
                verdict = replace(verdict, disagreement=disagreement, writes_more=writes_more)
        elif self.doubtful and self.tolerance:
            verdict = replace(verdict, disagreement=self._disagreement(results, self._expected, self.tolerance))
        if budget is None:
            return verdict
        give_up = self._best * self.give_up_factor if self.give_up_factor else math.inf
        (ms,) = self._timer.race([kernel], self, replace(budget, give_up=give_up))
        self._best = self._best if verdict.disagreement else min(self._best, ms)
        return replace(verdict, ms=ms)

    def final(self, built: Sequence[bytes], budget: Budget) -> list[float]:
        return self._timer.race([pickle.loads(each) for each in built], self, budget)

    def _fault(self, results: Sequence[Any], tolerance: Tolerance) -> str | None:
        if self.expected is not None:
            for position, ours, theirs in zip(self.compared, results, self._expected, strict=True):
                difference = self._difference(position, ours, theirs, tolerance)
                if difference and (position not in self.doubtful or self._mostly_agree(position, ours, theirs)):
                    return f"it differs from the reference: {difference}"
            return None
        for position, result in zip(self.compared, results, strict=True):
            if result.is_floating_point() and (
                count := int(((result != result) & ~self._untouched(position, result)).sum())
            ):
                return f"it gives NaN in {count:,} of the {result.numel():,} elements of `{self.names[position]}`"
        return None

    def _untouched(self, position: int, result: Any) -> Any:
        """Which elements have the bits that they had before the run."""
        packed = self.params[position]
        return bits_of(result) == bits_of(packed.over(self._originals[packed]))

    def _mostly_agree(self, position: int, ours: Any, theirs: Any) -> bool:
        """Of the elements that the reference changed."""
        assert self.tolerance is not None
        return 2 * compare(ours, theirs, self.tolerance).count < int((~self._untouched(position, theirs)).sum())

    def _writes_more(self, results: Sequence[Any], others: Sequence[Any]) -> bool:
        return any(
            self.params[position].content is None
            and (ours.is_floating_point() or ours.element_size() > 2)  # a narrow integer may equal the poison by chance
            and bool((self._untouched(position, theirs) & ~self._untouched(position, ours)).any())
            for position, ours, theirs in zip(self.compared, results, others, strict=True)
        )

    def _disagreement(self, results: Sequence[Any], expected: Sequence[Any], tolerance: Tolerance) -> str | None:
        triples = zip(self.compared, results, expected, strict=True)
        return next(filter(None, (self._difference(*triple, tolerance) for triple in triples)), None)

    def _difference(self, position: int, ours: Any, theirs: Any, tolerance: Tolerance) -> str | None:
        name = f"`{self.names[position]}`"
        if theirs is None:
            return None
        if ours.shape != theirs.shape:
            return f"{name} has shape {tuple(ours.shape)}, not {tuple(theirs.shape)}"
        if (found := compare(ours, theirs, tolerance)).at is None:
            return None
        if math.isnan(found.ours) != math.isnan(found.theirs):
            return f"{name} has NaN, or elements that were never written" + (
                " elsewhere" if math.isnan(found.theirs) else ""
            )
        example = f"{found.ours:.6g} for {found.theirs:.6g} at {found.at}"
        return f"{name} is off in {found.count:,} of {ours.numel():,} elements, such as {example}"


def _exact_copy(result: Any) -> Any:
    """A copy of bools might turn their poison into True."""
    return bits_of(result).clone().view(result.dtype)
