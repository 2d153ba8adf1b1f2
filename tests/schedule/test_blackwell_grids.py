"""Launch control deals each tile once, and an SM gets no more blocks than its tensor memory has room for."""

import functools
import types

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.gemm import gemm
from tests.checking import Draw, Out, check, product
from tests.passes import replay
from tests.schedule.decisions import applied
from tilec import sim
from tilec.cli import ladder

pytestmark = pytest.mark.filterwarnings("error::tilec.TilecWarning", "ignore::tilec.PerformanceWarning")


@pytest.mark.parametrize(
    "sharing", ["block_pairs", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("multicast", "tile_order"))]
)
def test_tiles_of_any_length_are_each_added_once(run, sharing):
    """Column n of the grid takes n steps, and its size is known only at launch."""
    columns = T.dynamic("columns")

    @T.prim_func
    def main(A: T.Tensor((256, 64), "float16"), B: T.Tensor((16, 64), "float16"), C: T.Tensor((columns, 256, 16))):
        with T.Kernel(2, columns) as (row, steps):
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((16, 16), "float16")
            acc = T.alloc_fragment((128, 16), "float32")
            T.fill(acc, 1)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(A[row * 128, k * 16], a)
                T.copy(B[0, k * 16], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.atomic_add(C[steps, row * 128 : (row + 1) * 128, :], acc)

    a, b = Draw().integers(256, 64), Draw(1).integers(16, 64)
    expected = Out(np.stack([1 + product(a[:, : 16 * n], b[:, : 16 * n].T) for n in range(5)]), initial=0)
    one_cluster, configs = functools.partial(run, resident_blocks=1), {f"tilec.{sharing}": True}
    kernel = check(one_cluster, "sm_100a", main, a, b, expected, pass_configs=configs)
    assert {"launch_control", sharing} <= applied(kernel)


@pytest.mark.parametrize(
    ("options", "words"),
    [({}, "cancel those that wait"), ({"max_sms": 4}, "max_sms"), ({"tma": False}, "four warps"),
     ({"tile_counter": True}, "counter is forced")],
)  # fmt: skip
def test_the_remark_says_why_blocks_do_not_cancel_each_other(options, words):
    body = """
    for k in T.Pipelined(4, num_stages=2):
        T.copy(A[bx * 64, k * 64], a)
        T.gemm(a, a, acc, clear_accum=k == 0)
    T.copy(acc, C[bx * 64, 0])
    """
    compiled = replay(body, target="sm_100a", grid=64, persistent=True, **options).compiled
    (remark,) = (remark for remark in compiled.remarks if remark.topic == "launch_control")
    assert words in remark.message and ("try_cancel" in compiled.source) == (not options)


ASKS = """
.extern .shared .align 16 .b8 memory[];
.entry asks(.param .u32 tries) {
  .reg .b32 at, left; .reg .b64 low, high; .reg .b128 answer; .reg .pred p;
  ld.param.u32 left, [tries]; mov.u32 at, memory;
  mbarrier.init.shared::cta.b64 [at + 16], 1;
  st.shared.v2.b64 [at], {0, 0}; fence.proxy.async;
  setp.eq.u32 p, left, 0; @p bra read;
again:
  mbarrier.arrive.expect_tx.shared::cta.b64 _, [at + 16], 16;
  clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [at], [at + 16];
  mbarrier.try_wait.parity.shared::cta.b64 p, [at + 16], 0;
  sub.u32 left, left, 1; setp.ne.u32 p, left, 0; @p bra again;
read:
  ld.shared.v2.b64 {low, high}, [at]; mov.b128 answer, {low, high};
  clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer;
}"""


@pytest.mark.parametrize(("tries", "words"), [(0, "hold one answer"), (2, "after a try has failed")])
def test_the_simulator_reports_a_misuse_of_launch_control(tries, words):
    sim.run_ptx(ASKS, [1], grid=1, block=1, shared_bytes=32)
    with pytest.raises(sim.ProtocolError, match=words):
        sim.run_ptx(ASKS, [tries], grid=1, block=1, shared_bytes=32)


def test_shared_memory_keeps_out_the_blocks_that_would_wait_for_columns(monkeypatch):
    kernel = tilec.compile(gemm(128, 256, 16, 128, 256, 16, stages=0, out_dtype="float8_e4m3fn"), target="sm_100a")
    resources = kernel.explain().kernels[0].resources
    assert "residency" in applied(kernel)
    assert resources.blocks_per_sm == 2 and {"shared memory", "tensor memory"} <= set(resources.limited_by)

    card = types.SimpleNamespace(multiprocessors=148, arch="sm_100a", shared_bytes=227 << 10)
    monkeypatch.setattr(ladder.driver, "current_device", lambda: card)
    for blocks, verdict in ((296, None), (148, "tilec counts on 2 blocks on an SM, and the driver on 1")):
        function = types.SimpleNamespace(resident_blocks=lambda launch, blocks=blocks: blocks)
        monkeypatch.setattr(ladder, "load_function", lambda *_, function=function: function)
        assert ladder.residency_dispute(kernel) == verdict
