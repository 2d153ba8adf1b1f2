"""A launch is refused if its kernel's indices would overflow, or if it would use a null pointer."""

import functools
import itertools

import numpy as np
import pytest

import tilec
import tilec.language as T
from tilec.ir.extremes import Extremes
from tilec.ir.stmt import Store, walk
from tilec.runtime.arrays import Array, row_major
from tilec.runtime.formulas import evaluate


def flatten(size_type):
    m, n = T.dynamic("m", size_type), T.dynamic("n", size_type)

    @T.prim_func
    def flat(X: T.Tensor((m, n), "uint8"), Y: T.Tensor((m * n,), "uint8")):
        with T.Kernel(m, threads=32) as row:
            for i in T.Parallel(n):
                Y[row * n + i] = X[row, i]

    return tilec.compile(flat)


def plan(kernel, *shapes):
    """Makes all the checks of a call, on tensors that have no memory."""
    kernel.tensor_maps(*(Array(at + 1 << 44, x, row_major(x), "uint8", 0, None) for at, x in enumerate(shapes)))


def test_sizes_that_overflow_the_kernels_arithmetic_are_refused_also_by_an_export(tmp_path):
    narrow = flatten("int32")
    narrow.export(tmp_path / "out")
    for kernel in (narrow, tilec.load(tmp_path / "out")):
        plan(kernel, (2**15, 2**16 - 16), (2**31 - 2**19,))
        with pytest.raises(tilec.ArgumentError, match=r"(?s)`m \* n` would overflow 32 bits.*int64.*m = 32768"):
            plan(kernel, (2**15, 2**16), (2**31,))
        with pytest.raises(tilec.ArgumentError, match=r"`n \+ \d+` would overflow 32 bits"):
            plan(kernel, (1, 2**31 - 16), (2**31 - 16,))
    plan(flatten("int64"), (2**16, 2**16), (2**32,))


def test_an_index_that_overflows_is_refused_and_a_hash_may_wrap(run):
    @T.prim_func
    def spread(Y: T.Tensor((64,), "int32"), step: T.int32, seed: T.int32):
        with T.Kernel(5, threads=32) as b:
            Y[b * step] = (seed * 1664525 + b) & 255

    kernel, y = tilec.compile(spread), np.zeros(64, "int32")
    run(kernel, y, 2**28, 2**30 + 1)
    assert y.tolist() == [1664525 & 255] + [0] * 63
    for step in (2**30, -(2**30)):  # block 4 would come back to element 0
        with pytest.raises(tilec.ArgumentError, match=r"`b \* step` would overflow"):
            kernel.simulate(y, step, 0)


def test_a_pointer_may_be_null_only_where_the_kernel_keeps_away_from_it():
    @T.prim_func
    def biased(Y: T.Tensor((32,), "float32"), x: T.ptr, bias: T.ptr, scale: T.ptr, n: T.int32, has_bias: T.bool):
        with T.Kernel(1, threads=32):
            X, Bias, Scale = (T.make_tensor(pointer, (n,), "float32") for pointer in (x, bias, scale))
            for i in T.Parallel(32):
                if i < n:
                    Y[i] = X[i] * T.if_then_else(scale != 0, Scale[i], 1.0)
                    if has_bias:
                        Y[i] += Bias[i]

    kernel, x, y = tilec.compile(biased), np.arange(32, dtype="float32"), np.zeros(32, "float32")
    kernel.simulate(y, None, 0, None, 0, True)
    kernel.simulate(y, x, None, None, 32, False)
    np.testing.assert_array_equal(y, x)
    for args, name in (((None, x, x, 32, False), "x"), ((x, 0, x, 32, True), "bias")):
        with pytest.raises(tilec.ArgumentError, match=f"`{name}` is null"):
            kernel.simulate(y, *args)


INDICES = [
    lambda b, i, n, s: b * n + i,
    lambda b, i, n, s: (n - i) * s - b,
    lambda b, i, n, s: (b - 1) * (i - s),
    lambda b, i, n, s: (b * n + i) // 3 * s + i % 4,
    lambda b, i, n, s: T.min(i * s, n) - T.max(b, s),
    lambda b, i, n, s: (i - b * 5) // s * 2,
]


@pytest.mark.parametrize("index", INDICES)
def test_no_index_passes_its_bounds(index):
    @T.prim_func
    def probe(Y: T.Tensor((1,), "int32"), n: T.int32, s: T.int32):
        with T.Kernel(3, threads=32) as b:
            for i in T.serial(b, n):
                Y[index(b, i, n, s)] = 0

    (kernel,), known = probe.program.kernels, probe.program.params[1:]
    extremes = Extremes(kernel, set(known))
    exact = extremes.exact(next(stmt for stmt in walk(kernel.body) if isinstance(stmt, Store)).place.args[0])
    for n, s in itertools.product((1, 3, 11), (-4, -1, 2, 9)):
        value = functools.partial(evaluate, values=dict(zip(known, (n, s), strict=True)))
        reached = [int(index(b, i, n, s)) for b in range(3) for i in range(b, n)]
        assert -value(extremes.highest(-exact)) <= min(reached) <= max(reached) <= value(extremes.highest(exact))
