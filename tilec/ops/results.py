"""What the operators share about their results: `out=`, `out_dtype=`, and their count of operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import register_flop_formula

from tilec.hardware.targets import VECTOR_BYTES
from tilec.ops.tensors import require
from tilec.ops.transforms import is_transformed
from tilec.runtime.autograd import GradientError


def is_wide(out_dtype: torch.dtype | None, operand: Tensor) -> bool:
    """Whether the result is float32, and not of the operands' type."""
    if out_dtype not in (None, operand.dtype, torch.float32):
        require(False, f"out_dtype must be the operands' {operand.dtype} or torch.float32, not {out_dtype}")
    return out_dtype is torch.float32


def result_type(operand: Tensor, wide: bool) -> torch.dtype:
    return torch.float32 if wide else operand.dtype


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def prepare_out(out: Tensor, shape: Sequence[int], dtype: torch.dtype, first: Tensor, *others: Tensor | None) -> None:
    """Checks `out` against the result and the call's tensors. As in torch, an empty one is resized."""
    if is_transformed() or needs_gradient(out, first, *others):
        advice = "Leave out `out`, or call it under torch.no_grad() and outside torch.func."
        raise GradientError("a call with `out` has no derivative", None, advice)
    if out.dtype != dtype or out.device != first.device:
        problem = f"the result is {dtype} on {first.device}, but `out` is {out.dtype} on {out.device}"
        require(False, problem, "`out_dtype` sets the result's type. Autocast skips a call with `out`.")
    if out.shape != tuple(shape):
        if out.numel():
            require(False, f"the result has the shape {tuple(shape)}, but `out` has {tuple(out.shape)}")
        out.resize_(shape)
    is_expanded = any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True))
    require(not is_expanded or out.numel() == 0, "several elements of `out` lie at one address", "Pass a clone.")


def complete(op: Any, fill: Callable[..., None], operations: Callable[..., int]) -> Any:
    """Returns `out_form(op, fill)`. Both get a formula for FLOPs, which takes shapes in place of tensors."""
    writing = out_form(op, fill)
    register_flop_formula(op._opoverload.overloadpacket)(lambda *args, out_shape: operations(*args))
    register_flop_formula(writing._opoverload.overloadpacket)(lambda _, *args, out_shape: operations(*args))
    return writing


def out_form(op: Any, fill: Callable[..., object]) -> Any:
    """An operator that takes `out` and then the arguments of `op`. `fill(out, *args)` writes a contiguous tensor."""

    def run(out: Tensor, *args: Any) -> None:
        inputs = (x for x in tree_leaves(args) if isinstance(x, Tensor))
        if out.is_contiguous() and out.data_ptr() % VECTOR_BYTES == 0 and not any(_overlap(out, x) for x in inputs):
            fill(out, *args)
        else:
            fill(apart := out.new_empty(out.shape), *args)
            out.copy_(apart)

    parameters = op._schema[1:].partition(") -> ")[0]
    schema = f"(Tensor(a!) out, {parameters}) -> ()"
    return torch.library.custom_op(f"{op._qualname}_out", run, mutates_args=["out"], schema=schema)


def _overlap(first: Tensor, second: Tensor) -> bool:
    return bool(first.data_ptr() < _end(second) and second.data_ptr() < _end(first))


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.data_ptr() + (last + 1) * tensor.element_size())
