"""A detour is called slow by its share of the kernel's time."""

import pytest

import tilec
import tilec.language as T
from tests.inference.support import said, translated
from tilec.layout import make_linear_layout

Square = T.Tensor((64, 64), "float16")


def with_gemms(detour, gemms, steps=64):
    """A loop that holds a detour, and then another of so many GEMMs."""

    @T.prim_func
    def main(A: Square, C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, acc, clear_accum=True)
            for _ in T.serial(steps):
                detour(a, acc)
            for _ in T.serial(gemms):
                T.gemm(a, a, acc)
            T.copy(acc, C)

    return main


@T.macro
def down_a_column(a, acc):
    tile, t = T.alloc_shared((128, 16), "float32"), T.get_thread_binding()
    T.annotate_layout({tile: make_linear_layout(tile)})
    row = 127 - t
    tile[row, 0] = a[0, 0]  # here
    T.sync_threads()
    for i, j in T.Parallel(64, 64):
        acc[i, j] += tile[0, 0]


@T.macro
def transposed(a, acc):
    turned = T.alloc_fragment((64, 64), "float32")
    T.gemm(a, a, turned, clear_accum=True)
    for i, j in T.Parallel(64, 64):  # here
        acc[i, j] += turned[j, i]


@T.macro
def in_two_shapes(a, acc):
    tall = T.reshape(a, (128, 32))
    T.gemm(tall[0:64, :], tall[64:128, :], acc, transpose_B=True)  # here


@T.macro
def column_sums(a, acc):
    sums = T.alloc_fragment((64,), "float32")
    T.annotate_layout({acc: T.Fragment((64, 64), lambda i, j: (j // 16 * 32 + i % 32, i // 32 * 16 + j % 16))})
    T.reduce_sum(acc, sums, dim=0)  # here
    for i, j in T.Parallel(64, 64):
        acc[i, j] -= sums[j]


DETOURS = {"banks": down_a_column, "conversion": transposed, "view": in_two_shapes, "reduction": column_sums}


@pytest.mark.parametrize("topic", DETOURS)
def test_a_detour_is_slow_only_beside_little_other_work(topic):
    [slow] = [x for x in said(translated(with_gemms(DETOURS[topic], gemms=1)), topic) if x.verdict == "slow"]
    assert slow.loc.text.endswith("# here") and "% of the block's estimated time" in slow.message
    assert all(x.verdict != "slow" for x in said(translated(with_gemms(DETOURS[topic], gemms=5000)), topic))


def test_conflicts_count_for_each_step_of_a_loop_inside_a_parallel_one():
    @T.prim_func
    def main(A: T.Tensor((128, 64)), B: T.Tensor((128,))):
        with T.Kernel(1000):
            tile, total = T.alloc_shared((128, 64), "float32"), T.alloc_fragment((128,), "float32")
            T.annotate_layout({tile: make_linear_layout(tile)})
            T.copy(A, tile)
            T.clear(total)
            for i in T.Parallel(128):
                for j in T.serial(0, 64, 3):
                    total[i] += tile[i, j]
            T.copy(total, B)

    assert [remark.verdict for remark in said(translated(main), "banks")] == ["slow"]


def test_lanes_that_sit_out_meet_no_conflicts():
    @T.macro
    def by_one_lane(a, acc):
        tile, t = T.alloc_shared((128, 32), "float32"), T.get_thread_binding()
        T.annotate_layout({tile: make_linear_layout(tile)})
        if t % 32 == 0:
            tile[t, 0] = a[0, 0]

    assert not said(translated(with_gemms(by_one_lane, gemms=1)), "banks")


def histogram(bins):
    @T.prim_func
    def main(X: T.Tensor((512, 128), "int32"), Counts: T.Tensor((bins, 128), "int32")):
        with T.Kernel(1):
            counts, t = T.alloc_local((bins,), "int32"), T.get_thread_binding()
            for n in T.serial(bins):
                counts[n] = 0
            for k in T.serial(512):
                counts[X[k, t] % bins] += 1
            for n in T.serial(bins):
                Counts[n, t] = counts[n]

    return main


def test_strict_refuses_a_stack_frame_in_a_hot_loop():
    with pytest.raises(tilec.PerformanceError, match="`counts` lies in a stack frame") as raised:
        tilec.compile(histogram(200), strict=True)
    assert "+= 1" in raised.value.loc.text


def test_an_array_that_ptxas_keeps_in_registers_draws_no_warning():
    @T.prim_func
    def main(X: T.Tensor((512, 128), "int32"), n: T.int32):
        with T.Kernel(1):
            sums, t = T.alloc_local((2,), "int32"), T.get_thread_binding()
            at = T.alloc_var("int32", init=1)  # a constant, as only nvcc sees
            sums[1] = 0
            for k in T.serial(512):
                sums[at] += X[k, t]
            X[0, t] = sums[at]

    assert not said(tilec.compile(main, strict=True), "stack")
