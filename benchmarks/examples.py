"""Each example that has a GEMM, with default options against itself with the compiler's speed decisions off.

Both sides keep TMA, wgmma, the producer warp and a K step in flight. Their outputs are compared with each other.
A ratio under 1 means that the decisions slow an example down. See method.py for the timing.
"""

import argparse
import dataclasses
import functools
import math
import sys
import warnings
from collections.abc import Callable

import method

import tilec
from examples.atom_gemm import mma_gemm, wgmma_gemm
from examples.attention import attention
from examples.attention_backward import attention_backward
from examples.fp8_block_scaled import fp8_block_scaled
from examples.gemm import gemm
from examples.gemm_bias_activation import gemm_bias_activation
from examples.grouped_gemm import grouped_gemm, grouped_gemm_by_hand, list_tiles
from examples.int4_gemm import int4_gemm
from examples.lazy_attention import lazy_attention
from examples.packed_attention import packed_attention
from examples.specialised_gemm import specialised_gemm
from examples.split_k import split_k
from examples.swiglu import swiglu, swiglu_fused_weight
from tilec.options import Options
from tilec.runtime import driver
from tilec.runtime.api import in_parallel

DECISIONS_OFF = {
    f"tilec.{field.name}": False
    for field in dataclasses.fields(Options)
    if field.type == "bool | None" and field.name != "defer_release"
}
TOLERANCE = 5e-3  # for an output's relative error: atomics and fast math change how it is rounded
CUBE = (4096, 4096, 4096)
PACKED_LENGTHS = [4096, 1000, 2500, 300, 3333, 2048, 777, 2330]
GROUP_SIZES = [(rows, 4096, 2048) for rows in (512, 1000, 128, 2048, 776, 256, 1536, 1936)]


@dataclasses.dataclass
class Call:
    args: list
    outputs: list
    behind_pointers: list = dataclasses.field(default_factory=list)


def random_tensor(shape, dtype):
    import torch

    if dtype == torch.uint8:
        return torch.randint(256, shape, dtype=dtype, device="cuda")
    return torch.randn(shape, device="cuda").to(dtype)


def static_call(kernel, outputs=1):
    args = [random_tensor(param.shape, param.dtype) for param in kernel.params]
    return Call(args, args[-outputs:])


def packed_call(kernel):
    import torch

    starts = torch.tensor([0, *PACKED_LENGTHS], device="cuda").cumsum(0).int()
    tensors = (param for param in kernel.params if len(param.shape) == 3)
    q, k, v, out = (random_tensor((sum(PACKED_LENGTHS), *param.shape[1:]), param.dtype) for param in tensors)
    return Call([q, k, v, starts, max(PACKED_LENGTHS), out], [out])


def grouped_call(kernel):
    import torch

    groups = [[random_tensor(shape, torch.bfloat16) for shape in ((m, k), (n, k), (m, n))] for m, n, k in GROUP_SIZES]
    pointers = torch.tensor([[tensor.data_ptr() for tensor in group] for group in groups], device="cuda")
    sizes, tiles = (torch.tensor(x, dtype=torch.int32, device="cuda") for x in (GROUP_SIZES, list_tiles(GROUP_SIZES)))
    return Call([pointers, sizes, tiles], [group[-1] for group in groups], groups)


@dataclasses.dataclass
class Example:
    name: str
    program: object
    new_call: Callable = static_call
    fast_math: bool = False
    blank: float = math.nan  # what the outputs start as


def examples():
    return [
        Example("gemm", gemm(*CUBE)),
        Example("gemm,wide", gemm(*CUBE, 128, 256, 64, 3, 256)),
        Example("bias_activation", gemm_bias_activation(*CUBE)),
        Example("swiglu", swiglu(*CUBE)),
        Example("swiglu,fused", swiglu_fused_weight(*CUBE, interleaved=True)),
        Example("split_k", split_k(512, 512, 32768, 8), blank=0),
        Example("fp8", fp8_block_scaled(*CUBE)),
        Example("int4", int4_gemm(64, 14336, 4096)),
        Example("int4,square", int4_gemm(*CUBE)),
        Example("grouped", grouped_gemm(), grouped_call),
        Example("grouped,by_hand", grouped_gemm_by_hand("global", 132), grouped_call),
        Example("specialised", specialised_gemm(*CUBE)),
        Example("mma_atoms", mma_gemm(*CUBE)),
        Example("wgmma_atoms", wgmma_gemm(*CUBE)),
        Example("attention", attention(4, 16, 4096, 128, causal=True), fast_math=True),
        Example("lazy_attention", lazy_attention(4, 16, 4096, 128, causal=True), fast_math=True),
        Example("packed_attention", packed_attention(32, 8, 128), packed_call, fast_math=True),
        Example(
            "attention_backward",
            attention_backward(2, 16, 4096, 64, causal=True),
            functools.partial(static_call, outputs=3),
            fast_math=True,
        ),
    ]


class Rivalry(method.Problem):
    """An example against its build without decisions. Its one "tensor" is a `Call`."""

    def __init__(self, example, without):
        self.example, self.without = example, without

    def reference(self):
        return None

    def rival(self, call):
        self.without(*call.args)


class ExampleContest(method.Contest):
    def _tensors(self):
        import torch

        call = self.problem.example.new_call(self.problem.without)
        tensors = [*call.args, *(tensor for group in call.behind_pointers for tensor in group)]
        self.problem.shapes = [tensor.shape for tensor in tensors if torch.is_tensor(tensor)]
        return [call]

    def error(self, kernel):
        """The worst output's; NaN if either side leaves an element unwritten."""
        import torch

        (call,), results = self._sets[0], []
        for contender in (self.problem.without, kernel):
            for output in call.outputs:
                output.fill_(self.problem.example.blank)
            contender(*call.args)
            results.append([output.double() for output in call.outputs])
        errors = [(ours - theirs).norm() / theirs.norm() for theirs, ours in zip(*results, strict=True)]
        return torch.stack(errors).max().item()


def build_both(example):
    configs = {"tl.enable_fast_math": example.fast_math}
    kernels = [tilec.compile(example.program, pass_configs=configs | off) for off in (DECISIONS_OFF, {})]
    return kernels, [max(usage.spill_bytes for usage in kernel.usage.values()) for kernel in kernels]


def compare(all_examples, description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the examples to run, as the table names them")
    parser.add_argument("--compile-only", action="store_true", help="report spills and decisions; needs no GPU")
    args = parser.parse_args()
    if not args.compile_only and not driver.is_available():
        sys.exit("This benchmark needs a GPU; --compile-only works without one.")
    warnings.simplefilter("ignore", tilec.PerformanceWarning)  # spills are in the table
    chosen, failures = method.selected(all_examples, args.only), []
    built = in_parallel(build_both, chosen)
    print(f"{'example':<20}{'off us':>9}{'on us':>9}{'ratio':>7}{'spills':>10}  decisions")
    for example, ((without, kernel), spills) in zip(chosen, built, strict=True):
        figures = ""
        if not args.compile_only:
            contest = ExampleContest(Rivalry(example, without))
            if not (error := contest.error(kernel)) < TOLERANCE:
                failures.append(f"{example.name}: the two builds DIFFER, by {error:.3g}")
                continue
            contest.calibrate()
            seconds, ratios = contest.race({"on": lambda call, kernel=kernel: kernel(*call.args)})
            figures = f"{seconds * 1e6:>9.1f}{seconds / ratios['on'] * 1e6:>9.1f}{ratios['on']:>7.3f}"
        taken = {r.topic for r in kernel.remarks if r.verdict == "applied" and f"tilec.{r.topic}" in DECISIONS_OFF}
        print(f"{example.name:<20}{figures:<25}{spills[0]:>5}{spills[1]:>5} ", *sorted(taken), flush=True)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    compare(examples(), __doc__)
