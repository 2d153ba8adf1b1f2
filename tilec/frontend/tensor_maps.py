"""Tensor maps that the program rewrites itself."""

from __future__ import annotations

from typing import Any

from tilec.frontend.buffers import Tile, as_buffer
from tilec.frontend.builder import current
from tilec.frontend.diagnostics import choice, error, here, operation
from tilec.frontend.scalar import index
from tilec.ir.expr import FALSE, as_int
from tilec.ir.map_updates import MapUpdate, mappable

__all__ = ["update_tensor_map"]

_MOST_SLOTS = 64


@operation
def update_tensor_map(tensor: Any, mode: str = "global", slot: Any = 0) -> Tile:
    """Points one of the block's tensor maps at a `T.make_tensor`, and returns the tensor to give to `T.tma_copy`.

    The map is edited in "global" memory, or in a "shared" copy. Loads that used this line's `slot` before must have
    landed. The address and the pitches must be multiples of 16 bytes, or the kernel traps.

    All threads of the block or role call it with the same values; it includes the barrier and the fences, and waits for
    the slot's stores. The tensor's last axis is contiguous, and it may be empty. "shared" needs a whole warp.
    """
    builder, loc = current(), here()
    draft, source = builder.kernel("T.update_tensor_map"), as_buffer(tensor, "what T.update_tensor_map describes")
    is_staged = choice("the mode of T.update_tensor_map", mode, ("global", "shared")) == "shared"
    if builder.in_parallel:
        raise error("T.update_tensor_map cannot stand inside T.Parallel", "The threads share one map.")
    if source.root.address is None:
        raise error(f"`{source}` is not made from a pointer", "A parameter's map comes with the launch; copy directly.")
    if not source.shape or as_int(source.steps[-1]) != 1:
        raise error(f"the last dimension of `{source}` must be contiguous, for a tensor map to describe it")
    chosen = builder.snapshot(index(slot, "`slot`"), "slot")
    if chosen.lo < 0 or chosen.hi >= _MOST_SLOTS:
        raise error(f"`slot` must be known to lie from 0 to {_MOST_SLOTS - 1}", "Write it as `count % 2`, for example.")
    ready = mappable(source, loc)
    if ready.condition == FALSE:
        pitches = [step * source.dtype.bytes for step in source.steps[:-1]]
        raise error(f"the address of `{source}` and its pitches, {pitches} bytes, must be multiples of 16")
    if source in draft.safe_values:
        draft.safe_values[ready.tensor] = draft.safe_values[source]
    builder.emit(*ready.bindings, MapUpdate(ready.tensor, ready.condition, chosen, is_staged, loc=loc))
    builder.unnamed.add(ready.tensor)
    return Tile(ready.tensor)
