"""`explanation.speed`. The findings need no build, so most kernels here are compiled without nvcc."""

import functools
import itertools
import json
import re

import pytest

import tilec
import tilec.language as T
from examples.attention import attention
from examples.fp8_block_scaled import fp8_block_scaled
from examples.gemm import gemm
from examples.gemm_spellings import gemm_dynamic
from examples.specialised_gemm import specialised_gemm
from tests.explain.programs import line_of, strided
from tilec.explain.opcodes import count_sass
from tilec.explain.speed.sass import Function, Instruction
from tilec.toolchain import nvcc

pytestmark = pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
WIDE = {"block_N": 256, "stages": 4, "threads": 256}
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


@pytest.fixture
def speed(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_NVCC", str(tmp_path / "absent"))

    def speed(program, target="sm_90a", fast_math=True, **options):
        configs = {"tl.enable_fast_math": fast_math, **{f"tilec.{name}": value for name, value in options.items()}}
        return tilec.compile(program, target=target, pass_configs=configs).explain().speed

    return speed


@functools.cache
def built(target):
    return tilec.compile(gemm(256, 256, 512), target=target)


def test_the_limit_is_the_roofline(speed):
    large, thin = speed(gemm(4096, 4096, 4096, **WIDE)), speed(gemm(16, 14336, 4096, 16, 128, 128, 5))
    assert (large.limited_by, large.bound) == ("tensor cores", "tensor cores")
    assert large.limit_ms == pytest.approx(2 * 4096**3 / (132 * 4096 * 1.755e9) * 1e3)
    assert (thin.limited_by, thin.bound) == ("memory", "memory")
    assert thin.limit_ms == pytest.approx(2 * (14336 * 4096 + 16 * 4096 + 16 * 14336) / 4.3e12 * 1e3, rel=0.01)
    assert large.limit_ms < large.ms < 1.3 * large.limit_ms and thin.limit_ms < thin.ms


@pytest.mark.parametrize(
    ("program", "switch", "is_priced"),
    [
        (lambda: gemm(8192, 8192, 512, **WIDE), "persistent", True),
        (lambda: gemm(4096, 4096, 4096, **WIDE), "wgmma", True),
        (lambda: gemm(4096, 4096, 4096, **WIDE), "cache_hints", False),
        (lambda: attention(4, 16, 4096, 128, True), "guard_masks", True),
        sweep(lambda: attention(4, 16, 4096, 128, True), "rotate", True),
        sweep(lambda: attention(4, 16, 4096, 128, True), "tile_counter", False),
        sweep(lambda: gemm(8192, 8192, 512, **WIDE), "warp_stores", True),
        sweep(lambda: gemm(4096, 4096, 4096, **WIDE), "warp_specialize", True),
    ],
)
def test_a_decision_that_is_forced_off_is_named_first(speed, program, switch, is_priced):
    first, *others = speed(program(), **{switch: False}).findings
    assert first.topic == switch and f"{switch}=False" in first.advice and (first.gain is not None) == is_priced
    assert first.loc.file.endswith(("gemm.py", "attention.py")) and switch not in [other.topic for other in others]


def test_a_switch_that_changes_nothing_is_no_finding(speed):
    assert "rotate" not in [finding.topic for finding in speed(gemm(4096, 4096, 4096, **WIDE), rotate=False).findings]


def test_an_early_start_that_the_rule_declines_is_not_advised(speed):
    assert {finding.topic for finding in speed(gemm(128, 128, 128)).findings}.isdisjoint(
        ("dependent_launch", "persistent")
    )


def test_following_the_advice_gains_what_it_says(speed):
    """A longer loop would get more stages unasked."""
    shallow = speed(gemm(4096, 4096, 960, 128, 256, 64, 1, 256))
    first = shallow.findings[0]
    assert (first.topic, first.loc.line) == ("num_stages", line_of(gemm, "T.Pipelined("))
    deeper = speed(gemm(4096, 4096, 960, 128, 256, 64, int(first.advice.rpartition("=")[2]), 256))
    assert first.gain > 0.2 and deeper.ms == pytest.approx(shallow.ms * (1 - first.gain))


def test_a_grid_too_small_for_the_card_is_found(speed):
    first = next(finding for finding in speed(attention(1, 1, 512, 128, False)).findings if finding.is_upper_bound)
    assert first.cause == "only 4 of 132 SMs get a block" and first.gain > 0.5


def columns(pitch):
    @T.prim_func
    def sums(X: T.Tensor((4096, 128, 32), "float32"), Y: T.Tensor((4096, 128), "float32")):
        with T.Kernel(4096) as block:
            tile, total = T.alloc_shared((128, 32), "float32"), T.alloc_var("float32")
            T.annotate_layout({tile: T.Layout((128, 32), lambda i, j: i * pitch + j)})
            T.copy(X[block, :, :], tile)
            total = 0.0
            for step in T.serial(256):
                total += tile[T.get_thread_binding(), step * 7 % 32]
            Y[block, T.get_thread_binding()] = total

    return sums


def test_bank_conflicts_are_found_and_priced(speed):
    slow, padded = speed(columns(32)), speed(columns(33))
    assert (slow.findings[0].topic, slow.findings[0].loc.line) == ("banks", line_of(columns, "total +="))
    assert slow.ms > 2 * padded.ms and "banks" not in [finding.topic for finding in padded.findings]


def test_dynamic_sizes_are_given_or_said_to_be_assumed(speed):
    kernel = tilec.compile(gemm_dynamic(), target="sm_80")
    names = [size.name for size in kernel.prim_func.program.sizes]
    assumed, given = kernel.explain().speed, kernel.explain(**dict.fromkeys(names, 8192)).speed
    assert assumed.assumptions == tuple(f"{name}=4096" for name in names) and not given.assumptions
    assert given.limit_ms == pytest.approx(8 * assumed.limit_ms)
    for wrong, words in (({"size": 1}, "no dynamic size"), ({names[0]: -1}, "integer"), ({names[0]: "1"}, "integer")):
        with pytest.raises(tilec.ArgumentError, match=words):
            kernel.explain(**wrong)


@pytest.mark.parametrize(
    ("target", "role", "products"),
    # 128 x 128 x 64 over 4 warps by m16n8k16; over a warpgroup by m64n128k16; and by one thread's m128n128k16.
    [("sm_80", "all threads", 128), ("sm_90a", "consumer", 8), ("sm_100a", "issuer", 4)],
)
def test_a_hot_loop_has_the_instructions_of_its_gemm(target, role, products):
    explanation = built(target).explain()
    [facts], [details] = explanation.kernels, explanation.speed.kernels
    [loop] = [loop for loop in details.loops if "tensor core" in loop.units]
    assert (loop.role, loop.loc.line) == (role, line_of(gemm, "T.Pipelined("))
    assert loop.units["tensor core"] == products * loop.unrolled
    assert sum(sum(line.units.values()) for line in loop.lines) == loop.instructions
    assert loop.instructions < count_sass(built(target).get_sass()).total()
    assert max(loop.lines, key=lambda line: line.units.get("tensor core", 0)).loc.line == line_of(gemm, "T.gemm(")
    for each in facts.roles:
        budget, live = each.registers or facts.resources.registers, details.live_registers[each.name]
        assert 0 < live <= budget and (live > 64) == (each is facts.roles[0])
    for other in (loop for loop in details.loops if loop.role == "producer"):
        assert other.units["TMA"] == 2 * other.unrolled and "tensor core" not in other.units
    assert json.loads(explanation.to_json())["speed"]["kernels"][0]["live_registers"] == details.live_registers


def test_the_programs_own_roles_have_their_registers_but_no_timeline():
    [details] = tilec.compile(specialised_gemm(128, 256, 128), target="sm_90a").explain().speed.kernels
    assert details.live_registers["threads 0 to 255"] > 128 and details.live_registers["threads 256 to 383"] <= 40
    assert not details.timeline


def test_without_live_ranges_the_highest_register_stands_in(monkeypatch):
    exact, listing = built("sm_90a").explain().speed.kernels[0].live_registers, nvcc.listing

    def as_for_cuda_12(cubin, flag):
        if "life-range" in flag:
            raise tilec.ToolchainError("Cannot print life ranges as flow analysis is disabled")
        return listing(cubin, flag)

    monkeypatch.setattr(nvcc, "listing", as_for_cuda_12)
    explanation = built("sm_90a").explain()
    rough = explanation.speed.kernels[0].live_registers
    assert all(exact[role.name] <= rough[role.name] <= role.registers for role in explanation.kernels[0].roles)


def test_the_limit_counts_all_of_a_gemm_that_only_some_threads_run(speed):
    assert speed(specialised_gemm(4096, 4096, 4096)).limit_ms == speed(gemm(4096, 4096, 4096, **WIDE)).limit_ms


def test_a_load_that_starts_an_iteration_early_is_no_stall(speed):
    program = fp8_block_scaled(4096, 4096, 4096)
    early, late = speed(program), speed(program, early_loads=False)
    assert all(finding.gain < 0.1 for finding in early.findings if finding.topic == "stalls")  # but for the first
    assert late.findings[0].topic == "early_loads" and late.findings[0].gain > 0.1


def test_a_kernel_without_a_loop_is_counted_whole():
    kernel = tilec.compile(strided(2), target="sm_80")
    [[whole]] = [details.loops for details in kernel.explain().speed.kernels]
    opcodes = count_sass(kernel.get_sass())
    assert whole.is_whole_kernel and whole.instructions == opcodes.total() - 1  # a branch to itself ends every kernel
    assert whole.units["barrier"] >= opcodes["BAR"] > 0


def test_the_retries_of_a_wait_are_not_part_of_the_loop_around_it():
    successors = [(1,), (2,), (3, 5), (1, 4), (), (5, 6), (3,)]  # 5 polls, out of line, and 6 jumps back
    code = Function(tuple(Instruction("BRA", None, 0, 0, each) for each in successors))
    assert [sorted(loop.body) for loop in code.loops()] == [[1, 2, 3], [5]]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_in_the_timeline_a_stage_is_filled_before_it_is_read_and_read_before_it_is_refilled(speed, target):
    [details] = speed(gemm(256, 256, 512, stages=2), target).kernels
    rows = {row: list(bars) for row, bars in itertools.groupby(details.timeline, lambda bar: bar.row)}
    loads = [bar for bar in rows["loads"] if bar.loc.line == line_of(gemm, "T.copy(A[")]
    products = rows["tensor cores"]
    assert len(loads) == len(products) == 4 and ("producer" in rows) == (target != "sm_80")
    assert all(load.end <= product.start for load, product in zip(loads, products, strict=True))
    assert all(product.end <= load.start for product, load in zip(products, loads[2:], strict=False))
    assert all(a.end <= b.start for bars in rows.values() for a, b in itertools.pairwise(bars))
    assert rows["stores"][0].start >= products[-1].end


def test_the_text_opens_with_the_answer_and_folds_routine_decisions():
    explanation = built("sm_90a").explain()
    brief, whole = str(explanation), explanation.to_text(everything=True)
    assert re.match(r"[^\n]*\n\nSpeed\n +estimated time .*\n +limit .*\n +bound by .*\n(.+\n)+\nFindings\n", brief)
    assert re.search(r"taken +tma", whole) and not re.search(r"taken +tma", brief) and "Taken: " in brief
