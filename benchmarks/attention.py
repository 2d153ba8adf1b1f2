"""examples/attention.py, with fast math, against cuDNN: eight shapes, each with its best block shape.

A problem is named batch,heads,seq,dim, and ends in "c" if it is causal. See method.py for the method.
"""

import math

import method

from examples.attention import attention
from examples.lazy_attention import lazy_attention

SHAPES = [(16, 16, 1024, 128), (4, 16, 4096, 128), (1, 16, 16384, 128), (4, 32, 4096, 64)]
# block_M, block_N, stages, threads
BLOCKS = [(128, 128, 2, 256), (128, 128, 1, 256), (128, 64, 2, 256), (64, 128, 2, 128), (192, 128, 2, 384)]


class Attention(method.Problem):
    tolerance = 6e-3  # the weights and the output are both rounded to bfloat16
    blocks, pass_configs = BLOCKS, (("tl.enable_fast_math", True),)

    def __init__(self, batch, heads, seq, dim, causal, factory=attention):
        self.factory = factory
        self.size, self.causal = (batch, heads, seq, dim, causal), causal
        self.name = f"{batch},{heads},{seq},{dim}" + "c" * causal
        self.work = 4 * batch * heads * seq * seq * dim // (2 if causal else 1)
        self.shapes = [(batch, seq, heads, dim)] * 4

    def program(self, block):
        return self.factory(*self.size, *block)

    def reference(self, q, k, v):
        import torch

        _, heads, seq, dim, _ = self.size
        positions = torch.arange(seq, device=q.device)
        hidden = (positions[None, :] > positions[:, None]) & self.causal
        outputs = []
        for head in range(heads):  # one at a time, to bound the memory
            queries, keys, values = (tensor[:, :, head].float() for tensor in (q, k, v))
            scores = (queries @ keys.mT / math.sqrt(dim)).masked_fill_(hidden, -math.inf)
            outputs.append(scores.softmax(-1) @ values)
        return torch.stack(outputs, dim=2)

    def rival(self, q, k, v, out):
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention

        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=self.causal)


def main():
    args = method.arguments(__doc__, lazy="time examples/lazy_attention.py instead")
    factory = lazy_attention if args.lazy else attention
    problems = [Attention(*shape, causal, factory) for shape in SHAPES for causal in (False, True)]
    problems = method.selected(problems, args.only)
    outcomes = method.run_all(problems, args)
    method.print_table(outcomes, "cuDNN", ("TFLOP/s", 1e12))
    method.finish(outcomes)


if __name__ == "__main__":
    main()
