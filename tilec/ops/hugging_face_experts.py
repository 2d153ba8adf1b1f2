"""`experts` as an experts implementation of Hugging Face transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilec.ops.experts_api import experts, mixture, routed
from tilec.ops.grouped_matmul_api import grouped_matmul
from tilec.ops.tensors import require


def register_experts(name: str) -> None:
    from transformers.integrations.moe import ExpertsInterface

    is_free = ExpertsInterface().get(name, _forward) is _forward
    require(is_free, f"transformers has an experts implementation named {name!r}", "Choose another name.")
    ExpertsInterface.register(name, _forward)


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *more: Any, **named: Any
) -> Tensor:
    """The flags are those of `use_experts_implementation`. An early transformers 5 lacks some."""
    problem = f"tilec's experts take the states, their experts and their weights, and {type(module).__name__} got more"
    require(all(x is None for x in (*more, *named.values())), problem, 'Use experts_implementation="eager".')
    has_gate, has_norm = getattr(module, "has_gate", True), getattr(module, "has_post_expert_norm", False)
    first = "gate_up_proj" if has_gate else "up_proj"

    def weight(name: str) -> Tensor:
        """As [experts, outputs, inputs]."""
        stored: Tensor = getattr(module, name)
        return stored.mT if module.is_transposed else stored

    is_usual_gate = has_gate and getattr(module._apply_gate, "__name__", "") == "_default_apply_gate"
    if is_usual_gate and not (module.has_bias or has_norm):
        out = experts(hidden_states, top_k_index, top_k_weights, weight(first), weight("down_proj"), module.act_fn)
        return out.to(hidden_states.dtype)

    # The model's own code runs between two grouped products.
    count = weight(first).shape[0]
    x, weights, routes = routed(hidden_states, top_k_index, top_k_weights, count)
    own = top_k_index.flatten()[routes.slots].clamp(0, count - 1)

    def linear(rows: Tensor, name: str) -> Tensor:
        out = grouped_matmul(rows, weight(name).mT, routes.ends)
        return out + torch.nn.functional.embedding(own, getattr(module, f"{name}_bias")) if module.has_bias else out

    def layer(rows: Tensor) -> Tensor:
        out = linear((module._apply_gate if has_gate else module.act_fn)(linear(rows, first)), "down_proj")
        return module._apply_post_expert_norm(out, own) if has_norm else out

    return mixture(x, weights, routes, layer).view(*hidden_states.shape[:-1], -1)
