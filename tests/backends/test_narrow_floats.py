"""Pairs of 16-bit and 8-bit floats share an instruction, and round as single elements do."""

import re

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.backends.support import cuda
from tests.checking import Draw, Out, as_type, check, wide

HALVES = ["float16", "bfloat16"]
N = 1024
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about infinities


def any_bits(dtype, count, seed=0):
    """With subnormal numbers and NaNs, and at first every pair of the special values."""
    values = Draw(seed).rng.integers(0, 1 << 16, (count, N), np.uint16).view(as_type(0, dtype).dtype)
    values[1, : N // 2] = as_type(wide(values[0, : N // 2]) * Draw(seed).rng.normal(size=N // 2), dtype)
    values[:2, :25] = as_type(np.reshape(np.meshgrid(*[[0.0, -0.0, np.inf, -np.inf, np.nan]] * 2), (2, 25)), dtype)
    return values


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", HALVES)
def test_arithmetic_is_packed_and_rounds_after_each_operation(run, dtype, target):
    @T.prim_func
    def kernel(X: T.Tensor((3, N), dtype), Y: T.Tensor((8, N), dtype), Odd: T.Tensor((3, 33), dtype)):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(N):
                a, b, c = X[0, i], X[1, i], X[2, i]
                Y[0, i] = a + b
                Y[1, i] = a - b
                Y[2, i] = a * b
                Y[3, i] = a * b + c
                Y[4, i] = T.max(-a, T.min(T.abs(b), c))
                Y[5, i] = T.float32(a) * T.float32(b)
                Y[6, i] = T.float32(a) * 0.1
                Y[7, i] = a / b - c
            for i in T.Parallel(33):
                Odd[0, i], Odd[1, i], Odd[2, i] = X[0, i] + X[1, i], X[0, i] - X[1, i], X[0, i] * X[1, i]

    def rounded(values):
        return wide(as_type(as_type(values, "float32"), dtype))

    a, b, c = wide(x := any_bits(dtype, 3))
    chosen, tenth = np.fmax(-a, np.fmin(abs(b), c)), a * np.float32(0.1)
    expected = rounded([a + b, a - b, a * b, rounded(a * b) + c, chosen, a * b, tenth, rounded(a / b) - c])
    built = check(run, target, kernel, x, Out(expected, dtype), Out(expected[:3, :33], dtype))
    kind = "f16x2" if dtype == "float16" else "bf16x2"
    sums = {"fma.rn"} if (dtype, target) == ("bfloat16", "sm_80") else {"add.rn", "sub.rn", "mul.rn"}
    assert set(re.findall(rf"([\w.]+)\.{kind} ", built.get_ptx())) == {*sums, "min", "max", "neg", "abs"}
    assert not re.search(r"cvt\.rn\.b?f16\.f32", built.get_ptx())


def test_a_zero_keeps_its_sign_where_bfloat16_has_only_the_fused_instruction(run):
    @T.prim_func
    def kernel(X: T.Tensor((2, 64), "bfloat16"), Y: T.Tensor((3, 64), "uint16")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                for row, value in enumerate([X[0, i] + X[1, i], X[0, i] - X[1, i], X[0, i] * X[1, i]]):
                    Y[row, i] = T.reinterpret(value, "uint16")

    a, b = x = Draw().rng.choice([0.0, -0.0, 1.0, -1.0], (2, 64))
    expected = as_type([a + b, a - b, a * b], "bfloat16").view(np.uint16)
    check(run, "sm_80", kernel, as_type(x, "bfloat16"), Out(expected, "uint16"))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_eight_bit_floats_convert_in_pairs(run, dtype):
    @T.prim_func
    def kernel(
        Codes: T.Tensor((256,), dtype),
        Halves: T.Tensor((N,), "float16"),
        Widened: T.Tensor((256,), "float16"),
        Brain: T.Tensor((256,), "bfloat16"),
        Floats: T.Tensor((256,), "float32"),
        Narrowed: T.Tensor((N,), dtype),
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(256):
                Widened[i], Brain[i], Floats[i] = Codes[i], Codes[i], Codes[i]
            T.copy(Halves, Narrowed)

    codes, halves = np.arange(256, dtype=np.uint8).view(as_type(0, dtype).dtype), any_bits("float16", 2)[0]
    largest = T.dtype(dtype).highest
    outputs = [Out(wide(codes), each) for each in (*HALVES, "float32")]
    built = check(run, "sm_90a", kernel, codes, halves, *outputs, Out(np.clip(wide(halves), -largest, largest), dtype))
    text, name = cuda(kernel), dtype[7:11]
    assert f"{name}_to_float(" not in text and f"float_to_{name}(" not in text
    assert f"cvt.rn.satfinite.{name}x2.f16x2" in built.get_ptx()


@pytest.mark.parametrize("dtype", HALVES)
def test_packed_integers_become_floats_without_a_conversion(run, dtype):
    @T.prim_func
    def kernel(Bytes: T.Tensor((256,), "uint8"), Words: T.Tensor((64,), "int32"), Y: T.Tensor((5, 512), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(512):
                nibble = (T.int32(Bytes[i // 2]) >> (i % 2 * 4)) & 15
                Y[0, i] = nibble - 8
                Y[1, i] = (nibble ^ 8) - 8
                Y[2, i] = (Words[i // 8] >> (i % 8 * 4)) & 15
                Y[3, i] = (Words[i // 8] >> (i % 8 // 2 * 4 + i % 2 * 16)) & 15
                Y[4, i] = T.reinterpret(T.uint16((nibble >> 1) * 64 + 0x3C00 | (nibble & 1) << 15), dtype)

    octets, words = np.arange(256, dtype=np.uint8), Draw().integers(64, dtype="int32", low=-(2**31), high=2**31 - 1)
    i = np.arange(512)
    nibble = octets[i // 2] >> (i % 2 * 4) & 15
    bits = ((nibble >> 1) * 64 + 0x3C00 | (nibble & 1) << 15).astype(np.uint16).view(as_type(0, dtype).dtype)
    fields = [words[i // 8] >> shift & 15 for shift in (i % 8 * 4, i % 8 // 2 * 4 + i % 2 * 16)]
    expected = np.array([nibble - 8, (nibble ^ 8) - 8, *fields, wide(bits)])
    built = check(run, "sm_90a", kernel, octets, words, Out(expected, dtype))
    assert not re.search(r"cvt\.rn\.", built.get_ptx())


def test_iterations_that_depend_on_each_other_keep_their_order(run):
    @T.prim_func
    def kernel(X: T.Tensor((32, 8), "float16"), Y: T.Tensor((32, 9), "float16")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            x, total = T.alloc_local((10,), "float16"), T.alloc_local((1,), "float16")
            x[0], total[0] = 1, 0
            for i in T.serial(8):
                x[i + 1] = x[i] * X[t, i]
            for i in T.serial(8):
                total[0] += x[i] * x[i]
                x[i] = x[i] + total[0]
            for i in T.serial(9):
                Y[t, i] = x[i]

    x = Draw().integers(32, 8, low=-1, high=1)
    expected = np.cumprod(np.hstack([np.ones((32, 1)), x]), axis=1)
    expected[:, :8] += np.cumsum(expected[:, :8] ** 2, axis=1)
    check(run, "sm_80", kernel, x, Out(expected, "float16"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_product_is_fused_into_its_running_sum(run, dtype):
    """(1 + e)(1 - e) - 1 is -e^2, and 0 if the product is rounded first."""

    @T.prim_func
    def main(X: T.Tensor((3, 32), dtype), Y: T.Tensor((32,), dtype)):
        with T.Kernel(1, threads=32):
            tx, total = T.get_thread_binding(), T.alloc_local((1,), dtype)
            total[0] = X[2, tx]
            total[0] += X[0, tx] * X[1, tx]
            Y[tx] = total[0]

    small = np.full(32, 2.0**-6)
    x, y = as_type([1 + small, 1 - small, -np.ones(32)], dtype), as_type(np.full(32, np.nan), dtype)
    run(tilec.compile(main, target="sm_90a"), x, y)
    np.testing.assert_array_equal(wide(y), -(small**2))
