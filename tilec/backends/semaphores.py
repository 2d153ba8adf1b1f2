"""Lowers the semaphores between blocks. Each warp waits and signals for itself, so neither needs a barrier."""

from __future__ import annotations

from tilec.backends import library
from tilec.backends.addresses import is_inside
from tilec.backends.calls import helper, pointer, run
from tilec.backends.state import Site
from tilec.hardware.targets import WARP
from tilec.ir.explicit import SIGNAL, Semaphore
from tilec.ir.expr import Expr, eq, lt, select
from tilec.ir.scheduled import Relay
from tilec.ir.stmt import Block, guarded, store
from tilec.math import cdiv

_WAIT = helper("""
    DEVICE void semaphore_wait(const void* counter, int least) {
      asm volatile("{ .reg .pred p; .reg .s32 now; AGAIN: ld.acquire.gpu.global.s32 now, [%0]; "
                   "setp.lt.s32 p, now, %1; @p bra.uni AGAIN; }" :: "l"(counter), "r"(least) : "memory");
    }
""")
_SIGNAL = helper("""
    DEVICE void semaphore_signal(void* counter, int share, int lane) {
      __syncwarp();
      asm volatile("{ .reg .pred p; setp.eq.s32 p, %2, 0; @p red.release.gpu.global.add.s32 [%0], %1; }"
                   :: "l"(counter), "r"(share), "r"(lane) : "memory");
    }
""")

# Not an assertion, whose call would make ptxas serialise the kernel's wgmmas.
_NO_COUNTER = helper("""
    // The counter lies outside its tensor, so nothing can signal it.
    DEVICE void semaphore_is_missing() { asm volatile("trap;"); }
""")


def lower_semaphore(stmt: Semaphore, site: Site, alone: bool = False) -> Block:
    """The warps' shares add up to one signal, unless one signals `alone`."""
    if stmt.signals is None:
        share = SIGNAL if alone else select(eq(site.warp, 0), SIGNAL + 1 - cdiv(site.threads.size, WARP), 1)
        call = _SIGNAL(pointer(stmt.counter), share, site.lane)
        return guarded(is_inside(stmt.counter), [run(call, stmt.loc)], stmt.loc)
    wait = run(_WAIT(pointer(stmt.counter), stmt.signals * SIGNAL), stmt.loc)
    in_vain = guarded(lt(0, stmt.signals), [run(_NO_COUNTER(), stmt.loc)], stmt.loc)
    return guarded(is_inside(stmt.counter), [wait], stmt.loc, in_vain)


def lower_relay(stmt: Relay, is_own_warp: Expr, site: Site) -> Block:
    """The warp lets the consumers go on once its wait is over, and signals once they have all arrived."""
    (wait, signal), channel, loc = stmt.body, stmt.channel, stmt.loc
    assert isinstance(wait, Semaphore) and isinstance(signal, Semaphore)
    phase = channel.phase[()]
    steps = (
        *lower_semaphore(wait, site),
        run(library.MBARRIER_ARRIVE(pointer(channel.full[0,]), eq(site.lane, 0)), loc),
        store(phase, phase ^ 1, loc),
        run(library.MBARRIER_WAIT(pointer(channel.empty[0,]), phase), loc),
        *lower_semaphore(signal, site, alone=True),
    )
    return guarded(is_own_warp, steps, loc)
