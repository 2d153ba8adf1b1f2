"""`scaled_matmul` on MXFP8, MXFP4 and NVFP4."""

import math

import pytest

import tilec
from tests.ops.support import DEVICE, assert_near, normal, torch
from tests.test_block_scales import E2M1, MXFP4, MXFP8, NVFP4, swizzled
from tilec import ops
from tilec.compiler import compile_program
from tilec.ops import microscaled
from tilec.ops.kernels.product import Product
from tilec.runtime.configs import make_options
from tilec.runtime.targets import parse_target

FORMATS = {"mxfp8": MXFP8, "mxfp4": MXFP4, "nvfp4": NVFP4}
TARGETS = ("sm_80", "sm_86", "sm_90a", "sm_100a", "sm_120a")


def operand(format, seed, rows, k, is_swizzled=True):
    """Its numbers, its values and its scales. A swizzle's padding holds NaN."""
    numbers, values, scales = format.draw(seed, rows, k)
    codes = ~swizzled(~scales.view("uint8")).reshape(-1) if is_swizzled else scales.view("uint8")
    dtype = "float4_e2m1fn_x2" if format.dtype == E2M1 else format.dtype
    pairs = (numbers, "float64"), (values.view("uint8"), dtype), (codes, format.scale)
    return [torch.from_numpy(array).to(DEVICE).view(getattr(torch, name)) for array, name in pairs]


def operands(format, m, n, k, is_swizzled=True, right=None):
    (x, a, scale_a), (y, b, scale_b) = (
        operand(format, 0, m, k, is_swizzled),
        operand(right or format, 1, n, k, is_swizzled),
    )
    return (a, b.T, scale_a, scale_b), x @ y.T


def assert_exact(target, tensors, exact):
    if (DEVICE, target) == ("cuda", "sm_120a") and torch.cuda.get_device_capability()[0] != 12:
        pytest.skip("only that card has the instruction")
    assert torch.equal(ops.scaled_matmul(*tensors, out_dtype=torch.float32).double(), exact)


USUAL = {("sm_90a", "mxfp4", 7), ("sm_100a", "nvfp4", 136), ("sm_120a", "mxfp8", 40)}


@pytest.mark.parametrize(
    ("target", "format", "m"),
    [
        pytest.param(target, format, m, marks=() if (target, format, m) in USUAL else pytest.mark.sweep)
        for target in TARGETS
        for format in FORMATS
        for m in (7, 40, 100, 136)
    ],
)
def test_each_format_and_block_shape(on_target, target, format, m):
    assert_exact(target, *operands(FORMATS[format], m, 136, 352))


def test_plain_scales_with_the_tensors_own_a_bias_and_an_epilogue():
    ((a, b, scale_a, scale_b), exact), bias = operands(NVFP4, 5, 136, 80, is_swizzled=False), normal(136)
    half, third, gain = (torch.tensor(x, device=DEVICE) for x in (0.5, [1 / 3], [1.0, 2, 3, 4, 5]))
    out = torch.full((5, 136), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    scales = [scale_a, half], (scale_b, third)
    ops.scaled_matmul(a, b, *scales, bias, lambda x, i, j: x.relu() * gain[i], swizzled=False, out=out)
    assert_near(out, (exact / 6 + bias).relu() * gain[:, None])


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("m", [7, 136])
def test_8_bits_by_4(on_target, target, m):
    assert_exact(target, *operands(MXFP8, m, 24, 320, right=MXFP4))


@pytest.mark.parametrize("is_swizzled", [True, False])
@pytest.mark.parametrize("format", ["nvfp4", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("mxfp4", "mxfp8"))])
def test_weights_are_packed_from_torchs_layouts(format, is_swizzled):
    numbers, codes, scales = zip(
        *(operand(FORMATS[format], seed, 136, 96, is_swizzled) for seed in (0, 1)), strict=True
    )
    codes, scales = (torch.stack([x.view(torch.uint8) for x in both]).view(both[0].dtype) for both in (codes, scales))
    factors = torch.tensor([0.5, 4], device=DEVICE)
    weight = ops.pack_weight(codes, scales, format=format, swizzled=is_swizzled, tensor_scale=factors)
    assert torch.equal(weight.dequantize().double(), torch.stack(numbers) * factors[:, None, None])


@pytest.mark.sweep
@pytest.mark.parametrize("format", FORMATS)
def test_quantized_matmul_takes_each_format(format):
    (numbers, codes, scales), a = operand(FORMATS[format], 0, 72, 160), normal(5, 160)
    weight = ops.pack_weight(codes, scales, format=format, swizzled=True)
    assert_near(ops.quantized_matmul(a, weight), a.double() @ numbers.T)


def test_compile_flops_and_empty_operands():
    tensors, exact = operands(MXFP4, 7, 136, 128)
    compiled = torch.compile(ops.scaled_matmul, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*tensors, out_dtype=torch.float32).double(), exact)
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        ops.scaled_matmul(*tensors, out_dtype=torch.float32)
    assert counter.get_total_flops() == 2 * 7 * 136 * 128
    a, b, scale_a, scale_b = tensors
    assert ops.scaled_matmul(a[:0], b, scale_a[:0], scale_b).shape == (0, 136)
    assert not ops.scaled_matmul(a[:, :0], b[:0], scale_a[:0], scale_b[:0], out_dtype=torch.float32).any()


@pytest.mark.parametrize("target", ["sm_100a", "sm_120a"])
def test_large_4_bit_products_have_no_slow_path(target):
    fixed = Product(), microscaled.Microscaling(E2M1, E2M1, NVFP4.scale)
    (config,) = microscaled.configs(math.inf, parse_target(target), *fixed)
    program = microscaled.factory(*fixed, **{name: x for name, x in config.items() if name != "pass_configs"}).program
    remarks = compile_program(
        program, parse_target(target), make_options(program, config["pass_configs"], None)
    ).remarks
    assert [x.verdict for x in remarks if x.topic in ("tma", "block_scales")] == ["applied"] * 5


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a, b, x, y: ops.scaled_matmul(a.view(torch.uint8), b, x, y), "takes float8_e4m3fn, "),
        (lambda a, b, x, y: ops.scaled_matmul(a, b[1:], x, y), "128 values along K, but `b` has 126"),
        (lambda a, b, x, y: ops.scaled_matmul(a, b, x[1:], y), "pass swizzled=False"),
        (lambda a, b, x, y: ops.scaled_matmul(a, b, x, y, swizzled=False), r"must have the shape \(8, 4\)"),
        (lambda a, b, x, y: ops.scaled_matmul(a, b, x, y.float()), "must have one type"),
        (lambda a, b, x, y: ops.scaled_matmul(a, b, [x, x], y), "must be one float32"),
        (lambda a, b, x, y: ops.scaled_matmul(a, b, [x, 2.0], y), "a list of tensors"),
        (lambda a, b, x, y: ops.pack_weight(a, x, format="nvfp4"), "must be float8_e4m3fn or uint8"),
        (lambda a, b, x, y: ops.pack_weight(a, x[1:], format="mxfp4", swizzled=True), "must have 512 elements"),
        (lambda a, b, x, y: ops.pack_weight(a, x, format="mxfp4", tensor_scale=x.float()), "one for each matrix"),
        (lambda a, b, x, y: ops.scaled_matmul(a, b, x.float(), y.float()), "with float32 scales"),
    ],
)
def test_a_wrong_call_is_told_why(call, words):
    with pytest.raises(tilec.ArgumentError, match=words):
        call(*operands(MXFP4, 8, 16, 128)[0])
