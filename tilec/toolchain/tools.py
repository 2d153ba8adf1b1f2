"""Where NVIDIA's programs are, and which release they belong to."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tilec.errors import ToolchainError

Release = tuple[int, int]
OLDEST_NVCC = (12, 8)
DRIVER_LIBRARY = "libcuda.so.1"
INSTALL_NVCC = "pip install 'cuda-toolkit[nvcc,nvvm,crt,cudart]>=13.0.1,<14'"
INSTALL_NVCC_12 = (
    "Install CUDA 12.9 and set CUDA_HOME to it, or run: conda install -c conda-forge cuda-nvcc=12.9. "
    "TILEC_NVCC names any other nvcc."
)
_ROOTS = ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME")


class MissingToolError(ToolchainError):
    """A program that a build needs is not installed."""


def find(name: str) -> Path:
    if name == "nvcc" and (chosen := os.environ.get("TILEC_NVCC")):
        if not (found := shutil.which(chosen)):
            raise MissingToolError(f"nvcc was not found: TILEC_NVCC is {chosen!r}", None, _how_to_install(name))
        return Path(found)
    return _search(name)


@functools.cache
def _search(name: str) -> Path:
    """The first that serves. If none does, the first: it may still do for the simulator, and errors can name it."""
    unfit = []
    for path in _installed(name):
        if name != "nvcc" or _serves(path):
            return path
        unfit.append(path)
    if unfit:
        return unfit[0]
    roots = ", ".join(f"{key} ({os.environ.get(key, 'unset')})" for key in _ROOTS)
    searched = f"Searched NVIDIA's wheels in site-packages, {roots} and PATH ({os.environ.get('PATH', 'unset')})."
    raise MissingToolError(f"{name} was not found", None, searched, _how_to_install(name))


def _installed(name: str) -> Iterator[Path]:
    """pathfinder looks at the wheels first, and tells only its first find."""
    from cuda.pathfinder import find_nvidia_binary_utility

    if first := find_nvidia_binary_utility(name):
        yield Path(first)
    folders = (os.path.join(root, "bin") for key in _ROOTS if (root := os.environ.get(key)))
    yield from (Path(found) for folder in (*folders, *os.get_exec_path()) if (found := shutil.which(name, path=folder)))


def _serves(nvcc: Path) -> bool:
    try:
        return release(nvcc) >= OLDEST_NVCC and driver_runs(release(nvcc)[0])
    except ToolchainError:
        return False


def _how_to_install(name: str) -> str:
    if name != "nvcc":
        return f"Install it with: pip install nvidia-cuda-{name}"
    if (wheel_version("cuda-toolkit") or "").startswith("12."):
        return (
            f"The wheels of CUDA 12, to which this environment is held, have no nvcc. {INSTALL_NVCC_12} "
            "With driver 580 or later this does too: pip install nvidia-cuda-nvcc nvidia-cuda-cccl"
        )
    return f"Install it with: {INSTALL_NVCC}, or set TILEC_NVCC to the path of an nvcc."


def wheel_version(name: str) -> str | None:
    import importlib.metadata

    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def driver_release() -> Release | None:
    """The newest CUDA that the driver knows, or None without one. Asking does not initialise it, so a fork is safe."""
    number = ctypes.c_int()
    try:
        status = ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return None if status else divmod(number.value // 10, 100)


def driver_runs(major: int) -> bool:
    """A driver loads the cubins of its own major release of CUDA, whatever the minor, and those of earlier ones."""
    known = driver_release()
    return known is None or major <= known[0]


def run(command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> tuple[int, str]:
    """The command's exit status, and what it printed."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            encoding="utf-8", errors="replace", env={**os.environ, **(environment or {})},
        )  # fmt: skip
    except OSError as error:
        raise ToolchainError(f"{command[0]} could not be started: {error.strerror}") from None
    return done.returncode, done.stdout


@functools.cache
def version(nvcc: Path) -> str:
    """The release, such as "13.0.88"."""
    _, output = run([nvcc, "--version"])
    if not (match := re.search(r"\bV(\d+\.\d+\.\d+)", output)):
        raise ToolchainError(f"{nvcc} does not tell its version", None, *output.splitlines())
    return match[1]


def release(nvcc: Path) -> Release:
    major, minor, _ = map(int, version(nvcc).split("."))
    return major, minor


@functools.cache
def fingerprint(nvcc: Path) -> str:
    """Differs between releases of each stage, which separate wheels supply, and is equal between installations."""
    folder = nvcc.resolve().parent
    digest = hashlib.sha256()
    try:
        for stage in (folder / "nvcc", folder / "ptxas", folder.parent / "nvvm/bin/cicc"):
            with stage.open("rb") as file:
                digest.update(b"%d:" % stage.stat().st_size + file.read(4096))  # the header holds the build id
    except OSError:  # a wrapper script, which has to be asked
        return version(nvcc)
    return digest.hexdigest()
