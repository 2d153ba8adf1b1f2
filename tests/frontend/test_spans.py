"""Loops and slices whose bounds lie further apart than an int32 can count."""

import itertools
import warnings

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.frontend import tracing
from tilec.autotuner import digests
from tilec.frontend import buffers, loops
from tilec.options import Options

LOW, HIGH, FAR = -(2**31), 2**31 - 1, 2**30 + 5
ENDS = [LOW, -FAR, -3, 0, 5, FAR, HIGH]
PAIRS = np.array(list(itertools.product(ENDS, ENDS)), "int32")
VISITS = 6


def visitor(step, start_of):
    """Notes the first values of a loop. A step of None is loaded."""

    @T.prim_func
    def visit(Pairs: T.Tensor(PAIRS.shape, "int32"), Step: T.Tensor((1,), "int32"), Seen: T.Tensor((49, 6), "int64")):
        with T.Kernel(len(PAIRS), threads=1) as n:
            count = T.alloc_var("int32")
            for i in T.serial(start_of(Pairs[n, 0], T.max), Pairs[n, 1], Step[0] if step is None else step):
                assert i.dtype == "int32"
                Seen[n, count] = i
                count += 1
                if count == VISITS:
                    break

    return visit


STARTS = {"any": lambda x, _: x, "not negative": lambda x, larger: larger(x, 0), "constant": lambda *_: 7}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("step", [1, -1, 2**29, -(2**29), None])
def test_a_loop_is_pythons_range(run, step, start):
    program = visitor(step, STARTS[start])
    kernel = tilec.compile(program, target="sm_80")
    for by in [step] if step else [3, HIGH, LOW]:
        wanted = [[*range(STARTS[start](a, max), b, by)[:VISITS], *[-77] * VISITS][:VISITS] for a, b in PAIRS.tolist()]
        for runner, subject in ((tracing.run, program), (run, kernel)):
            seen = tracing.poisoned((len(PAIRS), VISITS), "int64")
            runner(subject, PAIRS, np.array([by], "int32"), seen)
            assert seen.tolist() == wanted


def copier(start_of, is_named=True):
    @T.prim_func
    def copy(Ends: T.Tensor((2,), "int32"), A: T.Tensor((32,)), B: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((16,), "float32")
            T.fill(tile, -1)
            start, stop = start_of(Ends[0], T.max), Ends[1]
            T.copy(A[start:stop], tile[0 : stop - start if is_named else 16])
            T.copy(tile, B[0])
            T.fill(B[start : stop if is_named else Ends[1]], 3)

    return copy


@pytest.mark.parametrize("start", STARTS)
def test_a_slice_that_ends_long_before_it_starts_is_empty(run, start):
    @T.prim_func
    def fill(Ends: T.Tensor((2,), "int32"), A: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            T.fill(A[STARTS[start](Ends[0], T.max) : Ends[1]], 3)

    for ends, filled in (((7, LOW), []), ((7, 11), [7, 8, 9, 10])):
        a = np.zeros(32, "float32")
        run(tilec.compile(fill, target="sm_80"), np.array(ends, "int32"), a)
        assert np.flatnonzero(a).tolist() == filled


@pytest.mark.parametrize("start", STARTS)
def test_such_a_slice_is_as_long_as_the_programs_own_difference(start):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        program = copier(STARTS[start])
    a, b = tracing.integers(32), np.zeros(32, "float32")
    tracing.run(program, np.array([7, 11], "int32"), a, b)
    assert b.tolist() == [*a[7:11], *[-1] * 3, *[3] * 4, *[-1] * 5, *[0] * 16]


@pytest.mark.filterwarnings("ignore:T.copy moves")
@pytest.mark.parametrize("start", STARTS)
def test_stored_tunings_know_such_programs_by_their_plain_spans(monkeypatch, start):
    def programs():
        made = [visitor(step, STARTS[start]) for step in (1, -1, 128, None)]
        return [each.program for each in (*made, copier(STARTS[start]), copier(STARTS[start], False))]

    guarded = programs()
    for module in (loops, buffers):
        monkeypatch.setattr(module, "span_of", lambda start, stop, *_, **__: stop - start)
    for new, plain in zip(guarded, programs(), strict=True):
        assert digests.fingerprint(new, Options()) != digests.fingerprint(plain, Options())
        assert digests.fingerprint(digests.unguarded(new), Options()) == digests.fingerprint(plain, Options())
