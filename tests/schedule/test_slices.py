"""An accumulator leaves tensor memory in slices wherever its users work element by element."""

import functools

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.gemm import gemm
from tests.checking import Draw, Out, check, product, wide
from tests.passes import replay
from tests.schedule.decisions import BF16, applied

pytestmark = pytest.mark.filterwarnings("error::tilec.TilecWarning", "ignore::tilec.PerformanceWarning")


def test_one_warpgroup_stores_a_tile_that_its_registers_could_not_hold():
    kernel = tilec.compile(gemm(8192, 8192, 8192, 256, 256, 64, 3, 128), target="sm_100a")
    assert {"sliced_sums", "epilogue"} <= applied(kernel) and "step back" not in str(kernel.remarks)
    assert [usage.spill_bytes for usage in kernel.usage.values()] == [0]
    assert "only for the epilogue" in kernel.get_stage("plan")


@pytest.mark.parametrize(
    ("block", "options"),
    [
        pytest.param((64, 256, 16, 2, 256), {}, id="warpgroups side by side"),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                ((128, 192, 16, 2, 128), {"warp_stores": False}),
                ((256, 128, 16, 2, 512), {}),
                ((128, 128, 16, 2, 256), {"double_sums": False, "issuer_warp": False}),
            ]
        ),
    ],
)
def test_a_persistent_gemm_in_slices(run, block, options):
    a, b = Draw().integers(136, 32, dtype=BF16), Draw(1).integers(248, 32, dtype=BF16)
    configs = {f"tilec.{name}": value for name, value in (options | {"persistent": True}).items()}
    one_block, expected = functools.partial(run, resident_blocks=1), Out(product(a, b.T), BF16)
    kernel = check(one_block, "sm_100a", gemm(136, 248, 32, *block), a, b, expected, pass_configs=configs)
    assert "sliced_sums" in applied(kernel)


def test_two_accumulators_meet_a_staged_tile_and_vectors_in_each_slice(run):
    Square = T.Tensor((128, 128), "float16")

    @T.prim_func
    def main(A: Square, B: Square, R: Square, C: Square, Sums: T.Tensor((128,))):
        with T.Kernel(1):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((128, 32), "float16")
            residual = T.alloc_shared((128, 128), "float16")
            gate, up = T.alloc_fragment((128, 128), "float32"), T.alloc_fragment((128, 128), "float32")
            kept, row = T.alloc_fragment((128, 128), "int16"), T.alloc_fragment((128,), "float32")
            T.copy(R, residual)
            for i in T.Parallel(128):
                row[i] = i % 3
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.gemm(a, b, gate, transpose_B=True, clear_accum=k == 0)
                T.gemm(b, a, up, transpose_B=True, clear_accum=k == 0)
            for i, j in T.Parallel(128, 128):
                kept[i, j] = T.max(gate[i, j], 0) - up[i, j] * row[i] + residual[i, j] + R[0, j]
            T.copy(kept, C)
            T.reduce_sum(kept, row, dim=1)
            T.copy(row, Sums)

    a, b, r = Draw().integers(3, 128, 128)
    gate = product(a[:, :64], b[:, :64].T)
    c = np.maximum(gate, 0) - gate.T * (np.arange(128)[:, None] % 3) + wide(r) + wide(r[0])
    assert "sliced_sums" in applied(check(run, "sm_100a", main, a, b, r, Out(c, "float16"), Out(c.sum(axis=1))))


@pytest.mark.parametrize(
    ("epilogue", "words"),
    [
        ("T.copy(acc, C[0, 0])", "in 2 slices"),
        ("T.reduce_max(acc, row, dim=1)\nT.copy(acc, C[0, 0])", "needed whole"),
        ("for i, j in T.Parallel(128, 64): C[i, j] = acc[i, j ^ 32]", "needed whole"),
        (
            "T.copy(acc, C[0, 0])\nfor i, j in T.Parallel(128, 64): D[i, j] = acc[i, j] + C[i, 63 - j]",
            "needed whole",
        ),
        ("for i, j in T.Parallel(128, 64): acc[i, j] *= 2\nT.gemm(a, b, acc)", "wait for the last slice"),
    ],
)
def test_the_remark_says_why_not(epilogue, words):
    compiled = replay(f"T.gemm(a, b, acc, clear_accum=True)\n{epilogue}", target="sm_100a", rows=128).compiled
    (remark,) = (remark for remark in compiled.remarks if remark.topic == "sliced_sums")
    assert words in remark.message
