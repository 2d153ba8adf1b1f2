"""From checked arguments to the launches that they ask for, on any device."""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilec.dtypes import DType
from tilec.errors import ArgumentError, ProgramError, ResourceError
from tilec.hardware.targets import MAX_GRID, VECTOR_BYTES
from tilec.hardware.tensor_maps import Im2colArguments, MapArguments
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.ir.launch import COUNTER_SLOT, RESIDENT_BLOCKS, Launch, TensorMapSpec
from tilec.ir.map_updates import LAUNCHED_BLOCKS
from tilec.ir.sized_tiles import rounded_up, run_time_extents, usual_room
from tilec.options import Facts
from tilec.runtime.aliasing.overlaps import Overlap, Overlaps
from tilec.runtime.aliasing.verdicts import SEPARATE, require_no_repeat
from tilec.runtime.arrays import reach
from tilec.runtime.formulas import Number, evaluate, evaluate_all
from tilec.runtime.signature import Call, Signature
from tilec.runtime.variants import Builds, Variant

_SIMULATED_CLUSTERS = 2  # few, so that the blocks of a small test loop over several tiles

Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides
Pairs = tuple[tuple[int, int], ...]  # as in Facts
# How many of a launch's blocks run at once; None in a simulation that names no limit.
Residency = Callable[[Variant, Launch], int | None]


class MapArgument(NamedTuple):
    buffer: Buffer
    fields: MapArguments  # but for the address

    def at(self, address: int) -> MapArguments:
        return replace(self.fields, address=address)


Argument = Buffer | MapArgument | Var | bytes


@dataclass(frozen=True, slots=True)
class Step:
    """A launch with everything worked out but the addresses and `COUNTER_SLOT`. Any other scalar is its bytes."""

    launch: Launch
    grid: tuple[int, ...]
    args: tuple[Argument, ...]
    scratch: Mapping[Buffer, Geometry]


class Plan:
    """What all calls with the same shapes, strides and scalars have in common."""

    def __init__(self, signature: Signature, variants: Builds, call: Call) -> None:
        self.signature, self._variants, self._values = signature, variants, call.values
        self.geometries = {buffer: signature.geometry(buffer, call.values) for buffer in signature.allocated}
        self.reaches = {buffer: reach(array.shape, array.strides) for buffer, array in call.arrays.items()}
        shapes = {buffer: array.shape for buffer, array in call.arrays.items()}
        shapes |= {buffer: shape for buffer, (shape, _) in self.geometries.items()}
        self._used = [
            (position, param, 0 in shapes[param])
            for position, param in enumerate(signature.program.params)
            if isinstance(param, Buffer) and param in signature.touched
        ]
        self._divisors = tuple(
            (position, divisor)
            for position, (variable, hoped) in enumerate(variants.hoped_divisors)
            if (divisor := math.gcd(int(call.values.get(variable, 0)), hoped)) < hoped
        )
        self._tile_room = self._room_for_tiles()
        self._passed = [buffer for _, buffer, is_empty in self._used if buffer in call.arrays and not is_empty]
        self._overlaps = Overlaps(signature, call)
        for tensor, strides in self._overlaps.repeating():
            require_no_repeat(signature.program, tensor, strides, self._overlaps.values)
        self._steps: dict[tuple[Pairs, Pairs], tuple[Variant, Sequence[Step]]] = {}

    def facts(self, addresses: Mapping[Buffer, int]) -> Facts:
        """Those of a call whose arguments do not overlap."""
        return Facts(tuple(self._short_alignments(addresses)), self._divisors, tile_room=self._tile_room)

    def facts_of(self, call: Call) -> Facts:
        """Likewise, before its outputs are allocated."""
        return self.facts(defaultdict(int, {buffer: array.address for buffer, array in call.arrays.items()}))

    def steps(self, addresses: Mapping[Buffer, int], resident_blocks: Residency) -> tuple[Variant, Sequence[Step]]:
        for buffer in self._passed:
            if not addresses[buffer]:
                raise self.signature.error(f"`{buffer.name}` is not empty, but its address is null")
        overlaps = self._overlaps.at(addresses)
        key = tuple(self._short_alignments(addresses)), self._for_compiler(overlaps) if overlaps else ()
        if key not in self._steps:
            variant = self._variant(*key)
            steps = (self._step(variant, launch, resident_blocks) for launch in variant.compiled.launches)
            self._steps[key] = variant, [step for step in steps if step]
        return self._steps[key]

    def _room_for_tiles(self) -> tuple[int, ...]:
        """A little more than this call's shared tiles need, if that fits."""
        program = self.signature.program
        needed = evaluate_all(run_time_extents(program), self._values)
        if all(extent <= room for extent, room in zip(needed, usual_room(program), strict=True)):
            return ()
        ample = tuple(map(rounded_up, needed))
        try:
            self._variants.get(Facts(divisors=self._divisors, tile_room=ample))
        except ResourceError:
            return needed
        return ample

    def _for_compiler(self, overlaps: Sequence[Overlap]) -> Pairs:
        position = self.signature.program.params.index
        found = filter(self._variants.needs_variant, overlaps)
        return tuple([(position(overlap.first), position(overlap.second)) for overlap in found])

    def _variant(self, alignments: Pairs, overlaps: Pairs) -> Variant:
        try:
            return self._variants.get(Facts(alignments, self._divisors, overlaps, self._tile_room))
        except (ProgramError, ResourceError) as error:
            if not overlaps:
                raise
            params = self.signature.program.params
            names = " and ".join(dict.fromkeys(f"`{params[at].name}`" for pair in overlaps for at in pair))
            raise self.signature.error(f"{names} share memory, and then {error.message}", SEPARATE) from error

    def _short_alignments(self, addresses: Mapping[Buffer, int]) -> Iterator[tuple[int, int]]:
        for position, buffer, is_empty in self._used:
            # No tensor map can describe an empty tensor, and none is made of one that counts as misaligned.
            alignment = buffer.dtype.bytes if is_empty else math.gcd(addresses[buffer], VECTOR_BYTES)
            if alignment < VECTOR_BYTES:
                yield position, alignment

    def _step(self, variant: Variant, launch: Launch, resident_blocks: Residency) -> Step | None:
        values, room = dict(self._values), None
        extents = [extent for buffer in launch.scratch for extent in buffer.shape]
        formulas = [*launch.grid, *extents, *(arg for arg in launch.args if isinstance(arg, Var))]
        if launch.cooperative or any(RESIDENT_BLOCKS in formula.variables for formula in formulas):
            room = resident_blocks(variant, launch)
            values[RESIDENT_BLOCKS] = room or _SIMULATED_CLUSTERS * math.prod(launch.cluster)
        grid = evaluate_all(launch.grid, values)
        if min(grid) <= 0:
            return None
        _check_grid(launch, grid, room)
        values[LAUNCHED_BLOCKS] = math.prod(grid)
        self.signature.require(launch.requirements, values)
        scratch = {buffer: self.signature.geometry(buffer, values) for buffer in launch.scratch}
        return Step(launch, grid, tuple(_argument(arg, values) for arg in launch.args), scratch)


def _check_grid(launch: Launch, grid: tuple[int, ...], room: int | None) -> None:
    for axis, extent, most, together in zip("xyz", grid, MAX_GRID, launch.cluster, strict=True):
        if extent > most:
            advice = "Give each block more work, or put the largest extent first."
            message = f"the grid would be {grid}, but a GPU allows at most {most:,} blocks along {axis}"
            raise ArgumentError(message, launch.loc, advice)
        if extent % together:
            message = f"the grid would be {grid}, which clusters of {launch.cluster} do not divide along {axis}"
            raise ArgumentError(message, launch.loc, "Round the grid up to whole clusters.")
    if launch.cooperative and room and math.prod(grid) > room:
        message = f"the grid's {math.prod(grid):,} blocks wait for each other, but the GPU holds only {room:,} at once"
        each = f"Each has {launch.threads} threads and {launch.shared_bytes:,} bytes of shared memory."
        raise ResourceError(message, launch.loc, each, "Launch fewer blocks, and let each loop over its work.")


def _argument(arg: Buffer | Var | TensorMapSpec, values: Mapping[Var, Number]) -> Argument:
    if arg is COUNTER_SLOT:
        return COUNTER_SLOT
    if isinstance(arg, Buffer):
        return arg.root
    if isinstance(arg, Var):
        return scalar_bytes(evaluate(arg, values), arg.dtype)
    dims, strides = evaluate_all(arg.dims, values), evaluate_all(arg.strides, values)
    tensor, modes = (arg.dtype_code, len(dims), 0, dims, strides, arg.box), (0, arg.swizzle_code, arg.l2_code, 0)
    if walk := arg.im2col:
        fields: MapArguments = Im2colArguments(*tensor, (1, *walk.strides, 1), *modes, walk.lower + walk.upper)
    else:
        fields = MapArguments(*tensor, (1,) * len(dims), *modes)
    return MapArgument(arg.tensor.root, fields)


def scalar_bytes(value: Number, dtype: DType) -> bytes:
    """
    >>> from tilec.dtypes import bfloat16, int16
    >>> scalar_bytes(-2, int16).hex(), scalar_bytes(1.0, bfloat16).hex()
    ('feff', '803f')
    """
    if dtype.is_float and dtype.bits >= 32:
        return struct.pack("<f" if dtype.bits == 32 else "<d", value)
    bits = dtype.to_bits(value) if dtype.is_float else int(value) % (1 << dtype.bits)
    return bits.to_bytes(dtype.bytes, "little")
