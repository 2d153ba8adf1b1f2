"""Ping-pong around mma.sync, on the target that has a producer and nothing better."""

import pytest

import tilec
from examples.attention import attention
from tests.checking import Draw, Out, agree
from tests.passes import plan_of
from tests.schedule.decisions import BF16, attend

LOOP = """
T.clear(acc)
for k in T.Pipelined(4, num_stages=2):
    T.copy(A[k * 128, 0], a)
    T.copy(B[k * 64, 0], b)
    T.gemm(a, b, s, clear_accum=True)
    for i, j in T.Parallel(128, 64):
        acc[i, j] += s[i, j] * k
T.copy(acc, C[0, 0])
"""


@pytest.mark.parametrize(
    ("target", "options", "takes_turns"),
    [
        ("sm_120a", {"take_turns": True}, True),
        ("sm_120a", {}, False),
        ("sm_120a", {"take_turns": True, "warp_specialize": False}, False),
        ("sm_90a", {"take_turns": True, "wgmma": False}, False),
    ],
)
def test_where_the_warpgroups_take_turns(target, options, takes_turns):
    assert ("take_turns" in plan_of(LOOP, target=target, threads=256, rows=128, **options).decisions) == takes_turns


def test_attention_is_right_with_turns(run):
    program = attention(1, 1, 200, 32, causal=True, block_N=64)
    kernel = tilec.compile(program, target="sm_120a", pass_configs={"tilec.take_turns": True}, max_sms=1)
    assert "bar.arrive" in kernel.get_ptx()
    q, k, v = Draw().normal(3, 1, 200, 1, 32, dtype=BF16)
    agree(run, kernel, q, k, v, Out(attend(q, k, v, True), BF16, tolerance=2**-6))
