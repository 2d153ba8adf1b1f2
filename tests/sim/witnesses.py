"""Kernels that Triton compiles to tcgen05, each with its inputs and the numbers that it must give."""

import ast
import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon import GluonASTSource

from tests.sim import test_triton, witness_kernels
from tests.sim.support import attention, small_integers
from tilec import sim

# For each of PTX's types, numpy's and Triton's. Two e2m1 share a byte.
TYPES = {
    "f16": (np.float16, "fp16"), "bf16": (ml_dtypes.bfloat16, "bf16"), "tf32": (np.float32, "fp32"),
    "f32": (np.float32, "fp32"), "s8": (np.int8, "i8"), "s32": (np.int32, "i32"),
    "e4m3": (ml_dtypes.float8_e4m3fn, "fp8e4nv"), "e5m2": (ml_dtypes.float8_e5m2, "fp8e5"),
    "e2m1": (ml_dtypes.float4_e2m1fn, "u8"),
    "ue8m0": (ml_dtypes.float8_e8m0fnu, "u8"), "ue4m3": (ml_dtypes.float8_e4m3fn, "fp8e4nv"),
}  # fmt: skip


def compiled(function, types, constants=None, capability=100, **options):
    return _compiled(function, tuple(types), repr(constants or {}), capability, **options)


@functools.cache
def _compiled(function, types, spelt_constants, capability, **options):
    constants = ast.literal_eval(spelt_constants)
    signature = dict(zip(function.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    by_16 = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if not kind.startswith("tensordesc")}
    source = (GluonASTSource if function.is_gluon() else triton.compiler.ASTSource)(
        function, signature, constants, by_16
    )
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


parsed = functools.cache(sim.parse)


def simulate(kernel, args, grid=1, **options):
    module, blocks = parsed(kernel.asm["ptx"]), kernel.metadata.num_ctas
    x, *others = np.atleast_1d(grid)
    return sim.run_ptx(
        module,
        [*args, None, None],  # Triton's two scratch pointers
        grid=(x * blocks, *others),
        block=32 * kernel.metadata.num_warps,
        cluster=blocks,
        shared_bytes=kernel.metadata.shared,
        **{"strict_tcgen05": False, **options},
    )


def operand(seed, shape, kind):
    """Its values, whose products sum exactly, and its bytes."""
    values = small_integers(seed, shape, np.float64)
    stored = values.astype(TYPES[kind][0])
    if kind == "e2m1":
        stored = stored.view(np.uint8)[:, ::2] | stored.view(np.uint8)[:, 1::2] << 4
    return values, stored


def scaled(seed, values, kind, block):
    """The values times random scales, one for each `block` along k, and those scales."""
    choices = [0.5, 1, 2, 4] if kind == "ue8m0" else [0.5, 1, 1.5, 3]
    scales = np.random.default_rng(seed).choice(choices, (len(values), values.shape[1] // block))
    return values * scales.repeat(block, axis=1), scales.astype(TYPES[kind][0])


@dataclass(frozen=True)
class Product:
    """A use of `witness_kernels.product`. A layout is a major and a swizzle; `*_by` is "cp" or a shape of st."""

    types: str
    m: int
    n: int
    k: int
    a_layout: tuple = ("K", 128)
    b_layout: tuple = ("K", 128)
    blocks: int = 1
    a_by: str | None = None
    c_by: str | None = None
    c_swizzle: int = 128
    load: str = "32x32b"
    columns: int | None = None
    scale: tuple | None = None
    scales_by: str = "cp"

    @property
    def kernel(self):
        a, b, d = self.types.split()
        scale, block = self.scale or ("ue8m0", None)
        constants = {
            "M": self.m,
            "N": self.n,
            "SCALES": self.k // block if block else 0,
            "COLUMNS": self.columns or self.n,
        }
        for name, kind, (major, swizzle) in (("A", a, self.a_layout), ("B", b, self.b_layout)):
            constants[f"{name}_DEPTH"] = self.k // 2 if kind == "e2m1" else self.k
            constants[f"{name}_PADDED"] = kind == "e2m1" and a != b
            constants |= {f"{name}_FORMAT": kind, f"{name}_SWIZZLE": swizzle, f"{name}_MN": major == "MN"}
        constants |= {"A_BY": self.a_by, "C_BY": self.c_by, "C_SWIZZLE": self.c_swizzle}
        constants |= {"SCALES_BY": self.scales_by, "LOAD": self.load}
        types = [f"*{TYPES[kind][1]}" for kind in (a, b, scale, scale, d)]
        return compiled(witness_kernels.product, types, constants, num_ctas=self.blocks)

    def __call__(self, **options):
        a_kind, b_kind, d_kind = self.types.split()
        (a, a_bytes), (b, b_bytes) = operand(0, (self.m, self.k), a_kind), operand(1, (self.n, self.k), b_kind)
        (before, c), a_scales, b_scales = operand(2, (self.m, self.n), d_kind), None, None
        if self.scale:
            (a, a_scales), (b, b_scales) = scaled(3, a, *self.scale), scaled(4, b, *self.scale)
        stored = [
            np.ascontiguousarray(raw.T) if major == "MN" else raw
            for raw, (major, _) in ((a_bytes, self.a_layout), (b_bytes, self.b_layout))
        ]
        report = simulate(self.kernel, [*stored, a_scales, b_scales, c], **options)
        np.testing.assert_array_equal(c, a @ b.T + before * bool(self.c_by))
        return report


def map_arguments(kernel, arrays):
    """What Triton passes for each two-dimensional tensor descriptor."""
    args = []
    for array, meta in zip(arrays, kernel.metadata.tensordesc_meta, strict=True):
        dtype, box = {2: 9, 4: 7}[array.itemsize], meta["block_size"][::-1]
        args += [sim.TensorMap(array, dtype, array.shape[::-1], array.strides[:1], box, meta["swizzle"])]
        args += [*array.shape, array.shape[1], 1]
    return args


@dataclass(frozen=True)
class StagedProduct:
    """A use of `witness_kernels.staged_product`. A spread says, for each bit of a block's rank, which part it holds."""

    m: int
    a_spread: list
    b_spread: list
    c_spread: list
    pairs: bool
    multicast: bool

    @property
    def kernel(self):
        layout = "NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, cga_layout={})".format
        tiles = ((self.m, self.a_spread), (64, self.b_spread))
        types = [f"tensordesc<bf16[{rows},64],{layout(spread)}>" for rows, spread in tiles]
        constants = {"SPREAD": self.c_spread, "PAIRS": self.pairs, "MULTICAST": self.multicast}
        blocks = 1 << len(self.c_spread)
        return compiled(witness_kernels.staged_product, [*types, "*fp32", "i32"], constants, num_ctas=blocks)

    def __call__(self, **options):
        (a, a_bytes), (b, b_bytes) = operand(0, (self.m, 320), "bf16"), operand(1, (64, 320), "bf16")
        c = np.full((self.m, 64), np.nan, np.float32)
        report = simulate(self.kernel, [*map_arguments(self.kernel, [a_bytes, b_bytes]), c, 5], **options)
        np.testing.assert_array_equal(c, a @ b.T)
        return report


def gathered_rows(swizzle, **options):
    """Two boxes to a row, the second of which overhangs the tensor. Some rows lie outside it."""
    (values, stored), width = operand(0, (50, swizzle), "f16"), swizzle
    rows = np.random.default_rng(0).integers(-5, 55, 32, np.int32)
    layout = f"NVMMASharedLayout(swizzle_byte_width={swizzle}, element_bitwidth=16)"
    kernel = compiled(witness_kernels.gathered_rows, [f"tensordesc<fp16[1,{width}],{layout}>", "*i32", "*fp16", "i32"])
    out = np.full((32, width), np.nan, np.float16)
    report = simulate(kernel, [*map_arguments(kernel, [stored]), rows, out, 16], **options)
    np.testing.assert_array_equal(out, np.pad(values, ((0, 10), (0, 16)))[rows, 16:])
    return report


def two_issuers(**options):
    (a, a_bytes), (b, b_bytes) = operand(0, (256, 64), "f16"), operand(1, (64, 64), "f16")
    c = np.full((256, 64), np.nan, np.float32)
    report = simulate(
        compiled(witness_kernels.two_issuers, ["*fp16", "*fp16", "*fp32"]), [a_bytes, b_bytes, c], **options
    )
    np.testing.assert_array_equal(c, a @ b.T)
    return report


def row_maxima(**options):
    values, maxima = np.random.default_rng(0).standard_normal((128, 32), np.float32), np.full(128, np.nan, np.float32)
    report = simulate(compiled(witness_kernels.row_maxima, ["*fp32"] * 2, capability=103), [values, maxima], **options)
    np.testing.assert_array_equal(maxima, np.abs(values).max(axis=1))
    return report


def packed_products(**options):
    a, b, c = values = small_integers(0, (3, 256), np.float32)
    expected = a * b * a + c
    report = simulate(compiled(witness_kernels.packed_products, ["*fp32"]), [values], **options)
    np.testing.assert_array_equal(values[0], expected)
    return report


def cancelled_launches(blocks, **options):
    """In a random order a try may fail early, and the cluster that it would have cancelled then starts."""
    takers = np.full(12, -1, np.int32)
    report = simulate(compiled(witness_kernels.cancelling, ["*i32"], num_ctas=blocks), [takers], (4, 3), **options)
    is_own, is_inherited = takers == np.arange(12), np.r_[False, False, takers[2:] == takers[:-2]]
    assert is_own[:2].all() and is_inherited.any() and (is_own | is_inherited).all(), takers
    return report


def specialised_gemm(**options):
    (a, a_bytes), (b, b_bytes) = operand(0, (136, 336), "bf16"), operand(1, (336, 72), "bf16")
    c = np.full((136, 72), np.nan, np.float32)
    types = [f"tensordesc<{tile}>" for tile in ("bf16[128,64]", "bf16[64,128]", "fp32[128,128]")]
    kernel = compiled(witness_kernels.specialised_gemm, [*types, "i32"])
    report = simulate(kernel, [*map_arguments(kernel, [a_bytes, b_bytes, c]), 336], (2, 1), **options)
    np.testing.assert_array_equal(c, a @ b)
    return report


def causal_attention(**options):
    q, k, v = np.random.default_rng(0).standard_normal((3, 112, 64)).astype(ml_dtypes.bfloat16)
    o = np.full_like(q, np.nan)
    report = simulate(compiled(test_triton.causal_attention, ["*bf16"] * 4 + ["i32"]), [q, k, v, o, 112], 2, **options)
    np.testing.assert_allclose(o.astype(np.float64), attention(q, k, v, causal=True), atol=0.016)
    return report


def scaled_gemm(kind, scale, capability=100, k=384, **options):
    (a, a_bytes), (b, b_bytes) = operand(0, (128, k), kind), operand(1, (128, k), kind)
    (a, a_scales), (b, b_scales), c = scaled(2, a, *scale), scaled(3, b, *scale), np.full((128, 128), np.nan, "f4")
    types = [f"*{TYPES[name][1]}" for name in (kind, kind, scale[0], scale[0], "f32")]
    constants = {"FORMAT": kind, "PACKED": k // a_bytes.shape[1], "BLOCK": scale[1]}
    kernel = compiled(witness_kernels.scaled_gemm, [*types, "i32"], constants, capability)
    report = simulate(kernel, [a_bytes, b_bytes, a_scales, b_scales, c, k], **options)
    np.testing.assert_array_equal(c, a @ b.T)
    return report


K0, K32, K64, K128 = (("K", swizzle) for swizzle in (0, 32, 64, 128))
MN0, MN32, MN64, MN128 = (("MN", swizzle) for swizzle in (0, 32, 64, 128))
MX, NVFP4 = ("ue8m0", 32), ("ue4m3", 16)

WITNESSES = {
    "f16, N 256": Product("f16 f16 f32", 128, 256, 64, K128, MN128),
    "f16, N 8": Product("f16 f16 f32", 128, 8, 64, K64, K0, c_by="32x32b"),
    "f16 sums": Product("f16 f16 f16", 128, 64, 32, K32, MN32, c_by="32x32b"),
    "bf16, no swizzle": Product("bf16 bf16 f32", 128, 32, 32, K0, MN0, c_by="16x64b", load="16x64b"),
    "bf16, MN 128": Product("bf16 bf16 f32", 128, 16, 64, MN128, K128, c_by="16x128b", load="16x128b"),
    "bf16, MN 64": Product("bf16 bf16 f32", 128, 64, 32, MN64, MN64, c_by="16x256b", load="16x256b"),
    "M 64": Product("f16 f16 f32", 64, 32, 32, MN32, K64, c_by="32x32b"),
    "M 64 at lane 16": Product("f16 f16 f32", 64, 64, 32, MN0, K32, columns=32, c_by="16x256b", load="16x256b"),
    "M 64, f16 sums": Product("f16 f16 f16", 64, 64, 32, K64, K0, c_by="16x128b", load="16x128b"),
    "tf32": Product("tf32 tf32 f32", 128, 32, 32, c_by="cp"),
    "e4m3 e5m2": Product("e4m3 e5m2 f32", 128, 256, 64, MN128, MN128),
    "e5m2 e4m3": Product("e5m2 e4m3 f16", 128, 128, 64, MN64, MN64),
    "s8": Product("s8 s8 s32", 128, 64, 64, MN32, MN32, c_by="cp", c_swizzle=64),
    "s8, no swizzle": Product("s8 s8 s32", 128, 32, 64, MN0, MN0, c_by="cp", c_swizzle=32),
    "A in TMEM": Product("bf16 bf16 f32", 128, 32, 64, a_by="32x32b", c_by="cp", c_swizzle=0),
    "A in TMEM, M 64": Product("f16 f16 f32", 64, 32, 64, a_by="16x256b"),
    "A in TMEM, tf32": Product("tf32 tf32 f32", 128, 32, 32, a_by="cp"),
    "A in TMEM, e4m3": Product("e4m3 e4m3 f32", 128, 32, 128, a_by="32x32b"),
    "pair, M 256": Product("bf16 bf16 f32", 256, 128, 64, K128, MN128, blocks=2, c_by="32x32b"),
    "pair, M 128": Product("f16 f16 f32", 128, 64, 64, blocks=2),
    "pair, M 256, A in TMEM": Product("bf16 bf16 f32", 256, 32, 64, blocks=2, a_by="32x32b"),
    "MXFP8": Product("e4m3 e5m2 f32", 128, 256, 256, scale=MX),
    "MXFP8, scales by st": Product("e5m2 e4m3 f32", 128, 64, 128, scale=MX, scales_by="32x32b"),
    "MXFP8 by MXFP4": Product("e4m3 e2m1 f32", 128, 128, 128, scale=MX),
    "MXFP4 by MXFP8": Product("e2m1 e4m3 f32", 128, 128, 128, scale=MX),
    "MXFP8 on a pair": Product("e4m3 e4m3 f32", 256, 128, 128, scale=MX, blocks=2),
    "MXFP4": Product("e2m1 e2m1 f32", 128, 128, 256, scale=MX),
    "NVFP4": Product("e2m1 e2m1 f32", 128, 256, 128, K64, K64, scale=NVFP4),
    "NVFP4 in TMEM": Product("e2m1 e2m1 f32", 128, 128, 128, K64, K64, scale=NVFP4, a_by="32x32b"),
    "NVFP4 on a pair": Product("e2m1 e2m1 f32", 256, 256, 128, K64, K64, scale=NVFP4, blocks=2),
    "TMA on a pair": StagedProduct(256, [[1, 0]], [[1, 0]], [[1, 0]], pairs=True, multicast=False),
    "TMA multicast": StagedProduct(256, [[1, 0]], [[0, 0]], [[1, 0]], pairs=False, multicast=True),
    "TMA multicast on pairs": StagedProduct(512, [[1, 0], [2, 0]], [[1, 0], [0, 0]], [[1, 0], [2, 0]], True, True),
    **{f"gather4, swizzle {swizzle}": functools.partial(gathered_rows, swizzle) for swizzle in (32, 64, 128)},
    "two issuing warps": two_issuers,
    "packed float32": packed_products,
    "launch control": functools.partial(cancelled_launches, 1),
    "launch control in a cluster": functools.partial(cancelled_launches, 2),
    "a load that reduces": row_maxima,
    "Triton's GEMM with a warp for each role": specialised_gemm,
    "Triton's attention": causal_attention,
    "Triton's MXFP8 GEMM": functools.partial(scaled_gemm, "e4m3", MX),
    "Triton's NVFP4 GEMM": functools.partial(scaled_gemm, "e2m1", NVFP4),
}
