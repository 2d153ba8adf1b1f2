"""All timing on the GPU, by two methods.

`GpuTimer` races kernels against each other, for the tuner and `tilec.bench`. `time_with_flushes` is TileLang's method:
it times any function, and needs no copies of its arguments.
"""

from __future__ import annotations

import abc
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilec.errors import ArgumentError, DeviceError
from tilec.measuring.tensors import require_torch
from tilec.runtime import driver
from tilec.runtime.kernel import JITKernel

Work = Callable[[], object]

_BURST_MS = 2.0
_MOST_LAUNCHES = 256
_REST = 5.0  # times the burst before it, so that each contender meets the card as cool as the others do
_LONGEST_REST_MS = 15.0
_FEWEST_ROUNDS = 3
_ROTATION_BYTES = 1 << 30
_MOST_SETS = 64
_SCRUB_BYTES = 192 << 20
_PAUSES = (500_000, 2_000_000, 8_000_000)  # cycles
_ESTIMATE_RUNS = 5
_GRAPH_REPLAYS = 10
_FLUSH_MB = 256
_FLUSH_KERNEL = "FillFunctor<short>"  # the flush fills int16, which little else does, so a trace can tell it apart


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
    """Where a kernel runs, and how it is timed."""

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
            return [self._with_flushes(kernel, arguments, budget, budget.backend) for kernel in kernels]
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

    def _elapsed(self, work: Work, arguments: Arguments) -> float:
        """The work is queued behind a pause, so that the host's latency is not timed. A late host tries again."""
        cuda = self._torch.cuda
        start, end = _event_pair(self._torch)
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

    def _with_flushes(self, kernel: JITKernel, arguments: Arguments, budget: Budget, backend: str) -> float:
        args = arguments.sets(1)[0]
        arguments.restore()
        return statistics.fmean(time_with_flushes(lambda: kernel(*args), budget.warmup, budget.rep, backend))


def require_gpu() -> Any:
    """Returns torch."""
    advice = "Without one, `tilec explain` and `tilec check` say what can be known."
    if not driver.is_available():
        raise DeviceError("timing needs a GPU, and there is none", None, advice, "`tilec doctor` says why.")
    if not (torch := require_torch()).cuda.is_available():
        raise DeviceError(f"timing needs a torch that sees the GPU, and {torch.__version__} does not")
    return torch


def time_with_flushes(
    fn: Work,
    warmup: float,
    rep: float,
    backend: str,
    *,
    warmup_runs: int = 0,
    runs: int = 0,
    device: Any = None,
    flush_mb: int = _FLUSH_MB,
) -> list[float]:
    """The milliseconds of each run of `fn`, with L2 flushed before it. See `tilec.profiler.do_bench`."""
    if backend not in _BACKENDS:
        raise ArgumentError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    torch = require_gpu()
    with torch.cuda.device(-1 if device is None else device):
        scrub = torch.empty(int(flush_mb * 2**19), dtype=torch.int16, device="cuda")

        def flush() -> None:
            scrub.fill_(1)

        fn()
        estimate = _elapsed(torch, lambda: [work() for work in (flush, fn) * _ESTIMATE_RUNS]) / _ESTIMATE_RUNS
        estimate = max(estimate, 1e-3)
        for _ in range(warmup_runs or max(1, int(warmup / estimate))):
            fn()
        return _BACKENDS[backend](torch, fn, flush, runs or max(1, int(rep / estimate)))


def _event_pair(torch: Any) -> tuple[Any, Any]:
    return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)


def _elapsed(torch: Any, work: Work) -> float:
    start, end = _event_pair(torch)
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _by_events(torch: Any, fn: Work, flush: Work, count: int) -> list[float]:
    pairs = [_event_pair(torch) for _ in range(count)]
    for start, end in pairs:
        flush()
        start.record()
        fn()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairs]


def _by_cupti(torch: Any, fn: Work, flush: Work, count: int) -> list[float]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(count):
            flush()
            fn()
        torch.cuda.synchronize()
    on_gpu = (event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    times: list[float] = []
    for event in sorted(on_gpu, key=lambda event: event.time_range.start):
        if _FLUSH_KERNEL in event.name:
            times.append(0.0)
        elif times:
            times[-1] += event.time_range.elapsed_us() / 1e3
    if not times:
        raise DeviceError("CUPTI recorded no kernels", None, 'Use backend="event".')
    return times


def _by_graph(torch: Any, fn: Work, flush: Work, count: int) -> list[float]:
    def capture(*works: Work) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for work in works * max(1, count // _GRAPH_REPLAYS):
                work()
        graph.replay()
        return graph

    both, flushes = capture(flush, fn), capture(flush)
    extras = [_elapsed(torch, both.replay) - _elapsed(torch, flushes.replay) for _ in range(_GRAPH_REPLAYS)]
    return [max(extra, 0.0) / max(1, count // _GRAPH_REPLAYS) for extra in extras]


_BACKENDS = {"event": _by_events, "cupti": _by_cupti, "cudagraph": _by_graph}
