"""The emitters of single mma.sync and wgmma instructions."""

import importlib

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.atom_gemm import mma_gemm, wgmma_gemm
from tests.checking import Draw, product, refused
from tests.explicit.support import gives
from tilec import intrinsics
from tilec.intrinsics import TensorCoreIntrinEmitter as Mma
from tilec.intrinsics import WGMMATensorCoreIntrinEmitter as Wgmma


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def operands(m, n, k, dtype="float16", a_transposed=False, b_transposed=True):
    """A and B as they are stored, and their product."""
    draw = Draw()
    a, b = (draw.integers(*shape, dtype=dtype, low=-2 * (dtype != "uint8"), high=2) for shape in ((m, k), (k, n)))
    return [a.T.copy() if a_transposed else a, b.T.copy() if b_transposed else b], product(a, b)


def test_the_mma_example(run, target, no_slow_paths):
    kernel = gives(run, mma_gemm(72, 88, 136), *operands(72, 88, 136), target=target)
    assert "ldmatrix" in kernel.get_kernel_source()


def test_the_wgmma_example(run, no_slow_paths):
    gives(run, wgmma_gemm(136, 72, 136), *operands(136, 72, 136))


def one_tile(emitter, multiply, threads=None):
    """A kernel that loads both tiles, and leaves the rest to `multiply(a, b, C)`."""
    m, n = emitter.block_row_warps * emitter.warp_row_tiles, emitter.block_col_warps * emitter.warp_col_tiles
    inputs, expected = operands(m, n, emitter.chunk, emitter.a_dtype, emitter.a_transposed, emitter.b_transposed)

    @T.prim_func
    def kernel(
        A: T.Tensor(inputs[0].shape, emitter.a_dtype),
        B: T.Tensor(inputs[1].shape, emitter.b_dtype),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=threads or emitter.threads):
            a, b = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
            T.copy(A, a)
            T.copy(B, b)
            multiply(a, b, C)

    return kernel, inputs, expected


@pytest.mark.parametrize(
    ("dtype", "accumulator", "transposes", "tile", "is_m_first"),
    [
        ("float16", "float16", (True, False), (32, 24, 32), True),
        ("float16", "float32", (False, True), (16, 16, 8), False),
        ("int8", "int32", (False, False), (16, 32, 64), False),
        ("float64", "float64", (False, True), (16, 8, 8), False),
        swept("bfloat16", "float32", (True, True), (48, 16, 48), False),
        swept("float32", "float32", (True, False), (16, 16, 16), True),
        swept("float32", "float32", (False, True), (16, 16, 4), True),
        swept("float8_e5m2", "float32", (False, True), (16, 16, 32), False),
        swept("uint8", "int32", (False, True), (16, 8, 16), False),
    ],
)
def test_mma_on_local_arrays(run, dtype, accumulator, transposes, tile, is_m_first):
    e = Mma(dtype, dtype, accumulator, *transposes, 2, 3, *tile, is_m_first=is_m_first)

    @T.macro
    def multiply(a, b, C):
        x, y = T.alloc_local(e.warp_rows * e.local_size_a, dtype), T.alloc_local(e.warp_cols * e.local_size_b, dtype)
        acc = T.alloc_local(e.warp_rows * e.warp_cols * e.local_size_out, accumulator)
        atoms = T.alloc_shared((2 * e.warp_rows, 3 * e.warp_cols, e.micro_size_x, e.micro_size_y), "float32")
        T.clear(acc)
        for k in T.serial(e.chunk // e.micro_size_k):
            e.ldmatrix_a(x, a, k)
            e.ldmatrix_b(y, b, k)
            e.mma(x, y, acc, k)
        e.stmatrix(acc, atoms)
        for i, j in T.Parallel(*C.shape):
            C[i, j] = atoms[i // e.micro_size_x, j // e.micro_size_y, i % e.micro_size_x, j % e.micro_size_y]

    gives(run, *one_tile(e, multiply))


def test_groups_of_warps_share_k_and_number_their_own_threads(run):
    (a, b), expected = operands(32, 16, 64)

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float16"), B: T.Tensor(b.shape, "float16"), C: T.Tensor((32, 16), "float32")):
        with T.Kernel(1, threads=(64, 2)):
            thread, part, _ = T.get_thread_bindings()
            e = Mma("float16", "float16", "float32", False, True, 2, 1, 16, 16, 32, reduce_k=2, thread_var=thread)
            x, y, acc = T.alloc_local(8, "float16"), T.alloc_local(8, "float16"), T.alloc_local(8, "float32")
            tile, parts = T.alloc_shared(a.shape, "float16"), T.alloc_shared((2, 32, 16), "float32")
            with T.attr("default", "async_scope", 1):
                T.copy(A, tile)
            T.clear(acc)
            for k in T.serial(2):
                e.ldmatrix_a(x, tile, k, part)
                e.ldmatrix_b(y, B, k, part)
                e.mma(x, y, acc)
            e.stmatrix(acc, parts[part, :, :])
            for i, j in T.Parallel(32, 16):
                C[i, j] = parts[0, i, j] + parts[1, i, j]

    gives(run, kernel, [a, b], expected, target="sm_80")


def on_fragments(e, layout=None):
    @T.macro
    def multiply(a, b, C):
        x, y = T.alloc_fragment(a.shape, a.dtype), T.alloc_fragment(b.shape, b.dtype)
        acc = T.alloc_fragment(C.shape, "float32")
        T.annotate_layout({x: e.make_mma_load_layout(x, "A"), y: e.make_mma_load_layout(y, "B")})
        if layout:
            T.annotate_layout({acc: layout(e.make_mma_store_layout(acc))})
        T.copy(a, x)
        T.copy(b, y)
        T.clear(acc)
        for k in T.serial(e.chunk // e.micro_size_k):
            e.mma(x, y, acc, k)
        T.copy(acc, C)

    return multiply


def test_mma_on_fragments_of_only_some_threads(run):
    e = Mma("float16", "float16", "float32", False, False, 2, 1, 32, 16, 32)
    gives(run, *one_tile(e, on_fragments(e), threads=96))


def test_a_layout_without_a_regular_pattern_is_honoured_under_atoms(run):
    e = Mma("float16", "float16", "float32", False, True, 2, 1, 16, 16, 16)

    def twisted(usual):
        """What the atoms compute for (i, j ^ i % 8) is called (i, j)."""
        return T.Fragment(
            (32, 16), lambda i, j: (*usual.map_forward_thread([i, j ^ i % 8]), *usual.map_forward_index([i, j ^ i % 8]))
        )

    program, inputs, expected = one_tile(e, on_fragments(e, twisted))
    i, j = np.indices(expected.shape)
    gives(run, program, inputs, expected[i, j ^ i % 8])


def whole_wgmma(e, in_registers=False, **options):
    @T.macro
    def multiply(a, b, C):
        acc = T.alloc_fragment(C.shape, e.accum_dtype)
        T.fill(acc, 1)
        if in_registers:
            held = T.alloc_fragment(a.shape, a.dtype)
            T.copy(a, held)
        e.wgmma(held if in_registers else a, b, acc, **options)
        T.copy(acc, C)

    return multiply


@pytest.mark.parametrize(
    ("dtype", "accumulator", "transposes", "warps", "tile", "in_registers", "scales"),
    [
        ("float16", "float16", (True, False), (8, 1), (32, 96, 32), False, (-1, 1)),
        ("bfloat16", "float32", (False, False), (4, 2), (32, 24, 48), True, (1, -1)),
        ("float32", "float32", (False, True), (4, 1), (16, 32, 72), False, (-1, -1)),
        ("float8_e4m3fn", "float32", (False, True), (4, 2), (16, 16, 256), False, (1, -1)),
        ("int8", "int32", (False, True), (4, 1), (16, 48, 64), True, (1, 1)),
        swept("float8_e5m2", "float16", (False, True), (4, 1), (16, 8, 32), True, (-1, 1)),
        swept("float32", "float32", (False, True), (8, 1), (32, 16, 16), True, (1, 1)),
        swept("float16", "float32", (True, True), (4, 1), (16, 272, 16), True, (1, 1)),
    ],
)
def test_wgmma_forms(run, no_slow_paths, dtype, accumulator, transposes, warps, tile, in_registers, scales):
    e = Wgmma(dtype, dtype, accumulator, *transposes, *warps, *tile)
    program, inputs, expected = one_tile(e, whole_wgmma(e, in_registers, scale_a=scales[0], scale_b=scales[1]))
    gives(run, program, inputs, 1 + scales[0] * scales[1] * expected)


@pytest.mark.parametrize("n", [n if n == 232 else swept(n) for n in range(8, 257, 8)])
def test_a_wgmma_atom_takes_every_legal_width(run, n):
    e = Wgmma("float16", "float16", "float32", False, n % 16 == 8, 4, 1, 16, n, 32, inst_n=n)
    kernel = gives(run, *one_tile(e, whole_wgmma(e, clear_accum=True)))
    assert f"m64n{n}k16" in kernel.get_kernel_source()


def test_descriptors_of_slices_step_across_panels(run):
    e = Wgmma("float16", "float16", "float32", False, False, 4, 1, 16, 32, 64)
    (a, b), _ = operands(72, 128, 128, b_transposed=False)

    @T.prim_func
    def kernel(A: T.Tensor(a.shape, "float16"), B: T.Tensor(b.shape, "float16"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1):
            x, y = T.alloc_shared((2, *a.shape), "float16"), T.alloc_shared(b.shape, "float16")
            acc = T.alloc_fragment(C.shape, "float32")
            T.copy(A, x[1, :, :])
            T.copy(B, y)
            e.wgmma(x[1, 8:, 48:112], y[16:80, 96:], acc, clear_accum=True)
            T.copy(acc, C)

    gives(run, kernel, [a, b], product(a[8:, 48:112], b[16:80, 96:]))


def test_a_descriptor_from_raw_fields(run):
    e = Wgmma("float16", "float16", "float32", False, True, 4, 1, 16, 16, 32)
    # 8 x 8 matrices lie side by side along K, which is none of the compiler's own layouts.
    cores = intrinsics.DescriptorParams(intrinsics.SwizzleMode.NONE, 8, 32, is_k_major=True)

    @T.macro
    def multiply(a, b, C):
        T.annotate_layout({tile: lambda i, k: (i // 8, k // 8, i % 8, k % 8) for tile in (a, b)})
        acc, x, y = T.alloc_fragment(C.shape, "float32"), T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
        T.initialize_wgmma_descriptor(x, T.address_of(a[0, 0]), 0, 8, 32)
        T.initialize_wgmma_descriptor(y, T.address_of(b[0, 0]), 0, 8, 32)
        T.warpgroup_arrive()
        for k in T.unroll(2):
            e.wgmma_ss_atom(x, y, acc, 0, 0, 0, cores, cores, clear_accum=k == 0)
            T.increase_descriptor_offset(x, 256)
            T.increase_descriptor_offset(y, 256)
        T.warpgroup_commit_batch()
        T.warpgroup_wait(0)
        T.copy(acc, C)

    gives(run, *one_tile(e, multiply))


def test_the_emitters_describe_themselves_outside_a_kernel():
    e = Mma("int8", "int8", "int32", warp_row_tiles=32, warp_col_tiles=24, chunk=64)
    assert (e.micro_size_x, e.micro_size_y, e.micro_size_k, e.warp_rows, e.warp_cols) == (16, 8, 32, 2, 3)
    assert (e.local_size_a, e.local_size_b, e.local_size_out, e.threads) == (16, 8, 4, 128)
    e = Wgmma(block_row_warps=8, block_col_warps=1, warp_row_tiles=32, warp_col_tiles=272, chunk=48)
    assert (e.wgmma_inst_n, e.wgmma_num_inst_m, e.wgmma_num_inst_n, e.wgmma_num_k_atoms) == (16, 2, 17, 3)
    layout = e.make_mma_store_layout(np.empty((256, 272)))
    assert layout.map_forward_thread([64 * 3 + 16 * 2 + 9, 26]) == [32 * 6 + 4 * 1 + 1]
    assert layout.map_forward_index([64 * 3 + 16 * 2 + 9, 26]) == [(17 + 1) * 8 + 4 + 2]


def test_descriptor_fields_follow_the_layouts():
    e, found = Wgmma("float16", "float16", "float32", False, False, 4, 1, 16, 64, 32), []

    def describe(a, b, C):
        e._assign_a_shared_layout(tilec.layout.make_half_bank_swizzled_layout(a))
        found.extend([e.compute_wgmma_a_desc_params(a), e.compute_wgmma_b_desc_params(b)])

    one_tile(e, describe)
    fields = [(p.swizzle_mode.span, p.leading_byte_offset, p.stride_byte_offset, p.is_k_major) for p in found]
    assert fields == [(64, 1, 32, True), (128, 0, 64, False)]


def test_every_module_path_leads_to_its_emitter():
    emitters = {"mma": Mma, "wgmma": Wgmma, "tcgen05": intrinsics.TCGEN05TensorCoreIntrinEmitter}
    for kind, emitter in emitters.items():
        module = importlib.import_module(f"tilec.cuda.intrinsics.macro.{kind}_macro_generator")
        assert module.TensorCoreIntrinEmitter is emitter
        assert getattr(importlib.import_module("tilec.cuda.language.intrinsics"), emitter.__name__) is emitter
    for path in ("tilec.cuda.intrinsics", "tilec.intrinsics.mma_macro_generator"):
        assert importlib.import_module(path).TensorCoreIntrinEmitter is Mma


def test_what_no_instruction_does_is_refused_at_its_line():
    def wgmma_on(dtype, b_transposed, target="sm_90a", **options):
        e = Wgmma(dtype, dtype, "int32" if dtype == "int8" else "float32", False, b_transposed, 4, 1, 16, 32, 32)
        tilec.compile(one_tile(e, whole_wgmma(e, **options))[0], target=target)

    with refused("e.wgmma(", "transposes only 16-bit"):
        wgmma_on("float32", False)
    with refused("e.wgmma(", "integers by 1"):
        wgmma_on("int8", True, scale_a=-1)
    with refused("e.wgmma(", "sm_120a has no wgmma"):
        wgmma_on("float16", True, "sm_120a")
    with refused("Mma(", "multiple of the atom's 16"):
        Mma(warp_row_tiles=24)
    fp8 = Mma("float8_e5m2", "float8_e5m2", "float32", False, True, 1, 1, 16, 16, 32)
    with refused("e.mma(", "sm_80 has no mma.sync on float8_e5m2"):
        tilec.compile(one_tile(fp8, on_fragments(fp8))[0], target="sm_80")
    e = Mma("float16", "float16", "float32", warp_row_tiles=32, warp_col_tiles=16)
    with refused("e.ldmatrix_a(", "reaches element 15"):
        one_tile(e, lambda a, b, C: e.ldmatrix_a(T.alloc_local(8, "float16"), a, 0))
    with refused("T.annotate_layout(", "for 128 threads, does not fit"):
        tilec.compile(one_tile(e, T.macro(on_one_warp(on_fragments(e))))[0], target="sm_80")


def on_one_warp(multiply):
    def narrowed(a, b, C):
        if T.get_thread_binding() < 32:
            multiply(a, b, C)

    return narrowed


def test_the_interpreter_refuses_atoms_by_name():
    inputs, expected = operands(64, 64, 32)
    with refused("emitter.ldmatrix_a(", "interpreter cannot run an atom"):
        tilec.compile(mma_gemm(64, 64, 32), target="sm_80").interpret(*inputs, expected.astype("float32"))
