"""`tilec doctor`. It exits with 1 if something that tilec needs is broken; having no GPU is not that."""

from __future__ import annotations

import argparse
import importlib
import platform
import shutil
import tempfile
from collections.abc import Iterator
from typing import Literal

import tilec
from tilec.cli import cache as cache_command
from tilec.errors import DeviceError, TilecError, ToolchainError
from tilec.explain.tables import Table
from tilec.hardware.targets import DEFAULT_TARGET
from tilec.runtime import driver
from tilec.runtime.targets import target_of
from tilec.toolchain import cache, nvcc, tools

Finding = tuple[Literal["ok", "absent", "PROBLEM"], str, str]
_PROBE = '#include <stddef.h>\nextern "C" __global__ void probe() {}'  # a source that includes is never cached


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    python = f"{tilec.__version__}, on Python {platform.python_version()}"
    findings: list[Finding] = [
        ("ok", "tilec", python),
        *_driver(),
        _bindings(),
        _nvcc(),
        _disassembler("nvdisasm", "explain's count of machine code"),
        _disassembler("cuobjdump", "--stage sass"),
        _torch(),
        _ncu(),
        _cache(),
    ]
    print(Table("", (), findings).text())
    return 1 if any(status == "PROBLEM" for status, _, _ in findings) else 0


def _told(error: TilecError) -> str:
    return " ".join(
        [f"{error.message.rstrip('.')}.", *(note for note in error.notes if not note.startswith("Searched"))]
    )


def _driver() -> Iterator[Finding]:
    if known := tools.driver_release():
        yield "ok", "driver", f"runs CUDA {known[0]}.{known[1]}"
    try:
        driver.bindings()
    except DeviceError as error:
        is_absent = "not found" in error.message or "NO_DEVICE" in error.message
        yield "absent" if is_absent else "PROBLEM", "cards" if known else "driver", _told(error)
        return
    for index in range(driver.call("cuDeviceGetCount")):
        try:
            card = driver.device(index)
            sizes = f"{card.multiprocessors} SMs, {card.shared_bytes // 1024} KiB of shared memory a block"
            yield "ok", f"card {index}", f"{card.name}, {card.arch}, {sizes}; the target is {target_of(card)}"
        except DeviceError as error:
            yield "PROBLEM", f"card {index}", _told(error)


def _beside_driver(name: str, what: str, cuda: str, cure: str) -> Finding:
    """`what` was made for the release `cuda`, and `cure` says how to get one for CUDA 12."""
    major = int(cuda.partition(".")[0])
    if tools.driver_runs(major):
        return "ok", name, what
    mismatch = f"{what}. It is for CUDA {major}, which the driver is too old to run."
    return "PROBLEM", name, f"{mismatch} Update the driver to 580 or later, or keep to CUDA 12. {cure}"


def _bindings() -> Finding:
    if (version := tools.wheel_version("cuda-bindings")) is None:
        return "PROBLEM", "cuda-bindings", "Launching needs it. Install it with: pip install cuda-bindings"
    return _beside_driver("cuda-bindings", version, version, "Run: pip install 'cuda-bindings<13'")


def _nvcc() -> Finding:
    try:
        path = tools.find("nvcc")
        version = tools.version(path)
        if tools.release(path) < tools.OLDEST_NVCC:
            return "PROBLEM", "nvcc", f"{version} is older than 12.8: {path}. {tools.INSTALL_NVCC_12}"
        count = driver.call("cuDeviceGetCount") if driver.is_available() else 0
        cards = (driver.device(index) for index in range(count))
        for arch in {card.arch for card in cards if card.capability >= (8, 0)} or {DEFAULT_TARGET.name}:
            nvcc.build(_PROBE, arch)
    except TilecError as error:
        return "PROBLEM", "nvcc", _told(error)
    return _beside_driver("nvcc", f"{version} builds a test kernel: {path}", version, tools.INSTALL_NVCC_12)


def _disassembler(name: str, user: str) -> Finding:
    try:
        return "ok", name, str(tools.find(name))
    except ToolchainError as error:
        return "absent", name, f"{_told(error)} (only {user} needs it)"


def _torch() -> Finding:
    if (version := tools.wheel_version("torch")) is None:
        return "absent", "torch", "Timing and tilec.ops need it. Install it with: pip install 'tilec[torch]'"
    if not tools.driver_release():
        return "ok", "torch", version
    try:
        cuda = importlib.import_module("torch").version.cuda
    except (ImportError, OSError) as error:
        return "PROBLEM", "torch", f"{version} cannot be imported: {error}. Install it again."
    if cuda is None:
        return "absent", "torch", f"{version} has no CUDA. For tensors on the GPU, install a CUDA build."
    return _beside_driver("torch", version, cuda, "pytorch.org lists its builds for CUDA 12.")


def _ncu() -> Finding:
    found = shutil.which("ncu")
    return ("ok", "ncu", found) if found else ("absent", "ncu", "Nsight Compute is not on PATH; tilec does not need it")


def _cache() -> Finding:
    folder = cache.directory()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        advice = "Every kernel is built anew; set TILEC_CACHE_DIR to a folder of your own."
        return "PROBLEM", "cache", f"{folder} cannot be written: {error.strerror}. {advice}"
    return "ok", "cache", f"{cache_command.summary()} in {folder}"
