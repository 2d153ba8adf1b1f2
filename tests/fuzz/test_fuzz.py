"""A quick set of random programs, the programs that once failed, and the fuzzer's own parts."""

import os
import time
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.fuzz.biases import bias_program
from tests.fuzz.blackwell import blackwell_program
from tests.fuzz.campaign import outcomes
from tests.fuzz.damage import damaged_program
from tests.fuzz.faults import FAULTS, finder, planted
from tests.fuzz.jumps import jump_program
from tests.fuzz.pipelines import pipeline_program
from tests.fuzz.scalars import scalar_program
from tests.fuzz.scaled import scaled_program
from tests.fuzz.seeds import shrunk, source_of
from tests.fuzz.sharing import alias_program, flag_program, role_program
from tests.fuzz.stages import stage_program
from tests.fuzz.tasks import task_program
from tests.fuzz.trial import Outcome, compare, inputs, judge, load, reached
from tilec.compiler import TILE_PASSES, context_for
from tilec.ir.verify import verify
from tilec.options import Options
from tilec.runtime.host import HostCall
from tilec.runtime.signature import Signature
from tilec.runtime.targets import parse_target

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tilec.TilecWarning")]

# Few programs reach all of this. After a change to the generator, take new seeds from the report of
# `python -m tests.fuzz --no-build --targets ...`.
QUICK = {
    "sm_80": ([1, 3], "mma.sync, prefetch"),
    "sm_90a": (
        [20, 91, 99, 100, 133, 190],
        "producer, persistent, tile_counter, multicast, rotate, hold_operands, swap_operands, warp_stores, TMA sum, "
        "ragged store, defer_stores, late release, sunk release, fenced release, early_loads",
    ),
    "sm_100a": ([3, 20, 21, 22, 28, 40, 100], "tcgen05, issuer_warp, first warp issues, double_sums, tcgen05 fallback"),
    "sm_120a": ([1, 4], "mma.sync, producer"),
}  # fmt: skip
FOUND = sorted((Path(__file__).parent / "found").glob("*.py"))


@pytest.mark.parametrize("target", QUICK)
def test_built_code_keeps_the_meaning(target):
    seeds, wanted = QUICK[target]
    kernels = [compare(load(source_of(seed)), target) for seed in seeds]
    assert reached([remark for kernel in kernels for remark in kernel.remarks]) >= set(wanted.split(", "))


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "family", [flag_program, alias_program, role_program, jump_program, pipeline_program], ids=lambda f: f.__name__
)
def test_programs_that_share_memory_or_jump(family, seed):
    outcome = judge(source_of(seed, family), "sm_90a")
    assert outcome.verdict in ("simulated", "ran on the GPU"), outcome.detail


@pytest.mark.parametrize(("seed", "target"), [(21, "sm_100a"), (30, "sm_120a")])
def test_programs_with_block_scales(seed, target):
    assert "block_scales" in reached(compare(load(source_of(seed, scaled_program)), target).remarks)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=() if n == 7 else pytest.mark.sweep) for n in range(40)])
def test_programs_in_the_shapes_of_blackwells_schedules(seed):
    outcome = judge(source_of(seed, blackwell_program), "sm_100a")
    assert outcome.verdict in ("simulated", "ran on the GPU", "refused"), outcome.detail


def test_a_program_whose_loop_reads_a_bias():
    assert "loop input" in reached(compare(load(source_of(105, bias_program)), "sm_90a").remarks)


@pytest.mark.parametrize(("seed", "decision"), [(14, "double_buffer"), (9, "role_registers")])
def test_programs_that_get_more_than_they_ask_for(seed, decision):
    assert decision in reached(compare(load(source_of(seed, stage_program)), "sm_90a").remarks)


@pytest.mark.parametrize(
    ("seed", "decision"),
    [(17, "split softmax"), (20, "hand_off"), (2, "split_recurrence"), (0, "im2col"), (6, "producer_converts")],
)
def test_programs_whose_work_is_divided(seed, decision):
    assert decision in reached(compare(load(source_of(seed, task_program)), "sm_90a").remarks)


@pytest.mark.parametrize(("seed", "target"), [(0, "sm_80"), (1, "sm_90a")])
def test_programs_without_gemms(seed, target):
    compare(load(source_of(seed, scalar_program)), target)


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_a_program_that_once_failed(path, target):
    module = load(path.read_text())
    if getattr(module, "TARGET", target) != target:
        pytest.skip(f"it failed on {module.TARGET}")
    compare(module, target)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=() if n == 1 else pytest.mark.sweep) for n in range(100)])
def test_each_tile_pass_keeps_the_meaning(target, seed):
    module = load(source_of(seed))
    program = module.main.program

    def result(body):
        verify(changed := replace(program, kernels=(replace(program.kernels[0], body=body),)))
        HostCall(Signature(changed, None), args := inputs(module), ()).interpret({})
        return [np.asarray(arg, np.float64) for arg in args]

    context = context_for(program, 0, parse_target(target), Options())
    expected = result(body := context.kernel.body)
    for step in TILE_PASSES:
        if (changed := step(body, context)) != body:
            np.testing.assert_equal(result(body := changed), expected, err_msg=step.__name__)


def test_a_damaged_program_compiles_or_is_refused_at_a_line():
    cases = enumerate([*QUICK] * 4)
    judged = [judge(source_of(seed, damaged_program), target, False, is_legal=False) for seed, target in cases]
    assert {outcome.verdict for outcome in judged} == {"compiled", "refused"}, [outcome.detail for outcome in judged]


def test_the_planted_faults_still_fit_the_passes():
    for fault in FAULTS:
        with planted(fault):
            pass


def test_a_planted_fault_is_found():
    (fault,) = (fault for fault in FAULTS if "tensor memory" in fault.what)
    assert finder(fault, QUICK[fault.target][0])


def test_a_failure_shrinks(monkeypatch):
    lengths = []

    def fails(source):
        if "T.atomic_add" in source:
            lengths.append(len(source.splitlines()))
        return "T.atomic_add" in source

    seed = next(seed for seed in range(100) if fails(source_of(seed)) and lengths[-1] > 70)
    # Time is up as soon as it is short enough, since the last few lines take by far the longest.
    monkeypatch.setattr("tests.fuzz.seeds.time", types.SimpleNamespace(monotonic=lambda: int(lengths[-1] < 40)))
    source = shrunk(seed, fails, seconds=0.5)
    assert fails(source) and len(source.splitlines()) < 40


def test_shrinking_ends_when_its_time_is_up(monkeypatch):
    tried = []
    monkeypatch.setattr("tests.fuzz.seeds.time", types.SimpleNamespace(monotonic=lambda: len(tried)))
    assert shrunk(0, lambda source: tried.append(source) or len(tried) == 1, seconds=3) == source_of(0)
    assert len(tried) == 4


def test_a_campaign_outlives_a_crash_and_a_hang():
    def work(seed):
        if seed == 1:
            os._exit(1)
        time.sleep(600 * (seed == 2))
        return Outcome("compiled")

    kinds = {seed: outcome.kind for seed, outcome in outcomes(work, range(4), jobs=2, patience=3)}
    assert kinds == {0: "", 1: "crash", 2: "hang", 3: ""}
    assert [(seed, outcome.verdict) for seed, outcome in outcomes(work, [2], jobs=1, seconds=1)] == [(2, "unfinished")]
