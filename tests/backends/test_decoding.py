"""4- and 8-bit codes are decoded to the same bits by every idiom, for all 256 bytes."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Out, as_type, check
from tests.schedule.decisions import planned

BYTES = np.random.default_rng(0).permutation(512).astype(np.uint8)
CODES = np.stack([BYTES & 15, BYTES >> 4], axis=-1).astype(np.int64)
SIGNED = np.where(CODES > 7, CODES - 16, CODES)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[CODES & 7] * np.where(CODES > 7, -1, 1)
SIGN_AND_POWER = 2.0 ** (CODES % 8 - 3) * np.where(CODES > 7, -1, 1)
PAIRS, PERMUTES = "two at a time", "by byte permutes"


def low_first(byte, j):
    return T.cast(byte, "int32") >> j % 2 * 4 & 15


def high_first(byte, j):
    return T.if_then_else(j % 2 == 0, T.cast(byte, "int32") // 16, T.cast(byte, "int32") % 16)


def by_shifts(byte, j):
    return T.reinterpret(T.cast(low_first(byte, j) << 4, "uint8"), "int8") >> T.cast(4, "int8")


def by_test(byte, j):
    code = low_first(byte, j)
    return T.if_then_else(code > 7, code - 16, code)


def small_float(byte, j):
    code = low_first(byte, j)
    size = T.if_then_else(code % 8 < 2, code % 2, (2 + code % 2) << T.max(code % 8 // 2 - 1, 0))
    return T.cast(size, "float32") * T.if_then_else(code > 7, -0.5, 0.5)


def power(byte, j):
    code = low_first(byte, j)
    return T.reinterpret((code % 8 + 124) << 23 | code // 8 << 31, "float32")


SPELLINGS = {
    "shifts": (by_shifts, "float16", SIGNED, PAIRS),
    "test": (by_test, "bfloat16", SIGNED, PAIRS),
    "e2m1": (small_float, "bfloat16", E2M1, PAIRS),
    "e2m1 in float16": (small_float, "float16", E2M1, PAIRS),
    "power": (power, "bfloat16", SIGN_AND_POWER, PAIRS),
    "squares": (
        lambda byte, j: low_first(byte, j) * low_first(byte, j) * 7 - 99,
        "float16",
        CODES**2 * 7 - 99,
        PERMUTES,
    ),
    "high first": (high_first, "bfloat16", CODES[:, ::-1], PERMUTES),
    "bytes": (by_shifts, "int8", SIGNED, PERMUTES),
    "bytes, high first": (high_first, "uint8", CODES[:, ::-1], PERMUTES),
    "fp8": (small_float, "float8_e4m3fn", E2M1, PERMUTES),
    "rounded": (lambda byte, j: low_first(byte, j) - 301, "bfloat16", CODES - 301, PERMUTES),
    "the whole byte": (lambda byte, j: low_first(byte, j) + byte, "float16", CODES + BYTES[:, None], None),
    "the position": (lambda byte, j: low_first(byte, j) + j % 4, "float16", CODES.reshape(-1, 4) + np.arange(4), None),
}


def decoder(spelling, dtype):
    @T.prim_func
    def main(Packed: T.Tensor((512,), "uint8"), Values: T.Tensor((1024,), dtype)):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(1024):
                Values[j] = T.cast(spelling(Packed[j // 2], j), dtype)

    return main


def ways(compiled):
    remarks = (x.message for x in compiled.remarks if (x.topic, x.verdict) == ("decode_tables", "applied"))
    return {message.split("decoded ")[1] for message in remarks}


@pytest.mark.parametrize("name", SPELLINGS)
def test_any_spelling_of_four_bits(run, name):
    spelling, dtype, expected, way = SPELLINGS[name]
    program = decoder(spelling, dtype)
    assert ways(planned(program)) == ({way} if way else set())
    assert ways(planned(program, decode_tables=False)) == set()
    values = np.zeros(1024, tilec.DataType(dtype).as_numpy())
    run(tilec.compile(program, target="sm_90a"), BYTES, values)
    assert values.tobytes() == as_type(expected.ravel(), dtype).tobytes()  # with the signs of zeros


def test_approximate_arithmetic_is_left_to_the_gpu():
    program = decoder(lambda byte, j: T.exp2(T.cast(low_first(byte, j), "float32")), "float16")
    assert "exp2" in planned(program).source.split('extern "C"')[1]


@pytest.mark.parametrize(
    ("stored", "offset", "dtype"),
    [("int8", 0, "bfloat16"), ("uint8", 0, "bfloat16"), ("uint8", -100, "bfloat16"), ("int8", 0, "float16")],
)
def test_bytes_need_no_conversion_instruction(run, stored, offset, dtype):
    @T.prim_func
    def main(Codes: T.Tensor((512,), stored), Values: T.Tensor((512,), dtype)):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(512):
                Values[j] = T.cast(T.cast(Codes[j], "int32") + offset if offset else Codes[j], dtype)

    codes = BYTES.view(stored)
    kernel = check(run, "sm_80", main, codes, Out(codes.astype(np.int64) + offset, dtype))
    assert "(float)" not in kernel.get_kernel_source().split('extern "C"')[1]


def test_integers_far_below_zero_round_as_usual(run):
    program = decoder(lambda byte, j: low_first(byte, j) - 301, "bfloat16")
    expected = Out(CODES.ravel() - 301, "bfloat16")
    check(run, "sm_80", program, BYTES, expected, pass_configs={"tilec.decode_tables": False})
