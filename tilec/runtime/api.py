"""`compile` and `par_compile`."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from tilec.errors import ProgramError, TilecError
from tilec.frontend.untraced import untraced
from tilec.ir.program import Program
from tilec.runtime.configs import Flags, PassConfigKey, make_options
from tilec.runtime.kernel import JITKernel
from tilec.runtime.signature import Signature
from tilec.runtime.targets import parse_target
from tilec.runtime.variants import Variants

if TYPE_CHECKING:
    from tilec.frontend import PrimFunc

__all__ = ["JITKernel", "PassConfigKey", "compile", "par_compile"]

_EXECUTION_BACKENDS = ("auto", "tvm_ffi", "cython", "nvrtc", "ctypes", "dlpack")
_log = logging.getLogger("tilec")
Item = TypeVar("Item")


@untraced
def compile(
    func: PrimFunc,
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: object = None,
    target_host: object = None,
    verbose: bool | None = None,
    pass_configs: Mapping[str, object] | None = None,
    compile_flags: Flags = None,
    *,
    strict: bool = False,
    max_sms: int | None = None,
) -> JITKernel:
    """Compiles a `T.prim_func`.

    Args:
        out_idx: The parameters that a call leaves out; the kernel allocates them, uninitialised, and returns them.
            Negative positions count from the end, and several are returned as a list.
        execution_backend: Accepted for TileLang's sake, as is `target_host`. tilec has one launcher.
        target: "sm_80" to "sm_120a". By default the GPU at hand, or "sm_90a" without one.
        verbose: Prints the compiler's remarks.
        pass_configs: Maps a `PassConfigKey`, or "tilec." and a speed option, to its value.
        compile_flags: For nvcc: a string or a list of strings, split as a shell would.
        strict: Raises `PerformanceError` where a slow path would only warn.
        max_sms: The most SMs that a persistent kernel fills, which leaves the rest to other work.
    """
    program = getattr(func, "program", None)
    if not isinstance(program, Program):
        advice = ["If it makes a kernel from sizes, call it and compile what it returns."] if callable(func) else []
        raise ProgramError(f"compile takes a function decorated with @T.prim_func, not {func!r}", None, *advice)
    if execution_backend is not None and execution_backend not in _EXECUTION_BACKENDS:
        message = f"the execution backend {execution_backend!r} is not supported"
        raise ProgramError(message, program.loc, "Leave execution_backend out: tilec has one launcher.")
    signature = Signature(program, out_idx)
    options = make_options(program, pass_configs, compile_flags, max_sms)
    kernel = JITKernel(func, signature, Variants(program, parse_target(target), options, strict))
    kernel._keywords = {
        "out_idx": out_idx, "target": kernel.target, "pass_configs": pass_configs, "compile_flags": compile_flags,
        "strict": strict, "max_sms": max_sms,
    }  # fmt: skip
    if verbose:
        print(kernel, *kernel.remarks, sep="\n  ")
    return kernel


@untraced
def par_compile(
    funcs: Iterable[PrimFunc],
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: object = None,
    target_host: object = None,
    verbose: bool | None = None,
    pass_configs: Mapping[str, object] | None = None,
    compile_flags: Flags = None,
    num_workers: int | None = None,
    ignore_error: bool = False,
    *,
    strict: bool = False,
    max_sms: int | None = None,
) -> list[Any]:
    """`compile` for several programs in parallel. With `ignore_error`, a failure is logged and gives None."""
    target = parse_target(target)  # the workers do not share this thread's current device

    def compile_one(func: PrimFunc) -> JITKernel | None:
        try:
            options = (out_idx, execution_backend, target, target_host, verbose, pass_configs, compile_flags)
            return compile(func, *options, strict=strict, max_sms=max_sms)
        except TilecError as error:
            if not ignore_error:
                raise
            _log.warning("tilec: %s", error)
            return None

    return in_parallel(compile_one, funcs, num_workers)


def in_parallel(work: Callable[[Item], Any], items: Iterable[Item], workers: int | None = None) -> list[Any]:
    """Threads suffice, since most of a build is spent waiting for nvcc."""
    pool = ThreadPoolExecutor(workers or len(os.sched_getaffinity(0)))
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
