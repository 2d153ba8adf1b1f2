import math
import random

import numpy as np
import pytest

from tilec.ir.expr import Var, as_expr, as_int
from tilec.layout.fragment import FragmentLayout, coalesced, fit_digits


def counted(digits, rank):
    """What each number stands for, by counting like an odometer."""
    rows = [np.zeros(rank, int)]
    for extent, dim, step in digits:
        rows = [row + value * step * np.eye(rank, dtype=int)[dim] for value in range(extent) for row in rows]
    return np.array(rows)


def random_layout(seed):
    """A layout that covers its shape, perhaps with overhang and replicas, and its [thread, register, dim] table."""
    rng = random.Random(seed)
    reach, thread, register = [1] * rng.randint(1, 3), [], []
    for _ in range(rng.randint(1, 6)):
        dim, extent = rng.randrange(len(reach)), rng.choice([1, 2, 2, 3, 4, 5])
        rng.choice([thread, register]).append((extent, dim, reach[dim]))
        reach[dim] *= extent
    thread += [(rng.randint(2, 3), 0, 0)] * rng.randint(0, 2)
    rng.shuffle(thread)
    rng.shuffle(register)
    shape = [rng.choice([n, n, rng.randint(1, n)]) for n in reach]
    table = counted(thread, len(shape))[:, None] + counted(register, len(shape))
    return FragmentLayout.of(shape, thread, register), table


def holders(layout, table):
    places = {}
    for thread, register in np.ndindex(table.shape[:2]):
        if (table[thread, register] < layout.shape).all():
            places.setdefault(tuple(table[thread, register]), []).append((thread, register))
    return places


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_layouts_agree_with_enumeration(first_seed):
    for seed in range(first_seed, first_seed + 50):
        layout, table = random_layout(seed)
        np.testing.assert_array_equal(layout.elements, table)
        assert FragmentLayout.from_elements(layout.shape, table) == layout
        assert layout.covers_shape and layout.overhangs == (table >= layout.shape).any()
        for element, places in holders(layout, table).items():
            flat = np.ravel_multi_index(element, layout.shape)
            assert (layout.first_holder(flat), layout.register_of(flat)) == places[0]
            assert len(places) == layout.replicas
            holding = layout.holds(np.arange(layout.threads), flat)
            assert np.flatnonzero(holding).tolist() == [thread for thread, _ in places]


def test_expressions_give_the_same_elements():
    for seed in range(60):
        layout, table = random_layout(seed)
        thread, last = Var.counter("thread", layout.threads), layout.registers - 1
        indices = [as_expr(index) for index in layout.element(thread, last)]
        for number in range(layout.threads):
            values = [as_int(index.substitute({thread: as_expr(number)})) for index in indices]
            assert values == table[number, last].tolist()


def test_a_reduced_or_transposed_layout_keeps_each_threads_elements():
    for seed in range(100):
        layout, table = random_layout(seed)
        for dim in range(len(layout.shape) if len(layout.shape) > 1 else 0):
            for mine, theirs in zip(layout.without(dim).elements, np.delete(table, dim, axis=-1), strict=True):
                assert sorted(map(tuple, mine)) == sorted(set(map(tuple, theirs)))
        if len(layout.shape) == 2:
            np.testing.assert_array_equal(layout.transposed().elements, table[..., ::-1])


def test_digits_are_fitted_only_where_they_give_the_table():
    rng, refused = np.random.default_rng(0), 0
    for seed in range(300):
        table = random_layout(seed)[1][:, 0].copy()
        if damaged := seed % 2:
            table[rng.integers(len(table)), 0] += rng.integers(1, 4)
        if (digits := fit_digits(table)) is None:
            assert damaged
            refused += 1
        else:
            np.testing.assert_array_equal(counted(digits, table.shape[1]), table - table[0])
    assert refused > 50


def test_a_table_that_holds_an_element_twice_is_no_layout():
    overlapping = (np.arange(4)[:, None] + np.arange(2))[..., None]
    assert FragmentLayout.from_elements([5], overlapping) is None


@pytest.mark.parametrize("threads", [1, 32, 96, 128, 200, 256])
def test_coalesced_covers_any_shape_once_in_whole_vectors(threads):
    rng = random.Random(threads)
    for _ in range(40):
        shape = [rng.choice([1, 2, 3, 5, 16, 24, 64, 229]) for _ in range(rng.randint(1, 2))]
        order, vector = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 2, 4, 8])
        layout = coalesced(shape, threads, vector, order)
        assert layout.threads == threads
        held = layout.flat[layout.is_first_replica]
        assert sorted(held[held >= 0]) == list(range(math.prod(shape)))
        runs = layout.elements[..., order[0]].reshape(threads, -1, vector)
        np.testing.assert_array_equal(runs, runs[..., :1] // vector * vector + np.arange(vector))


def test_coalesced_gives_neighbouring_threads_neighbouring_vectors():
    np.testing.assert_array_equal(coalesced((64, 64), 128, 8).flat[:, :8].reshape(-1), np.arange(1024))
