"""Software-pipelines a loop's GEMMs, so that tensor-core work runs on into the next iteration.

The last GEMM, with all that touches its accumulator, gets stage 1, and so runs beside the rest of the next iteration.
The option `rotate` decides this. It is legal if the dependence graph allows those stages. The steady state is then
list-scheduled. Where the loop holds only GEMMs, it is enough to free each tile an iteration late (`defer_release`).

>>> from tests.passes import show
>>> show("rotate_loops", '''
... T.clear(acc)
... for k in T.Pipelined(8, num_stages=2):
...     T.copy(A[k * 64, 0], a)
...     T.gemm(a, a, s, clear_accum=True)
...     T.copy(s, p)
...     T.copy(B[k * 64, 0], b)
...     T.gemm(p, b, acc)
... ''')
- for k in range(8):
  acquire a
  tma A to a
  commit a
  wait a
  wgmma s = a @ a
  advance a
  release a
  parallel p[i, j] = float16(s[i, j])
+ for k in range(7):
    acquire b
    tma B to b
    commit b
    wait b
    wgmma acc += p @ b, from 0 if k == 0
+   acquire a
+   tma A to a
+   commit a
+   wait a
+   wgmma s = a @ a
    advance b
    release b
+   advance a
+   release a
+   parallel p[i, j] = float16(s[i, j])
+ acquire b
+ tma B to b
+ commit b
+ wait b
+ wgmma acc += p @ b
+ advance b
+ release b
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dependence import Graph, dependence_graph
from tilec.analysis.liveness import Liveness
from tilec.analysis.slicing import escapes
from tilec.hardware.registers import consumer_registers
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import lt
from tilec.ir.scheduled import Channel, ChannelOp, TensorCopy, Wait, WarpStore
from tilec.ir.stmt import (
    Barrier,
    Block,
    For,
    Gemm,
    Stmt,
    guarded,
    touched,
    transform,
    walk,
)
from tilec.schedule.pipelining.expand import Stages, broken_dependence, expand
from tilec.schedule.pipelining.prefetch import first_prefetched


def rotate_loops(body: Block, context: Context) -> Block:
    def rule(loop: Stmt) -> Block:
        if not isinstance(loop, For) or escapes(loop.body) or not any(isinstance(s, ChannelOp) for s in loop.body):
            return (loop,)
        gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm) and stmt.is_asynchronous]
        operands = {buffer for gemm in gemms for buffer in touched([gemm]) if buffer.scope == "fragment"}
        if not gemms:
            return (loop,)
        if all(stmt in gemms or operands.isdisjoint(touched([stmt])) for stmt in loop.body):
            return _release_late(loop, context) if any(gemm.queue for gemm in gemms) else (loop,)
        return _rotate(loop, gemms, context) if len(gemms) > 1 else (loop,)

    return transform(body, rule)


def _release_late(loop: For, context: Context) -> Block:
    releases = [s for s in loop.body if isinstance(s, ChannelOp) and s.kind == "release"]
    channels = [s.channel for s in walk(loop.body) if isinstance(s, ChannelOp) and s.kind == "release"]
    late = {s.channel: s for s in releases if s.channel.stages > 1 and channels.count(s.channel) == 1}
    benefit = "one K step stays in flight: each stage is freed an iteration late"
    if not context.decide("defer_release", loop.loc, benefit, None if late else "that needs two stages or more"):
        return (loop,)
    body: list[Stmt] = []
    for stmt in (stmt for stmt in loop.body if stmt not in late.values()):
        if isinstance(stmt, ChannelOp) and stmt.kind == "advance" and stmt.channel in late:
            body += guarded(lt(0, loop.var), [late[stmt.channel]], stmt.loc)
        body.append(stmt)
    return replace(loop, body=tuple(body)), *guarded(lt(0, loop.extent), map(replace, late.values()), loop.loc)


def _rotate(loop: For, gemms: list[Gemm], context: Context) -> Block:
    stages = _last_gemm_a_stage_later(loop.body, gemms[-1].c.buffer)
    needed = Liveness((loop,), context).registers([loop])
    budget = consumer_registers(context.kernel.threads)
    doubt = f"it would need about {needed} registers, and a thread has {budget}" if needed > budget else None
    benefit = f"the GEMM of line {gemms[-1].loc.line} runs under the next iteration"
    if not context.decide("rotate", loop.loc, benefit, _obstacle(loop, stages, context), doubt):
        return (loop,)
    return expand(loop, stages, lambda steady: _list_scheduled(dependence_graph(steady, context)))


def _channel_of(stmt: Stmt) -> Channel | None:
    return stmt.channel if isinstance(stmt, ChannelOp | TensorCopy) else None


def _last_gemm_a_stage_later(body: Block, accumulator: Buffer) -> Stages:
    """Stage 1 has all that touches the accumulator, and the channels of the tiles that those statements read."""
    users = [stmt for stmt in body if accumulator in touched([stmt])]
    tiles = touched(users).keys()
    stages = {}
    for stmt in body:
        channel = _channel_of(stmt)
        feeds_a_user = channel is not None and not tiles.isdisjoint(channel.tiles)
        stages[stmt] = 1 if stmt in users or feeds_a_user else 0
    return stages


def _obstacle(loop: For, stages: Stages, context: Context) -> str | None:
    if not any(isinstance(stmt, Gemm) and stages[stmt] == 0 for stmt in loop.body):
        return "no other GEMM is left to run beside the last one"
    if copy := first_prefetched(loop.body):
        return (
            f"the cp.async of line {copy.loc.line} needs a barrier in each iteration; a box that TMA can load would not"
        )
    if store := next((stmt for stmt in walk(loop.body) if isinstance(stmt, WarpStore)), None):
        return f"the warp stores of line {store.loc.line} wait within each iteration; warp_stores=False would not"
    if wait := next((stmt for stmt in walk(loop.body) if isinstance(stmt, Wait | Barrier)), None):
        return f"line {wait.loc.line} needs a barrier or a wait in each iteration"
    return broken_dependence(dependence_graph(loop.body, context), stages)


def _list_scheduled(graph: Graph) -> Block:
    """GEMMs as early as their inputs allow, the readiest first. The rest follows in the order in which they finish."""
    statements, ancestors = graph.statements, graph.ancestors

    def work_before(gemm: Stmt) -> int:
        return sum(_channel_of(stmt) is None for stmt in ancestors[gemm])

    order: list[Stmt] = []
    for gemm in sorted((stmt for stmt in statements if isinstance(stmt, Gemm)), key=work_before):
        order += [stmt for stmt in statements if (stmt is gemm or stmt in ancestors[gemm]) and stmt not in order]
    issued = [stmt for stmt in order if isinstance(stmt, Gemm)]

    def last_awaited(stmt: Stmt) -> int:
        return max((number for number, gemm in enumerate(issued) if gemm in ancestors[stmt]), default=-1)

    return (*order, *sorted((stmt for stmt in statements if stmt not in order), key=last_awaited))
