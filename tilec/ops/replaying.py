"""Replays a recorded function with torch's own operators, whose autograd has the derivatives that no kernel does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilec.ops.kernels.steps import constants_of, steps_of

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "return": lambda x: x,
    "floor_divide": functools.partial(torch.div, rounding_mode="floor"),
    "trunc_divide": functools.partial(torch.div, rounding_mode="trunc"),
    "silu": lambda x: x * x.sigmoid(),  # the gradient of torch's own has no forward mode
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    **{f"{rule}_{name}": getattr(torch, name) for rule in ("even", "blind") for name in ("fmax", "fmin")},
    "even_clamp": torch.clamp,
    # These bounds were numbers, and are tensors here.
    "open_clamp": lambda x, lo, hi: torch.where((x > lo) & (x < hi), x, x.clamp(lo, hi).detach()),
    "open_clamp_min": lambda x, lo: torch.where(x > lo, x, x.clamp_min(lo).detach()),
    "open_clamp_max": lambda x, hi: torch.where(x < hi, x, x.clamp_max(hi).detach()),
}


def replay(text: str, captured: Sequence[Tensor], value: Tensor, rows: int) -> Tensor:
    """The epilogue of each element of [batch, rows, columns], in float32. It counts within each `rows` rows."""
    row, column = (torch.arange(size, device=value.device) for size in value.shape[1:])
    arguments = value.float(), (row % max(rows, 1))[:, None], column
    steps = steps_of(text)
    values: list[Tensor] = []
    for step in steps:
        dtype = getattr(torch, step.dtype)
        operands: list[Any] = [values[n] for n in step.operands]
        if step.name == "argument":
            result = arguments[step.detail]
        elif step.name == "constant":
            result = torch.full((), step.detail, dtype=_number_type(step.detail), device=value.device)
        elif step.name == "load":
            result = _load(captured[step.detail], operands)
        elif step.name == "cast":
            result = operands[0]
        elif step.name == "pow" and step.is_float and (exponent := constants_of(step, steps)[1]) is not None:
            result = operands[0] ** exponent
        else:
            result = (_FUNCTIONS.get(step.name) or getattr(torch, step.name))(*operands)
        values.append(result.to(dtype))
    return values[-1].expand(value.shape)


def _number_type(number: float) -> torch.dtype:
    return torch.int64 if isinstance(number, int) else torch.float64


def _load(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """An index out of range reads 0, from an element that is added to each dimension."""
    if not indices:
        return tensor
    inside = []
    for index, extent in zip(map(Tensor.long, indices), tensor.shape, strict=True):
        counted = torch.where(index < 0, index + extent, index)
        inside.append(torch.where((counted >= 0) & (counted < extent), counted, extent))
    wide = tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
    return F.pad(wide, (0, 1) * tensor.dim())[tuple(inside)]
