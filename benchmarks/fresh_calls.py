"""Sixty calls of `tilec.ops` that `--seed` draws, untuned, each against the best of torch's kernels.

Each kind below is drawn equally often, and its sizes are uniform in their logarithms. See calls.py for the method.
"""

import functools
import math
import random

import calls
import torch
import torch.nn.functional as F
from calls import DEVICE, normal
from ops_serving import Experts, Int4
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilec import ops

CALLS = 60
FP8 = torch.float8_e4m3fn
BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


class Sized(calls.Call):
    def __init__(self, *sizes):
        self.sizes, self.name = sizes, f"{type(self).__name__} {','.join(map(str, sizes))}"

    def reference(self, *inputs):
        return self.theirs(*(x.float() if x.is_floating_point() else x for x in inputs))


class Linear(Sized):
    def inputs(self):
        m, n, k = self.sizes
        return [normal(m, k), normal(n, k, scale=k**-0.5)]

    def ours(self, x, w):
        return ops.matmul(x, w.T)

    def theirs(self, x, w):
        return x @ w.T


class BiasGelu(Linear):
    def inputs(self):
        return [*super().inputs(), normal(self.sizes[1])]

    def ours(self, x, w, bias):
        return ops.matmul(x, w.T, bias, lambda value, row, column: F.gelu(value, approximate="tanh"))

    def theirs(self, x, w, bias):
        return F.gelu(F.linear(x, w, bias), approximate="tanh")

    def rivals(self, *inputs):
        return {"torch": self.theirs, "cuBLASLt": lambda x, w, b: torch._addmm_activation(b, x, w.T, use_gelu=True)}


class Residual(Linear):
    def inputs(self):
        return [*super().inputs(), normal(*self.sizes[:2])]

    def ours(self, x, w, residual):
        return ops.matmul(x, w.T, residual)

    def theirs(self, x, w, residual):
        return torch.addmm(residual, x, w.T)


class Gated(Linear):
    tolerance = 1e-2

    def inputs(self):
        x, gate = super().inputs()
        return [x, torch.cat([gate, gate.flip(0)])]

    def ours(self, x, w):
        return ops.gated_matmul(x, *w.T.chunk(2, 1))

    def theirs(self, x, w):
        gate, up = (x @ w.T).chunk(2, 1)
        return F.silu(gate) * up


class Scaled(Sized):
    def inputs(self):
        m, n, k = self.sizes
        scales = (0.5 + torch.rand(shape, device=DEVICE) for shape in ((m, 1), (1, n)))
        return [normal(m, k, dtype=FP8), normal(n, k, dtype=FP8).T, *scales]

    def ours(self, *inputs):
        return ops.scaled_matmul(*inputs)

    def theirs(self, *inputs):
        return torch._scaled_mm(*inputs, out_dtype=torch.bfloat16)

    def reference(self, a, b, of_a, of_b):
        return (a.float() * of_a) @ (b.float() * of_b)


class Batched(Sized):
    def inputs(self):
        batch, side = self.sizes
        return [normal(batch, side, side), normal(batch, side, side)]

    ours, theirs = staticmethod(ops.matmul), staticmethod(torch.bmm)


class Grouped(Sized):
    def inputs(self):
        groups, rows, n, k = self.sizes
        cuts = random.Random(rows).choices(range(0, groups * rows, 16), k=groups - 1)
        ends = torch.tensor([*sorted(cuts), groups * rows], dtype=torch.int32, device=DEVICE)
        return [normal(groups * rows, k), normal(groups, n, k).mT, ends]

    ours, theirs = staticmethod(ops.grouped_matmul), staticmethod(torch._grouped_mm)

    def reference(self, a, b, ends):
        return torch.cat([x.float() @ w.float() for x, w in zip(a.tensor_split(ends[:-1].tolist()), b, strict=True)])


class Attention(Sized):
    """The sizes are the batch, the heads, the queries, the keys, a head's size, and whether it is causal."""

    def inputs(self):
        batch, heads, queries, keys, dim, _ = self.sizes
        return [normal(batch, length, heads, dim).transpose(1, 2) for length in (queries, keys, keys)]

    def call(self, attention, *inputs):
        return attention(*inputs, is_causal=self.sizes[5])

    def ours(self, *inputs):
        return self.call(ops.attention, *inputs)

    def theirs(self, *inputs):
        return self.call(F.scaled_dot_product_attention, *inputs)

    def rivals(self, *inputs):
        def held_to(backend, *inputs):
            with sdpa_kernel(backend):
                return self.theirs(*inputs)

        return {backend.name.lower(): functools.partial(held_to, backend) for backend in BACKENDS}


class Padded(Attention):
    def inputs(self):
        batch, keys = self.sizes[0], self.sizes[3]
        lengths = torch.linspace(keys // 5 + 1, keys, batch, device=DEVICE)
        return [*super().inputs(), (torch.arange(keys, device=DEVICE) < lengths[:, None])[:, None, None]]


class Training(Attention):
    tolerance = 1e-2

    def inputs(self):
        return [*(tensors := super().inputs()), normal(*tensors[0].shape)]

    def call(self, attention, *inputs):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
        return torch.autograd.grad(super().call(attention, *leaves), leaves, inputs[3])


class Fp8Attention(Attention):
    """torch gets the same values in bfloat16."""

    tolerance = 4e-2

    def inputs(self):
        eights = [x.to(FP8) for x in super().inputs()]
        return [*eights, *(x.bfloat16() for x in eights)]

    def ours(self, *inputs):
        return super().ours(*inputs[:3])

    def theirs(self, *inputs):
        return super().theirs(*inputs[3:])


class Paged(Attention):
    """Four query heads share a key head, in shuffled pages of 16. torch gets the keys unpaged."""

    def inputs(self):
        (batch, heads, _, keys, dim, _), (_, k, v) = self.sizes, super().inputs()
        table = torch.randperm(batch * keys // 16, device=DEVICE)
        caches = (x.transpose(1, 2).reshape(-1, 16, heads, dim)[table.argsort()] for x in (k, v))
        lengths = torch.full((batch,), keys, dtype=torch.int32, device=DEVICE)
        return [normal(batch, 4 * heads, dim), k, v, *caches, table.view(batch, -1).int(), lengths]

    def ours(self, q, k, v, *pages):
        return ops.decode_attention(q, *pages)

    def theirs(self, q, k, v, *pages):
        return F.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]


def kinds(rng, is_small):
    """For each kind, a function that draws a call."""

    def size(low, high, unit=1):
        drawn = unit * max(1, round(math.exp(rng.uniform(math.log(low), math.log(high))) / unit))
        return unit * min(drawn // unit, 2 if high < 100 else max(1, 80 // unit)) if is_small else drawn

    def product(unit=64):
        return size(1, 8192), size(512, 12288, unit), size(512, 12288, unit)

    def heads(dims=(64, 72, 96, 128, 128, 256), may_be_causal=True):
        length = size(256, 8192)
        batch = 2 if is_small else max(1, size(4096, 32768) // length)
        return batch, size(4, 32), length, length, rng.choice(dims), may_be_causal and rng.random() < 0.5

    return [
        lambda: Linear(*product(8)),
        lambda: Linear(size(16, 512), size(128, 1024, 64), size(4096, 32768, 64)),
        lambda: BiasGelu(*product()),
        lambda: Residual(*product()),
        lambda: Gated(*product()),
        lambda: Scaled(size(16, 8192, 16), *product(128)[1:]),
        lambda: Batched(size(100, 4000), size(32, 256, 16)),
        lambda: Grouped(size(4, 64), size(16, 1024, 16), size(512, 4096, 64), size(512, 4096, 64)),
        lambda: Int4(*product(256)),
        lambda: Experts(size(8, 8192), False, size(1024, 4096, 64), size(512, 2048, 64), size(8, 64), 2),
        lambda: Attention(*heads()),
        lambda: Padded(*heads(may_be_causal=False)),
        lambda: Training(*heads()),
        lambda: Fp8Attention(*heads((64, 128, 256))),
        lambda: Attention(size(1, 16), size(4, 32), 1, size(1024, 32768), rng.choice((64, 128)), False),
        lambda: Paged(size(1, 64), size(2, 8), 1, size(512, 16384, 16), rng.choice((64, 128)), False),
    ]


if __name__ == "__main__":
    args = calls.arguments(__doc__)
    draws = kinds(random.Random(args.seed), args.check)
    calls.run([draws[number % len(draws)]() for number in range(len(draws) if args.check else CALLS)], args)
