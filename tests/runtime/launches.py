"""A hand-written kernel that reports what the runtime gave its launch."""

from unittest import mock

import tilec
import tilec.language as T
from tilec.dtypes import int32
from tilec.ir.buffer import Buffer
from tilec.ir.expr import const
from tilec.ir.launch import COUNTER_SLOT, RESIDENT_BLOCKS, TILE_COUNTERS, Compiled, Launch
from tilec.runtime import variants

SOURCE = f"""
__device__ unsigned counters[{TILE_COUNTERS}];
extern "C" __global__ void probe(int* seen, volatile int* scratch, int resident, int slot) {{
  int* row = seen + 4 * blockIdx.x;
  scratch[blockIdx.x] = blockIdx.x;
  row[0] = resident;
  row[1] = slot;
  row[2] = scratch[blockIdx.x];
  row[3] = slot < 0 ? -1 : atomicInc(counters + slot, gridDim.x - 1);
}}
"""


def launch_probe(blocks=None, cluster=1, cooperative=False, rows=8):
    """Each block writes a row: the resident blocks, the counter's slot, its number by way of scratch, its ticket."""

    @T.prim_func
    def probe(Seen: T.Tensor((rows, 4), "int32")):
        with T.Kernel(1, threads=32):
            Seen[0, 0] = 0

    (seen,), loc = probe.program.params, probe.program.loc
    grid = RESIDENT_BLOCKS if blocks is None else const(blocks, int32)
    scratch = Buffer("scratch", (grid,), int32, "global", loc)
    launch = Launch(
        "probe", loc, (grid, const(1, int32), const(1, int32)), 1, 0, (seen, scratch, RESIDENT_BLOCKS, COUNTER_SLOT),
        frozenset({seen}), (), cluster=(cluster, 1, 1), cooperative=cooperative, scratch=(scratch,),
    )  # fmt: skip
    with mock.patch.object(variants, "_compile_program", return_value=Compiled(SOURCE, (), (launch,), (), (), ())):
        return tilec.compile(probe)
