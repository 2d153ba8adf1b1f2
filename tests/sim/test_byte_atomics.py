"""An atomic on a word that can change only one byte is checked as an access to that byte."""

import pytest

from tests.sim.support import aligned, run
from tilec import sim

SOURCE = """
extern "C" __global__ void swap(unsigned char* bytes, unsigned change, int stored) {
  if (threadIdx.x == 0) atomicCAS((unsigned*)bytes, 0, change);
  if (threadIdx.x == 32 && stored >= 0) bytes[stored] = 5;
}
"""


def test_a_swap_needs_only_the_byte_that_it_changes():
    word = aligned(4)
    run(SOURCE, "swap", word[:3], 0x070000, 1, block=64)
    assert word.tolist() == [0, 5, 7, 0]


def test_it_still_compares_the_whole_word():
    word = aligned(4)
    word[3] = 1
    run(SOURCE, "swap", word[:3], 0x070000, -1, block=64)
    assert word.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("change", [0x07000000, 0x0707, 0])
def test_any_other_swap_must_lie_inside(change):
    with pytest.raises(sim.AccessError, match="out of bounds"):
        run(SOURCE, "swap", aligned(4)[:3], change, -1, block=64)


@pytest.mark.parametrize(("change", "stored"), [(0x070000, 2), (0x0707, 3)])
def test_a_store_races_with_what_the_swap_can_change(change, stored):
    with pytest.raises(sim.RaceError):
        run(SOURCE, "swap", aligned(4), change, stored, block=64)
