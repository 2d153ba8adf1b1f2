"""A loop that hands single tiles from role to role gets the stages that it asks for."""

import functools

import numpy as np
import pytest

import tilec.language as T
from tests.backends.support import cuda, split_at
from tests.checking import Draw, product
from tests.explicit.support import gives
from tests.schedule.decisions import applied, planned

STEPS = 7


def handed_over(stages, twist=None):
    @T.prim_func
    def main(A: T.Tensor((STEPS, 64, 64), "float16"), steps: T.int32, C: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            note = T.alloc_shared((64, 64), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(64 if twist == "two phases" else 128)
            with T.ws(0):
                T.clear(acc)
            for k in T.Pipelined(steps, num_stages=stages):
                with T.ws(0):
                    T.barrier_wait(full, k & 1)
                    T.gemm(a, a, acc)
                    if k == steps - 2:
                        T.copy(acc, note)
                    if twist == "written":
                        T.clear(a)
                    T.barrier_arrive(empty)
                with T.ws(1):
                    T.barrier_wait(empty, 0 if twist == "parity" else (k & 1) ^ 1)
                    if twist == "part":
                        T.tma_copy(A[k, 0:32, :], a[0:32, :], barrier=full)
                    else:
                        T.tma_copy(A[k, 0, 0], a, barrier=full)
                    T.barrier_arrive(full)
            with T.ws(0):
                T.copy(a if twist == "read later" else acc, C[0, 0, 0])
            with T.ws(1):  # its last wait has shown it the end of the last iteration but one
                T.copy(note, C[1, 0, 0])

    return main


@pytest.mark.parametrize("order", ["late", "random"])
@pytest.mark.parametrize(("stages", "steps"), [(2, 2), (2, 7), (3, 6)])
def test_the_loader_runs_ahead_and_still_sees_what_it_saw(run, stages, steps, order):
    a = Draw().integers(STEPS, 64, 64)
    expected = np.cumsum(product(a, a), 0)[[steps - 1, steps - 2]]
    kernel = gives(functools.partial(run, order=order), handed_over(stages), [a, steps], expected)
    assert "own_rings" in applied(kernel)


def test_no_barrier_of_the_block_holds_the_roles_together():
    _, loop = split_at(cuda(handed_over(2), more_stages=False), "for (int k = 0; k < steps")
    assert "full[k & 1]" in loop and "__syncthreads" not in loop


@pytest.mark.parametrize("twist", ["two phases", "written", "parity", "part", "read later"])
def test_any_other_protocol_keeps_its_single_stage(twist):
    assert "own_rings" not in applied(planned(handed_over(2, twist)))
