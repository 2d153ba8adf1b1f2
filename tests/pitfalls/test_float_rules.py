"""Which products are fused and which operations are approximated: docs/arithmetic.md."""

import re
from fractions import Fraction

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Out

FAST = {"tl.enable_fast_math": True}
COUNT = 64


def fused(a, b, c):
    exact = [Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in np.broadcast(a, b, c)]
    return np.array([float(value) for value in exact]).astype(a.dtype)


def sums_of_products(dtype):
    @T.prim_func
    def main(A: T.Tensor((COUNT,), dtype), B: T.Tensor((COUNT,), dtype), C: T.Tensor((COUNT,), dtype),
             Y: T.Tensor((10, COUNT), dtype)):  # fmt: skip
        with T.Kernel(1, threads=32):
            negated, product, total = (T.alloc_fragment((COUNT,), dtype) for _ in range(3))
            T.copy(C, total)
            for i in T.Parallel(COUNT):
                negated[i] = -A[i] * B[i]
                product[i] = total[i] * B[i]
                total[i] = A[i]
            for i in T.Parallel(COUNT):
                a, b, c = A[i], B[i], C[i]
                once, twice = a * b, a * b
                Y[0, i] = a * b + c
                Y[1, i] = c + once
                Y[2, i], Y[3, i] = twice + c, twice + negated[i]
                Y[4, i] = 1 - a * b
                Y[5, i] = a * b - c
                Y[6, i] = a * b + negated[i]
                Y[7, i] = T.exact(a * b + c)
                Y[8, i] = T.ieee_add(a * b, c)
                total[i] += product[i]
            T.copy(total, Y[9, :])

    return main


@pytest.mark.parametrize(
    ("dtype", "settings", "fused_rows"),
    [
        ("float32", {}, {0, 1, 4, 9}),
        ("float64", {}, {0, 1, 4, 9}),
        ("float32", {"pass_configs": FAST}, {0, 1, 4, 5, 6, 9}),
        ("float32", {"compile_flags": ["--use_fast_math", "--fmad=true"]}, {0, 1, 4, 5, 6, 9}),
        ("float32", {"compile_flags": ["-fmad", "false"]}, set()),
    ],
)
def test_products_are_fused_by_rule_and_by_nothing_else(run, draw, dtype, settings, fused_rows):
    a, b, c = draw.rng.normal(size=(3, COUNT)).astype(dtype)
    apart = [*[a * b + c] * 3, 0 * a, 1 - a * b, a * b - c, 0 * a, a * b + c, a * b + c, c * b + a]
    sum_, error = fused(a, b, c), fused(a, b, -(a * b))
    together = [sum_, sum_, sum_, error, fused(-a, b, 1), fused(a, b, -c), error, sum_, sum_, fused(c, b, a)]
    assert all((x != y).any() for x, y in zip(apart, together, strict=True))

    kernel = tilec.compile(sums_of_products(dtype), target="sm_80", **settings)
    y = np.full((10, COUNT), np.nan, dtype)
    run(kernel, a, b, c, y, exact=True)
    np.testing.assert_array_equal(y, [together[row] if row in fused_rows else apart[row] for row in range(10)])
    assert not re.search(r"\b(add|sub|mul)(\.ftz)?\.f(32|64)", kernel.get_stage("ptx"))  # ptxas may fuse these


def test_softmax_of_huge_scores(check, draw):
    @T.prim_func
    def main(S: T.Tensor((8, 64)), scale: T.float32, P: T.Tensor((4, 8, 64))):
        with T.Kernel(1):
            score = T.alloc_fragment((8, 64), T.float32)
            peak, scaled, negated = (T.alloc_fragment((8,), T.float32) for _ in range(3))
            T.copy(S, score)
            T.reduce_max(score, peak, dim=1)
            for i in T.Parallel(8):
                scaled[i], negated[i] = peak[i] * scale, -peak[i] * scale
            for i, j in T.Parallel(8, 64):
                P[0, i, j] = T.exp2(score[i, j] * scale - peak[i] * scale)
                P[1, i, j] = T.exp2(score[i, j] * scale - scaled[i])
                P[2, i, j] = T.exp2(score[i, j] * scale + negated[i])
                P[3, i, j] = T.exp2(score[i, j] * scale + (negated[i] - T.log2(scale / scale)))

    scores = draw.normal(8, 64, dtype="float32") * np.float32(1e12)
    check(main, scores, 0.1275, Out(np.stack([scores == scores.max(axis=1, keepdims=True)] * 4)))


def test_ieee_functions_keep_subnormal_numbers_under_fast_math(run, draw):
    @T.prim_func
    def main(A: T.Tensor((COUNT,)), B: T.Tensor((COUNT,)), Y: T.Tensor((6, COUNT))):
        with T.Kernel(1, threads=COUNT):
            for i in T.Parallel(COUNT):
                a, b = A[i], B[i]
                Y[0, i], Y[1, i], Y[2, i] = T.ieee_add(a, a), T.ieee_mul(a, b), T.ieee_fdiv(a, b)
                Y[3, i], Y[4, i], Y[5, i] = T.ieee_fmaf(a, b, a), T.ieee_fsqrt(a), T.ieee_frcp(b * 2.0**126)

    a, b = np.float32(draw.rng.uniform(1e-41, 1e-39, COUNT)), np.float32(draw.rng.uniform(1, 2, COUNT))
    y = np.full((6, COUNT), np.nan, "float32")
    run(tilec.compile(main, target="sm_80", pass_configs=FAST), a, b, y, exact=True)
    np.testing.assert_array_equal(y, [a + a, a * b, a / b, fused(a, b, a), np.sqrt(a), 1 / (b * np.float32(2**126))])


FUNCTIONS = {
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "exp": np.exp, "exp2": np.exp2, "exp10": lambda x: 10**x,
    "log": np.log, "log2": np.log2, "log10": np.log10, "tanh": np.tanh, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip


def test_exact_and_approximate_operations_share_a_kernel(run, draw):
    functions = [*(getattr(T, name) for name in FUNCTIONS), lambda x: 0.003 / x, lambda x: x / 3, lambda x: x**0.3]
    references = [*FUNCTIONS.values(), lambda x: 0.003 / x, lambda x: x / 3, lambda x: x ** float(np.float32(0.3))]

    def evaluate(x, Y, i):
        for row, function in enumerate(functions):
            Y[0, row, i], Y[1, row, i] = T.exact(function(x)), function(x)

    @T.prim_func
    def main(X: T.Tensor((COUNT,)), Y: T.Tensor((2, len(functions), COUNT))):
        with T.Kernel(1, threads=COUNT):
            for i in T.Parallel(COUNT):
                evaluate(X[i], Y, i)

    x = np.float32([1e-40, 1e-20, 1e-6, 1.00001, 12345.678, 1e9, 3e38, 88, *draw.rng.uniform(0.1, 1.4, COUNT - 8)])
    y = np.full((2, len(functions), COUNT), np.nan, "float32")
    kernel = tilec.compile(main, target="sm_80", pass_configs=FAST)
    run(kernel, x, y)
    with np.errstate(over="ignore"):
        expected = np.float32([reference(x.astype(float)) for reference in references])
    np.testing.assert_allclose(y[0], expected, rtol=5e-7, atol=3e-45)
    np.testing.assert_allclose(y[1, :, 8:], expected[:, 8:], rtol=1e-3, atol=1e-6)
    assert {"sin.approx", "tanh.approx", "sqrt.approx"} <= set(re.findall(r"\w+\.approx", kernel.get_stage("ptx")))
