"""A memo of what tracing a function gave, which notices when something that it read has changed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Generic, TypeVar

from tilec.runtime.guards.facts import Fact, Test, conjunction
from tilec.runtime.guards.survey import Survey
from tilec.runtime.guards.tensors import TensorUses

Value = TypeVar("Value")

_MOST_STATES = 64  # for each key; each may keep tables alive
_NEVER = Fact(Test.NEVER, None)
_is_tracing = ContextVar("is_tracing", default=False)


class _Tally:
    """The latest fact about a variable that tracing itself changes, such as a counter or a log.

    All entries whose traces changed it share this, so that one's trace does not outdate the others. Any other change
    does.
    """

    def __init__(self, fact: Fact) -> None:
        self.fact = fact


_tallies: weakref.WeakValueDictionary[Hashable, _Tally] = weakref.WeakValueDictionary()  # by subject


class Entry(Generic[Value]):
    """What was traced for one key, with the function's surroundings in one state."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.value: Value | None = None
        self.holds: Callable[[], bool] = bool
        """Whether the surroundings are still so. It may say no when they are made of other, equal objects."""
        self.facts: list[Fact] = []
        self.changed: set[Hashable] = set()  # the subjects that its traces changed

    def watch(self, facts: list[Fact]) -> None:
        self.facts = facts
        self.holds = conjunction([self._shared(fact) if fact.subject in self.changed else fact for fact in facts])

    def _shared(self, fact: Fact) -> Fact:
        tally = _tallies.setdefault(fact.subject, _Tally(fact))
        tally.fact = fact
        return Fact(Test.SHARED, tally)


class Memo(Generic[Value]):
    """Entries by a key made of the function's arguments, and by the state of all else that tracing it can read.

    The objects in a key count among the surroundings.
    """

    def __init__(self, function: object, *, watches_tensors: bool = True) -> None:
        self._function, self._uses = function, TensorUses()
        self._recording = self._uses.recording if watches_tensors else contextlib.nullcontext
        self.latest: dict[Hashable, Entry[Value]] = {}
        self._by_state: dict[Hashable, dict[Hashable, Entry[Value]]] = {}

    def find(self, key: Hashable) -> Entry[Value]:
        """The entry for the present state. A new one has no value: give it one under `tracing`."""
        if (entry := self.latest.get(key)) is not None and entry.holds():
            return entry
        survey = Survey(self._function, key, self._uses)
        states = self._by_state.setdefault(key, {})
        entry = states.setdefault(survey.state, Entry(key))
        if len(states) > _MOST_STATES:
            states.pop(next(iter(states)), None)
        _end_broken_tallies(survey.facts)
        entry.watch(survey.facts)
        self.latest[key] = entry
        return entry

    @contextlib.contextmanager
    def tracing(self, entry: Entry[Value]) -> Iterator[None]:
        """Around the user's code, straight after `find`. What that code changes does not outdate the entry."""
        before = entry.facts
        _end_broken_tallies(before)
        token = _is_tracing.set(True)
        try:
            with self._recording():
                yield
        finally:
            _is_tracing.reset(token)
            entry.changed |= {fact.subject for fact in before if fact.test is not Test.NEVER and not fact.holds()}
            survey = Survey(self._function, entry.key, self._uses)
            entry.watch(survey.facts)
            earlier = list(self._by_state.get(entry.key, {}).items())
            states = {state: other for state, other in earlier if other is not entry}
            self._by_state[entry.key] = states | {survey.state: entry}


def _end_broken_tallies(facts: list[Fact]) -> None:
    """Outside a trace, a tally that does not hold was changed by other code."""
    if _is_tracing.get() or not _tallies:
        return
    for fact in facts:
        if (tally := _tallies.get(fact.subject)) is not None and not tally.fact.holds():
            tally.fact = _NEVER
            _tallies.pop(fact.subject, None)
