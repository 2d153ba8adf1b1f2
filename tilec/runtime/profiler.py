"""Checks and times one kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilec.runtime import timing
from tilec.runtime.arrays import is_torch, reach
from tilec.runtime.compare import bits_of, poison_byte, torch_assert_close
from tilec.runtime.signature import Signature
from tilec.runtime.supply import TensorSupplyType, make_inputs

if TYPE_CHECKING:
    from tilec.runtime.kernel import JITKernel

Inputs = Sequence[Any] | None
_ADVICE = "Pass input_tensors, or dynamic_symbolic_constraints={name: value}."


class Profiler:
    """Made by `kernel.get_profiler()`. Inputs that are not given are made up, on the GPU if there is one."""

    def __init__(self, kernel: JITKernel, supply_type: TensorSupplyType = TensorSupplyType.Auto) -> None:
        self.func = kernel
        self.supply_type = supply_type

    def __call__(self, *args: Any) -> Any:
        return self.func(*args)

    def _get_inputs(self, dynamic_symbolic_constraints: Mapping[str, Any] | None = None) -> list[Any]:
        return make_inputs(self.func._signature, self.supply_type, dynamic_symbolic_constraints or {}, _ADVICE)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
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
        return timing.do_bench(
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
        """Compares what the kernel returns with what the reference does. A reference output of None is skipped.

        An argument that both change in place is compared too.
        """
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        our_args, their_args = (private_arguments(self.func, inputs) for _ in range(2))
        theirs = _listed(reference_program(*their_args))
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
            args = private_arguments(self.func, inputs)
            changed = [arg for arg, original in zip(args, inputs, strict=True) if arg is not original]
            return [*_listed(self.func(*args)), *changed]

        first = results()
        for _ in range(repeat):
            for again, expected in zip(results(), first, strict=True):
                torch_assert_close(again, expected, 1e-5, 1e-8, 0, base_name="a later run", ref_name="the first")

    def _both(self, reference: Callable[..., Any], given: Inputs) -> tuple[list[Any], list[Any]]:
        inputs = self._get_inputs() if given is None else given
        expected = reference(*private_arguments(self.func, inputs))
        return self._run_poisoned(inputs, private_arguments(self.func, inputs)), _listed(expected)

    def _run_poisoned(self, inputs: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        """The outputs of a run on `args`. Fresh memory may hold the answer that the reference has just freed."""
        kernel, signature = self.func, self.func._signature
        outputs = _listed(kernel(*private_arguments(kernel, inputs)))
        if not all(map(is_torch, outputs)):
            return outputs
        for output in outputs:
            output.untyped_storage().fill_(poison_byte(output.is_floating_point()))
        values = dict(zip((*signature.inputs, *signature.outputs), (*args, *outputs), strict=True))
        program = dataclasses.replace(signature.program, outputs=())
        type(kernel)(kernel.prim_func, Signature(program, None), kernel._variants)(*map(values.get, program.params))
        return outputs


def private_arguments(kernel: JITKernel, args: Sequence[Any]) -> list[Any]:
    """`args`, with copies of the tensors that the kernel may write."""
    signature = kernel._signature
    signature.device(args)
    writable = signature.written | signature.program.pointers
    return [_copy(arg) if param in writable else arg for param, arg in zip(signature.inputs, args, strict=True)]


def _copy(tensor: Any) -> Any:
    """With the same strides, which a kernel may insist on."""
    if tensor is None or isinstance(tensor, int):
        return tensor
    if is_torch(tensor):
        span = tensor.detach().as_strided([reach(tensor.shape, tensor.stride())], [1])
        return span.clone().as_strided(tensor.shape, tensor.stride())
    if isinstance(tensor, np.ndarray) and not tensor.flags.c_contiguous and min(tensor.strides) >= 0:
        memory = np.empty(reach(tensor.shape, tensor.strides) + tensor.itemsize, np.uint8)
        copy = np.ndarray(tensor.shape, tensor.dtype, memory, strides=tensor.strides)
        copy[...] = tensor
        return copy
    return tensor.copy()


def _listed(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
