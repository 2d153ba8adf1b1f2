"""Global memory, which is the caller's arrays, and the tiles of one block."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tilec.dtypes import DType
from tilec.interpreter.arithmetic import Value, combiner, is_nan
from tilec.interpreter.lanes import Fault, Lanes, evaluate
from tilec.ir.buffer import Buffer
from tilec.ir.expr import Expr, Load


def unwritten(shape: Sequence[int], dtype: DType) -> NDArray[Any]:
    """NaN in every float type; in an integer type, a number too far from 0 to pass for a result or an index."""
    byte = 0xFF if dtype.is_float else 0xA5 if dtype.is_integer else 1
    return np.full(math.prod(shape) * dtype.bytes, byte, np.uint8).view(dtype.as_numpy()).reshape(shape)


class Span:
    """The bytes from an array's lowest element to its highest."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array  # keeps the memory alive
        self.origin = array.ctypes.data
        self.start, self.stop = byte_bounds(array) if array.size else (self.origin, self.origin)
        self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * (self.stop - self.start)).from_address(self.start))
        self._bytes.flags.writeable = array.flags.writeable

    def cells(self, dtype: DType) -> tuple[NDArray[Any], int]:
        """The aligned elements of this type, and the address of the first."""
        skipped = -self.start % dtype.bytes
        count = max(len(self._bytes) - skipped, 0) // dtype.bytes
        return self._bytes[skipped : skipped + count * dtype.bytes].view(dtype.as_numpy()), self.start + skipped


class GlobalMemory:
    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        self.spans = [Span(array) for array in arrays]
        self.span_of: dict[Buffer, Span] = {}

    def add(self, array: NDArray[Any], buffer: Buffer | None = None) -> Span:
        self.spans.append(span := Span(array))
        if buffer is not None:
            self.span_of[buffer] = span
        return span


class Place(NamedTuple):
    """The lanes picked by `chosen` access `cells[key]`."""

    cells: NDArray[Any]
    key: Any
    chosen: Any = ...


class BlockMemory:
    """What one block can reach.

    A tile is a row of bytes. Each thread has its own copy of a local array, and of a fragment that it writes outside
    a tile operation; such a tile keeps a single row for as long as the copies are equal.
    """

    def __init__(self, tensors: GlobalMemory, threads: int, safe_values: Mapping[Buffer, Expr], trap_nan: bool) -> None:
        self._tensors, self._threads, self._safe_values, self._trap_nan = tensors, threads, safe_values, trap_nan
        self._rows: dict[Buffer, NDArray[np.uint8]] = {}
        self._named: dict[Buffer, None] = {}
        self._written: set[Buffer] = set()
        self.unchanged = False  # once set, stays so until a write changes something

    def load(self, element: Load, lanes: Lanes) -> Value:
        return self.read(element.buffer, [evaluate(index, lanes) for index in element.args], lanes)

    def address(self, element: Load, lanes: Lanes) -> Value:
        if element.buffer.scope != "global":
            raise Fault(f"the interpreter has no address for `{element.buffer.name}`, which is not a global tensor")
        return self._addresses(element.buffer, [evaluate(index, lanes) for index in element.args], lanes)

    def read(self, buffer: Buffer, indices: Sequence[Value], lanes: Lanes) -> Value:
        places = list(self._places(buffer, indices, lanes))
        if places and places[0].chosen is ...:
            return places[0].cells[places[0].key]
        safe = self._safe_values.get(buffer, self._safe_values.get(buffer.root))
        result = np.zeros(len(lanes), buffer.dtype.as_numpy())
        if safe is not None and safe.dtype is buffer.dtype:
            result[...] = evaluate(safe, lanes)
        for cells, key, chosen in places:
            result[chosen] = cells[key]
        return result

    def write(self, buffer: Buffer, indices: Sequence[Value], value: Value, lanes: Lanes) -> None:
        every_copy = buffer.scope in ("shared", "tmem") or (buffer.scope == "fragment" and lanes.in_tile_op)
        varies = any(x.ndim for x in (value, *indices)) or not lanes.is_everyone
        if buffer.scope != "global" and not every_copy and varies:
            self._give_each_thread_a_copy(buffer.root)
        for cells, key, chosen in self._places(buffer, indices, lanes, writing=True):
            new = lanes.each(value)[chosen]
            if buffer.scope == "global":
                key = np.broadcast_to(key, new.shape)
            else:
                key = (slice(None) if every_copy else key[0], lanes.each(key[1]))
            before = cells[key].tobytes() if self.unchanged else None
            cells[key] = new
            self._note_write(buffer, indices, lanes, Place(cells, key, chosen), before)

    def atomic(self, kind: str, element: Load, value: Value, lanes: Lanes, wants_old: bool) -> Value:
        """Applies each lane's operation in turn, and returns what each found; 0 where it was out of bounds."""
        buffer, indices = element.buffer, [lanes.each(evaluate(index, lanes)) for index in element.args]
        old = np.zeros(len(lanes), buffer.dtype.as_numpy())
        for place in self._places(buffer, indices, lanes, writing=True):
            members = np.arange(len(lanes))[place.chosen]
            cells, offsets = (place.cells, place.key) if buffer.scope == "global" else (place.cells[0], place.key[1])
            offsets, operands = np.broadcast_to(offsets, len(members)), lanes.each(value)[members]
            before = place.cells[place.key].tobytes() if self.unchanged else None
            if wants_old or kind == "store":
                for member, offset, operand in zip(members, offsets, operands, strict=True):
                    old[member] = cells[offset]
                    cells[offset] = operand if kind == "store" else combiner(kind)(cells[offset], operand)
            else:
                combiner(kind).at(cells, offsets, operands)
            self._note_write(buffer, indices, lanes, place, before)
        return old

    def zero_if_never_written(self, buffer: Buffer) -> None:
        if buffer.root not in self._written:
            self._cells(buffer)[...] = 0

    def tiles_by_name(self) -> dict[str, NDArray[Any]]:
        tiles: dict[str, NDArray[Any]] = {}
        for buffer in self._named:
            copies = self._cells(buffer).reshape(-1, *buffer.extents)
            name, count = buffer.name, 1
            while name in tiles:
                name = f"{buffer.name}_{(count := count + 1)}"
            per_thread = np.broadcast_to(copies, (self._threads, *buffer.extents))
            tiles[name] = np.array(per_thread if buffer.scope == "local" else copies[0])
        return tiles

    def _note_write(
        self, buffer: Buffer, indices: Sequence[Value], lanes: Lanes, place: Place, before: bytes | None
    ) -> None:
        self._written.add(buffer.root)
        if before is not None and before != place.cells[place.key].tobytes():
            self.unchanged = False
        if self._trap_nan and buffer.dtype.is_float and is_nan(place.cells[place.key]).any():
            stored = np.zeros(len(lanes), bool)
            stored[place.chosen] = True
            nans = stored & is_nan(self.read(buffer, indices, lanes))
            raise Fault(f"the first NaN is stored to {_first(nans, buffer, indices, lanes)}")

    def _cells(self, buffer: Buffer) -> NDArray[Any]:
        root = buffer.root
        if root not in self._rows:
            self._rows[root] = unwritten((1, root.size), root.dtype).view(np.uint8)
        self._named.update({root: None, buffer: None})
        return self._rows[root].view(buffer.dtype.as_numpy())

    def _give_each_thread_a_copy(self, root: Buffer) -> None:
        if len(self._cells(root)) < self._threads:
            self._rows[root] = self._rows[root].repeat(self._threads, axis=0)

    def _places(self, buffer: Buffer, indices: Sequence[Value], lanes: Lanes, writing: bool = False) -> Iterator[Place]:
        inside: Value = np.True_
        for index, extent in zip(indices, buffer.shape, strict=True):
            inside = inside & (index >= 0) & (index < evaluate(extent, lanes))
        if buffer.scope == "global":
            yield from self._global_places(buffer, indices, inside, lanes, writing)
            return
        if not inside.all():
            raise Fault(f"{_first(~inside, buffer, indices, lanes)} is outside the tile, whose shape is {buffer.shape}")
        offset: Value = np.int64(0)
        for index, size in zip(indices, buffer.extents, strict=True):
            offset = offset * size + index
        cells = self._cells(buffer)
        yield Place(cells, (lanes.threads if len(cells) > 1 else 0, offset))

    def _global_places(
        self, buffer: Buffer, indices: Sequence[Value], inside: Value, lanes: Lanes, writing: bool
    ) -> Iterator[Place]:
        if not inside.any():
            return
        addresses, width = self._addresses(buffer, indices, lanes), buffer.dtype.bytes
        if (misaligned := inside & (addresses % width != 0)).any():
            raise Fault(f"{_first(misaligned, buffer, indices, lanes)} is not aligned to its {width} bytes")
        own = self._tensors.span_of.get(buffer.root) if buffer.address is None else None
        for span in [own] if own else self._tensors.spans:
            here = inside & (addresses >= span.start) & (addresses + width <= span.stop)
            if here.any():
                cells, first = span.cells(buffer.dtype)
                if writing and not cells.flags.writeable:
                    raise Fault(f"`{buffer.name}` is written, but its array is read-only")
                offsets = (addresses - first) // width
                yield Place(cells, offsets) if here.all() else Place(cells, lanes.each(offsets)[here], here)
                if not (inside := inside & ~here).any():
                    return
        reason = f"the array given for `{buffer.root.name}`" if own else "every array given; list others in `memory`"
        raise Fault(f"{_first(inside, buffer, indices, lanes)} lies outside {reason}")

    def _addresses(self, buffer: Buffer, indices: Sequence[Value], lanes: Lanes) -> Value:
        if (start := buffer.address or buffer.root.address) is not None:
            address = evaluate(start, lanes)
        elif buffer.root in self._tensors.span_of:
            address = np.int64(self._tensors.span_of[buffer.root].origin)
        else:
            raise Fault(f"`{buffer.root.name}` is accessed, but was given as None")
        step: Value = np.int64(1)
        for dim in reversed(range(len(indices))):
            if buffer.strides is not None:
                step = evaluate(buffer.strides[dim], lanes).astype(np.int64)
            address = address + indices[dim] * (step * buffer.dtype.bytes)
            step = step * evaluate(buffer.shape[dim], lanes)
        return address


def _first(faulty: Value, buffer: Buffer, indices: Sequence[Value], lanes: Lanes) -> str:
    """Names the element of the first faulty lane."""
    lane = int(np.argmax(lanes.each(faulty)))
    subscript = ", ".join(str(lanes.each(index)[lane]) for index in indices)
    element = f"`{buffer.name}[{subscript}]`" if indices else f"`{buffer.name}`"
    return element if lanes.in_tile_op else f"{element} (thread {lanes.threads[lane]})"
