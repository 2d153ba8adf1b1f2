"""Where a trial runs, and how it is timed. This is used inside the workers."""

from __future__ import annotations

import abc
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilec.errors import DeviceError
from tilec.runtime import timing
from tilec.runtime.kernel import JITKernel
from tilec.runtime.supply import require_torch

_BURST_MS = 2.0
_MOST_LAUNCHES = 256
_REST = 5.0  # times the burst before it, so that each contender meets the card as cool as the others do
_LONGEST_REST_MS = 15.0
_FEWEST_ROUNDS = 3
_ROTATION_BYTES = 1 << 30
_MOST_SETS = 64
_SCRUB_BYTES = 192 << 20
_PAUSES = (500_000, 2_000_000, 8_000_000)  # cycles


@dataclass(frozen=True)
class Budget:
    """Milliseconds for each contender. One whose first round takes over `give_up` gets no other."""

    warmup: float
    rep: float
    backend: str | None = None
    give_up: float = math.inf


class Arguments(Protocol):
    """Copies of a kernel's arguments, with its outputs."""

    @property
    def nbytes(self) -> int: ...

    @property
    def are_updated(self) -> bool:
        """Whether the kernel reads what it writes, so that a second run would meet other values."""

    def sets(self, count: int) -> Sequence[Sequence[Any]]: ...

    def restore(self) -> None: ...


class Timer(abc.ABC):
    is_gpu = False
    device = "cpu"

    @staticmethod
    def prepare(gpu: int | None) -> None:
        """Runs once, when a worker starts."""
        require_torch()

    @abc.abstractmethod
    def run(self, kernel: JITKernel, args: Sequence[Any]) -> None:
        """Runs the kernel once, to its end."""

    @abc.abstractmethod
    def race(self, kernels: Sequence[JITKernel], arguments: Arguments, budget: Budget) -> list[float]:
        """Each kernel's milliseconds."""


class SimulatorTimer(Timer):
    def run(self, kernel: JITKernel, args: Sequence[Any]) -> None:
        kernel.simulate(*args, progress=False)

    def race(self, kernels: Sequence[JITKernel], arguments: Arguments, budget: Budget) -> list[float]:
        raise DeviceError("the simulator checks kernels, and cannot time them", None, "Tune on a machine with a GPU.")


class GpuTimer(Timer):
    """Replays each kernel's CUDA graph in turn. A graph's launches rotate through copies of the tensors."""

    is_gpu = True
    device = "cuda"

    def __init__(self) -> None:
        self._torch = torch = require_torch()
        self._stream = torch.cuda.Stream()
        self._scrub = torch.ones(_SCRUB_BYTES // 4, device="cuda")

    @staticmethod
    def prepare(gpu: int | None) -> None:
        torch = require_torch()
        torch.cuda.set_device(gpu)
        torch.ones(1, device="cuda").sum().item()

    def run(self, kernel: JITKernel, args: Sequence[Any]) -> None:
        kernel(*args)
        self._torch.cuda.synchronize()

    def race(self, kernels: Sequence[JITKernel], arguments: Arguments, budget: Budget) -> list[float]:
        if budget.backend is not None:
            return [self._by_do_bench(kernel, arguments, budget, budget.backend) for kernel in kernels]
        return [statistics.median(each) for each in self.rounds(kernels, arguments, budget)]

    def rounds(self, kernels: Sequence[JITKernel], arguments: Arguments, budget: Budget) -> list[list[float]]:
        """Each kernel's milliseconds in every round."""
        room = min(_ROTATION_BYTES, self._torch.cuda.mem_get_info()[0] // 4)
        sets = arguments.sets(min(max(room // max(arguments.nbytes, 1), 1), _MOST_SETS))
        graphs = [self._capture(kernel, sets, arguments) for kernel in kernels]
        times: list[list[float]] = [[] for _ in kernels]
        bursts = [self._elapsed(graph.replay, arguments) for graph, _ in graphs]
        if all(burst / launches > budget.give_up for burst, (_, launches) in zip(bursts, graphs, strict=True)):
            return [[burst / launches] for burst, (_, launches) in zip(bursts, graphs, strict=True)]
        burst = max(statistics.fmean(bursts), _BURST_MS / 2)
        rest = min(_REST * burst, _LONGEST_REST_MS, max(budget.rep / _FEWEST_ROUNDS - burst, burst))
        warm, kept = int(budget.warmup / (burst + rest)), max(int(budget.rep / (burst + rest)), _FEWEST_ROUNDS)
        for _ in range(warm + kept):
            for position in random.sample(range(len(kernels)), len(kernels)):
                graph, launches = graphs[position]
                time.sleep(rest / 1e3)
                times[position].append(self._elapsed(graph.replay, arguments) / launches)
        return [each[warm:] for each in times]

    def _capture(self, kernel: JITKernel, sets: Sequence[Sequence[Any]], arguments: Arguments) -> tuple[Any, int]:
        torch = self._torch
        arguments.restore()
        self.run(kernel, sets[0])
        once = self._elapsed(lambda: kernel(*sets[0]), arguments)
        launches = min(math.ceil(_BURST_MS / max(once, 1e-3)), len(sets) if arguments.are_updated else _MOST_LAUNCHES)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin()
            for launch in range(launches):
                kernel(*sets[launch % len(sets)])
            graph.capture_end()
        return graph, launches

    def _elapsed(self, work: Callable[[], object], arguments: Arguments) -> float:
        """The work is queued behind a pause, so that the host's latency is not timed. A late host tries again."""
        cuda = self._torch.cuda
        start, end = (cuda.Event(enable_timing=True) for _ in range(2))
        for cycles in _PAUSES:
            arguments.restore()
            self._scrub.sum()  # evicts what the last contender left in L2
            cuda._sleep(cycles)
            start.record()
            work()
            end.record()
            was_late = start.query()
            end.synchronize()
            if not was_late:
                break
        return float(start.elapsed_time(end))

    def _by_do_bench(self, kernel: JITKernel, arguments: Arguments, budget: Budget, backend: str) -> float:
        args = arguments.sets(1)[0]
        arguments.restore()
        return float(timing.do_bench(lambda: kernel(*args), budget.warmup, budget.rep, backend=backend))
