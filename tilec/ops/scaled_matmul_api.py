"""`scaled_matmul`, and its custom op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.math import cdiv
from tilec.ops import microscaled
from tilec.ops.kernels.scaled_matmul import GROUP, LEAST_BOX, Scaling
from tilec.ops.kernels.scaled_matmul import scaled_matmul as factory
from tilec.ops.matmul_api import require_same_depth
from tilec.ops.matmul_blocks import SCALED_ROWS, families, scaled_configs
from tilec.ops.operands import (
    checked_bias,
    loadable_bias,
    product_type,
    require_one_device,
    skew,
    with_aligned_rows,
    with_some_depth,
)
from tilec.ops.recording import record
from tilec.ops.results import complete, prepare_out
from tilec.ops.shortcuts import with_shortcuts
from tilec.ops.tensors import EIGHTS, HALVES, described, dtype_name, require, require_tensors
from tilec.ops.transforms import in_turn, refuse_tangents

SCALED = families(factory, scaled_configs, SCALED_ROWS)


@with_shortcuts
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | Sequence[Tensor],
    scale_b: Tensor | Sequence[Tensor],
    bias: Tensor | None = None,
    epilogue: Callable[..., Any] | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    use_fast_accum: bool = False,
    swizzled: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b)` on narrow floats of [M, K] and [K, N], as `torch._scaled_mm`; then as `matmul`.

    In float32, `scale_a` has one element, or the shape [M, 1] or [M, K / 128], and `scale_b` has one, or [1, N] or
    [K / 128, N / 128]. 8-bit scales are those of MXFP8, MXFP4 or NVFP4: `swizzled` as torch's, or else of [M, blocks]
    and [N, blocks]. A list holds such scales, and then one float32 for the whole tensor.

    The divisions round up, and each side chooses its own kind of scale. Nothing is copied if `a` is stored by rows, and
    `b` and the scales by block by columns. It has no gradient.

    Hopper's tensor cores keep fewer bits of an 8-bit sum than float32 has, so each 128 of K are added to a second
    accumulator. `use_fast_accum` leaves that out, except with scales by block. On sm_80 the operands are widened.

    Scales of float8_e8m0fnu serve blocks of 32, and those of float8_e4m3fn blocks of 16. Swizzled ones may have any
    shape, and anything in their padding; others are swizzled by each call. An element of `torch.float4_e2m1fn_x2` is
    two neighbours along K.
    """
    require_tensors(a=a, b=b, bias=bias, out=out)
    of_a, of_b = _listed("scale_a", scale_a), _listed("scale_b", scale_b)
    require(out_dtype in (*HALVES, torch.float32), "out_dtype must be float16, bfloat16 or float32")
    require(a.dim() == b.dim() == 2, "scaled_matmul takes two matrices")
    require_one_device("scaled_matmul", a, b, *of_a, *of_b, bias)
    m, n = a.shape[0], b.shape[1]
    captured: list[Tensor] = []
    text, bias = record(epilogue, 1, 2, captured, a.device), checked_bias(bias, (m, n), (1, m, n))
    captured = [tensor.to(a.device) for tensor in captured]
    if of_a[1:] or of_b[1:] or of_a[0].dtype in microscaled.SCALES:
        fresh, into = microscaled.forward, microscaled.forward_out
        args = *microscaled.checked(a, b, of_a, of_b, swizzled), bias, captured, text, out_dtype
    else:
        fresh, into = forward, _forward_out
        args = a, b, *_checked(a, b, of_a[0], of_b[0], use_fast_accum), bias, captured, text, out_dtype, use_fast_accum
    if out is None:
        result: Tensor = fresh(*args)
        return result
    prepare_out(out, (m, n), out_dtype, a, b, *of_a, *of_b, bias, *captured)
    into(out, *args)
    return out


def _listed(name: str, given: Any) -> list[Tensor]:
    scales = list(given) if isinstance(given, list | tuple) and given else [given]
    require(all(isinstance(x, Tensor) for x in scales), f"`{name}` must be a torch tensor, or a list of tensors")
    return scales


def _checked(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, use_fast_accum: bool) -> tuple[Tensor, Tensor]:
    """The float32 scales, as `forward` takes them."""
    require(scale_a.dtype == scale_b.dtype == torch.float32, "the scales must be float32, or both of one 8-bit type")
    problem = "with float32 scales, scaled_matmul takes float8_e4m3fn or float8_e5m2"
    require(a.dtype in EIGHTS and b.dtype in EIGHTS, problem)
    require_same_depth(a, b)
    (m, k), n = a.shape, b.shape[1]
    steps, blocks = cdiv(k, GROUP), cdiv(n, GROUP)
    if scale_a.numel() == 1 or scale_a.shape == (m, 1):
        scale_a = scale_a.reshape(-1).expand(m)
    else:
        require(scale_a.shape == (m, steps), "scale_a must have one element, or the shape [M, 1] or [M, K / 128]")
    if scale_b.numel() == 1 or scale_b.shape == (1, n):
        scale_b = scale_b.reshape(-1).expand(n)
    else:
        problem = "scale_b must have one element, or the shape [1, N] or [K / 128, N / 128]"
        require(scale_b.shape == (steps, blocks), problem, "Transpose it along with the weight.")
    require(
        not use_fast_accum or scale_a.dim() == scale_b.dim() == 1, "use_fast_accum does not go with scales by block"
    )
    return scale_a, scale_b


@torch.library.custom_op("tilec::scaled_matmul", mutates_args=())
def forward(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, captured: Sequence[Tensor],
    epilogue: str, out_dtype: torch.dtype, fast_accum: bool,
) -> Tensor:  # fmt: skip
    """A scale is a matrix if it goes by block, and otherwise a vector."""
    out = _output(a, b, scale_a, scale_b, bias, captured, epilogue, out_dtype)
    _fill(out, a, b, scale_a, scale_b, bias, captured, epilogue, out_dtype, fast_accum)
    return out


def _fill(
    out: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None,
    captured: Sequence[Tensor], epilogue: str, out_dtype: torch.dtype, fast_accum: bool,
) -> None:  # fmt: skip
    if out.numel():
        m, n = out.shape
        if not a.shape[1]:
            (a, b), scale_a, scale_b = with_some_depth(a, b), scale_a.new_ones(m), scale_b.new_ones(n)
        scaling = Scaling(dtype_name(a), dtype_name(b), scale_a.dim() == 2, scale_b.dim() == 2, fast_accum)
        a, b, (bias, kind) = with_aligned_rows(a[None]), with_aligned_rows(b.T[None]), loadable_bias(bias)
        if scaling.a_by_block:  # with whole vectors of rows, so that no number of tokens needs a kernel of its own
            scale_a = torch.nn.functional.pad(scale_a.T, (0, -m % LEAST_BOX)) if m % LEAST_BOX else scale_a.T
            scale_a = with_aligned_rows(scale_a[None])[0]
        scale_b = with_aligned_rows(scale_b.T[None])[0] if scaling.b_by_block else scale_b
        Kind = product_type(m, 1, a, b, scale_a, scale_b, bias, *captured)
        product = Kind(dtype_name(out), bias=kind, epilogue=epilogue, captured=described(captured))
        work = {"M": m, "N": n, "K": a.shape[2], "skew": skew(a) | skew(b)}
        SCALED(m)((product, scaling), work, a, b, scale_a, scale_b, bias, out[None], *captured)


@forward.register_fake
def _output(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, captured: Sequence[Tensor],
    epilogue: str, out_dtype: torch.dtype, *_: Any,
) -> Tensor:  # fmt: skip
    return a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)


refuse_tangents(forward)
forward.register_vmap(lambda info, dims, *args: in_turn(forward, info.batch_size, dims, *args))
_forward_out = complete(forward, _fill, lambda a, b, *_: 2 * a[0] * a[1] * b[1])
