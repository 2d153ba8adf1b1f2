"""Random formulas give torch's values and gradients. TILEC_OPS_SEED gives the sweeps fresh seeds."""

import os

import pytest
import torch

from tests.ops.random_formulas import by_tilec, by_torch, data, draw, function_of
from tests.ops.support import DEVICE
from tilec import ops
from tilec.ops.recording import record
from tilec.ops.replaying import replay

FIRST_SEED = int(os.environ.get("TILEC_OPS_SEED", 1000))
pytestmark = pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")


def assert_same(got, wanted, rtol, atol, source):
    torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{source}\n{text}")


def gradients_of(out, inputs):
    if not out.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return torch.autograd.grad(out.sum(), inputs, materialize_grads=True)


def check(seed, count=1, is_built=False):
    """`count` formulas on one draw of data. On extreme values, only the values of each are compared."""
    is_extreme = seed % 2 == 1
    x, top, tensors = data(seed, is_extreme)
    learned = [x.requires_grad_(), tensors["matrix"].requires_grad_(), tensors["float32"].requires_grad_()]
    drawn = [draw(f"{seed} {n}") for n in range(count)]
    functions = [function_of(source, tensors) for source, _ in drawn]
    outs, slopes, sums = by_tilec(functions, x, top, is_built)
    for (source, is_exact), function, out, slope in zip(drawn, functions, outs, slopes, strict=True):
        source = f"seed {seed}\n{source}"
        wanted = by_torch(function, x, top)
        floor = 1e-6 if "gelu" in source else 1e-37
        assert_same(out, wanted.detach(), *((0, 0) if is_exact else (2e-5, floor)), source)
        if is_extreme or "//" in source:  # torch has no derivative of `//`
            continue
        gradients = gradients_of(wanted, learned)
        compared = [(slope, gradients[0])]
        if count == 1:
            compared += [(sums.get(t, torch.zeros_like(t)), g) for t, g in zip(learned[1:], gradients[1:], strict=True)]
        is_narrow = any(word in source for word in ("16", ".half"))  # there torch rounds its gradients too
        for got, gradient in compared:
            got = got.where(gradient.isfinite(), gradient) if is_narrow else got
            scale = gradient.nan_to_num(0, 0, 0).abs().max().item() + 1
            assert_same(got, gradient, *((0.05, 0.02 * scale) if is_narrow else (1e-4, 1e-5 * scale)), source)


def check_replay(seed):
    x, _, tensors = data(seed, seed % 2 == 1)
    source, is_exact = draw(f"{seed} 0")
    function, captured = function_of(source, tensors), []
    text = record(function, 1, 2, captured)
    out = replay(text, captured, x[None], len(x))[0]
    assert_same(out, by_torch(function, x, 0), *((0, 0) if is_exact else (2e-5, 1e-6)), f"seed {seed}\n{source}")


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_in_the_interpreter(first):
    for seed in range(first, first + 100):
        check(seed)
        check_replay(seed)


@pytest.mark.parametrize("seed", range(2))
def test_in_a_kernel_under_fast_math(seed):
    check(seed, count=12, is_built=True)


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(FIRST_SEED, FIRST_SEED + 3000, 250))
def test_many_in_the_interpreter(first):
    for seed in range(first, first + 250):
        check(seed)
        check_replay(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 24))
def test_many_in_kernels(seed):
    check(seed, count=24, is_built=True)


def check_compiled(seed):
    """torch.compile records a formula that means the same."""
    x, _, tensors = data(seed, is_extreme=False)
    source, is_exact = draw(f"{seed} 0")
    function = function_of(source, tensors)

    def recorded(x):
        captured = []
        return x[None], record(function, 1, 2, captured), captured

    torch.compiler.reset()
    value, text, captured = torch.compile(recorded, fullgraph=True, backend="eager")(x)
    out = replay(text, captured, value, len(x))[0]
    assert_same(out, by_torch(function, x, 0), *((0, 0) if is_exact else (2e-5, 1e-6)), f"seed {seed}\n{source}")


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 60))
def test_many_under_compile(seed):
    check_compiled(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 8))
def test_many_in_attention(seed):
    """Small integers make the scores exact, so that both sides see the same ties."""
    generator = torch.Generator().manual_seed(seed)
    q, k, v, d_out = torch.randint(-1, 2, (4, 1, 1, 70, 32), generator=generator).float()
    tensors = data(seed, is_extreme=False)[2]
    sources = [draw(f"{seed} {n}")[0] for n in range(4)]
    *terms, test = (function_of(source, tensors) for source in sources)

    def score_mod(score, n, h, i, j):
        values = [term(score, i, j).float() for term in terms]
        return score / 4 + sum(torch.where(value.isnan(), 0, value).clamp(-1, 1) for value in values)

    def mask_mod(n, h, i, j):
        return (test((i - j) / 4, i, j) > 0) | (j % 5 == 0)

    leaves = [x.to(DEVICE, torch.float16).requires_grad_() for x in (q, k, v)]
    out = ops.attention(*leaves, scale=0.5, score_mod=score_mod, mask_mod=mask_mod)
    results = out, *torch.autograd.grad(out, leaves, d_out.to(out))
    i, j = torch.meshgrid(torch.arange(70), torch.arange(70), indexing="ij")
    scores = score_mod((q.requires_grad_() @ k.requires_grad_().mT)[0, 0] * 0.5, 0, 0, i, j)
    wanted = scores.masked_fill(~mask_mod(0, 0, i, j), -torch.inf).softmax(-1) @ v.requires_grad_()
    learned = [v] if any("//" in source for source in sources) else [v, k, q]
    references = torch.autograd.grad(wanted, learned, d_out)
    for got, reference in ((out, wanted), *zip(results[::-1], references, strict=False)):
        if reference.isfinite().all():  # torch's NaN from a hidden key's slope is not asked for
            assert_same(got.float().cpu(), reference, 0, 0.01 * reference.abs().max().item(), "\n".join(sources))
