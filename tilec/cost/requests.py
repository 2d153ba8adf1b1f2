"""What a load costs an SM's TMA unit, and how many SMs a launch of clusters can fill, as read from GEMMs on an H200."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilec.cost.rates import FITTED
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, as_int
from tilec.layout.shared import LINE

# For each 128 bytes that it fetches, by the alignment of the rows. With multicast only the SM that fetches pays.
_CYCLES_A_LINE = {16: 4.1, 32: 2.9, 64: 2.6}
# By the size of a cluster, the share of the SMs that it can count on. A cluster lies within one GPC, of 16 or 18 SMs.
FILLED = {2: 1, 3: 0.887, 4: 0.91, 6: 0.73, 8: 0.85}


def row_alignment(tensor: Buffer, value_of: Callable[[Expr], int | None] = as_int) -> int:
    """In bytes, up to a cache line. A pitch whose value is not known counts as aligned."""
    return math.gcd(LINE, *((value_of(step) or 0) * tensor.dtype.bytes for step in tensor.steps[:-1]))


def fetch_cycles(nbytes: float, alignment: int) -> float:
    return nbytes * max(_CYCLES_A_LINE.get(alignment, 0) / LINE, 1 / FITTED.port)


def filled_sms(sms: int, cluster: int) -> int:
    """
    >>> [filled_sms(132, cluster) for cluster in (1, 2, 4, 8)]
    [132, 132, 120, 112]
    """
    return max(int(sms * FILLED.get(cluster, 1)) // cluster, 1) * cluster
