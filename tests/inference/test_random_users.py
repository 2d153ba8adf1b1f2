"""One fragment with random users, in loops long enough to pull its layout in every direction."""

import textwrap

import numpy as np
import pytest

from tests.checking import Out, check
from tests.fuzz.trial import load

PROGRAM = """
import tilec.language as T
@T.prim_func
def main(A: T.Tensor(({m}, {n}), "{dtype}"), B: T.Tensor(({m}, {n}), "int32"), Bt: T.Tensor(({n}, {m}), "int32")):
    with T.Kernel(1, threads={threads}):
        x, y = T.alloc_fragment(({m}, {n}), "int32"), T.alloc_fragment(({m}, {n}), "int32")
        row, column = T.alloc_fragment(({m},), "int32"), T.alloc_fragment(({n},), "int32")
        tile = T.alloc_shared(({n}, {m}), "{dtype}")
        T.copy(A, x)
{body}
        T.copy(x, B)
        for j, i in T.Parallel({n}, {m}):
            Bt[j, i] = x[i, j]
"""
EACH = "for i, j in T.Parallel({m}, {n}):\n    "
# Each user leaves `y`, which is then mixed into `x`.
USERS = {
    "T.reduce_sum(x, row, dim=1)\n" + EACH + "y[i, j] = row[i]": lambda x: x.sum(1, keepdims=True),
    "T.reduce_max(x, column, dim=0)\n" + EACH + "y[i, j] = column[j] + i": lambda x: x.max(0) + np.indices(x.shape)[0],
    "T.reduce_sum(x, column, dim=0)\n" + EACH + "y[i, j] = column[j]": lambda x: x.sum(0),
    "T.cumsum(x, y, dim=0, reverse=True)": lambda x: x[::-1].cumsum(0)[::-1],
    "T.cumsum(x, y, dim=1)": lambda x: x.cumsum(1),
    EACH + "y[i, j] = x[0, j] - x[{m} - 1, j]": lambda x: x[0] - x[-1],
    EACH + "y[i, j] = x[i, {n} - 1 - j]": lambda x: x[:, ::-1],
    EACH + "tile[j, i] = x[i, j]\n" + EACH + "y[i, j] = tile[{n} - 1 - j, i]": lambda x: x[:, ::-1],
    "T.copy(T.view(x, ({m}, 4 * {n}), 'uint8'), T.view(y, ({m}, 4 * {n}), 'uint8'))": lambda x: x,
    "T.copy(T.reshape(x, ({n}, {m})), T.reshape(y, ({n}, {m})))": lambda x: x,
}


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(2, 60))])
@pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
def test_any_mix_of_users_gives_the_same_values(run, seed):
    rng = np.random.default_rng(seed)
    m, n = int(rng.choice([1, 4, 6, 16, 32])), int(rng.choice([3, 8, 24, 64, 100, 128]))
    threads, dtype = int(rng.choice([32, 48, 96, 128, 256])), str(rng.choice(["int8", "int16", "int32"]))
    a = rng.integers(0, 101, (m, n))
    x, lines = a, []
    for user in rng.choice(list(USERS), rng.integers(1, 4)):
        times = int(rng.choice([1, 2, 12]))
        step = f"{user}\n{EACH}x[i, j] = (x[i, j] * 3 + y[i, j] + 200) % 101".format(m=m, n=n)
        lines.append(f"for _ in T.serial({times}):\n" + textwrap.indent(step, " " * 4))
        for _ in range(times):
            x = (x * 3 + USERS[user](x) + 200) % 101
    body = textwrap.indent("\n".join(lines), " " * 8)
    program = load(PROGRAM.format(m=m, n=n, threads=threads, dtype=dtype, body=body)).main
    check(run, "sm_90a", program, a.astype(dtype), Out(x, "int32"), Out(np.ascontiguousarray(x.T), "int32"))
