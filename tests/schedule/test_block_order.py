"""The order in which tiles of unequal length start."""

import itertools

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, check, wide
from tilec.ir.evaluate import evaluate
from tilec.ir.expr import Var, as_expr
from tilec.plan.order import LongestFirst


@pytest.mark.parametrize(("heads", "batch", "section"), [(4, 2, 4), (5, 3, 4), (3, 1, 7), (7, 2, 1)])
def test_each_tile_comes_once_and_the_launch_ends_on_a_whole_section(heads, batch, section):
    length, number = 6, Var("number", lo=0)
    grid = [as_expr(n) for n in (length, heads, batch)]
    indices = LongestFirst(0, True, as_expr(section)).indices(number, grid, lambda name, value: value)
    numbers = np.arange(length * heads * batch)
    tiles = np.stack([np.broadcast_to(evaluate(at, {number: numbers}), numbers.shape) for at in indices], 1)
    assert sorted(map(tuple, tiles)) == list(itertools.product(range(length), range(heads), range(batch)))
    last = min(section, heads * batch)
    assert list(tiles[-last * length :, 0]) == list(np.repeat(range(length)[::-1], last))


def test_sections_whose_size_the_launch_decides(run, monkeypatch):
    # Two sections' worth of three iterations.
    monkeypatch.setattr("tilec.schedule.grid.order.L2_SHARE", 6 * 64 * 64 * 2)
    batch, rows = T.dynamic("batch, rows")

    @T.prim_func
    def running_sums(A: T.Tensor((batch, rows, 64), "float16"), B: T.Tensor((batch, rows, 64), "float32")):
        with T.Kernel(T.ceildiv(rows, 64), batch) as (tile, n):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(tile + 1, num_stages=2):
                T.copy(A[n, step * 64, 0], a)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += a[i, j]
            T.copy(total, B[n, tile * 64, 0])

    a = Draw().integers(5, 192, 64)
    expected = wide(a).reshape(5, 3, 64, 64).cumsum(1).reshape(a.shape)
    kernel = check(run, "sm_90a", running_sums, a, Out(expected))
    assert any("as many as fit in L2" in remark.message for remark in kernel.remarks)
