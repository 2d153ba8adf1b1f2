"""From a seed to a program, and from a failing seed to the simplest program that fails in the same way.

A generator is a function of `below`, which gives it each of its choices as a number below a bound.
"""

import contextlib
import functools
import random
import time

import hypothesis
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from tests.fuzz.programs import program

ENTROPY = 1 << 14  # bytes, far more than a program draws


def _bytes_of(seed):
    return random.Random(seed).randbytes(ENTROPY)


def source_of(seed, generator=program):
    """Every choice is equally likely, where Hypothesis's search would favour the first, and a seed keeps its program.

    The bytes are read as `fuzz_one_input` reads them, so that Hypothesis can take over from here.
    """
    stream = iter(_bytes_of(seed))

    def below(bound):
        bits = (bound - 1).bit_length()
        while (value := int.from_bytes(bytes(next(stream) for _ in range(-(-bits // 8)))) % (1 << bits)) >= bound:
            pass
        return value

    return generator(below)


@st.composite
def sources(draw, generator):
    return generator(lambda bound: draw(st.integers(0, bound - 1)))


class _Fails(Exception):
    pass


class _OutOfTime(BaseException):
    """Hypothesis lets it through, where it would go on to shrink an `Exception`."""


def shrunk(seed, fails, seconds, generator=program):
    """The simplest source for which `fails` holds, of those that Hypothesis finds in so many seconds."""
    end, failing = time.monotonic() + seconds, [source_of(seed, generator)]

    verdict = functools.cache(fails)

    @hypothesis.settings(
        database=InMemoryExampleDatabase(), phases=["reuse", "shrink"], deadline=None, derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck), verbosity=hypothesis.Verbosity.quiet,
    )  # fmt: skip
    @hypothesis.given(sources(generator))
    def attempt(source):
        if time.monotonic() > end:
            raise _OutOfTime
        if verdict(source):
            failing.append(source)
            raise _Fails

    with contextlib.suppress(_Fails, _OutOfTime):
        try:
            attempt.hypothesis.fuzz_one_input(_bytes_of(seed))
        except _Fails:
            attempt()
    return failing[-1]
