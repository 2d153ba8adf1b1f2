"""Shared tiles whose size only a call knows."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, agree, refused

n, m = T.dynamic("n, m")


@T.prim_func
def reverse(X: T.Tensor((2, n), "int32"), Y: T.Tensor((2, n), "int32")):
    with T.Kernel(2) as row:
        line = T.alloc_shared((n,), "int32")
        T.copy(X[row, :], line)
        for i in T.Parallel(line.shape[0]):
            Y[row, i] = line[n - 1 - i] + line[-1]


def check_reverse(run, kernel, length):
    x = Draw().integers(2, length, dtype="int32", low=0, high=10**6)
    agree(run, kernel, x, Out(x[:, ::-1] + x[:, -1:], "int32"))


def test_a_build_has_the_room_that_its_calls_need(run):
    kernel = tilec.compile(reverse, target="sm_80")
    for length in (4, 4096, 5000, 5100):
        check_reverse(run, kernel, length)
    built = [kernel._variants.get(facts).compiled.launches[0].shared_bytes for facts in kernel._variants.built]
    assert built == [4096 * 4, 5120 * 4]
    with pytest.raises(tilec.ResourceError, match="200,000 bytes of shared memory"):
        run(kernel, *np.zeros((2, 2, 50_000), "int32"))


@pytest.mark.sweep
def test_a_tile_may_take_all_the_shared_memory_and_an_export_keeps_that_room(run, tmp_path):
    kernel = tilec.compile(reverse, target="sm_90a")
    check_reverse(run, kernel, length := kernel.target.shared_bytes // 4)
    kernel.export(tmp_path / "kernel")
    loaded = tilec.load(tmp_path / "kernel")
    x, y = np.arange(2 * length, dtype="int32").reshape(2, -1), np.zeros((2, length), "int32")
    run(loaded, x, y)
    np.testing.assert_array_equal(y, x[:, ::-1] + x[:, -1:])
    with pytest.raises(tilec.ArgumentError, match="has room for n up to"):
        run(loaded, *np.zeros((2, 2, length + 4), "int32"))


def test_two_extents_beside_a_bounded_tile(run):
    @T.prim_func
    def main(X: T.Tensor((m, n), "float16"), Y: T.Tensor((n, m), "float16")):
        with T.Kernel(1):
            tile, head = T.alloc_shared((m, n), "float16"), T.alloc_shared((T.min(n, 16),), "float16")
            T.copy(X, tile)
            T.fill(head, 1)
            for j, i in T.Parallel(n, m):
                Y[j, i] = tile[i, j] + head[j % head.shape[0]]

    x = Draw().integers(3, 200)
    agree(run, tilec.compile(main, target="sm_90a"), x, Out(x.T + 1, "float16"))


@pytest.mark.parametrize(
    ("use", "phrase"),
    [
        (lambda X: T.alloc_shared((X[0, 0],), "int32"), "has no bound"),
        (lambda X: T.reshape(T.alloc_shared((n,), "int32"), (1, n)), "static shape"),
        (lambda X: T.call_extern("void", "f", T.access_ptr(T.alloc_shared((2, n), "int32"))), "gaps"),
    ],
)
def test_what_needs_a_static_size_says_so(use, phrase):
    with refused("lambda", phrase):

        @T.prim_func
        def main(X: T.Tensor((2, n), "int32")):
            with T.Kernel(1):
                use(X)
