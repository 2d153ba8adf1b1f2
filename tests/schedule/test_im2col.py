"""Tiles of an image's patch matrix, by TMA's im2col mode."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, check, product
from tests.schedule.decisions import applied, planned


def convolution(images, height, width, channels, taps, stride, dilation, pad):
    down, across = ((size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1 for size in (height, width))

    @T.prim_func
    def main(
        X: T.Tensor((images, height, width, channels), "float16"),
        W: T.Tensor((taps * taps * channels, 32), "float16"),
        Y: T.Tensor((images * down * across, 32), "float32"),
    ):
        with T.Kernel(T.ceildiv(images * down * across, 64)) as row:
            x, w = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(taps * taps * channels, 32), num_stages=3):
                T.im2col(X, x, row, k, taps, stride, dilation, pad)
                T.copy(W[k * 32, 0], w)
                T.gemm(x, w, acc)
            T.copy(acc, Y[row * 64, 0])

    return main


def arguments(images, height, width, channels, taps, stride, dilation, pad):
    x, w = Draw().integers(images, height, width, channels), Draw(1).integers(taps * taps * channels, 32)
    padded, reach = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)]), dilation * (taps - 1) + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, (reach, reach), (1, 2))
    patches = windows[:, ::stride, ::stride, :, ::dilation, ::dilation].transpose(0, 1, 2, 4, 5, 3)
    return x, w, product(patches.reshape(-1, len(w)), w)


STRIDED = 3, 9, 14, 32, 3, 2, 2, 1


@pytest.mark.parametrize(
    ("sizes", "is_walked"), [(STRIDED, True), ((2, 7, 7, 64, 3, 1, 1, 1), True), ((2, 7, 7, 24, 2, 1, 1, 0), False)]
)
def test_a_convolution(run, sizes, is_walked):
    """In the last, a tile's columns span two taps."""
    x, w, expected = arguments(*sizes)
    kernel = check(run, "sm_90a", convolution(*sizes), x, w, Out(expected))
    assert ("im2col" in applied(kernel), "producer_gathers" in applied(kernel)) == (is_walked, not is_walked)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("sizes", "options", "is_walked"),
    [
        ((T.dynamic("images"), 56, 56, 64, 3, 1, 1, 1), {}, True),
        ((8, 224, 224, 32, 7, 2, 1, 3), {}, True),
        ((8, 56, 56, 64, 3, 1, 1, 1), {"im2col": False}, False),
        ((8, 56, 56, 64, 3, 9, 1, 1), {}, False),
        ((8, 56, 56, 64, 3, 1, 1, 130), {}, False),
    ],
    ids=str,
)
def test_it_keeps_within_the_limits_of_the_mode(sizes, options, is_walked):
    assert ("im2col" in applied(planned(convolution(*sizes), **options))) == is_walked


def test_an_export_keeps_the_walk(run, tmp_path):
    x, w, expected = arguments(*STRIDED)
    tilec.compile(convolution(*STRIDED), out_idx=-1, target="sm_90a").export(tmp_path / "kernel")
    np.testing.assert_array_equal(run(tilec.load(tmp_path / "kernel"), x, w), expected)
