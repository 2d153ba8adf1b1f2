"""Says from the intact kernel's trace, without the simulator's clocks, which mutants are still right and why.

A rule's docstring is its reason. It must hold wherever the mutated statement runs, in every warp.
"""

import collections
import itertools
import math
import re

from tests.mutation.traces import COLLECTIVES

BARRIERS = ("bar.sync", "barrier.sync", "barrier.cluster.wait")
RULES = []


def rule(opcode, *changes):
    def register(holds):
        RULES.append((opcode, changes, holds))
        return holds

    return register


def reason_for(mutant, trace):
    """Why the mutant is harmless, or None if it is really wrong."""
    for opcode, changes, holds in RULES:
        if re.match(opcode, mutant.opcode) and mutant.change.startswith(changes) and holds(mutant, trace):
            return holds.__doc__
    return None


def _is_mutated(event, mutant):
    return event.instruction.ptx_line in mutant.lines and event.instruction.opcode == mutant.opcode


def _runs(mutant, trace):
    """For each run of the statement: its warp's earlier events, latest first, the event, and the later ones."""
    for events in trace.values():
        for index, event in enumerate(events):
            if _is_mutated(event, mutant):
                yield events[:index][::-1], event, events[index + 1 :]


def _until(events, *prefixes):
    return list(itertools.takewhile(lambda event: not event.is_a(*prefixes), events))


def _others(events, mutant):
    return [event for event in events if not _is_mutated(event, mutant)]


def _waited(events):
    """A wait that passes in one phase has waited for the one before."""
    waits = (event for event in events if event.is_a("mbarrier.try_wait"))
    return {(barrier, phase - 1) for wait in waits for barrier, phase in wait.phases if phase}


def _awaited(trace):
    return _waited(itertools.chain(*trace.values()))


def _writes_by_threads(events):
    by_threads = [event for event in events if not event.is_a("cp.async.bulk.tensor", "cp.async.c")]
    return any(touch.writes and touch.is_shared for event in by_threads for touch in event.touches)


@rule(r"mbarrier\.try_wait", "removed")
def first_lap(mutant, trace):
    """The wait is for a stage that has not been used yet, so it always passes at once."""
    return all(phase == 0 for _, wait, _ in _runs(mutant, trace) for _, phase in wait.phases)


@rule(r"mbarrier\.try_wait", "removed")
def waited_already(mutant, trace):
    """The warp has just waited for the same phase. The second wait is there to keep ptxas from reordering."""
    return all(_waited([wait]) <= _waited(_others(earlier, mutant)) for earlier, wait, _ in _runs(mutant, trace))


@rule(r"mbarrier\.try_wait", "removed")
def implied_by_another_ring(mutant, trace):
    """The producer has waited on another ring for a release that each consumer makes later than this one."""
    arrivals = collections.defaultdict(list)
    for warp, events in trace.items():
        for index, event in enumerate(events):
            for phase in event.phases if event.is_a("mbarrier.arrive") else ():
                arrivals[phase].append((warp, math.inf if "expect_tx" in event.instruction.opcode else index))
    for earlier, wait, _ in _runs(mutant, trace):
        seen = [arrival for phase in _waited(_others(earlier, mutant)) for arrival in arrivals[phase]]
        for warp, index in (arrival for phase in _waited([wait]) for arrival in arrivals[phase]):
            if not any(other is warp and index < later < math.inf for other, later in seen):
                return False
    return True


@rule(r"mbarrier\.arrive", "removed", "repeated")
def last_release(mutant, trace):
    """The arrival frees a stage that is never filled again, so nothing waits for it."""
    return _awaited(trace).isdisjoint(phase for _, arrival, _ in _runs(mutant, trace) for phase in arrival.phases)


@rule(r"mbarrier\.init", "arrivals")
def unused_count(mutant, trace):
    """The mbarrier guards a tile that is filled only once, so nothing waits for its arrivals."""
    awaited = {barrier for barrier, _ in _awaited(trace)}
    return awaited.isdisjoint(barrier for _, init, _ in _runs(mutant, trace) for barrier, _ in init.phases)


@rule(r"fence\.mbarrier_init", "removed")
def released_anyway(mutant, trace):
    """The barrier that follows the fence releases all of the thread's writes, the mbarriers among them."""
    following = (next(e for e in later if e.is_a("bar.sync", "barrier")) for _, _, later in _runs(mutant, trace))
    return not any("relaxed" in barrier.instruction.opcode for barrier in following)


@rule(r"griddepcontrol\.wait", "removed")
def follows_the_producer(mutant, trace):
    """The warp touches global memory only after a tile has come from a warp that did wait for the previous kernel."""

    def waits_first(events):
        before = itertools.takewhile(lambda event: all(touch.is_shared for touch in event.touches), events)
        return any(phase for event in before if event.is_a("mbarrier.try_wait") for _, phase in event.phases)

    return all(waits_first(later) for _, _, later in _runs(mutant, trace))


@rule(r"fence\.proxy\.async", "removed")
def nothing_to_fence(mutant, trace):
    """Since its last proxy fence the warp has written no shared memory, and read none that TMA overwrites later."""
    return all(
        not _writes_by_threads(_until(earlier, "fence.proxy.async")) and not any(_overwrites(earlier, fence, trace))
        for earlier, fence, _ in _runs(mutant, trace)
    )


@rule(r"fence\.proxy\.async", "removed")
def reads_end_at_a_barrier(mutant, trace):
    """The fence covers only reads, and TMA overwrites them only after a release that follows a later barrier."""
    for earlier, fence, later in _runs(mutant, trace):
        if _writes_by_threads(_until(earlier, "fence.proxy.async")):
            return False
        after_barrier = later[len(_until(later, *BARRIERS)) :]
        releases = {phase for event in after_barrier if event.is_a("mbarrier.arrive") for phase in event.phases}
        if any(releases.isdisjoint(_waited(before)) for before in _overwrites(earlier, fence, trace)):
            return False
    return True


def _overwrites(earlier, fence, trace):
    """For each later TMA load into what a warp has read since its last fence, what its issuer has done until then."""
    by_threads = (event for event in _until(earlier, "fence.proxy.async") if not event.is_a("cp.async", "wgmma"))
    reads = [touch for event in by_threads for touch in event.touches if touch.is_shared]
    for events in trace.values():
        for index, event in enumerate(events):
            if event.is_a("cp.async.bulk") and event.time > fence.time:
                if any(touch.conflicts_with(read) for touch in event.touches for read in reads):
                    yield events[:index]


@rule(r"bar\.warp\.sync", "removed")
def lanes_meet_anyway(mutant, trace):
    """The warp barrier publishes no write, and stands next to an instruction at which the lanes meet anyway."""

    def meet_first(events):
        relevant = (
            e for e in events if e.is_a("mbarrier", "cp.async", *COLLECTIVES) or any(t.is_shared for t in e.touches)
        )
        return any(event.is_a(*COLLECTIVES) for event in itertools.islice(relevant, 1))

    return all(
        not _writes_by_threads(_until(earlier, "bar.warp.sync", *BARRIERS)) and any(map(meet_first, (earlier, later)))
        for earlier, _, later in _runs(mutant, trace)
    )


@rule(r"bar\.sync|barrier\.sync", "removed")
def nothing_to_separate(mutant, trace):
    """From the barrier before this one to the barrier after it, no warp needs what another does on its other side."""
    meetings = collections.defaultdict(list)
    for warp, events in trace.items():
        for number, (earlier, _, later) in enumerate(_runs(mutant, {warp: events})):
            others = _others(earlier, mutant)
            meetings[warp.block, number].append((_until(others, *BARRIERS), _until(later, *BARRIERS)))
    return not any(
        _depends(before, after)
        for sides in meetings.values()
        for (before, _), (_, after) in itertools.permutations(sides, 2)
    )


@rule(r"bar\.sync", "removed")
def last_turn(mutant, trace):
    """The warpgroup takes the turn that the last trip passed on, for tidiness, and then exits."""
    runs = _runs(mutant, trace)
    return all(not later and any(event.is_a("bar.arrive") for event in earlier) for earlier, _, later in runs)


def _depends(before, after):
    # A cp.async is a write at the wait that lands it, and also at its start for what came before.
    done = [touch for event in before if not event.is_a("cp.async.c") for touch in event.touches]
    coming = [touch for event in after if not event.is_a("cp.async.wait") for touch in event.touches]
    made = {barrier for event in before if event.is_a("mbarrier.init") for barrier, _ in event.phases}
    uses_mbarrier = any(barrier in made for event in after for barrier, _ in event.phases)
    is_handshake = any(event.is_a("bar.arrive") for event in (*before, *after))
    return uses_mbarrier or is_handshake or any(first.conflicts_with(second) for first in done for second in coming)


def _progress(events, family, starts, mutant=None):
    """At each event, how many of a family's operations are complete, and how many were so at the last barrier."""
    started = complete = published = 0
    groups = []
    for event in events:
        change = mutant.change if mutant and _is_mutated(event, mutant) else None
        if event.is_a(*starts):
            started += 1
        elif event.is_a(f"{family}.commit_group") and change != "removed":
            groups.append(started)
        elif event.is_a(f"{family}.wait_group") and change != "removed":
            pending = int(event.instruction.operands[0]) + (change is not None)
            complete = max([complete, *groups[: max(0, len(groups) - pending)]])
        elif event.is_a(*BARRIERS):
            published = complete
        yield complete, published


def _same_progress(mutant, trace, matters):
    family = mutant.opcode.partition(".commit_group")[0].partition(".wait_group")[0]
    starts = {"cp.async": ("cp.async.c" + kind for kind in "ag"), "wgmma": ["wgmma.mma_async"]}.get(family)
    starts = tuple(starts or (f"cp.async.bulk.tensor.{rank}d.global" for rank in range(1, 6)))
    for events in trace.values():
        intact, mutated = (list(_progress(events, family, starts, which)) for which in (None, mutant))
        differences = [event for event, old, new in zip(events, intact, mutated, strict=True) if old != new]
        if intact[-1][0] != mutated[-1][0] or any(map(matters, differences)):
            return False
    return True


@rule(r".*\.(wait|commit)_group", "removed", "groups")
def nothing_pending(mutant, trace):
    """With or without the change, each asynchronous operation is completed by the same wait."""
    return _same_progress(mutant, trace, lambda event: True)


@rule(r"cp\.async\.(wait|commit)_group", "removed", "groups")
def later_wait(mutant, trace):
    """A later wait and barrier cover the same copies before anything else touches shared memory."""
    return _same_progress(mutant, trace, lambda e: not e.is_a("cp.async") and any(t.is_shared for t in e.touches))
