"""Loops and schedulers in which a block works through several tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilec import callbacks
from tilec.dtypes import int32, int64
from tilec.frontend import functions
from tilec.frontend.buffers import Element, write
from tilec.frontend.builder import Builder, current
from tilec.frontend.control import Guard, Select, device_assert
from tilec.frontend.diagnostics import error, here, operation
from tilec.frontend.loops import Loop, Range, coordinates
from tilec.frontend.memory import alloc_var
from tilec.frontend.scalar import Scalar, index, static_bool, static_int, wrap
from tilec.ir.expr import cast, le

__all__ = ["Persistent", "PersistentTileScheduler"]

TOO_MANY_TILES = "there are too many tiles to number in 32 bits"


def _fixed(value: Any, what: str) -> Any:
    return wrap(current().snapshot(index(value, what)))


def _count_of(extents: Sequence[Any], step: Any) -> Any:
    """The product, with a check that it stays in its type's range when `step` is added."""
    total = math.prod(extents)
    if isinstance(total, Scalar) and total.dtype is int32 and (total.expr + index(step)).hi > int32.highest:
        exact = math.prod((cast(index(extent), int64) for extent in extents), start=cast(1, int64))
        fits = le(exact + index(step), int32.highest)
        message, builder = f"{TOO_MANY_TILES}; give the extents as int64", current()
        if builder.is_known_at_launch(fits) and not builder.in_control_flow:
            builder.requirements.append((fits, message, here()))
        else:
            device_assert(Scalar(fits), message)
    return total


class _Persistent(Loop):
    def __init__(self, domain: Sequence[Any], wave_size: Any, first: Any, group_size: Any, stages: int) -> None:
        self._domain, self._wave_size, self._first = domain, wave_size, first
        self._group_size, self._stages = group_size, stages

    def trace(self, builder: Builder) -> Iterator[Any]:
        builder.kernel("T.Persistent")
        *outer, last = (_fixed(extent, "an extent of T.Persistent") for extent in self._domain)
        group = functions.max(functions.min(_fixed(self._group_size, "group_size"), last), 1)
        extents = [functions.ceildiv(last, group), *outer, group]
        total = _count_of(extents, self._wave_size)
        if isinstance(total, int) and total == 0:
            return
        for number in Range(self._first, total, self._wave_size, "serial", self._stages).trace(builder):
            for var in number.expr.variables & builder.unnamed & set(builder.scope.variables):
                builder.christen(var, "wave")
            panel, *place, remainder = coordinates(number, extents)
            column = panel * group + remainder
            with Guard(
                True if isinstance(last, int) and isinstance(group, int) and last % group == 0 else column < last
            ):
                yield (*place, column) if place else column


@operation
def Persistent(domain: Sequence[Any], wave_size: Any, index: Any, group_size: Any = 8, num_stages: int = 0) -> Loop:
    """A loop over the points of `domain` that are numbered `index`, `index + wave_size` and so on.

    Points are numbered in groups that are `group_size` wide in the last dimension, for reuse in L2.
    """
    if not isinstance(domain, Sequence) or not domain:
        raise error(f"the domain of T.Persistent is a list of extents, not `{domain!r}`")
    return _Persistent(domain, wave_size, index, group_size, static_int(num_stages, "num_stages", least=0))


class PersistentTileScheduler:
    """Assigns a grid of tiles to workers, in panels `swizzle_size` wide. By default each SM is a worker.

    Call `init(worker)`, and then loop `while scheduler.valid():`, ending each iteration with `next_tile()`.

    The current tile is (`m_idx`, `n_idx`), its number is `linear_idx`, and `current_iter` counts this worker's tiles.
    """

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: int = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        self.cluster_size = static_int(cluster_size, "cluster_size", least=1)
        self.swizzle_size = static_int(swizzle_size, "swizzle_size", least=1)
        self.column_major = static_bool(column_major, "column_major")
        self.num_m_tiles = functions.ceildiv(_fixed(num_m_tiles, "num_m_tiles"), self.cluster_size)
        self.num_n_tiles = _fixed(num_n_tiles, "num_n_tiles")
        if num_workers is None:
            num_workers = callbacks.count_sms() // self.cluster_size
        self.num_workers = _fixed(num_workers, "num_workers")
        self.total_tiles = _count_of([self.num_m_tiles, self.num_n_tiles], self.num_workers)
        self._state = {}
        for part in ("m_idx", "n_idx", "linear_idx", "current_iter") if stateful else ():
            self._state[part] = place = alloc_var(index(self.total_tiles).dtype).place
            current().christen(place.buffer, f"{name or 'tile'}_{part}")

    def _variable(self, part: str) -> Element:
        if not self._state:
            raise error(f"a scheduler made with stateful=False has no `{part}`", "Use its coord(tile_id).")
        return Element(self._state[part])

    m_idx = property(lambda self: self._variable("m_idx"))
    n_idx = property(lambda self: self._variable("n_idx"))
    linear_idx = property(lambda self: self._variable("linear_idx"))
    current_iter = property(lambda self: self._variable("current_iter"))

    def coord(self, tile_id: Any) -> tuple[Any, Any]:
        """The (m, n) of the tile with this number."""
        number, width = _fixed(tile_id, "a tile's number"), self.swizzle_size
        along, across = self.num_m_tiles, self.num_n_tiles
        if not self.column_major:
            along, across = across, along
        in_panel = functions.max(along * width, 1)
        first, rest = number // in_panel * width, number % in_panel
        # The last panel may be narrower.
        narrow = functions.max(across % width, 1)
        is_last = isinstance(across, Scalar) or across % width != 0
        here = Select(first + width > across, narrow, width) if is_last else width
        pair = rest // here, first + rest % here
        return pair if self.column_major else pair[::-1]

    def _move_to(self, number: Any, iteration: Any) -> None:
        write(self.linear_idx.place, number)
        write(self.current_iter.place, iteration)
        m, n = self.coord(self.linear_idx)
        write(self.m_idx.place, m)
        write(self.n_idx.place, n)

    def init(self, worker_id: Any) -> None:
        """Starts at this worker's first tile."""
        self._move_to(worker_id, 0)

    def next_tile(self) -> None:
        """Moves to this worker's next tile."""
        self._move_to(self.linear_idx + self.num_workers, self.current_iter + 1)

    def valid(self) -> Any:
        """Whether there is a current tile."""
        return self.linear_idx < self.total_tiles
