import contextlib

import pytest

import tilec
from tests.ops.support import assert_near, normal, torch
from tilec import ops
from tilec.ops import matmul_blocks, scaled_matmul_api
from tilec.ops.blocks import Family
from tilec.runtime.targets import parse_target

E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2
Block = matmul_blocks.Block


def hold_to(block, monkeypatch):
    family = Family(scaled_matmul_api.factory, lambda target, *_: [matmul_blocks.scaled_config(block, target)])
    monkeypatch.setattr(scaled_matmul_api, "SCALED", lambda rows: family)


def operands(m, n, k, kinds=("block", "block"), types=(E4, E4)):
    steps = -(-k // 128)
    shapes = {"tensor": ((), ()), "row": ((m, 1), (1, n)), "block": ((m, steps), (steps, -(-n // 128)))}
    scales = (normal(*shapes[kind][side], dtype=torch.float32, seed=side).exp() for side, kind in enumerate(kinds))
    return normal(m, k, dtype=types[0]), normal(n, k, dtype=types[1], seed=1).T, *scales


def exact(a, b, scale_a, scale_b):
    (_, k), n = a.shape, b.shape[1]
    if scale_a.dim() and scale_a.shape[1] > 1:
        scale_a = scale_a.repeat_interleave(128, 1)[:, :k]
    if scale_b.dim() and scale_b.shape != (1, n):
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:k, :n]
    return (a.double() * scale_a) @ (b.double() * scale_b)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
def test_scales_by_block_on_every_target(on_target):
    tensors = operands(7, 136, 656)
    assert_near(ops.scaled_matmul(*tensors), exact(*tensors))


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("kind", ["block", "row", "fast"])
def test_every_block_shape(on_target, target, kind, monkeypatch):
    lists = (matmul_blocks.scaled_configs(rows, parse_target(target), None, None) for rows in matmul_blocks.SCALED_ROWS)
    for config in {str(config): config for configs in lists for config in configs}.values():
        family = Family(scaled_matmul_api.factory, lambda *_, only=config: [only])
        monkeypatch.setattr(scaled_matmul_api, "SCALED", lambda rows, family=family: family)
        tensors = operands(config["block_M"] + 5, 280, 656, ["row" if kind == "fast" else kind] * 2)
        with contextlib.suppress(*[tilec.ResourceError] * (config["block_N"] > 128 and kind == "row")):
            assert_near(ops.scaled_matmul(*tensors, use_fast_accum=kind == "fast"), exact(*tensors))


def test_a_tile_of_two_blocks_and_any_number_of_tokens(monkeypatch):
    hold_to(Block(128, 256, 128, 256, pairs=True, turns=True), monkeypatch)
    for tokens in (132, 1, 6):
        tensors = operands(tokens, 392, 656)
        assert_near(ops.scaled_matmul(*tensors), exact(*tensors))
        monkeypatch.setattr("tilec.runtime.variants.build", None)


@pytest.mark.parametrize(
    ("kinds", "keywords"),
    [
        (("tensor", "tensor"), {"use_fast_accum": True}),
        (("row", "row"), {"out_dtype": torch.float16}),
        (("tensor", "block"), {}),
        (("block", "row"), {}),
    ],
)
def test_other_scales_with_a_bias_and_an_epilogue(kinds, keywords, monkeypatch):
    hold_to(Block(64, 64, 256), monkeypatch)
    (a, b, *scales), bias = operands(70, 136, 200, kinds, (E5, E4)), normal(136)
    out = ops.scaled_matmul(a, b.contiguous(), *scales, bias, lambda x, i, j: x.relu(), **keywords)
    assert out.dtype == keywords.get("out_dtype", torch.bfloat16)
    assert_near(out, (exact(a, b, *scales) + bias).relu())


@pytest.mark.slow
def test_opcheck_compile_and_empty_operands(monkeypatch):
    hold_to(Block(64, 64, 256), monkeypatch)
    tensors = operands(20, 136, 256)
    # The check of the schema compares 8-bit floats, which torch cannot.
    checks = "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"
    torch.library.opcheck(scaled_matmul_api.forward, (*tensors, None, [], "", torch.bfloat16, False), test_utils=checks)
    compiled = torch.compile(ops.scaled_matmul, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_near(compiled(*tensors), exact(*tensors))
    assert ops.scaled_matmul(*operands(0, 136, 256)).shape == (0, 136)
    assert not ops.scaled_matmul(*operands(8, 136, 0)).any()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a, b, x, y: ops.scaled_matmul(a.half(), b, x, y), "takes float8"),
        (lambda a, b, x, y: ops.scaled_matmul(a, b, x.T, y), "scale_a must have"),
        (lambda a, b, x, y: ops.scaled_matmul(a, b, x, y.T), "Transpose it"),
        (lambda a, b, x, y: ops.scaled_matmul(a, b, x.half(), y), "must be float32"),
        (lambda a, b, x, y: ops.scaled_matmul(a, b, x, y, use_fast_accum=True), "does not go with"),
    ],
)
def test_a_wrong_call_is_told_why(call, words):
    with pytest.raises(tilec.ArgumentError, match=words):
        call(*operands(8, 384, 256))
