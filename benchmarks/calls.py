"""Races whole calls, each against the best of torch's ways to make it. The timing is that of method.py.

Every contender is first checked against float32. `--check` does only that, at small sizes and with no GPU.
"""

import argparse
import functools
import math
import multiprocessing
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import method
import torch
from torch.utils._pytree import tree_leaves

import tilec
from tilec import ops
from tilec.runtime import driver

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"  # this does not start CUDA, which would not survive a fork
AT_ONCE = 12  # calls, each of which has a process and a context on the card


def normal(*shape, dtype=torch.bfloat16, scale=1):
    return (scale * torch.randn(shape, device=DEVICE)).to(dtype)


class Call:
    """A subclass sets `name`, and defines `inputs()`, `reference(*inputs)` in float32, and `ours` and `theirs`.

    Those take the inputs too. To enter several ways on a side, it overrides `contenders` or `rivals`.
    """

    name: str
    tolerance = 6e-3  # for each result's relative error

    def contenders(self, *inputs):
        return {"tilec": self.ours}

    def rivals(self, *inputs):
        """One that raises is left out, since not every kernel of torch's takes every call."""
        return {"torch": self.theirs}

    def extras(self, *inputs):
        """Further ways that are timed, and count for neither side."""
        return {}

    def limit(self):
        """The seconds that the card needs at least, if that is known."""
        return None


class Result(NamedTuple):
    name: str
    seconds: dict  # by label
    ours: str | None  # the label of each side's fastest
    theirs: str | None
    failures: list


def _error(function, inputs, wanted):
    """The worst of the results', or why there is none."""
    try:
        for exact in wanted:
            for dtype in (torch.bfloat16, torch.float32):
                torch.full_like(exact, math.nan, dtype=dtype)  # the allocator hands this out again
        pairs = zip(tree_leaves(function(*inputs)), wanted, strict=True)
        return torch.stack([(got.float() - exact).norm() / exact.norm() for got, exact in pairs]).max().item()
    except Exception as error:  # it is reported in the call's row
        return f"{type(error).__name__}: {error}"


def checked(call, inputs):
    """The ways of each side, and the extras, that give the right results; and a line for each of ours that does not."""
    wanted = [result.float() for result in tree_leaves(call.reference(*inputs))]
    sides = call.contenders(*inputs), call.rivals(*inputs), call.extras(*inputs)
    errors = {label: _error(function, inputs, wanted) for side in sides for label, function in side.items()}
    wrong = {label: x for label, x in errors.items() if isinstance(x, str) or not x < call.tolerance}
    ours, theirs, extras = ({label: x for label, x in side.items() if label not in wrong} for side in sides)
    excused = sides[1] if theirs else ()
    return (
        ours,
        theirs,
        extras,
        [f"{call.name}: {label} is WRONG: {x}" for label, x in wrong.items() if label not in excused],
    )


def _holding(function):
    """The last of a set's tensors is a list that holds the latest result, so that results rotate as inputs do."""

    def run(*tensors):
        tensors[-1][:] = [function(*tensors[:-1])]

    return run


class _Problem(method.Problem):
    def __init__(self, call, inputs, rival):
        self.call, self.rival = call, _holding(rival)
        self.shapes = [(x.nbytes // 2,) for x in tree_leaves(inputs) if torch.is_tensor(x)]

    def reference(self, *inputs):
        return None


class _Contest(method.Contest):
    def _tensors(self):
        return [*self.problem.call.inputs(), []]


def _race(call, all_built, gpu):
    try:
        try:
            torch.manual_seed(0)
            ours, theirs, extras, failures = checked(call, inputs := call.inputs())
        finally:
            all_built.wait()  # busy cores, or another process on the card, would disturb the timing
        if not theirs:
            return Result(call.name, {}, None, None, failures)
        with gpu:
            first, *_ = theirs
            contest = _Contest(_Problem(call, inputs, theirs[first]))
            contest.calibrate()
            others = {label: _holding(x) for label, x in (ours | theirs | extras).items() if label != first}
            base, ratios = contest.race(others)
    except Exception as error:  # a fault spoils only this call's process
        return Result(call.name, {}, None, None, [f"{call.name}: {type(error).__name__}: {error}"])
    seconds = {first: base} | {label: base / ratio for label, ratio in ratios.items()}
    return Result(call.name, seconds, *(min(side, key=seconds.get, default=None) for side in (ours, theirs)), failures)


def _race_all(calls):
    context = multiprocessing.get_context("fork")
    for start in range(0, len(calls), AT_ONCE):
        batch = calls[start : start + AT_ONCE]
        with context.Manager() as manager, ProcessPoolExecutor(len(batch), context) as pool:
            yield from pool.map(
                functools.partial(_race, all_built=manager.Barrier(len(batch)), gpu=manager.Lock()), batch
            )


def arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="the calls whose names contain one of these")
    parser.add_argument("--seed", type=int, default=0, help="of the sizes, where these are drawn")
    parser.add_argument("--check", action="store_true", help="only compare results, at small sizes; needs no GPU")
    parser.add_argument("--target", help="with --check, what the simulator runs")
    parser.add_argument("--verbose", action="store_true", help="print the time of every way")
    return parser.parse_args()


def selected(calls, only):
    chosen = [call for call in calls if not only or any(text in call.name for text in only)]
    return chosen or sys.exit(f"no call's name contains {' or '.join(only)}")


def run(calls, args):
    """Prints a row for each call, and exits with the failures."""
    warnings.simplefilter("ignore", tilec.PerformanceWarning)
    calls = selected(calls, args.only)
    if args.check:
        torch.manual_seed(0)
        with ops.options(target=args.target):
            failures = [line for call in calls for line in checked(call, call.inputs())[-1]]
        print(f"{len(calls)} calls checked")
        sys.exit("\n".join(failures) or 0)
    if DEVICE != "cuda":
        sys.exit("This benchmark needs a GPU; --check works without one.")
    print(f"{'call':<44}{'torch us':>10}{'tilec us':>10}{'ratio':>7}{'of limit':>9}  fastest ways")
    ratios, shares, failures = [], [], []
    for call, result in zip(calls, _race_all(calls), strict=True):
        failures += result.failures
        if result.ours:
            ours, theirs, limit = result.seconds[result.ours], result.seconds[result.theirs], call.limit()
            ratios.append(theirs / ours)
            shares += [limit / ours] if limit else []
            share = f"{limit / ours:.2f}" if limit else ""
            figures = f"{theirs * 1e6:>10.1f}{ours * 1e6:>10.1f}{theirs / ours:>7.3f}{share:>9}"
            print(f"{result.name:<44}{figures}  {result.ours}; {result.theirs}", flush=True)
        for label, seconds in result.seconds.items() if args.verbose else ():
            print(f"  {label:<52}{seconds * 1e6:>10.1f}")
    for what, figures in (("torch", ratios), ("the limit", shares)):
        if figures:
            mean = statistics.geometric_mean(figures)
            print(
                f"against {what}: geometric mean {mean:.3f}, worst {min(figures):.3f}; {len(figures)} of {len(calls)}"
            )
    print(f"{driver.current_device().name}; torch {torch.__version__}")
    sys.exit("\n".join(failures) or 0)
