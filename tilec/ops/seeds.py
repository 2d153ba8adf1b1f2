"""Draws dropout's seed from torch's generator, so that a recomputation gets the same one and another call does not."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def new_seed(device: torch.device) -> Tensor:
    """To save memory, torch.compile may run any operator again for the backward pass.

    It replays the generator only for a draw within a checkpoint, and only if Inductor has not replaced the draw by its
    own, which it cannot do to a custom op.
    """
    if not torch.compiler.is_dynamo_compiling():
        return _draw(device)
    token = torch.randint(1, (0,), device=device)  # equal calls of a custom op would be merged, and these never are
    seed: Tensor = checkpoint(_seed, token, use_reentrant=False)
    return seed


def _draw(device: torch.device) -> Tensor:
    return torch.randint(2**31, (1,), dtype=torch.int32, device=device)


@torch.library.custom_op("tilec::dropout_seed", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _seed(token: Tensor) -> Tensor:
    return _draw(token.device)


@_seed.register_fake
def _seed_like(token: Tensor) -> Tensor:
    return token.new_empty(1, dtype=torch.int32)
