import itertools

import pytest

import tilec
from tests.ops.support import DEVICE, assert_near, error, normal, torch
from tests.ops.test_grouped_matmul import offsets, one_by_one
from tests.ops.test_matmul import Block, one_block  # noqa: F401
from tests.ops.test_random_products import FIRST_SEED, Draw, kinked, places
from tilec import ops
from tilec.ops import matmul_blocks, operands, quantized_matmul_api
from tilec.ops.blocks import Family, target_for
from tilec.ops.kernels.matmul import matmul
from tilec.ops.kernels.packed import FORMATS, Coding
from tilec.ops.kernels.product import Product

TARGETS = ["sm_80", "sm_90a", "sm_100a", "sm_120a"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def drawn(format, *shape, group=None, scale_dtype=torch.bfloat16, has_zeros=False, seed=0, is_small=False):
    """A packed weight with every code, and its values in float64. Small ones make every sum exact."""
    generator, (*outer, k) = torch.Generator().manual_seed(seed), shape
    table = *outer, -(-k // (group or k))

    def spread(values):
        return values.double().repeat_interleave(group or k, -1)[..., :k]

    codes = torch.randint(2 ** FORMATS[format].bits, shape, generator=generator, dtype=torch.uint8)
    zeros = torch.randint(16, table, generator=generator) if has_zeros else None
    powers = torch.randint(-3, 0, table, generator=generator)
    is_plain = is_small or format == "mxfp4"
    scales = (2.0**powers * (1 if is_plain else torch.rand(table, generator=generator) - 0.5)).to(scale_dtype)
    if format in ("int4", "mxfp4"):
        values = E2M1[codes.long()] if format == "mxfp4" else codes.double() - (spread(zeros) if has_zeros else 8)
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    else:
        codes = codes.view(dtype := getattr(torch, format))
        values = (torch.randint(-4, 5, shape, generator=generator) if is_small else codes).double().nan_to_num(1, 1, 1)
        codes = values.to(dtype)
    given = codes, (powers + 127).to(torch.uint8) if format == "mxfp4" else scales, zeros
    weight = ops.pack_weight(*(x if x is None else x.to(DEVICE) for x in given), format=format, group_size=group)
    return weight, (values * spread(scales)).to(DEVICE)


@pytest.fixture
def hold(monkeypatch):
    """Holds the dense product to a block shape."""

    def hold(block):
        family = Family(matmul, lambda target, product: [matmul_blocks.packed_config(block, target, product)])
        monkeypatch.setattr(quantized_matmul_api, "DENSE", lambda rows: family)

    hold(Block(16, 64))
    return hold


def on_halves(formats):
    """Each format runs in one type by default, and in the other in the sweep."""
    dtypes = torch.bfloat16, torch.float16
    return [
        pytest.param(format, dtype, marks=pytest.mark.sweep if (number + kind) % 2 else ())
        for (number, format), (kind, dtype) in itertools.product(enumerate(formats), enumerate(dtypes))
    ]


@pytest.mark.parametrize(("format", "dtype"), on_halves(FORMATS))
def test_every_code_is_decoded_exactly(format, dtype, hold):
    """Each row of the identity picks one column of the weight."""
    weight, exact = drawn(format, 40, 96, group=32, scale_dtype=dtype, has_zeros=format == "int4")
    assert torch.equal(ops.quantized_matmul(torch.eye(96, dtype=dtype, device=DEVICE), weight), exact.T.to(dtype))


def test_mxfp4_takes_scales_of_any_size(hold):
    codes = torch.full((4, 16), 0x76, dtype=torch.uint8, device=DEVICE).view(torch.float4_e2m1fn_x2)
    scales = torch.tensor([[0], [127], [250], [255]], dtype=torch.uint8, device=DEVICE).view(torch.float8_e8m0fnu)
    weights = ops.pack_weight(codes, scales, format="mxfp4").dequantize()
    wanted = torch.tensor([4.0, 6.0], device=DEVICE).repeat(16) * scales.float()
    torch.testing.assert_close(weights, wanted.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", [x if x == "sm_80" else pytest.param(x, marks=pytest.mark.sweep) for x in TARGETS])
def test_every_target_multiplies_with_the_models_choice(on_target):
    (weight, exact), a = drawn("int4", 72, 320, group=64), normal(5, 320)
    assert_near(ops.quantized_matmul(a, weight), a.double() @ exact.T)


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_every_block_shape(on_target, format, monkeypatch):
    coding = Coding(format, 32, "float32", format == "int4")  # the largest tables
    settings = target_for(torch.device(DEVICE)), Product(coding=coding)
    configs = [config for rows in matmul_blocks.PACKED_ROWS for config in matmul_blocks.packed_configs(rows, *settings)]
    for config in {str(config): config for config in configs}.values():
        monkeypatch.setattr(quantized_matmul_api, "DENSE", lambda rows, only=config: Family(matmul, lambda *_: [only]))
        shape = config["block_N"] + 24, 576
        weight, exact = drawn(format, *shape, group=32, scale_dtype=torch.float32, has_zeros=coding.has_zeros)
        a = normal(config["block_M"] + 3, 576)
        assert_near(ops.quantized_matmul(a, weight), a.double() @ exact.T)
    for rows in (4, 20, 70):
        (weight, exact), a, ends = drawn(format, 2, 40, 320, group=32), normal(2 * rows, 320), [3, 2 * rows - 1]
        assert_near(ops.quantized_matmul(a, weight, offsets=offsets(ends)), one_by_one(a.double(), exact.mT, ends))


def check_random_call(draw, is_grouped):
    """Against float64, with the gradients of `a`, the bias and what the epilogue reads."""
    kind, (m, n, half_k) = draw.kind, draw.sizes(3)
    format, groups = kind.choice([*FORMATS]), [draw.call.randint(1, 4)] * is_grouped
    weight, exact = drawn(
        format, *groups, n, 2 * half_k, group=kind.choice([None, 16, 32, 128]), is_small=True, seed=m,
        scale_dtype=kind.choice([draw.dtype, torch.float32]), has_zeros=format == "int4" and kind.random() < 0.5,
    )  # fmt: skip
    a = draw.tensor(*([] if is_grouped else kind.choice([(), (2,)])), m, 2 * half_k)
    if is_grouped:
        ends = sorted(draw.call.randint(0, m) for _ in range(groups[0]))
        a[ends[-1] :] = torch.nan
        return draw.compare(
            lambda a, **rest: ops.quantized_matmul(a, weight, offsets=offsets(ends), **rest),
            lambda a: one_by_one(a, exact.mT, ends),
            [a],
        )
    bias = draw.tensor(*kind.choice([(n,), (m, n)]), dtype=torch.float32, is_spoilable=False)
    if kind.random() < 0.5:
        return draw.compare(
            lambda a, **rest: ops.quantized_matmul(a, weight, bias, **rest), lambda a: a @ exact.T + bias, [a]
        )
    return draw.compare(
        lambda a, bias, gains, **rest: ops.quantized_matmul(a, weight, bias, kinked(1, gains), **rest),
        lambda a, bias, gains: kinked(1, gains)(total := a @ exact.T + bias, *places(total)),
        [a, bias, draw.tensor(n, dtype=torch.float32, is_spoilable=False)],
    )


@pytest.mark.parametrize("is_grouped", [False, True], ids=["dense", "grouped"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(FIRST_SEED, FIRST_SEED + 12))]
)
def test_random_calls(seed, is_grouped, hold, one_block, monkeypatch):  # noqa: F811
    """Some seeds take the kernels for huge tensors, and some split K."""
    hold([Block(16, 64, parts=3), Block(8, 128, 256, 256), Block(128, 128, 64, 256)][seed // 2 % 3])
    if seed % 4 == 3:
        monkeypatch.setattr(operands, "MAX_GRID", (0, 0, 0))
    for call in range(3 if seed else 1):
        check_random_call(Draw(seed, call, 150 if seed else 60), is_grouped)


def test_the_weights_reach_wgmma_from_registers_a_step_ahead():
    product, target = Product(coding=Coding()), tilec.runtime.targets.parse_target("sm_90a")
    config = dict(matmul_blocks.packed_config(Block(128, 128, 128, 256), target, product))
    pass_configs = config.pop("pass_configs")
    kernel = tilec.compile(matmul(product, **config), target=target, pass_configs=pass_configs)
    applied = {remark.topic for remark in kernel.remarks if remark.verdict == "applied"}
    assert {"register_operands", "rotate", "stage_scales"} <= applied
    assert "mask_and_flip" in kernel.get_kernel_source()  # one instruction makes two codes into floats


def test_a_model_that_holds_one_is_saved_compiled_and_transformed(hold, one_block):  # noqa: F811
    (weight, _), (other, exact) = (drawn("int4", 40, 96, group=32, has_zeros=True, seed=seed) for seed in range(2))
    weight.load_state_dict(other.state_dict())
    a = normal(2, 5, 96, dtype=torch.float32, grad=True)

    def loss(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return ops.quantized_matmul(x, weight).float().square().sum()

    wanted = 2 * a.double() @ exact.T @ exact
    assert error(torch.autograd.grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(a), a)[0], wanted) < 0.01
    assert error(torch.vmap(torch.func.grad(loss))(a), wanted) < 0.01


BYTES, ONE = torch.ones(8, 48, dtype=torch.uint8), torch.ones(1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ops.pack_weight(BYTES, ONE, format="int3"), "one of int4"),
        (lambda: ops.pack_weight(BYTES, ONE, format="int8"), "must be torch.int8"),
        (lambda: ops.pack_weight(BYTES, ONE, format="mxfp4"), "float8_e8m0fnu"),
        (lambda: ops.pack_weight(BYTES, ONE.expand(8, 5), format="int4"), "do not divide"),
        (lambda: ops.pack_weight(BYTES, ONE.expand(8, 4), format="int4"), "power of two"),
        (lambda: ops.pack_weight(BYTES, ONE.expand(3), format="int4"), r"shape \(8, 3\)"),
        (lambda: ops.pack_weight(BYTES, ONE, 16 * BYTES[:, :1], format="int4"), "from 0 to 15"),
        (lambda: ops.pack_weight(BYTES.char(), ONE, BYTES[:, :1], format="int8"), "no zero points"),
        (lambda: ops.pack_weight((255 * BYTES).view(torch.float8_e4m3fn), ONE, format="float8_e4m3fn"), "finite"),
        (lambda: ops.quantized_matmul(normal(4, 96), BYTES), "pack_weight"),
        (lambda: ops.quantized_matmul(normal(4, 64), drawn("int4", 8, 96)[0]), "96 elements"),
        (lambda: ops.quantized_matmul(normal(4, 96), drawn("int4", 2, 8, 96)[0]), "vector of integers"),
        (lambda: ops.quantized_matmul(normal(4, 96), drawn("int4", 8, 96)[0], offsets=offsets([4])), "offsets go with"),
        (lambda: ops.quantized_matmul(normal(4, 96), drawn("int4", 1, 8, 96)[0], normal(8)), "no bias"),
    ],
)
def test_a_wrong_call_is_told_why(call, words):
    with pytest.raises(tilec.ArgumentError, match=words):
        call()
