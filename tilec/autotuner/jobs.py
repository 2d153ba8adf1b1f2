"""Sends a search's work through an executor.

An executor cannot kill a task. So a task only hands its job to a worker process on the executor's machine, and waits.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tilec.autotuner import workers
from tilec.autotuner.machine import gpus_named
from tilec.autotuner.workers import Failure
from tilec.errors import DeviceError
from tilec.measuring.timers import Timer
from tilec.runtime import shipping

Tag = TypeVar("Tag")
_SMALL_PARCEL = 1 << 20  # bytes, which travel with every task
_shelf: dict[str, bytes] = {}  # the parcel that this process was sent last
_dismissed: set[str] = set()


@dataclass(frozen=True)
class Job:
    """`function(*args)`; or with a parcel, `function(parcel, *args)`, where a worker keeps the parcel between jobs."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    timeout: float


@dataclass(frozen=True)
class Lane:
    """The workers that build, one for each core; or with a timer those that run trials, one for each GPU."""

    timer: type[Timer] | None = None
    card: str | None = None
    gpus: tuple[int, ...] | None = None  # by default, all with the card's name where the task lands


BUILDERS = Lane()


@dataclass(frozen=True)
class Parcel:
    token: str
    content: bytes


@dataclass(frozen=True)
class _Task:
    owner: str
    number: int  # keeps an executor from answering with an earlier result
    lane: Lane
    job: bytes
    timeout: float
    token: str | None
    parcel: bytes | None


class _NeedsParcel:
    pass


def run_task(task: _Task) -> Any:
    parcel = b""
    if task.token is not None:
        if (found := task.parcel or _shelf.get(task.token)) is None:
            return _NeedsParcel()
        _shelf.clear()
        _shelf[task.token] = parcel = found
    with _pool(task.lane).borrow(task.owner) as worker:
        if task.owner in _dismissed:
            return Failure("the search was stopped")
        if failure := worker.start(shipping.dumps(task.lane.timer.prepare) if task.lane.timer else None):
            raise DeviceError(f"a process for the trials could not be started: {failure.reason}")
        with workers.gpu_to_oneself(worker.gpu):
            return worker.run(task.job, task.timeout, task.token, parcel)


def _pool(lane: Lane) -> workers.Pool:
    if lane.timer is None:
        return workers.pool("build", (None,) * workers.cores())
    if not lane.timer.is_gpu:
        return workers.pool("trials", (None,))
    if not (gpus := lane.gpus or gpus_named(lane.card)):
        raise DeviceError(f"a trial was sent to a machine without {lane.card}", None, "Use workers of one kind.")
    return workers.pool("trials", gpus)


class Jobs:
    """One search's use of an executor. Leaving it cancels what is left."""

    def __init__(self, executor: Executor | None) -> None:
        self.is_local = executor is None
        self._executor = executor or ThreadPoolExecutor(workers.cores() + 8, "tilec-tune")
        self._owner, self._numbers = os.urandom(8).hex(), itertools.count()
        self._open: set[Future[Any]] = set()

    def __enter__(self) -> Jobs:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for future in list(self._open):
            future.cancel()
        if self._open:
            _dismissed.add(self._owner)
        workers.dismiss(self._owner)
        _shelf.clear()
        if self.is_local:
            self._executor.shutdown(wait=False, cancel_futures=True)

    def parcel(self, content: object) -> Parcel:
        return Parcel(f"{self._owner}-{next(self._numbers)}", shipping.dumps(content))

    def warm_up(self, lane: Lane) -> None:
        """Starts the workers, which takes seconds with torch, while others build."""
        for _ in lane.gpus or (None,):
            self._submit(self._task(lane, Job(int, (), 60), None))

    def _task(self, lane: Lane, job: Job, parcel: Parcel | None) -> _Task:
        content = parcel.content if parcel and (self.is_local or len(parcel.content) < _SMALL_PARCEL) else None
        payload = shipping.dumps((job.function, job.args))
        return _Task(
            self._owner, next(self._numbers), lane, payload, job.timeout, parcel.token if parcel else None, content
        )

    def _submit(self, task: _Task) -> Future[Any]:
        self._open.add(future := self._executor.submit(run_task, task))
        future.add_done_callback(self._open.discard)
        return future

    def run(
        self, lane: Lane, jobs: Iterable[tuple[Tag, Job]], parcel: Parcel | None = None
    ) -> Iterator[tuple[Tag, Any]]:
        """Each job's result or `Failure`, as they end. A large parcel is sent only where it is missing."""
        running: dict[Future[Any], tuple[Tag, _Task]] = {}
        for tag, job in jobs:
            task = self._task(lane, job, parcel)
            running[self._submit(task)] = tag, task
        bounced: list[tuple[Tag, _Task]] = []
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                tag, task = running.pop(future)
                if isinstance(outcome := future.result(), _NeedsParcel):
                    bounced.append((tag, task))
                else:
                    yield tag, outcome
            if bounced and parcel and not any(task.parcel for _, task in running.values()):
                for position, (tag, task) in enumerate(bounced):
                    again = replace(task, number=next(self._numbers), parcel=None if position else parcel.content)
                    running[self._submit(again)] = tag, again
                bounced.clear()

    def one(self, lane: Lane, job: Job, parcel: Parcel | None = None) -> Any:
        return next(self.run(lane, [(None, job)], parcel))[1]
