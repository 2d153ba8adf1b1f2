"""Tiles pass through a pipelined loop, which is where the compiler most wants TMA and cp.async."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Out, product, wide


def window(array, top, left, rows, columns):
    """A box of `array`, with zeros where it overhangs."""
    return np.pad(array, 512)[512 + top : 512 + top + rows, 512 + left : 512 + left + columns]


def test_each_call_may_bring_another_base_pitch_offset_and_size(agree, target, draw):
    M, N, pitch = T.dynamic("M, N, pitch")

    @T.prim_func
    def main(A: T.StridedTensor((M, N), (pitch, 1), T.float16), left: T.int32, B: T.Tensor((M, N), T.float16)):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 64), T.float16)
            for k in T.Pipelined(T.ceildiv(M, 16), num_stages=2):
                T.copy(A[16 * k, left], tile)
                T.copy(tile, B[16 * k, 0])

    kernel = tilec.compile(main, target=target)
    for rows, columns, stride, left, skew in [
        (40, 64, 64, 0, 0),
        (20, 40, 72, 8, 16),
        (20, 40, 72, 3, 0),
        (33, 37, 41, 0, 2),
    ]:
        a = draw.normal(rows, stride)[:, :columns]
        agree(kernel, a, left, Out(window(a, 0, left, rows, columns), "float16"), skew=skew)


def test_a_tiny_buffer_does_not_shift_a_swizzled_tile(check, draw):
    @T.prim_func
    def main(Scale: T.Tensor((4, 4)), A: T.Tensor((4, 64, 64), T.float16), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            once = T.alloc_shared((3,), T.float32)
            staged = T.alloc_shared((4,), T.float32)
            a = T.alloc_shared((64, 64), T.float16)
            acc = T.alloc_fragment((64, 64), T.float32)
            T.copy(Scale[0, :3], once)
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=3):
                T.copy(Scale[k, :], staged)
                T.copy(A[k, :, :], a)
                T.gemm(a, a, acc)
                for i, j in T.Parallel(64, 64):
                    acc[i, j] += staged[j % 4] * once[2]
            T.copy(acc, C)

    scale, a = draw.integers(4, 4, dtype="float32", low=1), draw.integers(4, 64, 64)
    check(main, scale, a, Out(product(a, a).sum(axis=0) + np.tile(scale.sum(axis=0), 16) * scale[0, 2]))


@pytest.mark.parametrize(
    ("rows", "columns", "swizzled"), [(264, 16, True), (8, 320, True), (4, 520, False)], ids=["tall", "wide", "linear"]
)
def test_boxes_beyond_the_descriptors_limits_are_split(check, draw, rows, columns, swizzled):
    Tensor = T.Tensor((2 * rows, columns), T.float16)

    @T.prim_func
    def main(A: Tensor, Stored: Tensor, Added: Tensor, Seen: Tensor):
        with T.Kernel(1):
            tile = T.alloc_shared((rows, columns), T.float16)
            if swizzled:
                T.annotate_layout({tile: tilec.layout.make_swizzled_layout(tile)})
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[rows * k, 0], tile)
                T.copy(tile, Stored[rows * k, 0])
                T.atomic_add(Added[rows * k, 0], tile)
                for i, j in T.Parallel(rows, columns):
                    Seen[rows * k + i, j] = -tile[i, j]

    a = draw.integers(2 * rows, columns, low=-999, high=999)
    check(main, a, Out(a, "float16"), Out(a + 1, "float16", 1), Out(-a, "float16"))


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment], ids=["shared", "fragment"])
def test_each_dimension_has_its_own_edges(check, draw, allocate):
    corners = np.int32([[-3, -1], [15, 3], [4, 5], [20, 0], [-16, 1], [2, -9]])  # columns in eights

    @T.prim_func
    def main(
        A: T.Tensor((3, 20, 40)),
        Corners: T.Tensor((6, 2), T.int32),
        Tiles: T.Tensor((6, 16, 32)),
        B: T.Tensor((3, 20, 40)),
    ):
        with T.Kernel(1):
            tile = allocate((16, 32), T.float32)
            for k in T.Pipelined(6, num_stages=2):
                top, left = Corners[k, 0], Corners[k, 1] * 8
                T.copy(A[1, top, left], tile)
                T.copy(tile, Tiles[k, :, :])
                T.copy(tile, B[0, top, left])
                T.atomic_add(B[2, top, left], tile)

    a, hits = draw.integers(3, 20, 40, dtype="float32", low=1, high=99), np.zeros((20, 40))
    for top, left in corners * [1, 8]:
        hits[max(top, 0) : max(top + 16, 0), max(left, 0) : max(left + 32, 0)] += 1
    tiles = np.stack([window(a[1], top, 8 * left, 16, 32) for top, left in corners])
    check(main, a, corners, Out(tiles), Out(a[1] * np.stack([hits > 0, 0 * hits, hits]), initial=0))


def test_the_end_of_a_packed_sequence_is_not_a_tensor_edge(check, draw):
    @T.prim_func
    def main(A: T.Tensor((64, 32), T.float16), Starts: T.Tensor((4,), T.int32), B: T.Tensor((64, 32), T.float16)):
        with T.Kernel(3) as n:
            tile = T.alloc_shared((32, 32), T.float16)
            start, length = Starts[n], Starts[n + 1] - Starts[n]
            T.copy(A[start, 0], tile)
            for i, j in T.Parallel(32, 32):
                tile[i, j] += n
            T.copy(tile[0:length, :], B[start : start + length, :])

    a, starts = draw.integers(64, 32), np.int32([0, 21, 21, 50])
    expected = np.concatenate([a[:21], a[21:50] + 2, np.full((14, 32), 9)])
    check(main, a, starts, Out(expected, "float16", 9))


def test_a_safe_value_replaces_zero_on_every_path(check, draw):
    @T.prim_func
    def main(A: T.Tensor((40, 24), T.float16), B: T.Tensor((48, 32), T.float16)):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 32), T.float16)
            T.annotate_safe_value({A: -5})
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[16 * k, 0], tile)
                T.copy(tile, B[16 * k, 0])

    a = draw.normal(40, 24)
    check(main, a, Out(np.pad(a, (0, 8), constant_values=-5), "float16"))


def test_a_view_of_a_swizzled_tile_is_in_logical_order(check, draw):
    @T.prim_func
    def main(A: T.Tensor((16, 64), T.float16), B: T.Tensor((32, 16), T.int32)):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 64), T.float16)
            T.annotate_layout({tile: tilec.layout.make_full_bank_swizzled_layout(tile)})
            T.copy(A, tile)
            T.copy(T.view(tile, (32, 16), T.int32), B)

    a = draw.normal(16, 64)
    check(main, a, Out(a.view("int32").reshape(32, 16), "int32"))


def test_an_empty_sum_still_writes_its_output_and_an_empty_grid_is_skipped(agree, target, draw):
    M, K = T.dynamic("M, K")

    @T.prim_func
    def main(A: T.Tensor((M, K), T.float16), B: T.Tensor((32, K), T.float16), C: T.Tensor((M, 32))):
        with T.Kernel(T.ceildiv(M, 64)) as row:
            a = T.alloc_shared((64, 32), T.float16)
            b = T.alloc_shared((32, 32), T.float16)
            acc = T.alloc_fragment((64, 32), T.float32)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=2):
                T.copy(A[64 * row, 32 * k], a)
                T.copy(B[0, 32 * k], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[64 * row, 0])

    kernel = tilec.compile(main, target=target)
    for rows, depth in [(70, 72), (10, 0), (0, 32), (10, 40)]:
        a, b = draw.integers(rows, depth), draw.integers(32, depth)
        agree(kernel, a, b, Out(wide(a) @ wide(b).T))
