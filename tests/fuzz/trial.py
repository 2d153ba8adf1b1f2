"""Runs one program's source in the interpreter and as built code, and compares them."""

import hashlib
import linecache
import re
import traceback
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilec
from tests.checking import Draw, _between_guards
from tests.conftest import _run, card_runs
from tests.fuzz.clobbers import clobbers
from tilec.analysis.verify import verify_roles
from tilec.compiler import compile_program
from tilec.explain.replay import Replay
from tilec.ir.launch import COUNTER_SLOT
from tilec.ir.stmt import Let, walk
from tilec.ir.verify import MalformedIR
from tilec.runtime.configs import make_options
from tilec.runtime.targets import parse_target

BY_HAND = "  # by hand"  # ends a line that only orders the roles, which the interpreter runs one after another

# What a remark says beyond its topic.
DETAILS = {
    "producer": "a producer warp loads",
    "TMA store": "stored by TMA",
    "TMA sum": "each warp adds",
    "ragged store": "the lanes copy a piece",
    "late release": "freed an iteration late",
    "sunk release": "is freed later",
    "fenced release": "behind the next fence",
    "second stage": "gets a second stage",
    "reordered": "each GEMM starts as soon",
    "GEMMs ahead": "GEMMs run an iteration ahead",
    "second ring": "gets a second ring",
    "loop input": "^stage_inputs: .*comes through a ring",
    "wgmma": "^gemm: wgmma",
    "mma.sync": "^gemm: mma.sync",
    "tcgen05": "^gemm: tcgen05",
    "tcgen05 fallback": "^tcgen05: .*so mma.sync runs",
    "split softmax": "^split_.*softmax",
    "first warp issues": "first warp issues",
}


class Outcome(NamedTuple):
    verdict: str  # "simulated", "ran on the GPU", "compiled", "refused", "overlap refused", "unfinished" or "failed"
    reached: frozenset = frozenset()
    kind: str = ""  # of a failure, the same for its like
    detail: str = ""


def load(source):
    """The module, whose lines tilec can read though it has no file."""
    name = f"<random-{hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    module = types.ModuleType("random_program")
    module.SOURCE = source
    exec(compile(source, name, "exec"), vars(module))
    return module


def translate(module, target):
    """As far as CUDA source, which needs no nvcc."""
    return compile_program(module.main.program, parse_target(target), options_of(module))


def options_of(module):
    return make_options(module.main.program, module.OPTIONS.get("pass_configs"), None, module.OPTIONS.get("max_sms"))


def verify_passes(program, target, options):
    """Checks the IR as each pass leaves it, and returns the number of passes."""
    passes = 0
    for watched in Replay(program, target, options).kernels:
        kernel, work = watched.context.kernel, watched.plan.work
        tensors = (*program.params, *program.scratch, *watched.context.scratch)
        launch = (*program.params, *program.sizes, kernel.thread, *work.indices, work.blocks, COUNTER_SLOT)
        launch += () if work.team is None else (work.team,)
        ranks = (s.var for s in walk(watched.plan.producer) if isinstance(s, Let) and s.var.name == "rank")
        dealt = (*kernel.block, *ranks)
        is_dealt, checked = False, set()
        for snapshot in watched.journal.snapshots:
            is_dealt = is_dealt or snapshot.name == "plan_grid"  # from there on, the roles bind these themselves
            roles = {name: body for name, body in snapshot.roles.items() if body not in checked}
            checked.update(roles.values())
            try:
                verify_roles(roles, launch if is_dealt else (*launch, *dealt), tensors, kernel.loc)
            except MalformedIR as error:
                error.add_note(f"after {snapshot.name}")
                raise
            passes += 1
    return passes


def reached(remarks):
    topics = {remark.topic for remark in remarks if remark.verdict == "applied"}
    text = "\n".join(f"{remark.topic}: {remark.message}" for remark in remarks)
    details = {name for name, words in DETAILS.items() if re.search(words, text, re.MULTILINE)}
    return frozenset(topics | details)


def inputs(module):
    draw = Draw()

    def array(shape, dtype, low, high):
        return draw.integers(*shape, dtype=dtype, low=low, high=high)

    return [array(*spec) if isinstance(spec, tuple) else spec for spec in module.ARGUMENTS.values()]


def _placed(module, starts):
    """Each argument, and for a tensor that is no view of another, the poisoned allocation around it."""
    placed = {}
    for name, x in zip(module.ARGUMENTS, starts, strict=True):
        if isinstance(x, dict):
            placed[name] = placed[x["of"]][0][x["first_row"] :], None
        else:
            placed[name] = _between_guards(x, module.SKEW) if np.ndim(x) else (x, None)
    return list(placed.values())


def _in_order(module, kernel):
    """The kernel that the interpreter runs."""
    if BY_HAND not in module.SOURCE:
        return kernel
    return tilec.compile(load(re.sub(rf"\S.*{BY_HAND}", "pass", module.SOURCE)).main, target=kernel.target.name)


def compare(module, target):
    """Raises unless both witnesses leave the same bytes in and around every tensor. Returns the kernel."""
    kernel, starts = tilec.compile(module.main, target=target, **module.OPTIONS), inputs(module)
    if "wgmma.mma_async" in kernel.get_ptx():
        assert not (writes := clobbers(kernel.get_sass())), f"ptxas overwrites a running wgmma's registers: {writes}"
    expected, found = _placed(module, starts), _placed(module, starts)
    _in_order(module, kernel).interpret(*(value for value, _ in expected))
    _run(kernel, *(value for value, _ in found), exact=True, **module.SIMULATION)
    assert not (kernel.last_report and kernel.last_report.warnings), kernel.last_report.warnings
    for name, (right, _), (value, block) in zip(module.ARGUMENTS, expected, found, strict=True):
        if block is not None:
            assert not np.isnan(right.astype(np.float64)).any(), f"the program leaves {name} undefined"
            np.testing.assert_array_equal(value.astype(np.float64), right.astype(np.float64), err_msg=name)
            value.view(np.uint8)[...] = block[0]
            assert (block == block[0]).all(), f"a write outside {name}"
    return kernel


def judge(source, target, build=True, is_legal=True):
    """A legal program may only be refused for its size. Any refusal must name a line."""
    module = None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = load(source)
            target = getattr(module, "TARGET", target)
            if not build:
                return Outcome("compiled", reached(translate(module, target).remarks))
            kernel = compare(module, target)
            return Outcome("ran on the GPU" if card_runs(kernel.target) else "simulated", reached(kernel.remarks))
    except Exception as error:
        if isinstance(error, tilec.ResourceError if is_legal else tilec.TilecError) and error.loc and error.loc.text:
            return Outcome("refused")
        if isinstance(error, tilec.ArgumentError) and getattr(module, "MAY_BE_REFUSED", False):
            return Outcome("overlap refused")
        frame = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        return Outcome("failed", kind=kind, detail="".join(traceback.format_exception(error, limit=-6)))
