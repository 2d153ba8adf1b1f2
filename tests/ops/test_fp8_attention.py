"""`attention` on 8-bit floats, against float64 on the same values."""

import pytest

from tests.ops.support import DEVICE, error, normal, torch
from tests.ops.test_attention import exact
from tilec import ops
from tilec.errors import ArgumentError

sweep = pytest.mark.sweep
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROUNDING = 0.03  # the root mean square of a weight's rounding to e4m3 is 0.026


def quantised(heads=2, kv_heads=2, queries=70, keys=200, dim=64, dtype=E4M3):
    """The tensors, their scales as keywords, and the values that they stand for."""
    shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    tensors = [(32 * normal(1, *shape, dim, seed=n)).to(dtype) for n, shape in enumerate(shapes)]
    scales = [torch.tensor(1 / 40), torch.linspace(1 / 32, 1 / 24, kv_heads), torch.linspace(-1, 2, kv_heads) / 16]
    scales = [scale.to(DEVICE) for scale in scales]
    values = [x.double() * scale.double().view(-1, 1, 1) for x, scale in zip(tensors, scales, strict=True)]
    return tensors, dict(zip(("query_scale", "key_scale", "value_scale"), scales, strict=True)), values


def compare(tensors, scales, values, bound=ROUNDING, **keywords):
    out, lse = ops.attention(*tensors, **scales, enable_gqa=True, return_lse=True, **keywords)
    wanted, wanted_lse = exact(*values, **keywords)
    assert out.dtype == keywords.get("out_dtype", torch.bfloat16) and error(out, wanted) < bound
    torch.testing.assert_close(lse.double(), wanted_lse, rtol=0, atol=5e-3)  # Hopper's 8-bit sums keep 13 bits


def test_grouped_heads_with_a_scale_each():
    compare(*quantised(heads=4))


@sweep
@pytest.mark.usefixtures("on_target")
@pytest.mark.parametrize("dim", [32, 72, 128, 256, 320])
def test_every_head_size_on_every_target(dim):
    compare(*quantised(dim=dim), is_causal=True)


@pytest.mark.parametrize(
    ("sizes", "keywords"),
    [
        pytest.param({"queries": 1, "keys": 600, "heads": 4}, {"out_dtype": torch.float16}, marks=pytest.mark.slow),
        pytest.param({"dtype": E5M2}, {"window": 50, "align_ends": True, "out_dtype": torch.float32}, marks=sweep),
        pytest.param({}, {"scale": -0.2, "sinks": torch.tensor([1.0, 3.0], device=DEVICE)}, marks=sweep),
        pytest.param({"keys": 600}, {"mask_mod": lambda n, h, i, j: j // 128 % 2 == h}, marks=sweep),
    ],
    ids=["one query", "e5m2", "sinks", "listed"],
)
def test_keywords(sizes, keywords):
    compare(*quantised(**sizes), **keywords)


def test_many_small_weights_beside_a_large_one_still_count():
    """They are a quarter of the result. Hopper sums 8-bit products in 13 bits, which costs it 3.5%."""
    (q, k, v), scales, _ = quantised(heads=4, keys=1000)
    q, k = torch.zeros_like(q, dtype=torch.float32), torch.zeros_like(k, dtype=torch.float32)
    q[..., 0], k[:, :, 0, 0] = 64, 8  # the first score is 8, so the others weigh 2^-11.5 each
    tensors = q.to(E4M3), k.to(E4M3), v.float().abs().to(E4M3)
    scales = {"query_scale": torch.tensor(1 / 8, device=DEVICE)}
    compare(tensors, scales, [tensors[0].double() / 8, *(x.double() for x in tensors[1:])], bound=0.05)


@pytest.mark.parametrize("factor", [0.0, 1e3, 1e6, 1e12])
def test_scores_of_any_size(factor):
    tensors, scales, values = quantised(heads=4)
    q, k = (x.float().sign().to(E4M3) for x in tensors[:2])  # whose products are exact
    out = ops.attention(q, k, tensors[2], query_scale=torch.tensor(factor), enable_gqa=True)
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT * factor / 8
    assert error(out, scores.softmax(-1) @ tensors[2].double().repeat_interleave(2, 1)) < 2 * ROUNDING


@pytest.mark.slow
def test_nan_in_another_packed_sequence_stays_there():
    tensors, scales, values = quantised(queries=200)
    for x in tensors:
        x.view(torch.uint8)[:, :, 90:] = 0x7F
    out = ops.attention(*tensors, **scales, query_starts=torch.tensor([0, 90, 200], device=DEVICE), is_causal=True)
    assert error(out[:, :, :90], exact(*(x[:, :, :90] for x in values), is_causal=True)[0]) < ROUNDING


def test_what_it_cannot_do_is_not_done_in_silence():
    (q, k, v), scales, _ = quantised(heads=4)
    assert ops.attention(q, k, v, query_scale=torch.tensor(-1.0), enable_gqa=True).isnan().all()
    out = ops.attention(q, k, v, query_scale=torch.tensor(0.01, requires_grad=True), enable_gqa=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        out.sum().backward()
    for tensors, keywords, message in [
        ((q, k, v), {"dropout_p": 0.1}, "no dropout"),
        ((q, k, v), {"out_dtype": E4M3}, "out_dtype must be"),
        ((q, k, v), {"key_scale": torch.ones(4)}, "one for each head of the keys"),
        ((q.bfloat16(), k, v), scales, "one 8-bit float type"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            ops.attention(*tensors, **keywords, enable_gqa=True)


@pytest.mark.slow
def test_it_compiles_into_one_graph_and_is_counted():
    from torch.utils.flop_counter import FlopCounterMode

    tensors, scales, values = quantised(heads=4)
    compiled = torch.compile(ops.attention, fullgraph=True, backend="aot_eager")
    assert error(compiled(*tensors, **scales, enable_gqa=True), exact(*values)[0]) < ROUNDING
    with FlopCounterMode(display=False) as counter:
        ops.attention(*tensors, **scales, enable_gqa=True)
    assert counter.get_total_flops() == 4 * 4 * 70 * 200 * 64
