"""`quantized_matmul` and `experts` against torch. See calls.py for the method.

int4     8192 x 8192 in groups of 128, against torch's bfloat16 product and its own int4 kernel. `--verbose` also
         prints each listed block shape, as rows x columns x depth / parts
experts  a layer of Qwen3-30B-A3B with random routes, against torch's gather, _grouped_mm and scatter
"""

import functools

import calls
import torch
import torch.nn.functional as F
from calls import normal

from tilec import ops
from tilec.ops.blocks import Family, dry_run, target_for

GROUP = 128


class Int4(calls.Call):
    def __init__(self, m, n=8192, k=8192):
        self.size, self.name = (m, n, k), f"int4 {m}x{n}x{k}"

    def inputs(self):
        m, n, k = self.size
        a, scales = normal(m, k), normal(n, k // GROUP)
        codes = torch.randint(16, (n, k), dtype=torch.uint8, device=a.device)
        plain = (codes.bfloat16() - 8) * scales.repeat_interleave(GROUP, 1)
        even, odd = codes[:, ::2], codes[:, 1::2]
        tables = torch.stack([scales.T, torch.zeros_like(scales.T)], 2).contiguous()
        torchs = a.is_cuda and (torch._convert_weight_to_int4pack((even << 4 | odd).contiguous(), 8), GROUP, tables)
        return [a, plain, ops.pack_weight(even | odd << 4, scales, format="int4"), torchs]

    def rivals(self, *inputs):
        return {
            "bfloat16": lambda a, plain, *_: a @ plain.T,
            "torch's int4": lambda a, *rest: torch._weight_int4pack_mm(a, *rest[2]),
        }

    def reference(self, a, plain, *_):
        return a.float() @ plain.float().T

    def ours(self, a, plain, packed, torchs):
        return ops.quantized_matmul(a, packed)


class Int4Blocks(Int4):
    def _request(self, *inputs):
        """The result, still unwritten, and the launch that would write it."""
        with dry_run((requests := []).append):
            return self.ours(*inputs), requests[0]

    def _by(self, family, *inputs):
        out, request = self._request(*inputs)
        family(request.fixed, {}, *request.args)
        return out

    def extras(self, *inputs):
        request, blocks = self._request(*inputs)[1], {}
        chosen = request.kernel
        for each in request.family.candidates(request.fixed, target_for(inputs[0].device)):
            label = "{block_M}x{block_N}x{block_K}/{parts}".format(**each.config)
            label += " in pairs" * each.config["pass_configs"]["tilec.multicast"] + ", chosen" * (each.kernel is chosen)
            family = Family(request.family.factory, lambda *_, config=each.config: [config])
            blocks[label] = functools.partial(self._by, family)
        return blocks


class Experts(calls.Call):
    tolerance = 1.5e-2

    def __init__(self, tokens, learns, width=2048, inner=768, count=128, choices=8):
        self.name = f"experts, {tokens} tokens" + ", both passes" * learns
        self.learns, self.choices = learns, choices
        self.shapes = [(tokens, width), (count, 2 * inner, width), (count, width, inner)]

    def inputs(self):
        x, gate_up, down = (normal(*shape) for shape in self.shapes)
        weights, chosen = normal(len(x), len(down), dtype=torch.float32).softmax(1).topk(self.choices)
        tensors = x, weights.bfloat16(), gate_up * x.shape[1] ** -0.5, down * down.shape[2] ** -0.5
        return [chosen, normal(*x.shape), *tensors]

    def _passes(self, layer, chosen, d_out, *tensors):
        x, *others = leaves = [tensor.detach().requires_grad_(self.learns) for tensor in tensors]
        out = layer(x, chosen, *others)
        return (out.detach(), *torch.autograd.grad(out, leaves, d_out)) if self.learns else out

    def ours(self, *inputs):
        return self._passes(ops.experts, *inputs)

    def theirs(self, *inputs):
        return self._passes(functools.partial(plain_experts, torch._grouped_mm), *inputs)

    def reference(self, chosen, *tensors):
        return self._passes(functools.partial(plain_experts, group_by_group), chosen, *(x.float() for x in tensors))


def plain_experts(product, x, chosen, weights, gate_up, down):
    experts, slots = chosen.flatten().int().sort()
    tokens, every = slots // chosen.shape[1], torch.arange(len(down), dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = product(x.index_select(0, tokens), gate_up.mT, ends).chunk(2, 1)
    rows = product(F.silu(gate) * up, down.mT, ends) * weights.flatten().index_select(0, slots)[:, None]
    return torch.zeros_like(x).index_add_(0, tokens, rows)


def group_by_group(a, b, ends):
    groups = a.split(ends.diff(prepend=ends.new_zeros(1)).tolist())
    return torch.cat([rows @ weight for rows, weight in zip(groups, b.unbind(), strict=True)])


if __name__ == "__main__":
    args = calls.arguments(__doc__)
    products = [Int4Blocks(rows) for rows in (1, 16, 128, 2048)]
    layers = [Experts(8192, learns=False), Experts(8192, learns=True), Experts(32, learns=False)]
    calls.run([Int4Blocks(3, 128, 256), Experts(9, True, 64, 64, 4, 2)] if args.check else products + layers, args)
