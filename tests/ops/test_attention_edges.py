"""The edges of `attention` and `decode_attention`: huge scores, padding, mask objects, bad tables and vast sizes."""

import subprocess
import sys

import pytest

import tilec
from tests.ops.support import DEVICE, assert_near, normal, torch
from tests.ops.test_attention import compare, exact, tensors
from tests.ops.test_decode import paged
from tilec import ops

pytestmark = pytest.mark.slow

sweep = pytest.mark.sweep
on_card = pytest.mark.skipif(DEVICE != "cuda", reason="too long to simulate")


def small(queries=24, keys=None):
    """Of one kind, so that the tests share their kernels."""
    return tensors(heads=4, kv_heads=2, queries=queries, keys=keys)


def attend(*inputs, **keywords):
    return ops.attention(*inputs, enable_gqa=True, **keywords)


@pytest.mark.parametrize("size", [3e3, 1.5e5, 1e17])
def test_equal_scores_of_any_size_give_the_mean(size):
    q, k, v = small()
    q, k = torch.full_like(q, size), torch.full_like(k, -size)
    out = attend(q, k, v, is_causal=True)
    wanted = exact(q * 0, k, v, is_causal=True)[0]
    assert_near(out, wanted)
    assert_near(*(torch.autograd.grad(x, v, q.sign())[0] for x in (out, wanted)), roundings=4)


def test_a_large_scale_picks_one_key_and_leaves_no_gradient_to_the_scores():
    q, k, v = small()
    out = attend(q, k, v, is_causal=True, scale=1e12)
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT + q.new_ones(24, 24).tril().log()
    assert torch.equal(out, v.repeat_interleave(2, 1).take_along_dim(scores.argmax(-1, keepdim=True), 2))
    d_q, d_k = torch.autograd.grad(out, (q, k), normal(*out.shape))
    assert not d_q.any() and not d_k.any()


@pytest.mark.parametrize("keys", [24, 40])
def test_tokens_that_nothing_depends_on_may_hold_anything(keys):
    """Such as padding on the right, the unused end of a cache, and queries whose results are dropped."""
    clean = small(keys=keys)
    inputs = [x.detach().clone() for x in clean]
    for x in inputs:
        x[:, :, 20:] = torch.nan
    out, wanted = attend(*(x.requires_grad_() for x in inputs), is_causal=True), exact(*clean, is_causal=True)[0]
    assert_near(out[:, :, :20], wanted[:, :, :20])
    assert out[:, :, 20:].isnan().all()
    ours = torch.autograd.grad(out[:, :, :20].sum(), inputs)
    for gradient, exact_gradient in zip(ours, torch.autograd.grad(wanted[:, :, :20].sum(), clean), strict=True):
        assert_near(gradient, exact_gradient.double(), roundings=5)


@pytest.mark.slow
def test_dropout_does_not_hide_a_spoiled_gradient_of_the_values():
    """The last query sees no key. Dropout clears the NaN of its gradient on the way to dK, but not to dV."""
    q, k, v = tensors(heads=1, queries=24, keys=8)
    out = ops.attention(q, k, v, window=16, dropout_p=1.0)
    d_out = torch.ones_like(out)
    d_out[:, :, -1] = torch.nan
    assert not any(gradient.any() for gradient in torch.autograd.grad(out, (q, k, v), d_out))


@pytest.mark.parametrize("spoiled", range(3), ids=list("qkv"))
def test_nan_in_a_token_that_is_used_shows_in_both_passes(spoiled):
    inputs = [x.detach().clone() for x in small(keys=40)]
    inputs[spoiled][:, :, 7, 3] = torch.nan
    out = attend(*(x.requires_grad_() for x in inputs), is_causal=True)
    assert out[:, :, 7, 3].isnan().all() and out[:, :, :7].isfinite().all()
    d_q, d_k, _ = torch.autograd.grad(out.sum(), inputs)
    assert d_q[:, :, 7].isnan().all() and d_k[:, :, 7].isnan().all() and d_q[:, :, :7].isfinite().all()


@pytest.mark.parametrize(
    ("name", "diagonal", "keywords"),
    [
        ("causal_upper_left", 0, {}),
        ("causal_lower_right", 16, {}),
        pytest.param("causal_upper_left", 0, {"window": 20, "align_ends": True}, marks=sweep),
        pytest.param("causal_lower_right", 16, {"window": 20}, marks=sweep),
    ],
)
def test_causal_bias_objects_mean_their_masks(name, diagonal, keywords):
    inputs, bias = small(8, 24), getattr(pytest.importorskip("torch.nn.attention.bias"), name)(8, 24)
    out = attend(*inputs, bias, **keywords)
    assert type(out) is torch.Tensor
    assert_near(out, exact(*inputs, torch.ones(8, 24, device=DEVICE).tril(diagonal) > 0, **keywords)[0])


def test_masks_whose_memory_is_not_their_meaning_are_refused():
    from torch.nn.attention.bias import causal_lower_right
    from torch.nn.attention.flex_attention import create_block_mask

    class Special(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **keywords):
            return super().__torch_function__(*args, **keywords)

    masks = {
        "other numbers": causal_lower_right(8, 20),
        "holds no values": causal_lower_right(8, 24).clone(),
        "meaning of its own": torch.zeros(8, 24).as_subclass(Special),
        "dense": torch.zeros(8, 24).to_sparse(),
        "BlockMask for other numbers": create_block_mask(lambda n, h, i, j: i >= j, 1, 1, 8, 20, device="cpu"),
    }
    for words, mask in masks.items():
        with pytest.raises(tilec.ArgumentError, match=words):
            attend(*small(8, 24), mask)


def test_float16_holds_the_weights_that_dropout_keeps_at_any_rate():
    q = torch.ones(1, 1, 256, 32, dtype=torch.float16, device=DEVICE)
    k = q * 0.97 * (torch.arange(256, device=DEVICE) >= 128)[:, None]  # which lifts half the weights by almost 2^8
    torch.manual_seed(0)
    assert 0.6 < ops.attention(q, k, q, dropout_p=0.998).float().mean() < 1.4
    assert not ops.attention(q, k, q, dropout_p=1).any()


def twice(q, k, v):
    return torch.stack([ops.attention(q, k, v, dropout_p=0.5) for _ in range(2)])


def checkpointed(q, k, v):
    return torch.utils.checkpoint.checkpoint(twice, q, k, v, use_reentrant=False)


@pytest.mark.parametrize(
    ("layer", "backend", "budget"),
    [
        (checkpointed, None, 1),
        (twice, "aot_eager_decomp_partition", 0),
        pytest.param(twice, "aot_eager_decomp_partition", 0.5, marks=sweep),
        pytest.param(checkpointed, "aot_eager_decomp_partition", 1, marks=sweep),
        *(pytest.param(twice, "inductor", budget, marks=sweep) for budget in (0, 0.5, 1)),
        pytest.param(checkpointed, "inductor", 0.5, marks=sweep),
    ],
)
def test_each_dropout_is_new_and_its_recomputation_is_not(layer, backend, budget):
    q, k, v = tensors(heads=1, queries=32, keys=64)
    torch.compiler.reset()
    layer = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    with torch._functorch.config.patch(activation_memory_budget=budget):
        out = layer(q, k, v)
        (d_v,) = torch.autograd.grad(out, v, out.detach())
    assert not torch.equal(out[0], out[1])
    # The output is linear in v, so this holds only if both passes drop the same weights.
    torch.testing.assert_close((v.float() * d_v).sum(), out.float().square().sum(), rtol=0.01, atol=0)


@on_card
def test_each_replay_of_a_graph_drops_other_weights():
    inputs = [x.detach() for x in tensors(heads=1, queries=32, keys=64)]
    ops.attention(*inputs, dropout_p=0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.attention(*inputs, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert first.isfinite().all() and not torch.equal(first, out)


# These run in the simulator even beside a GPU, where an assertion would end the context.
@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"query_starts": [0, 10, 25]}, "between 0 and"),
        ({"query_starts": [-1, 10, 24]}, "between 0 and"),
        ({"query_starts": [0, 12, 11, 24]}, "not decrease"),
        ({"query_starts": [0, 2**32 + 10]}, "between 0 and"),
        ({"query_starts": [30]}, "between 0 and"),
        ({"query_starts": [0, 10], "key_starts": [0, 21]}, "between 0 and"),
        ({"query_starts": [0, 24]}, "between 0 and"),  # which is also the table of the 20 keys
        ({"query_starts": [0, 10], "max_query_len": 9}, "longer than"),
        ({"query_starts": [0, 10], "max_key_len": 9}, "longer than"),
        ({"query_starts": [0, 10], "max_query_len": -1}, "not be negative"),
        ({"query_starts": [False, True]}, "integers"),
    ],
    ids=str,
)
def test_a_bad_sequence_table_is_refused(keywords, words):
    keywords = {name: torch.tensor(x) if isinstance(x, list) else x for name, x in keywords.items()}
    with pytest.raises(tilec.ArgumentError, match=words):
        attend(*(x.cpu() for x in small(24, 20)), **keywords)


@pytest.mark.parametrize(
    ("table", "length", "words"),
    [
        ([0, 4], 17, "names a page"),
        ([-1, 0], 1, "names a page"),
        ([0, 2**32 + 1], 32, "names a page"),
        ([0, 1], 33, "room for"),
        ([0, 1], -1, "negative"),
        ([0, 1], 2**32 + 5, "room for"),
    ],
)
def test_a_bad_page_table_is_refused(table, length, words):
    q, cache = normal(2, 8, 64).cpu(), normal(4, 16, 2, 64).cpu()
    with pytest.raises(tilec.ArgumentError, match=words):
        ops.decode_attention(q, cache, cache, torch.tensor([[2, 3], table]), torch.tensor([32, length]))


@on_card
@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("ops.attention(x, x, x, query_starts=torch.tensor([0, 17]), max_query_len=20)", "between 0 and"),
        ("ops.decode_attention(x[0, :1], x, x, torch.tensor([[1]]), torch.tensor([2]))", "names a page"),
    ],
    ids=["starts", "pages"],
)
def test_a_bad_table_trips_a_device_assertion(call, words):
    script = f"import torch; from tilec import ops; x = torch.ones(1, 16, 16, 64).half().cuda(); {call}.sum().item()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode and words in result.stdout + result.stderr


def far_apart(tensor):
    """A copy whose first stride passes 2^31. The memory between stays untouched."""
    strides = 2**31 + 64, *tensor[0].contiguous().stride()
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=DEVICE).copy_(tensor.detach())


@pytest.mark.slow
@pytest.mark.parametrize("far", [1, pytest.param(0, marks=sweep)], ids=["key", "query"])
def test_strides_may_pass_32_bits(far):
    inputs = tensors(batch=2, heads=3, kv_heads=1, queries=20, dim=32)
    inputs[far] = far_apart(inputs[far]).requires_grad_()
    compare(inputs, is_causal=True)


@sweep
def test_the_strides_of_masks_and_caches_may_pass_32_bits():
    compare(tensors(batch=2, heads=1, queries=20, dim=32), attn_mask=far_apart(normal(2, 1, 20, 20) > 0))
    k, v, table, sequences = paged([30], 16, 2, 64, 64)
    q = normal(1, 8, 64)
    out = ops.decode_attention(q, far_apart(k), v, table, torch.tensor([30]))
    assert_near(out, exact(q[:, :, None], *sequences[0])[0][:, :, 0])


@on_card
@pytest.mark.parametrize("layout", ["batches", "heads", "packed"])
def test_more_sequences_or_heads_than_a_grid_has_rows(layout):
    count = 66_000
    inputs = [normal(count, 1, 3, 32, seed=seed, grad=True) for seed in range(3)]
    keywords = {"query_starts": torch.arange(count + 1) * 3} if layout == "packed" else {}
    shape = {"batches": (count, 1, 3, 32), "heads": (1, count, 3, 32), "packed": (1, 1, 3 * count, 32)}[layout]
    out = ops.attention(*(x.view(shape) for x in inputs), is_causal=True, **keywords).view(count, 1, 3, 32)
    wanted = exact(*inputs, is_causal=True)[0]
    assert_near(out, wanted)
    d_out = normal(*out.shape)
    for pair in zip(*(torch.autograd.grad(x, inputs, d_out) for x in (out, wanted)), strict=True):
        assert_near(pair[0], pair[1].double(), roundings=6)


@on_card
def test_decoding_more_sequences_than_a_grid_has_rows():
    count = 66_000
    q, k, v = normal(count, 2, 32), normal(count, 8, 1, 32, seed=1), normal(count, 8, 1, 32, seed=2)
    out = ops.decode_attention(q, k, v, torch.arange(count)[:, None], torch.full((count,), 8))
    assert_near(out, exact(q[:, :, None], k.transpose(1, 2), v.transpose(1, 2))[0][:, :, 0])


@pytest.mark.slow
@pytest.mark.parametrize("filler", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("spoiled", range(2), ids=list("qk"))
def test_nan_in_one_document_stays_out_of_the_gradients_of_another_under_a_float_mask(spoiled, filler):
    clean = tensors(heads=1, queries=24, dim=32)
    is_first = torch.arange(24, device=DEVICE) < 10
    mask = torch.where(is_first[:, None] == is_first, 0.0, filler)
    inputs = [x.detach().clone() for x in clean]
    inputs[spoiled][:, :, 15, 3] = torch.nan
    out = ops.attention(*(x.requires_grad_() for x in inputs), mask)
    wanted = torch.autograd.grad(exact(*clean, mask)[0].sum(), clean)
    for gradient, exact_gradient in zip(torch.autograd.grad(out.sum(), inputs), wanted, strict=True):
        assert_near(gradient[:, :, :10], exact_gradient[:, :, :10].double(), roundings=5)
        assert gradient[:, :, 15].isnan().all()
