"""The positions of extremes."""

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, as_type, check, refused, wide


@pytest.mark.parametrize(
    ("scope", "dtype", "shape", "dim"),
    [("fragment", "bfloat16", (6, 200), 1), ("shared", "int32", (40, 1, 9), 0), ("local", "float32", (7,), -1)],
)
def test_the_first_extreme_is_found(run, scope, dtype, shape, dim):
    x = Draw().integers(*shape, dtype=dtype, low=-9, high=9)
    kept, allocate = np.atleast_1d(x.max(dim)).shape, getattr(T, f"alloc_{scope}")

    @T.prim_func
    def main(
        X: T.Tensor(shape, dtype), Most: T.Tensor(kept, "int64"), Least: T.Tensor(kept, "int16"), V: T.Tensor(kept)
    ):
        with T.Kernel(1, threads=1 if scope == "local" else 128):
            tile, most, value = allocate(shape, dtype), allocate(kept, "int64"), allocate(kept, dtype)
            T.copy(X, tile)
            T.reduce_argmax(tile, most, dim, values=value)
            T.reduce_argmin(tile, Least, dim)
            T.copy(most, Most)
            T.copy(value, V)

    most, least, value = (find(wide(x), dim).reshape(kept) for find in (np.argmax, np.argmin, np.max))
    check(run, "sm_80", main, x, Out(most, "int64"), Out(least, "int16"), Out(value))


def test_nan_is_ignored_unless_it_propagates(run):
    @T.prim_func
    def main(X: T.Tensor((4, 4)), Y: T.Tensor((2, 4), "int32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((4, 4), "float32")
            T.copy(X, tile)
            T.reduce_argmax(tile, Y[0, :])
            T.reduce_argmax(tile, Y[1, :], nan_propagate=True)

    nan, inf = np.nan, np.inf
    x = as_type([[1, nan, 5, nan], [nan] * 4, [nan, -inf, nan, -inf], [0, 2, inf, inf]], "float32")
    check(run, "sm_80", main, x, Out(np.array([[2, 0, 1, 2], np.argmax(x, 1)]), "int32"))


def test_positions_must_fit_their_type():
    with refused("reduce_argmin", "up to 299"):

        @T.prim_func
        def main(Y: T.Tensor((4,), "uint8")):
            with T.Kernel(1):
                T.reduce_argmin(T.alloc_fragment((4, 300), "float32"), Y)
