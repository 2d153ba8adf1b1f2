"""CUDA's half and bfloat16 intrinsics, and imported source that uses those types."""

import numpy as np

import tilec
import tilec.language as T
from tests.checking import Draw, Out, as_type, check, wide

SOURCE = """
TL_DEVICE void scale_pair(half_t* pair, const bfloat16_t factor) {
  half2* both = reinterpret_cast<half2*>(pair);
  const uint32_t factors = __pack_half2(half(float(factor)), half(float(factor)));
  *both = __hmul2(*both, *reinterpret_cast<const half2*>(&factors));
}
template <class T> __device__ T twice(T x) { return x + x; }
"""


def test_conversions_by_name_need_no_header(run):
    @T.prim_func
    def main(X: T.Tensor((128,)), Y: T.Tensor((5, 128))):
        with T.Kernel(1):
            for i in T.Parallel(128):
                down, up = (
                    T.call_extern(T.float16, "__float2half_rd", X[i]),
                    T.call_extern("float16", "__float2half_ru", X[i]),
                )
                Y[0, i], Y[1, i] = down, T.call_extern("float16", "__hsub", up, down)
                Y[2, i] = T.call_extern("int32", "__half2int_ru", down)
                cut = T.call_pure_extern("bfloat16", "__float2bfloat16_rz", X[i])
                Y[3, i] = T.call_extern("float32", "__bfloat162float", cut)
                Y[4, i] = T.call_extern("uint16", "__bfloat16_as_ushort", cut)

    x = Draw().normal(128, dtype="float32", scale=20)
    step = 2.0 ** (np.floor(np.log2(np.abs(x))) - 10)
    down, up, bits = np.floor(x / step) * step, np.ceil(x / step) * step, x.view("uint32") >> 16
    expected = np.array([down, up - down, np.ceil(down), (bits << 16).view("float32"), bits])
    assert "#include" not in check(run, "sm_80", main, x, Out(expected)).get_kernel_source()


def test_source_and_intrinsics_get_cudas_types(run):
    @T.prim_func
    def main(H: T.Tensor((64,), "float16"), B: T.Tensor((32,), "bfloat16"), Y: T.Tensor((3, 32))):
        with T.Kernel(1, threads=32):
            T.import_source(SOURCE)
            half = T.get_thread_binding()  # a name of CUDA's too
            T.call_extern("scale_pair", T.address_of(H[half * 2]), B[half], dtype="float16")
            Y[0, half] = T.call_extern("bfloat16", "twice", B[half])
            Y[1, half] = T.call_extern("float16", "__hfma", H[half * 2], H[half * 2 + 1], T.float16(1))
            Y[2, half] = T.hypot(B[half] * 3.0, B[half] * 4.0)

    h, b, y = Draw(1).integers(64), Draw(2).integers(32, dtype="bfloat16"), np.full((3, 32), np.nan, "float32")
    scaled = wide(h).reshape(32, 2) * wide(b)[:, None]
    run(tilec.compile(main, target="sm_80"), h, b, y)
    np.testing.assert_array_equal(h, as_type(scaled.ravel(), "float16"))
    np.testing.assert_allclose(y, [2 * wide(b), scaled.prod(1) + 1, 5 * np.abs(wide(b))], rtol=1e-6)


def test_source_with_types_of_its_own_gets_no_header():
    source = "// no half here\nstruct half2 { int bits; };\n__device__ int half(int x) { return half2{x}.bits / 2; }"

    @T.prim_func
    def main(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32, prelude=source):
            Y[0] = T.call_extern("int32", "half", Y[1])

    assert "#include" not in tilec.compile(main, target="sm_80").get_kernel_source()
