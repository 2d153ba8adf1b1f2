"""examples/gemm.py against cuBLAS where the tiles are few and K is long. See method.py for the method.

Pass `--config split_k=False` to time it also with one block for each tile.
"""

import method
from gemm import Gemm

SIZES = [(256, 256, 16384), (512, 512, 32768), (64, 1024, 8192), (16, 2048, 8192), (700, 900, 7000), (128, 3000, 6000)]


class FewTiles(Gemm):
    blocks = ((128, 128, 64, 5, 256), (64, 128, 128, 4, 128), (64, 64, 128, 5, 128))

    def examine(self, block, kernel):
        return next((remark.message for remark in kernel.remarks if remark.topic == "split_k"), "not split")


def main():
    args = method.arguments(__doc__)
    outcomes = method.run_all(method.selected([FewTiles(*size) for size in SIZES], args.only), args)
    method.print_table(outcomes, "cuBLAS", ("TFLOP/s", 1e12))
    method.finish(outcomes)


if __name__ == "__main__":
    main()
