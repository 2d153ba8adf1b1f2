"""Bad candidates, spaces, buckets and executors."""

import pickle

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.attention import attention
from examples.gemm import gemm
from tests.autotuner.support import Watcher, dawdle, tuned
from tilec.autotuner import set_autotune_inputs
from tilec.compiler import compile_program
from tilec.errors import DeviceError
from tilec.hardware.targets import TARGETS
from tilec.measuring.timers import Budget, SimulatorTimer
from tilec.runtime import driver, shipping

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("card")


def reasons(kernel):
    return {each.config.get("flaw"): each.reason for each in kernel.tuning.candidates if each.reason}


@pytest.mark.slow
def test_every_kind_of_bad_candidate_is_reported_and_harms_nothing(caplog):
    flaws = ["wrong", "nan", "lazy", "raise", "fault", "hang", *["crash"] * (not driver.is_available())]
    configs = [*({"flaw": flaw} for flaw in flaws), {"threads": 4096}, {"delay": 9}, {"delay": 5}]
    best = tuned(configs, timeout=3)(32)
    found = reasons(best)
    assert best.config == {"delay": 5} and found.keys() == {*flaws, None}
    assert "differs from 2 candidates that agree: `Out` is off in" in found["wrong"]
    assert "NaN in 32 of the 32 elements of `Out`" in found["nan"]
    assert "never written" in found["lazy"] and "ValueError: no such kernel" in found["raise"]
    assert "assert" in found["fault"].lower() and "did not end within 3 s" in found["hang"]
    assert "died" in found.get("crash", "died") and "not 4096" in found[None]
    assert "drops flaw=nan" in caplog.text


def test_a_reference_outweighs_a_majority():
    configs = [{"flaw": "wrong"}, {"flaw": "wrong", "delay": 5}, {"flaw": "lazy"}, {"delay": 9}]
    best = tuned(configs, ref_prog=lambda a: 2 * a, max_mismatched_ratio=0.6)(32)
    assert best.config == {"delay": 9}
    assert "differs from the reference" in reasons(best)["wrong"] and "never written" in reasons(best)["lazy"]


def test_two_that_differ_cannot_be_judged():
    with pytest.raises(tilec.TilecError, match=r"(?s)no majority.*flaw=wrong.*ref_prog"):
        tuned([{"delay": 5}, {"flaw": "wrong"}])(32)
    assert tuned([{"delay": 5}, {"flaw": "wrong"}], skip_check=True)(32).config == {"flaw": "wrong"}


def test_when_none_works_each_reason_is_given():
    with pytest.raises(tilec.TilecError, match=r"(?s)none of the 2 configs.*not 4096.*delay=1: it differs"):
        tuned([{"threads": 4096}, {"delay": 1}], ref_prog=lambda a: a + 50)(32)


def test_of_a_space_only_the_best_that_fit_are_built_and_timed():
    space = {"delay": [9, 5, 1], "spare": [1 << 20, 1], "rotate": [True, False]}
    best = tuned(space, max_trials=2, executor=(watcher := Watcher()))(32)
    statuses = [each.status for each in best.tuning.candidates]
    assert statuses == ["timed"] * 2 + ["estimated"] + ["unfit"] * 6 + ["duplicate"] * 3
    assert (watcher.builds, watcher.timings) == (2, 2)
    assert best.config == {"delay": 1, "spare": 1, "pass_configs": {"tilec.rotate": True}}
    tuned(space, exhaustive=True, executor=watcher)(32)
    assert watcher.timings == 3  # the narrower search's are kept
    tuned(max_trials=1, executor=watcher)(32)
    assert watcher.timings == 6  # a list is timed in full


def copier(m, rows):
    """Each block costs much, and so does each row of a block."""

    @T.prim_func
    def copy_kernel(A: T.Tensor((m, 32), "float32"), B: T.Tensor((m, 32), "float32")):
        with T.Kernel(T.ceildiv(m, rows), threads=32) as block:
            dawdle(20)
            for i in T.serial(rows):
                for j in T.Parallel(32):
                    B[block * rows + i, j] = A[block * rows + i, j]

    return copy_kernel


@pytest.mark.skipif(driver.is_available(), reason="a GPU runs the blocks side by side")
def test_each_bucket_gets_its_own_kernel():
    tune = tilec.autotune(rows=[1, 32], buckets={"m": [32, 1]}, executor=(watcher := Watcher()))
    kernel = tune(tilec.jit(copier, out_idx=-1))(T.dynamic("m"))
    for m, rows in [(1, 1), (2, 32), (32, 32), (40, 32)]:
        a = np.random.default_rng(m).random((m, 32), "float32")
        assert kernel.select(a) is kernel.for_sizes(m=m) and kernel.select(a).config == {"rows": rows}
        np.testing.assert_array_equal(kernel(a), a)
    assert watcher.timings == 4
    with pytest.raises(tilec.ArgumentError, match="must be a tensor"):
        kernel(None)


def test_an_eager_function_picks_its_bucket_with_no_trial():
    @tilec.autotune(threads=[32, 64], buckets={"m": [32, 128]}, executor=(watcher := Watcher()), rep=5)
    @tilec.jit
    def shifted(A, by: T.float32, threads):
        m = T.dynamic("m")
        A: T.Tensor((m,), "float32")
        B = T.empty((m,), "float32")
        with T.Kernel(T.ceildiv(m, 64), threads=threads) as block:
            for i in T.Parallel(64):
                B[block * 64 + i] = A[block * 64 + i] + by
        return B

    for m in (8, 100, 200, 8):
        np.testing.assert_array_equal(shifted(np.arange(m, dtype="float32"), 2.0), np.arange(m) + 2)
    assert watcher.timings == 4


@pytest.mark.slow
def test_a_dask_cluster_does_the_work_and_survives_a_hang():
    distributed = pytest.importorskip("distributed")
    wide = torch.randn(1 << 19)  # too large to travel with every task

    def head(delay):
        @T.prim_func
        def head_kernel(A: T.Tensor(wide.shape, "float32"), B: T.Tensor((32,), "float32")):
            with T.Kernel(1, threads=32):
                dawdle(delay)
                for i in T.Parallel(32):
                    B[i] = A[i]

        return head_kernel

    cluster = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.Client(**cluster) as client, set_autotune_inputs(wide):
        options = {"executor": client.get_executor(), "ref_prog": lambda a: a[:32], "timeout": 3, "rep": 5}
        best = tilec.autotune(delay=[200, 2_000_000_000, 20], **options)(tilec.jit(head, out_idx=-1))()
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 10
    assert [(x.config["delay"], x.status) for x in best.tuning.candidates] == [
        (20, "timed"), (200, "timed"), (2_000_000_000, "failed"),
    ]  # fmt: skip


def with_own_layout():
    @T.prim_func
    def turned(A: T.Tensor((32, 32), "float32"), B: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32, 32), "float32")
            T.annotate_layout({tile: tilec.Layout((32, 32), lambda i, j: [i, (i + j) % 32])})
            T.copy(A, tile)
            for i, j in T.Parallel(32, 32):
                B[i, j] = tile[j, i]

    return turned


@pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
@pytest.mark.parametrize(
    "make", [lambda: gemm(T.dynamic("m"), 256, 256), lambda: attention(1, 2, 512, 64, True), with_own_layout]
)
def test_a_shipped_program_compiles_to_the_same_source(make):
    program = make().program
    sources = [
        compile_program(each, TARGETS["sm_90a"]).source for each in (program, pickle.loads(shipping.dumps(program)))
    ]
    assert sources[0] == sources[1]


def test_the_simulator_refuses_to_time():
    with pytest.raises(DeviceError, match="cannot time"):
        SimulatorTimer().race([], None, Budget(0, 1))
