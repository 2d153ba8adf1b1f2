"""One step of the online softmax, as a macro that other examples share."""

import math

import tilec.language as T

LOG2E = math.log2(math.e)


@T.macro
def online_softmax(score, to_log2, peak, total, acc, boost=0):
    """Turns a tile of scores into weights, and rescales the running `total` and `acc` to the rows' new `peak`.

    The peak is in units of log2, so `to_log2` may differ from tile to tile. The largest weight is 2^boost.
    """
    rows = score.shape[0]
    highest, decay, mass = (T.alloc_fragment((rows,), "float32") for _ in range(3))
    T.reduce_max(score, highest, dim=1)
    for i in T.Parallel(rows):
        new_peak = T.max(peak[i], highest[i] * to_log2 - boost)
        decay[i] = T.exp2(peak[i] - new_peak)
        peak[i] = new_peak
    for i, j in T.Parallel(*score.shape):
        score[i, j] = T.exp2(score[i, j] * to_log2 - peak[i])
    T.reduce_sum(score, mass, dim=1)
    for i in T.Parallel(rows):
        total[i] = total[i] * decay[i] + mass[i]
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] *= decay[i]


@T.macro
def start_softmax(rows, dim):
    """The running peak, total and sum. A finite peak lets a row meet a tile in which it sees no key."""
    peak, total = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")
    acc = T.alloc_fragment((rows, dim), "float32")
    T.fill(peak, -1e30)
    T.clear(total)
    T.clear(acc)
    return peak, total, acc
