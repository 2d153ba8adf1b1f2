"""Whether a result matches what is expected. The tuner, the profiler and `torch_assert_close` all ask here.

A share of the elements may be outside the tolerance, since rounding noise has tails. None may be grossly wrong:
further off than rounding explains. That is judged by the element's size, which is its own magnitude plus that which is
typical around it, because a sum that cancels keeps the error of its terms.

That is the largest of the median magnitudes of its row, its column and the tensor. An error is gross:

- if the element is NaN or infinite on one side only, or was never written;
- if it exceeds both 8 tolerances and 1/8 of that size;
- whatever `atol` is, if it exceeds 1/4 of that size, 1/256 of the largest magnitude, and 32 times the others' median
  error. The last test is dropped if that median exceeds 1/6 of their size;
- for an integer or a bool, if it exceeds `atol`. 8- and 16-bit integers may be off by 1, for rounding ties.

An error of 2 ulp is never gross, and only `atol` applies if the expected tensor is below 1e-6 throughout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec.measuring.tensors import bits_of, require_torch

_CHUNK = 1 << 24  # elements that are compared at a time, to bound the memory
_SAMPLE = 1 << 16  # elements from which a median is taken
_LINE_SAMPLE = 256
_SUSPECTS = 4096  # elements whose surroundings are read at a time

# An error is gross beyond both so many tolerances and one step of an 8-bit float.
_TOLERANCES = 8
_STEP = 1 / 8
# However wide atol is, it is also gross beyond this share of the size, if it stands out from the others' noise.
_SHARE = 1 / 4
_NOISES = 32
_MOST_NOISE = 1 / 6  # a median error of more, as a share of the size, is not noise: the result is another one
_UNRESOLVED = 1 / 256  # of the largest magnitude: what bfloat16 terms of that size leave open
_RESIDUE = 1e-6  # what float32 leaves of terms that cancel


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float | None  # None is `rtol` times the root mean square of what is expected
    mismatched: float  # the share of elements that may be further off
    equal_nan: bool = True


@dataclass(frozen=True)
class Comparison:
    """`at` is an element that fails it, a grossly wrong one if there is any, and None if the result is accepted."""

    count: int  # of the elements that are outside the tolerance, or else 1 for one that is grossly wrong within it
    allowed: int
    at: tuple[int, ...] | None = None
    ours: float = 0
    theirs: float = 0
    is_gross: bool = False


def compare(ours: Any, theirs: Any, tolerance: Tolerance) -> Comparison:
    """Of two torch tensors of one shape."""
    allowed = int(tolerance.mismatched * ours.numel())
    if not ours.numel():
        return Comparison(0, allowed)
    judge = _Judge(_real(ours), _real(theirs).to(ours.device), tolerance)
    count, first, gross = 0, None, None
    for start, magnitudes, errors in judge.chunks():
        far = errors > judge.tolerated(magnitudes)
        count += int(far.sum())
        if first is None and count:
            first = start + int(far.byte().argmax())
        if gross is None:
            gross = judge.first_gross(start, magnitudes, errors)
    place = first if gross is None and count > allowed else gross
    if place is None:
        return Comparison(count, allowed)
    at = tuple(map(int, np.unravel_index(place, judge.shape)))
    return Comparison(max(count, 1), allowed, at, judge.ours[place].item(), judge.theirs[place].item(), place == gross)


def _real(tensor: Any) -> Any:
    torch = require_torch()
    tensor = tensor.detach()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _sampled(flat: Any) -> Any:
    return flat[:: flat.numel() // _SAMPLE | 1]


class _Judge:
    def __init__(self, ours: Any, theirs: Any, tolerance: Tolerance) -> None:
        self._torch = torch = require_torch()
        self.shape = tuple(ours.shape)
        self.ours, self.theirs = (
            x.view(torch.uint8).reshape(-1) if x.dtype == torch.bool else x.reshape(-1) for x in (ours, theirs)
        )
        self._equal_nan = tolerance.equal_nan
        self._is_float = ours.is_floating_point()
        is_narrow = all(x.is_floating_point() and x.element_size() <= 4 for x in (ours, theirs))
        self._wide = torch.float32 if is_narrow else torch.float64
        formats = [torch.finfo(x.dtype) for x in (ours, theirs) if x.is_floating_point()]
        self._epsilon = max((each.eps for each in formats), default=0.0)
        self._least_step = max((each.eps * each.tiny for each in formats), default=0.0)
        self._largest = max(float(self._magnitudes(b).max()) for b in self.theirs.split(_CHUNK))
        self._rtol = tolerance.rtol if self._is_float else self._epsilon  # an index that is 1% off is another index
        self._atol = self._relative_atol() if tolerance.atol is None else tolerance.atol

        a, b = _sampled(self.ours), _sampled(self.theirs)
        magnitudes = self._magnitudes(b)
        self._typical = float(self._median(magnitudes))
        shares = self._error(a, b) / (magnitudes + self._typical)
        noise = float(shares[magnitudes > 0].median().nan_to_num(math.inf))
        self._share = max(_SHARE, min(self._rtol, 2 * _SHARE), _NOISES * noise if noise <= _MOST_NOISE else 0)
        self._is_residue = self._largest < _RESIDUE and noise > _MOST_NOISE  # of zeros, which have no size

    def _magnitudes(self, values: Any) -> Any:
        return values.to(self._wide).abs().nan_to_num(0, 0)

    def _median(self, magnitudes: Any) -> Any:
        """Along the last axis. Zeros and the largest magnitude are left out, since they are often mere filling."""
        is_filling = (magnitudes == 0) | (magnitudes == self._largest)
        return magnitudes.masked_fill(is_filling, math.nan).nanmedian(-1).values.nan_to_num(0)

    def _relative_atol(self) -> float:
        if not self._is_float or not self._largest:
            return 0
        length = math.hypot(*(float((self._magnitudes(b) / self._largest).norm()) for b in self.theirs.split(_CHUNK)))
        return self._rtol * self._largest * length / math.sqrt(self.theirs.numel())

    def _error(self, ours: Any, theirs: Any) -> Any:
        """Infinite where just one side is NaN or infinite."""
        a, b = ours.to(self._wide), theirs.to(self._wide)
        if not self._epsilon:  # float64 cannot tell all 64-bit integers apart
            return (a - b).abs().maximum((ours.long() != theirs.long()).to(self._wide))
        is_same = (a == b) | (a.isnan() & b.isnan()) if self._equal_nan else a == b
        return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)

    def chunks(self) -> Iterator[tuple[int, Any, Any]]:
        """Where each starts, its expected magnitudes, and its errors."""
        for start in range(0, self.ours.numel(), _CHUNK):
            a, b = self.ours[start : start + _CHUNK], self.theirs[start : start + _CHUNK]
            yield start, self._magnitudes(b), self._error(a, b)

    def tolerated(self, magnitudes: Any) -> Any:
        return self._finite(self._atol + self._rtol * magnitudes)

    def _finite(self, bounds: Any) -> Any:
        """No bound excuses an infinite error."""
        return bounds.clamp_max(self._torch.finfo(self._wide).max)

    def _gross(self, magnitudes: Any, typical: Any) -> Any:
        """The error beyond which an element is grossly wrong."""
        tolerated = self.tolerated(magnitudes)
        if not self._is_float:
            is_quantised = self.ours.element_size() <= 2 and self._largest >= 1 / _STEP  # a tie may round either way
            return tolerated.clamp_min(1) if is_quantised else tolerated
        size = magnitudes + typical
        bound = (_TOLERANCES * tolerated).maximum(_STEP * size)
        if not self._is_residue:
            bound = bound.minimum((self._share * size).clamp_min(_UNRESOLVED * self._largest))
        return self._finite(bound.maximum(2 * self._epsilon * magnitudes + self._least_step))

    def first_gross(self, start: int, magnitudes: Any, errors: Any) -> int | None:
        suspects = (errors > self._gross(magnitudes, self._typical)).nonzero()[:, 0]
        for places in suspects.split(_SUSPECTS) if len(suspects) else ():
            is_gross = errors[places] > self._gross(magnitudes[places], self._typical_around(start + places))
            if is_gross.any():
                return start + int(places[is_gross][0])
        return None

    def _typical_around(self, places: Any) -> Any:
        """The greatest of the medians along each axis through these elements: a row or a column may have its scale."""
        torch = self._torch
        typical = torch.full_like(places, self._typical, dtype=self._wide)
        bits = bits_of(self.theirs)  # not every type has a gather
        stride = 1
        for extent in reversed(self.shape):
            steps = torch.arange(0, extent, extent // _LINE_SAMPLE | 1, device=places.device)
            lines = places[:, None] + (steps - (places // stride % extent)[:, None]) * stride
            typical = typical.maximum(self._median(self._magnitudes(bits[lines].view(self.theirs.dtype))))
            stride *= extent
        return typical
