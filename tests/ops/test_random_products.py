"""Random calls of the matrix products against float64, with odd strides, poisoned padding and extreme values.

The data are small integers times a power of two, so each sum is exact, and many values lie on an epilogue's kinks.
TILEC_OPS_SEED gives the sweep fresh seeds.
"""

import os
import random

import pytest

from tests.ops.support import DEVICE, torch
from tests.ops.test_grouped_matmul import offsets, one_by_one
from tests.ops.test_matmul import Block, one_block  # noqa: F401
from tests.ops.test_scaled_matmul import E4, E5, exact, hold_to
from tilec import ops
from tilec.ops import operands

pytestmark = pytest.mark.slow

FIRST_SEED = int(os.environ.get("TILEC_OPS_SEED", 1000))
CALLS, LONGEST = (20, 600) if DEVICE == "cuda" else (4, 150)
# The powers of two for a and for b: subnormal numbers, the largest, and a result that overflows.
EXPONENTS = {torch.float16: [(0, 0), (-24, 14), (13, 0)], torch.bfloat16: [(0, 0), (-100, 110), (100, -100)]}


class Draw:
    """`kind` decides what is compiled in, and `call` the rest."""

    def __init__(self, seed, call, longest):
        self.kind = random.Random(seed)
        self.call = random.Random(f"{seed} {call}")
        self.generator = torch.Generator().manual_seed(self.call.getrandbits(32))
        self.longest = longest
        self.dtype = self.kind.choice([*EXPONENTS])
        self.out_dtype = torch.float32 if seed % 3 == 1 else self.dtype
        self.exponents = self.call.choice(EXPONENTS[self.dtype])

    def sizes(self, count):
        return [
            self.call.choice([1, 8, 64, *(self.call.randint(2, self.longest) for _ in range(5))]) for _ in range(count)
        ]

    def tensor(self, *shape, exponent=0, dtype=None, is_spoilable=True, least=-2):
        values = torch.randint(least, 3, shape, generator=self.generator).double() * 2.0**exponent
        if is_spoilable and self.call.random() < 0.15:
            values.view(-1)[self.call.randrange(values.numel())] = self.call.choice([torch.nan, torch.inf])
        return self.strided(values.to(DEVICE, dtype or self.dtype))

    def strided(self, values, is_transposed=None):
        """The same values, in a view of memory whose every other element is NaN."""
        if is_transposed is None:
            is_transposed = values.dim() > 1 and self.kind.random() < 0.5
        values = values.mT if is_transposed else values
        before, step = self.call.choice([(0, 1), (0, 1), (8, 1), (1, 1), (0, 2)])
        *outer, length = values.shape
        end = before + length * step
        shape = *(size + self.call.randrange(3) for size in outer), self.call.choice([end, end + 3, end + -end % 16])
        memory = torch.full(shape, torch.nan, device=DEVICE).to(values.dtype)
        view = memory[(*map(slice, outer), slice(before, end, step))].copy_(values)
        return view.mT if is_transposed else view

    def check_out(self, call, result):
        """`call(out)` writes the same bits into a tensor with any strides."""
        out = self.strided(torch.full_like(result.detach(), 7), is_transposed=self.call.random() < 0.3)
        with torch.no_grad():
            assert call(out) is out
        torch.testing.assert_close(out, result, rtol=0, atol=0, equal_nan=True)

    def compare(self, ours, theirs, tensors, slack=0):
        """The result and each gradient are float64's, rounded. `slack` is a share of the largest."""
        leaves = [tensor.requires_grad_() for tensor in tensors]
        wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
        out, wanted = ours(*leaves, out_dtype=self.out_dtype), theirs(*wide)
        assert out.dtype == self.out_dtype
        self.check_out(lambda into: ours(*leaves, out_dtype=self.out_dtype, out=into), out)
        d_out = self.tensor(*out.shape, least=-1).to(out.dtype)
        results = out, *torch.autograd.grad(out, leaves, d_out)
        references = wanted, *torch.autograd.grad(wanted, wide, d_out.double(), materialize_grads=True)
        for number, (got, reference) in enumerate(zip(results, references, strict=True)):
            largest = reference.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(
                got, reference.to(got.dtype), rtol=0, atol=slack * largest, equal_nan=True,
                msg=lambda text, number=number: f"result {number} of {[x.shape for x in tensors]}: {text}",
            )  # fmt: skip


def kinked(unit, gains):
    def epilogue(x, i, j):
        return torch.where((i + j) % 3 == 0, x.clamp(-unit, 2 * unit), torch.maximum(x, x.abs() - unit)) * gains[j]

    return epilogue


def places(tensor):
    return torch.arange(tensor.shape[-2], device=DEVICE)[:, None], torch.arange(tensor.shape[-1], device=DEVICE)


def check_matmul(draw):
    (m, n, k), (of_a, of_b) = draw.sizes(3), draw.exponents
    left, right = draw.kind.choice([((), ()), ((3,), ()), ((2,), (2,)), ((), (2,))])
    bias_shape = draw.kind.choice([(n,), (m, n), (m, 1)])
    tensors = [draw.tensor(*left, m, k, exponent=of_a), draw.tensor(*right, k, n, exponent=of_b)]
    tensors.append(draw.tensor(*bias_shape, exponent=of_a + of_b, dtype=torch.float32))
    if draw.kind.random() < 0.3:
        return draw.compare(ops.matmul, lambda a, b, bias: a @ b + bias, tensors)
    tensors.append(draw.tensor(n, dtype=torch.float32, is_spoilable=False))
    unit = 2.0 ** (of_a + of_b)

    def theirs(a, b, bias, gains):
        return kinked(unit, gains)(total := a @ b + bias, *places(total))

    draw.compare(lambda a, b, bias, gains, **rest: ops.matmul(a, b, bias, kinked(unit, gains), **rest), theirs, tensors)


def check_gated(draw):
    m, n, k = draw.sizes(3)
    activation = draw.kind.choice([torch.relu, lambda x: x.clamp(-1, 3)])
    tensors = [draw.tensor(m, k), draw.tensor(k, n), draw.tensor(k, n)]
    draw.compare(
        lambda a, gate, up, **rest: ops.gated_matmul(a, gate, up, activation, **rest),
        lambda a, gate, up: activation(a @ gate) * (a @ up),
        tensors,
        slack=2 * torch.finfo(draw.dtype).eps,  # a's gradient is two rounded products
    )


def check_grouped(draw):
    (m, n, k), (of_a, of_b), groups = draw.sizes(3), draw.exponents, draw.call.randint(1, 5)
    shapes, divided = draw.kind.choice(
        [(((m, k), (groups, k, n)), m), (((groups, m, k), (k, n)), n), (((m, k), (k, n)), k)]
    )
    ends = sorted(draw.call.randint(0, divided) for _ in range(groups))
    a, b = draw.tensor(*shapes[0], exponent=of_a), draw.tensor(*shapes[1], exponent=of_b)
    unused = (
        [a[ends[-1] :]] if b.dim() == 3 else [b[:, ends[-1] :]] if a.dim() == 3 else [a.T[ends[-1] :], b[ends[-1] :]]
    )
    for part in unused:
        part.fill_(torch.nan)
    table = offsets(ends).to(draw.call.choice([torch.int32, torch.int64])).repeat_interleave(2)[::2]
    draw.compare(
        lambda a, b, **rest: ops.grouped_matmul(a, b, table, **rest), lambda a, b: one_by_one(a, b, ends), [a, b]
    )


def check_scaled(draw):
    (m, n), k = draw.sizes(2), draw.call.randint(129, 400)
    steps = -(-k // 128)
    shapes = draw.kind.choice([(), (m, 1), (m, steps)]), draw.kind.choice([(), (1, n), (steps, -(-n // 128))])
    a, b = (draw.tensor(*shape, dtype=draw.kind.choice([E4, E5]), is_spoilable=False) for shape in ((m, k), (k, n)))
    if draw.call.random() < 0.3:
        a[draw.call.randrange(m)].copy_(torch.tensor(torch.nan))
    powers = [
        2.0 ** (torch.randint(3, shape, generator=draw.generator) + exponent).to(DEVICE)
        for shape, exponent in zip(shapes, draw.exponents, strict=True)
    ]
    scales = [draw.strided(scale) if scale.dim() else scale for scale in powers]
    unit = 2.0 ** sum(draw.exponents)
    bias, gains = draw.tensor(n, exponent=sum(draw.exponents), dtype=torch.float32), draw.tensor(n, is_spoilable=False)
    out = ops.scaled_matmul(a, b, *scales, bias, kinked(unit, gains), out_dtype=draw.dtype)
    draw.check_out(lambda x: ops.scaled_matmul(a, b, *scales, bias, kinked(unit, gains), out_dtype=x.dtype, out=x), out)
    wanted = kinked(unit, gains)(exact(a, b, *scales) + bias, *places(out))
    torch.testing.assert_close(out, wanted.to(out.dtype), rtol=0, atol=0, equal_nan=True)


CHECKS = {"matmul": check_matmul, "gated": check_gated, "grouped": check_grouped, "scaled": check_scaled}


def check_calls(operator, seed, calls, longest):
    for call in range(calls):
        try:
            CHECKS[operator](Draw(seed, call, longest))
        except Exception as error:
            error.add_note(f"In call {call} of seed {seed}")
            raise


@pytest.mark.parametrize("operator", CHECKS)
def test_one_call(operator, one_block, monkeypatch):  # noqa: F811
    hold_to(Block(64, 64, 128), monkeypatch)
    check_calls(operator, seed=1, calls=1, longest=40)


@pytest.mark.sweep
@pytest.mark.parametrize("operator", CHECKS)
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 12))
def test_many_calls(seed, operator, one_block, monkeypatch):  # noqa: F811
    """Some seeds take the kernels for huge tensors, and some split K."""
    one_block(Block(*[(64, 64), (128, 128, 64, 256), (16, 64, 64, 128, 3)][seed % (3 if operator == "matmul" else 2)]))
    hold_to(Block(64, 64, 512 if seed % 2 else 128), monkeypatch)
    if seed % 4 == 3:
        monkeypatch.setattr(operands, "MAX_GRID", (0, 0, 0))
    check_calls(operator, seed, CALLS, LONGEST)
