"""The custom ops behind `experts`. `kernels/experts.py` says what slots and rows are."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilec.ops.blocks import Family, is_dry_run
from tilec.ops.grouped_matmul_api import fill_rows
from tilec.ops.kernels import experts as kernels
from tilec.ops.kernels.product import Product
from tilec.ops.matmul_blocks import GROUPED_ROWS, families, gathering_configs
from tilec.ops.matmul_op import empty_kept
from tilec.ops.operands import product_type, stored, with_aligned_rows
from tilec.ops.tensors import dtype_name
from tilec.ops.transforms import refuse_tangents

GATED = families(kernels.gated_rows, gathering_configs, GROUPED_ROWS)
ROUTES, TOKEN_SUMS, GATES_BACKWARD = (
    Family(factory, lambda *_: [{}]) for factory in (kernels.routes, kernels.token_sums, kernels.gates_backward)
)


class Routes(NamedTuple):
    slots: Tensor  # of each row
    tokens: Tensor  # of each row
    rows: Tensor  # of each slot, as [tokens, choices]
    ends: Tensor  # of each expert's rows


@torch.library.custom_op("tilec::route", mutates_args=())
def route(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The `Routes` of [tokens, choices]. An expert's rows keep the order of the tokens."""
    keys = chosen.flatten().clamp(-1, experts) % (experts + 1)  # whatever is no expert goes last
    keys, slots = keys.to(torch.int16 if experts < 2**15 else torch.int32).sort(stable=True)  # fewer bits, fewer passes
    _, tokens, rows, ends = _routes(chosen, experts)
    ROUTES((dtype_name(keys),), {}, keys, slots, tokens, rows.view(-1), ends, chosen.shape[1])
    for table in (tokens, rows, ends) if is_dry_run() else ():  # torch's own operators will index by them
        table.zero_()
    return slots, tokens, rows, ends


@route.register_fake
def _routes(chosen: Tensor, experts: int) -> tuple[Tensor, ...]:
    tables = (chosen.new_empty(shape, dtype=torch.int32) for shape in (chosen.numel(), chosen.shape, experts))
    return chosen.new_empty(chosen.numel(), dtype=torch.int64), *tables


@torch.library.custom_op("tilec::experts", mutates_args=())
def forward(
    x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, slots: Tensor, tokens: Tensor, rows: Tensor,
    ends: Tensor, activation: str, keeps: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The result, and if `keeps`, each row's two first products."""
    out, *kept = _outputs(x, weights, gate_up, down, slots, tokens, rows, ends, activation, keeps)
    (m,), (experts, width, inner) = slots.shape, down.shape
    gate, up = gate_up[:, :inner].mT, gate_up[:, inner:].mT
    a, (gate, b_is_nk) = with_aligned_rows(x[None]), stored(gate)
    up = with_aligned_rows(up.mT if b_is_nk else up)
    product = product_type(m, experts, a, gate, up)(dtype_name(x), b_is_nk=b_is_nk, epilogue=activation, keeps=keeps)
    hidden, results = x.new_empty((m, inner)), x.new_empty((m, width))
    GATED(m // experts)((product,), {}, a, gate, up, tokens, ends, hidden, *(kept if keeps else (None, None)))
    fill_rows(results, hidden, down.mT, ends)
    _fill_sums(out, results, rows, ends, weights.contiguous())
    return out, kept[0], kept[1]


@forward.register_fake
def _outputs(
    x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, slots: Tensor, tokens: Tensor, rows: Tensor,
    ends: Tensor, activation: str, keeps: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    shape = slots.shape[0], down.shape[2]
    out = x.new_empty((x.shape[0], down.shape[1]))
    return out, empty_kept(x, shape, activation, keeps), x.new_empty(shape if keeps else (0,))


def _fill_sums(out: Tensor, a: Tensor, rows: Tensor, ends: Tensor, weights: Tensor | None) -> None:
    product = product_type(a.shape[1], 1)(dtype_name(a))
    kind = None if weights is None else dtype_name(weights)
    TOKEN_SUMS((product, rows.shape[1], kind), {}, a, rows, ends, weights, out)


@torch.library.custom_op("tilec::token_sums", mutates_args=())
def token_sums(a: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """The sum of each token's rows of `a`."""
    _fill_sums(out := _sums(a, rows, ends), a.contiguous(), rows, ends, None)
    return out


@token_sums.register_fake
def _sums(a: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty((rows.shape[0], a.shape[1]))


@torch.library.custom_op("tilec::gates_backward", mutates_args=())
def gates_backward(
    d_hidden: Tensor, gate: Tensor, up: Tensor, weights: Tensor, slots: Tensor, ends: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's hidden values times its weight, and the gradients of its first products and of the weights."""
    hidden, d_gates, d_weights = _gates_gradients(d_hidden, gate, up, weights)
    product = Product(dtype_name(up), epilogue=activation)
    inputs = (tensor.contiguous() for tensor in (d_hidden, gate, up, weights.reshape(-1), slots, ends))
    outputs = hidden, d_gates.unflatten(1, (2, -1)), d_weights.view(-1)
    GATES_BACKWARD((product, dtype_name(weights)), {}, *inputs, *outputs)
    return hidden, d_gates, d_weights


@gates_backward.register_fake
def _gates_gradients(
    d_hidden: Tensor, gate: Tensor, up: Tensor, weights: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return up.new_empty(up.shape), up.new_empty((up.shape[0], 2 * up.shape[1])), weights.new_empty(weights.shape)


@register_flop_formula(torch.ops.tilec.experts)
def _operations(
    x: Sequence[int], weights: Sequence[int], gate_up: Sequence[int], down: Sequence[int], *_: Any, **__: Any
) -> int:
    return 2 * math.prod(weights) * (math.prod(gate_up[1:]) + math.prod(down[1:]))


refuse_tangents(forward)
