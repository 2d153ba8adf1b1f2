"""Buffers, their slices and their elements as the user's code holds them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from tilec.dtypes import Coded, DType
from tilec.frontend.builder import current
from tilec.frontend.coded import CodedBuffer, byte_of, readable, stores
from tilec.frontend.diagnostics import choice, error, here
from tilec.frontend.scalar import Scalar, convert, index, is_scalar, to_expr, wrap
from tilec.frontend.spans import span_of
from tilec.ir.buffer import Buffer, Region, unflatten
from tilec.ir.expr import ZERO, Expr, Load, address_of, as_expr, as_int

ONE = as_expr(1)


class Element(Scalar):
    """`A[i, j]`: a value, but also a place for an atomic, and a corner for a copy."""

    __slots__ = ("_place",)

    def __init__(self, place: Load) -> None:
        super().__init__(readable(place))
        self._place = place

    @property
    def place(self) -> Load:
        if self._moment is not None:
            self._place = Load(self._place.buffer, [self._moment.value_of(at) for at in self._place.args])
        return self._place

    @property
    def buffer(self) -> Tile:
        return Tile(self._place.buffer)

    def __iter__(self) -> Iterator[Any]:
        raise error(f"`{self!r}` is one value, not a sequence")

    def __getitem__(self, key: Any) -> Element:
        if self._place.args:
            raise error(f"`{self!r}` is one element, and cannot be indexed again", "Give all indices at once: A[i, j].")
        return Element(Tile(self._place.buffer).place(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        write(self[key].place, value)


class Variable(Element):
    """A mutable scalar. Assigning to a name that holds one stores to it, and each use reads it anew."""

    __slots__ = ()

    def __init__(self, place: Load) -> None:
        super().__init__(place)
        self._moment = None


def write(place: Load, value: Any) -> None:
    current().emit(*stores(place, storable(value, place.dtype), here()))


def storable(value: Any, dtype: DType) -> Expr:
    """`value` converted, unless it is to be encoded."""
    return to_expr(value) if isinstance(dtype, Coded) else convert(value, dtype)


@dataclass(frozen=True, eq=False)
class Address:
    """Where an element lies, and whether the memory from there will be read, written or both."""

    place: Load
    use: str = "rw"

    @property
    def expr(self) -> Expr:
        return address_of(self.place, self.use)


def pointer_use(mask: Any) -> str:
    """TVM spells it as bits: 1 to read, and 2 to write."""
    spelled = {1: "r", 2: "w", 3: "rw"}.get(as_int(index(mask)) or 0, mask) if is_scalar(mask) else mask
    return str(choice("the use of a pointer", spelled, ("r", "w", "rw")))


class _Elements:
    """Refuses to be taken for one value, as Python would otherwise let any object be in `if A` and `A == 0`."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise error(
            f"`{self!r}` is a buffer or a slice, and is used here as if it were one value",
            "Index one element; whole tiles are computed in a T.Parallel loop. See also T.any_of and `is None`.",
        )

    def __eq__(self, other: object) -> bool:
        return self._refuse() if is_scalar(other) else self is other

    __hash__ = object.__hash__
    __bool__ = __iter__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


@dataclass(frozen=True, eq=False, repr=False)
class Slice(_Elements):
    """`A[b, r:r + 64, :]`: a corner, and an extent in each dimension. None of them reads memory."""

    source: Buffer
    start: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    is_sliced: tuple[bool, ...]  # False where a plain index was given

    def __repr__(self) -> str:
        if self.is_whole:
            return self.source.name
        sides = zip(self.start, self.extents, self.is_sliced, strict=True)
        return f"{self.source.name}[{', '.join(f'{at!r}:{at + n!r}' if cut else repr(at) for at, n, cut in sides)}]"

    @property
    def buffer(self) -> Tile:
        return Tile(self.source)

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(wrap(n) for n, cut in zip(self.extents, self.is_sliced, strict=True) if cut)

    def scope(self) -> str:
        return self.buffer.scope()

    @property
    def is_whole(self) -> bool:
        return all(as_int(at) == 0 for at in self.start) and self.extents == self.source.shape

    @property
    def axes(self) -> list[int]:
        """The dimensions whose extent is not 1."""
        return [dim for dim, extent in enumerate(self.extents) if as_int(extent) != 1]

    def at(self, offsets: Sequence[Expr]) -> Load:
        """The element at these offsets along `axes`."""
        moves = dict(zip(self.axes, offsets, strict=True))
        return Load(self.source, [at + moves.get(dim, ZERO) for dim, at in enumerate(self.start)])

    def as_bytes(self, what: str) -> Slice:
        """The same memory of a coded buffer as uint8. Any other slice stays as it is."""
        if not isinstance(self.source, CodedBuffer):
            return self
        extents = self.extents
        if self.source.is_packed:
            if not self.has_whole_bytes:
                raise error(f"{what} moves whole bytes, and `{self!r}` may start or end inside one", "Use T.copy.")
            extents = (*extents[:-1], extents[-1] // 2)
        return Slice(self.source.held_in, byte_of(Load(self.source, self.start)).args, extents, self.is_sliced)

    @property
    def has_whole_bytes(self) -> bool:
        is_whole_row = self.extents[-1] == self.source.shape[-1]
        return as_int(self.start[-1] % 2) == 0 and (is_whole_row or as_int(self.extents[-1] % 2) == 0)

    def check_inside(self) -> None:
        """Refuses a slice of a tile that surely reaches beyond it."""
        if self.source.scope != "global":
            for dim, (at, n, full) in enumerate(zip(self.start, self.extents, self.source.extents, strict=True)):
                if (at + n).lo > full or at.hi < 0:
                    raise error(f"`{self!r}` reaches outside `{self.source}`, whose dimension {dim} has extent {full}")

    def region(self, what: str) -> Region:
        extents = [as_int(extent) for extent in self.extents]
        if None in extents:
            raise error(f"{what} needs extents known at compile time, but `{self!r}` has {list(self.extents)}")
        self.check_inside()
        return Region(self.source, self.start, tuple(n for n in extents if n is not None))

    def __getitem__(self, key: Any) -> Element | Slice:
        """Indexes the sliced dimensions, from the slice's corner."""
        inner = Buffer(repr(self), tuple(map(as_expr, map(index, self.shape))), self.dtype, self.source.scope)
        parts = iter(_parse_key(inner, key))
        whole = [next(parts) if cut else (ZERO, None) for cut in self.is_sliced]
        return _select(self.source, [(base + at, n) for base, (at, n) in zip(self.start, whole, strict=True)])

    def __setitem__(self, key: Any, value: Any) -> None:
        _assign(self[key], value)


class Tile(_Elements):
    """A buffer in any scope: a global tensor, a shared tile, a fragment or a local array."""

    # The module of copies supplies this, for `A[0:4] = B[4:8]`.
    move_vector: ClassVar[Callable[[Slice, Any], None]]

    def __init__(self, source: Buffer) -> None:
        self.source = source

    def __repr__(self) -> str:
        return self.source.name

    def __eq__(self, other: object) -> bool:
        return self.source is other.source if isinstance(other, Tile) else super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self.source)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(wrap, self.source.shape))

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(map(wrap, self.source.strides or self.source.steps))

    @property
    def data(self) -> Address:
        return Address(Load(self.source, [ZERO] * len(self.source.shape)))

    def scope(self) -> str:
        names = {"shared": "shared.dyn", "fragment": "local.fragment", "tmem": "shared.tmem"}
        return names.get(self.source.scope, self.source.scope)

    def access_ptr(self, access_mask: Any = "rw", offset: Any = 0, extent: Any = None) -> Address:
        use = pointer_use(access_mask)
        if as_int(at := current().snapshot(index(offset))) == 0:
            return Address(self.data.place, use)
        if len(self.source.shape) == 1:
            return Address(self.source[at,], use)
        return Address(Load(self.source, unflatten(at, self.whole().region("a pointer with an offset").extents)), use)

    def whole(self) -> Slice:
        rank = len(self.source.shape)
        return Slice(self.source, (ZERO,) * rank, self.source.shape, (True,) * rank)

    def place(self, key: Any) -> Load:
        element = self[key]
        if not isinstance(element, Element):
            raise error(f"one element is needed here, not the slice `{element!r}`")
        return element.place

    def __getitem__(self, key: Any) -> Any:
        return _select(self.source, _parse_key(self.source, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        _assign(self[key], value)


class SizedTile(Tile):
    """A shared tile of run-time size, which takes up a corner of its buffer. See `ir.sized_tiles`."""

    def __init__(self, source: Buffer, extents: tuple[Expr, ...]) -> None:
        super().__init__(source)
        self._extents = extents

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(wrap, self._extents))

    def whole(self) -> Slice:
        return dataclasses.replace(super().whole(), extents=self._extents)

    def __getitem__(self, key: Any) -> Any:
        return self.whole()[key]


def _assign(target: Element | Slice, value: Any) -> None:
    if isinstance(target, Element):
        if isinstance(value, Slice) and not value.axes:
            value = Element(value.at(()))
        write(target.place, value)
    else:
        Tile.move_vector(target, value)


def _parse_key(buffer: Buffer, key: Any) -> list[tuple[Expr, Expr | None]]:
    """For each dimension, an index and None, or a slice's start and extent."""
    parts = list(key) if isinstance(key, tuple | list) else [key]
    rank = len(buffer.shape)
    if rank == 0 and len(parts) == 1 and (key is None or (is_scalar(parts[0]) and as_int(index(parts[0])) == 0)):
        return []
    if dots := [at for at, part in enumerate(parts) if part is Ellipsis]:
        parts[dots[0] : dots[0] + 1] = [slice(None)] * (rank - len(parts) + 1)
    if len(parts) != rank:
        raise error(
            f"`{buffer}` has {rank} dimensions, {list(buffer.shape)}, but is indexed in {len(parts)}",
            "Give an index or a slice for each.",
        )
    return [
        _parse_slice(part, full) if isinstance(part, slice) else (_parse_index(buffer, dim, part), None)
        for dim, (part, full) in enumerate(zip(parts, buffer.shape, strict=True))
    ]


def _parse_index(buffer: Buffer, dim: int, part: Any) -> Expr:
    given, full = index(part), buffer.shape[dim]
    at = given + full if given.hi < 0 else given
    if buffer.scope != "global" and (at.hi < 0 or at.lo >= full.hi):
        raise error(f"index `{given!r}` is outside `{buffer}`, whose dimension {dim} has extent {full!r}")
    return at


def _parse_slice(part: slice, full: Expr) -> tuple[Expr, Expr]:
    if part.step is not None and as_int(index(part.step)) != 1:
        raise error(f"a slice cannot have the step {part.step!r}", "Index with the step inside a T.Parallel loop.")
    start = ZERO if part.start is None else index(part.start)
    stop = full if part.stop is None else index(part.stop)
    if start.hi < 0 and (part.stop is None or stop.hi < 0):  # but -1:7 is a halo, whose first element is outside
        start += full
    if stop.hi < 0:
        stop += full
    extent = index(span_of(start, stop, current().names))
    if extent.hi < 0:
        raise error(f"the slice {start!r}:{stop!r} ends before it starts")
    return start, extent


def _select(buffer: Buffer, parts: Sequence[tuple[Expr, Expr | None]]) -> Element | Slice:
    if all(extent is None for _, extent in parts):
        return Element(Load(buffer, [at for at, _ in parts]))
    builder = current()
    start = tuple(builder.snapshot(at, "start") for at, _ in parts)
    extents = tuple(ONE if extent is None else builder.snapshot(extent, "extent") for _, extent in parts)
    return Slice(buffer, start, extents, tuple(extent is not None for _, extent in parts))


def as_slice(value: Any, what: str) -> Slice:
    """A buffer, a slice or one element as a box."""
    if isinstance(value, Tile):
        return value.whole()
    if isinstance(value, Element):
        place = value.place
        start = tuple(current().snapshot(at, "start") for at in place.args)
        return Slice(place.buffer, start, (ONE,) * len(start), (False,) * len(start))
    if not isinstance(value, Slice):
        raise error(f"{what} must be a buffer or a part of one, not `{value!r}`", *_snapshot_note(value))
    return value


def as_place(value: Any, what: str) -> Load:
    """The element named, or the first one of a buffer or a slice."""
    if isinstance(value, Element):
        return value.place
    if isinstance(value, Address):
        return value.place
    box = as_slice(value, what)
    return Load(box.source, box.start)


def as_buffer(value: Any, what: str) -> Buffer:
    if isinstance(value, SizedTile):
        raise error(f"{what} must have a static shape, unlike `{value!r}`", "Allocate the most that it can be.")
    if not isinstance(value, Tile | Slice) or (isinstance(value, Slice) and not value.is_whole):
        raise error(f"{what} must be a whole buffer, not `{value!r}`")
    return value.source


def _snapshot_note(value: Any) -> list[str]:
    return (
        ["A name given to `A[i]` holds the value, not the place; write `A[i]` here."]
        if isinstance(value, Scalar)
        else []
    )
