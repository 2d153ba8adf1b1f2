"""Layouts are chosen by what all of a fragment's users cost."""

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, check, wide
from tests.inference.support import count, layout_of, said, translated
from tilec.inference.spreads import Spread
from tilec.layout.fragment import coalesced

HOPPER = "sm_90a"


def test_rows_that_are_mixed_stay_in_one_thread(run):
    @T.prim_func
    def main(X: T.Tensor((3, 8, 256), "float16"), Mix: T.Tensor((8, 8)), Y: T.Tensor((3, 8, 256))):
        with T.Kernel(1, threads=64):
            x, y = T.alloc_fragment((8, 256), "float32"), T.alloc_fragment((8, 256), "float32")
            for k in T.serial(3):
                T.copy(X[k, 0, 0], x)
                T.clear(y)
                for i, j in T.Parallel(8, 256):
                    for r in T.serial(8):
                        y[i, j] += Mix[i, r] * x[r, j]
                T.copy(y, Y[k, 0, 0])

    draw = Draw()
    x, mix = draw.integers(3, 8, 256), draw.integers(8, 8, dtype="float32")
    kernel = check(run, HOPPER, main, x, mix, Out(wide(mix) @ wide(x)))
    assert not said(kernel, "conversion") and not count(kernel, r"(shfl|st\.shared|bar\.sync)")


def test_short_rows_take_few_lanes_and_keep_their_vectors(run):
    @T.prim_func
    def main(X: T.Tensor((64, 128), "float16"), Y: T.Tensor((64, 128), "float16")):
        with T.Kernel(1, threads=128):
            x, least = T.alloc_fragment((64, 128), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(X, x)
            T.reduce_min(x, least, dim=1)
            for i, j in T.Parallel(64, 128):
                Y[i, j] = x[i, j] - least[i]

    x = Draw().integers(64, 128, low=-500, high=500)
    kernel = check(run, HOPPER, main, x, Out(x - x.min(axis=1, keepdims=True), "float16"))
    assert count(kernel, "shfl") == 4 * 3  # rows a thread, and steps; the copy alone would have 8 and 4
    assert count(kernel, r"ld\.global") == count(kernel, r"st\.global") == 8


def repeated_maxima(steps):
    @T.prim_func
    def main(X: T.Tensor((128, 32), "int32")):
        with T.Kernel(1, threads=128):
            x, top = T.alloc_fragment((128, 32), "int32"), T.alloc_fragment((128,), "int32")
            T.copy(X, x)
            for _ in T.serial(steps):
                T.reduce_max(x, top, dim=1)
                for i, j in T.Parallel(128, 32):
                    x[i, j] ^= top[i]
            T.copy(x, X)

    return main


def test_a_use_weighs_as_often_as_it_runs():
    seldom, often = (layout_of(translated(repeated_maxima(steps)), "x") for steps in (1, 500))
    assert "by column 4" in seldom.partition(";")[0] and often.startswith("threads: 128 by row 1;")


def test_the_plain_layout_stays_where_little_is_to_gain():
    @T.prim_func
    def main(X: T.Tensor((1, 4096), "float16")):
        with T.Kernel(1, threads=256):
            x, total = T.alloc_fragment((1, 4096), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X, x)
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(1, 4096):
                X[i, j] = x[i, j] / total[i]

    assert layout_of(translated(main), "x") == str(coalesced((1, 4096), 256, 8))


def test_atomic_sums_keep_their_vectors():
    @T.prim_func
    def main(X: T.Tensor((64, 64)), Total: T.Tensor((64, 64))):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float32")
            T.copy(X, tile)
            T.atomic_add(Total, tile)

    assert "red.global.add.v4.f32" in translated(main, tile_sums=False).source


def test_an_accumulator_is_stored_from_its_own_layout():
    @T.prim_func
    def main(X: T.Tensor((128, 64), "float16"), Y: T.Tensor((128, 128), "float16")):
        with T.Kernel(1, threads=256):
            a, acc = T.alloc_shared((128, 64), "float16"), T.alloc_fragment((128, 128), "float32")
            x, top = T.alloc_fragment((128, 64), "float32"), T.alloc_fragment((128,), "float32")
            T.copy(X, x)
            T.reduce_max(x, top, dim=1)
            T.copy(x, a)
            T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(128, 128):
                acc[i, j] -= top[i]
            T.copy(acc, Y)

    assert not [remark for remark in said(translated(main), "conversion") if "`acc`" in remark.message]


def test_a_loop_that_asks_for_its_thread_keeps_the_plain_layout():
    @T.prim_func
    def main(X: T.Tensor((128, 32), "int32")):
        with T.Kernel(1, threads=128):
            x, top = T.alloc_fragment((128, 32), "int32"), T.alloc_fragment((128,), "int32")
            T.copy(X, x)
            for _ in T.serial(500):
                T.reduce_max(x, top, dim=1)
                for i, j in T.Parallel(128, 32):
                    x[i, j] ^= top[i] + T.get_thread_binding()
            T.copy(x, X)

    assert layout_of(translated(main), "x") == str(coalesced((128, 32), 128, 4))


def test_a_value_of_each_row_is_loaded_once_under_a_test(run):
    @T.prim_func
    def main(X: T.Tensor((4, 128)), Scale: T.Tensor((4,)), n: T.int32, Y: T.Tensor((4, 128))):
        with T.Kernel(1, threads=128):
            scale = T.alloc_shared((4,), "float32")
            T.copy(Scale, scale)
            for i, j in T.Parallel(4, 128):
                Y[i, j] = T.if_then_else(i < n, scale[i] * X[i, j], -1.0)

    x, scale = Draw().integers(4, 128, dtype="float32"), np.float32([2, 3, 5, 7])
    kernel = check(run, HOPPER, main, x, scale, 3, Out(np.where(np.arange(4)[:, None] < 3, scale[:, None] * x, -1)))
    assert count(kernel, r"ld\.shared") == 1


def test_a_thread_transposes_its_own_block(run):
    @T.prim_func
    def main(X: T.Tensor((64, 64)), Y: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((64, 64), "float32")
            T.copy(X, x)
            for j, i in T.Parallel(64, 64):
                Y[j, i] = x[i, j]

    x = Draw().normal(64, 64, dtype="float32")
    kernel = check(run, HOPPER, main, x, Out(x.T))
    assert count(kernel, r"ld\.global") == count(kernel, r"st\.global") == 8 and not count(kernel, r"st\.shared")


@pytest.mark.parametrize("dtype", ["float16", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("int8", "float32"))])
def test_a_tile_that_is_read_down_its_columns_meets_no_bank_conflicts(run, dtype):
    @T.prim_func
    def main(X: T.Tensor((64, 128), dtype), Y: T.Tensor((128, 64), dtype)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 128), dtype)
            T.copy(X, tile)
            for j, i in T.Parallel(128, 64):
                Y[j, i] = tile[i, j]

    x = Draw().integers(64, 128, dtype=dtype, low=-100, high=100)
    kernel = check(run, HOPPER, main, x, Out(x.T, dtype))
    assert not said(kernel, "banks")


@pytest.mark.parametrize("seed", range(3))
def test_every_spread_holds_each_element_once(seed):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        shape = tuple(int(n) for n in rng.choice([1, 3, 4, 16, 24, 50], rng.integers(1, 4)))
        order, threads = rng.permutation(len(shape)).tolist(), int(rng.choice([1, 20, 32, 96, 128]))
        spread = Spread.of(coalesced(shape, threads, int(np.gcd(shape[order[0]], 4)), order), order)
        for _ in range(3):
            moves = [*spread.leaps(), *spread.steps(), *(spread.squares(order[1], 4) if order[1:] else ()), spread]
            spread = moves[rng.integers(len(moves))]
            layout = spread.layout()
            assert layout.threads == threads and layout.covers_shape and layout.is_one_to_one(), spread
