"""Allocations, views and pointers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from tilec.dtypes import DType, int64
from tilec.frontend.buffers import Address, SizedTile, Tile, Variable, as_buffer, as_place, pointer_use, write
from tilec.frontend.builder import active, current
from tilec.frontend.coded import as_declared, as_held, evenness
from tilec.frontend.diagnostics import choice, error, here, operation
from tilec.frontend.element_types import as_dtype, as_element_type
from tilec.frontend.scalar import convert, index, is_scalar, static_int, to_expr
from tilec.frontend.vector_values import VectorTile, vector_type
from tilec.hardware.targets import TARGETS
from tilec.ir.buffer import PRIVATE_SCOPES, Buffer, Scope, flatten
from tilec.ir.expr import FALSE, TRUE, Expr, Load, as_int, cast, eq, le
from tilec.ir.sized_tiles import USUAL_BYTES
from tilec.ir.stmt import store

__all__ = [
    "access_ptr", "address_of", "alloc_fragment", "alloc_global", "alloc_local", "alloc_shared", "alloc_var",
    "make_tensor", "match_buffer", "reshape", "view",
]  # fmt: skip

_MOST_SHARED_BYTES = max(target.shared_bytes for target in TARGETS.values())


def _sizes(sizes: Any, what: str) -> tuple[Expr, ...]:
    if not is_scalar(sizes) and (isinstance(sizes, str) or not isinstance(sizes, Iterable)):
        raise error(f"{what}s are given as a tuple, a list or one integer, not as {sizes!r}")
    exprs = [index(size, f"every {what}") for size in ([sizes] if is_scalar(sizes) else sizes)]
    builder = active()
    return tuple(exprs if builder is None else (builder.snapshot(expr, what) for expr in exprs))


def as_shape(shape: Any) -> tuple[Expr, ...]:
    extents = _sizes(shape, "extent")
    if any(extent.hi < 0 for extent in extents):
        raise error(f"the shape {list(extents)} has a negative extent", "A size that varies by call is a T.dynamic.")
    return extents


def as_strides(strides: Any, shape: tuple[Expr, ...]) -> tuple[Expr, ...] | None:
    if strides is None:
        return None
    steps = _sizes(strides, "stride")
    if len(steps) != len(shape):
        raise error(f"the shape {list(shape)} needs {len(shape)} strides, but has {len(steps)}")
    return steps


def _static(shape: Any, scope: Scope) -> list[int]:
    if varying := [extent for extent in as_shape(shape) if as_int(extent) is None]:
        raise error(
            f"an extent of a {scope} buffer must be known at compile time, but is `{varying[0]!r}`",
            "Allocate the most that it can be, and use a slice of that; or make the size a T.const.",
        )
    return [static_int(extent, f"an extent of a {scope} buffer", least=1) for extent in as_shape(shape)]


def allocate(shape: Any, dtype: Any, scope: Scope) -> Buffer:
    builder = current()
    declared = Buffer.new(scope, _static(shape, scope), as_element_type(dtype), scope, here())
    return _fresh(builder.own(as_held(declared)))


def _tile(shape: Any, dtype: Any, scope: Scope) -> Tile:
    if vector := vector_type(dtype):
        return VectorTile(allocate([*as_shape(shape), vector.lanes], vector.element, scope))
    return Tile(allocate(shape, dtype, scope))


def _fresh(held: Buffer) -> Buffer:
    """What the program sees of a new buffer, which will take the first name that it is given."""
    current().unnamed.add(held)
    return as_declared(held)


@operation
def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Tile:
    """A tile in the block's shared memory.

    Its extents may depend on sizes and scalar parameters, or be any bounded value such as `T.min(count, 64)`. The first
    build then reserves about 16 KiB. A call that needs more recompiles, with up to an eighth to spare, and an export
    keeps the largest reservation so far. GEMMs and reductions need a static slice of such a tile.
    """
    choice("the scope of T.alloc_shared", scope, ("shared.dyn", "shared"))
    extents = as_shape(shape)
    if all(as_int(extent) is not None for extent in extents):
        return _tile(extents, dtype, "shared")
    return _sized_tile(extents, as_dtype(dtype))


def _sized_tile(extents: tuple[Expr, ...], dtype: DType) -> SizedTile:
    """An extent with a small bound gets that much room. For any other, each call's value decides."""
    builder = current()
    if uneven := [extent for extent in extents if builder.kernel("an allocation").thread in extent.variables]:
        raise error(
            f"a block has one shared tile, but the extent `{uneven[0]!r}` differs from thread to thread",
            "Use one that is known at compile time, or the same in all threads.",
        )
    room = max(_MOST_SHARED_BYTES // dtype.bytes // math.prod(as_int(extent) or 1 for extent in extents), 1)
    is_bounded = math.prod(max(extent.hi, 1) for extent in extents) * dtype.bytes <= USUAL_BYTES
    chosen = tuple(
        extent if builder.is_known_at_launch(extent) and not is_bounded else _bound(extent) for extent in extents
    )
    tile = allocate([as_int(extent) or min(max(extent.hi, 1), room) for extent in chosen], dtype, "shared")
    if any(as_int(extent) is None for extent in chosen):
        builder.kernel().sized_tiles[tile] = chosen
    if any(as_int(extent) is None for extent in extents[1:]):
        builder.kernel().padded_tiles.add(tile)
    return SizedTile(tile, extents)


def _bound(extent: Expr) -> Expr:
    if math.isinf(extent.hi):
        raise error(
            f"a launch must know the size of a shared tile, but `{extent!r}` comes from the kernel and has no bound",
            "Give it one with T.min, or use only sizes and scalar parameters.",
        )
    return index(max(int(extent.hi), 1))


@operation
def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Tile:
    """A tile spread over the registers of the block's threads."""
    choice("the scope of T.alloc_fragment", scope, ("local.fragment", "local"))
    return _tile(shape, dtype, "local" if scope == "local" else "fragment")


@operation
def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Tile:
    """A private array for each thread."""
    choice("the scope of T.alloc_local", scope, ("local",))
    return _tile(shape, dtype, "local")


@operation
def alloc_var(dtype: Any, init: Any = None, scope: str = "local.var") -> Variable:
    """A mutable scalar in each thread. Assigning to its name stores to it.

    `init` is stored where this line stands. Without it, the variable is zeroed once, when the kernel starts.
    """
    if isinstance(init, str):
        init, scope = None, init
    choice("the scope of T.alloc_var", scope, ("local.var", "local"))
    place = Load(allocate((), as_dtype(dtype), "local"))
    if init is None:
        current().kernel().entry.append(store(place, 0, here()))
    elif isinstance(init, float) and math.isfinite(init) and math.isinf(place.dtype.nearest(init)):
        raise error(f"the initial value {init} exceeds the largest {place.dtype}, {place.dtype.highest}")
    else:
        write(place, init)
    return Variable(place)


@operation
def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Tile:
    """Scratch in global memory, which each call allocates and all the function's kernels share."""
    choice("the scope of T.alloc_global", scope, ("global",))
    builder = current()
    if builder.draft is not None:
        raise error("T.alloc_global must stand before `with T.Kernel(...)`, since all blocks share the memory")
    buffer = as_held(Buffer("scratch", as_shape(shape), as_element_type(dtype), "global", here()))
    builder.scratch.append(buffer)
    builder.tensors.add(buffer)
    return Tile(_fresh(buffer))


def _bits(buffer: Buffer) -> Expr:
    """The size of the memory from a buffer's first element to its last."""
    bits = buffer.dtype.bits * buffer.dtype.lanes
    if buffer.strides is None:
        return math.prod((cast(extent, int64) for extent in buffer.shape), start=cast(bits, int64))
    last = sum(
        ((cast(n, int64) - 1) * step for n, step in zip(buffer.shape, buffer.steps, strict=True)), cast(0, int64)
    )
    return (last + 1) * bits


def _is_contiguous(buffer: Buffer) -> bool:
    return buffer.strides is None or buffer.steps == Buffer.new("", buffer.shape, buffer.dtype, "global").steps


def _alias(source: Buffer, shape: Any, dtype: Any, strides: Any, may_be_smaller: bool) -> Tile:
    builder, extents = current(), as_shape(shape)
    if builder.draft is not None and source in (*builder.draft.sized_tiles, *builder.draft.padded_tiles):
        raise error(f"`{source}` has a run-time size, and so cannot be viewed", "Allocate the most that it can be.")
    element, steps = as_element_type(dtype), as_strides(strides, extents)
    alias = Buffer(f"{source.name}_view", extents, element, source.scope, here(), steps, source.root)
    if source.scope in PRIVATE_SCOPES and (source.dtype.bits * source.dtype.lanes == 4) != (
        element.bits * element.lanes == 4
    ):
        raise error(
            f"registers hold each 4-bit element apart, so `{source}` cannot be viewed as {element}",
            "View a shared tile or a tensor, and copy from that.",
        )
    if source.scope != "global":
        _static(shape, source.scope)
        if not _is_contiguous(alias):
            raise error(f"a view of the {source.scope} buffer `{source}` cannot have strides", "Slice it instead.")
        alias = Buffer(alias.name, extents, alias.dtype, source.scope, alias.loc, base=source.root)
    elif strides is None and not _is_contiguous(source):
        raise error(f"`{source}` is not contiguous, so a view of it needs `strides=`")
    inside = source.scope == "global" and (may_be_smaller or strides is not None)
    fits = (le if inside else eq)(_bits(alias), _bits(source))
    problem = (
        f"a view of `{source}` as {alias.dtype}{list(extents)} must have "
        f"{'at most its' if inside else 'the same'} size, which is that of {source.dtype}{list(source.shape)}"
    )
    if fits == FALSE:
        raise error(problem, f"The view has {_bits(alias)!r} bits, and `{source}` has {_bits(source)!r}.")
    if fits != TRUE and builder.is_known_at_launch(fits):
        builder.requirements.append((fits, problem, alias.loc))
    return _checked(as_held(alias))


def flat_offset(place: Load) -> Expr:
    """How many elements lie in memory between a buffer's first one and this."""
    if place.buffer.scope != "global":
        return flatten(place.args, place.buffer.extents)
    return sum((at * step for at, step in zip(place.args, place.buffer.steps, strict=True)), cast(0, int64))


def flat_view(buffer: Buffer, dtype: DType) -> Tile:
    """All of a buffer's memory as one row of `dtype`."""
    length = index(_bits(buffer) // dtype.bits)
    if buffer.scope == "global":  # there is nothing for a call to check
        return Tile(Buffer(buffer.name, (length,), dtype, "global", here(), base=buffer.root))
    return _alias(buffer, [length], dtype, None, False)


def _checked(held: Buffer) -> Tile:
    """A new view or tensor, whose rows each call checks to be whole bytes, where it can know."""
    builder = current()
    for test, problem, loc in evenness(held):
        if not builder.is_known_at_launch(test):
            raise error(problem, "Write the size as twice another.")
        builder.requirements.append((test, problem, loc))
    return Tile(_fresh(held))


@operation
def view(src: Any, shape: Any = None, dtype: Any = None, strides: Any = None) -> Tile:
    """The same memory, in row-major order, with another shape or element type."""
    source = as_buffer(src, "what T.view aliases")
    whole = src if isinstance(src, Tile) else Tile(source)
    shape = whole.shape if shape is None else shape
    dtype = dtype or whole.dtype
    if (vector := vector_type(dtype)) and strides is None:
        return VectorTile(_alias(source, [*as_shape(shape), vector.lanes], vector.element, None, False).source)
    return _alias(source, shape, dtype, strides, False)


@operation
def reshape(src: Any, shape: Any) -> Tile:
    """The same elements, in row-major order, with another shape."""
    as_buffer(src, "what T.reshape aliases")
    return view(src, shape)


@operation
def make_tensor(ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Tile:
    """A tensor at a `T.ptr` into global memory, or over another buffer's `.data`."""
    builder = current()
    if isinstance(ptr, Address):
        if any(as_int(at) != 0 for at in ptr.place.args):
            raise error("a view must start at its buffer's first element", "Add the offset to its indices instead.")
        return _alias(ptr.place.buffer, shape, dtype, strides, True)
    if (given := to_expr(ptr)).dtype.is_float or given.dtype.bits != 64:
        raise error(f"an address is a T.ptr or a 64-bit integer, but `{given!r}` is {given.dtype}")

    def bound(value: Expr, name: str) -> Expr:
        """Passes that move a statement to another iteration do not look into a buffer, so it holds no counter."""
        return value if builder.is_known_at_launch(value) else builder.let(value, name)

    extents = tuple(bound(extent, "extent") for extent in as_shape(shape))
    steps = None if strides is None else tuple(bound(step, "stride") for step in as_strides(strides, extents) or ())
    address = bound(convert(given, int64), "address")
    return _checked(
        as_held(Buffer("tensor", extents, as_element_type(dtype), "global", here(), steps, address=address))
    )


@operation
def match_buffer(param: Any, shape: Any, dtype: Any = "float32", strides: Any = None, align: int = -1) -> Tile:
    """Gives a `T.handle` parameter its tensor type. `align` is not needed: each call's addresses show it."""
    builder = current()
    extents = as_shape(shape)
    tensor = as_held(Buffer("tensor", extents, as_element_type(dtype), "global", here(), as_strides(strides, extents)))
    if builder.draft is not None or not builder.retype(to_expr(param), tensor):
        return make_tensor(param, shape, dtype, strides)
    return Tile(_fresh(tensor))


@operation
def access_ptr(base: Any, access_type: Any = "r", *extents: Any, offset: Any = 0, extent: Any = None) -> Address:
    """The address of an element, for an external function that reads ("r"), writes ("w") or does both from there."""
    place = as_place(base, "what a pointer points to")
    if place.buffer.scope == "fragment":
        raise error(f"the fragment `{place.buffer}` lies in registers, and has no address", "Use a T.alloc_local.")
    if as_int(index(offset)) != 0:
        return flat_view(place.buffer, place.dtype).access_ptr(access_type, flat_offset(place) + index(offset))
    return Address(Load(place.buffer, [current().snapshot(at) for at in place.args]), pointer_use(access_type))


@operation
def address_of(element: Any) -> Address:
    """The address of an element, for an external function that may read and write from there."""
    return access_ptr(element, "rw")
