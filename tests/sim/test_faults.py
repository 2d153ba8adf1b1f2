"""Each kind of mistake is reported, and the same kernel without it is not."""

import numpy as np
import pytest

from tests.sim.support import DATA, ORDERS, aligned, run
from tilec import sim
from tilec.errors import TilecWarning

SOURCE = (DATA / "faults.cu").read_text()
BUFFERS = [sim.SharedBuffer("tile", 0, 128), sim.SharedBuffer("ready", 128, 8)]
LAUNCHES = {
    "within_warp": {"block": 32},
    "narrow": {"block": 96},
    "remote": {"grid": 2, "cluster": 2},
    "budgets": {"block": 384},
    "owned": {"block": 128},
    "strided": {"block": 32, "shared_bytes": 4096},
}
THREAD = np.arange(64)


def launch(entry, fault, out=None, **options):
    out = np.zeros(512, np.int32) if out is None else out
    options = {"block": 64, "shared_bytes": 1024, "shared_buffers": BUFFERS, **LAUNCHES.get(entry, {}), **options}
    return out, run(SOURCE, entry, fault, out, names=["fault", "out"], **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("entry", "expected"),
    {
        "exchange": 63 - THREAD,
        "within_warp": THREAD[:32] ^ 16,
        "narrow": [0x04030201] * 96,
        "replicated": [7] * 64,
        "through_global": [*THREAD, *(63 - THREAD)],
        "counted": [64] * 64,
        "signalled": THREAD[32:],
        "copied": [0] * 384,
        "bulk": [0] * 32 + [1] * 32,
        "remote": [*THREAD, *THREAD],
        "barriers": [0] * 96 + [32] * 32,
        "addressed": THREAD % 4 == THREAD // 16,
        "budgets": range(384),
        "owned": np.full(128, 4 * 16 * (1 + 2), np.float32).view(np.int32),
    }.items(),
)
def test_the_intact_kernel_is_right_and_draws_no_report(entry, expected, order):
    out, _ = launch(entry, 0, order=order)
    np.testing.assert_array_equal(out[: len(expected)], expected)


@pytest.mark.filterwarnings("ignore::tilec.errors.TilecWarning")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("entry", "fault", "error", "words"),
    [
        ("exchange", 1, sim.RaceError, "No barrier orders"),
        ("exchange", 2, sim.RaceError, "writes what .* reads|reads what .* writes"),
        ("within_warp", 1, sim.RaceError, "lane 0 of warp 0 reads what lane 16 of warp 0 writes"),
        ("within_warp", 2, sim.RaceError, "lane 0 of warp 0 writes what lane 16 of warp 0 reads"),
        ("narrow", 1, sim.RaceError, "writes what .* writes"),
        ("narrow", 2, sim.RaceError, "race on `tile`"),
        ("replicated", 1, sim.RaceError, "writes what"),
        ("replicated", 2, sim.RaceError, "different values"),
        ("through_global", 1, sim.RaceError, "race on `out`"),
        ("counted", 1, sim.RaceError, "atomically updates"),
        ("counted", 2, sim.RaceError, "atomically updates"),
        ("signalled", 1, sim.RaceError, "lane 1 of warp 0 reads what lane 1 of warp 1 writes"),
        ("signalled", 2, sim.DeadlockError, r"Warp 0 of block 0 waits for parity 0 of .*`ready`.* 1 of 2 arrivals"),
        ("signalled", 3, (sim.RaceError, sim.ProtocolError), "initialise"),
        ("signalled", 4, sim.ProtocolError, "`ready`.* before it is initialised"),
        ("signalled", 5, sim.ProtocolError, "overwritten"),
        ("copied", 1, sim.RaceError, "asynchronous"),
        ("copied", 2, sim.RaceError, "lanes of one warp"),
        ("copied", 3, sim.ExitError, "work in flight"),
        ("bulk", 1, sim.DeadlockError, "1 of 1 arrivals and 128 bytes still due"),
        ("bulk", 2, sim.RaceError, "missing proxy fence on `tile`"),
        ("bulk", 3, sim.RaceError, "asynchronous"),
        ("bulk", 4, sim.ExitError, "work in flight"),
        ("bulk", 5, sim.ProtocolError, "too many arrivals"),
        ("bulk", 6, sim.AccessError, "misaligned"),
        ("remote", 1, sim.RaceError, "of block 1"),
        ("remote", 2, sim.ExitError, "cluster still needs it|after that block has exited"),
        ("barriers", 1, sim.DeadlockError, r"barrier 2: 32 of 64 threads have arrived \(warps 0\)"),
        ("barriers", 2, sim.ProtocolError, "barrier 1 is used for"),
        ("barriers", 3, sim.DeadlockError, "Warps 0-1 of block 0 wait for a change of `out`"),
        ("barriers", 4, sim.ProtocolError, "leaves out lanes 16-31"),
        ("barriers", 5, sim.TrapError, "lane 3"),
        ("addressed", 1, sim.AccessError, "out of bounds: lane 0 touches 4 bytes at shared address"),
        ("addressed", 2, sim.AccessError, "misaligned: lane 0 touches 4 bytes at `out`"),
        ("addressed", 3, sim.AccessError, "lane 31 touches 4 bytes at byte 2048 of `out`, which has 2048 bytes"),
        ("addressed", 4, sim.AccessError, "byte -4 of `out`"),
        ("addressed", 5, sim.AccessError, "local memory"),
        ("budgets", 1, sim.DeadlockError, "more registers"),
        ("owned", 1, sim.RaceError, "uses an accumulator"),
        ("owned", 2, sim.RaceError, "A operand was overwritten"),
        ("owned", 3, sim.DeadlockError, "warps 3 to commit"),
    ],
)
def test_fault(entry, fault, error, words, order):
    with pytest.raises(error, match=words):
        launch(entry, fault, order=order)


@pytest.mark.parametrize(
    ("dims", "x", "y", "offset", "words"),
    [
        ((16, 8), 2, 0, 0, "begins 8 bytes into a row"),
        ((16, 8), 0, -1, 0, "negative coordinates"),
        ((16, 8), 0, 0, 64, "off 128 bytes"),
        ((16, 8), 0, 0, 1024, "out of bounds: the copy touches 128 bytes at shared address 2048"),
        ((16, 9), 0, 7, 0, "of `matrix`, which has 512 bytes"),
        ((128,), 0, 0, 0, "tensor map of rank 1"),
    ],
)
def test_a_tensor_copy_that_the_hardware_would_not_survive(dims, x, y, offset, words):
    rank = len(dims)
    tensor_map = sim.TensorMap(np.zeros((8, 16), np.float32), 7, dims, [64][: rank - 1], [16, 2][:rank])
    with pytest.raises(sim.AccessError, match=words):
        run(SOURCE, "boxed", tensor_map, x, y, offset, shared_bytes=1024, names=["matrix"])


def test_a_race_names_both_python_lines_the_buffer_and_the_warps():
    with pytest.raises(sim.RaceError) as caught:
        launch("exchange", 2, shared_buffers=[sim.SharedBuffer("tile", 0, 256)])
    assert str(caught.value.loc) == "user.py:12"
    assert "user.py:14" in caught.value.notes
    assert "`tile` (byte 252): lane 0 of warp 0 reads what lane 31 of warp 1 writes" in caught.value.message


def test_without_checks_a_race_shows_as_wrong_numbers():
    out, _ = launch("copied", 1, checks=False)
    assert set(out[256:384]) == {-1}
    out, _ = launch("copied", 1, checks=False, order="early")
    assert not out.any()


def test_a_store_to_a_read_only_array_is_refused():
    out = np.zeros(512, np.int32)
    out.flags.writeable = False
    with pytest.raises(sim.AccessError, match=r"`out`.* read-only"):
        launch("exchange", 0, out)
    assert not out.any()


def test_unwritten_memory_is_nan_and_reading_it_warns():
    with pytest.warns(TilecWarning, match=r"`tile` \(byte 4\), which nothing has written.*user.py:32"):
        out, report = launch("strided", 2)
    assert np.isnan(out.view(np.float32)[2])
    assert len(report.warnings) == 1


@pytest.mark.filterwarnings("ignore::tilec.errors.TilecWarning")
@pytest.mark.parametrize(("stride", "wavefronts", "sectors"), [(1, 1, 4), (2, 2, 8), (3, 1, 12), (16, 16, 32)])
def test_wavefronts_and_sectors_are_counted_by_line(stride, wavefronts, sectors):
    _, report = launch("strided", stride)
    assert {str(loc): traffic for loc, traffic in report.lines.items()} == {
        "user.py:30": sim.Traffic(wavefronts, 1, 0),
        "user.py:32": sim.Traffic(1, 1, 0),
        "user.py:33": sim.Traffic(0, 0, sectors),
    }


@pytest.mark.parametrize("fenced", [0, 1])
def test_an_arrival_may_overtake_a_read_that_tma_then_overwrites(fenced, recwarn):
    source = """
    KERNEL refill(const u32* from, u32* out, int fenced) {
      const u32 empty = shared(128), full = shared(136);
      if (TID == 0) bar_init(empty, 32), bar_init(full, 1);
      if (TID < 32) view<u32>()[TID] = TID;
      proxy_fence();
      __syncthreads();
      if (TID < 32) {
        const u32 value = view<u32>()[TID];
        if (fenced) proxy_fence();
        bar_arrive(empty);
        out[TID] = value;
      } else if (TID == 32) {
        bar_wait(empty, 0);
        bar_expect(full, 128);
        bulk_load(shared(0), from, 128, full);
        bar_wait(full, 0);
      }
    }"""
    for asked in (False, True):
        args = aligned(128), np.zeros(32, np.uint32), fenced
        report = run(source, "refill", *args, block=64, shared_bytes=144, fenced_reads=asked)
        assert ["too soon" in warning for warning in report.warnings] == [True] * (asked and not fenced)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("meeting", ["__syncwarp()", "out[TID] = __shfl_xor_sync(~0, iteration, 1)", ""])
def test_a_lane_that_nothing_waits_for_may_miss_a_phase(meeting, order, recwarn):
    source = """
    KERNEL lapped(u32* out) {
      const u32 empty = shared(0), full = shared(8);
      if (TID == 0) bar_init(empty, 1), bar_init(full, 1);
      __syncthreads();
      for (u32 iteration = 0; iteration < 2; ++iteration) {
        if (TID < 32) {
          bar_wait(full, iteration);
          MEETING;
          asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}"
                       :: "r"(empty), "r"(TID));
        } else if (TID == 32) {
          bar_arrive(full);
          bar_wait(empty, iteration);
        }
      }
    }""".replace("MEETING", meeting)
    report = run(source, "lapped", np.zeros(32, np.uint32), block=64, shared_bytes=16, order=order)
    assert ["lane 1 of warp 0 may miss a phase" in warning for warning in report.warnings] == [True] * (not meeting)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("ordered", [True, False])
def test_a_wait_that_skips_a_phase_may_pass_two_phases_early(ordered, order, recwarn):
    """The polled flag holds the wait back in every run, but is relaxed, so it orders nothing."""
    source = """
    KERNEL skipping(u32* flag, u32 ordered) {
      const u32 full = shared(0);
      if (TID == 0) bar_init(full, 1);
      __syncthreads();
      if (TID == 32) bar_arrive(full);
      if (ordered) __syncthreads();
      if (TID == 32) bar_arrive(full), atomicExch(flag, 1);
      if (TID == 0) {
        while (!atomicOr(flag, 0)) {}
        bar_wait(full, 1);
      }
    }"""
    report = run(source, "skipping", np.zeros(1, np.uint32), int(ordered), block=64, shared_bytes=8, order=order)
    assert ["two phases early" in warning for warning in report.warnings] == [True] * (not ordered)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", ORDERS)
def test_a_load_that_follows_a_wait_keeps_its_phase_from_ending_too_soon(order):
    source = """
    KERNEL armed_early(const u32* from, u32* out) {
      const u32 full = shared(256);
      if (TID == 0) bar_init(full, 1), bar_expect(full, 128);
      for (u32 iteration = 0; iteration < 2; ++iteration) {
        __syncthreads();
        if (TID == 0) bulk_load(shared(iteration * 128), from + iteration * 32, 128, full);
        bar_wait(full, iteration);
        if (TID == 0 && iteration == 0) bar_expect(full, 128);
      }
      out[TID] = view<u32>()[TID];
    }"""
    given, out = aligned(256).view(np.uint32), np.zeros(64, np.uint32)
    given[:] = THREAD
    run(source, "armed_early", given, out, block=64, shared_bytes=264, order=order)
    np.testing.assert_array_equal(out, THREAD)
