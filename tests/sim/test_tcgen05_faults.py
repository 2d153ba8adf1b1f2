"""Each mistake with tensor memory is reported at its Python line, and the same kernel without it is not."""

import re

import numpy as np
import pytest

from tests.sim.support import DATA, ORDERS, run
from tilec import sim
from tilec.errors import TilecWarning

SOURCE = (DATA / "tcgen05.cu").read_text()
LAUNCHES = {"allocations": {"block": 32}, "pair": {"grid": 2, "cluster": 2}}
EXPECTED = {"allocations": [7] * 32, "handovers": [33] * 128, "pipelined": [32] * 128, "pair": [16] * 256}


def launch(entry, fault, **options):
    out = np.full(256, np.nan, np.float32)
    options = {"block": 128, "shared_bytes": 4352, **LAUNCHES.get(entry, {}), **options}
    run(SOURCE, entry, fault, out, arch="sm_100a", **options)
    return out[: len(EXPECTED[entry])]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("entry", EXPECTED)
def test_the_intact_kernel_is_right_and_draws_no_report(entry, order):
    np.testing.assert_array_equal(launch(entry, 0, order=order), EXPECTED[entry])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("entry", "fault", "error", "line", "words"),
    [
        ("allocations", 1, sim.ProtocolError, 101, "cannot allocate 48 columns"),
        ("allocations", 2, sim.ProtocolError, 103, "after giving up its permit.*user.py:102"),
        ("allocations", 3, sim.ProtocolError, 103, "512 columns .* follows one of 256"),
        ("allocations", 4, sim.DeadlockError, 104, "32 free columns .* over-allocated.* 0-255, 256-511"),
        ("allocations", 5, sim.AccessError, 107, "columns 512-512 of tensor memory are in no single allocation"),
        ("allocations", 6, sim.AccessError, 110, "no single allocation; block 0 holds columns 0-255"),
        ("allocations", 7, sim.ProtocolError, 113, "128 columns at address 0x100 are freed"),
        ("allocations", 8, sim.ExitError, 103, "leaks 256 columns"),
        ("handovers", 1, sim.RaceError, 212, "missing proxy fence"),
        ("handovers", 2, sim.RaceError, 212, "^race on the tensor memory.*user.py:206.*tcgen05.wait::st"),
        ("handovers", 3, sim.RaceError, 212, "missing tcgen05 fence.*before_thread_sync in warp [123]"),
        ("handovers", 4, sim.RaceError, 212, "missing tcgen05 fence.*after_thread_sync in warp 0"),
        ("handovers", 5, sim.RaceError, 212, "^race on the tensor memory.*warp 0 writes what warp 0 writes"),
        ("handovers", 6, sim.RaceError, 213, "user.py:212.*MMAs of its accumulator, shape and kind"),
        ("handovers", 7, sim.RaceError, 222, "user.py:213.*tcgen05.commit that its own thread runs"),
        ("handovers", 8, sim.RaceError, 222, "user.py:213.*tcgen05.commit"),
        ("handovers", 9, sim.RaceError, 217, "race on shared address 1024.*asynchronous"),
        ("handovers", 10, sim.ExitError, 218, "work in flight"),
        ("handovers", 11, sim.RaceError, (212, 222), "^race on the tensor memory"),
        ("handovers", 12, sim.RaceError, 222, "missing tcgen05 fence.*after_thread_sync"),
        ("handovers", 13, sim.AccessError, 222, "warp [123] touches lanes 0-31 .* may reach only lanes"),
        ("handovers", 14, sim.ProtocolError, 222, "lanes of a warp must agree"),
        ("handovers", 15, sim.RaceError, 223, "before tcgen05.wait::ld.*user.py:222"),
        ("handovers", 16, sim.RaceError, 224, "writes what warp . reads.*tcgen05.wait::ld"),
        ("handovers", 17, sim.RaceError, 230, "missing tcgen05 fence.*frees what.*before_thread_sync"),
        ("handovers", 18, (sim.RaceError, sim.AccessError), (222, 230), "frees what|holds no columns"),
        ("pipelined", 1, sim.RaceError, 311, "warp 1 reads what warp 0 writes.*user.py:306"),
        ("pipelined", 2, sim.RaceError, 311, "missing tcgen05 fence.*after_thread_sync in warp 1"),
        ("pipelined", 3, sim.RaceError, 312, "writes what warp . (reads|writes)"),
        ("pipelined", 4, sim.RaceError, 313, "writes what warp 1 reads.*user.py:311"),
        ("pair", 1, sim.DeadlockError, 402, "a warp of block 1 to allocate 32 columns"),
        ("pair", 2, sim.RaceError, (405, 408), "race on shared address 1024"),
        ("pair", 3, sim.DeadlockError, (412, 419), "of block 1 wait for parity 0"),
        ("pair", 4, (sim.RaceError, sim.AccessError), 422, "frees what"),
        ("pair", 5, sim.DeadlockError, (422, 423), "a warp of block 1 to free columns"),
    ],
)
def test_a_fault_is_reported_at_its_line(entry, fault, error, line, words, order):
    with pytest.raises(error, match=re.compile(words, re.S)) as caught:
        launch(entry, fault, order=order)
    assert caught.value.loc.file.endswith("user.py")
    assert caught.value.loc.line in np.atleast_1d(line)


def test_reading_what_nothing_wrote_gives_nan_and_a_warning():
    with pytest.warns(TilecWarning, match="reads the tensor memory .* which nothing has written.*user.py:110"):
        assert np.isnan(launch("allocations", 9)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("entry", "fault"),
    [*(("handovers", fault) for fault in (3, 4, 10, 12, 13, 15, 17)), ("pipelined", 2), ("pair", 4)],
)
def test_what_other_compilers_rely_on_passes_unless_strict(entry, fault):
    np.testing.assert_array_equal(launch(entry, fault, strict_tcgen05=False), EXPECTED[entry])


@pytest.mark.parametrize("fault", [2, 8, 11])
def test_a_missing_wait_is_a_race_even_if_not_strict(fault):
    with pytest.raises(sim.RaceError):
        launch("handovers", fault, strict_tcgen05=False)


def test_an_mma_lands_when_the_order_says():
    """With a plain arrival in place of the commit, the numbers depend on it."""
    np.testing.assert_array_equal(launch("handovers", 8, checks=False, order="early"), 33)
    np.testing.assert_array_equal(launch("handovers", 8, checks=False, order="late"), 1)


def test_a_pair_needs_a_cluster():
    with pytest.raises(sim.ProtocolError, match="even number of blocks"):
        launch("pair", 0, cluster=1)
