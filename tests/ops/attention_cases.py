"""Random calls of `attention` and `decode_attention`, and float64 torch to hold them to.

A kind is what is compiled in, and many calls share one. Each element is held to a bound of its own: a few roundings of
the sum of its terms' magnitudes. The inputs are then poisoned. Whatever does not depend on a poisoned token must stay
within its bound.
"""

import itertools
import math
from dataclasses import dataclass
from unittest import mock

from tests.ops.support import DEVICE, torch
from tilec import ops
from tilec.ops import attention_launches

ROUNDINGS = 2
POISONS = math.nan, math.inf, -math.inf, "largest"
SCORE_MODS = {
    "alibi": lambda s, n, h, i, j: s + (j - i) * (h + 1) / 64,
    "cap": lambda s, n, h, i, j: 16 * torch.tanh(s / 16),
}


@dataclass(frozen=True)
class Kind:
    dtype: torch.dtype = torch.bfloat16
    heads: int = 2
    kv_heads: int = 2
    dim: int = 64
    value_dim: int = 64
    causal: bool = False
    windowed: bool = False
    align_ends: bool = False
    packed: bool = False
    sinks: bool = False
    dropout: bool = False
    deterministic: bool = False
    mask: str = ""  # "bool", "float", "documents" or "blocks"
    score_mod: str = ""
    unusual_scale: bool = False
    page_size: int = 16
    softcap: float | None = None
    wide: bool = False  # the output is float32
    is_listed: bool = False  # masks skip tiles however few the keys are
    queries: str = "any"  # "one", or for a paged cache also "few"
    cache_dtype: torch.dtype | None = None


def random_kind(rng):
    def sometimes(share):
        return rng.random() < share

    kv_heads = rng.choice([1, 1, 2])
    usual = [(32, 32), (32, 32), (64, 64), (64, 64), (20, 12), (128, 128), (192, 128), (256, 256)]
    dim, value_dim = rng.choice([*usual, *usual, (320, 320), (576, 512)])
    packed = sometimes(0.35)
    return Kind(
        rng.choice([torch.float16, torch.bfloat16]), kv_heads * rng.choice([1, 1, 2, 3]), kv_heads, dim, value_dim,
        causal=sometimes(0.5), windowed=sometimes(0.3), align_ends=sometimes(0.4), packed=packed, sinks=sometimes(0.3),
        dropout=sometimes(0.25), deterministic=sometimes(0.3),
        mask=rng.choice(["", "", "documents"] if packed else ["", "", "bool", "float", "float", "documents", "blocks"]),
        score_mod=rng.choice(["", "", "", *SCORE_MODS]), unusual_scale=sometimes(0.15),
        page_size=rng.choice([1, 3, 8, 16, 24, 64, 256]), softcap=rng.choice([None, None, None, 20.0]),
        wide=sometimes(0.15), is_listed=sometimes(0.7), queries=rng.choice(["any", "any", "any", "one", "one", "few"]),
        cache_dtype=rng.choice([None, None, None, torch.float8_e4m3fn, torch.float8_e5m2]),
    )  # fmt: skip


def random_scores(rng, kind, query_shape, key_shape, are_rounded):
    """Queries, keys and a scale. Unless the scores are small, their products are exact in float32."""
    regime = rng.choice(["usual", "usual", "large scale", "large values", "common term"])
    if regime == "usual":
        q, k, scale = torch.randn(query_shape), torch.randn(key_shape), kind.dim**-0.5 * rng.uniform(0.5, 3)
    else:
        q, k = (torch.randint(-2, 3, shape).float() for shape in (query_shape, key_shape))
        scale = rng.uniform(0.02, 0.2)
        if regime == "large scale":
            scale = 10 ** rng.uniform(0, 30 if are_rounded else 17)
        elif regime == "large values":
            size = 2.0 ** rng.randint(2, 14 if kind.dtype == torch.float16 else 50)
            q, k = q * size, k * size
        else:
            q[..., 0], k[..., 0] = rng.choice([-1, 1]) * 2 ** rng.randint(4, 10), 2 ** rng.randint(4, 11)
    if kind.unusual_scale:
        scale = rng.choice([-scale, -scale, 0.0, 1e-30])
    return q.to(kind.dtype), k.to(kind.dtype), torch.tensor(scale).item()


def oddly_stored(rng, tensor):
    """The same values on the device, in any order of dimensions, among NaNs. Rows stay aligned, or get copied."""
    last, unit = tensor.dim() - 1, 16 // tensor.element_size()
    order = [*rng.sample(range(last), last), last] if rng.random() < 0.8 else rng.sample(range(last + 1), last + 1)
    margins = [rng.choice([0, 0, unit, unit, 3] if dim == last else [0, 1]) for dim in range(last + 1)]
    if tensor.shape[last] % unit:  # such rows are never copied, and each new alignment would be compiled for
        return tensor.contiguous().to(DEVICE)
    shape = [tensor.shape[dim] + 2 * margins[dim] for dim in order]
    memory = torch.full(shape, math.nan, dtype=tensor.dtype, device=DEVICE).permute(*map(order.index, range(last + 1)))
    return memory[tuple(slice(skip, skip + size) for skip, size in zip(margins, tensor.shape, strict=True))].copy_(
        tensor
    )


def poisoned(rng, tensor, rows):
    """With poison in all or some of the elements of these rows."""
    poison = rng.choice(POISONS)
    places = rows[..., None] & (torch.rand(tensor.shape) < rng.choice([0.05, 1]))
    value = torch.finfo(tensor.dtype).max if poison == "largest" else poison
    return tensor.float().masked_fill(places, value).to(tensor.dtype)


def assert_within(name, result, exact, bound, rows=None):
    limits = torch.finfo(result.dtype)
    result, exact = result.detach().cpu().double(), exact.detach()
    allowed = bound + limits.eps * (exact.abs() + limits.tiny)
    is_wrong = ~((result - exact).abs() <= allowed) & (result != exact)
    is_wrong &= ~(result.isinf() & (exact.abs() + allowed > limits.max) & exact.isfinite())
    if rows is not None:
        is_wrong[~rows] = False
    if is_wrong.any():
        at = tuple(is_wrong.nonzero()[0].tolist())
        told = f"at {at} it is {result[at]}, and not {exact[at]} within {allowed[at]}"
        raise AssertionError(f"{is_wrong.sum()} of {is_wrong.numel()} elements of {name} are wrong: {told}")


def as_float32(scores):
    """Rounded as a score is on its way into a formula or out of it."""
    return scores.detach().float().double() + (scores - scores.detach())


def softmax(scores, seen, sinks):
    """The weights and the log-sum-exp. A row that sees nothing has no weights."""
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
        seen = torch.cat([seen, torch.ones_like(seen[..., :1])], -1)
    is_empty = ~seen.any(-1, keepdim=True)
    scores = torch.where(is_empty, 0, torch.where(seen, scores, -math.inf))
    peak = scores.amax(-1, keepdim=True).detach()
    weights = torch.where(is_empty, 0, (scores - peak).softmax(-1))
    lse = torch.where(is_empty, -math.inf, peak + (scores - peak).logsumexp(-1, keepdim=True))
    return weights if sinks is None else weights[..., :-1], lse[..., 0]


def kept_by_dropout(seed, rate, place):
    bits = torch.tensor(seed)
    for part in place:
        bits = (bits ^ part) * 0x9E3779B1 & 0xFFFFFFFF
        bits = (bits ^ bits >> 15) * 0x85EBCA77 & 0xFFFFFFFF
        bits = bits ^ bits >> 13
    return bits >= rate * 2**32


def random_length(rng, longest):
    return rng.choice([1, rng.randint(1, 40), rng.randint(1, longest), rng.randint(longest // 2, longest)])


def random_starts(rng, count, longest, most=None):
    """A table, the number of tokens, and for each token its sequence, position and that sequence's length."""
    lengths = [rng.choice([0, 64, *[random_length(rng, longest // 2)] * 4]) for _ in range(count)]
    lengths = [min(length, most or length) for length in lengths]
    starts = list(itertools.accumulate(lengths, initial=rng.choice([0, 0, 5])))
    tokens = [(-1, 0, 0)] * (starts[-1] + rng.choice([1, 7]))
    for n, length in enumerate(lengths):
        tokens[starts[n] : starts[n + 1]] = [(n, position, length) for position in range(length)]
    table = torch.tensor(starts, dtype=rng.choice([torch.int32, torch.int64]), device=DEVICE)
    return table, len(tokens), torch.tensor(tokens).T


def random_mask(rng, shape):
    """Padded keys, padded queries and scattered holes."""
    visible = torch.rand(shape) < rng.choice([0.5, 1])
    for sequence in visible:
        sequence[..., rng.randint(0, shape[3]) :] = False
        sequence[:, : rng.choice([0, rng.randint(0, shape[2])])] = False
    return visible


def random_block_mask(rng, shape):
    """A `BlockMask` whose lists and function disagree, and what it shows."""
    from torch.nn.attention.flex_attention import BlockMask

    size, (i, j) = rng.choice([128, 128, 48]), (torch.arange(shape[2])[:, None], torch.arange(shape[3]))
    states = torch.randint(3, (shape[0], shape[1], -(-shape[2] // size), -(-shape[3] // size)))
    lists = [x for state in (1, 2) for x in ((states == state).sum(3), (states != state).byte().argsort(dim=3))]
    mask = BlockMask.from_kv_blocks(
        *(x.int().to(DEVICE) for x in lists), size, lambda n, h, i, j: (i + j) % 3 != 0, shape[2:]
    )
    states = states[:, :, i // size, j // size]
    return mask, (states == 2) | (states == 1) & ((i + j) % 3 != 0)


def capped(scores, cap):
    return scores if cap is None else as_float32(cap * torch.tanh(scores / cap))


def check_attention(rng, kind, longest):
    """The simulator is too slow for as many keys as lists and the splitting of keys begin with."""
    limits = {"FEWEST_LISTED_KEYS": 1 if kind.is_listed else 2**30, "FEWEST_KEYS": 256 if DEVICE == "cuda" else 32}
    with mock.patch.multiple(attention_launches, **limits):
        _check_attention(rng, kind, longest)


def _check_attention(rng, kind, longest):
    torch.manual_seed(rng.getrandbits(32))
    keywords = {"is_causal": kind.causal, "align_ends": kind.align_ends, "deterministic": kind.deterministic}
    keywords |= {"softcap": kind.softcap, "out_dtype": torch.float32 if kind.wide else None}
    h, most = torch.arange(kind.heads)[:, None, None], 1 if kind.queries == "one" else None
    if kind.packed:
        batch, count = 1, rng.randint(1, 4)
        keywords["query_starts"], queries, (n, i, query_counts) = first = random_starts(rng, count, longest, most)
        second = rng.choice([first, random_starts(rng, count, longest)])
        keywords["key_starts"], keys, (key_n, j, key_counts) = second
        if rng.random() < 0.5:
            keywords.update(max_query_len=most or max(64, longest // 2), max_key_len=10**6)
        n, i, shift = n[:, None], i[:, None], key_counts - query_counts[:, None]
        seen = (n == key_n) & (n >= 0)
    else:
        batch, queries = rng.randint(1, 2), most or random_length(rng, longest)
        keys = rng.choice([queries, random_length(rng, longest)])
        keys += keys % 128 == 0 and DEVICE == "cpu"  # which is another kernel
        n, i, j = torch.arange(batch)[:, None, None, None], torch.arange(queries)[:, None], torch.arange(keys)
        seen, shift = torch.tensor(True), keys - queries
    shape, group = (batch, kind.heads, queries, keys), kind.heads // kind.kv_heads
    behind = i - j + (shift if kind.align_ends else 0)
    if kind.causal:
        seen = seen & (behind >= 0)
    if kind.windowed:
        keywords["window"] = random_length(rng, longest)
        seen = seen & (behind.abs() < keywords["window"])

    bias = sinks = None
    if kind.mask == "documents":
        document = torch.randint(30, (max(queries, keys),)).eq(0).cumsum(0)
        on_device = document.to(DEVICE)
        keywords["mask_mod"] = lambda n, h, i, j: on_device[i] == on_device[j]
        seen = seen & (document[i] == document[j])
    elif kind.mask == "bool":
        visible = random_mask(rng, (batch, 1, queries, keys))
        keywords["attn_mask"], seen = visible.to(DEVICE), seen & visible
    elif kind.mask == "blocks":
        keywords["attn_mask"], visible = random_block_mask(rng, shape)
        seen = seen & visible
    elif kind.mask == "float":
        filler = rng.choice([-math.inf, torch.finfo(torch.float32).min, torch.finfo(torch.bfloat16).min, -1e9, -1e4])
        bias = torch.where(random_mask(rng, (batch, 1, queries, keys)), torch.randn(queries, keys), filler)
        keywords["attn_mask"] = bias.to(DEVICE, copy=True).requires_grad_(not kind.deterministic)
        seen, bias = seen & bias.isfinite(), bias.double().requires_grad_()
    seen = seen.expand(shape)
    if kind.sinks:
        sinks = torch.tensor([rng.choice([rng.gauss(0, 3), rng.gauss(0, 3), -1e9, 1e9, 1e4]) for _ in h])
        keywords["sinks"], sinks = sinks.to(DEVICE, copy=True).requires_grad_(), sinks.double().requires_grad_()
    rate, kept = 0, torch.ones(())
    if kind.dropout:
        rate = keywords["dropout_p"] = rng.choice([0.1, 0.5, 0.99, 0.998, 1 - 1e-9, 1.0])
    gain, generator_seed = 1 / (1 - rate) if rate < 1 else 1, rng.getrandbits(32)

    are_rounded = bool(kind.score_mod or kind.mask == "float" or kind.unusual_scale or kind.softcap)
    key_shape = batch, kind.kv_heads, keys
    q, k, scale = random_scores(rng, kind, (*shape[:3], kind.dim), (*key_shape, kind.dim), are_rounded)
    v, d_out = (torch.randn(*rows, kind.value_dim).to(kind.dtype) for rows in (key_shape, shape[:3]))
    d_lse = torch.randn(shape[:3]) * (rng.random() < 0.5 and rate < 0.9)
    if kind.dropout:
        torch.manual_seed(generator_seed)
        seed = torch.randint(2**31, (1,), dtype=torch.int32, device=DEVICE).item()
        kept = kept_by_dropout(seed, rate, (n, h, i, j)) * gain
        v = v / 256  # so that float16 holds the output

    # The reference, on clean inputs.
    wide = [x.double().requires_grad_() for x in (q, k, v)]
    all_k, all_v = (x.repeat_interleave(group, 1) for x in wide[1:])
    scores = wide[0] @ all_k.mT * scale
    scores = capped(as_float32(scores) if are_rounded else scores, kind.softcap)
    if kind.score_mod:
        keywords["score_mod"] = SCORE_MODS[kind.score_mod]
        scores = as_float32(SCORE_MODS[kind.score_mod](scores, n, h, i, j))
    if bias is not None:
        scores = as_float32(scores + torch.where(bias.isfinite(), bias, 0))
    weights, lse = softmax(scores, seen, sinks)
    lse = torch.where(n[..., 0] < 0, -math.inf, lse)  # outside all sequences there is no sink either
    out = (weights * kept) @ all_v
    learned = {"sinks": sinks, "attn_mask": None if kind.deterministic else bias}
    learned = {name: x for name, x in learned.items() if x is not None}
    gradients = torch.autograd.grad((out, lse), [*wide, *learned.values()], (d_out.double(), d_lse.double()))

    # The bounds. In float16 a small weight, or its gradient, is subnormal.
    limits = torch.finfo(kind.dtype)
    unit, floor = ROUNDINGS * limits.eps, seen * 4 * max(limits.tiny, 1e-30)
    with torch.no_grad():
        kept_weights = (weights + floor) * kept
        out_size = kept_weights @ all_v.abs()
        row_size = (out_size * d_out.abs()).sum(-1) + d_lse.abs()
        slopes = weights * (d_out.double().abs() @ all_v.abs().mT * kept + row_size[..., None])
        # A sum of many terms cancels, and so do their errors.
        slopes = slopes / math.sqrt(kind.value_dim) * 2 + weights * d_lse.abs()[..., None] + floor * gain
        sizes = [
            slopes @ all_k.abs() * abs(scale),
            (slopes.mT @ wide[0].abs() * abs(scale)).unflatten(1, (-1, group)).sum(2),
            (kept_weights.mT @ d_out.double().abs()).unflatten(1, (-1, group)).sum(2),
        ]
        sink_weights = 1 - weights.sum(-1) + 1e-6
        learned_sizes = {"sinks": (sink_weights * row_size).sum((0, 2)), "attn_mask": slopes.sum(1, keepdim=True)}

    # Poison in all padding, and perhaps in a few tokens that are in use.
    def of_keys(pairs):
        return pairs.any(2).unflatten(1, (-1, group)).any(2)

    hides = kind.packed or kind.windowed or kind.mask or kind.causal
    share = rng.choice([0, 0, 0.01]) if hides else 0
    bad_queries, bad_keys = torch.rand(shape[:3]) < share, torch.rand(key_shape) < share
    lost_rows = bad_queries | (seen & bad_keys.repeat_interleave(group, 1)[:, :, None]).any(3)
    lost_keys = of_keys(seen & lost_rows[..., None])
    if rng.random() < 0.8:
        q, d_out = (poisoned(rng, x, bad_queries | ~seen.any(3)) for x in (q, d_out))
        k, v = (poisoned(rng, x, bad_keys | ~of_keys(seen)) for x in (k, v))

    inputs = [oddly_stored(rng, x).requires_grad_() for x in (q, k, v)]
    torch.manual_seed(generator_seed)
    results = ops.attention(*inputs, scale=scale, enable_gqa=True, return_lse=True, **keywords)
    assert results[0].dtype == (torch.float32 if kind.wide else kind.dtype)
    assert_within("the output", results[0], out, unit * out_size, ~lost_rows)
    assert_within("the log-sum-exp", results[1], lse, 2e-4 + 1e-6 * lse.detach().abs().nan_to_num(0, 0), ~lost_rows)
    leaves = [*inputs, *(keywords[name] for name in learned)]
    ours = torch.autograd.grad(results, leaves, (oddly_stored(rng, d_out).to(results[0].dtype), d_lse.to(DEVICE)))
    for number, lost in enumerate((lost_rows, lost_keys, lost_keys)):
        assert_within("d" + "QKV"[number], ours[number], gradients[number], unit * sizes[number], ~lost)
    if not lost_rows.any():
        for name, gradient, wanted in zip(learned, ours[3:], gradients[3:], strict=True):
            assert_within(f"the gradient of {name}", gradient, wanted, unit * learned_sizes[name])


def check_decode(rng, kind, longest):
    torch.manual_seed(rng.getrandbits(32))
    batch, size, group = rng.randint(1, 3), kind.page_size, kind.heads // kind.kv_heads
    lengths = torch.tensor([rng.choice([0, *[random_length(rng, longest)] * 4]) for _ in range(batch)])
    slots = -(-lengths.max().item() // size) + rng.randint(1, 2)
    window = random_length(rng, longest) if kind.windowed else None
    keywords = {"window": window, "softcap": kind.softcap, "out_dtype": torch.float32 if kind.wide else None}
    most = {"one": 1, "few": rng.randint(3, 4), "any": rng.randint(17, max(longest // 3, 17))}[kind.queries]
    if kind.packed:
        keywords["query_starts"], tokens, (n, i, counts) = random_starts(rng, batch, 2 * most, most)
        keywords["max_query_len"], outer = most, (tokens,)
    else:
        n, i, counts = torch.arange(batch).repeat_interleave(most), torch.arange(most).repeat(batch), most
        outer = (batch,) if most == 1 and rng.random() < 0.8 else (batch, most)
    # The reference takes all the tokens as queries, and the keys of all sequences side by side.
    key_n, j = torch.arange(batch).repeat_interleave(slots * size), torch.arange(slots * size).repeat(batch)
    behind = (lengths[n] - counts + i)[:, None] - j
    seen = (n[:, None] == key_n) & (behind >= 0) & (behind < (window or 2**30))
    q, k, scale = random_scores(rng, kind, (kind.heads, len(n), kind.dim), (kind.kv_heads, len(j), kind.dim), True)
    v, factors = torch.randn(kind.kv_heads, len(j), kind.value_dim).to(kind.dtype), torch.ones(2, kind.kv_heads)
    if kind.cache_dtype:
        k, v = (x.clamp(-448, 448).to(kind.cache_dtype) for x in (k, v))
        factors = torch.stack([2.0 ** torch.randint(-2, 2, (kind.kv_heads,)), torch.rand(kind.kv_heads) + 0.5])
        keywords["key_scale"], keywords["value_scale"] = factors.to(DEVICE)
    sinks = torch.tensor([rng.choice([rng.gauss(0, 3), -1e9, 1e9]) for _ in range(kind.heads)]) if kind.sinks else None

    scaled = (x.double() * factor[:, None, None] for x, factor in zip((k, v), factors, strict=True))
    all_k, all_v = (x.repeat_interleave(group, 0) for x in scaled)
    scores = q.double() @ all_k.mT * scale
    is_plainest = len(outer) == 1 and not (kind.packed or kind.wide or kind.dim > 256)
    are_rounded = is_plainest or kind.softcap or kind.cache_dtype or not 2.0**-60 < scale < 2.0**60
    scores = capped(as_float32(scores) if are_rounded else scores, kind.softcap)
    weights, lse = softmax(scores, seen.expand(scores.shape), None if sinks is None else sinks.double())
    lse = torch.where(n < 0, -math.inf, lse)
    limits = torch.finfo(kind.dtype)
    bound = ROUNDINGS * limits.eps * (weights + seen * limits.tiny) @ all_v.abs()

    # Poison in all unused slots, and perhaps in a few tokens that only some queries see.
    is_bad = torch.rand(len(j)) < rng.choice([0, 0.02]) * (most > 1)
    is_whole = ~(seen & is_bad).any(1).expand(kind.heads, -1)
    order = torch.randperm(batch * slots)
    caches = (poisoned(rng, x, is_bad | ~seen.any(0)).transpose(0, 1).unflatten(0, (-1, size)) for x in (k, v))
    caches = [oddly_stored(rng, cache.float()[order.argsort()].to(cache.dtype)) for cache in caches]
    table = order.view(batch, slots).clone()
    if rng.random() < 0.5:
        table[~seen.any(0).view(batch, slots, size).any(2)] = rng.choice([-1, 0, batch * slots, 2**31 - 1, -(2**31)])
    tables = [x.to(DEVICE, torch.int64 if kind.deterministic else torch.int32) for x in (table, lengths)]
    args = oddly_stored(rng, q.transpose(0, 1).unflatten(0, outer)), *caches, *tables
    keywords |= {"scale": scale, "sinks": None if sinks is None else sinks.to(DEVICE)}
    out, our_lse = ops.decode_attention(*args, return_lse=True, **keywords)
    assert (out.shape, our_lse.shape) == ((*outer, kind.heads, kind.value_dim), (*outer, kind.heads))
    assert_within("the output", out.flatten(0, -3).transpose(0, 1), weights @ all_v, bound, is_whole)
    assert_within("the log-sum-exp", our_lse.flatten(0, -2).T, lse, 2e-4 + 1e-6 * lse.abs().nan_to_num(0, 0), is_whole)
    if (most > 1 or kind.wide) and rng.random() < 0.3:
        given = oddly_stored(rng, torch.full(out.shape, math.nan, dtype=out.dtype))
        assert ops.decode_attention(*args, out=given, **keywords) is given
        torch.testing.assert_close(given, out, atol=0, rtol=0, equal_nan=True)
