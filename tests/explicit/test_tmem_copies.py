"""Tensor memory as a place for tiles: copies, layouts, views, ranges of threads, and its lifetime."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, check, wide
from tests.explicit.support import on_blackwell

BLACKWELL = "sm_100a"


def round_trip(shape, dtype="float32", threads=128, layout=None, role=None):
    """Stores two halves and loads the whole, so that a wrong place does not cancel out."""
    half, rest = shape[-1] // 2, (slice(None),) * (len(shape) - 1)
    first, end = role or (0, threads)

    @T.prim_func
    def kernel(A: T.Tensor(shape, dtype), B: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=threads):
            tile, held = T.alloc_tmem(shape, dtype), T.alloc_fragment(shape, dtype)
            if layout:
                T.annotate_layout({tile: layout})
            if first <= T.get_thread_binding() < end:
                for part in T.serial(2):
                    box = (*rest, slice(part * half, (part + 1) * half))
                    T.copy(A[box], tile[box])
                T.copy(tile, held)
                T.copy(held, B)

    return kernel


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((128, 50), "float32", {}),
        ((64, 48), "float32", {"threads": 256}),
        ((64, 12), "int32", {}),
        ((2, 128, 24), "bfloat16", {"threads": 256}),
        ((256, 16), "uint8", {}),
        ((128, 20), "float16", {"layout": lambda i, j: (i, 2 * j)}),
        ((2, 32, 4, 8), "float32", {"layout": lambda a, i, k, j: (i + 32 * k, a * 8 + j)}),
        ((128, 16), "float32", {"threads": 192}),
        ((128, 20), "float32", {"threads": 384}),
        ((128, 16), "float32", {"threads": 192, "role": (64, 192)}),
        ((32, 16), "float32", {"threads": 160, "role": (128, 160)}),
    ],
)
def test_round_trips_stay_in_registers(run, no_slow_paths, shape, dtype, options):
    a = Draw().integers(*shape, dtype=dtype, low=0, high=250)
    kernel = check(run, BLACKWELL, round_trip(shape, dtype, **options), a, Out(a, dtype))
    assert not [remark for remark in kernel.remarks if remark.topic == "conversion"]


@pytest.mark.parametrize(("shape", "options"), [((32, 16), {}), ((128, 16), {"threads": 160, "role": (32, 160)})])
def test_warps_that_cannot_share_a_box_pass_it_through_shared_memory(run, shape, options):
    a = Draw().normal(*shape, dtype="float32")
    with pytest.warns(tilec.PerformanceWarning, match="passes through shared memory"):
        check(run, BLACKWELL, round_trip(shape, **options), a, Out(a))


def test_parallel_loops_fills_and_run_time_corners(run, no_slow_paths):
    @T.prim_func
    def kernel(A: T.Tensor((128, 160)), Where: T.Tensor(1, "int32"), B: T.Tensor((128, 160))):
        with T.Kernel(1, threads=128):
            tile = T.alloc_tmem((2, 128, 160), "float32")
            at = Where[0]
            T.fill(tile, 7)
            T.copy(A[:, 0:96], tile[at % 2, :, at : at + 96])
            for i, j in T.Parallel(128, 40):
                tile[1, i, 2 * j] += i
                tile[1, i, 2 * j + 1] *= 2
            for i, j in T.Parallel(128, 32):
                if j < i:
                    tile[1, i, j + 128] = tile[0, i, j] + A[i, j]
            T.copy(tile[1, :, :], B)

    a, expected = Draw().integers(128, 160, dtype="float32"), np.full((128, 160), 7.0)
    expected[:, 5:101] = a[:, :96]
    expected[:, 0:80:2] += np.arange(128)[:, None]
    expected[:, 1:80:2] *= 2
    expected[:, 128:] += np.tril(a[:, :32], -1)
    check(run, BLACKWELL, kernel, a, np.array([5], "int32"), Out(expected))


def test_warpgroups_write_their_own_columns_and_read_the_others(run, no_slow_paths):
    @T.prim_func
    def kernel(A: T.Tensor((128, 64)), B: T.Tensor((128, 64))):
        with T.Kernel(1, threads=256):
            tile, own = T.alloc_tmem((128, 64), "float32"), T.get_warp_group_idx() * 32
            for group in list(range(2)):
                with T.ws(group):
                    T.copy(A[:, 32 * group : 32 * group + 32], tile[:, own : own + 32])
            for group in list(range(2)):
                with T.ws(group):
                    T.copy(tile[:, 32 - own : 64 - own], B[:, 32 * group : 32 * group + 32])

    a = Draw().normal(128, 64, dtype="float32")
    check(run, BLACKWELL, kernel, a, Out(np.roll(a, 32, axis=1)))


def test_views_see_the_same_bytes(run, no_slow_paths):
    @T.prim_func
    def kernel(A: T.Tensor((128, 32), "uint32"), B: T.Tensor((128, 32), "uint16"), C: T.Tensor((128, 16), "uint32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_tmem((128, 32), "uint32")
            T.copy(A, tile)
            T.copy(T.view(tile, (128, 64), "uint16")[:, 32:], B)
            T.copy(T.reshape(tile, (128, 2, 16))[:, 1, :], C)

    a = Draw().integers(128, 32, dtype="uint32", low=0, high=2**32 - 1)
    check(run, BLACKWELL, kernel, a, Out(a.view("uint16")[:, 32:], "uint16"), Out(a[:, 16:], "uint32"))


def test_an_annotated_fragment_picks_the_shape_that_fits_it(run, no_slow_paths):
    def like_sums(i, j):
        return i // 32 * 32 + i % 8 * 4 + j % 8 // 2, i % 32 // 16 * 8 + j // 8 * 4 + i % 16 // 8 * 2 + j % 2

    @T.prim_func
    def kernel(A: T.Tensor((128, 16)), B: T.Tensor((128, 16))):
        with T.Kernel(1, threads=128):
            tile, held = T.alloc_tmem((128, 16), "float32"), T.alloc_fragment((128, 16), "float32")
            T.annotate_layout({held: T.Fragment((128, 16), like_sums)})
            T.copy(A, tile)
            T.copy(tile, held)
            T.copy(held, B)

    a = Draw().normal(128, 16, dtype="float32")
    built = check(run, BLACKWELL, kernel, a, Out(a))
    assert "tcgen05.ld.sync.aligned.16x256b" in built.get_kernel_source()
    assert not [remark for remark in built.remarks if remark.topic == "conversion"]


def test_freed_columns_serve_a_later_tile_and_go_back_early(run):
    @T.prim_func
    def kernel(A: T.Tensor((128, 320)), B: T.Tensor((128, 320))):
        with T.Kernel(1, threads=256):
            one, other = T.alloc_tmem((128, 320), "float32"), T.alloc_tmem((128, 320), "float32")
            staged = T.alloc_shared((128, 320), "float32")
            T.copy(A, one)
            T.copy(one, staged)
            T.deallocate_tmem(one)
            for i, j in T.Parallel(128, 320):
                other[i, j] = staged[i, 319 - j]
            T.copy(other, staged)
            T.deallocate_tmem(other)
            T.copy(staged, B)

    a = Draw().normal(128, 320, dtype="float32")
    source = check(run, BLACKWELL, kernel, a, Out(a[:, ::-1])).get_kernel_source()
    assert source.rindex("tmem_free<512>") < source.rindex("T.copy(staged, B)")


def test_tensor_memory_is_freed_when_blocks_and_warps_return(run):
    @T.prim_func
    def kernel(A: T.Tensor((3, 128, 8)), B: T.Tensor((3, 128, 8))):
        with T.Kernel(3, threads=256) as block:
            tile = T.alloc_tmem((128, 8), "float32")
            T.copy(A[block, :, :], B[block, :, :])
            if block == 0:
                T.thread_return()
            T.copy(A[block - 1, :, :], tile)
            T.sync_threads()
            if T.get_thread_binding() < 128:
                T.copy(tile[:, :4], B[block, :, :4])
                T.thread_return()
            with T.ws(1):
                T.copy(tile[:, 4:], B[block, :, 4:])
                T.deallocate_tmem(tile)

    a = Draw().normal(3, 128, 8, dtype="float32")
    on_blackwell(run, kernel, [a], a[[0, 0, 1]])


def test_single_threads_may_return_after_the_last_use(run):
    @T.prim_func
    def kernel(A: T.Tensor((128, 8)), B: T.Tensor(50)):
        with T.Kernel(1, threads=128):
            tile, staged = T.alloc_tmem((128, 8), "float32"), T.alloc_shared((128, 8), "float32")
            T.copy(A, tile)
            T.copy(tile, staged)
            T.sync_threads()
            thread = T.get_thread_binding()
            if thread >= 50:
                T.thread_return()
            B[thread] = staged[127 - thread, 3]

    a = Draw().normal(128, 8, dtype="float32")
    check(run, BLACKWELL, kernel, a, Out(wide(a)[::-1, 3][:50]))
