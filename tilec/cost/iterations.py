"""The cycles that one iteration of a loop takes, with its statements in a given order.

The block is taken to run in step: its threads do one thing at a time, while the tensor cores work through their queue.
Warpgroups that drift apart hide more than that, so this ranks orders and promises no time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TypeGuard

import numpy as np

from tilec.analysis.dependence import Graph
from tilec.cost.counting import WorkCounter, decodes_pairs
from tilec.cost.rates import FITTED, rates_of
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.scheduled import Channel, ChannelOp, channel_of
from tilec.ir.stmt import Gemm, Parallel, Stmt, touched, written

_SETTLING, _TIMED = 4, 12  # iterations


class OperationCycles:
    """Call it for the cycles for which a statement keeps its unit busy."""

    def __init__(self, context: Context) -> None:
        self._counter = WorkCounter(context, rates_of(context.target), {})
        self._known: dict[Stmt, float] = {}

    def __call__(self, stmt: Stmt) -> float:
        if stmt not in self._known:
            amounts: defaultdict[object, float] = defaultdict(float)
            for (_, what), amount in self._counter.tally((stmt,)).items():
                amounts[what] += float(np.mean(amount))
            if isinstance(stmt, Parallel) and decodes_pairs(stmt):  # one warp waits on its loads and its own results
                amounts["issue"] *= 2
            by_threads = max(FITTED.issue * amounts["issue"], amounts["special"], amounts["shared"])
            self._known[stmt] = amounts["tensor"] or by_threads + FITTED.sync * amounts["syncs"]
        return self._known[stmt]


def iteration_cycles(graph: Graph, cycles: Callable[[Stmt], float], held: Collection[Channel] = ()) -> float:
    """`graph` is that of the steady state. The consumers enter it with one stage of each `held` channel taken."""
    awaited = _awaited(graph)
    # Its stage is freed, or its registers set again, before the iteration ends.
    changed = {buffer for buffer in written(graph.statements) if buffer.scope == "fragment"}
    ending = {gemm for stmt in graph.statements if isinstance(stmt, ChannelOp) for gemm in awaited[stmt]}
    ending |= {stmt for stmt in graph.statements if _is_running(stmt) and changed & {*stmt.register_operands}}

    clock = tensor_cores = settled = 0.0
    done: defaultdict[Stmt, float] = defaultdict(float)
    freed: defaultdict[Channel, list[float]] = defaultdict(list)
    taken: defaultdict[Channel, int] = defaultdict(int)
    nbytes: dict[Channel, int] = {}
    for iteration in range(_SETTLING + _TIMED):
        settled = clock if iteration == _SETTLING else settled
        for stmt in graph.statements:
            ready = max([clock, *(done[gemm] for gemm in awaited[stmt])])
            match stmt:
                case ChannelOp(kind="acquire"):
                    nbytes[stmt.channel] = stmt.nbytes
                case ChannelOp(kind="release"):  # it sinks to where it holds nothing up
                    freed[stmt.channel].append(ready)
                case ChannelOp(kind="wait", channel=channel):
                    lap = taken[channel] + (channel in held) - channel.stages
                    taken[channel] += 1
                    if lap >= 0:
                        clock = max(clock, freed[channel][lap] + FITTED.latency + nbytes[channel] / FITTED.port)
                case Gemm():
                    done[stmt] = tensor_cores = max(ready, tensor_cores) + cycles(stmt)
                    clock = ready if stmt.is_asynchronous else tensor_cores
                case _:
                    clock = ready + (0 if channel_of(stmt) else cycles(stmt))
        clock = max([clock, *(done[gemm] for gemm in ending)])
    return (clock - settled) / _TIMED


def _is_running(stmt: Stmt) -> TypeGuard[Gemm]:
    return isinstance(stmt, Gemm) and stmt.is_asynchronous


def _awaited(graph: Graph) -> defaultdict[Stmt, set[Stmt]]:
    """For each statement, the GEMMs that must be over before it."""
    awaited: defaultdict[Stmt, set[Stmt]] = defaultdict(set)
    for edge in graph.edges:
        if _is_running(edge.source) and isinstance(edge.value, Buffer) and edge.value.scope != "local":
            is_chained = isinstance(edge.sink, Gemm) and edge.sink.c.buffer is edge.source.c.buffer is edge.value
            if not is_chained and not channel_of(edge.sink):
                awaited[edge.sink].add(edge.source)
    for stmt in graph.statements:
        if isinstance(stmt, ChannelOp) and stmt.kind == "release":
            gemms = filter(_is_running, graph.ancestors[stmt])
            awaited[stmt].update(gemm for gemm in gemms if not touched([gemm]).keys().isdisjoint(stmt.channel.tiles))
    return awaited
