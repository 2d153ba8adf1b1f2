"""Random calls against float64: extreme scores, poisoned padding, odd strides and any mix of keywords.

The sweep draws its kinds too. TILEC_OPS_SEED names its first seed, and TILEC_OPS_KINDS how many it takes.
"""

import os
import random

import pytest

from tests.ops.attention_cases import Kind, check_attention, check_decode, random_kind
from tests.ops.support import DEVICE, torch
from tilec import ops

pytestmark = pytest.mark.slow

FIRST_SEED = int(os.environ.get("TILEC_OPS_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("TILEC_OPS_KINDS", "8")))
CALLS, LONGEST = (25, 700) if DEVICE == "cuda" else (8, 170)


def check_calls(check, kind, seed, calls, longest):
    for call in range(calls):
        try:
            check(random.Random(f"{seed} {call}"), kind, longest)
        except Exception as error:
            error.add_note(f"In call {call} of seed {seed}, with {kind}")
            raise


@pytest.mark.sweep
@pytest.mark.parametrize(
    "kind",
    [
        Kind(torch.float16, 2, 1, 32, 32, causal=True, packed=True, sinks=True),
        Kind(heads=1, kv_heads=1, dim=32, value_dim=32, mask="float"),
    ],
    ids=["packed", "masked"],
)
def test_attention(kind):
    check_calls(check_attention, kind, 0, calls=6, longest=80)


SMALL = {"heads": 2, "kv_heads": 1, "dim": 32, "value_dim": 32}
sweep = pytest.mark.sweep


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(Kind(**SMALL, causal=True, align_ends=True, deterministic=True), id="ordered"),
        pytest.param(Kind(**SMALL, causal=True, packed=True, deterministic=True), id="ordered, packed", marks=sweep),
        pytest.param(Kind(**SMALL, mask="bool", deterministic=True), id="ordered, masked", marks=sweep),
        pytest.param(Kind(**SMALL, mask="blocks", is_listed=True), id="blocks", marks=sweep),
        pytest.param(Kind(**SMALL, mask="bool", is_listed=True, causal=True), id="padding", marks=sweep),
        pytest.param(
            Kind(**SMALL, mask="documents", is_listed=True, packed=True, deterministic=True, softcap=20.0, wide=True),
            id="documents", marks=sweep,
        ),
        pytest.param(Kind(**SMALL, mask="bool", queries="one", sinks=True), id="one query", marks=sweep),
        pytest.param(Kind(heads=1, kv_heads=1, dim=576, value_dim=512, causal=True), id="widest", marks=sweep),
    ],
)  # fmt: skip
def test_attention_over_several_blocks(kind):
    check_calls(check_attention, kind, 0, calls=4, longest=100 if kind.dim > 256 else 300)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(Kind(heads=8, windowed=True, sinks=True, page_size=3, queries="one"), id="one"),
        pytest.param(
            Kind(heads=4, queries="few", packed=True, windowed=True, sinks=True, softcap=20.0, wide=True,
                 cache_dtype=torch.float8_e4m3fn),
            id="few",
        ),
        pytest.param(Kind(**SMALL), id="prefill", marks=sweep),
        pytest.param(Kind(packed=True, page_size=3, cache_dtype=torch.float8_e5m2), id="chunks", marks=sweep),
        pytest.param(Kind(heads=80, kv_heads=1, dim=576, value_dim=512, queries="one"), id="latent", marks=sweep),
    ],
)  # fmt: skip
def test_decode(kind):
    check_calls(check_decode, kind, 0, calls=6, longest=150)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("check", [check_attention, check_decode], ids=["attention", "decode"])
def test_random_kinds(check, seed):
    longest = LONGEST if check is check_attention else 4 * LONGEST
    rng = random.Random(seed)
    kind = random_kind(rng)
    others = ["sm_80"] if DEVICE == "cuda" else ["sm_80", "sm_100a", "sm_120a"]
    with ops.options(target=rng.choice(others) if rng.random() < 0.3 else None):
        check_calls(check, kind, seed, CALLS, longest)
