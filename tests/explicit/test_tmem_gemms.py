"""GEMMs into a program's own tensor memory: T.gemm, T.tcgen05_gemm, block scales and the atoms."""

import ml_dtypes
import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.block_scaled_gemm import block_scaled_gemm, pack_scales
from examples.tcgen05_gemm import tcgen05_gemm
from tests.checking import Draw, Out, check, product, wide
from tests.explicit.support import on_blackwell, poisoned
from tilec import layout, sim
from tilec.intrinsics import TCGEN05TensorCoreIntrinEmitter

pytestmark = pytest.mark.slow

BLACKWELL, SWEEP = "sm_100a", pytest.mark.sweep
SWIZZLES = {
    32: layout.make_quarter_bank_swizzled_layout,
    64: layout.make_half_bank_swizzled_layout,
    128: layout.make_full_bank_swizzled_layout,
}
WIDE_CHUNKS = "MN-major 32-bit, 128-byte swizzle of 32-byte atoms"


def operands(m, n, k, dtype, a_t=False, b_t=True):
    draw, low = Draw(), 0 if dtype == "uint8" else -3
    a, b = draw.integers(m, k, dtype=dtype, low=low), draw.integers(k, n, dtype=dtype, low=low)
    return [np.ascontiguousarray(a.T) if a_t else a, np.ascontiguousarray(b.T) if b_t else b], product(a, b)


def one_tile(m, n, k, dtype, total="float32", a_t=False, b_t=True, a_in="shared", swizzle=None, by_tma=False):
    a_shape, b_shape = (k, m) if a_t else (m, k), (n, k) if b_t else (k, n)

    @T.prim_func
    def kernel(A: T.Tensor(a_shape, dtype), B: T.Tensor(b_shape, dtype), C: T.Tensor((m, n), total)):
        with T.Kernel(1, threads=128):
            a, b = getattr(T, f"alloc_{a_in}")(a_shape, dtype), T.alloc_shared(b_shape, dtype)
            sums, loaded = T.alloc_tmem((m, n), total), T.alloc_barrier(128)
            if swizzle:
                T.annotate_layout({a: SWIZZLES[swizzle](a), b: SWIZZLES[swizzle](b)})
            T.copy(A, a)
            if by_tma:
                T.tma_copy(B, b, barrier=loaded)
                T.mbarrier_arrive(loaded)
                T.mbarrier_wait_parity(loaded, 0)
            else:
                T.copy(B, b)
            T.gemm(a, b, sums, a_t, b_t, clear_accum=True)
            T.copy(sums, C)

    return kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "options", "unwitnessed"),
    [
        ((128, 24, 48), "float16", {}, ()),
        ((64, 40, 32), "float16", {"total": "float16", "a_t": True, "b_t": False}, ()),
        ((192, 32, 32), "bfloat16", {"a_in": "tmem"}, ()),
        ((256, 48, 32), "bfloat16", {"a_in": "fragment", "b_t": False}, ()),
        ((128, 320, 16), "bfloat16", {"b_t": False}, ()),
        ((128, 32, 24), "float32", {"a_in": "tmem"}, ()),
        ((64, 96, 16), "float32", {"a_t": True, "b_t": False, "by_tma": True}, [WIDE_CHUNKS]),
        ((128, 48, 64), "float8_e4m3fn", {"a_t": True, "b_t": False, "total": "float16"}, ()),
        ((128, 32, 64), "float8_e5m2", {"a_in": "tmem"}, ()),
        ((64, 48, 96), "int8", {"total": "int32", "b_t": False}, ()),
        ((128, 16, 32), "uint8", {"total": "int32"}, ["i8: u8"]),
        ((32, 128, 32), "float16", {}, ["32 with .ws"]),
        *(
            pytest.param((128, 128, 128), dtype, {"swizzle": span, "a_t": flip, "b_t": not flip}, (), marks=marks)
            for dtype, marks in (("bfloat16", ()), ("float8_e4m3fn", SWEEP))
            for span in SWIZZLES
            for flip in (False, True)
        ),
    ],
)
def test_types_shapes_majors_and_swizzles(run, no_slow_paths, shape, dtype, options, unwitnessed):
    inputs, expected = operands(*shape, dtype, options.get("a_t", False), options.get("b_t", True))
    on_blackwell(
        run, one_tile(*shape, dtype, **options), inputs, expected, options.get("total", "float32"), unwitnessed
    )


def pipelined(multiply, steps, stages):
    @T.prim_func
    def kernel(
        A: T.Tensor((200, 32 * steps), "float16"), B: T.Tensor((40, 32 * steps), "float16"), C: T.Tensor((200, 40))
    ):
        with T.Kernel(2, threads=256) as row:
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((48, 32), "float16")
            sums, done = T.alloc_tmem((128, 48), "float32"), T.alloc_barrier(1)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(A[row * 128, step * 32], a)
                T.copy(B[0, step * 32], b)
                multiply(a, b, sums, step, done)
            T.copy(sums, C[row * 128, 0])

    return kernel


def plainly(a, b, sums, step, done):
    T.gemm(a, b, sums, transpose_B=True, clear_accum=step == 0)


def with_barrier(a, b, sums, step, done):
    T.gemm(a, b, sums, transpose_B=True, clear_accum=step == 0, mbar=done)
    T.mbarrier_wait_parity(done, step % 2)


def issued(a, b, sums, step, done):
    T.tcgen05_gemm(a, b, sums, transpose_B=True, clear_accum=step == 0, mbar=done)
    T.mbarrier_wait_parity(done, step % 2)


def committed_apart(a, b, sums, step, done):
    for k in list(range(0, 32, 16)):
        T.gemm(a[:, k : k + 16], b[:, k : k + 16], sums, transpose_B=True, clear_accum=step + k == 0, wg_wait=-1)
    T.tcgen05_mma_arrive(done)
    T.mbarrier_wait_parity(done, step % 2)


@pytest.mark.parametrize("multiply", [plainly, with_barrier, issued, committed_apart])
def test_a_pipelined_loop_refills_no_tile_that_an_mma_still_reads(run, multiply):
    kernel = on_blackwell(run, pipelined(multiply, 7, 3), *operands(200, 40, 224, "float16"))
    starts_early = any("iterations early" in remark.message for remark in kernel.remarks)
    is_slow = any(remark.verdict == "slow" for remark in kernel.remarks)
    assert (starts_early, is_slow) == (multiply is not committed_apart, multiply is committed_apart)


def test_the_interpreter_runs_gemms_into_tensor_memory_and_an_unset_one_starts_at_zero(run):
    inputs, expected = operands(200, 40, 64, "float16")
    program = pipelined(lambda a, b, sums, *_: T.gemm(a, b, sums, transpose_B=True), 2, 2)
    with pytest.warns(tilec.TilecWarning, match="starts at zero"):
        check(run, BLACKWELL, program, *inputs, Out(expected))


def test_tcgen05_gemm_into_a_fragment_is_over_when_it_returns(run, no_slow_paths):
    @T.prim_func
    def kernel(A: T.Tensor((128, 32), "float16"), B: T.Tensor((16, 32), "float16"), C: T.Tensor((128, 16))):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((16, 32), "float16")
            sums = T.alloc_fragment((128, 16), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.tcgen05_gemm(a, b, sums, transpose_B=True, clear_accum=True)
            T.copy(sums, C)

    assert "tcgen05.mma" in on_blackwell(run, kernel, *operands(128, 16, 32, "float16")).get_kernel_source()


def test_without_the_compilers_fences_the_simulator_misses_them():
    inputs, _ = operands(200, 40, 64, "float16")
    kernel = tilec.compile(pipelined(issued, 2, 1), target=BLACKWELL, pass_configs={"tilec.insert_fences": False})
    with pytest.raises(sim.RaceError, match="fence"):
        kernel.simulate(*inputs, poisoned((200, 40)))


def test_slices_that_start_inside_an_atom_and_an_operand_over_its_source(run, no_slow_paths):
    @T.prim_func
    def kernel(A: T.Tensor((256, 40), "float16"), B: T.Tensor((72, 96), "float16"), C: T.Tensor((128, 64))):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((256, 40), "float16"), T.alloc_shared((72, 96), "float16")
            first, second = T.alloc_tmem((256, 96), "float32"), T.alloc_tmem((128, 64), "float32")
            scores, again = T.alloc_fragment((128, 64), "float32"), T.view(first, (256, 192), "float16")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a[64:192, 8:40], b[8:40, 32:96], first[64:192, 32:96], clear_accum=True)
            T.copy(first[64:192, 32:96], scores)
            T.copy(scores, again[64:192, 64:128])
            T.gemm(again[64:192, 64:128], b[8:72, 0:64], second, clear_accum=True)
            T.copy(second, C)

    a, b = Draw().integers(256, 40), Draw(1).integers(72, 96)
    check(run, BLACKWELL, kernel, a, b, Out(product(product(a[64:192, 8:], b[8:40, 32:]), b[8:, :64])))


def test_a_role_that_multiplies_is_ordered_with_the_block(run, no_slow_paths):
    """The issuer's range is an arm of an `elif` that no one range reaches, and has a test on the block."""

    @T.prim_func
    def kernel(A: T.Tensor((128, 32), "float16"), B: T.Tensor((16, 32), "float16"), C: T.Tensor((128, 16))):
        with T.Kernel(2, threads=256) as block:
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((16, 32), "float16")
            sums, warp = T.alloc_tmem((128, 16), "float32"), T.get_warp_idx()
            if warp == 3:
                T.copy(A, a)
            elif warp == 6 and block == 1:
                T.copy(B, b)
                T.gemm(a, b, sums, transpose_B=True, clear_accum=True)
            elif warp == 7:
                T.tcgen05_after_thread_sync()
            if block == 1:
                T.copy(sums, C)

    on_blackwell(run, kernel, *operands(128, 16, 32, "float16"))


@pytest.mark.parametrize(("rows", "a_in", "cluster"), [(128, "tmem", 2), (64, "shared", 4)])
def test_pairs_of_blocks_multiply_together_and_may_return(run, no_slow_paths, rows, a_in, cluster):
    @T.prim_func
    def kernel(A: T.Tensor((4 * rows, 32), "float16"), B: T.Tensor((32, 64), "float16"), C: T.Tensor((4 * rows, 64))):
        with T.ClusterKernel(8, cluster_dims=cluster, threads=128) as block:
            a, b = getattr(T, f"alloc_{a_in}")((rows, 32), "float16"), T.alloc_shared((32, 32), "float16")
            sums, done = T.alloc_tmem((rows, 64), "float32"), T.alloc_barrier(1)
            if block >= 4:
                T.thread_return()
            T.copy(A[block * rows, 0], a)
            T.copy(B[0, block % 2 * 32], b)
            T.cluster_sync()
            T.tcgen05_gemm(a, b, sums, clear_accum=True, mbar=done, use_2cta=True)
            T.mbarrier_wait_parity(done, 0)
            T.copy(sums, C[block * rows, 0])

    on_blackwell(run, kernel, *operands(4 * rows, 64, 32, "float16", b_t=False))


def test_an_epilogue_takes_the_rings_memory_where_it_must(run):
    @T.prim_func
    def kernel(A: T.Tensor((128, 768), "float16"), C: T.Tensor((128, 128))):
        with T.Kernel(1, threads=128):
            ring, staged = T.alloc_shared((12, 128, 64), "float16"), T.alloc_shared((128, 128), "float32")
            sums, full, done = T.alloc_tmem((128, 128), "float32"), T.alloc_barrier([32] * 12), T.alloc_barrier(1)
            for step in T.serial(12):
                if T.get_warp_idx() == 0:
                    T.tma_copy(A[0, step * 64], ring[step, :, :], barrier=full[step])
                    T.mbarrier_arrive(full[step])
                elif T.get_warp_idx() == 1:
                    T.mbarrier_wait_parity(full[step], 0)
                    T.tcgen05_gemm(ring[step, :, :], ring[step, :, :], sums, False, True, clear_accum=step == 0)
            if T.get_warp_idx() == 1:
                T.tcgen05_mma_arrive(done)
                T.mbarrier_wait_parity(done, 0)
            T.copy(sums, staged)
            T.copy(staged, C)

    a = Draw().integers(128, 768)
    built = on_blackwell(run, kernel, [a], product(a, a.T))
    assert any("`staged` reuses the shared memory of `ring`" in remark.message for remark in built.remarks)


@pytest.mark.parametrize(("blocks", "target"), [(1, BLACKWELL), (2, "sm_103a")])
def test_the_specialised_example(run, no_slow_paths, blocks, target):
    program = tcgen05_gemm(600, 200, 168, block_N=128, stages=2, blocks=blocks, sms=2)
    on_blackwell(run, program, *operands(600, 200, 168, "bfloat16"), "bfloat16", target=target)


def scaled(draw, rows, k, dtype, scale_dtype, granularity):
    """An operand, its scales' bytes, and the values that they stand for. Sums of their products are exact."""
    values = draw.rng.choice([-3, -1.5, -1, 0, 0.5, 2, 4], (rows, k))
    scales = draw.rng.choice([0.5, 1, 2] if "e8m0" in scale_dtype else [0.5, 1.5, 2], (rows, k // granularity))
    if dtype == "uint8":
        codes = values.astype(ml_dtypes.float4_e2m1fn).view("uint8")
        operand = codes[:, 0::2] | codes[:, 1::2] << 4
    else:
        operand = values.astype(dtype)
    return operand, scales.astype(scale_dtype).view("uint8"), wide(values) * scales.repeat(granularity, axis=1)


@pytest.mark.parametrize(
    ("name", "kinds", "block_N", "target"),
    [
        ("mxfp8", ("float8_e4m3fn", "float8_e8m0fnu", 32), 256, BLACKWELL),
        ("nvfp4", ("uint8", "float8_e4m3fn", 16), 128, "sm_103a"),
    ],
)
def test_the_block_scaled_example(run, no_slow_paths, name, kinds, block_N, target):
    draw = Draw()
    (a, a_scales, x), (b, b_scales, y) = (scaled(draw, rows, 768, *kinds) for rows in (136, 200))
    program = block_scaled_gemm(136, 200, 768, name, block_N, stages=2)
    on_blackwell(run, program, [a, b, pack_scales(a_scales), pack_scales(b_scales)], x @ y.T, target=target)


@pytest.mark.parametrize(
    ("dtype", "granularities", "blocks", "rows", "unwitnessed"),
    [
        ("float8_e5m2", (128, 64), 2, 128, ()),
        ("float8_e4m3fn", (32, 128), 1, 256, ()),
        ("uint8", (32, 32), 2, 128, ()),
        ("uint8", (16, 16), 1, 128, ["mxf4nvf4: 4 ue8m0"]),
    ],
)
def test_scales_follow_k_start_and_their_granularity(run, dtype, granularities, blocks, rows, unwitnessed):
    k, m, packing = 512, rows * blocks, 1 + (dtype == "uint8")
    words, depth = [k // granularity // 4 for granularity in granularities], 64 * packing

    @T.prim_func
    def kernel(
        A: T.Tensor((m, k // packing), dtype),
        B: T.Tensor((128, k // packing), dtype),
        ScalesA: T.Tensor((words[0], m), "uint32"),
        ScalesB: T.Tensor((words[1], 128), "uint32"),
        C: T.Tensor((m, 128)),
    ):
        with T.ClusterKernel(blocks, cluster_dims=blocks, threads=128) as block:
            a, b = T.alloc_shared((rows, k // packing), dtype), T.alloc_shared((128 // blocks, k // packing), dtype)
            a_words, b_words = T.alloc_shared((words[0], rows), "uint32"), T.alloc_shared((words[1], 128), "uint32")
            scales, sums = T.alloc_tmem((128, 96), "uint32"), T.alloc_tmem((rows, 128), "float32")
            done, pitch = T.alloc_barrier(1), rows // 32
            T.copy(A[block * rows, 0], a)
            T.copy(B[block * 64, 0], b)
            T.copy(ScalesA[0, block * rows], a_words)
            T.copy(ScalesB, b_words)
            T.tcgen05_sf_warp_transpose(a_words)
            T.tcgen05_sf_warp_transpose(b_words)
            T.cluster_sync()
            T.tcgen05_cp_warpx4(a_words, scales, use_2cta=blocks == 2)
            T.tcgen05_cp_warpx4(b_words, scales, 48, use_2cta=blocks == 2)
            for step in T.serial(k // depth):
                left, right = (
                    step * depth // granularities[0] // 4 * pitch,
                    48 + step * depth // granularities[1] // 4 * 4,
                )
                T.tcgen05_gemm_blockscaled(
                    a[:, step * 64 : step * 64 + 64],
                    b[:, step * 64 : step * 64 + 64],
                    sums,
                    scales[:, left : left + 2 * pitch],
                    scales[:, right : right + 8],
                    transpose_B=True,
                    clear_accum=step == 0,
                    k_start=step * depth,
                    sf_a_granularity_k=granularities[0],
                    sf_b_granularity_k=granularities[1],
                    use_2cta=blocks == 2,
                )
            T.tcgen05_mma_arrive(done, arrive_2cta=blocks == 2)
            T.mbarrier_wait_parity(done, 0)
            T.copy(sums, C[block * rows, 0])

    draw, sides = Draw(), zip((m, 128), granularities, strict=True)
    (a, a_scales, x), (b, b_scales, y) = (scaled(draw, n, k, dtype, "float8_e8m0fnu", each) for n, each in sides)
    inputs = [a, b, pack_scales(a_scales), pack_scales(b_scales)]
    on_blackwell(run, kernel, inputs, x @ y.T, unwitnessed=unwitnessed)


def emitter(m, n, k, a_t=False, b_t=True, dtype="bfloat16"):
    return TCGEN05TensorCoreIntrinEmitter(dtype, dtype, "float32", a_t, b_t, 1, 1, m, n, k)


@pytest.mark.parametrize(
    ("shape", "blocks", "a_in", "majors", "flags", "meta", "unwitnessed"),
    [
        ((256, 72, 32), 1, "shared", (False, True), (True,), (128, 72, 16, 0, 0), ()),
        ((64, 128, 64), 1, "shared", (True, False), (True,), (64, 128, 16, 1, 0), ["64 with .ws"]),
        ((64, 320, 32), 1, "tmem", (False, False), (True, True), (64, 160, 16, 0, 0), ()),
        ((128, 64, 128), 2, "tmem", (False, True), (False,), (256, 64, 16, 0, 1), ()),
    ],
)
def test_the_emitters_whole_sequence(run, no_slow_paths, shape, blocks, a_in, majors, flags, meta, unwitnessed):
    (m, n, k), (a_t, b_t), e = shape, majors, emitter(*shape, *majors)
    e.get_tcgen5_mma_meta(*shape, *flags)
    assert e.meta == meta
    inputs, expected = operands(blocks * m, n, k, "bfloat16", *majors)

    @T.prim_func
    def kernel(
        A: T.Tensor(inputs[0].shape, "bfloat16"), B: T.Tensor(inputs[1].shape, "bfloat16"), C: T.Tensor(expected.shape)
    ):
        with T.ClusterKernel(blocks, cluster_dims=blocks, threads=128) as block:
            a = getattr(T, f"alloc_{a_in}")((k, m) if a_t else (m, k), "bfloat16")
            b = T.alloc_shared((n // blocks, k) if b_t else (k, n), "bfloat16")
            sums, done = T.alloc_tmem((m, n), "float32"), T.alloc_barrier(1)
            T.copy(A[block * m, 0], a)
            T.copy(B[block * n // 2, 0], b)
            if blocks == 2:
                T.cluster_sync()
            e.tcgen05mma(a, b, sums, done, clear_accum=True)
            T.mbarrier_wait_parity(done, 0)
            T.copy(sums, C[block * m, 0])

    on_blackwell(run, kernel, inputs, expected, unwitnessed=unwitnessed)


def test_single_atoms_under_one_warp(run, no_slow_paths):
    e, found = emitter(128, 128, 128), []
    bits = e.compute_tcgen05_instr_desc()

    @T.prim_func
    def kernel(A: T.Tensor((128, 128), "bfloat16"), B: T.Tensor((128, 128), "bfloat16"), C: T.Tensor((128, 128))):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((128, 128), "bfloat16"), T.alloc_shared((128, 128), "bfloat16")
            sums, done = T.alloc_tmem((128, 128), "float32"), T.alloc_barrier(1)
            T.annotate_layout({sums: e.make_mma_store_layout(sums)})
            T.copy(A, a)
            T.copy(B, b)
            found.extend([e.compute_tcgen05_a_desc_params(a), e.compute_tcgen05_b_desc_params(b)])
            if T.get_warp_idx() == 2:
                left, right = T.alloc_tcgen05_smem_desc(), T.alloc_tcgen05_smem_desc()
                e.init_tcgen05_a_desc(left, a, found[0])
                e.init_tcgen05_b_desc(right, b, found[1])
                for k in T.serial(e.tcgen05_num_k_atoms):
                    e.tcgen05_ss_atom(left, right, 0, 0, k, *found, e.compute_tcgen05_c_tmem_params(sums), bits, True)
                e.tcgen05_atom_arrive(done)
            T.mbarrier_wait_parity(done, 0)
            T.copy(sums, C)

    on_blackwell(run, kernel, *operands(128, 128, 128, "bfloat16"))
    assert bits == 0x08200490
    assert [(p.swizzle_mode.span, p.leading_byte_offset, p.stride_byte_offset) for p in found] == [(128, 1, 64)] * 2


@T.macro
def by_one_thread(a, b, sums, C):
    done = T.alloc_barrier(1)
    if T.get_thread_binding() == 37:
        T.tcgen05_gemm(a, b, sums, transpose_B=True, clear_accum=True, mbar=done)
    T.mbarrier_wait_parity(done, 0)
    T.copy(sums, C)


@T.macro
def continued_in_a_fragment(a, b, sums, C):
    held = T.alloc_fragment(C.shape, "float32")
    T.clear(sums)
    T.gemm(a[:, :16], b[:, :16], sums, transpose_B=True)
    T.copy(sums, held)
    T.gemm(a[:, 16:], b[:, 16:], held, transpose_B=True)
    T.copy(held, C)


@T.macro
def shifted_by_its_maximum(a, b, sums, C):
    held, largest = T.alloc_fragment(C.shape, "float32"), T.alloc_fragment(128, "float32")
    T.gemm(a, b, sums, transpose_B=True, clear_accum=True)
    T.copy(sums, held)
    T.reduce_max(held, largest)
    for i, j in T.Parallel(128, 16):
        sums[i, j] -= largest[i]
    for i, j in T.Parallel(128, 16):
        C[i, j] = sums[i, j] + largest[i]


@pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
@pytest.mark.parametrize(
    ("work", "threads"), [(by_one_thread, 128), (continued_in_a_fragment, 128), (shifted_by_its_maximum, 224)]
)
def test_tensor_memory_mixes_with_the_rest_of_the_language(run, work, threads):
    @T.prim_func
    def kernel(A: T.Tensor((128, 32), "float16"), B: T.Tensor((16, 32), "float16"), C: T.Tensor((128, 16))):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((16, 32), "float16")
            T.copy(A, a)
            T.copy(B, b)
            work(a, b, T.alloc_tmem((128, 16), "float32"), C)

    on_blackwell(run, kernel, *operands(128, 16, 32, "float16"))
