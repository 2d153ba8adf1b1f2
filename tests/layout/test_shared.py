import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

from tilec.ir.expr import Var, as_expr, as_int
from tilec.layout.banks import wavefronts
from tilec.layout.shared import SharedLayout

LOADS = [
    case
    for case in json.loads((Path(__file__).parents[1] / "vectors/tma_load.json").read_text())["cases"]
    if case["name"] in ("plain", "bytes", "f32", "rank 3")
]


@pytest.mark.parametrize("case", LOADS, ids=lambda case: f"{case['name']}-{case['map'].get('swizzle', 0)}")
def test_offsets_are_where_the_copy_engine_put_the_elements(case):
    spec = case["map"]
    itemsize, panel = {0: 1, 7: 4, 9: 2}[spec["dtype"]], [None, 32, 64, 128][spec.get("swizzle", 0)]
    box = np.indices(spec["box"][::-1])[::-1]
    steps = zip(box, case["coords"], [itemsize, *spec["strides"]], strict=True)
    source = sum((index + corner) * stride for index, corner, stride in steps).reshape(-1, spec["box"][0])
    byte = SharedLayout(source.shape, itemsize, panel).table * itemsize
    np.testing.assert_array_equal(np.array(case["image"])[byte // 16] + byte % 16, source)


def random_layouts(count):
    rng = random.Random(0)
    for _ in range(count):
        itemsize = rng.choice([1, 2, 4, 8])
        shape = (*[2] * rng.randint(0, 1), rng.choice([3, 8, 24]), rng.choice([8, 16, 48, 96, 256]) // itemsize)
        yield from SharedLayout.candidates(shape, itemsize)


def test_every_candidate_is_a_permutation_that_swizzles_address_bits():
    for layout in random_layouts(60):
        assert sorted(layout.table.reshape(-1)) == list(range(math.prod(layout.shape)))
        assert np.array_equal(SharedLayout.recognise(layout.table, layout.itemsize, None).table, layout.table)
        runs = layout.table.reshape(-1, layout.run)
        np.testing.assert_array_equal(runs, runs[:, :1] // layout.run * layout.run + np.arange(layout.run))
        plain = layout.offset(tuple(np.indices(layout.shape)), swizzled=False) * layout.itemsize
        mask = (layout.panel or 16) // 16 - 1
        np.testing.assert_array_equal(layout.table * layout.itemsize, plain ^ ((plain >> 7 & mask) << 4))


def test_expressions_give_the_same_offsets_in_every_stage():
    rng = random.Random(1)
    for layout in random_layouts(30):
        ring = layout.staged(3)
        assert ring.stage_bytes % ring.alignment == 0 and ring.stage_bytes >= layout.nbytes
        indices = [Var.counter("i", extent) for extent in (3, *layout.shape)]
        offset = ring.offset(indices)
        for _ in range(20):
            stage, *index = at = [rng.randrange(extent) for extent in (3, *layout.shape)]
            value = as_int(offset.substitute(dict(zip(indices, map(as_expr, at), strict=True))))
            assert value == stage * ring.stage_bytes // ring.itemsize + layout.table[tuple(index)]


@pytest.mark.parametrize(("pitch", "run"), [(16, 8), (20, 4), (18, 2), (17, 1)])
def test_padding_limits_the_run(pitch, run):
    layout = SharedLayout.recognise(np.arange(5)[:, None] * pitch + np.arange(16), 2, lambda at: at)
    assert (layout.run, layout.nbytes) == (run, (4 * pitch + 16) * 2)


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_wavefronts_against_a_count_of_words_per_bank(width):
    rng, lanes = np.random.default_rng(width), min(32, 128 // width)
    for _ in range(100):
        addresses = np.where(rng.random(32) < rng.random(), -1, rng.integers(0, rng.choice([4, 64, 900]), 32) * width)
        passes = []
        for group in addresses.reshape(-1, lanes):
            words = {(address + byte) // 4 for address in group if address >= 0 for byte in range(width)}
            passes.append(max(sum(word % 32 == bank for word in words) for bank in range(32)))
        assert wavefronts(addresses, width) == (sum(passes), np.count_nonzero(passes))


@pytest.mark.parametrize(("panel", "taken"), [(128, 4), (64, 4), (32, 4), (16, 4), (None, 32)])
def test_hardware_layouts_serve_a_matrix_load_without_conflicts(panel, taken):
    lane = np.arange(32)
    addresses = SharedLayout((16, 64), 2, panel).offset((lane % 16, lane // 16 * 8)) * 2
    assert wavefronts(addresses, 16) == (taken, 4)
