"""`quantized_matmul`, `experts`, and a `matmul` of few tiles, against torch. See method.py for the method.

  int4     8192 x 8192 in groups of 128, against torch's bfloat16 product and its own int4 kernel. A quick pass also
           times each listed block shape, as rows x columns x depth / parts
  experts  a layer of Qwen3-30B-A3B with random routes, against torch's gather, _grouped_mm and scatter

Every contender is first checked against float32. A ratio is torch's time in bfloat16 over the contender's.
"""

import functools
import math
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import method
import torch
import torch.nn.functional as F
from ops_matmul import Matmul, attempt, normal

from tilec import ops
from tilec.ops.blocks import Family, dry_run, target_for
from tilec.runtime import driver

GROUP = 128


class Problem(Matmul):
    def contenders(self, *inputs):
        """Those for the full method, and those for a quick pass. Each takes the inputs."""
        return {"tilec": self.ours}, {}


class Int4(Problem):
    tolerance = 6e-3

    def __init__(self, m, n=8192, k=8192):
        super().__init__(m, n, k, "int4")

    def inputs(self):
        m, n, k = self.size
        a, scales = normal(m, k), normal(n, k // GROUP)
        codes = torch.randint(16, (n, k), dtype=torch.uint8, device=a.device)
        plain = (codes.bfloat16() - 8) * scales.repeat_interleave(GROUP, 1)
        even, odd = codes[:, ::2], codes[:, 1::2]
        tables = torch.stack([scales.T, torch.zeros_like(scales.T)], 2).contiguous()
        torchs = torch._convert_weight_to_int4pack((even << 4 | odd).contiguous(), 8), GROUP, tables
        return [a, plain, ops.pack_weight(even | odd << 4, scales, format="int4"), torchs]

    def theirs(self, a, plain, *_):
        return a @ plain.T

    def reference(self, a, plain, *_):
        return a.float() @ plain.float().T

    def ours(self, a, plain, packed, torchs):
        return ops.quantized_matmul(a, packed)

    def _request(self, *inputs):
        """The result, still unwritten, and the launch that would write it."""
        with dry_run((requests := []).append):
            return self.ours(*inputs), requests[0]

    def _by(self, family, *inputs):
        out, request = self._request(*inputs)
        family(request.fixed, {}, *request.args)
        return out

    def contenders(self, *inputs):
        request, blocks = self._request(*inputs)[1], {}
        chosen = request.kernel
        for each in request.family.candidates(request.fixed, target_for(inputs[0].device)):
            label = "{block_M}x{block_N}x{block_K}/{parts}".format(**each.config)
            label += " in pairs" * each.config["pass_configs"]["tilec.multicast"] + ", chosen" * (each.kernel is chosen)
            family = Family(request.family.factory, lambda *_, config=each.config: [config])
            blocks[label] = functools.partial(self._by, family)
        return {"tilec": self.ours, "torch's int4": lambda a, *rest: torch._weight_int4pack_mm(a, *rest[2])}, blocks


class Experts(Problem):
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


class Contest(method.Contest):
    """The last of a set's tensors is a list that holds the latest result."""

    def _tensors(self):
        return [*self.problem.inputs(), []]

    def error(self, function):
        """The worst of the results'."""
        wanted = _listed(self._expected)
        for exact in wanted:
            torch.full_like(exact, math.nan, dtype=torch.bfloat16)  # the allocator hands this out again
        pairs = zip(_listed(function(*self._sets[0][:-1])), wanted, strict=True)
        return torch.stack([(got.float() - exact).norm() / exact.norm() for got, exact in pairs]).max().item()


def _listed(results):
    return results if isinstance(results, tuple) else (results,)


def _holding(function):
    def run(*tensors):
        tensors[-1][:] = [function(*tensors[:-1])]

    return run


def prepare(problem):
    """The contest, the right contenders of each pass, and a line for each wrong one."""
    contest = Contest(problem)
    inputs = contest._sets[0][:-1]
    passes = problem.contenders(*inputs)
    everyone = passes[0] | passes[1]
    ops.warm_up(*(functools.partial(function, *inputs) for function in everyone.values()))
    errors = {label: attempt(contest.error, function) for label, function in everyone.items()}
    wrong = {label: x for label, x in errors.items() if isinstance(x, str) or not x < problem.tolerance}
    right = [{label: _holding(function) for label, function in each.items() if label not in wrong} for each in passes]
    return contest, right, [f"  {label} is WRONG: {error}" for label, error in wrong.items()]


def race(prepared):
    contest, (finalists, others), wrong = prepared
    contest.calibrate()
    seconds, ratios = contest.race(finalists)
    ratios |= contest.race(others, rounds=3)[1] if others else {}
    lines = [f"  {label:<32}{seconds / ratio * 1e6:>10.1f} us{ratio:>8.3f}" for label, ratio in ratios.items()]
    return [f"  {'torch':<32}{seconds * 1e6:>10.1f} us", *lines, *wrong]


def compete(problem, all_built, gpu):
    """Whether all went well."""
    try:
        prepared = attempt(prepare, problem)
    finally:
        all_built.wait()
    with gpu:
        lines = prepared if isinstance(prepared, str) else attempt(race, prepared)
        print(problem.name, *([f"  FAILED: {lines}"] if isinstance(lines, str) else lines), sep="\n", flush=True)
    return not isinstance(lines, str) and not prepared[2]


def main():
    if not torch.cuda.device_count():  # this does not start CUDA, which would not survive the fork
        sys.exit("This benchmark needs a GPU.")
    problems = [
        *(Int4(rows) for rows in (1, 16, 128, 2048)),
        Experts(8192, learns=False), Experts(8192, learns=True), Experts(32, learns=False),
        Problem(256, 256, 16384, "matmul"),
    ]  # fmt: skip
    started, context = time.perf_counter(), multiprocessing.get_context("fork")
    with context.Manager() as manager, ProcessPoolExecutor(len(problems), context) as pool:
        all_built, gpu = manager.Barrier(len(problems)), manager.Lock()
        futures = [pool.submit(compete, problem, all_built, gpu) for problem in problems]
        outcomes = [future.result() for future in futures]
    print(f"{driver.current_device().name}; torch {torch.__version__}; {time.perf_counter() - started:.0f} s")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
