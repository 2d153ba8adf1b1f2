"""Attention under torch.func's `grad` and `vmap`, which do not take the gradient of a custom op."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tilec.ops import attention_op
from tilec.ops.kernels.steps import depends_on, steps_of
from tilec.ops.transforms import in_turn
from tilec.runtime.autograd import GradientError


class _Flat(torch.autograd.Function):
    """An operator, with its lists of arguments flattened, since a transform looks for tensors only at the top."""

    @staticmethod
    def forward(operator: Any, structure: _Structure, *leaves: Any) -> tuple[Tensor, ...]:
        return tuple(operator(*structure.of(tree_map_only(Tensor, Tensor.detach, leaves))))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operator, ctx.structure, *leaves = inputs
        if ctx.operator is attention_op.forward:
            attention_op.remember(ctx, ctx.structure.of(leaves), output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        if ctx.operator is not attention_op.forward:
            raise GradientError("attention has no second derivative")
        needs = ctx.structure.of(ctx.needs_input_grad[2:])
        learned = [slot for slot, is_needed in enumerate(needs[4]) if is_needed]
        context = types.SimpleNamespace(
            saved_tensors=ctx.saved_tensors, settings=ctx.settings, learned=learned, needs_input_grad=needs
        )
        d_out, d_parts = gradients
        return None, None, *tree_leaves(attention_op.differentiate(context, d_out, d_parts, _backward))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        advice = "Use reverse mode. If no tangent should pass through it, detach its arguments."
        raise GradientError(f"{ctx.operator._qualname} has no forward-mode derivative", None, advice)

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], operator: Any, structure: _Structure, *leaves: Any) -> Any:
        """Its batch joins the call's own, unless a sequence's number or another batched tensor tells them apart."""
        count, args, places = info.batch_size, structure.of(leaves), structure.of(dims[2:])
        names = [argument.name for argument in operator._opoverload._schema.arguments]
        given = dict(zip(names, args, strict=True))
        rows = [at for at, name in enumerate(names) if name in ("q", "k", "v", "out", "d_out", "parts", "d_parts")]
        others = tree_leaves([place for at, place in enumerate(places) if at not in rows])
        formulas = (given["score_mod"], 1), (given["mask_mod"], 0)
        if (
            any(place is not None for place in others) or given.get("learned")
            or any(given[name] is not None for name in ("query_starts", "seed", "states"))
            or any(text and depends_on(steps_of(text), n) for text, n in formulas)
        ):  # fmt: skip
            return in_turn(_flattened(operator), count, places, *args)
        joined = list(args)
        for at in rows:
            x = args[at].expand(count, *args[at].shape) if places[at] is None else args[at].movedim(places[at], 0)
            joined[at], outer = x.flatten(0, 1), x.shape[:2]
        return tuple(x.unflatten(0, outer) for x in _flattened(operator)(*joined)), 0


class _Structure:
    """Opaque to the transforms, which would flatten a `TreeSpec`."""

    def __init__(self, spec: Any) -> None:
        self._spec = spec

    def of(self, leaves: Sequence[Any]) -> Any:
        return tree_unflatten(leaves, self._spec)


def _flattened(operator: Any) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        leaves, spec = tree_flatten(args)
        return _Flat.apply(operator, _Structure(spec), *leaves)

    return call


_forward, _backward = _flattened(attention_op.forward), _flattened(attention_op.backward)


def attend_transformed(*args: Any) -> Any:
    """`torch.func.functionalize` takes operators, and no `autograd.Function`."""
    kinds = [each.key() for each in torch._C._functorch.get_interpreter_stack() or ()]
    return (attention_op.forward if torch._C._functorch.TransformType.Functionalize in kinds else _forward)(*args)
