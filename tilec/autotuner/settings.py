"""How a search is run. `autotune` says what each setting means."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, Literal

from tilec.errors import ProgramError
from tilec.measuring.inputs import TensorSupplyType

_BACKENDS = (None, "event", "cupti", "cudagraph")
_POSITIVE = ("timeout", "max_trials", "early_stop_factor")


@dataclass(frozen=True)
class Settings:
    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[[list[Any]], Sequence[Any]] | None = None
    rtol: float = 0.01
    atol: float | None = None
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    cache_input_tensors: bool = False
    early_stop: bool = False
    early_stop_factor: float = 2.0
    backend: str | None = None
    exhaustive: bool = False
    max_trials: int = 16
    sizes: Mapping[str, int | float] = field(default_factory=dict)
    buckets: Mapping[str, Sequence[int]] = field(default_factory=dict)
    results: str | os.PathLike[str] | None = None
    fresh: bool = False
    executor: Executor | None = None
    progress: bool | Literal["bar"] | None = None  # "bar" is for a caller that prints the table itself

    def __post_init__(self) -> None:
        for name in (
            "warmup",
            "rep",
            "rtol",
            "max_mismatched_ratio",
            *_POSITIVE,
            *(["atol"] if self.atol is not None else []),
        ):
            value, kind = getattr(self, name), numbers.Integral if name == "max_trials" else numbers.Real
            if not isinstance(value, kind) or not float(value) >= 0 or (name in _POSITIVE and not value):
                least = "above 0" if name in _POSITIVE else "from 0 up"
                raise ProgramError(
                    f"{name} must be a {'whole ' if name == 'max_trials' else ''}number {least}, not {value!r}"
                )
        if self.backend not in _BACKENDS:
            raise ProgramError(f"backend must be one of {', '.join(map(str, _BACKENDS))}, not {self.backend!r}")
        if self.executor is not None and not isinstance(self.executor, Executor):
            advice = ["For Dask, pass client.get_executor()."] if hasattr(self.executor, "get_executor") else []
            raise ProgramError(f"executor must be a concurrent.futures.Executor, not {self.executor!r}", None, *advice)
        if not isinstance(self.sizes, Mapping) or not all(isinstance(x, numbers.Real) for x in self.sizes.values()):
            raise ProgramError(f"sizes must map names to numbers, not {self.sizes!r}", None, 'Write sizes={"m": 4096}.')
        if not isinstance(self.buckets, Mapping) or not all(map(_are_bounds, self.buckets.values())):
            problem = f"buckets must map names to lists of whole numbers above 0, not {self.buckets!r}"
            raise ProgramError(problem, None, 'Write buckets={"m": [16, 256, 4096]}.')

    @property
    def check(self) -> str:
        """What candidates are checked against."""
        return "nothing" if self.skip_check else "reference" if self.ref_prog else "each other"


def _are_bounds(bounds: object) -> bool:
    is_list = isinstance(bounds, Sequence) and len(bounds) > 0
    return is_list and all(isinstance(n, numbers.Integral) and int(n) > 0 for n in bounds)  # type: ignore[attr-defined]
