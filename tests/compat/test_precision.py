"""T.gemm on float32, at either precision."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, product
from tests.schedule.decisions import planned

K = 256


def matmul(precision):
    @T.prim_func
    def main(A: T.Tensor((64, K)), B: T.Tensor((64, K)), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), "float32"), T.alloc_shared((64, 32), "float32")
            c = T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(K // 32, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.gemm(a, b, c, transpose_B=True, clear_accum=k == 0, precision=precision)
            T.copy(c, C)

    return main


def test_the_remark_says_which_precision_a_product_has():
    cut, kept = ({r.message for r in planned(matmul(p)).remarks if r.topic == "precision"} for p in ("tf32", "float32"))
    assert ["cut to TF32" in message for message in (*cut, *kept)] == [True, False]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", pytest.param("sm_100a", marks=pytest.mark.sweep)])
def test_float32_precision_is_as_good_as_a_sum_in_float32(run, target):
    """Half of the rows are positive, so that errors of one sign would add up."""
    a, b = Draw(1).normal(64, K, dtype="float32"), Draw(2).normal(64, K, dtype="float32")
    a[32:], b[32:] = np.abs(a[32:]), np.abs(b[32:])
    a[0, 5], a[1, 7], b[0, 5] = np.inf, np.nan, 1
    with np.errstate(invalid="ignore"):
        exact, serial = product(a, b.T), np.cumsum(a[:, None] * b, axis=2, dtype="float32")[..., -1]
    kernel = tilec.compile(matmul("float32"), target=target)
    for call in (kernel.interpret, lambda *args: run(kernel, *args)):
        c = np.full((64, 64), 7, "float32")
        call(a, b, c)
        np.testing.assert_array_equal(c[:2], exact[:2])
        for part in (np.s_[2:32, :32], np.s_[32:, 32:]):
            ours, theirs = (np.linalg.norm(x[part] - exact[part]) for x in (c, serial))
            assert ours < 2 * theirs
