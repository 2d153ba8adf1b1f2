"""Says how many neighbouring elements one atomic instruction can take."""

from __future__ import annotations

from tilec.dtypes import bfloat16, float16, float32
from tilec.hardware.targets import Feature, Target
from tilec.ir.stmt import Atomic


def atomic_width(stmt: Atomic, count: int, target: Target) -> int:
    """Of `count` that lie together. Only plain sums of floats in global memory have vector forms."""
    dtype = stmt.place.dtype.storage
    is_ordered = stmt.acquires or stmt.releases
    if stmt.kind != "add" or stmt.result is not None or is_ordered or stmt.place.buffer.scope != "global":
        return 1
    if target.has(Feature.WIDE_ATOMICS):
        return count if dtype in (float32, bfloat16, float16) else 1
    return min(count, 2) if dtype is float16 else 1
