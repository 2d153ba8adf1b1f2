"""A thread's small array stays in registers, whatever indexes it."""

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, check
from tests.schedule.decisions import planned


@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
def test_an_index_that_is_known_at_run_time_needs_no_stack(run, dtype):
    @T.prim_func
    def kernel(X: T.Tensor((32, 3, 4), dtype), At: T.Tensor((32,), "int32"), Y: T.Tensor((32, 3, 4), dtype)):
        with T.Kernel(1, threads=32):
            t, own = T.get_thread_binding(), T.alloc_local((3, 4), dtype)
            for r, c in T.grid(3, 4):
                own[r, c] = X[t, r, c]
            own[1, At[t]] += own[t % 3, 0]
            for c in T.serial(t % 5):
                own[2, c] = 7
            for r in T.serial(3):
                for c in T.vectorized(4):
                    Y[t, r, c] = own[(r + t) % 3, c]

    x, at, t = Draw().integers(32, 3, 4, dtype=dtype), Draw().integers(32, dtype="int32", low=0), np.arange(32)
    own = x.astype(np.float64)
    own[t, 1, at] += own[t, t % 3, 0]
    own[:, 2] = np.where(np.arange(4) < t[:, None] % 5, 7, own[:, 2])
    built = check(run, "sm_90a", kernel, x, at, Out(own[t[:, None], (np.arange(3) + t[:, None]) % 3], dtype))
    assert [usage.stack_bytes for usage in built.usage.values()] == [0]


def test_a_large_table_is_left_to_local_memory_with_a_remark():
    @T.prim_func
    def kernel(X: T.Tensor((64,)), At: T.Tensor((32,), "int32"), Y: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            t, table = T.get_thread_binding(), T.alloc_local((64,), "float32")
            for i in T.serial(64):
                table[i] = X[i]
            Y[t] = table[At[t]]

    compiled = planned(kernel)
    (remark,) = (remark for remark in compiled.remarks if remark.topic == "private array")
    assert remark.verdict == "declined" and "64 elements" in remark.message and "table[At[t]]" in remark.loc.text
    assert "load_one_of" not in compiled.source
