import math
from fractions import Fraction

import numpy as np
import pytest

from tilec import dtypes
from tilec.interpreter.arithmetic import apply, convert
from tilec.ir.expr import ARITY

INTEGER_ONLY = ("shl", "shr", "and", "or", "xor", "not", "popcount", "clz", "ffs", "fns", "dp4a")
FLOATS = [dtypes.float8_e4m3fn, dtypes.float8_e5m2, dtypes.float16, dtypes.bfloat16, dtypes.float32]


@pytest.fixture(autouse=True)
def _quiet_overflow():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", [*FLOATS, dtypes.float64, dtypes.int8, dtypes.uint32, dtypes.int64])
def test_every_function_keeps_its_type_for_scalars_and_arrays(dtype):
    basic = ("add", "sub", "mul", "floordiv", "floormod", "truncdiv", "truncmod", "min", "max", "neg", "abs", "lt")
    names = [name for name in ARITY if name not in INTEGER_ONLY] if dtype.is_float else [*basic, *INTEGER_ONLY]
    values = np.array([1, 3, 4]).astype(dtype.as_numpy())
    for name in names:
        together = apply(name, [values] * ARITY[name], dtype, "rn")
        alone = apply(name, [values[1]] * ARITY[name], dtype, "rn")
        assert together.dtype == alone.dtype and together.dtype in (dtype.as_numpy(), bool), name
        assert together[1].tobytes() == alone.tobytes(), name


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("source", ["float32", "float64", "int64"])
def test_conversions_round_once(dtype, source):
    rng = np.random.default_rng(1)
    ties = (rng.integers(2**dtype.mantissa, 2 ** (dtype.mantissa + 1), 300) * 2 + 1) << rng.integers(0, 36, 300)
    values = np.concatenate([ties - 1, ties, ties + 1]) * rng.choice([-1, 1], 900)
    if source != "int64":
        values = np.ldexp(values, rng.integers(-70, 0, 900)).astype(source)
    assert convert(values, dtype).astype(float).tolist() == [dtype.nearest(value) for value in values.tolist()]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("rz", [2048, -2048, 65504, -65504]),
        ("ru", [2050, -2048, np.inf, -65504]),
        ("rd", [2048, -2050, 65504, -np.inf]),
    ],
)
def test_directed_conversions(mode, expected):
    assert convert(np.float32([2049, -2049, 1e9, -1e9]), dtypes.float16, mode).tolist() == expected


def test_floats_truncate_and_saturate_to_integers():
    values = np.float32([-2.9, 2.9, 1e30, -np.inf, np.nan])
    assert convert(values, dtypes.int64).tolist() == [-2, 2, 2**63 - 1, -(2**63), 0]
    assert convert(values, dtypes.uint8).tolist() == [0, 2, 255, 0, 0]


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64])
def test_directed_arithmetic_brackets_the_exact_result(dtype):
    a, b = np.random.default_rng(2).normal(size=(2, 50)).astype(dtype)
    down, up, nearest, inward = (apply("ieee_div", [a, b], dtype, mode) for mode in ("rd", "ru", "rn", "rz"))
    for x, y, low, high in zip(a.tolist(), b.tolist(), down.tolist(), up.tolist(), strict=True):
        assert low < Fraction(x) / Fraction(y) < high
    np.testing.assert_array_equal(np.nextafter(down, np.inf), up)
    np.testing.assert_array_equal(nearest, a / b)
    np.testing.assert_array_equal(inward, np.where(up < 0, up, down))
    np.testing.assert_array_equal(apply("ieee_sqrt", [np.abs(a)], dtype, "rn"), np.sqrt(np.abs(a)))


def test_integer_functions():
    values = np.int32([0, 1, 12, -8, -7])
    assert apply("popcount", [values], dtypes.int32).tolist() == [0, 1, 2, 29, 30]
    assert apply("clz", [values], dtypes.int32).tolist() == [32, 31, 28, 0, 0]
    assert apply("ffs", [values], dtypes.int32).tolist() == [0, 1, 3, 4, 1]
    assert apply("truncdiv", [values, np.int32(5)], dtypes.int32).tolist() == [math.trunc(x / 5) for x in values]
    assert apply("fns", [np.int32(0b101100), np.int32(3), np.int32([1, 2, 3, -2, 0])], dtypes.int32).tolist() == [
        3,
        5,
        -1,
        2,
        3,
    ]
    a, b = np.int8([1, -2, 127, -128]), np.int8([-5, 6, 127, -128])
    assert apply("dp4a", [a.view("int32"), b.view("int32"), np.int32(9)], dtypes.int32) == a.astype(int) @ b + 9
