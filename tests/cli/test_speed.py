"""`tilec selftest --speed`. Without a GPU the kernels run in the simulator, and a stand-in gives their times."""

import dataclasses
import functools
import sys
import types

import pytest

from tilec.cli import main, programs, selftest, speed
from tilec.hardware.targets import TARGETS
from tilec.measuring.timers import SimulatorTimer
from tilec.runtime import driver

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
SMALL = speed.Race("GEMM", functools.partial(programs.matmul, 64, 32, 32, 64, 32, 16), lambda _, a, b: a @ b, 4e12)


class CountingTimer(SimulatorTimer):
    """Contender n takes n + 1 milliseconds."""

    def rounds(self, contenders, arguments, budget):
        contenders[0](*arguments.sets(1)[0])
        return [[n + 1.0] * 3 for n in range(len(contenders))]


def test_a_race_gives_a_row_to_torch_and_to_each_setting(monkeypatch):
    monkeypatch.setattr(speed, "reversals", lambda *_: [{}, {"wgmma": False}])
    rows, is_right = speed.run_race(SMALL, TARGETS["sm_90a"], CountingTimer())
    assert is_right and rows == [
        ("torch", "1.000", "4000", "1.000", "2.000", "0.0%"),
        ("default", "2.000", "2000", "0.500", "1.000", "0.0%"),
        ("wgmma=False", "3.000", "1333", "0.333", "0.667", "0.0%"),
    ]
    rows, is_right = speed.run_race(
        dataclasses.replace(SMALL, rival=lambda _, a, b: 2 * a @ b), TARGETS["sm_90a"], CountingTimer()
    )
    assert not is_right and [row[1] for row in rows[1:]] == ["WRONG: its error is 50.0%"] * 2
    rows, is_right = speed.run_race(
        dataclasses.replace(SMALL, rival=lambda _, a, b: b @ a), TARGETS["sm_90a"], CountingTimer()
    )
    assert is_right and rows[0][1].startswith("does not run") and rows[2][3:5] == ("", "0.500")


def test_each_decision_is_reversed_where_that_changes_the_code():
    found = speed.reversals(programs.matmul(512, 512, 256), TARGETS["sm_100a"])
    assert found[0] == {} and all(
        x in found for x in ({"issuer_warp": False}, {"tcgen05": False}, {"persistent": True})
    )
    assert {"wgmma": False} not in found and {"insert_barriers": False} not in found


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("number", range(6))
def test_each_races_program_agrees_with_its_rival(target, number, monkeypatch):
    monkeypatch.setattr(speed, "reversals", lambda *_: [{}])
    monkeypatch.setattr(speed, "HEADS", 2)
    for race in speed.races(TARGETS[target], 256)[number : number + 1]:
        assert speed.run_race(race, TARGETS[target], CountingTimer())[1]


def test_a_race_that_hangs_is_named_and_the_rest_go_on(monkeypatch, capfd):
    hang = "print('it was running `x`', file=sys.stderr); time.sleep(60)"
    script = f"import sys, time\nif sys.argv[1] == '1': {hang}\nprint('| row |')"
    monkeypatch.setattr(selftest, "_RACE_COMMAND", (sys.executable, "-c", script))
    monkeypatch.setattr(selftest, "require_gpu", lambda: types.SimpleNamespace(__version__="2"))
    monkeypatch.setattr(selftest, "_card", lambda: "On a card")
    assert main(["selftest", "--speed", "--only", "1", "2", "--timeout", "1"]) == 1
    out = capfd.readouterr().out
    assert "FAILED: no end after 1 s; it was running `x`" in out and out.endswith("| row |\n")


def test_bad_arguments_get_a_message(monkeypatch, capsys):
    monkeypatch.setattr(driver, "is_available", lambda: False)
    for words, advice in (
        (["--target", "sm_80"], "no clock"),
        (["--size", "100"], "multiple of 256"),
        ([], "needs a GPU"),
    ):
        assert main(["selftest", "--speed", *words]) == 2
        assert advice in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.sweep
def test_a_race_on_the_card(capfd):
    assert main(["selftest", "--speed", "--size", "1024", "--only", "1"]) == 0
    assert "| torch |" in capfd.readouterr().out
