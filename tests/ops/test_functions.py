"""Python functions inside a kernel compute what they do on torch's tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

import tilec
from tests.ops.support import DEVICE, normal
from tilec import ops

COLUMNS = 16
HALF = torch.tensor(0.5, device=DEVICE)
TABLE = torch.arange(COLUMNS, device=DEVICE) % 3
# Of a value and its column. Each is smooth at the values that are tried.
FUNCTIONS = [
    lambda x, j: torch.where(x > 0, x, 0.1 * x),
    lambda x, j: torch.where((j >= 3) & (12 > j) | (j == 0), x, -x),  # noqa: SIM300
    lambda x, j: x * (j != 2) + (j <= 4) + ~(j < 9),
    lambda x, j: x * torch.ge(x, HALF) + torch.gt(HALF, x) + (HALF < x),  # noqa: SIM300
    lambda x, j: x * torch.logical_and(j, TABLE[j]) + torch.logical_not(j) + torch.logical_xor(j, j - 1),
    lambda x, j: x + (j & 5) + (3 | j) + (j ^ 6),
    lambda x, j: x * ((j - 7) // 3) + (j - 7) % 3 + 20 // (j + 1) + 7 % (j + 1),
    lambda x, j: x * (j / 4) + 1 / (j + 1) + (1 - x) / (2 + x * x),
    lambda x, j: (HALF - x) * (HALF / (x * x + 1)) + HALF**x,
    lambda x, j: x**2 + x**3 + 2**x + (x.abs() + 1) ** 0.5 + (j - 3) ** 2 + 2.0**-j,
    lambda x, j: x % 0.7 + (j - 7.25) // 1.5 + torch.floor(x) + x.ceil() + x.long(),
    lambda x, j: x.clamp(-0.3, 0.4) + torch.clamp(x, max=0.1) + x.clamp_min(0.2) + torch.minimum(x, HALF - 0.2),
    lambda x, j: F.relu(x) + F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh"),
    lambda x, j: torch.log1p(x.square()) + torch.log2(x.exp() + 1) + torch.rsqrt(x.exp2()) + (x * x + 1).reciprocal(),
    lambda x, j: x.sin() * x.cos() + x.tanh() + x.erf() + torch.sigmoid(-x) + (abs(x) + 1).sqrt().log(),
    lambda x, j: x * TABLE[-1 - j] + TABLE[TABLE[j]].float() + (j - 8).abs().to(torch.bfloat16) + math.pi,
    lambda x, j: x.masked_fill(j > 11, 2.0) + F.leaky_relu(x, 0.25) + (j >> 2) + (1 << j % 4),
    lambda x, j: x * (j - 3).to(x.dtype) / 2 + (x * 3).to(j.dtype) + (j / 4).to((x + j).dtype) + j.to((j > 1).dtype),
    lambda x, j: x * and_masks(noop_mask, or_masks(lambda n, h, i, j: j > 9, lambda n, h, i, j: j < 2))(j, j, j, j),
]


def by_row(x, i, j):
    return sum(torch.where(i == row, function(x, j), 0.0) for row, function in enumerate(FUNCTIONS))


def test_values_and_gradients_agree_with_torch():
    x = normal(len(FUNCTIONS), COLUMNS, dtype=torch.float16, grad=True)
    exact, columns = x.detach().double().requires_grad_(), torch.arange(COLUMNS, device=DEVICE)
    wanted = torch.stack([function(row, columns) for function, row in zip(FUNCTIONS, exact, strict=True)])
    out = ops.matmul(x, torch.eye(COLUMNS, dtype=x.dtype, device=DEVICE), epilogue=by_row)
    for result in (out, wanted):
        result.sum().backward()
    torch.testing.assert_close(out.double(), wanted, rtol=2e-3, atol=1e-3)
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ops.matmul(x, x, epilogue=lambda x, i, j: x if x > 0 else 0), "cannot branch"),
        (lambda x: ops.matmul(x, x, epilogue=lambda x, i, j: math.exp(x)), "not the one in `math`"),
        (lambda x: ops.matmul(x, x, 2.0), "`bias` must be a torch tensor, not a float"),
        (lambda x: ops.scaled_matmul(x, x, 1.0, 1.0), "`scale_a` must be a torch tensor"),
        (lambda x: ops.attention(x, x, x, query_starts=[0, 8]), "`query_starts` must be a torch tensor, not a list"),
        (lambda x: ops.attention(x, x, x, x.long()), "attn_mask must be bool"),
        (lambda x: ops.attention(x, x, x, x[:3, :3]), "attn_mask must broadcast"),
        (lambda x: ops.attention(x, x, x, window=(3, 0)), "window is one number"),
    ],
)
def test_a_slip_is_told_why(call, words):
    with pytest.raises(tilec.ArgumentError, match=words):
        call(normal(8, 8))


def test_meta_tensors_give_shapes():
    x = torch.empty(2, 8, 16, dtype=torch.bfloat16, device="meta")
    assert ops.matmul(x, x.mT).shape == (2, 8, 8) and ops.attention(x, x, x).shape == x.shape
