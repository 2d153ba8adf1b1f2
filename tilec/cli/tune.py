"""`tilec tune`."""

from __future__ import annotations

import argparse
import contextlib
import copy
import json
from typing import Any

from tilec.autotuner import BucketedKernel, Tuning
from tilec.autotuner.decorator import TunedFunction
from tilec.autotuner.settings import Settings
from tilec.cli import naming
from tilec.cli.loading import load, user_errors
from tilec.errors import ArgumentError, ProgramError

_FLAGS = ("max_trials", "timeout", "rtol", "atol", "results", "exhaustive", "fresh", "skip_check")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    naming.add_kernel_arguments(parser)
    parser.epilog = (
        "A list, as in block_M=[64,128] or persistent=[true,false], gives the values to try; for a dynamic size it "
        "gives the bounds of buckets. Without any, a function under @tilec.autotune is tuned over its own space."
    )
    add = parser.add_argument
    add("--max-trials", type=int, metavar="N", help="how many candidates to time (default: 16)")
    add("--exhaustive", action="store_true", default=None, help="time every candidate")
    add("--estimate", action="store_true", help="only rank the candidates by the cost model; nothing is built")
    add("--ref", metavar="FILE.py:FN", help="the reference that they must match (default: each other)")
    add("--inputs", metavar="FILE.py:FN", help="makes the inputs from the list of parameters (default: random)")
    add("--rtol", type=float)
    add("--atol", type=float)
    add("--skip-check", action="store_true", default=None, help="accept any results")
    add("--timeout", type=float, metavar="SECONDS", help="after which a trial is killed (default: 100)")
    add("--results", metavar="FILE.json", help="where results are kept (default: in the cache)")
    add("--fresh", action="store_true", default=None, help="ignore a stored result")
    add("--all", action="store_true", help="print every row of the table")
    add("--json", action="store_true", help="print every candidate as JSON")


def run(args: argparse.Namespace) -> int:
    given = naming.parse_settings(args.settings)
    lists = {key: value for key, value in given.items() if isinstance(value, list)}
    named = naming.name_kernel(args.kernel, {key: given[key] for key in given if key not in lists}, args.target)
    varied = named.with_settings(lists)
    buckets = {key: lists.pop(key) for key in varied.run_time.keys() - named.run_time.keys()}
    if "target" in lists:
        raise ArgumentError("a search is for one target")
    space = {key if key in varied.arguments else naming.OPTIONS.get(key, key): values for key, values in lists.items()}

    settings: dict[str, Any] = {name: getattr(args, name) for name in _FLAGS if getattr(args, name) is not None}
    settings |= {name: load(spec) for name, spec in (("ref_prog", args.ref), ("supply_prog", args.inputs)) if spec}
    tuned = _tuned(named, space, buckets)
    settings |= {
        "sizes": {**tuned._settings.sizes, **named.run_time},
        "buckets": {**tuned._settings.buckets, **buckets},
    }
    with user_errors(f"tuning {args.kernel}"):
        tunings = _search(tuned.with_settings(**settings, progress="bar"), dict(named.arguments), args.estimate)
    if args.json:
        print(json.dumps([tuning.as_json() for tuning in tunings], indent=2))
    else:
        print("\n\n".join(tuning.table(None) if args.all else tuning.table() for tuning in tunings))
    return 0


def _tuned(named: naming.Named, space: dict[str, Any], buckets: dict[str, Any]) -> TunedFunction:
    own = named.subject if isinstance(named.subject, TunedFunction) else None
    names = named._compile_time_names()
    if space or own is None:  # one candidate is traced here, for the command line's own messages on names
        first = {key: values[0] for key, values in (space | buckets).items() if values}
        with contextlib.suppress(ProgramError):
            named.with_settings(first).program()
    if space:
        return TunedFunction(named.function, space, own._settings if own else Settings())
    if own is None:
        advice = f"Give the values to try, as in '{next(iter(names[::-1]), 'persistent')}=[...]'."
        raise ArgumentError(f"the space is empty: no parameter of {named.spec} has a list of values", None, advice)
    own = copy.copy(own)
    own.jit_function = named.function
    return own


def _search(tuned: TunedFunction, arguments: dict[str, Any], only_rank: bool) -> list[Tuning]:
    if tuned._subject((), arguments) is None:
        advice = "Leave it out, or give lists for the parameters that are to vary."
        raise ArgumentError("a parameter that the function's own space tunes is given one value", None, advice)
    buckets = tuned._buckets
    if only_rank:
        sizes = ({**tuned._settings.sizes, **buckets.sizes(bucket)} for bucket in buckets.all())
        return [tuned.with_settings(sizes=each).rank(**arguments) for each in sizes]
    best = tuned.compile(**arguments)
    return [kernel.tuning for kernel in (best.kernels.values() if isinstance(best, BucketedKernel) else [best])]
