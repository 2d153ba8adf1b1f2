"""Splits a kernel into its producer and its consumers. Each keeps the control flow and the scalars that it needs."""

from __future__ import annotations

from tilec.ir.map_updates import MapUpdate
from tilec.ir.scheduled import ChannelOp, TensorCopy
from tilec.ir.slicing import backward_slice, without_dead_code
from tilec.ir.stmt import Block, Stmt, transform


def _is_producers(stmt: Stmt) -> bool:
    if isinstance(stmt, ChannelOp):
        return stmt.kind in ("acquire", "commit")
    if isinstance(stmt, MapUpdate):
        return stmt.by_producer
    return isinstance(stmt, TensorCopy) and stmt.channel is not None


def split_roles(body: Block) -> tuple[Block, Block]:
    """(producer, consumers); the producer is empty if there are no channels."""
    consumers = transform(body, lambda stmt: [] if _is_producers(stmt) else [stmt])
    return backward_slice(body, _is_producers), without_dead_code(consumers)
