"""Puts a plain kernel into autograd's graph, as a node that raises when a derivative is asked of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tilec.errors import TilecError
from tilec.runtime.signature import Signature


class GradientError(TilecError, RuntimeError):
    """A derivative is asked of a kernel that has none. It is a RuntimeError, as autograd's own errors are."""


def run_without_derivative(
    signature: Signature, run: Callable[[tuple[Any, ...]], Any], args: tuple[Any, ...], written: Mapping[str, Any]
) -> Any:
    """`run(args)`. Its outputs, and the tensors in `written`, come to depend on all the tensor arguments."""
    floats = {name: tensor for name, tensor in written.items() if tensor.is_floating_point()}
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    for name, tensor in floats.items():
        whole = tensor if tensor._base is None else tensor._base
        if is_recorded and whole.requires_grad and whole.is_leaf:
            problem = f"the kernel writes `{name}`, a leaf that requires grad, or a view of one"
            raise signature.error(problem, "Call it under torch.no_grad(), as an optimizer does.")
        if tensor.is_inference() and is_recorded:
            problem = f"the kernel writes `{name}`, an inference tensor, from tensors that require grad"
            raise signature.error(problem, "Call it under torch.no_grad(), or pass a clone.")
        if is_recorded and _level(tensor) < max(map(_level, tensors)):
            problem = f"the kernel writes `{name}`, which a function under torch.func takes from outside"
            raise signature.error(problem, "Make that tensor inside the function, or pass it in.")
    for tensor in floats.values():
        # Autograd refuses to record a write to a view from `chunk` or `no_grad`, lest its gradient be wrong.
        if is_recorded and tensor._is_view():
            torch._C._autograd._set_creation_meta(tensor, torch._C._autograd.CreationMeta.DEFAULT)
    results = []

    def forward(*plain: Any) -> tuple[Any, ...]:
        results.append(result := run(plain))
        pairs = zip(signature.inputs, plain, strict=True)
        torch.autograd.graph.increment_version([arg for param, arg in pairs if param.name in written])
        outputs = result if isinstance(result, list) else [result]
        return tuple(output for output in outputs if isinstance(output, torch.Tensor))

    outputs = PlainKernel.apply(signature, forward, *args)
    # A node of its own for each, since one that changes a view may have no other result.
    for tensor in floats.values():
        if not tensor.is_inference():
            PlainKernelWrite.apply(tensor, signature, *(other for other in tensors if other is not tensor))
    return signature.result(outputs) if outputs else results[0]


def _level(tensor: Any) -> int:
    """Of the innermost of torch.func's transforms that follows this tensor; -1 if none does."""
    return int(torch._C._functorch.maybe_get_level(tensor))


def _no_derivative(signature: Signature) -> GradientError:
    return GradientError(
        f"{signature.program.name} is a plain kernel, and has no derivative",
        signature.program.loc,
        "Give it one with tilec.ops.custom_op(name, kernel, backward), or call it in a torch.autograd.Function.",
        "If no gradient should pass through it, detach its arguments.",
    )


class PlainKernel(torch.autograd.Function):  # type: ignore[misc]
    """Makes the outputs. Under torch.func, its `forward` gets the tensors without their wrappers."""

    @staticmethod
    def forward(signature: Signature, run: Callable[..., tuple[Any, ...]], *args: Any) -> tuple[Any, ...]:
        return run(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.signature, ctx.floats = inputs[0], [tensor.is_floating_point() for tensor in output]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, ...]:
        if any(gradient is not None for gradient in gradients):
            raise _no_derivative(ctx.signature)
        return (None,) * len(ctx.needs_input_grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[None, ...]:
        if any(ctx.floats) and any(tangent is not None for tangent in tangents):
            raise _no_derivative(ctx.signature)
        return (None,) * len(ctx.floats)

    @staticmethod
    def vmap(info: Any, dims: Any, signature: Signature, *args: Any) -> Any:
        advice = "Give the program a batch dimension, or call it in a loop."
        raise signature.error("a plain kernel cannot be batched by torch.vmap", advice)


class PlainKernelWrite(PlainKernel):
    """Stands in the history of a tensor that a kernel wrote. Autograd wants a view that is changed to come first."""

    @staticmethod
    def forward(tensor: Any, signature: Signature, *sources: Any) -> Any:  # type: ignore[override]
        return tensor

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.signature, ctx.floats = inputs[1], [True]
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(inputs[0])
