"""Lanes join a maximum only if one's own part passes the test that guards it, and the result is the same."""

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, check
from tests.schedule.decisions import applied

ROWS, WIDTH, STEPS = 32, 32, 6


def running_peak(spelling):
    """Each row keeps its maximum, until a step's beats it by more than 5."""

    @T.prim_func
    def kernel(X: T.Tensor((ROWS, STEPS * WIDTH), "float32"), Peaks: T.Tensor((STEPS + 1, ROWS), "float32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((ROWS, WIDTH), "float32")
            seen, peak, gap = (T.alloc_fragment((ROWS,), "float32") for _ in range(3))
            T.clear(peak)
            T.clear(seen)
            for step in T.serial(STEPS):
                T.copy(X[0, step * WIDTH], x)
                T.reduce_max(x, seen, dim=1, clear=spelling != "accumulated")
                if spelling == "two loops":
                    for i in T.Parallel(ROWS):
                        gap[i] = seen[i] - peak[i]
                for i in T.Parallel(ROWS):
                    if spelling == "branch":
                        if seen[i] > peak[i] + 5:
                            peak[i] = seen[i]
                    elif spelling == "else":
                        is_near = seen[i] <= peak[i] + 5
                        peak[i] = peak[i] if is_near else seen[i]
                    elif spelling == "two loops":
                        peak[i] = peak[i] + gap[i] if gap[i] > 5 else peak[i]
                    elif spelling == "both arms":
                        peak[i] = seen[i] if seen[i] > peak[i] + 5 else T.min(peak[i], seen[i] + 1000)
                    else:
                        peak[i] = seen[i] if seen[i] > peak[i] + 5 else peak[i]
                T.copy(peak, Peaks[step, :])
            if spelling == "reused":
                T.copy(peak, seen)
            T.copy(seen if spelling in ("read later", "reused") else peak, Peaks[STEPS, :])

    return kernel


@pytest.mark.parametrize(
    ("spelling", "obstacle"),
    [
        *((spelling, "") for spelling in ("select", "branch", "else", "two loops", "reused")),
        ("both arms", "no test comes between"),
        ("accumulated", "no test comes between"),
        ("read later", "`seen` is also read"),
    ],
)
def test_a_guarded_maximum(run, spelling, obstacle):
    x = Draw().integers(ROWS, STEPS * WIDTH, dtype="float32", low=-9, high=4)
    x[[1, 9, 9, 30], [37, 70, 127, 96]] = 20, 7, 30, 6  # so that some warps join on some steps, and none on the last
    peaks, maxima = [np.zeros(ROWS)], x.reshape(ROWS, STEPS, WIDTH).max(axis=2).T
    for seen in maxima:
        peaks.append(np.where(seen > peaks[-1] + 5, seen, peaks[-1]))
    expected = np.stack([*peaks[1:], maxima[-1] if spelling == "read later" else peaks[-1]])
    kernel = check(run, "sm_90a", running_peak(spelling), x, Out(expected, "float32"))
    (remark,) = (remark for remark in kernel.remarks if remark.topic == "skip_joins")
    assert ("skip_joins" in applied(kernel)) == (not obstacle) and obstacle in remark.message
