"""`tilec.jit`, in both styles."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec
import tilec.language as T
from tests.frontend.tracing import integers, poisoned, run


def make_scaled():
    @tilec.jit
    def scaled(A, factor: T.float32, Bias=None, *, block=8):
        M, N, pitch = T.const("M, N pitch")
        A: T.StridedTensor[(M, N), (pitch, 1), T.float32]
        if Bias is not None:
            Bias: T.Tensor((N,))
        Out, Rows = T.empty((M, N)), T.empty(M, dtype="int32")
        with T.Kernel(T.ceildiv(M, block), threads=32) as bx:
            for i, j in T.Parallel(block, N):
                Out[bx * block + i, j] = A[bx * block + i, j] * factor + (0 if Bias is None else Bias[j])
            for i in T.Parallel(block):
                Rows[bx * block + i] = pitch
        return Rows, Out

    return scaled


def make_filler(**options):
    @tilec.jit(**options)
    def filler(value, shape=(4,)):
        @T.prim_func
        def fill(A: T.Tensor(shape)):
            with T.Kernel(1, threads=32):
                T.fill(A, value if isinstance(value, int | float) else 0)

        return fill

    return filler


def test_an_eager_function_runs_and_returns_its_outputs_in_order():
    scaled, a, bias = make_scaled(), integers((10, 8))[:, :5], integers(5, seed=1)
    rows, out = scaled(a, 2.0, bias)
    assert_array_equal(out, 2 * a + bias)
    assert rows.tolist() == [8] * 10
    assert_array_equal(scaled(a, Bias=bias, factor=-1.0)[1], bias - a)
    assert_array_equal(scaled(a, 3.0)[1], 3 * a)
    assert scaled.compile(a, 0.0) is scaled.compile(a, 1.0)


def test_sizes_and_compile_time_arguments_key_the_cache():
    scaled, a = make_scaled(), integers((10, 8))
    program = scaled.get_tir(a, 1.0)
    assert not scaled.is_factory
    assert scaled.get_tir(a + 1, 2.0, block=8) is program
    others = [scaled.get_tir(a[:9], 1.0), scaled.get_tir(a[:, :7], 1.0), scaled.get_tir(a, 1.0, block=4)]
    assert len({program, *others}) == 4
    assert [param.name for param in program.params] == ["A", "factor", "Rows", "Out"]
    assert scaled.runtime_args(a, factor=2.0, Bias=a[0], block=4)[1] == 2.0
    assert len(scaled.runtime_args(a, 2.0)) == 2


def test_sizes_may_be_keywords_or_come_from_types():
    scaled = make_scaled()
    for program in (scaled.get_tir(M=3, N=4, pitch=4), scaled.get_tir(T.Tensor((3, 4)))):
        a, rows, out = integers((3, 4)), poisoned(3, "int32"), poisoned((3, 4))
        run(program, a, 2.0, rows, out)
        assert_array_equal(out, 2 * a)


def test_equal_python_values_are_different_keys():
    @dataclasses.dataclass
    class Config:
        value: object

    filler = make_filler()
    values = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), [1], {"a": 1}, {"a": True}, Config(1), Config(1.0), np.ones(1)]
    programs = [filler.get_tir(value) for value in values]
    assert len(set(programs)) == len(values)
    assert [filler.get_tir(value=value, shape=(4,)) for value in values] == programs
    values[7].append(2)
    assert filler.get_tir(values[7]) not in programs


def test_a_factory_returns_kernels_with_its_options(tmp_path):
    filler = make_filler(out_idx=-1, target="sm_80", debug_root_path=tmp_path)
    first, failed, again = filler.par_compile([{"value": 3}, (3, (-1,)), (3,)], ignore_error=True)
    assert filler.is_factory and failed is None and first is again is filler(3)
    assert first().tolist() == [3] * 4
    assert (tmp_path / "fill.cu").read_text() == filler.get_kernel_source(3)
    assert filler.with_options(target="sm_90a")(3).target.name == "sm_90a" and first.target.name == "sm_80"


def test_a_function_whose_kernel_is_in_a_macro_is_eager():
    @T.macro
    def ones(n):
        Out = T.empty((n,))
        with T.Kernel(1):
            T.fill(Out, 1)
        return Out

    @tilec.jit
    def wrapper(n):
        return ones(n)

    assert wrapper.get_tir(3).program.outputs == (0,) and not wrapper.is_factory


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda f, a: f(a[0], 1.0), "must have 2 dimensions"),
        (lambda f, a: f([1], 1.0), "not a tensor but a list"),
        (lambda f, a: f.get_tir(M=3, N=4), "pitch="),
        (lambda f, a: f(a, 1.0, blokc=4), "`blokc`"),
        (lambda f, a: f(a, 1.0, block=a), "`block` is a tensor"),
        (lambda f, a: f(a, 1.0, None, 4), "positional"),
        (lambda f, a: f(a), "`factor`"),
    ],
)
def test_wrong_calls_name_the_argument(call, phrase):
    with pytest.raises(tilec.ArgumentError, match=phrase):
        call(make_scaled(), integers((3, 4)))


def test_wrong_functions_are_refused():
    @tilec.jit
    def forgets_output():
        Out = T.empty((4,))  # noqa: F841
        with T.Kernel(1):
            pass

    @tilec.jit
    def forgets_program():
        pass

    with pytest.raises(tilec.ProgramError, match="`Out` must be returned"):
        forgets_output()
    with pytest.raises(tilec.ProgramError, match="returned None"):
        forgets_program()
    with pytest.raises(tilec.ProgramError, match="no keyword `outidx`"):
        tilec.jit(outidx=1)
