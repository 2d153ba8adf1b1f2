"""CUDA source to PTX, machine code and disassembly."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import logging
import os
import re
import shlex
import signal
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilec.errors import ToolchainError
from tilec.toolchain import cache, file_names, headers, tools
from tilec.toolchain.report import Usage, parse_report

_log = logging.getLogger("tilec")
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
_SHOWN_LINES = 20
# nvcc starts its stages through a shell, and exits as that does.
_CRASHES = {128 + number for number in (signal.SIGILL, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV)}


class CrashError(ToolchainError):
    """One of nvcc's stages died, which says nothing against the source."""


@dataclass(frozen=True)
class Binary:
    """One build. `cubin` was assembled from exactly this `ptx`. Both know files by short names, which `paths` has."""

    ptx: str
    cubin: bytes
    log: str
    paths: file_names.Paths = field(default_factory=dict, compare=False)

    @functools.cached_property
    def ptx_with_paths(self) -> str:
        return file_names.ptx_with_paths(self.ptx, self.paths)

    @functools.cached_property
    def usage(self) -> dict[str, Usage]:
        return parse_report(self.log)


def build(source: str, arch: str, flags: Sequence[str] = ()) -> Binary:
    """Builds `source` for an architecture such as "sm_90a", or takes the result from the cache."""
    source, paths = file_names.without_paths(source)
    return replace(_cached_build(source, arch, flags), paths=paths)


def _cached_build(source: str, arch: str, flags: Sequence[str]) -> Binary:
    nvcc = tools.find("nvcc")
    options = [*_options(arch), *flags]
    if _reads_other_files(source, flags):
        return _run_nvcc(nvcc, source, options)
    environment = [os.environ.get(name) for name in _NVCC_VARIABLES]
    key = cache.key_of(source, headers.few(), options, tools.fingerprint(nvcc), environment)
    if payload := cache.load(key):
        ptx, cubin, log = json.loads(payload)
        return Binary(ptx, base64.b64decode(cubin), log)
    binary = _run_nvcc(nvcc, source, options)
    cache.store(key, json.dumps([binary.ptx, base64.b64encode(binary.cubin).decode(), binary.log]).encode())
    return binary


def assemble(ptx: str, arch: str) -> Binary:
    """Builds PTX from any compiler. The result is not cached."""
    return Binary(ptx, *_run_stage(tools.find("nvcc"), ptx, ["-cubin", *_options(arch)], ".ptx", ptx))


def _options(arch: str) -> list[str]:
    return ["-lineinfo", "-Xptxas=-v", f"-gencode=arch=compute_{arch[3:]},code={arch}"]


def _reads_other_files(source: str, flags: Sequence[str]) -> bool:
    """The key does not cover a header's contents, so such a build is never cached. nvcc's own go with its release."""
    by_flag = any(flag.startswith(("-include", "--pre-include", "-optf", "--options-file")) for flag in flags)
    return by_flag or re.search(r"^\s*#\s*include\b(?! <cuda_(fp16|bf16|fp8)\.h>)", source, re.MULTILINE) is not None


def _run_nvcc(nvcc: Path, source: str, options: Sequence[str]) -> Binary:
    """In two stages, between which the PTX loses the folders that nvcc wrote into it."""
    made, log = _compile(nvcc, source, options)
    ptx = file_names.ptx_without_folders(made.decode(errors="replace"))
    cubin, report = _run_stage(nvcc, file_names.padded(ptx), ["-cubin", *options], ".ptx", ptx)
    return Binary(ptx, cubin, log + report)


def _compile(nvcc: Path, source: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The PTX, and what nvcc prints. Whatever goes wrong with few headers is tried again with all of them."""
    named = f'#line 1 "{file_names.OWN_NAME}"\n{source}'
    if headers.few_may_do(source) and not _reads_other_files(source, options):
        made, _, log = _try_stage(nvcc, headers.few() + named, ["-ptx", *options, headers.NO_OTHERS], ".cu")
        if made is not None:
            return made, log
    return _run_stage(nvcc, named, ["-ptx", *options], ".cu", source)


def _run_stage(nvcc: Path, text: str, options: Sequence[str], suffix: str, kept: str) -> tuple[bytes, str]:
    """What nvcc makes of `text`, and what it prints. After a failure, `kept` is left in a file for the user."""
    made, status, log = _try_stage(nvcc, text, options, suffix)
    if status:
        with _working_files():
            raise _failure(nvcc, kept, options, status, log, suffix)
    if made is None:
        raise ToolchainError(f"nvcc made nothing with the flags {shlex.join(options)}", None, *log.splitlines())
    return made, log


def _try_stage(nvcc: Path, text: str, options: Sequence[str], suffix: str) -> tuple[bytes | None, int, str]:
    """What nvcc makes of `text` if it succeeds, its exit status, and what it prints."""
    with _working_files(), tempfile.TemporaryDirectory(prefix="tilec-") as name:
        folder = Path(name).resolve()
        given, made = folder / f"kernel{suffix}", folder / "kernel.out"
        given.write_text(text, encoding="utf-8")
        command = [str(nvcc), *options, "-o", str(made), str(given)]
        _log.debug("%s", shlex.join(command))
        status, log = tools.run(command)
        return made.read_bytes() if made.exists() and not status else None, status, log.replace(f"{folder}/", "")


@contextlib.contextmanager
def _working_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Set TMPDIR to a writable folder with some free space."
        raise ToolchainError(f"nvcc's working files could not be handled: {error}", None, advice) from None


def _failure(nvcc: Path, source: str, options: Sequence[str], status: int, log: str, suffix: str) -> ToolchainError:
    lines = [line for line in log.splitlines() if line.strip()]
    if "host compiler properties" in log:
        return tools.MissingToolError(
            "nvcc needs gcc and g++ to preprocess, and could not run them", None, *lines,
            f"Searched PATH ({os.environ.get('PATH', 'unset')}).",
            "Install them (on Debian and Ubuntu: apt install g++), or set NVCC_CCBIN to the path of a g++.",
        )  # fmt: skip
    if "unsupported GNU version" in log:
        advice = "Set NVCC_CCBIN to the path of an older g++, or install a later nvcc."
        return ToolchainError(f"g++ is too new for nvcc {tools.version(nvcc)}", None, *lines, advice)
    if "Unsupported gpu architecture" in log:
        advice = "Install a later nvcc: sm_100a and sm_120a need 12.8, and sm_103a needs 12.9."
        return ToolchainError(f"nvcc {tools.version(nvcc)} cannot build for this target", None, *lines, advice)
    if "Unsupported .version" in log:
        advice = f"Bring them to one release with: {tools.INSTALL_NVCC}"
        return ToolchainError("nvcc's parts do not match: its NVVM is newer than its ptxas", None, *lines, advice)
    if "nv/target: No such file" in log:
        advice = "Install them with: pip install 'cuda-toolkit[cccl]>=13.0.1,<14'"
        return ToolchainError("CUDA's headers for half and bfloat16 need those of CCCL", None, *lines, advice)
    descriptor, kept = tempfile.mkstemp(prefix="tilec-failed-", suffix=suffix)
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(source)
    again = f"To see all of it, run: {shlex.join([str(nvcc), *options, kept])}"
    if status in _CRASHES:
        advice = "This is a fault of nvcc's. Another release of it, or other block sizes, may get around it."
        return CrashError(f"nvcc {tools.version(nvcc)} crashed", None, *lines[-_SHOWN_LINES:], advice, again)
    refusal = f"nvcc {tools.version(nvcc)} refused the kernel"
    age = f"tilec needs nvcc 12.8 or later. {tools.INSTALL_NVCC_12}" if tools.release(nvcc) < tools.OLDEST_NVCC else ""
    return ToolchainError(refusal, None, *lines[:_SHOWN_LINES], age, again)


def disassemble(cubin: bytes) -> str:
    return _read(cubin, "cuobjdump", "-sass")


def listing(cubin: bytes, flag: str) -> str:
    """The code with labels, and with what nvdisasm's `flag` adds to it."""
    return _read(cubin, "nvdisasm", "--print-code", flag)


def _read(cubin: bytes, tool: str, *flags: str) -> str:
    program, nvdisasm = tools.find(tool), tools.find("nvdisasm")
    with _working_files(), tempfile.NamedTemporaryFile(prefix="tilec-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        status, output = tools.run([program, *flags, file.name], {"NVDISASM_PATH": str(nvdisasm.parent)})
    if status:
        raise ToolchainError(f"{tool} could not read the kernel", None, *output.splitlines()[:_SHOWN_LINES])
    return output
