"""Says from the intact kernel's trace, without the simulator's clocks, which mutants are still right and why.

A rule's docstring is its reason. It must hold wherever the mutated statement runs, in every warp.

Most rules ask a graph of that trace (orders.py) whether, without the statement, conflicting accesses are still ordered
and fenced, each wait still meets its own phase, and each block still outlives its work. They share the simulator's view
of the hardware: a warp's lanes meet at a shuffle, an election, an MMA, an ldmatrix or an access to tensor memory; lanes
that begin a wait together learn the same from it; one warp's wait for a wgmma covers its warpgroup; and only tensor
memory needs the tcgen05 fences.
"""

import itertools
import re

from tests.mutation.orders import unmet_needs
from tests.mutation.traces import BARRIERS, COLLECTIVES

_MEETINGS = ("bar.warp.sync", *BARRIERS, *COLLECTIVES)  # of a warp's lanes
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
    for events in trace.warps.values():
        for index, event in enumerate(events):
            if _is_mutated(event, mutant):
                yield events[:index][::-1], event, events[index + 1 :]


def _changed(mutant, trace):
    return frozenset(event for event in trace.events if _is_mutated(event, mutant))


def _still_ordered(mutant, trace):
    return not any(unmet_needs(trace, _changed(mutant, trace), made_plain=mutant.change == "plain arrival"))


def _until(events, *prefixes):
    return list(itertools.takewhile(lambda event: not event.is_a(*prefixes), events))


def _others(events, mutant):
    return [event for event in events if not _is_mutated(event, mutant)]


def _waited(events):
    """A wait that passes in one phase has waited for the one before."""
    waits = (event for event in events if event.is_a("mbarrier.try_wait"))
    return {(barrier, phase - 1) for wait in waits for barrier, phase in wait.phases if phase}


def _awaited(trace):
    return _waited(trace.events)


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
def implied_by_other_waits(mutant, trace):
    """Other waits and barriers already order all that this wait does."""
    return _still_ordered(mutant, trace)


@rule(r"tcgen05\.commit", "plain arrival")
def no_mma_to_await(mutant, trace):
    """Whoever waits for this commit needs no MMA to be over that another commit does not cover."""
    return _still_ordered(mutant, trace)


@rule(r"tcgen05\.wait::st", "removed")
def later_wait_for_stores(mutant, trace):
    """A later wait covers the same stores to tensor memory before anything needs them."""
    return _still_ordered(mutant, trace)


@rule(r"tcgen05\.fence", "removed")
def nothing_handed_over(mutant, trace):
    """No tensor memory changes hands across the tcgen05 fence, or another fence covers it too."""
    return _still_ordered(mutant, trace)


@rule(r"mbarrier\.arrive|tcgen05\.commit", "removed", "repeated")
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
    """The warp touches global memory, if at all, only after a signal from one that did wait for the previous kernel."""
    return _still_ordered(mutant, trace)


@rule(r"fence\.proxy\.async", "removed")
def nothing_to_fence(mutant, trace):
    """The proxy fence orders no access by a thread before one by TMA or an MMA, or another fence does so too."""
    return _still_ordered(mutant, trace)


def _concerns_lanes(event):
    """Whether it matters that some lanes may be ahead of others. What a tcgen05.mma touches, no lane does."""
    by_lanes = any(touch.is_shared for touch in event.touches) and not event.is_a("tcgen05.mma", "tcgen05.cp")
    return by_lanes or event.is_a("mbarrier", "cp.async", *_MEETINGS)


def _meet_first(events, *passed_over):
    relevant = (event for event in events if _concerns_lanes(event) and not event.is_a(*passed_over))
    return any(event.is_a(*_MEETINGS) for event in itertools.islice(relevant, 1))


@rule(r"bar\.warp\.sync", "removed")
def lanes_meet_anyway(mutant, trace):
    """The warp barrier publishes no write, and stands next to an instruction at which the lanes meet anyway."""
    for earlier, _, later in _runs(mutant, trace):
        # No barrier publishes a cp.async before its wait.
        done = [event for event in _others(earlier, mutant) if not event.is_a("cp.async.c")]
        if _writes_by_threads(_until(done, "bar.warp.sync", *BARRIERS)):
            return False
        # A wait for TMA's stores has nothing to tell the other lanes before the first store.
        if not any(event.is_a("cp.async.bulk.tensor", "cp.reduce") for event in done):
            done = [event for event in done if not event.is_a("cp.async.bulk.wait_group")]
        # No lane depends on another's earlier arrival, or needs another to begin a wait.
        if not (_meet_first(done, "mbarrier.arrive") or _meet_first(_others(later, mutant), "mbarrier.try_wait")):
            return False
    return True


@rule(r"bar\.warp\.sync", "removed")
def no_store_has_ended(mutant, trace):
    """The warp barrier passes on a wait for TMA's stores that leaves them all pending, and follows no other access."""
    for earlier, _, _ in _runs(mutant, trace):
        since = _until(_others(earlier, mutant), "bar.warp.sync", *BARRIERS)
        if not since or not since[0].is_a("cp.async.bulk.wait_group"):
            return False
        groups = sum(event.is_a("cp.async.bulk.commit_group") for event in earlier)
        if groups > int(since[0].instruction.operands[0]) or not all(x.is_a("cp.async.bulk", "elect") for x in since):
            return False
    return True


@rule(r"wgmma\.fence", "removed")
def sums_stay_with_wgmma(mutant, trace):
    """Since an earlier fence only wgmmas have had the sums: no thread computes on floats, or has stored a result."""
    if re.search(r"\b(add|sub|mul|fma|max)\.[\w.]*f32", mutant.ptx):
        return False
    for earlier, _, _ in _runs(mutant, trace):
        has_stored = any(touch.writes and touch.space == "global" for event in earlier for touch in event.touches)
        if has_stored or not any(event.is_a("wgmma.fence") for event in _others(earlier, mutant)):
            return False
    return True


@rule(r"bar\.warp\.sync", "removed")
def nobody_listens(mutant, trace):
    """Until the next barrier or its exit, the warp only waits, and makes arrivals that nothing waits for."""
    awaited = _awaited(trace)
    return all(
        event.is_a("mbarrier.try_wait") or (event.is_a("mbarrier.arrive") and awaited.isdisjoint(event.phases))
        for _, _, later in _runs(mutant, trace)
        for event in filter(_concerns_lanes, _until(_others(later, mutant), "bar.warp.sync", *BARRIERS))
    )


@rule(r"bar\.warp\.sync", "removed")
def next_barrier_publishes(mutant, trace):
    """Between the barriers on either side, the warp neither signals nor waits, and the two halves share no bytes."""
    for earlier, _, later in _runs(mutant, trace):
        before, after = (_until(_others(events, mutant), "bar.warp.sync", *BARRIERS) for events in (earlier, later))
        if any(event.is_a("mbarrier", "cp.", "tcgen05.mma", "tcgen05.commit", "wgmma") for event in before + after):
            return False
        first, second = ([t for event in half for t in event.touches if t.is_shared] for half in (before, after))
        if any(a.memory is b.memory and a.cells & b.cells for a, b in itertools.product(first, second)):
            return False
    return True


@rule(r"bar\.sync|barrier\.sync", "removed")
def nothing_to_separate(mutant, trace):
    """No warp needs what another does on the other side of the barrier, or other waits and barriers order it too."""
    changed = _changed(mutant, trace)
    meetings = {event.meeting for event in changed}
    all_stay_away = all(event in changed for event in trace.events if event.meeting in meetings)
    return all_stay_away and _still_ordered(mutant, trace)


@rule(r"bar\.sync", "removed")
def last_turn(mutant, trace):
    """The warpgroup takes the turn that the last iteration passed on, for tidiness, and then exits."""
    runs = _runs(mutant, trace)
    return all(not later and any(event.is_a("bar.arrive") for event in earlier) for earlier, _, later in runs)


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
    for events in trace.warps.values():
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
def landed_already(mutant, trace):
    """The producer waits, before it ends, for copies whose arrival on an mbarrier other warps have waited for."""
    awaited = _awaited(trace)
    for earlier, _, _ in _runs(mutant, trace):
        last = next((x for x in earlier if x.is_a("cp.async.ca", "cp.async.cg", "cp.async.mbarrier")), None)
        if last is None or not last.is_a("cp.async.mbarrier") or awaited.isdisjoint(last.phases):
            return False
    return True


@rule(r"cp\.async\.(wait|commit)_group", "removed", "groups")
def later_wait(mutant, trace):
    """A later wait and barrier cover the same copies before anything else touches shared memory."""
    return _same_progress(mutant, trace, lambda e: not e.is_a("cp.async") and any(t.is_shared for t in e.touches))
