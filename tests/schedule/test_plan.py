"""The plan says what each role does in each loop, and the remarks on a loop agree with the waits that are emitted."""

import re

import pytest

import tilec
from examples.attention import attention
from examples.gemm import gemm
from tests.passes import FIRST_LINE, plan_of, replay
from tilec.analysis.dependence import Unit
from tilec.explain.plans import format_plan
from tilec.explain.replay import Replay
from tilec.hardware.targets import TARGETS
from tilec.ir.scheduled import Wait
from tilec.ir.stmt import For
from tilec.options import Options

PRODUCT = """
T.clear(acc)
for k in T.Pipelined(16, num_stages=3):
    T.copy(A[bx * 64, k * 64], a)
    T.copy(B[k * 64, 0], b)
    T.gemm(a, b, acc)
T.copy(acc, C[bx * 64, 0])
"""
GATHER = "for i, j in T.Parallel(64, 64): {}[i, j] = A[I[k * 64 + i], j]"


def plan_for(program, target="sm_90a", **options):
    return Replay(program.program, TARGETS[target], Options(**options)).kernels[0].plan


def gemm_loop(plan):
    (loop,) = (loop for loop in plan.roles[0].loops if isinstance(loop.stmt, For) and loop.stmt.stages)
    return loop


def test_the_plan_of_a_gemm():
    plan = plan_for(gemm(4096, 4096, 4096, 128, 256, 64, 4, 256))
    assert [(role.name, *role.threads) for role in plan.roles] == [("consumer", 0, 256), ("producer", 256, 32)]
    assert plan.work.dealing == "strided" and plan.work.order.height == 8
    assert [channel.stages for channel in plan.roles[1].channels] == [4]
    assert [op.unit for loop in plan.roles[1].loops for op in loop.operations] == [Unit.TMA, Unit.TMA]
    assert gemm_loop(plan).pending("gemm") == [1]


def test_attention_runs_its_second_gemm_a_stage_later():
    loop = gemm_loop(plan_for(attention(4, 16, 4096, 128, True)))
    gemms = [(op.stmt.c.buffer.name, op.stage) for op in loop.operations if op.unit is Unit.TENSOR]
    assert gemms == [("score", 0), ("acc", 1)] and loop.pending("gemm") == [1, 0]


def test_a_prefetch_is_the_first_stage():
    loop = gemm_loop(plan_for(gemm(512, 512, 512, stages=3), "sm_80"))
    assert [(op.unit, op.stage) for op in loop.operations] == [(Unit.CP_ASYNC, 0), (Unit.CP_ASYNC, 0), (Unit.TENSOR, 2)]


def test_blackwell_has_a_third_role():
    plan = plan_for(gemm(4096, 4096, 4096), "sm_100a")
    assert [role.name for role in plan.roles] == ["consumer", "producer", "issuer"]
    assert [op.unit for loop in plan.roles[2].loops for op in loop.operations] == [Unit.TENSOR]


def test_a_kernel_shows_its_plan():
    program = gemm(256, 256, 256)
    text = tilec.compile(program, target="sm_90a").get_stage("plan")
    assert text == format_plan("gemm_kernel", plan_for(program))
    assert re.search(r"stage 0 +tensor cores +\d+ +T.gemm\(a, b, acc.*\n +wait for wgmma, leaving 1 in flight", text)


DRAINED = {
    "a gather by the threads": (
        PRODUCT.replace("T.copy(A[bx * 64, k * 64], a)", GATHER.format("a")),
        {"producer_gathers": False},
        f"cp.async of line {FIRST_LINE + 2}",
    ),
    "a jump": (PRODUCT.replace("b, acc)", "b, acc)\n    if I[k] > 0: break"), {}, "a break or a continue"),
    "no producer": (
        PRODUCT.replace("stages=3", "stages=1"),
        {"warp_specialize": False, "more_stages": False},
        "no producer",
    ),
}


@pytest.mark.parametrize("case", DRAINED)
def test_a_loop_that_waits_for_all_its_wgmmas_says_why(case):
    body, options, words = DRAINED[case]
    built = replay(body, **options)
    loop = gemm_loop(built.kernels[0].plan)
    assert 0 in loop.pending("gemm")
    said = [r for r in built.compiled.remarks if r.loc == loop.loc and r.topic in ("rotate", "defer_release")]
    assert [(r.topic, r.verdict) for r in said] == [("defer_release", "declined")] and words in said[0].message


def test_a_loop_that_keeps_a_wgmma_in_flight_says_so():
    built = replay(PRODUCT)
    assert gemm_loop(built.kernels[0].plan).pending("gemm") == [1]
    assert [r.verdict for r in built.compiled.remarks if r.topic == "defer_release"] == ["applied"]


def test_no_wgmma_runs_into_a_loop_of_others():
    body = """
    T.clear(s)
    T.clear(acc)
    for k in T.serial(8):
        T.copy(A[k * 64, 0], a)
        T.gemm(a, a, s)
    for k in T.serial(8):
        T.copy(B[k * 64, 0], b)
        T.gemm(b, b, acc)
    T.copy(s, C[0, 0])
    T.copy(acc, D[0, 0])
    """
    consumer = plan_of(body).consumer
    first, second = (at for at, stmt in enumerate(consumer) if isinstance(stmt, For))
    assert any(isinstance(stmt, Wait) and (stmt.on, stmt.pending) == ("gemm", 0) for stmt in consumer[first:second])
