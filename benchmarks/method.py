"""How the benchmarks build, check and time kernels.

A figure is the rival's time divided by ours, both taken in one process on one card, so above 1 is a win. A kernel is
checked first, on random data with its output poisoned. Each contender is then captured in a CUDA graph of about 2 ms
that rotates through up to 2 GB of tensors. The graphs are replayed in turn, after 15 ms of rest each, and a figure is
the median over 9 rounds. Each problem has its own process: all compile at once, then take turns on the GPU.
"""

import argparse
import ast
import math
import multiprocessing
import random
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the examples

import tilec
from tilec.runtime import driver
from tilec.runtime.api import in_parallel

ROUNDS = 9
BURST_SECONDS = 2e-3
REST_SECONDS = 15e-3
ROTATION_BYTES = 2e9
SUSTAINED_SECONDS, SUSTAINED_ROUNDS = 0.5, 3
SHORTLIST = 3  # block shapes that go on from a quick pass to the full method


class Problem:
    """A subclass sets these, and defines `program(block)`, `reference(*inputs)` in float32, and `rival(*tensors)`."""

    name: str
    shapes: list  # of its bfloat16 tensors, the output last
    work: int  # operations or bytes
    tolerance: float  # for each output row's relative error
    blocks: list
    target = None
    pass_configs = ()

    def build(self, program, pass_configs=()):
        return tilec.compile(program, target=self.target, pass_configs=dict(self.pass_configs + pass_configs))

    def examine(self, block, kernel):
        """More to say about the winner."""
        return ""


@dataclass
class Outcome:
    problem: Problem
    rival_seconds: float = math.nan
    best: dict = field(default_factory=dict)  # the figure and the block shape: under "", and under each --config
    details: str = ""
    failures: list = field(default_factory=list)


def arguments(description, **switches):
    """`switches` are further flags, with their help."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the problems to run, as the table names them")
    parser.add_argument("--blocks", nargs="+", metavar="A,B,...", help="block shapes in place of the usual ones")
    parser.add_argument(
        "--config", action="append", default=[], metavar="KEY=VALUE[,...]",
        help="also time the block shapes with these pass_configs, such as rotate=False; may be repeated",
    )  # fmt: skip
    parser.add_argument("--verbose", action="store_true", help="print the quick pass, and the winners' remarks")
    parser.add_argument("--compile-only", action="store_true", help="report spills and slow paths; needs no GPU")
    parser.add_argument("--sustained", action="store_true", help="time under continuous load, not in bursts")
    for name, text in switches.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    args = parser.parse_args()
    args.blocks = args.blocks and [tuple(map(int, text.split(","))) for text in args.blocks]
    args.config = {text: tuple(map(_pass_config, text.split(","))) for text in args.config}
    return args


def _pass_config(text):
    key, _, value = text.partition("=")
    return key if "." in key else f"tilec.{key}", ast.literal_eval(value)


def selected(problems, only):
    if unknown := set(only or ()) - {problem.name for problem in problems}:
        sys.exit(f"no problem is named {', '.join(unknown)}; there are {', '.join(p.name for p in problems)}")
    return [problem for problem in problems if not only or problem.name in only]


class Contest:
    """One problem's tensors, on which kernels are checked and timed against its rival."""

    def __init__(self, problem):
        import torch

        torch.manual_seed(0)
        self.problem, self._sets, self._stream = problem, [], torch.cuda.Stream()
        self._sets.append(self._tensors())
        self._expected = problem.reference(*self._sets[0][:-1])
        self._scrub = torch.ones(32 << 20, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            problem.rival(*self._sets[0])  # lets the library choose its kernel and its workspace
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def calibrate(self):
        graph = self._capture(self.problem.rival, 8)
        seconds = min(self._replay(graph, rest=0) for _ in range(3)) / 8
        self._launches = max(2, round(BURST_SECONDS / seconds))
        self._burst_seconds = self._launches * seconds
        nbytes = sum(2 * math.prod(shape) for shape in self.problem.shapes)
        self._sets += [self._tensors() for _ in range(1, min(self._launches, math.ceil(ROTATION_BYTES / nbytes)))]

    def _tensors(self):
        import torch

        return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in self.problem.shapes]

    def error(self, kernel):
        """The worst row's; NaN if an element is never written."""
        *inputs, out = self._sets[0]
        out.fill_(math.nan)
        kernel(*inputs, out)
        return ((out.float() - self._expected).norm(dim=-1) / self._expected.norm(dim=-1)).max().item()

    def _capture(self, function, launches):
        import torch

        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin()
            for launch in range(launches):
                function(*self._sets[launch % len(self._sets)])
            graph.capture_end()
            graph.replay()
        torch.cuda.synchronize()
        return graph

    def _replay(self, graph, rest):
        import torch

        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._scrub.sum()  # evicts what the last contender left in L2
        torch.cuda.synchronize()
        time.sleep(rest)
        torch.cuda._sleep(400_000)  # the graph is queued behind this, so the host's latency is not timed
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def _sustain(self, graph):
        """Replays without rest, and times the second half, by when the card has met its power limit."""
        import torch

        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replays = max(1, round(SUSTAINED_SECONDS / 2 / self._burst_seconds))
        for event in (start, end):
            for _ in range(replays):
                graph.replay()
            event.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / replays

    def race(self, kernels, rounds=ROUNDS, rest=REST_SECONDS, sustained=False):
        """The rival's seconds a launch, and each kernel's figure."""
        contenders = {None: self.problem.rival, **kernels}
        graphs = {label: self._capture(function, self._launches) for label, function in contenders.items()}
        times = {label: [] for label in graphs}
        for _ in range(SUSTAINED_ROUNDS if sustained else rounds):
            for label in random.sample(list(graphs), len(graphs)):
                seconds = self._sustain(graphs[label]) if sustained else self._replay(graphs[label], rest)
                times[label].append(seconds / self._launches)
        rival = times.pop(None)
        ratios = {label: [r / t for r, t in zip(rival, ours, strict=True)] for label, ours in times.items()}
        return statistics.median(rival), {label: statistics.median(each) for label, each in ratios.items()}


def _label(block):
    return ",".join(map(str, block))


def _slow_paths(kernel):
    return "".join(f"\n    slow: {r.topic}: {r.message}" for r in kernel.remarks if r.verdict == "slow")


def _build_all(outcome, args):
    """The kernels that fit the card, by (--config, block shape)."""
    problem, configs = outcome.problem, {"": (), **args.config}
    warnings.simplefilter("ignore", tilec.PerformanceWarning)  # the winners' are printed with the results

    def build(key):
        config, block = key
        try:
            return problem.build(problem.program(block), configs[config])
        except tilec.ResourceError as error:
            if args.verbose:
                print(f"  {problem.name} {_label(block)} does not fit: {error.message}", flush=True)
        except tilec.TilecError as error:
            outcome.failures.append(f"{problem.name} {_label(block)} {config} does not compile: {error}")
        return None

    keys = [(config, block) for config in configs for block in args.blocks or problem.blocks]
    return {key: kernel for key, kernel in zip(keys, in_parallel(build, keys), strict=True) if kernel}


def _compile_only(problem, args):
    outcome = Outcome(problem)
    for (config, block), kernel in _build_all(outcome, args).items():
        registers = max(usage.registers for usage in kernel.usage.values())
        print(f"{problem.name} {_label(block)} {config}: {registers} registers{_slow_paths(kernel)}", flush=True)
    return outcome


def _compete(problem, args, all_built, gpu):
    outcome = Outcome(problem)
    try:
        try:
            kernels = _build_all(outcome, args)
            contest = Contest(problem)
        finally:
            all_built.wait()  # busy cores, or another process on the card, would disturb the timing
        with gpu:
            contest.calibrate()
            finalists = _finalists(contest, kernels, outcome, args)
            outcome.rival_seconds, ratios = contest.race(finalists, sustained=args.sustained)
        outcome.best = {config: (ratios[config, block], block) for config, block in sorted(ratios, key=ratios.get)}
        ratio, block = outcome.best[""]
        winner = kernels["", block]
        remarks = (f"\n    {remark}" for remark in winner.remarks if args.verbose)
        print(f"  {problem.name}: {ratio:.3f} with {_label(block)}", *remarks, flush=True)
        outcome.details = problem.examine(block, winner) + _slow_paths(winner)
    except Exception as error:  # a fault spoils only this problem's process
        outcome.failures.append(f"{problem.name}: {type(error).__name__}: {error}")
    return outcome


def _finalists(contest, kernels, outcome, args):
    """For each --config, the few right kernels that a quick pass ranks first."""
    problem, finalists, shortlist = contest.problem, {}, 1 if args.sustained else SHORTLIST
    for config in ["", *args.config]:
        right = {}
        for key in (key for key in kernels if key[0] == config):
            if (error := contest.error(kernels[key])) < problem.tolerance:
                right[key] = kernels[key]
            else:
                outcome.failures.append(f"{problem.name} {_label(key[1])} {config} is WRONG: error {error:.3g}")
        if not right and not config:
            raise RuntimeError("no kernel is left to time")
        ranking = list(right)
        if len(right) > shortlist:
            _, quick = contest.race(right, rounds=3, rest=REST_SECONDS / 2)
            ranking.sort(key=quick.get, reverse=True)
            if args.verbose:
                print(f"  {problem.name} {config}:", *(f" {_label(key[1])} {quick[key]:.2f}" for key in ranking))
        finalists |= {key: right[key] for key in ranking[:shortlist]}
    return finalists


def run_all(problems, args):
    """Each problem's outcome."""
    spawn, count = multiprocessing.get_context("spawn"), len(problems)
    if args.compile_only:
        with ProcessPoolExecutor(mp_context=spawn) as pool:
            finish(list(pool.map(_compile_only, problems, [args] * count)))
    if not driver.is_available():
        sys.exit("This benchmark needs a GPU; --compile-only works without one.")
    started = time.perf_counter()
    with spawn.Manager() as manager, ProcessPoolExecutor(count, spawn) as pool:
        all_built, gpu = manager.Barrier(count), manager.Lock()
        futures = [pool.submit(_compete, problem, args, all_built, gpu) for problem in problems]
        import torch

        versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        print(f"{driver.current_device().name}; {versions}", flush=True)
        outcomes = [future.result() for future in futures]
    print(f"built, checked and timed in {time.perf_counter() - started:.0f} s")
    return outcomes


def print_table(outcomes, rival, unit):
    """`unit` is the name and the size of what a problem's `work` a second is given in."""
    print(f"\n{'problem':<20}{'best block':<18}{rival + ' us':>10}{'tilec us':>10}{unit[0]:>9}{'ratio':>7}")
    figures = {}
    for outcome in (outcome for outcome in outcomes if "" in outcome.best):
        ratio, block = outcome.best[""]
        seconds = outcome.rival_seconds / ratio
        print(
            f"{outcome.problem.name:<20}{_label(block):<18}{outcome.rival_seconds * 1e6:>10.1f}{seconds * 1e6:>10.1f}"
            f"{outcome.problem.work / seconds / unit[1]:>9.0f}{ratio:>7.3f}  {outcome.details}"
        )
        for config, (ratio, block) in outcome.best.items():
            figures.setdefault(config, []).append(ratio)
            if config:
                print(f"{'':<20}{_label(block):<47}{ratio:>7.3f}  with {config}")
    for config, ratios in sorted(figures.items()):
        if len(outcomes) > 1:
            scope = f"{len(ratios)} of {len(outcomes)} problems" + f" with {config}" * bool(config)
            print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}: {scope}")


def finish(outcomes):
    sys.stdout.flush()
    sys.exit("\n".join(failure for outcome in outcomes for failure in outcome.failures) or 0)
