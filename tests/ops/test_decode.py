import pytest

from tests.ops.support import DEVICE, assert_near, normal, torch
from tests.ops.test_attention import exact
from tilec import ops
from tilec.ops import decode_attention_api


def paged(lengths, page_size, kv_heads, dim, value_dim):
    """Caches whose pages are shuffled and whose unused slots hold NaN, their table, and each sequence's K and V."""
    slots = -(-max(lengths) // page_size)
    table = torch.randperm(len(lengths) * slots, generator=torch.Generator().manual_seed(0)).view(-1, slots).to(DEVICE)
    caches, plain = [], []
    for seed, width in enumerate((dim, value_dim)):
        whole = normal(len(lengths), slots * page_size, kv_heads, width, seed=seed)
        plain.append([whole[n, :length].transpose(0, 1)[None].clone() for n, length in enumerate(lengths)])
        for n, length in enumerate(lengths):
            whole[n, length:] = torch.nan
        caches.append(whole.view(-1, page_size, kv_heads, width)[table.flatten().argsort()])
    for n, length in enumerate(lengths):
        table[n, -(-length // page_size) :] = -1
    return *caches, table, list(zip(*plain, strict=True))


def compare(lengths, page_size, heads=8, kv_heads=2, dim=64, value_dim=64, **keywords):
    k, v, table, sequences = paged(lengths, page_size, kv_heads, dim, value_dim)
    q = normal(len(lengths), heads, dim, seed=5)
    out, lse = ops.decode_attention(q, k, v, table, torch.tensor(lengths).to(DEVICE), return_lse=True, **keywords)
    wanted = [exact(q[n, None, :, None], *pair, align_ends=True, **keywords) for n, pair in enumerate(sequences)]
    assert_near(out, torch.cat([each[0][:, :, 0] for each in wanted]))
    torch.testing.assert_close(lse.double(), torch.cat([each[1][:, :, 0] for each in wanted]), rtol=1e-5, atol=1e-4)


@pytest.mark.usefixtures("on_target")
def test_keys_are_split_among_blocks_on_every_target():
    compare([700, 0, 1, 130], page_size=16)


@pytest.mark.parametrize(
    "keywords",
    [
        {"page_size": 3, "window": 50, "sinks": normal(8, dtype=torch.float32)},
        pytest.param({"page_size": 256, "dim": 192, "value_dim": 128, "heads": 40}, marks=pytest.mark.sweep),
        pytest.param({"page_size": 24, "dim": 256, "value_dim": 256, "heads": 2}, marks=pytest.mark.sweep),
        pytest.param({"page_size": 64, "dim": 96, "value_dim": 96, "window": 300}, marks=pytest.mark.sweep),
    ],
)
def test_pages_heads_windows_and_sinks(keywords):
    compare([530, 0, 20], **keywords)


def test_the_custom_op_passes_opcheck():
    k, v, table, _ = paged([32, 32], 16, 2, 64, 64)
    lengths = torch.tensor([20, 9], dtype=torch.int32, device=DEVICE)
    torch.library.opcheck(decode_attention_api.forward, (normal(2, 8, 64), k, v, table.int(), lengths, None, 0.1, 0))
