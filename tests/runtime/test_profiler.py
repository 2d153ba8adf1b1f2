import pytest

import tilec
import tilec.language as T
import tilec.testing
from tests.runtime.programs import axpy_kernel
from tilec import TensorSupplyType as Supply

torch = pytest.importorskip("torch")
SIZES = {"rows": 64, "a": 2.0}


@pytest.mark.parametrize(
    ("supply", "mean", "deviation"),
    [
        (Supply.Auto, 0, 3**-0.5), (Supply.Uniform, 0, 3**-0.5), (Supply.Integer, 0, 2**0.5),
        (Supply.Normal, -1, 1), (Supply.Randn, 0, 1), (Supply.Zero, 0, 0), (Supply.One, 1, 0),
    ],
)  # fmt: skip
def test_inputs_have_their_distribution(supply, mean, deviation):
    tilec.testing.set_random_seed(0)
    x, _, a = axpy_kernel().get_profiler(supply)._get_inputs(SIZES)
    assert (x.shape, x.dtype, a) == ((64, 64), torch.float32, 2.0)
    assert (x.mean().item(), x.std().item()) == pytest.approx((mean, deviation), abs=0.08)


def test_a_size_that_is_not_given_is_named():
    with pytest.raises(ValueError, match=r"(?s)no value is known for `rows`.*dynamic_symbolic_constraints"):
        axpy_kernel().get_profiler().do_bench(dynamic_symbolic_constraints={"a": 1.0})


def test_assert_allclose_tells_right_from_wrong():
    profiler = axpy_kernel().get_profiler()
    inputs = profiler._get_inputs(SIZES | {"rows": 8})
    profiler.assert_allclose(lambda x, y, a: a * x + y, inputs)
    with pytest.raises(AssertionError, match="of 512 elements differ"):
        profiler.assert_allclose(lambda x, y, a: a * x - y, inputs)


def test_a_kernel_that_works_in_place_is_consistent_but_has_nothing_to_compare():
    @T.prim_func
    def double(A: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                A[i] *= 2

    profiler = tilec.compile(double).get_profiler()
    profiler.assert_consistent(2)
    with pytest.raises(AssertionError, match="compile it with out_idx"):
        profiler.assert_allclose(lambda a: None)


def test_torch_assert_close_allows_just_its_share_of_mismatches():
    a, b = torch.ones(1000), torch.ones(1000)
    b[7] = 1.05
    tilec.testing.torch_assert_close(a, b)
    b[9] = 1.05
    with pytest.raises(AssertionError, match=r"2 of 1,000 elements differ.* at \(7,\)"):
        tilec.testing.torch_assert_close(a, b)
    with pytest.raises(AssertionError, match="shape"):
        tilec.testing.torch_assert_close(a, a[:1])


def test_do_bench_refuses_an_unknown_backend():
    with pytest.raises(tilec.ArgumentError, match="backend must be one of event, cupti, cudagraph"):
        tilec.profiler.do_bench(lambda: None, backend="stopwatch")
