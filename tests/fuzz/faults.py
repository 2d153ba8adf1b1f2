"""Plants faults in the passes, to see how soon random programs find each. Run it as `python -m tests.fuzz.faults`.

The faults were at hand while the generator was written, so others may take longer to find. No program finds one more,
which drops `multicast`'s test for atomics: the test beside it covers them too.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import textwrap
import types
import warnings
from collections.abc import Callable
from typing import NamedTuple

from tests.fuzz.jumps import jump_program
from tests.fuzz.pipelines import pipeline_program
from tests.fuzz.programs import program
from tests.fuzz.seeds import source_of
from tests.fuzz.sharing import alias_program, flag_program, role_program
from tests.fuzz.trial import judge, load, translate

MOST_PROGRAMS = 500


class Fault(NamedTuple):
    what: str
    target: str
    function: str  # as "module:name", within tilec
    old: str
    new: str
    family: Callable = program


FAULTS = [
    Fault("Barriers ignore a loop's next iteration", "sm_80", "analysis.dataflow:ForwardFlow._fixed_point",
          "if joined == state:", "if True:"),
    Fault("A prefetch waits for one group too few", "sm_80", "schedule.pipelining.loads:_through_rings",
          "_landed(rings, depth - 2, loc)", "_landed(rings, depth - 1, loc)"),
    Fault("A mask is skipped one column too soon", "sm_80", "passes.masks:_holds_throughout",
          "fixed.items(), int(moving.hi)", "fixed.items(), int(moving.hi) - 1"),
    Fault("A loop without iterations loses its clear", "sm_90a", "selection.clears:_cleared",
          "context.least(user.extent) < 1", "False"),
    Fault("A stage is freed while wgmma reads it", "sm_90a", "schedule.sync.waits:_Waits._must_finish",
          's.kind == "release"', "False"),
    Fault("A ragged piece's last row is not tested", "sm_90a", "schedule.stores.ragged:_copied_above_cut",
          "+ ROWS - 1", "+ ROWS - 9"),
    Fault("An early load is for the wrong iteration", "sm_90a", "schedule.pipelining.expand:expand",
          "substitute(early, {loop.var: loop.var * 0})", "substitute(early, {loop.var: loop.var * 0 + 1})"),
    Fault("A spare block repeats work that must run once", "sm_90a", "schedule.grid.clusters:cluster_obstacle",
          "if not (overhung", "if True or not (overhung"),
    Fault("A changed sum does not return to tensor memory", "sm_100a", "schedule.memory.tmem:_Placer._in_registers",
          "if writers and live:", "if False:"),
    Fault("tcgen05 frees a stage that threads still read", "sm_100a",
          "schedule.sync.handoffs:_with_stages_freed_by_commits",
          "is_shared = not is_added or", "is_shared = not is_added or False and"),
    Fault("A prefetch passes an acquire", "sm_80", "analysis.effects:Effects.may_change",
          "self.acquire is not None", "False", flag_program),
    Fault("A release passes other threads' stores", "sm_90a", "schedule.sync.hazards:Hazards.ordered_by_flag",
          "new.releases and old.by_tile_op", "False", flag_program),
    Fault("A mask is read after an overlapping store", "sm_90a", "analysis.effects:Effects.commute_with",
          "if self.conflicts_with(other):", "if False:", alias_program),
    Fault("Each role has a barrier of its own", "sm_90a", "passes.role_barriers:join_role_barriers",
          "whole_block=True", "whole_block=False", role_program),
    Fault("A vectorised loop ignores a jump", "sm_80", "backends.vectors:lower_vectorised",
          "if escapes(loop.body):", "if False:", jump_program),
    Fault("Stage 1 reads the tile of stage 0", "sm_90a", "schedule.pipelining.copies:_from_previous_stage",
          "if channel.stage not in touched([stmt]):", "if True:", pipeline_program),
    Fault("A loaded scalar is read again a stage later", "sm_90a", "schedule.pipelining.copies:_is_formula",
          "and not stmt.value.reads_memory", "", pipeline_program),
    Fault("A held stage is freed under its wgmma", "sm_90a", "schedule.sync.waits:_Waits._after",
          "if channel.previous in touched([stmt])", "if False", pipeline_program),
    Fault("A gather's stage is full one warp early", "sm_90a", "backends.sync:open_barriers",
          "WARPGROUP * channel.gathers", "(WARPGROUP - WARP) * channel.gathers", pipeline_program),
]  # fmt: skip


@contextlib.contextmanager
def planted(fault):
    """Swaps the function's code, so that the fault shows under every name by which it was imported."""
    module, name = fault.function.split(":")
    function = functools.reduce(getattr, name.split("."), importlib.import_module(f"tilec.{module}"))
    source, intact = textwrap.dedent(inspect.getsource(function)), function.__code__
    assert source.count(fault.old) == 1, f"{fault.function} has changed"
    code = compile("from __future__ import annotations\n" + source.replace(fault.old, fault.new), "<planted>", "exec")
    function.__code__ = next(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    try:
        yield
    finally:
        function.__code__ = intact


def _cuda(source, target):
    try:
        return translate(load(source), target).source
    except Exception as error:
        return repr(error)


@functools.cache
def _intact(seed, target, family):
    return source_of(seed, family), _cuda(source_of(seed, family), target)


def finder(fault, seeds):
    """The first seed whose program fails with the fault and passes without, and how it fails."""
    for seed in seeds:
        source, cuda = _intact(seed, fault.target, fault.family)
        with planted(fault):
            if _cuda(source, fault.target) == cuda:
                continue
            outcome = judge(source, fault.target)
        if outcome.verdict == "failed" and judge(source, fault.target).verdict != "failed":
            return seed, outcome.kind.split()[0]
    return None


def main():
    missed = 0
    warnings.simplefilter("ignore")
    print("| Fault | Target | Programs until found | By |\n|---|---|---|---|")
    for fault in FAULTS:
        found = finder(fault, range(MOST_PROGRAMS))
        missed += not found
        result = f"{found[0] + 1} | `{found[1]}`" if found else f"none in {MOST_PROGRAMS} | "
        print(f"| {fault.what} | {fault.target} | {result} |", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
