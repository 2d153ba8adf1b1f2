"""Ordinary CUDA C++, as both of nvcc's back ends compile it."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.sim.support import BACK_ENDS, DATA, ORDERS, run
from tilec import sim

SOURCE = (DATA / "programs.cu").read_text()
LANE = np.arange(32)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=BACK_ENDS)
def launch(request):
    return lambda entry, *args, **options: run(SOURCE, entry, *args, arch=request.param, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 2e-15)])
def test_math_library(launch, dtype, tolerance):
    rng = np.random.default_rng(0)
    x = (rng.uniform(0.1, 3, 64) * np.repeat([1, 1, 1, 1e9], 16)).astype(dtype)  # huge angles take a table and a call
    y = rng.uniform(-3, 3, 64).astype(dtype)
    out = np.full((64, 12), np.nan, dtype)
    launch(f"math_{np.dtype(dtype).name}", x, y, out, block=64)
    x, y = x.astype(np.float64), y.astype(np.float64)
    expected = [np.exp(y), np.log(x), x**y, [*map(math.erf, y)], np.sin(x), np.cos(x), np.fmod(x, y), np.tanh(y)]
    expected += [np.arctan2(y, x), np.log1p(x), y / np.sqrt(x), np.cbrt(y)]
    np.testing.assert_allclose(out, np.transpose(expected), rtol=tolerance)


def walk(n):
    total, steps = 0, 0
    while n != 1:
        steps += 1
        n = 3 * n + 1 if n % 2 else n // 2
        if n % 7 == 0:
            continue
        if steps > 40:
            return -total
        total += [n, 3, -n, n * n, 11, n >> 2, 5, n ^ 9][n % 8]
    return total


def test_lanes_diverge_through_loops_switches_and_calls(launch):
    starts = np.random.default_rng(1).integers(1, 200, 77).astype(np.int32)
    out = np.zeros(80, np.int32)
    launch("walks", starts, 77, out, grid=2, block=40)
    assert out.tolist() == [*map(walk, starts.tolist()), 0, 0, 0]


def test_lanes_come_together_again_after_a_divergent_loop(launch):
    out = np.zeros((32, 2), np.uint32)
    launch("reconverge", LANE.astype(np.int32) % 5, out)
    assert out[:, 0].tolist() == [0xFFFFFFFF] * 32
    assert out[:, 1].tolist() == [3 ** (lane % 5) for lane in LANE]


def test_local_arrays_tables_and_generic_pointers(launch):
    values = np.random.default_rng(2).integers(-99, 99, (32, 6)).astype(np.int32)
    out = np.zeros((32, 3), np.int32)
    launch("spaces", values, out, shared_bytes=128)
    own = np.sort(values)[LANE, LANE % 6]
    through_pointer = np.choose(LANE % 3, [np.sort(values)[:, 2], values[LANE ^ 1, 0], values[:, 5]])
    np.testing.assert_array_equal(out.T, [own, np.array([2, 3, 5, 7])[LANE % 4] * (10 + LANE % 2), through_pointer])


def test_indices_of_a_three_dimensional_launch(launch):
    out = np.full((2, 3, 2, 2, 3, 7), -1, np.int32)
    launch("indices", out, grid=(2, 3, 2), block=(7, 3, 2))
    np.testing.assert_array_equal(out, np.tensordot(10 ** np.arange(5, -1, -1), np.indices(out.shape), 1))


def test_warp_collectives(launch):
    x = np.random.default_rng(3).integers(-4, 4, 32).astype(np.int32)
    out = np.zeros((32, 11), np.int32)
    launch("collectives", x, out)

    def ballot(flags):
        return np.uint32(np.dot(flags, 1 << LANE)).view(np.int32)

    expected = [
        x[np.where(LANE % 8 >= 3, LANE - 3, LANE)],
        x[np.where(LANE < 27, LANE + 5, LANE)],
        x[LANE ^ 6],
        x[LANE // 16 * 16 + x % 16],
        [ballot(x > 0)] * 32,
        [2 * (x > 2).any() + (x > -4).all()] * 32,
        [ballot(x == value) for value in x],
        [x.min()] * 32,
        x.reshape(2, 16).sum(axis=1).repeat(16),
        np.where(LANE % 2, x[1::2].max(), x[4]),
        LANE == 0,
    ]
    np.testing.assert_array_equal(out.T, expected)


@pytest.mark.parametrize("order", ORDERS)
def test_named_barriers_pass_values_between_roles(launch, order):
    out = np.zeros((4, 32), np.int32)
    launch("roles", out, block=96, shared_bytes=128, order=order)
    np.testing.assert_array_equal(out, [31 - LANE, 131 - LANE, 231 - LANE, [32 * 10 + 1] * 32])


def test_atomics(launch):
    keys = np.random.default_rng(4).integers(0, 8, 128).astype(np.int32)
    counts, tickets, largest = np.zeros(8, np.int32), np.zeros(128, np.uint32), np.zeros(1, np.int64)
    sums, product, halves, wrapping = np.zeros(4, np.float32), np.ones(1), np.zeros(2, bfloat16), np.zeros(1, np.uint32)
    launch(
        "atomics", keys, counts, tickets, largest, sums, product, halves, wrapping, grid=2, block=64, shared_bytes=32
    )
    np.testing.assert_array_equal(counts, np.bincount(keys))
    assert sorted(tickets) == sorted(np.arange(128) % 100)
    assert largest[0] == int(keys.max()) << 40
    assert sums.tolist() == [keys.sum(), 128, -128, 64]
    assert product[0] == 2.0 ** (keys == 3).sum()
    assert halves.tolist() == [128, 256]


@pytest.mark.parametrize("order", ORDERS)
def test_a_lock_orders_the_lanes_and_warps_that_take_it(launch, order):
    total = np.zeros(1, np.int32)
    launch("locked", total, block=40, shared_bytes=8, order=order)
    assert total[0] == sum(range(40))


def test_blocks_that_wait_for_each_other_run_together(launch):
    arrived, slots, out = np.zeros(1, np.int32), np.zeros(5, np.int32), np.zeros(5, np.int32)
    launch("grid_barrier", arrived, slots, out, grid=5)
    assert out.tolist() == [11, 12, 13, 14, 10]


def test_a_table_of_pointers_and_signed_narrow_loads(launch):
    arrays = [np.arange(-16, 16, dtype=np.int8) * factor for factor in (1, 2, 3)]
    out = np.zeros(32, np.int64)
    launch("through_table", np.array([a.ctypes.data for a in arrays], np.uint64), out, memory=arrays)
    np.testing.assert_array_equal(out, (LANE - 16) * (1 + LANE % 3))


def test_printf(launch, capsys):
    launch("prints", 2.5, block=3)
    assert capsys.readouterr().out == "lane  0: 2.50 even -5000000000 ff 9%\nlane  2: 5.00 even -5000000000 ff 9%\n"


def test_a_failed_assertion_gives_its_message(launch):
    with pytest.raises(sim.TrapError, match="thread 37: x is small"):
        launch("asserts", 37, block=64)


@pytest.mark.parametrize("order", ORDERS)
def test_cp_async_fills_with_zeros_and_signals_a_barrier(launch, order):
    source, out = np.arange(1, 513).astype(np.uint8) | 1, np.full(512, 0xEE, np.uint8)
    launch("copies", source, out, block=64, shared_bytes=520, order=order)
    np.testing.assert_array_equal(out.reshape(32, 16), source.reshape(32, 16) * (np.arange(16) < LANE[:, None] % 17))


@pytest.mark.parametrize("order", ORDERS)
def test_bulk_copies_and_remote_shared_memory(launch, order):
    source, out = np.arange(64, dtype=np.float32), np.ones(64, np.float32)
    launch("neighbours", source, out, grid=2, cluster=2, shared_bytes=512, order=order)
    np.testing.assert_array_equal(out, 1 + 2 * np.roll(source, 32))


@pytest.mark.parametrize("order", ORDERS)
def test_multicast_and_copies_between_blocks(launch, order):
    source, out = np.arange(32, dtype=np.float32), np.full(32, np.nan, np.float32)
    launch("relay", source, out, grid=2, cluster=2, shared_bytes=512, order=order)
    np.testing.assert_array_equal(out, np.roll(source, 16))


@pytest.mark.parametrize("order", ORDERS)
def test_a_token_waits_for_the_copies_that_a_barrier_follows(launch, order):
    out = np.full(32, 99, np.int32)
    launch("tokens", LANE.astype(np.int32), out, shared_bytes=136, order=order)
    np.testing.assert_array_equal(out[::-1], LANE * (LANE % 2))


def test_the_two_sides_of_a_branch_meet_at_different_warp_barriers(launch):
    out = np.full(32, 99, np.int32)
    launch("two_warp_barriers", out, shared_bytes=128)
    assert out.tolist() == [*range(-16, -32, -1), *range(16)]


def test_lanes_of_one_warp_can_wait_for_each_other(launch):
    out = np.zeros(32, np.int32)
    launch("handover", out, shared_bytes=16)
    assert out.tolist() == [42] * 31 + [0]
