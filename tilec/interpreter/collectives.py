"""Shuffles, votes and their kin."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilec.interpreter.arithmetic import Value
from tilec.interpreter.lanes import Fault
from tilec.layout.fragment import Table

WARP = 32


def collective(name: str, args: Sequence[Value], threads: Table) -> Value:
    """The result in each of `threads`, which are the ones that take part. Each argument has an entry for each."""
    if name in ("block_count", "block_and", "block_or"):
        count = np.count_nonzero(args[0])
        return np.int32(count if name == "block_count" else count == len(threads) if name == "block_and" else count > 0)
    lane = threads % WARP
    # [thread, lane]: where that lane of the thread's warp stands in `threads`, or -1.
    positions = np.full((threads.max() // WARP + 1, WARP), -1)
    positions[threads // WARP, lane] = np.arange(len(threads))
    peers = positions[threads // WARP]
    if name == "activemask":
        return _bits(peers >= 0)
    named = (peers >= 0) & (args[0][:, None].astype(np.int64) >> np.arange(WARP) & 1 == 1)
    if name == "sync_warp":
        return np.int32(0)
    if name.startswith("shfl_"):
        source = peers[np.arange(len(threads)), _source_lane(name, lane, *(arg.astype(np.int64) for arg in args[2:]))]
        return np.where(source >= 0, args[1][source], args[1])
    if name in ("any", "all", "ballot"):
        ayes = _bits(named & (args[1][peers] != 0))
        return ayes if name == "ballot" else (ayes != 0 if name == "any" else ayes == _bits(named)).astype(np.int32)
    if name in ("match_any", "match_all"):
        pattern = np.ascontiguousarray(args[1]).view(f"u{args[1].itemsize}")
        alike = _bits(named & (pattern[peers] == pattern[:, None]))
        return alike if name == "match_any" else alike * (alike == _bits(named))
    raise Fault(f"the interpreter does not know the collective `{name}`")


def _bits(flags: Value) -> Value:
    return (flags << np.arange(WARP)).sum(axis=1).astype(np.uint32)


def _source_lane(name: str, lane: Table, operand: Table, width: Table) -> Value:
    first, operand = lane // width * width, operand % WARP
    if name == "shfl_idx":
        return first + operand % width
    if name == "shfl_up":
        return np.where(lane - operand >= first, lane - operand, lane)
    source = lane ^ operand if name == "shfl_xor" else lane + operand
    return np.where(source < first + width, source, lane)
