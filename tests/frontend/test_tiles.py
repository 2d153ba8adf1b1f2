"""Copies, views, GEMMs and atomics."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec
import tilec.language as T
from tests.frontend.tracing import integers, poisoned, refused, run
from tilec.ir import stmt

pytestmark = pytest.mark.filterwarnings("error::tilec.TilecWarning")


def traced(body, a_shape=(2, 16, 3, 8), b_shape=(16, 8), dtype="float32"):
    """A kernel whose body is `body(A, B)`."""

    @T.prim_func
    def program(A: T.Tensor(a_shape, dtype), B: T.Tensor(b_shape, dtype)):
        with T.Kernel(1, threads=32):
            body(A, B)

    return program


def outcome(body, a_shape=(2, 16, 3, 8), b_shape=(16, 8)):
    a, b = integers(a_shape), np.zeros(b_shape, "float32")
    run(traced(body, a_shape, b_shape), a.copy(), b)
    return a, b


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment, T.alloc_local])
def test_slices_pair_up_and_points_span_the_last_dimensions(allocate):
    def body(A, B):
        tile, small = allocate((16, 8), "float16"), allocate((4, 8), "float32")
        T.copy(A[1, :, 2, :], tile)
        T.copy(tile, B)
        T.copy(A[0, 5, 1, 0], small)
        T.copy(small, B[14, 0])
        T.copy(A[0, 0, 0, -1], B[0, 0])

    a, b = outcome(body)
    expected = a[1, :, 2].copy()
    expected[14:], expected[0, 0] = a[0, 5, 1:], a[0, 0, 0, 7]
    assert_array_equal(b, expected)


def test_overhang_reads_the_safe_value():
    def body(A, B):
        T.annotate_safe_value({A: 5})
        T.copy(A[-2:14, 2:10], B)

    a, b = outcome(body, a_shape=(8, 8))
    assert_array_equal(b, np.pad(a[:, 2:], ((2, 6), (0, 2)), constant_values=5))


@pytest.mark.parametrize(("start", "count"), [(0, 0), (2, 5), (12, 9), (-3, 5)])
def test_run_time_extents_copy_that_much_and_stay_inside_the_tile(start, count):
    @T.prim_func
    def program(A: T.Tensor((16,)), B: T.Tensor((32,)), at: T.int32, n: T.int32):
        with T.Kernel(1):
            tile = T.alloc_shared(16, "float32")
            T.copy(A, tile)
            T.copy(tile[at : at + n], B[0:n])

    a, b = integers(16), poisoned(32)
    run(program, a, b, start, count)
    assert_array_equal(b, [a[start + k] if k < count and 0 <= start + k < 16 else np.nan for k in range(32)])


def test_overlapping_parts_are_read_before_they_are_written():
    def body(A, B):
        tile = T.alloc_shared((8, 8), "float32")
        T.copy(A, tile)
        T.copy(tile[0:7, :], tile[1:8, :])
        T.transpose(tile, tile)
        T.copy(tile, B)

    a, b = outcome(body, (8, 8), (8, 8))
    assert_array_equal(b, np.vstack([a[:1], a[:7]]).T)


def test_vectors_move_within_a_thread():
    def body(A, B):
        tx, own = T.get_thread_binding(), T.alloc_local(6, "float32")
        own[0:4] = A[tx, :]
        own[2:6] = own[0:4]
        own[1:2] = 7
        B[tx, :] = own

    a, b = outcome(body, (32, 4), (32, 6))
    assert_array_equal(b, np.column_stack([a[:, 0], np.full(32, 7), a]))


def test_the_side_nearer_the_registers_sets_the_size():
    def body(A, B):
        tile = T.alloc_shared((16, 8), "float32")
        T.copy(A[0, :, 0, :], tile)
        T.copy(tile, B[0:8, :])

    with pytest.warns(tilec.TilecWarning, match=r"\[16, 8\].*\[8, 8\]"):
        a, b = outcome(body)
    assert_array_equal(b, a[0, :, 0])


def test_a_point_on_the_wrong_axis_is_shown_its_slice():
    with pytest.warns(tilec.TilecWarning, match=r"Q\[0, .*bx \* 64.*:.*, 1, 0:32\]") as caught:

        @T.prim_func
        def program(Q: T.Tensor((1, 256, 4, 32))):
            with T.Kernel(4) as bx:
                T.copy(Q[0, bx * 64, 1, 0], T.alloc_shared((64, 32), "float32"))

    assert caught[0].filename == __file__


def test_copy_hints_reach_the_loop():
    program = traced(
        lambda A, B: T.copy(A[0, :, 0, :], B, coalesced_width=2, disable_tma=True, eviction_policy="evict_last")
    )
    [loop] = program.program.kernels[0].body
    assert (loop.shape, loop.max_vector, loop.allow_tma, loop.eviction) == ((16, 8), 2, False, "evict_last")


def test_im2col():
    size, stride, dilation, pad = 3, 2, 2, 1

    @T.prim_func
    def program(Image: T.Tensor((2, 8, 7, 5)), Patches: T.Tensor((32, 48))):
        with T.Kernel(2, 3) as (bx, by):
            tile = T.alloc_shared((16, 16), "float32")
            T.im2col(Image, tile, bx, by, size, stride, dilation, pad)
            T.copy(tile, Patches[bx * 16, by * 16])

    image, patches = integers((2, 8, 7, 5)), poisoned((32, 48))
    run(program, image, patches)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (5, 5), (1, 2))
    expected = np.moveaxis(windows[:, ::stride, ::stride, :, ::dilation, ::dilation], 3, -1).reshape(18, 45)
    assert_array_equal(patches, np.pad(expected, ((0, 14), (0, 3))))


def test_views_alias_in_row_major_order():
    def body(A, B):
        tile = T.alloc_shared((4, 8), "float32")
        T.copy(T.reshape(A, (4, 8)), tile)
        T.copy(T.view(tile, (8, 4), "int32"), T.Tensor((8, 4), "int32", B.data))

    a, b = outcome(body, (32,), (2, 16))
    assert_array_equal(b, a.reshape(2, 16))


def test_pointers_strides_and_old_style_handles():
    n, pitch = T.dynamic("n, pitch")

    @T.prim_func
    def program(Table: T.Tensor((2,), T.ptr), raw: T.ptr, handle: T.handle, Out: T.StridedTensor((2, n), (pitch, 1))):
        Bias = T.make_tensor(raw, (n,))
        Scale = T.match_buffer(handle, (n,))
        with T.Kernel(2) as bx:
            Row = T.make_tensor(Table[bx], (n,))
            for i in T.Parallel(n):
                Out[bx, i] = Row[i] * Scale[i] + Bias[i]

    first, second, bias, scale = (integers(5, seed=seed) for seed in range(4))
    table, out = np.array([first.ctypes.data, second.ctypes.data]), poisoned((2, 9))
    run(program, table, bias.ctypes.data, scale, out[:, :5], memory=[first, second, bias])
    assert_array_equal(out[:, :5], np.stack([first, second]) * scale + bias)


def test_a_layout_on_a_global_tensor_permutes_its_memory():
    def body(A, B):
        T.annotate_layout({B: T.Layout((16, 8), lambda i, j: [j, i])})
        T.copy(A[0:17, :], B[0:17, :])

    a, b = outcome(body, a_shape=(17, 8))
    assert_array_equal(b.reshape(8, 16), a[:16].T)


def test_layouts_reach_the_kernel():
    @T.prim_func
    def program():
        with T.Kernel(1, threads=32):
            swizzled, padded = T.alloc_shared((8, 64), "float16"), T.alloc_shared((8, 8), "float32")
            rows, pitch = T.alloc_fragment((32, 4), "float32"), 9
            by_row = T.Fragment((32, 4), lambda i, j: (i, j))
            T.annotate_layout({swizzled: tilec.layout.make_swizzled_layout(swizzled), rows: by_row})
            T.annotate_layout({padded: lambda i, j: i * pitch + j})
            for i, j in T.Parallel(32, 4, loop_layout=by_row):
                rows[i, j] = 0

    kernel = program.program.kernels[0]
    layouts = {buffer.name: layout for buffer, (layout, _) in kernel.layouts.items()}
    assert layouts["swizzled"].panel == 128
    assert layouts["padded"].formula([2, 3]).value == 21
    assert layouts["rows"] == kernel.body[0].layout and layouts["rows"].element(5, 3) == (5, 3)


def test_gemm_on_slices_with_a_run_time_clear():
    @T.prim_func
    def program(A: T.Tensor((2, 8, 16), "float16"), B: T.Tensor((24, 16), "float16"), C: T.Tensor((16, 24))):
        with T.Kernel(1):
            a, b = T.alloc_shared((2, 8, 16), "float16"), T.alloc_shared((24, 16), "float16")
            c = T.alloc_fragment((16, 24), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.fill(c, 99)
            for k in range(2):
                T.gemm(a[k, :, :], b[:, k * 8 : k * 8 + 8], c, True, True, clear_accum=k == 0)
            T.copy(c, C)

    a, b, c = integers((2, 8, 16), "float16"), integers((24, 16), "float16", 1), poisoned((16, 24))
    run(program, a, b, c)
    assert_array_equal(c, a.reshape(16, 16).T @ b.T)


def test_atomics_on_tiles_vectors_and_elements():
    @T.prim_func
    def program(A: T.Tensor((4, 8)), Sum: T.Tensor((6, 8)), Peak: T.Tensor((4, 8)), Old: T.Tensor((3, 4))):
        with T.Kernel(3, threads=32) as bx:
            tile = T.alloc_fragment((4, 8), "float32")
            T.copy(A, tile)
            T.atomic_add(Sum[1, 0], tile)
            T.atomic_add(Sum[0, :], A[0, 0])
            T.atomic_max(Peak, tile)
            if T.get_thread_binding() == 0:
                Old[bx, :] = T.atomic_addx4(Sum[5, 4], A[1, 0:4], return_prev=True)

    a, total, peak, old = integers((4, 8)), np.zeros((6, 8), "float32"), np.zeros((4, 8), "float32"), poisoned((3, 4))
    run(program, a, total, peak, old)
    assert_array_equal(total, 3 * np.vstack([np.full(8, a[0, 0]), a, np.r_[0, 0, 0, 0, a[1, :4]]]))
    assert_array_equal(peak, np.maximum(a, 0))
    assert_array_equal(old.sum(0), 3 * a[1, :4])


def test_print_shows_a_fragment_once(capsys):
    @T.macro
    def body(A, B):
        tile = T.alloc_fragment((2, 2), "int32")
        T.copy(A, tile)
        T.print(tile, msg="100% {odd}")

    a, _ = outcome(body, a_shape=(2, 2))
    lines = [f"100% {{odd}} block (0, 0, 0): tile[{i}, {j}] = {a[i, j]:.0f}" for i, j in np.ndindex(2, 2)]
    assert capsys.readouterr().out.splitlines() == lines


def test_an_external_call_declares_its_effects():
    def body(A, B):
        T.import_source("__device__ void twice(float* to, const float* from) { *to = 2 * *from; }")
        target = T.access_ptr(B[0, 0], "w")
        T.call_extern("twice", target, T.access_ptr(A[0, 0, 0, 0], "r"), dtype="handle")

    kernel = traced(body).program.kernels[0]
    assert [(use.buffer.name, use.mode) for use in stmt.accesses(kernel.body)] == [("B", "write"), ("A", "read")]
    assert "twice" in kernel.prelude[0]


def shared(*shape, dtype="float16"):
    return T.alloc_shared(shape, dtype)


def fragment(*shape, dtype="float32"):
    return T.alloc_fragment(shape, dtype)


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (lambda A, B: T.copy(B, shared(8, 16)), "equal shapes"),  # here
        (lambda A, B: T.copy(A[0, :, :, :], B), "as many dimensions"),  # here
        (lambda A, B: T.copy(B[0:16, :], shared(8, 8)), "larger than its destination"),  # here
        (lambda A, B: T.copy(fragment(8, 8), shared(8, 8)[4, 0]), "reaches outside"),  # here
        (lambda A, B: T.copy(B[0:16:2, :], shared(8, 8)), "step 2"),  # here
        (lambda A, B: T.copy(B, shared(16, 8), annotations={"fast": 1}), "'fast'"),  # here
        (lambda A, B: T.fill(shared(8)[4:12], 0), "extent 8"),  # here
        (lambda A, B: shared(8)[8], "extent 8"),  # here
        (lambda A, B: B[3], "2 dimensions"),  # here
        (lambda A, B: B[0, B[0, 0]], "must be an integer"),  # here
        (lambda A, B: shared(1) == 0, "as if it were one value"),  # here
        (lambda A, B: T.Not(B[0, :]), "T.any_of"),  # here
        (lambda A, B: B * 2, "T.Parallel"),  # here
        (lambda A, B: T.exp(B), "T.Parallel"),  # here
        (lambda A, B: shared(T.get_thread_binding()), "known at compile time"),  # here
        (lambda A, B: T.reshape(B, (16, 9)), "4608 bits"),  # here
        (lambda A, B: T.gemm(shared(16, 32), shared(8, 32), fragment(16, 8)), "transpose_B=True"),  # here
        (lambda A, B: T.gemm(shared(16, 32), shared(24, 8), fragment(16, 8)), "[K, N] = [24, 8]"),  # here
        (lambda A, B: T.gemm(shared(16, 16), shared(16, 8), shared(16, 8)), "T.alloc_fragment"),  # here
        (lambda A, B: T.gemm(B, shared(8, 8), fragment(16, 8)), "global buffer `B`"),  # here
        (lambda A, B: T.gemm(shared(16, 8), fragment(8, 8), fragment(16, 8)), "cannot multiply"),  # here
        (lambda A, B: T.gemm(shared(8, 8), shared(8, 8), fragment(8, 8, dtype="int32")), "accumulates"),  # here
        (lambda A, B: T.atomic_add(fragment(16, 8), B), "destination comes first"),  # here
        (lambda A, B: T.atomic_load(B[0, 0], "release"), "'acquire'"),  # here
        (lambda A, B: T.reduce_sum(fragment(4, 8), fragment(8)), "gives the shape [4]"),  # here
        (lambda A, B: T.reduce_sum(fragment(4, 8), fragment(4), dim=2), "dim=2"),  # here
        (lambda A, B: T.annotate_layout({shared(4, 4): lambda i, j: i + j}), "one place"),  # here
        (lambda A, B: T.sync_threads(1, 64), "has 32"),  # here
    ],
)
def test_refusals(body, phrase):
    with pytest.raises(tilec.ProgramError) as caught:
        traced(body)
    assert phrase in str(caught.value) and "# here" in str(caught.value)


def test_a_gemm_inside_a_parallel_loop_is_refused():
    with refused("inside T.Parallel"):

        @T.prim_func
        def program():
            with T.Kernel(1):
                for _ in T.Parallel(4):
                    T.gemm(shared(16, 16), shared(16, 16), fragment(16, 16))  # here
