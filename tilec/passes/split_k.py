"""Split-K: where the tiles are too few to fill the GPU, the blocks of a cluster share each tile's main loop.

Each block takes a part of the iterations. All but the first store their sums to scratch memory, the cluster meets at
its barrier, and the first block adds the parts in order and runs the epilogue. So every run gives the same bits.

Legal if the iterations hand nothing to each other but sums, and nothing is stored to a tensor until the loop is over.

>>> from tests.passes import outline
>>> outline('''
... T.clear(acc)
... for k in T.serial(8):
...     T.copy(A[k * 64, 0], a)
...     T.gemm(a, a, acc)
... T.copy(acc, C[0, 0])
... ''', split_k=True)
bx = 0
part = block
parallel acc[i, j] = 0.0
for step in range(4):
  k = part * 4 + step
  parallel a[i, j] = A[k * 64 + i, j]
  gemm acc += a @ a
if 0 < part:
  parallel acc_parts[block_z + block_y + bx, part - 1, i // 8, j // 8, i % 8, j % 8] = acc[i, j]
ClusterBarrier('sync', joins_parts=True)
if part == 0:
  for other in range(1):
    parallel acc[i, j] = acc[i, j] + acc_parts[block_z + block_y + bx, other, i // 8, j // 8, i % 8, j % 8]
  parallel C[i, j] = acc[i, j]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tilec.analysis.liveness import overwrites
from tilec.analysis.moves import is_zero_bits, only_store
from tilec.cost.rates import FITTED, rates_of
from tilec.dtypes import int32
from tilec.hardware.targets import Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.explicit import ClusterBarrier
from tilec.ir.expr import FALSE, Expr, Var, as_expr, as_int, cast, ceildiv, eq, is_op, lt, op
from tilec.ir.program import Kernel
from tilec.ir.stmt import (
    LOOPS,
    Block,
    For,
    Gemm,
    If,
    Jump,
    Let,
    Parallel,
    Reduce,
    Stmt,
    Store,
    accesses,
    parallel,
    read,
    store,
    touched,
    walk,
    walk_paths,
    written,
)
from tilec.math import cdiv
from tilec.passes.thread_counts import ignores_threads

PARTS = (2, 3, 4, 6, 8)  # clusters of 5 or 7 leave more SMs unused
SQUARE = 8  # rows and columns of an accumulator, of which each lane of a warp holds two elements
CLUSTERED_SHARE = 10 / 11  # of the SMs, which clusters of more than two blocks can fill
# The estimate is rough, so a split must save this share of the time, and these cycles.
LEAST_GAIN, LEAST_SAVING = 0.25, 4000


def split_k(context: Context) -> Kernel:
    kernel, forced = context.kernel, context.options.split_k
    loop = next((stmt for stmt in kernel.body if isinstance(stmt, For) and _gemms([stmt])), None)
    if loop is None:
        return kernel
    at = kernel.body.index(loop)
    before, after = kernel.body[:at], kernel.body[at + 1 :]
    before, loop = _with_clears_ahead(before, loop)
    sums = [buffer for buffer in touched(loop.body) if _is_sum(buffer, loop)]
    cycles = _estimates(loop, sums, context)
    parts = min(cycles.keys() - {1}, key=cycles.__getitem__, default=PARTS[0])
    pays = parts in cycles and cycles[1] - cycles[parts] > max(LEAST_GAIN * cycles[1], LEAST_SAVING)
    if not pays and not forced:  # as in most kernels, where a remark would be noise
        return kernel

    benefit = f"clusters of {parts} blocks share this loop, and add their sums in a fixed order"
    benefit += f": about {cycles[parts]:.0f} cycles in place of {cycles[1]:.0f}" if pays else ""
    obstacle = (
        _kernel_obstacle(context) or _loop_obstacle(before, loop, after, sums) or _epilogue_obstacle(kernel, after)
    )
    doubt = (
        None if context.target.has(Feature.WGMMA) else f"it is not measured on {context.target}; split_k=True takes it"
    )
    if not context.decide("split_k", loop.loc, benefit, obstacle, doubt):
        return kernel
    return _split(before, loop, after, sums, parts, context)


def _gemms(block: Iterable[Stmt]) -> list[Gemm]:
    return [stmt for stmt in walk(block) if isinstance(stmt, Gemm)]


def _with_clears_ahead(before: Block, loop: For) -> tuple[Block, For]:
    """`clear_accum=k == 0` as a clear before the loop. `fold_clears` then does the same for each part's first step."""
    for gemm in loop.body:
        if isinstance(gemm, Gemm) and gemm.clear == eq(loop.var, 0) and loop.extent.lo > 0:
            acc = gemm.c.buffer
            if gemm.c == acc.whole() and _first_user(acc, loop.body) is gemm:
                body = tuple(replace(gemm, clear=FALSE) if stmt is gemm else stmt for stmt in loop.body)
                before, loop = (*before, _cleared(acc, gemm)), replace(loop, body=body)
    return before, loop


def _cleared(buffer: Buffer, near: Stmt) -> Parallel:
    return parallel(buffer.shape, lambda at: [store(buffer[at], 0, near.loc)], near.loc)


def _first_user(buffer: Buffer, block: Iterable[Stmt]) -> Stmt | None:
    return next((stmt for stmt in block if buffer in touched([stmt])), None)


def _is_sum(buffer: Buffer, loop: For) -> bool:
    """Whether it is a fragment that the loop only adds to."""
    users = (stmt for stmt in walk(loop.body) if any(access.buffer.root is buffer for access in stmt.accesses()))
    return buffer.scope == "fragment" and buffer.dtype.bits >= 16 and all(_only_adds(stmt, buffer) for stmt in users)


def _only_adds(stmt: Stmt, total: Buffer) -> bool:
    reads = sum(access.buffer.root is total and access.mode == "read" for access in stmt.accesses())
    match stmt:
        case Gemm(clear=clear):
            return stmt.c.buffer is total and clear == FALSE and reads == 1
        case Reduce(kind="sum" | "abssum", clear=False):
            return stmt.dst.buffer is total and reads == 1
        case Store(place=place, value=value):
            return place.buffer is total and is_op(value, "add") and place in value.args and reads == 1
    return False


def _estimates(loop: For, sums: list[Buffer], context: Context) -> dict[int, float]:
    """The cycles of the launch, for each number of parts that runs in one wave. Sizes must be known."""
    steps, extents = as_int(loop.extent), [as_int(extent) for extent in context.kernel.grid]
    if steps is None or None in extents or context.options.max_sms:
        return {}
    tiles, rates = math.prod(filter(None, extents)), rates_of(context.target)
    tensor = sum(math.prod(gemm.mnk) * gemm.a.buffer.dtype.bytes for gemm in _gemms(loop.body))
    loaded = _loaded_bytes(loop)
    step = max(tensor / max(rates.tensor.values()), sum(loaded.values()) / FITTED.port)
    fetched = sum(min(nbytes * steps * tiles, _most_bytes(buffer)) for buffer, nbytes in loaded.items())
    floor = fetched / rates.memory * rates.hertz
    each_part = FITTED.latency + sum(total.size * total.dtype.bytes for total in sums) / FITTED.port

    def cycles(parts: int) -> float:
        joining = FITTED.cluster + parts * each_part if parts > 1 else 0
        return FITTED.launch + max(cdiv(steps, parts) * step, floor) + joining

    fitting = (n for n in PARTS if n <= steps and tiles * n <= rates.sms * (CLUSTERED_SHARE if n > 2 else 1))
    return {parts: cycles(parts) for parts in (1, *fitting)}


def _loaded_bytes(loop: For) -> dict[Buffer, float]:
    """By one iteration, from each tensor. An element that several steps of a parallel loop read counts once."""
    loaded: dict[Buffer, float] = {}
    for stmt, parents in walk_paths(loop.body):
        indices = [var for parent in parents if isinstance(parent, For | Parallel) for var in parent.binds]
        for element in stmt.elements():
            if element.buffer.scope == "global":
                count = math.prod(var.hi + 1 for var in indices if var in element.variables and math.isfinite(var.hi))
                loaded[element.buffer.root] = loaded.get(element.buffer.root, 0) + count * element.dtype.bytes
    return loaded


def _most_bytes(tensor: Buffer) -> float:
    return math.prod(extent.hi for extent in tensor.shape) * tensor.dtype.bytes


def _kernel_obstacle(context: Context) -> str | None:
    kernel = context.kernel
    if not context.target.has(Feature.TMA):
        return f"{context.target} has no clusters"
    if context.options.max_sms:
        return "max_sms asks for persistent blocks"
    is_by_hand = not context.options.insert_barriers or kernel.orders_outside or math.prod(kernel.cluster) > 1
    if is_by_hand or not ignores_threads(kernel):
        return "the program synchronises by hand, or gives its threads work of their own"
    if jump := next((stmt for stmt in walk(kernel.body) if isinstance(stmt, Jump)), None):
        return f"line {jump.loc.line} jumps"
    return None


def _loop_obstacle(before: Block, loop: For, after: Block, sums: list[Buffer]) -> str | None:
    for stmt in walk((*before, loop)):
        if any(access.buffer.scope == "global" and access.mode != "read" for access in stmt.accesses()):
            return f"line {stmt.loc.line} stores to a tensor before the loop is over"
    for buffer in (x for x in touched(loop.body) if x in written(loop.body) and x not in sums):
        if not _is_set_afresh(buffer, loop.body):
            return f"one iteration may hand `{buffer.name}` to the next, and only sums can be split"
        if buffer in read(after) and not _is_set_afresh(buffer, after):
            return f"what the last iteration leaves in `{buffer.name}` is read after the loop"
    if unset := next((total for total in sums if not _is_set_afresh(total, before)), None):
        return f"`{unset.name}` is not set as a whole before the loop; clear it there"
    return None if sums else "the loop sums nothing"


def _is_set_afresh(buffer: Buffer, block: Block) -> bool:
    first = _first_user(buffer, block)
    if isinstance(first, Store):
        return first.place.buffer is buffer and not buffer.shape and buffer not in read([first])
    if isinstance(first, Parallel) and None in map(as_int, first.extents):
        return False
    return first is not None and None not in map(as_int, buffer.shape) and overwrites(first, buffer)


def _epilogue_obstacle(kernel: Kernel, after: Block) -> str | None:
    """The cluster's barrier also waits for the added warps to exit, so those may not wait for the epilogue."""
    if gemms := _gemms(after):
        return f"the GEMM of line {gemms[0].loc.line} follows the loop"
    for stmt, parents in walk_paths(after):
        if isinstance(stmt, Parallel) and any(buffer.scope == "global" for buffer in read([stmt])):
            for tile in (buffer for buffer in written([stmt]) if buffer.scope == "shared"):
                fills = sum(access.buffer.root is tile and access.mode != "read" for access in accesses(kernel.body))
                if fills > 1 or any(isinstance(parent, LOOPS) for parent in parents):
                    return f"line {stmt.loc.line} loads `{tile.name}` again after the loop; use another tile there"
    return None


def _split(before: Block, loop: For, after: Block, sums: list[Buffer], parts: int, context: Context) -> Kernel:
    kernel, loc = context.kernel, loop.loc
    (x, y, z), (width, height, depth) = kernel.block, kernel.grid
    block, part = Var.counter("block", width * parts), Var.counter("part", parts)
    indices = Let(x, cast(block // parts, x.dtype), loc=loc), Let(part, cast(block % parts, int32), loc=loc)

    length = ceildiv(loop.extent, parts)
    own_steps = length if loop.extent.multiple % parts == 0 else op("min", length, loop.extent - part * length)
    step = Var.counter("step", own_steps)
    body = Let(loop.var, cast(part * length + step, loop.var.dtype), loc=loc), *loop.body
    seeded = [_cleared(total, loop) for total in sums if not _starts_at_zero(total, before)]

    tile, other = (z * height + y) * width + x, Var.counter("other", parts - 1)

    def hand_over(total: Buffer) -> tuple[Stmt, Stmt]:
        stored_shape, stored = _in_squares(total)
        shape = width * height * depth, as_expr(parts - 1), *stored_shape
        context.scratch.append(scratch := Buffer.new(f"{total.name}_parts", shape, total.dtype, "global", loc))
        put = parallel(total.shape, lambda at: [store(scratch[tile, part - 1, *stored(at)], total[at], loc)], loc)
        add = parallel(
            total.shape, lambda at: [store(total[at], total[at] + scratch[tile, other, *stored(at)], loc)], loc
        )
        return replace(put, allow_tma=False), add  # the barrier would have to wait for TMA

    stores, adds = zip(*map(hand_over, sums), strict=True)
    return replace(
        kernel,
        grid=(width * parts, height, depth),
        block=(block, y, z),
        parts=parts,
        body=(
            *indices,
            *before,
            *([If(lt(0, part), tuple(seeded), loc=loc)] if seeded else []),
            replace(loop, var=step, extent=own_steps, body=body),
            If(lt(0, part), tuple(stores), loc=loc),
            ClusterBarrier("sync", joins_parts=True, loc=loc),
            If(eq(part, 0), (For(other, as_expr(parts - 1), tuple(adds), unroll_factor=1, loc=loc), *after), loc=loc),
        ),
    )


def _in_squares(total: Buffer) -> tuple[Sequence[Expr], Callable[[Sequence[Expr]], Sequence[Expr]]]:
    """A sum's shape in scratch memory, and an element's place. What a warp moves at once then lies together."""
    if len(total.shape) != 2 or any(extent % SQUARE for extent in total.extents):
        return total.shape, lambda at: at
    shape = *(extent // SQUARE for extent in total.shape), as_expr(SQUARE), as_expr(SQUARE)
    return shape, lambda at: (*(index // SQUARE for index in at), *(index % SQUARE for index in at))


def _starts_at_zero(total: Buffer, before: Block) -> bool:
    last = _first_user(total, reversed(before))
    stmt = only_store(last.body) if isinstance(last, Parallel) and _is_set_afresh(total, (last,)) else None
    return stmt is not None and is_zero_bits(stmt.value)
