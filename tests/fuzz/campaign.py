"""Judges many seeds in worker processes, so that a crash or a hang costs one program."""

import multiprocessing
import time
from multiprocessing.connection import wait

from tests.fuzz.trial import Outcome

PATIENCE = 300  # seconds for one program


def _serve(connection, work):
    while True:
        connection.send(work(connection.recv()))


class _Worker:
    def __init__(self, work):
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, work), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, seed):
        self.seed, self.since = seed, time.monotonic()
        self.connection.send(seed)

    def outcome(self, patience):
        """None while it is still at work."""
        if not self.connection.poll():
            return Outcome("failed", kind="hang") if time.monotonic() - self.since > patience else None
        try:
            return self.connection.recv()
        except EOFError:
            return Outcome("failed", kind="crash")

    def end(self):
        self.process.kill()
        self.process.join()


def outcomes(work, seeds, jobs, seconds=float("inf"), patience=PATIENCE):
    """Yields (seed, `work(seed)`). A program that is under way when the time is up is "unfinished", and may hang."""
    end, seeds, busy = time.monotonic() + seconds, iter(seeds), []

    def employ(worker=None):
        if (seed := next(seeds, None)) is not None:
            busy.append(worker := worker or _Worker(work))
            worker.begin(seed)
        elif worker:
            worker.end()

    try:
        for _ in range(jobs):
            employ()
        while busy and time.monotonic() < end:
            wait([worker.connection for worker in busy], timeout=0.5)
            for worker, outcome in [(worker, found) for worker in busy if (found := worker.outcome(patience))]:
                yield worker.seed, outcome
                busy.remove(worker)
                if outcome.verdict == "failed":  # a fault on a GPU spoils the process
                    worker.end()
                employ(None if outcome.verdict == "failed" else worker)
        for worker in busy:
            yield worker.seed, Outcome("unfinished", detail=f"after {time.monotonic() - worker.since:.0f} s")
    finally:
        for worker in busy:
            worker.end()
