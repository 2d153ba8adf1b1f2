"""Child processes that run one job at a time, and are killed if it hangs or fails.

They are plain subprocesses: `multiprocessing` would run the user's script again, and Dask's workers may not use it.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tilec.errors import TilecError

_LINGER = 20  # seconds for which an idle worker waits for the next search
_START_TIMEOUT = 300
_INHERITED = ("TILEC_", "NVCC_", "CUDA_", "XDG_CACHE_HOME", "PATH", "TMPDIR")
_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from tilec.autotuner.workers import serve; serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class Failure:
    reason: str
    is_fatal: bool = False  # it cost its worker's life


def reason_of(error: BaseException) -> str:
    if isinstance(error, TilecError):
        causes = [note for note in error.notes if "error" in note][:1]  # what nvcc said
        return ": ".join([type(error).__name__, error.message, *causes]) + (f" ({error.loc})" if error.loc else "")
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def serve(descriptor: int) -> None:
    """A worker's main loop. A job gets the parcel that came last, if it asks for it."""
    threading.Thread(target=_follow_parent, daemon=True).start()
    warnings.simplefilter("ignore")  # the winner's are issued when the user's process compiles it
    connection, parcel = Connection(descriptor), None
    while True:
        takes_parcel, is_new, job = connection.recv()
        try:
            if is_new:
                parcel = None  # frees its memory before the next one takes any
                parcel = pickle.loads(connection.recv_bytes())
            function, args = pickle.loads(job)
            connection.send(function(parcel, *args) if takes_parcel else function(*args))
        except Exception as error:  # after a fault on the GPU, nothing works in this process again
            connection.send(Failure(reason_of(error), is_fatal=True))


def _follow_parent() -> None:
    """The pipe closes however the parent ends, so a kernel that hangs cannot outlive it."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _surroundings() -> object:
    return os.getcwd(), {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}


class Worker:
    def __init__(self, gpu: int | None) -> None:
        self.gpu = gpu
        self.owner: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._parcel: str | None = None
        self.linger: threading.Timer | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, setup: bytes | None) -> Failure | None:
        if self.is_running and self._state == (_surroundings(), setup):
            return None
        self.stop()
        self._state: object = _surroundings(), setup
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)], pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE, stdout=self._output, stderr=self._output, start_new_session=True,
            )  # fmt: skip
        outcome = setup and self.run(pickle.dumps((pickle.loads(setup), (self.gpu,))), _START_TIMEOUT)
        return outcome if isinstance(outcome, Failure) else None

    def run(self, job: bytes, timeout: float, token: str | None = None, parcel: bytes = b"") -> Any:
        is_new = token is not None and token != self._parcel
        try:
            self._connection.send((token is not None, is_new, job))
            if is_new:
                self._connection.send_bytes(parcel)
                self._parcel = token
            if self._connection.poll(min(timeout, 1e6)):
                outcome = self._connection.recv()
            else:
                outcome = Failure(f"it did not end within {timeout:.3g} s, and was killed", is_fatal=True)
        except (EOFError, OSError):
            outcome = Failure(self._last_words(), is_fatal=True)
        if isinstance(outcome, Failure) and outcome.is_fatal:
            self.stop()
        return outcome

    def _last_words(self) -> str:
        assert self._process is not None
        self.kill()
        status = self._process.wait()
        self._output.seek(0)
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return ": ".join([f"its process died ({how})", *self._output.read().decode(errors="replace").splitlines()[-1:]])

    def kill(self) -> None:
        """With any nvcc that it started. This alone may be called while another thread runs a job."""
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def stop(self) -> None:
        if process := self._process:
            self.kill()
            process.communicate()
            self._connection.close()
            self._output.close()
        self._process = self._parcel = None

    def drop_parcel(self, owner: str) -> None:
        if self._parcel and self._parcel.startswith(owner) and self.is_running:
            self.run(pickle.dumps((_release, ())), _START_TIMEOUT, "none", pickle.dumps(None))


def _release(_: None) -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


class Pool:
    def __init__(self, gpus: Sequence[int | None]) -> None:
        self._workers = [Worker(gpu) for gpu in gpus]
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def borrow(self, owner: str) -> Iterator[Worker]:
        with self._changed:
            idle = self._changed.wait_for(lambda: [each for each in self._workers if each.owner is None])
            worker = max(idle, key=lambda each: each.is_running)
            worker.owner = owner
            if worker.linger:
                worker.linger.cancel()
        try:
            yield worker
        finally:
            with self._changed:
                worker.owner = None
                worker.linger = threading.Timer(_LINGER, self._retire, [worker])
                worker.linger.daemon = True
                worker.linger.start()
                self._changed.notify()

    def _retire(self, worker: Worker) -> None:
        with self._changed:
            if worker.owner is None:
                worker.stop()

    def dismiss(self, owner: str) -> None:
        """Ends a search's jobs, and frees its tensors."""
        with self._changed:
            for worker in self._workers:
                if worker.owner == owner:
                    worker.kill()
                elif worker.owner is None:
                    worker.drop_parcel(owner)


@contextlib.contextmanager
def gpu_to_oneself(index: int | None) -> Iterator[None]:
    """Other processes of this user that tune on the same GPU wait. The lock ends with its holder."""
    if index is None:
        yield
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = "".join(filter(str.isalnum, visible.split(",")[index] if visible else str(index)))
    path = os.path.join(tempfile.gettempdir(), f"tilec-{os.getuid()}-gpu-{name}.lock")
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


_pools: dict[tuple[str, tuple[int | None, ...]], Pool] = {}
os.register_at_fork(after_in_child=_pools.clear)


def pool(lane: str, gpus: tuple[int | None, ...]) -> Pool:
    return _pools.setdefault((lane, gpus), Pool(gpus))


def dismiss(owner: str) -> None:
    for each in list(_pools.values()):
        each.dismiss(owner)


@functools.cache
def cores() -> int:
    return len(os.sched_getaffinity(0))
