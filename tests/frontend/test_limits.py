"""Past a limit a program is refused at its line, and just below it, it compiles and is right."""

import itertools

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Out, check, refused
from tilec.frontend import limits

X = np.arange(1, 601, dtype="float32")


def program(body, *args, threads=32):
    @T.prim_func
    def main(A: T.Tensor(X.shape), B: T.Tensor(X.shape)):
        with T.Kernel(1, threads=threads):
            body(A, B, *args)

    return main


@T.macro
def large_tile(A, B, allocate):
    T.clear(allocate((1 << 14, 1 << 14), "float32"))


@T.macro
def endless(A, B):
    for _ in itertools.count():
        B[0] = 1


@T.macro
def unrolled(A, B):
    for i in T.unroll(10_000):
        for j in T.unroll(10_000):
            B[i] += A[j]


@T.macro
def recursive(A, B):
    recursive(B, A)


@T.macro
def nested(A, B, loops, terms):
    for _ in T.serial(T.int32(A[0])):
        if loops > 1:
            nested(A, B, loops - 1, terms)
        else:
            B[0] += sum(A[n] for n in range(terms))


def doubling(A, B):
    x = A[0]
    for _ in range(60):
        x = x * x
    B[0] = x


@pytest.mark.parametrize(
    ("body", "args", "line", "words"),
    [
        (large_tile, [T.alloc_fragment], "allocate(", "524,288 elements"),
        (large_tile, [T.alloc_local], "allocate(", "524,288 elements"),
        (endless, [], "B[0] = 1", "8,192 statements"),
        (unrolled, [], "for j", "65,536 copies"),
        (recursive, [], "recursive(B, A)", "64 deep"),
        (nested, [60, 1], "T.serial", "48 deep"),
        (nested, [1, 500], "sum(", "160 deep"),
        (doubling, [], "x * x", "20,000 operations"),
    ],
)
def test_a_program_past_a_limit_is_refused(body, args, line, words):
    with refused(line, words):
        program(body, *args)


def test_the_deepest_formula_in_the_deepest_loops(run):
    terms, expected = limits.FORMULA_DEPTH.most - 4, np.zeros_like(X)
    expected[0] = X[:terms].sum()
    check(run, "sm_80", program(nested, limits.NESTING.most, terms, threads=1), X, Out(expected, initial=0))


def test_more_accesses_than_are_kept_pending_are_still_ordered(run):
    @T.macro
    def reversing(A, B):
        tile, lane = T.alloc_shared((600,), "float32"), T.get_thread_binding()
        for first in tuple(range(0, 600, 2)):
            if lane % 32 == 0:
                tile[first + lane // 32] = A[first + lane // 32]
        for i in T.Parallel(600):
            B[i] = tile[599 - i]

    check(run, "sm_80", program(reversing, threads=64), X, Out(X[::-1]))
