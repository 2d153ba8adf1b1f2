import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.runtime.programs import axpy, axpy_kernel, gemm_kernel, integers
from tilec.runtime import variants
from tilec.toolchain import tools

X, Y = integers(6, 64), integers(6, 64, seed=1)


@pytest.mark.parametrize("rows", [0, 1, 6, 16])
def test_one_kernel_serves_every_size(run, rows):
    x, y = integers(rows, 64), integers(rows, 64, seed=1)
    np.testing.assert_array_equal(run(axpy_kernel(), x, y, 2.0, exact=True), 2 * x + y, strict=True)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ((X, Y), r"takes 3 arguments \(X, Y, a\), but got 2"),
        ((X, Y, 1.0, X), r"(?s)but got 4.*returns `Out`"),
        ((X, Y.astype("float16"), 1.0), "`Y` must have dtype float32, but has float16"),
        ((X, Y.astype(">f4"), 1.0), "`Y` must have dtype float32, but has >f4"),
        ((X[0], Y, 1.0), r"`X` must have rank 2, \(rows, 64\), but is \(64,\)"),
        ((X, Y[:, :32].copy(), 1.0), r"`Y` must have shape \(6, 64\), but has \(6, 32\)"),
        ((X, Y[:5], 1.0), r"(?s)`Y` must have shape \(6, 64\).*rows = 6 from `X`"),
        ((X, np.asfortranarray(Y), 1.0), r"`Y` must have strides \(64, 1\), but has \(1, 6\)"),
        ((X, Y[::-1], 1.0), r"`Y` must have strides \(64, 1\), but has \(-64, 1\)"),
        ((None, Y, 1.0), "`X` must be a tensor, but is None"),
        ((X.tolist(), Y, 1.0), "`X` must be a tensor, but is list"),
        ((X, Y, "1"), "`a` must be a number of type float32, but is str"),
        ((X, np.zeros(6 * 256 + 1, "uint8")[1:].view("float32").reshape(6, 64), 1.0), "`Y` lies at .* not aligned"),
    ],
)
def test_a_bad_argument_is_refused_by_name(args, complaint):
    with pytest.raises(tilec.ArgumentError, match=complaint):
        axpy_kernel()(*args)


def test_the_stride_along_an_extent_of_one_does_not_matter():
    row = integers(3, 200)[1:2, :64]
    np.testing.assert_array_equal(axpy_kernel()(row, row, 1.0), 2 * row)


def test_a_read_only_array_may_be_read_but_not_written():
    frozen = X.copy()
    frozen.flags.writeable = False
    np.testing.assert_array_equal(axpy_kernel()(frozen, Y, 1.0), X + Y)
    with pytest.raises(tilec.ArgumentError, match="`Out` is read-only"):
        tilec.compile(axpy())(X, Y, 1.0, frozen)


def test_cpu_tensors_give_cpu_tensors_in_types_that_numpy_lacks():
    torch = pytest.importorskip("torch")
    x, y = (torch.from_numpy(array).bfloat16() for array in (X, Y))
    torch.testing.assert_close(axpy_kernel("bfloat16")(x.requires_grad_(), y, 3), 3 * x.detach() + y, rtol=0, atol=0)
    with pytest.raises(tilec.ArgumentError, match="`Y` is on meta"):
        axpy_kernel("bfloat16")(x, y.to("meta"), 3)


@pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
def test_a_misaligned_view_gets_a_variant_of_its_own(run, target):
    a, b = integers(72, 128, dtype="float16"), integers(64, 128, dtype="float16")
    for offset in (0, 1, 4):
        shifted = np.full(a.size + 8, np.nan, "float16")[offset : offset + a.size].reshape(a.shape)
        shifted[:] = a
        c = np.full((72, 64), np.nan, "float16")
        run(gemm_kernel(target), shifted, b, c, exact=True)
        np.testing.assert_array_equal(c, a.astype("float32") @ b.astype("float32").T)


def test_sizes_are_solved_from_formulas(run):
    n, m = T.dynamic("n, m")

    @T.prim_func
    def sizes(A: T.Tensor((n + m,), "int32"), B: T.Tensor((2 * n + 1,), "int32"), Out: T.Tensor((m + 2,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(m + 2):
                Out[i] = 100 * n + m

    kernel = tilec.compile(sizes, out_idx=[2])
    np.testing.assert_array_equal(run(kernel, np.zeros(10, "int32"), np.zeros(7, "int32")), [307] * 9)
    with pytest.raises(tilec.ArgumentError, match=r"(?s)`B` must have shape \(7,\), but has \(8,\).*n = 3"):
        kernel(np.zeros(10, "int32"), np.zeros(8, "int32"))
    with pytest.raises(tilec.ArgumentError, match="`m` is -2"):
        kernel(np.zeros(1, "int32"), np.zeros(7, "int32"))


def test_dynamic_strides_select_a_variant_by_their_divisor(run):
    pitch = T.dynamic("pitch")

    @T.prim_func
    def gather(A: T.StridedTensor((8, 32), (pitch, 1), "float16"), Out: T.Tensor((8, 32), "float16")):
        with T.Kernel(1, threads=32):
            T.copy(A, Out)

    kernel = tilec.compile(gather, out_idx=1)
    for width in (64, 36, 33):
        view = integers(8, width, dtype="float16")[:, :32]
        np.testing.assert_array_equal(run(kernel, view), view)


def test_untouched_tensors_scratch_pointers_and_several_outputs():
    @T.prim_func
    def mixed(
        Unused: T.Tensor((8,), "float32"),
        source: T.ptr,
        Halved: T.Tensor((64,), "float32"),
        Unwritten: T.Tensor((3,), "float32"),
    ):
        scratch = T.alloc_global((64,), "float32")
        with T.Kernel(1, threads=64):
            A = T.make_tensor(source, (64,), "float32")
            for i in T.Parallel(64):
                scratch[i] = A[63 - i]
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                Halved[i] = scratch[i] / 2

    kernel, a = tilec.compile(mixed, out_idx=[-1, 2]), X[0]
    for way in (kernel.simulate, kernel.interpret):
        for unwritten, halved in (way(None, a), way(None, a.ctypes.data, memory=[a])):
            np.testing.assert_array_equal(halved, a[::-1] / 2)
            assert np.isnan(unwritten).all()


def test_a_grid_beyond_the_limits_and_a_scalar_beyond_its_type_are_refused():
    @T.prim_func
    def tall(Out: T.Tensor((1,), "int32"), n: T.int32):
        with T.Kernel(1, n, threads=32):
            Out[0] = 1

    kernel, out = tilec.compile(tall), np.zeros(1, "int32")
    with pytest.raises(tilec.ArgumentError, match=r"\(1, 65536, 1\).*at most 65,535 blocks along y"):
        kernel(out, 65536)
    with pytest.raises(tilec.ArgumentError, match="`n` is 2147483648"):
        kernel(out, 2**31)
    with pytest.raises(tilec.ArgumentError, match=r"`n` must be a number of type int32, but is 1\.5"):
        kernel(out, 1.5)
    kernel(out, 0)
    assert out[0] == 0


def test_a_simulation_keeps_its_report():
    kernel = axpy_kernel()
    counts = []
    for rows in (4, 12):
        kernel.simulate(integers(rows, 64), integers(rows, 64), 1.0)
        counts.append(kernel.last_report.instructions)
        assert kernel.last_report.total.sectors >= 3 * rows * 64 * 4 // 32
    assert counts[1] == 3 * counts[0]


def test_the_interpreter_needs_no_nvcc(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_NVCC", str(tmp_path / "absent"))
    kernel = tilec.compile(axpy(), out_idx=-1)
    np.testing.assert_array_equal(kernel.interpret(X, Y, 2.0), 2 * X + Y)
    assert "__global__" in kernel.get_kernel_source()
    with pytest.raises(tools.MissingToolError, match="nvcc was not found"):
        kernel(X, Y, 2.0)


def test_what_a_kernel_exports_builds_by_itself(tmp_path):
    kernel = gemm_kernel("sm_90a")
    kernel.export_sources(tmp_path / "out/kernel.cu", tmp_path / "out/host.py")
    kernel.export_ptx(tmp_path / "kernel.ptx")
    kernel.export_sass(tmp_path / "kernel.sass")
    assert variants.build((tmp_path / "out/kernel.cu").read_text(), "sm_90a").usage.keys() == kernel.usage.keys()
    assert "def launch" in (tmp_path / "out/host.py").read_text()
    assert "wgmma.mma_async" in (tmp_path / "kernel.ptx").read_text()
    assert "HGMMA" in (tmp_path / "kernel.sass").read_text()
    assert [(param.name, param.shape) for param in kernel.params] == [
        ("A", (72, 128)),
        ("B", (64, 128)),
        ("C", (72, 64)),
    ]
