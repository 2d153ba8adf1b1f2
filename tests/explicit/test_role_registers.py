"""A hand-written loading warpgroup gives its registers to the others, unless the program divides them itself."""

import pytest

import tilec.language as T
from tests.checking import Draw, product
from tests.explicit.support import gives
from tests.schedule.decisions import applied, planned

STEPS = 5


def two_roles(rows=128, twist=None):
    @T.prim_func
    def main(A: T.Tensor((STEPS, 128, 64), "float16"), C: T.Tensor((rows, 128), "float32")):
        with T.Kernel(1, threads=256):
            a, acc = T.alloc_shared((128, 64), "float16"), T.alloc_fragment((rows, 128), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            if twist == "switched off":
                T.disable_warp_group_reg_alloc()
            with T.ws(1):
                T.clear(acc)
            for k in T.serial(STEPS):
                parity = k % 2
                with T.ws(0):
                    T.barrier_wait(empty, 1 - parity)
                    T.tma_copy(A[k, 0, 0], a, barrier=full)
                    T.barrier_arrive(full)
                with T.ws(1):
                    T.barrier_wait(full, parity)
                    T.gemm(a[:rows, :], a, acc, transpose_B=True)
                    T.barrier_arrive(empty)
            with T.ws(1):
                T.copy(acc, C)
            if twist == "all threads go on":
                T.copy(A[0, 0, 0], a)

    return main


def test_two_blocks_then_share_an_sm(run):
    a = Draw().integers(STEPS, 128, 64)
    kernel = gives(run, two_roles(), [a], product(a, a.mT).sum(0))
    (usage,) = kernel.usage.values()
    assert "role_registers" in applied(kernel) and (usage.registers, usage.spill_bytes) == (128, 0)


@pytest.mark.parametrize(("rows", "twist"), [(64, None), (128, "switched off"), (128, "all threads go on")])
def test_other_programs_keep_an_even_share(rows, twist):
    assert "setmaxnreg" not in planned(two_roles(rows, twist)).source
