"""The GPU path, against the fake driver. test_fake_gpu.py runs this file in a process of its own."""

import functools
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilec
from examples.gemm import gemm
from tests.runtime.fake_driver import BLOCKS_PER_SM, CLUSTER, CONTEXTS, COOPERATIVE, DEPENDENT, SMS, FakeDriver
from tests.runtime.launches import launch_probe
from tests.runtime.programs import axpy, axpy_kernel, gemm_kernel, integers
from tests.test_tensor_map_updates import RAGGED, automatic, check_groups
from tilec.cli import main
from tilec.measuring import racing
from tilec.runtime import driver, functions, gpu
from tilec.runtime.kernel import JITKernel

torch = pytest.importorskip("torch")
fake = FakeDriver()
streams = {0: 0, 1: 0}
X, Y = integers(8, 64), integers(8, 64, seed=1)


class CudaTensor(torch.Tensor):
    """A CPU tensor that claims to be on a GPU. Views and results are plain tensors again."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def get_device(self):
        return self.card


def cuda(array, card=0, offset=0):
    host = fake.allocate(array.nbytes + offset)[offset:].view(array.dtype).reshape(array.shape)
    host[...] = array
    tensor = torch.from_numpy(host).as_subclass(CudaTensor)
    tensor.card = card
    return tensor


def empty_strided(shape, strides, dtype, device):
    return cuda(np.full(shape, np.nan, str(dtype).removeprefix("torch.")), device.index)


@pytest.fixture(scope="module", autouse=True)
def fake_gpu():
    """Not on import, which every run's search for doctests does."""
    fake.install()
    torch._C._cuda_getCurrentRawStream = streams.get
    torch.empty_strided = empty_strided


@pytest.fixture(autouse=True)
def fresh_thread_state():
    fake.contexts.stack[:] = [CONTEXTS[0]]
    streams.update({0: 0, 1: 0})
    yield
    assert fake.contexts.stack == [CONTEXTS[0]]


def test_a_repeated_call_skips_the_checks_and_still_sees_new_addresses_and_streams(monkeypatch):
    kernel = tilec.compile(axpy(), out_idx=-1)
    np.testing.assert_array_equal(kernel(cuda(X), cuda(Y), 2.0), 2 * X + Y)
    monkeypatch.setattr(kernel._signature, "bind", None)
    streams[0] = 0x7000_0000_1234
    np.testing.assert_array_equal(kernel(cuda(Y), cuda(X), 2.0), 2 * Y + X)
    assert [launch.stream for launch in fake.launches[-2:]] == [0, 0x7000_0000_1234]


def test_a_warm_launcher_refuses_all_that_a_cold_one_does():
    kernel, x = axpy_kernel(), cuda(X)
    kernel(x, x, 1.0)
    transposed = cuda(X.T.copy()).T.as_subclass(CudaTensor)
    transposed.card = 0
    count = len(fake.launches)
    for bad in (cuda(X[:4]), cuda(X.astype("int32")), transposed, cuda(X, card=1), torch.from_numpy(X), X, None):
        with pytest.raises(tilec.ArgumentError, match="`Y`"):
            kernel(x, bad, 1.0)
    with pytest.raises(tilec.ArgumentError, match="takes 3 arguments"):
        kernel(x, x)
    assert len(fake.launches) == count


def test_a_warm_launcher_sees_overlaps_and_lost_storage():
    kernel, whole = tilec.compile(axpy()), cuda(integers(9, 64))
    x, y = cuda(X), cuda(Y)

    def view(tensor):
        tensor = tensor.as_subclass(CudaTensor)
        tensor.card = 0
        return tensor

    kernel(x, y, 2.0, cuda(X))
    for times in (1, 2):
        kernel(x, y, 2.0, y)
        np.testing.assert_array_equal(y, 2 * times * X + Y)
    count = len(fake.launches)
    with pytest.raises(tilec.ArgumentError, match="`Y` and `Out` share memory"):
        kernel(x, view(whole[1:]), 2.0, view(whole[:-1]))
    freed = view(torch.ones(9, 64)[1:])
    freed.untyped_storage().resize_(0)
    shrunk = view(x.detach())  # as if a smaller storage had come to lie at the same address
    shrunk.untyped_storage = torch.ones(4).untyped_storage
    for lost in (freed, shrunk):
        with pytest.raises(tilec.ArgumentError, match=r"`X` needs 2,\d+ bytes of its storage"):
            kernel(lost, y, 2.0, y)
    assert len(fake.launches) == count


@pytest.mark.parametrize(("pitch", "is_large"), [(8720, False), (8736, True)])
def test_only_the_map_of_a_tensor_that_spans_128_kib_is_marked_as_large(monkeypatch, pitch, is_large):
    monkeypatch.setattr(fake, "marks_all_as_large", True)
    monkeypatch.setattr(fake, "capability", (10, 0))
    monkeypatch.setattr(driver, "device", functools.cache(driver.device.__wrapped__))
    made = tilec.TensorMap.from_arguments(1, 2, 0x1000, (64, 16), (pitch,), (64, 8))
    assert bool(bytes(made)[10] >> 5 & 1) == is_large


def test_the_driver_gets_machine_code_that_names_the_python_file(monkeypatch):
    loaded = []
    monkeypatch.setattr(gpu, "load_function", lambda *args: loaded.append(args[1]) or functions.load_function(*args))
    tilec.compile(axpy(), out_idx=-1)(cuda(X), cuda(Y), 1.0)
    assert axpy.__code__.co_filename.encode() in loaded[0]


def test_scalars_that_compare_equal_are_passed_as_given():
    x = cuda(X)
    for a in (0.0, -0.0, 3, 0.0):
        axpy_kernel()(x, x, a)
        assert struct.pack("<f", a) in fake.launches[-1].args


def test_an_empty_grid_is_not_launched():
    count, empty = len(fake.launches), cuda(X[:0])
    for _ in range(2):
        assert axpy_kernel()(empty, empty, 1.0).shape == (0, 64)
    assert len(fake.launches) == count


def test_a_launch_goes_to_the_tensors_card_from_any_thread():
    def launch(card):
        np.testing.assert_array_equal(axpy_kernel()(cuda(X, card), cuda(Y, card), 1.0), X + Y)
        return fake.launches[-1].device, fake.launches[-1].stream

    streams[1] = 77
    with ThreadPoolExecutor(1) as pool:  # its thread has no context
        for card in (0, 1, 1, 0):
            assert launch(card) == pool.submit(launch, card).result() == (card, streams[card])


def test_tensor_maps_follow_the_addresses_and_are_encoded_once(monkeypatch):
    monkeypatch.setattr(gpu, "_MOST_PREPARED", 1)
    kernel, b = gemm_kernel("sm_90a"), integers(64, 128, dtype="float16")
    inputs = [integers(72, 128, dtype="float16", seed=seed) for seed in range(3)]
    tensors = [cuda(a, offset=offset) for a, offset in zip(inputs, (0, 0, 2), strict=True)]
    on_card, c, counts = cuda(b), cuda(np.zeros((72, 64), "float16")), []
    for _ in range(2):
        for a, tensor in zip(inputs, tensors, strict=True):
            kernel(tensor, on_card, c.fill_(np.nan))
            np.testing.assert_array_equal(c, a.astype("float32") @ b.astype("float32").T)
        counts.append(fake.encoded_maps)
    assert counts[0] == counts[1] > 0
    assert fake.launches[-1].ptx != fake.launches[-2].ptx == kernel.get_ptx()


def test_a_kernel_may_overlap_its_predecessor_only_if_it_waits_for_it():
    for target in ("sm_80", "sm_90a"):
        gemm_kernel(target)(*(cuda(np.zeros(shape, "float16")) for shape in ((72, 128), (64, 128), (72, 64))))
        launch = fake.launches[-1]
        assert launch.attributes.get(DEPENDENT) == (1 if "griddepcontrol.wait" in launch.ptx else None)


@pytest.mark.parametrize(("cluster", "resident"), [(1, SMS * BLOCKS_PER_SM), (4, 4)])
def test_the_grid_follows_the_cards_room_which_is_asked_for_once(cluster, resident):
    kernel = launch_probe(cluster=cluster)
    fake.queries.clear()
    for _ in range(3):
        kernel(seen := cuda(np.zeros((8, 4), "int32")))
        assert seen[:, [0, 2]].tolist() == [[resident, block] for block in range(resident)] + [[0, 0]] * (8 - resident)
    assert fake.queries == ["clusters" if cluster > 1 else "blocks"]
    assert fake.launches[-1].attributes == ({CLUSTER: cluster} if cluster > 1 else {})


def test_a_cooperative_grid_must_fit():
    seen = cuda(np.zeros((8, 4), "int32"))
    launch_probe(blocks=6, cooperative=True)(seen)
    assert fake.launches[-1].attributes == {COOPERATIVE: 1}
    with pytest.raises(tilec.ResourceError, match=r"grid's 7 blocks .* only 6 at once"):
        launch_probe(blocks=7, cooperative=True)(seen)


def test_launches_that_may_overlap_never_share_a_counter(monkeypatch):
    monkeypatch.setattr(gpu, "load_function", functools.cache(functions.Function))
    monkeypatch.setattr(functions, "TILE_COUNTERS", 5)
    monkeypatch.setattr(fake, "capturing", {30})
    kernels, seen = [launch_probe(), launch_probe()], cuda(np.zeros((8, 4), "int32"))

    def slot(stream):
        streams[0] = stream
        kernels.reverse()  # both run one loaded module
        kernels[0](seen)
        return int(seen[0, 1])

    assert [slot(stream) for stream in (0, 10, 0, 30, 30, 10, 2, 20, 30, 40, 10)] == [
        0,
        1,
        0,
        2,
        3,
        1,
        -1,
        4,
        -1,
        -1,
        1,
    ]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(slot, 10).result() == 1
    fake.queries.clear()
    axpy_kernel()(cuda(X), cuda(Y), 1.0)
    assert not fake.queries


@pytest.mark.parametrize("target", ["sm_80", "sm_120a"])
def test_source_for_another_target_is_built_for_the_card(target):
    np.testing.assert_array_equal(axpy_kernel(target=target)(cuda(X), cuda(Y), 1.0), X + Y)
    assert ".target sm_90a" in fake.launches[-1].ptx


def test_a_card_that_lacks_a_feature_or_the_memory_says_so(monkeypatch):
    kernel = gemm_kernel("sm_90a")
    args = [cuda(np.zeros(shape, "float16")) for shape in ((72, 128), (64, 128), (72, 64))]
    cases = [
        ((8, 0), 163, tilec.DeviceError, r"(?s)Fake GPU \(sm_80\) cannot run this kernel.*compiled for sm_90a"),
        ((9, 0), 48, tilec.ResourceError, "a block on Fake GPU may have 49,152"),
    ]
    for capability, kib, kind, complaint in cases:
        monkeypatch.setattr(fake, "capability", capability)
        monkeypatch.setattr(fake, "shared_bytes", kib << 10)
        monkeypatch.setattr(driver, "device", functools.cache(driver.device.__wrapped__))
        with pytest.raises(kind, match=complaint):
            JITKernel(kernel.prim_func, kernel._signature, kernel._variants)(*args)


def test_any_dlpack_tensor_is_taken_and_told_the_stream():
    class Foreign:
        def __init__(self, array):
            self.array, self.streams = cuda(array).numpy(), []

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, *, stream):
            self.streams.append(stream)
            return self.array.__dlpack__()

    x = Foreign(X)
    for streams[0] in (0, 99):
        np.testing.assert_array_equal(axpy_kernel()(x, cuda(Y), 2.0), 2 * X + Y)
    assert x.streams == [1, 99]
    with pytest.raises(tilec.ArgumentError, match="`X` must have dtype float32, but has uint16"):
        axpy_kernel()(Foreign(X.astype("uint16")), cuda(Y), 2.0)


def test_the_run_fixture_uses_the_card(run, monkeypatch):
    monkeypatch.setenv("TILEC_TEST_BOTH", "1")
    count, banded = len(fake.launches), np.full((10, 64), np.nan, "float32")
    run(tilec.compile(axpy()), X, Y, 2.0, banded[1:-1], exact=True)
    np.testing.assert_array_equal(banded[1:-1], run(axpy_kernel(), X, Y, 2.0, exact=True))
    np.testing.assert_array_equal(banded[1:-1], 2 * X + Y)
    assert np.isnan(banded[[0, -1]]).all()
    assert len(fake.launches) == count + 2


def test_scratch_memory_holds_the_maps_of_a_grouped_gemm():
    count = len(fake.launches)
    check_groups(automatic(), RAGGED[:2])
    assert len(fake.launches) == count + 1


def test_the_demo_uses_the_card(capsys):
    assert main(["demo"]) == 0
    assert capsys.readouterr().out.count("ran on Fake GPU") == 2


def test_the_doctor_lists_the_cards_and_finds_an_old_driver(capsys, monkeypatch):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "runs CUDA 13.2" in report and report.count("Fake GPU, sm_90a, 3 SMs") == 2
    monkeypatch.setattr(fake, "version", 12080)
    monkeypatch.setattr("tilec.toolchain.tools.version", lambda nvcc: "13.0.88")
    monkeypatch.setattr("tilec.toolchain.tools.wheel_version", lambda name: "13.0.3")
    monkeypatch.setattr("torch.version.cuda", "13.0")
    assert main(["doctor"]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert [part.split()[0] for part in report.split("PROBLEM")[1:]] == ["cuda-bindings", "nvcc", "torch"]
    assert "runs CUDA 12.8" in report and "'cuda-bindings<13'" in report and "cuda-nvcc=12.9" in report


def test_a_profile_brings_the_timers_of_one_run_back_from_the_card():
    kernel = tilec.compile(gemm(128, 128, 320, stages=2), out_idx=-1, target="sm_80")
    on_card, simulated = tilec.profile(kernel), tilec.profile(kernel, simulate=True)
    assert on_card.device == "Fake GPU" and "not times" not in str(on_card)
    assert {(w.loc, w.what, w.count) for w in on_card.roles[0].waits} == {
        (w.loc, w.what, w.count) for w in simulated.roles[0].waits
    }


def test_a_race_gives_each_kernel_its_own_arguments_and_its_own_times(monkeypatch):
    class Timer:
        def rounds(self, contenders, arguments, budget):
            first, second = arguments.sets(2)
            assert first[0][0].data_ptr() != second[0][0].data_ptr()
            for contender in contenders:
                contender(*second)
            (a, b, c), (x, y, out) = (
                [np.asarray(tensor.as_subclass(torch.Tensor)) for tensor in args] for args in second
            )
            np.testing.assert_allclose(c, a.astype("f4") @ b.astype("f4").T, atol=1e-3)
            np.testing.assert_allclose(out, x.astype("f4") @ y.astype("f4").T, atol=1e-3)
            return [[1.0, 2.0, 3.0], [4.0, 4.0, 4.0]]

    class Span:
        def __init__(self, array):
            self.array = racing.span_of(array)

        def clone(self):
            return self

        def as_strided(self, shape, strides):
            return cuda(np.lib.stride_tricks.as_strided(self.array, shape, [n * self.array.itemsize for n in strides]))

    monkeypatch.setattr(racing, "GpuTimer", Timer)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(racing, "_upload", Span)
    a, b = (gemm(128, 128, k, dtype="float16", out_dtype="float32") for k in (64, 128))
    difference = tilec.diff(a, b, time=True)
    first, second = difference.timings
    assert (first.seconds, first.noise, first.flops, second.flops) == (2e-3, 0.25, 2 * 128 * 128 * 64, 2 * 128**3)
    assert first.nbytes == 2 * 128 * 64 * 2 + 128 * 128 * 4
    assert "b takes 2.000 times as long as a." in str(difference) and "Time on Fake GPU" in difference.to_html()
    assert "TFLOP/s" in str(first)
