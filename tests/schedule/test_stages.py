"""Loops get more stages than they ask for, and a second tile for a computed operand, where that is legal and pays."""

import numpy as np
import pytest

import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from tests.checking import Draw, Out, check, product, wide
from tests.passes import plan_of, why_declined
from tests.schedule.decisions import BF16, applied, planned
from tilec.explain.replay import Replay
from tilec.hardware.targets import TARGETS
from tilec.ir.scheduled import ChannelOp
from tilec.ir.stmt import walk
from tilec.options import Options


@pytest.mark.parametrize(("stages", "target"), [(0, "sm_90a"), (2, "sm_80")])
def test_a_long_loop_on_a_small_grid_gets_a_deep_ring(run, stages, target):
    a, b = Draw().integers(2, 64, 17 * 32, dtype=BF16)
    kernel = check(run, target, gemm(64, 64, 17 * 32, 64, 64, 32, stages), a, b, Out(product(a, b.T), BF16))
    assert "more_stages" in applied(kernel) and "// 8 x 64 x 32" in kernel.get_kernel_source()


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(gemm(64, 64, 8 * 32, 64, 64, 32, 2), id="a short loop"),
        pytest.param(gemm(4096, 4096, 4096, 128, 256, 64, 4, 256), id="no room"),
        pytest.param(gemm(4096, 4096, 4096, 128, 128, 64, 5, 256), id="deep enough"),
    ],
)
def test_other_loops_keep_their_stages(program):
    assert "more_stages" not in applied(planned(program))


def test_more_stages_keep_no_block_off_an_sm():
    (launch,) = (compiled := planned(gemm(4096, 4096, 4096, 128, 128, 32, 1), alternate_tiles=False)).launches
    assert "more_stages" in applied(compiled) and 2 * (launch.shared_bytes + 1024) <= 228 << 10


def dequantised(by_threads):
    @T.prim_func
    def main(A: T.Tensor((64, 448), BF16), B: T.Tensor((64, 448), "int8"), steps: T.int32, C: T.Tensor((64, 64))):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 64), BF16), T.alloc_shared((64, 64), BF16)
            codes, acc = T.alloc_shared((64, 64), "int8"), T.alloc_fragment((64, 64), "float32")
            tx = T.get_thread_binding()
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=3):
                T.copy(A[0, k * 64], a)
                T.copy(B[0, k * 64], codes)
                if by_threads:
                    for n in T.serial(16):
                        b[n * 4 + tx // 64, tx % 64] = codes[n * 4 + tx // 64, tx % 64] + k
                else:
                    for i, j in T.Parallel(64, 64):
                        b[i, j] = codes[i, j] + k
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C)

    return main


@pytest.mark.parametrize(("by_threads", "steps"), [(False, 7), (False, -1), (True, 6), (True, 1)])
def test_a_computed_operand_is_double_buffered(run, by_threads, steps):
    a, b, depth = Draw().integers(64, 448, dtype=BF16), Draw(1).integers(64, 448, dtype="int8"), max(steps, 0) * 64
    expected = product(a[:, :depth], (wide(b) + np.arange(448) // 64)[:, :depth].T)
    configs = {"tilec.more_stages": False, "tilec.register_operands": False}
    kernel = check(run, "sm_90a", dequantised(by_threads), a, b, steps, Out(expected), pass_configs=configs)
    assert "double_buffer" in applied(kernel)


LOOP = """
T.clear(acc)
for k in T.Pipelined(8, num_stages=3):
    T.copy(A[k * 64, 0], a)
    {}
    T.gemm(a, b, acc)
T.copy(acc, C[0, 0])
"""
WHOLE = "for i, j in T.Parallel(64, 64): b[i, j] = a[i, j] * 2"


def test_its_wgmmas_then_stay_in_flight():
    for choice, pending in ((None, {1}), (False, {0})):
        (loop,) = plan_of(LOOP.format(WHOLE), double_buffer=choice).roles[0].loops
        assert set(loop.pending("gemm")) == pending


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (LOOP.format(WHOLE.replace(" = ", " += ")), "what the last one left"),
        (LOOP.format("for i, j in T.Parallel(32, 64): b[i + k % 2 * 32, j] = a[i, j]"), "what the last one left"),
        (LOOP.format("if k % 3 == 0:\n        " + WHOLE), "what the last one left"),
        (LOOP.format("if a[0, 0] > 0: b[tx % 64, tx // 64] = 1"), "what the last one left"),
        (LOOP.format(WHOLE) + "T.copy(b, B[0, 0])", "outside the loop"),
    ],
)
def test_a_tile_that_carries_a_value_stays_single(body, words):
    assert words in why_declined(body, "double_buffer", double_buffer=True)


def test_the_tile_that_the_threads_read_is_loaded_first_and_freed_at_once():
    plan = Replay(dequantised(False).program, TARGETS["sm_90a"], Options(register_operands=False)).kernels[0].plan
    (loading,), (using,) = (role.loops for role in reversed(plan.roles))
    assert [op.stmt.tile.buffer.name for op in loading.operations] == ["codes", "a"] * 2
    releases = (x for x in walk(using.stmt.body) if isinstance(x, ChannelOp) and x.kind == "release")
    assert {x.channel.name for x in releases if x.lag} == {"a"}


def test_a_loop_that_only_sums_a_tensor_is_unrolled(run):
    @T.prim_func
    def main(X: T.Tensor((21, 32)), rows: T.int32, Y: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            total = T.alloc_var("float32")
            for k in T.serial(rows):
                total += X[k, T.get_thread_binding()]
            Y[T.get_thread_binding()] = total

    x = Draw().integers(21, 32, dtype="float32")
    kernel = check(run, "sm_90a", main, x, 19, Out(x[:19].sum(0)))
    assert "#pragma unroll 8" in kernel.get_kernel_source()


@pytest.mark.parametrize(("dim", "takes_turns"), [(64, True), (128, False)])
def test_two_warpgroups_take_turns_where_the_softmax_outweighs_the_gemms(dim, takes_turns):
    program = attention(4, 16, 4096, dim, False, 128, 128, 2, 256)
    assert ("take_turns" in applied(planned(program, fast_math=True))) == takes_turns
