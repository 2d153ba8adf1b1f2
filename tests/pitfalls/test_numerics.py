import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Out, as_type, product


@pytest.mark.parametrize("static", [True, False], ids=["static stride", "dynamic stride"])
def test_offsets_beyond_32_bits(run, target, static):
    pitch = 2**30 + 16
    stride = pitch if static else T.dynamic("stride")

    @T.prim_func
    def main(A: T.StridedTensor((3, 16), (stride, 1), T.int8), B: T.Tensor((4, 16), T.int8)):
        with T.Kernel(3, threads=32) as row:
            for j in T.Parallel(16):
                B[row, j] = A[row, j]
            if row == 0:
                T.copy(A[2, :], B[3, :])

    # The system gives memory only to the pages that are touched.
    a = np.ndarray((3, 16), np.int8, np.zeros(2 * pitch + 16, np.int8), strides=(pitch, 1))
    a[...] = np.arange(1, 49).reshape(3, 16)
    kernel = tilec.compile(main, target=target)
    for call in (kernel.interpret, lambda *args: run(kernel, *args)):
        b = np.zeros((4, 16), np.int8)
        call(a, b)
        np.testing.assert_array_equal(b, a[[0, 1, 2, 2]])


def test_division_rounds_down(check, draw):
    @T.prim_func
    def main(A: T.Tensor((64,), T.int32), B: T.Tensor((64,), T.int32), C: T.Tensor((10, 64), T.int32)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                a, b = A[i], B[i]
                C[0, i], C[1, i] = a // b, a % b
                C[2, i], C[3, i] = a // 8, a % 8
                C[4, i], C[5, i] = a // -3, a % -3
                C[6, i], C[7, i] = (i - 20) // 6, (i - 20) % 6
                C[8, i], C[9, i] = T.truncdiv(a, b), T.truncmod(a, b)

    a, b = draw.integers(64, dtype="int32", low=-50, high=50), draw.rng.choice(np.int32([-7, -2, -1, 1, 4, 9]), 64)
    pairs = [np.divmod(a, b), np.divmod(a, 8), np.divmod(a, -3), np.divmod(np.arange(64) - 20, 6)]
    check(main, a, b, Out(np.concatenate([*pairs, [np.trunc(a / b), np.fmod(a, b)]]), "int32"))


def test_conversions_go_by_value_and_round_once(check):
    @T.prim_func
    def main(
        Wide: T.Tensor((4,), T.int64),
        X: T.Tensor((4,)),
        Brain: T.Tensor((2, 4), T.bfloat16),
        Half: T.Tensor((4,), T.float16),
        Byte: T.Tensor((4,), T.float8_e4m3fn),
        Whole: T.Tensor((4,), T.int32),
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                Brain[0, i] = Wide[i]
                Brain[1, i] = T.int32(Wide[i] >> 10)
                T.atomic_add(Half[i], X[i])
                Byte[i] = X[i]
                Whole[i] = X[i]

    # Just past a tie of bfloat16, which rounding to float32 first would land on.
    wide = np.int64([2**40 + 2**32 + 2**10, 2**40 + 2**32, -(2**40 + 3 * 2**32), 2**10])
    brain = np.array([2**40 + 2**33, 2**40, -(2**40 + 2**34), 2**10], float)
    x = np.float32([1000.3, -2.75, 17, 0.1])
    outputs = Out(np.stack([brain, brain / 2**10]), "bfloat16"), Out(as_type(x, "float16") + 1, "float16", 1)
    check(main, wide, x, *outputs, Out([448, -2.75, 16, 0.1015625], "float8_e4m3fn"), Out([1000, -2, 17, 0], "int32"))


def test_constants_fold_in_their_type_and_print_without_loss(check):
    @T.prim_func
    def main(Double: T.Tensor((3,), T.float64), Single: T.Tensor((5,)), Long: T.Tensor((2,), T.int64)):
        with T.Kernel(1, threads=32):
            if T.get_thread_binding() == 0:
                Double[0], Double[1], Double[2] = T.float64(0.1), T.float64(5e-324), T.float64(T.float32(0.1))
                Single[0], Single[1], Single[2] = 1 / 3, T.min_value(T.float32), 1e-45
                Single[3] = T.float16(2048) + T.float16(1)
                Single[4] = T.int8(100) + T.int8(100)
                Long[0], Long[1] = T.min_value(T.int64), 2**53 + 1

    single = [1 / 3, np.finfo("float32").min, 1e-45, 2048, -56]
    check(main, Out([0.1, 5e-324, float(np.float32(0.1))], "float64"), Out(single), Out([-(2**63), 2**53 + 1], "int64"))


def test_selects_stay_selects_and_nan_follows_ieee(check):
    @T.prim_func
    def main(X: T.Tensor((4, 8)), Weight: T.Tensor((4, 8)), Y: T.Tensor((2, 4, 8)), Peaks: T.Tensor((2, 4))):
        with T.Kernel(1):
            x = T.alloc_fragment((4, 8), T.float32)
            peak = T.alloc_fragment((4,), T.float32)
            T.copy(X, x)
            for i, j in T.Parallel(4, 8):
                Y[0, i, j] = T.if_then_else(Weight[i, j] != 0, x[i, j] * Weight[i, j], 0)
                Y[1, i, j] = x[i, j] * 0 + (x[i, j] - x[i, j])
            T.reduce_max(x, peak, dim=1)
            T.copy(peak, Peaks[0, :])
            T.reduce_max(x, peak, dim=1, nan_propagate=True)
            T.copy(peak, Peaks[1, :])

    x = np.arange(32, dtype="float32").reshape(4, 8)
    x[0], x[1, 7], x[2, 3] = -np.inf, np.nan, np.inf
    finite = np.isfinite(x)
    y = np.stack([np.where(finite, x, 0), np.where(finite, 0, np.nan)])
    check(main, x, as_type(finite, "float32"), Out(y), Out([[-np.inf, 14, np.inf, 31], [-np.inf, np.nan, np.inf, 31]]))


def test_a_mask_hides_garbage_and_may_hide_a_whole_row(check, agree, draw):
    @T.prim_func
    def main(Q: T.Tensor((64, 32), T.float16), K: T.Tensor((64, 32), T.float16), shift: T.int32, Peak: T.Tensor((64,))):
        with T.Kernel(1):
            q = T.alloc_shared((64, 32), T.float16)
            k = T.alloc_shared((32, 32), T.float16)
            score = T.alloc_fragment((64, 32), T.float32)
            peak = T.alloc_fragment((64,), T.float32)
            T.copy(Q, q)
            T.fill(peak, -T.infinity(T.float32))
            for step in T.Pipelined(2, num_stages=2):
                T.copy(K[32 * step, 0], k)
                T.gemm(q, k, score, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 32):
                    score[i, j] = T.if_then_else(32 * step + j <= i + shift, score[i, j], -T.infinity(T.float32))
                T.reduce_max(score, peak, dim=1, clear=False, nan_propagate=True)
            T.copy(peak, Peak)

    def peaks(shift):
        return Out(np.where(np.tri(64, k=shift), product(q, k.T), -np.inf).max(axis=1))

    q, k = draw.integers(2, 64, 32)
    kernel = check(main, q, k, 31, peaks(31))
    k[54:] = np.nan
    agree(kernel, q, k, -10, peaks(-10))


def test_float32_operands_lose_their_low_13_bits(check, draw):
    @T.prim_func
    def main(A: T.Tensor((64, 16)), B: T.Tensor((16, 16)), C: T.Tensor((64, 16))):
        with T.Kernel(1):
            a = T.alloc_shared((64, 16), T.float32)
            b = T.alloc_shared((16, 16), T.float32)
            acc = T.alloc_fragment((64, 16), T.float32)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, C)

    a = draw.normal(64, 16, dtype="float32")
    check(main, a, np.eye(16, dtype="float32"), Out((a.view("uint32") >> 13 << 13).view("float32")))
