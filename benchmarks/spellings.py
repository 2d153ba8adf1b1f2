"""Other spellings of the GEMM and of attention, each against the plain program with the same block shape.

The aim is a ratio of 0.97 or more. The last column names the decisions that only one of the two takes.
See method.py for the method.
"""

import functools

import method
from attention import Attention
from gemm import Gemm

from examples.attention import attention
from examples.attention_spellings import attention_dynamic, attention_seeded, attention_window
from examples.gemm import gemm
from examples.gemm_bias_activation import gemm_bias_activation, relu
from examples.gemm_spellings import gemm_bare, gemm_dynamic, gemm_macros

GEMM_SIZES = [(4096, 4096, 4096), (8192, 8192, 512)]
ATTENTION_SIZE = (4, 16, 4096, 128)
GEMMS = {
    "bare": lambda size, block: gemm_bare(*size, *block),
    "macros": lambda size, block: gemm_macros(*size, *block),
    "dynamic": lambda size, block: gemm_dynamic(*block),
    "bias": lambda size, block: gemm_bias_activation(*size, relu, *block),
}
ATTENTIONS = {
    "seeded": lambda size, block: attention_seeded(*size, *block),
    "window": lambda size, block: attention_window(*size, *block),
    "dynamic": lambda size, block: attention_dynamic(size[1], size[3], *block),
}


@functools.cache
def plain_kernel(problem):
    return method.Problem.build(problem, problem.plain_program())


def decisions(kernel):
    return {remark.topic for remark in kernel.remarks if remark.verdict == "applied"}


class Spelling:
    """Makes the plain program a problem's rival."""

    def rival(self, *tensors):
        plain_kernel(self)(*tensors)

    def examine(self, block, kernel):
        ours, plain = decisions(kernel), decisions(plain_kernel(self))
        return " ".join(sorted("-+"[topic in ours] + topic for topic in ours ^ plain))


class GemmSpelling(Spelling, Gemm):
    blocks = ((128, 256, 64, 4, 256),)

    def __init__(self, spelling, size):
        super().__init__(*size)
        self.spelling, self.name = spelling, f"{spelling},{size[0]}x{size[2]}"
        if spelling == "bias":
            self.shapes.insert(2, (size[1],))

    def program(self, block):
        return GEMMS[self.spelling](self.size, block)

    def plain_program(self):
        return gemm(*self.size, *self.blocks[0])

    def reference(self, a, b, bias=None):
        product = super().reference(a, b)
        return product if bias is None else (product + bias).relu()

    def rival(self, a, b, *rest):
        super().rival(a, b, rest[-1])


class AttentionSpelling(Spelling, Attention):
    blocks = ((128, 128, 2, 256),)

    def __init__(self, spelling):
        super().__init__(*ATTENTION_SIZE, causal=True)
        self.spelling, self.name = spelling, f"{spelling},attention"

    def program(self, block):
        return ATTENTIONS[self.spelling](ATTENTION_SIZE, block)

    def plain_program(self):
        return attention(*self.size, *self.blocks[0])

    def build(self, program, pass_configs=()):
        kernel = super().build(program, pass_configs)
        return WidestWindow(kernel) if self.spelling == "window" else kernel


class WidestWindow:
    """Passes a window as wide as the sequence, so that the work is the plain program's."""

    def __init__(self, kernel):
        self.kernel, self.remarks, self.usage = kernel, kernel.remarks, kernel.usage

    def __call__(self, q, k, v, out):
        self.kernel(q, k, v, q.shape[1], out)


def main():
    args = method.arguments(__doc__)
    problems = [GemmSpelling(spelling, size) for size in GEMM_SIZES for spelling in GEMMS]
    problems += map(AttentionSpelling, ATTENTIONS)
    outcomes = method.run_all(method.selected(problems, args.only), args)
    method.print_table(outcomes, "plain", ("TFLOP/s", 1e12))
    method.finish(outcomes)


if __name__ == "__main__":
    main()
