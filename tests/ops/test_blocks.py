import pytest

from tests.autotuner.support import a_card, double
from tests.ops.support import DEVICE, normal, torch
from tilec import ops
from tilec.autotuner import machine
from tilec.ops.blocks import Family

DELAYS = [{"delay": 300}, {"delay": 1}]


def chosen(family):
    """Runs the family's kernel, and tells which config it had."""
    x = normal(64, dtype=torch.float32)
    before, out = x.clone(), torch.empty(64, device=DEVICE)
    family((64,), {}, x, out)
    assert torch.equal(out, 2 * before) and torch.equal(x, before + 1)  # trials have left `x` alone
    (candidates,) = family._candidates.values()
    return [each.config for each in candidates if each.kernel]


@pytest.mark.parametrize(("margin", "winner"), [(0, 1), (1, 0)])
def test_the_cost_model_picks_unless_the_first_is_within_the_margin(margin, winner):
    assert chosen(Family(double, lambda target, n: DELAYS, margin=margin)) == [DELAYS[winner]]


def test_only_the_variant_that_a_call_needs_is_built():
    family = Family(double, lambda target, n: DELAYS[1:])
    x, out = normal(65, dtype=torch.float32)[1:], torch.empty(64, device=DEVICE)
    family((64,), {}, x, out)
    ((candidate,),) = family._candidates.values()
    assert [facts.alignments for facts in candidate.kernel._variants.built] == [((0, 4),)]


@pytest.mark.slow
def test_a_stored_tuning_result_wins_over_the_cost_model(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "this_machine", a_card)
    for tune in (True, False):
        with ops.options(tune=tune, results=tmp_path / "tuned.json"):
            assert chosen(Family(double, lambda target, n: DELAYS, margin=1)) == [DELAYS[1]]
