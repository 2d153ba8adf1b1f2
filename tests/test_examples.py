import math

import numpy as np
import pytest

from examples.attention import attention
from examples.attention_backward import attention_backward
from examples.cast_transpose import FP8_MAX, cast_transpose
from examples.fp8_block_scaled import fp8_block_scaled
from examples.gemm import gemm
from examples.gemm_bias_activation import gelu, gemm_bias_activation, relu
from examples.int4_gemm import int4_gemm
from examples.layer_norm_backward import layer_norm_backward
from examples.lazy_attention import lazy_attention
from examples.packed_attention import packed_attention
from examples.plain_decode import plain_decode
from examples.rms_norm import EPSILON, rms_norm
from examples.router import router
from examples.softmax import softmax
from examples.split_k import split_k
from examples.swiglu import swiglu, swiglu_fused_weight
from tests.checking import Draw, Out, as_type, check, product, wide
from tests.schedule.decisions import applied, planned

BF16 = "bfloat16"
ROUNDING = 2**-7  # twice the error of storing a bfloat16


def test_gemm(run, target, no_slow_paths):
    draw = Draw()
    a, b = draw.integers(136, 264, dtype=BF16), draw.integers(120, 264, dtype=BF16)
    check(run, target, gemm(136, 120, 264), a, b, Out(product(a, b.T), BF16))


@pytest.mark.parametrize(
    ("activation", "reference"),
    [(relu, lambda y: np.maximum(y, 0)), (gelu, np.vectorize(lambda y: y * math.erfc(-y / math.sqrt(2)) / 2))],
    ids=["relu", "gelu"],
)
def test_gemm_with_bias_and_activation(run, target, no_slow_paths, activation, reference):
    draw = Draw()
    x, w, bias = (
        draw.normal(70, 136, dtype=BF16, scale=0.1),
        draw.normal(72, 136, dtype=BF16),
        draw.normal(72, dtype=BF16),
    )
    program = gemm_bias_activation(70, 72, 136, activation, block_M=64, block_N=64)
    check(run, target, program, x, w, bias, Out(reference(product(x, w.T) + wide(bias)), BF16, tolerance=ROUNDING))


@pytest.mark.parametrize("form", ["two accumulators", "split", "interleaved"])
def test_swiglu(run, target, no_slow_paths, form):
    draw = Draw()
    x, (gate, up) = draw.normal(70, 136, dtype=BF16, scale=0.1), draw.normal(2, 40, 136, dtype=BF16)
    y = product(x, gate.T) / (1 + np.exp(-product(x, gate.T))) * product(x, up.T)
    if form == "two accumulators":
        program, weights = swiglu(70, 40, 136, block_M=64, block_N=32), (gate, up)
    else:
        program = swiglu_fused_weight(70, 40, 136, form == "interleaved", block_M=64, block_N=32)
        weights = (np.stack([gate, up], axis=int(form == "interleaved")).reshape(80, 136),)
    kernel = check(run, target, program, x, *weights, Out(y, BF16, tolerance=ROUNDING))
    assert not [remark for remark in kernel.remarks if "through shared memory" in remark.message]


def test_split_k(run, target, no_slow_paths):
    draw = Draw()
    a, b, c = draw.integers(70, 456, dtype=BF16), draw.integers(40, 456, dtype=BF16), draw.integers(70, 40)
    program = split_k(70, 40, 456, splits=3, block_M=64, block_N=64)
    check(run, target, program, a, b, Out(c + product(a, b.T), initial=c))


def test_fp8_with_block_scales(run, target):
    draw = Draw()
    a, b = draw.integers(70, 160, dtype="float8_e4m3fn"), draw.integers(72, 160, dtype="float8_e4m3fn")
    scale_a, scale_b = (np.exp2(draw.integers(rows, 3, dtype="float32")) for rows in (70, 2))
    scaled_a = wide(a) * scale_a.repeat(64, axis=1)[:, :160]
    scaled_b = wide(b) * scale_b.repeat(64, axis=0).repeat(64, axis=1)[:72, :160]
    program = fp8_block_scaled(70, 72, 160, group=64, block_M=64, stages=2, threads=128, out_dtype="float32")
    check(run, target, program, a, b, scale_a, scale_b, Out(scaled_a @ scaled_b.T))


def test_int4_gemm(run, target, no_slow_paths):
    draw = Draw()
    x, w, scale = draw.integers(20, 192), draw.integers(72, 192, dtype="uint8", low=0, high=15), draw.integers(72, 2)
    y = product(x, ((wide(w) - 8) * scale.repeat(128, axis=1)[:, :192]).T)
    program = int4_gemm(20, 72, 192, block_M=32, block_N=64)
    check(run, target, program, x, w[:, ::2] | w[:, 1::2] << 4, scale, Out(y, "float16"))


def attention_weights(q, k, causal):
    """[..., head, query, key] and the log-sum-exp of each row, from tensors stored [..., token, head, dim]."""
    score = np.einsum("...qhd,...khd->...hqk", wide(q), wide(k)) / math.sqrt(q.shape[-1])
    score = np.where(np.tri(q.shape[-3], dtype=bool) | (not causal), score, -np.inf)
    lse = np.log(np.exp(score).sum(axis=-1))
    return np.exp(score - lse[..., None]), lse


def attend(q, k, v, causal):
    return np.einsum("...hqk,...khd->...qhd", attention_weights(q, k, causal)[0], wide(v))


@pytest.mark.parametrize(
    ("shape", "causal", "tiles"),
    [((1, 264, 1, 64), True, {}), ((2, 72, 2, 32), False, {"block_M": 64, "block_N": 32, "threads": 128})],
    ids=["causal", "ragged"],
)
def test_attention(run, target, shape, causal, tiles):
    batch, seq, heads, dim = shape
    q, k, v = Draw().normal(3, *shape, dtype=BF16)
    program = attention(batch, heads, seq, dim, causal, **tiles)
    check(run, target, program, q, k, v, Out(attend(q, k, v, causal), BF16, tolerance=0.04))


@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_lazy_attention_when_some_rows_outgrow_their_maximum(run, target, causal):
    q, k, v = Draw().normal(3, 1, 200, 1, 32, dtype=BF16)
    k[:, 70], k[:, 141] = k[:, 70] * 8, k[:, 141] * 16
    program = lazy_attention(1, 1, 200, 32, causal, block_M=64, block_N=32, threads=128)
    check(run, target, program, q, k, v, Out(attend(q, k, v, causal), BF16, tolerance=0.04))


@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_packed_attention_with_grouped_heads(run, target, causal):
    draw, starts = Draw(), np.int32([0, 5, 5, 80])
    q, (k, v) = draw.normal(80, 4, 32, dtype=BF16), draw.normal(2, 80, 2, 32, dtype=BF16)
    sequences = (np.split(x, starts[1:-1]) for x in (q, k.repeat(2, axis=1), v.repeat(2, axis=1)))
    expected = np.concatenate([attend(*sequence, causal) for sequence in zip(*sequences, strict=True)])
    program = packed_attention(4, 2, 32, causal, block_M=64, block_N=32, threads=128)
    check(run, target, program, q, k, v, starts, 75, Out(expected, BF16, tolerance=0.04))


def test_plain_decode_with_grouped_heads(run, target):
    draw, lengths = Draw(), np.int32([1, 70])
    q, (k, v) = draw.normal(2, 2, 3, 32, dtype=BF16), draw.normal(2, 2, 2, 80, 32, dtype=BF16)
    weight = np.exp(product(q, k.mT) / math.sqrt(32)) * (np.arange(80) < lengths[:, None, None, None])
    expected = Out(product(weight / weight.sum(axis=-1, keepdims=True), v), BF16, tolerance=0.04)
    check(run, target, plain_decode(2, 6, 2, 80, 32, block_N=32), q, k, v, lengths, expected)


@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_attention_backward(run, target, causal):
    q, k, v, d_out = Draw().normal(4, 1, 136, 1, 32)
    weight, lse = attention_weights(q, k, causal)
    d_weight = np.einsum("nqhd,nkhd->nhqk", wide(d_out), wide(v))
    d_score = weight * (d_weight - (weight * d_weight).sum(axis=-1, keepdims=True)) / math.sqrt(32)
    gradients = (
        Out(np.einsum("nhqk,nkhd->nqhd", d_score, wide(k)), tolerance=0.02),
        Out(np.einsum("nhqk,nqhd->nkhd", d_score, wide(q)), "float16", tolerance=0.02),
        Out(np.einsum("nhqk,nqhd->nkhd", weight, wide(d_out)), "float16", tolerance=0.02),
    )
    out = np.ascontiguousarray(attend(q, k, v, causal), "float16")
    program = attention_backward(1, 1, 136, 32, causal, block_keys=64, threads=128, dtype="float16")
    check(run, target, program, q, k, v, out, d_out, as_type(lse, "float32"), *gradients)


ROWS = pytest.mark.parametrize(("rows", "columns", "block_rows"), [(2, 4096, 1), (7, 229, 3)])


@ROWS
def test_softmax(run, target, no_slow_paths, rows, columns, block_rows):
    x = Draw().normal(rows, columns, dtype=BF16, scale=2)
    y = np.exp(wide(x)) / np.exp(wide(x)).sum(axis=1, keepdims=True)
    check(run, target, softmax(rows, columns, block_rows), x, Out(y, BF16, tolerance=ROUNDING))


@ROWS
def test_rms_norm(run, target, no_slow_paths, rows, columns, block_rows):
    draw = Draw()
    x, w = draw.normal(rows, columns, dtype=BF16, scale=3), draw.normal(columns, dtype=BF16)
    y = wide(x) / np.sqrt((wide(x) ** 2).mean(axis=1, keepdims=True) + EPSILON) * wide(w)
    check(run, target, rms_norm(rows, columns, block_rows), x, w, Out(y, BF16, tolerance=ROUNDING))


def test_layer_norm_backward(run, no_slow_paths):
    draw = Draw()
    (x, dy), w = draw.normal(2, 13, 256, dtype=BF16), draw.normal(256, dtype=BF16)
    mean, rstd = wide(x).mean(axis=1, keepdims=True), 1 / wide(x).std(axis=1, keepdims=True)
    normed, grad = (wide(x) - mean) * rstd, wide(dy) * wide(w)
    dx = (grad - normed * (grad * normed).mean(axis=1, keepdims=True) - grad.mean(axis=1, keepdims=True)) * rstd
    sums = (Out(terms.sum(axis=0), initial=0, tolerance=1e-5) for terms in (wide(dy) * normed, wide(dy)))
    statistics = (as_type(values[:, 0], "float32") for values in (mean, rstd))
    program = layer_norm_backward(13, 256, block_rows=8, threads=128)
    check(run, "sm_90a", program, x, dy, w, *statistics, Out(dx, BF16, tolerance=ROUNDING), *sums)


def test_router(run, no_slow_paths):
    logits = Draw().integers(40, 64, dtype="float32", low=-20, high=20) / 4  # with many ties
    experts = np.argsort(-logits, axis=1, kind="stable")[:, :4]
    gates = np.take_along_axis(np.exp(wide(logits)) / np.exp(wide(logits)).sum(axis=1, keepdims=True), experts, axis=1)
    check(run, "sm_90a", router(40, 64, 4), logits, Out(gates, tolerance=1e-5), Out(experts, "int32"))


def test_cast_transpose(run, no_slow_paths):
    x, scales = Draw().integers(144, 128, dtype=BF16, low=-200, high=200), np.array([[0.5], [4]])
    x[[0, 128], 5] = -FP8_MAX * scales[:, 0]  # so that the scales are powers of two
    y, fp8 = wide(x) / scales.repeat(128, axis=0)[:144], "float8_e4m3fn"
    transposed = Out(np.ascontiguousarray(y.T), fp8)
    kernel = check(run, "sm_90a", cast_transpose(144, 128), x, Out(y, fp8), transposed, Out(scales))
    assert not [remark for remark in kernel.remarks if remark.topic in ("banks", "conversion")]


def test_a_wide_int4_gemm_decodes_a_step_ahead():
    """It takes 7% longer on an H200 if the cost model thinks the decoding too short to hide."""
    assert "rotate" in applied(planned(int4_gemm(2048, 8192, 8192, 128, 256, 128, 64, 4, 256)))
