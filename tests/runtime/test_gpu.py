from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilec
from tests.runtime.programs import axpy, axpy_kernel, gemm_kernel, integers

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
X, Y = integers(8, 64), integers(8, 64, seed=1)
DELAY = 100_000_000  # cycles


def cuda(*arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


def assert_equal(tensor, array):
    np.testing.assert_array_equal(tensor.cpu().numpy(), array)


def test_a_launch_waits_its_turn_on_the_current_stream():
    kernel, (x, y) = axpy_kernel(), cuda(X, Y)
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            late = torch.full_like(x, np.nan)
            torch.cuda._sleep(DELAY)
            late.copy_(x)
            assert_equal(kernel(late, y, 2.0), 2 * X + Y)


def test_a_first_call_may_be_captured_in_a_graph():
    fresh = tilec.compile(axpy(), out_idx=-1, compile_flags="-maxrregcount=72")  # a build that nothing has loaded
    (x, y), graph = cuda(X, Y), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fresh(fresh(x, y, 2.0), y, 2.0)
    for scale in (1, 3):
        x.copy_(*cuda(scale * X))
        graph.replay()
        assert_equal(out, 4 * scale * X + 3 * Y)


def test_launches_that_overlap_still_see_each_others_results():
    b = np.eye(64, 128, dtype="float16")
    a, on_card = cuda(np.zeros((72, 128), "float16"), b)
    results = [torch.empty(72, 64, dtype=torch.float16, device="cuda") for _ in range(20)]
    for value, c in enumerate(results):
        gemm_kernel()(a.fill_(value), on_card, c)
    for value, c in enumerate(results):
        assert_equal(c, np.full((72, 64), value))


def test_threads_share_a_kernel():
    kernel, (x, y) = tilec.compile(axpy()), cuda(X, Y)
    outs = [torch.full_like(x, np.nan) for _ in range(64)]
    for round_ in range(2):  # new threads, which have no context, meet a cold launcher and then a warm one
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda i: kernel(x, y, float(i % 4 + round_ * (i % 2)), outs[i]), range(64)))
        for i, out in enumerate(outs):
            assert_equal(out, (i % 4 + round_ * (i % 2)) * X + Y)


def test_cupy_arrays_run_on_cupys_stream_and_mix_with_torch():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.asarray(X), cupy.asarray(Y)
        out = axpy_kernel()(x * 2, y, 2.0)
        assert isinstance(out, cupy.ndarray)
        np.testing.assert_array_equal(out.get(), 4 * X + Y)
        assert_equal(axpy_kernel()(*cuda(X), y * 3, 1.0), X + 3 * Y)


def test_misaligned_views_alternate_with_aligned_ones():
    a, b = integers(72, 128, dtype="float16"), integers(64, 128, dtype="float16")
    for offset in (0, 1, 4, 0):
        shifted = cuda(np.concatenate([np.zeros(offset, "float16"), a.ravel()]))[0][offset:].view(a.shape)
        on_card, c = cuda(b, np.full((72, 64), np.nan, "float16"))
        gemm_kernel()(shifted, on_card, c)
        assert_equal(c, a.astype("float32") @ b.astype("float32").T)


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(tilec.ArgumentError, match="`X` is on cuda:0 and `Y` is on the CPU"):
        axpy_kernel()(*cuda(X), torch.from_numpy(Y), 1.0)


@pytest.mark.parametrize("backend", ["event", "cupti", "cudagraph"])
def test_every_backend_of_do_bench_tells_long_from_short(backend):
    short, long = (
        tilec.profiler.do_bench(lambda: torch.cuda._sleep(cycles), 2, 20, backend=backend, return_mode="median")
        for cycles in (100_000, 2_000_000)
    )
    assert 0 < 5 * short < long
