"""Builds a kernel's C launch function into a handler for XLA's foreign function interface."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import tempfile
from importlib import resources
from pathlib import Path

import jax

from tilec.errors import ToolchainError
from tilec.options import Facts
from tilec.runtime.driver import Device
from tilec.runtime.export.c_launcher import launch_source
from tilec.runtime.export.manifest import describe_kernel
from tilec.runtime.signature import Signature
from tilec.runtime.variants import Builds
from tilec.toolchain import cache, tools

_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC")


@functools.lru_cache(maxsize=256)
def target_name(signature: Signature, variants: Builds, facts: Facts, card: Device) -> str:
    """The name by which XLA knows the variant for these facts. It depends on the code alone."""
    variant = variants.get(facts)
    cubin = variants.cubin_for(variant, card)
    kernel = describe_kernel(signature, variants.arch_for(card), [(facts, variant)])
    source = launch_source(kernel, [cubin]) + resources.files(__package__).joinpath("handler.inc").read_text("utf-8")
    name = f"tilec_{cache.key_of(source)[:32]}"
    if name not in _libraries:
        _libraries[name] = library = shared_library(source)
        _register(name, library.tilec_handler)
    return name


_libraries: dict[str, ctypes.CDLL] = {}


def _register(name: str, handler: object) -> None:
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="CUDA")


def shared_library(source: str) -> ctypes.CDLL:
    """It is never unloaded, so its file may go."""
    include = Path(jax.ffi.include_dir())
    interface = (include / "xla/ffi/api/c_api.h").read_text("utf-8")
    key = cache.key_of(source, _FLAGS, interface, platform.machine(), platform.libc_ver())
    try:
        with tempfile.TemporaryDirectory(prefix="tilec-") as folder:
            library, file = Path(folder, "handler.so"), Path(folder, "handler.cc")
            if built := cache.load(key):
                library.write_bytes(built)
            else:
                file.write_text(source, "utf-8")
                compiler = os.environ.get("CXX") or "g++"
                status, log = tools.run([compiler, *_FLAGS, f"-I{include}", file, "-o", library, "-ldl"])
                if status:
                    raise ToolchainError(
                        f"{compiler} could not build the handler for XLA", None, *log.splitlines()[:20]
                    )
                cache.store(key, library.read_bytes())
            return ctypes.CDLL(str(library))
    except OSError as error:
        advice = "Set TMPDIR to a writable folder from which programs may run."
        raise ToolchainError(f"the handler for XLA could not be loaded: {error}", None, advice) from None
