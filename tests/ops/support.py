"""What the tests of the ready kernels share. They run on a GPU if there is one, and otherwise in the simulator."""

import pytest

torch = pytest.importorskip("torch")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normal(*shape, dtype=torch.bfloat16, seed=0, grad=False):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype).requires_grad_(grad)


def error(result, exact):
    """The root of the mean square, as a share of the exact values'."""
    assert result.shape == exact.shape
    return ((result.double() - exact).norm() / exact.norm().clamp_min(1e-30)).item()


def assert_near(result, exact, roundings=2):
    """Within so many times the error of merely rounding to the result's type."""
    assert error(result, exact) <= roundings * max(
        error(exact.to(result.dtype), exact), torch.finfo(result.dtype).eps / 8
    )
