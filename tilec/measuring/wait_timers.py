"""Puts a timer around every wait of a lowered kernel.

Each warp adds its cycles to a slot in global memory, with one `red` that nothing waits for. So the timers keep no
register alive between waits, and need no shared memory.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from tilec.backends.calls import Call, Comment, helper, pointer, run
from tilec.backends.lowering import Lowered
from tilec.dtypes import uint32, uint64
from tilec.errors import Loc, ResourceError
from tilec.explain.opcodes import assembly_of, calls_in
from tilec.explain.roles import Roles
from tilec.hardware.targets import MAX_THREADS, WARP
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Load, Var, is_op
from tilec.ir.scheduled import ChannelOp
from tilec.ir.stmt import Block, Jump, Let, Stmt, transform
from tilec.plan import Plan

ROWS, WARPS, SITES = 128, MAX_THREADS // WARP, 256  # the SMs take the rows in turn
CYCLE_BITS = 42  # of a slot; the bits above count the waits

_CLOCK = helper("""
    DEVICE unsigned read_clock() {
      unsigned now;
      asm volatile("mov.u32 %0, %%clock;" : "=r"(now) :: "memory");
      return now;
    }
""")
_ADD = helper(f"""
    // The address is worked out anew each time, and seems to depend on `clock`, or ptxas would keep it in registers.
    template <int SITE>
    DEVICE void add_to_timer(void* timers, unsigned long long amount, unsigned other_lanes, unsigned clock) {{
      asm volatile("{{ .reg .pred p; .reg .u32 row, n; .reg .u64 place; setp.eq.u32 p, %2, 0; "
                   "add.u32 row, %3, 1; clz.b32 row, row; shr.u32 row, row, 5; mov.u32 n, %%smid; add.u32 row, row, n; "
                   "and.b32 row, row, {ROWS - 1}; mov.u32 n, %%tid.x; mad.lo.u32 row, row, {WARPS * WARP}, n; "
                   "shr.u32 row, row, 5; mad.wide.u32 place, row, {SITES * 8}, %0; "
                   "@p red.global.add.u64 [place+%4], %1; }}"
                   :: "l"(timers), "l"(amount), "r"(other_lanes), "r"(clock), "n"(SITE * 8));
    }}
""")
_END_WAIT = helper(
    f"""
    template <int SITE> DEVICE void end_wait(void* timers, unsigned since) {{
      const unsigned cycles = read_clock() - since;
      unsigned below;
      asm volatile("mov.u32 %0, %%lanemask_lt;" : "=r"(below));
      add_to_timer<SITE>(timers, 1ull << {CYCLE_BITS} | cycles, __activemask() & below, cycles);
    }}
    """,
    _CLOCK,
    _ADD,
)
_MARK_LIFE = helper(
    f"""
    // The clock is subtracted at a warp's start and added at its end.
    template <int SITE, bool ENDS> DEVICE void mark_life(void* timers) {{
      unsigned long long now;
      unsigned lane;
      asm volatile("mov.u64 %0, %%clock64; mov.u32 %1, %%laneid;" : "=l"(now), "=r"(lane) :: "memory");
      add_to_timer<SITE>(timers, ENDS ? now : (1ull << {CYCLE_BITS}) - now, lane, now >> 32);
    }}
    """,
    _ADD,
)
_WAITS = {
    r"mbarrier\.(try|test)_wait": "mbarrier",
    r"ld\.acquire\.gpu": "the grid's barrier",
    r"__syncthreads": "the block's barrier",
    r"bar(rier)?\.sync": "a named barrier",
    r"barrier\.cluster\.wait": "the cluster's barrier",
    r"wgmma\.wait_group": "wgmma",
    r"tcgen05\.wait": "tensor memory",
    r"tcgen05\.alloc": "room in tensor memory",
    r"cp\.async\.bulk\.wait_group": "TMA stores",
    r"cp\.async\.wait_(group|all)": "cp.async",
    r"griddepcontrol\.wait": "the previous kernel",
    r"setmaxnreg\.inc": "registers",
}


@dataclass(frozen=True, eq=False)
class TimedKernel:
    entry: str
    roles: Roles
    life: int  # the site that holds each warp's whole time
    sites: dict[tuple[Loc, str], int]


class Timers:
    """Numbers the sites of all the kernels that are compiled under its `watch`."""

    def __init__(self) -> None:
        self.buffer = Buffer.new("timers", (ROWS, WARPS, SITES), uint64, "global")
        self.kernels: list[TimedKernel] = []
        self._used = 0

    def watch(self, plan: Plan, lowered: Lowered, context: Context) -> Lowered:
        loc, roles = context.kernel.loc, Roles(plan, context)
        self.kernels.append(kernel := TimedKernel(context.kernel.name, roles, self._new_site(loc), {}))
        timers, meanings = pointer(self.buffer[0, 0, 0]), {}
        for channel in {stmt.channel for stmt, _ in roles.statements() if isinstance(stmt, ChannelOp)}:
            names = ", ".join(f"`{tile.name}`" for tile in channel.tiles or [channel])
            meanings[channel.full] = f"the MMAs into {names}" if channel.is_accumulator else f"{names} to be filled"
            meanings[channel.empty] = f"a free stage of {names}"
            if channel.landed:
                meanings[channel.landed] = f"the loads of {names}"

        def mark(ends: bool) -> Stmt:
            return run(_MARK_LIFE(timers, template=f"{kernel.life}, {str(ends).lower()}"), loc)

        def timed(stmt: Stmt) -> Block:
            if isinstance(stmt, Jump) and stmt.kind == "return":
                return mark(True), stmt
            waits = () if stmt.blocks else (_waits_for(call, meanings) for call in calls_in((stmt,)))
            if (what := next(filter(None, waits), None)) is None:
                return (stmt,)
            if (stmt.loc, what) not in kernel.sites:
                kernel.sites[stmt.loc, what] = self._new_site(stmt.loc)
            since = Var("since", uint32)
            end = _END_WAIT(timers, since, template=kernel.sites[stmt.loc, what])
            return Let(since, _CLOCK(dtype=uint32), loc=stmt.loc), stmt, run(end, stmt.loc)

        body = (Comment("built with timers", loc=loc), mark(False), *transform(lowered.body, timed), mark(True))
        return replace(lowered, body=body)

    def _new_site(self, loc: Loc) -> int:
        if self._used == SITES:
            raise ResourceError(f"the program waits at more than {SITES} places, which is too many to time", loc)
        self._used += 1
        return self._used - 1


def _waits_for(call: Call, meanings: dict[Buffer, str]) -> str | None:
    words = [call.helper.name, *assembly_of(call)]
    what = next((what for pattern, what in _WAITS.items() if any(re.match(pattern, word) for word in words)), None)
    places = (arg.args[0] for arg in call.args if is_op(arg, "address"))
    if what == "mbarrier" and isinstance(barrier := next(places, None), Load):
        return meanings.get(barrier.buffer, f"the mbarrier `{barrier.buffer.name}`")
    return what
