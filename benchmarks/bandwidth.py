"""examples/softmax.py and examples/rms_norm.py against a device copy, on an input of 1 GiB.

Both read and write as many bytes as the copy does. See method.py for the method.
"""

import method

from examples.rms_norm import rms_norm
from examples.softmax import softmax

ELEMENTS = 1 << 29
COLUMNS = (4096, 8192)
# block_rows, threads
BLOCKS = [(1, 128), (1, 256), (1, 512), (2, 256), (2, 512), (4, 512)]


class RowWise(method.Problem):
    tolerance = 6e-3  # the output is rounded to bfloat16, and one element may dominate a row
    blocks = BLOCKS

    def __init__(self, factory, columns):
        self.factory, self.size = factory, (ELEMENTS // columns, columns)
        self.name, self.work = f"{factory.__name__},{columns}", 4 * ELEMENTS
        self.shapes = [self.size, *[(columns,)] * (factory is rms_norm), self.size]

    def program(self, block):
        return self.factory(*self.size, *block)

    def reference(self, x, weight=None):
        x = x.float()
        if weight is None:
            return x.softmax(-1)
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight.float()

    def rival(self, x, *others):
        """A copy by a kernel: in a CUDA graph, `copy_` becomes a transfer that is a third slower."""
        import torch

        torch.mul(x, 1, out=others[-1])


def main():
    args = method.arguments(__doc__)
    problems = method.selected([RowWise(f, columns) for f in (softmax, rms_norm) for columns in COLUMNS], args.only)
    outcomes = method.run_all(problems, args)
    method.print_table(outcomes, "copy", ("GB/s", 1e9))
    method.finish(outcomes)


if __name__ == "__main__":
    main()
