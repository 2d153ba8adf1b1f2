"""Which kernels the forms of attention run, and those forms under torch's transforms, compiler and counter."""

import pytest

import tilec
from tests.ops.support import DEVICE, assert_near, normal, torch
from tests.ops.test_attention import exact, tensors
from tests.ops.test_decode import paged
from tilec import ops
from tilec.ops import attention_launches, blocks, paged_op
from tilec.ops.recording import record

sweep = pytest.mark.sweep


def requests(call):
    with blocks.dry_run((noted := []).append):
        call()
    return noted


@pytest.mark.parametrize(
    ("queries", "keys", "keywords", "wanted"),
    [
        (1, 256, {}, "split_attention"),
        (1, 255, {}, "attention"),
        (2, 256, {}, "attention"),
        (1, 256, {"dropout_p": 0.5}, "attention"),
        (8, 511, {"mask_mod": lambda n, h, i, j: j < 9}, "attention mending"),
        (8, 512, {"mask_mod": lambda n, h, i, j: j < 9}, "survey listing attention mending"),
    ],
)
def test_which_kernels_a_call_runs(queries, keys, keywords, wanted):
    noted = requests(lambda: ops.attention(*tensors(queries=queries, keys=keys), **keywords))
    assert [request.family.factory.__name__ for request in noted] == wanted.split()


def test_a_padding_mask_is_surveyed_once_for_all_heads():
    padding = torch.ones(3, 1, 1, 600, dtype=torch.bool, device=DEVICE)
    first, *_ = requests(lambda: ops.attention(*tensors(batch=3, queries=200, keys=600), padding))
    assert first.args[0].shape == (3, 1, 2, 5, 1)


def test_lists_name_just_the_blocks_that_show_anything():
    keys = 128 * 35  # more blocks than a warp has lanes
    text = record(lambda n, h, i, j: (j < 200) | ((j >= 128 * 33) & (i > 127)), 0, 4, [])
    variant = attention_launches.Variant(1, 1, 32, 32, mask_mod=text)
    call = attention_launches.Call(variant, 1, 130, keys, (None, None), 1.0, 0, [])
    rows, columns = attention_launches.lists_for(call, None, normal(1), by_keys=[False, True])
    rows, columns = ([x[1 : 1 + x[0]] for x in lists[0, 0, ..., 0].tolist()] for lists in (rows, columns))
    assert rows == [[0, 3], [0, 3, 66, 68]]
    assert columns == [[0, 2], [1, 3], *[[]] * 31, [2], [2]]


def loss(attend, q, k, v, sinks=None, slopes=None):
    keywords = {} if slopes is None else {"score_mod": lambda s, n, h, i, j: s + slopes[h] * (j - i + n) / 9}
    out = attend(q, k, v, is_causal=True, enable_gqa=True, sinks=sinks, **keywords)
    return (out[0] if attend is exact else out).float().square().sum()


@pytest.mark.parametrize("learns_more", [False, pytest.param(True, marks=sweep)])
def test_gradients_for_each_sample(learns_more):
    q, k, v = (x.detach() for x in tensors(batch=2, heads=4, kv_heads=2, queries=20))
    more = [normal(4, dtype=torch.float32, seed=seed) for seed in range(2 * learns_more)]
    gradient = torch.func.grad(loss, tuple(range(1, 4 + len(more))))
    ours = torch.vmap(gradient, (None, 1, 0, None, *[None] * len(more)))(
        ops.attention, q[None], k[:, None], v[:1], *more
    )
    for n in range(2):
        wanted = gradient(exact, *(x.double() for x in (q[n, None], k[n, None], v[:1], *more)))
        for result, exact_result in zip(ours, wanted, strict=True):
            assert_near(result[n].bfloat16(), exact_result, roundings=8)


def test_a_second_derivative_is_refused_under_transforms():
    q, k, v = (x.detach() for x in tensors(heads=4, kv_heads=2, queries=20))
    with pytest.raises(tilec.TilecError, match="no second derivative"):
        torch.func.grad(lambda q: torch.func.grad(loss, 1)(ops.attention, q, k, v).sum())(q)


def test_attention_may_be_functionalized():
    q, k, v = (x.detach() for x in tensors(heads=4, kv_heads=2, queries=20))
    out = torch.func.functionalize(lambda q: ops.attention(q, k, v, is_causal=True, enable_gqa=True))(q)
    assert_near(out, exact(q, k, v, is_causal=True)[0])


def test_decoding_under_vmap():
    k, v, table, sequences = paged([20], 16, 2, 64, 64)
    q = normal(3, 1, 8, 64)
    out = torch.vmap(lambda q: ops.decode_attention(q, k, v, table, torch.tensor([20])))(q)
    assert_near(out, exact(q.transpose(1, 2), *sequences[0])[0].transpose(1, 2))


def flops(call):
    from torch.utils.flop_counter import FlopCounterMode

    with blocks.dry_run(lambda _: None), FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def test_operations_are_counted_as_torch_counts_its_own():
    q, k, v = tensors(batch=2, queries=10, keys=30, value_dim=32)
    assert flops(lambda: ops.attention(q, k, v, is_causal=True)) == flops(lambda: q @ k.mT @ v)
    # The fused backward pass computes the scores again.
    ours, plain = (
        flops(lambda x=x: x().sum().backward()) for x in (lambda: ops.attention(q, k, v), lambda: q @ k.mT @ v)
    )
    assert ours == plain + flops(lambda: q @ k.mT)
    starts = {"query_starts": torch.tensor([0, 4, 10]), "key_starts": torch.tensor([0, 20, 25])}
    assert flops(lambda: ops.attention(q[0], k[0], v[0], **starts)) == 2 * 2 * (4 * 20 + 6 * 5) * 96
    k, v, table, _ = paged([20, 7], 16, 2, 64, 64)
    for outer, queries in (((2,), 1), ((2, 3), 3)):
        call = lambda outer=outer: ops.decode_attention(normal(*outer, 8, 64), k, v, table, torch.tensor([20, 7]))  # noqa: E731
        assert flops(call) == 2 * 8 * queries * 27 * 128


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"page_table": [[2, 3], [0, 4]]}, "names a page"),
        ({"lengths": [32, 33]}, "room for"),
        ({"query_starts": [0, 5, 3]}, "not decrease"),
        ({"max_query_len": 2}, "longer than"),
        ({"query_starts": [0, 5]}, "differ in batch"),
        ({"key_scale": [1.0] * 3}, "one for each head"),
        ({"softcap": 0.0}, "positive"),
        ({"out": [1.0]}, "`out` is torch.float32"),
    ],
    ids=str,
)
def test_a_bad_call_with_several_queries_is_refused(change, words):
    """In the simulator even beside a GPU, where an assertion would end the context."""
    given = {
        "page_table": [[2, 3], [0, 1]],
        "lengths": [32, 17],
        "query_starts": [0, 3, 5],
        "max_query_len": 4,
    } | change
    keywords = {name: torch.tensor(x) if isinstance(x, list) else x for name, x in given.items()}
    cache = normal(4, 16, 2, 64).cpu()
    with pytest.raises(tilec.ArgumentError, match=words):
        ops.decode_attention(normal(5, 8, 64).cpu(), cache, cache, **keywords)


@sweep
def test_the_new_forms_compile_whole():
    from torch.nn.attention.flex_attention import create_block_mask

    k, v, table, _ = paged([32, 32], 16, 2, 64, 64)
    lengths, q, factor = torch.tensor([20, 9], device=DEVICE), normal(2, 3, 8, 64), torch.tensor(0.5, device=DEVICE)
    torch.library.opcheck(paged_op.forward, (q, k, v, table, lengths, None, None, None, [], 0.1, 0, 0, "", False))
    mask = create_block_mask(lambda n, h, i, j: j // 200 == i % 2, None, None, 20, 520, device=DEVICE)
    inputs = tensors(heads=1, queries=20, keys=520, dim=32)

    def both(q, inputs):
        out = ops.decode_attention(q, k, v, table, lengths, softcap=9.0, key_scale=factor, out=torch.empty_like(q))
        return out, ops.attention(*inputs, mask, out_dtype=torch.float32, deterministic=True)

    torch.compiler.reset()
    results = [function(q, inputs) for function in (both, torch.compile(both, backend="aot_eager", fullgraph=True))]
    torch.testing.assert_close(*[(*each, *torch.autograd.grad(each[1].sum(), inputs)) for each in results])
    assert_near(results[0][1].bfloat16(), exact(*inputs, mask_mod=mask.mask_mod)[0])
