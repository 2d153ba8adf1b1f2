"""Types and values of scalar expressions."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilec.language as T
from tests.frontend.tracing import integers, poisoned, refused, run


def elementwise(function, *arrays):
    """The result of `function` on each element, and its type."""
    found = []

    @T.prim_func
    def program(A: T.Tensor(len(arrays[0]), arrays[0].dtype), B: T.Tensor(len(arrays[0]), arrays[-1].dtype),
                Out: T.Tensor(len(arrays[0]), "float64")):  # fmt: skip
        with T.Kernel(1):
            for i in T.Parallel(len(arrays[0])):
                result = function(*(A[i], B[i])[: len(arrays)])
                found.append(result.dtype)
                Out[i] = result

    out = poisoned(len(arrays[0]), "float64")
    run(program, arrays[0], arrays[-1], out)
    return out, found[0]


@pytest.mark.parametrize(
    ("left", "right", "function", "dtype"),
    [
        ("float16", "float16", lambda a, b: a * 2, "float16"),
        ("float16", "float16", lambda a, b: a * 0.5, "float32"),
        ("float16", "float32", lambda a, b: a - b, "float32"),
        ("int64", "float16", lambda a, b: a + b, "float16"),
        ("float16", "bfloat16", lambda a, b: a * b, "float32"),
        ("float8_e4m3fn", "float16", lambda a, b: a * b, "float16"),
        ("int8", "int8", lambda a, b: a + 1, "int32"),
        ("int8", "int8", lambda a, b: a * b, "int8"),
        ("uint8", "uint8", lambda a, b: a >> 2, "uint8"),
        ("uint8", "uint8", lambda a, b: 6 & a, "uint8"),
        ("int32", "uint32", lambda a, b: a + b, "uint32"),
        ("uint32", "int64", lambda a, b: a - b, "int64"),
        ("int32", "int32", lambda a, b: a + 2**40, "int64"),
        ("int16", "int16", lambda a, b: a * 2**30, "int64"),
        ("int32", "int32", lambda a, b: (a > 3) + (b > 3), "int32"),
        ("int32", "int32", lambda a, b: np.int64(3) * a**2, "int32"),
    ],
)
def test_promotion(left, right, function, dtype):
    a, b = integers(16, "int64", 1, low=0), integers(16, "int64", 2, low=0)
    values, found = elementwise(function, a.astype(T.dtype(left).as_numpy()), b.astype(T.dtype(right).as_numpy()))
    assert found == dtype
    assert values.tolist() == [function(x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]


def test_a_literal_is_rounded_once():
    values, _ = elementwise(lambda a: a * 0.1, np.ones(1))
    assert values[0] == 0.1


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (T.floordiv, lambda a, b: a // b),
        (T.floormod, lambda a, b: a % b),
        (T.truncdiv, lambda a, b: int(a / b)),
        (T.truncmod, lambda a, b: int(math.fmod(a, b))),
        (lambda a, b: T.ceildiv(a, T.abs(b)), lambda a, b: math.ceil(a / abs(b))),
        (lambda a, b: T.align_up(a, 4), lambda a, b: math.ceil(a / 4) * 4),
        (lambda a, b: T.clamp(a, -2, T.max(b, 0)), lambda a, b: min(max(a, -2), max(b, 0))),
        (lambda a, b: T.shift_left(a, 3) ^ T.bitwise_not(b), lambda a, b: (a << 3) ^ ~b),
        (lambda a, b: T.popcount(a), lambda a, b: bin(a % 2**32).count("1")),
        (lambda a, b: T.clz(a), lambda a, b: f"{a % 2**32:032b}1".index("1")),
        (lambda a, b: T.__ffs(b), lambda a, b: f"{b % 2**32:032b}"[::-1].index("1") + 1),
    ],
)
def test_integer_functions_agree_at_compile_time_and_at_run_time(function, reference):
    a, b = integers(64, "int32", 1), integers(64, "int32", 2)
    b[b == 0] = 7
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    expected, folded = [reference(*pair) for pair in pairs], [function(*pair) for pair in pairs]
    assert folded == expected and {type(value) for value in folded} == {int}
    assert elementwise(function, a, b)[0].tolist() == expected


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (T.exp2, np.exp2),
        (T.__exp2, np.exp2),
        (T.__tanh, np.tanh),
        (T.__sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (T.round, np.rint),
        (lambda x: T.round(x, "ties-away-from-zero"), lambda x: np.trunc(x + np.copysign(0.5, x))),
        (lambda x: x // 0.75, lambda x: x // 0.75),
        (lambda x: x % 0.75, lambda x: x % 0.75),
        (lambda x: 2**x, np.exp2),
        (lambda x: T.pow(x, 3), lambda x: x**3),
        (lambda x: T.ieee_fmaf(x, x, 1), lambda x: x * x + 1),
        (lambda x: T.cast(x, "int32"), np.trunc),
        (lambda x: T.cast(x, "int32", round="rm"), np.floor),
        (lambda x: T.Cast("bool", x), lambda x: x != 0),
        (lambda x: T.reinterpret(x, "int32"), lambda x: x.view("int32")),
        (lambda x: T.reinterpret("int32", x), lambda x: x.view("int32")),
        (lambda x: T.max(x, T.min_value("float32")) + T.min(0, T.infinity("float16")), lambda x: x),
    ],
)
def test_float_functions(function, reference):
    x = np.arange(-3, 3, 0.25, dtype="float32")
    assert_allclose(elementwise(function, x)[0], reference(x), rtol=1e-5)


def test_dp4a_and_warp_functions():
    @T.prim_func
    def program(A: T.Tensor((64, 4), "int8"), B: T.Tensor((4,), "int8"), Out: T.Tensor((4, 64), "int64")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            dot = T.alloc_var("int32", init=1)
            T.dp4a(A[tx, 0], B, dot)
            Out[0, tx] = dot
            Out[1, tx] = T.warp_reduce_max(dot)
            Out[2, tx] = T.shfl_down(dot, 1) + T.shfl_sync(dot, 5)
            Out[3, tx] = T.ballot(dot > 0) + T.syncthreads_count(dot > 0)

    a, b, out = integers((64, 4), "int8", low=-128, high=128), integers(4, "int8"), poisoned((4, 64), "int64")
    run(program, a, b, out)
    dots = (a.astype(int) @ b + 1).reshape(2, 32)
    votes = ((dots > 0) << np.arange(32)).sum(1, keepdims=True) + (dots > 0).sum()
    expected = dots, dots.max(1, keepdims=True), dots[:, np.minimum(np.arange(32) + 1, 31)] + dots[:, 5:6], votes
    assert_array_equal(out.reshape(4, 2, 32), np.broadcast_arrays(*expected))


def test_element_types():
    assert T.float16 == "float16" and {T.float: 1}["float32"] == 1 and T.bool.bits == 8
    assert [T.dtype(spec) for spec in ("half", np.dtype("int8"), np.uint16, int)] == [
        T.float16,
        T.int8,
        T.uint16,
        T.int32,
    ]
    assert isinstance(T.bfloat16, T.dtype) and not isinstance("bfloat16", T.dtype)
    assert int(T.int8(200)) == -56


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda a: a / 2, "Use `//`"),  # here
        (lambda a: a * 1.0 >> 1, "T.reinterpret"),  # here
        (lambda a: a % 0, "divided by zero"),  # here
        (lambda a: T.reinterpret(a, "float16"), "16 bits"),  # here
        (lambda a: T.cast(a, T.float6_e2m3fn), "not supported in this version"),  # here
        (lambda a: T.cast(a, "float17"), "not an element type"),  # here
        (lambda a: T.launch_thread(a, 4), "T.launch_thread belongs to TVM"),  # here
        (lambda a: T.tma_gather4(a, a, a, a), "T.tma_gather4 is not supported"),  # here
        (lambda a: T.call_extern("int32", "tl::thing", a), "T.import_source"),  # here
        (lambda a: T.call_extern("int32", "f(); g", a), "not the name of a function"),  # here
    ],
)
def test_refusals(function, phrase):
    with refused(phrase):
        elementwise(function, np.ones(1, "int32"))
