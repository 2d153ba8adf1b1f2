"""Accesses keep their side of an acquire or a release, whatever is prefetched, vectorised or stored asynchronously."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, product, wide
from tests.explicit.support import poisoned
from tests.schedule.decisions import applied, planned

pytestmark = pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
F16, F32, I32 = "float16", "float32", "int32"
STEPS = 4
WAIT_SOURCE = """
__device__ void await_flag(const int* flag) {
  while (*(const volatile int*)flag == 0) {}
  __threadfence();
}
"""


@T.macro
def wait(Flag, at, form):
    if form == "while":
        while T.atomic_load(Flag[at], memory_order="acquire") == 0:
            pass
    elif form == "one thread":  # and no barrier, since a tile operation waits for the threads that it is shared among
        if T.get_thread_binding() == 5:
            while T.atomic_load(Flag[at]) == 0:
                pass
    elif form == "bounded":
        for _ in T.serial(1 << 24):
            if T.atomic_add(Flag[at], 0, memory_order="acq_rel", return_prev=True) != 0:
                break
    elif form == "no jump":
        seen = T.alloc_var(I32, init=0)
        for _ in T.serial(3000):
            if seen == 0:
                seen = T.atomic_load(Flag[at], memory_order="acquire")
    else:
        T.import_source(WAIT_SOURCE)
        T.call_extern("handle", "await_flag", T.access_ptr(Flag[at], "r"))


def relay(form):
    """The second block makes the operands of the first, one step at a time."""

    @T.prim_func
    def kernel(
        X: T.Tensor((STEPS, 64, 64), F16),
        Box: T.Tensor((STEPS, 64, 64), F16),
        Flag: T.Tensor((STEPS,), I32),
        Out: T.Tensor((64, 64), F32),
    ):
        with T.Kernel(2, threads=128) as block:
            a, acc = T.alloc_shared((64, 64), F16), T.alloc_fragment((64, 64), F32)
            if block == 0:
                T.clear(acc)
                for step in T.Pipelined(STEPS, num_stages=3):
                    wait(Flag, step, form)
                    T.copy(Box[step, :, :], a)
                    T.gemm(a, a, acc)
                T.copy(acc, Out)
            else:
                for step in T.serial(STEPS):
                    T.copy(X[step, :, :], a)
                    T.copy(a, Box[step, :, :])
                    if T.get_thread_binding() == 77:
                        T.atomic_store(Flag[step], 1, memory_order="release")

    return kernel


@pytest.mark.parametrize("form", ["while", "one thread", "bounded", "call"])
def test_a_block_sees_what_another_has_released(run, target, form):
    x, out = Draw().integers(STEPS, 64, 64), poisoned((64, 64))
    run(tilec.compile(relay(form), target=target), x, poisoned(x.shape, F16), np.zeros(STEPS, I32), out)
    np.testing.assert_array_equal(out, product(x, x).sum(0))


def consumer(form, in_loop):
    """Another kernel writes the operands and the scales, so nothing in this one shows that they change."""

    @T.prim_func
    def kernel(
        A: T.Tensor((400, 128, 256), F16),
        Scale: T.Tensor((STEPS,), F32),
        Flag: T.Tensor((STEPS,), I32),
        Out: T.Tensor((400, 128, 128), F32),
    ):
        with T.Kernel(400, threads=128) as block:
            a = T.alloc_shared((128, 64), F16)
            part, acc = T.alloc_fragment((128, 128), F32), T.alloc_fragment((128, 128), F32)
            T.clear(acc)
            if not in_loop:
                wait(Flag, 0, form)
            for step in T.Pipelined(STEPS, num_stages=2):
                if in_loop:
                    wait(Flag, step, form)
                T.copy(A[block, 0, step * 64], a)
                T.gemm(a, a, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, 128):
                    acc[i, j] += part[i, j] * Scale[step]
            T.copy(acc, Out[block, :, :])

    return kernel


@pytest.mark.parametrize("in_loop", [False, True], ids=["before the loop", "in the loop"])
@pytest.mark.parametrize("form", ["while", "bounded", "no jump", "call"])
def test_no_load_moves_above_an_acquire(form, in_loop):
    compiled = planned(consumer(form, in_loop), persistent=True, multicast=True)
    early = {"prefetch", "early_loads"}
    assert applied(compiled) & {"persistent", "multicast", *early} == (set() if in_loop else early)
    assert "tma_load" not in compiled.source and "__restrict__" not in compiled.source


def signalling(rows, then_waits=False):
    """Each block stores its product and releases a flag. The last block adds the products up."""

    @T.prim_func
    def kernel(
        A: T.Tensor((rows, 64, 128), F16),
        Parts: T.Tensor((rows, 64, 64), F32),
        Count: T.Tensor((1,), I32),
        Seen: T.Tensor((rows,), I32),
    ):
        with T.Kernel(rows, threads=128) as block:
            a, acc = T.alloc_shared((64, 64), F16), T.alloc_fragment((64, 64), F32)
            T.clear(acc)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[block, 0, step * 64], a)
                T.gemm(a, a, acc, transpose_B=True)
            T.copy(acc, Parts[block, :, :])
            if T.get_thread_binding() == 100:
                if then_waits:
                    Seen[block] = T.atomic_add(Count[0], 1, memory_order="acq_rel", return_prev=True)
                else:
                    T.atomic_add(Count[0], 1, memory_order="release")
                    T.device_assert(Seen[block] == 0)

    return kernel


@pytest.mark.parametrize("stop_at", [0, 2])
def test_stores_have_landed_at_a_release(stop_at):
    """A failing assertion stops the simulator, with memory as another kernel could see it."""
    kernel = tilec.compile(signalling(3), target="sm_90a", max_sms=1)
    assert {"warp_stores", "persistent"} <= applied(kernel) and "defer_stores" not in applied(kernel)
    a, parts, count = Draw().integers(3, 64, 128), poisoned((3, 64, 64)), np.zeros(1, I32)
    with pytest.raises(tilec.SimulationError, match="assert"):
        kernel.simulate(a, parts, count, (np.arange(3) == stop_at).astype(I32))
    landed = (parts == product(a, a.mT)).all((1, 2))
    assert landed[stop_at] and landed.sum() >= count[0] > 0


def test_loads_before_every_acquire_keep_their_producer(run):
    kernel = tilec.compile(signalling(3, then_waits=True), target="sm_90a")
    assert "tma_load" in kernel.get_kernel_source()
    a, parts, seen = Draw().integers(3, 64, 128), poisoned((3, 64, 64)), poisoned((3,), I32)
    run(kernel, a, parts, np.zeros(1, I32), seen)
    np.testing.assert_array_equal(parts, product(a, a.mT))
    assert sorted(seen) == [0, 1, 2]


def test_wide_accesses_keep_their_side_within_an_iteration(run, target):
    @T.prim_func
    def kernel(
        X: T.Tensor((512,), F32), Box: T.Tensor((512,), F32), Flag: T.Tensor((512,), I32), Y: T.Tensor((512,), F32)
    ):
        with T.Kernel(2, threads=32) as block:
            if block == 0:
                for i in T.Parallel(512):
                    while T.atomic_load(Flag[i], memory_order="acquire") == 0:
                        pass
                    Y[i] = Box[i]
            else:
                for i in T.Parallel(512):
                    Box[i] = X[i]
                    T.atomic_store(Flag[i], 1, memory_order="release")

    x, y = Draw().normal(512, dtype=F32), poisoned((512,))
    run(tilec.compile(kernel, target=target), x, poisoned((512,)), np.zeros(512, I32), y)
    np.testing.assert_array_equal(y, x)


def test_a_prefetch_stays_behind_a_barrier_with_another_role(run, target):
    @T.prim_func
    def kernel(X: T.Tensor((STEPS, 1024), F32), Box: T.Tensor((STEPS, 1024), F32), Y: T.Tensor((STEPS, 1024), F32)):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((1024,), F32)
            with T.ws(0):
                for step in T.Pipelined(STEPS, num_stages=3):
                    T.sync_threads(1, 256)
                    T.copy(Box[step, :], tile)
                    for i in T.Parallel(1024):
                        Y[step, i] = tile[1023 - i]
            with T.ws(1):
                for step in T.serial(STEPS):
                    T.copy(X[step, :], Box[step, :])
                    T.sync_threads(1, 256)

    x, y = Draw().normal(STEPS, 1024, dtype=F32), poisoned((STEPS, 1024))
    run(tilec.compile(kernel, target=target), x, poisoned(x.shape), y)
    np.testing.assert_array_equal(wide(y), x[:, ::-1])


def test_a_pure_function_leaves_the_schedule_alone():
    @T.prim_func
    def kernel(A: T.Tensor((64, 256), F16), Out: T.Tensor((64, 64), F32)):
        with T.Kernel(1, threads=128):
            T.import_source('__device__ float same(float x) { asm volatile("" : "+f"(x)); return x; }')
            a, acc = T.alloc_shared((64, 64), F16), T.alloc_fragment((64, 64), F32)
            T.fill(acc, T.call_extern(F32, "same", 1.0))
            for step in T.Pipelined(STEPS, num_stages=2):
                T.copy(A[0, step * 64], a)
                T.gemm(a, a, acc)
            T.copy(acc, Out)

    assert "tma_load" in planned(kernel).source
