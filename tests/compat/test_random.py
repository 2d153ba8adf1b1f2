"""Random numbers are the words of Philox, as cuRAND arranges them."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, check, product, refused


def philox(key, counter):
    """Of Python ints of 64 and 128 bits."""
    keys, words = [key % 2**32, key >> 32], [(counter >> 32 * n) % 2**32 for n in range(4)]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(words[0] * 0xD2511F53, 2**32), divmod(words[2] * 0xCD9E8D57, 2**32)
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


def stream(seed, sequence, first, count):
    return [philox(seed, (sequence << 64) + at // 4)[at % 4] for at in range(first, first + count)]


def test_the_reference_gives_the_published_vectors():
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox(2**64 - 1, 2**128 - 1) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def test_words_follow_from_seed_sequence_and_offset(run):
    @T.prim_func
    def main(seed: T.int64, Y: T.Tensor((2, 2, 32, 7), "uint32")):
        with T.Kernel(2, 2, threads=32) as (bx, by):
            t = T.get_thread_binding()
            T.rng_init(seed, off=T.int64(2**34 - 16) + t)
            for k in T.serial(7):
                Y[by, bx, t, k] = T.rng_rand()

    seed = 0x1234_5678_9ABC_DEF1
    expected = [stream(seed, thread, 2**34 - 16 + thread % 32, 7) for thread in range(128)]
    check(run, "sm_80", main, seed, Out(np.reshape(expected, (2, 2, 32, 7)), "uint32"))


@pytest.mark.parametrize("bits", [32, pytest.param(64, marks=pytest.mark.sweep)])
def test_floats_are_made_of_those_words(run, bits):
    @T.prim_func
    def main(Y: T.Tensor((32, 4), f"float{bits}")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            T.rng_init(7, t + 100)
            Y[t, 0] = T.rng_rand_float(bits)
            for k in T.serial(1, 4):
                Y[t, k] = T.rng_rand_float(bits, "normal")

    words = np.array([stream(7, t + 100, 0, 9) for t in range(32)])
    fine = (words[:, 1:5] + 0.5) / 2**32 if bits == 32 else ((words[:, 1::2] ^ words[:, 2::2] << 21) + 0.5) / 2**53
    radius, angle = np.sqrt(-2 * np.log(fine[:, ::2])), 2 * np.pi * fine[:, 1::2]
    sines, cosines = radius * np.sin(angle), radius * np.cos(angle)
    expected = np.stack([(words[:, 0] + bits / 64) / 2**32, sines[:, 0], cosines[:, 0], sines[:, 1]], axis=1)
    check(run, "sm_80", main, Out(expected, f"float{bits}", tolerance=1e-5 if bits == 32 else 1e-12))


def test_threads_that_share_an_element_agree_on_its_number(run):
    @T.prim_func
    def main(Y: T.Tensor((8, 128))):
        with T.Kernel(1):
            row, tile = T.alloc_fragment((8,), "float32"), T.alloc_fragment((8, 128), "float32")
            T.rng_init(3)
            for i in T.Parallel(8):
                row[i] = T.rng_rand_float()
            for i, j in T.Parallel(8, 128):
                tile[i, j] = row[i]
            T.copy(tile, Y)

    y = np.full((8, 128), np.nan, "float32")
    run(tilec.compile(main, target="sm_80"), y)
    assert (y == y[:, :1]).all() and len(set(y[:, 0])) == 8


def test_a_stream_for_each_element_gives_one_dropout_under_any_layout(run):
    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), Y: T.Tensor((64, 16))):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 16), "float16")
            c = T.alloc_fragment((64, 16), "float32")
            T.copy(A, a)
            T.copy(A[0, 0], b)
            T.gemm(a, b, c, clear_accum=True)
            for i, j in T.Parallel(64, 16):
                T.rng_init(5, i * 16 + j)
                Y[i, j] = c[i, j] if T.rng_rand_float() > 0.5 else 0

    a = Draw().integers(64, 16)
    kept = np.reshape([stream(5, element, 0, 1)[0] >= 2**31 for element in range(1024)], (64, 16))
    check(run, "sm_90a", main, a, Out(product(a, a[:16]) * kept))


def test_a_draw_needs_a_stream():
    with refused("T.rng_rand()", "T.rng_init"):

        @T.prim_func
        def main(Y: T.Tensor((1,), "uint32")):
            with T.Kernel(1):
                Y[0] = T.rng_rand()
