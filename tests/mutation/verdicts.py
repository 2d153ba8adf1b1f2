"""Runs each mutant of a kernel under the completion orders until the simulator reports it."""

import dataclasses
import functools
import warnings

import tilec
from tests.mutation.mutants import Mutant, mutants
from tests.mutation.reasons import reason_for
from tests.mutation.subjects import SUBJECTS
from tests.mutation.traces import run_with, trace
from tests.sim.support import ORDERS
from tilec import sim


@dataclasses.dataclass
class Verdict:
    mutant: Mutant
    reason: str | None  # why it is harmless
    report: Exception | None
    is_right: bool  # in every run that ended


def judge(subject, ptx):
    """The simulator's first report, if any, and whether the results until then were right."""
    module, is_right = sim.parse(ptx), True
    with warnings.catch_warnings():
        warnings.simplefilter("error", tilec.TilecWarning)
        # This warning is also given for correct programs, so it does not count as a report.
        warnings.filterwarnings("ignore", ".*which nothing has written", tilec.TilecWarning)
        for order in ORDERS:
            try:
                is_right &= subject.is_right(run_with(subject, module, order=order))
            except sim.UnsupportedError:
                raise
            except (tilec.SimulationError, tilec.TilecWarning) as report:
                return report.with_traceback(None), is_right
    return None, is_right


@functools.cache
def verdicts(name):
    subject = SUBJECTS[name]()
    events = trace(subject)
    return [Verdict(m, reason_for(m, events), *judge(subject, m.ptx)) for m in mutants(subject.kernel)]
