"""Which steps of an intact kernel's trace must come before which, and whether they still do without a statement.

The order is reachability in a graph, and takes nothing from the simulator's clocks. A warp counts as one thread.
"""

import collections
import functools
import graphlib
import itertools
from typing import NamedTuple

from tests.mutation.traces import BARRIERS

_LAUNCH = "launch"
_ASYNCHRONOUS_PROXY = (
    "cp.async.bulk.tensor",
    "clusterlaunchcontrol.try_cancel",
    "wgmma.mma_async",
    "tcgen05.mma",
    "tcgen05.cp",
)
_ASYNCHRONOUS = (*_ASYNCHRONOUS_PROXY, "tcgen05.ld", "tcgen05.st", "tcgen05.commit", "cp.async.mbarrier")
_SIGNALS = (
    "clusterlaunchcontrol.try_cancel",
    "mbarrier.arrive",
    "mbarrier.expect",
    "cp.async.bulk",
    "cp.async.mbarrier",
    "tcgen05.commit",
)
_SEMAPHORES = ("red.release", "ld.acquire")
_WAITS = ("mbarrier.try_wait", *BARRIERS)


class End(NamedTuple):
    event: object


class Need(NamedTuple):
    """A path must lead from `first` to `second`, by way of one node from each of the `stops`."""

    why: str
    first: object
    second: object
    stops: tuple = ()
    wait: object = None  # the wait that has this need, which lapses with it


def _end(event):
    return End(event) if event.is_a(*_ASYNCHRONOUS, *_WAITS) else event


def _signals(event):
    return event.phases if event.is_a(*_SIGNALS) else ()


def unmet_needs(trace, changed=frozenset(), made_plain=False):
    """What is left unordered if the `changed` events do nothing, or if they are commits that are `made_plain`."""
    gone = frozenset() if made_plain else changed
    graph = _Graph(_edges(trace, gone, changed - gone), gone)
    for need in _needs(trace):
        if need.wait not in gone and not graph.leads(need.first, need.stops, need.second):
            yield need


class _Graph:
    def __init__(self, edges, gone):
        self.nodes, self.gone = list(graphlib.TopologicalSorter(edges).static_order()), gone
        self.numbers = {node: number for number, node in enumerate(self.nodes)}
        self.ancestors, self._masks = {}, {}
        for node, number in self.numbers.items():
            self.ancestors[node] = functools.reduce(int.__or__, map(self.ancestors.get, edges[node]), 1 << number)

    def _mask(self, nodes):
        if nodes not in self._masks:
            self._masks[nodes] = sum(1 << self.numbers[node] for node in nodes - self.gone)
        return self._masks[nodes]

    def leads(self, first, stops, second):
        if not self.ancestors[second] >> self.numbers[first] & 1:
            return False
        candidates = self.ancestors[second] & self._mask(stops[-1]) if stops else 0
        while (latest := candidates.bit_length() - 1) >= self.numbers[first]:
            if self.leads(first, stops[:-1], self.nodes[latest]):
                return True
            candidates &= ~self.ancestors[self.nodes[latest]]
        return not stops


def _edges(trace, gone, plain):
    """Each node's predecessors. Besides events and their ends, the nodes are phases, meetings and blocks' exits."""
    edges = collections.defaultdict(list)
    for warp, events in trace.warps.items():
        previous = _LAUNCH
        for event in events:
            edges[event].append(previous)
            previous = _end(event) if event.is_a(*_WAITS) or event in plain else event
            if _end(event) is not event:
                edges[End(event)].append(event)
            for phase in _signals(event):
                edges[phase].append(_end(event))
            if event.meeting and event not in gone:
                if not event.is_a("barrier.cluster.wait"):
                    edges[event.meeting].append(event)
                if event.is_a(*BARRIERS):
                    edges[End(event)].append(event.meeting)
            if event.is_a("mbarrier.try_wait") and event not in gone:
                edges[End(event)] += [(barrier, phase - 1) for barrier, phase in event.phases if phase]
        edges[warp.block].append(previous)
        for operation, wait in _completions([event for event in events if event not in gone and event not in plain]):
            edges[_end(wait)].append(End(operation))
    releases = []
    for event in trace.events:  # a load that acquires a semaphore follows the sums that it saw
        if event.is_a("red.release"):
            releases.append(event)
        elif event.is_a("ld.acquire"):
            edges[event] += [release for release in releases if release.touches[0].cells == event.touches[0].cells]
    return edges


def _completions(events):
    """A warp's asynchronous operations, each with the event whose end follows its own."""
    for starts, wait in (
        (("tcgen05.ld",), "tcgen05.wait::ld"),
        (("tcgen05.st",), "tcgen05.wait::st"),
        (("tcgen05.mma", "tcgen05.cp", "tcgen05.commit"), "tcgen05.commit"),
    ):
        pending = []
        for event in events:
            if event.is_a(wait):
                yield from ((operation, event) for operation in pending)
                pending = []
            pending += [event] * event.is_a(*starts)
    for family, start in (("wgmma", "wgmma.mma_async"), ("cp.async.bulk", "cp.async.bulk.tensor")):
        groups = [[]]
        for event in events:
            if event.is_a(start) and not event.phases:
                groups[-1].append(event)
            elif event.is_a(f"{family}.commit_group"):
                groups.append([])
            elif event.is_a(f"{family}.wait_group"):
                while len(groups) > int(event.instruction.operands[0]) + 1:
                    yield from ((operation, event) for operation in groups.pop(0))


@functools.lru_cache(maxsize=1)
def _needs(trace):
    return [*_for_data(trace), *_for_mbarriers(trace), *_for_launch_and_exit(trace)]


def _conflicts(trace):
    """Pairs of events that touch a cell, of which one writes it and no write comes between them."""
    live = collections.defaultdict(list)
    for event in trace.events:
        for touch in event.touches:
            rivals = live[event.warp.block.cluster, touch.memory, True]
            readers = live[event.warp.block.cluster, touch.memory, False]
            for entries in (rivals, readers) if touch.writes else (rivals,):
                for entry in entries:
                    earlier, its_touch, cells = entry
                    if cells & touch.cells:
                        yield earlier, its_touch, event
                        entry[2] &= ~touch.cells if touch.writes else cells
                entries[:] = [entry for entry in entries if entry[2]]
            (rivals if touch.writes else readers).append([event, touch, touch.cells])


def _for_data(trace):
    for first, touch, second in _conflicts(trace):
        is_own = first.warp is second.warp
        if first is second or (is_own and first.chain and first.chain == second.chain):
            continue
        if first.is_a(*_SEMAPHORES) and second.is_a(*_SEMAPHORES):
            continue
        if is_own and first.is_a("tcgen05.cp") and second.is_a("tcgen05.mma"):
            continue
        if first.is_a("tcgen05.dealloc") and second.is_a("tcgen05.dealloc"):  # a pair frees its columns together
            continue
        if touch.space == "global" and touch.writes and first.instruction is second.instruction:
            if first.warp.block is not second.warp.block:  # at a ragged edge, both of a pair store the same tile
                continue
        yield Need("a wait", _end(first), second)
        if touch.space == "tensor":
            after = trace.all("tcgen05.fence::after", warp=second.warp)
            if first.is_a("tcgen05.mma") or not is_own:
                yield Need("a fence after the wait", _end(first), second, (after,))
            if not first.is_a("tcgen05.mma", "tcgen05.cp") and not is_own:  # an MMA's commit is its fence
                before = trace.all("tcgen05.fence::before", warp=first.warp)
                yield Need("a fence before the signal", first, second, (before, after))
        elif second.is_a(*_ASYNCHRONOUS_PROXY) and not first.is_a(*_ASYNCHRONOUS_PROXY):
            if touch.writes:
                yield Need("a proxy fence", first, second, (trace.all("fence.proxy.async"),))
            elif not is_own:  # an mbarrier's arrival can overtake the warp's reads
                returned = trace.all("fence.proxy.async", "bar.sync", "bar.arrive", "barrier", warp=first.warp)
                yield Need("the end of a read", first, second, (returned,))


def _for_mbarriers(trace):
    """A wait knows only a parity, so it and the signals around it must keep to the phases that are meant."""
    makers, signals, waits = {}, collections.defaultdict(list), collections.defaultdict(list)
    for event in trace.events:
        for barrier, phase in event.phases:
            if event.is_a("mbarrier.init"):
                makers[barrier] = event
            elif event.is_a("mbarrier.try_wait"):
                waits[barrier].append((event, phase))
            else:
                signals[barrier, phase].append(event)
    for (barrier, _), events in signals.items():
        yield from (Need("an initialised mbarrier", makers[barrier], event) for event in events)
    for barrier, passes in waits.items():
        for wait, phase in passes:  # it passed in `phase`, so it waited for the one before
            need = functools.partial(Need, wait=wait)
            older, awaited, current, newer = (signals.get((barrier, phase + n), ()) for n in (-2, -1, 0, 1))
            yield need("an initialised mbarrier", makers[barrier], wait)
            yield from (need("a wait that cannot pass a lap early", _end(signal), wait) for signal in older)
            for first, second in itertools.product(awaited, current):
                yield need("a phase that the next one's signals cannot end", _end(first), _end(second))
            if phase < barrier.phase:
                yield need("a wait before its parity returns", End(wait), (barrier, phase))
                yield from (need("a wait before its parity returns", End(wait), _end(signal)) for signal in newer)


def _for_launch_and_exit(trace):
    awaits_previous_kernel = trace.all("griddepcontrol.wait")
    for event in trace.events:
        if awaits_previous_kernel and any(touch.space == "global" for touch in event.touches):
            yield Need("the previous kernel", _LAUNCH, event, (awaits_previous_kernel,))
        blocks = {touch.memory.block for touch in event.touches if touch.is_shared}
        for block in blocks | {barrier.block for barrier, _ in event.phases}:
            yield Need("a block that is still there", _end(event), block)
