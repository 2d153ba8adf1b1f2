"""The matrix products of `tilec.ops`, untuned, against torch's. See method.py for the method.

Both sides allocate their results, which rotate as the inputs do. The parts are:

  ten      `matmul` on the shapes of gemm.py
  layers   `matmul` on 40 drawn shapes: a model below, one of its four kinds of layer, and 2^u tokens, rounded, for u
           uniform from 0 to 14. All come from random.Random(SEED)
  fused    an epilogue, `gated_matmul`, and a linear layer's two gradients, against torch's separate kernels
  scaled   `scaled_matmul` against torch._scaled_mm, with the same scales
  grouped  `grouped_matmul` against torch._grouped_mm
  errors   against float64, for results and gradients, as a multiple of torch's own
"""

import argparse
import itertools
import math
import multiprocessing
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import method
import torch
import torch._dynamo  # a custom op's first call would import it, in each process
import torch.nn.functional as F
from gemm import SHAPES

from tilec import ops
from tilec.runtime import driver

SEED, DRAWN = 0, 40
# The width of the model and of its feed-forward layer, and of all query heads and all key heads.
MODELS = {
    "Llama-3.2-1B": (2048, 8192, 2048, 512),
    "Llama-3.1-8B": (4096, 14336, 4096, 1024),
    "Llama-3.1-70B": (8192, 28672, 8192, 1024),
    "Llama-2-13B": (5120, 13824, 5120, 5120),
    "Qwen2.5-7B": (3584, 18944, 3584, 512),
    "Qwen3-32B": (5120, 25600, 8192, 1024),
    "Gemma-2-9B": (3584, 14336, 4096, 2048),
    "Mistral-NeMo": (5120, 14336, 4096, 1024),
    "Phi-3-mini": (3072, 8192, 3072, 3072),
    "GPT-2-XL": (1600, 6400, 1600, 1600),
}
GROUP_ROWS = random.Random(SEED).sample(range(16, 1009, 32), 32)


def drawn_shapes(seed=SEED, count=DRAWN):
    rng = random.Random(seed)
    for _ in range(count):
        width, inner, queries, keys = rng.choice(list(MODELS.values()))
        n, k = rng.choice([(queries + 2 * keys, width), (width, queries), (inner, width), (width, inner)])
        yield round(2 ** rng.uniform(0, 14)), n, k


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(dtype)


class Matmul(method.Problem):
    """`shapes` size the rotation. `theirs` and `ours` take `inputs()`, and `theirs` is the reference in float32 too."""

    tolerance = 3e-3

    def __init__(self, m, n, k, name=""):
        self.size, self.name, self.work = (m, n, k), f"{m}x{n}x{k} {name}".strip(), 2 * m * n * k
        self.shapes = [(m, k), (n, k), (m, n)]

    def inputs(self):
        return [normal(*shape) for shape in self.shapes[:-1]]

    def theirs(self, a, b):
        return torch.matmul(a, b.T)

    def ours(self, a, b):
        return ops.matmul(a, b.T)

    def reference(self, *inputs, dtype=torch.float32):
        return self.theirs(*(x.to(dtype) for x in inputs))

    def rival(self, *tensors):
        tensors[-1][:] = [self.theirs(*tensors[:-1])]

    def contender(self, *tensors):
        tensors[-1][:] = [self.ours(*tensors[:-1])]


class InputGradient(Matmul):
    def inputs(self):
        return [normal(*self.shapes[0]), normal(*self.shapes[1][::-1]).T]


class WeightGradient(Matmul):
    def inputs(self):
        return [normal(*shape[::-1]).T for shape in self.shapes[:-1]]


class BiasGelu(Matmul):
    def inputs(self):
        a, b = super().inputs()
        return [a, b * self.size[2] ** -0.5, normal(self.size[1])]

    def theirs(self, a, b, bias):
        return F.gelu(F.linear(a, b, bias))

    def ours(self, a, b, bias):
        return ops.matmul(a, b.T, bias, lambda x, i, j: F.gelu(x))


class Gated(Matmul):
    def __init__(self, m, n, k):
        super().__init__(m, n, k, "gated")
        self.work, self.shapes = 2 * self.work, [(m, k), (n, k), (n, k), (m, n)]

    def inputs(self):
        a, *weights = super().inputs()
        return [a * self.size[2] ** -0.5, *weights]

    def theirs(self, a, gate, up):
        return F.silu(a @ gate.T) * (a @ up.T)

    def ours(self, a, gate, up):
        return ops.gated_matmul(a, gate.T, up.T)


class Scaled(Matmul):
    tolerance = 4e-3

    def __init__(self, m, n, k, kind):
        super().__init__(m, n, k, kind)
        self.kind, self.shapes = kind, [(m, k // 2), (n, k // 2), (m, n)]

    def inputs(self):
        m, n, k = self.size
        shapes = {"block": [(k // 128, m), (n // 128, k // 128)], "row": [(1, m), (n, 1)], "tensor": [(1, 1)] * 2}
        scales = [(torch.rand(shape, device="cuda") + 0.5).T for shape in shapes[self.kind]]
        scales = scales if self.kind == "block" else [x.clone(memory_format=torch.contiguous_format) for x in scales]
        return [normal(m, k, dtype=torch.float8_e4m3fn), normal(n, k, dtype=torch.float8_e4m3fn).T, *scales]

    def theirs(self, *tensors):
        return torch._scaled_mm(*tensors, out_dtype=torch.bfloat16)

    def ours(self, *tensors):
        return ops.scaled_matmul(*tensors)

    def reference(self, a, b, scale_a, scale_b, dtype=torch.float32):
        if self.kind == "block":
            scale_a, scale_b = (scale.repeat_interleave(128, 1) for scale in (scale_a, scale_b))
            scale_b = scale_b.repeat_interleave(128, 0)
        return (a.to(dtype) * scale_a) @ (b.to(dtype) * scale_b)


class Grouped(Matmul):
    def __init__(self, rows, n, k):
        super().__init__(sum(rows), n, k, f"in {len(rows)}")
        self.ends, self.shapes[1] = [*itertools.accumulate(rows)], (len(rows), n, k)

    def inputs(self):
        return [*super().inputs(), torch.tensor(self.ends, dtype=torch.int32, device="cuda")]

    def theirs(self, a, b, ends):
        return torch._grouped_mm(a, b.mT, ends)

    def ours(self, a, b, ends):
        return ops.grouped_matmul(a, b.mT, ends)

    def reference(self, a, b, ends, dtype=torch.float32):
        groups = zip(a.to(dtype).tensor_split(self.ends[:-1]), b, strict=True)
        return torch.cat([rows @ weight.to(dtype).T for rows, weight in groups])


class GroupedGradient(Grouped):
    def __init__(self, rows, n, k):
        super().__init__(rows, n, k)
        self.name, self.shapes = self.name + " dW", [(sum(rows), n), (sum(rows), k), (len(rows), n, k)]

    def theirs(self, a, b, ends):
        return torch._grouped_mm(a.T, b, ends)

    def ours(self, a, b, ends):
        return ops.grouped_matmul(a.T, b, ends)

    def reference(self, a, b, ends, dtype=torch.float32):
        groups = zip(*(x.to(dtype).tensor_split(self.ends[:-1]) for x in (a, b)), strict=True)
        return torch.stack([left.T @ right for left, right in groups])


class Contest(method.Contest):
    """The last of a set's tensors is a list that holds the latest result."""

    def _tensors(self):
        return [*self.problem.inputs(), []]

    def error(self, kernel):
        tensors = self._sets[0]
        torch.full_like(self._expected, math.nan, dtype=torch.bfloat16)  # the allocator hands this out again
        kernel(*tensors)
        return ((tensors[-1][0].float() - self._expected).norm(dim=-1) / self._expected.norm(dim=-1)).max().item()


def problems():
    return {
        "ten": [Matmul(*shape) for shape in SHAPES],
        "layers": [Matmul(*shape) for shape in sorted(drawn_shapes())],
        "fused": [
            BiasGelu(4096, 14336, 4096, "bias, GELU"), Gated(4096, 14336, 4096), Gated(16, 14336, 4096),
            InputGradient(4096, 4096, 14336, "dX"), WeightGradient(14336, 4096, 4096, "dW"),
        ],
        "scaled": [
            *(Scaled(m, 7168, 7168, "block") for m in (4096, 128)),
            *(Scaled(4096, 7168, 7168, kind) for kind in ("row", "tensor")),
        ],
        "grouped": [Grouped(GROUP_ROWS, 4096, 2048), GroupedGradient(GROUP_ROWS, 4096, 2048)],
        "errors": [
            Matmul(1000, 1024, 4096), Matmul(8, 1024, 14336), BiasGelu(1000, 1024, 4096, "bias, GELU"),
            Gated(1000, 1024, 4096), Scaled(1000, 1024, 4096, "block"), Scaled(1000, 1024, 4096, "row"),
            Grouped([16, 0, 200, 1008], 512, 1024),
        ],
    }  # fmt: skip


def error_ratios(problem):
    """Of the result, and then of each input's gradient."""
    inputs = problem.inputs()
    learns = [x.dtype == torch.bfloat16 for x in inputs]
    gradient = torch.randn_like(problem.theirs(*inputs))

    def outcome(function, dtype=torch.bfloat16):
        leaves = [x.detach().to(dtype).requires_grad_() if on else x for x, on in zip(inputs, learns, strict=True)]
        out, wanted = function(*leaves), [x for x in leaves if x.requires_grad]
        return out, *(torch.autograd.grad(out, wanted, gradient.to(dtype)) if wanted else ())

    exact = outcome(lambda *x: problem.reference(*x, dtype=torch.float64), torch.float64)
    sides = zip(outcome(problem.ours), outcome(problem.theirs), exact, strict=True)
    return [((ours - wanted).norm() / (theirs - wanted).norm()).item() for ours, theirs, wanted in sides]


def race(problem):
    """The rival's seconds, and the figure."""
    contest = Contest(problem)
    if not (error := contest.error(problem.contender)) < problem.tolerance:
        raise RuntimeError(f"WRONG: error {error:.3g}")
    contest.calibrate()
    seconds, ratios = contest.race({"ours": problem.contender})
    return seconds, ratios["ours"]


def attempt(function, problem):
    try:
        return function(problem)
    except Exception as error:  # it is reported in the problem's row
        return f"{type(error).__name__}: {error}"


def run_share(share, all_built, gpu):
    """One process's (part, problem) pairs."""
    try:
        results = [attempt(error_ratios if part == "errors" else _build, problem) for part, problem in share]
        torch.cuda.synchronize()
    finally:
        all_built.wait()
    with gpu:
        for at, (part, problem) in enumerate(share):
            if part != "errors":
                results[at] = attempt(race, problem)
                print(f"  {problem.name}: {results[at]}", file=sys.stderr, flush=True)
        torch.cuda.empty_cache()
    return results


def _build(problem):
    problem.ours(*problem.inputs())


def _process_of(part, problem):
    """Problems that build the same kernels share a process."""
    rows = problem.size[0]
    if part in ("ten", "layers"):
        return sum(rows > most for most in (16, 32, 128, 300, 1024, 3000, 5000))
    return type(problem), part == "errors", part == "errors" and rows < 16


def print_part(part, rows):
    heading = "error, and each gradient's, over torch's" if part == "errors" else "  torch us  tilec us  TFLOP/s  ratio"
    print(f"\n{part:<30}{heading}")
    for problem, result in rows:
        if part == "errors" and not isinstance(result, str):
            result = " ".join(f"{ratio:.2f}" for ratio in result)
        elif not isinstance(result, str):
            seconds, ratio = result
            rate = problem.work / seconds * ratio / 1e12
            result = f"{seconds * 1e6:>10.1f}{seconds / ratio * 1e6:>10.1f}{rate:>9.0f}{ratio:>7.3f}"
        print(f"{problem.name:<30}{result}")
    if part in ("ten", "layers") and (ratios := [result[1] for _, result in rows if not isinstance(result, str)]):
        print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}: {len(ratios)} shapes")


def main():
    parser, parts = argparse.ArgumentParser(usage=__doc__), problems()
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    only, started, shares = parser.parse_args().only, time.perf_counter(), {}
    if not torch.cuda.device_count():  # this does not start CUDA, which would not survive the fork
        sys.exit("This benchmark needs a GPU.")
    pairs = [(part, problem) for part in only for problem in parts[part]]
    for pair in pairs:
        shares.setdefault(_process_of(*pair), []).append(pair)
    context = multiprocessing.get_context("fork")
    with context.Manager() as manager, ProcessPoolExecutor(len(shares), context) as pool:
        all_built, gpu = manager.Barrier(len(shares)), manager.Lock()
        futures = [(share, pool.submit(run_share, share, all_built, gpu)) for share in shares.values()]
        results = {pair: result for share, each in futures for pair, result in zip(share, each.result(), strict=True)}
    print(f"{driver.current_device().name}; torch {torch.__version__}; {time.perf_counter() - started:.0f} s")
    for part in only:
        print_part(part, [(problem, results[part, problem]) for problem in parts[part]])
    sys.exit(any(isinstance(result, str) for result in results.values()))


if __name__ == "__main__":
    main()
