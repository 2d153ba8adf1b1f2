"""Jumps in vectorised loops, signs and sizes at the ends of their ranges, and programs that are very long or deep."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, check
from tests.fuzz.trial import load
from tests.schedule.decisions import planned
from tilec.ir import stmt

I32 = "int32"


@pytest.mark.parametrize("width", [3, 8, 32])
@pytest.mark.parametrize("jump", ["break", "continue", "return"])
def test_a_jump_in_a_vectorized_loop(run, jump, width):
    @T.prim_func
    def kernel(X: T.Tensor((32, 2, width), I32), Stop: T.Tensor((32,), I32), Y: T.Tensor((32, 2, width), I32)):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            for row in T.serial(2):
                for i in T.vectorized(width):
                    if i == Stop[t]:
                        if jump == "break":
                            break
                        elif jump == "continue":
                            continue
                        else:
                            T.thread_return()
                    Y[t, row, i] = X[t, row, i]

    x, stop = Draw().integers(32, 2, width, dtype=I32, low=1, high=99), np.arange(32, dtype=I32) % (width + 1)
    _, row, i = np.indices(x.shape)
    at = stop[:, None, None]
    stored = {"break": i < at, "continue": i != at, "return": (i < at) & ((row == 0) | (at == width))}[jump]
    check(run, "sm_80", kernel, x, stop, Out(x * stored, I32, initial=0))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint32"])
def test_ceildiv_and_align_up_round_up_for_any_signs(run, dtype):
    limits = np.iinfo(dtype)
    values = [n for n in (-9, -8, -1, 0, 1, 7, 8, limits.max - 1, limits.max) if n >= limits.min]
    a, b = (np.array(side, dtype) for side in zip(*((x, y) for x in values for y in values if y), strict=True))

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, dtype), B: T.Tensor(a.shape, dtype), Y: T.Tensor((2, len(a)), "int64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(len(a)):
                Y[0, i] = T.ceildiv(A[i], B[i])
                divisor = B[i]
                Y[1, i] = T.align_up(i % 9, divisor)

    quotients = [-(-int(x) // int(y)) for x, y in zip(a, b, strict=True)]
    multiples = [-(-(i % 9) // int(y)) * int(y) for i, y in enumerate(b)]
    check(run, "sm_80", kernel, a, b, Out(np.array([quotients, multiples]), "int64"))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_rounding_up_a_named_value_or_an_argument_does_not_overflow(run, dtype):
    top, bottom = np.iinfo(dtype).max, np.iinfo(dtype).min
    values = [top, top - 1, top - 62, top - 63, top - 64, 65, 64, 1, 0, -1, -64, bottom + 5]
    step = 2**29 + 1

    @T.prim_func
    def kernel(A: T.Tensor((len(values),), dtype), last: T.dtype(dtype), Y: T.Tensor((len(values), 9), dtype)):
        with T.Kernel(len(values), threads=32) as b:
            n = A[b]
            trips = T.alloc_local((2,), dtype)
            trips[0], trips[1] = 0, 0
            stride = T.cast(step, dtype) << (T.dtype(dtype).bits - 32)
            for _ in T.serial(0, n, stride):
                trips[0] += 1
            for _ in T.serial(0, n, stride + A[8]):
                trips[1] += 1
            if T.get_thread_binding() == 0:
                Y[b, 0] = T.ceildiv(n, 64)
                Y[b, 1] = T.ceildiv(n - 5, 100)
                Y[b, 2] = T.ceildiv(T.max(n, 0), 64)
                Y[b, 3] = T.ceildiv(n, b + 2)
                Y[b, 4] = T.ceildiv(T.max(n, 0), b + 2)
                Y[b, 5] = T.ceildiv(last, 48)
                Y[b, 6] = T.align_up(n, 7) if n < top - 6 else 0
                Y[b, 7], Y[b, 8] = trips[0], trips[1]

    def up(n, d):
        return -(-n // d)

    def row(b, n):
        trips = len(range(0, n, step << (np.iinfo(dtype).bits - 32)))
        quotients = [up(n, 64), up(n - 5, 100), up(max(n, 0), 64), up(n, b + 2), up(max(n, 0), b + 2), up(top, 48)]
        return [*quotients, up(n, 7) * 7 if n < top - 6 else 0, trips, trips]

    expected = np.array([row(b, n) for b, n in enumerate(values)], dtype)
    check(run, "sm_80", kernel, np.array(values, dtype), top, Out(expected, dtype))


def test_a_division_of_data_overflows_only_where_its_source_does(run):
    a = np.array([2**31 - 1, 2**31 - 2, 2**31 - 3, -(2**31) + 1, -(2**31) + 2, -1, 0, 1], "int32")
    formulas = [
        lambda x: (x - 1) % 3,
        lambda x: (x - 1) // 3,
        lambda x: (x - 1) // 8,
        lambda x: (-1 - x) % 7,
        lambda x: ((x & 0x7FFFFFFF) - 9) // 5,
    ]

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, I32), Y: T.Tensor((len(formulas), len(a)), I32)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(len(a)):
                for row, formula in enumerate(formulas):
                    Y[row, i] = formula(A[i])

    check(run, "sm_80", kernel, a, Out(np.array([[formula(int(x)) for x in a] for formula in formulas]), I32))


def counting(swizzled):
    @T.prim_func
    def kernel(nx: T.int32, ny: T.int32, nz: T.int32, Count: T.Tensor((1,), I32)):
        with T.Kernel(nx, ny, nz, threads=32):
            T.use_swizzle(8, enable=swizzled)
            T.atomic_add(Count[0], 1)

    return kernel


@pytest.mark.parametrize("how", ["persistent", "reordered"])
def test_a_grid_that_32_bits_cannot_number_is_refused(how):
    kernel = tilec.compile(counting(how == "reordered"), target="sm_80", max_sms=2 if how == "persistent" else None)
    count = np.zeros(1, I32)
    kernel.simulate(3, 2, 2, count)
    assert count[0] == 12 * 32
    for grid in [(2**17, 2**15, 1), (2**11, 2**10, 2**10), (2**31 - 1, 1, 1), (1, 2**16, 1), (1, 1, 2**16)]:
        with pytest.raises(tilec.ArgumentError, match="a GPU allows at most"):
            kernel.simulate(*grid, count)


@pytest.mark.parametrize("how", ["loop", "scheduler"])
def test_a_persistent_domain_that_32_bits_cannot_number_is_refused(how):
    @T.prim_func
    def kernel(m: T.int32, n: T.int32, Count: T.Tensor((1,), I32)):
        with T.Kernel(2, threads=32) as worker:
            if how == "loop":
                for _ in T.Persistent([m, n], 2, worker):
                    T.atomic_add(Count[0], 1)
            else:
                tiles = T.PersistentTileScheduler(m, n, num_workers=2)
                tiles.init(worker)
                while tiles.valid():
                    T.atomic_add(Count[0], 1)
                    tiles.next_tile()

    built, count = tilec.compile(kernel, target="sm_80"), np.zeros(1, I32)
    built.simulate(3, 5, count)
    assert count[0] == 15 * 32
    with pytest.raises(tilec.ArgumentError, match="too many tiles"):
        built.simulate(2**17, 2**15, count)


def test_a_grid_loop_with_a_break_counts_in_64_bits(run):
    @T.prim_func
    def kernel(m: T.int32, n: T.int32, Y: T.Tensor((8,), I32)):
        with T.Kernel(1, threads=1):
            for i, j in T.grid(m, n):
                if j == 5:
                    break
                Y[j] = i + 1

    check(run, "sm_80", kernel, 2**17, 2**15, Out([1] * 5 + [0] * 3, I32, initial=0))


GATHERS = """
import tilec.language as T

@T.prim_func
def main(Next: T.Tensor((64, 64), "int32"), Y: T.Tensor((64,), "int32")):
    with T.Kernel(1, threads=64):
        tile = T.alloc_shared((64, 64), "int32")
        T.annotate_layout({{tile: T.Layout((64, 64), lambda i, j: (i, j ^ i))}})
        T.copy(Next, tile)
        flat = T.reshape(tile, (4096,))
        for i in T.Parallel(64):
            Y[i] = {}
"""
STEPS = {
    "tensor": ("Next[0, {}]", lambda table, at: table[0, at]),
    "swizzled tile": ("tile[{}, 0]", lambda table, at: table[at, 0]),
    "view": ("flat[{}]", lambda table, at: table[0, at]),
    "choice": ("(Next[1, {}] if i % 2 == 0 else 3)", lambda table, at: np.where(np.arange(64) % 2, 3, table[1, at])),
}


@pytest.mark.parametrize("through", STEPS)
def test_nested_gathers_cost_in_proportion_to_their_depth(run, through):
    (text, step), table = STEPS[through], Draw().integers(64, 64, dtype=I32, low=0, high=63)
    formula, expected, sizes = "i", np.arange(64), []
    for depth in range(1, 17):
        formula, expected = text.format(formula), step(table, expected)
        if depth in (8, 16):
            sizes.append(len(planned(program := load(GATHERS.format(formula)).main).source))
    assert sizes[1] < 3 * sizes[0]
    check(run, "sm_80", program, table, Out(expected, I32))


def test_a_nested_gather_under_a_choice_is_not_read_where_that_fails(run):
    @T.prim_func
    def kernel(Next: T.Tensor((8,), I32), Y: T.Tensor((32,), I32)):
        with T.Kernel(1, threads=32):
            tile, t = T.alloc_shared((8,), I32), T.get_thread_binding()
            T.copy(Next, tile)
            Y[t] = T.if_then_else(t == 0, tile[tile[tile[tile[t * 100_000]]]], -1)

    check(run, "sm_80", kernel, np.roll(np.arange(8, dtype=I32), -1), Out([4] + [-1] * 31, I32))


@pytest.mark.parametrize(
    "line",
    [
        "for i in T.Parallel(64): Y[z, i] = X[z, i]",
        'f = T.alloc_fragment((64,), "float32"); T.copy(X[z, :], f); T.copy(f, Y[z, :])',
    ],
)
def test_the_passes_visit_each_statement_a_fixed_number_of_times(line, monkeypatch):
    head = """import tilec.language as T
@T.prim_func
def main(X: T.Tensor((999, 64), "float16"), Y: T.Tensor((999, 64), "float32")):
  with T.Kernel(1):
    for z in list(range({})):
      """
    visits, blocks = [], stmt.Stmt.blocks.fget
    monkeypatch.setattr(stmt.Stmt, "blocks", property(lambda self: visits.append(None) or blocks(self)))
    counts = []
    for length in (10, 80):
        visits.clear()
        planned(load(head.format(length) + line).main)
        counts.append(len(visits) / length)
    assert counts[1] < 1.1 * counts[0]


@pytest.mark.parametrize("bound", [-(2**31), -(2**31) + 40, 5, 2**31 - 1])
def test_a_mask_is_right_for_any_bound(run, bound):
    @T.prim_func
    def masked(Y: T.Tensor((128,), "float32"), n: T.int32):
        with T.Kernel(1, threads=128):
            y = T.alloc_fragment((128,), "float32")
            T.fill(y, 1)
            for j in T.Parallel(128):
                y[j] = T.if_then_else(j < n, y[j], 0)
            T.copy(y, Y)

    check(run, "sm_80", masked, Out(np.arange(128) < bound), bound)
