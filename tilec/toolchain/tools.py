"""Where NVIDIA's programs are, and which release they belong to."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from tilec.errors import ToolchainError

INSTALL_NVCC = "pip install 'cuda-toolkit[nvcc,nvvm,crt,cudart]>=13.0.1,<14'"
_DISASSEMBLER_ADVICE = "Install it with: pip install 'tilec[sass]'"
_ADVICE = {
    "nvcc": f"Install it with: {INSTALL_NVCC}, or set TILEC_NVCC to the path of an nvcc.",
    "cuobjdump": _DISASSEMBLER_ADVICE,
    "nvdisasm": _DISASSEMBLER_ADVICE,
}


class MissingToolError(ToolchainError):
    """A program that a build needs is not installed."""


def find(name: str) -> Path:
    if name == "nvcc" and (chosen := os.environ.get("TILEC_NVCC")):
        if not (found := shutil.which(chosen)):
            raise MissingToolError(f"nvcc was not found: TILEC_NVCC is {chosen!r}", None, _ADVICE[name])
        return Path(found)
    return _search(name)


@functools.cache
def _search(name: str) -> Path:
    from cuda.pathfinder import find_nvidia_binary_utility

    if found := find_nvidia_binary_utility(name) or shutil.which(name):
        return Path(found)
    roots = ", ".join(f"{key} ({os.environ.get(key, 'unset')})" for key in ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME"))
    searched = f"Searched NVIDIA's wheels in site-packages, {roots} and PATH ({os.environ.get('PATH', 'unset')})."
    raise MissingToolError(f"{name} was not found", None, searched, _ADVICE[name])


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
