"""`tilec doctor`. It exits with 1 if something that tilec needs is broken; having no GPU is not that."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import shutil
import tempfile
from collections.abc import Iterator
from typing import Literal

import tilec
from tilec.cli import cache as cache_command
from tilec.errors import DeviceError, TilecError, ToolchainError
from tilec.explain.tables import Table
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
        _nvcc(),
        _disassembler(),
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
    try:
        driver.bindings()
    except DeviceError as error:
        is_absent = "not found" in error.message or "NO_DEVICE" in error.message
        yield "absent" if is_absent else "PROBLEM", "driver", _told(error)
        return
    major, minor = divmod(driver.call("cuDriverGetVersion") // 10, 100)
    try:
        needed = int(tools.version(tools.find("nvcc")).partition(".")[0])
    except ToolchainError:
        needed = 0
    if major < needed:
        yield "PROBLEM", "driver", f"runs CUDA {major}.{minor}, and nvcc builds for CUDA {needed}. Update the driver."
    else:
        yield "ok", "driver", f"runs CUDA {major}.{minor}"
    for index in range(driver.call("cuDeviceGetCount")):
        try:
            card = driver.device(index)
            sizes = f"{card.multiprocessors} SMs, {card.shared_bytes // 1024} KiB of shared memory a block"
            yield "ok", f"card {index}", f"{card.name}, {card.arch}, {sizes}; the target is {target_of(card)}"
        except DeviceError as error:
            yield "PROBLEM", f"card {index}", _told(error)


def _nvcc() -> Finding:
    try:
        path = tools.find("nvcc")
        nvcc.build(_PROBE, "sm_90a")
        return "ok", "nvcc", f"{tools.version(path)} builds a test kernel: {path}"
    except ToolchainError as error:
        return "PROBLEM", "nvcc", _told(error)


def _disassembler() -> Finding:
    try:
        tools.find("nvdisasm")
        return "ok", "disassembler", str(tools.find("cuobjdump"))
    except ToolchainError as error:
        return "absent", "disassembler", f"{_told(error)} (only --stage sass needs it)"


def _torch() -> Finding:
    try:
        return "ok", "torch", importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "absent", "torch", "Timing needs it. Install it with: pip install 'tilec[torch]'"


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
