"""Approximate instructions against the error bounds of the PTX ISA and of CUDA's math library, also on the GPU."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.sim.test_arithmetic import execute
from tilec.errors import TilecWarning

COUNT = 4096


def ulp(value):
    return np.ldexp(1.0, np.frexp(value)[1] - 24)


def sine_bound(x, _):
    return np.where(np.abs(x) <= math.tau, 2**-20.4, 2**-14.7)


def uniform(low, high):
    return lambda rng: rng.uniform(low, high, COUNT)


def positive(rng):
    return np.exp2(rng.uniform(-1, 1, COUNT) * rng.choice([1, 60], COUNT))


def angles(rng):
    return rng.uniform(-math.pi, math.pi, COUNT) * rng.choice([2, 100], COUNT)


POWERS = [2.0**n for n in range(-120, 120, 2)]
ENDS = [0.0, -0.0, math.inf, -math.inf, math.nan]
THREE_TENTHS = float(np.float32(0.3))
# The function, its operands, the bound at an operand and its value, and the operands whose values are exact.
INSTRUCTIONS = {
    "ex2.approx.f32 %0": (np.exp2, uniform(-30, 30), lambda x, y: 2.5 * ulp(y), [*ENDS, *range(-126, 128)]),
    "lg2.approx.f32 %0": (np.log2, positive, lambda x, y: 2**-22 * np.maximum(np.abs(y), 1), [*ENDS, *POWERS[60:], -1]),
    "sin.approx.f32 %0": (np.sin, angles, sine_bound, ENDS),
    "cos.approx.f32 %0": (np.cos, angles, sine_bound, ENDS),
    "tanh.approx.f32 %0": (np.tanh, uniform(-4, 4), lambda x, y: 2**-11 * np.abs(y), [*ENDS, 9.1, -20, 1e30, 1e-40]),
    "rcp.approx.f32 %0": (lambda x: 1 / x, positive, lambda x, y: ulp(y), [*ENDS, *POWERS]),
    "sqrt.approx.f32 %0": (np.sqrt, positive, lambda x, y: 2**-23 * y, [*ENDS, *POWERS, -1]),
    "rsqrt.approx.f32 %0": (lambda x: 1 / np.sqrt(x), positive, lambda x, y: 2**-22.9 * y, [*ENDS, *POWERS, -1]),
    "div.approx.f32 0.3, %0": (lambda x: THREE_TENTHS / x, positive, lambda x, y: 2 * ulp(y), [*ENDS, *POWERS]),
    "div.full.f32 0.3, %0": (lambda x: THREE_TENTHS / x, positive, lambda x, y: 2 * ulp(y), [*ENDS, *POWERS]),
}


@functools.cache
def instruction_kernel():
    lines = (
        f'if (which == {n}) asm("{text.replace(" ", " %0, ", 1)};" : "+f"(x));' for n, text in enumerate(INSTRUCTIONS)
    )
    source = "__device__ float apply(int which, float x) {\n" + "\n".join(lines) + "\nreturn x; }"
    count = T.dynamic("count")

    @T.prim_func
    def main(which: T.int32, X: T.Tensor((count,)), Y: T.Tensor((count,))):
        with T.Kernel(T.ceildiv(count, 256), threads=256) as block:
            T.import_source(source)
            i = block * 256 + T.get_thread_binding()
            Y[i] = T.call_extern("float32", "apply", which, X[i])

    return tilec.compile(main, target="sm_80")


def applied(run, text, x):
    y = np.full(len(x), 123, np.float32)
    run(instruction_kernel(), list(INSTRUCTIONS).index(text), np.float32(x), y)
    return y


def simulate(kernel, *args):
    kernel.simulate(*args)


@pytest.mark.parametrize("text", INSTRUCTIONS)
def test_the_error_is_within_its_bound_and_the_simulator_shows_it(run, text):
    function, draw, bound, _ = INSTRUCTIONS[text]
    x = np.float32(draw(np.random.default_rng(0))).astype(float)
    true = function(x)
    assert (np.abs(applied(run, text, x) - true) / bound(x, true)).max() <= 1
    simulated = applied(simulate, text, x)
    assert (np.abs(simulated - true) / bound(x, true)).max() > 0.5
    assert (simulated != np.float32(true)).mean() > 0.15
    np.testing.assert_array_equal(applied(simulate, text, x[::-1]), simulated[::-1])


@pytest.mark.parametrize("text", INSTRUCTIONS)
def test_special_values_are_exact(run, text):
    function, *_, operands = INSTRUCTIONS[text]
    with np.errstate(all="ignore"):
        expected = np.float32(function(np.float32(operands).astype(float)))
    np.testing.assert_array_equal(applied(run, text, operands), expected)


def test_the_logarithm_of_a_small_power_of_two_is_not_whole(run):
    whole = np.float32(np.log2(POWERS[:60]))
    np.testing.assert_array_equal(applied(run, "lg2.approx.f32 %0", POWERS[:60]), np.nextafter(whole, 0))


def test_beyond_the_range_of_an_approximation(run):
    huge = np.float32(np.random.default_rng(0).uniform(1e8, 1e9, 64))
    assert np.abs(applied(run, "sin.approx.f32 %0", huge) - np.sin(huge.astype(float))).mean() > 0.3
    np.testing.assert_array_equal(execute("ex2.approx.ftz.f32 d, a", [np.float32([-126.5, -140])], np.float32), 0)
    np.testing.assert_array_equal(applied(run, "div.approx.f32 0.3, %0", [1e38, -3e38]), 0)
    np.testing.assert_allclose(applied(run, "div.full.f32 0.3, %0", [1e38, -3e38]), [3e-39, -1e-39], rtol=1e-5)


@pytest.mark.parametrize(
    ("opcode", "dtype", "function", "bound"),
    [
        ("ex2.approx.f16", np.float16, np.exp2, lambda y: 2**-9.9 * y),
        ("ex2.approx.ftz.bf16", ml_dtypes.bfloat16, np.exp2, lambda y: 2**-7 * y),
        ("tanh.approx.f16", np.float16, np.tanh, lambda y: 2**-10.987),
        ("tanh.approx.bf16", ml_dtypes.bfloat16, np.tanh, lambda y: 2**-8),
    ],
)
def test_narrow_forms_and_their_pairs(opcode, dtype, function, bound):
    x = np.random.default_rng(0).uniform(-3, 3, 1024).astype(dtype)
    y, true = execute(f"{opcode} d, a", [x], dtype), function(x.astype(float))
    assert 0.6 < (np.abs(y.astype(float) - true) / bound(true)).max() <= 1
    assert (y != true.astype(dtype)).any()
    np.testing.assert_array_equal(execute(f"{opcode}x2 d, a", [x.view(np.uint32)], np.uint32), y.view(np.uint32))


# The function, its operands, and the error in units of the last place, from the correctly rounded value.
LIBRARY = {
    "exp": (T.exp, np.exp, uniform(-80, 80), 2),
    "exp2": (T.exp2, np.exp2, uniform(-100, 100), 2),
    "exp10": (T.exp10, lambda x: 10**x, uniform(-30, 30), 2),
    "log2": (T.log2, np.log2, positive, 1),
    "tanh": (T.tanh, np.tanh, uniform(-4, 4), 2),
    "sinh": (T.sinh, np.sinh, uniform(-9, 9), 3),
    "cosh": (T.cosh, np.cosh, uniform(-9, 9), 2),
    "tan": (T.tan, np.tan, angles, 4),
    "asin": (T.asin, np.arcsin, uniform(-1, 1), 2),
    "atan": (T.atan, np.arctan, positive, 2),
    "erf": (T.erf, np.vectorize(math.erf), uniform(-4, 4), 2),
    "rsqrt": (T.rsqrt, lambda x: 1 / np.sqrt(x), positive, 2),
    "pow": (lambda x: T.pow(x, 0.3), lambda x: x**THREE_TENTHS, positive, 4),
    "fmod": (lambda x: T.fmod(x, 0.3), lambda x: np.fmod(x, THREE_TENTHS), positive, 0),
    "ieee_frsqrt": (T.ieee_frsqrt, lambda x: 1 / np.sqrt(x), positive, 0),
}


def test_functions_that_refine_an_approximation_keep_their_bounds(run):
    def evaluate(X, Y, i):
        for row, (function, *_) in enumerate(LIBRARY.values()):
            Y[row, i] = function(X[row, i])

    @T.prim_func
    def main(X: T.Tensor((len(LIBRARY), COUNT)), Y: T.Tensor((len(LIBRARY), COUNT))):
        with T.Kernel(COUNT // 256, threads=256) as block:
            evaluate(X, Y, block * 256 + T.get_thread_binding())

    x = np.float32([draw(np.random.default_rng(0)) for _, _, draw, _ in LIBRARY.values()])
    y = np.full_like(x, np.nan)
    run(tilec.compile(main, target="sm_80"), x, y)
    excess = {}
    for row, (name, (_, reference, _, bound)) in enumerate(LIBRARY.items()):
        nearest = np.float32(reference(x[row].astype(float)))
        if (error := np.abs(y[row].view(np.int32) - nearest.view(np.int32)).max()) > bound:
            excess[name] = error
    assert not excess


@pytest.mark.parametrize(("kind", "dtype"), [("f16", np.float16), ("f32", np.float32), ("f64", np.float64)])
def test_a_product_and_a_sum_that_name_no_rounding_are_fused(kind, dtype):
    a, b, c = np.random.default_rng(0).uniform(0.5, 1, (3, 64)).astype(dtype)

    def result(text):
        return execute(text.replace("#", kind), [a, b, c], dtype)

    fused = result("fma.rn.# d, a, b, c")
    assert (fused != a * b + c).any()
    np.testing.assert_array_equal(result("mul.# d, a, b; mov.b" + kind[1:] + " a, c; add.# d, c, d"), fused)
    np.testing.assert_array_equal(result("mul.# a, a, b; neg.# c, c; sub.# d, c, a"), -fused)
    np.testing.assert_array_equal(result("mul.rn.# d, a, b; add.# d, d, c"), a * b + c)
    np.testing.assert_array_equal(result("mul.# d, a, b; add.rn.# d, d, c"), a * b + c)
    np.testing.assert_array_equal(result("mul.# d, a, b; neg.# d, a; add.# d, d, c"), c - a)


def test_a_result_that_hangs_on_fusing_draws_a_warning():
    score, scale = np.float32([1.2345e12] * 32), np.float32([0.1275] * 32)
    with pytest.warns(TilecWarning, match="depends on whether ptxas fuses"):
        gap = execute("mul.f32 d, a, c; mul.f32 b, b, c; sub.f32 d, d, b", [score, score, scale], np.float32)
    np.testing.assert_array_equal(gap, np.float32(score.astype(float) * scale - score * scale))
