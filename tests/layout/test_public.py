from types import SimpleNamespace

import numpy as np
import pytest

from tilec import layout as L
from tilec.errors import ProgramError
from tilec.ir.expr import Var, as_expr, as_int
from tilec.layout import Fragment, Layout


def tile(shape, dtype="float16"):
    return SimpleNamespace(shape=shape, dtype=dtype)


def shared(layout, itemsize=2):
    return layout.as_shared(layout.get_input_shape(), itemsize, lambda function, at: as_several(function(*at)))


def as_several(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def assert_formula_gives(layout, expected):
    """The compiler's expression for the offset, at every element."""
    indices = [Var.counter("i", extent) for extent in expected.shape]
    offset = as_expr(layout.offset(indices))
    for index in np.ndindex(expected.shape):
        assert as_int(offset.substitute(dict(zip(indices, map(as_expr, index), strict=True)))) == expected[index]


@pytest.mark.parametrize(("dtype", "itemsize"), [("int8", 1), ("bfloat16", 2), ("float32", 4)])
@pytest.mark.parametrize(
    ("make", "panel"),
    [
        (L.make_full_bank_swizzled_layout, 128),
        (L.make_half_bank_swizzled_layout, 64),
        (L.make_quarter_bank_swizzled_layout, 32),
        (L.make_swizzled_layout, 128),
        (L.make_wgmma_swizzled_layout, 128),
        (L.make_tcgen05mma_swizzled_layout, 128),
        (L.make_mma_swizzle_layout, 128),
        (L.make_linear_layout, None),
    ],
)
def test_constructors_are_recognised_as_the_hardware_layouts(make, panel, dtype, itemsize):
    layout = shared(make(tile((3, 24, 256), dtype)), itemsize)
    assert (layout.panel, layout.formula) == (panel, None)


@pytest.mark.parametrize(("columns", "panel"), [(16, 32), (32, 64), (48, 32), (96, 64), (192, 128), (24, None)])
def test_the_widest_swizzle_that_fits_is_taken(columns, panel):
    assert shared(L.make_swizzled_layout(tile((16, columns)))).panel == panel
    assert shared(L.make_mma_swizzle_layout(tile((16, columns)))).panel == (None if panel == 32 else panel)
    assert shared(L.make_swizzled_layout(tile((12, columns)), allow_pad=False)).is_row_major


def test_bytes_that_are_not_k_major_are_padded():
    layout = shared(L.make_swizzled_layout(tile((8, 64), "int8"), k_major=False), 1)
    np.testing.assert_array_equal(layout.table, np.arange(8)[:, None] * 80 + np.arange(64))


@pytest.mark.parametrize(
    "function",
    [
        lambda i, j: (i, j ^ (i % 8 * 8)),
        lambda *at: L.get_swizzle_layout(*at, 64, "float16"),
        lambda i, j: i * 64 + [0, 1, 2, 3, 4, 5, 6, 7][j // 8 ^ i & 7] * 8 + j % 8,  # runs on ints only
    ],
)
def test_a_swizzle_is_recognised_however_it_is_spelt(function):
    assert shared(Layout((16, 64), function)).panel == 128


def test_any_other_function_keeps_its_formula():
    layout = shared(Layout((5, 6), lambda i, j: (j // 2, (i + j) % 7, j % 2)))
    i, j = np.indices((5, 6))
    expected = j // 2 * 14 + (i + j) % 7 * 2 + j % 2
    np.testing.assert_array_equal(layout.table, expected)
    assert_formula_gives(layout, expected)


def test_a_function_that_differs_on_arrays_is_run_on_ints():
    assert Layout((8, 8), lambda i, j: (i, j, (i > 1) + (j > 1))).get_output_shape() == [8, 8, 3]


@pytest.mark.parametrize("function", [lambda i, j: (j % 4, i, j // 4), lambda i, j: (i, (j + i) % 12)])
def test_inverse_reshape_repeat_and_expand(function):
    base = Layout((6, 12), function)
    inverse, flat, wide, deep = base.inverse(), base.reshape([8, 9]), base.repeat(-1, 3), base.expand([2])
    assert wide.get_input_shape() == [6, 36] and deep.get_output_shape() == [2, *base.get_output_shape()]
    for i, j in np.ndindex(6, 12):
        place = list(function(i, j))
        assert inverse.map_forward_index(place) == [i, j]
        assert flat.map_forward_index(divmod(i * 12 + j, 9)) == place
        assert wide.map_forward_index([i, j + 24]) == [2, *place]
        assert deep.map_forward_index([1, i, j]) == [1, *place]
    assert inverse.inverse().is_equal(base) and flat.reshape([6, 12]).is_equal(base)
    assert not base.is_equal(Layout((6, 12), lambda i, j: (i, j)))


def test_repeats_build_the_accumulator_of_four_warps():
    atom = L.make_gemm_fragment_8x8().repeat([2, 3], lower_dim_first=False)
    block = atom.repeat([4, 1], repeat_on_thread=True)
    thread, register = np.indices((128, 12))
    row = thread // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8
    column = register // 4 * 8 + thread % 4 * 2 + register % 2
    np.testing.assert_array_equal(block.as_fragment(128).elements, np.stack([row, column], axis=-1))
    np.testing.assert_array_equal(block.inverse().map_forward_index([register, thread]), [row, column])
    assert block.map_forward_thread([17, 3]) == [37]
    assert block.reshape([64 * 24]).map_forward_thread([17 * 24 + 3]) == [37]
    assert block.expand(2).map_forward_index([1, 17, 3]) == [13]
    transposed = L.make_gemm_fragment_8x8_transposed().as_fragment(32)
    assert transposed == L.make_gemm_fragment_8x8().as_fragment(32).transposed()


def test_replicas():
    given = Fragment((16, 4), lambda i, j, replica: (i + 16 * replica, j), replicate=2)
    derived = Fragment((16, 4), forward_thread_fn=lambda i, j: i)
    assert derived.replicate(2).is_equal(given) and not derived.is_equal(given)
    assert given.replicate(2).as_fragment(64) == derived.as_fragment(64)
    assert given.as_fragment(32).replicas == 2
    everything = L.make_fully_replicated_layout_fragment(tile((2, 3)), 64).as_fragment(64)
    np.testing.assert_array_equal(everything.flat, np.tile(np.arange(6), (64, 1)))


def test_a_fragment_that_digits_cannot_spell_has_no_compiler_form():
    assert Fragment((8, 8), lambda i, j: (i ^ j, j)).as_fragment(8) is None
    assert Fragment((5,), lambda i: (i % 4, i // 4)).as_fragment(4) is None


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda: shared(Layout((4, 4), lambda i, j: i + j)), r"elements \(0, 1\) and \(1, 0\) in one place"),
        (lambda: shared(Layout((4, 4), lambda i, j: (i, j - 1))), "negative index"),
        (lambda: shared(Layout((4, 4), lambda i, j: (i, j / 2))), "must give integers"),
        (lambda: Layout((4, 4), lambda i, j: (i, j)).as_shared((4, 8), 2, None), r"the tile has \(4, 8\)"),
        (lambda: Layout((4, 4), lambda i: i), "function of 2 indices"),
        (lambda: Layout((4, 0), lambda i, j: i), "positive integers"),
        (lambda: Layout((4,), lambda i: 2 * i).inverse(), "gaps"),
        (lambda: Layout((4,), lambda i: i).reshape([5]), "sizes differ"),
        (lambda: Fragment((4,)), "takes `forward_fn`"),
        (lambda: Fragment((4,), lambda i: i).as_fragment(4), r"\(thread, register\)"),
        (lambda: Fragment((64,), lambda i: (i, 0)).as_fragment(32), "needs 64 threads"),
        (lambda: Fragment((4,), lambda i: (i // 2, 0)).as_fragment(32), "in register 0 of thread 0"),
        (lambda: shared(L.make_gemm_fragment_8x8()), "cannot lay out a shared tile"),
        (lambda: L.make_full_bank_swizzled_layout(tile((8, 32))), "multiple of 64 elements"),
        (lambda: L.get_swizzle_layout(0, 0, 24, "float16"), "48 bytes"),
        (lambda: L.make_volta_swizzled_layout(tile((8, 64))), "make_volta_swizzled_layout"),
    ],
)
def test_mistakes_are_explained(mistake, text):
    with pytest.raises(ProgramError, match=text):
        mistake()
