"""Blocks that update a tensor in the order of their numbers."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, check, product, refused
from tests.passes import replay, why_declined
from tests.schedule.decisions import applied
from tests.schedule.test_composition import PRODUCT, kernel

BLOCKS, STEPS = 3, 4


def in_turn(waits_for=lambda block: block, counters=STEPS):
    """Each block doubles what the earlier ones left, so any other order gives another result."""

    @T.prim_func
    def main(
        A: T.Tensor((BLOCKS, STEPS, 64, 32), "float16"),
        Turns: T.Tensor((counters,), "int32"),
        C: T.Tensor((STEPS, 64, 64)),
    ):
        with T.Kernel(BLOCKS) as block:
            a, acc = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(STEPS, num_stages=2):
                T.copy(A[block, k, 0, 0], a)
                T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
                T.semaphore_wait(Turns[k], C, waits_for(block))
                for i, j in T.Parallel(64, 64):
                    C[k, i, j] = C[k, i, j] * 2 + acc[i, j]
                T.semaphore_signal(Turns[k], C)

    return main


def arguments():
    a = Draw().integers(BLOCKS, STEPS, 64, 32)
    expected = 8 + np.tensordot([4, 2, 1], product(a, a.mT), 1)
    return a, Out(np.full(STEPS, 32 * BLOCKS), "int32", initial=0), Out(expected, initial=1)


def test_blocks_keep_their_order(run, target):
    compiled = check(run, target, in_turn(), *arguments())
    assert ("relay_semaphores" in applied(compiled)) == (target in ("sm_90a", "sm_120a"))
    assert "persistent" not in applied(compiled)


def test_a_wait_for_too_few_signals_is_a_race_and_for_too_many_an_error():
    a, turns, c = arguments()[0], np.zeros(STEPS, np.int32), np.ones((STEPS, 64, 64), np.float32)
    with pytest.raises(tilec.SimulationError, match="`C`"):
        tilec.compile(in_turn(lambda block: 0), target="sm_90a").simulate(a, turns, c)
    with refused("T.semaphore_wait", "have not signalled"):
        tilec.compile(in_turn(lambda block: block + 1), target="sm_90a").interpret(a, turns * 0, c)


def test_a_wait_on_a_counter_beyond_its_tensor_traps():
    a, turns, c = arguments()[0], np.zeros(STEPS - 1, np.int32), np.ones((STEPS, 64, 64), np.float32)
    with pytest.raises(tilec.SimulationError, match=r"(?s)trap.*T\.semaphore_wait"):
        tilec.compile(in_turn(counters=STEPS - 1), target="sm_90a").simulate(a, turns, c, checks=False)


WAIT, ADD, SIGNAL = "T.semaphore_wait(I[k], D, bx)", "T.atomic_add(D[0, 0], acc)", "T.semaphore_signal(I[k], D)"


@pytest.mark.quick
def test_the_sums_between_stay_with_the_threads():
    """TMA would still be adding when the signal goes."""
    assert "cp.reduce" in replay(kernel(*PRODUCT, ADD)).compiled.source
    assert "cp.reduce" not in replay(kernel(*PRODUCT, WAIT, ADD, SIGNAL)).compiled.source


@pytest.mark.quick
@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ((WAIT, ADD, f"if k > 0: {SIGNAL}"), "in the same loop or branch"),
        ((WAIT.replace("bx", "T.int32(C[0, 0])"), ADD, SIGNAL), "own results"),
    ],
)
def test_what_cannot_be_relayed_says_why(lines, words):
    assert words in why_declined(kernel(*PRODUCT, *lines), "relay_semaphores")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("T.semaphore_signal(C[0, 0], D)", "int32"),
        ("T.semaphore_signal(I[0], a)", "global tensor"),
        ("for i in T.Parallel(4): T.semaphore_signal(I[i], D)", "inside T.Parallel"),
        ("if tx < 32: T.semaphore_signal(I[0], D)", "whole block"),
        ("if I[tx] > 0: T.semaphore_signal(I[0], D)", "may disagree"),
    ],
)
def test_a_misplaced_semaphore_is_refused(line, words):
    with refused("T.semaphore_signal", words):
        replay(line)
