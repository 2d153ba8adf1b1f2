"""`bench` and `profile`. No test here asserts a speed."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from examples.gemm_spellings import gemm_dynamic
from examples.softmax import softmax
from examples.specialised_gemm import specialised_gemm
from tests.explain.programs import line_of, two_kernels
from tilec.measuring.work import gemm_flops
from tilec.runtime import driver


def waits_of(profile):
    return {role.role: {(wait.loc.line, wait.what): wait.count for wait in role.waits} for role in profile.roles}


@pytest.mark.parametrize(
    ("target", "warps"),
    [
        ("sm_80", {"all threads": 16}),
        ("sm_90a", {"consumer": 16, "producer": 4}),
        ("sm_100a", {"consumer": 16, "producer": 4, "issuer": 4}),
    ],
)
def test_each_role_waits_once_for_each_step(target, warps):
    profile = tilec.profile(tilec.compile(gemm(256, 256, 512), target=target), simulate=True)
    assert {role.role: role.warps for role in profile.roles} == warps
    assert profile.device is None and "not times" in str(profile)
    waits, product, load = waits_of(profile), line_of(gemm, "T.gemm("), line_of(gemm, "T.copy(A[")
    if target == "sm_80":
        assert sum(count for (_, what), count in waits["all threads"].items() if what == "cp.async") >= 8
    else:
        assert waits["issuer" if "issuer" in warps else "consumer"][product, "`a`, `b` to be filled"] == 8
        assert waits["producer"][load, "a free stage of `a`, `b`"] == 8
    assert all(0 < sum(wait.share for wait in role.waits) <= 1 for role in profile.roles)


def handover(work):
    @T.prim_func
    def kernel(X: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            done, thread = T.alloc_barrier(32), T.get_thread_binding()
            if thread < 32:
                x = T.alloc_var("float32", X[thread])
                for _ in T.serial(work):
                    x = T.sin(x)
                X[thread] = x
                T.barrier_arrive(done)
            else:
                T.barrier_wait(done, 0)

    return kernel


@pytest.mark.parametrize("simulate", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_a_wait_is_charged_to_the_role_and_the_line_that_wait(simulate):
    profile = tilec.profile(tilec.compile(handover(200)), simulate=simulate)
    worker, waiter = profile.roles
    longest = waiter.waits[0]
    assert (longest.loc.line, longest.what, longest.count) == (
        line_of(handover, "T.barrier_wait"),
        "the mbarrier `done`",
        1,
    )
    assert 0.5 < longest.share <= 1 and longest.what not in [wait.what for wait in worker.waits]


def test_several_kernels_dynamic_sizes_and_returned_outputs_are_profiled():
    profile = tilec.profile(tilec.compile(two_kernels(), out_idx=1, target="sm_80"), {"rows": 40}, simulate=True)
    assert [role.warps for role in profile.roles] == [5 * 4, 2] and len({role.kernel for role in profile.roles}) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    "program",
    [
        gemm(4096, 4096, 4096, 128, 256, 64, 4, 256),
        attention(1, 16, 2048, 128, True),
        specialised_gemm(1024, 1024, 1024),
    ],
)
def test_on_the_card_no_role_waits_longer_than_it_lives(program):
    profile = tilec.profile(tilec.compile(program))
    print(profile)
    assert profile.device == driver.current_device().name and len(profile.roles) >= 2
    assert all(0 < sum(wait.share for wait in role.waits) <= 1.01 and role.cycles < 1e9 for role in profile.roles)


@pytest.mark.gpu
def test_on_the_card_a_bench_and_a_race_give_their_figures():
    pytest.importorskip("torch")
    timing = tilec.bench(tilec.compile(gemm_dynamic(), out_idx=-1), {"M": 1024, "N": 2048, "K": 512})
    print(timing)
    assert (timing.flops, timing.nbytes) == (2 * 1024 * 2048 * 512, 2 * (1024 * 512 + 2048 * 512 + 1024 * 2048))
    assert len(timing.samples) >= 3 and timing.seconds > 0 and np.isfinite(timing.noise)
    difference = tilec.diff(attention(1, 16, 2048, 128, True), softmax(4096, 4096), time=True)
    print(difference.to_text(None))
    assert [each.flops is None for each in difference.timings] == [False, True]


@pytest.mark.skipif(driver.is_available(), reason="there is a GPU")
def test_without_a_gpu_nothing_is_timed():
    with pytest.raises(tilec.DeviceError, match="timing needs a GPU"):
        tilec.bench(tilec.compile(gemm(256, 256, 512), target="sm_80"))


def guarded(visits):
    @T.prim_func
    def kernel(flags: T.Tensor((9,), "int32"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(5, threads=32) as block:
            a, acc = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            for step in T.serial(9):
                if step > block + 3:
                    break
                if step == 1:
                    continue
                if visits(flags, step):
                    T.gemm(a, a, acc)
            T.copy(acc, C)

    return kernel


def test_operations_are_counted_through_loops_and_branches():
    def flops(func, **sizes):
        return gemm_flops(func.program, {size: sizes[size.name] for size in func.program.sizes})

    assert flops(gemm(4096, 2048, 1024)) == flops(gemm_dynamic(), M=4096, N=2048, K=1024) == 2 * 4096 * 2048 * 1024
    assert flops(attention(2, 3, 1024, 64, True)) == 2 * 3 * (8 * 9 // 2) * 4 * 128 * 128 * 64
    runs = sum(step != 1 and step % 3 != 2 for block in range(5) for step in range(block + 4))
    assert flops(guarded(lambda flags, step: step % 3 != 2)) == runs * 2 * 16**3
    assert flops(guarded(lambda flags, step: flags[step] > 0)) is None
