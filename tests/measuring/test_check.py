import functools

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.gemm import gemm
from examples.specialised_gemm import specialised_gemm
from examples.split_k import split_k


@functools.cache
def product():
    return tilec.compile(gemm(100, 72, 200), target="sm_90a")


def elementwise(formula, blocks=2, dtype="float32"):
    @T.prim_func
    def kernel(X: T.Tensor((256,), dtype), Y: T.Tensor((256,), dtype)):
        with T.Kernel(blocks) as block:
            for i in T.Parallel(128):
                Y[block * 128 + i] = formula(X[block * 128 + i])

    return tilec.compile(kernel, target="sm_80")


def in_place(a, b, c):
    c[:] = a @ b.T


@pytest.mark.parametrize("ref", [None, lambda a, b: a @ b.T, lambda a, b: np.einsum("mk,nk->mn", a, b), in_place])
def test_a_right_kernel_passes(ref):
    result = tilec.check(product(), ref)
    assert result and [(each.name, each.elements, each.wrong) for each in result.results] == [("C", 7200, 0)]


def test_a_reference_that_names_torch_gets_tensors():
    torch = pytest.importorskip("torch")

    def ref(a, b):
        assert a.dtype is torch.bfloat16
        return torch.nn.functional.linear(a.float(), b.float()).to(a.dtype)

    assert tilec.check(product(), ref)


def test_one_wrong_element_or_one_missing_step_fails():
    def one_off(a, b):
        c = a @ b.T
        c[37, 5] += 2
        return c

    result = tilec.check(product(), one_off)
    assert not result and result.results[0].wrong == 1 and "C[37, 5] is" in str(result)
    assert tilec.check(product(), one_off, atol=3)
    assert not tilec.check(product(), lambda a, b: a[:, 1:] @ b[:, 1:].T)


def test_a_nan_fails_even_where_the_interpreter_has_it_too():
    result = tilec.check(elementwise(T.sqrt))
    assert not result and 64 < result.results[0].nans < 192 and "nan on both sides" in str(result)
    assert tilec.check(elementwise(T.sqrt), inputs={"X": np.arange(256)})


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_an_element_that_is_never_written_fails(dtype):
    result = tilec.check(elementwise(lambda x: x + 1, blocks=1, dtype=dtype))
    assert not result and result.results[0].wrong == 128 and "Y[128] is never written" in str(result)


def test_integers_must_be_exact():
    kernel = elementwise(lambda x: x + (1 << 60), dtype="int64")
    assert tilec.check(kernel, lambda x: x + (1 << 60)) and not tilec.check(kernel, lambda x: x + (1 << 60) + 1)


def test_a_race_fails_with_its_line():
    @T.prim_func
    def kernel(X: T.Tensor((128,), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1):
            tile, thread = T.alloc_shared((128,), "float32"), T.get_thread_binding()
            tile[thread] = X[thread]
            Y[thread] = tile[127 - thread]

    result = tilec.check(tilec.compile(kernel, target="sm_80", pass_configs={"tl.disable_thread_storage_sync": True}))
    assert not result and "tile[127 - thread]" in str(result.fault) and "FAILED" in str(result)


@pytest.mark.parametrize("persistent", [False, True])
def test_any_two_tiles_may_race(persistent):
    @T.prim_func
    def kernel(X: T.Tensor((6, 128), "float32"), Y: T.Tensor((2, 128), "float32")):
        with T.Kernel(6) as block:
            for i in T.Parallel(128):
                Y[block % 2, i] += X[block, i]  # two persistent blocks would each have a row to themselves

    result = tilec.check(tilec.compile(kernel, target="sm_80", pass_configs={"tilec.persistent": persistent}))
    assert not result and "of block 2 reads what lane 0 of warp 0 of block 0 writes" in str(result)
    assert str(result).count("Y[block % 2, i] += X[block, i]") == 2


@pytest.mark.parametrize(
    "formula",
    [lambda x: T.Select(x > -0.8, -1e30, x), lambda x: T.Select(x > 0, x - 1e6, x), lambda x: T.exp(20 * x + 18)],
    ids=["mask", "bias", "long tail"],
)
def test_huge_values_excuse_no_error_in_small_ones(formula):
    kernel, x = elementwise(formula), np.linspace(-1, 1, 256, dtype="float32")
    expected = np.zeros(256, "float32")
    kernel.interpret(x, expected)
    assert tilec.check(kernel, lambda x: expected, {"X": x})
    expected[0] *= -1
    assert tilec.check(kernel, lambda x: expected, {"X": x}).results[0].wrong == 1


def test_the_tolerance_allows_for_an_approximation_that_the_program_asks_for():
    result = tilec.check(elementwise(getattr(T, "__tanh")))
    assert result and result.results[0].largest_error > 2e-4


def test_sums_by_atomics_start_from_zero():
    assert tilec.check(tilec.compile(split_k(128, 128, 256, 2), target="sm_80"), lambda a, b: a @ b.T)


def test_sizes_scalars_strides_and_updates_in_place():
    @tilec.jit(target="sm_80")
    def axpy(X, Y, a: T.float32):
        rows = T.dynamic("rows")
        X: T.StridedTensor((rows, 32), (48, 1), T.float32)
        Y: T.Tensor((rows, 32), T.float32)
        old = T.empty((rows, 32), T.float32)
        with T.Kernel(rows, threads=32) as row:
            for j in T.Parallel(32):
                old[row, j] = Y[row, j]
                Y[row, j] += a * X[row, j]
        return old

    kernel = axpy.compile()
    assert tilec.check(kernel, lambda x, y, a: (y + a * x, y), {"rows": 5, "a": 3})
    assert tilec.check(kernel, inputs={"X": np.ones((7, 32)), "a": 3}).results[0].elements == 7 * 32
    assert not tilec.check(kernel, lambda x, y, a: (None, y + a * x), {"rows": 5, "a": 3})
    for inputs, message in [
        ({"a": 1}, "cannot run without `rows`"),
        ({"row": 5, "a": 1}, "Did you mean rows"),
        ({"a": 1, "X": [[1], [2, 3]]}, "regular array of numbers"),
        ({"rows": 2.5, "a": 1}, "must be a whole number"),
        ({"rows": 2, "a": "x"}, "`a` must be a number"),
        ({"rows": 2, "a": 1, "Y": np.ones(3)}, r"must have shape \(2, 32\)"),
    ]:
        with pytest.raises(tilec.ArgumentError, match=message):
            tilec.check(kernel, inputs=inputs)


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        (lambda a: a, r"must take \(A, B\) or \(A, B, C\)"),
        (lambda a, b: None, "returns 0 tensors, and the kernel writes 1: C"),
        (lambda a, b: (a @ b.T)[:1], r"the shape \(1, 72\)"),
        (lambda a, b: "right", "no tensor"),
    ],
)
def test_a_reference_that_does_not_fit_is_no_pass(ref, message):
    with pytest.raises(tilec.ArgumentError, match=message):
        tilec.check(product(), ref)


def test_what_the_interpreter_refuses_needs_a_reference():
    kernel = tilec.compile(specialised_gemm(128, 256, 128), target="sm_90a")
    with pytest.raises(tilec.ProgramError, match="--ref"):
        tilec.check(kernel)
    assert tilec.check(kernel, lambda a, b: a @ b.T)
