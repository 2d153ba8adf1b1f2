"""From a seed to a program, and from a failing seed to the simplest program that fails in the same way."""

import contextlib
import functools
import random
import time

import hypothesis
from hypothesis.database import InMemoryExampleDatabase

from tests.fuzz.programs import programs

ENTROPY = 1 << 14  # bytes, far more than a program draws


def _test_of(function, strategy, database=None):
    settings = hypothesis.settings(
        database=database, phases=["reuse", "shrink"], suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False, verbosity=hypothesis.Verbosity.quiet, derandomize=False, deadline=None,
    )  # fmt: skip
    return settings(hypothesis.given(strategy)(function))


def _feed(test, seed):
    """Plain random bytes make every choice equally likely, where Hypothesis's own search would favour the first."""
    test.hypothesis.fuzz_one_input(random.Random(seed).randbytes(ENTROPY))


def source_of(seed, strategy=None):
    sources = []
    _feed(_test_of(lambda source: sources.append(source), programs() if strategy is None else strategy), seed)
    return sources[0]


class _Fails(Exception):
    pass


def shrunk(seed, fails, seconds, strategy=None):
    """The simplest source for which `fails` holds, of those that Hypothesis finds in so many seconds."""
    end, failing = time.monotonic() + seconds, []

    @functools.cache
    def verdict(source):
        return (not failing or time.monotonic() < end) and fails(source)

    def attempt(source):
        if verdict(source):
            failing.append(source)
            raise _Fails

    test = _test_of(attempt, programs() if strategy is None else strategy, InMemoryExampleDatabase())
    with contextlib.suppress(_Fails):
        _feed(test, seed)
    with contextlib.suppress(_Fails):
        test()
    return failing[-1]
