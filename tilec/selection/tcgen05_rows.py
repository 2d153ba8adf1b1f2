"""Whether two warpgroups should each have 128 rows of every tcgen05 GEMM, as FlashAttention-4's two query tiles do."""

from __future__ import annotations

from tilec.hardware.targets import WARPGROUP
from tilec.ir.context import Context
from tilec.ir.scaled import scaling_of
from tilec.ir.stmt import LOOPS, Block, Gemm, Parallel, Reduce, Scan, touched, walk
from tilec.layout.tmem import LANES

PARTS = 2


def wants_split_rows(body: Block, context: Context) -> bool:
    """It pays where threads and GEMMs wait for each other in a loop, since the halves then fill each other's gaps."""
    if context.options.split_rows:
        return True
    for loop in (stmt for stmt in walk(body) if isinstance(stmt, LOOPS)):
        sums = {stmt.c.buffer for stmt in loop.body if isinstance(stmt, Gemm)}
        if not sums.isdisjoint(touched(stmt for stmt in loop.body if isinstance(stmt, Parallel | Reduce | Scan))):
            return True
    return False


def rows_obstacle(body: Block, context: Context) -> str | None:
    gemms = [stmt for stmt in walk(body) if isinstance(stmt, Gemm)]
    if context.kernel.threads != PARTS * WARPGROUP or any(gemm.mnk[0] != PARTS * LANES for gemm in gemms):
        return f"each of two warpgroups needs {LANES} rows of every GEMM; use {PARTS * LANES} rows and as many threads"
    if other := next((gemm for gemm in gemms if scaling_of(gemm) or gemm.b.buffer.scope != "shared"), None):
        return f"the GEMM of line {other.loc.line} has block scales, or its B in a fragment"
    return None
