import math
import pickle

import numpy as np
import pytest

from tilec import dtypes

SMALL_FLOATS = [dtypes.float8_e4m3fn, dtypes.float8_e5m2, dtypes.float16, dtypes.bfloat16]
INTEGERS = [dtype for name, dtype in dtypes.BY_NAME.items() if dtype.is_integer and name == dtype]


def samples(dtype):
    """Bit patterns and their values: all of an 8-bit type, and for the others the edges and a random few."""
    top = 1 << dtype.bits
    edges = [n % top for at in (0, top // 2, 1 << dtype.mantissa) for n in range(at - 3, at + 3)]
    chosen = np.arange(256) if dtype.bits == 8 else np.random.default_rng(0).integers(0, top, 4000, np.uint64)
    patterns = np.array([*edges, *chosen.tolist()], f"u{dtype.bytes}")
    with np.errstate(invalid="ignore"):
        return patterns, patterns.view(dtype.as_numpy()).astype(float)


@pytest.mark.parametrize("dtype", [*SMALL_FLOATS, dtypes.float32, dtypes.float64])
def test_values_that_a_type_holds_keep_their_bits(dtype):
    for pattern, value in zip(*(column.tolist() for column in samples(dtype)), strict=True):
        if not math.isnan(value):
            assert dtype.to_bits(value) == pattern
        if math.isfinite(value):
            assert repr(dtype.nearest(value)) == repr(value)
    assert np.isnan(np.array(dtype.to_bits(math.nan), f"u{dtype.bytes}").view(dtype.as_numpy()).astype(float))


@pytest.mark.parametrize("dtype", [*SMALL_FLOATS, dtypes.float32])
def test_rounding_agrees_with_numpy_at_and_around_every_tie(dtype):
    patterns, values = samples(dtype)
    wide = "float64" if dtype is dtypes.float32 else "float32"  # from which the reference rounds only once
    with np.errstate(all="ignore"):
        ties = ((values + (patterns + 1).view(dtype.as_numpy()).astype(float)) / 2).astype(wide)
        inputs = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), ties * 3])
        limit = dtype.highest if dtype.bits == 8 else np.inf
        expected = np.clip(inputs, -limit, limit).astype(dtype.as_numpy()).astype(float)
    assert [repr(dtype.nearest(value)) for value in inputs.tolist()] == list(map(repr, expected.tolist()))


def test_wide_integers_round_once():
    values = [(1 << 60) + (1 << 36) + step for step in (-1, 0, 1)] + [-(2**63), 2**63 - 1, 2**24 + 1]
    assert [dtypes.float32.nearest(value) for value in values] == np.array(values).astype("float32").tolist()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_floats_saturate(dtype):
    values, limits = np.random.default_rng(1).integers(-(2**63), 2**63, 200), np.iinfo(dtype.as_numpy())
    assert [dtype.nearest(value) for value in values.tolist()] == values.astype(dtype.as_numpy()).tolist()
    assert [dtype.nearest(value) for value in (-1e30, math.inf, math.nan, 2.9)] == [limits.min, limits.max, 0, 2]


def test_a_dtype_is_a_string():
    assert dtypes.float16.encode() == b"float16"
    assert pickle.loads(pickle.dumps(dtypes.float16)) is dtypes.float16
