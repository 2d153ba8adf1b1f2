"""`out=`, `out_dtype=`, `vmap` and FLOP counts of the products. test_random_products.py draws the first two as well."""

import pytest
from torch.utils.flop_counter import FlopCounterMode

import tilec
from tests.ops.support import DEVICE, assert_near, normal, torch
from tests.ops.test_grouped_matmul import offsets
from tests.ops.test_matmul import Block, one_block  # noqa: F401
from tests.ops.test_scaled_matmul import E4, hold_to
from tilec import ops

pytestmark = pytest.mark.usefixtures("one_block")


def test_out_may_be_any_argument():
    """The last tile of rows overlaps its neighbour, so a bias that was written in place would be added twice."""
    for position in range(3):
        args = [normal(72, 72, seed=seed) for seed in range(3)]
        wanted, version = args[0].double() @ args[1].double() + args[2], args[position]._version
        assert_near(ops.matmul(*args, out=args[position]), wanted)
        assert args[position]._version > version


def test_an_empty_out_is_resized_and_a_compiled_call_writes_its_out():
    a, b = normal(2, 8, 40), normal(40, 16)
    out = ops.matmul(a, b, out=a.new_empty(0))
    assert_near(out, a.double() @ b.double())
    again = torch.zeros_like(out)
    torch.compile(lambda into: ops.matmul(a, b, out=into), fullgraph=True, backend="aot_eager")(again)
    assert torch.equal(again, out)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a: ops.matmul(a, a, out=a.float()), "`out` is torch.float32"),
        (lambda a: ops.matmul(a, a, out=a[:4]), r"`out` has \(4, 8\)"),
        (lambda a: ops.matmul(a, a, out=a[0].expand(8, 8)), "at one address"),
        (lambda a: ops.matmul(a, a, out_dtype=torch.float16), "out_dtype must be"),
        (lambda a: ops.matmul(a, a.clone().requires_grad_(), out=a), "no derivative"),
        (lambda a: ops.gated_matmul(a, a, a, out=a.clone().requires_grad_()), "no derivative"),
        (lambda a: torch.vmap(lambda x: ops.matmul(x, a, out=a[0]))(a), "no derivative"),
        (lambda a: torch.autocast(DEVICE)(ops.matmul)(a.float(), a, out=a), "`a` is torch.float32"),
    ],
)
def test_a_wrong_out_is_told_why(call, words):
    with pytest.raises(tilec.TilecError, match=words):
        call(normal(8, 8))


@pytest.mark.parametrize("dims", [(1, None), (None, 0), (0, 2)], ids=str)
def test_vmap_multiplies_its_batch_at_once(dims, monkeypatch):
    shapes = ([8, 40], [40, 16])
    a, b = (normal(*(x if dim is None else [*x[:dim], 3, *x[dim:]])) for x, dim in zip(shapes, dims, strict=True))
    monkeypatch.setattr(torch, "stack", None)
    assert_near(torch.vmap(ops.matmul, dims)(a, b), torch.vmap(torch.matmul, dims)(a.double(), b.double()))


def test_vmap_of_scaled_matmul(monkeypatch):
    hold_to(Block(64, 64, 128), monkeypatch)
    a, b, scales = normal(2, 8, 32).to(E4), normal(32, 16).to(E4), normal(2, dtype=torch.float32)
    out = torch.vmap(lambda x, scale: ops.scaled_matmul(x, b, scale, scales[0]))(a, scales)
    assert_near(out, a.double() @ b.double() * scales[:, None, None] * scales[0])


def test_the_flop_counter_sees_what_it_sees_of_torchs_products():
    def count(function, *shapes):
        tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
        with FlopCounterMode(display=False) as counter:
            if (out := function(*tensors)).requires_grad:
                out.sum().backward()
        return counter.get_total_flops()

    a, b, ends = (24, 40), (40, 16), offsets([9, 24]).to("meta")
    assert count(ops.matmul, (3, *a), b) == count(torch.matmul, (3, *a), b) > 0
    assert count(ops.gated_matmul, a, b, b) == count(lambda x, gate, up: (x @ gate) * (x @ up), a, b, b)
    assert count(lambda x, w: ops.grouped_matmul(x, w, ends), a, (2, *b)) == count(torch.matmul, a, b)
    once = count(torch.no_grad()(torch.matmul), a, b)
    assert count(torch.no_grad()(lambda x, w, out: ops.matmul(x, w, out=out)), a, b, (24, 16)) == once
    assert count(torch.no_grad()(lambda x, w, s: ops.scaled_matmul(x.to(E4), w.to(E4), *s.float())), a, b, (2,)) == once
