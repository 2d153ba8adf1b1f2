"""`T.gemm` with scale tiles gives the same numbers in the interpreter, by the threads and by Blackwell's MMAs."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import tilec
import tilec.language as T
from examples.microscaled_gemm import FORMATS, microscaled_gemm
from tests.checking import Out, check, refused
from tilec.compiler import compile_program
from tilec.hardware.targets import TARGETS
from tilec.math import cdiv
from tilec.measuring.inputs import Inputs
from tilec.runtime.signature import Signature
from tilec.toolchain.nvcc import build

pytestmark = pytest.mark.filterwarnings("ignore::tilec.PerformanceWarning")
E4M3, E5M2, E2M1, E8M0 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float8_e8m0fnu"
INSTRUCTIONS = {"sm_100a": "tcgen05.mma", "sm_103a": "tcgen05.mma", "sm_120a": "mma.sync"}
sweep = pytest.mark.sweep


def swizzled(scales):
    """As torch's `to_blocked`: [rows / 128, blocks / 4, 32, 4, 4], padded with zeros."""
    rows, blocks = scales.shape
    padded = np.pad(scales, ((0, -rows % 128), (0, -blocks % 4)))
    return np.ascontiguousarray(padded.reshape(cdiv(rows, 128), 4, 32, cdiv(blocks, 4), 4).transpose(0, 3, 2, 1, 4))


def held(codes, dtype):
    return codes.view(tilec.DataType(dtype).as_numpy()) if dtype == E4M3 else codes


@dataclasses.dataclass(frozen=True)
class Operand:
    dtype: str
    scale: str | None = None
    block: int = 32
    tiled: bool = False
    k_is_last: bool = True
    scope: str = "shared"

    def draw(self, seed, rows, k):
        """Its numbers, whose products sum exactly, and the arrays of its values and its scales."""
        rng = np.random.default_rng(seed)
        values = rng.choice([0, 0.5, 1, 1.5, 2, 3, 4, 6], (rows, k)) * rng.choice([-1, 1], (rows, k))
        stored = values.astype(getattr(ml_dtypes, self.dtype, self.dtype))
        if self.dtype == E2M1:
            stored = stored.view(np.uint8)[:, ::2] | stored.view(np.uint8)[:, 1::2] << 4
        choices = [0.5, 1, 1.5, 3] if self.scale == E4M3 else [0.5, 1, 2, 4] if self.scale else [1]
        scales = rng.choice(choices, (rows, cdiv(k, self.block)))
        codes = scales.astype(getattr(ml_dtypes, self.scale or E8M0)).view(np.uint8)
        codes = swizzled(codes).reshape(self.scales_shape(rows, k)) if self.tiled else codes
        numbers = values * scales.repeat(self.block, axis=1)[:, :k]
        return numbers, np.ascontiguousarray(stored if self.k_is_last else stored.T), held(codes, self.scale)

    def shape(self, rows, k):
        return (rows, k) if self.k_is_last else (k, rows)

    def scales_shape(self, rows, k):
        return (cdiv(rows, 128), cdiv(k, 4 * self.block), 2, 256) if self.tiled else (rows, cdiv(k, self.block))


@T.macro
def load(operand, Values, Scales, tile, rows, step, depth):
    """The operand's tile, and what T.gemm takes as its scales."""
    allocate = getattr(T, f"alloc_{operand.scope}")
    values, scales = (
        allocate(operand.shape(rows, depth), Values.dtype),
        allocate(operand.scales_shape(rows, depth), Scales.dtype),
    )
    T.copy(Values[operand.shape(tile * rows, step * depth)], values)
    if operand.scale:
        T.copy(Scales[(tile * scales.shape[0], step * scales.shape[1], 0, 0)[: len(scales.shape)]], scales)
    return values, T.tiled_scales(scales) if operand.tiled else scales if operand.scale else None


def scaled_gemm(left, right, sizes, blocks, threads=128, stages=2):
    (M, N, K), (block_M, block_N, block_K) = sizes, blocks

    @T.prim_func
    def main(
        A: T.Tensor(left.shape(M, K), left.dtype),
        ScaleA: T.Tensor(left.scales_shape(M, K), left.scale or E8M0),
        B: T.Tensor(right.shape(N, K), right.dtype),
        ScaleB: T.Tensor(right.scales_shape(N, K), right.scale or E8M0),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(cdiv(N, block_N), cdiv(M, block_M), threads=threads) as (col, row):
            acc = T.alloc_fragment((block_M, block_N), "float32")
            for step in T.Pipelined(cdiv(K, block_K), num_stages=stages):
                a, scale_a = load(left, A, ScaleA, row, block_M, step, block_K)
                b, scale_b = load(right, B, ScaleB, col, block_N, step, block_K)
                transposes = not left.k_is_last, right.k_is_last
                T.gemm(a, b, acc, *transposes, clear_accum=step == 0, scale_A=scale_a, scale_B=scale_b)
            T.copy(acc, C[row * block_M, col * block_N])

    return main


def check_product(run, target, left, right, sizes, blocks, options=None, **how):
    """Returns whether an instruction applied the scales."""
    (a, *a_arrays), (b, *b_arrays) = left.draw(0, sizes[0], sizes[2]), right.draw(1, sizes[1], sizes[2])
    program, configs = (
        scaled_gemm(left, right, sizes, blocks, **how),
        {f"tilec.{k}": v for k, v in (options or {}).items()},
    )
    kernel = check(run, target, program, *a_arrays, *b_arrays, Out(a @ b.T), pass_configs=configs)
    return any(
        line.count(INSTRUCTIONS.get(target, "?")) and ".block_scale" in line for line in kernel.get_ptx().splitlines()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "format"),
    [
        *[("sm_80", "mxfp4"), ("sm_90a", "nvfp4"), ("sm_90a", "mxfp8")],
        *((target, format) for target in ("sm_100a", "sm_120a") for format in FORMATS),
        *(pytest.param(target, format, marks=sweep) for target in ("sm_80", "sm_90a", "sm_103a") for format in FORMATS),
    ],
)
def test_the_example(run, target, format, no_slow_paths):
    operand, (m, n, k) = Operand(*FORMATS[format], tiled=True), (136, 72, 352)
    (a, a_values, a_scales), (b, b_values, b_scales) = operand.draw(0, m, k), operand.draw(1, n, k)
    kernel = check(
        run, target, microscaled_gemm(m, n, k, format), a_values, b_values, a_scales, b_scales, Out(a @ b.T, "bfloat16")
    )
    assert (".block_scale" in kernel.get_ptx()) == (target in INSTRUCTIONS)


MXFP8, MXFP4, NVFP4 = (Operand(*format) for format in FORMATS.values())
TILED = {operand: dataclasses.replace(operand, tiled=True) for operand in (MXFP8, MXFP4, NVFP4)}
# Both operands, the block's M, N and K, and whether sm_100a and sm_120a have an instruction.
CASES = {
    "scales by rows": (NVFP4, NVFP4, (128, 40, 64), True, True),
    "one word is half used": (MXFP4, MXFP4, (128, 16, 64), True, True),
    "256 columns": (TILED[MXFP4], TILED[MXFP4], (128, 256, 128), True, True),
    "256 rows": (TILED[NVFP4], NVFP4, (256, 24, 128), True, True),
    "two fp8 types, K first": (
        Operand(E5M2, E8M0, k_is_last=False),
        Operand(E4M3, E8M0, k_is_last=False),
        (128, 64, 96),
        True,
        True,
    ),
    "blocks of 128": (Operand(E4M3, E8M0, 128), MXFP8, (128, 32, 128), True, True),
    "fragments": (Operand(E4M3, E8M0, scope="fragment"), MXFP8, (128, 32, 64), True, True),
    "4-bit fragments": (Operand(E2M1, E8M0, scope="fragment"), MXFP4, (128, 32, 64), True, True),
    "scales on one side": (Operand(E2M1), NVFP4, (128, 32, 64), True, True),
    "no scales": (Operand(E2M1), Operand(E2M1), (128, 32, 64), True, True),
    "few rows": (MXFP8, MXFP8, (20, 12, 64), False, True),
    "half an instruction": (NVFP4, NVFP4, (128, 32, 32), False, False),
    "8 bits by 4": (MXFP8, MXFP4, (64, 32, 128), False, False),
    "bfloat16 by MXFP4": (Operand("bfloat16"), MXFP4, (16, 64, 128), False, False),
    "NVFP4 by float16, K first": (NVFP4, Operand("float16", k_is_last=False), (64, 32, 128), False, False),
}
USUAL = {
    "sm_90a": ("bfloat16 by MXFP4",),
    "sm_100a": ("scales by rows", "256 columns", "few rows"),
    "sm_120a": ("two fp8 types, K first", "few rows", "scales on one side"),
}


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=() if name in USUAL.get(target, ()) else sweep)
        for target in ("sm_80", *USUAL)
        for name in CASES
    ],
)
def test_forms(run, target, name):
    left, right, (m, n, k), on_sm_100a, on_sm_120a = CASES[name]
    is_native = check_product(
        run, target, left, right, (m - 4, 2 * n, 3 * k), (m, n, k), threads=256 if n > 128 else 128
    )
    assert is_native == {"sm_100a": on_sm_100a, "sm_120a": on_sm_120a}.get(target, False)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"max_sms": 1}, marks=sweep),
        *(
            pytest.param({name: False}, marks=sweep)
            for name in ("issuer_warp", "warp_specialize", "tma", "tcgen05", "block_scales")
        ),
        pytest.param({"multicast": True}, marks=sweep),
    ],
    ids=str,
)
def test_scales_keep_their_order_in_every_schedule(run, options):
    is_native = check_product(run, "sm_100a", TILED[MXFP8], TILED[MXFP8], (256, 128, 640), (128, 128, 128), options)
    assert is_native == options.keys().isdisjoint(("tcgen05", "block_scales"))


@pytest.mark.parametrize(
    ("format", "columns"),
    [("nvfp4", 256), *(pytest.param(format, n, marks=sweep) for format in FORMATS for n in (128, 64))],
)
def test_pairs_of_blocks(run, format, columns):
    operand, (m, n, k) = Operand(*FORMATS[format], tiled=True), (300, columns - 8, 384)
    (a, a_values, a_scales), (b, b_values, b_scales) = operand.draw(0, m, k), operand.draw(1, n, k)
    program, expected = microscaled_gemm(m, n, k, format, block_N=columns), Out(a @ b.T, "bfloat16")
    options = {"pass_configs": {"tilec.block_pairs": True}, "max_sms": 2}
    kernel = check(run, "sm_100a", program, a_values, b_values, a_scales, b_scales, expected, **options)
    assert "tcgen05.cp.cta_group::2" in kernel.get_ptx()


def test_resident_scales_are_not_copied_under_running_mmas(run):
    @T.prim_func
    def main(
        A: T.Tensor((128, 128), E4M3),
        B: T.Tensor((384, 128), E4M3),
        S: T.Tensor((1, 1, 2, 256), "uint8"),
        C: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b, bits = (
                T.alloc_shared((128, 128), E4M3),
                T.alloc_shared((128, 128), E4M3),
                T.alloc_shared(S.shape, "uint8"),
            )
            acc, scales = T.alloc_fragment((128, 128), "float32"), T.tiled_scales(T.view(bits, dtype=E8M0))
            T.copy(A, a)
            T.copy(S, bits)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(B[step * 128, 0], b)
                T.gemm(a, b, acc, transpose_B=True, clear_accum=step == 0, scale_A=scales, scale_B=scales)
            T.copy(acc, C)

    (a, a_values, scales), (b, b_values, _) = TILED[MXFP8].draw(0, 128, 128), Operand(E4M3).draw(1, 384, 128)
    factors = np.exp2(scales.reshape(32, 4, 4).transpose(1, 0, 2).reshape(128, 4) - 127.0).repeat(32, axis=1)
    kernel = check(
        run, "sm_100a", main, a_values, b_values, scales, Out(a @ (b.reshape(3, 128, 128).sum(0) * factors).T)
    )
    assert ".block_scale" in kernel.get_ptx()


@pytest.mark.parametrize(
    "target", ["sm_90a", *(pytest.param(name, marks=sweep) for name in ("sm_80", "sm_100a", "sm_120a"))]
)
@pytest.mark.parametrize("operand", [MXFP4, NVFP4], ids=["e8m0", "e4m3"])
def test_every_code_of_a_scale(run, target, operand):
    """Row i of A is one 1, times the scale of code i. NaN spoils its row, and a sign is ignored."""
    k, codes = 64, np.arange(256, dtype=np.uint8)
    values = np.zeros((256, k // 2), np.uint8)
    values[:, 0] = 2
    scales = held(np.repeat(codes[:, None], k // operand.block, axis=1), operand.scale)
    expected = np.abs(codes.view(getattr(ml_dtypes, operand.scale)).astype(np.float64))[:, None].repeat(16, axis=1)
    program = scaled_gemm(operand, Operand(E2M1), (256, 16, k), (128, 16, k), stages=0)
    check(run, target, program, values, scales, values[:16], np.zeros((16, 2), np.uint8), Out(expected))


@pytest.mark.parametrize("is_on", [True, pytest.param(False, marks=sweep)])
def test_plain_fp8_takes_the_scaled_instruction_on_sm_120a(run, is_on):
    left, right, options = Operand(E4M3), Operand(E5M2, k_is_last=False), {"unit_scales": is_on}
    assert check_product(run, "sm_120a", left, right, (40, 64, 128), (48, 32, 64), options) == is_on


def test_unit_scales_leave_the_source_fit_for_other_cards():
    program = scaled_gemm(Operand(E4M3), Operand(E4M3), (16, 8, 32), (16, 8, 32), threads=32, stages=0)
    compiled = compile_program(program.program, TARGETS["sm_120a"])
    assert ".block_scale" in compiled.source
    assert "mma.sync.aligned.m16n8k32.row.col.f32" in build(compiled.source, "sm_90a", compiled.flags).ptx


def test_made_up_scales_leave_something_to_check():
    program = scaled_gemm(MXFP8, MXFP8, (16, 8, 32), (16, 8, 32)).program
    assert set(Inputs(Signature(program, None), {}).args[1].flat) == {126, 127, 128}


def one_gemm(a=((64, 64), E4M3), b=((64, 64), E4M3), scales=((64, 2), E8M0), acc="float32", wrap=lambda x: x, **how):
    @T.prim_func
    def main(Scales: T.Tensor(*scales)):
        with T.Kernel(1):
            x, y, z = T.alloc_shared(*a), T.alloc_shared(*b), T.alloc_shared(*scales)
            T.gemm(
                x,
                y,
                T.alloc_fragment((64, 64), acc),
                scale_B=wrap(z) if wrap else Scales,
                **{"transpose_B": True} | how,
            )

    return main.program


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        (r"needs the shape \[64, blocks\]", {"scales": ((2, 64), E8M0)}),
        ("divide K = 64 evenly", {"scales": ((64, 3), E8M0)}),
        ("512 bytes for each 128", {"wrap": T.tiled_scales}),
        ("make K a multiple of 128", {"wrap": T.tiled_scales, "scales": ((512,), E8M0)}),
        ("but `z` is float32", {"scales": ((64, 2), "float32")}),
        ("cannot be the global buffer", {"wrap": None}),
        ("cannot take `y`, of int8", {"b": ((64, 64), "int8")}),
        ("cannot take `y`, of bfloat16", {"b": ((64, 64), "bfloat16")}),
        ("float16 cannot hold", {"a": ((64, 64), "float16")}),
        ("paired along K", {"b": ((64, 64), E2M1), "transpose_B": False}),
        ("holds pairs", {"b": ((64, 64), "float4_e2m1fnx2")}),
        ("in float32, but", {"acc": "float16"}),
        ("do not agree", {"b": ((64, 32), E2M1)}),
        ("is over when it returns", {"wg_wait": -1}),
    ],
)
def test_mistakes(words, arguments):
    with refused("T.gemm(", words):
        one_gemm(**arguments)
