"""Tensors and tiles of 4-bit types and of float8_e8m0fnu, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, check, product, refused, wide

HALVES = ["float4_e2m1fn", "int4", "uint4"]


def pack(values, dtype):
    codes = np.asarray(values).astype(getattr(ml_dtypes, dtype)).view("uint8") & 15
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(packed, dtype):
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
    return codes.view(getattr(ml_dtypes, dtype)).astype("float64")


def random_bytes(*shape, seed=0):
    return Draw(seed).integers(*shape, dtype="uint8", low=0, high=255)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_gemm_of_weights_that_a_copy_widens(run, target, no_slow_paths, dtype):
    m, n, k = 70, 72, 224

    @T.prim_func
    def program(A: T.Tensor((m, k), "float16"), W: T.Tensor((n, k), dtype), C: T.Tensor((m, n), "float32")):
        with T.Kernel(2, 2) as (col, row):
            a, packed = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), dtype)
            w, acc = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=2):
                T.copy(A[row * 64, step * 64], a)
                T.copy(W[col * 64, step * 64], packed)
                T.copy(packed, w)
                T.gemm(w, a, acc, transpose_B=True)
            for j, i in T.Parallel(64, 64):
                C[row * 64 + i, col * 64 + j] = acc[j, i]

    a, w = Draw().integers(m, k), random_bytes(n, k // 2)
    source = check(run, target, program, a, w, Out(product(a, unpack(w, dtype).T))).get_kernel_source()
    assert ("cp_async" if target == "sm_80" else "W_map") in source  # the packed tile moves as bytes


def test_a_gemm_of_4_bit_integers(run, target):
    @T.prim_func
    def program(A: T.Tensor((64, 256), "int4"), B: T.Tensor((40, 256), "int4"), C: T.Tensor((64, 40), "int32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 128), "int4"), T.alloc_shared((48, 128), "int4")
            acc = T.alloc_fragment((64, 48), "int32")
            T.clear(acc)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[0, step * 128], a)
                T.copy(B[0, step * 128], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[0, 0])

    a, b = random_bytes(64, 128), random_bytes(40, 128, seed=1)
    check(run, target, program, a, b, Out(unpack(a, "int4") @ unpack(b, "int4").T, "int32"))


@pytest.mark.parametrize("through", ["fragment", "shared", "elements"])
def test_rounding_to_e2m1(run, through):
    @T.prim_func
    def program(X: T.Tensor((6, 40), "float32"), Q: T.Tensor((6, 40), T.float4_e2m1fn), R: T.Tensor((6, 40))):
        with T.Kernel(1):
            if through == "elements":
                for i, j in T.Parallel(6, 40):
                    Q[i, j] = X[i, j]
            else:
                tile = getattr(T, f"alloc_{through}")((8, 48), "float4_e2m1fn")
                T.copy(X[0, 0], tile)
                T.copy(tile, Q[0, 0])
            for i, j in T.Parallel(6, 40):
                R[i, j] = T.cast(X[i, j], T.float4_e2m1fn)

    ties = np.arange(0, 30, dtype="float32") / 4
    edges = np.concatenate([ties, np.nextafter(ties, 9), np.nextafter(ties, -9), [1e30, np.inf], Draw().normal(28)])
    x = np.stack([edges, -edges]).astype("float32").reshape(6, 40)
    packed = pack(np.clip(x, -6, 6), "float4_e2m1fn")
    kernel = check(run, "sm_90a", program, x, Out(packed, "uint8"), Out(unpack(packed, "float4_e2m1fn")))
    assert ("_byte(" in kernel.get_kernel_source()) == (through == "elements")


@pytest.mark.parametrize("dtype", HALVES)
def test_boxes_that_start_or_end_inside_a_byte(run, dtype):
    @T.prim_func
    def program(A: T.Tensor((5, 24), dtype), B: T.Tensor((5, 24), dtype), Turned: T.Tensor((24, 4), dtype)):
        with T.Kernel(1):
            tile = T.alloc_shared((5, 24), dtype)
            T.fill(tile, 3)
            T.copy(A[0:5, 3:11], tile[0:5, 0:8])
            T.copy(A[1:3, 0:5], tile[0:2, 9:14])
            T.clear(tile[:, 21])
            T.copy(tile[:, 1:9], tile[:, 2:10])
            for i, j in T.Parallel(5, 3):
                tile[i, 15 + j] = tile[i, 15 + j] - 2
            T.copy(tile, B)
            T.transpose(A[0:4, :], Turned)

    a = random_bytes(5, 12)
    values, tile = unpack(a, dtype), np.full((5, 24), 3.0)
    tile[:, :8], tile[:2, 9:14], tile[:, 21] = values[:, 3:11], values[1:3, :5], 0
    tile[:, 2:10] = tile[:, 1:9].copy()
    tile[:, 15:18] -= 2
    check(run, "sm_80", program, a, Out(pack(tile, dtype), "uint8"), Out(pack(values[:4].T, dtype), "uint8"))


def test_integers_wrap_and_floats_saturate(run):
    @T.prim_func
    def program(X: T.Tensor(8, "int32"), Y: T.Tensor(8, "float32"), Q: T.Tensor((2, 8), T.int4)):
        with T.Kernel(1):
            T.copy(X, Q[0, :])
            T.copy(Y, Q[1, :])

    x, y = np.int32([0, 7, 8, -8, -9, 17, -1, 3]), np.float32([0.9, -1.9, 7.5, 100, -100, np.nan, -8, 2])
    expected = pack([[0, 7, -8, -8, 7, 1, -1, 3], [0, -1, 7, 7, -8, 0, -8, 2]], "int4")
    check(run, "sm_80", program, x, y, Out(expected, "uint8"))


def test_powers_of_two(run):
    @T.prim_func
    def program(S: T.Tensor(256, T.float8_e8m0fnu), X: T.Tensor(10), Values: T.Tensor(256),
                Bits: T.Tensor(256, "uint8"), Up: T.Tensor(10, T.float8_e8m0fnu)):  # fmt: skip
        with T.Kernel(1):
            for i in T.Parallel(256):
                Values[i] = T.reinterpret(T.reinterpret(S[i], "uint8"), T.float8_e8m0fnu)
                Bits[i] = T.reinterpret(S[i], "uint8")
            T.copy(X, Up)

    codes = np.arange(256, dtype="uint8")
    x = np.float32([1, 1.0001, 0.75, -3, 0, 2.0**-127, 1.5 * 2.0**-127, 3e38, np.inf, np.nan])
    up = [127, 128, 127, 129, 0, 0, 1, 254, 254, 255]
    values = wide(codes.view(ml_dtypes.float8_e8m0fnu))
    check(run, "sm_90a", program, codes, x, Out(values), Out(codes, "uint8"), Out(up, "uint8"))


def test_views_between_bytes_and_halves(run):
    @T.prim_func
    def program(A: T.Tensor((4, 2), "uint32"), P: T.Tensor((4, 8), T.float4_e2m1fnx2), B: T.Tensor((2, 4, 16))):
        with T.Kernel(1):
            T.copy(T.view(A, (4, 16), T.float4_e2m1fn), B[0, :, :])
            pairs = T.alloc_shared((4, 8), T.float4_e2m1fnx2)
            T.copy(P, pairs)
            T.copy(T.view(pairs, (4, 16), "float4_e2m1fn"), B[1, :, :])

    a, p = random_bytes(4, 8), random_bytes(4, 8, seed=1)
    check(run, "sm_80", program, a.view("uint32"), p, Out(unpack(np.stack([a, p]), "float4_e2m1fn")))


@tilec.jit(target="sm_80")
def doubled(A):
    rows, stride = T.const("rows, stride")
    n = T.dynamic("n")
    A: T.StridedTensor((rows, n), (stride, 1), T.float4_e2m1fn)
    B = T.empty((rows, n), T.float4_e2m1fn)
    with T.Kernel(T.ceildiv(n, 16), threads=32) as block:
        tile = T.alloc_fragment((rows, 16), "float32")
        for i, j in T.Parallel(rows, 16):
            tile[i, j] = A[i, block * 16 + j] * 2
        T.copy(tile, B[0, block * 16])
    return B


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("spelling", ["uint8", "int8", "float4_e2m1fn_x2"])
def test_sizes_count_elements_and_tensors_count_bytes(device, spelling, tmp_path):
    torch = pytest.importorskip("torch")
    whole = random_bytes(3, 20)
    given = torch.from_numpy(whole).to(device).view(getattr(torch, spelling))[:, :11]
    expected = pack(np.clip(unpack(whole[:, :11], "float4_e2m1fn") * 2, -6, 6), "float4_e2m1fn")
    kernel = tilec.compile(doubled.get_tir(given))
    kernel.export(tmp_path / "doubled")
    for function in (kernel, tilec.load(tmp_path / "doubled")):
        result = function(given)
        assert result.dtype == torch.float4_e2m1fn_x2
        np.testing.assert_array_equal(result.view(torch.uint8).cpu(), expected)
    (seen, _) = doubled.get_tir(given).params
    assert (seen.dtype, seen.shape[0], seen.strides) == ("float4_e2m1fn", 3, (40, 1))


def test_calls_that_do_not_fit():
    n = T.dynamic("n")

    @T.prim_func
    def program(X: T.Tensor(n), Q: T.Tensor(n, "int4"), Fixed: T.Tensor(8, "int4")):
        with T.Kernel(1):
            T.copy(X, Q)

    kernel, fixed = tilec.compile(program, target="sm_80"), np.zeros(4, "int8")
    with pytest.raises(tilec.ArgumentError, match="`n` must be even"):
        kernel.interpret(np.zeros(5, "float32"), np.zeros(2, "int8"), fixed)
    with pytest.raises(tilec.ArgumentError, match="counts bytes, each of two int4"):
        kernel.interpret(np.zeros(4, "float32"), np.zeros(2, "int8"), np.zeros(8, "int8"))
    with pytest.raises(tilec.ArgumentError, match="must have dtype int8 or uint8, but has float32"):
        kernel.interpret(np.zeros(4, "float32"), np.zeros(2, "float32"), fixed)


@pytest.mark.parametrize(
    ("misuse", "match"),
    [
        (lambda A, s: T.alloc_shared((4, 7), "int4"), "must be even, not 7"),
        (lambda A, s: T.alloc_var("int4"), "only tensors and tiles hold int4"),
        (lambda A, s: T.atomic_add(A[0, 0], 1), "cannot take `A`, which holds int4"),
        (lambda A, s: T.reduce_max(s, T.alloc_fragment(16, "int8")), "cannot take `s`"),
        (lambda A, s: T.cumsum(s), "cannot take `s`"),
        (lambda A, s: T.print(s), "cannot take `s`"),
        (
            lambda A, s: T.gemm(s, T.view(s, dtype=T.float4_e2m1fn), T.alloc_fragment((16, 16), "int32")),
            "T.copy converts a tile",
        ),
        (lambda A, s: T.async_copy(A[0, 1], s), "may start or end inside one"),
        (lambda A, s: T.view(T.alloc_fragment(8, "int4"), 4, "uint8"), "hold each 4-bit element apart"),
        (lambda A, s: T.cast(1.0, "float4_e2m1fnx2"), "is two numbers"),
        (lambda A, s: T.alloc_tmem((128, 64), "int4"), "int4"),
    ],
)
def test_what_is_refused(misuse, match):
    with refused("lambda A, s", match):

        @T.prim_func
        def program(A: T.Tensor((16, 16), "int4")):
            with T.Kernel(1):
                s = T.alloc_shared((16, 16), "int4")
                misuse(A, s)
