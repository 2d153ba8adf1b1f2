"""The simulator reports a mutant exactly if no rule calls it harmless."""

import pytest

from tests.mutation.orders import unmet_needs
from tests.mutation.subjects import SUBJECTS, USUAL
from tests.mutation.traces import trace
from tests.mutation.verdicts import judge, verdicts

pytestmark = pytest.mark.slow

KERNELS = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in USUAL else pytest.mark.sweep) for name in SUBJECTS]
)


@KERNELS
def test_the_intact_kernel_is_right_and_draws_no_report(name):
    subject = SUBJECTS[name]()
    assert judge(subject, subject.kernel.get_ptx()) == (None, True)
    assert list(unmet_needs(trace(subject))) == []


@KERNELS
def test_every_wrong_mutant_is_reported_at_a_python_line(name):
    wrong = [verdict for verdict in verdicts(name) if not verdict.reason]
    assert len(wrong) > len(verdicts(name)) / 3
    assert [str(verdict.mutant) for verdict in wrong if ".py:" not in str(verdict.report)] == []


@KERNELS
def test_every_harmless_mutant_is_right_and_draws_no_report(name):
    harmless = [verdict for verdict in verdicts(name) if verdict.reason]
    assert [f"{v.mutant}: {v.reason} {v.report}" for v in harmless if v.report or not v.is_right] == []
