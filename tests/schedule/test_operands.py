"""Operands that wgmma cannot read as the program stores them: those that are computed, or not contiguous along K."""

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, check, product, wide
from tests.passes import kernel_lines
from tests.schedule.decisions import applied, planned

FP8 = "float8_e4m3fn"
TOPICS = {"register_operands", "transpose_tiles", "permute_k", "stage_scales"}


def configs(**options):
    return {f"tilec.{name}": value for name, value in options.items()}


def taken(program, **options):
    compiled = planned(program, **options)
    return applied(compiled) & TOPICS, "mma_sync" not in compiled.source


def sums_of(dtype):
    return "int32" if dtype == "int8" else "float32"


def gemm(dtype, transpose_a, transpose_b, block=(128, 128), threads=256, stages=2):
    (rows, columns), depth = block, 16 if dtype == "float32" else 64
    m, n, k = rows + 16, columns, 3 * depth

    @T.prim_func
    def main(
        A: T.Tensor((k, m) if transpose_a else (m, k), dtype),
        B: T.Tensor((n, k) if transpose_b else (k, n), dtype),
        C: T.Tensor((m, n), sums_of(dtype)),
    ):
        with T.Kernel(2, threads=threads) as bx:
            a = T.alloc_shared((depth, rows) if transpose_a else (rows, depth), dtype)
            b = T.alloc_shared((columns, depth) if transpose_b else (depth, columns), dtype)
            acc = T.alloc_fragment(block, sums_of(dtype))
            T.clear(acc)
            for step in T.Pipelined(3, num_stages=stages):
                T.copy(A[step * depth, bx * rows] if transpose_a else A[bx * rows, step * depth], a)
                T.copy(B[0, step * depth] if transpose_b else B[step * depth, 0], b)
                T.gemm(a, b, acc, transpose_A=transpose_a, transpose_B=transpose_b)
            T.copy(acc, C[bx * rows, 0])

    return main, (m, n, k)


HELD, TILE = {"register_operands"}, {"transpose_tiles"}
GEMMS = [
    ("int8", False, False, {}, {}, HELD),
    ("float32", False, False, {}, {"rotate": True}, HELD),
    (FP8, True, True, {}, {}, HELD),
    ("float32", True, False, {}, {}, HELD | TILE),
    ("int8", False, False, {"block": (128, 48)}, {}, TILE),
    *(
        pytest.param(dtype, a, b, shape, options, topics, marks=pytest.mark.sweep)
        for dtype in ("int8", "float32", FP8)
        for a, b, shape, options, topics in [
            (True, False, {"stages": 0}, {}, HELD | TILE),
            (True, True, {"block": (64, 128)}, {}, HELD),
            (False, False, {"block": (24, 192), "threads": 128}, {"warp_specialize": False}, HELD),
            (False, False, {"block": (192, 80), "threads": 384}, {}, TILE),
            (False, False, {}, {"register_operands": False, "rotate": True}, TILE),
        ]
    ),
]


@pytest.mark.parametrize(("dtype", "transpose_a", "transpose_b", "shape", "options", "topics"), GEMMS)
def test_wgmma_takes_any_order_of_storage(run, dtype, transpose_a, transpose_b, shape, options, topics):
    program, (m, n, k) = gemm(dtype, transpose_a, transpose_b, **shape)
    assert taken(program, **options) == (topics, True)
    draw = Draw()
    a, b = draw.integers(m, k, dtype=dtype), draw.integers(k, n, dtype=dtype)
    stored = (a.T.copy() if transpose_a else a), (b.T.copy() if transpose_b else b)
    check(run, "sm_90a", program, *stored, Out(product(a, b), sums_of(dtype)), pass_configs=configs(**options))


def test_mma_sync_remains_the_fallback():
    program, _ = gemm("int8", False, False)
    assert taken(program, register_operands=False, transpose_tiles=False) == (set(), False)
    thin, _ = gemm("int8", False, False, block=(64, 48), threads=128)
    assert taken(thin) == (set(), False)
    assert taken(thin, transpose_tiles=True) == (TILE, True)


def chain(dtype):
    @T.prim_func
    def main(
        Q: T.Tensor((128, 32), dtype),
        K: T.Tensor((192, 32), dtype),
        V: T.Tensor((192, 64), dtype),
        Out: T.Tensor((128, 64), sums_of(dtype)),
    ):
        with T.Kernel(1, threads=256):
            q = T.alloc_shared((128, 32), dtype)
            k = T.alloc_shared((64, 32), dtype)
            v = T.alloc_shared((64, 64), dtype)
            s = T.alloc_fragment((128, 64), sums_of(dtype))
            p = T.alloc_fragment((128, 64), dtype)
            acc = T.alloc_fragment((128, 64), sums_of(dtype))
            T.copy(Q, q)
            T.clear(acc)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(K[step * 64, 0], k)
                T.gemm(q, k, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, 64):
                    p[i, j] = T.if_then_else(j <= i, T.min(T.max(s[i, j], -2), 2), 0)
                T.copy(V[step * 64, 0], v)
                T.gemm(p, v, acc)
            T.copy(acc, Out)

    return main


def chain_arguments(dtype):
    draw = Draw()
    q, k, v = (draw.integers(*shape, dtype=dtype, low=-1, high=1) for shape in [(128, 32), (192, 32), (192, 64)])
    weights = np.clip(product(q, k.T), -2, 2) * (np.arange(192) % 64 <= np.arange(128)[:, None])
    return q, k, v, Out(product(weights, v), sums_of(dtype))


@pytest.mark.parametrize("dtype", [FP8, "float32", pytest.param("int8", marks=pytest.mark.sweep)])
def test_permuted_k_needs_no_shuffles(run, dtype):
    program = chain(dtype)
    assert taken(program) == ({"transpose_tiles", "permute_k"}, True)
    assert "conversion" not in applied(planned(program))
    assert "conversion" in applied(planned(program, permute_k=False))
    check(run, "sm_90a", program, *chain_arguments(dtype))


def quantised(rows, group, scales_by_row, scope="shared"):
    n, k = 72, 256

    @T.prim_func
    def main(
        X: T.Tensor((rows, k), "float16"),
        W: T.Tensor((n, k // 2), "uint8"),
        Scale: T.Tensor((n, k // group) if scales_by_row else (k // group, n), "float16"),
        Y: T.Tensor((rows, n), "float16"),
    ):
        with T.Kernel(2, threads=128) as bx:
            x = T.alloc_shared((rows, 64), "float16")
            packed = T.alloc_shared((64, 32), "uint8")
            w = (T.alloc_shared if scope == "shared" else T.alloc_fragment)((64, 64), "float16")
            acc = T.alloc_fragment((rows, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(k // 64, num_stages=2):
                T.copy(X[0, step * 64], x)
                T.copy(W[bx * 64, step * 32], packed)
                for i, j in T.Parallel(64, 64):
                    part = (step * 64 + j) // group
                    code = (T.cast(packed[i, j // 2], "int32") >> (j % 2 * 4)) & 15
                    scale = Scale[bx * 64 + i, part] if scales_by_row else Scale[part, bx * 64 + i]
                    w[i, j] = T.cast(code - 8, "float16") * scale
                T.gemm(x, w, acc, transpose_B=True)
            T.copy(acc, Y[0, bx * 64])

    return main


def quantised_arguments(rows, group, scales_by_row):
    draw = Draw()
    x, packed = draw.integers(rows, 256, low=-1, high=1), draw.integers(72, 128, dtype="uint8", low=0, high=255)
    scales = draw.integers(72, 256 // group)
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(72, 256)
    weights = (wide(codes) - 8) * wide(scales).repeat(group, axis=1)
    stored = scales if scales_by_row else scales.T.copy()
    return x, packed, stored, Out(product(x, weights.T), "float16")


@pytest.mark.parametrize(
    ("target", "rows", "group", "scales_by_row", "scope"),
    [
        ("sm_90a", 64, 32, False, "shared"),
        ("sm_90a", 64, 128, True, "fragment"),
        ("sm_80", 16, 32, False, "fragment"),
    ],
)
def test_quantised_weights(run, target, rows, group, scales_by_row, scope):
    program = quantised(rows, group, scales_by_row, scope)
    check(run, target, program, *quantised_arguments(rows, group, scales_by_row))


def test_a_computed_tile_disappears_and_its_scales_start_early():
    program = quantised(64, 32, scales_by_row=False)
    assert taken(program) == ({"register_operands", "stage_scales"}, True)
    assert "Scale_map" in planned(program).source and "* const w =" not in planned(program).source
    assert "* const w =" in planned(program, register_operands=False).source
    assert "Scale_map" not in planned(program, stage_scales=False).source
    assert "early_loads" in applied(planned(quantised(64, 32, scales_by_row=True)))


def test_each_operand_gets_its_scales_and_offsets_early(run):
    @T.prim_func
    def main(
        A: T.Tensor((64, 128), "float16"),
        B: T.Tensor((64, 128), "float16"),
        Factors: T.Tensor((3, 128), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b, x, y = (T.alloc_shared((64, 64), "float16") for _ in range(4))
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[0, step * 64], a)
                T.copy(B[0, step * 64], b)
                for i, j in T.Parallel(64, 64):
                    x[i, j] = a[i, j] * Factors[0, step * 64 + j] + Factors[1, step * 64 + j]
                for i, j in T.Parallel(64, 64):
                    y[i, j] = b[i, j] * Factors[2, step * 64 + j]
                T.gemm(x, y, acc, transpose_B=True)
            T.copy(acc, C)

    draw = Draw()
    (a, b), factors = draw.integers(2, 64, 128), draw.integers(3, 128)
    expected = product(a * factors[0] + factors[1], (b * factors[2]).T)
    kernel = check(run, "sm_90a", main, a, b, factors, Out(expected))
    assert "Factors[" not in "".join(kernel_lines(kernel.get_kernel_source()))
