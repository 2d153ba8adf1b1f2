"""How values pass between threads: conversions, reductions, scans and transposed operands."""

import numpy as np
import pytest

import tilec.language as T
from tests.checking import Draw, Out, as_type, check, product, wide
from tests.inference.support import count, said, translated

HOPPER, FP8 = "sm_90a", "float8_e4m3fn"
ROWS, COLUMNS = T.GemmWarpPolicy.FullRow, T.GemmWarpPolicy.FullCol


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def chained(dtype, policy, threads):
    @T.prim_func
    def main(A: T.Tensor((3, 64, 64), dtype), D: T.Tensor((64, 64))):
        with T.Kernel(1, threads=threads):
            tiles = T.alloc_shared((3, 64, 64), dtype)
            first, second = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            clipped, narrow = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), dtype)
            T.copy(A, tiles)
            T.gemm(tiles[0, :, :], tiles[1, :, :], first, transpose_B=True, policy=policy, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                clipped[i, j] = T.clamp(first[i, j], -8, 8)
            T.copy(clipped, narrow)
            T.gemm(narrow, tiles[2, :, :], second, transpose_B=True, policy=policy, clear_accum=True)
            T.copy(second, D)

    return main


@pytest.mark.parametrize(("dtype", "shuffles"), [(FP8, 16), swept("float32", 64)])
def test_narrow_elements_are_shuffled_in_words(run, dtype, shuffles):
    a = Draw().integers(3, 64, 64, dtype=dtype, low=-1, high=1)
    kernel = check(run, HOPPER, chained(dtype, ROWS, 128), a, Out(product(product(a[0], a[1].T).clip(-8, 8), a[2].T)))
    [conversion] = said(kernel, "conversion")
    assert f"by {shuffles} shuffles" in conversion.message


def test_a_fragment_crosses_warps_after_it_is_narrowed():
    [conversion] = said(translated(chained("float16", COLUMNS, 256)), "conversion")
    assert "`narrow`" in conversion.message and "8,192 bytes" in conversion.message


@pytest.mark.parametrize("dtype", ["int16", swept("uint8"), swept("float32"), swept("int64")])
def test_a_loop_reads_a_fragment_that_other_lanes_hold(run, dtype):
    blocked = T.Fragment((4, 128), lambda i, j: (i * 32 + j // 4, j % 4))
    cyclic = T.Fragment((4, 128), lambda i, j: (i * 32 + j // 8 * 2 + j // 2 % 2, j // 4 % 2 * 2 + j % 2))

    @T.prim_func
    def main(A: T.Tensor((4, 128), dtype), B: T.Tensor((4, 128), dtype)):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((4, 128), dtype)
            T.annotate_layout({x: blocked})
            T.copy(A, x)
            for i, j in T.Parallel(4, 128, loop_layout=cyclic):
                B[i, j] = x[i, j] + j

    a = Draw().integers(4, 128, dtype=dtype, low=0, high=100)
    [conversion] = said(check(run, HOPPER, main, a, Out(a + np.arange(128), dtype)), "conversion")
    assert "shuffles" in conversion.message


@pytest.mark.parametrize(("columns", "shuffles"), [(64, 8 + 4 + 2), swept(24, 6 + 6 + 6), swept(16, 2 + 1 + 1)])
def test_lanes_share_out_the_results_that_go_on_to_other_warps(run, columns, shuffles):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Sums: T.Tensor((columns,))):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, columns), "float32")
            sums = T.alloc_fragment((columns,), "float32")
            T.copy(A, a)
            T.gemm(a, a[0:columns, :], acc, transpose_B=True, policy=ROWS, clear_accum=True)
            T.reduce_sum(acc, sums, dim=0)
            T.copy(sums, Sums)

    a = Draw().integers(64, 64)
    assert count(check(run, "sm_80", main, a, Out(product(a, a[:columns].T).sum(axis=0))), "shfl") == shuffles


def test_32_bit_operands_come_by_ldmatrix():
    assert "ldmatrix_x4(&tiles_step" in translated(chained("float32", ROWS, 128), "sm_80").source


def test_a_whole_warp_joins_in_one_instruction(run):
    lanes = T.Fragment((4, 64), lambda i, j: (i * 32 + j // 2, j % 2))
    kinds = {
        "float32": (T.reduce_max, T.reduce_min, T.reduce_absmax),
        "int32": (T.reduce_sum, T.reduce_min, T.reduce_bitxor),
        "uint32": (T.reduce_max, T.reduce_bitand, T.reduce_bitor),
    }

    @T.macro
    def reduce_rows(A, B, reductions):
        x, result = T.alloc_fragment((4, 64), A.dtype), T.alloc_fragment((4,), A.dtype)
        T.annotate_layout({x: lanes})
        T.copy(A, x)
        for n, reduce in enumerate(reductions):
            reduce(x, result, dim=1)
            T.copy(result, B[n, :])

    @T.prim_func
    def main(
        F: T.Tensor((4, 64)),
        S: T.Tensor((4, 64), "int32"),
        U: T.Tensor((4, 64), "uint32"),
        OfF: T.Tensor((3, 4)),
        OfS: T.Tensor((3, 4), "int32"),
        OfU: T.Tensor((3, 4), "uint32"),
    ):
        with T.Kernel(1, threads=128):
            reduce_rows(F, OfF, kinds["float32"])
            reduce_rows(S, OfS, kinds["int32"])
            reduce_rows(U, OfU, kinds["uint32"])

    draw = Draw()
    f, s = draw.normal(4, 64, dtype="float32"), draw.integers(4, 64, dtype="int32", low=-9999, high=9999)
    u = draw.integers(4, 64, dtype="uint32", low=0, high=2**32 - 1) & 0xF0FFFF0F | 0x1100
    f[0], f[1], f[2, :6], f[3, 5] = -abs(f[0]), abs(f[1]), np.nan, -np.inf
    of_f = Out(np.stack([np.nanmax(f, 1), np.nanmin(f, 1), np.nanmax(abs(f), 1)]))
    of_s = Out(np.stack([s.sum(1), s.min(1), np.bitwise_xor.reduce(s, 1)]), "int32")
    of_u = Out(np.stack([u.max(1), np.bitwise_and.reduce(u, 1), np.bitwise_or.reduce(u, 1)]), "uint32")
    kernel = check(run, "sm_80", main, f, s, u, of_f, of_s, of_u)
    assert count(kernel, "redux.sync") == 9 and not count(kernel, "shfl")


@pytest.mark.parametrize(
    ("shape", "dim", "threads"),
    [
        ((1500,), 0, 128),
        ((5, 40, 3), 1, 96),
        swept((64,), 0, 128),
        swept((2048,), 0, 64),
        swept((4, 512), 1, 128),
        swept((64, 32), 0, 256),
        swept((3, 70), 1, 20),
        swept((1, 1), 1, 32),
    ],
)
def test_scans_in_both_directions(run, shape, dim, threads):
    Tensor = T.Tensor(shape, "float32")

    @T.prim_func
    def main(A: Tensor, Sums: Tensor, Maxima: Tensor):
        with T.Kernel(1, threads=threads):
            x, tile = T.alloc_fragment(shape, "float32"), T.alloc_shared(shape, "float32")
            T.copy(A, x)
            T.cummax(x, tile, dim=dim, reverse=True)
            T.cumsum(x, dim=dim)
            T.copy(x, Sums)
            T.copy(tile, Maxima)

    a = Draw().integers(*shape, dtype="float32", low=-999, high=900)
    a -= np.indices(shape)[dim].astype("float32")  # so that the maxima keep changing
    maxima = np.flip(np.maximum.accumulate(np.flip(a, dim), dim), dim)
    check(run, HOPPER, main, a, Out(wide(a).cumsum(dim)), Out(maxima))


@pytest.mark.parametrize(
    ("shape", "dim", "reverse"), [((2, 3000), 1, True), swept((6000,), 0, False), swept((40, 300), 0, True)]
)
def test_a_large_tile_is_scanned_slab_by_slab(run, no_slow_paths, shape, dim, reverse):
    @T.prim_func
    def main(A: T.Tensor(shape, "int32"), B: T.Tensor(shape, "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(shape, "int32")
            T.copy(A, tile)
            T.cumsum(tile, dim=dim, reverse=reverse)
            T.copy(tile, B)

    a = Draw().integers(*shape, dtype="int32", low=-999, high=999)
    check(run, HOPPER, main, a, Out(np.flip(np.flip(a, dim).cumsum(dim), dim) if reverse else a.cumsum(dim), "int32"))


@pytest.mark.parametrize("dim", [1, swept(0)])
def test_a_scan_of_an_accumulator_runs_in_its_layout(run, dim):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, acc, clear_accum=True)
            T.cumsum(acc, dim=dim)
            T.copy(acc, C)

    a = Draw().integers(64, 64)
    assert not said(check(run, HOPPER, main, a, Out(product(a, a).cumsum(dim))), "conversion")


@pytest.mark.parametrize(
    ("dtype", "shape", "turned", "target"),
    [
        ("int8", (64, 64, 64), (True, True), "sm_80"),
        swept(FP8, (64, 128, 32), (False, True), HOPPER),
        swept("uint8", (128, 40, 96), (True, False), "sm_80"),
        swept(FP8, (32, 128, 64), (True, True), "sm_120a"),
    ],
)
@pytest.mark.filterwarnings("ignore:wgmma")
def test_ldmatrix_transposes_bytes(run, dtype, shape, turned, target):
    (m, n, k), sums = shape, "float32" if dtype == FP8 else "int32"
    left, right = (k, m) if turned[0] else (m, k), (k, n) if turned[1] else (n, k)

    @T.prim_func
    def main(A: T.Tensor(left, dtype), B: T.Tensor(right, dtype), C: T.Tensor((m, n), sums), Top: T.Tensor((m,), sums)):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared(left, dtype), T.alloc_shared(right, dtype)
            acc, top = T.alloc_fragment((m, n), sums), T.alloc_fragment((m,), sums)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, acc, transpose_A=turned[0], transpose_B=not turned[1], clear_accum=True)
            T.reduce_max(acc, top, dim=1)
            T.copy(acc, C)
            T.copy(top, Top)

    draw = Draw()
    a, b = (as_type(draw.rng.integers(0, 8, sides), dtype) for sides in (left, right))
    c = product(a.T if turned[0] else a, b if turned[1] else b.T)
    kernel = check(run, target, main, a, b, Out(c, sums), Out(c.max(axis=1), sums))
    assert count(kernel, r"ldmatrix\S*trans") and not count(kernel, r"ld\.shared\.[bsu]8")
