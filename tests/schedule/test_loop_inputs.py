"""What a loop of GEMMs reads of a tensor beside its operands comes through a ring."""

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, check, product, wide
from tests.passes import plan_of, why_declined
from tests.schedule.decisions import BF16, applied
from tilec.ir.scheduled import TensorCopy
from tilec.ir.stmt import walk

ROWS, KEYS, STEPS = 100, 328, 6  # both are ragged
ORDER = np.array([3, 0, 5, 1, 4, 2], "int32")


def scored(spelling):
    """Out = (mask(Q K^T) + Bias) V, over blocks of keys in the order of a table."""

    @T.prim_func
    def kernel(
        Q: T.Tensor((ROWS, 32), BF16),
        K: T.Tensor((KEYS, 32), BF16),
        Bias: T.Tensor((ROWS, KEYS), BF16),
        Ids: T.Tensor((KEYS,), "int32"),
        Order: T.Tensor((STEPS,), "int32"),
        Y: T.Tensor((ROWS, 32)),
    ):
        with T.Kernel(2, threads=128) as bx:
            q, k = T.alloc_shared((64, 32), BF16), T.alloc_shared((64, 32), BF16)
            score, acc = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 32), "float32")
            weight, bias = T.alloc_fragment((64, 64), BF16), T.alloc_fragment((64, 64), BF16)
            T.copy(Q[bx * 64, 0], q)
            T.clear(acc)
            for step in T.Pipelined(STEPS, num_stages=3):
                left = (Order[step] if spelling == "listed" else step) * 64
                T.copy(K[left, 0], k)
                if spelling == "copied":
                    T.copy(Bias[bx * 64, left], bias)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    if Ids[left + j] != bx:
                        score[i, j] = 0
                for i, j in T.Parallel(64, 64):
                    weight[i, j] = score[i, j] + (bias[i, j] if spelling == "copied" else Bias[bx * 64 + i, left + j])
                T.gemm(weight, k, acc)
            T.copy(acc, Y[bx * 64, 0])

    return kernel


@pytest.mark.parametrize(
    ("spelling", "target"),
    [
        ("copied", "sm_90a"),
        ("listed", "sm_90a"),
        *(pytest.param("plain", name, marks=pytest.mark.sweep) for name in ("sm_90a", "sm_100a", "sm_120a")),
    ],
)
def test_a_bias_and_the_keys_ids_come_by_tma(run, spelling, target):
    draw = Draw()
    q, k, bias = (draw.integers(*x, dtype=BF16, low=-1, high=1) for x in ((ROWS, 32), (KEYS, 32), (ROWS, KEYS)))
    ids = draw.integers(KEYS, dtype="int32", low=0, high=1)
    weight = product(q, k.T) * (ids == np.arange(ROWS)[:, None] // 64) + wide(bias)
    arguments = q, k, bias, ids, ORDER, Out(product(weight, k))
    kernel = check(run, target, scored(spelling), *arguments, pass_configs={"tilec.stage_inputs": True})
    assert "stage_inputs" in applied(kernel)
    assert all(f"{name}_map" in kernel.get_kernel_source() for name in ("Bias", "Ids"))


LOOP = """
for k in T.Pipelined(8, num_stages={stages}):
    T.copy(A[k * 64, 0], a)
    T.gemm(a, a, s, clear_accum=True)
    for i, j in T.Parallel(64, 64):
        acc[i, j] += s[i, j] * {value}
T.copy(acc, C[0, 0])
"""


@pytest.mark.parametrize(
    ("value", "loaded"),
    [
        ("D[k, j]", {"A", "D"}),
        ("D[k, i]", {"A"}),  # two registers a thread
        ("D[0, j]", {"A"}),  # the same in every iteration
        ("C[k + 64, j]", {"A"}),  # which the kernel writes
        ("D[I[k + i], j]", {"A"}),  # a gather
        ("D[k, 2 * j]", {"A"}),
    ],
)
def test_only_boxes_of_constant_tensors_that_move_are_staged(value, loaded):
    producer = plan_of("T.clear(acc)" + LOOP.format(stages=3, value=value)).producer
    assert {stmt.tensor.buffer.name for stmt in walk(producer) if isinstance(stmt, TensorCopy)} == loaded


@pytest.mark.parametrize(("stages", "reason"), [(12, "no room"), (6, "second block")])
def test_a_ring_that_costs_too_much_is_declined(stages, reason):
    assert reason in why_declined("T.clear(acc)" + LOOP.format(stages=stages, value="D[k * 64 + i, j]"), "stage_inputs")
