"""Splits a reduction that spans warps: shuffles within each, and shared memory between them.

>>> from tests.passes import show
>>> show("split_warp_reductions", '''
... T.gemm(a, b, s, clear_accum=True)
... T.reduce_sum(s, row, dim=0)
... ''')
  wgmma s = a @ b
- row_new = sum of s
+ row_new_part = sum of s
+ parallel row_new_parts[i, j] = row_new_part[i, j]
+ parallel loop that sets row_new
  parallel row[i] = row_new[i]
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tilec.dtypes import float32, int32, uint32
from tilec.hardware.targets import WARP
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context, Threads
from tilec.ir.expr import Expr, Load, Var, as_expr, const, op, reinterpret
from tilec.ir.stmt import Block, Collective, For, Reduce, Stmt, parallel, replace_statements, store
from tilec.layout.fragment import Digit, FragmentLayout
from tilec.passes.reductions import combine, combiner


def shuffled_extents(layout: FragmentLayout, dim: int, threads: Threads) -> list[tuple[int, int]]:
    """For each thread digit, its stride, and how many of its values a butterfly of shuffles joins along `dim`."""
    result, stride = [], 1
    for digit in layout.thread_digits:
        in_lane_bits = digit.step and digit.dim == dim and WARP % stride == 0 and threads.are_whole()
        result.append((stride, math.gcd(digit.extent, WARP // stride) if in_lane_bits else 1))
        stride *= digit.extent
    return result


def lane_masks(layout: FragmentLayout, dim: int, threads: Threads) -> list[int]:
    """The lane bits along `dim`, one for each step of the butterfly."""
    extents = shuffled_extents(layout, dim, threads)
    return [stride << bit for stride, lanes in extents for bit in range(lanes.bit_length() - 1)]


def lane_groups(layout: FragmentLayout, dim: int, threads: Threads) -> int:
    """How many partial results of each line the shuffles leave."""
    along = math.prod(digit.extent for digit in layout.thread_digits if digit.step and digit.dim == dim)
    return along >> len(lane_masks(layout, dim, threads))


def joins_at_once(reduce: Reduce, masks: list[int]) -> bool:
    """Whether one redux.sync does for the butterfly. Over parts of a warp it would run once for each."""
    dtype = reduce.dst.buffer.dtype
    is_extreme = dtype is float32 and combiner(reduce.kind) in ("max", "min") and not reduce.nan_propagate
    return sum(masks) == WARP - 1 and (dtype in (int32, uint32) or is_extreme)


def halvings(reduce: Reduce, layout: FragmentLayout, threads: Threads) -> list[Digit]:
    """For the first steps of the butterfly, the digit of the results that each moves from the registers to a lane bit.

    A partial result on its way to shared memory is needed in one lane only. So two lanes can each keep half of their
    results and send the other half, which halves the shuffles of this step and of all that follow.
    """
    masks = lane_masks(layout, reduce.dim, threads)
    if lane_groups(layout, reduce.dim, threads) == 1 or joins_at_once(reduce, masks):
        return []
    halves = []
    for extent, dim, step in reversed(layout.without(reduce.dim).register_digits):
        while extent % 2 == 0:
            extent //= 2
            halves.append(Digit(2, dim, step * extent))
        if extent > 1:
            break
    return halves[: len(masks)]


def shuffles_of(reduce: Reduce, layout: FragmentLayout, threads: Threads) -> int:
    """For each thread. A redux.sync counts as two."""
    masks = lane_masks(layout, reduce.dim, threads) if reduce.across_lanes else []
    results, halved = layout.without(reduce.dim).registers, len(halvings(reduce, layout, threads))
    if joins_at_once(reduce, masks):
        return 2 * results
    return sum(results >> min(step + 1, halved) for step in range(len(masks)))


def _redux(place: Load, reduce: Reduce) -> list[Stmt]:
    """A float is compared as an integer of the same order. A thread's own extreme is never NaN."""

    def ordered(bits: Expr) -> Expr:
        """Negative floats count downwards, so their magnitudes are flipped. This is its own inverse."""
        has_sign = place.dtype.is_float and reduce.kind != "absmax"
        return bits ^ op("and", op("shr", bits, 31), int32.highest) if has_sign else bits

    name = combiner(reduce.kind)
    joined = Var("joined", uint32 if place.dtype is uint32 or name in ("and", "or", "xor") else int32)
    operands = const(-1, uint32), ordered(reinterpret(place, joined.dtype))
    result = store(place, reinterpret(ordered(joined), place.dtype), reduce.loc)
    return [Collective(f"redux_{name}", operands, joined, loc=reduce.loc), result]


def butterfly(place: Load, masks: list[int], reduce: Reduce) -> list[Stmt]:
    """Combines one register across lanes, as `reduce` combines, and leaves the result in each."""
    if joins_at_once(reduce, masks):
        return _redux(place, reduce)
    steps: list[Stmt] = []
    for mask in masks:
        other = Var("other", place.dtype)
        operands = const(-1, uint32), place, const(mask, int32), const(WARP, int32)
        total = combine(reduce.kind, place, other, reduce.nan_propagate)
        steps += [Collective("shfl_xor", operands, other, loc=reduce.loc), store(place, total, reduce.loc)]
    return steps


def split_warp_reductions(body: Block, context: Context) -> Block:
    reductions = [(stmt, threads) for stmt, _, threads in context.walk(body) if isinstance(stmt, Reduce)]
    return replace_statements(body, {stmt: _split(stmt, threads, context) for stmt, threads in reductions})


def _split(reduce: Reduce, threads: Threads, context: Context) -> list[Stmt]:
    source, result, loc = context.fragment_layout(reduce.src.buffer, threads.size), reduce.dst.buffer, reduce.loc
    assert source is not None
    joined = source.without(reduce.dim)
    halves = [digit._replace(dim=digit.dim + 1) for digit in halvings(reduce, source, threads)]
    lane_bits = itertools.chain(halves, itertools.repeat(Digit(2)))
    thread: list[Digit] = []
    groups = 1
    for digit, (_, lanes) in zip(source.thread_digits, shuffled_extents(source, reduce.dim, threads), strict=True):
        if digit.step and digit.dim == reduce.dim:
            thread += [*itertools.islice(lane_bits, lanes.bit_length() - 1), Digit(digit.extent // lanes, 0, groups)]
            groups *= digit.extent // lanes
        else:
            thread.append(digit._replace(dim=digit.dim + (digit.dim < reduce.dim)))
    if groups == 1:
        return [reduce]

    # Each group of lanes leaves its own partial result, under one more leading index.
    partial = Buffer.new(f"{result.name}_part", (groups, *result.extents), result.dtype, "fragment", loc)
    scratch = replace(partial, name=f"{result.name}_parts", scope="shared")
    registers = [digit._replace(dim=digit.dim + 1) for digit in joined.register_digits]
    for _ in halves:
        last = registers.pop()
        registers += [last._replace(extent=last.extent // 2)] if last.extent > 2 else []
    context.fragments[partial] = FragmentLayout.of(partial.extents, thread, registers, (0, *joined.origin))

    def gather(at: tuple[Var, ...]) -> list[Stmt]:
        group = Var.counter("group", groups - 1)
        total = combine(reduce.kind, result[at], scratch[(group + 1, *at)], reduce.nan_propagate)
        others = For(
            group,
            as_expr(groups - 1),
            (store(result[at], total, loc),),
            "unrolled" if groups <= WARP else "serial",
            loc=loc,
        )
        return [store(result[at], scratch[(0, *at)], loc), others]

    context.remarks.applied("reduction", loc, f"{groups} groups of lanes are joined through shared memory")
    return [
        replace(reduce, dst=partial.whole()),
        replace(
            parallel(partial.shape, lambda at: [store(scratch[at], partial[at], loc)], loc),
            layout=context.fragments[partial],
        ),
        replace(parallel(result.shape, gather, loc), layout=joined),
    ]
