"""Forward-mode differentiation and torch.func's transforms, which torch does not give to a custom op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.autograd import make_autograd_impl
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map

from tilec.runtime.autograd import GradientError

_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA")


def is_transformed() -> bool:
    """Whether a tensor may carry a tangent here, or be one of torch.func's."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def refuse_tangents(op: Any, around: Callable[[Callable[[], Any], Sequence[Any]], Any] | None = None) -> None:
    """Makes a `torch.library.custom_op` raise in forward mode, where torch would take its derivative for zero.

    `around(call, args)` takes the place of each call, at autograd's level.
    """
    usual = make_autograd_impl(op._opoverload, op)

    def checked(keys: Any, *args: Any, **keywords: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, tree_leaves(args))):
            advice = "Use reverse mode. If no tangent should pass through it, detach its arguments."
            raise GradientError(f"{op._qualname} has no forward-mode derivative", None, advice)
        if around is None:
            return usual(keys, *args, **keywords)
        return around(lambda: usual(keys, *args, **keywords), args)

    for key in _AUTOGRAD_KEYS:
        op._lib.impl(op._name, checked, key, with_keyset=True)


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def in_turn(function: Callable[..., Any], count: int, dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
    """A rule for `vmap` that makes one call for each element of its batch."""

    def element(x: Any, dim: Any, n: int) -> Any:
        if isinstance(dim, list | tuple):
            return [element(*each, n) for each in zip(x, dim, strict=True)]
        return x if dim is None else x.select(dim, n)

    results = [function(*element(args, dims, n)) for n in range(count)]
    return tree_map(lambda *each: torch.stack(each), *results), 0


def bilinear(
    product: Callable[..., Tensor], differentiate: Callable[..., Any], at_once: Callable[..., Any] | None = None
) -> Callable[..., Tensor]:
    """`product(a, b, *tables)` in a form that every transform takes. It must be linear in `a`, and in `b`.

    `differentiate(ctx, d_out)` finds the arguments in `ctx.saved_tensors`. `at_once(count, dims, *tensors)` takes the
    place of `in_turn`.
    """

    class Bilinear(torch.autograd.Function):
        @staticmethod
        def forward(*tensors: Tensor) -> Tensor:
            return product(*(tensor.detach() for tensor in tensors))

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        backward = staticmethod(differentiate)

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
            # torch turns forward mode off here, which would hide this sum from an enclosing torch.func.jvp.
            with forward_ad._set_fwd_grad_enabled(True):
                a, b, *tables = (forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors)
                return apply(tangents[0], b, *tables) + apply(a, tangents[1], *tables)

        @staticmethod
        def vmap(info: Any, dims: tuple[int | None, ...], *tensors: Tensor) -> tuple[Tensor, int]:
            return (at_once or functools.partial(in_turn, apply))(info.batch_size, dims, *tensors)

    def apply(*tensors: Tensor) -> Tensor:
        out: Tensor = Bilinear.apply(*tensors) if is_transformed() else product(*tensors)
        return out

    return apply
