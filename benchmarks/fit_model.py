"""Fits the cost model's constants, which stand in tilec/cost/rates.py.

`measure FILE` times every candidate of tuning.py's spaces on a GPU, at shapes that tuning.py does not use.
`fit FILE` needs no GPU, but scipy. It prints the constants, and how well the model then ranks these shapes.
"""

import argparse
import dataclasses
import json
import math
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gemm
import numpy as np
import tuning

from tilec.autotuner.cases import Case
from tilec.autotuner.entrants import Entrant, most_promising
from tilec.autotuner.estimates import Planned
from tilec.autotuner.jobs import Jobs
from tilec.autotuner.recipes import Built
from tilec.autotuner.settings import Settings
from tilec.cost.cycles import duration
from tilec.cost.rates import FITTED, Fit, rates_of
from tilec.hardware.targets import TARGETS
from tilec.measuring.timers import Budget, GpuTimer
from tilec.options import Facts

# The shapes of a family share their builds, since their sizes are dynamic.
CAUSAL = [(16, 16, 1024), (2, 16, 4096), (1, 4, 16384), (1, 32, 900), (64, 8, 256)]
FULL = [(16, 16, 1024), (1, 32, 4096), (1, 4, 8192), (2, 12, 577), (32, 12, 197)]
FAMILIES = [
    ("gemm", [*gemm.SHAPES[:3], *gemm.SHAPES[5:], (256, 1024, 4096), (640, 7168, 1536), (1792, 3328, 896)]),
    ("attention", [(*size, 128, True) for size in CAUSAL]),
    ("attention", [(*size, 64, False) for size in FULL]),
]
TARGET = TARGETS["sm_90a"]


def searcher(kind, shape):
    function, args, sizes = tuning.tunable(kind, shape, is_dynamic=True)
    return function.with_settings(sizes=sizes)._search(args, {}), sizes


def build(family):
    kind, shapes = family
    search, _ = searcher(kind, shapes[0])
    with Jobs(None) as jobs:
        search._schedule(jobs)
        return search._shortlist(jobs, len(search._entrants))


def measure(path):
    with ThreadPoolExecutor(1) as builder:  # one family is built while the last is timed
        for (kind, shapes), entrants in zip(FAMILIES, builder.map(build, FAMILIES), strict=True):
            options = [pickle.loads(each.kernel)._variants.get(Facts()).options for each in entrants]
            for shape in shapes:
                sizes = tuning.tunable(kind, shape, is_dynamic=True)[2]
                bench = Case(entrants[0].recipe, Settings(sizes=sizes, skip_check=True), None, {}).bench(GpuTimer)
                times = bench.final([each.kernel for each in entrants], Budget(0, 15))
                trials = [
                    {"config": each.config, "ms": ms, "spill_bytes": each.built.spill_bytes}
                    | {"is_serialised": each.built.is_serialised}
                    | {"options": {k: v for k, v in dataclasses.asdict(built).items() if isinstance(v, bool)}}
                    for each, built, ms in zip(entrants, options, times, strict=True)
                ]
                with path.open("a") as file:
                    print(json.dumps({"kind": kind, "shape": shape, "trials": trials}), file=file)
                print(kind, shape, len(trials), f"best {min(times) * 1e3:.1f} us", flush=True)


def load(path):
    """For each shape, its candidates with their times and workloads."""
    plans, records = {}, []
    for record in map(json.loads, path.read_text().splitlines()):
        search, sizes = searcher(record["kind"], record["shape"])
        entrants = []
        for trial in record["trials"]:
            if (key := str((record["shape"][3:], trial["config"]))) not in plans:
                recipe = search._subject.trace(trial["config"], TARGET)
                plans[key] = Planned(
                    recipe.program, TARGET, dataclasses.replace(recipe.options, **trial["options"]), Facts()
                )
            built = Built(b"", None, trial["spill_bytes"], trial["is_serialised"])
            estimate = plans[key].estimate(sizes, rates_of(TARGET))
            entrants.append(Entrant(trial["config"], estimate=estimate, built=built, ms=trial["ms"]))
        records.append((record["shape"], entrants))
    return records


def estimated(entrant, fit):
    rates = rates_of(TARGET)
    return sum(duration(load, rates, fit).cycles for load in entrant.estimate._workloads) * 1e3 / rates.hertz


def fit(records):
    """Errors count most among the fast candidates, and an error that all of a shape's share counts little."""
    from scipy.optimize import least_squares

    start = np.log(dataclasses.astuple(FITTED))
    groups = []
    for _, entrants in records:
        clean = [each for each in entrants if not each.built.spill_bytes and not each.built.is_serialised]
        clean.sort(key=lambda each: each.ms)
        clean = clean[:50] + clean[50::5]
        times = np.array([each.ms for each in clean])
        groups.append((clean, times, (times.min() / times) ** 2))

    def residuals(logs):
        constants, parts = Fit(*np.exp(logs).tolist()), [0.05 * (logs - start)]
        for clean, times, weights in groups:
            errors = np.log([estimated(each, constants) for each in clean] / times)
            parts.append(weights * (errors - 0.7 * np.average(errors, weights=weights**2)))
        return np.concatenate(parts)

    found = least_squares(residuals, start, loss="soft_l1", f_scale=0.05, max_nfev=20)
    return Fit(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def judge(records, constants):
    print(f"{'shape':<32}{'first':>7}{'of 4':>7}{'of 16':>7}{'estimate/time':>15}")
    rows = []
    for shape, entrants in records:
        for each in entrants:
            each.estimate = dataclasses.replace(each.estimate, ms=estimated(each, constants))
        order, best = most_promising(entrants), min(entrants, key=lambda each: each.ms)
        rows.append([best.ms / min(each.ms for each in order[:count]) for count in (1, 4, 16)])
        print(f"{shape!s:<32}", *(f"{ratio:6.3f}" for ratio in rows[-1]), f"{best.estimate.ms / best.ms:14.2f}")
    print(f"{'geometric mean':<32}", *(f"{math.exp(mean):6.3f}" for mean in np.log(rows).mean(axis=0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["measure", "fit"])
    parser.add_argument("file", type=Path, help="the timings, as lines of JSON")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.step == "measure":
        measure(args.file)
    else:
        print(constants := fit(records := load(args.file)))
        judge(records, constants)


if __name__ == "__main__":
    main()
