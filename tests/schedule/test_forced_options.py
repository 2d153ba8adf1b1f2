"""The plain programs are right under every pair of forced options, whenever asynchronous work completes."""

import functools
import itertools
import random

import pytest

import tilec
from examples.attention import attention
from examples.fp8_block_scaled import fp8_block_scaled
from examples.gemm import gemm
from examples.lazy_attention import lazy_attention
from tests.checking import Draw, Out, agree, product, wide
from tests.schedule import decisions
from tests.schedule.decisions import BF16, applied, attend
from tests.schedule.test_operands import FP8, chain, chain_arguments, quantised, quantised_arguments

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning"),
]  # forced options may be slow

# Most of these need larger tiles. The random programs of tests/fuzz/blackwell.py force them together.
BLACKWELLS = ("launch_control", "block_pairs", "sliced_sums", "share_columns", "stack_halves", "wide_chunks")
BLACKWELLS += ("split_rows", "gather4")
DECISIONS = [decision for decision in decisions.DECISIONS if decision not in BLACKWELLS]
ROWS = 8
M, N, K = 136, 168, 168
SHAPE = (1, 200, 2, 32)
BLOCK_ROWS = {"gemm": 64, "thin": 32}
CASES = [(name, target) for name in ("gemm", "attention") for target in ("sm_90a", "sm_100a")]
CASES += [("thin", "sm_90a"), ("scaled", "sm_90a"), ("lazy", "sm_90a")]
# Each of these is forced in the test file of its own topic.
NEED_PROGRAMS_OF_THEIR_OWN = {"compact_loops", "producer_gathers", "more_threads", "own_rings", "tile_sums"}
NEED_PROGRAMS_OF_THEIR_OWN |= {"split_k", "alternate_tiles", "stage_inputs", "weights_first"}
NEED_PROGRAMS_OF_THEIR_OWN |= {"more_stages", "double_buffer", "role_registers", "unroll_loads"}
NEED_PROGRAMS_OF_THEIR_OWN |= {"split_last_wave", "hand_off", "split_recurrence", "im2col", "relay_semaphores"}
NEED_PROGRAMS_OF_THEIR_OWN |= {"producer_converts", "trim_boxes"}
SWEPT = [("chain", "sm_90a"), ("quantised", "sm_90a")]
COVERED = [name for name in DECISIONS if name not in NEED_PROGRAMS_OF_THEIR_OWN]
FACTORS = [*COVERED, "capped", "variant", "reread_lane"]


def covering_set(seed):
    """Rows in which any two factors meet in all four ways.

    Row 0 is all on, and each factor is off in a different four of the other seven rows: two such sets overlap, and
    neither contains the other.
    """
    off_in = random.Random(seed).sample(list(itertools.combinations(range(1, ROWS), ROWS // 2)), len(FACTORS))
    return [{factor: row not in off for factor, off in zip(FACTORS, off_in, strict=True)} for row in range(ROWS)]


@functools.cache
def build(name, target, seed, row):
    factors = covering_set(seed)[row]
    if name in BLOCK_ROWS:
        program = gemm(M, N, K, BLOCK_ROWS[name], 64, 32, 3, 128, b_is_nk=factors["variant"])
    elif name == "chain":
        program = chain(FP8)
    elif name == "quantised":
        program = quantised(64, 32, factors["variant"])
    elif name == "scaled":
        program = fp8_block_scaled(M, N, 2 * K - 48, 64, out_dtype="float32")
    else:
        factory = lazy_attention if name == "lazy" else attention
        program = factory(*(SHAPE[axis] for axis in (0, 2, 1, 3)), causal=factors["variant"], block_N=64)
    configs = {f"tilec.{decision}": factors[decision] for decision in [*COVERED, "reread_lane"]}
    configs |= {"tl.enable_fast_math": True, "tilec.producer_converts": False, "tilec.trim_boxes": False}
    return tilec.compile(program, target=target, pass_configs=configs, max_sms=3 if factors["capped"] else None)


def arguments(name, variant):
    if name in BLOCK_ROWS:
        draw = Draw()
        a, b = draw.integers(M, K, dtype=BF16), draw.integers(K, N, dtype=BF16)
        return a, b.T.copy() if variant else b, Out(product(a, b), BF16)
    if name == "chain":
        return chain_arguments(FP8)
    if name == "quantised":
        return quantised_arguments(64, 32, variant)
    if name == "scaled":
        draw, depth = Draw(), 2 * K - 48
        a, b = (draw.integers(rows, depth, dtype="float8_e4m3fn") for rows in (M, N))
        scale_a, scale_b = (draw.integers(rows, 5, dtype="float32") for rows in (M, 3))
        of_a, of_b = scale_a.repeat(64, 1)[:, :depth], scale_b.repeat(64, 0).repeat(64, 1)[:N, :depth]
        return a, b, scale_a, scale_b, Out(product(wide(a) * of_a, (wide(b) * of_b).T), "float32")
    q, k, v = Draw().normal(3, *SHAPE, dtype=BF16)
    return q, k, v, Out(attend(q, k, v, causal=variant), BF16, tolerance=0.04)


def test_the_set_covers_every_pair():
    rows = covering_set(0)
    for one, other in itertools.combinations(FACTORS, 2):
        assert len({(row[one], row[other]) for row in rows}) == 4


@pytest.mark.parametrize("row", [pytest.param(n, marks=pytest.mark.sweep if n % 2 else ()) for n in range(ROWS)])
@pytest.mark.parametrize(("name", "target"), [*CASES, *(pytest.param(*x, marks=pytest.mark.sweep) for x in SWEPT)])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 6))])
def test_forced_options_change_no_result(run, name, target, seed, row):
    kernel, factors = build(name, target, seed, row), covering_set(seed)[row]
    assert all(factors[decision] for decision in applied(kernel).intersection(DECISIONS)), factors
    orders = "late", "early", "random"
    for order in orders if seed else [orders[row % len(orders)]]:  # the sweep takes them all
        agree(functools.partial(run, order=order, seed=row), kernel, *arguments(name, factors["variant"]))


def test_every_decision_is_taken_somewhere_in_the_set():
    kernels = [build(*case, 0, row) for case in CASES for row in range(ROWS)]
    kernels += [build(*case, 0, 0) for case in SWEPT]
    assert set(DECISIONS).intersection(set().union(*map(applied, kernels))) == set(COVERED)
