"""Runs a campaign of random programs. Seed n is compiled for target n modulo the number of targets."""

import argparse
import collections
import sys
import tempfile
import time
from pathlib import Path

from tests.fuzz.biases import bias_program
from tests.fuzz.blackwell import blackwell_program
from tests.fuzz.campaign import outcomes
from tests.fuzz.damage import damaged_program
from tests.fuzz.jumps import jump_program
from tests.fuzz.packed import packed_program
from tests.fuzz.pipelines import pipeline_program
from tests.fuzz.programs import program
from tests.fuzz.scalars import scalar_program
from tests.fuzz.scaled import scaled_program
from tests.fuzz.seeds import shrunk, source_of
from tests.fuzz.sharing import alias_program, flag_program, role_program
from tests.fuzz.stages import stage_program
from tests.fuzz.tasks import task_program
from tests.fuzz.teams import team_program
from tests.fuzz.trial import judge

TARGETS = ("sm_80", "sm_90a", "sm_100a", "sm_120a")
FAMILIES = {
    "plain": program,
    "flags": flag_program,
    "aliases": alias_program,
    "roles": role_program,
    "jumps": jump_program,
    "packed": packed_program,
    "pipelines": pipeline_program,
    "scalars": scalar_program,
    "scaled": scaled_program,
    "blackwell": blackwell_program,
    "teams": team_program,
    "biases": bias_program,
    "stages": stage_program,
    "tasks": task_program,
}


def _arguments():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--no-build", action="store_true", help="only compile to CUDA source")
    parser.add_argument("--reaching", nargs="+", metavar="TOPIC", help="build only programs that reach one of these")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="taken in turn")
    parser.add_argument("--damage", action="store_true", help="put a slip into each program; implies --no-build")
    parser.add_argument("--shrink", type=float, default=0, metavar="SECONDS", help="shrink each kind of failure")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for failing programs; a temporary one by default")
    return parser.parse_args()


def main():
    args, began = _arguments(), time.monotonic()
    verdicts, reached, failures = collections.Counter(), collections.defaultdict(list), {}

    def target_of(seed):
        return args.targets[seed % len(args.targets)]

    def family_of(seed):
        return args.families[seed // len(args.targets) % len(args.families)]

    def generator_of(seed):
        return damaged_program if args.damage else FAMILIES[family_of(seed)]

    def trial(seed, source=None):
        source = source or source_of(seed, generator_of(seed))
        if args.reaching and (plan := judge(source, target_of(seed), False)).reached.isdisjoint(args.reaching):
            return plan
        return judge(source, target_of(seed), not (args.no_build or args.damage), not args.damage)

    def keep(seed, source, note):
        args.keep = args.keep or Path(tempfile.mkdtemp(prefix="tilec-fuzz-"))
        args.keep.mkdir(parents=True, exist_ok=True)
        path = args.keep / f"{family_of(seed)}_{target_of(seed)}_{seed}.py"
        path.write_text(source + "".join(f"# {line}\n" for line in note.splitlines()))
        return path

    for seed, outcome in outcomes(trial, range(args.seed, args.seed + args.count), args.jobs, args.seconds):
        verdicts[family_of(seed), outcome.verdict] += 1
        for topic in outcome.reached:
            reached[topic].append(seed)
        if outcome.verdict == "unfinished":
            print(f"seed {seed} for {target_of(seed)} was unfinished {outcome.detail}")
        if outcome.verdict == "failed":
            failures.setdefault(outcome.kind, seed)
            print(f"{keep(seed, source_of(seed, generator_of(seed)), outcome.detail)}: {outcome.kind}", flush=True)

    print(f"{verdicts.total()} programs in {time.monotonic() - began:.0f} s")
    print(*(f"{count:6} {family} {verdict}" for (family, verdict), count in sorted(verdicts.items())), sep="\n")
    for topic, seeds in sorted(reached.items()):
        print(f"{len(seeds):6} reached {topic}, such as seed {min(seeds)}")
    for kind, seed in failures.items() if args.shrink else ():
        if kind not in ("hang", "crash"):
            source = shrunk(seed, lambda source: trial(seed, source).kind == kind, args.shrink, generator_of(seed))
            print(f"{keep(seed, source, trial(seed, source).detail)}: shrunk to {len(source.splitlines())} lines")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
