"""Timing a function on the GPU."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilec.errors import ArgumentError, DeviceError
from tilec.runtime.supply import require_torch

Work = Callable[[], object]
_SUMMARIES: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": statistics.fmean, "median": statistics.median, "min": min, "max": max,
}  # fmt: skip
_ESTIMATE_RUNS = 5
_GRAPH_REPLAYS = 10
_FLUSH_KERNEL = "FillFunctor<short>"  # the flush fills int16, which little else does, so a trace can tell it apart


def do_bench(
    fn: Work,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    device: Any = None,
    cache_size: int = 256,
) -> Any:
    """The milliseconds that `fn()` takes on the GPU, with L2 flushed before each run.

    Args:
        warmup: Milliseconds to spend warming up, unless `_n_warmup` gives a count.
        rep: Milliseconds to spend measuring, unless `_n_repeat` gives a count.
        quantiles: Returns these (as a list, if several) in place of `return_mode`'s summary.
        fast_flush: Has no effect: the flush is always a vectorised fill.
        backend: "event" brackets each run with CUDA events; "cupti" adds up the kernels' own durations;
            "cudagraph" replays a graph of the runs, and subtracts a graph of the flushes alone.
        return_mode: "mean", "median", "min" or "max".
        cache_size: The megabytes that a flush writes.
    """
    for name, value, choices in (("backend", backend, _BACKENDS), ("return_mode", return_mode, _SUMMARIES)):
        if value not in choices:
            raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    torch = require_torch()
    if not torch.cuda.is_available():
        advice = "The simulator counts instructions and memory traffic instead: see kernel.last_report."
        raise DeviceError("timing needs a GPU, and torch sees none", None, advice)
    with torch.cuda.device(-1 if device is None else device):
        scrub = torch.empty(int(cache_size * 2**19), dtype=torch.int16, device="cuda")

        def flush() -> None:
            scrub.fill_(1)

        fn()
        estimate = _elapsed(torch, lambda: [work() for work in (flush, fn) * _ESTIMATE_RUNS]) / _ESTIMATE_RUNS
        estimate = max(estimate, 1e-3)
        for _ in range(_n_warmup or max(1, int(warmup / estimate))):
            fn()
        times = _BACKENDS[backend](torch, fn, flush, _n_repeat or max(1, int(rep / estimate)))
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values


def _elapsed(torch: Any, work: Work) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _by_events(torch: Any, fn: Work, flush: Work, count: int) -> list[float]:
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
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
