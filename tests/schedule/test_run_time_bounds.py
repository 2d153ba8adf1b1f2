"""What the schedule does for sizes, bounds and scales that only the device knows."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, agree, product, wide
from tests.schedule.decisions import BF16, applied, planned

ROWS, COLUMNS, DEPTH = 128, 64, 96


def cut_product(cut, dtype="float32", second=False):
    """Each block stores the rows of its product that `cut(i, j, bound)` keeps. A `second` product is stored whole."""

    @T.prim_func
    def kernel(
        A: T.Tensor((ROWS, DEPTH), BF16),
        B: T.Tensor((COLUMNS, DEPTH), BF16),
        Bounds: T.Tensor((6,), "int32"),
        C: T.Tensor((6, ROWS, COLUMNS), dtype),
        D: T.Tensor((6, ROWS, COLUMNS), "float32"),
    ):
        with T.Kernel(6, threads=256) as n:
            a, b = T.alloc_shared((ROWS, 32), BF16), T.alloc_shared((COLUMNS, 32), BF16)
            sums = [T.alloc_fragment((ROWS, COLUMNS), "float32") for _ in range(1 + second)]
            bound = Bounds[n]
            for acc in sums:
                T.clear(acc)
            for step in T.Pipelined(DEPTH // 32, num_stages=2):
                T.copy(A[0, step * 32], a)
                T.copy(B[0, step * 32], b)
                for acc in sums:
                    T.gemm(a, b, acc, transpose_B=True)
            for i, j in T.Parallel(ROWS, COLUMNS):
                if cut(i, j, bound):
                    C[n, i, j] = sums[0][i, j]
            if second:
                T.copy(sums[1], D[n, 0, 0])

    return kernel


@pytest.mark.parametrize(
    ("cut", "keywords", "taken"),
    [
        (lambda i, j, bound: i < bound, {}, {"warp_stores", "idle groups", "defer_stores"}),
        (lambda i, j, bound: i + 3 <= bound, {"dtype": BF16, "second": True}, {"warp_stores", "defer_stores"}),
        (lambda i, j, bound: i >= bound, {}, set()),
        (lambda i, j, bound: i + j < bound, {}, set()),
    ],
    ids=["first rows", "beside a whole result", "last rows", "diagonal"],
)
@pytest.mark.parametrize("teams", [False, True])
def test_a_store_under_a_bound_leaves_the_other_rows_alone(cut, keywords, taken, teams):
    configs = {"tilec.alternate_tiles": teams}
    kernel = tilec.compile(cut_product(cut, **keywords), target="sm_90a", pass_configs=configs, max_sms=2)
    assert applied(kernel) & {"warp_stores", "idle groups", "defer_stores"} == (
        taken & {"warp_stores"} if teams else taken
    )
    draw, bounds = Draw(), np.array([128, 21, -4, 64, 200, 65], "int32")
    a, b = draw.integers(ROWS, DEPTH, dtype=BF16, low=-1, high=1), draw.integers(COLUMNS, DEPTH, dtype=BF16)
    whole = np.broadcast_to(product(a, b.T), (6, ROWS, COLUMNS))
    keeps = cut(np.arange(ROWS)[:, None], np.arange(COLUMNS), bounds[:, None, None])
    for order in ("late", "early"):
        c, d = (np.full(whole.shape, 7, param.element_type.as_numpy()) for param in kernel.params[3:])
        kernel.simulate(a, b, bounds, c, d, order=order)
        assert (wide(c) == np.where(keeps, whole, 7)).all()
        assert (d == (whole if keywords else 7)).all()


def scaled_steps(change=None):
    @T.prim_func
    def kernel(A: T.Tensor((64, DEPTH), BF16), Scales: T.Tensor((64, 3), "float32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, scale = T.alloc_shared((64, 32), BF16), T.alloc_fragment(64, "float32")
            part, acc = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.clear(acc)
            for step in T.Pipelined(3, num_stages=2):
                if change == "continue" and Scales[0, step] == 0:
                    continue
                T.copy(A[0, step * 32], a)
                for i in T.Parallel(64):
                    scale[i] = Scales[i, step // 2] if change == "slow" else Scales[i, 2 - step] + Scales[1, step]
                T.gemm(a, a, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    acc[i, j] += part[i, j] * scale[i]
                if change == "store":
                    Scales[1, step + 1] = 1
            T.copy(acc, C)

    return kernel


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_scales_are_loaded_an_iteration_early(run, target):
    kernel = tilec.compile(scaled_steps(), target=target)
    assert "early_loads" in applied(kernel)
    a, scales = Draw().integers(64, DEPTH, dtype=BF16), Draw(1).integers(64, 3, dtype="float32")
    factors = (scales[:, ::-1] + scales[1]).repeat(32, 1)
    agree(run, kernel, a, scales, Out(product(wide(a) * factors, a.T), "float32"))


def test_a_load_that_iterations_share_starts_early_only_on_request():
    assert "early_loads" not in applied(planned(scaled_steps("slow")))
    assert "early_loads" in applied(planned(scaled_steps("slow"), early_loads=True))


@pytest.mark.parametrize("change", ["continue", "store"])
def test_a_load_stays_where_moving_it_could_show(change):
    assert "early_loads" not in applied(planned(scaled_steps(change), early_loads=True))


def test_a_run_time_grid_is_walked_with_reciprocals(run):
    layers, rows, columns = T.dynamic("layers, rows, columns")

    @T.prim_func
    def kernel(Visits: T.Tensor((layers, rows, columns), "int32")):
        with T.Kernel(columns, rows, layers, threads=32) as (x, y, z):
            T.use_swizzle(8)
            if T.get_thread_binding() == 0:
                T.atomic_add(Visits[z, y, x], 1)

    built = tilec.compile(kernel, max_sms=3)
    assert "reciprocals" in applied(built)
    for shape in ((1, 1, 4), (2, 7, 4), (1, 8, 12), (3, 11, 4), (1, 16, 8)):
        visits = np.zeros(shape, "int32")
        run(built, visits)
        assert (visits == 1).all()
