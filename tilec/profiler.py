"""TileLang's profiler, over the timer, the inputs and the comparison of `tilec.measuring`. It needs torch."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilec.compat.tensors import torch_assert_close
from tilec.errors import ArgumentError
from tilec.measuring.inputs import TensorSupplyType, make_tensors
from tilec.measuring.tensors import bits_of, listed, poison_byte, strided_copy
from tilec.measuring.timers import Work, time_with_flushes
from tilec.runtime.arrays import is_torch
from tilec.runtime.kernel import JITKernel
from tilec.runtime.signature import Signature

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]

Inputs = Sequence[Any] | None
_ADVICE = "Pass input_tensors, or dynamic_symbolic_constraints={name: value}."
_SUMMARIES: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": statistics.fmean, "median": statistics.median, "min": min, "max": max,
}  # fmt: skip


def do_bench(
    fn: Work,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    device: Any = None,
    cache_size: int = 256,
) -> Any:
    """The milliseconds that `fn()` takes on the GPU, with L2 flushed before each run.

    Args:
        warmup: Milliseconds to spend warming up, unless `_n_warmup` gives a count.
        rep: Milliseconds to spend measuring, unless `_n_repeat` gives a count.
        quantiles: Returns these (as a list, if several) in place of `return_mode`'s summary.
        fast_flush: Has no effect: the flush is always a vectorised fill.
        backend: "event" brackets each run with CUDA events; "cupti" adds up the kernels' own durations;
            "cudagraph" replays a graph of the runs, and subtracts a graph of the flushes alone.
        return_mode: "mean", "median", "min" or "max".
        cache_size: The megabytes that a flush writes.
    """
    if return_mode not in _SUMMARIES:
        raise ArgumentError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    times = time_with_flushes(
        fn, warmup, rep, backend, warmup_runs=_n_warmup, runs=_n_repeat, device=device, flush_mb=cache_size
    )
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values


class Profiler:
    """Made by `kernel.get_profiler()`. Inputs that are not given are made up, on the GPU if there is one."""

    def __init__(self, kernel: JITKernel, supply_type: TensorSupplyType | None = None) -> None:
        self.func = kernel
        self.supply_type = supply_type or TensorSupplyType.Auto

    def __call__(self, *args: Any) -> Any:
        return self.func(*args)

    def _get_inputs(self, dynamic_symbolic_constraints: Mapping[str, Any] | None = None) -> list[Any]:
        return make_tensors(self.func._signature, self.supply_type, dynamic_symbolic_constraints or {}, _ADVICE)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """Runs the kernel, or `func`, on generated inputs."""
        return (func or self.func)(*self._get_inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Inputs = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, Any] | None = None,
    ) -> Any:
        """Milliseconds for one call of the kernel, or of `func` on the same inputs. See `tilec.profiler.do_bench`."""
        inputs = self._get_inputs(dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        timed = func or self.func
        return do_bench(
            lambda: timed(*inputs), warmup, rep, n_warmup, n_repeat, quantiles, backend=backend, return_mode=return_mode
        )

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Inputs = None,
        atol: float = 0.01,
        rtol: float = 0.01,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Compares the kernel's outputs with the reference's. A reference output of None is skipped.

        Outputs are poisoned first, and arguments that both change in place are compared too. A fraction
        `max_mismatched_ratio` of the elements may be outside `rtol` and `atol`, and none may be grossly wrong.
        """
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        our_args, their_args = (_private_arguments(self.func, inputs) for _ in range(2))
        theirs = listed(reference_program(*their_args))
        ours = self._run_poisoned(inputs, our_args)
        if not ours or len(ours) != len(theirs):
            advice = "" if ours else "; compile it with out_idx"
            raise AssertionError(f"the kernel returns {len(ours)} tensors, and the reference {len(theirs)}{advice}")
        pairs = list(zip(ours, theirs, strict=True))
        for original, updated, expected in zip(inputs, our_args, their_args, strict=True):
            if expected is not original and is_torch(original) and not bits_of(expected).equal(bits_of(original)):
                pairs.append((updated, expected))
        for output, expected in pairs:
            if expected is not None:
                torch_assert_close(
                    output, expected, rtol, atol, max_mismatched_ratio,
                    check_dtype=False, base_name="the kernel", ref_name="the reference",
                )  # fmt: skip

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Inputs = None,
        manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None,
    ) -> None:
        """Hands the kernel's outputs and the reference's, as two lists, to `manual_check_prog`."""
        if manual_check_prog is None:
            self.assert_allclose(reference_program, input_tensors)
        else:
            manual_check_prog(*self._both(reference_program, input_tensors))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Runs the kernel again and again on equal inputs. Results that change point to a race."""
        inputs = self._get_inputs()

        def results() -> list[Any]:
            args = _private_arguments(self.func, inputs)
            changed = [arg for arg, original in zip(args, inputs, strict=True) if arg is not original]
            return [*listed(self.func(*args)), *changed]

        first = results()
        for _ in range(repeat):
            for again, expected in zip(results(), first, strict=True):
                torch_assert_close(again, expected, 1e-5, 1e-8, 0, base_name="a later run", ref_name="the first")

    def _both(self, reference: Callable[..., Any], given: Inputs) -> tuple[list[Any], list[Any]]:
        inputs = self._get_inputs() if given is None else given
        expected = reference(*_private_arguments(self.func, inputs))
        return self._run_poisoned(inputs, _private_arguments(self.func, inputs)), listed(expected)

    def _run_poisoned(self, inputs: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        """The outputs of a run on `args`. Fresh memory may hold the answer that the reference has just freed."""
        kernel, signature = self.func, self.func._signature
        outputs = listed(kernel(*_private_arguments(kernel, inputs)))
        if not all(map(is_torch, outputs)):
            return outputs
        for output in outputs:
            output.untyped_storage().fill_(poison_byte(output.is_floating_point()))
        values = dict(zip((*signature.inputs, *signature.outputs), (*args, *outputs), strict=True))
        program = dataclasses.replace(signature.program, outputs=())
        type(kernel)(kernel.prim_func, Signature(program, None), kernel._variants)(*map(values.get, program.params))
        return outputs


def _private_arguments(kernel: JITKernel, args: Sequence[Any]) -> list[Any]:
    """`args`, with copies of the tensors that the kernel may write."""
    signature = kernel._signature
    signature.device(args)
    writable = signature.written | signature.program.pointers
    return [strided_copy(arg) if param in writable else arg for param, arg in zip(signature.inputs, args, strict=True)]
