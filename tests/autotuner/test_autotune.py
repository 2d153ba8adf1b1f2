"""The decorator and the tuner, as TileLang's programs use them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.autotuner.support import DELAYS, Watcher, dawdle, double, tuned
from tilec.autotuner import AutoTuner, set_autotune_inputs

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("card")


def test_the_fastest_wins_once_for_each_set_of_arguments():
    function = tuned(executor=(watcher := Watcher()))
    best = function(32)
    assert (best.config, best.ref_latency, watcher.timings) == ({"delay": 1}, None, 3)
    assert [each.config["delay"] for each in best.tuning.candidates] == [1, 5, 9]
    assert best.latency == best.tuning.candidates[0].ms > 0
    assert function(n=32).config == best.config and function(32) is best and watcher.timings == 3
    assert function(64).params[0].shape == (64,) and watcher.timings == 6


def test_an_argument_can_be_left_out_of_the_key():
    watcher = Watcher()
    tuned(do_not_specialize=["n"], executor=watcher)(32)
    other = tuned(do_not_specialize=["n"], executor=watcher)(64)
    assert (other.params[0].shape, other.config, watcher.timings) == ((64,), {"delay": 1}, 3)


def test_passing_a_tuned_parameter_turns_tuning_off():
    function = tuned(executor=(watcher := Watcher()))
    assert "For(100)" in function(32, 5).prim_func.script()
    assert "For(180)" in function(32, delay=9).prim_func.script() and not watcher.timings


@pytest.mark.parametrize("zeros", [torch.zeros, lambda n: np.zeros(n, "float32")])
def test_trials_and_the_reference_leave_the_users_tensors_alone(zeros):
    def reference(a):
        a += 5
        return 2 * a - 10

    with set_autotune_inputs(a := zeros(32)):
        assert tuned(ref_prog=reference)(32).latency > 0
    assert not a.any()


def test_an_eager_function_runs_once_on_the_callers_tensors():
    @tilec.autotune(configs=lambda A: [DELAYS[0], {"delay": 1, "pass_configs": {"tl.enable_fast_math": True}}], rep=5)
    @tilec.jit
    def eager(A, delay=7):
        n = T.const("n")
        A: T.Tensor((n,), "float32")
        with T.Kernel(1, threads=32):
            dawdle(20 * delay)
            for i in T.Parallel(n):
                A[i] += 1

    eager(a := np.zeros(32, "float32"))
    np.testing.assert_array_equal(a, 1)
    assert "fast_math" in eager.compile(a).get_kernel_source()


def test_the_tuner_without_a_decorator():
    tuner = AutoTuner.from_kernel(lambda delay: double(32, delay), DELAYS).set_compile_args(out_idx=[-1])
    tuner.set_profile_args(supply_prog=lambda params: [torch.ones(p.shape, dtype=p.dtype) for p in params])
    result = tuner.run(warmup=0, rep=5)
    assert result.config == {"delay": 1} and result.latency > 0
    assert result.libcode == result.kernel.get_kernel_source()
    np.testing.assert_array_equal(result.kernel(np.ones(32, "float32")), 2)


@pytest.mark.parametrize(
    "wrap", [tilec.jit, lambda make, **options: lambda delay: tilec.compile(make(delay), **options)]
)
def test_the_tuner_takes_a_function_that_compiles(wrap):
    result = AutoTuner(wrap(lambda delay: double(32, delay), out_idx=-1), {"delay": [9, 1]}).run(warmup=0, rep=5)
    assert (result.config, result.kernel.out_idx) == ({"delay": 1}, [1])


def test_a_manual_check_decides():
    def check(ours, theirs):
        assert torch.allclose(ours[0], 1.5 * theirs[0]), "not thrice"

    best = tuned([{}, {"flaw": "wrong"}], ref_prog=lambda a: 2 * a, manual_check_prog=check)(32)
    assert best.config == {"flaw": "wrong"} and "not thrice" in best.tuning.candidates[1].reason


def test_made_up_scales_do_not_hide_a_wrong_candidate():
    def scaled(factor):
        @T.prim_func
        def scaled_kernel(Scales: T.Tensor((32,), "float8_e8m0fnu"), B: T.Tensor((32,), "float32")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(32):
                    B[i] = T.float32(Scales[i]) * factor

        return scaled_kernel

    def reference(scales):
        return torch.exp2(scales.view(torch.uint8).float() - 127)

    tuner = tilec.autotune(configs=[{"factor": 0}, {"factor": 1}], ref_prog=reference, executor=Watcher())
    best = tuner(tilec.jit(out_idx=[1])(scaled))()
    assert [each.config for each in best.tuning.candidates if each.ms] == [{"factor": 1}]


def test_inputs_that_cannot_be_made_up_are_asked_for():
    with pytest.raises(ValueError, match=r"(?s)`n`.*set_autotune_inputs"):
        tuned()(T.dynamic("n"))

    def gather(threads):
        @T.prim_func
        def gather_kernel(
            Where: T.Tensor((32,), "int32"), A: T.Tensor((32,), "float32"), B: T.Tensor((32,), "float32")
        ):
            with T.Kernel(1, threads=threads):
                for i in T.Parallel(32):
                    B[i] = A[Where[i]]

        return gather_kernel

    with pytest.raises(ValueError, match=r"(?s)`Where` says where.*set_autotune_inputs"):
        AutoTuner(gather, [{"threads": 32}]).run()


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda: tuned([{"delai": 1}]), "'delai', which is no parameter of double\n  Did you mean delay?"),
        (lambda: tuned({"thread": [32]}), "Did you mean threads?"),
        (lambda: tuned({"delay": [1]}, exhaustiv=True), "Did you mean exhaustive?"),
        (lambda: tuned(exhaustiv=True), "Did you mean exhaustive?"),
        (lambda: tuned({"persistant": [True]}), "Did you mean persistent?"),
        (lambda: tuned([]), "one or more dicts"),
        (lambda: tuned({"delay": []}), "empty: delay has no values"),
        (lambda: tuned({"delay": 3}), r"Write delay=\[3\]"),
        (lambda: tuned(where=lambda delay, n: delay > n)(32), "`where` rejects all of its 3"),
        (lambda: tuned(where=lambda dely: True)(32), "Did you mean delay?"),
        (lambda: tuned(buckets={"m": [0]}), "whole numbers above 0"),
        (lambda: tuned(buckets={"N": [64]})(T.dynamic("n")), "Did you mean n?"),
        (lambda: tuned(max_trials=0), "above 0"),
        (lambda: tuned(executor=3), "concurrent.futures.Executor"),
        (lambda: tuned(do_not_specialize=["m"]), "'m', which is no parameter"),
        (lambda: tilec.autotune(configs=DELAYS)(double), "above @tilec.jit"),
        (lambda: AutoTuner(double, DELAYS).set_profile_args(warm=1), "unknown option 'warm'\n  Did you mean warmup"),
    ],
)
def test_a_misuse_is_refused(use, complaint):
    with pytest.raises(tilec.ProgramError, match=complaint):
        use()


SCRIPT = """
import tilec, tilec.language as T
from tests.autotuner import support
tilec.autotuner.machine.this_machine = support.a_card
print("started")
factor = 2.0

@tilec.autotune(delay=[9, 1], ref_prog=lambda a: factor * a, results="tuned.json", rep=5, progress=True)
@tilec.jit(out_idx=-1)
def scale(n, delay):
    @T.prim_func
    def scale_kernel(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=32):
            support.dawdle(20 * delay)
            for i in T.Parallel(n):
                B[i] = A[i] * factor
    return scale_kernel

print(scale(32).config, scale(32).tuning.origin)
"""


def test_a_script_without_a_guard_runs_once_and_a_second_process_needs_no_trial(tmp_path):
    def run(name, text):
        (tmp_path / name).write_text(text)
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
        return subprocess.run([sys.executable, name], cwd=tmp_path, env=environment, capture_output=True, text=True)

    first = run("first.py", SCRIPT)
    assert first.stdout == "started\n{'delay': 1} timed\n", first.stderr
    assert "scale: timing" in first.stderr and "time, us" in first.stderr  # the bar and the table
    assert run("moved.py", "\n\n" + SCRIPT).stdout == "started\n{'delay': 1} stored\n"


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "event"])
def test_the_reference_is_timed_too(backend):
    best = tuned(ref_prog=lambda a: 2 * a, backend=backend, early_stop=True)(32)
    assert best.latency > 0 and best.ref_latency > 0


@pytest.mark.gpu
def test_a_graph_capture_uses_a_stored_result_or_is_refused():
    a = torch.ones(32, device="cuda")
    tuned()(32)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = tuned()(32)(a)
        with pytest.raises(tilec.DeviceError, match="being captured"):
            tuned()(64)
    graph.replay()
    assert (out == 2).all()
