"""`experts`, a mixture-of-experts layer, and its gradient."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilec.ops import experts_op
from tilec.ops.experts_op import Routes
from tilec.ops.grouped_matmul_api import by_rows, grouped_matmul, weights_gradient
from tilec.ops.kernels.scores import LONGEST
from tilec.ops.matmul_api import recorded_activation
from tilec.ops.operands import require_one_device
from tilec.ops.packing import PackedWeight
from tilec.ops.quantized_matmul_api import quantized_matmul
from tilec.ops.replaying import replay
from tilec.ops.results import needs_gradient
from tilec.ops.shortcuts import operator_with_shortcuts, with_shortcuts
from tilec.ops.tensors import HALVES, autocast, require, require_halves, require_tensors
from tilec.ops.transforms import is_transformed

Weight: TypeAlias = Tensor | PackedWeight
_forward = operator_with_shortcuts(experts_op.forward)


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Weight, down: Weight,
    activation: Callable[..., Any] | None = None,
) -> Tensor:  # fmt: skip
    """Gives each token the weighted sum of `down[e] @ (activation(gate[e] @ x) * (up[e] @ x))` over its experts e.

    One kernel gathers the tokens as it loads them, and makes both first products, which the backward pass keeps. No sum
    uses atomics, so both passes give the same bits on every run, and the host never reads `chosen`. The steps run
    unfused if a weight is a `PackedWeight`, if the activation reads a tensor, under `torch.func`, and for a second
    derivative.

    Args:
        x: [..., width].
        chosen: [..., choices], each token's experts. Any other index, such as another rank's, adds nothing.
        weights: [..., choices], of any float type.
        gate_up: [experts, 2 * inner, width], with the gate's rows first.
        down: [experts, width, inner].
        activation: A Python function of one value; by default SiLU.
    """
    plain = {name: w for name, w in (("gate_up", gate_up), ("down", down)) if not isinstance(w, PackedWeight)}
    require_tensors(x=x, chosen=chosen, weights=weights, **plain)
    plain = {name: autocast(tensor) for name, tensor in {"x": x, **plain}.items()}
    require_halves("experts", plain)
    require_one_device("experts", chosen, weights, *plain.values())
    x, gate_up, down = plain["x"], plain.get("gate_up", gate_up), plain.get("down", down)
    require(x.dim() > 0 and len(down.shape) == 3, "down must be [experts, width, inner], and x [..., width]")
    count, width, inner = down.shape
    wanted = count, 2 * inner, x.shape[-1]
    require(tuple(gate_up.shape) == wanted, "gate_up must be [experts, 2 * inner, width], to suit down and x")
    require(math.prod(wanted) * width > 0, "the experts must not be empty")
    captured: list[Tensor] = []
    shape, text = (*x.shape[:-1], width), recorded_activation(activation, captured, x.device)
    x, weights, routes = routed(x, chosen, weights, count)
    if len(plain) < 3 or captured or is_transformed() or weights.numel() == 0:
        return _unfused(x, weights, gate_up, down, routes, text, [t.to(x.device) for t in captured]).view(shape)
    return _fused(text, x, weights, gate_up, down, *routes).view(shape)


@with_shortcuts
def _fused(activation: str, *tensors: Any) -> Tensor:
    out: Tensor = _forward(*tensors, activation, needs_gradient(*tensors))[0]
    return out


def routed(x: Tensor, chosen: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor, Routes]:
    """The tokens and the weights as matrices, and the slots sorted by expert."""
    fits = chosen.dim() > 0 and chosen.shape == weights.shape and chosen.shape[:-1] == x.shape[:-1]
    require(fits, "chosen and weights must both be [..., choices], for tokens of [..., width]")
    require(chosen.dtype in (torch.int32, torch.int64), "chosen must be int32 or int64")
    require(weights.dtype in (*HALVES, torch.float32), "weights must be float16, bfloat16 or float32")
    require(chosen.numel() <= LONGEST, "the tokens may make at most 2^29 choices in all")
    x, chosen, weights = (t.reshape(math.prod(t.shape[:-1]), t.shape[-1]) for t in (x, chosen, weights))
    return x, weights, Routes(*experts_op.route(chosen, count))


def mixture(x: Tensor, weights: Tensor, routes: Routes, layer: Callable[[Tensor], Tensor]) -> Tensor:
    """For experts of any kind: `layer` maps the sorted rows. The gather and the weighted sum are torch's."""
    # Each row is picked once, so that no gradient is summed by atomics.
    results = layer(x.repeat_interleave(weights.shape[1], 0)[routes.slots])[routes.rows]
    counts = (routes.rows < routes.ends[-1])[..., None]
    terms = torch.where(counts, results, 0).float() * torch.where(counts, weights[..., None], 0)
    return terms.sum(1).to(x.dtype)


def _unfused(
    x: Tensor, weights: Tensor, gate_up: Weight, down: Weight, routes: Routes, activation: str, captured: list[Tensor]
) -> Tensor:
    def linear(a: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, PackedWeight):
            return quantized_matmul(a, weight, offsets=routes.ends)
        return grouped_matmul(a, weight.mT, routes.ends)

    def layer(rows: Tensor) -> Tensor:
        gate, up = linear(rows, gate_up).chunk(2, dim=1)
        return linear((replay(activation, captured, gate[None], 1)[0] * up).to(x.dtype), down)

    return mixture(x, weights, routes, layer)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.activation, _ = inputs
    ctx.save_for_backward(*output[1:], *tensors)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    gate, up, *saved = ctx.saved_tensors  # a checkpoint gives them out only once
    inputs, routes, needs = saved[:4], Routes(*saved[4:]), ctx.needs_input_grad[:4]
    if d_out is None:
        return (None,) * 10
    if torch.is_grad_enabled():  # for a second derivative
        x, weights, gate_up, down = inputs = [t.view_as(t) for t in inputs]  # lest one get the gradient of another
        out = _unfused(x, weights, gate_up, down, routes, ctx.activation, [])
        found = iter(torch.autograd.grad(out, [t for t in inputs if t.requires_grad], d_out, create_graph=True))
        return *(next(found) if t.requires_grad else None for t in inputs), *[None] * 6

    require(up.dim() == 2, "this layer was traced without gradients", "Trace or export it with gradients enabled.")
    (x, weights, gate_up, down), (slots, tokens, rows, ends) = inputs, routes
    d_rows = d_out.index_select(0, tokens)  # still without their weights, which the narrower hidden rows take
    d_hidden = by_rows(d_rows, down, ends)
    hidden, d_gates, d_weights = experts_op.gates_backward(d_hidden, gate, up, weights, slots, ends, ctx.activation)
    d_down = weights_gradient(hidden, down.mT, d_rows, ends).mT if needs[3] else None
    del d_rows, d_hidden, hidden
    d_gate_up = weights_gradient(x.index_select(0, tokens), gate_up.mT, d_gates, ends).mT if needs[2] else None
    d_x = experts_op.token_sums(by_rows(d_gates, gate_up, ends), rows, ends) if needs[0] else None
    return d_x, d_weights if needs[1] else None, d_gate_up, d_down, *[None] * 6


experts_op.forward.register_autograd(_differentiate, setup_context=_remember)
