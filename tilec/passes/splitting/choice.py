"""Chooses how to split a kernel's main loop: for all tiles if they are few, or else for those of a ragged last wave.

Those get a launch of their own, which takes the end of one axis of the grid. Legal since blocks are independent.

>>> from tests.passes import replay
>>> launches = replay('''
... T.clear(acc)
... for k in T.Pipelined(1024, num_stages=4):
...     T.copy(A[k * 4, 0], a)
...     T.gemm(a, a, acc)
... T.copy(acc, C[bx * 16, 0])
... ''', grid=140).compiled.launches
>>> [(launch.entry, launch.grid[0], launch.cluster[0]) for launch in launches]
[('main_kernel', 132, 1), ('main_last_wave_kernel', 64, 8)]
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tilec.cost.rates import FITTED, rates_of
from tilec.cost.requests import FILLED, fetch_cycles, filled_sms, row_alignment
from tilec.cost.workload import LIKELY_SIZE
from tilec.hardware.targets import Feature
from tilec.ir.buffer import Buffer
from tilec.ir.context import Context
from tilec.ir.expr import Var, as_expr, as_int, cast
from tilec.ir.program import Kernel
from tilec.ir.stmt import For, Let, Parallel, walk_paths
from tilec.math import cdiv
from tilec.passes.splitting.bands import banded_tiles
from tilec.passes.splitting.parts import in_parts
from tilec.passes.splitting.reductions import Reduction, find_reduction, gemms_in, split_obstacle

STREAMED = 40  # bytes a cycle that one SM draws from the GPU's memory
SLOW_STEP = 1.5  # a step may take this much longer, as with padded tiles, so the count of parts leaves a margin
# The estimate is rough, so a split must save these cycles, and this share of the time.
LEAST_SAVING, LEAST_GAIN, LEAST_GAIN_OF_A_WAVE = 4000, 0.25, 0.1
_T = TypeVar("_T")


class _Cut(NamedTuple):
    axis: int
    at: int  # the first index of the last wave
    parts: int


def split_loop(context: Context, is_last_wave: bool) -> Kernel:
    """Where `split_last_wave` is taken, `is_last_wave` asks for the second launch."""
    kernel, options = context.kernel, context.options
    has_choice = None not in map(as_int, kernel.grid) or options.split_k
    if not has_choice or (reduction := find_reduction(kernel)) is None:
        return kernel
    model = _Model(reduction, context)
    if not options.split_last_wave and (parts := _parts_of_every_tile(model)):
        return in_parts(reduction, parts, context)
    if (cut := _cut_of_the_last_wave(model)) is None:
        return kernel
    if not is_last_wave:
        return replace(kernel, grid=_with(kernel.grid, cut.axis, as_expr(cut.at)))
    index, extent = kernel.block[cut.axis], kernel.grid[cut.axis] - cut.at
    own = Var.counter(f"{index.name}_in_wave", extent)
    grid, block = _with(kernel.grid, cut.axis, extent), _with(kernel.block, cut.axis, own)
    context.kernel = replace(kernel, grid=grid, block=block)
    binding = Let(index, cast(own + cut.at, index.dtype), loc=kernel.loc)
    return in_parts(replace(reduction, before=(binding, *reduction.before)), cut.parts, context)


def _with(axes: tuple[_T, _T, _T], axis: int, value: _T) -> tuple[_T, _T, _T]:
    x, y, z = (value if each == axis else old for each, old in enumerate(axes))
    return x, y, z


def _parts_of_every_tile(model: _Model) -> int | None:
    parts = model.best_parts(model.tiles)
    whole, split = model.cycles(model.tiles, 1), model.cycles(model.tiles, parts)
    pays = model.fits(model.tiles, parts) and whole - split > max(LEAST_GAIN * whole, LEAST_SAVING)
    if not pays and not model.context.options.split_k:  # as in most kernels, where a remark would be noise
        return None
    what = "join their parts of the softmax" if model.reduction.softmax else "add their sums"
    benefit = f"clusters of {parts} blocks share this loop, and {what} in a fixed order"
    benefit += f": about {split:.0f} cycles in place of {whole:.0f}" if pays else ""
    return parts if _decide("split_k", benefit, model) else None


def _cut_of_the_last_wave(model: _Model) -> _Cut | None:
    forced, tiles = model.context.options.split_last_wave, model.tiles
    has_waves = tiles > model.sms and model.is_even and gemms_in([model.reduction.loop])
    if not tiles or not (forced or has_waves):
        return None
    cycles: dict[_Cut, float] = {}
    for axis, extent in enumerate(model.extents):
        for at in reversed(range(max(extent - model.sms // 2, 1), extent)):
            last = tiles // extent * (extent - at)
            if model.fits(last, parts := model.best_parts(last)) or forced:
                cycles[_Cut(axis, at, parts)] = model.cycles(tiles - last, 1) + model.cycles(last, parts)
    if not cycles:
        return None
    cut, whole = min(cycles, key=cycles.__getitem__), model.cycles(tiles, 1)
    pays = whole - cycles[cut] > max(LEAST_GAIN_OF_A_WAVE * whole, LEAST_SAVING)
    if not pays and not forced:
        return None
    benefit = f"the tiles from {cut.at} on along {'xyz'[cut.axis]} get a second launch, with {cut.parts} blocks each"
    benefit += f": about {cycles[cut]:.0f} cycles in place of {whole:.0f}" if pays else ""
    return cut if _decide("split_last_wave", benefit, model) else None


def _decide(option: str, benefit: str, model: _Model) -> bool:
    context, target = model.context, model.context.target
    obstacle = "split_k=False forbids it" if context.options.split_k is False else None
    obstacle = obstacle or split_obstacle(model.reduction, context)
    doubt = None if target.has(Feature.WGMMA) else f"it is not measured on {target}; {option}=True takes it"
    return context.decide(option, model.reduction.loop.loc, benefit, obstacle, doubt)


class _Model:
    """The time of a launch, from the tensor cores' and the loads' rates. It has no tiles if their number is dynamic."""

    def __init__(self, reduction: Reduction, context: Context) -> None:
        self.reduction, self.context, loop = reduction, context, reduction.loop
        rates = rates_of(context.target)
        self.sms, self.extents = rates.sms, [as_int(extent) or 0 for extent in context.kernel.grid]
        self.tiles = 0 if context.options.max_sms else math.prod(self.extents)
        self.is_even = as_int(loop.extent) is not None

        loaded = _loaded_bytes(loop)
        sizes = {tensor: _likely_bytes(tensor) for tensor in loaded}
        self.steps = loop.extent.hi
        if math.isinf(self.steps):  # take it that the tiles together read the largest tensor once
            tensor = max(sizes, key=sizes.__getitem__, default=None)
            self.steps = sizes[tensor] // loaded[tensor] // max(self.tiles, 1) if tensor else 0
        products = sum(math.prod(gemm.mnk) * gemm.a.buffer.dtype.bytes for gemm in gemms_in(loop.body))
        fetched = sum(min(nbytes * self.steps * self.tiles, sizes[tensor]) for tensor, nbytes in loaded.items())
        fetched /= max(self.tiles, 1)
        fetching = sum(fetch_cycles(nbytes, row_alignment(tensor)) for tensor, nbytes in loaded.items())
        loading = max(fetching, fetched / max(self.steps, 1) / STREAMED)
        self._step = max(products / max(rates.tensor.values()), loading)
        self._from_memory = fetched / rates.memory * rates.hertz  # for each tile
        self._hand_over = sum(result.size * result.dtype.bytes for result in reduction.results) / FITTED.port

    @functools.cached_property
    def _has_bands(self) -> bool:
        return bool(self.reduction.results and banded_tiles(self.reduction.results, self.reduction.after, self.context))

    def fits(self, tiles: int, parts: int) -> bool:
        """In one wave."""
        return parts <= self.steps and 0 < tiles * parts <= filled_sms(self.sms, parts)

    def best_parts(self, tiles: int) -> int:
        fitting = [parts for parts in FILLED if self.fits(tiles, parts)]
        return min(fitting, key=lambda parts: self.cycles(tiles, parts, SLOW_STEP), default=min(FILLED))

    def cycles(self, tiles: int, parts: int, slowdown: float = 1) -> float:
        steps = cdiv(tiles * parts, self.sms) * math.ceil(self.steps / parts)
        joining = 0.0
        if parts > 1:
            steps += self.reduction.softmax is not None
            joining = FITTED.cluster + 2 * FITTED.latency + self._hand_over * (3 if self._has_bands else 2 + parts)
        return FITTED.launch + max(steps * self._step * slowdown, tiles * self._from_memory) + joining


def _likely_bytes(tensor: Buffer) -> int:
    return math.prod(as_int(extent) or LIKELY_SIZE for extent in tensor.shape) * tensor.dtype.bytes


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
