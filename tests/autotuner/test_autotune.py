"""The search, with a clock that the tests set: a kernel takes as long as its `mark` says."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tilec.autotuner import AutoTuner, search, set_autotune_inputs

torch = pytest.importorskip("torch")
MARKS = [{"mark": 3}, {"mark": 1}, {"mark": 2}]


def add_mark(n, mark=9, threads=32):
    """Adds 1 to A, in place, and returns `mark`."""

    @T.prim_func
    def add_mark_kernel(A: T.Tensor((n,), "float32"), Out: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(n):
                A[i] += 1
            Out[0] = mark

    return add_mark_kernel


def tuned(configs=MARKS, **options):
    return tilec.autotune(configs=configs, **options)(tilec.jit(add_mark, out_idx=-1))


@pytest.fixture
def timed(monkeypatch):
    times = []

    def do_bench(work, *budgets, **options):
        times.append(float(work()[0]))
        return times[-1]

    monkeypatch.setattr(search.timing, "do_bench", do_bench)
    monkeypatch.setattr(search, "_runs_on_gpu", lambda kernel, args: True)
    return times


def test_the_fastest_wins_once_for_each_set_of_arguments(timed):
    function = tuned()
    best = function(32)
    assert (best.config, best.latency, best.ref_latency) == ({"mark": 1}, 1.0, None)
    count = len(timed)
    assert function(n=32) is best and len(timed) == count
    assert function(64).params[0].shape == (64,) and len(timed) == 2 * count


def test_an_argument_can_be_left_out_of_the_key(timed):
    function = tuned(do_not_specialize=["n"])
    function(32)
    count = len(timed)
    other = function(64)
    assert (other.params[0].shape, other.config, len(timed)) == ((64,), {"mark": 1}, count)


def test_passing_a_tuned_parameter_turns_tuning_off(timed):
    function = tuned()
    assert function(32, 2)(np.zeros(32, "float32"))[0] == 2
    assert function(32, mark=9)(np.zeros(32, "float32"))[0] == 9 and not timed
    assert function(32).config == {"mark": 1}  # although 9 is the default


@pytest.mark.parametrize("zeros", [torch.zeros, lambda n: np.zeros(n, "float32")])
def test_trials_leave_the_users_tensors_alone(timed, zeros):
    a = zeros(32)
    with set_autotune_inputs(a):
        tuned()(32)
    assert timed and not a.any()


def test_an_eager_function_runs_once_on_the_callers_tensors(timed):
    @tilec.autotune(configs=lambda A: [*MARKS[::2], {"mark": 1, "pass_configs": {"tl.enable_fast_math": True}}])
    @tilec.jit
    def eager(A, mark=9):
        n = T.const("n")
        A: T.Tensor((n,), "float32")
        Out = T.empty((1,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                A[i] += 1
            Out[0] = mark
        return Out

    a = np.zeros(32, "float32")
    assert eager(a)[0] == 1
    np.testing.assert_array_equal(a, 1)
    assert "fast_math" in eager.compile(a).get_kernel_source()


def test_a_fast_but_wrong_config_is_dropped(timed, caplog):
    best = tuned(ref_prog=lambda a: torch.full((1,), 2.0, device=a.device))(32)
    assert (best.config, best.ref_latency) == ({"mark": 2}, 2.0)
    assert "drops {'mark': 1}: AssertionError" in caplog.text


def test_when_none_works_each_reason_is_given(timed):
    with pytest.raises(tilec.TilecError, match=r"(?s)none of the 2 configs.*4096.*\{'mark': 1\}: AssertionError"):
        tuned([{"threads": 4096}, {"mark": 1}], ref_prog=lambda a: a[:1] + 50)(32)


def test_off_the_gpu_the_first_that_works_is_taken():
    with set_autotune_inputs([np.zeros(32, "float32")]):
        best = tuned([{"threads": 4096}, *MARKS])(32)
    assert (best.config, best.latency) == ({"mark": 3}, None)


def test_a_dynamic_size_needs_real_inputs():
    with pytest.raises(ValueError, match="set_autotune_inputs"):
        tuned()(T.dynamic("n"))


@pytest.mark.parametrize(
    ("decorate", "complaint"),
    [
        (lambda: tuned([{"marks": 1}]), "'marks', which is no parameter of add_mark"),
        (lambda: tuned([]), "one or more dicts"),
        (lambda: tuned(do_not_specialize=["m"]), "'m', which is no parameter"),
        (lambda: tilec.autotune(configs=MARKS)(add_mark), "above @tilec.jit"),
        (lambda: AutoTuner(add_mark, MARKS).set_profile_args(warm=1), "unknown option 'warm'"),
    ],
)
def test_a_misuse_is_refused(decorate, complaint):
    with pytest.raises(tilec.ProgramError, match=complaint):
        decorate()


def test_the_tuner_without_a_decorator(timed):
    tuner = AutoTuner.from_kernel(lambda mark: add_mark(32, mark), MARKS).set_compile_args(out_idx=[-1])
    result = tuner.set_profile_args(
        supply_prog=lambda params: [torch.zeros(p.shape, dtype=p.dtype) for p in params]
    ).run()
    assert (result.config, result.latency) == ({"mark": 1}, 1.0)
    assert result.libcode == result.kernel.get_kernel_source()


@pytest.mark.gpu
def test_real_timing():
    best = tuned(warmup=1, rep=2, ref_prog=lambda a: a.new_full((1,), 2.0))(32)
    assert best.config == {"mark": 2} and best.latency > 0 and best.ref_latency > 0
