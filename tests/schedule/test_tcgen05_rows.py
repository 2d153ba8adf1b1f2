"""On Blackwell: a warpgroup and an issuer for each 128 rows, and rows that TMA gathers."""

import numpy as np
import pytest

import tilec.language as T
from examples.attention import attention
from tests.checking import Draw, Out, check, product, wide
from tests.passes import replay, why_declined
from tests.schedule.decisions import BF16, applied, attend
from tilec.compiler import compile_program
from tilec.hardware.targets import TARGETS
from tilec.ir.stmt import LOOPS, Barrier, walk, walk_paths
from tilec.options import Options

CHAIN = """
T.clear(acc)
for k in T.Pipelined(8, num_stages=2):
    T.copy(A[k * 64, 0], a)
    T.copy(B[k * 64, 0], b)
    T.gemm(a, b, s, clear_accum=True)
    T.copy(s, {0})
    T.gemm({0}, b, acc)
T.copy(acc, C[0, 0])
"""
TWO_TILES = {"target": "sm_100a", "rows": 256, "threads": 256}


@pytest.mark.quick
@pytest.mark.parametrize("causal", [False, True])
def test_attention_of_256_queries_has_flash_attention_4s_roles(causal):
    program = attention(4, 16, 4096, 128, causal, block_M=256).program
    compiled = compile_program(program, TARGETS["sm_100a"], Options(fast_math=True))
    assert {"split_rows", "share_columns", "skip_ones", "launch_control"} <= applied(compiled)
    assert ("block_pairs" in applied(compiled)) != causal


@pytest.mark.quick
def test_the_warpgroups_never_meet_in_the_loop():
    plan = replay(CHAIN.format("p"), share_columns=True, rotate=False, **TWO_TILES).kernels[0].plan
    assert [(role.name, role.threads.size) for role in plan.roles] == [
        ("consumer", 256),
        ("producer", 32),
        ("issuer", 64),
    ]
    in_loops = [stmt for stmt, parents in walk_paths(plan.consumer) if any(isinstance(x, LOOPS) for x in parents)]
    assert in_loops and not any(isinstance(stmt, Barrier) for stmt in walk(in_loops))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("body", "settings", "words"),
    [
        (CHAIN.format("p"), {"rows": 128}, "use 256 rows"),
        ('w = T.alloc_shared((256, 64), "float16")' + CHAIN.format("w"), {}, "the threads write `w`"),
        (CHAIN.format("p"), {"issuer_warp": False}, "no added warp"),
    ],
    ids=["128 rows", "an operand in shared memory", "no issuer"],
)
def test_why_the_rows_are_not_split(body, settings, words):
    assert words in why_declined(body, "split_rows", **TWO_TILES | settings)


@pytest.mark.parametrize(
    "options",
    [
        {"share_columns": True, "rotate": False, "block_pairs": True, "persistent": True},
        pytest.param({"rotate": True}, marks=pytest.mark.sweep),
        pytest.param({"issuer_warp": False}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_attention_with_two_tiles_of_queries(run, options):
    q, k, v = Draw().normal(3, 1, 270, 1, 32, dtype=BF16)
    program, expected = attention(1, 1, 270, 32, False, 256, 64), Out(attend(q, k, v, False), BF16, tolerance=0.04)
    configs = {f"tilec.{name}": value for name, value in options.items()}
    kernel = check(run, "sm_100a", program, q, k, v, expected, pass_configs=configs)
    assert {name for name, is_forced in options.items() if is_forced} <= applied(kernel)
    assert ("split_rows" in applied(kernel)) == options.get("issuer_warp", True)


@pytest.mark.parametrize(("index_type", "depth"), [("int32", 128), ("int64", 32)])
def test_rows_that_tma_gathers(run, index_type, depth):
    """Some lie outside the tensor, some are hidden, and the last step overhangs the rows."""
    K = 3 * depth - 8

    @T.prim_func
    def main(
        A: T.Tensor((90, K), BF16),
        Rows: T.Tensor((128,), index_type),
        B: T.Tensor((32, K), BF16),
        C: T.Tensor((128, 32), "float32"),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((128, depth), BF16), T.alloc_shared((32, depth), BF16)
            acc = T.alloc_fragment((128, 32), "float32")
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                for i, j in T.Parallel(128, depth):
                    a[i, j] = T.if_then_else(i < 120, A[Rows[i], k * depth + j], 0)
                T.copy(B[0, k * depth], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C)

    draw = Draw()
    a, b = draw.integers(90, K, dtype=BF16), draw.integers(32, K, dtype=BF16)
    rows = draw.integers(128, dtype=index_type, low=-9, high=99)
    rows[7] = np.iinfo(index_type).min + 5  # which must not wrap around to row 5
    is_kept = (rows >= 0) & (rows < 90) & (np.arange(128) < 120)
    expected = product(wide(a)[np.where(is_kept, rows, 0)] * is_kept[:, None], b.T)
    kernel = check(run, "sm_100a", main, a, rows, b, Out(expected))
    assert "gather4" in applied(kernel) and "cp.async.cg" not in kernel.get_ptx()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("element", "words"),
    [("A[I[i], I[i] % 2 * 64 + j]", "the same columns"), ("A[I[i], j + 4]", "multiple of 16 bytes")],
)
def test_why_rows_come_by_cp_async(element, words):
    body = f"""
    for k in T.Pipelined(8, num_stages=2):
        for i, j in T.Parallel(64, 64):
            a[i, j] = {element}
        T.gemm(a, a, acc, clear_accum=k == 0)
    """
    assert words in why_declined(body, "gather4", target="sm_100a")
