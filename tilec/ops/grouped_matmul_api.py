"""`grouped_matmul`, and its custom ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.ops.kernels.grouped_matmul import BAD_OFFSETS, grouped_rows, grouped_sums
from tilec.ops.matmul_api import matmul, require_same_depth
from tilec.ops.matmul_blocks import GROUPED_ROWS, families, grouped_configs, listing_configs
from tilec.ops.operands import product_type, require_one_device, stored, with_aligned_rows
from tilec.ops.results import complete, is_wide, prepare_out, result_type
from tilec.ops.shortcuts import with_shortcuts
from tilec.ops.tensors import autocast, dtype_name, require, require_halves, require_tensors
from tilec.ops.transforms import bilinear, refuse_tangents

ROWS = families(grouped_rows, listing_configs, GROUPED_ROWS)
SUMS = families(grouped_sums, grouped_configs, GROUPED_ROWS)


@with_shortcuts
def grouped_matmul(
    a: Tensor, b: Tensor, offsets: Tensor | None = None, *, out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """As `torch._grouped_mm`. Group g ends before `offsets[g]`, along M, N or K:

    - [M, K] by [groups, K, N] gives [M, N], and [groups, M, K] by [K, N] does too. What no group covers is zero.
    - [M, K] by [K, N] gives [groups, M, N].

    With no offsets it is a batched product. A group may be empty, and no group's values reach another's result or
    gradients. The host never reads the offsets, so they may change between replays of a graph. Those that fall, or lie
    outside the tensor, trip a device assertion; on the CPU they raise `ArgumentError`.
    """
    require_tensors(a=a, b=b, offsets=offsets, out=out)
    if out is None:
        a, b = autocast(a), autocast(b)
    require_halves("grouped_matmul", {"a": a, "b": b})
    require(a.dim() in (2, 3) and b.dim() in (2, 3), "grouped_matmul takes tensors of 2 or 3 dimensions")
    require_same_depth(a, b)
    if a.dim() == b.dim() == 3:
        require(offsets is None and a.shape[0] == b.shape[0], "two batches need the same length, and no offsets")
        return matmul(a, b, out_dtype=out_dtype, out=out)
    ends, wide = as_ends(offsets, *(x.shape[0] for x in (a, b) if x.dim() == 3)), is_wide(out_dtype, a)
    require_one_device("grouped_matmul", a, b, ends)
    by_columns, along_k = a.dim() == 3, a.dim() == b.dim()
    shape = *(ends.shape if along_k else ()), a.shape[-2], b.shape[-1]
    if by_columns:
        a, b = b.T, a.mT
    if out is not None:
        prepare_out(out, shape, result_type(a, wide), a, b)
        (_sums_out if along_k else _by_rows_out)(out.T if by_columns else out, a, b, ends, wide)
        return out
    result = ((_wide_sums if wide else _sums) if along_k else (_wide_by_rows if wide else _by_rows))(a, b, ends)
    return result.T if by_columns else result


def as_ends(offsets: Tensor | None, groups: int | None = None) -> Tensor:
    is_table = offsets is not None and offsets.dim() == 1 and offsets.dtype in (torch.int32, torch.int64)
    require(is_table, "offsets must be a vector of integers, with the end of each group")
    assert offsets is not None
    require(groups is None or groups == offsets.shape[0], "each group needs one offset")
    return offsets if offsets.dtype == torch.int32 else offsets.clamp(-1, 2**31 - 1).int()  # wrong ones stay wrong


def require_ends(ends: Tensor, size: int, has_work: bool) -> None:
    """On a GPU the kernels check them, if they run."""
    if ends.is_cuda and has_work:
        return
    are_valid = ((ends.diff(prepend=ends.new_zeros(1)) >= 0) & (ends >= 0) & (ends <= size)).all()
    if ends.is_cuda:
        torch._assert_async(are_valid, BAD_OFFSETS)
    else:
        require(bool(are_valid), BAD_OFFSETS)


@torch.library.custom_op("tilec::grouped_matmul", mutates_args=())
def by_rows(a: Tensor, b: Tensor, ends: Tensor, wide: bool = False) -> Tensor:
    """[M, K] by [groups, K, N]."""
    fill_rows(out := _rows_output(a, b, ends, wide), a, b, ends, wide)
    return out


def fill_rows(out: Tensor, a: Tensor, b: Tensor, ends: Tensor, wide: bool = False) -> None:
    (m, _), groups = a.shape, ends.shape[0]
    has_work = a.numel() > 0 and b.numel() > 0
    require_ends(ends, m, has_work)
    if not has_work:
        out.zero_()
        return
    a, (b, b_is_nk) = with_aligned_rows(a[None]), stored(b)
    product = product_type(m, groups, a, b)(dtype_name(a), b_is_nk=b_is_nk, wide=wide)
    ROWS(m // groups)((product,), {}, a, b, ends.contiguous(), out)


@by_rows.register_fake
def _rows_output(a: Tensor, b: Tensor, ends: Tensor, wide: bool = False) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[2]), dtype=result_type(a, wide))


@torch.library.custom_op("tilec::grouped_sums", mutates_args=())
def sums(a: Tensor, b: Tensor, ends: Tensor, wide: bool = False) -> Tensor:
    """[M, K] by [K, N], with the groups along K."""
    _fill_sums(out := _sums_output(a, b, ends, wide), a, b, ends, wide)
    return out


def _fill_sums(out: Tensor, a: Tensor, b: Tensor, ends: Tensor, wide: bool = False) -> None:
    has_work = out.numel() > 0 and a.numel() > 0
    require_ends(ends, a.shape[1], has_work)
    if not has_work:
        out.zero_()
        return
    operands = with_aligned_rows(a.T[None]), with_aligned_rows(b[None])
    product = product_type(a.shape[0], ends.shape[0], *operands)(dtype_name(a), wide=wide)
    SUMS(a.shape[0])((product,), {}, *operands, ends.contiguous(), out)


@sums.register_fake
def _sums_output(a: Tensor, b: Tensor, ends: Tensor, wide: bool = False) -> Tensor:
    return a.new_empty((ends.shape[0], a.shape[0], b.shape[1]), dtype=result_type(a, wide))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _differentiate_rows(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    a, b, ends = ctx.saved_tensors
    d_out = d_out.to(a.dtype)
    d_a = _by_rows(d_out, b.mT, ends) if ctx.needs_input_grad[0] else None
    return d_a, weights_gradient(a, b, d_out, ends) if ctx.needs_input_grad[1] else None, None, None


def weights_gradient(a: Tensor, b: Tensor, d_out: Tensor, ends: Tensor) -> Tensor:
    """Of `b` in `by_rows(a, b, ends)`, stored as `b` is."""
    return _sums(d_out.T, a, ends).mT if b.stride(1) == 1 else _sums(a.T, d_out, ends)


def _differentiate_sums(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    a, b, ends = ctx.saved_tensors
    d_out = d_out.to(a.dtype)
    d_a = _by_rows(b, d_out.mT, ends).T if ctx.needs_input_grad[0] else None
    return d_a, _by_rows(a.T, d_out, ends) if ctx.needs_input_grad[1] else None, None, None


def _operations(a: Sequence[int], b: Sequence[int], *_: Any) -> int:
    """The host does not know the offsets, so what lies after the last group counts too."""
    return 2 * a[0] * a[1] * b[-1]


by_rows.register_autograd(_differentiate_rows, setup_context=_remember)
sums.register_autograd(_differentiate_sums, setup_context=_remember)
refuse_tangents(by_rows)
refuse_tangents(sums)
_by_rows = bilinear(by_rows, _differentiate_rows)
_sums = bilinear(sums, _differentiate_sums)
_wide_by_rows = bilinear(lambda a, b, ends: by_rows(a, b, ends, True), _differentiate_rows)
_wide_sums = bilinear(lambda a, b, ends: sums(a, b, ends, True), _differentiate_sums)
_by_rows_out, _sums_out = complete(by_rows, fill_rows, _operations), complete(sums, _fill_sums, _operations)
