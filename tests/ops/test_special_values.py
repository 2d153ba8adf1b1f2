"""Each float function has torch's value and gradients at zeros, ties, kinks, infinities, NaN and large arguments."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.ops.random_formulas import COLUMNS, ROWS, by_tilec

VALUES = [0.0, 1.0, -1.0, 2.0, -2.5, 0.1, 1e-40, 123456.7, math.inf, -math.inf, math.nan]
UNARY = "abs neg sign floor ceil trunc round relu reciprocal sqrt rsqrt exp exp2 log log2 log10 log1p sin cos tan atan"
FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(x, name)() for name in (*UNARY.split(), "tanh", "sigmoid", "erf")},
    **{name: getattr(torch, name) for name in ("mul", "div", "pow", "maximum", "minimum", "fmax", "fmin")},
    **{f"** {power}": lambda x, y, power=power: x**power for power in (0, 1, 2.0, 3, 4.0, 0.5, -0.5, -1, -2, 1.5)},
    "2 **": lambda x, y: 2**x,
    "0 **": lambda x, y: 0**x,
    "/ 33": lambda x, y: x / 33,
    "silu": lambda x, y: F.silu(x),
    "leaky_relu": lambda x, y: F.leaky_relu(x),
    "clamp_min": torch.clamp_min,
    "clamp_max": torch.clamp_max,
    "clamp": lambda x, y: x.clamp(-1, 2),
    "at least": lambda x, y: x.clamp(min=0),
    "at most": lambda x, y: x.clamp_max(2),
    "clamp from": lambda x, y: x.clamp(y, torch.ones_like(y)),
    "clamp to": lambda x, y: x.clamp(torch.ones_like(y), y),
    "where": lambda x, y: torch.where(y > 0, x.sqrt(), y),
    "cap": lambda x, y: 1e6 * torch.tanh(x / 1e6),
}


@pytest.mark.parametrize(
    ("names", "is_built"),
    [
        pytest.param([*FUNCTIONS], False, id="interpreted"),
        pytest.param(["sin", "div", "pow", "log", "relu", "cap"], True, id="some under fast math"),
        pytest.param([*FUNCTIONS], True, id="all under fast math", marks=pytest.mark.sweep),
    ],
)
def test_values_and_gradients(names, is_built):
    pairs = itertools.islice(itertools.cycle(itertools.product(VALUES, VALUES)), ROWS * COLUMNS)
    x, y = torch.tensor([*pairs]).T.reshape(2, ROWS, COLUMNS).contiguous()
    others = {name: y.clone().requires_grad_() for name in names}
    functions = [lambda x, i, j, name=name: FUNCTIONS[name](x, others[name][i, j]) for name in names]
    outs, slopes, sums = by_tilec(functions, x, 0, is_built, is_score=True)
    for name, out, slope in zip(names, outs, slopes, strict=True):
        inputs = x.clone().requires_grad_(), others[name]
        wanted = FUNCTIONS[name](*inputs)
        references = wanted.detach(), *torch.autograd.grad(wanted.sum(), inputs, materialize_grads=True)
        results = {"value": out, "slope": slope, "other slope": sums[others[name]]}
        for (what, got), reference in zip(results.items(), references, strict=True):
            # A score that is only off by 2^-22 weighs the same. So does a tiny one that is taken for zero.
            is_close = torch.isclose(got, reference, rtol=2e-5, atol=1e-6, equal_nan=True)
            wrong = torch.stack([x, y, got, reference], -1)[~is_close]
            assert not len(wrong), f"the {what} of {name}, as x, y, ours and torch's: {wrong[:4].tolist()}"
