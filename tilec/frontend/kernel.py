"""`T.Kernel`, and a thread's place in the launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilec.dtypes import int32
from tilec.frontend.annotate import apply_placements
from tilec.frontend.barriers import split_at_grid_barriers
from tilec.frontend.builder import KernelDraft, current
from tilec.frontend.control import Context, Guard
from tilec.frontend.diagnostics import choice, error, here, operation, warn
from tilec.frontend.flags import mark_flags
from tilec.frontend.ownership import settle_fragments
from tilec.frontend.reducers import expand_reducers
from tilec.frontend.scalar import Scalar, index, static_int, wrap
from tilec.hardware.targets import MAX_GRID, MAX_THREADS
from tilec.ir import program
from tilec.ir.expr import FALSE, TRUE, Expr, Var, as_expr, eq, le, lt, op

__all__ = [
    "ClusterKernel", "Kernel", "get_block_binding",
    "get_block_bindings", "get_block_extent", "get_block_extents", "get_lane_idx",
    "get_thread_binding", "get_thread_bindings", "get_thread_extent", "get_thread_extents", "get_warp_group_idx",
    "get_warp_idx", "get_warp_idx_sync", "thread_binding", "ws",
]  # fmt: skip

_LARGEST_CLUSTER = 16
_WARP = 32
_WARPGROUP = 128


class _Launch(Context):
    def __init__(self, grid: Sequence[Any], threads: Any, cluster: Any, prelude: str | None, name: str | None) -> None:
        self._cluster = cluster if isinstance(cluster, tuple | list) else [1 if cluster is None else cluster]
        self._grid, self._threads, self._prelude, self._name = grid, threads, prelude, name

    def __enter__(self) -> Any:
        builder = current()
        if builder.draft is not None:
            raise error("a kernel cannot stand inside another", "End the first; a function's kernels run in order.")
        builder.before_kernel()
        self._loc = here()
        x, y, z = (index(extent, "an extent of the grid") for extent in _three(self._grid, "the grid"))
        for axis, extent, limit in zip("xyz", (x, y, z), MAX_GRID, strict=True):
            if extent.reads_memory:
                raise error(f"the grid cannot depend on a tensor's contents, as `{extent!r}` does", "Pass a scalar.")
            if extent.lo > limit or extent.hi < 0:
                raise error(f"the grid has {extent!r} blocks along {axis}, where it may have 0 to {limit:,}")
            builder.check(extent)
        bx, by, bz = (
            Var(f"block_{axis}", int32, 0, max(min(extent.hi, limit) - 1, 0))
            for axis, extent, limit in zip("xyz", (x, y, z), MAX_GRID, strict=True)
        )
        counts = self._threads if isinstance(self._threads, tuple | list) else [self._threads]
        tx, ty, tz = (static_int(count, "`threads`", least=1) for count in _three(counts, "`threads`"))
        if tx * ty * tz > MAX_THREADS:
            raise error(f"a block may have {MAX_THREADS} threads, not {tx * ty * tz}")
        builder.draft = draft = KernelDraft((x, y, z), (bx, by, bz), (tx, ty, tz), Var.counter("thread", tx * ty * tz))
        draft.cluster = _cluster_of(self._cluster, draft.grid)
        draft.prelude += [*builder.prelude, *([self._prelude] if self._prelude else [])]
        builder.open("kernel", [*draft.block, draft.thread])
        builder.unnamed.update(draft.block)
        return tuple(map(Scalar, draft.block[: len(self._grid)])) if len(self._grid) > 1 else Scalar(bx)

    def finish(self) -> None:
        builder = current()
        draft = builder.kernel()
        body = apply_placements(expand_reducers((*draft.entry, *builder.close()), draft), draft)
        body = mark_flags(settle_fragments(split_at_grid_barriers(body), draft), draft.prelude)
        if draft.block_order and math.prod(draft.cluster) > 1:
            warn("T.use_swizzle is not used, since a cluster's blocks must keep their places in the grid")
            draft.block_order = None
        builder.draft = None
        name = self._name or builder.name
        if any(kernel.name == name for kernel in builder.kernels):
            name = f"{name}_{len(builder.kernels)}"
        kernel = program.Kernel(
            name, draft.grid, draft.block, draft.threads, draft.thread, body, self._loc,
            layouts=draft.layouts,
            safe_values=draft.safe_values,
            block_order=draft.block_order,
            min_blocks_per_sm=draft.min_blocks_per_sm,
            may_alias=frozenset(draft.may_alias | builder.may_alias),
            weights=frozenset(draft.weights),
            cluster=draft.cluster,
            mbarriers=draft.mbarriers,
            role_registers=draft.role_registers,
            prelude=tuple(dict.fromkeys(draft.prelude)),
            sized_tiles=draft.sized_tiles,
            assumptions=tuple(draft.assumptions),
        )  # fmt: skip
        builder.kernels.append(kernel)


def _cluster_of(extents: Sequence[Any], grid: Sequence[Expr]) -> tuple[int, int, int]:
    x, y, z = (static_int(extent, "`cluster_dims`", least=1) for extent in _three(extents, "`cluster_dims`"))
    if x * y * z > _LARGEST_CLUSTER:
        raise error(f"a cluster may have {_LARGEST_CLUSTER} blocks, not {x * y * z}")
    for axis, blocks, extent in zip("xyz", grid, (x, y, z), strict=True):
        problem = f"the grid's {blocks!r} blocks along {axis} must be whole clusters of {extent}"
        if (divides := eq(blocks % extent, 0)) == FALSE:
            raise error(problem, "Round the grid up with T.align_up.")
        if divides != TRUE:
            current().requirements.append((divides, problem, here()))
    return x, y, z


def _three(values: Sequence[Any], what: str) -> tuple[Any, ...]:
    if len(values) > 3:
        raise error(f"{what} has at most 3 dimensions, not {len(values)}")
    return (*values, 1, 1, 1)[:3]


@operation
def Kernel(
    *grid: Any, threads: Any = 128, cluster_dims: Any = None, prelude: str | None = None, name: str | None = None
) -> _Launch:
    """Runs the `with` block once for each thread block of the grid, and gives that block's coordinates.

    Args:
        grid: Up to three extents; the second and third are at most 65,535.
        threads: The threads of a block: a number, or up to three.
        cluster_dims: The blocks of a cluster, as for `T.ClusterKernel`.
        prelude: CUDA source to put before the kernel, as by `T.import_source`.
        name: The kernel's name in the generated code.
    """
    return _Launch(grid, 128 if threads is None else threads, cluster_dims, prelude, name)


@operation
def ClusterKernel(
    *grid: Any, cluster_dims: Any, threads: Any = 128, prelude: str | None = None, name: str | None = None
) -> _Launch:
    """A kernel whose blocks run in clusters, and can reach each other's shared memory. The grid counts blocks."""
    return Kernel(*grid, threads=threads, cluster_dims=cluster_dims, prelude=prelude, name=name)


def _draft() -> KernelDraft:
    return current().kernel("asking for a thread's or a block's place")


def _dimension(dim: Any) -> int:
    if not 0 <= (number := static_int(dim, "`dim`")) < 3:
        raise error(f"`dim` is 0, 1 or 2, not {number}")
    return number


@operation
def get_thread_bindings() -> list[Scalar]:
    """`threadIdx`, as [x, y, z]."""
    draft = _draft()
    x, y, _ = draft.thread_extents
    return [Scalar(draft.thread % x), Scalar(draft.thread // x % y), Scalar(draft.thread // (x * y))]


@operation
def get_thread_extents() -> list[int]:
    """`blockDim`, as three Python ints."""
    return list(_draft().thread_extents)


@operation
def get_block_bindings() -> list[Scalar]:
    """The block's coordinates in the grid, as [x, y, z]."""
    return [Scalar(var) for var in _draft().block]


@operation
def get_block_extents() -> list[Any]:
    """The grid's three extents."""
    return [wrap(extent) for extent in _draft().grid]


@operation
def get_thread_binding(dim: int = 0) -> Scalar:
    """`threadIdx` along `dim`."""
    return get_thread_bindings()[_dimension(dim)]


@operation
def get_thread_extent(dim: int = 0) -> int:
    """`blockDim` along `dim`, as a Python int."""
    return get_thread_extents()[_dimension(dim)]


@operation
def get_block_binding(dim: int = 0) -> Scalar:
    """The block's coordinate along `dim`."""
    return get_block_bindings()[_dimension(dim)]


@operation
def get_block_extent(dim: int = 0) -> Any:
    """The grid's extent along `dim`."""
    return get_block_extents()[_dimension(dim)]


class ThreadIndex(Scalar):
    """A thread's coordinate, which `for` also accepts."""

    __slots__ = ()


@operation
def thread_binding(start: Any, stop: Any = None, thread: str = "threadIdx.x") -> ThreadIndex:
    """An older spelling of `get_thread_binding`."""
    dim = "xyz".index(choice("`thread`", thread, ("threadIdx.x", "threadIdx.y", "threadIdx.z"))[-1])
    bounds = (0, start) if stop is None else (start, stop)
    first, last = (static_int(bound, "a bound of T.thread_binding") for bound in bounds)
    if (first, last) != (0, get_thread_extent(dim)):
        raise error(f"{thread} runs from 0 to {get_thread_extent(dim)} in this kernel, not from {first} to {last}")
    return ThreadIndex(get_thread_binding(dim).expr)


def _size(value: Any, default: int, what: str) -> int:
    return default if value is None else static_int(value, what, least=1)


@operation
def get_lane_idx(warp_size: int | None = None) -> Scalar:
    """The thread's lane in its warp."""
    return Scalar(_draft().thread % _size(warp_size, _WARP, "warp_size"))


@operation
def get_warp_idx(warp_size: int | None = None) -> Scalar:
    """The warp's number in its block."""
    return Scalar(_draft().thread // _size(warp_size, _WARP, "warp_size"))


get_warp_idx_sync = get_warp_idx


@operation
def get_warp_group_idx(warp_size: int | None = None, warps_per_group: int | None = None) -> Scalar:
    """The number of the thread's warpgroup of 128 threads."""
    return Scalar(get_warp_idx(warp_size).expr // _size(warps_per_group, _WARPGROUP // _WARP, "warps_per_group"))


@operation
def ws(*groups: int) -> Guard:
    """Runs the `with` block on these warpgroups of 128 threads only."""
    draft = _draft()
    numbers = sorted({static_int(group, "a warpgroup's number", least=0) for group in groups})
    if not numbers or numbers[-1] * _WARPGROUP >= draft.threads:
        raise error(f"T.ws{groups} names no warpgroup, or one beyond this kernel's {draft.threads} threads")
    if numbers[-1] - numbers[0] == len(numbers) - 1:
        first, end = numbers[0] * _WARPGROUP, (numbers[-1] + 1) * _WARPGROUP
        return Guard(Scalar(op("and", le(first, draft.thread), lt(draft.thread, end))))
    test = as_expr(FALSE)
    for number in numbers:
        test = op("or", test, eq(draft.thread // _WARPGROUP, number))
    return Guard(Scalar(test))
