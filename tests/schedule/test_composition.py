"""The schedule's decisions compose, and a program's spelling does not decide them.

Each case reads the plan and its waits, which needs no nvcc, and then runs against the interpreter.
"""

import functools
import textwrap
import warnings
from typing import NamedTuple

import pytest

import tilec
from tests.checking import Draw, Out, agree
from tests.passes import program_of, replay
from tilec.analysis.dependence import Unit
from tilec.ir.scheduled import Gather, TensorCopy, WarpStore
from tilec.ir.stmt import Collective, For, Reduce, walk

LOAD_A, LOAD_B = "T.copy(A[k * 64, 0], a)", "T.copy(B[k * 64, 0], b)"
GATHER_A = "for i, j in T.Parallel(64, 64): a[i, j] = A[I[k * 64 + i] + k, j]"
GATHER_B = "for i, j in T.Parallel(64, 64): b[i, j] = B[I[k * 64 + i] + k, j]"
SCORE, NARROW, SUM = "T.gemm(a, a, s, clear_accum=True)", "T.copy(s, p)", "T.gemm(p, b, acc)"
CHAIN, PRODUCT = (LOAD_A, SCORE, NARROW, LOAD_B, SUM), (LOAD_A, LOAD_B, "T.gemm(a, b, acc)")
STORE = "T.copy(acc, C[bx * 64, 0])"
EACH = "for i, j in T.Parallel(64, 64):"
HEAVY = "T.min(T.max(({0} * 2 + 1) * ({0} - 1), -2) * T.max({0}, -1), 3)"  # arithmetic worth hiding, and exact
PERSISTENT = {"grid": 3, "max_sms": 2, "alternate_tiles": False}


def under(head, *lines):
    return "\n".join([head, *(textwrap.indent(line, "    ") for line in lines)])


def kernel(*lines, stages=3, count=5, before="", after=STORE):
    return "\n".join(
        [before, "T.clear(acc)", under(f"for k in T.Pipelined({count}, num_stages={stages}):", *lines), after]
    )


def loops_of(plan):
    return [loop for loop in plan.roles[0].loops if isinstance(loop.stmt, For) and loop.stmt.stages]


def gemm_stages(plan):
    return [op.stage for op in loops_of(plan)[-1].operations if op.unit is Unit.TENSOR]


def overlaps_two(plan):
    """The second GEMM of one iteration is still running when the threads start on the first of the next."""
    return sorted(gemm_stages(plan)) == [0, 1] and loops_of(plan)[-1].pending("gemm") == [1, 0]


def keeps_one_in_flight(plan):
    return bool(plan.producer) and min(loops_of(plan)[0].pending("gemm")) > 0


def works_under_its_gemm(plan):
    """The threads' work on the next iteration stands between the wgmma and the wait for it."""
    steps = loops_of(plan)[-1].steps
    return [(step.unit, step.stage) for step in steps[:2]] == [(Unit.TENSOR, 1), (Unit.THREADS, 0)]


def count(kind, block):
    return sum(isinstance(stmt, kind) for stmt in walk(block))


def stored_by_warps(*names):
    def check(plan):
        copies = (x for x in walk(plan.consumer) if isinstance(x, TensorCopy) and x.by_each_warp)
        return {copy.tensor.buffer.name for copy in copies} == set(names)

    return check


def stores_in_the_loop(plan):
    return count(WarpStore, loops_of(plan)[0].stmt.body) > 0


def shares_loads(plan):
    return plan.work.cluster == (2, 1, 1) and any(x.multicast for x in walk(plan.producer) if isinstance(x, TensorCopy))


def votes(name):
    return lambda plan: any(isinstance(x, Collective) and x.name == name for x in walk(plan.consumer))


def frees_the_first_loop_late(plan):
    first = loops_of(plan)[0].steps
    return overlaps_two(plan) and [getattr(step, "unit", "wait") for step in first[:3]] == [
        Unit.TENSOR, Unit.THREADS, "wait",
    ]  # fmt: skip


class Case(NamedTuple):
    body: str
    holds: object
    settings: dict = {}  # noqa: RUF012


CASES = {
    "a branch around two GEMMs": Case(kernel(under("if I[k + bx] > 0:", *CHAIN), count=9), overlaps_two, PERSISTENT),
    "a continue before two GEMMs": Case(kernel("if I[k] < 1: continue", *CHAIN, count=9), overlaps_two),
    "a branch that is never taken": Case(kernel(under("if I[k] > 9:", *CHAIN)), overlaps_two),
    "a branch around one GEMM": Case(kernel(under("if I[k] > 0:", *PRODUCT), count=9), keeps_one_in_flight),
    "a mask in a fragment": Case(
        kernel(under("if on[k] > 0:", *CHAIN), count=8, before="on = T.alloc_fragment(8, 'int32'); T.copy(I[8], on)"),
        overlaps_two,
    ),
    "an offset in shared memory": Case(
        kernel(*CHAIN, before="at = T.alloc_shared(8, 'int32'); T.copy(I[8], at)").replace("[k * 64", "[at[k] + k"),
        lambda plan: overlaps_two(plan) and count(TensorCopy, plan.producer) == 4,
    ),
    "pages": Case(kernel("page = I[k] + k", *CHAIN).replace("k * 64", "page * 64"), overlaps_two),
    "a scalar for both stages": Case(
        kernel("f = I[k]; g = k % 2 + 1", *CHAIN[:-1], f"{EACH} acc[i, j] = acc[i, j] * (f % 2) + g", SUM), overlaps_two
    ),
    "a running offset": Case(
        kernel(*CHAIN, "at += I[k] + 64", before="at = T.alloc_var('int32', init=3)").replace("[k * 64", "[at"),
        overlaps_two,
    ),
    "one tile for both GEMMs": Case(
        kernel(
            LOAD_A, SCORE, f"{EACH} s[i, j] = {HEAVY.format('s[i, j]')}", NARROW, "T.gemm(p, a, acc)", stages=4, count=7
        ),
        overlaps_two,
        {**PERSISTENT, "rotate": True},
    ),
    "one tile filled twice": Case(
        kernel(LOAD_A, SCORE, NARROW, "T.copy(B[k * 64, 0], a)", "T.gemm(p, a, acc)"), overlaps_two
    ),
    "a gathered second operand": Case(kernel(LOAD_A, SCORE, NARROW, GATHER_B, SUM), overlaps_two),
    "two gathered operands": Case(
        kernel(GATHER_A, SCORE, NARROW, GATHER_B, SUM),
        lambda plan: overlaps_two(plan) and plan.work.is_persistent and count(Gather, plan.producer) == 4,
        PERSISTENT,
    ),
    "no TMA": Case(kernel(*CHAIN), overlaps_two, {"tma": False}),
    "a gather beside a box": Case(
        kernel(GATHER_A, *PRODUCT[1:], stages=3),
        lambda plan: keeps_one_in_flight(plan) and stores_in_the_loop(plan) and shares_loads(plan),
        PERSISTENT | {"grid": 6, "multicast": True},
    ),
    "a gather with holes": Case(
        kernel(under(EACH, under("if I[i + k] > 0:", "a[i, j] = A[i + k, j]"), "else: a[i, j] = 0"), *PRODUCT[1:]),
        keeps_one_in_flight,
    ),
    "two loads in one loop": Case(
        kernel(under(EACH, "a[i, j] = A[k * 64 + i, j]", "b[i, j] = B[k * 64 + i, j]"), PRODUCT[-1]),
        lambda plan: keeps_one_in_flight(plan) and count(TensorCopy, plan.producer) == 2,
    ),
    "a tile from four pages": Case(
        kernel("for g in T.serial(4): T.copy(A[I[4 * k + g], 0], a[g * 16 : (g + 1) * 16, :])", *PRODUCT[1:]),
        keeps_one_in_flight,
    ),
    "a GEMM in an inner loop": Case(
        kernel(
            LOAD_A, LOAD_B, "for h in T.serial(2): T.gemm(a[:, h * 32 : h * 32 + 32], b[h * 32 : h * 32 + 32, :], acc)"
        ),
        keeps_one_in_flight,
    ),
    "an unrolled body": Case(
        kernel(under("for h in T.unroll(2):", *PRODUCT), stages=3).replace("k * 64", "k * 128 + h * 64"),
        keeps_one_in_flight,
    ),
    "a decoded operand": Case(
        kernel(LOAD_A, LOAD_B, f"{EACH} p[i, j] = {HEAVY.format('a[i, j]')}", SUM, stages=4),
        works_under_its_gemm,
        {**PERSISTENT, "rotate": True, "defer_stores": False},
    ),
    "warp stores in the loop": Case(
        kernel(
            LOAD_A,
            SCORE,
            NARROW,
            LOAD_B,
            "T.gemm(p, b, acc, clear_accum=True)",
            "T.copy(acc, C[k * 64, bx * 64])",
            after="",
        ),
        lambda plan: sorted(gemm_stages(plan)) == [0, 1] and stores_in_the_loop(plan),
        {**PERSISTENT, "rotate": True},
    ),
    "a small gain for a lone warpgroup": Case(
        kernel(
            LOAD_A,
            SCORE,
            *[f"{EACH} s[i, j] = {HEAVY.format('s[i, j]')}"] * 4,
            NARROW,
            LOAD_B,
            "T.gemm(p, b, acc, clear_accum=True)",
            f"{EACH} T.atomic_add(C[j, bx * 64 + i], acc[i, j])",
            after="",
        ),
        lambda plan: sorted(gemm_stages(plan)) == [0, 1],
    ),
    "a loop before a pipelined one": Case(
        kernel(LOAD_A, SCORE, "T.clear(row)", f"{EACH} acc[i, j] += s[i, j] + row[i]", after="")
        + kernel(*CHAIN).replace("T.clear(acc)", ""),
        frees_the_first_loop_late,
        {"hold_operands": False},
    ),
    "a wait for the previous kernel": Case(
        kernel(*PRODUCT, before="T.pdl_sync()", after=f"{STORE}; T.pdl_trigger()"),
        lambda plan: keeps_one_in_flight(plan) and plan.work.is_persistent and plan.dependent_launch,
        PERSISTENT,
    ),
    "the program's own wait": Case(
        kernel(LOAD_A, LOAD_B, "T.wgmma_gemm(a, b, acc)", "T.wait_wgmma(0)"), keeps_one_in_flight
    ),
    "the program's own barriers": Case(
        kernel(LOAD_A, LOAD_B, "T.sync_threads()", PRODUCT[-1], "T.sync_threads()"),
        lambda plan: bool(plan.producer) and stored_by_warps("C")(plan),
        {"insert_barriers": False},
    ),
    "two outputs in one loop": Case(
        kernel(*PRODUCT, after=under(EACH, "x = acc[i, j] + 1", "C[bx * 64 + i, j] = x", "D[bx * 64 + i, j] = 2 * x")),
        lambda plan: stored_by_warps("C", "D")(plan) and stores_in_the_loop(plan),
        PERSISTENT,
    ),
    "tests for the tensor's edges": Case(
        kernel(
            *PRODUCT,
            after=under(EACH, "r = bx * 64 + 4056 + i", "if r < 4096 and j + 216 < 256: C[r, j + 216] = acc[i, j]"),
        ),
        stored_by_warps("C"),
    ),
    "a store under a branch": Case(
        kernel(*PRODUCT, after=f"if bx != 2: {STORE}"), stores_in_the_loop, PERSISTENT | {"grid": 6}
    ),
    "fewer rows than a warp holds": Case(
        kernel(*PRODUCT, after=under(EACH, "if i < 4: C[bx * 4 + i, j] = acc[i, j]")), stores_in_the_loop, PERSISTENT
    ),
    "a corner that may be negative": Case(
        kernel(*PRODUCT, after="T.copy(acc, C[bx * 100 - 20 - I[bx], 0])"), stores_in_the_loop, PERSISTENT
    ),
    "such a corner, and a bound on the rows": Case(
        kernel(*PRODUCT, after="top = bx * 100 - 20 - I[bx]\n" + under(EACH, "if i < n: C[top + i, j] = acc[i, j]")),
        stored_by_warps("C"),
        PERSISTENT,
    ),
    "a shared tile at such a corner": Case(
        "t = T.alloc_shared((64, 64), 'float32'); T.copy(A[0, 0], t); T.copy(t, C[bx * 100 - 20 - I[bx], 0])",
        lambda plan: count(TensorCopy, plan.consumer) == 1,
        {"grid": 2},
    ),
    "a sum through a shared tile": Case(
        kernel(
            *PRODUCT, after="t = T.alloc_shared((64, 64), 'float32'); T.copy(acc, t); T.atomic_add(C[0:64, 0:64], t)"
        ),
        stored_by_warps("C"),
    ),
    "a converting load": Case(
        kernel("T.copy(D[k * 64, 0], a)", *PRODUCT[1:]), lambda plan: count(TensorCopy, plan.producer) == 2
    ),
    "a flat grid": Case(
        kernel(*PRODUCT, before="top = bx // 4 * 64").replace("A[k * 64", "A[top + k").replace("B[k * 64", "B[bx + k"),
        shares_loads,
        {"grid": 8, "multicast": True},
    ),
    "a named factor": Case(
        kernel(*CHAIN[:-1], under(EACH, "f = row[i]", "acc[i, j] *= f"), SUM, before="T.fill(row, 1)"),
        votes("all"),
        {"skip_ones": True},
    ),
    "a scaling beside other work": Case(
        kernel(*CHAIN[:2], under(EACH, "acc[i, j] *= row[i]", "s[i, j] += 1"), *CHAIN[2:], before="T.fill(row, -1)"),
        votes("all"),
        {"skip_ones": True},
    ),
    "other work before the test of a maximum": Case(
        kernel(
            *CHAIN[:2],
            "T.reduce_max(s, row, dim=1)",
            "T.clear(s)",
            "for i in T.Parallel(64): top[i] = T.if_then_else(row[i] > top[i] + 8, row[i], top[i])",
            before="top = T.alloc_fragment(64, 'float32'); T.clear(top)",
            after=f"{EACH} C[i, j] = acc[i, j] + s[i, j] + top[i]",
        ),
        lambda plan: (
            votes("any")(plan) and not any(x.across_lanes for x in walk(plan.consumer) if isinstance(x, Reduce))
        ),
    ),
}
# What stays slow, with the decision and the way out that its remark gives.
DECLINED = {
    "a sum in place": (kernel(*PRODUCT, after=f"{EACH} C[i, j] += acc[i, j]"), "warp_stores", "T.atomic_add", {}),
    "a transposed store": (kernel(*PRODUCT, after=f"{EACH} C[j, i] = acc[i, j]"), "warp_stores", "swap", {}),
    "two stores to one tensor": (
        kernel(*PRODUCT, after=f"{EACH} C[i, j] = C[i, 64 + j] = acc[i, j]"), "warp_stores", "two parameters", {},
    ),
    "a bound on the columns": (
        kernel(*PRODUCT, after=under(EACH, "if i < n and j < n: C[i, j] = acc[i, j]")), "warp_stores", "own edges", {},
    ),
    "a cluster's tiles": (
        kernel(*PRODUCT), "tile_counter", "multicast=False", {"grid": 8, "max_sms": 2, "multicast": True},
    ),
    "one tile for both GEMMs, in two stages": (
        kernel(LOAD_A, SCORE, NARROW, "T.gemm(p, a, acc)", stages=2), "rotate", "as written it takes", {},
    ),
    "a gather by the threads": (
        kernel(LOAD_A, SCORE, NARROW, GATHER_B, SUM), "rotate", "cp.async", {"producer_gathers": False},
    ),
    "a test that the loop changes": (
        kernel(under("if go > 0:", *PRODUCT, "go = I[k]"), before="go = T.alloc_var('int32', init=1)"),
        "compact_loops", "may change `go`", {},
    ),
    "a deferred store beside mma.sync": (
        kernel(
            *PRODUCT, "T.gemm(a[:32, :], b[:, :32], low)", after=f"{STORE}; T.copy(low, D[bx * 32, 0])",
            before="low = T.alloc_fragment((32, 32), 'float32'); T.clear(low)",
        ),
        "defer_stores", "no time to spare", PERSISTENT,
    ),
    "two short stages": (kernel(*PRODUCT, stages=2), "defer_release", "num_stages=3", {}),
    "a jump": (kernel(*PRODUCT, "if I[k] > 0: break"), "defer_release", "a break or a continue", {}),
}  # fmt: skip


@pytest.mark.quick
@pytest.mark.parametrize("name", CASES)
def test_the_plan(name):
    body, holds, settings = CASES[name]
    built = replay(body, **settings)
    assert holds(built.kernels[0].plan), "\n".join([*map(str, built.compiled.remarks), built.plans()])


@pytest.mark.quick
@pytest.mark.parametrize("name", DECLINED)
def test_what_is_declined_has_a_reason_and_a_way_out(name):
    body, decision, words, settings = DECLINED[name]
    said = [remark for remark in replay(body, **settings).compiled.remarks if remark.topic == decision]
    assert [(remark.verdict, words in remark.message) for remark in said] == [("declined", True)], said


@pytest.mark.quick
def test_a_lost_pipeline_is_a_slow_path():
    carried = kernel(LOAD_B, PRODUCT[-1], LOAD_A, before="T.clear(a)")
    assert [x.topic for x in replay(carried, "sm_80").compiled.remarks if x.verdict == "slow"] == ["prefetch"]
    assert not [x for x in replay(kernel(*PRODUCT), "sm_80").compiled.remarks if x.verdict == "slow"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "target", ["sm_90a", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("sm_80", "sm_100a"))]
)
def test_the_result(run, name, target):
    body, _, settings = CASES[name]
    if (target != "sm_90a" and "wgmma" in body) or (target == "sm_80" and "pdl" in body):
        pytest.skip("the program needs Hopper")
    options = {key: value for key, value in settings.items() if key not in ("grid", "max_sms", "insert_barriers")}
    configs = {f"tilec.{key}": value for key, value in options.items()}
    configs["tl.disable_thread_storage_sync"] = "insert_barriers" in settings
    with warnings.catch_warnings(action="ignore", category=tilec.PerformanceWarning):
        program = program_of(body, settings.get("grid", 1))
        built = tilec.compile(program, target=target, pass_configs=configs, max_sms=settings.get("max_sms"))
    assert not [remark for remark in built.remarks if remark.topic == "step back"]

    draw = Draw()
    a, b = draw.integers(2, 4096, 256, low=-1, high=1)
    table = draw.integers(4096, dtype="int32", low=0, high=2)
    expected = [draw.integers(4096, 256, dtype="float32") for _ in "CD"]
    outputs = [Out(values, initial=values.copy()) for values in expected]
    built.interpret(a, b, expected[0], table, 40, expected[1])
    assert (expected[0] != outputs[0].initial).any()
    for order in ("late", "random"):
        agree(functools.partial(run, order=order), built, a, b, outputs[0], table, 40, outputs[1])
