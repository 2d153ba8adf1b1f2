"""A bounds test goes if it cannot fail, and only then."""

import itertools
import random

import numpy as np
import pytest

import tilec.language as T
from tests.backends.support import cuda
from tests.checking import Draw, Out, check
from tilec.ir.evaluate import evaluate, grid
from tilec.ir.expr import Var, all_of, le, lt, op
from tilec.ir.inequalities import Inequalities


def random_index(dice, variables, depth=2):
    if not depth:
        return dice.choice(variables) + dice.choice([0, 0, 1, -1, 3])
    x, y = (random_index(dice, variables, dice.randrange(depth)) for _ in range(2))
    n, divisor = dice.choice([2, 3, 4]), variables[0] + 1
    forms = x + y, x - y, x * n, x // n, x % n, op("min", x, y), op("max", x, y), x * y, x // divisor, x % divisor
    return dice.choice(forms)


def test_what_is_proved_holds_for_all_values():
    dice, proofs = random.Random(0), 0
    variables = [Var("n", lo=0), Var("m"), Var("b", lo=0, multiple=2), Var.counter("i", 4)]
    n, m, b, i = grid(variables, (9, 13, 6, 4)).values()
    values = dict(zip(variables, (n, m - 6, b * 2, i), strict=True))
    for _ in range(150):
        known = Inequalities()
        for var in variables[2:]:
            known.bind(var)
        sides = [random_index(dice, variables) for _ in range(4)]
        known.learn(facts := all_of([lt(*sides[:2]), le(*sides[2:])]))
        for (x, y), slack in itertools.product([*itertools.permutations(sides, 2), (variables[2], sides[1])], (0, 1)):
            if (goal := lt(x + slack, y)).variables and known.proves(goal):
                proofs += 1
                assert np.all(evaluate(goal, values) | ~evaluate(facts, values)), (facts, goal)
    assert proofs > 150


def tiles(blocks, promise=None):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n, 128)), Y: T.Tensor((n, 128))):
        with T.Kernel(blocks(n), threads=128) as b:
            if promise:
                T.assume(promise(n))
            for i, j in T.Parallel(8, 128):
                Y[b * 8 + i, j] = X[b * 8 + i, j] + 1

    return kernel


@pytest.mark.parametrize(
    ("blocks", "promise", "is_inside"),
    [
        (lambda n: n // 8, None, True),
        (lambda n: T.min(n // 8, 100), None, True),
        (lambda n: T.ceildiv(n, 8), lambda n: n % 8 == 0, True),
        (lambda n: 4, lambda n: n >= 32, True),
        (lambda n: T.ceildiv(n, 8), None, False),
        (lambda n: T.ceildiv(n, 8), lambda n: n % 4 == 0, False),
        (lambda n: T.max(n // 8, 1), None, False),
        (lambda n: 4, lambda n: n >= 31, False),
    ],
)
def test_the_grid_and_the_assumptions_bound_a_tile(blocks, promise, is_inside):
    assert ("< n" in cuda(tiles(blocks, promise)).replace("(long long)", "")) != is_inside


def test_loops_conditions_and_jumps_bound_an_index():
    n, heads = T.dynamic("n, heads")

    @T.prim_func
    def kernel(X: T.Tensor((n, heads)), Y: T.Tensor((n, heads)), Z: T.Tensor((n,))):
        with T.Kernel(n * heads, threads=32) as b:
            Y[b // heads, b % heads] = 1
            for k in T.serial(n // 2):
                Z[k] = X[k * 2 + 1, b % heads]
            if b + 2 >= n:
                T.thread_return()
            Z[b + 1] = 2

    text = cuda(kernel)
    assert text.count("if (") == 1 and "?" not in text


def picked_rows(promise):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n, 32)), Rows: T.Tensor((2,), "int32"), Y: T.Tensor((2, 2, 32))):
        with T.Kernel(2, threads=32) as b:
            row, t = Rows[b], T.get_thread_binding()
            if promise == "always":
                T.assume(row >= 0 and row < n)
            if b == 0:
                if promise == "in one block":
                    T.assume(row >= 0 and row < n)
                Y[b, 0, t] = X[row, t]
            for _ in T.serial(b):
                if promise == "in a loop":
                    T.assume(row >= 0 and row < n)
            Y[b, 1, t] = X[row, t]

    return kernel


@pytest.mark.parametrize(("promise", "tests"), [("always", 0), ("in a loop", 2), (None, 2)])
def test_an_assumption_about_a_loaded_value(promise, tests):
    assert cuda(picked_rows(promise)).count("row < n") == tests


def test_an_assumption_holds_only_where_its_line_runs(run):
    x = Draw().integers(3, 32, dtype="float32")
    expected = np.stack([[x[2], x[2]], np.zeros((2, 32))])
    check(run, "sm_80", picked_rows("in one block"), x, np.int32([2, 3]), Out(expected, initial=0))


def test_an_assumed_multiple_widens_an_access_at_a_loaded_offset():
    def program(step):
        @T.prim_func
        def kernel(X: T.Tensor((4096,), "float16"), Starts: T.Tensor((1,), "int32"), Y: T.Tensor((256,), "float16")):
            with T.Kernel(1, threads=32):
                start = Starts[0]
                T.assume(start % step == 0)
                T.copy(X[start], Y)

        return kernel

    assert "<uint4>(&X_in" in cuda(program(8)) and "<uint4>(&X_in" not in cuda(program(2))


def test_a_test_of_a_variable_does_not_outlive_its_value(run):
    @T.prim_func
    def kernel(Y: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=1):
            at = T.alloc_var("int32", init=2)
            if at >= 0 and at < 4:
                for _ in T.serial(4):
                    Y[at] = 7
                    at += 1

    check(run, "sm_80", kernel, Out(np.array([0, 0, 7, 7]), "int32", initial=0))


def test_a_role_knows_which_threads_it_has():
    @T.prim_func
    def main(X: T.Tensor((128,)), Y: T.Tensor((128,))):
        with T.Kernel(1, threads=384):
            with T.ws(1):
                Y[T.get_thread_binding() - 128] = X[255 - T.get_thread_binding()]

    (store,) = (line for line in cuda(main).splitlines() if "Y[" in line)
    assert "?" not in store and cuda(main).count("if (") == 1
