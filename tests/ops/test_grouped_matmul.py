import itertools
import subprocess
import sys

import pytest

import tilec
from tests.ops.support import DEVICE, assert_near, normal, torch
from tests.ops.test_matmul import compare
from tilec import ops
from tilec.ops import grouped_matmul_api

ENDS = [0, 7, 7, 150, 214, 230]  # empty groups, one of whole steps, and rows after the last


def offsets(ends=ENDS):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def one_by_one(a, b, ends=ENDS):
    spans = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    if a.dim() == 3:
        return one_by_one(b.T, a.mT, ends).T
    if b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    rest = a.new_zeros(a.shape[0] - ends[-1], b.shape[2])
    return torch.cat([*(a[span] @ weight for span, weight in zip(spans, b, strict=True)), rest])


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("learns", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_ragged_rows_on_every_target(on_target, learns):
    a, weights = normal(245, 72, grad=learns), normal(6, 40, 72, grad=learns)
    compare(lambda a, w: ops.grouped_matmul(a, w.mT, offsets()), lambda a, w: one_by_one(a, w.mT), a, weights)


def test_ragged_rows_and_their_gradients():
    a, weights = normal(245, 72, grad=True), normal(6, 40, 72, grad=True)
    compare(lambda a, w: ops.grouped_matmul(a, w.mT, offsets()), lambda a, w: one_by_one(a, w.mT), a, weights)


@pytest.mark.parametrize("shapes", [((40, 245), (245, 72)), ((6, 40, 72), (72, 245))], ids=["along K", "along N"])
def test_the_other_ragged_dimensions(shapes):
    compare(lambda a, b: ops.grouped_matmul(a, b, offsets()), one_by_one, *(normal(*x, grad=True) for x in shapes))


def test_many_short_groups_and_other_token_counts_build_nothing_more(monkeypatch):
    for tokens in (131, 40):
        ends = sorted(torch.randint(tokens + 1, (20,), generator=torch.Generator().manual_seed(0)).tolist())
        a, b = normal(tokens, 24), normal(20, 24, 16)
        assert_near(ops.grouped_matmul(a, b, offsets(ends).long()), one_by_one(a.double(), b.double(), ends))
        monkeypatch.setattr("tilec.runtime.variants.build", None)
    assert ops.grouped_matmul(a[:0], b, offsets([0] * 20)).shape == (0, 16)


def test_one_groups_nan_stays_in_it():
    a, b = normal(245, 40), normal(245, 72)
    a[7], b[7] = torch.nan, torch.nan
    assert ops.grouped_matmul(a.T, b, offsets()).isnan().any((1, 2)).tolist() == [n == 3 for n in range(6)]


WRONG_ENDS = [[-5, 20, 40], [20, 10, 40], [10, 20, 41], [10, 2**31 - 1, -(2**31)], [10, 20, 2**32 + 30]]


@pytest.mark.parametrize("ends", WRONG_ENDS, ids=str)
def test_offsets_that_fall_or_pass_the_end_are_refused(ends):
    """On the CPU, since a failed assertion would end the GPU's context."""
    a = normal(40, 24).cpu()
    for operands in ((a, normal(3, 24, 16).cpu()), (a.T, a), (a[:, :0], normal(3, 0, 16).cpu())):
        with pytest.raises(tilec.ArgumentError, match="must not fall"):
            ops.grouped_matmul(*operands, torch.tensor(ends))


@pytest.mark.parametrize("ends", [*WRONG_ENDS, [*[0] * 200, 9, 8]], ids=lambda ends: str(ends[-3:]))
def test_the_kernels_check_the_offsets_themselves(ends, monkeypatch):
    monkeypatch.setattr(grouped_matmul_api, "require_ends", lambda *_: None)
    a = normal(40, 24).cpu()
    for operands in ((a, normal(len(ends), 24, 16).cpu()), (a.T, a))[: 2 if len(ends) == 3 else 1]:
        with pytest.raises(tilec.SimulationError, match="must not fall"):
            ops.grouped_matmul(*operands, torch.tensor(ends))


@pytest.mark.slow
def test_opcheck_and_compile():
    a, b, ends = normal(40, 24, grad=True), normal(2, 24, 24, grad=True), offsets([9, 40])
    torch.library.opcheck(grouped_matmul_api.by_rows, (a, b, ends))
    torch.library.opcheck(grouped_matmul_api.sums, (normal(24, 40, grad=True), a, ends))
    compiled = torch.compile(ops.grouped_matmul, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_near(compiled(a, b, ends), one_by_one(a.double(), b.double(), [9, 40]))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a, b: ops.grouped_matmul(a, b), "vector of integers"),
        (lambda a, b: ops.grouped_matmul(a, b, offsets([3, 8, 8])), "one offset"),
        (lambda a, b: ops.grouped_matmul(b.mT, b, offsets([3, 8])), "no offsets"),
    ],
)
def test_a_wrong_call_is_told_why(call, words):
    with pytest.raises(tilec.ArgumentError, match=words):
        call(normal(8, 16), normal(2, 16, 24))


@pytest.mark.gpu
@pytest.mark.parametrize("b", ["torch.ones(2, 16, 16)", "torch.ones(16, 16)"], ids=["along M", "along K"])
def test_wrong_offsets_trip_an_assertion_on_the_card(b):
    script = (
        "import torch; from tilec import ops; torch.set_default_device('cuda');"
        f"out = ops.grouped_matmul(torch.ones(16, 16).half(), {b}.half(), torch.tensor([9, 8]));"
        "print('launched', flush=True); out.cpu()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode and "launched" in done.stdout and "must not fall" in done.stdout + done.stderr
