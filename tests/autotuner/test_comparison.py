"""No check accepts an element that is grossly wrong, and every one accepts rounding noise."""

import pytest

import tilec
import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from tests.autotuner.support import dawdle
from tilec.autotuner import set_autotune_inputs
from tilec.measuring import comparison as comparing
from tilec.measuring.comparison import Tolerance, compare

torch = pytest.importorskip("torch")
USUAL = Tolerance(0.01, 0.01, 0.01)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e3])
@pytest.mark.parametrize("tolerance", [USUAL, Tolerance(0.01, None, 0.01), Tolerance(0.05, 1e5, 0.5)])
def test_a_spoilt_row_is_found_at_any_scale(dtype, scale, tolerance, monkeypatch):
    monkeypatch.setattr(comparing, "_CHUNK", 5000)
    right = (normal(516, 16) * scale).to(dtype)
    assert compare(right.clone(), right, tolerance).at is None
    last = right[-1]
    for garbage in (0, -last, 2 * last, right[0], last + scale, 6e4, torch.nan, torch.inf):
        ours = right.clone()
        ours[-1] = garbage
        found = compare(ours, right, tolerance)
        assert found.is_gross and found.at[0] == 515, garbage


@pytest.mark.parametrize("scale", [1e-5, 1e-3])
def test_a_wide_atol_does_not_excuse_a_tiny_result(scale):
    right = normal(4096) * scale
    for ours in (0 * right, 2 * right, right.flip(0)):
        assert compare(ours, right, USUAL).is_gross
    assert compare(right * 1.02, right, USUAL).at is None


def test_filling_does_not_hide_garbage_beside_it():
    right = normal(64, 64) + torch.full((64, 64), -1e30).triu(-20)
    ours = right.clone()
    ours[63, 0] += 3
    assert compare(ours, right, USUAL).at == (63, 0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_float8_may_round_either_way_and_no_further(dtype):
    exact = normal(512, 64) * 10
    right, ours = exact.to(dtype), (exact * 1.0005).to(dtype)
    assert (found := compare(ours, right, USUAL)).at is None and found.count
    ours[-1] = 0
    assert compare(ours, right, Tolerance(4 * torch.finfo(dtype).eps, None, 0.01)).is_gross


@pytest.mark.parametrize(
    ("dtype", "right", "ours", "is_accepted"),
    [
        (torch.int32, 5000, 5001, False),
        (torch.int64, 2**60, 2**60 + 1, False),
        (torch.int8, 100, 101, True),
        (torch.int8, 100, 102, False),
        (torch.uint8, 1, 0, False),
        (torch.bool, True, False, False),
        (torch.float32, torch.inf, torch.inf, True),
        (torch.float32, torch.inf, -torch.inf, False),
        (torch.float32, torch.inf, 1, False),
        (torch.float32, torch.nan, torch.nan, True),
        (torch.float32, torch.nan, 1, False),
        (torch.float32, 1, 1.05, True),
        (torch.complex64, 1, 1 + 1j, False),
    ],
)
def test_one_element_of_a_thousand(dtype, right, ours, is_accepted):
    theirs = torch.full((1000,), right, dtype=dtype)
    (result := theirs.clone())[7] = ours
    assert (compare(result, theirs, USUAL).at is None) == is_accepted


def causal_attention(narrow):
    """Its first rows are far larger than the rest."""
    scores, values = normal(2048, 2048).half().float(), normal(2048, 64, seed=1)
    weights = (scores - scores.amax(1, keepdim=True)).exp().tril()
    return weights.to(narrow).float() @ values / weights.sum(1, keepdim=True)


def product(narrow, total=torch.float32):
    a, b = normal(128, 4096).to(narrow).float(), normal(4096, 128, seed=1).to(narrow).float()
    result = torch.zeros(128, 128, dtype=total)
    for k in range(0, 4096, 64):
        result += (a[:, k : k + 64] @ b[k : k + 64]).to(total)
    return result.float()


@pytest.mark.parametrize(
    "noisy",
    [
        lambda exact: causal_attention(exact or torch.bfloat16),
        lambda exact: causal_attention(exact or torch.float8_e4m3fn),
        lambda exact: product(exact or torch.float8_e4m3fn),
        lambda exact: product(exact or torch.float8_e5m2) * 1e-6,
        lambda exact: product(torch.float16, exact or torch.bfloat16),
        lambda exact: product(exact or torch.bfloat16).relu(),
        lambda exact: product(exact or torch.float16) * torch.logspace(-2, 2, 128),
        lambda exact: (normal(64, 4096) * 4).softmax(1).to(exact or torch.float16),
        lambda exact: normal(4096, seed=1 if exact else 0) * 1e-7,  # what is left of terms that cancel
        lambda exact: normal(4096) * (0 if exact else 1e-3),
    ],
)
def test_rounding_noise_is_never_gross(noisy):
    """With the least atol that 99.5% of the elements meet, and with a far wider one."""
    ours, right = noisy(None), noisy(torch.float32)
    least = ((ours - right).abs() - 0.01 * right.abs()).quantile(0.995).clamp_min(0).item()
    for atol in (least, 100 * least):
        assert compare(ours, right, Tolerance(0.01, atol, 0.01)).at is None


def stepper(flaw=None, delay=1, dtype="float32"):
    """Y = 2 X, and State gains X. A flaw touches the last of 256 elements."""

    @T.prim_func
    def step(X: T.Tensor((256,), dtype), State: T.Tensor((256,), dtype), Y: T.Tensor((256,), dtype)):
        with T.Kernel(1, threads=32):
            dawdle(20 * delay)
            for i in T.Parallel(256):
                if flaw != "unwritten" or i < 255:
                    Y[i] = T.if_then_else(flaw == "garbage" and i == 255, 1000, 2 * X[i])
                State[i] += T.if_then_else(flaw == "all state" or (flaw == "state" and i == 255), 1000, X[i])

    return step


def reference(x, state):
    state += x
    return 2 * x


def tune(*flaws, **options):
    configs = [{"flaw": flaw, "delay": 1 if flaw else 2 + n} for n, flaw in enumerate(flaws)]
    return tilec.autotune(configs=configs, rep=1, warmup=0, **options)(tilec.jit(stepper, out_idx=-1))()


@pytest.mark.parametrize("options", [{}, {"ref_prog": reference}])
def test_the_tuner_drops_each_flawed_candidate(card, options):
    tuning = tune(None, None, None, "garbage", "unwritten", "state", "all state", **options).tuning
    assert [each.config["flaw"] for each in tuning.candidates if each.status == "timed"] == [None] * 3


def test_a_flaw_that_all_share_is_an_error(card):
    with pytest.raises(tilec.TilecError, match=r"(?s)none of the 2.*`Y` is off in 1 .*`State` is off in 1 "):
        tune("garbage", "state", ref_prog=reference)


def test_an_output_that_holds_the_answer_does_not_hide_a_lazy_kernel(card):
    x = normal(256)
    tuner = tilec.autotune(flaw=["unwritten", None], rep=1, ref_prog=lambda x, state, y: (state + x, 2 * x))
    with set_autotune_inputs(x, x.clone(), 2 * x):
        tuning = tuner(tilec.jit(stepper))().tuning
    assert [(each.config["flaw"], each.status) for each in tuning.candidates] == [
        (None, "timed"),
        ("unwritten", "failed"),
    ]


def test_an_output_of_bools_is_poisoned_too(card):
    def signs(count):
        @T.prim_func
        def signs_kernel(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "bool")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(count):
                    Y[i] = X[i] > 2

        return signs_kernel

    tuner = tilec.autotune(count=[255, 256], rep=1, ref_prog=lambda x: x > 2)
    assert [each.status for each in tuner(tilec.jit(signs, out_idx=-1))().tuning.candidates] == ["timed", "failed"]


def test_a_majority_that_leaves_elements_out_does_not_win(card):
    with pytest.raises(tilec.TilecError, match=r"(?s)no majority.*never written"):
        tune("unwritten", "unwritten", None)


@pytest.mark.parametrize(
    ("flaw", "dtype"), [("garbage", "float32"), ("state", "float32"), ("unwritten", "float32"), ("unwritten", "int32")]
)
def test_assert_allclose_finds_each_flaw(flaw, dtype):
    """The right value of the last element is 0, which fresh memory often holds."""
    x = torch.arange(255, -1, -1, device="cuda" if torch.cuda.is_available() else "cpu").to(getattr(torch, dtype))
    profiler = tilec.compile(stepper(flaw, dtype=dtype), out_idx=-1).get_profiler()
    with pytest.raises(AssertionError, match=r"at \(255,\).*no rounding explains"):
        profiler.assert_allclose(reference, [x, x.clone()])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_real_kernels_pass_with_the_default_tolerances(dtype):
    def attend(*qkv):
        out = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True)
        return out.transpose(1, 2)

    for program, wanted in [
        (gemm(2048, 2048, 8192, dtype=dtype, out_dtype=dtype), lambda a, b: a @ b.T),
        (attention(1, 4, 8192, 128, True, dtype=dtype), attend),
    ]:
        kernel = tilec.compile(program, out_idx=-1)
        for supply in (tilec.TensorSupplyType.Auto, tilec.TensorSupplyType.Randn):
            kernel.get_profiler(supply).assert_allclose(wanted)
