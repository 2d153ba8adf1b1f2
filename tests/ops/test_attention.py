"""`attention` and its gradients, against float64."""

import pytest

import tilec
from tests.ops.support import DEVICE, assert_near, error, normal, torch
from tilec import ops
from tilec.ops import attention_launches, attention_op
from tilec.ops.blocks import Family

sweep = pytest.mark.sweep


def exact(q, k, v, attn_mask=None, is_causal=False, *, scale=None, window=None, align_ends=False, sinks=None,
          score_mod=None, mask_mod=None, batch_offset=0, kept=1, **_):  # fmt: skip
    """The output and the log-sum-exp."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    n, h, i, j = torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in scores.shape), indexing="ij")
    behind = i + (k.shape[2] - q.shape[2]) * align_ends - j
    seen = (behind >= 0) | (not is_causal)
    seen = seen & (behind.abs() < (window or 2**31)) & (mask_mod(n + batch_offset, h, i, j) if mask_mod else True)
    scores = score_mod(scores, n + batch_offset, h, i, j) if score_mod else scores
    if attn_mask is not None:
        scores, seen = (scores, seen & attn_mask) if attn_mask.dtype == torch.bool else (scores + attn_mask, seen)
    weights = torch.where(seen, scores.exp(), 0)
    total = weights.sum(-1) + (0 if sinks is None else sinks.double().exp()[:, None])
    safe = torch.where(total == 0, 1, total)
    return weights * kept / safe[..., None] @ v, torch.where(total == 0, -torch.inf, safe.log())


def tensors(batch=1, heads=2, kv_heads=None, queries=150, keys=None, dim=64, value_dim=None, dtype=torch.bfloat16):
    """Stored [batch, positions, heads, dim], as models do."""
    keys, kv_heads = queries if keys is None else keys, kv_heads or heads
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)
    return [normal(batch, *shape, dtype=dtype, seed=n, grad=True).transpose(1, 2) for n, shape in enumerate(shapes)]


def compare(inputs, *, learned=(), reference=exact, **keywords):
    out, lse = ops.attention(*inputs, enable_gqa=True, return_lse=True, **keywords)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    wanted, wanted_lse = reference(*wide, **keywords)
    assert_near(out, wanted, roundings=2)
    torch.testing.assert_close(lse.double(), wanted_lse, rtol=1e-5, atol=1e-4)
    d_out, d_lse = normal(*out.shape, dtype=out.dtype, seed=7), normal(*lse.shape, dtype=torch.float32, seed=8)
    ours = torch.autograd.grad((out, lse), [*inputs, *learned], (d_out, d_lse))
    theirs = torch.autograd.grad((wanted, wanted_lse), [*wide, *learned], (d_out.double(), d_lse.double()))
    for gradient, wanted_gradient in zip(ours[:3], theirs, strict=False):
        assert_near(gradient, wanted_gradient, roundings=3)
    for gradient, wanted_gradient in zip(ours[3:], theirs[3:], strict=True):
        assert error(gradient, wanted_gradient.double()) < 0.02


@pytest.mark.slow
@pytest.mark.usefixtures("on_target")
def test_causal_grouped_attention_on_every_target():
    compare(tensors(heads=4, kv_heads=2, queries=140), is_causal=True)


@pytest.mark.sweep
@pytest.mark.parametrize("keywords", [{}, {"is_causal": True, "window": 200}], ids=str)
def test_two_tiles_of_queries_on_sm_100a(monkeypatch, keywords):
    usual = attention_launches.FORWARD
    family = Family(usual.factory, lambda *args: [x for x in usual.configs(*args) if x["block_M"] == 256])
    monkeypatch.setattr(attention_launches, "FORWARD", family)
    q, k, v = (x.detach().cpu() for x in tensors(queries=300, dim=128))
    with ops.options(target="sm_100a"):
        out = ops.attention(q, k, v, **keywords)
    assert_near(out.to(DEVICE), exact(*(x.to(DEVICE) for x in (q, k, v)), **keywords)[0])


@pytest.mark.sweep
@pytest.mark.usefixtures("on_target")
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("dim", "value_dim"), [(20, 12), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)])
def test_every_head_size_on_every_target(dim, value_dim, deterministic):
    compare(tensors(heads=1, queries=70, keys=135, dim=dim, value_dim=value_dim), deterministic=deterministic)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "keywords"),
    [
        pytest.param(
            {"batch": 2, "heads": 1, "queries": 70, "keys": 200, "dim": 128, "dtype": torch.float16}, {}, marks=sweep
        ),
        ({"queries": 300, "keys": 130}, {"is_causal": True, "align_ends": True, "window": 40, "deterministic": True}),
        pytest.param({"queries": 100, "keys": 330}, {"is_causal": True, "align_ends": True}, marks=sweep),
        pytest.param({"queries": 330, "keys": 200}, {"window": 33}, marks=sweep),
        pytest.param({"queries": 1, "keys": 300, "kv_heads": 1}, {"scale": -0.2}, marks=sweep),
    ],
    ids=str,
)
def test_lengths_and_windows(sizes, keywords):
    compare(tensors(**sizes), **keywords)


@pytest.mark.slow
def test_score_mod_mask_mod_and_sinks_read_and_train_captured_tensors():
    slopes, table, sinks = (normal(size, dtype=torch.float32, grad=True) for size in (2, 199, 2))
    document = torch.arange(100, device=DEVICE) // 30

    def score_mod(score, n, h, i, j):
        return 5 * torch.tanh(score / 5) + slopes[h] * (j - i) / 100 + table[i - j]

    def mask_mod(n, h, i, j):
        return (document[i] == document[j]) & (i != 3)

    compare(tensors(queries=100), score_mod=score_mod, mask_mod=mask_mod, sinks=sinks, learned=(slopes, table, sinks))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bool", pytest.param("float", marks=sweep)])
def test_attn_mask_broadcasts(kind):
    mask = normal(2, 1, 70, 90, dtype=torch.float32, grad=kind == "float")
    visible = (mask > 0) & (torch.arange(70, device=DEVICE) != 5)[:, None]
    inputs = tensors(batch=2, queries=70, keys=90)
    compare(inputs, **({"attn_mask": visible} if kind == "bool" else {"attn_mask": mask, "learned": [mask]}))


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{"is_causal": True}, pytest.param({"deterministic": True}, marks=sweep)], ids=str)
def test_packed_sequences(keywords):
    query_starts, key_starts = [0, 130, 130, 133, 170], [0, 20, 60, 60, 200]

    def one_by_one(q, k, v, **keywords):
        spans = zip(map(slice, query_starts, query_starts[1:]), map(slice, key_starts, key_starts[1:]), strict=True)
        parts = [exact(q[:, :, i], k[:, :, j], v[:, :, j], **keywords) for i, j in spans]
        unused = exact(q[:, :, query_starts[-1] :], k[:, :, :0], v[:, :, :0])
        return [torch.cat(pieces, 2) for pieces in zip(*parts, unused, strict=True)]

    tables = {name: torch.tensor(x) for name, x in (("query_starts", query_starts), ("key_starts", key_starts))}
    compare(tensors(queries=175, keys=204), reference=one_by_one, **tables, **keywords)


def test_dropout_keeps_its_share_and_its_gradients_use_the_same_mask():
    q, k, v = tensors(heads=1, queries=128, keys=64)
    torch.manual_seed(1)
    kept = ops.attention(q * 0, k, torch.eye(64).to(v)[None, None], dropout_p=0.25).detach() != 0
    assert abs(kept.float().mean() - 0.75) < 0.02 and len(kept[0, 0].unique(dim=0)) == 128
    torch.manual_seed(1)
    compare([q, k, v], dropout_p=0.25, reference=lambda *x, **_: exact(*x, kept=kept / 0.75))


def test_large_scores_do_not_overflow_the_stale_maximum():
    q, k, v = tensors(heads=1, queries=64, keys=400, dtype=torch.float16)
    rising = k.detach() * torch.linspace(0.1, 40, 400, device=DEVICE)[:, None].to(k)
    wanted = (q.double() @ rising.double().mT / 8).softmax(-1) @ v.double()
    assert_near(ops.attention(q, rising, v), wanted)


def test_any_rank_and_stride_is_taken_and_new_lengths_build_nothing(monkeypatch):
    q, k, v = (x.detach() for x in tensors(batch=2, queries=40))
    wanted = exact(q, k, v)[0]
    assert_near(ops.attention(q, k, v), wanted)
    monkeypatch.setattr("tilec.ops.blocks.JITKernel", None)
    assert_near(ops.attention(q[0], k[0], v[0]), wanted[0])
    assert_near(ops.attention(q[None], k.mT.contiguous().mT[None], v[None]), wanted[None])
    assert_near(ops.attention(q[:, :, 3:30], k[:1], v[:1]), exact(q[:, :, 3:30], k[:1], v[:1])[0])
    assert ops.attention(q[:, :, :0], k, v).shape == (2, 2, 0, 64)


def test_no_keys_give_zeros():
    q, k, v = tensors(queries=10, keys=0)
    out = ops.attention(q, k, v)
    assert not out.any() and not torch.autograd.grad(out.sum(), q)[0].any()


@pytest.mark.slow
def test_the_custom_op_passes_opcheck():
    q, k, v = (x.detach().requires_grad_() for x in tensors(heads=4, kv_heads=2, queries=20))
    settings = 0.125, 0.0, 0, 0, 0, True, False, "", "", False
    torch.library.opcheck(attention_op.forward, (q, k, v, None, [], None, None, None, *settings))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda q, k, v: {"query": q.float()}, "`query` is torch.float32"),
        (lambda q, k, v: {"key": k[..., :32]}, "same last dimension"),
        (lambda q, k, v: {"key": k[:, :2], "value": v[:, :2]}, "enable_gqa"),
        (lambda q, k, v: {"window": 0}, "at least 1"),
        (lambda q, k, v: {"score_mod": lambda s, n, h, i, j: s if i > j else 0}, "torch.where"),
        (lambda q, k, v: {"score_mod": lambda s, n, h, i, j: torch.cumsum(s, 0)}, "`cumsum` cannot run"),
        (lambda q, k, v: {"mask_mod": lambda n, h, i, j: q[i] > 0}, "read with 1 indices"),
        (lambda q, k, v: {"max_query_len": 5}, "go with query_starts"),
    ],
)
def test_a_wrong_call_is_told_why(change, words):
    q, k, v = tensors(heads=4, queries=8)
    with pytest.raises(tilec.ArgumentError, match=words):
        ops.attention(**{"query": q, "key": k, "value": v, **change(q, k, v)})
