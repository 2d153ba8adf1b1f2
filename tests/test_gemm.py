"""T.gemm in all its variants, exact on small integers."""

import itertools
import random

import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.gemm import gemm
from tests.checking import Draw, Out, agree, check, product, refused
from tilec import layout

WGMMA, MMA, TMA = "wgmma.mma_async", "mma.sync", "cp.async.bulk.tensor"
TCGEN05 = "tcgen05.mma"
EMITTERS = {
    "sm_80": ("sm_80", {}),
    "wgmma": ("sm_90a", {}),
    "mma_on_sm_90a": ("sm_90a", {"tl.disable_wgmma": True}),
    "tcgen05": ("sm_100a", {}),
    "sm_120a": ("sm_120a", {}),
}
BY_DESCRIPTORS = {"wgmma": WGMMA, "tcgen05": TCGEN05}
HARDWARE_LAYOUTS = {
    "full": layout.make_full_bank_swizzled_layout,
    "half": layout.make_half_bank_swizzled_layout,
    "quarter": layout.make_quarter_bank_swizzled_layout,
    "unswizzled": lambda tile: T.Layout(tile.shape, lambda i, j: (j // 8, i, j % 8)),
}
OTHER_LAYOUTS = {
    "linear": layout.make_linear_layout,
    "padded": lambda tile: T.Layout(tile.shape, lambda i, j: i * (tile.shape[1] + 8) + j),
    "scattered": lambda tile: T.Layout(tile.shape, lambda i, j: (j ^ (i % 4), (i + 4 * j) % tile.shape[0])),
}
LAYOUTS = {"inferred": None, **HARDWARE_LAYOUTS, **OTHER_LAYOUTS}


def matmul(shape, block, dtype, accum, transpose_a, transpose_b, tiles, scopes, clear, policy, threads):
    """`scopes` has an "s" for each operand in shared memory, and an "r" for each in registers."""
    (M, N, K), (block_M, block_N, block_K) = shape, block

    def a_order(m, k):
        return (k, m) if transpose_a else (m, k)

    def b_order(k, n):
        return (n, k) if transpose_b else (k, n)

    @T.prim_func
    def main(A: T.Tensor(a_order(M, K), dtype), B: T.Tensor(b_order(K, N), dtype), C: T.Tensor((M, N), accum)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (col, row):
            a_tile = T.alloc_shared(a_order(block_M, block_K), dtype)
            b_tile = T.alloc_shared(b_order(block_K, block_N), dtype)
            a = T.alloc_fragment(a_tile.shape, dtype) if scopes[0] == "r" else a_tile
            b = T.alloc_fragment(b_tile.shape, dtype) if scopes[1] == "r" else b_tile
            acc = T.alloc_fragment((block_M, block_N), accum)
            if LAYOUTS[tiles]:
                T.annotate_layout({a_tile: LAYOUTS[tiles](a_tile), b_tile: LAYOUTS[tiles](b_tile)})
            T.fill(acc, 0 if clear == "before" else 99)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                T.copy(A[a_order(row * block_M, k * block_K)], a_tile)
                T.copy(B[b_order(k * block_K, col * block_N)], b_tile)
                if scopes[0] == "r":
                    T.copy(a_tile, a)
                if scopes[1] == "r":
                    T.copy(b_tile, b)
                clears = k == 0 if clear == "first" else clear == "always"
                T.gemm(a, b, acc, transpose_a, transpose_b, T.GemmWarpPolicy[policy], clears)
            T.copy(acc, C[row * block_M, col * block_N])

    return main


def check_matmul(run, emitter, block, shape=None, dtype="float16", accum="float32", transpose_a=False, transpose_b=True,
                 tiles="inferred", scopes="ss", clear="before", policy="Square", threads=128):  # fmt: skip
    """Returns the PTX."""
    (M, N, K), draw = shape or (*block[:2], 3 * block[2]), Draw()
    a, b = (draw.integers(*sides, dtype=dtype, low=0 if dtype == "uint8" else -3) for sides in ((M, K), (K, N)))
    summed = slice((K - 1) // block[2] * block[2] if clear == "always" else 0, K)
    program = matmul((M, N, K), block, dtype, accum, transpose_a, transpose_b, tiles, scopes, clear, policy, threads)
    args = (
        a.T.copy() if transpose_a else a,
        b.T.copy() if transpose_b else b,
        Out(product(a[:, summed], b[summed]), accum),
    )
    target, configs = EMITTERS[emitter]
    may_spill = (tiles, emitter) == ("scattered", "sm_120a")  # nvcc keeps an address for each element, with a warning
    return check(run, target, program, *args, may_spill=may_spill, pass_configs=configs).get_ptx()


AXES = {
    "tiles": list(LAYOUTS),
    "scopes": ["ss", "rs", "sr", "rr"],
    "emitter": list(EMITTERS),
    "clear": ["before", "first", "always"],
    "dtype": ["float16", "bfloat16"],
    "transpose_a": [False, True],
    "transpose_b": [False, True],
    "policy": ["Square", "FullRow", "FullCol"],
    "threads": [128, 256],
}


def pairwise(axes):
    """Few cases, among which every two values of different axes meet."""
    rng, cases = random.Random(0), []
    columns = [[(name, value) for value in values] for name, values in axes.items()]
    unmet = {pair: None for two in itertools.combinations(columns, 2) for pair in itertools.product(*two)}
    while unmet:
        fixed = dict(next(iter(unmet)))
        tries = [{name: fixed.get(name, rng.choice(values)) for name, values in axes.items()} for _ in range(60)]
        cases.append(max(tries, key=lambda case: sum(p in unmet for p in itertools.combinations(case.items(), 2))))
        for pair in itertools.combinations(cases[-1].items(), 2):
            unmet.pop(pair, None)
    return cases


def case_id(case):
    return "-".join(f"{name}={value}" if isinstance(value, bool) else str(value) for name, value in case.items())


def check_variant(run, case):
    ptx = check_matmul(run, block=(case["threads"] // 2, 64, 64), **case)
    if case["emitter"] not in BY_DESCRIPTORS:
        assert MMA in ptx and WGMMA not in ptx and TCGEN05 not in ptx
    elif case["tiles"] not in OTHER_LAYOUTS and case["scopes"][1] == "s":
        assert BY_DESCRIPTORS[case["emitter"]] in ptx and MMA not in ptx
        assert TMA in ptx


@pytest.mark.slow
@pytest.mark.parametrize("case", pairwise(AXES), ids=case_id)
def test_every_pair_of_variants(run, case):
    check_variant(run, case)


OUTER = ("tiles", "scopes", "emitter", "clear", "dtype", "transpose_a", "transpose_b")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "outer", [dict(zip(OUTER, values, strict=True)) for values in itertools.product(*map(AXES.get, OUTER))], ids=case_id
)
def test_the_product_of_all_variants(run, outer):
    for policy, threads in itertools.product(AXES["policy"], AXES["threads"]):
        check_variant(run, {**outer, "policy": policy, "threads": threads})


@pytest.mark.parametrize("mn_major", [False, True])
@pytest.mark.parametrize("tiles", HARDWARE_LAYOUTS)
@pytest.mark.parametrize("emitter", BY_DESCRIPTORS)
def test_descriptors_read_every_swizzle_in_both_orientations(run, emitter, tiles, mn_major):
    options = {"transpose_a": mn_major, "transpose_b": not mn_major, "tiles": tiles, "dtype": "bfloat16"}
    ptx = check_matmul(run, emitter, (128, 128, 128), (128, 128, 256), **options)
    assert ("m64n128k16" if emitter == "wgmma" else TCGEN05) in ptx and TMA in ptx


def width(n, transpose_b):
    usual = (n, transpose_b) in ((8, True), (24, False), (72, True), (112, False), (232, True), (256, False))
    return pytest.param(n, transpose_b, marks=() if usual else pytest.mark.sweep)


@pytest.mark.parametrize(("n", "transpose_b"), [width(n, t) for n in range(8, 257, 8) for t in (False, True)])
def test_one_wgmma_takes_every_legal_width(run, n, transpose_b):
    assert f"m64n{n}k16" in check_matmul(run, "wgmma", (64, n, 32), transpose_b=transpose_b)


@pytest.mark.parametrize(("n", "transpose_b"), [width(n, t) for n in range(8, 257, 8) for t in (False, True)])
def test_one_tcgen05_mma_takes_every_legal_width(run, n, transpose_b):
    ptx = check_matmul(run, "tcgen05", (128, n, 32), transpose_b=transpose_b, threads=256)
    assert ptx.count(TCGEN05) == 2 and MMA not in ptx


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "n", "threads"), [(8, 64, 128), (16, 128, 128), (40, 128, 256)])
def test_a_thin_tile_runs_as_the_transposed_product(run, m, n, threads, transposed):
    sides = {"transpose_a": transposed, "transpose_b": not transposed, "threads": threads}
    assert f"m64n{m}k16" in check_matmul(run, "wgmma", (m, n, 32), (m + 3, n + 8, 96), **sides)


TYPES = [
    ("float16", "float16"),
    ("float8_e4m3fn", "float32"),
    ("float8_e5m2", "float32"),
    ("int8", "int32"),
    ("uint8", "int32"),
    ("float32", "float32"),
    ("float64", "float64"),
]
TYPE_AXES = {
    "emitter": ["sm_80", "wgmma", "tcgen05", "sm_120a"],
    "transpose_a": [False, True],
    "transpose_b": [True, False],
    "scopes": ["ss", "rs", "sr", "rr"],
}
USUAL_TYPE_CASES = [
    ("wgmma", False, True, "ss"),
    ("sm_80", False, True, "rs"),
    ("wgmma", True, False, "ss"),
    ("tcgen05", False, True, "rs"),
    ("tcgen05", True, False, "ss"),
]


@pytest.mark.parametrize(("dtype", "accum"), TYPES)
@pytest.mark.parametrize(
    list(TYPE_AXES),
    [
        pytest.param(*case, marks=() if case in USUAL_TYPE_CASES else pytest.mark.sweep)
        for case in itertools.product(*TYPE_AXES.values())
    ],
)
def test_element_types(run, dtype, accum, emitter, transpose_a, transpose_b, scopes):
    ptx = check_matmul(run, emitter, (64, 32, 64), (70, 32, 144), dtype, accum, transpose_a, transpose_b, scopes=scopes)
    k_major = transpose_b and not transpose_a
    if emitter == "wgmma" and k_major and scopes[1] == "s" and dtype != "float64":
        assert WGMMA in ptx
    elif emitter == "tcgen05" and k_major and scopes[1] == "s" and dtype not in ("float64", "uint8"):
        assert TCGEN05 in ptx
    else:
        assert MMA in ptx or BY_DESCRIPTORS[emitter] in ptx


@pytest.mark.parametrize(
    ("M", "N", "K", "b_is_nk"),
    [(1, 8, 8, True), (70, 136, 200, False), (67, 45, 37, True), (40, 45, 72, False)],
    ids=["tiny", "ragged", "odd pitches", "one odd pitch"],
)
def test_ragged_shapes(run, target, M, N, K, b_is_nk):
    draw = Draw()
    a, b = draw.integers(M, K), draw.integers(K, N)
    program = gemm(M, N, K, 64, 64, 32, dtype="float16", out_dtype="float16", b_is_nk=b_is_nk)
    kernel = check(run, target, program, a, b.T.copy() if b_is_nk else b, Out(product(a, b), "float16"))
    assert (WGMMA in kernel.get_ptx()) == (target == "sm_90a")
    assert (TCGEN05 in kernel.get_ptx()) == (target == "sm_100a")
    assert (TMA in kernel.get_ptx()) == (target != "sm_80" and K % 8 == 0)


def test_a_later_call_may_bring_unaligned_tensors(run, target):
    a, b = Draw().integers(2, 64, 96)
    kernel = tilec.compile(gemm(64, 64, 96, 64, 64, 32, dtype="float16", out_dtype="float16"), target=target)
    for skew in (0, 2, 8, 16):
        agree(run, kernel, a, b, Out(product(a, b.T), "float16"), skew=skew)


@pytest.mark.parametrize("transpose_b", [False, True])
def test_operands_may_be_slices(run, target, transpose_b):
    @T.prim_func
    def main(A: T.Tensor((2, 128, 96), "float16"), B: T.Tensor((128, 128), "float16"), C: T.Tensor((64, 48))):
        with T.Kernel(1):
            a = T.alloc_shared((2, 128, 96), "float16")
            b = T.alloc_shared((128, 128), "float16")
            acc = T.alloc_fragment((64, 48), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.clear(acc)
            for k in T.serial(3):
                part = b[40:88, 32 * k : 32 * k + 32] if transpose_b else b[32 * k : 32 * k + 32, 40:88]
                T.gemm(a[k % 2, 24:88, 32 * k : 32 * k + 32], part, acc, transpose_B=transpose_b)
            T.copy(acc, C)

    draw = Draw()
    a, b = draw.integers(2, 128, 96), draw.integers(128, 128)
    parts = [product(a[k % 2, 24:88, 32 * k : 32 * k + 32], b[32 * k : 32 * k + 32, 40:88]) for k in range(3)]
    check(run, target, main, a, b.T.copy() if transpose_b else b, Out(sum(parts)))


def test_fragments_may_be_sliced_too(run, target):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a = T.alloc_fragment((64, 64), "float16")
            b = T.alloc_shared((32, 32), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.fill(acc, 1)
            T.gemm(a[:, 32:], b, acc[:, :32])
            T.gemm(a[:, :32], b, acc[:, 32:], clear_accum=True)
            T.copy(acc, C)

    draw = Draw()
    a, b = draw.integers(64, 64), draw.integers(32, 32)
    check(run, target, main, a, b, Out(np.hstack([1 + product(a[:, 32:], b), product(a[:, :32], b)])))


@pytest.mark.parametrize("target", ["sm_86", "sm_89", "sm_103a", "sm_120a"])
def test_one_program_builds_for_every_target(run, target):
    a, b = Draw().integers(2, 64, 96)
    program = gemm(64, 64, 96, 64, 64, 32, dtype="float16", out_dtype="float32")
    check(run, target, program, a, b, Out(product(a, b.T)))


def test_tiles_too_large_for_shared_memory_are_refused_with_the_numbers(target):
    with pytest.raises(tilec.ResourceError, match=r"\d,\d{3}") as caught:
        tilec.compile(gemm(4096, 4096, 4096, 128, 128, 128, stages=8), target=target)
    assert caught.value.loc.file.endswith("gemm.py")


def test_mismatched_shapes_are_refused():
    with refused("T.gemm", "32.*48|48.*32"):

        @T.prim_func
        def main():
            with T.Kernel(1):
                a = T.alloc_shared((64, 32), "float16")
                b = T.alloc_shared((48, 64), "float16")
                acc = T.alloc_fragment((64, 64), "float32")
                T.gemm(a, b, acc)
