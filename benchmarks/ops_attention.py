"""`tilec.ops.attention` and `decode_attention`, untuned, against cuDNN and FlexAttention. See method.py for the method.

The backward pass and decoding touch about 1 GB a launch, so they keep to one set of tensors. The last column gives our
error against float64 as a multiple of the rival's, on the first two heads.
"""

import functools

import method
import torch
from attention import SHAPES, Attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilec import ops
from tilec.ops import attention_op

LARGE = (4, 16, 4096, 128)
WINDOW = 1024


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def cudnn(*tensors, **keywords):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(*tensors, **keywords)


def exact(q, k, v, causal=False, window=None, score_mod=None):
    i, j = torch.arange(q.shape[2], device="cuda")[:, None], torch.arange(k.shape[2], device="cuda")
    scores = q.double() @ k.double().mT / q.shape[3] ** 0.5
    if score_mod:
        scores = score_mod(scores, 0, torch.arange(q.shape[1], device="cuda")[:, None, None], i, j)
    hidden = (j > i) & causal | (i - j >= (window or k.shape[2]))
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.double()


def error_ratios(ours, theirs, wanted):
    ratios = ((a - c).norm() / (b - c).norm() for a, b, c in zip(ours, theirs, wanted, strict=True))
    return "error " + " ".join(f"x{ratio:.2f}" for ratio in ratios)


class Call:
    """Stands for a kernel. A check wants the result in the last tensor, and a timed graph does not."""

    remarks = ()

    def __init__(self, function):
        self.function = function

    def __call__(self, *tensors):
        result = self.function(*tensors[:-1])
        if not torch.cuda.is_current_stream_capturing():
            tensors[-1].copy_(result)


class Ready:
    blocks = (("untuned",),)

    def program(self, block):
        return None

    def build(self, program, pass_configs=()):
        self.ours(*(normal(*shape) for shape in self.shapes[:-1]))  # builds now, while the other problems do
        return Call(self.ours)


class Forward(Ready, Attention):
    keywords = property(lambda self: {})

    def ours(self, *tensors):
        return ops.attention(*(x.transpose(1, 2) for x in tensors), is_causal=self.causal, **self.keywords).transpose(
            1, 2
        )

    def theirs(self, q, k, v):
        return cudnn(q, k, v, is_causal=self.causal)

    def examine(self, block, kernel):
        tensors = [normal(*shape) for shape in self.shapes[:-1]]
        q, k, v = (x.transpose(1, 2) for x in tensors)
        results = self.ours(*tensors).transpose(1, 2), self.theirs(q, k, v)
        wanted = exact(q[:1, :2], k[:1, :2], v[:1, :2], self.causal, **self.keywords)
        return error_ratios(*([result[:1, :2]] for result in results), [wanted])


class Flex(Forward):
    """ALiBi or a soft cap, under a causal window."""

    def __init__(self, kind):
        super().__init__(*LARGE, causal=True)
        self.kind, self.name = kind, f"flex,{kind}"
        self.work = 4 * LARGE[0] * LARGE[1] * LARGE[3] * WINDOW * (LARGE[2] - WINDOW // 2)

    @functools.cached_property
    def keywords(self):
        slopes = torch.exp2(-torch.arange(1, LARGE[1] + 1, device="cuda") * 8 / LARGE[1])
        score_mods = {
            "alibi": lambda score, n, h, i, j: score + slopes[h] * (j - i),
            "cap": lambda score, n, h, i, j: 30 * torch.tanh(score / 30),
        }
        return {"window": WINDOW, "score_mod": score_mods[self.kind]}

    @functools.cached_property
    def theirs(self):
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        mask = create_block_mask(lambda n, h, i, j: (j <= i) & (i - j < WINDOW), None, None, LARGE[2], LARGE[2])
        return functools.partial(torch.compile(flex_attention), score_mod=self.keywords["score_mod"], block_mask=mask)

    def reference(self, *tensors):
        sequences = zip(*(x.transpose(1, 2).split(1) for x in tensors), strict=True)
        return torch.cat([exact(*each, True, **self.keywords).float() for each in sequences]).transpose(1, 2)

    def rival(self, q, k, v, out):
        self.theirs(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name not in ("keywords", "theirs")}


class Stateful(Ready, method.Problem):
    """It keeps its own inputs, in `state`."""

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "state"}

    def rival(self, out):
        self.theirs()


class Backward(Stateful):
    tolerance = 0.05  # a row of dV sums few weights, each rounded to bfloat16

    def __init__(self, causal, deterministic=False):
        self.causal, self.deterministic = causal, deterministic
        self.settings = LARGE[3] ** -0.5, 0.0, 0, 0, 0, causal, False, "", "", deterministic
        self.name = "backward" + ",causal" * causal + ",det" * deterministic
        self.work, self.shapes = 10 * LARGE[0] * LARGE[1] * LARGE[2] ** 2 * LARGE[3] // (1 + causal), [LARGE]

    @functools.cached_property
    def state(self):
        q, k, v, d_out = (normal(LARGE[0], LARGE[2], LARGE[1], LARGE[3]).transpose(1, 2) for _ in range(4))
        out, parts = attention_op.forward(q, k, v, None, [], None, None, None, *self.settings)
        saved = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, self.causal)
        return q, k, v, d_out, (out, parts, torch.zeros_like(parts)), saved

    def gradients(self):
        q, k, v, d_out, (out, parts, d_parts), _ = self.state
        return attention_op.backward(q, k, v, [], [], out, d_out, parts, d_parts, None, None, None, *self.settings)

    def ours(self):
        return self.gradients()[2]

    def theirs(self):
        q, k, v, d_out, _, (out, lse, query_starts, key_starts, most_queries, most_keys, seed, offset, _) = self.state
        lengths = query_starts, key_starts, most_queries, most_keys
        backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
        return backward(d_out, q, k, v, out, lse, seed, offset, None, *lengths, 0.0, self.causal)

    def reference(self):
        return self.theirs()[2].float()

    def examine(self, block, kernel):
        *wide, d_out = (x[:1, :2].double().requires_grad_() for x in self.state[:4])
        wanted = torch.autograd.grad(exact(*wide, self.causal), wide, d_out)
        return error_ratios(*([x[:1, :2] for x in each] for each in (self.gradients(), self.theirs())), wanted)


class Decode(Stateful):
    """Shuffled pages against cuDNN on one unpaged tensor. Its work is bytes."""

    tolerance = 0.01
    BATCH, KEYS, HEADS, KV_HEADS, DIM = 32, 8192, 32, 8, 128

    def __init__(self, page_size):
        self.page_size, self.name = page_size, f"decode,page {page_size}"
        self.work, self.shapes = (
            4 * self.BATCH * self.KEYS * self.KV_HEADS * self.DIM,
            [(self.BATCH, self.HEADS, self.DIM)],
        )

    @functools.cached_property
    def state(self):
        k, v = (normal(self.BATCH, self.KV_HEADS, self.KEYS, self.DIM) for _ in range(2))
        table = torch.randperm(self.BATCH * self.KEYS // self.page_size, device="cuda")
        caches = (
            x.transpose(1, 2).reshape(-1, self.page_size, self.KV_HEADS, self.DIM)[table.argsort()] for x in (k, v)
        )
        lengths = torch.full((self.BATCH,), self.KEYS, dtype=torch.int32, device="cuda")
        return normal(*self.shapes[0]), (k, v), (*caches, table.view(self.BATCH, -1).int(), lengths)

    def ours(self):
        return ops.decode_attention(self.state[0], *self.state[2])

    def theirs(self):
        return cudnn(self.state[0][:, :, None], *self.state[1], enable_gqa=True)[:, :, 0]

    def reference(self):
        return exact(self.state[0].view(self.BATCH, self.KV_HEADS, -1, self.DIM), *self.state[1]).flatten(1, 2).float()

    def examine(self, block, kernel):
        return error_ratios([self.ours()], [self.theirs()], [self.reference()])


def main():
    args = method.arguments(__doc__)
    problems = [Forward(*shape, causal) for shape in SHAPES for causal in (False, True)]
    problems += [Backward(False), Backward(True), Backward(True, deterministic=True), Flex("alibi"), Flex("cap")]
    outcomes = method.run_all(method.selected([*problems, Decode(16), Decode(64)], args.only), args)
    for kind, rival in ((Forward, "cuDNN"), (Backward, "cuDNN"), (Flex, "Flex"), (Decode, "cuDNN")):
        if group := [outcome for outcome in outcomes if type(outcome.problem) is kind]:
            method.print_table(group, rival, ("GB/s", 1e9) if kind is Decode else ("TFLOP/s", 1e12))
    method.finish(outcomes)


if __name__ == "__main__":
    main()
