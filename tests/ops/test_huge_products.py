"""Strides past 2^31, and more tiles than a grid's y or z holds."""

import pytest

from tests.ops.support import DEVICE, assert_near, normal, torch
from tests.ops.test_grouped_matmul import offsets, one_by_one
from tests.ops.test_matmul import Block, compare, one_block  # noqa: F401
from tests.ops.test_scaled_matmul import E4, hold_to
from tilec import ops

F = torch.nn.functional
FAR = 2**31 + 64
MANY = 66_000


def far_apart(values, dim):
    """The same values, with two slices along `dim` that lie 2^31 elements apart. What lies between is untouched."""
    strides = [FAR if each == dim else stride for each, stride in enumerate(values.contiguous().stride())]
    return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=DEVICE).copy_(values)


def dense_groups(a, b):
    return one_by_one(a.contiguous(), b.contiguous(), [1, 2])


def test_far_strides_in_a_batch(one_block):  # noqa: F811
    a, b, bias, gains = normal(2, 8, 32), normal(2, 32, 16), normal(2, 8, 16), normal(2, 16)
    wanted = (a.double() @ b.double() + bias) * gains.repeat(4, 1)
    for moved in range(4):
        *operands, table = (far_apart(x, 0) if n == moved else x for n, x in enumerate((a, b, bias, gains)))
        assert_near(ops.matmul(*operands, lambda x, i, j, table=table: x * table[i % 2, j]), wanted)


@pytest.mark.sweep
def test_far_rows_in_every_product(one_block, monkeypatch):  # noqa: F811
    hold_to(Block(64, 64, 128), monkeypatch)
    a, b = far_apart(normal(2, 32), 0).requires_grad_(), normal(32, 16, grad=True)
    compare(ops.matmul, lambda a, b: a.contiguous() @ b, a, b)  # cuBLAS takes no such stride
    compare(lambda a, b: ops.gated_matmul(a, b, b), lambda a, b: F.silu(c := a.contiguous() @ b) * c, a, b)
    experts = far_apart(normal(2, 32, 16), 0).requires_grad_()
    compare(lambda *x: ops.grouped_matmul(*x, offsets([1, 2])), dense_groups, a, experts)
    del a, experts
    narrow, weight = far_apart(normal(2, 32, dtype=E4), 0), normal(16, 32, dtype=E4).T
    one = torch.ones((), device=DEVICE)
    assert_near(ops.scaled_matmul(narrow, weight, one, one), narrow.double() @ weight.double())


@pytest.mark.gpu
def test_more_matrices_than_a_grid_has_layers(one_block):  # noqa: F811
    for block in (Block(64, 64), Block(16, 64, parts=4)):
        one_block(block)
        compare(ops.matmul, torch.matmul, normal(MANY, 8, 16, grad=block.parts == 1), normal(MANY, 16, 8))


@pytest.mark.gpu
def test_more_rows_than_a_grid_has_tiles(one_block, monkeypatch):  # noqa: F811
    hold_to(Block(64, 64, 128), monkeypatch)
    a, b = normal(MANY, 16).repeat(130, 1), normal(16, 8)
    wanted, one = a.double() @ b.double(), torch.ones((), device=DEVICE)
    rows = torch.arange(len(a), device=DEVICE)[:, None]
    assert_near(ops.matmul(a, b, None, lambda x, i, j: x + i % 7), wanted + rows % 7)
    assert_near(ops.gated_matmul(a, b, b), F.silu(wanted) * wanted)
    assert_near(ops.grouped_matmul(a, b[None], offsets([len(a)])), wanted)
    assert_near(ops.scaled_matmul(a.to(E4), b.to(E4), one, one), a.to(E4).double() @ b.to(E4).double())


@pytest.mark.gpu
def test_more_groups_than_a_grid_has_layers():
    a, b, ends = normal(2 * MANY, 16, grad=True), normal(MANY, 16, 8, grad=True), offsets(range(2, 2 * MANY + 1, 2))
    compare(lambda a, b: ops.grouped_matmul(a, b, ends), lambda a, b: (a.view(MANY, 2, 16) @ b).flatten(0, 1), a, b)


@pytest.mark.gpu
def test_a_result_of_more_than_2_to_the_31_elements(one_block):  # noqa: F811
    a, b = normal(2**16 + 64, 16), normal(16, 2**15)
    assert_near(ops.matmul(a, b)[-128:], a[-128:].double() @ b.double())
