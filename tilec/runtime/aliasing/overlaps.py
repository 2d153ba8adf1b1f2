"""Finds the arguments of a call that overlap a written one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tilec.ir.buffer import Buffer
from tilec.ir.expr import Var
from tilec.runtime.aliasing.footprints import Footprint, overlaps_itself, share_elements, span
from tilec.runtime.aliasing.races import Numbers, Param, Placement
from tilec.runtime.aliasing.sites import sites_of
from tilec.runtime.arrays import Array
from tilec.runtime.formulas import evaluate, evaluate_all
from tilec.runtime.signature import Call, Signature

_UNKNOWN_POINTEE = Footprint(1, (), ())


class Overlap(NamedTuple):
    """Two parameters, in their order, whose arguments have an element in common."""

    first: Param
    second: Param
    placement: Placement


class Overlaps:
    """What a call's shapes, strides and scalars say of its memory. Only the tensors' addresses are yet to come."""

    def __init__(self, signature: Signature, call: Call) -> None:
        self._signature, self._call = signature, call.without_owners()  # a plan outlives its first call's tensors
        self._pointers = {pointer: int(call.values[pointer]) for pointer in signature.program.pointers}
        arrays = ((buffer, array) for buffer, array in call.arrays.items() if buffer in signature.touched)
        footprints: dict[Param, list[Footprint]] = {
            buffer: [_footprint(array, buffer.dtype.bytes)] for buffer, array in arrays if not array.is_empty
        }
        footprints |= {pointer: self._reached_through(pointer) for pointer, at in self._pointers.items() if at}
        self._footprints = {param: footprints[param] for param in signature.inputs if footprints.get(param)}
        spans = {param: span(*parts) for param, parts in self._footprints.items()}
        # For each pair, the distances at which their ranges of bytes meet.
        self._pairs = [
            (a, b, range(spans[a].start - spans[b].stop + 1, spans[a].stop - spans[b].start))
            for a, b in itertools.combinations(spans, 2)
            if a in signature.changed or b in signature.changed
        ]

    @property
    def values(self) -> Numbers:
        scalars = self._call.values.items()
        return tuple((x, int(n)) for x, n in scalars if not x.dtype.is_float and x not in self._pointers)

    def at(self, addresses: Mapping[Buffer, int]) -> list[Overlap]:
        found = []
        for a, b, near in self._pairs:
            start = addresses[a] if isinstance(a, Buffer) else self._pointers[a]
            distance = (addresses[b] if isinstance(b, Buffer) else self._pointers[b]) - start
            if distance in near:
                parts = list(itertools.product(self._footprints[a], self._footprints[b]))
                if any(share_elements(*pair, distance) for pair in parts):
                    has_pointer = isinstance(a, Var) or isinstance(b, Var)
                    is_in_place = distance == 0 and (has_pointer or parts[0][0].is_like(parts[0][1]))
                    found.append(Overlap(a, b, Placement(self.values, distance, is_in_place)))
        return found

    def repeating(self) -> Iterator[tuple[Buffer, tuple[int, ...]]]:
        """The written tensors that hold one element at several indices, with their strides."""
        signature = self._signature
        for buffer in signature.changed:
            if isinstance(buffer, Buffer) and buffer.strides is not None:
                array = self._call.arrays.get(buffer)
                shape, strides = (
                    (array.shape, array.strides) if array else signature.geometry(buffer, self._call.values)
                )
                if 0 not in shape and overlaps_itself(Footprint(buffer.dtype.bytes, shape, strides)):
                    yield buffer, strides

    def _reached_through(self, pointer: Var) -> list[Footprint]:
        """The tensors that the program makes of a pointer; where only the kernel can tell, what was passed."""
        values, kernels = self._call.values, self._signature.program.kernels
        if not kernels and (tensor := self._signature.pointees.get(pointer)):  # of an export
            shape, strides = evaluate_all(tensor.shape, values), evaluate_all(tensor.steps, values)
            return [Footprint(tensor.dtype.bytes, shape, strides)] if min(shape, default=1) > 0 else []
        made = {site.buffer: site for kernel in kernels for site in sites_of(kernel) if site.reaches(pointer)}
        footprints = []
        is_open = not kernels
        for buffer, site in made.items():
            assert site.address is not None
            if any(not expr.variables.issubset(values) for expr in (site.address, *site.shape, *site.steps)):
                is_open = True
            elif min(shape := evaluate_all(site.shape, values), default=1) > 0:
                start = int(evaluate(site.address, values)) - self._pointers[pointer]
                footprints.append(Footprint(buffer.dtype.bytes, shape, evaluate_all(site.steps, values), start))
        pointee = self._call.pointees.get(pointer)
        if is_open and pointee is None:
            footprints.append(_UNKNOWN_POINTEE)
        elif is_open and pointee is not None and not pointee.is_empty:
            footprints.append(_footprint(pointee, pointee.element_bytes))
        return footprints


def _footprint(array: Array, element_bytes: int) -> Footprint:
    return Footprint(element_bytes, array.shape, array.strides)
