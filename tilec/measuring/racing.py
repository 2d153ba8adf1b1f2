"""`tilec.bench`: times kernels on the GPU, in the way that the tuner does."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec.dtypes import BY_NAME
from tilec.errors import ArgumentError
from tilec.explain.tables import Table
from tilec.measuring.inputs import Inputs, require_kernel
from tilec.measuring.tensors import span_of, strides_of
from tilec.measuring.timers import Budget, GpuTimer, require_gpu
from tilec.measuring.work import bytes_moved, gemm_flops
from tilec.runtime import driver
from tilec.runtime.arrays import as_torch
from tilec.runtime.kernel import JITKernel

REP_MS, WARMUP_MS = 300.0, 50.0


@dataclass(frozen=True, repr=False)
class Timing:
    """A kernel's measured time. `print` shows it with its throughput."""

    name: str
    device: str
    samples: tuple[float, ...]  # seconds a call, in each round
    flops: float | None  # None if the program has no T.gemm, or if data decides how many run
    nbytes: int

    @property
    def seconds(self) -> float:
        """The median."""
        return statistics.median(self.samples)

    @property
    def noise(self) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        low, high = np.quantile(self.samples, [0.25, 0.75])
        return float(high - low) / 2 / self.seconds

    @property
    def tflops(self) -> float | None:
        return None if self.flops is None else self.flops / self.seconds / 1e12

    @property
    def bytes_per_second(self) -> float:
        return self.nbytes / self.seconds

    def _figures(self) -> dict[str, str]:
        figures = {
            "time": _duration(self.seconds),
            "noise": f"{self.noise:.1%}",
            "fastest": _duration(min(self.samples)),
        }
        if self.tflops is not None:
            figures["TFLOP/s"] = f"{self.tflops:,.{1 if self.tflops >= 1 else 3}f}"
        return figures | {"GB/s": f"{self.bytes_per_second / 1e9:,.1f}"}

    def __repr__(self) -> str:
        work = "No operations were counted" if self.flops is None else f"A call does {self.flops:.4g} operations"
        note = f"The median of {len(self.samples)} rounds. {work}, and its tensors hold {self.nbytes:,} bytes."
        return Table(f"{self.name} on {self.device}", (), list(self._figures().items()), note, (1,)).text()


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} us"


def bench(
    kernel: JITKernel, inputs: Mapping[str, Any] | None = None, *, flops: float | None = None, rep: float = REP_MS
) -> Timing:
    """Times the kernel on random inputs. It needs a GPU and torch.

    Args:
        inputs: By name, the dynamic sizes, the scalars, and the tensors that must not be random.
        flops: The operations of one call. By default those of its T.gemm calls, in whole tiles.
        rep: The milliseconds to spend on it.
    """
    return race([require_kernel(kernel, "bench")], [inputs or {}], flops, rep)[0]


def race(
    kernels: Sequence[JITKernel], inputs: Sequence[Mapping[str, Any]], flops: float | None = None, rep: float = REP_MS
) -> list[Timing]:
    """Each round times every kernel once, so that all meet the same clock and temperature."""
    if not (0 < rep < math.inf and (flops is None or flops > 0)):
        raise ArgumentError(f"rep and flops must be positive, but are {rep} and {flops}")
    require_gpu()
    made = [Inputs(kernel._signature, given) for kernel, given in zip(kernels, inputs, strict=True)]
    contenders: list[Any] = [functools.partial(_call_with_own, kernel, at) for at, kernel in enumerate(kernels)]
    rounds = GpuTimer().rounds(contenders, _Rotation(made), Budget(WARMUP_MS, rep))
    return [
        Timing(
            f"{each.signature.program.name} for {kernel.target}", driver.current_device().name,
            tuple(ms / 1e3 for ms in times), flops or gemm_flops(each.signature.program, each.values) or None,
            bytes_moved(each),
        )
        for kernel, each, times in zip(kernels, made, rounds, strict=True)
    ]  # fmt: skip


def _call_with_own(kernel: JITKernel, position: int, *arguments_of_each: Sequence[Any]) -> None:
    kernel(*arguments_of_each[position])


class _Rotation:
    """Copies of the arguments on the GPU. A set holds those of every contender, since their parameters may differ."""

    are_updated = False

    def __init__(self, made: Sequence[Inputs]) -> None:
        self._args = [each.args for each in made]
        self.nbytes = sum(span_of(arg).nbytes for args in self._args for arg in args if isinstance(arg, np.ndarray))

    def sets(self, count: int) -> list[list[list[Any]]]:
        spans = {id(arg): _upload(arg) for args in self._args for arg in args if isinstance(arg, np.ndarray)}

        def copy(arg: Any) -> Any:
            return spans[id(arg)].clone().as_strided(arg.shape, strides_of(arg)) if id(arg) in spans else arg

        return [[list(map(copy, args)) for args in self._args] for _ in range(count)]

    def restore(self) -> None:
        """No result is looked at, so what a kernel updates may stay as it is."""


def _upload(array: Any) -> Any:
    return as_torch(span_of(array), BY_NAME[str(array.dtype)]).cuda()
