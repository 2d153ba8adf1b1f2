"""Shared-memory bank conflicts."""

from __future__ import annotations

import numpy as np

from tilec.layout.fragment import Table
from tilec.layout.shared import LINE

BANKS = 32
BANK_BYTES = 4


def wavefronts(addresses: Table, width: int) -> tuple[int, int]:
    """(taken, ideal) for one warp whose lanes access `width` bytes at these byte addresses; negative ones sit out.

    Wide accesses are served 128 bytes at a time. Lanes that want the same word share it.

    >>> wavefronts(np.arange(32) * 128, 4), wavefronts(np.arange(32) * 16, 16)
    ((32, 1), (4, 4))
    """
    lanes = LINE // max(width, BANK_BYTES)
    taken = ideal = 0
    for first in range(0, len(addresses), lanes):
        group = addresses[first : first + lanes]
        words = np.unique(group[group >= 0, None] // BANK_BYTES + np.arange(-(-width // BANK_BYTES)))
        if len(words):
            taken, ideal = taken + int(np.bincount(words % BANKS).max()), ideal + 1
    return taken, ideal
