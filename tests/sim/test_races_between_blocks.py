"""Races on global memory between blocks: every way to touch it, and every way to order two of those."""

import itertools

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.sim.support import DATA, aligned, run
from tilec import sim

SOURCE = (DATA / "between_blocks.cu").read_text()
LOADS = ["load", "vector load", "read-only load", "atomic load", "copy", "short copy", "bulk load", "tensor load"]
STORES = ["store", "vector store", "byte store", "bulk store", "tensor store"]
ATOMICS = ["add", "swap", "bulk add"]
WAYS = [*LOADS, *STORES, *ATOMICS]
ORDERS = ["apart", "unordered", "ordered", "early release", "late acquire", "no proxy fence"]
PAIRS = list(itertools.product(WAYS, WAYS))

pytestmark = pytest.mark.filterwarnings("error")


def words(count):
    return aligned(4 * count).view(np.int32)


def verdict(first, second, order, leader=0, value=2):
    data = words(128)
    tensor_map = sim.TensorMap(data, 3, (64, 2), (256,), (64, 1))
    choices = WAYS.index(first), WAYS.index(second), ORDERS.index(order), leader, value
    try:
        run(SOURCE, "two_accesses", data, tensor_map, words(1), *choices, grid=2, block=64, shared_bytes=1024)
    except sim.RaceError as error:
        return error.message.split(" on ")[0].split(",")[0]
    return None


def conflict(first, second):
    pair = {first, second}
    return not pair <= set(LOADS) and not pair <= {*ATOMICS, "atomic load"}


def test_accesses_to_different_rows_do_not_race():
    assert {verdict(first, second, "apart") for first, second in zip(WAYS, WAYS[::-1], strict=True)} == {None}


def test_unordered_accesses_race_unless_both_read_or_both_are_atomic():
    assert {pair: verdict(*pair, "unordered") for pair in PAIRS} == {
        pair: "race" if conflict(*pair) else None for pair in PAIRS
    }


def test_a_release_and_an_acquire_order_all_but_the_read_only_cache():
    stale = {(first, "read-only load") for first in [*STORES, *ATOMICS]}
    assert {pair: verdict(*pair, "ordered", leader=n % 2) for n, pair in enumerate(PAIRS)} == {
        pair: "stale read" if pair in stale else None for pair in PAIRS
    }


@pytest.mark.parametrize("leader", [0, 1])
def test_a_release_covers_no_work_in_flight(leader):
    in_flight = ["copy", "short copy", "bulk load", "tensor load", "bulk store", "tensor store", "bulk add"]
    assert [way for way in WAYS if verdict(way, "store", "early release", leader)] == in_flight


@pytest.mark.parametrize("leader", [0, 1])
def test_an_acquire_covers_nothing_that_was_issued_before_it(leader):
    assert {verdict("store", way, "late acquire", leader) for way in WAYS} == {"race"}


def test_tma_needs_a_proxy_fence_after_another_blocks_store():
    assert verdict("store", "bulk load", "no proxy fence") == "missing proxy fence"
    assert verdict("load", "bulk load", "no proxy fence") is None


def test_blocks_may_store_the_same_value():
    assert {verdict(*pair, "unordered", value=1) for pair in itertools.product(STORES, STORES)} == {None}
    assert verdict("load", "store", "unordered", value=0) is None
    assert verdict("store", "store", "unordered", leader=1, value=0) == "race"  # though the first changes nothing
    assert verdict("add", "store", "unordered", leader=1, value=0) == "race"


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("order", ["late", "random"])
def test_the_last_block_sees_what_all_have_fenced(order, cluster):
    out = words(64)
    launch = {"grid": 20, "block": 64, "cluster": cluster, "shared_bytes": 4, "order": order}
    run(SOURCE, "last_block_sums", words(20 * 64), words(1), out, 0, **launch)
    assert (out == 210).all()


@pytest.mark.parametrize("fault", range(1, 7))
def test_the_last_block_needs_every_fence_and_barrier(fault):
    with pytest.raises(sim.RaceError, match=r"reads what .* writes"):
        run(SOURCE, "last_block_sums", words(256), words(1), words(64), fault, grid=4, block=64, shared_bytes=4)


def test_order_passes_along_a_chain_of_blocks():
    data = words(12 * 64)
    run(SOURCE, "chain", data, words(12), grid=12, block=64)
    assert data[::64].tolist() == [2**n for n in range(12)][::-1]


@pytest.mark.parametrize("writer", [0, 1])
def test_a_counter_orders_only_the_rows_that_were_waited_for(writer):
    out = words(64)
    run(SOURCE, "counted_rows", words(256), words(1), out, writer, 0, grid=2, block=64)
    assert (out == 10).all()
    with pytest.raises(sim.RaceError, match=r"reads what .* writes|writes what .* reads"):
        run(SOURCE, "counted_rows", words(256), words(1), out, writer, 1, grid=2, block=64)


@pytest.mark.parametrize("pitch", [64, 2**28], ids=["small", "a gibibyte apart"])
def test_views_of_one_array_race_at_any_size(pitch):
    data, out = np.zeros(2 * pitch + 64, np.int32), words(128)  # the system gives memory only to touched pages

    def launch(source, pitch, shift):
        data[:64] = data[pitch : pitch + 64] = 0
        run(SOURCE, "store_and_reload", data, source, out, pitch, shift, grid=2, block=64, names=["to", "from"])

    launch(data, pitch, 0)
    launch(data, 0, 0)  # each block reads back the value that both store
    assert (out == 5).all()
    with pytest.raises(sim.RaceError, match=r"`to` .* or `from` .* of block 1 writes what .* of block 0 reads"):
        launch(data[pitch:], pitch, 0)
    with pytest.raises(sim.RaceError, match=r"warp 1.* writes what .* warp 0"):
        launch(data, pitch, 32)


@pytest.mark.parametrize("meets", [True, False])
def test_a_grid_barrier_and_a_new_kernel_order_everything(target, meets):
    @T.prim_func
    def rotate(X: T.Tensor((3, 64), T.int32), Y: T.Tensor((3, 64), T.int32)):
        with T.Kernel(3, threads=64) as block:
            for _ in T.serial(2):
                T.copy(X[(block + 1) % 3, :], Y[block, :])
                T.sync_grid()
                T.copy(Y[(block + 1) % 3, :], X[block, :])
                if meets:
                    T.sync_grid()
        with T.Kernel(3, threads=64) as block:
            T.copy(X[(block + 1) % 3, :], Y[block, :])

    start = np.arange(192, dtype=np.int32).reshape(3, 64)
    kernel, y = tilec.compile(rotate, target=target), np.full((3, 64), -1, np.int32)
    if meets:
        kernel.simulate(start.copy(), y)
        np.testing.assert_array_equal(y, np.roll(start, -5, axis=0))
    else:
        with pytest.raises(sim.RaceError, match=r"(?s)T\.copy\([XY].*T\.copy\([XY]"):
            kernel.simulate(start.copy(), y)
