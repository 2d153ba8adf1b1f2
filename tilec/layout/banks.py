"""Shared-memory bank conflicts."""

from __future__ import annotations

from collections import Counter

from tilec.layout.fragment import Table
from tilec.layout.shared import LINE
from tilec.math import cdiv

BANKS = 32
BANK_BYTES = 4


def wavefronts(addresses: Table, width: int) -> tuple[int, int]:
    """(taken, ideal) for one warp whose lanes access `width` bytes at these byte addresses; negative ones sit out.

    Wide accesses are served 128 bytes at a time. Lanes that want the same word share it.

    >>> import numpy as np
    >>> wavefronts(np.arange(32) * 128, 4), wavefronts(np.arange(32) * 16, 16)
    ((32, 1), (4, 4))
    """
    lanes = LINE // max(width, BANK_BYTES)
    starts = addresses.tolist()
    parts = range(cdiv(width, BANK_BYTES))
    taken = ideal = 0
    for first in range(0, len(starts), lanes):
        words = {start // BANK_BYTES + part for start in starts[first : first + lanes] if start >= 0 for part in parts}
        if words:
            taken += max(Counter([word % BANKS for word in words]).values())
            ideal += 1
    return taken, ideal
