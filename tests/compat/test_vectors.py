"""Short vectors, wide accesses and single instructions."""

import numpy as np
import pytest

import tilec
import tilec.language as T
from tests.checking import Draw, Out, check, product, refused, wide


def test_pairs_compute_lane_by_lane(run):
    @T.prim_func
    def main(X: T.Tensor((32, 8), "bfloat16"), Y: T.Tensor((32, 6)), Bits: T.Tensor((32,), "uint32")):
        with T.Kernel(1, threads=32):
            t, most = T.get_thread_binding(), T.alloc_local((1,), T.bfloat16x2)
            T.clear(most)
            for j in T.unroll(4):
                most[0] = T.max2(T.abs2(T.bfloat16x2(X[t, j * 2], X[t, j * 2 + 1])), most[0])
            for j in T.serial(2):
                Y[t, j] = T.view(most, (2,), T.bfloat16)[j]
            first = T.cast(X[t, 0:2], "float32x2")
            Y[t, T.Ramp(2, 1, 2)] = T.fma2(first, T.Broadcast(0.5, 2), T.Shuffle([first], [1, 0]))
            Y[t, 4:6] = T.sub2(X[t, 2:4], most[0]) * 2 - T.extract_lane(first, 1)
            Bits[t] = T.reinterpret(X[t, 6:8], "uint32")

    given = Draw().integers(32, 8, dtype="bfloat16", low=-9, high=9)
    x = wide(given)
    most = np.abs(x).reshape(32, 4, 2).max(1)
    expected = np.hstack([most, x[:, :2] / 2 + x[:, 1::-1], (x[:, 2:4] - most) * 2 - x[:, 1:2]])
    check(run, "sm_80", main, given, Out(expected), Out(given.view("uint32")[:, 3], "uint32"))


def test_loads_and_stores_have_their_width(run):
    @T.prim_func
    def main(X: T.Tensor((32, 8), "float16"), Y: T.Tensor((32, 8), "float16"), Z: T.Tensor((32, 2), "float16")):
        with T.Kernel(1, threads=32):
            t, tile = T.get_thread_binding(), T.alloc_shared((32, 8), "float16")
            T.sts128(tile[t, 0], T.ldg128(X[t, 0:8], pred=t < 20))
            T.stg128(Y[t, :], T.reinterpret(T.lds128(tile[31 - t, 0]), "float16x8") + T.__ldg(X[0, 0]), pred=t != 3)
            T.stg32(Z[t, 0], T.ldg32(X[t, 4]))

    x, rows = Draw().integers(32, 8), np.arange(32)[:, None]
    expected = np.where(rows != 3, np.where(rows < 20, x, 0)[::-1] + x[0, 0], 7)
    kernel = check(run, "sm_80", main, x, Out(expected, "float16", initial=7), Out(x[:, 4:6], "float16"))
    assert all(form in kernel.get_stage("ptx") for form in ("ld.global.nc.v4", "st.shared.v4", "st.global.v4"))


def test_a_product_from_single_instructions(run):
    @T.prim_func
    def main(A: T.Tensor((16, 32), "float16"), B: T.Tensor((32, 8), "float16"), C: T.Tensor((16, 8))):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            a_tile, b_tile = T.alloc_shared((16, 32), "float16"), T.alloc_shared((32, 8), "float16")
            a, b, c = T.alloc_local((8,), "float16"), T.alloc_local((8,), "float16"), T.alloc_local((4,), "float32")
            T.copy(A, a_tile)
            T.copy(B, b_tile)
            T.clear(c)
            T.ptx_ldmatrix(True, 4, T.access_ptr(b_tile[t, 0], "r", extent=8), T.access_ptr(b, "w"))
            for k in T.unroll(2):
                T.ptx_ldmatrix(False, 4, T.access_ptr(a_tile[t % 16, k * 16 + t // 16 * 8]), T.access_ptr(a, "w"))
                T.ptx_mma(
                    "float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32", a.data, 0, b.data, k * 4, c.data, 0
                )
            for r in T.unroll(4):
                C[t // 4 + r // 2 * 8, t % 4 * 2 + r % 2] = c[r]

    a, b, c = Draw(1).integers(16, 32), Draw(2).integers(32, 8), np.full((16, 8), np.nan, "float32")
    run(tilec.compile(main, target="sm_80"), a, b, c)
    np.testing.assert_array_equal(c, product(a, b))


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [
        (lambda X, a: T.add2(X[0:2], X[0:4]), "2 lanes are needed"),
        (lambda X, a: T.reinterpret(X[0:4], "uint32"), "has 64 bits"),
        (lambda X, a: T.lds32(X[0]), "is for shared memory"),
        (lambda X, a: T.ptx_mma("", "m16n8k32", "row", "col", *["fp16"] * 3, *[a.data, 0] * 3), "m16n8k16 or m16n8k8"),
        (lambda X, a: T.ptx_mma("", "m16n8k16", "row", "col", *["fp16"] * 3, *[a.data, 0] * 3), "takes 16 bytes"),
    ],
)
def test_mistakes_are_named(mistake, phrase):
    with refused("lambda", phrase):

        @T.prim_func
        def main(X: T.Tensor((8,), "float16")):
            with T.Kernel(1):
                mistake(X, T.alloc_local((4,), "float16"))
