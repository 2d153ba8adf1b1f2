"""Random calls against float64: extreme scores, poisoned padding, odd strides and any mix of keywords.

The sweep draws its kinds too. TILEC_OPS_SEED names its first seed, and TILEC_OPS_KINDS how many it takes.
"""

import os
import random

import pytest

from tests.ops.attention_cases import Kind, check_attention, check_decode, random_kind
from tests.ops.support import DEVICE, torch
from tilec import ops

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


def test_decode():
    check_calls(check_decode, Kind(heads=8, windowed=True, sinks=True, page_size=3), 0, calls=6, longest=150)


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
