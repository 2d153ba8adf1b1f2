"""Weights are prefetched before the wait for the previous kernel."""

import re

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, agree, product
from tests.frontend.tracing import refused
from tests.schedule.decisions import BF16, applied, planned

M, N, K, STAGES = 64, 192, 320, 3


def layer(has_table=False, waits=False, rows=M):
    @T.prim_func
    def linear(
        X: T.Tensor((rows, K), BF16), W: T.Tensor((N, K), BF16), Tiles: T.Tensor((3,), "int32"), Y: T.Tensor((rows, N))
    ):
        with T.Kernel(N // 64, T.ceildiv(rows, 64), threads=128) as (col, row):
            T.annotate_weights(W)
            x, w = T.alloc_shared((64, 64), BF16), T.alloc_shared((64, 64), BF16)
            acc = T.alloc_fragment((64, 64), "float32")
            if waits:
                T.pdl_sync()
            T.clear(acc)
            for k in T.Pipelined(K // 64, num_stages=STAGES):
                T.copy(X[row * 64, k * 64], x)
                T.copy(W[(Tiles[col] if has_table else col) * 64, k * 64], w)
                T.gemm(x, w, acc, transpose_B=True)
            T.copy(acc, Y[row * 64, col * 64])

    return linear


@pytest.mark.parametrize(
    ("program", "options"),
    [
        (layer(), {}),
        (layer(waits=True), {}),
        (layer(rows=T.dynamic("rows")), {"persistent": True, "tile_counter": True}),
        (layer(), {"multicast": True, "max_sms": 2}),
    ],
)
def test_the_prefetches_precede_the_wait_and_change_nothing(run, program, options):
    configs = {f"tilec.{name}": value for name, value in {"dependent_launch": True, **options}.items()}
    kernel = tilec.compile(program, target="sm_90a", pass_configs=configs)
    assert "weights_first" in applied(kernel)
    steps = re.findall(r"prefetch\.tensor|griddepcontrol\.wait|bulk\.tensor\.2d\.shared", kernel.get_ptx())
    after_last = steps[len(steps) - steps[::-1].index("prefetch.tensor") :]
    assert after_last[0] == "griddepcontrol.wait" and "bulk.tensor.2d.shared" in after_last
    x, w = Draw().integers(M, K, dtype=BF16), Draw(1).integers(N, K, dtype=BF16)
    agree(run, kernel, x, w, np.arange(3, dtype="int32"), Out(product(x, w.T), "float32"))


@pytest.mark.parametrize(
    ("program", "options", "reason"),
    [
        (layer(has_table=True), {"dependent_launch": True}, "a tensor says where the weights lie"),
        (layer(), {"dependent_launch": False}, "does not start early"),
        (layer(), {"warp_specialize": False}, "no producer"),
    ],
)
def test_it_says_why_it_cannot(program, options, reason):
    (remark,) = (each for each in planned(program, **options).remarks if each.topic == "weights_first")
    assert remark.verdict == "declined" and reason in remark.message


def test_a_tile_is_no_weight():
    with refused("takes tensors"):

        @T.prim_func
        def wrong(W: T.Tensor((8,))):
            with T.Kernel(1):
                T.annotate_weights(T.alloc_shared((8,), "float32"))  # here
