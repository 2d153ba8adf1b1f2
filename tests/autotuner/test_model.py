"""The cost model: its counts against formulas, and its order where that is beyond doubt."""

import pytest

import tilec
import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from examples.softmax import softmax
from examples.specialised_gemm import specialised_gemm
from tests.autotuner.support import tuned
from tilec.autotuner import CostModel
from tilec.toolchain import nvcc

H200_FLOPS = 132 * 4096 * 1.755e9
pytestmark = pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")


@pytest.mark.parametrize("options", [{}, {"tilec.persistent": False}, {"tilec.warp_specialize": False}])
def test_a_gemms_work_is_counted_however_it_is_scheduled(options):
    m, n, k = 4096, 2048, 1024
    estimate = CostModel(gemm(m, n, k, 128, 256, 64, 4, 256), "sm_90a", options).estimate()
    assert estimate.tensor_ms == pytest.approx(2e3 * m * n * k / H200_FLOPS)
    assert estimate.l2_bytes == pytest.approx(2 * (m * k * n // 256 + n * k * m // 128 + m * n))
    assert estimate.memory_bytes == pytest.approx(2 * (m * k + n * k + m * n))
    assert (estimate.waves, estimate.blocks_per_sm) == (256 / 132, 1) and estimate.ms > estimate.tensor_ms


def test_multicast_spares_l2_and_not_the_memory():
    plain, paired = (
        CostModel(gemm(2048, 2048, 2048), "sm_90a", {"tilec.multicast": each}).estimate() for each in (False, True)
    )
    assert paired.memory_bytes == plain.memory_bytes and paired.l2_bytes < 0.8 * plain.l2_bytes


def test_iterations_that_depend_on_the_block_and_on_dynamic_sizes():
    model = CostModel(attention(T.dynamic("batch"), 8, T.dynamic("seq"), 128, True), "sm_90a")
    for batch, tiles in [(1, 8), (3, 64)]:
        flops = batch * 8 * tiles * (tiles + 1) / 2 * 4 * 128**3
        assert model.estimate(batch=batch, seq=128 * tiles).tensor_ms == pytest.approx(1e3 * flops / H200_FLOPS, 0.01)
    assert model.estimate(batch=0, seq=128).bound == "launch"
    with pytest.raises(tilec.ArgumentError, match="needs a value for seq"):
        model.estimate(batch=1)
    with pytest.raises(tilec.ProgramError, match="Did you mean seq"):
        model.estimate(batch=1, sq=1)


def test_a_kernel_without_gemms_is_bound_by_memory():
    estimate = CostModel(softmax(65536, 4096), "sm_90a", {"tl.enable_fast_math": True}).estimate()
    assert (estimate.bound, estimate.memory_bytes) == ("memory", 2**30)
    assert 1 < estimate.ms / (2**30 / 4.3e9) < 1.5


def test_a_kernel_that_is_scheduled_by_hand():
    assert CostModel(specialised_gemm(1024, 1024, 1024), "sm_90a").estimate().tensor_ms == pytest.approx(
        2e3 * 1024**3 / H200_FLOPS
    )


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
def test_large_tiles_suit_a_large_gemm_and_small_ones_a_small(target):
    large, small = (CostModel(gemm(T.dynamic("m"), T.dynamic("n"), 4096, side, side), target) for side in (128, 64))
    assert large.estimate(m=8192, n=8192).ms < small.estimate(m=8192, n=8192).ms
    assert large.estimate(m=256, n=256).ms > small.estimate(m=256, n=256).ms
    assert large.estimate(m=8192, n=8192).tensor_ms > 0
    with pytest.raises(tilec.ResourceError):
        CostModel(gemm(4096, 4096, 4096, 256, 256, 128, 8), target)


def test_a_ranking_needs_no_nvcc(no_card, monkeypatch):
    monkeypatch.setenv("TILEC_NVCC", "/nowhere/nvcc")
    with pytest.raises(tilec.ToolchainError):
        nvcc.build("", "sm_80")
    ranking = tuned({"delay": [9, 1, 5]}).rank(32)
    assert [each.config["delay"] for each in ranking.candidates] == [1, 5, 9]


def test_without_a_gpu_the_result_is_marked_as_an_estimate(no_card):
    best = tuned({"delay": [9, 1]})(32)
    assert (best.config, best.latency, best.tuning.is_estimate, best.tuning.path) == ({"delay": 1}, None, True, None)
    assert "ESTIMATE for sm_90a, nothing was timed: there is no GPU" in str(best.tuning)


def test_without_a_gpu_the_reference_is_checked_in_the_simulator(no_card):
    pytest.importorskip("torch")
    assert tuned([{"flaw": "wrong"}, {"delay": 5}], ref_prog=lambda a: 2 * a)(32).config == {"delay": 5}
