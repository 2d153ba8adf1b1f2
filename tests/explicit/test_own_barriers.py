"""Programs that switch the compiler's barriers off, and the waits that it adds among wgmmas issued by hand."""

import re

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, product
from tests.explicit.support import gives
from tests.fuzz.clobbers import clobbers
from tests.schedule.decisions import applied, planned
from tilec.intrinsics import WGMMATensorCoreIntrinEmitter
from tilec.layout import make_wgmma_swizzled_layout

pytestmark = pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
F16, F32 = "float16", "float32"
OWN_BARRIERS = {"tl.disable_thread_storage_sync": True}
# Whether a thread belongs to the role that reads, and its number among the 64 readers.
READERS = {
    "first warps": (lambda t: t < 64, lambda t: t),
    "last warps": (lambda t: t >= 192, lambda t: t - 192),
    "warps in the middle": (lambda t: T.And(t >= 64, t < 128), lambda t: t - 64),
    "parts of warps": (lambda t: T.And(t >= 8, t < 72), lambda t: t - 8),
}


def hand_over(readers, number=None):
    is_reader, place = READERS[readers]

    @T.prim_func
    def kernel(X: T.Tensor((3, 64), F32), Y: T.Tensor((3, 64), F32)):
        with T.Kernel(1, threads=256):
            t, box = T.get_thread_binding(), T.alloc_shared((64,), F32)
            if is_reader(t):
                for step in T.serial(3):
                    T.sync_threads(number)
                    Y[step, place(t)] = box[63 - place(t)]
                    T.sync_threads(number)
            else:
                for step in T.serial(3):
                    if t >= 128 and t < 192:
                        box[t - 128] = X[step, t - 128]
                    T.sync_threads(number)
                    T.sync_threads(number)

    return kernel


@pytest.mark.parametrize("readers", READERS)
def test_bare_barriers_in_each_branch_are_one(run, readers):
    x = Draw().normal(3, 64, dtype=F32)
    kernel = gives(run, hand_over(readers), [x], x[:, ::-1], pass_configs=OWN_BARRIERS)
    with pytest.raises(tilec.ProgramError, match="a barrier between threads in different branches"):
        kernel.interpret(x, np.zeros_like(x))


def test_numbered_barriers_without_a_count_are_one_in_any_program(run):
    x = Draw().normal(3, 64, dtype=F32)
    gives(run, hand_over("first warps", number=3), [x], x[:, ::-1])


def test_a_role_that_returns_meets_the_code_after_it(run):
    @T.prim_func
    def kernel(X: T.Tensor((128,), F32), Y: T.Tensor((128,), F32)):
        with T.Kernel(1, threads=256):
            t, box = T.get_thread_binding(), T.alloc_shared((128,), F32)
            if t >= 128:
                box[t - 128] = X[t - 128]
                T.sync_threads()
                T.thread_return()
            T.sync_threads()
            Y[t] = box[127 - t % 128]

    x = Draw().normal(128, dtype=F32)
    gives(run, kernel, [x], x[::-1], pass_configs=OWN_BARRIERS)


def test_a_bare_barrier_in_one_role_alone_is_that_roles(run):
    @T.prim_func
    def kernel(X: T.Tensor((128,), F32), Y: T.Tensor((128,), F32)):
        with T.Kernel(1, threads=256):
            t, first, second = T.get_thread_binding(), T.alloc_shared((128,), F32), T.alloc_shared((128,), F32)
            done = T.alloc_barrier(128)
            if t < 128:
                first[t] = X[t]
                T.sync_threads()
                second[t] = first[127 - t]
                T.barrier_arrive(done)
            else:
                T.barrier_wait(done, 0)
                Y[t - 128] = second[t - 128]

    x = Draw().normal(128, dtype=F32)
    gives(run, kernel, [x], x[::-1], pass_configs=OWN_BARRIERS)


@pytest.mark.parametrize("by_threads", [False, True], ids=["tile operation", "threads"])
def test_tile_operations_of_a_role_are_ordered_all_the_same(run, target, by_threads):
    @T.prim_func
    def kernel(A: T.Tensor((2, 2, 64, 64), F16), C: T.Tensor((2, 2, 64, 64), F32)):
        with T.Kernel(1, threads=256):
            t = T.get_thread_binding()
            for role in (0, 1):
                with T.ws(role):
                    a, out = T.alloc_shared((64, 64), F16), T.alloc_shared((64, 64), F32)
                    acc = T.alloc_fragment((64, 64), F32)
                    for step in T.serial(2):
                        T.copy(A[role, step, :, :], a)
                        T.gemm(a, a, acc, clear_accum=True)
                        T.copy(acc, out)
                        if by_threads:
                            for j in T.serial(32):
                                C[role, step, t % 64, t // 64 % 2 * 32 + j] = out[t % 64, t // 64 % 2 * 32 + j]
                        else:
                            T.copy(out, C[role, step, :, :])

    a = Draw().integers(2, 2, 64, 64)
    built = gives(run, kernel, [a], product(a, a), target=target, pass_configs=OWN_BARRIERS)
    assert "__syncthreads" not in built.get_kernel_source()  # the roles do not wait for each other


def test_no_barrier_is_added_between_the_threads_own_accesses_or_beside_the_programs():
    @T.prim_func
    def kernel(X: T.Tensor((128,), F32), Y: T.Tensor((2, 128), F32)):
        with T.Kernel(1, threads=256):
            t, one, other = T.get_thread_binding(), T.alloc_shared((128,), F32), T.alloc_shared((128,), F32)
            with T.ws(0):
                one[t] = X[t]
                T.sync_warp()
                Y[0, t] = one[t ^ 1]
                T.copy(X, other)
                T.sync_threads(2, 128)
                for i in T.Parallel(128):
                    Y[1, i] = other[127 - i]

    calls = re.findall(
        r"^ +(named_barrier_sync\(\d+|__syncthreads)", planned(kernel, insert_barriers=False).source, re.M
    )
    assert calls == ["named_barrier_sync(2"]


def emitter():
    return WGMMATensorCoreIntrinEmitter(F16, F16, F32, False, True, 4, 1, 16, 64, 64)


def restarting(by_atoms):
    """Only the last iteration's product is read, so ptxas could take the others for dead while they run."""

    @T.prim_func
    def kernel(A: T.Tensor((5, 64, 64), F16), iterations: T.int32, C: T.Tensor((64, 64), F32)):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((5, 64, 64), F16), T.alloc_fragment((64, 64), F32)
            T.annotate_layout({a: make_wgmma_swizzled_layout(a)})
            T.copy(A, a)
            for step in T.serial(iterations):
                if by_atoms:
                    emitter().wgmma(a[step, :, :], a[step, :, :], acc, clear_accum=True, wg_wait=1)
                else:
                    T.wgmma_gemm(a[step, :, :], a[step, :, :], acc, transpose_B=True, clear_accum=True)
            T.wait_wgmma(0)
            T.copy(acc, C)

    return kernel


@pytest.mark.parametrize("by_atoms", [False, True], ids=["wgmma_gemm", "atoms"])
def test_a_wgmma_ends_before_another_clears_its_accumulator(run, by_atoms):
    a = Draw().integers(5, 64, 64)
    kernel = gives(run, restarting(by_atoms), [a, 5], product(a[4], a[4].T))
    loop = kernel.get_kernel_source().split("for (int step")[1]
    assert loop.index("warpgroup_wait<0>") < loop.index("wgmma_ss")
    assert not clobbers(kernel.get_sass())


def from_registers(by_atoms, changes):
    @T.prim_func
    def kernel(A: T.Tensor((3, 64, 64), F16), iterations: T.int32, C: T.Tensor((64, 64), F32)):
        with T.Kernel(1, threads=128):
            a, b, acc = (
                T.alloc_fragment((64, 64), F16),
                T.alloc_shared((3, 64, 64), F16),
                T.alloc_fragment((64, 64), F32),
            )
            T.annotate_layout({b: make_wgmma_swizzled_layout(b)})
            T.copy(A, b)
            T.copy(A[0, :, :], a)
            T.clear(acc)
            for step in T.serial(iterations):
                T.wait_wgmma(0)
                if changes:
                    T.copy(A[step, :, :], a)
                if by_atoms:
                    emitter().wgmma(a, b[step, :, :], acc, wg_wait=-1)
                else:
                    T.wgmma_gemm(a, b[step, :, :], acc, transpose_B=True)
            T.wait_wgmma(0)
            T.copy(acc, C)

    return kernel


@pytest.mark.parametrize("changes", [False, True], ids=["constant", "changing"])
@pytest.mark.parametrize("by_atoms", [False, True], ids=["wgmma_gemm", "atoms"])
def test_a_register_operand_is_safe_from_the_toolchain(run, by_atoms, changes):
    a = Draw().integers(3, 64, 64)
    kernel = gives(run, from_registers(by_atoms, changes), [a, 3], product(a if changes else a[0], a.mT).sum(0))
    assert applied(kernel) & {"wgmma wait", "live operand"} == {"wgmma wait" if changes else "live operand"}
    assert not clobbers(kernel.get_sass())


def test_a_loop_that_only_clears_on_its_first_iteration_keeps_a_wgmma_in_flight():
    @T.prim_func
    def kernel(A: T.Tensor((4, 64, 64), F16), C: T.Tensor((2, 64, 64), F32)):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((4, 64, 64), F16), T.alloc_fragment((64, 64), F32)
            T.annotate_layout({a: make_wgmma_swizzled_layout(a)})
            T.copy(A, a)
            for tile in T.serial(2):
                for step in T.serial(4):
                    emitter().wgmma(a[step, :, :], a[step, :, :], acc, clear_accum=step == 0, wg_wait=1)
                T.wait_wgmma(0)
                T.copy(acc, C[tile, :, :])

    assert "wgmma wait" not in applied(planned(kernel))
