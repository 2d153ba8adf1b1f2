"""Hands the waits and signals of a semaphore to a spare warp of the producer's.

Each takes a round trip to L2, and a signal first waits for the block's stores to land. The consumers then only wait
and arrive on a pair of mbarriers. Legal if a wait and its signal stand in one block, and need nothing that only the
consumers know.

>>> from tests.passes import show
>>> show("relay_semaphores", '''
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[k * 64, 0], a)
...     T.gemm(a, a, acc, clear_accum=True)
...     T.semaphore_wait(I[k], C, bx)
...     T.atomic_add(C[k * 64, 0], acc)
...     T.semaphore_signal(I[k], C)
... ''', grid=2)
  for k in range(8):
    acquire a
    tma A to a
    commit a
    wait a
    wgmma acc = a @ a
    advance a
    release a
+   Relay:
      wait for I[k]
+     signal I[k]
+   wait semaphore
    parallel Atomic('add', C[k * 64 + i, j], acc[i, j])
-   signal I[k]
+   advance semaphore
+   release semaphore
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.slicing import escapes
from tilec.hardware.targets import WARPGROUP, Feature
from tilec.ir.context import Context
from tilec.ir.explicit import Semaphore
from tilec.ir.scheduled import ChannelOp, Relay, channels_of, has_wide_producer
from tilec.ir.stmt import Block, Stmt, replace_statements, walk
from tilec.schedule.channels import empty_channel, producers_view


def relay_semaphores(body: Block, context: Context) -> Block:
    semaphores = [stmt for stmt in walk(body) if isinstance(stmt, Semaphore)]
    if not semaphores or not channels_of(body):
        return body
    pairs = list(zip(semaphores[::2], semaphores[1::2], strict=False))
    taint, loc = producers_view(body, context), semaphores[0].loc
    obstacle = None
    if has_wide_producer(body) or context.target.has(Feature.TCGEN05) or not context.block.are_whole(WARPGROUP):
        obstacle = "the producer has no warp to spare"
    elif len(semaphores) % 2 or not all(_are_a_pair(*pair, body) for pair in pairs):
        obstacle = "each wait must be followed by its counter's signal, in the same loop or branch"
    elif any(taint.controls(stmt) or any(map(taint.in_value, stmt.expressions())) for stmt in semaphores):
        obstacle = "it depends on the block's own results"
    benefit = "a warp of the producer's waits and signals for the block"
    if not context.decide("relay_semaphores", loc, benefit, obstacle):
        return body
    channel = replace(empty_channel("semaphore", 1, loc), is_relayed=True)
    changes: dict[Stmt, Block] = {}
    for wait, signal in pairs:
        relay = Relay((replace(wait), replace(signal)), channel, loc=wait.loc)
        changes[wait] = relay, ChannelOp("wait", channel, loc=wait.loc)
        changes[signal] = tuple(ChannelOp(kind, channel, loc=signal.loc) for kind in ("advance", "release"))
    return replace_statements(body, changes)


def _are_a_pair(wait: Semaphore, signal: Semaphore, body: Block) -> bool:
    if wait.signals is None or signal.signals is not None or wait.counter != signal.counter:
        return False
    block = next(block for block in (body, *(inner for stmt in walk(body) for inner in stmt.blocks)) if wait in block)
    if signal not in block or any(index.reads_memory for index in wait.counter.args):
        return False
    return not escapes(block[block.index(wait) : block.index(signal)])
