"""One candidate's trial, inside a worker: run it on copies, check what it wrote, and time it."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilec.autotuner.rigs import Budget, Rig
from tilec.autotuner.tensors import Packed, pack
from tilec.autotuner.workers import Failure, reason_of
from tilec.errors import ArgumentError, ResourceError, SimulationError
from tilec.runtime.kernel import JITKernel
from tilec.runtime.supply import require_torch

_CHUNK = 1 << 24  # elements that are compared at a time, to bound the memory


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float | None  # None is `rtol` times the root mean square of what is expected
    mismatched: float  # the share of elements that may be further off


@dataclass(frozen=True)
class Verdict:
    ms: float | None = None
    disagreement: str | None = None  # with the peer
    results: Sequence[Packed] = ()


@dataclass(eq=False)
class Bench:
    """All that the trials of candidates with the same parameters share. `params` include the outputs."""

    rig: type[Rig]
    names: Sequence[str]
    params: Sequence[Any]
    written: Sequence[int]  # these three are positions in `params`
    updated: Sequence[int]  # written and read
    compared: Sequence[int]
    expected: Sequence[Packed | None] | None  # for each of `compared`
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
    def _rig(self) -> Rig:
        return self.rig()

    @functools.cached_property
    def _originals(self) -> dict[Packed, Any]:
        require_torch().manual_seed(0)
        return {x: x.raw(self.rig.device) for x in dict.fromkeys(p for p in self.params if isinstance(p, Packed))}

    @functools.cached_property
    def _expected(self) -> list[Any]:
        return [each and each.tensor(self.rig.device) for each in self.expected or ()]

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
        self._rig.run(kernel, args)
        return [args[position] for position in self.compared]

    def trial(
        self, built: bytes, peer: bytes | None, budget: Budget | None, returns_results: bool
    ) -> Verdict | Failure:
        """A wrong answer harms nothing, so only an exception that leaves here costs the worker its life."""
        if peer is not None and (self._peer is None or self._peer[0] != peer):
            self._peer = peer, [result.clone() for result in self._results(pickle.loads(peer))]
        kernel = pickle.loads(built)
        try:
            results = self._results(kernel)
        except (ArgumentError, ResourceError, SimulationError) as error:
            return Failure(reason_of(error))
        if fault := self.tolerance and self._fault(results, self.tolerance):
            return Failure(fault)
        verdict = Verdict(results=[pack(result, "a result") for result in results] if returns_results else ())
        if peer is not None and self._peer and self.tolerance:
            verdict = replace(verdict, disagreement=self._difference(results, self._peer[1], self.tolerance))
        if budget is None:
            return verdict
        give_up = self._best * self.give_up_factor if self.give_up_factor else math.inf
        (ms,) = self._rig.race([kernel], self, replace(budget, give_up=give_up))
        self._best = self._best if verdict.disagreement else min(self._best, ms)
        return replace(verdict, ms=ms)

    def final(self, built: Sequence[bytes], budget: Budget) -> list[float]:
        return self._rig.race([pickle.loads(each) for each in built], self, budget)

    def _fault(self, results: Sequence[Any], tolerance: Tolerance) -> str | None:
        if self.expected is not None:
            difference = self._difference(results, self._expected, tolerance)
            return difference and f"it differs from the reference: {difference}"
        for position, result in zip(self.compared, results, strict=True):
            packed = self.params[position]
            if packed.dtype.is_float and (nans := result != result).any():
                bits = getattr(require_torch(), f"int{packed.dtype.bits}")
                if count := int((nans & (result.view(bits) != packed.over(self._originals[packed]).view(bits))).sum()):
                    return f"it gives NaN in {count:,} of the {result.numel():,} elements of `{self.names[position]}`"
        return None

    def _difference(self, results: Sequence[Any], expected: Sequence[Any], tolerance: Tolerance) -> str | None:
        for position, ours, theirs in zip(self.compared, results, expected, strict=True):
            if theirs is not None and (difference := compare(ours, theirs, tolerance)):
                return f"`{self.names[position]}` {difference}"
        return None


def compare(ours: Any, theirs: Any, tolerance: Tolerance) -> str | None:
    """How two torch tensors differ, if by too much. A NaN on one side only always does."""
    torch = require_torch()
    if ours.shape != theirs.shape:
        return f"has shape {tuple(ours.shape)}, not {tuple(theirs.shape)}"
    is_float = ours.is_floating_point()
    wide = torch.float32 if is_float and ours.element_size() <= 4 else torch.float64
    pairs = list(zip(ours.reshape(-1).split(_CHUNK), theirs.reshape(-1).split(_CHUNK), strict=True))
    rtol, atol = tolerance.rtol, tolerance.atol
    if atol is None and is_float:
        length = math.hypot(*(float(b.to(wide).nan_to_num(0, 0, 0).norm()) for _, b in pairs))
        atol = rtol * length / math.sqrt(max(ours.numel(), 1)) if math.isfinite(length) else 0
    elif atol is None:
        rtol = atol = 0
    wrong, example = 0, ""
    for a, b in ((a.to(wide), b.to(wide)) for a, b in pairs):
        far = ~torch.isclose(a, b, rtol, atol, equal_nan=True)
        if count := int(far.sum()):
            if (a.isnan() != b.isnan()).any():
                return "has NaN, or elements that were never written" + " elsewhere" * bool(b.isnan().any())
            first = int(far.byte().argmax())
            wrong, example = wrong + count, example or f"{a[first].item():.6g} for {b[first].item():.6g}"
    if wrong > int(tolerance.mismatched * ours.numel()):
        return f"is off in {wrong:,} of {ours.numel():,} elements, such as {example}"
    return None
