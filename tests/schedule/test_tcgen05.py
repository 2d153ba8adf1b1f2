"""Accumulators in tensor memory change hands rightly in any control flow, and what does not fit falls back."""

import functools
import re

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from tests.checking import Draw, Out, check, product
from tests.schedule.decisions import BF16, applied, attend

pytestmark = pytest.mark.slow

TCGEN05, MMA = "tcgen05.mma", "mma.sync"
SIDE, DEPTH, STEPS = 64, 32, 5
A_VALUES, B_VALUES = Draw().integers(STEPS, SIDE, DEPTH), Draw(1).integers(STEPS, DEPTH, SIDE)
PRODUCTS = product(A_VALUES, B_VALUES)
SCHEDULES = {
    "an added issuer": {},
    "persistent": {"tilec.persistent": True, "tilec.tile_counter": True},
    "the first warp issues": {"tilec.issuer_warp": False},
    "no producer": {"tilec.warp_specialize": False},
}


def reason(kernel, topic):
    return next(remark for remark in kernel.remarks if remark.topic == topic)


@pytest.mark.usefixtures("no_slow_paths")
@pytest.mark.parametrize("target", ["sm_100a", "sm_103a", "sm_120a"])
@pytest.mark.parametrize("name", ["gemm", "attention"])
def test_the_plain_programs_take_the_targets_best_instruction(name, target):
    small = target == "sm_120a"
    if name == "gemm":
        program = gemm(4096, 4096, 4096, *((128, 128, 64, 2, 256) if small else (128, 256, 64, 4, 256)))
    else:
        program = attention(4, 16, 4096, 128, True, *((64, 64, 2, 128) if small else (128, 128, 2, 256)))
    kernel = tilec.compile(program, target=target)
    ptx = kernel.get_ptx()
    assert (TCGEN05 in ptx, MMA in ptx, "cp.async.bulk.tensor" in ptx) == (not small, small, True)
    assert small or {"issuer_warp", "double_sums", "persistent"} <= applied(kernel)
    assert [usage.spill_bytes for usage in kernel.usage.values()] == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "block",
    [
        (128, 64, 2, 256),
        (256, 32, 2, 256),
        *(pytest.param(x, marks=pytest.mark.sweep) for x in [(64, 64, 1, 128), (128, 32, 3, 512)]),
    ],
    ids=str,
)
def test_attention_in_tensor_memory(run, block):
    q, k, v = Draw().normal(3, 1, 300, 2, 64, dtype=BF16)
    expected = Out(attend(q, k, v), BF16, tolerance=0.04)
    kernel = check(run, "sm_100a", attention(1, 2, 300, 64, True, *block), q, k, v, expected, max_sms=2)
    assert MMA not in kernel.get_ptx()
    assert {"A in tensor memory", "ld shape", "st shape"} <= {form.field for form in kernel.last_report.forms}


@T.macro
def load(A, B, a, b, k):
    T.copy(A[k, 0, 0], a)
    T.copy(B[k, 0, 0], b)


@T.macro
def skipped_iterations(A, B, a, b, acc, count):
    for k in T.Pipelined(STEPS, num_stages=2):
        if k % 2 == count % 2:
            load(A, B, a, b, k)
            T.gemm(a, b, acc)


@T.macro
def scaled_in_one_arm(A, B, a, b, acc, count):
    for k in T.Pipelined(STEPS, num_stages=2):
        load(A, B, a, b, k)
        if k < count:
            T.gemm(a, b, acc)
        else:
            for i, j in T.Parallel(SIDE, SIDE):
                acc[i, j] *= 2


@T.macro
def left_early(A, B, a, b, acc, count):
    for k in T.Pipelined(STEPS, num_stages=2):
        for i, j in T.Parallel(SIDE, SIDE):
            acc[i, j] += 1
        if k == count:
            break
        load(A, B, a, b, k)
        T.gemm(a, b, acc)
        if k == 1:
            continue
        for i, j in T.Parallel(SIDE, SIDE):
            acc[i, j] = -acc[i, j]


@T.macro
def in_nested_loops(A, B, a, b, acc, count):
    for outer in T.serial(2):
        for k in T.Pipelined(count - outer, num_stages=3):
            load(A, B, a, b, k)
            T.gemm(a, b, acc, clear_accum=k == 1)
        for i, j in T.Parallel(SIDE, SIDE):
            acc[i, j] += 3


@T.macro
def with_an_operand_changed_in_place(A, B, a, b, acc, count):
    for k in T.Pipelined(count, num_stages=2):
        load(A, B, a, b, k)
        T.gemm(a, b, acc)
        for i, j in T.Parallel(SIDE, DEPTH):
            a[i, j] *= 2
        T.gemm(a, b, acc)


@T.macro
def steered_by_a_tile(A, B, a, b, acc, count):
    for k in T.Pipelined(count, num_stages=2):
        load(A, B, a, b, k)
        if a[0, 0] > 0:
            T.gemm(a, b, acc)


def expected_of(body, count):
    acc = np.ones((SIDE, SIDE))
    if body is in_nested_loops:
        for iterations in (count, count - 1):
            acc = (PRODUCTS[1:iterations].sum(0) if iterations > 1 else acc + PRODUCTS[: max(iterations, 0)].sum(0)) + 3
        return acc
    for k in range(STEPS):
        if body is left_early:
            if k == count:
                return acc + 1
            acc = (acc + 1 + PRODUCTS[k]) * (1 if k == 1 else -1)
        elif body is scaled_in_one_arm:
            acc = acc + PRODUCTS[k] if k < count else acc * 2
        elif body is skipped_iterations:
            acc = acc + PRODUCTS[k] * (k % 2 == count % 2)
        elif k < count:
            acc = acc + PRODUCTS[k] * (A_VALUES[k, 0, 0] > 0 if body is steered_by_a_tile else 3)
    return acc


BODIES = [
    skipped_iterations,
    scaled_in_one_arm,
    left_early,
    in_nested_loops,
    with_an_operand_changed_in_place,
    steered_by_a_tile,
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.__name__)
def test_the_accumulator_changes_hands_in_any_control_flow(run, body, schedule):
    """Block n runs with count n, so that loops are empty, short and whole."""

    @T.prim_func
    def main(
        A: T.Tensor(A_VALUES.shape, "float16"), B: T.Tensor(B_VALUES.shape, "float16"), C: T.Tensor((6, SIDE, SIDE))
    ):
        with T.Kernel(STEPS + 1) as count:
            a = T.alloc_shared((SIDE, DEPTH), "float16")
            b = T.alloc_shared((DEPTH, SIDE), "float16")
            acc = T.alloc_fragment((SIDE, SIDE), "float32")
            T.fill(acc, 1)
            body(A, B, a, b, acc, count)
            T.copy(acc, C[count, 0, 0])

    expected = Out(np.stack([expected_of(body, count) for count in range(STEPS + 1)]))
    one_block = functools.partial(run, resident_blocks=1)
    kernel = check(one_block, "sm_100a", main, A_VALUES, B_VALUES, expected, pass_configs=SCHEDULES[schedule])
    assert TCGEN05 in kernel.get_ptx()
    if schedule == "an added issuer":
        assert ("issuer_warp" in applied(kernel)) == (body is not steered_by_a_tile)


@pytest.mark.parametrize(
    ("target", "block", "dtype", "words"),
    [
        ("sm_100a", (32, 64, 32, 2, 128), "float16", "64 or 128 rows"),
        ("sm_100a", (64, 64, 32, 2, 64), "float16", "whole warpgroups"),
        ("sm_100a", (64, 64, 24, 2, 128), "float16", "no multiple of 16"),
        ("sm_100a", (64, 72, 32, 2, 256), "float16", "cannot divide 64 x 72"),
        ("sm_100a", (384, 176, 16, 2, 768), "float16", "528 columns"),
        ("sm_103a", (64, 64, 32, 2, 128), "int8", "does not take int8"),
    ],
)
@pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
def test_what_tcgen05_cannot_do_falls_back_with_the_reason(run, target, block, dtype, words):
    (m, n, k), accum = block[:3], "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def main(A: T.Tensor((m, k), dtype), B: T.Tensor((n, k), dtype), C: T.Tensor((m, n), accum)):
        with T.Kernel(1, threads=block[-1]):
            a, b = T.alloc_shared((m, k), dtype), T.alloc_shared((n, k), dtype)
            acc = T.alloc_fragment((m, n), accum)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, C)

    a, b = (Draw(rows).integers(rows, k, dtype=dtype) for rows in (m, n))
    kernel = check(run, target, main, a, b, Out(product(a, b.T), accum))
    assert words in reason(kernel, "tcgen05").message and "T.gemm" in reason(kernel, "tcgen05").loc.text
    assert TCGEN05 not in kernel.get_ptx()


def test_a_warp_whose_factors_are_1_leaves_its_sums_in_tensor_memory(run):
    """At first all factors are 1, then all but one row's, and later fewer."""

    @T.prim_func
    def main(A: T.Tensor(A_VALUES.shape, "float16"), B: T.Tensor(B_VALUES.shape, "float16"), C: T.Tensor((SIDE, SIDE))):
        with T.Kernel(1):
            a, b = T.alloc_shared((SIDE, DEPTH), "float16"), T.alloc_shared((DEPTH, SIDE), "float16")
            acc, factor = T.alloc_fragment((SIDE, SIDE), "float32"), T.alloc_fragment((SIDE,), "float32")
            T.clear(acc)
            for k in T.Pipelined(STEPS, num_stages=2):
                load(A, B, a, b, k)
                for i in T.Parallel(SIDE):
                    factor[i] = 1 + (i + 16 * k) // 79
                for i, j in T.Parallel(SIDE, SIDE):
                    acc[i, j] *= factor[i]
                T.gemm(a, b, acc)
            T.copy(acc, C)

    expected = 0
    for k in range(STEPS):
        expected = expected * (1 + (np.arange(SIDE)[:, None] + 16 * k) // 79) + PRODUCTS[k]
    kernel = check(run, "sm_100a", main, A_VALUES, B_VALUES, Out(expected))
    assert {"skip_ones", "packed_floats"} <= applied(kernel)
    skipped = kernel.kernel_source.split("if (all_one == 0) {")[1].split("tmem_await_stores")[0]
    assert "tcgen05_ld" in skipped and "tcgen05_st" in skipped and "mul_f32x2" in skipped


def test_a_packed_product_never_meets_a_packed_sum():
    """ptxas 13.0 would fuse them, and s * c - m * c would no longer be 0 where s is m."""
    ptx = tilec.compile(attention(1, 1, 128, 64, False, 64, 64, 1, 128), target="sm_100a").get_ptx()
    assert set(re.findall(r"(\w+)\.rn\.f32x2", ptx)) == {"mul", "fma"}
