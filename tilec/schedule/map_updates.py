"""Tensor maps that the kernel rewrites."""

from __future__ import annotations

from tilec.ir.context import Context
from tilec.ir.stmt import Block


def update_tensor_maps(body: Block, context: Context) -> Block:
    return body
