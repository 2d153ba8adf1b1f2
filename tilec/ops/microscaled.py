"""What `scaled_matmul` does with the scales of MXFP8, MXFP4 and NVFP4: its checks, its custom op and its blocks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.hardware.targets import RESERVED_SHARED, VECTOR_BYTES, Feature, Target
from tilec.hardware.tcgen05 import SCALE_COLUMNS, SCALED_ROWS, SCALES_IN_CELL, tiled_scale
from tilec.layout.shared import LINE
from tilec.layout.tmem import QUARTER
from tilec.math import cdiv, round_up
from tilec.ops.blocks import Config
from tilec.ops.kernels.microscaled_matmul import ATOM, BLOCKS, Microscaling
from tilec.ops.kernels.microscaled_matmul import microscaled_matmul as factory
from tilec.ops.kernels.product import Product
from tilec.ops.matmul_blocks import families
from tilec.ops.operands import loadable_bias, product_type, with_aligned_rows
from tilec.ops.results import complete
from tilec.ops.tensors import described, dtype_name, require
from tilec.ops.transforms import in_turn, refuse_tangents

_PACKINGS = {torch.float8_e4m3fn: 1, torch.float8_e5m2: 1, torch.float4_e2m1fn_x2: 2}
SCALES = {torch.float8_e8m0fnu: BLOCKS["float8_e8m0fnu"], torch.float8_e4m3fn: BLOCKS["float8_e4m3fn"]}
_MOST_STAGES = 4
_OTHER_BYTES = 32 << 10  # for the warps' stores, or the tiles of widened values


def configs(rows: float, target: Target, product: Product, scaling: Microscaling) -> list[Config]:
    """One shape for each kind of card. None of them has been timed."""
    bits = max(4 if name == "float4_e2m1fn" else 8 for name in (scaling.a_dtype, scaling.b_dtype))
    is_native = target.has(Feature.TCGEN05) or target.has(Feature.MMA_SCALED)
    block_M = SCALED_ROWS if target.has(Feature.TCGEN05) else int(min(rows, SCALED_ROWS))
    is_paired = target.has(Feature.TCGEN05) and rows > SCALED_ROWS  # each block then holds half of B
    block_N, block_K = SCALED_ROWS * (1 + is_paired), LINE * 8 // bits if is_native else SCALED_ROWS
    scales = sum(math.prod(scaling.atoms(n, block_K)) for n in (block_M, block_N))
    stage = (block_M + SCALED_ROWS) * block_K * bits // 8 + scales
    stages = max(2, min((target.shared_bytes - _OTHER_BYTES - 2 * RESERVED_SHARED) // stage, _MOST_STAGES))
    shape = {"block_M": block_M, "block_N": block_N, "block_K": block_K, "stages": stages}
    threads = 256 if block_M == SCALED_ROWS else 128
    return [shape | {"threads": threads, "pass_configs": {"tilec.block_pairs": is_paired}}]


MICROSCALED = families(factory, configs, (16, 64, SCALED_ROWS, math.inf))


def checked(a: Tensor, b: Tensor, of_a: Sequence[Tensor], of_b: Sequence[Tensor], swizzled: bool) -> tuple[Any, ...]:
    """The first arguments of `forward`. Each side has its scales by block, and perhaps one for the tensor."""
    formats = "float8_e4m3fn, float8_e5m2 or float4_e2m1fn_x2"
    require(a.dtype in _PACKINGS and b.dtype in _PACKINGS, f"scaled_matmul takes {formats}")
    (scale_a, *after_a), (scale_b, *after_b) = of_a, of_b
    require(scale_a.dtype == scale_b.dtype, f"the scales must have one type, not {scale_a.dtype} and {scale_b.dtype}")
    require(scale_a.dtype in SCALES, "scales by block that come in a list must be float8_e8m0fnu or float8_e4m3fn")
    factors = [*after_a, *after_b]
    is_one_each = len(after_a) < 2 and len(after_b) < 2 and all(x.numel() == 1 for x in factors)
    require(is_one_each and all(x.dtype == torch.float32 for x in factors), "a tensor's own scale must be one float32")
    depth, other = a.shape[1] * _PACKINGS[a.dtype], b.shape[0] * _PACKINGS[b.dtype]
    require(
        depth == other, f"`a` has {depth} values along K, but `b` has {other}", "A pair of 4-bit floats lies along K."
    )
    count = cdiv(depth, SCALES[scale_a.dtype])
    for name, scales, rows in (("scale_a", scale_a, a.shape[0]), ("scale_b", scale_b, b.shape[1])):
        if swizzled:
            _require_atoms(name, scales, [rows], count)
        else:
            require(
                scales.shape == (rows, count), f"{name} must have the shape {(rows, count)}, not {tuple(scales.shape)}"
            )
    return a, b, scale_a, scale_b, factors, depth, swizzled


def _require_atoms(name: str, scales: Tensor, rows: Sequence[int], count: int) -> None:
    """`rows` may begin with a number of matrices."""
    wanted = math.prod(rows[:-1]) * round_up(rows[-1], SCALED_ROWS) * round_up(count, SCALES_IN_CELL)
    problem = f"swizzled, {name} must have {wanted} elements, not {scales.numel()}"
    require(scales.numel() == wanted, problem, "For scales of [rows, blocks], pass swizzled=False.")


def unswizzled(scales: Tensor, rows: Sequence[int], count: int) -> Tensor:
    """The bytes of swizzled scales, as [*rows, count]."""
    _require_atoms("scales", scales, rows, count)
    positions = tiled_scale(torch.arange(rows[-1])[:, None], torch.arange(count), count)
    return scales.view(torch.uint8).reshape(*rows[:-1], -1)[..., positions]


def _atoms(scales: Tensor, rows: int, count: int, swizzled: bool) -> Tensor:
    """As the kernel takes them. Padding along K must be no NaN, which the zeros that it scales would not cancel."""
    codes, down, across = scales.view(torch.uint8), cdiv(rows, SCALED_ROWS), cdiv(count, SCALES_IN_CELL)
    if not swizzled:
        codes = torch.nn.functional.pad(codes, (0, -count % SCALES_IN_CELL, 0, -rows % SCALED_ROWS))
        codes = codes.reshape(down, SCALE_COLUMNS, QUARTER, across, SCALES_IN_CELL).permute(0, 3, 2, 1, 4)
    elif count % SCALES_IN_CELL or codes.data_ptr() % VECTOR_BYTES:
        codes = codes.reshape(down, across, -1, SCALES_IN_CELL).clone()
        codes[:, -1, :, (count - 1) % SCALES_IN_CELL + 1 :].zero_()
    return codes.reshape(down, across, *ATOM).contiguous().view(scales.dtype)


def _rows(matrix: Tensor) -> Tensor:
    """torch copies no 4-bit floats, so they move as bytes."""
    return with_aligned_rows(matrix.view(torch.uint8)[None]).view(matrix.dtype)


@torch.library.custom_op("tilec::microscaled_matmul", mutates_args=())
def forward(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, factors: Sequence[Tensor], depth: int, swizzled: bool,
    bias: Tensor | None, captured: Sequence[Tensor], epilogue: str, out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    args = a, b, scale_a, scale_b, factors, depth, swizzled, bias, captured, epilogue, out_dtype
    _fill(out := _output(*args), *args)
    return out


def _fill(
    out: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, factors: Sequence[Tensor], depth: int,
    swizzled: bool, bias: Tensor | None, captured: Sequence[Tensor], epilogue: str, out_dtype: torch.dtype,
) -> None:  # fmt: skip
    if not out.numel():
        return
    m, n = out.shape
    names = [dtype_name(x).removesuffix("_x2") for x in (a, b)]
    scaling, b = Microscaling(names[0], names[1], dtype_name(scale_a), len(factors)), b.T
    if not depth:  # one block of zeros stands for it
        depth, swizzled = SCALES[scale_a.dtype], False
        a, b = (x.new_zeros((len(x), depth // _PACKINGS[x.dtype]), dtype=torch.uint8).view(x.dtype) for x in (a, b))
        scale_a, scale_b = (x.new_zeros((len(x), 1), dtype=torch.uint8).view(scale_a.dtype) for x in (a, b))
    count = cdiv(depth, SCALES[scale_a.dtype])
    scales = _atoms(scale_a, m, count, swizzled), _atoms(scale_b, n, count, swizzled)
    a, b, (bias, kind) = _rows(a), _rows(b), loadable_bias(bias)
    Kind = product_type(m, 1, a, b, bias, *captured)
    product = Kind(dtype_name(out), bias=kind, epilogue=epilogue, captured=described(captured))
    others = *(x.reshape(1) for x in factors), *captured
    MICROSCALED(m)((product, scaling), {}, a, b, *scales, bias, out[None], *others)


@forward.register_fake
def _output(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=others[-1])


refuse_tangents(forward)
forward.register_vmap(lambda info, dims, *args: in_turn(forward, info.batch_size, dims, *args))
forward_out = complete(forward, _fill, lambda a, b, *others: 2 * a[0] * others[3] * b[1])
