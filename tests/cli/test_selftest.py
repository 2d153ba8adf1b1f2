import dataclasses
import sys

import pytest

from tilec.cli import ladder, main, selftest
from tilec.hardware.targets import TARGETS
from tilec.runtime import driver

pytestmark = pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
USUAL = ("sm_90a", "sm_100a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "rung"),
    [
        pytest.param(target, rung, id=f"{target}-{rung.name}", marks=() if target.name in USUAL else pytest.mark.sweep)
        for target in TARGETS.values()
        for rung in ladder.ladder(target)
    ],
)
def test_each_rung_passes_in_the_simulator(target, rung):
    assert ladder.attempt(rung, target, simulate=True) is None


def test_blackwell_starts_with_the_smallest_steps():
    rungs = ladder.ladder(TARGETS["sm_100a"])
    assert [rung.instruction for rung in rungs[:3]] == ["tcgen05.alloc", "tcgen05.commit", "tcgen05.ld"]
    assert rungs[-1].name == "attention"


def test_a_rung_fails_on_wrong_numbers_or_another_instruction():
    target = TARGETS["sm_80"]
    rung = ladder.ladder(target)[0]
    assert "values are wrong" in ladder.attempt(dataclasses.replace(rung, reference=lambda x: 3 * x), target, True)
    assert "no wgmma" in ladder.attempt(dataclasses.replace(rung, instruction="wgmma"), target, True)


def test_the_table_names_the_setup_and_each_rung(capsys):
    assert main(["selftest", "--target", "sm_100a", "--only", "3"]) == 0
    out = capsys.readouterr().out
    assert all(words in out for words in ("nvcc 1", "In the simulator", "one load from tensor memory", "| ok |"))


@pytest.mark.parametrize(
    ("script", "words"),
    [("import time; time.sleep(60)", "no end after 1 s"), ("import os; os.abort()", "killed by signal 6")],
)
def test_a_rung_that_hangs_or_crashes_does_not_stop_the_rest(monkeypatch, capsys, script, words):
    only_the_first = f"import sys\nif sys.argv[1] == '0': {script}"
    monkeypatch.setattr(selftest, "_RUNG_COMMAND", (sys.executable, "-c", only_the_first))
    assert main(["selftest", "--target", "sm_80", "--only", "1", "2", "--timeout", "1"]) == 1
    out = capsys.readouterr().out
    assert f"FAILED: {words}" in out and "| ok |" in out and "1 of 2 rungs failed" in out


def test_bad_arguments_get_a_message(monkeypatch, capsys):
    monkeypatch.setattr(driver, "is_available", lambda: False)
    for words, advice in ((["--target", "sm_80", "--only", "99"], "no rung 99"), ([], "--target sm_100a")):
        assert main(["selftest", *words]) == 2
        assert advice in capsys.readouterr().err


@pytest.mark.gpu
def test_the_ladder_passes_on_the_card(capsys):
    assert main(["selftest"]) == 0, capsys.readouterr().out
