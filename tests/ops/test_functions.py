"""Python functions inside a kernel compute what they do on torch's tensors."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

import tilec
import tilec.language as T
from tests.ops.random_formulas import COLUMNS as WIDTH
from tests.ops.random_formulas import ROWS, by_tilec, by_torch
from tests.ops.support import DEVICE, normal
from tests.ops.test_matmul import one_block  # noqa: F401
from tilec import ops
from tilec.ops.recording import record
from tilec.ops.replaying import replay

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


@pytest.mark.slow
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


def in_place(x, i, j):
    alias = x
    alias += j
    i += 2
    narrow = x.half()
    narrow *= x / 3
    F.relu(x, inplace=True)
    return x.mul_(i) + narrow


LOWEST = torch.tensor([1 - 2**31, -(2**31)], dtype=torch.int32)
GRID = torch.arange(12.0).view(3, 4)
# What the random formulas do not draw, each with torch's form of it.
SPELLINGS = {
    "in place": (in_place, lambda x, i, j: in_place(x.clone(), i.clone(), j)),
    "row by row": (lambda x, i, j: GRID[i % 3][j % 4], lambda x, i, j: GRID[i % 3, j % 4]),
    "one element": (lambda x, i, j: x * GRID[1:2, 1:2], lambda x, i, j: x * 5),
    "out of range": (
        lambda x, i, j: GRID[1, j - 9] + GRID[2, j + 2**32],
        lambda x, i, j: torch.where((j >= 5) & (j < 13), 4 + (j - 9) % 4, 0),
    ),
    "by zero": (
        lambda x, i, j: 9 // j + 9 % j,
        lambda x, i, j: torch.where(j > 0, 9 // j.clamp(1) + 9 % j.clamp(1), 0),
    ),
    "near the limit": (lambda x, i, j: (-3 - LOWEST[j % 2].clamp(max=1)) % 1000003,) * 2,
    "numpy": (lambda x, i, j: np.float32(0.5) * x + j * np.int64(3), lambda x, i, j: 0.5 * x + j * 3),
    "tilec": (
        lambda x, i, j: T.max(x / j * j, 1) + T.truncdiv(j - 9, 2) + T.Not(j) + T.Select(T.And(j, 2), 1, 4),
        lambda x, i, j: (x / j * j).fmax(torch.ones(())) + ((j - 9) / 2).trunc() + 1 + 4 * (j == 0),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(name):
    ours, theirs = SPELLINGS[name]
    x = normal(ROWS, WIDTH, dtype=torch.float32).cpu()
    torch.testing.assert_close(by_tilec([ours], x, 0)[0][0], by_torch(theirs, x, 0))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, i, j: x.erfinv(), "`erfinv` cannot run"),
        (lambda x, i, j: F.softmax(x, 0), "`softmax` cannot run"),
        (lambda x, i, j: x.shape, "`shape` cannot run"),
        (lambda x, i, j: torch.round(x, decimals=2), "decimals="),
        (lambda x, i, j: torch.add(x, x, out=GRID), "out="),
        (lambda x, i, j: torch.max(x, 0), "reduces along"),
        (lambda x, i, j: F.gelu(x, approximate="sigmoid"), "not 'sigmoid'"),
        (lambda x, i, j: x.to(torch.float8_e4m3fn), "float8_e4m3fn"),
        (lambda x, i, j: j // 0, "by zero"),
        (lambda x, i, j: j**-1, "negative power"),
        (lambda x, i, j: x & 1, "needs integers"),
        (lambda x, i, j: (j + 1).add_(x), "in place"),
        (lambda x, i, j: GRID[0, 0].add_(x), "in place"),
        (lambda x, i, j: GRID[0][j > 1], "index cannot be torch.bool"),
        (lambda x, i, j: GRID[0][x], "index cannot be torch.float32"),
        (lambda x, i, j: GRID[i] * 2, "read with 1 indices"),
        (lambda x, i, j: GRID[i, :], "slice cannot"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(function, words):
    with pytest.raises(tilec.ArgumentError, match=words):
        record(function, 1, 2, [])


@pytest.mark.parametrize("numbers", [(3, 4, 5, 6), (0.5, 1.5, 2.5, 3.0)], ids=["int", "float"])
def test_one_compiled_graph_serves_a_changing_number(numbers):
    def formula(x, i, j, n):
        return torch.where((j == n) | (n > i), T.exp(x) * n, abs(i - j) / n + GRID[i % 3][j % 4]).to(x.dtype)

    def recorded(x, n):
        captured = []
        return x[None], record(lambda *place: formula(*place, n), 1, 2, captured), captured

    x = normal(ROWS, WIDTH, dtype=torch.float32).cpu()
    torch.compiler.reset()
    compiled = torch.compile(recorded, fullgraph=True, backend="aot_eager")
    for call, n in enumerate(numbers):
        with torch.compiler.set_stance("default" if call < 2 else "fail_on_recompile"):
            _, text, captured = compiled(x, n)
        wanted = by_torch(
            lambda x, i, j, n=n: torch.where((j == n) | (n > i), x.exp() * n, abs(i - j) / n + GRID[i % 3, j % 4]), x, 0
        )
        torch.testing.assert_close(replay(text, captured, x[None], ROWS)[0], wanted)


@pytest.mark.sweep
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_function(strict, one_block):  # noqa: F811
    class Layer(torch.nn.Module):
        def forward(self, x, table):
            def epilogue(x, i, j):
                x /= 3
                return abs(x) * table[i, j] + table[1][j] + (~(j < table.shape[0]) | (i % 2 == 0) & (5 - j > 1))

            return ops.matmul(x, x, None, epilogue)

    x = normal(8, 8)
    sizes = {"x": None, "table": {0: torch.export.Dim.AUTO}}
    exported = torch.export.export(Layer(), (x, x.float()), dynamic_shapes=sizes, strict=strict).module()
    table = x.float().repeat(2, 1)
    torch.testing.assert_close(exported(x, table), Layer()(x, table))


def test_a_graph_break_inside_a_function_loses_nothing():
    def formula(x, i, j, n):
        first = x + (j == n)
        torch._dynamo.graph_break()
        return first * (i == n)

    def recorded(x, n):
        return x + 1, record(lambda *place: formula(*place, n), 1, 2, [])

    compiled = torch.compile(recorded, backend="eager")
    assert all(compiled(GRID, n)[1] == recorded(GRID, n)[1] for n in (3, 4, 5))


def test_meta_tensors_give_shapes():
    x = torch.empty(2, 8, 16, dtype=torch.bfloat16, device="meta")
    assert ops.matmul(x, x.mT).shape == (2, 8, 8) and ops.attention(x, x, x).shape == x.shape


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [None, True])
def test_inductor_trains_through_changing_numbers(dynamic):
    a, b, gains = normal(24, 32, grad=True), normal(32, 16), normal(16, grad=True)

    def layer(a, cap, last):
        return ops.matmul(a, b, None, lambda x, i, j: cap * torch.tanh(x / cap) * gains[j] * (abs(i - j) < last))

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    for numbers in ((2.0, 5), (3.0, 6), (5.0, 9)):
        outs = compiled(a, *numbers), layer(a, *numbers)
        torch.testing.assert_close(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (a, gains)) for out in outs), rtol=0.02, atol=0.02)
